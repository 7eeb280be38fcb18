"""Replaces terms that cancel near a point, such as x - sin(x) or coth(x) - 1/x, by their series there.

A group of terms is written as weight*f(v), for the argument v of one of their functions,
and the Laurent series of the terms of f show whether they cancel.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.ir.construction import build_piecewise, rebuild_node
from symdescent.ir.primitives import apply_unevaluated, is_evaluable_constant
from symdescent.ir.special_functions import Hypot, OpaqueQuotient, XLogX
from symdescent.ir.traversal import rewrite_bottom_up
from symdescent.transforms.stability.indeterminate_forms import guard_cancellation_near_zero
from symdescent.transforms.stability.laurent_series import (
    ANALYTIC_FUNCTIONS,
    VARIABLE,
    LaurentSeries,
    NoSeriesError,
    expand_laurent_series,
)
from symdescent.transforms.term_matching import find_constant_ratio, remove_factors, split_base_and_exponent

MAX_GUARDED_TERM_COUNT = 24  # the search is quadratic in the number of terms of a sum
_MAX_NESTING_DEPTH = 6  # of the operations between a term and its variable
_DETECTION_TERM_COUNT, _EXPANSION_TERM_COUNT = 8, 36
_MAX_DEGREE = 22
_CANCELLATION_RATIO = 1e-6  # of a sum of leading coefficients to the largest of them
_TRUNCATION_TOLERANCE = 1e-16
_SIMPLE_POLE_FUNCTIONS = sp.cot, sp.csc, sp.coth, sp.csch  # each is 1/x plus a regular part
_RADII = [2.0 ** (-k / 2) for k in range(200)]


class _Variable(NamedTuple):
    """An expression, and the value of it at which terms may cancel."""

    expr: sp.Expr
    center: sp.Expr


class _Factorization(NamedTuple):
    """`original` equals weight*function, with `variable.expr` in place of `VARIABLE`."""

    original: sp.Expr
    weight: sp.Expr
    function: sp.Expr
    variable: _Variable


def guard_cancellation_by_series(expr: sp.Expr) -> sp.Expr:
    """`expr` with a series branch for each group of terms that cancel near a point."""
    factorizations: dict[sp.Expr, _Factorization] = {}  # of the guards built so far

    def build_guard(factorization: _Factorization) -> sp.Expr | None:
        if (guard := _build_series_guard(factorization)) is not None:
            factorizations[guard] = factorization
        return guard

    def guard_node(node: sp.Basic) -> sp.Basic:
        if node.is_Add and len(node.args) <= MAX_GUARDED_TERM_COUNT and not node.is_number:
            for group, others in _find_cancelling_groups(node):
                if (guard := build_guard(group)) is not None:
                    return guard + guard_node(others)
            if regular_parts := _remove_cancelling_poles(node):
                guards = [build_guard(part) or part.original for part in regular_parts.values()]
                return sp.Add(*guards, *(term for term in node.args if term not in regular_parts))
        elif node.is_Mul and factorizations and (merged := _merge_quotient(node, factorizations)):
            quotient, cofactor = merged
            return node if (guard := build_guard(quotient)) is None else guard * cofactor
        return node

    return rewrite_bottom_up(expr, guard_node)


def _find_variables(expr: sp.Expr, depth: int = _MAX_NESTING_DEPTH) -> Iterator[_Variable]:
    """The arguments of the functions in `expr`, innermost first, without constant terms and factors."""
    is_call = expr.func in ANALYTIC_FUNCTIONS
    if depth == 0 or not (is_call or expr.is_Add or expr.is_Mul or expr.is_Pow):
        return
    for argument in expr.args:
        yield from _find_variables(argument, depth - 1)
    if not (is_call or expr.is_Pow and not (expr.exp.is_Integer and expr.exp > 0)):
        return
    for argument in expr.args:
        constant, term = argument.as_coeff_Add()
        numbers, factors = sp.sift(sp.Mul.make_args(term), is_evaluable_constant, binary=True)
        if not factors:
            continue
        variable, center = sp.Mul(*factors), sp.S.Zero
        if expr.func in (sp.log, XLogX):
            center = (1 - constant) / sp.Mul(*numbers)
        elif is_call and expr.func is not Hypot:
            center = -constant / sp.Mul(*numbers)
        # The rounding of a product would remain in its distance from the center.
        if center == 0 or center.is_Number and not variable.is_Mul:
            yield _Variable(variable, center)


def _split_power_of_variable(product: sp.Expr, variable: sp.Expr) -> tuple[sp.Expr, int]:
    """w and n, where `product` is w*variable**n. Products that differ by a power of `variable` share w."""
    pivot, pivot_power = split_base_and_exponent(sp.Mul.make_args(variable)[0])
    power = dict(map(split_base_and_exponent, sp.Mul.make_args(product))).get(pivot, sp.S.Zero)
    count = math.floor(power / pivot_power) if power.is_Rational and pivot_power.is_Rational else 0
    return (product * variable**-count if count else product), count


@functools.lru_cache(maxsize=2**14)
def _convert_to_univariate(
    expr: sp.Expr, variable: sp.Expr, depth: int = _MAX_NESTING_DEPTH
) -> sp.Expr | None:
    """`expr` as a function of `VARIABLE`, or None if it depends on more than `variable`."""
    if is_evaluable_constant(expr):
        return expr
    if expr == variable:
        return VARIABLE
    if depth == 0:
        return None
    if expr.is_Add and variable.is_Add:
        constant, terms = expr.as_coeff_Add()
        if (ratio := find_constant_ratio(terms, variable)) is not None:
            return constant + ratio * VARIABLE
    if expr.is_Mul or expr.is_Pow and expr.exp.is_number and not expr.base.is_Add:
        weight, function = _factorize_term(expr, variable, depth)
        return function if weight == 1 else None
    if not (expr.is_Add or expr.is_Pow or expr.func in ANALYTIC_FUNCTIONS):
        return None
    arguments = [_convert_to_univariate(argument, variable, depth - 1) for argument in expr.args]
    return None if None in arguments else rebuild_node(expr, arguments)


def _factorize_term(
    term: sp.Expr, variable: sp.Expr, depth: int = _MAX_NESTING_DEPTH
) -> tuple[sp.Expr, sp.Expr]:
    """The weight and the function of `VARIABLE` whose product is `term`."""
    weights, functions = [], []
    for factor in sp.Mul.make_args(term):
        base, power = (
            split_base_and_exponent(factor) if not is_evaluable_constant(factor) else (factor, sp.S.One)
        )
        if not power.is_number:
            base, power = factor, sp.S.One
        if (function := _convert_to_univariate(base, variable, depth - 1)) is None:
            weights.append(factor)
        else:
            functions.append(function**power)
    weight, count = _split_power_of_variable(sp.Mul(*weights), variable)
    return weight, sp.Mul(*functions, VARIABLE**count)


def _collect_terms_of_variable(terms: Sequence[sp.Expr], variable: sp.Expr) -> list[sp.Expr]:
    """`terms`, with those that are a multiple of a sum `variable` joined into one."""
    if variable.is_Add:
        parts = variable.as_coefficients_dict()
        matching, others = sp.sift(terms, lambda term: term.as_coeff_Mul()[1] in parts, binary=True)
        if matching and find_constant_ratio(joined := sp.Add(*matching), variable) is not None:
            return [*others, joined]
    return list(terms)


def _find_cancelling_groups(expr: sp.Add) -> Iterator[tuple[_Factorization, sp.Expr]]:
    """Each group of terms that cancel near a point, with the sum of the other terms."""
    if guard_cancellation_near_zero(expr) != expr:  # an identity needs no branch
        return
    for variable in dict.fromkeys(_find_variables(expr)):
        terms = _collect_terms_of_variable(expr.args, variable.expr)
        groups: dict[sp.Expr, dict[sp.Expr, sp.Expr]] = defaultdict(dict)
        for term in terms:
            weight, function = _factorize_term(term, variable.expr)
            groups[weight][term] = function
        for weight, functions in groups.items():
            is_isolated = len(functions) == len(terms) or any(
                split_base_and_exponent(factor)[1].is_negative for factor in sp.Mul.make_args(weight)
            )
            if len(functions) > 1 and _has_cancellation([*functions.values()], variable.center, is_isolated):
                group = _Factorization(sp.Add(*functions), weight, sp.Add(*functions.values()), variable)
                yield group, sp.Add(*(term for term in terms if term not in functions))


def _has_cancellation(functions: Sequence[sp.Expr], center: sp.Expr, is_isolated: bool) -> bool:
    """Whether the leading terms of some of the `functions` cancel.

    Unless `is_isolated`, a constant alone does not count: in y - 1 + exp(x), y has the same rounding error.
    """
    try:
        series = [expand_laurent_series(function, center, _DETECTION_TERM_COUNT) for function in functions]
    except NoSeriesError:
        return False

    def is_cancelled(power: int) -> bool:
        values = [term.get_coefficient(power) for term in series if power < term.truncation_order]
        return abs(sum(values)) <= _CANCELLATION_RATIO * max(map(abs, values), default=0)

    orders = sorted(term.order for term in series)
    return any(
        order == following and is_cancelled(order) and (is_isolated or order != 0 or is_cancelled(1))
        for order, following in itertools.pairwise(orders)
    )


def _remove_cancelling_poles(expr: sp.Add) -> dict[sp.Expr, _Factorization]:
    """The terms without their simple poles, if those sum to 0, as in a*coth(a*x) - b*coth(b*x)."""
    regular_parts, poles = {}, []
    for term in expr.args:
        calls = [factor for factor in sp.Mul.make_args(term) if factor.func in _SIMPLE_POLE_FUNCTIONS]
        if len(calls) == 1:
            weight, argument = remove_factors(term, *calls), calls[0].args[0]
            poles.append(weight / argument)
            function = calls[0].func(VARIABLE) - 1 / VARIABLE
            regular_parts[term] = _Factorization(
                term - poles[-1], weight, function, _Variable(argument, sp.S.Zero)
            )
    return regular_parts if poles and sp.Add(*poles) == 0 else {}


def _merge_quotient(
    product: sp.Mul, factorizations: dict[sp.Expr, _Factorization]
) -> tuple[_Factorization, sp.Expr] | None:
    """Join a guard with the factors that vanish with it, so that 0/0 cancels. Also return the others."""
    powers = list(map(split_base_and_exponent, product.args))
    guards = [base for base, power in powers if base in factorizations and power.is_Integer]
    if not guards or not any(power.is_Number and power < 0 for _, power in powers):
        return None
    variable = factorizations[guards[0]].variable
    variable_bases = [split_base_and_exponent(factor)[0] for factor in sp.Mul.make_args(variable.expr)]
    originals, weights, functions, others = [], [], [], []
    for factor, (base, power) in zip(product.args, powers, strict=True):
        if base in guards and (part := factorizations[base]).variable == variable:
            original, weight, function = part.original**power, part.weight**power, part.function**power
        else:
            original, (weight, function) = factor, _factorize_term(factor, variable.expr)
            if factor.is_number or weight != 1 and base not in variable_bases:
                others.append(factor)
                continue
        originals.append(original)
        weights.append(weight)
        functions.append(function)
    if len(originals) == 1:
        return None
    return _Factorization(sp.Mul(*originals), sp.Mul(*weights), sp.Mul(*functions), variable), sp.Mul(*others)


def _build_series_guard(factorization: _Factorization) -> sp.Expr | None:
    original, weight, function, variable = factorization
    try:
        series = expand_laurent_series(function, variable.center, _EXPANSION_TERM_COUNT)
    except NoSeriesError:
        return None
    if (truncation := _choose_radius_and_degree(series)) is None:
        return None
    radius, degree = truncation
    offset = variable.expr - variable.center
    opaque_offset = OpaqueQuotient(offset, 1)  # (k*t)**11 is small where k**11 underflows and t**11 overflows
    polynomial = sp.Add(
        *(
            sp.Float(float(value)) * opaque_offset**k
            for k, value in enumerate(series.coefficients[: degree + 1])
        )
    )
    is_near = apply_unevaluated(sp.Lt, apply_unevaluated(sp.Abs, offset), radius)
    near_value = sp.Mul(weight, offset**series.order, OpaqueQuotient(polynomial, 1))
    # Opaque, because SymPy would distribute a power over the branches.
    return OpaqueQuotient(build_piecewise((near_value, is_near), (original, True)), 1)


def _choose_radius_and_degree(series: LaurentSeries) -> tuple[float, int] | None:
    """The largest radius, then the lowest degree, that leave a second derivative no truncation error."""
    magnitudes = [abs(float(value)) for value in series.coefficients]
    max_degree = min(_MAX_DEGREE, len(magnitudes) - 5)  # the terms beyond it estimate the error
    if max_degree < 2 or not 0 < max(magnitudes) < math.inf:
        return None
    for radius in _RADII:
        sizes = [magnitude * radius**k * max(k, 1) ** 2 for k, magnitude in enumerate(magnitudes)]
        tolerance = _TRUNCATION_TOLERANCE * max(sizes[2 : max_degree + 1])
        degree = max((k for k, size in enumerate(sizes) if size > tolerance), default=0)
        if degree <= max_degree:
            return radius, degree
    return None
