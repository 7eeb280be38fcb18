"""Projection and recording of an iterate, shared by the first-order loops."""

from typing import Annotated

from symdescent.backends.cpu.native.memory import address
from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined
from symdescent.backends.cpu.native.simd import select_larger
from symdescent.solvers.core.native import progress_state as codes
from symdescent.solvers.core.native.bounds import is_bound_active
from symdescent.solvers.core.native.progress import record_iterate
from symdescent.solvers.core.native.record_type import RecordType
from symdescent.solvers.core.native.vectors import offset_pointer
from symdescent.solvers.first_order.native.state import FirstOrderState

StateReference = Annotated[FirstOrderState, RecordType(FirstOrderState)]


@always_inlined
def project_onto_bounds(state: StateReference, x: Floats, size: int) -> None:
    """Clip x in place. NaN is preserved."""
    if address(state.lower):
        lower, upper = state.lower, state.upper
        for j in range(size):
            x[j] = lower[j] if x[j] < lower[j] else upper[j] if x[j] > upper[j] else x[j]


@always_inlined
def record_and_check_convergence(state: StateReference, size: int) -> None:
    """Record x with `state.evaluation`, and set CONVERGED if the projected gradient is small enough."""
    progress, x, gradient = state.progress, state.x, offset_pointer(state.evaluation, 1)
    if address(state.lower):
        lower, upper, projected_gradient = state.lower, state.upper, state.trial_x
        for j in range(size):
            is_active = is_bound_active(x[j], gradient[j], lower[j], upper[j])
            projected_gradient[j] = 0.0 if is_active else gradient[j]
        gradient = projected_gradient
    record_iterate(progress, state.step_count, x, state.evaluation[0], gradient)

    # A rule with state, a schedule or random batches may move again after x has repeated.
    if progress.status == codes.STALLED or progress.status == codes.OSCILLATING:
        state.stall_count += 1
        if state.stall_count <= state.max_stall_count:
            progress.status = codes.RUNNING
    else:
        state.stall_count = 0

    if progress.stopping_rule == codes.STOP_DEFAULT:
        max_norm = 0.0
        for j in range(size):
            max_norm = select_larger(max_norm, abs(gradient[j]))
        state.gradient_max_norm = max_norm
        if state.step_count == 0:
            state.initial_gradient_max_norm = select_larger(max_norm, state.initial_gradient_max_norm)
            state.gradient_threshold *= state.initial_gradient_max_norm
        if max_norm <= state.gradient_threshold and progress.status == codes.RUNNING:
            progress.status = codes.CONVERGED
