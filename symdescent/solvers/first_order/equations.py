"""Parses the equations and schedules of a rule, and checks that every name in them is defined."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import sympy as sp

from symdescent.errors import Error
from symdescent.frontend import parser
from symdescent.frontend.notation import ALL_AXES, Aggregate, Element, MatrixProduct, SumOf, Transposed
from symdescent.ir.index_form import find_referenced_names, make_scalar
from symdescent.ir.primitives import FUNCTION_ALIASES
from symdescent.ir.traversal import Visitor, rewrite, rewrite_bottom_up
from symdescent.ir.validation import check_supported_expression

PARAMETER_NAME, GRADIENT_NAME, STEP_COUNT_NAME = _RESERVED_NAMES = "theta", "g", "k"
# These are predefined too, but a rule may define its own variables with the same names.
COST_NAME, EPOCH_NAME, RUN_LENGTH_NAME = _SHADOWABLE_NAMES = "J", "epoch", "K"
_SUBSCRIPTED_TYPES = (Element, sp.Sum, sp.Product, sp.Indexed, sp.MatrixExpr)


class Assignment(NamedTuple):
    name: str
    value: sp.Expr


@functools.lru_cache(maxsize=256)
def parse_update_equations(
    equations: tuple[str | sp.Eq, ...], state_names: tuple[str, ...], option_names: tuple[str, ...]
) -> tuple[Assignment, ...]:
    for name in (*state_names, *option_names):
        if name in _RESERVED_NAMES:
            raise Error(f"theta, g and k are reserved, so {name} cannot be a state or an option. Rename it.")
        if name in state_names and name in option_names:
            raise Error(f"{name} is both a state and an option of the rule. Pass it as only one of them.")
    defined_names = {*_RESERVED_NAMES, *_SHADOWABLE_NAMES, *state_names, *option_names}
    assignments = tuple(map(_parse_assignment, equations))
    for name, value in assignments:
        if undefined_names := sorted(find_referenced_names(value) - defined_names):
            raise Error(
                f"{undefined_names[0]} has no value in the equation for {name}. Only theta, g, J, k, epoch "
                f"and K are predefined. Pass {undefined_names[0]} as a keyword, or in state if it persists."
            )
        if name == STEP_COUNT_NAME or name in option_names:
            raise Error(f"A rule cannot change {name}. Declare a value that changes between steps in state.")
        defined_names.add(name)
    if all(name != PARAMETER_NAME for name, _ in assignments):
        raise Error("No equation of the rule changes theta. Add one such as 'theta = theta - alpha*g'.")
    return assignments


@functools.lru_cache(maxsize=256)
def parse_schedule(name: str, source: str | sp.Expr) -> sp.Expr:
    """Parse option `name` as an expression in the step count, the epoch and the run's length."""
    schedule = _normalize_expression(parser.parse_expression(source) if isinstance(source, str) else source)
    undefined_names = find_referenced_names(schedule) - {STEP_COUNT_NAME, EPOCH_NAME, RUN_LENGTH_NAME}
    if unsupported := sorted(undefined_names | set(map(str, schedule.atoms(Aggregate)))):
        raise Error(
            f"{name} may depend only on the step count k, the epoch and the run's length K, but it contains "
            f"{unsupported[0]}. Substitute a number for it."
        )
    return schedule


@functools.lru_cache(maxsize=256)
def find_predefined_inputs(equations: tuple[Assignment, ...], own_names: tuple[str, ...]) -> frozenset[str]:
    """Those of J, epoch and K that `equations` read before assigning them, and that `own_names` omits."""
    defined_names, inputs = set(own_names), set[str]()
    for name, value in equations:
        inputs |= find_referenced_names(value) - defined_names
        defined_names.add(name)
    return frozenset(inputs.intersection(_SHADOWABLE_NAMES))


def check_schedule_names_unshadowed(name: str, schedule: sp.Expr, own_names: Iterable[str]) -> None:
    if shadowed_names := sorted(find_referenced_names(schedule).intersection(own_names)):
        raise Error(
            f"The schedule of {name} uses the predefined {shadowed_names[0]}, which is also the name of a "
            "state or an option of the rule. Rename that state or option."
        )


def _parse_assignment(equation: str | sp.Eq) -> Assignment:
    target, value = parser.parse_equation(equation) if isinstance(equation, str) else equation.args
    if not isinstance(target, sp.Symbol):
        raise Error(
            f"'{equation}' must have one name on its left-hand side, as in 'theta = theta - alpha*g'."
        )
    return Assignment(target.name, _normalize_expression(value))


def _normalize_expression(expr: sp.Expr) -> sp.Expr:
    partial_aggregates = {node for node in expr.atoms(Aggregate) if node.args[1] != ALL_AXES}
    if unsupported := expr.atoms(*_SUBSCRIPTED_TYPES) | partial_aggregates:
        raise Error(
            f"A rule is applied elementwise to one flat vector, so it cannot contain "
            f"{min(unsupported, key=str)}. Use sum, mean or norm over all entries."
        )
    expr = rewrite_bottom_up(expr, _normalize_node)
    check_supported_expression(rewrite(expr, _check_and_replace_aggregate))
    return expr


def _check_and_replace_aggregate(node: sp.Basic, visit: Visitor) -> sp.Basic | None:
    if not isinstance(node, Aggregate):
        return None
    for argument in node.args:
        check_supported_expression(visit(argument))
    return make_scalar(str(node))


def _normalize_node(node: sp.Basic) -> sp.Basic:
    if node.is_Symbol:
        return make_scalar(node.name)
    if isinstance(node, Transposed):
        return node.args[0]
    if isinstance(node, MatrixProduct):
        return SumOf(sp.Mul(*node.args), ALL_AXES)
    return FUNCTION_ALIASES[node.func](*node.args) if node.func in FUNCTION_ALIASES else node
