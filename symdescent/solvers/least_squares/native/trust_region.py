"""Levenberg-Marquardt as a trust-region method (Moré, 1978), finished by `newton_refinement`."""

from math import inf, sqrt

from symdescent.backends.cpu.native.memory import address, fill, ints
from symdescent.backends.cpu.native.numba_compiler import Floats, compiled
from symdescent.compiler.frame import FAILED
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.native import progress_state
from symdescent.solvers.core.native.bounds import is_bound_active
from symdescent.solvers.core.native.cholesky import solve_lower
from symdescent.solvers.core.native.progress import record_iterate_external
from symdescent.solvers.core.native.vectors import copy_vector, dot
from symdescent.solvers.least_squares.native.linear_model import (
    StateReference,
    accept_trial_point,
    assign_workspace_pointers,
    clip_entry_to_bounds,
    evaluate_with_variable_projection,
    solve_damped_step,
    update_gradient_and_active_set,
)
from symdescent.solvers.least_squares.native.newton_refinement import refine_and_verify_minimum
from symdescent.solvers.least_squares.state import CONVERGED, INCONCLUSIVE, NOT_FINITE, RUNNING, UNEVALUATED

# Each failed Newton refinement lowers the threshold for the next, until it reaches round-off error.
_INITIAL_NEWTON_THRESHOLD = 1e-7
_NEWTON_THRESHOLD_FACTOR = 1e-5
_MIN_NEWTON_THRESHOLD = 1e-15

# Thresholds on the ratio of the actual to the predicted decrease, as in Moré's paper.
_ACCEPTANCE_RATIO = 1e-4
_SHRINK_RATIO = 0.25
_EXPAND_RATIO = 0.75
_MIN_INITIAL_RADIUS = 0.01  # relative to ‖r‖, for a start near 0
_RADIUS_TOLERANCE = 1.1  # the subproblem is solved to 10%
_MIN_DAMPING = 1e-30  # positive, so that dependent columns are regularized
_MAX_TRIAL_COUNT = 100
_MAX_DAMPING_ITERATION_COUNT = 30


def take_lm_steps(state: StateReference, x: Floats, max_step_count: int) -> int:
    """Take up to `max_step_count` steps, updating `x` in place. Return the status."""
    if state.status == UNEVALUATED:
        assign_workspace_pointers(state)
        fill(state.scale, state.size, 0.0)  # variable projection reads it
        state.cost = evaluate_with_variable_projection(state, x, state.factor)
        state.status = RUNNING if state.cost < inf else NOT_FINITE
        state.newton_threshold = _INITIAL_NEWTON_THRESHOLD
    if state.status == RUNNING:
        _record_iterate_if_new(state, x)
    last_step = state.step_count + max_step_count
    while state.status == RUNNING and state.step_count < last_step and not ints(state.evaluator)[FAILED]:
        if address(state.progress) and state.progress.status != progress_state.RUNNING:
            break
        has_moved = _try_trust_region_step(state, x)
        if not has_moved and state.uses_variable_projection:
            state.status = INCONCLUSIVE
        elif not has_moved:
            copy_vector(state.previous_x, x, state.size)
            if refine_and_verify_minimum(state, x):
                state.status = CONVERGED
            elif state.newton_threshold > _MIN_NEWTON_THRESHOLD:
                state.newton_threshold *= _NEWTON_THRESHOLD_FACTOR
                state.is_gauss_newton_accurate = 0
            else:
                state.status = INCONCLUSIVE
            for k in range(state.size):
                has_moved |= x[k] != state.previous_x[k]
        if has_moved:
            state.step_count += 1
            _record_iterate_if_new(state, x)
    return state.status


@compiled
def _record_iterate_if_new(state: StateReference, x: Floats) -> None:
    if address(state.progress) and state.progress.iteration < state.step_count:
        update_gradient_and_active_set(state, x)
        gradient = state.scratch_vector
        for k in range(state.size):
            gradient[k] = 2 * state.half_gradient[k] * state.free_flags[k]
        record_iterate_external(state.progress, state.step_count, x, state.cost + state.constant, gradient)


