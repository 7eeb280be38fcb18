"""The truncated Newton direction: preconditioned conjugate gradients on Hessian-vector products."""

import math

from symdescent.backends.cpu.native.memory import address, evaluate_kernel, ints
from symdescent.compiler.frame import DIRECTION, FAILED
from symdescent.solvers.core.native.conjugate_gradient import take_cg_step
from symdescent.solvers.core.native.vectors import copy_vector, dot, offset_pointer
from symdescent.solvers.smooth.native.accessors import StateReference, is_entry_blocked_by_bound
from symdescent.solvers.smooth.native.curvature_pairs import reset_hessian_diagonal, update_hessian_diagonal

_MAX_PRODUCT_COUNT = 500
_MAX_PRODUCTS_PER_PARAMETER = 5  # one would suffice in exact arithmetic
_MIN_FORCING, _MAX_FORCING = 1e-6, 0.1  # the range of the required ratio of squared residuals
_EXACT_RESIDUAL_RATIO = 1e-20  # further iterations would only reduce round-off error
_MAX_MARGINAL_DECREASE = 0.5  # the last decrease of the model relative to the mean (Nash and Sofer, 1990)
_MIN_RELATIVE_CURVATURE = 1e-13  # less, relative to the largest, is round-off error along a null direction


def compute_newton_cg_direction(state: StateReference) -> None:
    """The products also refine the diagonal that preconditions the next step."""
    size, step, gradient = state.size, state.step, state.projected_gradient
    scale, diagonal, evaluator = state.scale, state.hessian_diagonal, state.curvature_evaluator
    residual, direction, product = (
        state.work,
        offset_pointer(state.work, size),
        offset_pointer(state.work, 2 * size),
    )
    if diagonal[0] == 0 or state.failed_search_count > 1:
        reset_hessian_diagonal(state)
    initial_residual = 0.0  # this and `squared_residual` are squared scaled norms
    for j in range(size):
        scale[j] = 0.0 if is_entry_blocked_by_bound(state, j) else 1 / math.sqrt(diagonal[j])
        step[j] = 0.0
        residual[j] = -gradient[j]
        direction[j] = -gradient[j] * scale[j] * scale[j]
        initial_residual += residual[j] * direction[j]
    forcing = _MAX_FORCING
    if state.step_length == 1:  # tighten the forcing term near the solution (Eisenstat and Walker, 1996)
        run_decrease = abs(state.progress.initial_cost - state.evaluation[0])
        forcing = min(max(math.sqrt(state.decrement / run_decrease), _MIN_FORCING), _MAX_FORCING)
    ints(evaluator)[DIRECTION] = address(direction)
    max_count = min(_MAX_PRODUCT_COUNT, _MAX_PRODUCTS_PER_PARAMETER * size) if state.step_length != 0 else 0
    squared_residual, count, total_decrease, max_curvature = initial_residual, 0, 0.0, 0.0
    while count < max_count and squared_residual > 0:
        evaluate_kernel(evaluator, state.x, product)
        squared_length = 0.0
        for j in range(size):
            if scale[j] > 0:
                squared_length += (direction[j] / scale[j]) * (direction[j] / scale[j])
            else:
                product[j] = 0.0
        curvature = dot(direction, product, size)
        min_curvature = _MIN_RELATIVE_CURVATURE * max_curvature * squared_length
        if not min_curvature < curvature < math.inf or ints(evaluator)[FAILED]:
            break
        max_curvature = max(max_curvature, curvature / squared_length)
        count += 1
        update_hessian_diagonal(diagonal, direction, product, curvature, size)
        decrease = squared_residual / curvature * squared_residual
        total_decrease += decrease
        squared_residual = take_cg_step(
            step, residual, direction, product, scale, size, squared_residual, curvature
        )
        # The residual depends on the scaling, so the decrease of the model must have converged too.
        is_model_converged = count * decrease <= _MAX_MARGINAL_DECREASE * total_decrease
        if squared_residual <= (forcing if is_model_converged else _EXACT_RESIDUAL_RATIO) * initial_residual:
            break
    if count == 0:  # preconditioned steepest descent
        copy_vector(step, direction, size)
    state.decrement = -dot(step, gradient, size)
