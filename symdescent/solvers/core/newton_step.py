"""The Newton iteration, and its undamped step for a matrix that may be indefinite or asymmetric."""

import math
import sys
from collections.abc import Callable

import numpy as np

from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.progress import Progress
from symdescent.solvers.core.status import Status

# Magnitudes of x, relative to the start. A run can stall early, where the highest derivative underflows.
_DIVERGED_MAGNITUDE, _DIVERGED_STALL_MAGNITUDE = 1e50, 10


def run_newton_loop[Point, Step](
    point: Point,
    compute_step: Callable[[Point], Step],
    take_step: Callable[[Point, Step], Point | None],
    should_continue: Callable[[Point], bool],
    max_step_count: int = sys.maxsize,
) -> Point:
    """Step from `point` while `should_continue`, and return the last accepted point.

    `take_step` is the acceptance rule. It returns the next point, or None to end the iteration.
    """
    for _ in range(max_step_count):
        if not should_continue(point) or (next_point := take_step(point, compute_step(point))) is None:
            break
        point = next_point
    return point


def solve_newton_system(matrix: np.ndarray, right_side: np.ndarray) -> np.ndarray | None:
    """matrix⁻¹·right_side by LU factorisation, or None if `matrix` is singular or the result not finite."""
    try:
        with np.errstate(all="ignore"):
            step = right_side / matrix[0] if len(right_side) == 1 else np.linalg.solve(matrix, right_side)
            return step if math.isfinite(step.sum()) else None
    except np.linalg.LinAlgError:
        return None


def has_diverged(problem: Problem, progress: Progress) -> bool:
    """Whether undamped steps have increased the cost and taken x far from the start."""
    magnitude = _DIVERGED_STALL_MAGNITUDE if progress.status == Status.STALLED else _DIVERGED_MAGNITUDE
    limit = magnitude * (1 + abs(problem.start).max())
    return not progress.fun <= progress.best_fun and abs(progress.last_x).max() > limit
