"""Selects the initial values that the user omitted: zero if it is usable, otherwise a seeded random point."""

import math

import numpy as np

from symdescent.autodiff import kernel_programs
from symdescent.errors import Error
from symdescent.solvers.core.constants import TINY
from symdescent.solvers.core.hessian_budget import is_hessian_affordable
from symdescent.solvers.core.line_search import backtrack
from symdescent.solvers.core.problem_definition import ProblemDefinition

_NEGATIVE_CURVATURE_THRESHOLD = -1e-10  # an eigenvalue at a unit diagonal, well beyond round-off error
_SAMPLE_DEVIATION = 0.5  # divided by √fan-in, as in LeCun initialisation
_MAX_SHRINK_COUNT, _SHRINK_FACTOR = 12, 0.25

_MAX_SAMPLE_COUNT = 300
_CANDIDATE_COUNT = 3  # feasible samples to compare
_DECADE_COUNT = 13  # sample magnitudes range from 1e-12 to 1e12
_POSITIVE_SAMPLE_COUNT = 2 * _DECADE_COUNT  # first, since most domains are those of logarithms and roots
_MIXED_SCALE_DECADES = 3


def complete_initial_point(problem: ProblemDefinition) -> np.ndarray:
    is_missing, zero = np.isnan(problem.initial_values), problem.zero_filled_start
    with np.errstate(all="ignore"):
        # The bound of a positive symbol is the smallest float, where log(p) is finite. Test 0 itself.
        point = np.where(is_missing & (abs(zero) < TINY), 0.0, zero)
        evaluator = problem.get_gradient_evaluator()
        evaluation = evaluator.evaluate(point)
        if not _is_finite_evaluation(evaluation.value, evaluation.gradient):
            return _find_point_in_domain(problem, zero, is_missing, math.isfinite(evaluation.value))
        is_stationary = is_missing & (evaluation.gradient == 0)
        if not is_stationary.any():
            evaluator.preload_next_evaluation_result(point, evaluation.output)
            return zero
        sample = _sample_point_near_zero(problem, zero, is_missing)
        return sample if _is_zero_start_saddle_or_maximum(problem, zero, is_stationary, sample) else zero


def _is_finite_evaluation(cost: float, gradient: np.ndarray) -> bool:
    return math.isfinite(cost) and bool(np.isfinite(gradient).all())


def _is_zero_start_saddle_or_maximum(
    problem: ProblemDefinition, zero: np.ndarray, is_stationary: np.ndarray, sample: np.ndarray
) -> bool:
    """Whether the entries with a zero gradient would stay at zero, although it does not minimise the cost."""
    if not is_hessian_affordable(problem):
        # One stationary entry indicates an empty data column. A whole stationary array indicates a symmetry.
        return any(is_stationary[span].all() for span in problem.kernel.layout.slices.values())
    hessian = problem.get_evaluator(kernel_programs.build_hessian_program).evaluate(zero).hessian
    if not np.isfinite(hessian[is_stationary]).all():
        return True
    diagonal = hessian.diagonal()
    is_flat, is_curved = is_stationary & (diagonal == 0), is_stationary & (diagonal != 0)
    if is_flat.any() and problem.compute_value_and_gradient(sample)[1][is_flat].any():
        return True
    scale = abs(diagonal[is_curved]) ** -0.5
    block = hessian[np.ix_(is_curved, is_curved)] * scale * scale[:, None]
    return bool(is_curved.any() and np.linalg.eigvalsh(block)[0] < _NEGATIVE_CURVATURE_THRESHOLD)


def _sample_point_near_zero(
    problem: ProblemDefinition, zero: np.ndarray, is_missing: np.ndarray
) -> np.ndarray:
    """A random point whose cost is near that at zero, so that no activation saturates on unscaled data."""
    deviations = np.concatenate(
        [
            np.full(math.prod(shape), _SAMPLE_DEVIATION / math.sqrt(max(shape, default=1)))
            for shape in problem.shapes.values()
        ]
    )
    offset = deviations * np.random.default_rng(problem.seed).standard_normal(problem.size)
    zero_cost, _ = problem.compute_value_and_gradient(zero)

    def try_scaled_offset(length: float) -> np.ndarray | None:
        point = _apply_offset_within_bounds(problem, zero, is_missing, length * offset)
        cost, gradient = problem.compute_value_and_gradient(point)
        is_near = zero_cost == 0 or cost - zero_cost <= abs(zero_cost)
        return point if is_near and _is_finite_evaluation(cost, gradient) else None

    sample = backtrack(try_scaled_offset, _MAX_SHRINK_COUNT, _SHRINK_FACTOR)
    return zero if sample is None else sample


def _find_point_in_domain(
    problem: ProblemDefinition, zero: np.ndarray, is_missing: np.ndarray, is_zero_cost_finite: bool
) -> np.ndarray:
    """The best of the first few samples at which the cost and its gradient are finite."""
    rng = np.random.default_rng(problem.seed)
    candidates = []
    for index in range(_MAX_SAMPLE_COUNT):
        point = _apply_offset_within_bounds(
            problem, zero, is_missing, _sample_multiscale_offset(rng, index, problem.size)
        )
        cost, gradient = problem.compute_value_and_gradient(point)
        if _is_finite_evaluation(cost, gradient):
            candidates.append((cost, point))
            if index == 0 or len(candidates) == _CANDIDATE_COUNT:
                break
    if candidates:
        return min(candidates, key=lambda candidate: candidate[0])[1]
    if is_zero_cost_finite:
        return zero
    raise Error(
        f"The cost is not finite at {problem.format_point(zero)} or at any of {_MAX_SAMPLE_COUNT} random "
        "points around it. Give a start, or bounds."
    )


def _sample_multiscale_offset(rng: np.random.Generator, index: int, size: int) -> np.ndarray:
    """Magnitudes 1, 0.1, 10, 0.01, ...: positive at first, then with mixed signs, scales and zeros."""
    magnitude = 10.0 ** ((index + 1) // 2 % _DECADE_COUNT * (-1) ** index)
    if index < _POSITIVE_SAMPLE_COUNT:
        return magnitude * rng.uniform(0.5, 1.0, size)
    scales = (
        magnitude if index % 4 < 2 else 10 ** rng.uniform(-_MIXED_SCALE_DECADES, _MIXED_SCALE_DECADES, size)
    )
    is_nonzero = True if index % 3 else rng.random(size) < 0.5
    return np.where(is_nonzero, scales * rng.standard_normal(size), 0.0)


def _apply_offset_within_bounds(
    problem: ProblemDefinition, zero: np.ndarray, is_missing: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    """zero + offset, reflected at a bound and compressed so that it lies strictly inside the bounds."""
    upper_gap, lower_gap = problem.upper - zero, zero - problem.lower
    is_upward = np.where((upper_gap == 0) | (lower_gap == 0), lower_gap == 0, offset > 0)
    gap = np.where(is_upward, upper_gap, lower_gap)
    length = np.where(np.isfinite(gap), gap * abs(offset) / (gap + abs(offset) + TINY), abs(offset))
    return np.where(is_missing, zero + np.where(is_upward, length, -length), zero)
