"""Solves `subscript = value` for a loop index, which is how a sum eliminates a Kronecker delta."""

import sympy as sp

from symdescent.derivation.nodes import KroneckerDeltaEntry
from symdescent.errors import Error
from symdescent.ir.index_form import Loops, Span, find_free_indices
from symdescent.ir.subscript_bounds import compute_subscript_bounds


def solve_subscript_for_index(
    subscript: sp.Expr,
    target_value: sp.Expr,
    axis: Span,
    span_by_index: dict[sp.Symbol, sp.Tuple],
    scope: Loops,
    *,
    assume_in_bounds: bool,
) -> dict[sp.Symbol, sp.Expr] | None:
    """Find the one iteration of the loops `span_by_index` on which `subscript` equals `target_value`.

    Return {index: value}, or {} if provably no iteration matches, or None if that cannot be decided.
    A solution may narrow the span of an outer loop in `span_by_index`.
    """
    unknowns = find_free_indices(subscript) & span_by_index.keys()
    if len(unknowns) != 1:
        return None
    (index,) = unknowns
    sign = next((sign for sign in (1, -1) if index not in find_free_indices(subscript - sign * index)), None)
    if sign is None:
        return None
    value = sign * (target_value - subscript + sign * index)
    first, last = span = span_by_index[index]
    if assume_in_bounds or (subscript == index and (first, last) == axis):
        return {index: value}
    if outer_indices := find_free_indices(span) & span_by_index.keys():
        if len(outer_indices) > 1:
            return None
        return _solve_by_loop_interchange(index, value, next(iter(outer_indices)), span_by_index, scope)
    if is_provably_at_least(first - value, 1, scope) or is_provably_at_least(value - last, 1, scope):
        return {}
    if value in (first, last) and not find_free_indices(span):  # assumes that the loop is not empty
        return {index: value}
    if is_provably_at_least(value - first, 0, scope) and is_provably_at_least(last - value, 0, scope):
        return {index: value}
    return None


def build_kronecker_delta(left: sp.Expr, right: sp.Expr, scope: Loops) -> sp.Expr:
    """Return 0 or 1 if the bounds of `scope` decide `left == right`, and a symbolic delta otherwise."""
    if is_provably_at_least(left - right, 1, scope) or is_provably_at_least(right - left, 1, scope):
        return sp.S.Zero
    if is_provably_at_least(left - right, 0, scope) and is_provably_at_least(right - left, 0, scope):
        return sp.S.One
    subscripts = sorted((left, right), key=lambda expr: (not expr.is_Symbol, sp.default_sort_key(expr)))
    return KroneckerDeltaEntry(*subscripts)


def _solve_by_loop_interchange(
    index: sp.Symbol,
    value: sp.Expr,
    outer_index: sp.Symbol,
    span_by_index: dict[sp.Symbol, sp.Tuple],
    scope: Loops,
) -> dict[sp.Symbol, sp.Expr] | None:
    """In a triangular sum over j ≤ i, j = k occurs exactly for i ≥ k: narrow the outer loop to those i."""
    for dependent_end, fixed_end, sign in ((1, 0, 1), (0, 1, -1)):
        offset = span_by_index[index][dependent_end] - outer_index
        fixed_limit = span_by_index[index][fixed_end]
        outer_limits = list(span_by_index[outer_index])
        if (
            not find_free_indices(sp.Tuple(offset, fixed_limit, *outer_limits))
            and is_provably_at_least(sign * (value - fixed_limit), 0, scope)
            and is_provably_at_least(sign * (value - offset - outer_limits[fixed_end]), 0, scope)
            and is_provably_at_least(sign * (outer_limits[dependent_end] - value + offset), -1, scope)
        ):
            outer_limits[fixed_end] = value - offset
            span_by_index[outer_index] = sp.Tuple(*outer_limits)
            return {index: value}
    return None


def is_provably_at_least(expr: sp.Expr, minimum: int, scope: Loops) -> bool:
    """Whether `expr >= minimum` on every iteration of `scope`, for all sizes of at least 1."""
    try:
        coefficients = (compute_subscript_bounds(expr, scope)[0] - minimum).as_coefficients_dict()
    except Error:
        return False
    is_increasing_in_sizes = all(
        term == 1 or (term.is_Symbol and term.is_real and coefficient > 0)
        for term, coefficient in coefficients.items()
    )
    return is_increasing_in_sizes and sum(coefficients.values()) >= 0
