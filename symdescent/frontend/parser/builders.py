"""Builds SymPy expressions as they were typed.

SymPy canonicalises sums, products and powers, but never the inside of a function, a root or a condition:
it would simplify them over the complex numbers, and on some it fails or never returns.
"""

import functools
import math
from collections.abc import Callable, Sequence

import sympy as sp
from sympy.functions.elementary.piecewise import ExprCondPair

from symdescent.errors import Error
from symdescent.frontend.parser import limits
from symdescent.frontend.parser.limits import check_limits_and_fold_constant
from symdescent.ir import primitives
from symdescent.ir.construction import (
    CANONICAL_ORDER_KEY,
    make_unevaluated_node,
    try_multiply_number_by_references,
)

type ParsedValue = sp.Basic | tuple[ParsedValue, ...]  # an expression, a condition, or a list in parentheses

_OPERANDS_PER_LIMIT_CHECK = 32  # bounds the growth of constants between two checks
_MAX_EXACT_ROOT_BITS = 80  # bits of the radicand times the degree: SymPy factorises it to take the root


class _OpaqueSymbol(sp.Symbol):
    """A placeholder for an expression that SymPy must not simplify."""

    __slots__ = ("wrapped",)

    def _hashable_content(self) -> tuple[sp.Basic]:
        return (self.wrapped,)


@functools.lru_cache(maxsize=2**16, typed=True)
def _wrap_opaque_subexpressions(expr: sp.Expr) -> sp.Expr:
    if expr.is_Add or expr.is_Mul or (expr.is_Pow and expr.exp.is_Integer):
        return _make_sorted_node(expr.func, list(map(_wrap_opaque_subexpressions, expr.args)))
    if not expr.args:
        return expr
    placeholder = sp.Symbol.__xnew__(_OpaqueSymbol, "opaque")
    placeholder.wrapped = expr
    return placeholder


@functools.lru_cache(maxsize=2**16, typed=True)
def _unwrap_opaque_subexpressions(expr: sp.Expr) -> sp.Expr:
    if isinstance(expr, _OpaqueSymbol):
        return expr.wrapped
    return (
        _make_sorted_node(expr.func, list(map(_unwrap_opaque_subexpressions, expr.args)))
        if expr.args
        else expr
    )


def _make_sorted_node(node_type: type[sp.Basic], parts: list[sp.Expr]) -> sp.Expr:
    if node_type is not sp.Pow:
        parts = [
            *(part for part in parts if part.is_Number),
            *sorted((part for part in parts if not part.is_Number), key=CANONICAL_ORDER_KEY),
        ]
    return make_unevaluated_node(node_type, parts)


def _apply_with_opaque_subexpressions(operation: Callable[..., sp.Expr], *operands: sp.Expr) -> sp.Expr:
    return check_limits_and_fold_constant(
        _unwrap_opaque_subexpressions(operation(*map(_wrap_opaque_subexpressions, operands)))
    )


def make_limit_checked_node(node_type: type[sp.Basic], *parts: sp.Basic) -> sp.Basic:
    """A node made without its constructor, which for Sum, Piecewise and conditions rearranges its parts."""
    return check_limits_and_fold_constant(make_unevaluated_node(node_type, parts))


def parse_number(text: str) -> sp.Expr:
    """An integer exactly, and a decimal as the nearest float64."""
    text = text.replace("−", "-")
    if not any(character in text for character in ".eE"):
        if len(text) > limits.MAX_DIGITS:
            raise Error(limits.TOO_LARGE_MESSAGE)
        return sp.Integer(int(text))
    value = float(text)
    if math.isinf(value) or (value == 0 and text.lower().partition("e")[0].strip("0._")):
        raise Error("This number is outside the range of float64, 5e-324 to 1.8e308. Rescale it.")
    return sp.Float(value)


def _combine_operands_in_checked_chunks(
    operation: Callable[..., sp.Expr], parts: Sequence[sp.Expr]
) -> sp.Expr:
    while len(parts) > 1:
        parts = [
            _apply_with_opaque_subexpressions(operation, *parts[start : start + _OPERANDS_PER_LIMIT_CHECK])
            for start in range(0, len(parts), _OPERANDS_PER_LIMIT_CHECK)
        ]
    return parts[0]


def add_terms(terms: Sequence[sp.Expr]) -> sp.Expr:
    return _combine_operands_in_checked_chunks(sp.Add, terms)


def multiply_factors(factors: Sequence[sp.Expr]) -> sp.Expr:
    monomial = try_multiply_number_by_references(factors)
    return (
        _combine_operands_in_checked_chunks(_multiply_without_distributing, factors)
        if monomial is None
        else check_limits_and_fold_constant(monomial)
    )


def _multiply_without_distributing(*factors: sp.Expr) -> sp.Expr:
    """SymPy would multiply out (x - 1700000000.5)/10, which rounds before the digits cancel."""
    numbers, others = zip(*(factor.as_coeff_Mul() for factor in factors), strict=True)
    coefficient, cofactor = sp.Mul(*numbers), sp.Mul(*others)
    if cofactor.is_Add and coefficient not in (-1, 1) and not coefficient.is_zero:
        return sp.Mul(coefficient, cofactor, evaluate=False)
    return coefficient * cofactor


def negate_expression(expr: sp.Expr) -> sp.Expr:
    number, *others = sp.Mul.make_args(expr)
    return multiply_factors([-number, *others] if number.is_Float else [sp.S.NegativeOne, expr])


