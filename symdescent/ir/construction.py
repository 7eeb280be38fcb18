"""Constructors that build SymPy nodes as written, without automatic simplification.

SymPy's own constructors assume complex values, reorder floating-point operations, and run slow assumption
queries, some of which never return on nested `Piecewise` nodes.
"""

import functools
import math
from collections.abc import Sequence

import sympy as sp
from sympy.core.function import Application
from sympy.core.relational import Relational
from sympy.functions.elementary.piecewise import ExprCondPair

type Branch = tuple[sp.Expr | float, sp.Basic | bool]  # a value and its condition

CANONICAL_ORDER_KEY = functools.cmp_to_key(sp.Basic.compare)  # SymPy's order of terms and factors
_CONDITIONAL_NODE_TYPES = (Relational, sp.And, sp.Or, sp.Not, ExprCondPair, sp.Piecewise)
_MAX_EVALUATED_BASE_DEPTH = 8  # SymPy expands the real and imaginary parts of a base, in exponential time
_MAX_EVALUATED_ARGUMENT = 200  # SymPy would evaluate loggamma(10^9) through the factorial


class Piecewise(sp.Piecewise):
    """A `Piecewise` with another in a condition. It keeps the class name, on which printers dispatch."""

    def __new__(cls, *branches: Branch, **options: object) -> sp.Expr:
        node = build_piecewise(*branches)
        return node if node.func is cls else sp.Piecewise(*branches, **options)

    def _eval_power(self, exponent: sp.Expr) -> None:
        """Leave the power unevaluated: SymPy would distribute it and call its own constructor."""


class _NestedExprCondPair(ExprCondPair):
    def __new__(cls, value: sp.Expr, condition: sp.Basic) -> sp.Basic:
        return make_unevaluated_node(cls, sp.Tuple(value, condition))


class Pow(sp.Pow):
    """A deeply nested power that is itself a base. Only an integer exponent is merged into it."""

    @property
    def func(self) -> type[sp.Pow]:
        return sp.Pow

    def _eval_power(self, exponent: sp.Expr) -> sp.Expr | None:
        return super()._eval_power(exponent) if exponent.is_Integer else None


@functools.lru_cache(maxsize=2**16)
def compute_tree_depth(expr: sp.Basic) -> int:
    return 0 if expr.is_Indexed else 1 + max(map(compute_tree_depth, expr.args), default=-1)


def make_unevaluated_node(node_type: type[sp.Basic], arguments: Sequence[sp.Basic]) -> sp.Basic:
    """Build a node without calling the constructor of `node_type`."""
    if issubclass(node_type, ExprCondPair):
        node_type = _NestedExprCondPair if _has_piecewise(arguments[1]) else ExprCondPair
    elif issubclass(node_type, sp.Piecewise):
        is_nested = any(isinstance(branch, _NestedExprCondPair) for branch in arguments)
        node_type = Piecewise if is_nested else sp.Piecewise
    elif node_type is sp.Pow:
        base, exponent = arguments
        if base.is_Pow and compute_tree_depth(base) > _MAX_EVALUATED_BASE_DEPTH:
            arguments = [make_unevaluated_node(Pow, base.args), exponent]
    node = sp.Basic.__new__(node_type, *arguments)
    if node_type in (sp.Add, sp.Mul, sp.Pow, Pow, sp.Sum, sp.Product):
        node.is_commutative = True
    elif node_type in (sp.And, sp.Or):
        node._argset = frozenset(arguments)
    return node


def build_piecewise(*branches: Branch) -> sp.Expr:
    pairs = [make_unevaluated_node(ExprCondPair, sp.Tuple(*branch)) for branch in branches]
    return make_unevaluated_node(sp.Piecewise, pairs)


def try_multiply_number_by_references(factors: Sequence[sp.Basic]) -> sp.Expr | None:
    """`sp.Mul(*factors)` without assumption queries, if `factors` are a number and distinct references."""
    coefficient, *references = factors
    if not (coefficient.is_Float or coefficient.is_Rational) or float(coefficient) in (0, 1, -1):
        return None
    distinct = {
        node for node in references if isinstance(node, sp.Symbol | sp.Indexed) and node.is_commutative
    }
    if not references or len(distinct) < len(references):
        return None
    return make_unevaluated_node(sp.Mul, [coefficient, *sorted(references, key=CANONICAL_ORDER_KEY)])


def rebuild_node(expr: sp.Basic, arguments: Sequence[sp.Basic]) -> sp.Basic:
    """`expr` with new `arguments`, simplified only where that is valid in real floating-point arithmetic."""
    if not arguments:
        return expr
    node_type = expr.func
    if node_type is sp.Mul:
        return _rebuild_product(arguments)
    if node_type is sp.Pow:
        return _rebuild_power(*arguments)
    if isinstance(expr, _CONDITIONAL_NODE_TYPES):
        if all(node.is_Number or (node.is_Boolean and not node.args) for node in arguments):
            return node_type(*arguments)
        return make_unevaluated_node(node_type, arguments)
    if node_type is sp.exp:
        # SymPy turns exp(x - 1000.0) into 5e-435*exp(x), but preserves a rational term.
        constant, remainder = arguments[0].as_coeff_Add()
        if constant.is_Float and remainder != 0 and math.isfinite(constant):
            arguments = [sp.Rational(repr(float(constant))) + remainder]
    if isinstance(expr, Application) and not all(map(_is_number_within_evaluation_limit, arguments)):
        return node_type(*arguments, evaluate=False)
    if node_type is sp.Mod and arguments[1].is_zero:
        return sp.nan  # unlike SymPy's other functions, Mod raises outside its domain
    return node_type(*arguments)


def _rebuild_product(factors: Sequence[sp.Basic]) -> sp.Expr:
    if (monomial := try_multiply_number_by_references(factors)) is not None:
        return monomial
    if len(factors) == 2 and factors[0].is_Number and factors[1].is_Add and abs(factors[0]) != 1:
        # Distributed, (x - 1700000000.5)/10 would round before the subtraction cancels.
        return make_unevaluated_node(sp.Mul, factors)
    return sp.Mul(*factors)


def _rebuild_power(base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
    is_squared_sum = base.is_Add and exponent == 2 and not base.is_number  # same result, without slow queries
    if (
        is_squared_sum
        or base.is_Piecewise
        or (not exponent.is_Integer and _has_function_or_noninteger_power(base))
    ):
        return make_unevaluated_node(sp.Pow, (base, exponent))
    return sp.Pow(base, exponent)


def _is_number_within_evaluation_limit(expr: sp.Basic) -> bool:
    return expr.is_Number and abs(float(expr)) <= _MAX_EVALUATED_ARGUMENT


@functools.lru_cache(maxsize=2**16)
def _has_piecewise(expr: sp.Basic) -> bool:
    return isinstance(expr, sp.Piecewise) or any(map(_has_piecewise, expr.args))


def _has_function_or_noninteger_power(expr: sp.Basic) -> bool:
    if expr.is_Add or expr.is_Mul or (expr.is_Pow and expr.exp.is_Integer):
        return any(map(_has_function_or_noninteger_power, expr.args))
    return bool(expr.is_Pow or expr.is_Function)
