"""Named definitions, and the head of a cost such as `J(a, b) = ...`.

Text and SymPy share one representation: a `Tuple` of statements, in which all but the last are definitions.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational
from sympy.functions.elementary.piecewise import ExprCondPair

from symdescent.errors import Error
from symdescent.frontend.notation import Element, NormOf, convert_to_expression, norm
from symdescent.frontend.parser import builders, limits
from symdescent.ir.construction import make_unevaluated_node, rebuild_node
from symdescent.ir.primitives import PRIMITIVES
from symdescent.ir.traversal import Visitor, rewrite

type StatementsLike = sp.Basic | Sequence[sp.Basic]

_NAME_TYPES = (sp.Symbol, sp.MatrixSymbol)


class CostStatement(NamedTuple):
    """`name(variables) = body`, after `definitions`. The name and the variables may be empty."""

    expr: sp.Basic  # `body` with the definitions substituted
    body: sp.Basic
    definitions: dict[str, sp.Expr]  # as stated, in order
    name: str
    variables: tuple[str, ...]


def convert_to_expression_or_tuple(source: object) -> sp.Basic:
    """A SymPy cost or equation, or a list of definitions and then one, in a form that can be stored."""
    if isinstance(source, list | tuple) and source and all(isinstance(item, sp.Basic) for item in source):
        return sp.Tuple(*source)
    return convert_to_expression(source)


def rewrite_head_as_lambda(source: sp.Basic) -> sp.Basic:
    """J(a, b) = body as J = Lambda((a, b), body), which contains no user-defined class."""
    if isinstance(source, sp.Tuple) and source:
        return sp.Tuple(*source[:-1], rewrite_head_as_lambda(source[-1]))
    if not (isinstance(source, sp.Eq) and isinstance(source.lhs, AppliedUndef)):
        return source
    variables = {}
    for argument in source.lhs.args:
        is_entry = argument.is_Indexed or isinstance(argument, sp.matrices.expressions.matexpr.MatrixElement)
        variable = argument.args[0] if is_entry else argument
        if not variable.is_symbol:
            raise Error(f"The arguments of {source.lhs} name the parameters, so {argument} must be a symbol.")
        variables[variable.name] = sp.Symbol(variable.name)
    function = sp.Lambda(tuple(variables.values()), source.rhs)
    return make_unevaluated_node(sp.Eq, (sp.Symbol(source.lhs.name), function))


def split_cost_and_inline_definitions(source: sp.Basic) -> CostStatement:
    definitions, body = _split_definitions(rewrite_head_as_lambda(source))
    name, variables = "", ()
    if isinstance(body, sp.Eq) and isinstance(body.lhs, _NAME_TYPES):
        name, body = body.lhs.name, body.rhs
    if isinstance(body, sp.Lambda):
        variables, body = tuple(variable.name for variable in body.variables), body.expr
    if not definitions and not name:
        return CostStatement(body, body, {}, name, variables)
    _check_definitions_are_used(definitions, [body])
    expr = substitute_definitions(body, expand_definitions(definitions))
    if name in definitions or name in find_symbol_names(expr):
        raise Error(f"{name} names the cost, and also occurs in it. Rename one of the two.")
    return CostStatement(expr, body, definitions, name, variables)


def inline_definitions_into_equations(sources: Sequence[sp.Basic]) -> list[sp.Basic]:
    """The last statement of each source, with its own definitions and those of the earlier sources."""
    values: dict[str, sp.Expr] = {}
    parts = [_split_definitions(source) for source in sources]
    equations: list[sp.Basic] = []
    for index, (definitions, equation) in enumerate(parts):
        _check_definitions_are_used(definitions, [equation, *sources[index + 1 :]])
        for name in definitions.keys() & find_symbol_names(sp.Tuple(*equations)):
            raise Error(
                f"{name} is used before it is defined. Define it with the first equation that uses it."
            )
        values = expand_definitions(definitions, values)
        if isinstance(equation, sp.Eq):
            sides = [substitute_definitions(side, values) for side in equation.args]
            equations.append(make_unevaluated_node(sp.Eq, sides))
        else:
            equations.append(substitute_definitions(equation, values))
    return equations


def expand_definitions(
    definitions: Mapping[str, sp.Expr], earlier_values: Mapping[str, sp.Expr] | None = None
) -> dict[str, sp.Expr]:
    """The value of each name, in terms of no defined name."""
    values = dict(earlier_values or {})
    for name, value in definitions.items():
        values[name] = substitute_definitions(value, values)
    return values


def substitute_definitions(expr: sp.Basic, values: Mapping[str, sp.Expr]) -> sp.Basic:
    def substitute_node(node: sp.Basic, visit: Visitor) -> sp.Basic:
        if find_symbol_names(node).isdisjoint(values):
            return node
        if isinstance(node, (*_NAME_TYPES, sp.IndexedBase)) and node.name in values:
            return values[node.name]
        if isinstance(node, sp.Sum | sp.Product):
            for name in values.keys() & {limit[0].name for limit in node.limits}:
                raise Error(f"{name} is defined, and is also the index of a sum. Rename one of the two.")
        return _rebuild_within_parser_limits(node, list(map(visit, node.args)))

    return rewrite(expr, substitute_node) if values else expr


@functools.lru_cache(maxsize=2**14)
def find_symbol_names(expr: sp.Basic) -> frozenset[str]:
    """The names of all symbols and arrays, including bound indices and sizes."""
    own_names = [expr.name] if isinstance(expr, _NAME_TYPES) else []
    return frozenset(own_names).union(*map(find_symbol_names, expr.args))


def _split_definitions(source: sp.Basic) -> tuple[dict[str, sp.Expr], sp.Basic]:
    *statements, last = source if isinstance(source, sp.Tuple) and source else [source]
    if any(statement is sp.false for statement in (*statements, last)):
        raise Error(
            "SymPy evaluated an Eq to False, as it does for a scalar on one side and a matrix on the other. "
            "Pass evaluate=False to Eq."
        )
    definitions: dict[str, sp.Expr] = {}
    used_names: set[str] = set()
    for statement in statements:
        if not (isinstance(statement, sp.Eq) and isinstance(statement.lhs, _NAME_TYPES)):
            raise Error(
                f"Every statement but the last must define a plain name, as in mu = a + b*x; not {statement}."
            )
        name, value = statement.lhs.name, statement.rhs
        if name in definitions:
            raise Error(f"{name} is defined twice. Give the second value another name.")
        if name in find_symbol_names(value):
            raise Error(f"{name} is defined in terms of itself. Give the new value another name.")
        if name in used_names:
            raise Error(f"{name} is used before it is defined. Put its definition first.")
        if isinstance(statement.lhs, sp.MatrixSymbol) and statement.lhs.shape != getattr(value, "shape", ()):
            raise Error(f"{name} has the shape {statement.lhs.shape}, which its value {value} does not have.")
        definitions[name] = value
        used_names |= find_symbol_names(value)
    return definitions, last


def _check_definitions_are_used(definitions: Mapping[str, sp.Expr], users: Sequence[sp.Basic]) -> None:
    """If a use of a name is misspelt, the misspelling would become a parameter."""
    used_names = find_symbol_names(sp.Tuple(*definitions.values(), *users)) if definitions else ()
    for name in definitions:
        if name not in used_names:
            raise Error(f"{name} is defined but never used. Check its spelling, or remove the definition.")


def _rebuild_within_parser_limits(node: sp.Basic, parts: list[sp.Basic]) -> sp.Basic:
    """`node` with new `parts`, as the parser would build it from the substituted text."""
    if node.is_Indexed:
        base, *subscripts = parts
        if isinstance(base, sp.Symbol | sp.IndexedBase):
            return (sp.IndexedBase(base) if isinstance(base, sp.Symbol) else base)[tuple(subscripts)]
        return builders.make_limit_checked_node(Element, *parts)
    if any(isinstance(part, sp.MatrixExpr) for part in (node, *parts)):
        try:
            return rebuild_node(node, parts)
        except (TypeError, ValueError) as error:
            raise Error(f"A definition does not fit its use in {node}: {error}") from None
    if node.is_Add:
        return builders.add_terms(parts)
    if node.is_Mul:
        return builders.multiply_factors(parts)
    if node.is_Pow:
        return builders.build_power(*parts)
    if node.func in PRIMITIVES:
        return builders.build_function_call(node.func, parts)
    if isinstance(node, Relational):
        return builders.build_comparison(node.func, *parts)
    if isinstance(node, sp.And | sp.Or | sp.Not):
        return builders.build_logical_operation(node.func, parts)
    if isinstance(node, sp.Piecewise):
        return builders.build_pruned_piecewise([branch.args for branch in parts])
    if isinstance(node, sp.Sum | sp.Product | ExprCondPair):
        return builders.make_limit_checked_node(node.func, *parts)
    if isinstance(node, NormOf):
        norm(parts[0], parts[2])  # validates the order
    return limits.check_limits_and_fold_constant(rebuild_node(node, parts))
