"""Interval arithmetic with rational endpoints: an enclosure of an expression's range over its domain."""

import functools
from collections.abc import Iterable

import sympy as sp

from symdescent.ir.index_form import IndexProduct, IndexSum
from symdescent.ir.primitives import PRIMITIVES
from symdescent.transforms.term_matching import split_base_and_exponent

Interval = tuple[sp.Expr, sp.Expr]

_REAL_LINE: Interval = (-sp.oo, sp.oo)
_NONNEGATIVE_INTERVAL: Interval = (sp.S.Zero, sp.oo)
_EVALUATION_DIGITS = 30
_RELATIVE_PADDING = sp.Rational(1, 10**20)  # outward rounding, well above the error at `_EVALUATION_DIGITS`
# Outside these limits exact arithmetic is too slow, and a wider interval is returned.
_MIN_MAGNITUDE = 1e-100
_MAX_MAGNITUDE = 1e300
_MAX_DENOMINATOR = 10**60
_MAX_EXACT_ENDPOINT = 100


@functools.lru_cache(maxsize=2**14)
def compute_value_interval(expr: sp.Expr) -> Interval:
    if expr.is_number:
        return _compute_number_interval(expr)
    if expr.is_Symbol or expr.is_Indexed:
        return (sp.S.Zero if expr.is_nonnegative else -sp.oo), (sp.S.Zero if expr.is_nonpositive else sp.oo)
    if expr.is_Add:
        lows, highs = zip(*map(compute_value_interval, expr.args), strict=True)
        return sp.Add(*lows), sp.Add(*highs)
    if expr.is_Mul:
        return functools.reduce(_multiply_intervals, map(compute_value_interval, expr.args))
    if expr.is_Pow:
        return _compute_power_interval(*split_base_and_exponent(expr))
    if isinstance(expr, IndexSum):
        return _multiply_intervals(compute_value_interval(expr.body), _NONNEGATIVE_INTERVAL)
    if isinstance(expr, IndexProduct):
        return _NONNEGATIVE_INTERVAL if compute_value_interval(expr.body)[0] >= 0 else _REAL_LINE
    if isinstance(expr, sp.Piecewise):
        return _compute_interval_hull(
            endpoint for branch in expr.args for endpoint in compute_value_interval(branch.expr)
        )
    if isinstance(expr, sp.Max | sp.Min):
        extremum = max if isinstance(expr, sp.Max) else min
        lows, highs = zip(*map(compute_value_interval, expr.args), strict=True)
        return extremum(lows), extremum(highs)
    return _compute_function_call_interval(expr) if expr.func in PRIMITIVES else _REAL_LINE


def _compute_number_interval(number: sp.Expr) -> Interval:
    if number.is_Rational or number.is_Float:
        return sp.Rational(number), sp.Rational(number)
    value = number.evalf(_EVALUATION_DIGITS)
    if not value.is_Float or not _MIN_MAGNITUDE < abs(value) < _MAX_MAGNITUDE:
        return _REAL_LINE
    midpoint = sp.Rational(value)
    return midpoint - abs(midpoint) * _RELATIVE_PADDING, midpoint + abs(midpoint) * _RELATIVE_PADDING


def _compute_interval_hull(endpoints: Iterable[sp.Expr]) -> Interval:
    endpoints = sorted(endpoints)
    return endpoints[0], endpoints[-1]


def _multiply_intervals(left: Interval, right: Interval) -> Interval:
    return _compute_interval_hull(a * b if a and b else sp.S.Zero for a in left for b in right)


def _compute_power_interval(base: sp.Expr, exponent: sp.Expr) -> Interval:
    low, high = compute_value_interval(base)
    if exponent.is_even and low < 0:
        low, high = max(-high, sp.S.Zero), max(-low, high)
    if low < 0 and (exponent.is_odd or not exponent.is_Number):
        return (-sp.oo, sp.S.Zero) if high <= 0 and exponent.is_odd else _REAL_LINE
    if not exponent.is_Rational or max(abs(exponent.p), exponent.q) > _MAX_EXACT_ENDPOINT:
        return _NONNEGATIVE_INTERVAL
    low, high = max(low, sp.S.Zero), max(high, sp.S.Zero)
    minimizer, maximizer = (low, high) if exponent > 0 else (high, low)
    return (
        max(_compute_number_interval(minimizer**exponent)[0], sp.S.Zero)
        if _is_rational_within_exact_limit(minimizer)
        else sp.S.Zero,
        _compute_number_interval(maximizer**exponent)[1]
        if _is_rational_within_exact_limit(maximizer)
        else sp.oo,
    )


def _compute_function_call_interval(call: sp.Expr) -> Interval:
    primitive = PRIMITIVES[call.func]
    range_low, range_high = map(sp.nsimplify, primitive.value_range)
    if len(call.args) == 1 and primitive.monotonicity in ("rising", "falling"):
        endpoints = compute_value_interval(call.args[0])
        low, high = (
            _compute_number_interval(call.func(endpoint))
            if _is_rational_within_exact_limit(endpoint)
            else _REAL_LINE
            for endpoint in (endpoints if primitive.monotonicity == "rising" else endpoints[::-1])
        )
        return max(range_low, low[0]), min(range_high, high[1])
    return range_low, range_high


def _is_rational_within_exact_limit(endpoint: sp.Expr) -> bool:
    return bool(
        endpoint.is_Rational and abs(endpoint) <= _MAX_EXACT_ENDPOINT and endpoint.q < _MAX_DENOMINATOR
    )