@compiled
def _try_trust_region_step(state: StateReference, x: Floats) -> bool:
    """Take one step that decreases the cost. Return False if the predicted decrease is negligible."""
    size, factor, step, trial_x = state.size, state.factor, state.step, state.trial_x
    cancelling_term_norm = update_gradient_and_active_set(state, x)
    for k in range(size):
        is_projected = state.uses_variable_projection and state.linear_flags[k]
        state.scale[k] = 0.0 if is_projected else max(state.scale[k], state.column_norms[k])
    if state.radius == 0.0:
        state.radius = max(_compute_scaled_norm(state, x), _MIN_INITIAL_RADIUS * sqrt(state.cost))
    min_decrease = max(state.newton_threshold * state.cost, (4 * EPSILON * cancelling_term_norm) ** 2)
    if solve_damped_step(state, factor, state.free_flags, 0.0, step) <= min_decrease:
        return False
    for _ in range(_MAX_TRIAL_COUNT):
        step_norm = _solve_trust_region_subproblem(state, x)
        for k in range(size):
            trial_x[k] = clip_entry_to_bounds(state, k, x[k] + step[k])
            step[k] = trial_x[k] - x[k]
        predicted_decrease = -2 * dot(state.half_gradient, step, size)
        for i in range(size):
            residual_change = 0.0
            for k in range(i, size):
                residual_change += factor[k * (size + 1) + i] * step[k]
            predicted_decrease -= residual_change * residual_change
        cost, ratio = inf, -1.0
        if predicted_decrease > 0:
            cost = evaluate_with_variable_projection(state, trial_x, state.trial_factor)
            ratio = (state.cost - cost) / predicted_decrease
        if ratio > _EXPAND_RATIO:
            state.radius = max(state.radius, 2 * step_norm)
        elif ratio < _SHRINK_RATIO:
            state.radius = min(state.radius, step_norm) * (0.5 if ratio > 0 else 0.25)
        if ratio > _ACCEPTANCE_RATIO:
            accept_trial_point(state, x, cost)
            return True
        cost_roundoff = EPSILON * state.cost
        if not step_norm * step_norm > EPSILON * cost_roundoff or 0 <= predicted_decrease <= cost_roundoff:
            break
        update_gradient_and_active_set(state, x)
        solve_damped_step(state, factor, state.free_flags, 0.0, step)
    state.radius = 0.0
    return False


@compiled
def _solve_trust_region_subproblem(state: StateReference, x: Floats) -> float:
    """Damp `step` until it is inside the trust region and blocked by no bound. Return its scaled norm.

    The damping follows Newton's method on the secular equation 1/‖step‖ = 1/radius.
    """
    size, step, scratch = state.size, state.step, state.scratch_vector
    damping = 0.0
    for _ in range(_MAX_DAMPING_ITERATION_COUNT + size):
        step_norm = _compute_scaled_norm(state, step)
        if step_norm > _RADIUS_TOLERANCE * state.radius:
            for k in range(size):
                scratch[k] = state.scale[k] * (state.scale[k] * step[k] / step_norm)
            solve_lower(state.subproblem_factor, size, size + 1, scratch)
            damping = max(
                damping + (step_norm / state.radius - 1) / dot(scratch, scratch, size), _MIN_DAMPING
            )
        else:
            is_blocked = False
            for k in range(size):
                if step[k] != 0.0 and is_bound_active(x[k], -step[k], state.lower[k], state.upper[k]):
                    state.free_flags[k] = 0.0
                    is_blocked = True
            if not is_blocked:
                return step_norm
        solve_damped_step(state, state.factor, state.free_flags, damping, step)
    return _compute_scaled_norm(state, step)


@compiled
def _compute_scaled_norm(state: StateReference, vector: Floats) -> float:
    squared_norm = 0.0
    for k in range(state.size):
        squared_norm += (state.scale[k] * vector[k]) ** 2
    return sqrt(squared_norm)
