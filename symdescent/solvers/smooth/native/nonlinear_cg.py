"""The Polak-Ribière+ direction (Nocedal and Wright, 2006, section 5.2). `work` holds gᵀg, then p.

Conjugacy needs a more exact line search than the Wolfe search is, so `step` is p scaled to a secant estimate
of the minimum along it. The Wolfe search then usually accepts its first trial.
"""

import math

from symdescent.backends.cpu.native.memory import evaluate_kernel, ints
from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined
from symdescent.compiler.frame import FAILED
from symdescent.solvers.core.native.vectors import add_scaled_vector, dot, offset_pointer
from symdescent.solvers.smooth.native.accessors import StateReference, is_entry_blocked_by_bound
from symdescent.solvers.smooth.native.curvature_pairs import reset_hessian_diagonal

_MAX_SECANT_COUNT = 12
_MAX_DERIVATIVE_RATIO = 0.1  # at the last trial, relative to x: c₂ of the strong Wolfe conditions
_MAX_EXPANSION_FACTOR, _UNDEFINED_SHRINK_FACTOR = 10.0, 0.1


def compute_cg_direction(state: StateReference) -> None:
    size, gradient, direction = state.size, state.projected_gradient, offset_pointer(state.work, 1)
    beta = dot(gradient, state.gradient_change, size) / state.work[0] if state.step_length > 0 else 0.0
    state.work[0] = dot(gradient, gradient, size)
    derivative = 0.0
    for _ in range(2):  # if the result is no descent direction, repeat along the gradient
        for j in range(size):
            is_conjugate = 0 < beta < math.inf and not is_entry_blocked_by_bound(state, j)
            direction[j] = beta * direction[j] - gradient[j] if is_conjugate else -gradient[j]
        derivative = dot(direction, gradient, size)
        if derivative < 0:
            break
        beta = 0.0
    length = state.step_length * state.decrement / -derivative  # repeats the last step's predicted decrease
    if not 0 < length < math.inf:
        reset_hessian_diagonal(state)
        length = 1 / state.hessian_diagonal[0]
    if derivative < 0 and state.failed_search_count < 2:
        length = _estimate_minimizing_length(state, direction, derivative, length)
    for j in range(size):
        state.step[j] = length * direction[j]
        state.scale[j] = math.sqrt(length)
    state.decrement = -length * derivative


@always_inlined
def _estimate_minimizing_length(
    state: StateReference, direction: Floats, derivative: float, length: float
) -> float:
    """The secant method for a zero of the directional derivative, within a bracket."""
    size, trial_x, trial = state.size, state.trial_x, state.trial_evaluation
    low, low_derivative, high = 0.0, derivative, math.inf
    for _ in range(_MAX_SECANT_COUNT):
        add_scaled_vector(trial_x, state.x, length, direction, size)
        for j in range(size):
            trial_x[j] = min(max(trial_x[j], state.lower[j]), state.upper[j])
        evaluate_kernel(state.gradient_evaluator, trial_x, trial)
        if ints(state.gradient_evaluator)[FAILED]:
            break
        trial_derivative = 0.0  # along the projected path
        for j in range(size):
            if state.lower[j] < trial_x[j] < state.upper[j]:
                trial_derivative += trial[1 + j] * direction[j]
        estimate = low + (length - low) * low_derivative / (low_derivative - trial_derivative)
        has_decreased = trial[0] <= state.evaluation[0] + state.cost_roundoff
        if has_decreased and abs(trial_derivative) <= -_MAX_DERIVATIVE_RATIO * derivative:
            return estimate if low < estimate < high else length
        if has_decreased and trial_derivative < 0:
            low, low_derivative = length, trial_derivative
        else:
            high = length
        if high == math.inf:
            limit = _MAX_EXPANSION_FACTOR * length
            length = estimate if length < estimate < limit else limit
        else:
            shortest = low + _UNDEFINED_SHRINK_FACTOR * (high - low)
            length = estimate if shortest < estimate < high else shortest
    return length
