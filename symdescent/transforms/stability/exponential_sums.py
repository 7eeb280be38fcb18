"""Nested, weighted sums of exponentials, and the max shift that prevents their overflow.

See Blanchard, Higham and Higham, "Accurately computing the log-sum-exp and softmax functions" (2021).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import sympy as sp

from symdescent.ir.construction import build_piecewise
from symdescent.ir.index_form import IndexMaxShift, IndexSum, Loop, find_references
from symdescent.ir.special_functions import ApproximateLogAbs, FiniteMaxShift
from symdescent.transforms.term_matching import build_exp, remove_factors, split_weight_and_exp_argument

ExpressionRewriter = Callable[[sp.Expr], sp.Expr]


class ExponentialTerm(NamedTuple):
    """weight*exp(score), summed over the loops."""

    weight: sp.Expr
    score: sp.Expr
    loops: tuple[Loop, ...] = ()

    @property
    def log_magnitude(self) -> sp.Expr:
        """An estimate of the logarithm of its magnitude."""
        return self.score + ApproximateLogAbs(self.weight) if find_references(self.weight) else self.score

    def wrap_body_in_loop_reductions(self, reduction_type: type, body: sp.Expr) -> sp.Expr:
        return functools.reduce(lambda inner, loop: reduction_type(inner, *loop), reversed(self.loops), body)


@functools.lru_cache(maxsize=4096)
def has_exponential_factor(expr: sp.Expr) -> bool:
    weight, exponent = split_weight_and_exp_argument(expr)
    return exponent != 0 or _find_exponential_sum_factor(weight) is not None


def has_exponential_term_or_branch(expr: sp.Expr) -> bool:
    return any(map(has_exponential_factor, _get_summands_or_branches(expr)))


def extract_exponential_terms(
    expr: sp.Expr, rename_indices: ExpressionRewriter
) -> list[ExponentialTerm] | None:
    """The terms, or None if they are piecewise. `rename_indices` avoids capture by an inner sum's index."""
    weight, score = split_weight_and_exp_argument(expr)
    if (inner := _find_exponential_sum_factor(weight)) is None:
        return [ExponentialTerm(weight, score)]
    weight = rename_indices(remove_factors(weight, inner))
    score = rename_indices(score)
    all_terms = []
    loops = (inner.loop,) if isinstance(inner, IndexSum) else ()
    for part in _get_summands_or_branches(inner):
        if (
            isinstance(inner, sp.Piecewise)
            or (terms := extract_exponential_terms(part, rename_indices)) is None
        ):
            return None
        all_terms += [
            ExponentialTerm(weight * term.weight, score + term.score, loops + term.loops) for term in terms
        ]
    return all_terms


def build_max_shift(expr: sp.Expr) -> sp.Expr:
    """A finite estimate of the logarithm of the largest term's magnitude."""
    log_magnitude = _estimate_log_magnitude(expr)
    return log_magnitude if log_magnitude.func is FiniteMaxShift else FiniteMaxShift(log_magnitude)


def replace_exp_factor_in_each_term(expr: sp.Expr, build_power: ExpressionRewriter) -> sp.Expr:
    """`expr` with build_power(score) instead of exp(score) in each term. Other terms have the score 0."""
    weight, score = split_weight_and_exp_argument(expr)
    if (inner := _find_exponential_sum_factor(weight)) is None:
        return weight * build_power(score)
    return remove_factors(weight, inner) * _map_summands_or_branches(
        inner,
        lambda part: replace_exp_factor_in_each_term(
            part, lambda inner_score: build_power(inner_score + score)
        ),
    )


def shift_exponents(expr: sp.Expr, shift: sp.Expr) -> sp.Expr:
    """expr * exp(-shift), with the shift subtracted from each exponent."""
    return replace_exp_factor_in_each_term(expr, lambda score: build_exp(score - shift))


def _find_exponential_sum_factor(weight: sp.Expr) -> sp.Expr | None:
    """The first factor that is a sum or a Piecewise of exponentials."""
    return next(filter(has_exponential_term_or_branch, sp.Mul.make_args(weight)), None)


def _get_summands_or_branches(expr: sp.Expr) -> tuple[sp.Expr, ...]:
    if isinstance(expr, sp.Piecewise):
        return tuple(pair.expr for pair in expr.args)
    return (expr.body,) if isinstance(expr, IndexSum) else expr.args if expr.is_Add else ()


def _map_summands_or_branches(expr: sp.Expr, transform: ExpressionRewriter) -> sp.Expr:
    if isinstance(expr, sp.Piecewise):
        return build_piecewise(*((transform(value), condition) for value, condition in expr.args))
    return (
        IndexSum(transform(expr.body), *expr.loop)
        if isinstance(expr, IndexSum)
        else sp.Add(*map(transform, expr.args))
    )


def _estimate_log_magnitude(expr: sp.Expr) -> sp.Expr:
    if expr == 0:
        return -sp.oo
    weight, log_magnitude = split_weight_and_exp_argument(expr)
    if (inner := _find_exponential_sum_factor(weight)) is not None:
        weight = remove_factors(weight, inner)
        if isinstance(inner, IndexSum):
            log_magnitude += IndexMaxShift(_estimate_log_magnitude(inner.body), *inner.loop)
        else:
            log_magnitude += (
                FiniteMaxShift(*map(_estimate_log_magnitude, inner.args))
                if inner.is_Add
                else _map_summands_or_branches(inner, _estimate_log_magnitude)
            )
    return ExponentialTerm(weight, log_magnitude).log_magnitude
