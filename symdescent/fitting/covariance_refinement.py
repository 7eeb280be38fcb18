"""The covariance from a Hessian whose smallest eigenvalues are lost to round-off when it is formed.

A polynomial in calendar years is enough for that. A Hessian-vector product is accumulated row by row and
loses only half as many digits, so the Hessian is recomputed along its own eigenvectors.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from symdescent.fitting.covariance import CovarianceFactor, invert_hessian
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.bounds import is_on_bound
from symdescent.solvers.core.constants import TINY
from symdescent.solvers.core.line_search import backtrack
from symdescent.solvers.core.newton_step import run_newton_loop
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.result import SolverResult
lazy from symdescent.solvers.optimality import float_range

# Eigenvalues of the Hessian with unit diagonal.
_MIN_ACCURATE_EIGENVALUE = 1e-7  # a smaller one has fewer than 9 correct digits
_MIN_RESOLVED_EIGENVALUE = 1e-15  # a smaller one is round-off error in a single pass
_MIN_RECOVERABLE_EIGENVALUE = 1e-22  # and in any number of passes

_MAX_PARAMETER_COUNT = 100  # a pass takes one Hessian-vector product per parameter
_WHITENING_PASS_COUNT = 3
_WHITENING_TOLERANCE = 0.01  # on the eigenvalues of the last pass, which should be 1
_MAX_STEP_COUNT = 49
_MAX_BACKTRACK_COUNT = 30

# Distances in standard errors.
_CONVERGED_DECREMENT = 1e-10
_FULL_STEP_DECREMENT = 1e-3  # the cost may not resolve a shorter step, so it is taken with no line search
_PROBE_STEP_LENGTH = 0.1


class _WhitenedPoint(NamedTuple):
    x: np.ndarray
    cost: float
    basis: np.ndarray  # in which the Hessian at `x` is the identity
    whitened_gradient: np.ndarray
    decrement: float
    has_converged: bool


def refine_minimum_and_invert_hessian(result: SolverResult) -> tuple[SolverResult, CovarianceFactor]:
    """The minimum, refined if the Hessian is ill-conditioned, and the inverse of the Hessian there."""
    problem = result.problem
    active_mask = is_on_bound(result.x, problem.lower, problem.upper)
    hessian = problem.kernel.hessian(result.x)
    is_in_range = all(TINY < abs(value) < 1 / TINY for value in hessian.diagonal().tolist())
    if not is_in_range and float_range.find_extreme_entry(problem, result.x) is not None:
        hessian, units = float_range.compute_relative_hessian(problem, result.x)
        return result, invert_hessian(hessian, active_mask).scale_parameters(units)
    covariance, scales = invert_hessian(hessian, active_mask), np.sqrt(abs(hessian.diagonal()))
    inverse_trace = ((covariance.factor * scales[:, None]) ** 2).sum()
    is_inaccurate = covariance.unidentified_mask.any() or inverse_trace * _MIN_ACCURATE_EIGENVALUE > 1
    if not is_inaccurate or problem.size > _MAX_PARAMETER_COUNT or not scales[~active_mask].all():
        return result, covariance
    with np.errstate(all="ignore"):
        scaled_axes = np.diag(1 / np.where(active_mask, 1, scales))[:, ~active_mask]
        refined = _run_whitened_newton(problem, result.x, scaled_axes)
        if refined is None or not _is_smallest_curvature_confirmed(problem.kernel, *refined):
            return result, covariance
    x, basis = refined
    result = dataclasses.replace(result, x=x, fun=problem.kernel.value(x))
    return result, CovarianceFactor(basis, basis.shape[1], np.zeros_like(active_mask), active_mask)


def _run_whitened_newton(
    problem: Problem, x: np.ndarray, scaled_axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Newton's method in a basis in which the Hessian is the identity. Return the minimum and that basis."""

    def evaluate_whitened_point(
        x: np.ndarray, previous_basis: np.ndarray, previous_decrement: float
    ) -> _WhitenedPoint | None:
        if (basis := _whiten_basis(problem.kernel, x, previous_basis)) is None:
            return None
        if ((np.linalg.pinv(scaled_axes, 0) @ basis) ** 2).sum() * _MIN_RECOVERABLE_EIGENVALUE > 1:
            return None
        cost, gradient = problem.kernel.value_and_gradient(x)
        whitened_gradient = basis.T @ gradient
        decrement = float(np.linalg.norm(whitened_gradient))
        has_stalled = previous_decrement / 2 < decrement < _FULL_STEP_DECREMENT
        has_converged = decrement < _CONVERGED_DECREMENT or has_stalled
        return _WhitenedPoint(x, cost, basis, whitened_gradient, decrement, has_converged)

    def take_step(point: _WhitenedPoint, step: np.ndarray) -> _WhitenedPoint | None:
        if point.decrement < _FULL_STEP_DECREMENT:
            next_x = problem.clip_to_bounds(point.x + step)
        else:
            next_x = _backtrack_to_lower_cost(problem, point.x, step, point.cost)
        return evaluate_whitened_point(next_x, point.basis, point.decrement)

    if (start := evaluate_whitened_point(x, scaled_axes, np.inf)) is None:
        return None
    end = run_newton_loop(
        start,
        lambda point: -point.basis @ point.whitened_gradient,
        take_step,
        lambda point: not point.has_converged,
        _MAX_STEP_COUNT,
    )
    return (end.x, end.basis) if end.has_converged else None


def _whiten_basis(kernel: Kernel, x: np.ndarray, basis: np.ndarray) -> np.ndarray | None:
    """B with the span of `basis` and BᵀHB = I, or None if the Hessian H is not positive definite."""
    for _ in range(_WHITENING_PASS_COUNT):
        hessian = basis.T @ np.array([kernel.hvp(x, column) for column in basis.T]).T
        if not np.isfinite(hessian).all():
            return None
        eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
        basis = basis @ eigenvectors / np.sqrt(np.maximum(abs(eigenvalues), _MIN_RESOLVED_EIGENVALUE))
    return None if abs(eigenvalues - 1).max() > _WHITENING_TOLERANCE else basis


def _backtrack_to_lower_cost(problem: Problem, x: np.ndarray, step: np.ndarray, cost: float) -> np.ndarray:
    """Backtrack along `step` to a value below `cost`. Return `x` if there is none."""

    def try_step(step_length: float) -> np.ndarray | None:
        trial = problem.clip_to_bounds(x + step_length * step)
        return trial if problem.kernel.value(trial) < cost else None

    trial = backtrack(try_step, _MAX_BACKTRACK_COUNT)
    return x if trial is None else trial


def _is_smallest_curvature_confirmed(kernel: Kernel, x: np.ndarray, basis: np.ndarray) -> bool:
    """Whether a second difference confirms the smallest curvature, within a factor of 2.

    On a manifold of minima, that curvature is only round-off error.
    """
    normalized_basis = basis / np.linalg.norm(basis, axis=1).clip(TINY)[:, None]
    weakest_axis = np.linalg.svd(normalized_basis, full_matrices=False).Vh[0]
    step = _PROBE_STEP_LENGTH * basis @ weakest_axis
    second_difference = kernel.value(x + step) + kernel.value(x - step) - 2 * kernel.value(x)
    return bool(0.5 < second_difference / _PROBE_STEP_LENGTH**2 < 2)
