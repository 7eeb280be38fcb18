"""From stated expressions and data to a bound kernel: `bind_inputs`, then a lowering, then `build_kernel`.

Equal expressions share a symbol table, equal `LoweringRequest`s a form, and so their compiled code:
a repeated call does no symbolic work.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import sympy as sp

from symdescent.api.arguments import ColumnsLike, DataSource, NamedShapes, StartLike, ValuesLike
from symdescent.data import Data
from symdescent.errors import Error
from symdescent.frontend import lowering, parser
from symdescent.frontend.axis_extents import Axis
from symdescent.frontend.definitions import split_cost_and_inline_definitions
from symdescent.frontend.matrix_abs import restore_elementwise_abs
from symdescent.frontend.symbol_table import SymbolTable
from symdescent.ir.index_form import ExpressionBlock, IndexForm
from symdescent.ir.validation import reject_undefined_functions
from symdescent.runtime.assumptions import check_assumptions
from symdescent.transforms.stability import stabilize_expression
lazy from symdescent.runtime.kernel import Kernel, get_data_free_kernel

type _ArrayShape = tuple[int, ...]


class LoweringRequest(NamedTuple):
    """Everything on which a lowering depends. Array lengths are absent, so one form serves all of them."""

    symbol_table: SymbolTable
    parameters: tuple[str, ...]
    ranks: tuple[tuple[str, int], ...] = ()
    unit_axes: tuple[Axis, ...] = ()


class BoundInputs(NamedTuple):
    request: LoweringRequest
    values: dict[str, np.ndarray]  # of the data, the fixed parameters and the sizes
    parameter_shapes: dict[str, _ArrayShape]  # those that the start determines
    data: Data


_text_cache_clearers: list[Callable[[], None]] = []


def cache_parsed_text[**P, R](max_size: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`lru_cache` for a function that parses text. `clear_text_caches` clears every such cache."""

    def add_clearable_lru_cache(function: Callable[P, R]) -> Callable[P, R]:
        cached = functools.lru_cache(max_size)(function)
        _text_cache_clearers.append(cached.cache_clear)
        return cast(Callable[P, R], cached)

    return add_clearable_lru_cache


def clear_text_caches() -> None:
    """Discard parsed text, whose meaning changes when a function is registered."""
    for clear_cache in _text_cache_clearers:
        clear_cache()


@cache_parsed_text(max_size=256)
def get_cost_symbol_table(source: str | sp.Basic, shapes: NamedShapes) -> SymbolTable:
    is_parsed = isinstance(source, str)
    statement = split_cost_and_inline_definitions(
        parser.parse_statements(source, is_cost=True) if is_parsed else source
    )
    expr = statement.expr
    if isinstance(expr, sp.MatrixBase) and expr.shape == (1, 1):
        expr = expr[0, 0]
    if not isinstance(expr, sp.Expr):
        raise Error(f"A cost must be an expression with a value, not {expr}.")
    return SymbolTable(restore_elementwise_abs(expr), dict(shapes), is_parsed=is_parsed, statement=statement)


@functools.lru_cache(maxsize=256)
def get_outputs_symbol_table(outputs: tuple[tuple[str, sp.Expr], ...], shapes: NamedShapes) -> SymbolTable:
    """One table for several (name, expression) pairs, each scalar or array-valued."""
    return SymbolTable({name: restore_elementwise_abs(expr) for name, expr in outputs}, dict(shapes))


@functools.lru_cache(maxsize=256)
def lower_cost(request: LoweringRequest) -> IndexForm:
    table, parameters, ranks, unit_axes = request
    return lowering.lower_to_index_form(table, parameters, dict(ranks), unit_axes)


@functools.lru_cache(maxsize=256)
def lower_and_stabilize_cost(request: LoweringRequest) -> IndexForm:
    form = lower_cost(request)
    reject_undefined_functions(form.expr)
    return dataclasses.replace(form, expr=stabilize_expression(form.expr)[0])


@functools.lru_cache(maxsize=256)
def lower_outputs(request: LoweringRequest) -> IndexForm:
    table, parameters, ranks, unit_axes = request
    return lowering.lower_outputs(table, parameters, dict(ranks), unit_axes)


def lower_and_stabilize_outputs(request: LoweringRequest) -> IndexForm:
    form = lower_outputs(request)
    reject_undefined_functions(request.symbol_table.expr)
    outputs = {
        name: tuple(ExpressionBlock(stabilize_expression(expr)[0], loops) for expr, loops in blocks)
        for name, blocks in form.outputs.items()
    }
    return dataclasses.replace(form, outputs=outputs)


def resolve_free_parameters(
    table: SymbolTable,
    wrt: tuple[str, ...] | None,
    data: Data,
    start_names: tuple[str, ...] = (),
    fixed_names: tuple[str, ...] = (),
) -> tuple[str, ...]:
    """The unfixed names of `wrt`. It defaults to all of a scalar formula without data, or `start_names`."""
    names = wrt
    if names is None and table.statement and table.statement.variables:  # J(w, X, y) may list its data too
        names = tuple(name for name in table.statement.variables if name in start_names or name not in data)
    elif names is None:
        is_data_free = table.is_scalar and not any(name in data for name in table.names)
        names = tuple(table.names) if is_data_free else start_names
    if not (free_names := tuple(name for name in names if name not in fixed_names)):
        if names:
            raise Error(f"Every parameter ({', '.join(names)}) is fixed. Leave at least one free.")
        raise Error(
            "The cost has no free parameter. Name its parameters with wrt, or by the keys of start. "
            f"Its symbols are: {', '.join(table.names) or 'none'}."
        )
    if (
        "e" in table.power_base_names
        and table.is_parsed
        and not ("e" in data or "e" in (*(wrt or ()), *start_names, *fixed_names))
    ):
        raise Error("In e^..., e would be an ordinary symbol. Write exp(...), or make e a parameter or data.")
    return free_names


