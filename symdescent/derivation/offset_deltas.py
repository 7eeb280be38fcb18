"""Eliminates a Kronecker delta with an offset, as in a convolution, by narrowing the limits of the sums."""

import itertools

import sympy as sp

from symdescent.derivation.nodes import KroneckerDeltaEntry
from symdescent.derivation.simplification import build_sum_with_hoisted_factors
from symdescent.derivation.subscript_solving import is_provably_at_least
from symdescent.ir.construction import build_piecewise
from symdescent.ir.index_form import IndexSum, Loop, Loops, NameGenerator, Reduction, find_free_indices
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions
from symdescent.transforms.term_matching import remove_factors


class _RangeIndicator(sp.Expr):
    """`_RangeIndicator(value, first, last)`: 1 if first ≤ value ≤ last, and otherwise 0."""

    is_commutative = True
    is_number = False


def collapse_offset_deltas(expr: sp.Expr, name_generator: NameGenerator, *, allow_cases: bool) -> sp.Expr:
    """Rewrite Σᵢ rᵢ Σⱼ kⱼ δ(l, i + j) as the sum of rᵢ k[l − i] over those i for which l − i is in range.

    A range condition that no sum absorbs becomes a Piecewise if `allow_cases`. Otherwise `expr` is returned,
    because vectorised code evaluates the inactive branch, whose subscript is out of bounds.
    """
    if not expr.has(KroneckerDeltaEntry):
        return expr
    scope = tuple(
        Loop(index, *span)
        for span, indices in name_generator.indices_by_span.items()
        for index in indices
        if not find_free_indices(sp.Tuple(*span))
    )

    def distribute_over_deltas(index_sum: IndexSum) -> sp.Expr | None:
        for factor in sp.Mul.make_args(index_sum.body):
            if factor.is_Add and factor.has(KroneckerDeltaEntry):
                cofactor = remove_factors(index_sum.body, factor)
                terms = [_eliminate_delta(IndexSum(cofactor * term, *index_sum.loop)) for term in factor.args]
                if None not in terms:
                    return sp.Add(*terms)
        return None

    def collapse_sum(node: sp.Basic) -> sp.Basic:
        if not isinstance(node, IndexSum):
            return node
        return _eliminate_delta(node) or _narrow_limits(node, scope) or distribute_over_deltas(node) or node

    collapsed = rewrite_bottom_up(expr, collapse_sum)
    if not collapsed.has(_RangeIndicator):
        return collapsed
    return _convert_indicators_to_cases(collapsed) if allow_cases else expr


def _solve_for_index(difference: sp.Expr, index: sp.Symbol) -> sp.Expr | None:
    """Solve `difference` = 0, if the coefficient of `index` is ±1."""
    solutions = (index - sign * difference for sign in (1, -1))
    return next((value for value in solutions if index not in find_free_indices(value)), None)


def _eliminate_delta(index_sum: IndexSum) -> sp.Expr | None:
    index, first, last = index_sum.loop
    bound_indices = {reduction.loop.index for reduction in index_sum.body.atoms(Reduction)}
    for factor in sp.Mul.make_args(index_sum.body):
        if isinstance(factor, KroneckerDeltaEntry):
            value = _solve_for_index(factor.args[0] - factor.args[1], index)
            if (
                value is not None
                and not value.has(sp.Indexed)
                and not find_free_indices(value) & bound_indices
            ):
                term = substitute_subexpressions(remove_factors(index_sum.body, factor), {index: value})
                return term * _RangeIndicator(value, first, last)
    return None


def _narrow_limits(index_sum: IndexSum, scope: Loops) -> sp.Expr | None:
    index, first, last = index_sum.loop
    lower_limits, upper_limits, absorbed = [first], [last], []
    for factor in sp.Mul.make_args(index_sum.body):
        if isinstance(factor, _RangeIndicator):
            value, *ends = factor.args
            limits = [_solve_for_index(value - end, index) for end in ends]
            if None not in limits and not sp.Tuple(*ends).has(index):
                lower, upper = limits if value.coeff(index) == 1 else limits[::-1]
                lower_limits.append(lower)
                upper_limits.append(upper)
                absorbed.append(factor)
    if not absorbed:
        if any(isinstance(factor, _RangeIndicator) for factor in sp.Mul.make_args(index_sum.body)):
            return build_sum_with_hoisted_factors(index_sum.body, [index_sum.loop])  # for an outer sum
        return None
    loop = Loop(
        index,
        _build_max_or_min_of_binding_limits(lower_limits, 1, scope),
        _build_max_or_min_of_binding_limits(upper_limits, -1, scope),
    )
    narrowed = build_sum_with_hoisted_factors(remove_factors(index_sum.body, *absorbed), [loop])
    pairs = itertools.product(lower_limits[1:], upper_limits), itertools.product([first], upper_limits[1:])
    if all(is_provably_at_least(upper - lower, -1, scope) for lower, upper in itertools.chain(*pairs)):
        return narrowed
    # SymPy negates a sum whose limits are reversed.
    indicators = [factor for factor in sp.Mul.make_args(narrowed) if isinstance(factor, _RangeIndicator)]
    is_nonempty = sp.Le(loop.first, loop.last, evaluate=False)
    return sp.Mul(
        *indicators, build_piecewise((remove_factors(narrowed, *indicators), is_nonempty), (0, True))
    )


def _build_max_or_min_of_binding_limits(limits: list[sp.Expr], sign: int, scope: Loops) -> sp.Expr:
    """The maximum of `limits` for `sign` 1 and the minimum for −1, without the limits that never bind."""
    remaining = list(dict.fromkeys(limits))
    for limit in remaining[:]:
        if any(
            other != limit and is_provably_at_least(sign * (other - limit), 0, scope) for other in remaining
        ):
            remaining.remove(limit)
    return (sp.Max if sign == 1 else sp.Min)(*remaining, evaluate=False) if remaining[1:] else remaining[0]


def _convert_indicators_to_cases(expr: sp.Basic) -> sp.Basic:
    def convert_product(node: sp.Basic) -> sp.Basic:
        indicators = [factor for factor in sp.Mul.make_args(node) if isinstance(factor, _RangeIndicator)]
        if not node.is_Mul or not indicators:
            return node
        return build_cases(remove_factors(node, *indicators), *indicators)

    def build_cases(value: sp.Expr, *indicators: sp.Expr) -> sp.Expr:
        conditions = [
            relation(indicator.args[0], end, evaluate=False)
            for indicator in indicators
            for relation, end in zip((sp.Ge, sp.Le), indicator.args[1:], strict=True)
        ]
        return build_piecewise((value, sp.And(*conditions)), (0, True))

    expr = rewrite_bottom_up(expr, convert_product)
    return substitute_subexpressions(
        expr, {node: build_cases(sp.S.One, node) for node in expr.atoms(_RangeIndicator)}
    )
