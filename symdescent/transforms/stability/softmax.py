"""Log-sum-exp and softmax for kernels: free of overflow, and accurate where one score dominates."""

import itertools
from collections.abc import Iterator

import sympy as sp

from symdescent.ir.index_form import IndexSum, Loop, build_sum, find_free_indices
from symdescent.ir.primitives import apply_unevaluated, may_be_infinite
from symdescent.ir.special_functions import (
    MAX_PAIRWISE_LOGADDEXP_TERMS,
    Expm1,
    FiniteMaxShift,
    Log1p,
    LogNearOne,
    OpaqueSum,
    Select,
    Sigmoid,
    SoftmaxResidual,
    Softplus,
    ZeroSafeProduct,
)
from symdescent.ir.traversal import substitute_subexpressions
from symdescent.transforms.stability.exponential_sums import (
    ExponentialTerm,
    ExpressionRewriter,
    build_max_shift,
    extract_exponential_terms,
    has_exponential_factor,
    has_exponential_term_or_branch,
    replace_exp_factor_in_each_term,
    shift_exponents,
)
from symdescent.transforms.term_matching import (
    is_positive_constant,
    iterate_terms_with_function_factor,
    remove_factors,
    split_base_and_exponent,
    split_weight_and_exp_argument,
)
lazy from symdescent.transforms.stability.log_sum_exp_split import LogSumExpSplit, canonicalize_bound_indices

_MAX_SPLIT_TERM_COUNT = 12  # of a sum that is written out; longer ones are rerolled into loops

# The other terms of a sum that a cancellation uses, and the replacement for them and the matched term.
type CancellationCandidates = Iterator[tuple[list[sp.Expr], sp.Expr]]


def expand_log_of_softmax(call: sp.Basic) -> sp.Basic:
    """log(a/S) as log(a) - log(S) for a positive sum of exponentials, so that a/S cannot underflow."""
    for factor in sp.Mul.make_args(call.args[0]) if call.func is sp.log else ():
        base, power = split_base_and_exponent(factor)
        if power.is_Integer and power < 0 and base.has(IndexSum) and has_exponential_term_or_branch(base):
            terms = extract_exponential_terms(base, lambda part: part)
            if terms and all(is_positive_constant(term.weight) for term in terms):
                numerator = apply_unevaluated(sp.log, remove_factors(call.args[0], factor))
                return expand_log_of_softmax(numerator) + power * apply_unevaluated(sp.log, base)
    return call


