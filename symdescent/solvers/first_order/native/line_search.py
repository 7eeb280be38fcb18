"""Projected gradient descent with Armijo backtracking from the step of Barzilai and Borwein (1988)."""

import math

from symdescent.backends.cpu.native.memory import evaluate_kernel, ints
from symdescent.backends.cpu.native.numba_compiler import always_inlined
from symdescent.backends.cpu.native.simd import select_larger, zero_safe_product
from symdescent.compiler.frame import FAILED
from symdescent.solvers.core.constants import TINY
from symdescent.solvers.core.native.progress import should_continue
from symdescent.solvers.first_order.native.iterates import (
    StateReference,
    project_onto_bounds,
    record_and_check_convergence,
)

_ARMIJO_COEFFICIENT = 1e-4  # required fraction of the predicted decrease
_RELATIVE_ROUNDOFF = 1e-14  # a smaller relative change of the cost says nothing about a step
_MAX_DERIVATIVE_RATIO = 0.9  # then the derivative decides: the approximate Armijo condition
_MAX_BACKTRACK_COUNT, _BACKTRACK_FACTOR = 200, 0.5  # spans 60 orders of magnitude
_INITIAL_RELATIVE_STEP = 0.1  # of the magnitude of x, so the first step is invariant to the cost's scale
_RATE_GROWTH_FACTOR, _MAX_RATE = 4, 1e308  # where the curvature along a step is not positive


def run_backtracking_descent(state: StateReference) -> None:
    progress, size = state.progress, state.size
    while progress.iteration < 0 or should_continue(progress):
        if progress.iteration < 0:
            evaluate_kernel(state.evaluator, state.x, state.evaluation)
        else:
            _take_armijo_step(state, size)
        if ints(state.evaluator)[FAILED]:
            return
        record_and_check_convergence(state, size)


@always_inlined
def _take_armijo_step(state: StateReference, size: int) -> None:
    """Entry 0 of an evaluation is the cost, and entry 1 + j is the derivative with respect to x[j]."""
    x, evaluation = state.x, state.evaluation
    trial_x, trial_evaluation = state.trial_x, state.trial_evaluation
    rate = state.next_learning_rate
    if state.step_count == 0 and rate == 0:  # a resumed run has a rate
        x_norm, gradient_norm = 1.0, TINY
        for j in range(size):
            x_norm = select_larger(x_norm, abs(x[j]))
            gradient_norm = select_larger(gradient_norm, abs(evaluation[1 + j]))
        rate = _INITIAL_RELATIVE_STEP * x_norm / gradient_norm
    state.step_count += 1
    for _ in range(_MAX_BACKTRACK_COUNT):
        for j in range(size):
            trial_x[j] = x[j] - rate * evaluation[1 + j]
        project_onto_bounds(state, trial_x, size)
        evaluate_kernel(state.evaluator, trial_x, trial_evaluation)
        derivative = trial_derivative = squared_length = 0.0  # directional derivatives along the step
        for j in range(size):
            change = trial_x[j] - x[j]
            derivative += zero_safe_product(change, evaluation[1 + j])
            trial_derivative += zero_safe_product(change, trial_evaluation[1 + j])
            squared_length += change * change
        if abs(trial_evaluation[0] - evaluation[0]) <= _RELATIVE_ROUNDOFF * abs(evaluation[0]):
            is_accepted = trial_derivative <= -_MAX_DERIVATIVE_RATIO * derivative
        else:
            is_accepted = trial_evaluation[0] <= evaluation[0] + _ARMIJO_COEFFICIENT * derivative
        if is_accepted:
            evaluation[0] = trial_evaluation[0]
            for j in range(size):
                x[j] = trial_x[j]
                evaluation[1 + j] = trial_evaluation[1 + j]
            secant_rate = squared_length / (trial_derivative - derivative)
            rate = secant_rate if 0 < secant_rate < math.inf else min(_RATE_GROWTH_FACTOR * rate, _MAX_RATE)
            break
        if ints(state.evaluator)[FAILED]:
            break
        rate *= _BACKTRACK_FACTOR
    state.next_learning_rate = rate
