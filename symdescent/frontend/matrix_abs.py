"""Recovers the entrywise |v| from what SymPy makes of `Abs(v)` for a matrix expression.

SymPy writes √(v·conj(v)), multiplies the product out, and takes `Abs(X*w)` to be `Abs(X)*Abs(w)`.
"""

import sympy as sp

from symdescent.errors import Error
from symdescent.frontend.notation import entrywise

# The conjugate of a matrix A is `Conjugate(A)` from SymPy 1.15, and `Adjoint(A.T)` in 1.14.
_CONJUGATE_TYPES = (sp.Adjoint, getattr(sp, "Conjugate", sp.Adjoint))


def restore_elementwise_abs(expr: sp.Basic) -> sp.Basic:
    if not expr.has(*_CONJUGATE_TYPES):
        return expr
    if isinstance(expr, _CONJUGATE_TYPES):  # every matrix is real
        operand = restore_elementwise_abs(expr.arg)
        return sp.Transpose(operand) if isinstance(expr, sp.Adjoint) else operand
    if isinstance(expr, sp.MatMul):
        coefficient, factors = expr.as_coeff_matrices()
        roots = [
            _match_conjugate_square(factor.base)
            if isinstance(factor, sp.MatPow) and factor.exp == sp.S.Half
            else None
            for factor in factors
        ]
        if len(roots) > 1 and all(root is not None for root in roots):
            return coefficient * entrywise(sp.Abs, sp.MatMul(*roots))
    base, exponent = expr.args if isinstance(expr, sp.MatPow) else (expr, 1)
    if isinstance(base, sp.MatrixExpr) and (root := _match_conjugate_square(base)) is not None:
        if base.shape[0] != base.shape[1]:
            return entrywise(lambda factor: sp.Abs(factor) ** (2 * exponent), root)
        if base.shape[0] != 1:
            raise Error(
                f"Abs({root}) is ambiguous, since {root} is square: it could be a matrix function or act "
                "entrywise. Use sd.entrywise for the entries."
            )
    return expr.func(*map(restore_elementwise_abs, expr.args))


def _match_conjugate_square(square: sp.MatrixExpr) -> sp.MatrixExpr | None:
    """The v for which `square` is v·conj(v), multiplied out."""
    terms = [_split_conjugate_product(term) for term in (square.args if square.is_MatAdd else [square])]
    products = [term for term in terms if term is not None]
    if len(products) < len(terms):
        return None
    for scale, left, right in products:
        if left == right:
            parts = [weight * part for weight, part, other in products if other == right]
            return sp.MatAdd(*parts).doit() / sp.sqrt(scale) if len(parts) ** 2 == len(products) else None
    return None


def _split_conjugate_product(term: sp.MatrixExpr) -> tuple[sp.Expr, sp.MatrixExpr, sp.MatrixExpr] | None:
    """c, A and B, where the term is c·A·conj(B)."""
    scale, factors = term.as_coeff_matrices()
    for split in range(1, len(factors)):
        if all(isinstance(factor, _CONJUGATE_TYPES) for factor in factors[split:]):
            left = sp.MatMul(*factors[:split]).doit()
            right = sp.MatMul(*(factor.conjugate() for factor in factors[split:])).doit()
            return (scale, left, right) if left.shape == right.shape else None
    return None
