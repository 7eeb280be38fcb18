"""The optimality check. Its result is invariant to the scales of the cost and of the parameters.

The tests run in order of expense: a strong-convexity certificate, rejection by one gradient step, the
second-order sufficient conditions, and probing. The inner solvers are arguments; see `general_check`.
"""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from symdescent import threads
from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.autodiff import kernel_programs
from symdescent.backends.cpu import loader
from symdescent.compiler.inputs import get_data_address
from symdescent.runtime.evaluation import Evaluation
from symdescent.solvers.core.bounds import is_on_bound
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.hessian_budget import MAX_CHEAP_HESSIAN_SIZE, is_hessian_affordable
from symdescent.solvers.core.native.progress_state import CONVERGED
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.optimality.classification import PointClassification, PointKind
lazy from symdescent.solvers.optimality import float_range
lazy from symdescent.solvers.optimality.probing import classify_point_by_probing
lazy from symdescent.solvers.optimality.profile_search import SubproblemSolver
lazy from symdescent.solvers.optimality.strong_convexity import is_optimal_by_strong_convexity

type NonsmoothCheck = Callable[[Problem, np.ndarray, float], OptimalityResult]  # (problem, x, tolerance)

SECOND_ORDER_CHECK_PATH = "symdescent.solvers.optimality.native.second_order:check_second_order_conditions"
_EXPENSIVE_GRADIENT_FLOP_COUNT = 100_000  # from here on, a rejection without a Hessian saves time
_MAX_UNTHREADED_BLAS_SIZE = 64  # parameters; for more, BLAS results depend on the thread count
_REJECTION_STEP_LENGTHS = 100, 4  # in units of the tolerance: the longer step overcomes more round-off
_MIN_RELATIVE_DECREASE = 1e-12  # exceeds the round-off error of a cost summed over many rows

_STRICT_MINIMUM = OptimalityResult(
    Status.CONVERGED,
    "The gradient is zero within tolerance, and the Hessian is positive definite.",
    is_certified=True,
)
_CERTIFIED_MINIMUM = OptimalityResult(
    Status.CONVERGED,
    "By strong convexity, the cost is within round-off error of its minimum.",
    is_certified=True,
)


def compute_workspace_size(parameter_count: int) -> int:
    """The number of float64 values that `check_second_order_conditions` needs."""
    return 2 * parameter_count * parameter_count + 8 * parameter_count + 8


