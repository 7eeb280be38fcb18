"""Infers the rank and the symbolic shape of every name in a cost, from the notation and the data."""

import contextlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.errors import Error
from symdescent.frontend.axis_extents import Axis, AxisExtents, infer_axis_extents
from symdescent.frontend.notation import Element
from symdescent.frontend.shape_inference import (
    Shape,
    ShapeInference,
    is_column_shape,
    iterate_elementwise_symbols,
    make_unknown_shape,
)
from symdescent.frontend.symbol_table import SymbolTable
from symdescent.ir.index_form import ArrayDeclaration, NameGenerator, make_scalar

_MAX_RANK_GUESS_COUNT = 64  # the assignments are exponential in the number of names of unknown rank


class Signature(NamedTuple):
    shape_inference: ShapeInference
    arrays: dict[str, ArrayDeclaration]
    name_generator: NameGenerator
    inferred_axes: frozenset[Axis]
    row_count: sp.Expr | None  # the value of an `n` that is neither data nor a parameter
    unit_sizes: frozenset[str]


class _Columns(NamedTuple):
    names: set[str]  # of the values of shape (n, 1) that start as vectors
    long_sizes: list[sp.Expr]  # the given sizes, and those of the values' axes that are longer than 1


def infer_signature(
    table: SymbolTable, parameters: Sequence[str], ranks: Mapping[str, int], unit_axes: Collection[Axis] = ()
) -> Signature:
    """`ranks` holds the number of axes of each value that the data or the start supply.

    `unit_axes` are their axes of length 1, which broadcast. A value of shape (n, 1) that has rank 1 regains
    its second axis if it meets a matrix.
    """
    if unbound_subscripts := sorted(table.size_names - table.length_names - ranks.keys() - {"n"}):
        raise Error(
            f"{unbound_subscripts[0]} is a subscript that no sum binds. Sum over it with limits, "
            "or give it a value: a number, or a column of integers."
        )
    declared_shapes = {
        name: shape for name, shape in table.declared_shapes.items() if name not in table.matrix_symbol_names
    }
    axes = infer_axis_extents(
        table.expr, declared_shapes, table.unsubscripted_names, table.index_column_names
    )
    known_shapes = _collect_known_shapes(table, ranks, axes)
    is_n_row_count = "n" in table.original_symbols and "n" not in known_shapes and "n" not in parameters
    if is_n_row_count:
        known_shapes["n"] = ()
    shapes = _infer_shapes_with_unit_axes(table, known_shapes, parameters, ranks, unit_axes)

    names = NameGenerator([*table.original_symbols, *table.size_names])
    ordered_names = sorted(
        table.names, key=lambda name: (name in parameters, -len(shapes.array_shapes.get(name, ())))
    )
    data_array_names = [
        name for name in ordered_names if name not in parameters and shapes.array_shapes.get(name)
    ]
    row_sizes = {shapes.resolve_size(shapes.array_shapes[name][0]) for name in data_array_names}
    row_sizes = row_sizes - {sp.S.One} or row_sizes
    row_sizes -= {
        shapes.resolve_size(size) for name in data_array_names for size in shapes.array_shapes[name][1:]
    }
    has_row_axis = (
        table.aggregates
        or table.matrix_products
        or any(size != 1 for output in table.outputs.values() for size in shapes(output))
    )
    row_count = next(iter(row_sizes)) if is_n_row_count and len(row_sizes) == 1 and has_row_axis else None
    if row_count is not None and shapes.unify_sizes(row_count, make_scalar("n")):
        row_count = make_scalar("n")
    arrays = {}
    for name in ordered_names:
        shape = shapes.array_shapes.get(name, ())
        for size in map(shapes.resolve_size, shape):
            if size.is_Dummy:
                shapes.unify_sizes(
                    size, make_scalar(names.generate_name(*("nm" if size in row_sizes else "dkmpq")))
                )
        is_vector = is_column_shape(shape) and (
            name in table.matrix_symbol_names or table.ranks.get(name) == 1
        )
        shape = tuple(map(shapes.resolve_size, shape[:1] if is_vector else shape))
        origins = [axes.get((name, axis_index), (sp.S.Zero,))[0] for axis_index in range(len(shape))]
        arrays[name] = ArrayDeclaration(
            name, tuple((first, first + size - 1) for first, size in zip(origins, shape, strict=True))
        )
    if not table.expr.has(sp.Sum, sp.Product):  # with no user-named indices, i is the row index
        for name in data_array_names[:1]:
            names.make_loops(arrays[name].axes)
    if row_count is not None:
        del arrays["n"]
    inferred = frozenset(
        axis
        for axis, (_, length) in axes.items()
        if length is not None and axis[0] not in table.unsubscripted_names
    )
    stretched_sizes = map(shapes.resolve_size, shapes.stretched_sizes if unit_axes else ())
    unit_sizes = frozenset(size.name for size in stretched_sizes if size.is_Symbol and not size.is_Dummy)
    return Signature(shapes, arrays, names, inferred, row_count, unit_sizes)


