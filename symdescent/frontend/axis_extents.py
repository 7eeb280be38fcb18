"""Infers the origin and length of each axis of an indexed array from the ranges of its subscripts."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.errors import Error
from symdescent.ir.construction import rebuild_node
from symdescent.ir.index_form import Loop, Span, find_references, make_entry, make_scalar
from symdescent.ir.subscript_bounds import compute_subscript_bounds

_INDEX_EXPRESSION_NODE_TYPES = (
    sp.Rational,
    sp.Add,
    sp.Mul,
    sp.Pow,
    sp.Mod,
    sp.floor,
    sp.ceiling,
    sp.Min,
    sp.Max,
)
Axis = tuple[str, int]  # an array's name and the index of one of its axes
type AxisExtents = dict[Axis, tuple[sp.Integer, sp.Expr | None]]
type SymbolLabel = str | sp.Dummy


def get_symbol_label(symbol: sp.Basic) -> SymbolLabel:
    """What identifies a symbol: its name, unless it is a Dummy."""
    if isinstance(symbol, sp.Idx):
        return get_symbol_label(symbol.label)
    return symbol if isinstance(symbol, sp.Dummy) else symbol.name


def lower_index_expression(expr: sp.Basic, bindings: Mapping[SymbolLabel, sp.Expr] | None = None) -> sp.Expr:
    """A size, a limit or a subscript in the IR's symbols. `bindings` gives the indices by label."""
    if isinstance(expr, sp.Indexed):
        return make_entry(
            expr.base.name, *(lower_index_expression(argument, bindings) for argument in expr.indices)
        )
    if isinstance(expr, MatrixElement) and isinstance(expr.parent, sp.MatrixSymbol):
        indices = expr.args[1:2] if expr.parent.shape[1] == 1 else expr.args[1:]
        return make_entry(
            expr.parent.name, *(lower_index_expression(argument, bindings) for argument in indices)
        )
    if isinstance(expr, sp.Symbol | sp.Idx):
        return (bindings or {}).get(get_symbol_label(expr), make_scalar(expr.name))
    if expr.is_Atom and not expr.is_Rational:
        if expr.is_Float and float(expr).is_integer():
            return sp.Integer(int(expr))
        raise Error(f"{expr} cannot be a size, a limit or a subscript: those are finite integers.")
    if not isinstance(expr, _INDEX_EXPRESSION_NODE_TYPES) or (expr.is_Pow and not expr.exp.is_Integer):
        raise Error(f"{expr.func.__name__} is not allowed in a size, a limit or a subscript.")
    return (
        rebuild_node(expr, [lower_index_expression(argument, bindings) for argument in expr.args])
        if expr.args
        else expr
    )


def get_limits_outermost_first(expr: sp.Sum | sp.Product) -> list[tuple[sp.Basic, sp.Expr, sp.Expr]]:
    """The limits of a Sum or a Product, outermost first."""
    return [tuple(limit) for limit in reversed(expr.limits)]


def infer_axis_extents(
    expr: sp.Basic,
    declared_shapes: Mapping[str, tuple[sp.Expr, ...]],
    unsubscripted_names: Collection[str],
    index_array_names: Collection[str],
) -> AxisExtents:
    """The first index of each indexed axis, and its length where the subscripts decide that.

    `unsubscripted_names` are the arrays that also occur without subscripts, and `index_array_names` the
    columns that occur as subscripts.
    """
    spans_by_axis: dict[Axis, list[Span]] = defaultdict(list)
    for name, spans in _iterate_subscript_spans(
        expr, {name: make_entry(name, sp.S.Zero) for name in index_array_names}, ()
    ):
        for axis_index, span in enumerate(spans):
            spans_by_axis[name, axis_index].append(span)
    ranges = {axis: _merge_subscript_spans(spans) for axis, spans in spans_by_axis.items()}
    # The origins, 0 or 1, of the axes of each size whose origin is unambiguous.
    origins_by_size = defaultdict(set)
    for low, high, _ in ranges.values():
        if high is not None and low in (0, 1) and (high + 1 - low).is_Symbol:
            origins_by_size[high + 1 - low].add(low)
    axes = {}
    for (name, axis_index), (low, high, has_index_array) in ranges.items():
        if name in declared_shapes and len(declared_shapes[name]) > axis_index:
            axes[name, axis_index] = (
                _infer_declared_axis_origin(low, high, declared_shapes[name][axis_index]),
                None,
            )
        elif high is None or (high.is_number and (has_index_array or name in unsubscripted_names)):
            axes[name, axis_index] = sp.S.Zero, None
        else:
            origin = _infer_axis_origin(name, low, high, origins_by_size, name in unsubscripted_names)
            axes[name, axis_index] = origin, high - origin + 1
    return axes


