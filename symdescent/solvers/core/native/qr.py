"""Row-wise updates of a QR factorisation (Golub and Van Loan, Matrix Computations, chapter 5).

The factor of [A b], for A with `size` columns, is upper triangular with entry (i, k) at `k * (size + 1) + i`.
`cholesky.solve_upper` and `solve_lower` apply R⁻¹ and R⁻ᵀ, with a stride of `size + 1`.
"""

from math import sqrt

from symdescent.backends.cpu.native.elementary_functions import power_of_two_scale
from symdescent.backends.cpu.native.memory import lanes, view
from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined, compiled
from symdescent.backends.cpu.native.simd import broadcast, multiply_add, reduce_add
from symdescent.compiler.frame import LANES
from symdescent.solvers.core.native.vectors import (
    MAX_SAFE_SQUARE,
    MIN_SAFE_SQUARE,
    compute_norm,
    dot,
    offset_pointer,
)


@always_inlined
def _compute_unrolled_dot(first: Floats, second: Floats, count: int) -> float:
    """`dot` of two views, inlined and with two accumulators: it is the inner loop over the data."""
    even = odd = broadcast(0.0)
    for start in range(0, count, 2 * LANES):
        i, j = lanes(start, count), lanes(start + LANES, count)  # inactive lanes load 0
        even = multiply_add(first[i], second[i], even)
        odd = multiply_add(first[j], second[j], odd)
    return reduce_add(even + odd)


@always_inlined
def _rescale_reflector(reflector: Floats, count: int, diagonal: float) -> float:
    """Divide `reflector` by a power of two near its largest entry or `diagonal`, and return that power."""
    magnitude = diagonal
    for i in range(count):
        magnitude = max(magnitude, abs(reflector[i]))
    scale = power_of_two_scale(magnitude, 0.0)
    for i in range(count):
        reflector[i] /= scale
    return scale


@compiled
def update_qr_factor(
    factor: Floats,
    size: int,
    columns: int,
    stride: int,
    right_side: int,
    row_count: int,
    rank_tolerance: float,
) -> None:
    """Add `row_count` rows to `factor` by Householder reflections, which overwrite the rows.

    Their columns are `stride` entries apart from the address `columns`; b is at the address `right_side`.
    With a `rank_tolerance`, the rows must be triangular, and a linearly dependent column is skipped.
    """
    order = size + 1
    for k in range(order):
        length = min(k + 1, row_count) if rank_tolerance else row_count
        reflector = view(columns + 8 * k * stride if k < size else right_side, 1)
        squared_norm, diagonal = _compute_unrolled_dot(reflector, reflector, length), factor[k * order + k]
        scale = 1.0  # a reflection does not depend on the length of its vector
        if not MIN_SAFE_SQUARE < diagonal * diagonal + squared_norm < MAX_SAFE_SQUARE:
            scale = _rescale_reflector(reflector, length, diagonal)
            squared_norm, diagonal = _compute_unrolled_dot(reflector, reflector, length), diagonal / scale
        if squared_norm == 0.0:
            continue
        if rank_tolerance and k < size and diagonal == 0.0:
            column = offset_pointer(factor, k * order)
            if sqrt(squared_norm) * scale <= rank_tolerance * compute_norm(column, k):
                continue
        norm = sqrt(diagonal * diagonal + squared_norm)
        head = diagonal + norm  # the diagonal is never negative, so nothing cancels
        factor[k * order + k] = norm * scale
        for j in range(k + 1, order):
            target = view(columns + 8 * j * stride if j < size else right_side, 1)
            projection = (
                head * factor[j * order + k] + _compute_unrolled_dot(reflector, target, length)
            ) / norm
            factor[j * order + k] = projection - factor[j * order + k]
            coefficient = -projection / head
            for start in range(0, length, LANES):
                i = lanes(start, length)
                target[i] = multiply_add(reflector[i], coefficient, target[i])


@compiled
def compute_gradient_from_factor(factor: Floats, size: int, gradient: Floats) -> None:
    """gradient = Aᵀb, from the factor of [A b]."""
    right_side = offset_pointer(factor, size * (size + 1))
    for k in range(size):
        gradient[k] = dot(offset_pointer(factor, k * (size + 1)), right_side, k + 1)
