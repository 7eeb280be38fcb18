"""Symbolic partial derivatives of real scalar expressions."""

import functools

import sympy as sp

from symdescent.errors import Error
from symdescent.ir.construction import build_piecewise
from symdescent.ir.primitives import FUNCTION_ALIASES, apply_unevaluated, compute_primitive_partials
from symdescent.ir.undefined_functions import compute_undefined_partials, is_undefined_call


def differentiate_expression(expr: sp.Expr, variable: sp.Expr) -> sp.Expr:
    """The derivative of the reduction-free `expr` by a symbol or an entry. Other entries are constants."""

    @functools.cache
    def differentiate_node(node: sp.Expr) -> sp.Expr:
        if node == variable:
            return sp.S.One
        if variable not in _find_symbols_and_indexed_entries(node):
            return sp.S.Zero
        if node.func in FUNCTION_ALIASES:
            return differentiate_node(FUNCTION_ALIASES[node.func](*node.args))
        if isinstance(node, sp.Piecewise):
            derivatives = [differentiate_node(branch.expr) for branch in node.args]
            return _build_piecewise_derivative(node, derivatives, variable)
        inner = {
            index: derivative
            for index, argument in enumerate(node.args)
            if (derivative := differentiate_node(argument)) is not sp.S.Zero
        }
        if node.is_Add or not inner:
            return sp.Add(*inner.values())
        if node.is_Mul:
            return sp.Add(*(sp.Mul(*node.args[:k], inner[k], *node.args[k + 1 :]) for k in inner))
        outer = _compute_outer_partials(node)
        if any(outer[index] is sp.nan for index in inner):
            raise Error(
                f"{node.func} has no derivative by an argument that depends on a parameter. Register one."
            )
        return sp.Add(*(outer[index] * derivative for index, derivative in inner.items()))

    return differentiate_node(expr)


@functools.lru_cache(maxsize=2**16)
def _find_symbols_and_indexed_entries(expr: sp.Basic) -> frozenset[sp.Basic]:
    if expr.is_Indexed or expr.is_Symbol:
        return frozenset([expr])
    return frozenset().union(*map(_find_symbols_and_indexed_entries, expr.args))


def _compute_outer_partials(node: sp.Expr) -> tuple[sp.Expr, ...]:
    if node.is_Pow:
        return _compute_power_partials(node)
    return compute_undefined_partials(node) if is_undefined_call(node) else compute_primitive_partials(node)


def _compute_power_partials(power: sp.Pow) -> tuple[sp.Expr, sp.Expr]:
    base, exponent = power.args
    by_base = exponent * base ** (exponent - 1)
    if exponent.is_Number or (base.is_Number and base == 0):
        return by_base, sp.S.Zero
    return by_base, power * apply_unevaluated(sp.log, base)


def _build_piecewise_derivative(
    piecewise: sp.Piecewise, derivatives: list[sp.Expr], variable: sp.Expr
) -> sp.Expr:
    if all(derivative is sp.S.Zero for derivative in derivatives):
        return sp.S.Zero
    conditions = [branch.cond for branch in piecewise.args]
    for condition in conditions:
        if any(
            variable in _find_symbols_and_indexed_entries(equality)
            for equality in condition.atoms(sp.Eq, sp.Ne)
        ):
            raise Error(
                "A condition such as w == 0 selects a branch at one value of a parameter, and a branch at a "
                "single point has no derivative. Remove that branch, or use an inequality: x*log(x) "
                "and quotients such as (exp(x) - 1)/x and sin(x)/x take their limits at 0."
            )
    return build_piecewise(*zip(derivatives, conditions, strict=True))
