"""Elementary functions for scalars and vectors: inlined, branch-free and accurate to a few ulp.

Functions of one argument share their first steps, so that common subexpression elimination merges them:
softplus and sigmoid of one z cost one exponential. Argument reduction follows Cody and Waite (Software
Manual for the Elementary Functions, 1980). The polynomials are Chebyshev fits (`mpmath.chebyfit`).
"""

import functools
import math
import struct
from collections.abc import Sequence
from math import inf, nan

from symdescent.backends.cpu.native.simd import (
    BIT,
    DOUBLE,
    INT64,
    TracedValue,
    inline_elementwise,
    multiply_add,
    select_with_unlikely_branch,
    where,
    zero_safe_product,
)

_ROUNDING_SHIFT = 1.5 * 2.0**52  # adding it rounds to an integer, stored in the low mantissa bits
_LN2 = math.log(2)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # k * _LN2_HIGH is exact
_HALF_PI_PARTS = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)
_EXPONENT_MASK = 0x7FF << 52
_ONE_TWELFTH_LOW = 4.625929269271485e-18  # the rounding error of 1/12
_EXP_UNDERFLOW_ARGUMENT, _EXP_OVERFLOW_ARGUMENT = -760.0, 712.0  # beyond them, exp(x) / 2 is 0 or inf
_EXP_DOMINANT_ARGUMENT = 40.0  # above it, 1 is negligible beside exp(x)
_LARGE_HYPERBOLIC_ARGUMENT = 1e17  # above it, asinh(x) and acosh(x) round to log(2*x)
_MAX_REDUCIBLE_ANGLE = 2.0**40  # above it, three parts of pi/2 are too few, and libm is called
_MAX_EXPONENT_CORRECTION = 1e-3  # a larger rounding error of p*log(x) means that x**p is 0 or inf

# fmt: off
_EXP_COEFFICIENTS = (  # (exp(r) - 1 - r) / r**2, for |r| <= log(2)/2
    0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062, 0.0013888888917213717,
    0.00019841269863053618, 2.4801521295954376e-05, 2.7557268459997064e-06, 2.7620088445409746e-07,
    2.510038549551032e-08,
)
_LOG_COEFFICIENTS = (  # (2*atanh(s/2) - s) / s**3 in s**2, for |s| <= 0.344
    0.08333333333333337, 0.012499999999968403, 0.002232142861426081, 0.00043402756033944327,
    8.878365445574644e-05, 1.871534634039918e-05, 4.461000718205971e-06,
)
_LOG_WIDE_COEFFICIENTS = (  # the same, for |s| <= 2/3
    0.08333333333333372, 0.01249999999986254, 0.00223214286536414, 0.0004340275890220647,
    8.878057181845579e-05, 1.8766204683054203e-05, 4.120587912523529e-06, 7.875571648024813e-07,
    3.2178307840532703e-07,
)
_LOG_TAIL_COEFFICIENTS = (  # (2*atanh(s/2) - s - s**3/12) / s**5 in s**2, for |s| <= 0.344
    0.01250000000000001, 0.002232142857135782, 0.0004340277787368517, 8.8778360404892e-05,
    1.8781222489389825e-05, 4.054525402083051e-06, 9.853143450878212e-07,
)
_SIN_COEFFICIENTS = (  # (sin(r) - r) / r**3 in r**2, for |r| <= pi/4
    -0.16666666666666666, 0.008333333333330925, -0.00019841269836722418, 2.755731608381636e-06,
    -2.5051127944014188e-08, 1.5917848524808262e-10,
)
_COS_COEFFICIENTS = (  # (cos(r) - 1) / r**2 in r**2
    -0.5, 0.041666666666666664, -0.0013888888888887382, 2.480158729874307e-05, -2.7557317260008837e-07,
    2.0876143827993133e-09, -1.1382456778061306e-11,
)
_ATAN_COEFFICIENTS = (  # (atan(t) - t) / t**3 in t**2, for |t| <= 1/2
    -0.33333333333333326, 0.199999999999916, -0.14285714284106285, 0.11111110990139533, -0.09090904370311348,
    0.07692198451257941, -0.06665052856794013, 0.058664967492257074, -0.05157516225552972,
    0.04283578705573422, -0.02895352123252625, 0.011152908092096216,
)
# fmt: on


