"""The Newton direction from a dense Hessian, which is reused between steps if it is expensive."""

import math

from symdescent.backends.cpu.native.memory import declare_external, evaluate_kernel
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.native.cholesky import (
    factorize_scaled_cholesky,
    solve_scaled_lower,
    solve_scaled_upper,
)
from symdescent.solvers.core.native.vectors import add_scaled_vector, copy_vector, dot, offset_pointer
from symdescent.solvers.smooth.native.accessors import StateReference, get_hessian
from symdescent.solvers.smooth.native.curvature_pairs import (
    FIRST_LOOP,
    SECOND_LOOP,
    apply_two_loop_pass,
    store_curvature_pair,
)
from symdescent.solvers.smooth.native.damped_hessian import (
    SHORT_STEP_LENGTH,
    factorize_damped_hessian,
    update_hessian_scaling,
)

_CANCELLATION_TOLERANCE = 4 * EPSILON  # an entry that a step cancels to within this becomes exactly 0

# The optimality check needs a Hessian from near the solution, where it also makes the last steps fast.
# Both thresholds are decrements relative to the cost.
_NEAR_SOLUTION_DECREMENT, _STALE_HESSIAN_DECREMENT = 1e-6, 1e-4
_SLOW_CONVERGENCE_RATE = 0.25  # the ratio of consecutive decrements at which a new Hessian pays

_MIN_ACTIVE_SET_ROUND_COUNT, _ACTIVE_SET_FLOP_BUDGET = 3, 1e9
_BOUND_OVERSHOOT = 1 + 1e-13  # so that rounding cannot leave an entry short of its bound
_SUBMATRIX_DAMPING = 1e-12  # restores definiteness that round-off error has removed

_negate_and_bound_direction = declare_external(
    "symdescent.solvers.smooth.native.newton:negate_and_bound_direction"
)
_restrict_step_to_bounds = declare_external("symdescent.solvers.smooth.native.newton:restrict_step_to_bounds")


def compute_newton_direction(state: StateReference) -> None:
    size, step, scale, factor = state.size, state.step, state.scale, state.work
    update_hessian_scaling(state)
    factorize_damped_hessian(state)
    solve_scaled_lower(step, factor, scale, state.projected_gradient, size)
    solve_scaled_upper(step, factor, scale, size)
    if state.damping == 0:  # one round of iterative refinement, so that one step solves a quadratic
        residual, hessian = state.trial_x, get_hessian(state)
        for j in range(size):
            residual[j] = state.projected_gradient[j] - dot(offset_pointer(hessian, j * size), step, size)
        solve_scaled_lower(residual, factor, scale, residual, size)
        solve_scaled_upper(residual, factor, scale, size)
        add_scaled_vector(step, step, 1.0, residual, size)
        for j in range(size):
            if abs(state.x[j] - step[j]) <= _CANCELLATION_TOLERANCE * abs(step[j]):
                step[j] = state.x[j]
    _negate_and_bound_direction(state, 1)


