"""The last steps of Levenberg-Marquardt: a chord Newton iteration that also verifies a strict minimum.

Near a minimum the cost is constant to round-off error while half of the digits of x are still wrong. So these
steps are accepted by the Newton decrement, and use the full Hessian, which also distinguishes a minimum from
a saddle point. It is computed by finite differences of the exact gradient, in whitened coordinates, in which
JᵀJ is the identity.
"""

from math import inf, sqrt

from symdescent.backends.cpu.native.memory import fill
from symdescent.backends.cpu.native.numba_compiler import Floats, compiled
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.native.cholesky import factorize_cholesky, solve_lower, solve_upper
from symdescent.solvers.core.native.qr import compute_gradient_from_factor
from symdescent.solvers.core.native.vectors import copy_vector, dot, offset_pointer
from symdescent.solvers.least_squares.native.linear_model import (
    StateReference,
    accept_trial_point,
    clip_entry_to_bounds,
    evaluate_and_factorize_jacobian,
    solve_damped_step,
    update_gradient_and_active_set,
)

_MAX_STEP_COUNT = 60
_STEP_TOLERANCE = 2e-10  # a relative step after which x is correct to 11 digits
_MAX_CONTRACTION = 0.25  # a slower decrease of the decrement means that it has reached its round-off error

# Limits on the Newton decrement, relative to ‖r‖.
_SMALL_STEP_DECREMENT = 1e-8  # sufficient together with `_STEP_TOLERANCE`
_STALLED_DECREMENT = 1e-10  # sufficient once it stops decreasing
_CONVERGED_DECREMENT = 1e-13  # always sufficient

# Multiples of the gradient's round-off error.
_GRADIENT_MARGIN = 30  # a smaller gradient counts as 0
_COST_MARGIN = 100  # times ‖r‖: a smaller increase in the cost counts as 0
_MIN_DIFFERENCE_STEP = 1e3  # leaves 3 digits in a finite difference
_RELATIVE_COST_TOLERANCE = 1e-12

# Limits on the whitened Hessian, which is the identity for a linear problem.
_HESSIAN_RANK_TOLERANCE = 1e-6
_MIN_PIVOT = 1e-5  # the truncation error of the finite differences
_MAX_EXACT_FIT_DEVIATION = 0.5


@compiled
def refine_and_verify_minimum(state: StateReference, x: Floats) -> bool:
    """Update `x` in place, and return whether it converged to a strict minimum."""
    size, step, trial_x = state.size, state.step, state.trial_x
    cancelling_term_norm, residual_norm = update_gradient_and_active_set(state, x), sqrt(state.cost)
    if not _invert_factor_and_check_rank(state):
        return False
    roundoff = EPSILON * (
        cancelling_term_norm + state.condition_number * residual_norm
    )  # of the whitened gradient
    if not _estimate_and_factor_whitened_hessian(state, x, roundoff):
        return False
    cost_tolerance = _RELATIVE_COST_TOLERANCE * residual_norm + _COST_MARGIN * roundoff
    cost_tolerance *= residual_norm + roundoff
    decrement = _compute_newton_step(state, state.factor)
    for _ in range(_MAX_STEP_COUNT):
        is_small_step = True
        for k in range(size):
            trial_x[k] = clip_entry_to_bounds(state, k, x[k] + step[k])
            is_small_step &= abs(step[k]) <= _STEP_TOLERANCE * abs(x[k])
        if decrement <= (_SMALL_STEP_DECREMENT if is_small_step else _CONVERGED_DECREMENT) * residual_norm:
            copy_vector(x, trial_x, size)
            break
        cost = evaluate_and_factorize_jacobian(state, trial_x, state.trial_factor)
        previous_decrement = decrement
        decrement = _compute_newton_step(state, state.trial_factor)
        if decrement < previous_decrement and cost <= state.cost + cost_tolerance:
            accept_trial_point(state, x, cost)
            if decrement <= _MAX_CONTRACTION * previous_decrement:
                continue
        if previous_decrement > max(_GRADIENT_MARGIN * roundoff, _STALLED_DECREMENT * residual_norm):
            return False
        break
    # The result holds only if the active set has not changed.
    previous_free_flags = state.scratch_vector
    copy_vector(previous_free_flags, state.free_flags, size)
    update_gradient_and_active_set(state, x)
    for k in range(size):
        is_nonzero = abs(state.half_gradient[k]) > _GRADIENT_MARGIN * roundoff * state.column_norms[k]
        if is_nonzero and previous_free_flags[k] != state.free_flags[k]:
            return False
    return state.gradient_evaluator != 0 or _invert_factor_and_check_rank(state)