def _collect_known_shapes(
    table: SymbolTable, ranks: Mapping[str, int], axes: AxisExtents
) -> dict[str, Shape]:
    """The shapes that the inputs, subscripts and declarations determine, with a Dummy for an unknown size."""
    known_shapes: dict[str, Shape] = {}
    for name, rank in {**ranks, **table.ranks}.items():
        lengths = [axes.get((name, axis_index), (0, None))[1] for axis_index in range(rank)]
        known_shapes[name] = tuple(sp.Dummy("size") if length is None else length for length in lengths)
    known_shapes |= table.declared_shapes | dict.fromkeys(table.size_names, ())
    for name, rank in table.ranks.items():
        if len(known_shapes[name]) != rank:
            raise Error(f"{name} has {rank} subscripts, but its shape has {len(known_shapes[name])} axes.")
    return known_shapes


def _infer_shapes_with_unit_axes(
    table: SymbolTable,
    known_shapes: dict[str, Shape],
    parameters: Sequence[str],
    supplied_names: Collection[str],
    unit_axes: Collection[Axis],
) -> ShapeInference:
    """An axis of length 1 keeps a symbolic size, as in a table of one row, unless it must be broadcast."""
    column_names = {name for name, axis in unit_axes if axis == len(known_shapes[name]) == 1}
    long_sizes = [
        size
        for name in supplied_names
        for axis, size in enumerate(known_shapes[name])
        if (name, axis) not in unit_axes
    ]
    long_sizes += [make_scalar(name) for name in table.size_names if name in supplied_names]
    columns = _Columns(column_names - table.declared_shapes.keys(), long_sizes)
    if not (candidates := _find_broadcastable_unit_axes(table, known_shapes, unit_axes)):
        return _infer_shapes_with_likeliest_ranks(table, known_shapes, parameters, columns)
    try:
        shapes = _infer_shapes_with_likeliest_ranks(table, known_shapes, parameters, columns)
    except Error:
        with contextlib.suppress(Error):
            return _infer_shapes_with_likeliest_ranks(
                table, _set_axis_sizes_to_one(known_shapes, candidates), parameters, columns
            )
        raise
    axes = [
        (name, axis)
        for name, axis in candidates
        if _is_size_known_to_exceed_one(shapes, known_shapes[name][axis], long_sizes)
    ]
    return (
        _infer_shapes_with_likeliest_ranks(
            table, _set_axis_sizes_to_one(known_shapes, axes), parameters, columns
        )
        if axes
        else shapes
    )


def _find_broadcastable_unit_axes(
    table: SymbolTable, known_shapes: dict[str, Shape], unit_axes: Collection[Axis]
) -> list[Axis]:
    """Those of elementwise operands, except the first of a factor of @, where one row is a likely mistake."""
    if not unit_axes:
        return []
    factors = [factor for product in table.matrix_products for factor in product.args]
    factor_names = table.left_factor_names | {factor.name for factor in factors if factor.is_Symbol}
    for factor in factors:
        matrix_names = {
            symbol.name
            for symbol in iterate_elementwise_symbols(factor)
            if len(known_shapes.get(symbol.name, ())) > 1
        }
        if all((name, 0) in unit_axes for name in matrix_names):
            factor_names |= matrix_names
    operands = [table.expr, *(node.args[0] for node in (*table.aggregates, *table.expr.atoms(Element)))]
    operands += [factor for factor in factors if not factor.is_Symbol]
    names = {symbol.name for operand in operands for symbol in iterate_elementwise_symbols(operand)}
    return [
        (name, axis)
        for name, axis in unit_axes
        if name in names and axis < len(known_shapes[name]) and known_shapes[name][axis].is_Dummy
        if table.ranks.get(name) != 1 and (axis > 0 or name not in factor_names)
    ]


