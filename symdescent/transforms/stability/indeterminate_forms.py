"""Values at and near removable singularities, where an expression has the form 0/0 or 0*inf."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import sympy as sp

from symdescent.ir.construction import build_piecewise
from symdescent.ir.index_form import IndexSum, find_references
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.special_functions import (
    Expm1,
    Hypot,
    IsZero,
    Log1p,
    LogAbs,
    LogCosh,
    OpaqueQuotient,
    XLogX,
    ZeroSafeProduct,
)
from symdescent.ir.traversal import map_arguments, rewrite_bottom_up
from symdescent.transforms.term_matching import (
    ComplementIdentities,
    apply_complement_identity,
    build_exp,
    remove_factors,
    simplify_even_power_of_abs,
    split_base_and_exponent,
    split_weight_and_exp_argument,
    try_divide_factors,
)

# Within this distance of 0 a quotient is its series. Beyond it, second derivatives lose under 4 digits.
_SERIES_RADIUS = sp.Rational(1, 32)
_SERIES_DEGREE = 12  # the truncation error, about _SERIES_RADIUS**12, is below round-off
_SERIES_SOURCE_BY_FUNCTION: dict[type, sp.FunctionClass] = {Expm1: sp.exp, Log1p: sp.log} | {
    function: function
    for function in (sp.sin, sp.tan, sp.asin, sp.atan, sp.sinh, sp.tanh, sp.asinh, sp.atanh, sp.erf)
}
_EVEN_SERIES_COEFFICIENTS: dict[type, Callable[[int], sp.Expr]] = {  # the coefficient of u**k
    **{f: functools.partial(lambda f, k: f.taylor_term(k, sp.S.One), f) for f in (sp.cos, sp.cosh, sp.sech)},
    LogCosh: lambda k: k and sp.tanh.taylor_term(k - 1, sp.S.One) / k,
}
_COMPLEMENT_IDENTITIES: ComplementIdentities = {
    (sp.cos, 1, -1): lambda u: 2 * apply_unevaluated(sp.sin, u / 2) ** 2,
    (sp.cosh, 1, -1): lambda u: -2 * apply_unevaluated(sp.sinh, u / 2) ** 2,
    (sp.tanh, 2, -1): lambda u: apply_unevaluated(sp.sech, u) ** 2,
}


class _VanishingFunction(NamedTuple):
    """weight*function(argument), which is 0 at 0. It equals the matched factor where `condition` holds."""

    function: type
    argument: sp.Expr
    weight: sp.Expr
    condition: sp.Basic


def guard_cancellation_near_zero(expr: sp.Basic) -> sp.Basic:
    """Rewrite one node that suffers cancellation, or has the form 0/0, near 0."""
    if expr.is_Add:
        return apply_complement_identity(expr, _COMPLEMENT_IDENTITIES) or expr
    if expr.func is XLogX and expr.args[0].as_coeff_Add()[0] == 1:
        return ZeroSafeProduct(expr.args[0], apply_unevaluated(Log1p, expr.args[0] - 1))
    return _guard_removable_singularity(expr) if expr.is_Mul else expr


def guard_even_function_of_abs_or_sqrt(expr: sp.Basic) -> sp.Basic:
    """An even function of |x|, a norm or a root is smooth at 0, though its inner function is not."""
    base, power = split_base_and_exponent(expr)
    if base.func in (sp.Abs, Hypot) or _is_abs_hypot_or_sqrt(base) and base.has(IndexSum):
        if power.is_number:
            return expr
        # The added term is always 0. Its curvature is the one that the power loses at 0 when it is a square.
        return expr + ZeroSafeProduct(IsZero(power - 2) * IsZero(base), _square_without_roots(base))
    is_squared = (
        base.func in _SERIES_SOURCE_BY_FUNCTION
        and base.func not in (Expm1, Log1p)
        and power.is_Integer
        and power % 2 == 0 < power
    )
    if not (expr.func in _EVEN_SERIES_COEFFICIENTS or is_squared) or not any(
        map(_is_abs_hypot_or_sqrt, sp.Mul.make_args(u := base.args[0]))
    ):
        return expr
    if is_squared:
        series = (
            _square_without_roots(u) ** (power // 2)
            * _build_series_divided_by_argument(base.func, u) ** power
        )
    else:
        series = sp.Add(
            *(
                _EVEN_SERIES_COEFFICIENTS[expr.func](k) * _square_without_roots(u) ** (k // 2)
                for k in range(0, _SERIES_DEGREE + 1, 2)
            )
        )
    return build_piecewise((series, _build_series_radius_condition(u)), (expr, True))


def _is_abs_hypot_or_sqrt(factor: sp.Expr) -> bool:
    return (
        factor.func in (sp.Abs, Hypot) or factor.is_Pow and factor.exp == sp.S.Half and not factor.is_number
    )


def _build_series_radius_condition(u: sp.Expr) -> sp.Basic:
    return apply_unevaluated(sp.Lt, apply_unevaluated(sp.Abs, u), _SERIES_RADIUS)


def _square_without_roots(u: sp.Expr) -> sp.Expr:
    """u**2, with the squares of absolute values, norms and roots simplified."""
    return OpaqueQuotient(rewrite_bottom_up(u**2, lambda node: simplify_even_power_of_abs(node) or node), 1)


def _build_series_divided_by_argument(function: type, u: sp.Expr) -> sp.Expr:
    """The series of f(u)/u. SymPy's series for log is that of log(1 + u), and its term 0 is u."""
    opaque_argument = OpaqueQuotient(u, 1)  # (k*t)**11 is small where k**11 underflows and t**11 overflows
    square = (
        _square_without_roots(u)
        if any(map(_is_abs_hypot_or_sqrt, sp.Mul.make_args(u)))
        else opaque_argument**2
    )
    coefficients = (
        _SERIES_SOURCE_BY_FUNCTION[function].taylor_term(k + (function is not Log1p), sp.S.One)
        for k in range(_SERIES_DEGREE)
    )
    return sp.Add(
        *(
            coefficient * square ** (k // 2) * opaque_argument ** (k % 2)
            for k, coefficient in enumerate(coefficients)
        )
    )


def _match_function_vanishing_at_zero(factor: sp.Expr) -> _VanishingFunction | None:
    if factor.func in _SERIES_SOURCE_BY_FUNCTION:
        return _VanishingFunction(factor.func, factor.args[0], sp.S.One, sp.true)
    constant, variable_term = factor.as_coeff_Add()
    weight, power = variable_term.as_coeff_Mul()
    if factor.is_Add and power.is_Pow and (constant + weight).is_zero and not power.exp.is_number:
        offset, rate = power.base.as_coeff_Add()
        logarithm = LogAbs(power.base)
        if offset == 1:  # the rate is a factor too, which cancels in the annuity ((1 + r)**n - 1)/r
            series = _build_series_divided_by_argument(Log1p, rate)
            logarithm = rate * build_piecewise(
                (series, _build_series_radius_condition(rate)), (logarithm / rate, True)
            )
        return _VanishingFunction(
            Expm1, power.exp * logarithm, weight, apply_unevaluated(sp.Gt, power.base, 0)
        )
    if factor.is_Add and len(factor.args) == 2:
        (first_weight, a), (second_weight, b) = map(split_weight_and_exp_argument, factor.args)
        if a != 0 and b != 0 and first_weight == -second_weight:
            return _VanishingFunction(Expm1, _factor_difference(a, b), first_weight * build_exp(b), sp.true)
    return None


def _factor_difference(a: sp.Expr, b: sp.Expr) -> sp.Expr:
    """a - b, with the factors that they share extracted."""
    shared = [
        factor for factor in sp.Mul.make_args(a) if factor in sp.Mul.make_args(b) and not factor.is_number
    ]
    return sp.Mul(*shared, remove_factors(a, *shared) - remove_factors(b, *shared))


def _guard_removable_singularity(product: sp.Expr) -> sp.Expr:
    """f(k*t)/k or its reciprocal, as in (1 - exp(-k*t))/k, sin(x)/x and (x**p - 1)/p."""
    powers = [
        (base, power)
        for base, power in map(split_base_and_exponent, sp.Mul.make_args(product))
        if not base.is_number
    ]
    divisors = sp.Mul(*(base**power for base, power in powers if power.is_Integer and power < 0))
    if not any(power.is_Rational and power < 0 for _, power in powers):
        return product
    for base, power in powers:
        if isinstance(base, IndexSum) and power == 1:  # a loop-invariant divisor is outside the sum
            quotient_body = base.body * divisors
            if (
                divisors != 1
                and not divisors.has(base.loop.index)
                and (body := _guard_removable_singularity(quotient_body)) != quotient_body
            ):
                return product / base / divisors * IndexSum(body, *base.loop)
        if not power.is_Integer or not (vanishing := _match_function_vanishing_at_zero(base)):
            continue
        function, u, weight, condition = vanishing
        cofactor, divisor, count = u, sp.S.One, abs(power)
        for other, other_power in powers:
            if (2 * other_power).is_Integer and (root := sp.sqrt(other)) in sp.Mul.make_args(u):
                other, other_power = root, 2 * other_power
            if (
                other_power.is_Integer
                and other_power * power < 0
                and (quotient := try_divide_factors(cofactor, other)) is not None
            ):
                cofactor, divisor, count = quotient, divisor * other, min(count, abs(other_power))
        if divisor != 1:
            series = weight * cofactor * _build_series_divided_by_argument(function, u)
            is_near_zero = sp.And(condition, _build_series_radius_condition(u))
            count *= sp.sign(power)
            guarded_quotient = build_piecewise((series, is_near_zero), (base / divisor, True))
            return _guard_removable_singularity(
                sp.Mul(product, base**-count, divisor**count, guarded_quotient**count)
            )
    return product


def guard_zero_times_log(expr: sp.Expr) -> sp.Expr:
    """Define 0*log(0) as 0 in the terms of a cost, as likelihoods need, and anywhere in x**2*log(x)."""

    @functools.cache
    def visit(node: sp.Basic, is_term: bool) -> sp.Basic:
        if node.is_Indexed or not node.args:
            return node
        are_arguments_terms = is_term and (node.is_Add or node.is_Mul or isinstance(node, IndexSum))
        node = map_arguments(node, lambda argument: visit(argument, are_arguments_terms))
        if not node.is_Mul or not (
            logs := [factor for factor in node.args if _find_possibly_zero_log_arguments(factor)]
        ):
            return node
        weights = [factor for factor in node.args if factor not in logs and find_references(factor)]
        log_references = {
            reference
            for factor in logs
            for argument in _find_possibly_zero_log_arguments(factor)
            for reference in find_references(argument)
        }
        if not weights or not is_term and log_references.isdisjoint(find_references(sp.Tuple(*weights))):
            return node
        return remove_factors(node, *logs, *weights) * ZeroSafeProduct(sp.Mul(*weights), sp.Mul(*logs))

    return visit(expr, True)


def _find_possibly_zero_log_arguments(expr: sp.Expr) -> list[sp.Expr]:
    """The arguments of the logarithms that can make a factor infinite. A sum of exponentials is never 0."""
    if expr.is_Add or expr.is_Mul:
        return [argument for node in expr.args for argument in _find_possibly_zero_log_arguments(node)]
    base, power = split_base_and_exponent(expr)
    if base.func in (sp.log, Log1p) and power.is_Number and power > 0 and find_references(base):
        return [] if base.has(IndexSum) and base.has(sp.exp) else [base.args[0]]
    return []
