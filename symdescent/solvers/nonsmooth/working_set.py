"""The proximal Newton method (Lee, Sun and Saunders, 2014) on a working set of parameters.

The working set holds the support and the zeros that most violate the KKT conditions. A step reads the data
once, for the full gradient. It is exact on a quadratic loss, which converges once the set holds the support.
"""

import contextlib
import math

import numpy as np

from symdescent import threads
from symdescent.analysis.penalties import PenalizedCost
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.line_search import search_armijo_step
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.nonsmooth import orthant_wise
from symdescent.solvers.nonsmooth.iterates import (
    Iterate,
    IterateGenerator,
    build_problem_treated_as_smooth,
    check_smooth_optimality,
)
from symdescent.solvers.nonsmooth.penalty import Penalty
from symdescent.solvers.nonsmooth.quadratic_model import NotConvexError, PenalizedQuadratic
from symdescent.solvers.nonsmooth.smooth_loss import MAX_FULL_WORKING_SET_SIZE, SmoothLoss

_MAX_STEP_COUNT = 100
_MAX_BACKTRACK_COUNT, _BACKTRACK_FACTOR = 30, 0.25  # the shortest step is below machine precision
_MAX_EXACT_SUBPROBLEM_SIZE = (
    250  # up to this size, an exact subproblem costs less than a pass over large data
)
_MEMBERS_PER_VIOLATION = 50  # with fewer members than this for each violation, the set will change anyway
_COST_ROUNDOFF, _X_ROUNDOFF = 8 * EPSILON, 64 * EPSILON  # relative; that of x is after a linear solve
_STEP_TOLERANCE_DIVISOR = 100  # the last step must be well within the tolerance on x
_MIN_RELIABLE_PIVOT = 1e-6  # with a smaller scaled pivot, the general optimality check decides
_MAX_CURVATURE_CHANGE = 0.01  # relative: curvature keeps falling towards an asymptote or an inflection point
_MIN_VIOLATION_RATIO = 0.8  # a zero this close to violating the KKT conditions often does so after the step

_CONVERGED = OptimalityResult(
    Status.CONVERGED, "The KKT conditions hold: the minimum-norm subgradient is zero within tolerance."
)
_NOT_CONVERGED = OptimalityResult(Status.STALLED, "The proximal Newton method did not converge.")


def generate_iterates(
    problem: Problem, decomposition: PenalizedCost, penalty: Penalty, x: np.ndarray, relative_tolerance: float
) -> IterateGenerator:
    """Ends as STALLED if the loss is not convex, or if a working set with groups exceeds its size limit."""
    is_quadratic = decomposition.is_quadratic
    loss = SmoothLoss(problem.kernel.create_kernel_for_form(decomposition.loss), is_quadratic)
    fun, gradient = loss.compute_value_and_gradient(x)
    fun += penalty.compute_value(x)
    indices = np.empty(0, np.intp)
    model = None
    previous_diagonal = np.zeros(len(x))
    previous_step_norm = math.inf
    may_use_threads = len(x) > MAX_FULL_WORKING_SET_SIZE
    for _ in range(_MAX_STEP_COUNT):
        subgradient = penalty.compute_min_norm_subgradient(x, gradient)
        yield Iterate(x, fun, subgradient)
        violation_count = _count_kkt_violations_outside_set(subgradient, indices)
        is_set_changing = violation_count or not len(indices)
        next_indices = (
            _select_working_set(penalty, x, gradient, violation_count) if is_set_changing else indices
        )
        if len(next_indices) > loss.max_working_set_size:
            if penalty.has_groups:
                return _NOT_CONVERGED
            return (
                yield from orthant_wise.generate_iterates(
                    problem, decomposition, penalty, x, relative_tolerance
                )
            )
        if not np.isfinite(gradient).all():
            return _NOT_CONVERGED
        thread_limit = threads.limit_blas_to_one_thread() if may_use_threads else contextlib.nullcontext()
        with thread_limit, np.errstate(all="ignore"):
            try:
                if model is None or is_set_changing or not is_quadratic:
                    indices, hessian = loss.compute_working_set_hessian(x, next_indices)
                    model = PenalizedQuadratic(hessian, penalty.restrict_to_parameters(indices))
                is_approximate = (
                    len(indices) > _MAX_EXACT_SUBPROBLEM_SIZE
                    and violation_count > len(indices) // _MEMBERS_PER_VIOLATION
                )
                values = x[indices]
                next_values, is_exact = model.find_minimum(values, gradient[indices], is_approximate)
            except NotConvexError:
                return _NOT_CONVERGED
            step, scales = next_values - values, np.sqrt(model.diagonal)
            decrease = -(gradient[indices] @ step + model.penalty.compute_value_change(values, next_values))
            x_norm, step_norm = (scales * abs(values)).max(initial=0), (scales * abs(step)).max(initial=0)
        roundoff = _COST_ROUNDOFF * (abs(fun) + x_norm * math.sqrt(abs(fun))) + (_X_ROUNDOFF * x_norm) ** 2
        if (
            is_exact
            and decrease <= roundoff
            and not _count_kkt_violations_outside_set(subgradient, indices)
            and ((next_values == 0) == (values == 0)).all()
        ):
            step_tolerances = relative_tolerance / _STEP_TOLERANCE_DIVISOR * abs(values)
            is_step_negligible = (scales * (abs(step) - step_tolerances) <= _X_ROUNDOFF * x_norm).all()
            curvature_changes = abs(previous_diagonal[indices] - model.diagonal)
            is_model_reliable = (
                model.min_pivot > _MIN_RELIABLE_PIVOT
                and (curvature_changes <= _MAX_CURVATURE_CHANGE * model.diagonal).all()
            )
            if is_step_negligible or step_norm > previous_step_norm / 2:
                if is_quadratic or (is_step_negligible and is_model_reliable):
                    return _CONVERGED
                return _check_optimality_on_support(problem, penalty, x, relative_tolerance)
        previous_diagonal[indices] = model.diagonal
        previous_step_norm = step_norm
        target = x.copy()
        target[indices] = next_values
        if (trial := _backtrack_along_segment(loss, penalty, x, target, fun + roundoff, decrease)) is None:
            return _NOT_CONVERGED
        x, fun, gradient = trial
    yield Iterate(x, fun, penalty.compute_min_norm_subgradient(x, gradient))
    return _NOT_CONVERGED