def _bitcast_to_integer(x: TracedValue) -> TracedValue:
    return x.cast("bitcast", INT64)


def _get_float_bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _build_power_of_two(biased: TracedValue) -> TracedValue:
    """The power of two whose exponent, plus 1023, is in the last twelve bits."""
    return (biased << 52).cast("bitcast", DOUBLE)


def _fused_multiply_add(a: TracedValue, b: TracedValue | float, c: TracedValue | float) -> TracedValue:
    """a*b + c in one rounding on every processor, where the algorithm depends on that."""
    return a.call_intrinsic("fma", b, c)


def _evaluate_polynomial(x: TracedValue, coefficients: Sequence[float]) -> TracedValue:
    """Two levels of Estrin's scheme and then Horner's: two more multiplications, but less latency."""
    terms: list = list(coefficients)
    for _ in range(2):
        pairs = [multiply_add(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return functools.reduce(lambda value, term: multiply_add(x, value, term), reversed(terms))


def _clamp_to_lower_bound(x: TracedValue, low: float) -> TracedValue:
    return where(x < low, low, x)


def _clamp_to_upper_bound(x: TracedValue, high: float) -> TracedValue:
    return where(x > high, high, x)


def _copy_sign(magnitude: TracedValue, x: TracedValue) -> TracedValue:
    return magnitude.call_intrinsic("copysign", x)


@inline_elementwise
def select_branch(
    is_true: TracedValue, if_true: TracedValue, is_false: TracedValue, if_false: TracedValue
) -> TracedValue:
    """A comparison with NaN is neither true nor false, and the result is then NaN."""
    return where(is_true, if_true, where(is_false, if_false, nan))


@inline_elementwise
def maximum(a: TracedValue, b: TracedValue) -> TracedValue:
    return where(a != a, a, where(a > b, a, b))


@inline_elementwise
def minimum(a: TracedValue, b: TracedValue) -> TracedValue:
    return where(a != a, a, where(a < b, a, b))


@inline_elementwise
def sign(x: TracedValue) -> TracedValue:
    return where(x > 0.0, 1.0, where(x < 0.0, -1.0, x))


@inline_elementwise
def heaviside(x: TracedValue, at_zero: TracedValue) -> TracedValue:
    return where(x > 0.0, 1.0, where(x < 0.0, 0.0, where(x == 0.0, at_zero, x)))


@inline_elementwise
def floor(x: TracedValue) -> TracedValue:
    return x.call_intrinsic("floor")


@inline_elementwise
def modulo(a: TracedValue, b: TracedValue) -> TracedValue:
    remainder = TracedValue(a.builder, a.builder.frem(*a.broadcast_operands(b)))
    return where(sign(remainder) * b < 0.0, remainder + b, remainder)


@inline_elementwise
def sqrt(x: TracedValue) -> TracedValue:
    return x.call_intrinsic("sqrt") + 0.0  # so that 1/sqrt(-0.0) is +inf


@inline_elementwise
def square(x: TracedValue) -> TracedValue:
    return x * x


@inline_elementwise
def cube(x: TracedValue) -> TracedValue:
    return x * x * x


@inline_elementwise
def integer_power(x: TracedValue, exponent: TracedValue) -> TracedValue:
    """Binary exponentiation for a constant exponent below 32. LLVM removes the unused products."""
    bits = exponent.cast("fptosi", INT64)
    product = where((bits & 1) != 0, x, 1.0)
    for bit in (2, 4, 8, 16):
        x = x * x
        product = where((bits & bit) != 0, product * x, product)
    return product


def _reduce_exp_argument(x: TracedValue, bias: int) -> tuple[TracedValue, TracedValue]:
    """k + bias in the last bits, and r, where x = k*log(2) + r."""
    x = _clamp_to_lower_bound(x, _EXP_UNDERFLOW_ARGUMENT)
    rounded = multiply_add(x, 1 / _LN2, _ROUNDING_SHIFT + bias)
    k = rounded - (_ROUNDING_SHIFT + bias)
    return _bitcast_to_integer(rounded), multiply_add(k, -_LN2_LOW, multiply_add(k, -_LN2_HIGH, x))


def _compute_exp_parts(
    x: TracedValue, low: TracedValue | None = None
) -> tuple[TracedValue, TracedValue, TracedValue]:
    """exp(x + low) is (1 + expm1_r) * first * second. Two factors extend the exponent range."""
    biased, r = _reduce_exp_argument(_clamp_to_upper_bound(x, _EXP_OVERFLOW_ARGUMENT), 2 * 1023)
    r = r if low is None else r + low
    half = biased >> 1
    return (
        multiply_add(r * r, _evaluate_polynomial(r, _EXP_COEFFICIENTS), r),
        _build_power_of_two(half),
        _build_power_of_two(biased - half),
    )


def _compute_scaled_exp(x: TracedValue, factor: float, low: TracedValue | None = None) -> TracedValue:
    expm1_r, first, second = _compute_exp_parts(x, low)
    return multiply_add(expm1_r, first, first) * (second * factor)


def _compute_exp_of_negative_abs(z: TracedValue) -> TracedValue:
    """exp(-|z|). The polynomial includes part of the scale, for subnormal results."""
    biased, r = _reduce_exp_argument(-abs(z), 1023 + 128)
    return _evaluate_polynomial(
        r, [coefficient * 2.0**-128 for coefficient in (1.0, 1.0, *_EXP_COEFFICIENTS)]
    ) * _build_power_of_two(biased)


@inline_elementwise
def exp(x: TracedValue) -> TracedValue:
    return _compute_scaled_exp(x, 1.0)


@inline_elementwise
def expm1(x: TracedValue) -> TracedValue:
    expm1_r, first, second = _compute_exp_parts(x)
    scale = first * second
    return where(x > _EXP_DOMINANT_ARGUMENT, exp(x), multiply_add(expm1_r, scale, scale - 1.0))


def _split_exponent_and_mantissa(x: TracedValue) -> tuple[TracedValue, TracedValue]:
    """k + 1023 and m, where a normal x is m * 2**k, with m between sqrt(1/2) and sqrt(2)."""
    biased = (_bitcast_to_integer(x) + (_get_float_bits(1.0) - _get_float_bits(math.sqrt(0.5)))) >> 52
    return biased, (_bitcast_to_integer(x) - ((biased - 1023) << 52)).cast("bitcast", DOUBLE)


def _convert_biased_exponent_to_float(biased: TracedValue) -> TracedValue:
    """Convert to float64 by a bit operation, since AVX2 has no conversion from int64."""
    return (biased | _get_float_bits(2.0**52)).cast("bitcast", DOUBLE) - (2.0**52 + 1023)


def _reduce_log_argument(x: TracedValue) -> tuple[TracedValue, TracedValue]:
    """k and f, where any positive x is (1 + f) * 2**k."""
    is_subnormal = x < 2.0**-1022
    biased, mantissa = _split_exponent_and_mantissa(where(is_subnormal, x * 2.0**54, x))
    return _convert_biased_exponent_to_float(biased) - where(is_subnormal, 54.0, 0.0), mantissa - 1.0


def _compute_log_from_reduced_argument(k: TracedValue, f: TracedValue) -> TracedValue:
    s = f / multiply_add(f, 0.5, 1.0)
    small = multiply_add(
        s, multiply_add(s * s, _evaluate_polynomial(s * s, _LOG_COEFFICIENTS), f * -0.5), k * _LN2_LOW
    )
    return multiply_add(k, _LN2_HIGH, f + small)


def _handle_log_special_cases(x: TracedValue, regular_value: TracedValue) -> TracedValue:
    return where(x > 0.0, where(x < inf, regular_value, inf), where(x == 0.0, -inf, nan))


@inline_elementwise
def log(x: TracedValue) -> TracedValue:
    return _handle_log_special_cases(x, _compute_log_from_reduced_argument(*_reduce_log_argument(x)))


@inline_elementwise
def log1p(x: TracedValue) -> TracedValue:
    rounded = x + 1.0
    biased, mantissa = _split_exponent_and_mantissa(rounded)
    rounding_error = where(x < 2.0**53, (x - (rounded - 1.0)) * _build_power_of_two(2 * 1023 - biased), 0.0)
    return _handle_log_special_cases(
        rounded,
        _compute_log_from_reduced_argument(
            _convert_biased_exponent_to_float(biased), (mantissa - 1.0) + rounding_error
        ),
    )


def _compute_extended_precision_log(x: TracedValue) -> tuple[TracedValue, TracedValue]:
    """log(x) as a double-double, to about 65 bits."""
    k, f = _reduce_log_argument(x)
    divisor = multiply_add(f, 0.5, 1.0)
    inverse = 1.0 / divisor
    s = f * inverse
    s_low = (_fused_multiply_add(-s, divisor, f) - s * (f * 0.5 - (divisor - 1.0))) * inverse
    squared = s * s
    cubed = s * squared
    cubed_low = multiply_add(s, _fused_multiply_add(s, s, -squared), _fused_multiply_add(s, squared, -cubed))
    third = cubed * (1 / 12)
    low = multiply_add(cubed, _ONE_TWELFTH_LOW, _fused_multiply_add(cubed, 1 / 12, -third))
    low = multiply_add(cubed_low, 1 / 12, multiply_add(s_low, multiply_add(squared, 0.25, 1.0), low))
    high = k * _LN2_HIGH
    for term in (s, third, cubed * squared * _evaluate_polynomial(squared, _LOG_TAIL_COEFFICIENTS)):
        rounded = high + term
        high, low = rounded, low + (term - (rounded - high))
    return _handle_log_special_cases(x, high), multiply_add(k, _LN2_LOW, low)


@inline_elementwise
def power_sign(x: TracedValue, p: TracedValue) -> TracedValue:
    negative_base_sign = where(floor(p) != p, nan, where(floor(p * 0.5) == p * 0.5, 1.0, -1.0))
    return where(x < 0.0, negative_base_sign, 1.0)


@inline_elementwise
def power(x: TracedValue, p: TracedValue) -> TracedValue:
    high, low = _compute_extended_precision_log(abs(x))
    exponent = zero_safe_product(p, high)
    rounding_error = multiply_add(p, low, _fused_multiply_add(p, high, -exponent))
    return _compute_scaled_exp(
        exponent, 1.0, where(abs(rounding_error) < _MAX_EXPONENT_CORRECTION, rounding_error, 0.0)
    ) * power_sign(x, p)


def _compute_softplus_correction(z: TracedValue) -> TracedValue:
    """log(1 + exp(-|z|)). The argument of the logarithm lies in [1, 2], and needs no reduction."""
    exp_negative = _compute_exp_of_negative_abs(z)
    s = exp_negative / multiply_add(exp_negative, 0.5, 1.0)
    return multiply_add(s * (s * s), _evaluate_polynomial(s * s, _LOG_WIDE_COEFFICIENTS), s)


@inline_elementwise
def softplus(z: TracedValue) -> TracedValue:
    return _clamp_to_lower_bound(z, 0.0) + _compute_softplus_correction(z)


@inline_elementwise
def sigmoid(z: TracedValue) -> TracedValue:
    exp_negative = _compute_exp_of_negative_abs(z)
    inverse = 1.0 / (exp_negative + 1.0)
    return where(z > 0.0, inverse, exp_negative * inverse)


@inline_elementwise
def cross_entropy(z: TracedValue, y: TracedValue) -> TracedValue:
    """softplus(z) - y*z, without cancellation for a confident, correct prediction."""
    residual = where(z > 0.0, 1.0, 0.0) - y
    finite_z = where(residual == 0.0, 0.0, z)  # z may be infinite, as log(0) is
    return multiply_add(finite_z, residual, _compute_softplus_correction(z))


@inline_elementwise
def sigmoid_residual(z: TracedValue, y: TracedValue) -> TracedValue:
    exp_negative = _compute_exp_of_negative_abs(z)
    return multiply_add(
        where(z > 0.0, -exp_negative, exp_negative), 1.0 / (exp_negative + 1.0), where(z > 0.0, 1.0, 0.0) - y
    )


@inline_elementwise
def logaddexp(a: TracedValue, b: TracedValue) -> TracedValue:
    return where(a > b, a, b) + _compute_softplus_correction(where(a == b, 0.0, a - b))


@inline_elementwise
def log1mexp(x: TracedValue) -> TracedValue:
    return where(x < -_LN2, log1p(-exp(x)), log(-expm1(x)))


@inline_elementwise
def xlogy(x: TracedValue, y: TracedValue) -> TracedValue:
    return zero_safe_product(x, log(y))


def _compute_tanh_parts(x: TracedValue) -> tuple[TracedValue, TracedValue, TracedValue]:
    """e - 1, e and 1/(e + 1), where e is exp(-2|x|)."""
    biased, r = _reduce_exp_argument(abs(x) * -2.0, 1023 + 128)
    expm1_r = multiply_add(r * r, _evaluate_polynomial(r, _EXP_COEFFICIENTS), r)
    scale = _build_power_of_two(biased) * 2.0**-128
    minus_one = multiply_add(expm1_r, scale, scale - 1.0)
    return minus_one, multiply_add(expm1_r, scale, scale), 1.0 / (minus_one + 2.0)


@inline_elementwise
def tanh(x: TracedValue) -> TracedValue:
    minus_one, _, inverse = _compute_tanh_parts(x)
    return _copy_sign(minus_one * inverse, x)


@inline_elementwise
def sech_squared(x: TracedValue) -> TracedValue:
    _, exp_negative, inverse = _compute_tanh_parts(x)
    return exp_negative * square(inverse + inverse)


@inline_elementwise
def sech(x: TracedValue) -> TracedValue:
    exp_negative = _compute_exp_of_negative_abs(x)
    return (exp_negative + exp_negative) / multiply_add(exp_negative, exp_negative, 1.0)


@inline_elementwise
def cosh(x: TracedValue) -> TracedValue:
    half = _compute_scaled_exp(abs(x), 0.5)
    return half + 0.25 / half


@inline_elementwise
def sinh(x: TracedValue) -> TracedValue:
    expm1_x = expm1(abs(x))
    return _copy_sign(
        where(
            abs(x) > _EXP_DOMINANT_ARGUMENT,
            _compute_scaled_exp(abs(x), 0.5),
            (expm1_x + expm1_x / (expm1_x + 1.0)) * 0.5,
        ),
        x,
    )


@inline_elementwise
def logcosh(x: TracedValue) -> TracedValue:
    expm1_x = expm1(abs(x))
    return where(
        abs(x) > _EXP_DOMINANT_ARGUMENT / 2,
        abs(x) - _LN2,
        log1p(expm1_x * expm1_x / multiply_add(expm1_x, 2.0, 2.0)),
    )


def _compute_inverse_hyperbolic_log(x: TracedValue, minus_one: TracedValue) -> TracedValue:
    """log(1 + minus_one), which for a large x is log(2*x)."""
    is_large = x > _LARGE_HYPERBOLIC_ARGUMENT
    return log1p(where(is_large, x, minus_one)) + where(is_large, _LN2, 0.0)


@inline_elementwise
def asinh(x: TracedValue) -> TracedValue:
    return _copy_sign(
        _compute_inverse_hyperbolic_log(abs(x), abs(x) + x * x / (sqrt(multiply_add(x, x, 1.0)) + 1.0)), x
    )


@inline_elementwise
def acosh(x: TracedValue) -> TracedValue:
    return _compute_inverse_hyperbolic_log(x, (x - 1.0) + sqrt(x - 1.0) * sqrt(x + 1.0))


@inline_elementwise
def atanh(x: TracedValue) -> TracedValue:
    return _copy_sign(log1p(abs(x) / (1.0 - abs(x)) * 2.0) * 0.5, x)


def _compute_quadrant_shifted_sine(x: TracedValue, quarter_turns: int, intrinsic_name: str) -> TracedValue:
    rounded = multiply_add(x, 2 / math.pi, _ROUNDING_SHIFT)
    r = x
    for part in _HALF_PI_PARTS:
        r = _fused_multiply_add(rounded - _ROUNDING_SHIFT, -part, r)
    sine = multiply_add(r * (r * r), _evaluate_polynomial(r * r, _SIN_COEFFICIENTS), r)
    cosine = multiply_add(r * r, _evaluate_polynomial(r * r, _COS_COEFFICIENTS), 1.0)
    quadrant = _bitcast_to_integer(rounded) + quarter_turns
    magnitude = where(quadrant.cast("trunc", BIT), cosine, sine)
    regular_value = (_bitcast_to_integer(magnitude) ^ ((quadrant & 2) << 62)).cast("bitcast", DOUBLE)
    return select_with_unlikely_branch(
        abs(x) > _MAX_REDUCIBLE_ANGLE, lambda: x.call_intrinsic(intrinsic_name), regular_value
    )


@inline_elementwise
def sin(x: TracedValue) -> TracedValue:
    return _compute_quadrant_shifted_sine(x, 0, "sin")


@inline_elementwise
def cos(x: TracedValue) -> TracedValue:
    return _compute_quadrant_shifted_sine(x, 1, "cos")


@inline_elementwise
def tan(x: TracedValue) -> TracedValue:
    return sin(x) / cos(x)


@inline_elementwise
def atan2(y: TracedValue, x: TracedValue) -> TracedValue:
    is_steep = abs(y) > abs(x)
    low, high = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    ratio = where(low == high, sign(low), low / high)
    t = where(ratio > 0.5, (ratio - 1.0) / (ratio + 1.0), ratio)
    angle = multiply_add(t * (t * t), _evaluate_polynomial(t * t, _ATAN_COEFFICIENTS), t) + where(
        ratio > 0.5, math.pi / 4, 0.0
    )
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return _copy_sign(where(x < 0.0, math.pi - angle, angle), y)


@inline_elementwise
def asin(x: TracedValue) -> TracedValue:
    return atan2(x, sqrt((1.0 - x) * (1.0 + x)))


@inline_elementwise
def acos(x: TracedValue) -> TracedValue:
    return atan2(sqrt((1.0 - x) * (1.0 + x)), x)


@inline_elementwise
def power_of_two_scale(a: TracedValue, b: TracedValue) -> TracedValue:
    """A power of two near max(|a|, |b|). Its reciprocal is a normal number too."""
    magnitude = _clamp_to_upper_bound(
        _clamp_to_lower_bound(where(abs(a) > abs(b), abs(a), abs(b)), 2.0**-1000), 2.0**1000
    )
    return (_bitcast_to_integer(magnitude) & _EXPONENT_MASK).cast("bitcast", DOUBLE)


@inline_elementwise
def finite_maximum(a: TracedValue, b: TracedValue) -> TracedValue:
    return _clamp_to_upper_bound(_clamp_to_lower_bound(where(a > b, a, b), -1e308), 1e308)


@inline_elementwise
def approximate_log_abs(x: TracedValue) -> TracedValue:
    return _convert_biased_exponent_to_float(_bitcast_to_integer(power_of_two_scale(x, x)) >> 52) * _LN2


def _compute_scaled_hypot(a: TracedValue, b: TracedValue) -> tuple[TracedValue, TracedValue, TracedValue]:
    """A scale, a / scale and hypot(a, b) / scale."""
    scale = power_of_two_scale(a, b)
    inverse = _build_power_of_two(2 * 1023 - (_bitcast_to_integer(scale) >> 52))
    return scale, a * inverse, (square(a * inverse) + square(b * inverse)).call_intrinsic("sqrt")


@inline_elementwise
def hypot(a: TracedValue, b: TracedValue) -> TracedValue:
    scale, _, length = _compute_scaled_hypot(a, b)
    return scale * length


@inline_elementwise
def direction_cosine(a: TracedValue, b: TracedValue) -> TracedValue:
    _, side, length = _compute_scaled_hypot(a, b)
    return where(length == 0.0, 0.0, side / length)
