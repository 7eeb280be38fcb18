"""Sufficient tests of smoothness and nonnegativity, and the size limits within which they are attempted."""

import itertools

import sympy as sp

from symdescent.analysis.interval_arithmetic import compute_value_interval
from symdescent.ir.primitives import PRIMITIVES
from symdescent.ir.special_functions import Expm1, Hypot, Log1p, SpecialFunction
from symdescent.ir.traversal import substitute_subexpressions

# Within these limits SymPy factors and compares expressions in well under a second.
MAX_NODE_COUNT = 120
MAX_EXPANDED_DEGREE = 24
MAX_VARIABLE_COUNT = 3
_MAX_DERIVATIVE_NODE_COUNT = 4 * MAX_NODE_COUNT
_MAX_DERIVATIVE_DEGREE = 2 * MAX_EXPANDED_DEGREE


def is_within_node_limit(expr: sp.Basic, max_node_count: int = MAX_NODE_COUNT) -> bool:
    return next(itertools.islice(sp.preorder_traversal(expr), max_node_count, None), None) is None


def compute_expanded_degree_bound(expr: sp.Basic) -> int:
    """Bound the total degree of `expr` after expansion, treating each function call as a variable."""
    if expr.is_Pow and expr.exp.is_Rational:
        return compute_expanded_degree_bound(expr.base) * abs(expr.exp.p)
    if expr.is_Number or not expr.args:
        return 0 if expr.is_Number else 1
    degrees = list(map(compute_expanded_degree_bound, expr.args))
    if expr.func is sp.exp:  # SymPy factors exp(100*x) as a power of exp(x)
        return max(1, *degrees, *(abs(number.p) for number in expr.atoms(sp.Rational)))
    return sum(degrees) if expr.is_Mul else max(1, *degrees)


def is_provably_smooth(
    formula: sp.Expr, variables: list[sp.Symbol], parametrization: dict[sp.Expr, sp.Expr]
) -> bool:
    """Whether `formula` has no nonsmooth point, pole or domain boundary in the range of `parametrization`."""
    for node in sp.preorder_traversal(formula):
        if not node.args or node.is_Add or node.is_Mul or not node.has(*variables):
            continue
        if (node.is_Pow and node.exp.is_Integer and node.exp > 0) or node.func in (
            sp.exp,
            Expm1,
            sp.cosh,
            sp.sinh,
        ):
            continue
        if node.is_Pow or node.func in (sp.log, Log1p, Hypot):
            argument = node.doit().args[0] if node.func is Hypot else node.args[0]
            if node.func is Log1p:
                argument += 1
            argument = substitute_subexpressions(argument, parametrization)
            if not (
                compute_value_interval(argument)[0] > 0
                or sp.factor_terms(sp.together(argument)).doit().is_positive
            ):
                return False
            continue
        primitive = PRIMITIVES.get(node.func)
        if (
            primitive is None
            or primitive.is_nonsmooth
            or not primitive.is_finite
            or node.func in (sp.tan, sp.sec)
        ):
            return False
    return True


def is_provably_nonnegative(expr: sp.Expr) -> bool:
    """Try interval arithmetic, then the signs of the irreducible factors."""
    if compute_value_interval(expr)[0] >= 0:
        return True
    if not is_within_node_limit(expr, _MAX_DERIVATIVE_NODE_COUNT):
        return False
    expr = expr.replace(lambda node: isinstance(node, SpecialFunction), lambda node: node._eval_expand_func())
    expr = sp.together(expr)
    if (
        compute_expanded_degree_bound(expr) > _MAX_DERIVATIVE_DEGREE
        or len(expr.free_symbols) > MAX_VARIABLE_COUNT + 1
    ):
        return False
    signs = [_infer_factor_sign(factor) for factor in sp.Mul.make_args(sp.factor(expr))]
    return sp.prod(signs) > 0 or expr == 0


def _infer_factor_sign(factor: sp.Expr) -> int:
    """Return 1 if `factor` is provably nonnegative, -1 if it is provably nonpositive, and otherwise 0."""
    low, high = compute_value_interval(factor)
    if low >= 0 or high <= 0:
        return 1 if low >= 0 else -1
    base = factor.base if factor.is_Pow and factor.exp.is_odd else factor
    if len(base.free_symbols) != 1 or not base.is_polynomial():
        return 0
    polynomial = base.as_poly(*base.free_symbols)
    if not polynomial.domain.is_ZZ or polynomial.count_roots(0 if polynomial.gen.is_positive else None):
        return 0
    return int(sp.sign(polynomial.LC()))
