"""The logarithm of a product, taken factor by factor wherever a factor is known to be positive."""

from typing import NamedTuple

import sympy as sp

from symdescent.ir.index_form import IndexProduct, build_sum
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.special_functions import (
    Expm1,
    Log1mExp,
    LogAddExp,
    LogCosh,
    LogNormalCdf,
    Sigmoid,
    Softplus,
)
from symdescent.transforms.term_matching import (
    compute_log_of_constant,
    is_positive_constant,
    match_sum_of_exponentials,
    remove_factors,
    split_base_and_exponent,
    split_weight_and_exp_argument,
)


class LogFactorization(NamedTuple):
    """exp(logarithm) * remaining_factor, with the name of the rule that matched."""

    rule: str
    logarithm: sp.Expr
    remaining_factor: sp.Expr = sp.S.One


def build_log_sum_exp(exponents: list[sp.Expr]) -> sp.Expr:
    nonzero_exponents = [exponent for exponent in exponents if exponent != 0]
    if len(exponents) == 2 and len(nonzero_exponents) == 1:
        return apply_unevaluated(Softplus, nonzero_exponents[0])
    return apply_unevaluated(LogAddExp, *exponents) if exponents[1:] else exponents[0]


def build_stable_log(argument: sp.Expr) -> tuple[str, sp.Expr] | None:
    """The rule's name and log(argument), if a rule avoids evaluating the argument itself."""
    rule, logarithm, remainder = _extract_log_of_positive_factors(argument) or LogFactorization(
        "", sp.S.Zero, argument
    )
    constants = list(filter(is_positive_constant, sp.Mul.make_args(remainder)))
    scale, remainder = sp.Mul(*constants), remove_factors(remainder, *constants)
    base, power = (remainder.base, -1) if remainder.is_Pow and remainder.exp == -1 else (remainder, 1)
    if signed_split := _match_log_of_gamma_or_exp_difference(base):
        return signed_split.rule, logarithm + power * signed_split.logarithm + compute_log_of_constant(
            scale * signed_split.remaining_factor**power
        )
    if not rule or base == -1:
        return None
    return rule, logarithm + power * apply_unevaluated(sp.log, base) + compute_log_of_constant(scale)


def _extract_log_of_positive_factors(product: sp.Expr) -> LogFactorization | None:
    weight, exponent = split_weight_and_exp_argument(product)
    rule = "log of an exponential" if exponent != 0 else ""
    logarithms = [exponent]
    remaining_factors = []
    for factor in sp.Mul.make_args(weight):
        base, power = split_base_and_exponent(factor)
        split = _match_stable_log_of_positive_factor(base)
        if split and (power.is_Integer or split.remaining_factor.is_number):
            rule = split.rule
            logarithms.append(power * split.logarithm)
            remaining_factors.append(split.remaining_factor**power)
        else:
            remaining_factors.append(factor)
    return LogFactorization(rule, sp.Add(*logarithms), sp.Mul(*remaining_factors)) if rule else None


def _match_stable_log_of_positive_factor(factor: sp.Expr) -> LogFactorization | None:
    if factor.is_number:
        return None
    if factor.func is Sigmoid:
        return LogFactorization("log-sigmoid", -apply_unevaluated(Softplus, -factor.args[0]))
    if factor.func in (sp.cosh, sp.sech):
        return LogFactorization(
            "log-cosh", apply_unevaluated(LogCosh, *factor.args) * (1 if factor.func is sp.cosh else -1)
        )
    if factor.func is sp.erfc:
        return LogFactorization(
            "normal log-CDF", apply_unevaluated(LogNormalCdf, -sp.sqrt(2) * factor.args[0]), sp.Integer(2)
        )
    if isinstance(factor, IndexProduct) and (split := _extract_log_of_positive_factors(factor.body)):
        remainder = (
            split.remaining_factor**factor.loop.length
            if split.remaining_factor.is_number
            else IndexProduct(split.remaining_factor, *factor.loop)
        )
        return LogFactorization("log of a product", build_sum(split.logarithm, factor.loop), remainder)
    if match := match_sum_of_exponentials(factor):
        scale, exponents = match
        if len(exponents) == 2 and sp.Add(*exponents) == 0:
            return LogFactorization(
                "log-cosh", apply_unevaluated(LogCosh, _remove_leading_minus(exponents[0])), 2 * scale
            )
        logarithm = build_log_sum_exp(exponents)
        return LogFactorization("softplus" if logarithm.func is Softplus else "log-sum-exp", logarithm, scale)
    return None


def _remove_leading_minus(expr: sp.Expr) -> sp.Expr:
    return -expr if expr.could_extract_minus_sign() else expr


def _match_log_of_gamma_or_exp_difference(factor: sp.Expr) -> LogFactorization | None:
    """Logarithms that are NaN exactly where the factor is negative."""
    if factor.func in (sp.gamma, sp.factorial):
        return LogFactorization(
            "log-gamma", apply_unevaluated(sp.loggamma, factor.args[0] + int(factor.func is sp.factorial))
        )
    if factor.func is sp.sinh and not factor.is_number:
        u = factor.args[0]
        return LogFactorization("log(1 - exp)", u + apply_unevaluated(Log1mExp, -2 * u), sp.S.Half)
    factor = factor.replace(Expm1, Expm1.definition) if Expm1 in (factor.func, (-factor).func) else factor
    if factor.is_Add and len(factor.args) == 2:
        terms = [split_weight_and_exp_argument(term) for term in factor.args]
        for (first_weight, a), (second_weight, b) in (terms, terms[::-1]):
            if is_positive_constant(first_weight) and is_positive_constant(-second_weight):
                exponent_difference = b - a + compute_log_of_constant(-second_weight / first_weight)
                return LogFactorization(
                    "log(1 - exp)", a + apply_unevaluated(Log1mExp, exponent_difference), first_weight
                )
    return None
