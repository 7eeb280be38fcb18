"""Classifies a point where the quadratic model is inconclusive, by evaluating the cost along rays from it."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import sympy as sp
lazy from scipy.optimize import nnls

from symdescent.analysis.least_squares import find_sum_of_squares, is_quadratic
from symdescent.ir.index_form import IndexForm
from symdescent.ir.primitives import PRIMITIVES
from symdescent.runtime.evaluation import Evaluation
from symdescent.solvers.core.bounds import is_bound_active
from symdescent.solvers.core.constants import UNDERFLOW_THRESHOLD
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.optimality.classification import (
    SIGNIFICANT_ROUNDOFF_COUNT,
    PointClassification,
    PointKind,
)
from symdescent.solvers.optimality.curvature import WEAK_CURVATURE_THRESHOLD
from symdescent.solvers.optimality.local_model import LocalModel, RayOutcome, RayProbe
from symdescent.solvers.optimality.poles import is_on_falling_singularity
from symdescent.solvers.optimality.profile_search import ProfileSearch, SubproblemSolver

_SLOW_RUN_STEP_COUNT = 1000  # after this many steps, a nonzero gradient suggests a valley with no minimum
_BISECTION_COUNT = 64  # more than the bits of a float64 significand

# The number of probe directions of each kind, before `max_probe_count` truncates the sequence.
_WEAK_DIRECTION_COUNT, _WEAK_COMBINATION_COUNT, _STRONG_DIRECTION_COUNT = 25, 6, 8
_RANDOM_DIRECTION_COUNT, _AXIS_COUNT = 2, 16

_MIN_ASYMMETRY_RATIO = 1e3  # an asymptote is constant this many times further than it takes to increase
_MIN_ASYMPTOTE_DISTANCE = 100  # and at least this far, relative to the magnitude of x
_CONSTANT_STEP_FRACTION = 1 / 16  # two steps before the end of a ray, the cost was still constant
_BEYOND_POLE_FACTOR = 1e3  # a step this much longer than one that increased the cost has passed a pole
_NEGLIGIBLE_ENTRY_RATIO = 1e-12  # an entry this small beside the largest scaled entry is 0 with round-off

_HULL_TOLERANCE = 1e-7  # the distance of 0 from the normalised hull: about √EPSILON, the accuracy of NNLS
_MAX_GRADIENT_SAMPLE_COUNT = 300
_SAMPLE_RADIUS = 8  # in units of the tolerance on x
_SAMPLE_PERTURBATION = 1e-3  # moves a sample off the nonsmooth set

_VALLEY_STEP_LENGTHS = 1e-4, -1e-4, 1e-2, -1e-2  # relative: long enough to show a quartic term
_VALLEY_DIRECTION_COUNT, _VALLEY_CORRECTION_COUNT = 4, 4
_LONG_RELATIVE_STEP = 1e-4  # a longer Newton step is significant even if the cost does not change
_GRADIENT_REDUCTION_FACTOR = 0.1  # of the directional derivative, which confirms such a step

_PLATEAU_RADIUS = 1e-3  # relative: the neighbourhood in which a parameter must have no effect
_PLATEAU_SEARCH_EXPONENTS = -4, 8  # its effect is then sought at radii between these powers of 10
_MAX_PLATEAU_RADIUS_COUNT, _MAX_PLATEAU_ENTRY_COUNT = 25, 4


def classify_point_by_probing(
    problem: Problem,
    x: np.ndarray,
    relative_tolerance: float,
    evaluation: Evaluation,
    step_count: int,
    minimize_subproblem: SubproblemSolver,
) -> PointClassification:
    """`evaluation` is at x, with the Hessian if that is affordable. The run took `step_count` steps."""
    is_active = is_bound_active(x, evaluation.gradient, problem.lower, problem.upper)
    if is_active.all():
        return PointClassification(PointKind.MINIMUM)
    with np.errstate(all="ignore"):
        model = LocalModel(problem, x, relative_tolerance, evaluation, ~is_active, step_count)
        if is_on_falling_singularity(model, evaluation.gradient):
            return PointClassification(PointKind.POLE)
        classification = _classify_along_rays(model, minimize_subproblem)
        if classification.kind is PointKind.MINIMUM and model.curvature.is_undecided:
            return PointClassification(PointKind.UNKNOWN_CURVATURE)
        is_inconclusive = classification.kind is PointKind.MINIMUM or (
            classification.kind in (PointKind.NONSTATIONARY, PointKind.SADDLE)
            and step_count >= _SLOW_RUN_STEP_COUNT
        )
        if is_inconclusive and _may_have_curved_valley(model):
            return ProfileSearch(model, minimize_subproblem).find_decrease_or_asymptote() or classification
        return classification


@functools.lru_cache(maxsize=256)
def is_piecewise_in_parameters(form: IndexForm, expr: sp.Basic) -> bool:
    """Whether `expr` is piecewise in the parameters, and so may be exactly constant over a region."""
    nonsmooth_functions = {primitive.function for primitive in PRIMITIVES.values() if primitive.is_nonsmooth}
    return any(
        (node.func is sp.Piecewise or node.func in nonsmooth_functions) and form.depends_on_parameters(node)
        for node in sp.preorder_traversal(expr)
    )


def _is_cost_analytic(model: LocalModel) -> bool:
    form = model.problem.kernel.form
    return not is_piecewise_in_parameters(form, form.expr)


def _make_unit_vector(size: int, index: int) -> np.ndarray:
    return np.eye(1, size, index)[0]


def _classify_along_rays(model: LocalModel, minimize_subproblem: SubproblemSolver) -> PointClassification:
    scaled_gradient = model.gradient * model.scale
    steepest_descent = -scaled_gradient / (abs(scaled_gradient).max() or 1.0) * model.scale
    has_small_gradient = model.is_differentiable and not model.is_decrease_predicted(steepest_descent)
    is_stationary = has_small_gradient and not model.is_decrease_predicted(
        model.curvature.newton_steps[-1], at_line_minimum=True
    )
    asymptote = None
    for direction in itertools.islice(
        _generate_probe_directions(model, steepest_descent), model.max_probe_count
    ):
        direction = model.scale_to_shortest_descent_probe(direction)
        second_derivative = model.compute_directional_curvature(direction)
        forward = model.probe_ray(direction, second_derivative)
        if forward.has_decreased:
            return _classify_nonminimum_from_probe(model, forward, is_stationary)
        backward = model.probe_ray(-direction, second_derivative)
        if backward.has_decreased:
            return _classify_nonminimum_from_probe(model, backward, is_stationary)
        if forward.outcome is RayOutcome.UNDEFINED and (direction * model.gradient).any():
            return PointClassification(PointKind.DOMAIN_BOUNDARY)
        if asymptote is None and _is_asymptote(model, direction, forward, backward, minimize_subproblem):
            diverging_index = int(np.argmax(abs(direction) / model.magnitudes))
            asymptote = PointClassification(PointKind.ASYMPTOTE, None, diverging_index)
    if asymptote:
        return asymptote
    if not has_small_gradient:
        return _classify_by_gradient_sampling(model)
    return (
        _probe_curved_valley(model)
        or _detect_gradient_masked_by_roundoff(model)
        or _detect_plateau(model)
        or PointClassification(PointKind.MINIMUM)
    )


def _classify_nonminimum_from_probe(
    model: LocalModel, probe: RayProbe, is_stationary: bool
) -> PointClassification:
    if is_stationary and not model.is_decrease_explained_by_gradient(probe.best_point):
        return PointClassification(PointKind.SADDLE, probe.best_point)
    is_unbounded = probe.outcome is RayOutcome.UNBOUNDED or (
        probe.outcome is RayOutcome.DECREASES_TO_LIMIT and _is_cost_analytic(model)
    )
    kind = PointKind.UNBOUNDED if is_unbounded else PointKind.NONSTATIONARY
    return PointClassification(kind, probe.best_point)


def _generate_probe_directions(model: LocalModel, steepest_descent: np.ndarray) -> Iterator[np.ndarray]:
    """Yield distinct directions, those most likely to decrease the cost first."""
    curvature, size = model.curvature, len(model.x)
    outward_directions = [model.x * model.free_mask, (model.x - model.problem.start) * model.free_mask]
    weak_combinations = []
    if len(curvature.weak_directions) > 1 and curvature.has_all_eigenvectors:
        weak_basis = np.array(curvature.weak_directions)
        squared_scale = np.where(model.free_mask, model.scale, 1.0) ** 2
        outward_directions += [
            weak_basis @ (direction / squared_scale) @ weak_basis for direction in outward_directions
        ]
        coefficients = model.rng.standard_normal((_WEAK_COMBINATION_COUNT, len(weak_basis)))
        weak_combinations = list(coefficients @ weak_basis)
    # A single diverging entry has a small curvature for its magnitude.
    axes = (
        _make_unit_vector(size, index)
        for index in np.argsort(curvature.sqrt_diagonal * model.magnitudes)
        if model.free_mask[index]
    )
    candidates = itertools.chain(
        curvature.newton_steps,
        curvature.weak_directions[:1],
        itertools.islice(axes, 1),
        outward_directions,
        [steepest_descent],
        weak_combinations,
        curvature.weak_directions[1:_WEAK_DIRECTION_COUNT],
        (model.scale * model.rng.standard_normal(size) for _ in range(_RANDOM_DIRECTION_COUNT)),
        itertools.islice(axes, _AXIS_COUNT),
        curvature.strong_directions[:_STRONG_DIRECTION_COUNT],
    )
    seen_keys: set[bytes] = set()
    for direction in candidates:
        if direction.any() and np.isfinite(direction).all():
            normalized = direction / direction[np.argmax(abs(direction))] + 0.0  # the sum turns -0.0 into 0.0
            key = normalized.astype(np.float32).tobytes()
            if key not in seen_keys:
                seen_keys.add(key)
                yield direction


def _is_asymptote(
    model: LocalModel,
    direction: np.ndarray,
    forward: RayProbe,
    backward: RayProbe,
    minimize_subproblem: SubproblemSolver,
) -> bool:
    """Whether the cost is constant one way and increases the other way, without attaining its infimum."""
    if forward.step_length < backward.step_length:
        direction, forward, backward = -direction, backward, forward
    if (
        backward.outcome is not RayOutcome.INCREASES
        or forward.step_length < _MIN_ASYMMETRY_RATIO * backward.step_length
        or forward.step_length * model.compute_relative_max_norm(direction) < _MIN_ASYMPTOTE_DISTANCE
        or not model.has_no_bound_in_direction(direction)
    ):
        return False
    if _is_cost_analytic(model):
        # If it were constant on a half-line it would be constant on the line, except for round-off and poles.
        if not _has_finite_cost_increase(model, -backward.step_length * direction):
            return False
        return not _is_increase_from_pole_or_redundancy(
            model, direction, backward.step_length, minimize_subproblem
        )
    # Bisect for the last nonzero derivative. It underflows on an asymptote, but not at an attained minimum.
    varying_length = -backward.step_length
    constant_length = _CONSTANT_STEP_FRACTION * forward.step_length
    last_derivative = math.inf
    is_dominant = model.find_dominant_entries(direction)
    for _ in range(_BISECTION_COUNT):
        midpoint = (varying_length + constant_length) / 2
        _, _, gradient = model.clip_and_evaluate(model.x + midpoint * direction)
        if derivative := abs(gradient[is_dominant]).max():
            varying_length, last_derivative = midpoint, derivative
        else:
            constant_length = midpoint
    return last_derivative < UNDERFLOW_THRESHOLD


def _has_finite_cost_increase(model: LocalModel, step: np.ndarray) -> bool:
    """False for a·exp(x) where a is 0 within round-off: that cost is constant until it is NaN."""
    scaled_entries = model.curvature.sqrt_diagonal * abs(model.x)
    is_significant = scaled_entries >= _NEGLIGIBLE_ENTRY_RATIO * scaled_entries.max()
    is_significant |= model.find_dominant_entries(step)
    max_fun = model.fun + model.cost_tolerance
    origin, fun, _ = model.clip_and_evaluate(model.x * is_significant)
    if fun <= max_fun:
        step = step * is_significant
    else:
        origin = model.x
    constant_length, undefined_length, step_length = 0.0, 1.0, 1.0
    for _ in range(_BISECTION_COUNT):
        _, fun, _ = model.clip_and_evaluate(origin + step_length * step)
        if fun > max_fun:
            return True
        if math.isnan(fun):
            undefined_length = step_length
        else:
            constant_length = step_length
        step_length = (constant_length + undefined_length) / 2
    return False


def _is_increase_from_pole_or_redundancy(
    model: LocalModel, direction: np.ndarray, step_length: float, minimize_subproblem: SubproblemSolver
) -> bool:
    """Whether the increase at `-step_length` is due to a pole, or to a term that an exact fit does not need.

    A ratio is constant along the ray that scales its numerator and denominator, but a probe narrowly misses
    their common zero.
    """
    point, fun, _ = model.clip_and_evaluate(model.x - _BEYOND_POLE_FACTOR * step_length * direction)
    roundoff = model.cost_roundoff + model.estimate_cost_error_from_rounding_x(point)
    is_constant_beyond = fun <= model.fun + SIGNIFICANT_ROUNDOFF_COUNT * roundoff
    if not (is_constant_beyond or _is_zero_residual_fit(model)):
        return False
    search = ProfileSearch(model, minimize_subproblem, use_extended_budget=True)
    return search.is_redundant_direction(direction)


def _is_zero_residual_fit(model: LocalModel) -> bool:
    return model.is_cost_negligible and find_sum_of_squares(model.problem.kernel.form) is not None


def _may_have_curved_valley(model: LocalModel) -> bool:
    """Whether x may lie in a valley that no ray follows, as where an exponential is fitted to a line."""
    return (
        model.curvature.min_curvature < WEAK_CURVATURE_THRESHOLD
        and _is_cost_analytic(model)
        and not is_quadratic(model.problem.kernel.form)
    )


def _classify_by_gradient_sampling(model: LocalModel) -> PointClassification:
    """Gradient sampling (Burke, Lewis and Overton, 2005): at a minimum, nearby gradients enclose 0."""
    units, size = model.x_tolerance * model.free_mask, len(model.x)
    gradients = [model.gradient * units] if model.is_differentiable else []
    direction = model.rng.standard_normal(size)
    for _ in range(min(20 + 10 * size, 10 * model.max_probe_count, _MAX_GRADIENT_SAMPLE_COUNT)):
        if gradients:
            vertices = np.array(gradients).T
            vertices = vertices / (abs(vertices).max() or 1.0)
            system = np.vstack([vertices, np.ones(len(gradients))])  # the last row makes the weights sum to 1
            direction = -vertices @ nnls(system, _make_unit_vector(size + 1, size))[0]
            if abs(direction).max() <= _HULL_TOLERANCE:
                return PointClassification(PointKind.NONSMOOTH_MINIMUM)
        probe = model.probe_ray(model.scale_to_shortest_descent_probe(direction * units))
        if probe.has_decreased:
            return PointClassification(PointKind.NONSTATIONARY, probe.best_point)
        offset = direction / abs(direction).max() + _SAMPLE_PERTURBATION * model.rng.standard_normal(size)
        _, fun, gradient = model.clip_and_evaluate(model.x + _SAMPLE_RADIUS * units * offset)
        if not (math.isfinite(fun) and np.isfinite(gradient[model.free_mask]).all()):
            return PointClassification(PointKind.DOMAIN_BOUNDARY)
        gradients.append(np.where(model.free_mask, gradient, 0.0) * units)
    return PointClassification(PointKind.NONSTATIONARY)


def _probe_curved_valley(model: LocalModel) -> PointClassification | None:
    """Predictor-corrector steps: along a weak direction, then Newton corrections along the strong ones."""
    if not model.curvature.strong_directions:
        return None
    strong_basis = np.array(model.curvature.strong_directions)
    curvatures = np.array([model.compute_directional_curvature(direction) for direction in strong_basis])
    direction_count = min(_VALLEY_DIRECTION_COUNT, model.max_probe_count // 10)
    for direction in model.curvature.weak_directions[:direction_count]:
        for step_length in _VALLEY_STEP_LENGTHS:
            point = model.x + step_length * direction / model.compute_relative_max_norm(direction)
            for _ in range(_VALLEY_CORRECTION_COUNT):
                point, fun, gradient = model.clip_and_evaluate(point)
                if fun < model.fun - model.cost_tolerance:
                    kind = (
                        PointKind.NONSTATIONARY
                        if model.is_decrease_explained_by_gradient(point)
                        else PointKind.SADDLE
                    )
                    return PointClassification(kind, point)
                point = point - (strong_basis @ gradient / curvatures) @ strong_basis
    return None


def _detect_gradient_masked_by_roundoff(model: LocalModel) -> PointClassification | None:
    """Detect a long Newton step that zeroes the gradient, while a large constant masks its decrease."""
    step = model.curvature.newton_steps[-1]
    if not np.any(abs(step) > _LONG_RELATIVE_STEP * model.magnitudes + model.x_tolerance):
        return None
    point, _, gradient = model.clip_and_evaluate(model.x + step)
    if abs((gradient * step).sum()) < -_GRADIENT_REDUCTION_FACTOR * (model.gradient * step).sum():
        return PointClassification(PointKind.NONSTATIONARY, point)
    return None


def _detect_plateau(model: LocalModel) -> PointClassification | None:
    """Detect an entry that affects the cost elsewhere but not near x, such as a peak far from the data."""
    size, magnitudes = len(model.x), model.magnitudes
    model_changes = abs(model.gradient) * magnitudes + (model.curvature.sqrt_diagonal * magnitudes) ** 2
    is_flat = model.free_mask & (model_changes <= model.cost_roundoff)
    if not is_flat.any() or not _is_cost_analytic(model):
        return None

    def find_entries_affecting_cost(center: np.ndarray | float, radius: np.ndarray | float) -> np.ndarray:
        offset = abs(radius * model.rng.standard_normal(size))
        _, _, gradient_above = model.clip_and_evaluate(center + offset)
        _, _, gradient_below = model.clip_and_evaluate(center - offset)
        changes = np.fmax(abs(gradient_above), abs(gradient_below)) * magnitudes
        return changes > model.cost_roundoff + UNDERFLOW_THRESHOLD

    is_flat &= ~find_entries_affecting_cost(model.x, _PLATEAU_RADIUS * magnitudes)
    if is_flat.any() and not (is_flat == model.free_mask).all():
        if _is_zero_residual_fit(model):
            return None
        radius_count = min(_MAX_PLATEAU_RADIUS_COUNT, model.max_probe_count // 2)
        radii = np.logspace(*_PLATEAU_SEARCH_EXPONENTS, radius_count)
        is_flat &= np.any([find_entries_affecting_cost(0.0, radius) for radius in radii], axis=0)
    for index in np.flatnonzero(is_flat)[:_MAX_PLATEAU_ENTRY_COUNT]:
        direction = model.scale_to_shortest_descent_probe(_make_unit_vector(size, index))
        if RayOutcome.CONSTANT in (model.probe_ray(direction).outcome, model.probe_ray(-direction).outcome):
            return PointClassification(PointKind.PLATEAU, None, int(index))
    return None