def compute_direction_reusing_hessian(state: StateReference) -> None:
    """Between evaluations of the Hessian, the last one is the initial matrix of L-BFGS."""
    size, step, scale, factor = state.size, state.step, state.scale, state.work
    is_current = state.next_evaluator == state.curvature_evaluator
    if not is_current and (state.needs_hessian or state.step_length < SHORT_STEP_LENGTH):
        evaluate_kernel(state.curvature_evaluator, state.x, state.evaluation)
        is_current = True
    previous_decrement, rescaling = state.decrement, 1.0
    if is_current or state.is_bounded:
        update_hessian_scaling(state)
        factorize_damped_hessian(state)
    curvature = store_curvature_pair(state)
    if is_current:
        state.stored_pair_count = 0
    elif curvature > 0:
        solve_scaled_lower(step, factor, scale, state.gradient_change, size)
        rescaling = curvature / dot(step, step, size)
    copy_vector(step, state.projected_gradient, size)
    apply_two_loop_pass(state, FIRST_LOOP)
    solve_scaled_lower(step, factor, scale, step, size)
    for j in range(size):
        step[j] *= rescaling
    solve_scaled_upper(step, factor, scale, size)
    apply_two_loop_pass(state, SECOND_LOOP)
    _negate_and_bound_direction(state, 1 if is_current else 0)

    state.needs_hessian = state.damping > 0 or state.stored_pair_count >= state.max_pair_count
    if is_current:
        state.last_hessian_decrement = state.decrement
    else:
        cost, rate = abs(state.evaluation[0]), state.decrement / previous_decrement
        is_near_solution = state.decrement * rate < _NEAR_SOLUTION_DECREMENT * cost
        is_stale = state.last_hessian_decrement > _STALE_HESSIAN_DECREMENT * cost
        is_slow = rate > _SLOW_CONVERGENCE_RATE and state.stored_pair_count > state.hessian_cost_ratio
        if (is_near_solution and is_stale) or is_slow:
            state.needs_hessian = 1
    if state.needs_hessian and state.step_length == 1 and not state.damping:
        state.next_evaluator = state.curvature_evaluator  # the search will probably accept its first trial
        state.output_size = 1 + size + size * size
    else:
        state.next_evaluator = state.gradient_evaluator
        state.output_size = 1 + size


def negate_and_bound_direction(state: StateReference, is_hessian_current: int) -> None:
    """Negate `step`, fit it to the bounds, and set `decrement` and `directional_curvature`."""
    step = state.step
    for j in range(state.size):
        step[j] = -step[j] if state.scale[j] > 0 else 0.0
    if state.is_bounded and is_hessian_current:
        _restrict_step_to_bounds(state)
    decrement = squared_length = 0.0
    for j in range(state.size):
        decrement -= step[j] * state.projected_gradient[j]
        squared_length += step[j] * step[j] * state.hessian_diagonal[j]
    state.decrement = decrement
    state.directional_curvature = decrement / squared_length if squared_length > 0 else 0.0


def restrict_step_to_bounds(state: StateReference) -> None:
    """A primal active-set method on the quadratic model: step to the first bound, fix that entry, repeat.

    Projection alone would stall where entries are correlated.
    """
    size, step, scale, damping = state.size, state.step, state.scale, state.damping
    factor, hessian = state.work, get_hessian(state)
    displacement, breakpoints = state.trial_x, state.best_trial_x  # both are unused between searches
    for j in range(size):
        displacement[j] = 0.0
    affordable_count = _MIN_ACTIVE_SET_ROUND_COUNT + int(_ACTIVE_SET_FLOP_BUDGET / (size * size * size))
    for _ in range(min(size, affordable_count)):
        length = 1.0
        for j in range(size):
            distance = (state.upper[j] if step[j] > 0 else state.lower[j]) - state.x[j] - displacement[j]
            breakpoints[j] = max(distance / step[j], 0.0) if step[j] != 0 else math.inf
            length = min(length, breakpoints[j])
        if length >= 1:
            break
        for j in range(size):
            displacement[j] += length * step[j]
            if breakpoints[j] <= length:
                displacement[j] *= _BOUND_OVERSHOOT
                scale[j] = 0.0
        for j in range(size):
            model_gradient = state.projected_gradient[j] + dot(
                offset_pointer(hessian, j * size), displacement, size
            )
            step[j] = -(model_gradient + damping * state.hessian_diagonal[j] * displacement[j])
        if not factorize_scaled_cholesky(factor, hessian, scale, damping, size) > 0:
            factorize_scaled_cholesky(factor, hessian, scale, 2 * damping + _SUBMATRIX_DAMPING, size)
        solve_scaled_lower(step, factor, scale, step, size)
        solve_scaled_upper(step, factor, scale, size)
    add_scaled_vector(step, step, 1.0, displacement, size)