def bind_inputs(
    table: SymbolTable,
    wrt: tuple[str, ...] | None,
    source: DataSource = None,
    start: StartLike | None = None,
    columns: ColumnsLike | None = None,
    fixed: ValuesLike | None = None,
) -> BoundInputs:
    """Make each name of `table` a free parameter or give it its value."""
    if source is columns is fixed is None and table.is_scalar and not isinstance(start, Mapping):
        return BoundInputs(_get_data_free_lowering_request(table, wrt), {}, {}, Data())
    return _bind_names_to_values(table, wrt, source, start, columns, fixed)


@functools.lru_cache(maxsize=256)
def _get_data_free_lowering_request(table: SymbolTable, wrt: tuple[str, ...] | None) -> LoweringRequest:
    """Without data, a flat start does not affect the request of a scalar formula."""
    return _bind_names_to_values(table, wrt, None, None, None, None).request


def _bind_names_to_values(
    table: SymbolTable,
    wrt: tuple[str, ...] | None,
    source: DataSource,
    start: StartLike | None,
    columns: ColumnsLike | None,
    fixed: ValuesLike | None,
) -> BoundInputs:
    data, fixed_values = Data(source, columns), Data(fixed)
    start_values = Data(start if isinstance(start, Mapping) else None)
    start_names, fixed_names = start_values.names, fixed_values.names
    parameters = resolve_free_parameters(table, wrt, data, start_names, fixed_names)
    for name in (*start_names, *fixed_names):
        if name not in (wrt or table.names):
            choices = ", ".join(wrt or table.names)
            raise Error(f"{name} is given a start or a fixed value, but is not one of {choices}.")
    values = {name: fixed_values.get_array(name) for name in fixed_names}
    for name in (*table.names, *table.size_names):
        if name in data and name not in parameters and name not in values:
            values[name] = data.get_array(name)
    for name in table.names:
        if name not in values and name not in parameters and name != "n":
            raise Error(
                f"{data.make_missing_name_error(name)} If {name} is a parameter, name it in wrt or in start."
            )
    if table.assumptions:
        values |= check_assumptions(table.assumptions, values)
    parameter_shapes = {
        name: shape
        for name in parameters
        if name in start_values and (shape := start_values.get_array(name).shape)
    }
    if (
        len(parameters) == 1
        and not isinstance(start, Mapping | None)
        and (not table.is_scalar or (not table.is_cost and any(value.ndim for value in values.values())))
    ):
        parameter_shapes = _infer_shape_from_flat_start(table, parameters[0], values, start)
    request = make_lowering_request(table, parameters, values, parameter_shapes)
    return BoundInputs(request, values, parameter_shapes, data)


def build_kernel(form: IndexForm, inputs: BoundInputs) -> Kernel:
    """Bind `form`, which was lowered from `inputs.request`, to the values of `inputs`."""
    request, values, parameter_shapes, data = inputs
    for array in form.data:
        if array.name not in values:  # `bind_inputs` lets only n lack a value
            raise data.make_missing_name_error("n")
    if values or parameter_shapes or form.sizes:
        kernel = Kernel(form, values, parameter_shapes)
    else:
        kernel = get_data_free_kernel(form)
    if assumptions := request.symbol_table.assumptions:
        check_assumptions(assumptions, kernel.sizes)
    return kernel


def make_lowering_request(
    table: SymbolTable,
    parameters: tuple[str, ...],
    values: Mapping[str, np.ndarray],
    parameter_shapes: Mapping[str, _ArrayShape],
) -> LoweringRequest:
    shapes = (*((name, value.shape) for name, value in values.items()), *parameter_shapes.items())
    ranks = tuple((name, table.infer_value_rank(name, shape)) for name, shape in shapes)
    return LoweringRequest(table, parameters, ranks, _find_unit_axes(shapes))


def _find_unit_axes(shapes: Sequence[tuple[str, _ArrayShape]]) -> tuple[Axis, ...]:
    """The axes of length 1. Unless a matrix has one, a vector of length 1 counts as a one-row column."""
    for _, shape in shapes:
        if 1 in shape and len(shape) > 1:
            return tuple(
                (name, axis) for name, sizes in shapes for axis, size in enumerate(sizes) if size == 1
            )
    return ()


def _infer_shape_from_flat_start(
    table: SymbolTable, name: str, values: Mapping[str, np.ndarray], start: object
) -> dict[str, _ArrayShape]:
    """A flat start determines the length of a vector, but not the shape of a matrix."""
    shape = Data({name: start}).get_array(name).shape
    try:
        rank = len(lower_outputs(make_lowering_request(table, (name,), values, {})).parameters[0].axes)
    except Error:  # the rank is ambiguous, so the start decides; any other error recurs in the next lowering
        return {name: shape} if shape else {}
    if (rank == 0 and math.prod(shape) > 1) or 0 < rank == table.infer_value_rank(name, shape):
        return {name: shape}
    return {}
