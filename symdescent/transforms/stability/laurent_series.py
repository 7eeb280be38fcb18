"""Truncated Laurent series in one variable, with numerical coefficients of extended precision.

The recurrences are those of Knuth, The Art of Computer Programming, volume 2, section 4.7.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mpmath
import sympy as sp

from symdescent.ir.primitives import compute_primitive_partials
from symdescent.ir.special_functions import (
    Expm1,
    Hypot,
    Log1p,
    LogCosh,
    Sigmoid,
    Softplus,
    XLogX,
)

VARIABLE = sp.Dummy("v")

_DIGIT_COUNT = 80
_ZERO_TOLERANCE = 1e-70  # relative to the terms of a sum: a smaller coefficient is round-off error
_CONTEXT = mpmath.MPContext()  # the precision of the global context belongs to the user
_CONTEXT.dps = _DIGIT_COUNT

_DEFINITIONS: dict[type, Callable[..., sp.Expr]] = {
    sp.tan: lambda x: sp.sin(x) / sp.cos(x),
    sp.cot: lambda x: sp.cos(x) / sp.sin(x),
    sp.sec: lambda x: 1 / sp.cos(x),
    sp.csc: lambda x: 1 / sp.sin(x),
    sp.tanh: lambda x: sp.sinh(x) / sp.cosh(x),
    sp.coth: lambda x: sp.cosh(x) / sp.sinh(x),
    sp.sech: lambda x: 1 / sp.cosh(x),
    sp.csch: lambda x: 1 / sp.sinh(x),
    **{function: function.definition for function in (Expm1, Hypot, LogCosh, Sigmoid, Softplus, XLogX)},
}
# f, its derivative g, and the sign in g' = ±f.
_OSCILLATOR_EQUATIONS: dict[type, tuple[Callable[..., mpmath.mpf], Callable[..., mpmath.mpf], int]] = {
    sp.exp: (_CONTEXT.exp, _CONTEXT.exp, 1),
    sp.sinh: (_CONTEXT.sinh, _CONTEXT.cosh, 1),
    sp.cosh: (_CONTEXT.cosh, _CONTEXT.sinh, 1),
    sp.sin: (_CONTEXT.sin, _CONTEXT.cos, -1),
    sp.cos: (_CONTEXT.cos, lambda x: -_CONTEXT.sin(x), -1),
}
# The functions whose derivative is algebraic or exponential, and can be integrated term by term.
_ANTIDERIVATIVES: dict[type, Callable[..., mpmath.mpf]] = {
    sp.log: _CONTEXT.log,
    Log1p: _CONTEXT.log1p,
    **{
        function: getattr(_CONTEXT, function.__name__)
        for function in (sp.asin, sp.acos, sp.atan, sp.asinh, sp.atanh, sp.erf, sp.erfc)
    },
}
ANALYTIC_FUNCTIONS = frozenset([*_DEFINITIONS, *_OSCILLATOR_EQUATIONS, *_ANTIDERIVATIVES])


class NoSeriesError(Exception):
    """The expression has no real Laurent series at the center, or all its computed terms cancel."""


class LaurentSeries(NamedTuple):
    """The sum of coefficients[k]·t**(order + k). The first coefficient is not 0."""

    order: int
    coefficients: Sequence[mpmath.mpf]

    @property
    def truncation_order(self) -> int:
        return self.order + len(self.coefficients)

    def get_coefficient(self, power: int) -> mpmath.mpf:
        return self.coefficients[power - self.order] if power >= self.order else _CONTEXT.zero


@functools.lru_cache(maxsize=4096)
def expand_laurent_series(expr: sp.Expr, center: sp.Expr, term_count: int) -> LaurentSeries:
    """The series of a function of `VARIABLE` in t = VARIABLE - center. Cancellation shortens it."""

    def expand(node: sp.Expr) -> LaurentSeries:
        return expand_laurent_series(node, center, term_count)

    if expr.is_number:
        return _normalize_series(0, [_convert_constant(expr)] + [_CONTEXT.zero] * term_count)
    if expr == VARIABLE:
        return _normalize_series(0, [_convert_constant(center), _CONTEXT.one] + [_CONTEXT.zero] * term_count)
    if expr.is_Add:
        return _add_series(list(map(expand, expr.args)))
    if expr.is_Mul:
        return functools.reduce(_multiply_series, map(expand, expr.args))
    if expr.is_Pow and expr.exp.is_number:
        return _raise_series(expand(expr.base), _convert_constant(expr.exp))
    if expr.is_Pow:
        return expand(sp.exp(expr.exp * sp.log(expr.base, evaluate=False), evaluate=False))
    if expr.func in _DEFINITIONS:
        return expand(_DEFINITIONS[expr.func](*expr.args))
    if expr.func not in ANALYTIC_FUNCTIONS or (argument := expand(expr.args[0])).order < 0:
        raise NoSeriesError
    count = min(argument.truncation_order, term_count + argument.order)
    rates = [k * argument.get_coefficient(k) for k in range(1, count)]  # the derivative of the argument
    constant = argument.get_coefficient(0)
    if expr.func in _OSCILLATOR_EQUATIONS:
        function, derivative, sign = _OSCILLATOR_EQUATIONS[expr.func]
        values, derivatives = [function(constant)], [derivative(constant)]
        for k in range(1, count):
            values.append(_convolve_at(rates, derivatives, k - 1) / k)
            derivatives.append(sign * _convolve_at(rates, values, k - 1) / k)
        return _normalize_series(0, values)
    outer = expand(compute_primitive_partials(expr)[0])
    if outer.order < 0:
        raise NoSeriesError
    derivatives = [outer.get_coefficient(k) for k in range(outer.truncation_order)]
    integral = [
        _convolve_at(rates, derivatives, k) / (k + 1) for k in range(min(count - 1, len(derivatives)))
    ]
    return _normalize_series(0, [_ANTIDERIVATIVES[expr.func](constant), *integral])


def _convert_constant(constant: sp.Expr) -> mpmath.mpf:
    value = constant.evalf(_DIGIT_COUNT)
    if not (value.is_Number and value.is_finite):
        raise NoSeriesError
    return _CONTEXT.mpf(sp.Float(value, _DIGIT_COUNT)._mpf_)


def _normalize_series(order: int, coefficients: Sequence[mpmath.mpf]) -> LaurentSeries:
    start = next((k for k, coefficient in enumerate(coefficients) if coefficient), None)
    if start is None or coefficients[start].imag or not _CONTEXT.isfinite(coefficients[start]):
        raise NoSeriesError
    return LaurentSeries(order + start, coefficients[start:])


def _sum_without_roundoff(terms: Sequence[mpmath.mpf]) -> mpmath.mpf:
    total = _CONTEXT.fsum(terms)
    return total if abs(total) > _ZERO_TOLERANCE * _CONTEXT.fsum(terms, absolute=True) else _CONTEXT.zero


def _convolve_at(first: Sequence[mpmath.mpf], second: Sequence[mpmath.mpf], index: int) -> mpmath.mpf:
    return _CONTEXT.fdot(first[: index + 1], second[index::-1])


def _add_series(terms: Sequence[LaurentSeries]) -> LaurentSeries:
    powers = range(min(term.order for term in terms), min(term.truncation_order for term in terms))
    return _normalize_series(
        powers.start, [_sum_without_roundoff([term.get_coefficient(k) for term in terms]) for k in powers]
    )


def _multiply_series(first: LaurentSeries, second: LaurentSeries) -> LaurentSeries:
    count = min(len(first.coefficients), len(second.coefficients))
    return LaurentSeries(
        first.order + second.order,
        [_convolve_at(first.coefficients, second.coefficients, k) for k in range(count)],
    )


def _raise_series(base: LaurentSeries, power: mpmath.mpf) -> LaurentSeries:
    """J. C. P. Miller's recurrence. A fractional power needs a positive value at the center."""
    leading, *others = base.coefficients
    if not _CONTEXT.isint(power) and (base.order or leading < 0):
        raise NoSeriesError
    values = [leading**power]
    for k in range(1, len(base.coefficients)):
        weighted = [((power + 1) * j - k) * coefficient for j, coefficient in enumerate(others[:k], 1)]
        values.append(_convolve_at(weighted, values, k - 1) / (k * leading))
    return LaurentSeries(int(base.order * power), values)
