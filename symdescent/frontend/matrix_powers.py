"""Restores the matrix product A*A, which SymPy stores as a power."""

import sympy as sp

from symdescent.errors import Error
from symdescent.ir.traversal import iterate_distinct_nodes, rewrite_bottom_up

_MAX_MATRIX_EXPONENT = 16  # each factor adds a nested sum


def expand_matrix_powers(expr: sp.Basic) -> sp.Basic:
    """A positive integer power of a square matrix as a product. Other powers are unchanged."""
    return (
        rewrite_bottom_up(expr, _expand_matrix_power)
        if any(isinstance(node, sp.MatPow) for node in iterate_distinct_nodes(expr))
        else expr
    )


def _expand_matrix_power(node: sp.Basic) -> sp.Basic:
    if isinstance(node, sp.MatMul):
        return sp.MatMul(*(part for factor in node.args for part in sp.MatMul.make_args(factor)))
    if not (isinstance(node, sp.MatPow) and node.exp.is_Integer and node.exp > 0):
        return node
    if not node.base.shape[0] == node.base.shape[1] != 1:
        return node
    if node.exp > _MAX_MATRIX_EXPONENT:
        raise Error(f"The exponent of a matrix is at most {_MAX_MATRIX_EXPONENT}, but {node} has {node.exp}.")
    return sp.MatMul(*[node.base] * int(node.exp))
