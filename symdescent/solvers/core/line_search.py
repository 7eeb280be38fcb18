"""Backtracking line search (Nocedal and Wright, Numerical Optimization, 2006, algorithm 3.1)."""

from collections.abc import Callable

ARMIJO_COEFFICIENT = 0.01  # required fraction of the predicted decrease


def backtrack[Trial](
    try_step: Callable[[float], Trial | None], max_trial_count: int, factor: float = 0.5
) -> Trial | None:
    """The first result of `try_step(step_length)` that is not None, for lengths 1, factor, factor², ..."""
    step_length = 1.0
    for _ in range(max_trial_count):
        if (trial := try_step(step_length)) is not None:
            return trial
        step_length *= factor
    return None


def search_armijo_step[Trial](
    evaluate_step: Callable[[float], tuple[float, Trial]],
    reference_cost: float,
    predicted_decrease: float,
    max_trial_count: int,
    factor: float = 0.5,
) -> Trial | None:
    """Backtrack until the Armijo condition holds. Return None if no trial satisfies it.

    `evaluate_step(step_length)` returns the cost and the trial. `predicted_decrease` is for a length of 1.
    """

    def try_step(step_length: float) -> Trial | None:
        cost, trial = evaluate_step(step_length)
        required_decrease = ARMIJO_COEFFICIENT * step_length * predicted_decrease
        return trial if cost <= reference_cost - required_decrease else None

    return backtrack(try_step, max_trial_count, factor)
