"""`Cost.evaluate_at`: the value, the gradient and the Hessian at named values."""

import numbers
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.analysis.exact_evaluation import evaluate_exactly
from symdescent.api import binding
from symdescent.api.arguments import ColumnsLike, DataSource, SymbolMapping, get_symbol_name
from symdescent.data import Data
from symdescent.data.large import is_dask_collection, is_sparse
from symdescent.data.libraries import Container
from symdescent.errors import Error
from symdescent.frontend import parser
from symdescent.frontend.symbol_table import SymbolTable
from symdescent.ir.validation import list_undefined_calls
from symdescent.runtime.kernel import Kernel

_ARRAY_TYPES = (list, tuple, sp.MatrixBase, sp.NDimArray)


class PointEvaluation(NamedTuple):
    """SymPy objects for exact input, and float64 otherwise. The order is that of the flat vector x."""

    value: sp.Expr | float
    gradient: sp.Matrix | np.ndarray
    hessian: sp.Matrix | np.ndarray


def evaluate_cost_at(
    table: SymbolTable,
    wrt: tuple[str, ...] | None,
    point: SymbolMapping[object],
    data: DataSource,
    columns: ColumnsLike | None,
) -> PointEvaluation:
    if not isinstance(point, Mapping):
        raise Error(f"point maps each parameter to its value, as in {{'x': 1}}; not {point!r}.")
    given = {get_symbol_name(key): value for key, value in point.items()}
    for name in given:
        if name not in table.original_symbols and name not in table.size_names:
            raise Error(f"point gives {name}, which is not one of the symbols: {', '.join(table.names)}.")
    point_names = tuple(name for name in given if name in table.names)
    if isinstance(data, Mapping) and columns is None:
        used_names = {*table.names, *table.size_names}
        given = {name: value for key, value in data.items() if (name := str(key)) in used_names} | given
        data = None
    exact = {
        name: array for name in given if (array := _convert_to_sympy_array(name, given[name])) is not None
    }
    numeric: dict[str, Container] = given | {name: _convert_to_floats(array) for name, array in exact.items()}
    table_data = Data(data, columns)
    data_names = [name for name in (*table_data.names, *given) if name not in point_names]
    parameters = binding.resolve_free_parameters(table, wrt, Data(dict.fromkeys(data_names)), point_names)
    for name in parameters:
        if name not in point_names:
            raise Error(f"point gives no value for the parameter {name}.")
    start = {name: numeric.pop(name) for name in parameters}
    inputs = binding.bind_inputs(table, parameters, [table_data, numeric], start)
    start_values = Data(start)
    arrays = inputs.values | {name: start_values.get_array(name) for name in parameters}
    form = binding.lower_cost(inputs.request)
    entries = [entry for array in exact.values() for entry in array.flat]
    is_symbolic = bool(list_undefined_calls(form.expr)) or not all(entry.is_number for entry in entries)
    is_exact = not any(entry.has(sp.Float) for entry in entries) and all(
        name in exact or _is_integer_array(arrays[name], given.get(name)) for name in arrays
    )
    if not (is_exact or is_symbolic):
        kernel = binding.build_kernel(binding.lower_and_stabilize_cost(inputs.request), inputs)
        x = np.concatenate([_fit_to_shape(arrays[name], kernel, name).ravel() for name in parameters])
        return PointEvaluation(*kernel.value_and_gradient(x), kernel.hessian(x))
    kernel = binding.build_kernel(form, inputs)  # checks the sizes and subscripts, and compiles nothing
    for name in (*form.sizes, *form.index_array_names):
        if name in exact and not all(entry.is_number for entry in exact[name].flat):
            raise Error(f"{name} is a size or a subscript, so its value must be an integer, not a symbol.")
    values = {name: np.array(sp.Integer(size), object) for name, size in kernel.sizes.items()}
    for name in form.arrays:
        array = exact[name] if name in exact else _convert_to_sympy_numbers(arrays[name])
        values[name] = _fit_to_shape(array, kernel, name)
    return PointEvaluation(*evaluate_exactly(form, values))


def _convert_to_sympy_array(name: str, value: object) -> np.ndarray | None:
    """An object array of SymPy scalars. None for a container of machine numbers, such as a NumPy array."""
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object
    if not (is_object_array or isinstance(value, (*_ARRAY_TYPES, numbers.Rational, sp.Expr, str))):
        return None
    array = np.array(value.tolist() if isinstance(value, sp.MatrixBase | sp.NDimArray) else value, object)
    if all(isinstance(entry, float) for entry in array.flat):
        return None
    for index, entry in np.ndenumerate(array):
        if isinstance(entry, str):
            entry = parser.parse_expression(entry)
        is_scalar = isinstance(entry, numbers.Real) or (isinstance(entry, sp.Expr) and not entry.is_Matrix)
        if is_scalar:
            entry = sp.sympify(int(entry) if isinstance(entry, bool) else entry, strict=True)
        if not is_scalar or (entry.is_number and not entry.is_real):
            raise Error(
                f"{name} must be a real number, a symbol or a rectangular array of them, not {entry!r}."
            )
        array[index] = entry
    return array


def _convert_to_floats(array: np.ndarray) -> np.ndarray:
    """A symbol becomes 1, which only the shape checks read."""
    return np.array([float(entry) if entry.is_number else 1.0 for entry in array.flat]).reshape(array.shape)


def _is_integer_array(array: np.ndarray, given: object) -> bool:
    """Whether `given` has an integer dtype. It is None for a table's column, whose values decide."""
    if is_sparse(array) or is_dask_collection(array):
        return False
    return bool((array % 1 == 0).all()) if given is None else np.asarray(given).dtype.kind in "biu"


def _convert_to_sympy_numbers(array: Container) -> np.ndarray:
    dense = array.toarray() if is_sparse(array) else np.asarray(array)
    entries = [sp.Integer(int(entry)) if entry.is_integer() else sp.Float(entry) for entry in dense.flat]
    return np.array(entries, object).reshape(dense.shape)


def _fit_to_shape(array: np.ndarray, kernel: Kernel, name: str) -> np.ndarray:
    """One number fills an array, as in a start."""
    shape = kernel.parameter_shapes[name] if name in kernel.parameter_shapes else kernel.shapes[name]
    return array.reshape(shape) if array.ndim else np.broadcast_to(array, shape)
