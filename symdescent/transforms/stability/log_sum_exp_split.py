"""Splits a sum of exponentials into its largest (argmax) term and the remaining sum.

Where one term dominates, the loss, 1 - p and p(1 - p) are determined by the remaining terms. So the sum is
written exp(max_score)*(argmax_term + remaining_sum), where `max_score` carries the derivative of the largest
score. Then `argmax_term` depends on no score, and no derivative is a difference of two numbers near 1.
"""

import functools
import itertools
from collections.abc import Iterator

import sympy as sp

from symdescent.ir.index_form import (
    IndexMaxShift,
    IndexSum,
    Reduction,
    find_free_indices,
    find_references,
    get_subscripts,
)
from symdescent.ir.special_functions import (
    FiniteMaxShift,
    IsZero,
    LogNearOne,
    OpaqueSum,
    Select,
    ShiftCorrection,
)
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions
from symdescent.transforms.stability.exponential_sums import ExponentialTerm, ExpressionRewriter
from symdescent.transforms.term_matching import build_exp

_NO_INDEX = -(2**53)  # below every index


class LogSumExpSplit:
    """The last of equal terms is the argmax. If there is none, as in an empty sum, all terms remain."""

    def __init__(
        self, terms: list[ExponentialTerm], rename_indices: ExpressionRewriter, is_second_order: bool
    ) -> None:
        self.terms = terms
        self.shift = rename_indices(
            FiniteMaxShift(
                *(term.wrap_body_in_loop_reductions(IndexMaxShift, term.log_magnitude) for term in terms)
            )
        )
        # For each term: 1 in the loop iteration that holds the maximum, and 0 elsewhere.
        self.argmax_indicators = self._build_argmax_indicators(rename_indices)
        self.max_score_terms = []
        argmax_terms = []
        remaining_terms = []
        shift_corrections = []
        for term, indicator in zip(terms, self.argmax_indicators, strict=True):
            power = build_exp(term.score - self.shift)
            self.max_score_terms.append(
                term.wrap_body_in_loop_reductions(IndexSum, Select(indicator, term.score, 0))
            )
            shift_corrections.append(
                term.wrap_body_in_loop_reductions(IndexSum, indicator * ShiftCorrection(term.score))
            )
            argmax_weight = term.weight * (1 if term.log_magnitude == term.score else FiniteMaxShift(power))
            argmax_terms.append(term.wrap_body_in_loop_reductions(IndexSum, indicator * argmax_weight))
            remaining_terms.append(
                term.wrap_body_in_loop_reductions(IndexSum, term.weight * Select(indicator, 0, power))
            )
        self.max_score = rename_indices(sp.Add(*self.max_score_terms))
        # 1, with the derivative of exp(-max_score). Per term, its curvature joins the Hessian's diagonal.
        self._shift_correction = rename_indices(
            OpaqueSum(1, sp.Add(*shift_corrections) if is_second_order else ShiftCorrection(self.max_score))
        )
        self.argmax_term = sp.Add(*argmax_terms)
        self.remaining_sum = self._shift_correction * sp.Add(*remaining_terms)
        self.shifted_sum = OpaqueSum(self.argmax_term, self.remaining_sum)

    @property
    def log_sum_minus_max_score(self) -> sp.Expr:
        """The logarithm of the sum, minus `max_score`."""
        logarithm = LogNearOne(OpaqueSum(self.argmax_term - 1, self.remaining_sum), self.shifted_sum)
        return OpaqueSum(self.shift - FiniteMaxShift(self.max_score), logarithm)

    def build_softmax_numerator(self, score: sp.Expr, count: sp.Expr) -> sp.Expr:
        """The numerator of exp(score)/sum**count, over the denominator shifted_sum**count."""
        power = build_exp(score - count * self.shift)
        for candidate, indicator in self.iterate_scores_with_argmax_indicators(score):
            if canonicalize_bound_indices(count * candidate) == canonicalize_bound_indices(score):
                return Select(indicator, FiniteMaxShift(power), power * self._shift_correction**count)
        return power * self._shift_correction**count

    def iterate_scores_with_argmax_indicators(self, expr: sp.Expr) -> Iterator[tuple[sp.Expr, sp.Expr]]:
        """The scores at the subscripts that occur in `expr`, each with its argmax indicator."""
        free_indices = find_free_indices(expr)
        subscripts = dict.fromkeys(
            subscript
            for reference in find_references(expr)
            for subscript in get_subscripts(reference)
            if find_free_indices(subscript) <= free_indices
        )
        for term, indicator in zip(self.terms, self.argmax_indicators, strict=True):
            indices = [loop.index for loop in term.loops]
            if term.score != 0 and find_free_indices(term.score).issuperset(indices):
                for combination in itertools.product(subscripts, repeat=len(indices)):
                    substitutions = dict(zip(indices, combination, strict=True))
                    yield (
                        substitute_subexpressions(canonicalize_bound_indices(term.score), substitutions),
                        substitute_subexpressions(indicator, substitutions),
                    )

    def _build_argmax_indicators(self, rename_indices: ExpressionRewriter) -> list[sp.Expr]:
        ties = [
            IsZero(term.log_magnitude - self.shift)
            * (1 - IsZero(term.weight) if find_references(term.weight) else 1)
            for term in self.terms
        ]

        def find_last_argmax_index(position: sp.Expr | int, term: ExponentialTerm, tie: sp.Expr) -> sp.Expr:
            return rename_indices(
                term.wrap_body_in_loop_reductions(IndexMaxShift, Select(tie, position, _NO_INDEX))
            )

        argmax_position = FiniteMaxShift(*map(find_last_argmax_index, itertools.count(), self.terms, ties))
        indicators = []
        for term_index, (term, tie) in enumerate(zip(self.terms, ties, strict=True)):
            indicator = IsZero(term_index - argmax_position) if self.terms[1:] else sp.S.One
            for loop in term.loops:
                indicator *= IsZero(loop.index - find_last_argmax_index(loop.index, term, tie * indicator))
            indicators.append(indicator)
        return indicators


@functools.lru_cache(maxsize=4096)
def canonicalize_bound_indices(expr: sp.Expr) -> sp.Expr:
    """A canonical form under renaming of bound indices (alpha equivalence)."""

    def rename_index(node: sp.Basic) -> sp.Basic:
        if not isinstance(node, Reduction):
            return node
        index, first, last = node.loop
        fresh_index = sp.Dummy("j", dummy_index=-1 - _compute_reduction_depth(node), integer=True)
        return node.func(substitute_subexpressions(node.body, {index: fresh_index}), fresh_index, first, last)

    return rewrite_bottom_up(expr, rename_index)


@functools.lru_cache(maxsize=4096)
def _compute_reduction_depth(expr: sp.Basic) -> int:
    return isinstance(expr, Reduction) + max(map(_compute_reduction_depth, expr.args), default=0)