def _iterate_subscript_spans(
    expr: sp.Basic, bindings: dict[SymbolLabel, sp.Expr], loops: tuple[Loop, ...]
) -> Iterator[tuple[str, list[Span]]]:
    if isinstance(expr, sp.Sum | sp.Product):
        for index, first, last in get_limits_outermost_first(expr):
            yield from _iterate_subscript_spans(sp.Tuple(first, last), bindings, loops)
            loops += (
                Loop(
                    sp.Dummy(index.name, integer=True),
                    lower_index_expression(first, bindings),
                    lower_index_expression(last, bindings),
                ),
            )
            bindings = {**bindings, get_symbol_label(index): loops[-1].index}
        yield from _iterate_subscript_spans(expr.function, bindings, loops)
        return
    if isinstance(expr, sp.Indexed):
        yield (
            expr.base.name,
            [
                compute_subscript_bounds(lower_index_expression(argument, bindings), loops)
                for argument in expr.indices
            ],
        )
    for part in expr.args:
        yield from _iterate_subscript_spans(part, bindings, loops)


def _merge_subscript_spans(spans: list[Span]) -> tuple[sp.Expr, sp.Expr | None, bool]:
    """The lowest subscript, the highest, and whether an index array also subscripts the axis."""
    static_spans = [span for span in spans if all(symbol.is_real for symbol in sp.Tuple(*span).free_symbols)]
    low = min((low for low, _ in static_spans if low.is_number), default=sp.S.Zero)
    highs = [high for _, high in static_spans if find_references(high)] or [high for _, high in static_spans]
    high = highs[0] if highs else None
    for other in highs:
        if (other - high).is_positive:
            high = other
    return low, high, len(static_spans) < len(spans)


def _infer_declared_axis_origin(low: sp.Expr, high: sp.Expr | None, length: sp.Expr) -> sp.Integer:
    if high is None or low < 1:
        return sp.S.Zero
    ends_at_a_size = high.is_Symbol and not high.free_symbols & length.free_symbols
    return sp.S.One if high == length or ends_at_a_size else sp.S.Zero


def _infer_axis_origin(
    name: str,
    low: sp.Expr,
    high: sp.Expr,
    origins_by_size: dict[sp.Expr, set[sp.Expr]],
    is_unsubscripted: bool,
) -> sp.Integer:
    offset, size = high.as_coeff_Add()
    if low < 0:
        raise Error(f"A subscript of {name} runs from {low}, which leaves the array. Start the sum later.")
    if low < 1:
        return sp.S.Zero
    if len(origins_by_size[size]) == 1:
        return next(iter(origins_by_size[size]))
    if (low == 1 and high.is_number) or (not high.is_number and offset >= 0):
        return sp.S.One
    if is_unsubscripted:
        return sp.S.Zero
    raise Error(
        f"{name} is indexed from {low} to {high}, so its entries could be counted from 0 or from 1. "
        f"State its length, as in shapes={{'{name}': '{size or high + 1}'}}: it then counts from 0, "
        "unless a subscript reaches that length."
    )
