"""Symbolic interval analysis of subscripts and loop limits."""

from collections.abc import Iterator, Sequence
from typing import Literal

import sympy as sp

from symdescent.errors import Error
from symdescent.ir.index_form import (
    Loop,
    Loops,
    Reduction,
    Span,
    find_free_indices,
    find_limit_indices,
    find_references,
    get_reference_name,
    get_subscripts,
)

type _Side = Literal[-1, 1]  # the lower or the upper bound
_NONDECREASING_NODE_TYPES = (sp.Add, sp.floor, sp.ceiling, sp.Min, sp.Max)


def make_index_array_span(name: str) -> Span:
    """Symbols for the minimum and the maximum of the index array `name`, which are bound with the data."""
    return sp.Symbol(f"min({name})"), sp.Symbol(f"max({name})")


def compute_subscript_bounds(subscript: sp.Expr, loops: Sequence[Loop]) -> Span:
    """Bounds on `subscript` over all iterations of `loops`, in terms of the sizes."""
    return _compute_one_sided_bound(subscript, loops, -1), _compute_one_sided_bound(subscript, loops, 1)


def compute_loop_bounds(loop: Loop, loops: Sequence[Loop]) -> Span:
    """Bounds on the index of `loop` over all iterations of the enclosing `loops`."""
    if not find_limit_indices(loop):
        return loop.span
    return _compute_one_sided_bound(loop.first, loops, -1), _compute_one_sided_bound(loop.last, loops, 1)


def iterate_array_accesses(expr: sp.Basic, loops: Loops = ()) -> Iterator[tuple[sp.Indexed, Loops]]:
    """Yield each entry in the index form `expr`, with its enclosing loops."""
    if not any(reference.is_Indexed for reference in find_references(expr)):
        return
    if expr.is_Indexed:
        yield expr, loops
    if isinstance(expr, Reduction):
        yield from iterate_array_accesses(expr.body, (*loops, expr.loop))
        yield from iterate_array_accesses(sp.Tuple(*expr.loop.span), loops)
    else:
        for child in get_subscripts(expr) or expr.args:
            yield from iterate_array_accesses(child, loops)


def _compute_one_sided_bound(subscript: sp.Expr, loops: Sequence[Loop], side: _Side) -> sp.Expr:
    bound = _bound_index_arrays_and_mod_terms(subscript, side)
    for index, first, last in reversed(loops):
        if index in find_free_indices(bound):
            monotonicity = _infer_monotonicity(bound, index) or _infer_monotonicity(sp.expand(bound), index)
            if not monotonicity:
                raise Error(
                    f"The subscript {subscript} cannot be shown to stay inside its array. "
                    "Use sums of multiples of indices, Mod, or a column of integers."
                )
            limit = last if monotonicity == side else first
            bound = _bound_index_arrays_and_mod_terms(bound.xreplace({index: limit}), side)
    return sp.expand(bound)


def _bound_index_arrays_and_mod_terms(bound: sp.Expr, side: _Side) -> sp.Expr:
    """Treat each index array entry and each `Mod` in `bound` as a loop index over its range."""
    lookups = (reference for reference in find_references(bound) if reference.is_Indexed)
    for node in (*bound.atoms(sp.Mod), *lookups):
        if bound.has(node):
            if node.is_Indexed:
                span = make_index_array_span(get_reference_name(node))
            else:
                span = sp.S.Zero, node.args[1] - 1
            index = sp.Dummy(integer=True)
            return _compute_one_sided_bound(bound.xreplace({node: index}), [Loop(index, *span)], side)
    return bound


def _infer_monotonicity(expr: sp.Expr, index: sp.Symbol) -> int:
    """1 if `expr` is nondecreasing in `index`, -1 if it is nonincreasing, and 0 if that is unknown."""
    if expr == index:
        return 1
    varying = [argument for argument in expr.args if index in find_free_indices(argument)]
    monotonicities = {_infer_monotonicity(argument, index) for argument in varying}
    if len(monotonicities) != 1:
        return 0
    if isinstance(expr, _NONDECREASING_NODE_TYPES):
        return monotonicities.pop()
    if expr.is_Mul and len(varying) == 1:
        coefficient, factors = (expr / varying[0]).as_coeff_mul()
        if all(factor.is_Symbol and not factor.is_integer for factor in factors):  # sizes are nonnegative
            return monotonicities.pop() * (1 if coefficient > 0 else -1)
    return 0
