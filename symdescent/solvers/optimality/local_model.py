"""The quadratic model at a candidate minimum, the round-off errors of x and the cost, and ray probes."""

import enum
import math
from typing import NamedTuple

import numpy as np

from symdescent.runtime.evaluation import Evaluation
from symdescent.solvers.core.constants import EPSILON, TINY
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.optimality import curvature
from symdescent.solvers.optimality.classification import SIGNIFICANT_ROUNDOFF_COUNT

_STEP_GROWTH_FACTOR = 4.0  # ratio of consecutive step lengths along a ray
_MAX_RELATIVE_DISTANCE = 1e6  # a ray of constant cost ends here, relative to the magnitude of x
_DECREASING_RAY_EXTENSION = 1e12  # a ray that has decreased the cost continues this many times further
_MAX_SKIPPED_RELATIVE_DISTANCE = 1e-3  # the model is trusted to skip steps up to this fraction of x
_SKIPPED_LINEAR_ROUNDOFFS = 8  # steps are skipped while the linear term is below this many round-offs...
_SKIPPED_QUADRATIC_FACTOR = 3.5  # ...and the quadratic term is below 3.5²/2 ≈ 6 round-offs
_MAX_RELATIVE_RAY_ROUNDOFF = 1e-6  # after a decrease, a larger relative change is never round-off
_PROBE_TOLERANCE_MULTIPLE = 8  # the shortest probe, in units of the tolerance on x
_DOMINANT_ENTRY_RATIO = 1e-3  # smaller relative components of a direction are contamination
_FIRST_ORDER_FRACTION = 0.5  # of a decrease, which the gradient must explain for it to be first order

_PROBE_FLOP_BUDGET = 2e8  # about 20 ms
_PROBE_OVERHEAD_FLOP_COUNT = 500_000  # the Python overhead of one probe
_MIN_PROBE_COUNT, _MAX_PROBE_COUNT = 4, 400
_OVERHEAD_FLOPS_PER_PARAMETER = 50  # NumPy's work around one gradient evaluation

_MAX_RELATIVE_PARAMETER_ROUNDOFF = 1e-10  # limits the round-off that an ill-scaled entry inherits from others
_NEGLIGIBLE_RELATIVE_RESIDUAL = 1e-11  # √cost below this fraction of the scaled norm of x is an exact fit
_START_MAGNITUDE_WEIGHT = 1e-3  # the start supplies that norm where x is 0
_ROUNDOFF_PERTURBATION = 1e-13  # relative: changes the last digits of x, with no second-order effect
_MAX_ROUNDOFF_SAMPLE_COUNT = 6
_MAX_RELATIVE_COST_ROUNDOFF = 1e-7  # a larger measured error is a discontinuity...
_MAX_CANCELLATION_ROUNDOFF = 1e3 * EPSILON  # ...unless terms of the size of the scaled norm² cancel


class RayOutcome(enum.Enum):
    INCREASES = enum.auto()
    CONSTANT = enum.auto()
    UNDEFINED = enum.auto()  # the first step gives NaN
    BLOCKED = enum.auto()  # by a bound
    DECREASES = enum.auto()  # and then increases, or reaches a bound
    DECREASES_TO_LIMIT = enum.auto()
    UNBOUNDED = enum.auto()


class RayProbe(NamedTuple):
    outcome: RayOutcome
    step_length: float
    best_point: np.ndarray

    @property
    def has_decreased(self) -> bool:
        return self.outcome in (RayOutcome.DECREASES, RayOutcome.DECREASES_TO_LIMIT, RayOutcome.UNBOUNDED)


