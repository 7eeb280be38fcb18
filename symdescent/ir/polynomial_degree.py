"""The degree of an index form as a polynomial in some of its arrays."""

import functools
import math

import sympy as sp

from symdescent.ir.index_form import IndexSum, find_referenced_names


@functools.lru_cache(maxsize=2**16)
def compute_polynomial_degree(expr: sp.Basic, names: frozenset[str]) -> float:
    """An upper bound on the degree of `expr` in the arrays `names`. Infinity if it is no polynomial."""
    if find_referenced_names(expr).isdisjoint(names):
        return 0
    if expr.is_Symbol or expr.is_Indexed:
        return 1
    if expr.is_Add:
        return max(compute_polynomial_degree(term, names) for term in expr.args)
    if expr.is_Mul:
        return sum(compute_polynomial_degree(factor, names) for factor in expr.args)
    if expr.is_Pow and expr.exp.is_Number and float(expr.exp).is_integer() and expr.exp > 0:
        return int(expr.exp) * compute_polynomial_degree(expr.base, names)
    if isinstance(expr, IndexSum):
        return compute_polynomial_degree(expr.body, names)
    if isinstance(expr, sp.Piecewise) and all(
        find_referenced_names(branch.cond).isdisjoint(names) for branch in expr.args
    ):
        return max(compute_polynomial_degree(branch.expr, names) for branch in expr.args)
    return math.inf
