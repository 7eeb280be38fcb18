"""Runs exported source of each target on NumPy inputs, and compares the results with the kernel's."""

import ast
import contextlib
import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from symdescent.backends.export.python_source import create_input_identifiers

TARGETS = ("numpy", "jax", "torch", "c")
C_FLAGS = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC")


def load_module(source):
    namespace = {}
    exec(compile(ast.parse(source, feature_version=(3, 12)), "<exported>", "exec"), namespace)
    return namespace


def compile_c_library(source):
    if not shutil.which("gcc"):
        pytest.skip("gcc is absent")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "cost.so"
        command = ["gcc", *C_FLAGS, "-x", "c", "-", "-o", path, "-lm"]
        process = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        assert process.returncode == 0, process.stderr
        return ctypes.CDLL(str(path))


def build_c_data(kernel):
    """The struct of the sizes and the data, whose arrays `kernel.values` owns."""
    values = [ctypes.c_int64(size) for size in kernel.sizes.values()]
    arrays = [np.asarray(value, order="C") for value in kernel.values.values()]
    values += [ctypes.c_void_p(a.ctypes.data) if a.ndim else np.ctypeslib.as_ctypes(a.copy()) for a in arrays]
    fields = [(f"member_{index}", type(value)) for index, value in enumerate(values)]
    data = type("Data", (ctypes.Structure,), {"_fields_": fields})(*values)
    data.arrays = arrays
    return data


def evaluate_c_source(source, kernel, x, direction):
    library, data = compile_c_library(source), build_c_data(kernel)

    def call_function(name, inputs, *shapes):
        outputs = [np.full(shape, np.nan) for shape in shapes]
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (*inputs, *outputs)]
        assert getattr(library, f"cost_{name}")(ctypes.byref(data), *pointers) == 0
        return outputs

    value, gradient = call_function("value_and_gradient", [x], (), x.shape)
    return {
        "value": [*call_function("value", [x], ()), value],
        "gradient": [*call_function("gradient", [x], x.shape), gradient],
        "hessian": call_function("hessian", [x], x.shape * 2),
        "hvp": call_function("hvp", [x, direction], x.shape),
    }


def evaluate_python_source(source, library_name, kernel, x, direction):
    library, module = pytest.importorskip(library_name), load_module(source)
    identifiers = create_input_identifiers([*kernel.form.arrays, *kernel.sizes])
    sizes = {identifiers(name): size for name, size in kernel.sizes.items()}

    def flatten_gradient(gradient):
        return np.concatenate([np.ravel(gradient[name]) for name in kernel.parameter_shapes])

    def call_functions(direction, inputs):
        results = [
            module[name](**inputs, **sizes) for name in ("value", "gradient", "value_and_gradient", "hessian")
        ]
        return *results, module["hvp"](direction, **inputs, **sizes)

    convert = library.tensor if library_name == "torch" else np.asarray
    values = kernel.values | kernel.unpack(x)
    inputs = {identifiers(name): convert(np.asarray(value)) for name, value in values.items()}
    with library.enable_x64() if library_name == "jax" else contextlib.nullcontext():
        call = library.jit(call_functions) if library_name == "jax" else call_functions
        value, gradient, pair, hessian, hvp = call(convert(direction), inputs)
    return {
        "value": [np.asarray(value), np.asarray(pair[0])],
        "gradient": [flatten_gradient(gradient), flatten_gradient(pair[1])],
        "hessian": [hessian],
        "hvp": [hvp],
    }


def evaluate_source(target, cost, kernel, data, x, direction):
    """The results of all five functions, by the name of the quantity."""
    source = cost.generate_code(target, data, kernel.unpack(x))
    if target == "c":
        return evaluate_c_source(source, kernel, x, direction)
    return evaluate_python_source(source, target, kernel, x, direction)


def assert_export_matches_kernel(
    target, cost, data, start, quantities=("value", "gradient", "hessian", "hvp")
):
    """Every entry agrees to 1e-10 of the largest finite entry."""
    kernel = cost.compile(data, start)
    x = kernel.layout.pack(start)
    direction = np.random.default_rng(0).normal(size=x.size)
    results = evaluate_source(target, cost, kernel, data, x, direction)
    for name in quantities:
        expected = np.asarray(kernel.hvp(x, direction) if name == "hvp" else getattr(kernel, name)(x))
        scale = np.max(abs(expected), where=np.isfinite(expected), initial=0)
        for actual in results[name]:
            np.testing.assert_allclose(
                np.asarray(actual), expected, rtol=0, atol=1e-10 * scale + 1e-300, err_msg=name, strict=True
            )