class LocalModel:
    def __init__(
        self,
        problem: Problem,
        x: np.ndarray,
        relative_tolerance: float,
        evaluation: Evaluation,
        free_mask: np.ndarray,
        step_count: int,
    ) -> None:
        self.problem = problem
        self.x = x
        self.fun = float(evaluation.value)
        self.free_mask = free_mask
        self.step_count = step_count
        self.gradient_flop_count = (
            problem.get_gradient_evaluator().requirements.flop_count
            + _OVERHEAD_FLOPS_PER_PARAMETER * problem.size
        )
        self.rng = np.random.default_rng(0)
        is_finite = np.isfinite(evaluation.gradient)
        self.is_differentiable = bool(is_finite[free_mask].all())
        self.gradient = np.where(free_mask & is_finite, evaluation.gradient, 0.0)
        if evaluation.has_hessian:
            self.curvature = curvature.estimate_curvature_from_hessian(
                evaluation.hessian, self.gradient, free_mask
            )
        else:
            self.curvature = curvature.estimate_curvature_from_hvps(
                problem, x, self.gradient, free_mask, self.rng, step_count
            )
        sqrt_diagonal = self.curvature.sqrt_diagonal
        self.scale = curvature.compute_diagonal_scaling(sqrt_diagonal, free_mask)
        affordable_count = _PROBE_FLOP_BUDGET / (self.gradient_flop_count + _PROBE_OVERHEAD_FLOP_COUNT)
        self.max_probe_count = int(np.clip(affordable_count, _MIN_PROBE_COUNT, _MAX_PROBE_COUNT))
        if not (self.curvature.weak_directions or self.curvature.has_all_eigenvectors):
            self.max_probe_count //= 2  # Hessian-vector products have excluded most weak directions

        # An entry at 0 has no magnitude, so its round-off comes from the other entries and from the start.
        self.magnitudes = np.maximum(abs(x), 1.0)
        start_magnitudes = np.minimum(abs(problem.start), 1.0)
        self._scaled_norm = float((sqrt_diagonal * abs(x)).max())
        inherited_magnitudes = np.where(sqrt_diagonal > 0, self._scaled_norm / sqrt_diagonal, 0.0)
        x_roundoff = 4 * EPSILON * np.maximum(inherited_magnitudes, start_magnitudes)
        x_roundoff[(x_roundoff == 0) & (x == 0)] = EPSILON
        self.x_tolerance = relative_tolerance * abs(x) + np.clip(
            x_roundoff, TINY, _MAX_RELATIVE_PARAMETER_ROUNDOFF * self.magnitudes
        )

        self.cost_roundoff = (
            4 * self._measure_cost_roundoff()
            + 16 * EPSILON * abs(self.fun)
            + self.estimate_cost_error_from_rounding_x(x)
        )
        start_norm = _START_MAGNITUDE_WEIGHT * (sqrt_diagonal * start_magnitudes).max()
        negligible_residual = _NEGLIGIBLE_RELATIVE_RESIDUAL * max(self._scaled_norm, start_norm)
        self.is_cost_negligible = abs(self.fun) <= negligible_residual**2
        if self.is_cost_negligible and self.curvature.weak_directions:
            self.cost_roundoff += abs(self.fun)

    @property
    def cost_tolerance(self) -> float:
        """The smallest change of the cost that is significant."""
        return SIGNIFICANT_ROUNDOFF_COUNT * self.cost_roundoff

    def clip_and_evaluate(self, point: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the projection of `point` onto the bounds, with its cost and gradient."""
        point = self.problem.clip_to_bounds(point)
        return point, *self.problem.compute_value_and_gradient(point)

    def compute_relative_max_norm(self, direction: np.ndarray) -> float:
        """The maximum norm, with each entry relative to its magnitude in x."""
        return (abs(direction) / self.magnitudes).max()

    def scale_to_shortest_descent_probe(self, direction: np.ndarray) -> np.ndarray:
        """Return a non-ascent multiple of `direction` that just exceeds the tolerance on x."""
        direction = direction / self.compute_relative_max_norm(direction)
        direction *= _PROBE_TOLERANCE_MULTIPLE / (abs(direction) / self.x_tolerance).max()
        return -direction if (direction * self.gradient).sum() > 0 else direction

    def compute_directional_curvature(self, direction: np.ndarray) -> float:
        return (direction * self.curvature.multiply_hessian(direction)).sum()

    def find_dominant_entries(self, direction: np.ndarray) -> np.ndarray:
        """Return a mask of the entries that `direction` changes significantly."""
        relative_sizes = abs(direction) / self.magnitudes
        return relative_sizes > _DOMINANT_ENTRY_RATIO * relative_sizes.max()

    def has_no_bound_in_direction(self, direction: np.ndarray) -> bool:
        """Whether some dominant entry has no bound along `direction`."""
        bounds = np.where(direction > 0, self.problem.upper, self.problem.lower)
        return bool(np.isinf(bounds)[self.find_dominant_entries(direction)].any())

    def is_decrease_predicted(self, direction: np.ndarray, at_line_minimum: bool = False) -> bool:
        """Whether the model decreases significantly, at the shortest probe or at its minimum on the line."""
        if not (direction.any() and np.isfinite(direction).all()):
            return False
        direction = self.scale_to_shortest_descent_probe(direction)
        decrease_rate = -(direction * self.gradient).sum()
        second_derivative = abs(self.compute_directional_curvature(direction))
        step_length = decrease_rate / second_derivative if at_line_minimum else 1.0
        return bool(decrease_rate > second_derivative and decrease_rate * step_length > self.cost_tolerance)

    def is_decrease_explained_by_gradient(self, point: np.ndarray) -> bool:
        """Whether the gradient explains the decrease from x to `point`, as it does on an asymptote."""
        decrease = self.fun - self.problem.compute_value_and_gradient(point)[0]
        return -(self.gradient * (point - self.x)).sum() > _FIRST_ORDER_FRACTION * decrease

    def probe_ray(self, direction: np.ndarray, second_derivative: float | None = None) -> RayProbe:
        """Take growing steps along `direction` until the cost increases significantly, or the ray ends."""
        if second_derivative is None:
            second_derivative = self.compute_directional_curvature(direction)
        max_step_length = _MAX_RELATIVE_DISTANCE / self.compute_relative_max_norm(direction)
        scaled_square_norm = ((self.curvature.sqrt_diagonal * direction) ** 2).sum()
        is_weak = abs(second_derivative) < curvature.WEAK_CURVATURE_THRESHOLD * scaled_square_norm
        skipped_length = min(
            _SKIPPED_LINEAR_ROUNDOFFS * self.cost_roundoff / abs((direction * self.gradient).sum()),
            _SKIPPED_QUADRATIC_FACTOR * np.sqrt(self.cost_roundoff / abs(second_derivative)),
            _MAX_SKIPPED_RELATIVE_DISTANCE * max_step_length / _MAX_RELATIVE_DISTANCE,
        )
        step_length = skipped_length if skipped_length > 1 else 1.0
        best_point = previous_point = self.x
        best_fun = self.fun
        while step_length < max_step_length * (1 if best_point is self.x else _DECREASING_RAY_EXTENSION):
            unprojected_point = self.x + step_length * direction
            point, fun, gradient = self.clip_and_evaluate(unprojected_point)
            has_decreased = best_point is not self.x
            if np.array_equal(point, previous_point):
                outcome = RayOutcome.DECREASES if has_decreased else RayOutcome.BLOCKED
                return RayProbe(outcome, step_length, best_point)
            if math.isnan(fun) and previous_point is self.x:
                return RayProbe(RayOutcome.UNDEFINED, step_length, best_point)
            if fun == -math.inf:
                return RayProbe(RayOutcome.UNBOUNDED, step_length, best_point if has_decreased else point)
            previous_point = point
            # Along a weak direction, cancelling terms grow with the step, and so does their round-off.
            roundoff = self.cost_roundoff + (
                self.estimate_cost_error_from_rounding_x(point) if is_weak else 0.0
            )
            if has_decreased:
                roundoff = min(roundoff, _MAX_RELATIVE_RAY_ROUNDOFF * abs(best_fun))
            tolerance = SIGNIFICANT_ROUNDOFF_COUNT * roundoff
            if fun < best_fun - roundoff:
                best_point, best_fun = point, fun
            elif not fun <= best_fun + tolerance:
                if has_decreased:
                    return RayProbe(RayOutcome.DECREASES, step_length, best_point)
                is_feasible = np.array_equal(point, unprojected_point)
                outcome = RayOutcome.INCREASES if is_feasible else RayOutcome.BLOCKED
                return RayProbe(outcome, step_length, best_point)
            if best_point is not self.x and (gradient * (point - self.x)).sum() > tolerance:
                return RayProbe(RayOutcome.DECREASES, step_length, best_point)
            step_length *= _STEP_GROWTH_FACTOR if step_length < max_step_length else _STEP_GROWTH_FACTOR**4
        if best_point is self.x:
            outcome = RayOutcome.CONSTANT
        elif not self.has_no_bound_in_direction(direction):
            outcome = RayOutcome.DECREASES
        elif best_point is previous_point:
            outcome = RayOutcome.UNBOUNDED
        else:
            outcome = RayOutcome.DECREASES_TO_LIMIT
        return RayProbe(outcome, step_length, best_point)

    def estimate_cost_error_from_rounding_x(self, point: np.ndarray) -> float:
        """The error that rounding the parameters causes in a cost that resembles a sum of squares."""
        residual_error = 4 * EPSILON * float((self.curvature.sqrt_diagonal * abs(point)).max())
        return residual_error * (residual_error + math.sqrt(abs(self.fun)))

    def _measure_cost_roundoff(self) -> float:
        """The largest error of the trapezoid rule over perturbations so short that only round-off remains."""
        errors = [0.0]
        for _ in range(min(_MAX_ROUNDOFF_SAMPLE_COUNT, self.max_probe_count // 4)):
            perturbation = _ROUNDOFF_PERTURBATION * self.free_mask * self.rng.standard_normal(len(self.x))
            point, fun, gradient = self.clip_and_evaluate(self.x * (1 + perturbation))
            predicted_change = ((gradient + self.gradient) * (point - self.x))[point != self.x].sum() / 2
            errors.append(abs(fun - self.fun - predicted_change))
        max_error = (
            _MAX_RELATIVE_COST_ROUNDOFF * abs(self.fun)
            + _MAX_CANCELLATION_ROUNDOFF * self._scaled_norm * self._scaled_norm
        )
        return max(error for error in errors if error <= max_error)
