"""The iteration of Newton's method and L-BFGS: compute a direction, search along it, record the step."""

import math

from numba import types

from symdescent.backends.cpu.native.memory import (
    call_function_pointer,
    declare_external,
    evaluate_kernel,
    ints,
)
from symdescent.compiler.frame import FAILED
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.native import progress_state as codes
from symdescent.solvers.core.native.bounds import is_bound_active
from symdescent.solvers.core.native.progress import record_iterate_external, should_continue
from symdescent.solvers.core.native.vectors import copy_vector
from symdescent.solvers.smooth.native.accessors import StateReference, is_entry_blocked_by_bound
from symdescent.solvers.smooth.native.state import POINT_EVALUATED, POINT_RECORDED
from symdescent.solvers.smooth.native.wolfe_search import search_wolfe_step

_MAX_FAILED_SEARCH_COUNT = 2  # after each failure, the direction function discards more of its history

# The cost is unbounded below if it, or the square of a growing entry, is about to overflow.
_UNBOUNDED_COST, _UNBOUNDED_ENTRY, _UNBOUNDED_GROWTH = -1e290, 1e150, 1.2

# Round-off error of the cost: that of a long sum, and that which rounding x causes in squared residuals.
_SUM_ROUNDOFF, _RESIDUAL_ROUNDOFF = 1e-12, 1e-14
_ZERO_DECREMENT = 1e-40  # relative to the cost; below EPSILON², a step cannot change x
_NEGLIGIBLE_DAMPING = 1e-8  # the step is then Newton's, and estimates the error of x
_INDEFINITE_DAMPING = 1e-3  # more than a singular Hessian needs: a stationary point is then a saddle
_MAX_PROGRESS_RATIO = 0.35  # Newton's decrement shrinks by 1/e on an asymptote, and faster near any minimum
_STEP_TO_ERROR_RATIO = 0.3  # at a linear rate, one step covers only part of the remaining error
# A cost that tends to 0 would run until it underflows, so it is checked at each power of 2 from here on.
_FIRST_CHECKPOINT, _CHECKPOINT_COST_RATIO = 64, 1e-20

_has_converged = declare_external("symdescent.solvers.smooth.native.descent:has_converged", types.int64)
_accept_step = declare_external("symdescent.solvers.smooth.native.descent:accept_step")


def run_line_search_loop(state: StateReference) -> None:
    progress = state.progress
    if state.point_state != POINT_EVALUATED:
        state.failed_search_count = state.stall_count = 0
        state.step_length = -1.0
        state.last_progress_decrement = state.cost_decrease = math.inf
        copy_vector(state.best_trial_x, state.x, state.size)
        evaluate_kernel(state.next_evaluator, state.best_trial_x, state.best_trial_evaluation)
        if ints(state.next_evaluator)[FAILED]:
            return
        _accept_step(state)
        state.point_state = POINT_EVALUATED
    while should_continue(progress):
        call_function_pointer(state.direction_function, state)
        if ints(state.curvature_evaluator)[FAILED]:
            return
        if _has_converged(state) and progress.stopping_rule == codes.STOP_DEFAULT:
            progress.status = codes.CONVERGED
            return
        state.step_length = search_wolfe_step(state)
        if ints(state.next_evaluator)[FAILED]:
            return
        if state.step_length > 0:
            state.failed_search_count = 0
            state.cost_decrease = state.evaluation[0] - state.best_trial_evaluation[0]
            _accept_step(state)
        elif state.failed_search_count < _MAX_FAILED_SEARCH_COUNT:
            state.failed_search_count += 1
        else:  # a zero step, which ends the run unless a step count was requested
            record_iterate_external(
                progress, progress.iteration + 1, state.x, state.evaluation[0], state.projected_gradient
            )


def accept_step(state: StateReference) -> None:
    """Move to `best_trial_x`, and record it."""
    x, new_x, progress = state.x, state.best_trial_x, state.progress
    evaluation, new_evaluation = state.evaluation, state.best_trial_evaluation
    is_unbounded = new_evaluation[0] < _UNBOUNDED_COST
    for j in range(state.size):
        old_entry, entry, derivative = x[j], new_x[j], new_evaluation[1 + j]
        x[j] = entry
        is_active = is_bound_active(entry, derivative, state.lower[j], state.upper[j])
        state.projected_gradient[j] = 0.0 if is_active else derivative
        state.last_step[j] = entry - old_entry
        stays_blocked = entry == old_entry and is_entry_blocked_by_bound(state, j)
        state.gradient_change[j] = 0.0 if stays_blocked else derivative - evaluation[1 + j]
        is_unbounded |= abs(entry) > _UNBOUNDED_ENTRY and abs(entry) > _UNBOUNDED_GROWTH * abs(old_entry)
    copy_vector(evaluation, new_evaluation, state.output_size)
    if state.point_state != POINT_RECORDED:
        record_iterate_external(progress, progress.iteration + 1, x, evaluation[0], state.projected_gradient)
    if is_unbounded and progress.iteration > 0:
        progress.status = codes.UNBOUNDED
    elif progress.status == codes.OSCILLATING:  # a monotone descent cycles only within round-off error
        progress.status = codes.STALLED


def has_converged(state: StateReference) -> int:
    """Whether further steps are unlikely to improve x, so that the optimality check is due."""
    x, step, scale = state.x, state.step, state.scale
    cost, decrement, has_stepped = abs(state.evaluation[0]), state.decrement, state.step_length > 0
    x_norm = step_norm = 0.0  # scaled maximum norms
    is_step_negligible = True
    for j in range(state.size):
        is_step_negligible &= abs(step[j]) <= state.relative_tolerance * abs(x[j])
        if scale[j] > 0:
            x_norm = max(x_norm, abs(x[j]) / scale[j])
            step_norm = max(step_norm, abs(step[j]) / scale[j])
    state.cost_roundoff = _SUM_ROUNDOFF * cost + _RESIDUAL_ROUNDOFF * math.sqrt(cost) * x_norm
    if not decrement > (_ZERO_DECREMENT + (state.early_stop_decrement if has_stepped else 0.0)) * cost:
        return 1
    is_stationary = decrement <= EPSILON * cost
    is_final_phase = is_step_negligible or is_stationary or state.cost_decrease <= EPSILON * cost
    is_accurate = step_norm <= state.min_relative_step * x_norm and state.damping < _NEGLIGIBLE_DAMPING
    is_saddle = is_stationary and state.damping > _INDEFINITE_DAMPING
    if has_stepped and ((is_final_phase and is_accurate) or is_saddle):
        return 1
    if is_final_phase and decrement >= _MAX_PROGRESS_RATIO * state.last_progress_decrement:
        state.stall_count += 1
    else:
        state.stall_count = 0
        state.last_progress_decrement = decrement
    iteration = state.progress.iteration
    is_checkpoint = iteration >= _FIRST_CHECKPOINT and iteration & (iteration - 1) == 0
    if is_checkpoint and cost < _CHECKPOINT_COST_RATIO * abs(state.progress.initial_cost):
        return 1
    # A long run has a slow linear rate, which must not be taken for a stall while x is still inaccurate.
    is_slow = (
        step_norm > _STEP_TO_ERROR_RATIO * state.relative_tolerance * x_norm
        and state.stall_count < state.max_stall_fraction * iteration
    )
    return 1 if state.stall_count >= state.max_stall_count and not is_slow else 0
