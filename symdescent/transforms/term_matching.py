"""Pattern matching on terms, invariant to their order, signs and constant factors."""

from collections.abc import Callable, Iterator, Mapping

import sympy as sp

from symdescent.ir.construction import rebuild_node
from symdescent.ir.special_functions import Hypot

# (f, k, c) -> g, for the identity 1 + c*f(u)**k = g(u)
type ComplementIdentities = Mapping[tuple[type, int, float], Callable[..., sp.Expr]]

_EXP_TEMPLATE = sp.exp(sp.Dummy())


def build_exp(exponent: sp.Expr) -> sp.Expr:
    return rebuild_node(_EXP_TEMPLATE, [exponent])


def split_base_and_exponent(factor: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """The base and the exponent. An exponential is a base, and an exponent of 2.0 becomes the integer 2."""
    if not factor.is_Pow:
        return factor, sp.S.One
    is_integer = factor.exp.is_Float and float(factor.exp).is_integer()
    return factor.base, sp.Integer(factor.exp) if is_integer else factor.exp


def is_positive_constant(expr: sp.Expr) -> bool:
    return bool(expr.is_number and expr.is_positive)


def split_weight_and_exp_argument(term: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """w and u, where the term is w*exp(u). Powers of positive numbers count as exponentials."""
    weights, exponents = [], []
    for factor in sp.Mul.make_args(term):
        base, power = split_base_and_exponent(factor)
        if base.func is sp.exp and not factor.is_number:
            exponents.append(base.args[0] * power)
        elif is_positive_constant(base) and not factor.is_number:
            exponents.append(sp.log(base) * power)
        else:
            weights.append(factor)
    return (sp.Mul(*weights), sp.Add(*exponents)) if exponents else (term, sp.S.Zero)


def match_sum_of_exponentials(expr: sp.Expr) -> tuple[sp.Expr, list[sp.Expr]] | None:
    """c and the u, where `expr` is c*(exp(u1) + exp(u2) + ...) for a positive number c."""
    if not expr.is_Add or expr.is_number:
        return None
    terms = [split_weight_and_exp_argument(term) for term in expr.args]
    if not all(is_positive_constant(weight) for weight, _ in terms):
        return None
    scale = terms[0][0] if all(weight == terms[0][0] for weight, _ in terms) else sp.S.One
    return scale, [exponent + compute_log_of_constant(weight / scale) for weight, exponent in terms]


def compute_log_of_constant(constant: sp.Expr) -> sp.Expr:
    return sp.S.Zero if (constant - 1).is_zero else sp.log(constant)


def remove_factors(term: sp.Expr, *factors: sp.Expr) -> sp.Expr:
    return sp.Mul(*(factor for factor in sp.Mul.make_args(term) if factor not in factors))


def iterate_terms_with_function_factor(
    expr: sp.Expr, *functions: type
) -> Iterator[tuple[sp.Expr, sp.Expr, sp.Expr]]:
    """The terms that are a multiple of one of the functions, each with its weight and the call."""
    for term in sp.Add.make_args(expr):
        for factor in sp.Mul.make_args(term):
            if factor.func in functions:
                yield term, remove_factors(term, factor), factor


def find_constant_ratio(a: sp.Expr, b: sp.Expr) -> sp.Expr | None:
    """a/b if it is a number, otherwise None."""
    numerator_terms, denominator_terms = a.as_coefficients_dict(), b.as_coefficients_dict()
    if numerator_terms.keys() != denominator_terms.keys() or b == 0:
        return None
    first, *others = (
        numerator_terms[term] / denominator_terms[term]
        for term in sorted(denominator_terms, key=lambda term: term != 1)
    )
    return first if all((other - first).is_zero for other in others) else None


def try_divide_factors(product: sp.Expr, divisor: sp.Expr) -> sp.Expr | None:
    """product/divisor if `product` has every factor of `divisor` up to a number, otherwise None."""
    remaining, scale = list(sp.Mul.make_args(product)), sp.S.One
    for factor in sp.Mul.make_args(divisor):
        if factor.is_number:
            scale /= factor
        elif factor in remaining:
            remaining.remove(factor)
        else:
            for other in remaining:
                if (
                    factor.is_Add
                    and other.is_Add
                    and (multiple := find_constant_ratio(other, factor)) is not None
                ):
                    remaining.remove(other)
                    scale *= multiple
                    break
            else:
                return None
    return sp.Mul(scale, *remaining)


def apply_complement_identity(pair: sp.Expr, table: ComplementIdentities) -> sp.Expr | None:
    """t + c*t*f(u)**k as t*table[f, k, c](u)."""
    if not pair.is_Add or len(pair.args) != 2:
        return None
    for term, other in (pair.args, pair.args[::-1]):
        for factor in sp.Mul.make_args(other):
            base, power = split_base_and_exponent(factor)
            if any(key[:2] == (base.func, power) for key in table):
                multiple = find_constant_ratio(remove_factors(other, factor), term)
                if multiple is not None and (key := (base.func, power, float(multiple))) in table:
                    return term * table[key](*base.args)
    return None


def try_extract_root_of_square(term: sp.Expr) -> sp.Expr | None:
    """The square root of `term` if it is written as a square, otherwise None."""
    roots = []
    for factor in sp.Mul.make_args(term):
        base, power = split_base_and_exponent(factor)
        if is_positive_constant(factor):
            roots.append(sp.sqrt(factor))
        elif power.is_Integer and power % 2 == 0:
            roots.append(base ** (power // 2))
        else:
            return None
    return sp.Mul(*roots)


def simplify_even_power_of_abs(expr: sp.Expr) -> sp.Expr | None:
    """|x|**2 is smooth at 0, but the chain rule through |x| would lose its second derivative there."""
    base, power = split_base_and_exponent(expr)
    if not (power.is_Integer and power > 0 and power % 2 == 0 and base.func in (sp.Abs, Hypot)):
        return None
    return sp.Add(*(component**2 for component in base.args)) ** (power // 2)
