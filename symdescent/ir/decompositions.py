"""Numerically stable formulas for primitives, in terms of simpler ones.

The arguments are plain symbols. SymPy reorders sums and merges powers, so `OpaqueSum` and `OpaqueQuotient`
fix the order of operations wherever it matters.
"""

import functools
import math
import sys

import sympy as sp
from sympy import Eq, Expr, exp, log, sign, sqrt

from symdescent.ir.construction import build_piecewise
from symdescent.ir.special_functions import (
    Expm1,
    GammaSign,
    InverseMills,
    Log1p,
    LogAbsGamma,
    OpaqueQuotient,
    OpaqueSum,
    PowerOfTwoScale,
    Sigmoid,
    ZeroSafeProduct,
)

MIN_VANISHING_ORDER = 1e-12  # an order below it is 0, up to the rounding of fractional exponents
_EXP_DOMINANT_ARGUMENT = 40  # above it, 1 is negligible beside exp(x)
_LARGE_HYPERBOLIC_ARGUMENT = 1e17  # above it, asinh(x) and acosh(x) round to log(2*x)
_MAX_SCALE = 2.0**1000  # a scale and its reciprocal are both normal numbers
_MAX_SHIFT = 1e308  # finite, so that inf - shift is not NaN
# Left of this point, a continued fraction of this depth has converged to float64 precision.
_NORMAL_TAIL_START, _NORMAL_TAIL_DEPTH = -6, 24
# From this argument on, these terms of Stirling's series reach float64 precision.
STIRLING_START, _STIRLING_DENOMINATORS = 16, (12, -360, 1260, -1680, 1188)

_abs, _max, _min, _floor, _atan2 = (
    functools.partial(function, evaluate=False) for function in (sp.Abs, sp.Max, sp.Min, sp.floor, sp.atan2)
)


def _select(condition: sp.Basic, if_true: Expr | int, if_false: Expr | int) -> Expr:
    return build_piecewise((if_true, condition), (if_false, True))


def decompose_heaviside(x: Expr, at_zero: Expr = sp.S.Half) -> Expr:
    return build_piecewise((1, x > 0), (0, x < 0), (at_zero, True))


def decompose_sign(x: Expr) -> Expr:
    return build_piecewise((1, x > 0), (-1, x < 0), (x, True))


def decompose_max(a: Expr, b: Expr) -> Expr:
    return _select(a > b, a, b)


def decompose_min(a: Expr, b: Expr) -> Expr:
    return _select(a < b, a, b)


def decompose_equality_indicator(a: Expr, b: Expr = sp.S.Zero) -> Expr:
    return _select(Eq(a, b), 1, 0)


def decompose_select(flag: Expr, a: Expr, b: Expr) -> Expr:
    return _select(Eq(flag, 0), b, a)


def decompose_asin(x: Expr) -> Expr:
    return _atan2(x, sqrt((1 - x) * (1 + x)))


def decompose_acos(x: Expr) -> Expr:
    return _atan2(sqrt((1 - x) * (1 + x)), x)


def decompose_acot(x: Expr) -> Expr:
    return _atan2(_select(x >= 0, 1, -1), _abs(x))


def _sqrt_square_minus_one(x: Expr) -> Expr:
    return sqrt(x - 1) * sqrt(x + 1)


def decompose_asec(x: Expr) -> Expr:
    return _atan2(_sqrt_square_minus_one(_abs(x)), sign(x))


def decompose_acsc(x: Expr) -> Expr:
    return _atan2(sign(x), _sqrt_square_minus_one(_abs(x)))


def _half_exp(x: Expr) -> Expr:
    """exp(x)/2, which is finite a little beyond the overflow of exp(x)."""
    return OpaqueQuotient(exp(x / 2), 2) * exp(x / 2)


def decompose_sinh(x: Expr) -> Expr:
    expm1 = Expm1(_abs(x))
    is_large = _abs(x) > _EXP_DOMINANT_ARGUMENT
    return sign(x) * _select(is_large, _half_exp(_abs(x)), OpaqueSum(expm1, expm1 / (expm1 + 1)) / 2)


def decompose_cosh(x: Expr) -> Expr:
    return _half_exp(_abs(x)) + exp(-_abs(x)) / 2


def decompose_tanh(x: Expr) -> Expr:
    expm1 = Expm1(-2 * _abs(x))
    return -sign(x) * expm1 / (expm1 + 2)


def decompose_sech(x: Expr) -> Expr:
    return 2 * exp(-_abs(x)) / (1 + exp(-2 * _abs(x)))


