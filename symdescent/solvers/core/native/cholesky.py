"""Cholesky factorisation and triangular solves.

A factor L is lower triangular, with entry (i, j) at `i * stride + j`. The same memory holds R = Lᵀ in
column-major order, as `qr` writes it. A zero on the diagonal marks a dependent column, which solves to 0.
"""

import math

from numba import types

from symdescent.backends.cpu.native.memory import declare_external
from symdescent.backends.cpu.native.numba_compiler import Floats
from symdescent.solvers.core.native.vectors import add_scaled_vector, dot, offset_pointer

factorize_cholesky = declare_external(
    "symdescent.solvers.core.native.cholesky:factorize_cholesky_entry_point", types.float64
)
solve_lower = declare_external("symdescent.solvers.core.native.cholesky:solve_lower_entry_point")
solve_upper = declare_external("symdescent.solvers.core.native.cholesky:solve_upper_entry_point")
factorize_scaled_cholesky = declare_external(
    "symdescent.solvers.core.native.cholesky:factorize_scaled_cholesky_entry_point", types.float64
)
solve_scaled_lower = declare_external(
    "symdescent.solvers.core.native.cholesky:solve_scaled_lower_entry_point"
)
solve_scaled_upper = declare_external(
    "symdescent.solvers.core.native.cholesky:solve_scaled_upper_entry_point"
)


def factorize_cholesky_entry_point(factor: Floats, size: int, stride: int, rank_tolerance: float) -> float:
    """Overwrite the lower triangle of a symmetric matrix with L, and return the smallest squared pivot.

    A squared pivot of at most `rank_tolerance` times its diagonal entry counts as 0 and marks a dependent
    column. With a `rank_tolerance` of 0, the factorisation stops there instead.
    """
    min_pivot = math.inf
    for i in range(size):
        row = offset_pointer(factor, i * stride)
        solve_lower(factor, i, stride, row)
        pivot = row[i] - dot(row, row, i)
        if not pivot > (rank_tolerance * abs(row[i]) if rank_tolerance else 0.0):
            if not rank_tolerance:
                return 0.0
            pivot = 0.0
        if pivot < min_pivot:
            min_pivot = pivot
        row[i] = math.sqrt(pivot)
    return min_pivot


def solve_lower_entry_point(factor: Floats, size: int, stride: int, vector: Floats) -> None:
    """vector ← L⁻¹·vector, by forward substitution."""
    for i in range(size):
        row = offset_pointer(factor, i * stride)
        # The reciprocal keeps the division out of the dependency chain.
        vector[i] = (vector[i] - dot(row, vector, i)) * (1 / row[i]) if row[i] else 0.0


def solve_upper_entry_point(factor: Floats, size: int, stride: int, vector: Floats) -> None:
    """vector ← L⁻ᵀ·vector, by back substitution."""
    for i in range(size - 1, -1, -1):
        row = offset_pointer(factor, i * stride)
        vector[i] = vector[i] * (1 / row[i]) if row[i] else 0.0
        if vector[i]:
            add_scaled_vector(vector, vector, -vector[i], row, i)


def factorize_scaled_cholesky_entry_point(
    factor: Floats, matrix: Floats, scale: Floats, shift: float, size: int
) -> float:
    """L Lᵀ = S·matrix·S + shift·I, for S = diag(scale). A scale of 0 excludes a coordinate.

    Returns the smallest squared pivot, or 0 if the scaled matrix is not positive definite.
    """
    for i in range(size):
        for j in range(i + 1):
            is_included = scale[i] != 0 and scale[j] != 0
            factor[i * size + j] = matrix[i * size + j] * scale[i] * scale[j] if is_included else 0.0
        factor[i * size + i] += shift if scale[i] != 0 else 1.0
    return factorize_cholesky(factor, size, size, 0.0)


def solve_scaled_lower_entry_point(
    target: Floats, factor: Floats, scale: Floats, vector: Floats, size: int
) -> None:
    """target = L⁻¹ S·vector, whose squared norm is vectorᵀ·matrix⁻¹·vector."""
    for i in range(size):
        target[i] = vector[i] * scale[i] if scale[i] != 0 else 0.0
    solve_lower(factor, size, size, target)


def solve_scaled_upper_entry_point(vector: Floats, factor: Floats, scale: Floats, size: int) -> None:
    """vector ← S L⁻ᵀ·vector. After `solve_scaled_lower`, this completes a solve with the matrix."""
    solve_upper(factor, size, size, vector)
    for i in range(size):
        vector[i] *= scale[i]
