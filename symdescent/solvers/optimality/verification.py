"""Verifies an end point that has no certificate, for a smooth, least-squares or nonsmooth cost.

It compares costs only by differences that exceed their rounding-error bounds. Steps that rounding error
explains are undone. Then a profile of the cost shows whether a large entry of x has its minimum at infinity.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from symdescent.analysis.least_squares import is_quadratic
from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.progress import History, Progress
from symdescent.solvers.optimality.classification import PointClassification, PointKind
from symdescent.solvers.optimality.global_optimality import is_proved_convex
from symdescent.solvers.optimality.rounding import BoundedCost, bound_cost_error

type InnerSolver = Callable[[Problem], Progress]  # minimises from the problem's start, with no check

_MIN_ERROR_GROWTH = 1e3  # an error bound this much above that of an earlier iterate shows cancellation
_INNER_TOLERANCE = 1e3 * EPSILON  # the relative accuracy of an inner solve's cost
_LARGE_ENTRY_RATIO = 100  # to the start or to 1: such an entry may be diverging
_MAX_ROUTINE_FLOP_COUNT = 1e5  # a more expensive cost is interpreted only if it has such an entry
_MAX_CANDIDATE_COUNT = 3
_MAX_NEWTON_STEP_FLOP_COUNT = 1e7  # a profile takes up to thousands of steps
_OUTWARD_FACTORS, _INWARD_FACTOR = (2, 4, 8), 0.25
_MAX_GRADUAL_INCREASE = 1e-3  # relative to the cost, or to its decrease over the run


def verify_end_point(
    problem: Problem, history: History, is_unbounded: bool, minimize: InnerSolver
) -> tuple[History, PointClassification | None]:
    """Return `history` without its unreliable steps, and a classification that overrides the status."""
    x, fun = history.x[-1].copy(), float(history.fun[-1])
    min_large_magnitude = _LARGE_ENTRY_RATIO * min(1.0, abs(history.x[0]).max() or 1.0)
    is_skipped = abs(x).max() <= min_large_magnitude and (
        has_nonsmooth_terms(problem.kernel.form)
        or problem.get_gradient_evaluator().requirements.flop_count > _MAX_ROUTINE_FLOP_COUNT
    )
    if is_skipped or is_quadratic(problem.kernel.form) or is_proved_convex(problem.kernel):
        return history, None
    with np.errstate(all="ignore"):
        if (last := bound_cost_error(problem, x, fun)) is None:
            return history, None
        count, point = _find_last_reliable_iterate(problem, history, last)
        history = History._make(
            field[:count] if isinstance(field, np.ndarray) else field for field in history
        )
        if is_unbounded:
            return history, None
        profile = _Profile(problem, point, max(abs(point.fun), history.fun[0] - point.fun), minimize)
        classification = profile.classify(abs(point.x) > min_large_magnitude)
    return history, classification or (None if point is last else PointClassification(PointKind.CANCELLATION))


def _find_last_reliable_iterate(
    problem: Problem, history: History, last: BoundedCost
) -> tuple[int, BoundedCost]:
    """The iterate with the least upper bound on its cost, if its error is far below that of `last`.

    Also return the number of records up to and including it.
    """
    count = len(history.k)
    if not _MIN_ERROR_GROWTH * EPSILON * abs(last.fun) < last.error < math.inf:
        return count, last
    best_count, best = count, last
    distance = 1
    while (index := count - 1 - distance) >= 0 and history.fun[index] < best.upper_bound:
        point = bound_cost_error(problem, history.x[index].copy(), float(history.fun[index]))
        if point and point.upper_bound < best.upper_bound:
            best_count, best = index + 1, point
        distance += 1 + distance // 16
    return (best_count, best) if _MIN_ERROR_GROWTH * best.error < last.error else (count, last)


@dataclasses.dataclass(frozen=True)
class _Profile:
    """The least cost as a function of the magnitude of one entry of x."""

    problem: Problem
    point: BoundedCost
    cost_scale: float
    minimize: InnerSolver

    def classify(self, is_large: np.ndarray) -> PointClassification | None:
        problem, x = self.problem, self.point.x
        if not is_large.any():
            return None
        gradient_flop_count = problem.get_gradient_evaluator().requirements.flop_count
        if problem.size * gradient_flop_count + problem.size**3 / 10 > _MAX_NEWTON_STEP_FLOP_COUNT:
            return None
        is_unlimited = np.isinf(np.where(x > 0, problem.upper, problem.lower))
        is_candidate = is_large & is_unlimited
        for index in np.argsort(-abs(x) * is_candidate)[: min(_MAX_CANDIDATE_COUNT, is_candidate.sum())]:
            outward = self._follow_outward(index)
            has_decreased = any(point.is_certainly_below(self.point) for point in outward)
            is_complete = len(outward) == len(_OUTWARD_FACTORS)
            if is_complete and (has_decreased or self._increases_gradually_inward(index, is_candidate)):
                return PointClassification(PointKind.ASYMPTOTE, None, int(index))
            if has_decreased:
                return PointClassification(PointKind.VALLEY, None, int(index))
            is_candidate[index] = is_complete
        return None

    def _follow_outward(self, index: int) -> list[BoundedCost]:
        """The profile at multiples of the entry, for as long as it does not increase."""
        points = [self.point]
        for factor in _OUTWARD_FACTORS:
            lower, upper = self.problem.lower.copy(), self.problem.upper.copy()
            lower[index] = upper[index] = factor * self.point.x[index]
            point = self._solve_subproblem(points[-1].x, lower, upper)
            if point is None or points[-1].is_certainly_below(point):
                break
            points.append(point)
        return points[1:]

    def _increases_gradually_inward(self, index: int, is_candidate: np.ndarray) -> bool:
        """Whether the profile, once it is not constant, increases like a negative power of the entry.

        Along a valley of minima it is constant, or increases abruptly. All the large entries are limited,
        since a symmetry could otherwise transfer the magnitude to another, as between tensor factors.
        """
        problem, point = self.problem, self.point
        limit = abs(point.x[index])
        is_limited = is_candidate & (abs(point.x) <= limit)
        increases: list[float] = []
        while len(increases) < 3:
            limit *= _INWARD_FACTOR
            if limit < min(1.0, abs(problem.start[index]) or 1.0):
                return False
            limits = np.where(is_limited, limit, math.inf)
            lower, upper = (np.clip(sign * limits, problem.lower, problem.upper) for sign in (-1, 1))
            inner = self._solve_subproblem(point.x, lower, upper)
            if inner is None:
                return False
            if self.point.is_certainly_below(inner):
                increases.append(inner.fun - self.point.fun)
                if increases[0] > _MAX_GRADUAL_INCREASE * self.cost_scale:
                    return False
            else:
                increases.clear()
            point = inner
        first, second, third = increases
        return third - second > 2 * (second - first) > 0

    def _solve_subproblem(self, x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> BoundedCost | None:
        """None if the cost or its error bound is not finite."""
        start = np.clip(x, lower, upper)
        fun, gradient = self.problem.compute_value_and_gradient(start)
        if not math.isfinite(fun + gradient @ gradient):
            return None
        progress = self.minimize(self.problem.copy_with_bounds(lower, upper).copy_with_start(start))
        point = bound_cost_error(self.problem, progress.last_x, progress.fun)
        if point is None or not math.isfinite(point.upper_bound):
            return None
        tolerance = _INNER_TOLERANCE * abs(point.fun) + EPSILON**2 * self.cost_scale
        return point._replace(error=point.error + tolerance)
