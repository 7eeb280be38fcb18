"""Globalises Newton-Raphson iteration: backtracking, bisection, damping and restarts."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from symdescent.solvers.core.equation_system import EquationSystem, SystemEvaluation
from symdescent.solvers.core.line_search import backtrack
from symdescent.solvers.core.newton_step import run_newton_loop, solve_newton_system
from symdescent.solvers.optimality.root_check import (
    DEFAULT_ROOT_TOLERANCE,
    are_residuals_within_tolerance,
    compute_unsatisfied_residuals,
)
from symdescent.solvers.root.native.state import VANISHING_RATIO

SUFFICIENT_REDUCTION_RATIO = 0.9999  # of ‖F‖, for a step to be accepted
_MAX_BACKTRACK_COUNT = 60
_MAX_DOUBLING_COUNT = 12  # of a step in log |x|: covers the exponent range of float64
# Backtracking ends at a short step that leaves ‖F‖ of the same order: x is near a local minimum of ‖F‖.
_MIN_RELATIVE_STEP, _SAME_ORDER_RATIO = 1e-3, 2
_MAX_BISECTION_COUNT = 2200  # covers the exponent range and precision of float64
_BISECTION_REDUCTION_RATIO = 0.5  # a sign change without this reduction is a pole or a jump
_DAMPINGS = np.logspace(-24, 8, 17)  # for unit columns: from a pseudoinverse step to a short gradient step
_DAMPED_REDUCTION_RATIO = 1 - 1e-9  # any decrease above round-off error

_MIN_RESTART_POINT_COUNT, _MAX_RESTART_POINT_COUNT = 2, 24
_RESTART_FLOP_BUDGET = 10**9  # for one step from each point
_POINTS_PER_RADIUS = 6  # the radius then grows tenfold, from 0.1 of the magnitude of the center
_MAX_RESTART_STEP_COUNT = 49
_SCAN_MAGNITUDES = np.logspace(-305, 305, 62)


def compute_newton_step(point: SystemEvaluation) -> np.ndarray | None:
    return solve_newton_system(point.jacobian, point.residuals)


def improve_step_across_magnitudes(
    system: EquationSystem, current: SystemEvaluation, step: np.ndarray, trial: SystemEvaluation
) -> SystemEvaluation:
    """The best of `trial` and the points that reach a root at 0, or one of very different magnitude."""
    x, scale = current.x, np.maximum(abs(system.problem.start), system.assumed_magnitude_near_zero)
    is_vanishing = (x != 0) & (abs(x) < VANISHING_RATIO * scale)
    if not (is_vanishing.any() or (abs(x) * VANISHING_RATIO > scale).any()):
        return trial
    origin = trial if trial.residual_norm < current.residual_norm else current
    snapped = system.evaluate(np.where(is_vanishing, 0.0, origin.x))
    if is_vanishing.any() and are_residuals_within_tolerance(snapped, DEFAULT_ROOT_TOLERANCE):
        return snapped
    # Newton's step in log |x| is exact for a logarithm. For a power it is too short, so its length doubles.
    log_step, best = np.where(x != 0, -step / x, 0.0), origin
    for _ in range(_MAX_DOUBLING_COUNT):
        candidate = system.evaluate(np.where(x != 0, x * np.exp(log_step), -step))
        has_overshot = best is not origin and candidate.residuals @ np.sign(current.residuals) < 0
        if has_overshot or not (
            candidate.residual_norm < best.residual_norm and np.isfinite(candidate.x).all()
        ):
            break
        best, log_step = candidate, 2 * log_step
    return trial if best is origin else best


def refine_unsatisfied_equations(
    system: EquationSystem, current: SystemEvaluation, tolerance: float
) -> SystemEvaluation | None:
    """A Newton step for only the equations that do not hold yet, or None unless it halves their residuals."""
    residuals = compute_unsatisfied_residuals(current, tolerance)
    if residuals.all():
        return None
    if (step := solve_newton_system(current.jacobian, residuals)) is None:
        return None
    trial = system.evaluate(current.x - step)
    remaining = compute_unsatisfied_residuals(trial, tolerance)
    return trial if abs(remaining).max() < abs(residuals).max() / 2 else None


def backtrack_newton_step(
    system: EquationSystem, current: SystemEvaluation, step: np.ndarray, full_trial: SystemEvaluation
) -> SystemEvaluation:
    """A better point than `current` after the rejected `full_trial`, or `current` if none is found."""
    last_trial = full_trial

    def try_step(previous_length: float) -> SystemEvaluation | None:
        nonlocal last_trial
        has_sign_change = len(step) == 1 and current.residuals[0] * last_trial.residuals[0] < 0
        if has_sign_change and (inner := _bisect_sign_change(system, current, last_trial)):
            return inner
        shorter_step = previous_length / 2 * step
        last_trial = system.evaluate(current.x - shorter_step)
        if last_trial.residual_norm < SUFFICIENT_REDUCTION_RATIO * current.residual_norm:
            return last_trial
        is_short = abs(shorter_step).max() < _MIN_RELATIVE_STEP * abs(current.x).max()
        if is_short and last_trial.residual_norm < _SAME_ORDER_RATIO * current.residual_norm:
            return find_best_damped_trial_point(system, current)
        return None

    return backtrack(try_step, _MAX_BACKTRACK_COUNT) or find_best_damped_trial_point(system, current)


def _bisect_sign_change(
    system: EquationSystem, current: SystemEvaluation, opposite: SystemEvaluation
) -> SystemEvaluation | None:
    """A better point between two at which one equation has opposite signs, or None at a pole."""
    same = current
    for _ in range(_MAX_BISECTION_COUNT):
        middle = system.evaluate(same.x / 2 + opposite.x / 2)
        if middle.residual_norm < _BISECTION_REDUCTION_RATIO * current.residual_norm:
            return middle
        if middle.x[0] in (same.x[0], opposite.x[0]) or math.isnan(middle.residual_norm):
            break
        if (middle.residuals[0] > 0) == (current.residuals[0] > 0):
            same = middle
        else:
            opposite = middle
    return None


def find_best_damped_trial_point(system: EquationSystem, current: SystemEvaluation) -> SystemEvaluation:
    """The best Levenberg-Marquardt step over a range of dampings, for a Jacobian that is nearly singular."""
    jacobian = np.where(np.isfinite(current.jacobian), current.jacobian, 0.0)
    scale = abs(jacobian).max(axis=0)
    scale[scale == 0] = 1.0
    left_vectors, singular_values, right_vectors = np.linalg.svd(jacobian / scale)
    gradient, best = singular_values * (current.residuals @ left_vectors), current
    for damping in _DAMPINGS:
        trial = system.evaluate(
            current.x - (gradient / (singular_values**2 + damping)) @ right_vectors / scale
        )
        if trial.residual_norm < best.residual_norm:
            best = trial
    return best if best.residual_norm < _DAMPED_REDUCTION_RATIO * current.residual_norm else current


def generate_restart_attempts(
    system: EquationSystem,
    current: SystemEvaluation,
    restart_index: int,
    step_flop_count: int,
    is_acceptable: Callable[[SystemEvaluation], bool],
) -> Iterator[SystemEvaluation]:
    """The end points of undamped Newton runs from seeded random points. They can cross a maximum of ‖F‖."""

    def take_full_step(point: SystemEvaluation, step: np.ndarray | None) -> SystemEvaluation | None:
        if step is None or not math.isfinite(point.residual_norm):
            return None
        return system.evaluate(point.x - step)

    rng, start = np.random.default_rng([system.problem.seed, restart_index]), system.problem.start
    centers = start, current.x, 0 * start
    point_count = min(_MAX_RESTART_POINT_COUNT, _RESTART_FLOP_BUDGET // step_flop_count)
    for index in range(max(_MIN_RESTART_POINT_COUNT, point_count)):
        center = centers[index % len(centers)]
        radius = 10.0 ** (index // _POINTS_PER_RADIUS - 1) * np.maximum(
            abs(center), system.assumed_magnitude_near_zero
        )
        yield run_newton_loop(
            system.evaluate(center + radius * rng.standard_normal(len(start))),
            compute_newton_step,
            take_full_step,
            lambda point: not is_acceptable(point),
            _MAX_RESTART_STEP_COUNT,
        )
    if restart_index == 1 and len(start) == 1:
        yield from _generate_magnitude_scan_attempts(system)


def _generate_magnitude_scan_attempts(system: EquationSystem) -> Iterator[SystemEvaluation]:
    """Sign changes of one equation between powers of ten, for a root that no Newton step approaches."""
    for sign in (1, -1):
        points = [system.evaluate(np.array([sign * magnitude])) for magnitude in _SCAN_MAGNITUDES]
        for inner, outer in itertools.pairwise(points):
            if np.sign(inner.residuals[0]) * np.sign(outer.residuals[0]) < 0:
                best, opposite = sorted((inner, outer), key=lambda point: point.residual_norm)
                for _ in range(_MAX_RESTART_STEP_COUNT):
                    if (middle := _bisect_sign_change(system, best, opposite)) is None:
                        break
                    opposite = opposite if (middle.residuals[0] > 0) == (best.residuals[0] > 0) else best
                    best = middle
                yield best
                break
