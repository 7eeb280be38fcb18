"""The L-BFGS direction."""

import math

from symdescent.solvers.core.native.vectors import copy_vector, dot
from symdescent.solvers.smooth.native.accessors import StateReference, is_entry_blocked_by_bound
from symdescent.solvers.smooth.native.curvature_pairs import (
    FIRST_LOOP,
    SECOND_LOOP,
    apply_two_loop_pass,
    reset_hessian_diagonal,
    store_curvature_pair,
    update_hessian_diagonal,
)


def compute_lbfgs_direction(state: StateReference) -> None:
    size, step, scale, diagonal = state.size, state.step, state.scale, state.hessian_diagonal
    if state.step_length == 0:
        state.stored_pair_count = 0
    curvature = store_curvature_pair(state) if state.step_length > 0 else 0.0
    if diagonal[0] == 0 or state.failed_search_count > 1:
        reset_hessian_diagonal(state)
    elif curvature > 0:
        update_hessian_diagonal(diagonal, state.last_step, state.gradient_change, curvature, size)
    for _ in range(2):  # if the result is no descent direction, repeat without the pairs
        copy_vector(step, state.projected_gradient, size)
        apply_two_loop_pass(state, FIRST_LOOP)
        for j in range(size):
            step[j] /= diagonal[j]
            scale[j] = 1 / math.sqrt(diagonal[j])
        apply_two_loop_pass(state, SECOND_LOOP)
        for j in range(size):
            step[j] = 0.0 if is_entry_blocked_by_bound(state, j) else -step[j]
        state.decrement = -dot(step, state.projected_gradient, size)
        if 0 < state.decrement < math.inf:
            return
        state.stored_pair_count = 0