def _count_kkt_violations_outside_set(subgradient: np.ndarray, indices: np.ndarray) -> int:
    """Count the parameters outside the working set that violate the KKT conditions."""
    return int(np.count_nonzero(subgradient) - np.count_nonzero(subgradient[indices]))


def _select_working_set(
    penalty: Penalty, x: np.ndarray, gradient: np.ndarray, violation_count: int
) -> np.ndarray:
    """Return the indices of the next working set, sorted by group."""
    if len(x) <= MAX_FULL_WORKING_SET_SIZE:
        return penalty.group_ids.argsort(kind="stable")
    violations = penalty.compute_kkt_violation_ratios(x, gradient)
    support_size = int(np.count_nonzero(violations == np.inf))
    # A Hessian on O(√d) new members costs about as much as one gradient. Few violations need fewer.
    sqrt_size = math.isqrt(len(x))
    added_count = min(max(3 * sqrt_size, min(support_size, 5 * sqrt_size)), 4 * violation_count + 16)
    rank = max(len(x) - support_size - added_count, 0)
    indices = (violations >= max(np.partition(violations, rank)[rank], _MIN_VIOLATION_RATIO)).nonzero()[0]
    return indices[penalty.group_ids[indices].argsort(kind="stable")]


def _backtrack_along_segment(
    loss: SmoothLoss, penalty: Penalty, x: np.ndarray, target: np.ndarray, max_cost: float, decrease: float
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """Return the accepted point, its cost and the gradient of the loss."""

    def evaluate_step(step_length: float) -> tuple[float, tuple[np.ndarray, float, np.ndarray]]:
        point = target if step_length == 1 else x + step_length * (target - x)  # a full step is exact
        fun, gradient = loss.compute_value_and_gradient(point)
        fun += penalty.compute_value(point)
        return fun, (point, fun, gradient)

    return search_armijo_step(evaluate_step, max_cost, decrease, _MAX_BACKTRACK_COUNT, _BACKTRACK_FACTOR)


def _check_optimality_on_support(
    problem: Problem, penalty: Penalty, x: np.ndarray, relative_tolerance: float
) -> OptimalityResult:
    """With the penalised zeros fixed, the cost is smooth near x, so the general check applies."""
    is_in_zero_group = (penalty.group_ids > 0) & (penalty.compute_group_norm_per_entry(x) == 0)
    is_fixed = (x == 0) & ((penalty.compute_l1_thresholds(x) > 0) | is_in_zero_group)
    if is_fixed.all():
        return _CONVERGED
    bounds = np.where(is_fixed, 0, problem.lower), np.where(is_fixed, 0, problem.upper)
    support_problem = Problem(
        build_problem_treated_as_smooth(problem).kernel, problem.start * ~is_fixed, bounds
    )
    optimality = check_smooth_optimality(support_problem, x, relative_tolerance)
    return _CONVERGED if optimality.status == Status.CONVERGED else optimality