def build_power(base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
    if base is sp.E:
        return build_function_call(sp.exp, [exponent])
    exponent_value = limits.evaluate_constant(exponent)
    if exponent_value is not None and exponent_value.is_negative and base.is_Number and not base:
        raise Error("This is a division by zero.")
    # SymPy raises the constant factors on their own, and exactly, as in (10*x)^9999999.
    factors = sp.Mul.make_args(base)
    constants = [factor for factor in factors if limits.evaluate_constant(factor) is not None]
    if exponent_value is None or not constants:
        return _build_power_without_size_estimate(base, exponent)
    coefficient = multiply_factors(constants)
    coefficient_value = limits.evaluate_constant(coefficient)
    limits.check_power_size(coefficient_value, exponent_value)
    bits = sum(map(limits.count_binary_digits, coefficient.atoms(sp.Rational)))
    is_expensive_root = exponent.is_Rational and exponent.q > 1 and bits > _MAX_EXACT_ROOT_BITS / exponent.q
    if abs(exponent_value) * bits <= limits.MAX_BITS and not is_expensive_root:
        return _build_power_without_size_estimate(base, exponent)
    cofactor = multiply_factors(
        [
            sp.sign(coefficient_value),
            *(factor for factor in factors if limits.evaluate_constant(factor) is None),
        ]
    )
    magnitude = limits.round_to_float64(
        limits.evaluate_constant(make_unevaluated_node(sp.Pow, [abs(coefficient_value), exponent_value]))
    )
    return multiply_factors([magnitude, _build_power_without_size_estimate(cofactor, exponent)])


def _build_power_without_size_estimate(base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
    if exponent.is_Integer or not (base.args or exponent.args):
        return _apply_with_opaque_subexpressions(sp.Pow, base, exponent)
    return make_limit_checked_node(sp.Pow, base, exponent)


def build_function_call(function: sp.FunctionClass, arguments: Sequence[sp.Expr]) -> sp.Expr:
    """A call as written, unless its arguments are floats or large, or it is rational like factorial(5)."""
    max_order = primitives.MAX_POLYGAMMA_ORDER
    if function is sp.polygamma and arguments[0] not in range(max_order + 1):  # high orders are slow
        raise Error(f"The order of polygamma is an integer from 0 to {max_order}, not {arguments[0]}.")
    call = check_limits_and_fold_constant(function(*arguments, evaluate=False))
    if limits.evaluate_constant(call) is None:
        return call
    # SymPy would evaluate loggamma(10^9) from the factorial.
    is_large = function is not sp.log and any(
        abs(limits.evaluate_constant(argument)) > limits.MAX_EXACT_ARGUMENT for argument in arguments
    )
    if is_large or any(argument.is_Float for argument in arguments):
        return limits.round_to_float64(limits.evaluate_constant(call))
    if all(map(limits.is_integer_within_exact_limit, arguments)):
        exact = function(*arguments)
        return check_limits_and_fold_constant(exact) if exact.is_Rational or exact is sp.E else call
    return call


def substitute_template_symbols(template: sp.Expr, values: dict[sp.Expr, sp.Expr]) -> sp.Expr:
    """`template` with `values` for its symbols, built as typed text is."""
    if not template.args:
        return values.get(template, template)
    parts = [substitute_template_symbols(part, values) for part in template.args]
    if template.is_Add:
        return add_terms(parts)
    if template.is_Mul:
        return multiply_factors(parts)
    return build_power(*parts) if template.is_Pow else build_function_call(template.func, parts)


def build_pruned_piecewise(branches: Sequence[Sequence[sp.Basic]]) -> sp.Expr:
    """A Piecewise without its unreachable branches."""
    reachable: list[sp.Basic] = []
    for value, condition in branches:
        if condition is sp.true and not reachable:
            return value
        if condition is not sp.false:
            reachable.append(make_limit_checked_node(ExprCondPair, value, condition))
        if condition is sp.true:
            break
    if not reachable:
        raise Error("None of these conditions can hold. End with a branch such as (0, True).")
    return make_limit_checked_node(sp.Piecewise, *reachable)


def build_comparison(node_type: type[sp.Basic], left: sp.Expr, right: sp.Expr) -> sp.Basic:
    values = [limits.evaluate_constant(left), limits.evaluate_constant(right)]
    return (
        make_limit_checked_node(node_type, left, right)
        if None in values
        else node_type(*map(limits.round_to_float64, values))
    )


def build_logical_operation(node_type: type[sp.Basic], conditions: Sequence[sp.Basic]) -> sp.Basic:
    """And, Or or Not."""
    if node_type is sp.Not:
        return (
            ~conditions[0]
            if conditions[0] in (sp.true, sp.false)
            else make_limit_checked_node(node_type, *conditions)
        )
    if node_type.zero in conditions:
        return node_type.zero
    undecided = list(
        dict.fromkeys(condition for condition in conditions if condition is not node_type.identity)
    )
    return (
        make_limit_checked_node(node_type, *undecided)
        if len(undecided) > 1
        else next(iter(undecided), node_type.identity)
    )


def coerce_to_numeric_expression(value: ParsedValue) -> sp.Expr:
    """A condition counts as 1 where it holds and 0 elsewhere."""
    if isinstance(value, tuple):
        raise Error("A list in brackets is not a number. Check the commas, and write decimals with a point.")
    return (
        value
        if isinstance(value, sp.Expr)
        else build_pruned_piecewise([(sp.S.One, value), (sp.S.Zero, sp.true)])
    )


def coerce_to_condition(value: ParsedValue) -> sp.Basic:
    """A number is true where it is not 0."""
    if not isinstance(value, sp.Expr | tuple):
        return value
    if value in (sp.Symbol("True"), sp.Symbol("False")):
        return sp.true if value == sp.Symbol("True") else sp.false
    return build_comparison(sp.Ne, coerce_to_numeric_expression(value), sp.S.Zero)
