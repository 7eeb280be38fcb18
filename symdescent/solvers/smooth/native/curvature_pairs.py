"""Curvature from past steps: the two-loop recursion of L-BFGS (Nocedal, 1980), and a diagonal estimate."""

import math

from numba import types

from symdescent.backends.cpu.native.memory import declare_external
from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined
from symdescent.solvers.core.constants import TINY
from symdescent.solvers.core.native.vectors import add_scaled_vector, copy_vector, dot, offset_pointer
from symdescent.solvers.smooth.native.accessors import StateReference
from symdescent.solvers.smooth.native.state import PAIR_HEADER_SIZE

_MIN_RETAINED_FRACTION = 1e-8  # of a diagonal entry, so that an update keeps it positive
_MIN_RELATIVE_FIRST_STEP = 1e-6  # a shorter step from a large x would measure only round-off error

store_curvature_pair = declare_external(
    "symdescent.solvers.smooth.native.curvature_pairs:store_curvature_pair_entry_point", types.float64
)
apply_two_loop_pass = declare_external(
    "symdescent.solvers.smooth.native.curvature_pairs:apply_two_loop_pass_entry_point"
)
update_hessian_diagonal = declare_external(
    "symdescent.solvers.smooth.native.curvature_pairs:update_hessian_diagonal_entry_point"
)
reset_hessian_diagonal = declare_external(
    "symdescent.solvers.smooth.native.curvature_pairs:reset_hessian_diagonal_entry_point"
)
FIRST_LOOP, SECOND_LOOP = range(2)


@always_inlined
def _get_curvature_pair(state: StateReference, index: int) -> Floats:
    return offset_pointer(
        state.curvature_pairs, (PAIR_HEADER_SIZE + 2 * state.size) * (index % state.max_pair_count)
    )


def store_curvature_pair_entry_point(state: StateReference) -> float:
    """Store the last step s and gradient change y, and return sᵀy. Return 0 if sᵀy is not positive."""
    size = state.size
    curvature = dot(state.last_step, state.gradient_change, size)
    if not TINY < curvature < math.inf:
        return 0.0
    pair = _get_curvature_pair(state, state.stored_pair_count)
    pair[0] = 1 / curvature
    copy_vector(offset_pointer(pair, PAIR_HEADER_SIZE), state.last_step, size)
    copy_vector(offset_pointer(pair, PAIR_HEADER_SIZE + size), state.gradient_change, size)
    state.stored_pair_count += 1
    return curvature


def apply_two_loop_pass_entry_point(state: StateReference, loop: int) -> None:
    """Apply one loop to `step`. Between the two, the caller applies its initial inverse Hessian."""
    size, step = state.size, state.step
    count = min(state.stored_pair_count, state.max_pair_count)
    for k in range(count):
        age = 1 + k if loop == FIRST_LOOP else count - k
        pair = _get_curvature_pair(state, state.stored_pair_count - age)
        s, y = offset_pointer(pair, PAIR_HEADER_SIZE), offset_pointer(pair, PAIR_HEADER_SIZE + size)
        if loop == FIRST_LOOP:
            pair[1] = pair[0] * dot(s, step, size)
            add_scaled_vector(step, step, -pair[1], y, size)
        else:
            add_scaled_vector(step, step, pair[1] - pair[0] * dot(y, step, size), s, size)


def update_hessian_diagonal_entry_point(
    diagonal: Floats, s: Floats, y: Floats, curvature: float, size: int
) -> None:
    """The rescaled diagonal BFGS update of Gilbert and Lemaréchal (1989). `curvature` is sᵀy."""
    rescaling = model_curvature = 0.0
    for j in range(size):
        rescaling += y[j] / diagonal[j] * y[j]
        model_curvature += diagonal[j] * s[j] * s[j]
    rescaling /= curvature
    if 0 < rescaling < math.inf and 0 < model_curvature < math.inf:
        for j in range(size):
            retained = max(1 - diagonal[j] * s[j] * s[j] / model_curvature, _MIN_RETAINED_FRACTION)
            diagonal[j] = rescaling * diagonal[j] * retained + y[j] / curvature * y[j]


def reset_hessian_diagonal_entry_point(state: StateReference) -> None:
    """With no curvature information, scale the steepest-descent step to a length of about 1."""
    gradient_norm, step_norm = TINY, 1.0
    for j in range(state.size):
        gradient_norm = max(gradient_norm, abs(state.projected_gradient[j]))
        step_norm = max(step_norm, _MIN_RELATIVE_FIRST_STEP * abs(state.x[j]))
    for j in range(state.size):
        state.hessian_diagonal[j] = gradient_norm / step_norm
