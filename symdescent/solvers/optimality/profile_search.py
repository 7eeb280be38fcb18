"""Follows a curved valley by profiling: fix one entry at a multiple of itself, and minimise over the others.

Far along a valley with no minimum, the cost is constant within round-off. The evidence lies towards zero,
where the profile cost increases gradually. Along a valley of minima it is constant, or increases abruptly.
"""

import enum
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from symdescent.solvers.core.constants import EPSILON, TINY
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.progress import Progress
from symdescent.solvers.core.status import Status
from symdescent.solvers.optimality.classification import PointClassification, PointKind
from symdescent.solvers.optimality.curvature import MIN_EIGENVALUE
from symdescent.solvers.optimality.local_model import LocalModel

# (problem, Hessian diagonal for L-BFGS or None for Newton's method, maximum step count) -> final progress
type SubproblemSolver = Callable[[Problem, np.ndarray | None, int], Progress]

_MAX_PROFILED_PARAMETER_COUNT, _MAX_PROFILE_POINT_COUNT = 8, 60
_MAX_DENSE_NEWTON_SIZE = 400  # parameters; larger subproblems use L-BFGS
_MAX_INNER_STEP_COUNT = 200  # of one subproblem
_FLOP_BUDGET, _EXTENDED_FLOP_BUDGET = 5e6, 1e9  # in addition to a quarter of the run's steps
_STEP_OVERHEAD_FLOP_COUNT = 10_000

_MIN_COUPLING_RATIO = 100  # in a valley, an entry moves this much further with the others than alone
_LARGE_PARAMETER_RATIO = 100  # to the start, or of a term to √cost at 0: a sign of divergence
_MIN_RELATIVE_SCORE = 0.1  # an entry that is not large is profiled only if its score is near the best
_SHRINKAGE_RATIO = 0.7  # a symmetry leaves a term's magnitude unchanged, so a smaller ratio excludes one
_DIFFERENCE_STEP = 1e-4  # relative step of the finite-difference curvature

# Differences of the profile cost, in units of its round-off error.
_DECREASE_THRESHOLD = -4.0
_CONSTANT_THRESHOLD = 30.0  # allows for an inexact subproblem solution
_GRADUAL_INCREASE_THRESHOLD = 1e5
_MAX_ROUNDOFF_GROWTH = 4  # from one profile point to the next

_MIN_INCREASE_COUNT = 3  # consecutive increases: a single one may be an inexact subproblem solution
_CONSTANT_INWARD_RATIO = 8  # a profile that is constant while the entry shrinks this much is a symmetry
_CONSTANT_OUTWARD_RATIO = 6  # a profile that is constant while the entry grows this much has its limit

# Steps in the logarithm of the profiled entry.
_INITIAL_LOG_STEP, _MIN_LOG_STEP = 0.3, 0.01
_MAX_INWARD_LOG_STEP, _MAX_OUTWARD_LOG_STEP = -3.0, 0.7
_PROPORTIONAL_ELASTICITY = 0.5  # an entry with a larger elasticity is predicted to grow proportionally


class _ProfileShape(enum.Enum):
    """How the profile cost changes towards zero."""

    CONSTANT = enum.auto()
    CONSTANT_THEN_STEEP = enum.auto()
    DECREASING = enum.auto()
    GRADUALLY_INCREASING = enum.auto()
    STEEP = enum.auto()


class ProfilePoint(NamedTuple):
    """The solution of one subproblem."""

    x: np.ndarray
    fun: float
    cost_roundoff: float
    tangent: np.ndarray  # of the valley, for a unit change in the profiled entry
    is_converged: bool = True

    def compute_cost_gap_in_roundoff_units(self, other: ProfilePoint) -> float:
        """The cost minus that of `other`, in units of the larger round-off error."""
        return (self.fun - other.fun) / (max(self.cost_roundoff, other.cost_roundoff) + TINY)