def decompose_asinh(x: Expr) -> Expr:
    moderate = Log1p(_abs(x) + x**2 / (sqrt(1 + x**2) + 1))
    return sign(x) * _select(_abs(x) > _LARGE_HYPERBOLIC_ARGUMENT, log(_abs(x)) + log(2), moderate)


def decompose_acosh(x: Expr) -> Expr:
    moderate = Log1p(OpaqueSum(x - 1, _sqrt_square_minus_one(x)))
    return _select(x > _LARGE_HYPERBOLIC_ARGUMENT, log(x) + log(2), moderate)


def decompose_atanh(x: Expr) -> Expr:
    return sign(x) * Log1p(2 * _abs(x) / (1 - _abs(x))) / 2


def decompose_acoth(x: Expr) -> Expr:
    return sign(x) * Log1p(2 / (_abs(x) - 1)) / 2


def decompose_asech(x: Expr) -> Expr:
    return Log1p(sqrt((1 - x) * (1 + x))) - log(x)


def decompose_acsch(x: Expr) -> Expr:
    near_zero = _select(x >= 0, 1, -1) * (log(2) - log(_abs(x)))  # 1/x may overflow
    return _select(_abs(x) < 1 / _LARGE_HYPERBOLIC_ARGUMENT, near_zero, sp.asinh(1 / x))


def decompose_gamma_sign(x: Expr) -> Expr:
    half = _floor(x) / 2
    return _select((x < 0) & (_floor(half) < half) & (_floor(x) < x), -1, 1)


def decompose_loggamma(x: Expr) -> Expr:
    return build_piecewise((LogAbsGamma(x), GammaSign(x) > 0))


def _stirling_correction(x: Expr) -> Expr:
    return sp.Add(*(x ** -(2 * k + 1) / divisor for k, divisor in enumerate(_STIRLING_DENOMINATORS)))


def build_asymptotic_log_gamma_difference(x: Expr, increment: Expr) -> Expr:
    """log Γ(x + increment) - log Γ(x) without cancellation, for arguments from `STIRLING_START` on."""
    return (
        OpaqueSum((x - sp.S.Half) * Log1p(increment / x), -increment)
        + increment * log(x + increment)
        + OpaqueSum(_stirling_correction(x + increment), -_stirling_correction(x))
    )


def decompose_beta(a: Expr, b: Expr) -> Expr:
    small, large = _min(a, b), _max(a, b)
    asymptotic = -build_asymptotic_log_gamma_difference(large, small)
    is_asymptotic = (large >= STIRLING_START) & (a + b >= STIRLING_START)
    log_ratio = _select(is_asymptotic, asymptotic, LogAbsGamma(large) - LogAbsGamma(a + b))
    return (
        GammaSign(a) * GammaSign(b) * GammaSign(a + b) * exp(LogAbsGamma(small) + log_ratio, evaluate=False)
    )


def decompose_binomial(n: Expr, k: Expr) -> Expr:
    return 1 / ((n + 1) * sp.beta(OpaqueSum(n, -k) + 1, k + 1, evaluate=False))


def _softplus_correction(z: Expr) -> Expr:
    return Log1p(exp(-_abs(z)))


def decompose_softplus(z: Expr) -> Expr:
    return _max(z, 0) + _softplus_correction(z)


def decompose_sigmoid(z: Expr) -> Expr:
    return _select(z > 0, 1, exp(-_abs(z))) / (1 + exp(-_abs(z)))


def decompose_log1mexp(x: Expr) -> Expr:
    """Mächler, Accurately Computing log(1 - exp(-|a|)), 2012."""
    return _select(x < -math.log(2), Log1p(-exp(x)), log(-Expm1(x)))


def decompose_logcosh(x: Expr) -> Expr:
    return _select(2 * _abs(x) > _EXP_DOMINANT_ARGUMENT, _abs(x) - log(2), Log1p(2 * sp.sinh(x / 2) ** 2))


def decompose_logaddexp(a: Expr, b: Expr) -> Expr:
    return _max(a, b) + _select(Eq(a, b), log(2), _softplus_correction(a - b))  # a - b may be inf - inf


def decompose_cross_entropy(z: Expr, y: Expr) -> Expr:
    return ZeroSafeProduct(z, _select(z > 0, 1 - y, -y)) + _softplus_correction(z)


def decompose_sigmoid_residual(z: Expr, y: Expr) -> Expr:
    return _select(z > 0, OpaqueSum(1 - y, -Sigmoid(-z)), Sigmoid(z) - y)