def _set_axis_sizes_to_one(known_shapes: dict[str, Shape], axes: Collection[Axis]) -> dict[str, Shape]:
    """`known`, with the number 1 as the size of each of `axes`. A vector of length 1 becomes a scalar."""
    known_shapes = dict(known_shapes)
    for name, axis in axes:
        shape = known_shapes[name]
        known_shapes[name] = (*shape[:axis], sp.S.One, *shape[axis + 1 :]) if len(shape) > 1 else ()
    return known_shapes


def _is_size_known_to_exceed_one(shapes: ShapeInference, size: sp.Expr, long_sizes: list[sp.Expr]) -> bool:
    size = shapes.resolve_size(size)
    return size in map(shapes.resolve_size, long_sizes) or bool(size.is_Integer and size > 1)


def _infer_shapes_with_likeliest_ranks(
    table: SymbolTable, known_shapes: dict[str, Shape], parameters: Sequence[str], columns: _Columns
) -> ShapeInference:
    """The likeliest consistent ranks that keep X in X @ W a matrix and broadcast the fewest vectors."""
    choices = table.list_ranks_by_likelihood(
        {name for name in table.names if name not in known_shapes}, parameters
    )
    uppercase_factors = [name for name in choices if name in table.left_factor_names and name[0].isupper()]
    candidates, errors = [], []
    for guess in itertools.islice(itertools.product(*choices.values()), _MAX_RANK_GUESS_COUNT):
        arrays = known_shapes | dict(zip(choices, map(make_unknown_shape, guess), strict=True))
        try:
            shapes = _infer_shapes_to_fixed_point(table, arrays, parameters, choices, columns)
        except Error as error:
            errors.append(error)
            continue
        penalty = (
            sum(len(shapes.array_shapes[name]) < 2 for name in uppercase_factors),
            shapes.broadcast_count,
        )
        candidates.append((penalty, shapes))
        if not any(penalty):
            break
    if not candidates:
        raise errors[0]
    return min(candidates, key=lambda pair: pair[0])[1]


def _infer_shapes_to_fixed_point(
    table: SymbolTable,
    arrays: dict[str, Shape],
    parameters: Sequence[str],
    guessed_names: Collection[str],
    columns: _Columns,
) -> ShapeInference:
    """Repeat the inference until each of `column_vectors` that meets a matrix has its second axis."""
    outer_expressions: Collection[sp.Basic] = ()
    column_vectors = columns.names
    while True:
        shapes = ShapeInference(
            arrays, parameters, guessed_names, table.index_column_names, column_vectors, outer_expressions
        )
        failure = None
        try:
            for output in table.outputs.values():
                shapes(output)
            if table.is_cost:
                _check_scalar_cost(table.expr, shapes)
        except Error as error:
            failure = error
        if shapes.needs_another_pass:
            second_axes = dict.fromkeys(column_vectors - shapes.column_vectors, sp.S.One)
        elif matrix_names := _resolve_ambiguous_matmul_operands(shapes, columns.long_sizes):
            second_axes = {name: sp.Dummy("size") for name in matrix_names}
        elif failure:
            raise failure
        else:
            return shapes
        arrays = arrays | {name: (*arrays[name], size) for name, size in second_axes.items()}
        column_vectors, outer_expressions = column_vectors - second_axes.keys(), shapes.outer_expressions


def _resolve_ambiguous_matmul_operands(shapes: ShapeInference, long_sizes: list[sp.Expr]) -> set[str]:
    """The columns that are matrices on the left of @, like X in (X - m) @ w.

    They are vectors only where the right operand is known to have many rows, as in (y - m) @ v.
    """
    matrix_names: set[str] = set()
    for names, left_size, right_size in shapes.open_products.values():
        if not (
            _is_size_known_to_exceed_one(shapes, right_size, long_sizes)
            and shapes.unify_sizes(left_size, right_size)
        ):
            matrix_names |= names
    return matrix_names


def _check_scalar_cost(expr: sp.Basic, shapes: ShapeInference) -> None:
    if any(size != 1 for size in shapes(expr)):
        arrays = sorted({symbol.name for symbol in iterate_elementwise_symbols(expr) if shapes(symbol)})
        verb = "holds" if len(arrays) == 1 else "hold"
        cause = f"{', '.join(arrays)} {verb} many values" if arrays else f"{expr} is a matrix"
        raise Error(f"A cost must be one number, but {cause}. Add them up with sum, mean or norm.")
