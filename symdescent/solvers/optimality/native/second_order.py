"""The second-order sufficient conditions (Nocedal and Wright, 2006, theorem 2.4), and a model test."""

import math

from symdescent.backends.cpu.native.memory import evaluate_kernel
from symdescent.backends.cpu.native.numba_compiler import Floats
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.native.bounds import is_bound_active
from symdescent.solvers.core.native.cholesky import (
    factorize_scaled_cholesky,
    solve_scaled_lower,
    solve_scaled_upper,
)
from symdescent.solvers.core.native.progress_state import CONVERGED, RUNNING, STALLED
from symdescent.solvers.core.native.vectors import add_scaled_vector, dot, offset_pointer

_ROUNDOFF = 4 * EPSILON  # relative, of a few operations
_MIN_PIVOT = 1e-13  # a smaller squared pivot of the scaled Hessian may be round-off
_MAX_RELATIVE_PARAMETER_ROUNDOFF = 1e-10  # limits the round-off that an ill-scaled entry inherits from others
_MAX_MASKED_RELATIVE_STEP = 1e-4  # a large constant in the cost masks any decrement, but not a longer step
_RELIABLE_RELATIVE_DECREMENT = 1e-6  # with this decrement and this pivot, further Newton steps will succeed
_RELIABLE_PIVOT = 1e-6
_PROBE_DECREMENT_MULTIPLE = 8  # the probe is this many Newton steps long...
_MIN_RELATIVE_PROBE_LENGTH, _MIN_PROBE_LENGTH = 1e-10, 1e-100  # ...and far longer than round-off in x
_MAX_SQUARED_MODEL_ERROR = 0.04  # the model must predict the probe's change of gradient within 20%
_HASH_MULTIPLIER, _HASH_BIT = 2654435761, 4096  # Knuth's multiplicative hash gives pseudo-random signs


def check_second_order_conditions(
    evaluator: int, evaluation: Floats, x: Floats, start: Floats, lower: Floats, upper: Floats,
    size: int, relative_tolerance: float, workspace: Floats,
) -> int:  # fmt: skip
    """Return CONVERGED at a strict minimum, RUNNING if x is not yet stationary, and otherwise STALLED.

    `evaluation` holds [J, ∇J, H] at x. `evaluator` is called at most once, and its output begins [J, ∇J].
    `workspace` has `check.compute_workspace_size(size)` values.
    """
    cost, gradient = abs(evaluation[0]), offset_pointer(evaluation, 1)
    hessian = offset_pointer(evaluation, 1 + size)
    scale, step = workspace, offset_pointer(workspace, size)
    whitened_probe, trial = offset_pointer(workspace, 2 * size), offset_pointer(workspace, 3 * size)
    factor, trial_evaluation = (
        offset_pointer(workspace, 4 * size),
        offset_pointer(workspace, size * (4 + size)),
    )
    x_norm = start_norm = 0.0  # scaled maximum norms
    for j in range(size):
        scale[j] = 0.0
        if gradient[j] != gradient[j]:
            return STALLED
        if not is_bound_active(x[j], gradient[j], lower[j], upper[j]):
            if not 0 < hessian[j * size + j] < math.inf:
                return STALLED
            scale[j] = 1 / math.sqrt(hessian[j * size + j])
            x_norm = max(x_norm, abs(x[j]) / scale[j])
            start_norm = max(start_norm, min(abs(start[j]), 1.0) / scale[j])
    pivot = factorize_scaled_cholesky(factor, hessian, scale, 0.0, size)
    if not pivot > _MIN_PIVOT:
        return STALLED
    solve_scaled_lower(step, factor, scale, gradient, size)
    decrement = dot(step, step, size)  # the squared Newton decrement
    solve_scaled_upper(step, factor, scale, size)
    masked_step = _MAX_MASKED_RELATIVE_STEP if decrement <= _ROUNDOFF * cost else 0.0
    for j in range(size):
        magnitude = max(abs(x[j]), 1.0)
        roundoff = min(
            _ROUNDOFF * max(x_norm, start_norm) * scale[j], _MAX_RELATIVE_PARAMETER_ROUNDOFF * magnitude
        )
        if not abs(step[j]) <= max(relative_tolerance * abs(x[j]) + roundoff, masked_step * magnitude):
            is_reliable = decrement > _RELIABLE_RELATIVE_DECREMENT * cost and pivot > _RELIABLE_PIVOT
            return RUNNING if is_reliable else STALLED

    # The model must hold well beyond the Newton step, along a probe with equal components in all directions.
    # An asymptote or an inflection point fails this test, however small its gradient.
    length = max(
        _PROBE_DECREMENT_MULTIPLE * math.sqrt(decrement),
        _MIN_RELATIVE_PROBE_LENGTH * (x_norm + math.sqrt(cost)) / math.sqrt(pivot),
        _MIN_PROBE_LENGTH,
    )
    for j in range(size):
        signed_length = length if (j * _HASH_MULTIPLIER) & _HASH_BIT else -length
        whitened_probe[j] = step[j] = 0.0 if scale[j] == 0 else signed_length
    solve_scaled_upper(step, factor, scale, size)
    add_scaled_vector(trial, x, 1.0, step, size)
    for j in range(size):
        if not lower[j] <= trial[j] <= upper[j]:
            return STALLED
    evaluate_kernel(evaluator, trial, trial_evaluation)
    gradient_change, model_error = trial, step
    add_scaled_vector(gradient_change, offset_pointer(trial_evaluation, 1), -1.0, gradient, size)
    solve_scaled_lower(model_error, factor, scale, gradient_change, size)
    add_scaled_vector(model_error, model_error, -1.0, whitened_probe, size)
    is_model_accurate = dot(model_error, model_error, size) <= _MAX_SQUARED_MODEL_ERROR * length * length
    return CONVERGED if is_model_accurate and abs(trial_evaluation[0]) < math.inf else STALLED
