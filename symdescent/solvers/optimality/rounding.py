"""Costs with their rounding-error bounds, and the estimated error of a solution."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from symdescent.analysis.least_squares import find_sum_of_squares
from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.autodiff import kernel_programs
from symdescent.backends.cpu.compiled_program import ProgramFactory
from symdescent.ir.index_form import ExpressionBlock
from symdescent.runtime.error_bounds import BoundedArray, evaluate_with_error_bounds
from symdescent.runtime.evaluation import Evaluation, ResidualEvaluation
from symdescent.solvers.core.bounds import is_on_bound
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.hessian_budget import MAX_DENSE_HESSIAN_SIZE
from symdescent.solvers.core.problem import Problem

_MAX_ITERATION_COUNT = 5e6  # of the interpreter's loops in one evaluation during a solve: about 0.1 s


class BoundedCost(NamedTuple):
    x: np.ndarray
    fun: float
    error: float

    @property
    def upper_bound(self) -> float:
        return self.fun + self.error

    def is_certainly_below(self, other: BoundedCost) -> bool:
        return self.upper_bound < other.fun - other.error


def evaluate_if_affordable(
    problem: Problem, build_program: ProgramFactory, x: np.ndarray, *arguments: Hashable
) -> BoundedArray | None:
    return evaluate_with_error_bounds(
        problem.kernel, build_program, x, *arguments, max_iteration_count=_MAX_ITERATION_COUNT
    )


def bound_cost_error(problem: Problem, x: np.ndarray, fun: float) -> BoundedCost | None:
    """`fun` is the kernel's value at x. None if the cost is too large to interpret."""
    bounded = evaluate_if_affordable(problem, kernel_programs.build_value_program, x)
    return None if bounded is None else BoundedCost(x, fun, float(bounded.error[0]))


def estimate_solution_error(problem: Problem, x: np.ndarray) -> np.ndarray:
    """The Newton step from x, plus the effect of rounding errors on it.

    An entry is infinite if the curvature that determines it is within rounding error of 0. All are NaN if
    the cost is nonsmooth, or too large for a dense matrix or for the interpreter.
    """
    form = problem.kernel.form
    equations = tuple(block for blocks in form.outputs.values() for block in blocks)  # of a root
    is_free = ~is_on_bound(x, problem.lower, problem.upper)
    errors = None
    with np.errstate(all="ignore"):
        if problem.size > MAX_DENSE_HESSIAN_SIZE or (not equations and has_nonsmooth_terms(form)):
            return np.full(problem.size, math.nan)
        if equations:
            errors = _estimate_error_from_residuals(problem, x, is_free, equations)
        else:
            errors = _estimate_error_from_hessian(problem, x, is_free)
            if squares := find_sum_of_squares(form):
                # The Jacobian has the square root of the Hessian's condition number and range.
                sharper = _estimate_error_from_residuals(problem, x, is_free, squares.residuals)
                if sharper is not None:
                    errors = sharper if errors is None else np.fmin(errors, sharper)
    if errors is None:
        return np.full(problem.size, math.nan)
    estimate = np.zeros(problem.size)
    estimate[is_free] = errors + EPSILON / 2 * abs(x[is_free])
    return estimate


def _estimate_error_from_hessian(problem: Problem, x: np.ndarray, is_free: np.ndarray) -> np.ndarray | None:
    bounded = evaluate_with_error_bounds(problem.kernel, kernel_programs.build_hessian_program, x)
    if bounded is None:
        return None
    value, error = (Evaluation(output, problem.size) for output in bounded)
    free_block = np.ix_(is_free, is_free)
    scale = np.sqrt(abs(value.hessian.diagonal()[is_free]))
    scale[scale == 0] = 1
    inverse, is_unresolved = _invert_resolved_part(
        *(output.hessian[free_block] / scale / scale[:, None] for output in (value, error))
    )
    errors = abs(inverse @ (value.gradient[is_free] / scale)) + abs(inverse) @ (
        error.gradient[is_free] / scale
    )
    return np.where(is_unresolved, math.inf, errors / scale)


def _estimate_error_from_residuals(
    problem: Problem, x: np.ndarray, is_free: np.ndarray, blocks: tuple[ExpressionBlock, ...]
) -> np.ndarray | None:
    """The perturbation bound of linear least squares (Björck, 1996, section 1.4.5)."""
    bounded = evaluate_with_error_bounds(problem.kernel, kernel_programs.build_jacobian_program, x, blocks)
    if bounded is None:
        return None
    value, error = (ResidualEvaluation.from_output(output, problem.size) for output in bounded)
    scale = abs(value.jacobian[:, is_free]).max(axis=0)
    scale[scale == 0] = 1
    jacobian, jacobian_error = (output.jacobian[:, is_free] / scale for output in (value, error))
    inverse, is_unresolved = _invert_resolved_part(jacobian, jacobian_error)
    errors = abs(inverse @ value.residuals) + abs(inverse) @ error.residuals
    errors += abs(inverse @ inverse.T) @ (jacobian_error.T @ abs(value.residuals))
    return np.where(is_unresolved, math.inf, errors / scale)


def _invert_resolved_part(matrix: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pseudoinverse without the singular values that `error` could change to 0.

    Also return a mask of the columns that have a component in the omitted singular vectors.
    """
    if not (np.isfinite(matrix).all() and np.isfinite(error).all()):
        return np.zeros(matrix.T.shape), np.ones(matrix.shape[1], bool)
    left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
    is_resolved = singular_values > np.linalg.norm(error + EPSILON * abs(matrix))
    inverse = right[is_resolved].T / singular_values[is_resolved] @ left[:, is_resolved].T
    return inverse, 1 - (right[is_resolved] ** 2).sum(axis=0) > math.sqrt(EPSILON)
