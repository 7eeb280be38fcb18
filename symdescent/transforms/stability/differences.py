"""Differences f(b + d) - f(b), whose terms cancel where d is small beside b.

The increment d is found by symbolic subtraction, so it is free of the rounding error of b + d.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import sympy as sp

from symdescent.ir.construction import build_piecewise
from symdescent.ir.decompositions import STIRLING_START, build_asymptotic_log_gamma_difference
from symdescent.ir.index_form import Reduction, find_referenced_names
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.ir.special_functions import (
    Hypot,
    Log1p,
    LogAbs,
    LogAbsGamma,
    OpaqueQuotient,
    XLogX,
    ZeroSafeProduct,
)
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions
from symdescent.transforms.stability.indeterminate_forms import guard_cancellation_near_zero
from symdescent.transforms.stability.series_guards import MAX_GUARDED_TERM_COUNT
from symdescent.transforms.term_matching import build_exp, remove_factors, split_base_and_exponent

_BASE, _INCREMENT = sp.Dummy("b"), sp.Dummy("d")
_LOG, _LOG_GAMMA = "log", -1  # the other kinds are the orders of polygamma

type _FunctionKind = str | int


class _WeightedCall(NamedTuple):
    term: sp.Expr
    weight: sp.Expr
    kind: _FunctionKind
    argument: sp.Expr


class _Replacement(NamedTuple):
    """Where `condition` holds, `value` equals the sum of `terms`."""

    terms: tuple[sp.Expr, ...]
    value: sp.Expr
    condition: sp.Basic


def guard_differences(expr: sp.Expr, parameters: frozenset[str]) -> sp.Expr:
    """`expr` with stable branches for differences of logarithms, gamma functions and square roots."""

    def is_variable(node: sp.Basic) -> bool:
        return not parameters.isdisjoint(find_referenced_names(node))

    def guard_node(node: sp.Basic) -> sp.Basic:
        if node.is_Add and len(node.args) <= MAX_GUARDED_TERM_COUNT:
            if replacement := _find_call_difference(node, is_variable) or _find_root_difference(node):
                terms, value, condition = replacement
                others = sp.Add(*(term for term in node.args if term not in terms))
                guard = build_piecewise((value, condition), (sp.Add(*terms), True))
                return guard + (guard_node(others) if others.is_Add else others)
        elif node.func in (sp.log, LogAbs) and is_variable(node):
            return _guard_log_of_quotient(node)
        elif node.is_Pow and is_variable(node.exp):
            return _guard_power_of_quotient(node)
        return node

    return rewrite_bottom_up(expr, guard_node)


def _get_terms(expr: sp.Expr) -> tuple[sp.Expr, ...]:
    return sp.Add.make_args(sp.expand_mul(expr, deep=False))


def _find_increment(minuend: sp.Expr, subtrahend: sp.Expr) -> sp.Expr | None:
    """minuend - subtrahend, if they share a term and differ."""
    first, second = _get_terms(minuend), _get_terms(subtrahend)
    if set(first).isdisjoint(second) or set(first) == set(second):
        return None
    return sp.Add(*first, *(-term for term in second))


def _is_small_beside(increment: sp.Expr, base: sp.Expr) -> sp.Basic:
    """Whether `base` is positive and over twice the magnitude of `increment`."""
    return apply_unevaluated(sp.Lt, 2 * apply_unevaluated(sp.Abs, increment), base)


def _match_weighted_call(term: sp.Expr) -> _WeightedCall | None:
    factors = [
        inner
        for factor in sp.Mul.make_args(term)
        for part in (factor.args if factor.func is ZeroSafeProduct else [factor])
        for inner in sp.Mul.make_args(part)
    ]
    for index, call in enumerate(factors):
        if call.func in (sp.log, LogAbs, Log1p, XLogX) and not call.has(sp.exp, Reduction):
            kind: _FunctionKind = _LOG
        elif call.func in (sp.loggamma, LogAbsGamma, sp.polygamma):
            kind = int(call.args[0]) if call.func is sp.polygamma else _LOG_GAMMA
        else:
            continue
        if not call.is_number:
            argument = call.args[-1] + int(call.func is Log1p)
            weight = sp.Mul(*factors[:index], *factors[index + 1 :], argument if call.func is XLogX else 1)
            return _WeightedCall(term, weight, kind, argument)
    return None


def _find_call_difference(expr: sp.Add, is_variable: Callable[[sp.Basic], bool]) -> _Replacement | None:
    """The pair of calls of one function whose arguments share the most terms that depend on a parameter."""
    calls = [call for term in expr.args if (call := _match_weighted_call(term))]
    candidates = []
    for first, second in itertools.permutations(calls, 2):
        if (
            first.kind != second.kind
            or (increment := _find_increment(first.argument, second.argument)) is None
        ):
            continue
        shared_terms = set(_get_terms(first.argument)) & set(_get_terms(second.argument))
        weight_sum = sp.Add(*_get_terms(first.weight), *_get_terms(second.weight))
        has_opposite_weights = weight_sum == 0 or (
            first.kind == _LOG and set(_get_terms(-second.weight)) < set(_get_terms(first.weight))
        )
        if has_opposite_weights and (shared_count := sum(map(is_variable, shared_terms))):
            rank = -shared_count, len(_get_terms(increment)), len(_get_terms(second.argument))
            candidates.append((rank, first, second, increment, weight_sum))
    if not candidates:
        return None
    _, first, second, increment, weight_sum = min(candidates, key=lambda candidate: candidate[0])
    base, terms = second.argument, (first.term, second.term)
    if first.kind == _LOG:
        value = weight_sum * apply_unevaluated(sp.log, first.argument)
        value -= second.weight * apply_unevaluated(Log1p, increment / base)
        return _Replacement(terms, value, _is_small_beside(increment, base))
    value = substitute_subexpressions(
        _differentiate_log_gamma_difference(int(first.kind) + 1),
        {_BASE: OpaqueQuotient(base, 1), _INCREMENT: OpaqueQuotient(increment, 1)},
    )
    is_large = apply_unevaluated(sp.Gt, apply_unevaluated(sp.Min, base, first.argument), STIRLING_START)
    return _Replacement(terms, first.weight * OpaqueQuotient(value, 1), is_large)


@functools.cache
def _differentiate_log_gamma_difference(order: int) -> sp.Expr:
    if order == 0:
        return build_asymptotic_log_gamma_difference(_BASE, _INCREMENT)
    return differentiate_expression(_differentiate_log_gamma_difference(order - 1), _BASE)


def _match_square_root(factor: sp.Expr) -> sp.Expr | None:
    """The radicand of `factor`, or None if it is no square root."""
    if factor.func is Hypot:
        return sp.Add(*(component**2 for component in factor.args))
    is_root = factor.is_Pow and factor.exp.is_Number and float(factor.exp) == 0.5 and not factor.is_number
    return factor.base if is_root else None


def _find_root_difference(expr: sp.Add) -> _Replacement | None:
    """sqrt(b**2 + d) - b is d/(sqrt(b**2 + d) + b). b may be a square root too."""
    for term in expr.args:
        for root in sp.Mul.make_args(term):
            if (radicand := _match_square_root(root)) is None or radicand.has(Reduction):
                continue
            weight = remove_factors(term, root)
            for other in expr.args:
                base = -other / weight
                square = _match_square_root(base) or base**2
                if (
                    other == term
                    or base.is_number
                    or (increment := _find_increment(radicand, square)) is None
                ):
                    continue
                if base.is_negative is not True and not all(
                    shared.is_number for shared in set(_get_terms(radicand)) & set(_get_terms(square))
                ):
                    is_near = _is_small_beside(increment / apply_unevaluated(sp.Abs, base), base)
                    is_positive = apply_unevaluated(sp.Gt, base, 0)
                    return _Replacement(
                        (term, other), weight * increment / (root + base), sp.And(is_positive, is_near)
                    )
    return None


def _split_quotient_near_one(expr: sp.Expr) -> tuple[sp.Expr, sp.Expr] | None:
    """d and b, where `expr` is (b + d)/b and d has fewer terms than the two together."""
    if expr.has(sp.exp, Reduction):
        return None
    divisors, numerators = sp.sift(
        sp.Mul.make_args(expr), lambda factor: split_base_and_exponent(factor)[1] == -1, binary=True
    )
    base = sp.Mul(*(divisor.base for divisor in divisors))
    increment = _find_increment(sp.Mul(*numerators), base)
    return None if increment is None else (increment, base)


def _guard_log_of_quotient(call: sp.Expr) -> sp.Expr:
    if (quotient := _split_quotient_near_one(call.args[0])) is None:
        return call
    increment, base = quotient
    return build_piecewise(
        (apply_unevaluated(Log1p, increment / base), _is_small_beside(increment, base)), (call, True)
    )


def _guard_power_of_quotient(power: sp.Pow) -> sp.Expr:
    """(1 + x/n)**n, whose exponent multiplies the rounding error of its base."""
    quotient = _split_quotient_near_one(power.base)
    if quotient is None or set(find_referenced_names(power.base)).isdisjoint(
        find_referenced_names(power.exp)
    ):
        return power
    increment, base = quotient
    logarithm = apply_unevaluated(Log1p, increment / base)
    exponent = sp.Add(*(guard_cancellation_near_zero(term * logarithm) for term in _get_terms(power.exp)))
    return build_piecewise((build_exp(exponent), _is_small_beside(increment, base)), (power, True))
