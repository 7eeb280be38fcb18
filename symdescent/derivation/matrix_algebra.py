"""Matrix sums and products in conventional written order, which SymPy's operators would not preserve."""

from collections import defaultdict
from collections.abc import Sequence

import sympy as sp

from symdescent.derivation.nodes import Diag, Elementwise, InnerProduct, Kronecker, Ones, OrderedMatrixSum


def _split_scalar_coefficient(matrix: sp.Expr) -> tuple[sp.Expr, sp.MatrixExpr]:
    if not isinstance(matrix, sp.MatMul):
        return sp.S.One, matrix
    coefficient, matrices = matrix.as_coeff_matrices()
    return coefficient, sp.MatMul(*matrices) if len(matrices) > 1 else matrices[0]


def multiply_scalars_and_matrices(*operands: sp.Expr) -> sp.MatrixExpr:
    """Multiply scalars and matrices, with the scalars first and without identity factors."""
    factors = [
        factor
        for operand in operands
        for factor in (operand.args if isinstance(operand, sp.MatMul) else [operand])
    ]
    scalars = [factor for factor in factors if not factor.is_Matrix]
    scalar_sums = [scalar for scalar in scalars if scalar.is_Add]  # separate, or SymPy expands 2(a + b)
    coefficient = sp.Mul(*(scalar for scalar in scalars if not scalar.is_Add))
    matrices = [factor for factor in factors if factor.is_Matrix]
    nonidentities = [
        matrix for matrix in matrices if not (isinstance(matrix, sp.Identity) or matrix == Ones(1, 1))
    ]
    factors = scalar_sums + (nonidentities or matrices[:1])
    if coefficient != 1:
        factors.insert(0, coefficient)
    return sp.MatMul(*factors) if len(factors) > 1 else factors[0]


def add_matrices(operands: Sequence[sp.MatrixExpr]) -> sp.MatrixExpr:
    """Add matrices, with positive terms first, each group in decreasing number of matrix symbols."""
    terms = [
        term
        for operand in operands
        for term in (operand.args if isinstance(operand, sp.MatAdd) else [operand])
    ]
    terms = _factor_transposed_pairs(_collect_like_terms(terms))
    terms.sort(
        key=lambda term: (
            _split_scalar_coefficient(term)[0].could_extract_minus_sign(),
            -len(term.atoms(sp.MatrixSymbol)),
        )
    )
    return OrderedMatrixSum(*terms) if len(terms) > 1 else terms[0]


def _collect_like_terms(terms: list[sp.MatrixExpr]) -> list[sp.MatrixExpr]:
    """Add the terms that differ only by a positive numeric factor."""
    groups = defaultdict(list)
    for term in terms:
        coefficient, unscaled = _split_scalar_coefficient(term)
        number, symbolic_factor = coefficient.as_coeff_Mul()
        groups[number.is_negative, symbolic_factor, unscaled].append((number, term))
    return [
        multiply_scalars_and_matrices(sum(number for number, _ in group), symbolic_factor, unscaled)
        if len(group) > 1
        else group[0][1]
        for (_, symbolic_factor, unscaled), group in groups.items()
    ]


def _list_matrix_factors(matrix: sp.MatrixExpr) -> list[sp.MatrixExpr]:
    return list(matrix.args) if isinstance(matrix, sp.MatMul) else [matrix]


def _factor_transposed_pairs(terms: list[sp.MatrixExpr]) -> list[sp.MatrixExpr]:
    """Write Ax + Aᵀx as (A + Aᵀ)x."""
    for term in terms:
        factors = _list_matrix_factors(term)
        for index, factor in enumerate(factors):
            if isinstance(factor, sp.MatrixSymbol) and factor.rows == factor.cols:
                before, after = factors[:index], factors[index + 1 :]
                partner = multiply_scalars_and_matrices(*before, sp.Transpose(factor), *after)
                if partner in terms and (before or after):
                    symmetric = OrderedMatrixSum(factor, sp.Transpose(factor))
                    others = [other for other in terms if other not in (term, partner)]
                    return _factor_transposed_pairs(
                        [multiply_scalars_and_matrices(*before, symmetric, *after), *others]
                    )
    return terms


def transpose_matrix(matrix: sp.MatrixExpr) -> sp.MatrixExpr:
    coefficient, unscaled = _split_scalar_coefficient(matrix)
    if isinstance(unscaled, sp.Identity | Diag):
        return matrix
    if isinstance(unscaled, sp.Transpose):
        return multiply_scalars_and_matrices(coefficient, unscaled.arg)
    if isinstance(unscaled, Ones | sp.ZeroMatrix):
        return multiply_scalars_and_matrices(coefficient, unscaled.func(*unscaled.shape[::-1]))
    if isinstance(unscaled, sp.MatMul) and all(
        isinstance(factor, sp.MatrixSymbol | sp.Transpose | Diag | Ones) for factor in unscaled.args
    ):
        return multiply_scalars_and_matrices(coefficient, *map(transpose_matrix, unscaled.args[::-1]))
    return multiply_scalars_and_matrices(coefficient, sp.Transpose(unscaled))


def build_hadamard_product(matrices: Sequence[sp.MatrixExpr]) -> sp.MatrixExpr:
    """Multiply elementwise, with symbols first and sums last."""
    coefficients, unscaled_matrices = zip(*map(_split_scalar_coefficient, matrices), strict=True)
    factors = sorted(
        unscaled_matrices,
        key=lambda matrix: (
            (matrix.args[0] if isinstance(matrix, Elementwise) else matrix).is_Add,
            not matrix.is_symbol,
        ),
    )
    return multiply_scalars_and_matrices(
        *coefficients, sp.HadamardProduct(*factors) if len(factors) > 1 else factors[0]
    )


def build_kronecker_product(left: sp.MatrixExpr, right: sp.MatrixExpr) -> sp.MatrixExpr:
    left_coefficient, left = _split_scalar_coefficient(left)
    right_coefficient, right = _split_scalar_coefficient(right)
    if isinstance(left, sp.Identity) and isinstance(right, sp.Identity):
        factors = [sp.Identity(left.rows * right.rows)]
    elif Ones(1, 1) in (left, right):
        factors = [left, right]
    else:
        factors = [Kronecker(left, right)]
    return multiply_scalars_and_matrices(left_coefficient, right_coefficient, *factors)


def build_inner_product(left: sp.MatrixExpr, right: sp.MatrixExpr) -> sp.Expr:
    left_coefficient, left = _split_scalar_coefficient(left)
    right_coefficient, right = _split_scalar_coefficient(right)
    first, *rest = _list_matrix_factors(right)
    if left.cols == 1 and isinstance(first, sp.Transpose) and len(rest) == 1:  # xᵀAᵀy is yᵀAx
        left, right = rest[0], multiply_scalars_and_matrices(first.arg, left)
    return left_coefficient * right_coefficient * InnerProduct(left, right)