class ProfileSearch:
    """The profiles through one point, which share a budget of steps."""

    def __init__(
        self, model: LocalModel, minimize_subproblem: SubproblemSolver, use_extended_budget: bool = False
    ) -> None:
        self._model = model
        self._minimize_subproblem = minimize_subproblem
        self._is_dense = model.curvature.has_all_eigenvectors and len(model.x) <= _MAX_DENSE_NEWTON_SIZE
        self._lower, self._upper = model.problem.lower.copy(), model.problem.upper.copy()
        # A term that far exceeds the cost at 0 must be cancelled by another term.
        _, cost_at_zero, _ = model.clip_and_evaluate(0 * model.x)
        self._cancellation_threshold = _LARGE_PARAMETER_RATIO * abs(cost_at_zero) ** 0.5
        has_grown = abs(model.x) > _LARGE_PARAMETER_RATIO * abs(model.problem.start).max(initial=1)
        is_cancelled = model.curvature.sqrt_diagonal * abs(model.x) > self._cancellation_threshold
        self._is_large = has_grown | is_cancelled
        dense_size = len(model.x) if self._is_dense else 1
        step_flop_count = (
            dense_size * model.gradient_flop_count + dense_size**3 // 10 + _STEP_OVERHEAD_FLOP_COUNT
        )
        flop_budget = _EXTENDED_FLOP_BUDGET if use_extended_budget or self._is_large.any() else _FLOP_BUDGET
        self._remaining_step_count = model.step_count // 4 + int(flop_budget / step_flop_count)

    def find_decrease_or_asymptote(self) -> PointClassification | None:
        """Profile the largest weakly determined entries, until one shows a lower cost or an asymptote."""
        model = self._model
        sqrt_diagonal = model.curvature.sqrt_diagonal
        is_profiled = np.zeros(len(model.x), bool)
        # A square root of the inverse Hessian on the weak subspace, with one row for each direction.
        covariance_factor = np.array([
            direction / math.sqrt(max(abs(model.compute_directional_curvature(direction)), MIN_EIGENVALUE))
            for direction in model.curvature.weak_directions
        ])  # fmt: skip
        for _ in range(_MAX_PROFILED_PARAMETER_COUNT):
            coupling = np.sqrt((covariance_factor * covariance_factor).sum(axis=0)) * sqrt_diagonal
            self._is_large &= coupling >= _MIN_COUPLING_RATIO
            is_excluded = is_profiled | (coupling < _MIN_COUPLING_RATIO)
            scores = np.where(is_excluded, 0.0, coupling) * sqrt_diagonal * abs(model.x)
            if not scores.max() > 0 or self._remaining_step_count < _MAX_INNER_STEP_COUNT / 4:
                return None
            is_candidate = scores > np.where(self._is_large, 0, _MIN_RELATIVE_SCORE * scores.max())
            index = int(np.argmax(abs(model.x) * is_candidate))
            is_profiled[index] = True
            weights = covariance_factor[:, index] / np.linalg.norm(covariance_factor[:, index])
            direction = weights @ covariance_factor
            shape, inner_point = self._profile_towards_zero(direction, index)
            if shape is _ProfileShape.DECREASING:
                return PointClassification(PointKind.NONSTATIONARY, inner_point.x)
            if shape is not _ProfileShape.CONSTANT and self._has_cancelled_term_shrunk(inner_point.x, index):
                return PointClassification(PointKind.ASYMPTOTE, None, index)
            if shape in (_ProfileShape.CONSTANT, _ProfileShape.CONSTANT_THEN_STEEP):
                # A symmetry would mask other valleys if its entry remained free.
                self._lower[index] = self._upper[index] = model.x[index]
                covariance_factor = covariance_factor - np.outer(weights, direction)
            elif classification := self._profile_towards_infinity(direction, index, shape):
                return classification
        return None

    def is_redundant_direction(self, direction: np.ndarray) -> bool:
        """Whether the largest entry of `direction` can shrink with no increase in cost and no divergence."""
        max_magnitude = 2 * self._model.magnitudes.max()
        self._lower = np.maximum(self._lower, -max_magnitude)
        self._upper = np.minimum(self._upper, max_magnitude)
        index = int(np.argmax(abs(direction) * self._model.find_dominant_entries(direction)))
        shape, _ = self._profile_towards_zero(direction, index)
        return shape in (_ProfileShape.CONSTANT, _ProfileShape.DECREASING)

    def _profile_towards_zero(self, direction: np.ndarray, index: int) -> tuple[_ProfileShape, ProfilePoint]:
        """Return the shape, and the last point whose cost did not exceed that of x."""
        model, problem = self._model, self._model.problem
        target_magnitude = min(
            abs(model.x[index]) / _CONSTANT_INWARD_RATIO, 1.0, abs(problem.start).max() or 1.0
        )
        # Near a zero cost, the round-off error is far below the accuracy of a subproblem's solution.
        total_decrease = abs(problem.compute_value_and_gradient(problem.start)[0] - model.fun)
        scaled_norm = (model.curvature.sqrt_diagonal * abs(model.x)).max()
        roundoff = max(model.cost_roundoff, EPSILON * np.fmin(total_decrease, scaled_norm**2))
        start = ProfilePoint(model.x, model.fun, roundoff, direction / direction[index])
        if self._is_cost_independent_of_entry(start, index, float(target_magnitude)):
            return _ProfileShape.CONSTANT, start
        last_constant = previous = start
        increase_count = 0
        for point in self._generate_profile_points(start, index, _MAX_INWARD_LOG_STEP):
            excess = point.compute_cost_gap_in_roundoff_units(start)
            if excess < _DECREASE_THRESHOLD:
                return _ProfileShape.DECREASING, point
            if excess <= _CONSTANT_THRESHOLD:
                last_constant, increase_count = point, 0
                if abs(point.x[index]) <= target_magnitude:
                    return _ProfileShape.CONSTANT, last_constant
            elif not point.compute_cost_gap_in_roundoff_units(previous) <= _GRADUAL_INCREASE_THRESHOLD:
                if last_constant is not start and point.is_converged:
                    return _ProfileShape.CONSTANT_THEN_STEEP, last_constant
                break
            else:
                increase_count = increase_count + point.is_converged if point.fun > previous.fun else 0
                if increase_count == _MIN_INCREASE_COUNT:
                    return _ProfileShape.GRADUALLY_INCREASING, last_constant
            previous = point
        return _ProfileShape.STEEP, last_constant

    def _is_cost_independent_of_entry(self, start: ProfilePoint, index: int, magnitude: float) -> bool:
        """Whether the entry alone can shrink to `magnitude`, as the weight of a unit with no output can."""
        x = start.x.copy()
        x[index] = math.copysign(magnitude, x[index])
        x, fun, _ = self._model.clip_and_evaluate(x)
        return abs(x[index]) <= magnitude and abs(fun - start.fun) <= start.cost_roundoff

    def _profile_towards_infinity(
        self, direction: np.ndarray, index: int, inward_shape: _ProfileShape
    ) -> PointClassification | None:
        """The profile cost increases towards zero, so it has a minimum only if it also increases outwards."""
        model = self._model
        start = best = ProfilePoint(model.x, model.fun, model.cost_roundoff, direction / direction[index])
        if not model.has_no_bound_in_direction(np.eye(1, len(model.x), index)[0] * model.x):
            return None
        for point in self._generate_profile_points(start, index, _MAX_OUTWARD_LOG_STEP):
            excess = point.compute_cost_gap_in_roundoff_units(best)
            if excess < _DECREASE_THRESHOLD:
                best = point
            elif not excess <= _CONSTANT_THRESHOLD:
                break
            elif point.x[index] / best.x[index] > _CONSTANT_OUTWARD_RATIO:
                if inward_shape is _ProfileShape.GRADUALLY_INCREASING or best is not start:
                    return PointClassification(PointKind.ASYMPTOTE, None, index)
                return None
        return None if best is start else PointClassification(PointKind.NONSTATIONARY, best.x)

    def _has_cancelled_term_shrunk(self, inner_x: np.ndarray, index: int) -> bool:
        """Large cancelling terms defeat the subproblem solver, but a symmetry would not shrink them."""
        magnitude = self._scale_entry_by_sqrt_curvature(inner_x, index)
        return (
            self._cancellation_threshold
            < magnitude
            < _SHRINKAGE_RATIO * self._scale_entry_by_sqrt_curvature(self._model.x, index)
        )

    def _scale_entry_by_sqrt_curvature(self, x: np.ndarray, index: int) -> float:
        """|x[index]| times the square root of the curvature along that axis."""
        perturbed_x = x * (1 + _DIFFERENCE_STEP * (np.arange(len(x)) == index))
        _, _, perturbed_gradient = self._model.clip_and_evaluate(perturbed_x)
        _, _, gradient = self._model.clip_and_evaluate(x)
        return abs(1 / _DIFFERENCE_STEP * x[index] * (perturbed_gradient[index] - gradient[index])) ** 0.5

    def _generate_profile_points(
        self, point: ProfilePoint, index: int, max_log_step: float
    ) -> Iterator[ProfilePoint]:
        """Multiply the entry by at most exp(`max_log_step`) a step. Steep increases need a short step."""
        log_step = math.copysign(_INITIAL_LOG_STEP, max_log_step)
        for _ in range(_MAX_PROFILE_POINT_COUNT):
            if self._remaining_step_count <= 0:
                return
            trial = self._compute_profile_point(point, index, math.exp(log_step))
            max_excess = _GRADUAL_INCREASE_THRESHOLD if trial.is_converged else _CONSTANT_THRESHOLD
            if abs(log_step) < _MIN_LOG_STEP or trial.compute_cost_gap_in_roundoff_units(point) <= max_excess:
                point = trial
                yield point
                log_step = min(2 * log_step, max_log_step, key=abs)
            else:
                log_step /= 4

    def _compute_profile_point(self, previous: ProfilePoint, index: int, factor: float) -> ProfilePoint:
        model = self._model
        # Without this limit a symmetry could transfer magnitude to another entry, as between tensor factors.
        is_limited = self._is_large & self._is_large[index] & (abs(model.x) <= abs(model.x[index]))
        max_magnitudes = np.where(is_limited, abs(factor * previous.x[index]), math.inf)
        lower = np.clip(-max_magnitudes, self._lower, self._upper)
        upper = np.clip(max_magnitudes, self._lower, self._upper)
        # The predictor is linear in the profiled entry for proportional entries, else in its reciprocal.
        elasticities = previous.tangent * previous.x[index] / previous.x
        tangent_factors = np.where(elasticities > _PROPORTIONAL_ELASTICITY, 1.0, 1 / factor)
        predicted_x = previous.x + (factor - 1) * previous.x[index] * tangent_factors * previous.tangent
        x, fun, gradient = model.clip_and_evaluate(np.clip(predicted_x, lower, upper))
        if x[index] == previous.x[index] or not math.isfinite(fun + (gradient * gradient).sum()):
            return ProfilePoint(x, math.inf, previous.cost_roundoff, previous.tangent, is_converged=False)
        lower[index] = upper[index] = x[index]
        progress = self._minimize_subproblem(
            model.problem.copy_with_bounds(lower, upper).copy_with_start(x),
            None if self._is_dense else model.scale**-2,
            min(self._remaining_step_count, _MAX_INNER_STEP_COUNT),
        )
        self._remaining_step_count -= progress.nit + 1
        x = progress.last_x
        roundoff = model.cost_roundoff + model.estimate_cost_error_from_rounding_x(x)
        return ProfilePoint(
            x,
            progress.fun,
            min(roundoff, _MAX_ROUNDOFF_GROWTH * previous.cost_roundoff),
            tangent=(x - previous.x) / (x[index] - previous.x[index]) * tangent_factors,
            is_converged=progress.status in (Status.CONVERGED, Status.STALLED),
        )