class SoftmaxRewriter:
    """Rewrites the nodes of one expression bottom-up. `rename_indices` makes bound indices unique."""

    def __init__(self, rename_indices: ExpressionRewriter, is_second_order: bool) -> None:
        self._rename_bound_indices = rename_indices
        self._is_second_order = is_second_order
        self._split_by_logarithm: dict[sp.Expr, LogSumExpSplit] = {}
        self._split_by_denominator: dict[sp.Expr, LogSumExpSplit] = {}

    def stabilize_log_sum_exp(self, call: sp.Expr) -> sp.Expr:
        """A `log` or a `Log1p`."""
        argument, is_log1p = call.args[0], call.func is Log1p
        if is_log1p and (residual := self._try_fuse_softmax_residual(argument, sp.S.One)) is not None:
            return LogNearOne(argument, residual)
        if not has_exponential_factor(argument):
            return call
        if split := self._try_split_off_argmax_term(argument + int(is_log1p)):
            self._split_by_logarithm[result := OpaqueSum(split.max_score, split.log_sum_minus_max_score)] = (
                split
            )
            return result
        if is_log1p:
            shift = self._rename_bound_indices(FiniteMaxShift(0, build_max_shift(argument)))
            return shift + apply_unevaluated(
                Log1p, apply_unevaluated(Expm1, -shift) + shift_exponents(argument, shift)
            )
        shift = self._rename_bound_indices(build_max_shift(argument))
        return shift + apply_unevaluated(sp.log, shift_exponents(argument, shift))

    def stabilize_softmax_quotient(self, product: sp.Expr) -> sp.Expr:
        """Divide both sides of a softmax-like quotient by the largest term of the denominator."""
        if not has_exponential_factor(product):
            return product
        numerator, exponential_sums, shift = [], [], sp.S.Zero
        for factor in sp.Mul.make_args(product):
            base, power = split_base_and_exponent(factor)
            if base.func is Sigmoid and split_weight_and_exp_argument(product)[1] != 0:
                shift += power * apply_unevaluated(Softplus, -base.args[0])
            elif power.is_Number and power < 0 and has_exponential_term_or_branch(base):
                exponential_sums.append((base, -power))
            else:
                numerator.append(factor)
        if len(exponential_sums) == 1 and (split := self._try_split_off_argmax_term(exponential_sums[0][0])):
            self._split_by_denominator[split.shifted_sum], degree = split, exponential_sums[0][1]
            shifted_numerator = replace_exp_factor_in_each_term(
                sp.Mul(*numerator), lambda score: split.build_softmax_numerator(score - shift, degree)
            )
            return shifted_numerator / split.shifted_sum**degree
        denominators = []
        for base, count in exponential_sums:
            base_shift = self._rename_bound_indices(build_max_shift(base))
            denominators.append(shift_exponents(base, base_shift) ** -count)
            shift += count * base_shift
        return product if shift == 0 else sp.Mul(shift_exponents(sp.Mul(*numerator), shift), *denominators)

    def fuse_softmax_or_logsumexp_difference(self, expr: sp.Expr) -> sp.Expr:
        """Fuse softmax minus a label, or log-sum-exp minus a score."""
        if self._split_by_denominator and len(expr.args) == 2:
            for term, other in (expr.args, expr.args[::-1]):
                if (residual := self._try_fuse_softmax_residual(term, other)) is not None:
                    return residual
        return self._cancel_max_scores(expr) if self._split_by_logarithm else expr

    def _try_split_off_argmax_term(self, expr: sp.Expr) -> LogSumExpSplit | None:
        terms = extract_exponential_terms(expr, self._rename_bound_indices)
        if (
            terms
            and len(terms) <= _MAX_SPLIT_TERM_COUNT
            and (terms[MAX_PAIRWISE_LOGADDEXP_TERMS:] or any(term.loops for term in terms))
        ):
            return LogSumExpSplit(terms, self._rename_bound_indices, self._is_second_order)
        return None

    def _try_fuse_softmax_residual(self, term: sp.Expr, other: sp.Expr) -> sp.Expr | None:
        """term + other, if the term is a softmax."""
        for factor in sp.Mul.make_args(term):
            if factor.is_Pow and factor.exp == -1 and (split := self._split_by_denominator.get(factor.base)):
                return SoftmaxResidual(
                    remove_factors(term, factor), split.argmax_term, split.remaining_sum, -other
                )
        return None

    def _cancel_max_scores(self, expr: sp.Expr) -> sp.Expr:
        """Extract the maximum score from each log-sum-exp, and cancel it against a subtracted score."""
        for term in sp.Add.make_args(expr):
            for factor in sp.Mul.make_args(term):
                if factor.is_Add or factor.is_Mul or not self._has_log_sum_exp(factor):
                    continue
                iterate_cancellations = (
                    self._iterate_logsumexp_minus_score_rewrites
                    if factor in self._split_by_logarithm
                    else self._iterate_merges_of_separate_row_sums
                )
                others = [other for other in sp.Add.make_args(expr) if other != term]
                for used, result in iterate_cancellations(remove_factors(term, factor), factor, others):
                    return result + self._cancel_max_scores(
                        sp.Add(*(other for other in others if other not in used))
                    )
        return expr

    def _has_log_sum_exp(self, expr: sp.Expr) -> bool:
        if expr.is_Add or expr.is_Mul:
            return any(map(self._has_log_sum_exp, expr.args))
        return (
            self._has_log_sum_exp(expr.body)
            if isinstance(expr, IndexSum)
            else expr in self._split_by_logarithm
        )

    def _iterate_merges_of_separate_row_sums(
        self, weight: sp.Expr, row_sum: sp.Expr, others: list[sp.Expr]
    ) -> CancellationCandidates:
        """The two terms of a loss are often written as separate sums over the rows."""
        for other in others:
            for scale, body in self._iterate_factor_and_summand_matches(other, (row_sum.loop,)):
                common_factor = _find_common_factor(weight, scale)
                merged_body = sp.Add(
                    *(
                        self._rename_bound_indices(weight / common_factor) * summand
                        for summand in sp.Add.make_args(row_sum.body)
                    ),
                    *(scale / common_factor * summand for summand in sp.Add.make_args(body)),
                )
                if (cancelled := self._cancel_max_scores(merged_body)) != merged_body:
                    yield [other], common_factor * IndexSum(cancelled, *row_sum.loop)

    def _iterate_logsumexp_minus_score_rewrites(
        self, weight: sp.Expr, call: sp.Expr, others: list[sp.Expr]
    ) -> CancellationCandidates:
        """Cancel against one score, as in w[0] or z[i, y[i]], or else against a weighted sum of scores."""
        split = self._split_by_logarithm[call]
        by_canonical_form = {canonicalize_bound_indices(other): other for other in others}
        for score, indicator in split.iterate_scores_with_argmax_indicators(sp.Add(*others)):
            for parts in ([score], sp.Add.make_args(score)):
                expected_terms = [
                    canonicalize_bound_indices(summand)
                    for part in parts
                    for summand in sp.Add.make_args(-weight * part)
                ]
                if all(summand in by_canonical_form for summand in expected_terms):
                    score_difference = Select(
                        indicator, 0, split.max_score - self._rename_bound_indices(score)
                    )
                    yield (
                        [by_canonical_form[summand] for summand in expected_terms],
                        weight * OpaqueSum(score_difference, split.log_sum_minus_max_score),
                    )
        for other, index in itertools.product(others, range(len(split.terms))):
            linear, remainder = self._split_max_score_and_remainder(other)
            for score_difference in self._iterate_argmax_minus_label_sums(
                weight, split.terms[index], split.argmax_indicators[index], linear
            ):
                other_max_scores = sp.Add(*split.max_score_terms[:index], *split.max_score_terms[index + 1 :])
                yield (
                    [other],
                    OpaqueSum(
                        score_difference + weight * other_max_scores,
                        weight * split.log_sum_minus_max_score + remainder,
                    ),
                )

    def _iterate_argmax_minus_label_sums(
        self, weight: sp.Expr, term: ExponentialTerm, indicator: sp.Expr, other: sp.Expr
    ) -> Iterator[sp.Expr]:
        """weight*Σ indicator*score + Σ label*score as one sum, in which a correct label cancels exactly."""
        indices = {loop.index for loop in term.loops}
        score_factors = [
            factor for factor in sp.Mul.make_args(term.score) if indices & find_free_indices(factor)
        ]
        for scale, body in (
            self._iterate_factor_and_summand_matches(other, term.loops) if score_factors else ()
        ):
            if (label := _remove_equivalent_factors(body, score_factors)) is not None:
                score_weight = self._rename_bound_indices(weight * remove_factors(term.score, *score_factors))
                common_factor = _find_common_factor(score_weight, scale)
                residual = score_weight / common_factor * indicator + scale / common_factor * label
                score = sp.Mul(*score_factors)
                yield common_factor * term.wrap_body_in_loop_reductions(
                    IndexSum, ZeroSafeProduct(residual, score) if may_be_infinite(score) else residual * score
                )

    def _split_max_score_and_remainder(self, term: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        """Split a log-sum-exp `term` into its maximum score and the remainder."""
        for _, weight, call in iterate_terms_with_function_factor(term, OpaqueSum):
            if (split := self._split_by_logarithm.get(call)) and len(split.terms) == 1:
                max_score = split.terms[0].wrap_body_in_loop_reductions(
                    IndexSum, split.argmax_indicators[0] * split.terms[0].score
                )
                return weight * max_score, weight * split.log_sum_minus_max_score
        return term, sp.S.Zero

    def _iterate_factor_and_summand_matches(
        self, term: sp.Expr, loops: tuple[Loop, ...]
    ) -> Iterator[tuple[sp.Expr, sp.Expr]]:
        """Each (factor, body) for which `term` is factor times the sum of body over `loops`."""
        if not loops:
            yield sp.S.One, term
            return
        for _, scale, inner in (
            ()
            if term.is_Add
            else iterate_terms_with_function_factor(self._rename_bound_indices(term), IndexSum)
        ):
            for index, body in _iterate_loop_interchanges(inner, loops[0]):
                for factor, inner_body in self._iterate_factor_and_summand_matches(
                    substitute_subexpressions(body, {index: loops[0].index}), loops[1:]
                ):
                    yield scale, factor * inner_body


def _iterate_loop_interchanges(nest: IndexSum, loop: Loop) -> Iterator[tuple[sp.Symbol, sp.Expr]]:
    """The index and the body of `nest`, for each loop like `loop` that can be made its outermost."""
    if nest.loop.span == loop.span:
        yield nest.loop.index, nest.body
    if not nest.body.is_Add and nest.loop.index not in find_free_indices(sp.Tuple(*loop.span)):
        for _, scale, inner in iterate_terms_with_function_factor(nest.body, IndexSum):
            for index, body in _iterate_loop_interchanges(inner, loop):
                yield index, build_sum(scale * body, nest.loop)


def _find_common_factor(a: sp.Expr, b: sp.Expr) -> sp.Expr:
    return sp.Mul(*(factor for factor in sp.Mul.make_args(a) if factor in sp.Mul.make_args(b)))


def _remove_equivalent_factors(product: sp.Expr, factors: list[sp.Expr]) -> sp.Expr | None:
    by_canonical_form = {canonicalize_bound_indices(factor): factor for factor in sp.Mul.make_args(product)}
    matches = [by_canonical_form.get(canonicalize_bound_indices(factor)) for factor in factors]
    return None if None in matches else remove_factors(product, *matches)
