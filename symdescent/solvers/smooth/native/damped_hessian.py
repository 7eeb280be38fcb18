"""Scales a dense Hessian and factorises H + μD, with Levenberg-Marquardt damping μ."""

import math

from symdescent.backends.cpu.native.memory import declare_external
from symdescent.solvers.core.native.cholesky import factorize_scaled_cholesky
from symdescent.solvers.smooth.native.accessors import StateReference, get_hessian, is_entry_blocked_by_bound

# Damping acts through D, which therefore must not follow a diagonal entry of H through 0.
_MIN_DIAGONAL_DECAY = 0.25
_MAX_RELATIVE_STEP_INVERSE = 0.01  # D also limits a coordinate step to 100 times the magnitude of x

_MIN_DAMPING, _MAX_DAMPING = 1e-15, 1e300  # relative to a unit diagonal: round-off error, and near overflow
_FAILED_SEARCH_GROWTH, _MIN_FAILED_SEARCH_DAMPING = 1e4, 1e-4
_MAX_INFERRED_DAMPING = 1e4  # the step is by then a short steepest-descent step
SHORT_STEP_LENGTH = 0.1  # a search that shortens the step this much shows a poor quadratic model
_INITIAL_DECAY, _MIN_DECAY = 0.25, 1e-4  # the decay factor halves with each consecutive full step
_INDEFINITE_GROWTH = 4
_WARM_START_FRACTION = 0.1  # of the last damping, where the search for a definite matrix begins
_DEFINITENESS_MARGIN = 1.5  # keeps H + μD away from the singular matrix just passed

update_hessian_scaling = declare_external(
    "symdescent.solvers.smooth.native.damped_hessian:update_hessian_scaling_entry_point"
)
factorize_damped_hessian = declare_external(
    "symdescent.solvers.smooth.native.damped_hessian:factorize_damped_hessian_entry_point"
)


def update_hessian_scaling_entry_point(state: StateReference) -> None:
    """Set `scale` to give the Hessian about a unit diagonal, and to exclude blocked entries."""
    size, diagonal, hessian = state.size, state.hessian_diagonal, get_hessian(state)
    for j in range(size * size):
        if not abs(hessian[j]) < math.inf:
            hessian[j] = 0.0
    for j in range(size):
        gradient_floor = _MAX_RELATIVE_STEP_INVERSE * abs(state.projected_gradient[j]) / (1 + abs(state.x[j]))
        diagonal[j] = max(abs(hessian[j * size + j]), _MIN_DIAGONAL_DECAY * diagonal[j], gradient_floor)
        if diagonal[j] == 0:
            for k in range(size):
                diagonal[j] = max(diagonal[j], abs(hessian[j * size + k]))
        state.scale[j] = (
            0.0 if diagonal[j] == 0 or is_entry_blocked_by_bound(state, j) else 1 / math.sqrt(diagonal[j])
        )


def factorize_damped_hessian_entry_point(state: StateReference) -> None:
    """Factorise into `work`. The last line search sets μ, which then grows until the matrix is definite."""
    size, factor, hessian, scale = state.size, state.work, get_hessian(state), state.scale
    step_length, last_damping = state.step_length, state.damping
    damping, decay = last_damping, _INITIAL_DECAY
    if step_length < 0:
        damping = 0.0
    elif step_length == 0:
        damping = max(_FAILED_SEARCH_GROWTH * last_damping, _MIN_FAILED_SEARCH_DAMPING)
    elif step_length >= 1:
        damping = last_damping * state.damping_decay / step_length
        decay = max(0.5 * state.damping_decay, _MIN_DECAY)
    elif step_length < SHORT_STEP_LENGTH or last_damping > 0:
        # The damping that would have shortened the step as much as the search did.
        damping = min(
            last_damping + state.directional_curvature * (1 / step_length - 1), _MAX_INFERRED_DAMPING
        )
    if not damping >= _MIN_DAMPING:
        damping = 0.0
    was_indefinite = False
    while not factorize_scaled_cholesky(factor, hessian, scale, damping, size) > 0 and damping < _MAX_DAMPING:
        damping = max(
            _INDEFINITE_GROWTH * damping, _WARM_START_FRACTION * min(last_damping, 1.0), _MIN_DAMPING
        )
        was_indefinite = True
    if was_indefinite:
        damping *= _DEFINITENESS_MARGIN
        decay = _INITIAL_DECAY
        factorize_scaled_cholesky(factor, hessian, scale, damping, size)
    state.damping = damping
    state.damping_decay = decay