def run_optimality_check(
    problem: Problem,
    x: np.ndarray,
    relative_tolerance: float,
    kernel_output: np.ndarray | None,
    step_count: int,
    minimize_subproblem: SubproblemSolver,
    check_nonsmooth: NonsmoothCheck | None = None,
) -> OptimalityResult:
    """Decide whether x is a local minimum within the bounds.

    `kernel_output` saves an evaluation: it holds [J, ∇J] at x, optionally followed by the Hessian at or near
    x. A larger `step_count` allows more work on an inconclusive point. Without `check_nonsmooth`, every cost
    is treated as smooth.
    """
    evaluation = None if kernel_output is None else Evaluation(kernel_output, problem.size)
    has_hessian = evaluation is not None and evaluation.has_hessian
    is_smooth = not has_nonsmooth_terms(problem.kernel.form)
    if not has_hessian:
        evaluator = problem.get_gradient_evaluator()
        if is_smooth and problem.size > MAX_CHEAP_HESSIAN_SIZE:
            evaluation = evaluation or evaluator.evaluate(x)
            if is_optimal_by_strong_convexity(problem, x, evaluation.value, evaluation.gradient):
                return _CERTIFIED_MINIMUM
        if evaluator.requirements.flop_count >= _EXPENSIVE_GRADIENT_FLOP_COUNT:
            evaluation = evaluation or evaluator.evaluate(x)
            if rejection := reject_by_gradient_step(problem, x, relative_tolerance, evaluation):
                return rejection
    if check_nonsmooth and not is_smooth:
        return check_nonsmooth(problem, x, relative_tolerance)
    if evaluation and has_hessian and _is_strict_minimum(problem, x, relative_tolerance, evaluation):
        return _STRICT_MINIMUM

    is_dense = has_hessian or is_hessian_affordable(problem)
    program = kernel_programs.build_hessian_program if is_dense else kernel_programs.build_gradient_program
    evaluation = problem.get_evaluator(program).evaluate(x)
    if not math.isfinite(evaluation.value):
        return OptimalityResult(Status.STALLED, f"The cost is {evaluation.value} at x.")
    if problem.is_bounded and np.isnan(evaluation.gradient).any():
        _replace_nan_derivatives_by_limits(problem, x, evaluation.gradient)
    if is_dense and _is_strict_minimum(problem, x, relative_tolerance, evaluation):
        return _STRICT_MINIMUM
    is_extreme = float_range.find_extreme_entry(problem, x) is not None
    if is_extreme and (minimum := float_range.find_minimum_in_relative_units(problem, x)) is not None:
        if (abs(minimum - x) <= relative_tolerance * abs(minimum)).all():
            return _STRICT_MINIMUM
        return PointClassification(PointKind.NONSTATIONARY, minimum).build_optimality_result(
            problem, x, evaluation.gradient
        )
    is_threaded = problem.size > _MAX_UNTHREADED_BLAS_SIZE
    with threads.limit_blas_to_one_thread() if is_threaded else contextlib.nullcontext():
        classification = classify_point_by_probing(
            problem, x, relative_tolerance, evaluation, step_count, minimize_subproblem
        )
    result = classification.build_optimality_result(problem, x, evaluation.gradient)
    if is_extreme and result.status != Status.UNBOUNDED:
        return float_range.reject_point_at_range_edge(problem, x) or result
    return result


def reject_by_gradient_step(
    problem: Problem, x: np.ndarray, relative_tolerance: float, evaluation: Evaluation
) -> OptimalityResult | None:
    """Reject x if a short gradient step decreases the cost. This needs no Hessian, but finds no cause."""
    fun, gradient = evaluation.value, evaluation.gradient
    with np.errstate(all="ignore"):
        relative_norm = (abs(gradient) / np.maximum(abs(x), 1.0)).max()
        for step_length in _REJECTION_STEP_LENGTHS:
            point = problem.clip_to_bounds(x - step_length * relative_tolerance * gradient / relative_norm)
            trial_fun, trial_gradient = problem.compute_value_and_gradient(point)
            is_descending = (trial_gradient * (point - x)).sum() < 0
            if is_descending and trial_fun < fun - _MIN_RELATIVE_DECREASE * abs(fun):
                return PointClassification(PointKind.NONSTATIONARY, point).build_optimality_result(
                    problem, x, gradient
                )
    return None


def _replace_nan_derivatives_by_limits(problem: Problem, x: np.ndarray, gradient: np.ndarray) -> None:
    """On a bound, a derivative that reads 0·∞ is its limit from inside. This updates `gradient` in place."""
    offsets = 16 * EPSILON * np.maximum(abs(x), EPSILON) * is_on_bound(x, problem.lower, problem.upper)
    inside = problem.clip_to_bounds(x + np.where(x <= problem.lower, offsets, -offsets))
    np.copyto(gradient, problem.compute_value_and_gradient(inside)[1], where=np.isnan(gradient))


def _is_strict_minimum(
    problem: Problem, x: np.ndarray, relative_tolerance: float, evaluation: Evaluation
) -> bool:
    evaluator, workspace = problem.get_gradient_evaluator(), np.empty(compute_workspace_size(problem.size))
    status_code = loader.load_native_function(SECOND_ORDER_CHECK_PATH).call(
        evaluator.address,
        get_data_address(evaluation.output),
        get_data_address(x),
        get_data_address(problem.start),
        *problem.bound_addresses,
        problem.size,
        relative_tolerance,
        get_data_address(workspace),
    )
    evaluator.raise_pending_error()
    return status_code == CONVERGED
