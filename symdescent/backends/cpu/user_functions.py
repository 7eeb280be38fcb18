"""Numeric functions that users register. Kernels call them through function pointers linked by name.

A cached kernel contains only the name of the pointer, so it calls whatever this process registered last.
"""

import ctypes
import functools
import math
import uuid
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sympy as sp
lazy import numba

from symdescent.backends.cpu import loader
from symdescent.backends.cpu.implementations import IMPLEMENTATIONS

type NumericFunction = Callable[..., float]


class UserFunction(NamedTuple):
    """One registration, in the form that is sent to Dask workers."""

    function: NumericFunction
    arity: int
    token: uuid.UUID


_installed_functions: dict[int, UserFunction] = {}
_function_pointers: dict[int, ctypes.c_void_p] = {}
_retained_callbacks: list[object] = []  # never freed: another thread may still be running a replaced one


def compile_and_register_user_function(
    function: sp.FunctionClass, label: str, numeric: NumericFunction, arity: int
) -> None:
    """Make `numeric` the CPU implementation of `function`. `label` identifies it across processes."""
    key = zlib.crc32(label.encode())
    compile_and_link_user_functions({key: UserFunction(numeric, arity, uuid.uuid4())})
    arguments = "".join(f"{{{index}}}, " for index in range(arity))
    IMPLEMENTATIONS[function] = f"call_user_function({key}, ({arguments}))"


def find_user_functions_in_source(source: str) -> dict[int, UserFunction]:
    return {
        key: function
        for key, function in _installed_functions.items()
        if f"call_user_function({key}," in source
    }


def vectorize_user_function(function: sp.FunctionClass) -> Callable[..., np.ndarray]:
    """The registered implementation of `function`, for NumPy arrays."""
    ((numeric, arity, _),) = find_user_functions_in_source(IMPLEMENTATIONS[function]).values()
    return np.vectorize(_wrap_with_nan_on_error(numeric, arity), otypes=[float])


def compile_and_link_user_functions(functions: dict[int, UserFunction]) -> None:
    """Compile the functions that are not installed yet, and update their pointers."""
    for key, function in functions.items():
        if key not in _installed_functions or _installed_functions[key].token != function.token:
            pointer = _function_pointers.setdefault(key, ctypes.c_void_p())
            pointer.value = _compile_c_callback(function.function, function.arity)
            loader.register_symbol_provider(f"registered:{key}", functools.partial(ctypes.addressof, pointer))
            _installed_functions[key] = function


def _compile_c_callback(numeric: NumericFunction, arity: int) -> int | None:
    """Return the address of a C function that calls `numeric`."""
    try:
        inner = numba.njit(error_model="numpy")(numeric) if hasattr(numeric, "__globals__") else numeric
        compile_callback = numba.cfunc(numba.float64(*[numba.float64] * arity), error_model="numpy")
        callback = compile_callback(_wrap_with_nan_on_error(inner, arity))
    except Exception:  # Numba has no single class for compilation errors; Python can still run the function
        callback = ctypes.CFUNCTYPE(*[ctypes.c_double] * (arity + 1))(_wrap_with_nan_on_error(numeric, arity))
    _retained_callbacks.append(callback)
    return ctypes.cast(getattr(callback, "ctypes", callback), ctypes.c_void_p).value


def _wrap_with_nan_on_error(numeric: NumericFunction, arity: int) -> NumericFunction:
    """A C callback that raises would return 0. The wrapper is generated, as Numba needs named arguments."""
    names = ", ".join(f"x{index}" for index in range(arity))
    source = f"def call({names}):\n try:\n  return float(numeric({names}))\n except Exception:\n  return nan"
    definitions: dict[str, NumericFunction] = {}
    exec(source, {"__name__": __name__, "numeric": numeric, "nan": math.nan}, definitions)
    return definitions["call"]
