"""Classifies the history of a first-order run: divergence, oscillation, or an exit from the cost's domain."""

import math

import numpy as np

from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.solvers.core.method import SolverRun
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.progress import History
from symdescent.solvers.core.status import Status

_RECENT_RECORD_COUNT = 20  # enough that random steps are not monotonic by chance
_MIN_DETERMINISTIC_RECORD_COUNT = 3  # the same for deterministic steps
_DISTANCE_MARGIN = 1e4  # times the tolerance: a secant through noisy records is only a rough estimate
_DIVERGENT_COST_RATIO, _DIVERGENT_STEP_RATIO = 1e6, 1e3  # growth since the start that no oscillation explains
_CYCLE_TOLERANCE = 1e-9  # relative: allows for round-off accumulated over a run
_RELATIVE_ROUNDOFF = 1e-12  # a smaller relative change of x or the cost is no change
_MIN_RELATIVE_PROGRESS = 1e-3  # of the oscillation's amplitude
_OVERFLOW_FACTOR, _MAX_FINITE_COST = 1e100, 1e300  # a cost beyond either is about to overflow
_DOMAIN_SAMPLE_COUNT, _DOMAIN_SAMPLE_RADIUS = 4, 3  # the radius is relative, so samples often change sign


def classify_trajectory(run: SolverRun, is_stochastic: bool) -> Status:
    """Classify a run that has ended or reached `max_iter`. RUNNING leaves the decision to the driver."""
    progress, options = run.progress, run.options
    if progress.status in (Status.DIVERGED, Status.LEFT_DOMAIN):
        return Status.DIVERGED if _has_cost_overflowed(run) else Status.LEFT_DOMAIN
    if progress.status != Status.RUNNING:
        return progress.status
    history = progress.build_history()
    if history.fun[-1] > history.fun[0] and _is_diverging(history, is_stochastic):
        return Status.DIVERGED
    if is_stochastic:
        return Status.RUNNING
    if options.tol == 0 or options.epochs is not None:
        is_oscillating = _is_two_cycle(history)  # only an exact cycle overrides FINISHED
    else:
        is_oscillating = _is_oscillating_without_progress(history, progress.previous_x)
    return Status.OSCILLATING if is_oscillating else Status.RUNNING


def is_far_from_stationary(run: SolverRun) -> bool:
    """Whether the secant through the last two records puts the minimum far outside the tolerance.

    This saves a short stochastic run the optimality check's passes over all the rows.
    """
    history = run.progress.build_history()
    if len(history.k) < 2 or has_nonsmooth_terms(run.problem.kernel.form):
        return False
    previous_x, x = history.x[-2:]
    previous_norm, norm = history.gradient_norm[-2:]
    with np.errstate(all="ignore"):
        distance = (abs(x - previous_x) / np.maximum(abs(x), 1.0)).max() * norm / (norm + previous_norm)
    return bool(distance > _DISTANCE_MARGIN * run.relative_tolerance)


def _is_diverging(history: History, is_stochastic: bool) -> bool:
    """Whether a run that ends above its initial cost diverges, rather than oscillates or fluctuates."""
    costs, record_intervals = history.fun, np.diff(history.k)
    step_lengths = np.abs(np.diff(history.x, axis=0)).max(axis=1)
    initial_length = step_lengths[0]
    if is_stochastic and costs[0]:  # the first record may already contain the whole divergence
        initial_length = min(initial_length, np.abs(history.x[0]).max())
    if (
        costs[-1] - costs[0] > _DIVERGENT_COST_RATIO * abs(costs[0])
        and step_lengths[-1] > _DIVERGENT_STEP_RATIO * initial_length
    ):
        return True
    recent_lengths = step_lengths[record_intervals == record_intervals[-2:][0]][-_RECENT_RECORD_COUNT:]
    recent_costs = costs[-_RECENT_RECORD_COUNT:]
    is_monotonic = np.all(np.diff(recent_costs) > 0) and np.all(np.diff(recent_lengths) > 0)
    min_count = _RECENT_RECORD_COUNT if is_stochastic else _MIN_DETERMINISTIC_RECORD_COUNT
    return bool(is_monotonic) and len(recent_lengths) >= min_count


def _is_two_cycle(history: History) -> bool:
    """Whether the iterates have only alternated between two points of equal cost."""
    if len(history.k) < 3 or np.ptp(history.fun) > _CYCLE_TOLERANCE * abs(history.fun[0]):
        return False
    x = history.x[-1]
    step_length, cycle_error = np.abs(x - history.x[-2]).max(), np.abs(x - history.x[-3]).max()
    return bool(
        cycle_error < _CYCLE_TOLERANCE * step_length and step_length > _RELATIVE_ROUNDOFF * np.abs(x).max()
    )


def _is_oscillating_without_progress(history: History, previous_x: np.ndarray) -> bool:
    """Whether the second half of a run oscillates, and does not improve on the first half."""
    half = len(history.k) // 2
    if half < _RECENT_RECORD_COUNT:
        return False
    early_best, late_costs, points = history.fun[:half].min(), history.fun[half:], history.x[half:]
    has_stagnated = late_costs.min() >= (
        early_best - _MIN_RELATIVE_PROGRESS * np.ptp(late_costs) - _RELATIVE_ROUNDOFF * abs(early_best)
    )
    path_length = np.abs(np.diff([*points, previous_x], axis=0)).max(axis=1).sum()
    displacement = np.abs(points[-1] - points[0]).max()
    is_moving = path_length > _CYCLE_TOLERANCE * np.abs(points[-1]).max()
    return bool(has_stagnated and displacement <= path_length / 2 and is_moving)


def _has_cost_overflowed(run: SolverRun) -> bool:
    """Whether the cost overflowed during the last step, rather than became undefined."""
    problem = run.problem
    finite_point, nonfinite_point = run.progress.previous_x, run.progress.last_x
    last_finite_cost = problem.compute_value_and_gradient(finite_point)[0]
    overflow_cost = min(_OVERFLOW_FACTOR * max(abs(run.progress.best_fun), 1.0), _MAX_FINITE_COST)
    if not np.isfinite(nonfinite_point).all():
        # Steps between records are unknown, and a gradient may be infinite on the boundary of the domain.
        if run.record_interval > 1 and not _has_nan_at_sampled_points(problem, finite_point):
            return True
        return abs(last_finite_cost) > math.sqrt(overflow_cost)
    # Bisection on the bit pattern of the step length locates the boundary at any scale.
    low, high = np.array([0.0, 1.0]).view(np.int64)
    while high - low > 1 and abs(last_finite_cost) <= overflow_cost:
        midpoint = (low + high) // 2
        point = finite_point + midpoint.view(float) * (nonfinite_point - finite_point)
        cost = problem.compute_value_and_gradient(point)[0]
        if math.isfinite(cost):
            low, last_finite_cost = midpoint, cost
        else:
            high = midpoint
    return abs(last_finite_cost) > overflow_cost


def _has_nan_at_sampled_points(problem: Problem, x: np.ndarray) -> bool:
    """Whether the cost is NaN at -x, or at a random point within a few times the magnitude of x."""
    normals = np.random.default_rng(0).normal(size=(_DOMAIN_SAMPLE_COUNT, problem.size))
    offsets = normals * _DOMAIN_SAMPLE_RADIUS * np.abs(x)
    points = map(problem.clip_to_bounds, (*(x + offsets), *(x - offsets), -x))
    return any(math.isnan(problem.compute_value_and_gradient(point)[0]) for point in points)
