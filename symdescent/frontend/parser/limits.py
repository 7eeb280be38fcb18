"""Limits on depth, size and numbers. Constants are evaluated here, to reject them before SymPy does so."""

import functools
import math
import sys
from typing import NamedTuple

import sympy as sp
from mpmath.libmp import NoConvergence
from sympy.core.function import Application

from symdescent.errors import Error

MAX_DEPTH = 100
MAX_NODE_COUNT = 500_000  # logit(p) and 0 < p < 1 duplicate p, so short text can expand exponentially
MAX_DIGITS = 1000
MAX_BITS = math.ceil(MAX_DIGITS * math.log2(10))
TOO_DEEP_MESSAGE = (
    f"The expression is nested more than {MAX_DEPTH} deep. Write what repeats as a sum or a product."
)
TOO_LARGE_MESSAGE = (
    f"This makes a number of more than {MAX_DIGITS:,} digits. Rescale it, or work with its logarithm."
)

_NOT_REAL_MESSAGE = "This is not a finite real number. Check the signs, and the domain of the function."
_NON_REAL_CONSTANTS = (sp.I, sp.nan, sp.zoo, sp.oo, -sp.oo)
_MAX_IMPLICIT_POWER_BITS = 10**5  # SymPy computes the power in exp(c*log(k)) exactly
_MAX_EXACT_CONSTANT_DEPTH = 5  # deeper constants become floats: SymPy evaluates them again for every query
MAX_EXACT_ARGUMENT = 200  # functions of integers up to this are evaluated exactly
_WORKING_DIGITS = 50  # leaves guard digits for cancellation within a constant


def count_binary_digits(number: sp.Expr) -> float:
    """The number of binary digits of `number` in positional notation."""
    if number.is_Rational:
        return math.log2(max(abs(number.p), number.q))
    _, mantissa, exponent, _ = number._mpf_
    return abs(math.log2(mantissa) + max(min(exponent, 10**9), -(10**9))) if mantissa else 0


def is_integer_within_exact_limit(expr: sp.Expr) -> bool:
    return expr.is_Integer and abs(expr.p) <= MAX_EXACT_ARGUMENT


class _ExpressionMetrics(NamedTuple):
    depth: int
    node_count: int
    constant_value: sp.Expr | None  # of a constant, to more digits than float64 has
    exact_bits: float  # of all its integers and ratios
    implicit_power_bits: float  # of the powers k^c that SymPy makes of c*log(k), once that is inside exp


@functools.lru_cache(maxsize=2**16, typed=True)
def _measure_and_validate_expression(expr: sp.Basic) -> _ExpressionMetrics:
    if not expr.args:
        return _ExpressionMetrics(
            0,
            1,
            None if expr.is_Symbol else _get_checked_real_number_or_none(expr),
            count_binary_digits(expr) if expr.is_Rational else 0,
            0,
        )
    depths, node_counts, values, exact_bits, implicit_bits = zip(
        *map(_measure_and_validate_expression, expr.args), strict=True
    )
    if max(depths) >= MAX_DEPTH:
        raise Error(TOO_DEEP_MESSAGE)
    is_equality = isinstance(expr, sp.Eq | sp.Ne | sp.KroneckerDelta)
    node_count = sum(node_counts) * (2 if is_equality else 1)  # a == b may become a <= b and a >= b
    if node_count >= MAX_NODE_COUNT:
        raise Error(f"The expression has more than {MAX_NODE_COUNT:,} parts. Write what repeats as a sum.")
    implicit_power_bits: float = sum(implicit_bits)
    if expr.func is sp.log:
        implicit_power_bits += sum(exact_bits)
    elif implicit_power_bits and expr.is_Mul:
        implicit_power_bits *= _get_capped_coefficient_numerator(expr)
    elif expr.is_Pow and expr.base.func is sp.exp:
        implicit_power_bits *= _get_capped_coefficient_numerator(expr.exp)
    if implicit_power_bits > _MAX_IMPLICIT_POWER_BITS and (expr.base if expr.is_Pow else expr).func is sp.exp:
        raise Error(TOO_LARGE_MESSAGE)
    is_constant = isinstance(expr, sp.Add | sp.Mul | sp.Pow | Application) and None not in values
    number = _evaluate_constant_node(expr, values) if is_constant else None
    return _ExpressionMetrics(max(depths) + 1, node_count + 1, number, sum(exact_bits), implicit_power_bits)


def _get_capped_coefficient_numerator(term: sp.Expr) -> int:
    return min(abs(term.as_coeff_Mul(rational=True)[0].p), _MAX_IMPLICIT_POWER_BITS + 1)


def _evaluate_constant_node(expr: sp.Expr, values: tuple[sp.Expr, ...]) -> sp.Expr | None:
    if (
        isinstance(expr, Application)
        and expr.func is not sp.log
        and max(map(abs, values)) > sys.float_info.max
    ):
        raise Error("An argument here is outside the range of float64. Rescale it.")
    digits = _WORKING_DIGITS
    if expr.is_Pow:
        check_power_size(*values)
        digits += int(count_binary_digits(values[1])) // 3  # the exponent magnifies the rounding of the base
    arguments = [
        value if is_integer_within_exact_limit(value) else sp.Float(value, digits) for value in values
    ]
    try:
        return _get_checked_real_number_or_none(expr.func(*arguments).evalf(_WORKING_DIGITS))
    except Error:
        raise
    except ArithmeticError, ValueError, TypeError, NoConvergence:
        raise Error(_NOT_REAL_MESSAGE) from None


def _get_checked_real_number_or_none(constant: sp.Basic) -> sp.Expr | None:
    """None if `constant` is not a number, such as a user's function that SymPy cannot evaluate."""
    if not (constant.is_Rational or constant.is_Float) and constant.has(*_NON_REAL_CONSTANTS):
        raise Error(_NOT_REAL_MESSAGE)
    if constant.is_NumberSymbol:
        return constant.evalf(_WORKING_DIGITS)
    if constant.is_Number and count_binary_digits(constant) > MAX_BITS:
        raise Error(TOO_LARGE_MESSAGE)
    return constant if constant.is_Number else None


def evaluate_constant(expr: sp.Basic) -> sp.Expr:
    """The value of a constant expression, and None for any other."""
    return _measure_and_validate_expression(expr).constant_value


def round_to_float64(number: sp.Expr) -> sp.Expr:
    return sp.Float(number, precision=53)


def check_power_size(base: sp.Expr, exponent: sp.Expr) -> None:
    distance = abs(abs(base) - 1)
    base_bits = distance / math.log(2) if distance < 1e-3 else count_binary_digits(round_to_float64(base))
    if abs(exponent) * base_bits > MAX_BITS:
        raise Error(TOO_LARGE_MESSAGE)


def check_limits_and_fold_constant(expr: sp.Basic) -> sp.Expr:
    """`expr`, if it is within the limits and, where it is a constant, a real number."""
    metrics = _measure_and_validate_expression(expr)
    return (
        round_to_float64(metrics.constant_value)
        if metrics.constant_value is not None and metrics.depth > _MAX_EXACT_CONSTANT_DEPTH
        else expr
    )