@compiled
def _invert_factor_and_check_rank(state: StateReference) -> bool:
    """Set `inverse_factor` and `condition_number`. Return whether the free columns have full rank."""
    size, order, subproblem = state.size, state.size + 1, state.subproblem_factor
    solve_damped_step(state, state.factor, state.free_flags, 0.0, state.step)
    fill(state.inverse_factor, order * order, 0.0)
    squared_norm = 0.0
    for k in range(size):
        column = offset_pointer(state.inverse_factor, k * order)
        column[k] = 1.0
        solve_upper(subproblem, size, order, column)
        if state.free_flags[k] and not subproblem[k * order + k]:
            squared_norm = inf
        for i in range(k + 1):
            squared_norm += (state.column_norms[i] * column[i]) ** 2
    state.condition_number = sqrt(squared_norm)
    return state.condition_number * state.rank_tolerance < 1


@compiled
def _estimate_and_factor_whitened_hessian(state: StateReference, x: Floats, roundoff: float) -> bool:
    """Set `hessian_factor` and `hessian_deviation`. Return whether the Hessian is positive definite."""
    size, order, hessian = state.size, state.size + 1, state.hessian_factor
    gradient, trial_gradient, residual_norm = state.whitened_gradient, state.scratch_vector, sqrt(state.cost)
    fill(hessian, order * order, 0.0)
    _compute_whitened_gradient(state, state.factor, gradient)
    step_length = max(sqrt(roundoff * residual_norm), _MIN_DIFFERENCE_STEP * roundoff)
    state.hessian_deviation = squared_deviation = 0.0
    for k in range(size):
        if state.is_gauss_newton_accurate or not roundoff or not state.free_flags[k]:
            hessian[k * order + k] = 1.0
            continue
        for i in range(size):
            state.trial_x[i] = x[i] + step_length * state.inverse_factor[k * order + i]
        if evaluate_and_factorize_jacobian(state, state.trial_x, state.trial_factor) == inf:
            return False
        _compute_whitened_gradient(state, state.trial_factor, trial_gradient)
        for i in range(size):
            entry = (trial_gradient[i] - gradient[i]) / step_length
            hessian[max(i, k) * order + min(i, k)] += entry if i == k else entry / 2
            squared_deviation += (entry - (1.0 if i == k else 0.0)) ** 2
    state.hessian_deviation = sqrt(squared_deviation)
    if state.is_gauss_newton_accurate:
        return True
    # Residuals at round-off level add no curvature, unless a parameter has almost lost its effect.
    if residual_norm < _MIN_DIFFERENCE_STEP * roundoff and state.hessian_deviation > _MAX_EXACT_FIT_DEVIATION:
        return False
    min_pivot = factorize_cholesky(hessian, size, order, _HESSIAN_RANK_TOLERANCE)
    return min_pivot >= min(0.5, _MIN_PIVOT + 10 * roundoff / step_length)


@compiled
def _compute_whitened_gradient(state: StateReference, factor: Floats, gradient: Floats) -> None:
    compute_gradient_from_factor(factor, state.size, gradient)
    solve_lower(state.subproblem_factor, state.size, state.size + 1, gradient)


@compiled
def _compute_newton_step(state: StateReference, factor: Floats) -> float:
    """Set `step` for the point at which `factor` was computed. Return the Newton decrement."""
    size, step = state.size, state.step
    _compute_whitened_gradient(state, factor, step)
    solve_lower(state.hessian_factor, size, size + 1, step)
    decrement = sqrt(dot(step, step, size))
    solve_upper(state.hessian_factor, size, size + 1, step)
    solve_upper(state.subproblem_factor, size, size + 1, step)
    for k in range(size):
        step[k] = -step[k]
    return decrement
