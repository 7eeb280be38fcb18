"""Records the iterates of a compiled solver. Every solver loop has this form:

if progress.iteration < 0:
    evaluate_kernel(evaluator, x, output)
    record_iterate_external(progress, progress.iteration + 1, x, output[0], offset_pointer(output, 1))
while should_continue(progress):
    ...  # update x and evaluate there
    if ints(evaluator)[FAILED]:
        return
    record_iterate_external(progress, progress.iteration + 1, x, output[0], offset_pointer(output, 1))
"""

import math
from typing import Annotated

from symdescent.backends.cpu.native.memory import declare_external
from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined
from symdescent.solvers.core.native import progress_state as codes
from symdescent.solvers.core.native.progress_state import ROW_HEADER_SIZE, ProgressState
from symdescent.solvers.core.native.record_type import RecordType

ProgressReference = Annotated[ProgressState, RecordType(ProgressState)]

_MAX_CYCLE_RATIO = 1e-24  # squared distance to the iterate before last, relative to the squared step

# Linked, not inlined, so it adds nothing to the compile time of its caller.
record_iterate_external = declare_external(
    "symdescent.solvers.core.native.progress:record_iterate_entry_point"
)
_append_history_row = declare_external("symdescent.solvers.core.native.progress:append_history_row")


@always_inlined
def should_continue(progress: ProgressReference) -> bool:
    return progress.status == codes.RUNNING and progress.iteration < progress.chunk_end


@always_inlined
def record_iterate(
    progress: ProgressReference, iteration: int, x: Floats, cost: float, gradient: Floats
) -> None:
    """Record an iterate with its full cost and its projected gradient. Iterations may be skipped.

    Sets the status if the cost is not finite, the user's stopping rule holds, or x repeats or cycles.
    """
    size, last_x, previous_x = progress.parameter_count, progress.last_x, progress.previous_x
    squared_gradient = squared_step = squared_cycle = 0.0
    has_moved = False
    for j in range(size):
        squared_gradient += gradient[j] * gradient[j]
        squared_step += (x[j] - last_x[j]) * (x[j] - last_x[j])
        squared_cycle += (x[j] - previous_x[j]) * (x[j] - previous_x[j])
        has_moved |= x[j] != last_x[j]
        previous_x[j] = last_x[j]
        last_x[j] = x[j]
    rule, tolerance = progress.stopping_rule, progress.tolerance
    if not abs(cost) < math.inf:
        progress.status = codes.UNBOUNDED if cost < 0 else codes.DIVERGED if cost > 0 else codes.LEFT_DOMAIN
    elif rule == codes.STOP_ON_GRADIENT and math.sqrt(squared_gradient) < tolerance:
        progress.status = codes.STOPPED
    elif iteration > 0 and rule != codes.STOP_NEVER:
        if (rule == codes.STOP_ON_COST and abs(cost - progress.cost) < tolerance) or (
            rule == codes.STOP_ON_STEP and math.sqrt(squared_step) < tolerance
        ):
            progress.status = codes.STOPPED
        elif not has_moved:
            progress.status = codes.STALLED
        elif squared_cycle < _MAX_CYCLE_RATIO * squared_step < math.inf:  # an overflow is not a cycle
            progress.status = codes.OSCILLATING
    progress.iteration = iteration
    progress.cost = cost
    if -math.inf < cost <= progress.best_cost:
        progress.best_cost = cost
        best_x = progress.best_x
        for j in range(size):
            best_x[j] = x[j]
    progress.history_countdown -= 1
    if progress.history_countdown < 0:
        _append_history_row(progress, math.sqrt(squared_gradient))


def record_iterate_entry_point(
    progress: ProgressReference, iteration: int, x: Floats, cost: float, gradient: Floats
) -> None:
    record_iterate(progress, iteration, x, cost, gradient)


def append_history_row(progress: ProgressReference, gradient_norm: float) -> None:
    """Store the last iterate. A full history first drops every second row.

    The first eighth is never thinned: an even interval would hide an oscillation.
    """
    size, row_count, history = progress.parameter_count, progress.history_row_count, progress.history
    width = ROW_HEADER_SIZE + size
    if row_count == 0:
        progress.initial_cost = progress.cost
    elif row_count == progress.history_capacity:
        unthinned_count = row_count >> 4 << 1
        row_count = (row_count + unthinned_count) >> 1
        progress.history_interval *= 2
        for row in range(unthinned_count + 1, row_count):
            for j in range(width):
                history[row * width + j] = history[(2 * row - unthinned_count) * width + j]
    offset = row_count * width
    history[offset] = progress.iteration
    history[offset + 1] = progress.cost
    history[offset + 2] = gradient_norm
    for j in range(size):
        history[offset + ROW_HEADER_SIZE + j] = progress.last_x[j]
    progress.history_row_count = row_count + 1
    progress.history_countdown = progress.history_interval - 1
