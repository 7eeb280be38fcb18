"""The differentiation rules that a formula needs, and notes on where it is not differentiable."""

import re
from collections.abc import Collection, Iterator

import sympy as sp

from symdescent.ir.index_form import IndexProduct, IndexSum, find_referenced_names, find_references
from symdescent.ir.primitives import PRIMITIVES
from symdescent.ir.special_functions import SpecialFunction

_RULE_ORDER = ["sum rule", "constant factor", "product rule", "quotient rule", "chain rule", "power rule"]
_NONSMOOTH_NOTES = {
    sp.Abs: "The absolute value is not differentiable at 0. There sign(0) = 0 gives a subgradient.",
    sp.Max: "max is not differentiable at a tie, where step(0) = 1/2 gives a subgradient. "
    "Elsewhere step is 0 or 1.",
    sp.Min: "min is not differentiable at a tie, where step(0) = 1/2 gives the mean of the one-sided "
    "derivatives. Elsewhere step is 0 or 1.",
}
_PIECEWISE_NOTE = (
    "The cost may not be differentiable where two cases meet. The formula there is that of the selected case."
)
_NORM_NOTE = "A norm is not differentiable where it is 0. There 0 is a subgradient."
_HESSIAN_NOTE = "The Hessian holds away from the nondifferentiable points, which add no term to it."
_PRODUCT_NOTE = "The product of the other factors is written as a quotient, which requires a nonzero divisor."


def format_function_name(function: type) -> str:
    """Return the name as ASCII letters, digits and spaces, which need no escaping in any output format."""
    name = function.text_name if issubclass(function, SpecialFunction) else function.__name__.lower()
    return re.sub(r"[^A-Za-z0-9]+", " ", name).strip() or "a function"


def list_differentiation_rules(
    expr: sp.Expr, dependent_names: Collection[str], intermediate_names: Collection[str] = ()
) -> list[str]:
    """List the rules that differentiate `expr`.

    `dependent_names` depend on the variable. A function of one of `intermediate_names` needs the chain rule.
    """
    rules = dict.fromkeys(_iterate_rule_names(expr, set(dependent_names), set(intermediate_names)))
    return sorted(
        rules, key=lambda rule: _RULE_ORDER.index(rule) if rule in _RULE_ORDER else len(_RULE_ORDER)
    )


def _iterate_rule_names(
    expr: sp.Basic, dependent_names: set[str], intermediate_names: set[str]
) -> Iterator[str]:
    if expr.is_Indexed:
        return
    operands = [operand for operand in expr.args if find_referenced_names(operand) & dependent_names]
    if not operands:
        return
    if expr.is_Add or isinstance(expr, IndexSum):
        yield "sum rule"
    elif expr.is_Mul and len(operands) == 1:
        yield "constant factor"
    elif expr.is_Mul and any(factor.is_Pow and factor.exp.is_negative for factor in operands):
        if all(factor.is_Pow and factor.exp.is_negative for factor in operands):
            yield "product rule"
        else:
            yield "quotient rule"
            operands = [factor.base if factor.is_Pow and factor.exp == -1 else factor for factor in operands]
    elif expr.is_Mul or isinstance(expr, IndexProduct):
        yield "product rule"
    elif isinstance(expr, sp.Piecewise):
        yield "case by case"
        operands = [branch.expr for branch in expr.args]
    else:
        if expr.is_Pow:
            yield from ("power rule" if operand == expr.base else "exponential rule" for operand in operands)
        else:
            yield f"derivative of {format_function_name(expr.func)}"
        if any(
            operand not in find_references(operand) or find_referenced_names(operand) & intermediate_names
            for operand in operands
        ):
            yield "chain rule"
    for operand in operands:
        yield from _iterate_rule_names(operand, dependent_names, intermediate_names)


def list_derivative_caveats(expr: sp.Expr, parameter_names: Collection[str], order: int) -> list[str]:
    """List notes on the points at which the derivative formulas of `expr` up to `order` do not hold."""

    def depends_on_parameters(node: sp.Basic) -> bool:
        return not find_referenced_names(node).isdisjoint(parameter_names)

    notes = []
    conditions = sp.Tuple(*(branch.cond for node in expr.atoms(sp.Piecewise) for branch in node.args))
    for node in sp.preorder_traversal(expr):
        if node.func is sp.Abs and conditions.has(node):  # the branches exclude its nonsmooth point
            continue
        if node.is_Indexed or not node.args or not depends_on_parameters(node):
            continue
        if node.func in _NONSMOOTH_NOTES:
            notes.append(_NONSMOOTH_NOTES[node.func])
        elif isinstance(node, sp.Piecewise) and any(depends_on_parameters(pair.cond) for pair in node.args):
            notes.append(_PIECEWISE_NOTE)
        elif node.is_Pow and isinstance(node.base, IndexSum) and node.exp.is_Number and 0 < node.exp < 1:
            notes.append(_NORM_NOTE)
        elif node.func in PRIMITIVES and PRIMITIVES[node.func].is_nonsmooth:
            notes.append(f"The formula holds only where {format_function_name(node.func)} is differentiable.")
    if notes and order == 2:
        notes.append(_HESSIAN_NOTE)
    if any(map(depends_on_parameters, expr.atoms(IndexProduct))):
        notes.append(_PRODUCT_NOTE)
    return list(dict.fromkeys(notes))
