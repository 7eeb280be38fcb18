"""The BFGS direction (Nocedal and Wright, 2006, algorithm 6.1). `work` holds By, then the matrix B."""

import math

from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined
from symdescent.solvers.core.constants import TINY
from symdescent.solvers.core.native.vectors import add_scaled_vector, dot, offset_pointer
from symdescent.solvers.smooth.native.accessors import StateReference, is_entry_blocked_by_bound
from symdescent.solvers.smooth.native.curvature_pairs import reset_hessian_diagonal


def compute_bfgs_direction(state: StateReference) -> None:
    """`stored_pair_count` counts the updates of B. While it is 0, B is the inverse of `hessian_diagonal`."""
    size, step, gradient, diagonal = state.size, state.step, state.projected_gradient, state.hessian_diagonal
    if state.step_length == 0:
        state.stored_pair_count = 0
    if diagonal[0] == 0 or state.failed_search_count > 1:
        reset_hessian_diagonal(state)
    if state.step_length > 0:
        _update_inverse_hessian(state)
    for _ in range(2):  # if the result is no descent direction, repeat without the matrix
        for j in range(size):
            if state.stored_pair_count == 0:
                step[j] = -gradient[j] / diagonal[j]
            else:
                row = _get_matrix_row(state, j)
                step[j] = 0.0 if is_entry_blocked_by_bound(state, j) else -dot(row, gradient, size)
                if TINY < row[j] < math.inf:
                    diagonal[j] = 1 / row[j]
            state.scale[j] = 1 / math.sqrt(diagonal[j])
        state.decrement = -dot(step, gradient, size)
        if 0 < state.decrement < math.inf:
            return
        state.stored_pair_count = 0


@always_inlined
def _get_matrix_row(state: StateReference, index: int) -> Floats:
    return offset_pointer(state.work, (1 + index) * state.size)


@always_inlined
def _update_inverse_hessian(state: StateReference) -> None:
    """Skip the update if sᵀy is not positive. The first one scales the initial matrix (equation 6.20)."""
    size, s, y, product = state.size, state.last_step, state.gradient_change, state.work
    curvature = dot(s, y, size)
    if not TINY < curvature < math.inf:
        return
    if state.stored_pair_count == 0:
        diagonal, squared_norm = state.hessian_diagonal, 0.0
        for j in range(size):
            squared_norm += y[j] / diagonal[j] * y[j]
        for j in range(size):
            row = _get_matrix_row(state, j)
            for column in range(size):
                row[column] = 0.0
            row[j] = curvature / squared_norm / diagonal[j]
    for j in range(size):
        product[j] = dot(_get_matrix_row(state, j), y, size)
    factor = 1 + dot(product, y, size) / curvature
    for j in range(size):
        row = _get_matrix_row(state, j)
        add_scaled_vector(row, row, (factor * s[j] - product[j]) / curvature, s, size)
        add_scaled_vector(row, row, -s[j] / curvature, product, size)
    state.stored_pair_count += 1