def decompose_softmax_residual(x: Expr, a: Expr, b: Expr, y: Expr) -> Expr:
    return (OpaqueSum(x, -ZeroSafeProduct(y, a)) - ZeroSafeProduct(y, b)) / (a + b)


def decompose_log_near_one(x: Expr, s: Expr) -> Expr:
    return log(s) + _select(_abs(x) < sp.S.Half, OpaqueSum(x, 1 - s) / s, 0)


def _mills_tail_gap(z: Expr) -> Expr:
    """z + φ(z)/Φ(z) in the left tail, by Laplace's continued fraction."""
    denominator = -z
    for k in range(_NORMAL_TAIL_DEPTH, 1, -1):
        denominator = k / denominator - z
    return 1 / denominator


def decompose_log_normal_cdf(z: Expr) -> Expr:
    tail_probability = sp.erfc(_abs(z) * math.sqrt(0.5), evaluate=False) / 2
    left_tail = -z * OpaqueQuotient(z, 2) - log(_mills_tail_gap(z) - z) - math.log(2 * math.pi) / 2
    return build_piecewise(
        (Log1p(-tail_probability), z > 0), (log(tail_probability), z > _NORMAL_TAIL_START), (left_tail, True)
    )


def decompose_inverse_mills(z: Expr) -> Expr:
    quotient = math.sqrt(2 / math.pi) * exp(-(z**2) / 2) / sp.erfc(-z * math.sqrt(0.5), evaluate=False)
    return _select(z > _NORMAL_TAIL_START, quotient, _mills_tail_gap(z) - z)


def decompose_mills_gap(z: Expr) -> Expr:
    return _select(z > _NORMAL_TAIL_START, z + InverseMills(z), _mills_tail_gap(z))


def decompose_power_of_two_scale(a: Expr, b: Expr) -> Expr:
    magnitude = _min(_max(_max(_abs(a), _abs(b)), 1 / _MAX_SCALE), _MAX_SCALE)
    return 2 ** _floor(log(magnitude, evaluate=False) / math.log(2))


def decompose_finite_max_shift(a: Expr, b: Expr) -> Expr:
    return _min(_max(_max(a, b), -_MAX_SHIFT), _MAX_SHIFT)


def _scaled_hypot(a: Expr, b: Expr, scale: Expr) -> Expr:
    return sqrt(OpaqueQuotient(a, scale) ** 2 + OpaqueQuotient(b, scale) ** 2)


def decompose_hypot(a: Expr, b: Expr) -> Expr:
    scale = PowerOfTwoScale(a, b)
    return scale * _scaled_hypot(a, b, scale)


def decompose_direction_cosine(a: Expr, b: Expr) -> Expr:
    scale = PowerOfTwoScale(a, b)
    return _select(Eq(a, 0) & Eq(b, 0), 0, OpaqueQuotient(a, scale) / _scaled_hypot(a, b, scale))


def decompose_zero_safe_product(a: Expr, b: Expr) -> Expr:
    is_a_infinite, is_b_infinite = (_abs(factor) > sys.float_info.max for factor in (a, b))
    return _select(Eq(a, 0) & is_b_infinite | Eq(b, 0) & is_a_infinite, 0, a * b)


def decompose_power_sign(x: Expr, p: Expr) -> Expr:
    return build_piecewise((1, x >= 0), (1, _floor(p / 2) >= p / 2), (-1, _floor(p) >= p))


def decompose_nan_derivative_marker(x: Expr, order: Expr) -> Expr:
    return build_piecewise((0, order >= MIN_VANISHING_ORDER))


def decompose_smoothed_max(a: Expr, b: Expr, width: Expr, y: Expr, offset: Expr) -> Expr:
    """With the optimal multiplier y, this is exactly a or b outside the smoothed interval, and at a = b."""
    t = OpaqueSum((a - b) / width, y)
    above = a - width * OpaqueSum((y - 1) ** 2, -offset) / 4
    below = b + width * (_max(t + 1, 0) ** 2 - OpaqueSum((y + 1) ** 2, -offset)) / 4
    return _select(t >= 1, above, below)


def decompose_smoothed_abs(u: Expr, width: Expr, y: Expr, offset: Expr) -> Expr:
    t = u / width + y
    return width * (_select(_abs(t) <= 1, t**2 / 2, _abs(t) - sp.S.Half) - OpaqueSum(y**2, -offset) / 2)


def decompose_huber_of_sqrt(s: Expr) -> Expr:
    return _select(s <= 1, s / 2, sqrt(s) - sp.S.Half)
