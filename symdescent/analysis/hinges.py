"""Rewrites continuous, nondifferentiable branches as hinges max(0, u): where(u > 0, a, b), u*sign(u)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.dependence import has_parameter_dependent_condition
from symdescent.ir.index_form import IndexForm
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.traversal import substitute_subexpressions

INEQUALITY_TYPES = (sp.Lt, sp.Le, sp.Gt, sp.Ge)
# These bound the time of the polynomial division that tests two branches for continuity.
_MAX_OPERATION_COUNT = 80
_MAX_EXPANDED_EXPONENT = 4

type _Branches = Sequence[tuple[sp.Expr, sp.Basic]]  # (value, condition)


class _Hinge(NamedTuple):
    coefficient: sp.Expr
    is_nonsmooth: bool  # the coefficient is nonzero at the breakpoint, so the derivative jumps


def rewrite_branches_as_hinges(form: IndexForm, node: sp.Basic) -> sp.Basic:
    """Return `node` as a sum of hinges, or unchanged if it is differentiable or discontinuous."""
    if isinstance(node, sp.Piecewise) and has_parameter_dependent_condition(form, node):
        return _try_build_hinge_sum(form, node.args) or node
    if node.is_Mul:
        for branching_node in _iterate_branching_nodes(form, node):
            branches = [
                (substitute_subexpressions(node, {branching_node: value}), condition)
                for value, condition in _list_value_condition_pairs(branching_node)
            ]
            if hinge_sum := _try_build_hinge_sum(form, branches):
                return hinge_sum
    return node


def _iterate_branching_nodes(form: IndexForm, expr: sp.Expr) -> Iterator[sp.Expr]:
    """Yield the Piecewise, sign and step nodes among the top-level sums and products of `expr`."""
    if expr.is_Add or expr.is_Mul:
        for operand in expr.args:
            yield from _iterate_branching_nodes(form, operand)
    elif isinstance(expr, sp.Piecewise):
        if has_parameter_dependent_condition(form, expr):
            yield expr
    elif expr.func in (sp.sign, sp.Heaviside) and form.depends_on_parameters(expr):
        yield expr


def _list_value_condition_pairs(node: sp.Expr) -> _Branches:
    if isinstance(node, sp.Piecewise):
        return node.args
    return [(1, sp.Gt(node.args[0], 0, evaluate=False)), (-1 if node.func is sp.sign else 0, sp.true)]


def _try_build_hinge_sum(form: IndexForm, branches: _Branches) -> sp.Expr | None:
    """Return the last branch, plus a multiple of max(0, u) for each branch with the condition u > 0."""
    values, conditions = zip(*branches, strict=True)
    if not all(isinstance(condition, INEQUALITY_TYPES) for condition in conditions[:-1]):
        return None
    is_exhaustive = conditions[-1] == sp.true or (
        len(conditions) == 2 and conditions[1].canonical == (~conditions[0]).canonical
    )
    if not is_exhaustive:
        return None
    terms = []
    is_nonsmooth = False
    for index, condition in enumerate(conditions[:-1]):
        margin = condition.gts - condition.lts
        candidates = (
            _find_hinge_coefficient(form, values[index] - value, margin) for value in values[index + 1 :]
        )
        if (hinge := next(filter(None, candidates), None)) is None:
            return None
        terms.append(hinge.coefficient * apply_unevaluated(sp.Max, 0, margin))
        is_nonsmooth |= hinge.is_nonsmooth
    return sp.Add(values[-1], *terms) if is_nonsmooth else None


def _find_hinge_coefficient(form: IndexForm, difference: sp.Expr, margin: sp.Expr) -> _Hinge | None:
    """Divide the `difference` of two branches by `margin`. Return None if the quotient has a pole."""
    symbol_by_node: dict[sp.Expr, sp.Symbol] = {}

    def convert_to_rational_function(node: sp.Expr) -> sp.Expr:
        if node.is_Number:
            return sp.Rational(repr(float(node))) if node.is_Float else node
        if (
            node.is_Pow
            and node.exp == 2
            and (magnitude := sp.Abs(node.base, evaluate=False)) in symbol_by_node
        ):
            return symbol_by_node[magnitude] ** 2
        is_small_power = node.is_Pow and node.exp.is_Integer and abs(node.exp) <= _MAX_EXPANDED_EXPONENT
        if node.is_Add or node.is_Mul or is_small_power:
            return node.func(*map(convert_to_rational_function, node.args))
        return symbol_by_node.setdefault(node, sp.Symbol(f"atom {len(symbol_by_node):04}", real=True))

    divisor = convert_to_rational_function(margin)
    dividend = convert_to_rational_function(difference)
    if sp.count_ops(dividend) + sp.count_ops(divisor) > _MAX_OPERATION_COUNT:
        return None
    variables = {symbol for node, symbol in symbol_by_node.items() if form.depends_on_parameters(node)}
    quotient = sp.cancel(dividend / divisor)
    if not variables & divisor.free_symbols or sp.denom(quotient).free_symbols & variables:
        return None
    node_by_symbol = {symbol: node for node, symbol in symbol_by_node.items()}
    return _Hinge(
        coefficient=substitute_subexpressions(sp.factor_terms(quotient), node_by_symbol),
        is_nonsmooth=bool(sp.denom(sp.cancel(quotient / divisor)).free_symbols & variables),
    )
