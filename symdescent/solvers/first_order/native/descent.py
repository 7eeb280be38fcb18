"""The loop of every update rule, on all rows or mini-batches. It calls the kernel and rule by address."""

from symdescent.backends.cpu.native.memory import call_function_pointer, evaluate_kernel, ints
from symdescent.backends.cpu.native.numba_compiler import always_inlined
from symdescent.compiler.frame import FAILED
from symdescent.solvers.core.native.progress import should_continue
from symdescent.solvers.core.native.vectors import offset_pointer
from symdescent.solvers.first_order.native.iterates import (
    StateReference,
    project_onto_bounds,
    record_and_check_convergence,
)

_MAX_RELATIVE_COST_INCREASE = 10  # since the start; mini-batch noise alone stays well below this
_RATE_BACKOFF_FACTOR = 0.25


def run_update_loop(state: StateReference) -> None:
    progress, size, evaluator = state.progress, state.size, state.evaluator
    x, evaluation = state.x, state.evaluation
    while progress.iteration < 0 or should_continue(progress):
        if progress.iteration >= 0:
            if state.batch_step_function:
                record_step = min(progress.iteration + state.record_interval, progress.chunk_end)
                call_function_pointer(state.batch_step_function, state, min(record_step, state.pause_step))
                if state.step_count < record_step:
                    return
            else:
                apply_update_rule(state, size)
        evaluate_kernel(evaluator, x, evaluation)
        if progress.iteration < 0:
            state.max_cost = evaluation[0] + _MAX_RELATIVE_COST_INCREASE * abs(evaluation[0])
        elif state.has_rate_backoff and not evaluation[0] <= state.max_cost:
            state.update_scalars[0] *= _RATE_BACKOFF_FACTOR
            for j in range(size):
                x[j] = progress.last_x[j]
            evaluate_kernel(evaluator, x, evaluation)
        if ints(evaluator)[FAILED]:
            return
        record_and_check_convergence(state, size)


@always_inlined
def apply_update_rule(state: StateReference, size: int) -> None:
    state.step_count += 1
    call_function_pointer(
        state.update_function,
        float(state.step_offset + state.step_count),
        state.padded_size,
        state.update_scalars,
        state.update_state,
        state.x,
        offset_pointer(state.evaluation, 1),
    )
    project_onto_bounds(state, state.x, size)
