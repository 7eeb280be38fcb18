"""The least-squares estimate of a model, from any start or none, and its (JᵀJ)⁻¹."""

import dataclasses
import math
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from symdescent.fitting.constant_fit import is_near_constant_fit, is_separate_feature
from symdescent.fitting.covariance import CovarianceFactor, invert_gauss_newton_matrix, make_nan_covariance
from symdescent.fitting.model import Model
from symdescent.solvers.core.bounds import is_on_bound
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.restarts import select_best_restart
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.core.status import Status
from symdescent.solvers.least_squares.residuals import get_sum_of_squares
from symdescent.solvers.least_squares.solve import LeastSquaresSolution, solve_least_squares
lazy from symdescent.fitting.iterative_refinement import refine_linear_fit
lazy from symdescent.fitting.start_search import search_for_start_point, solve_by_variable_projection

_MIN_REFINED_CONDITION_NUMBER = 100  # below this, a linear fit loses too few digits to need a check
_MIN_RESTART_IMPROVEMENT = 1e-9  # a smaller relative decrease in cost is round-off error
_RESTART_MESSAGE = " The given start led to no strict minimum, so other starts were searched."
_CONSTANT_FIT_MESSAGE = (
    " The given start led to a fit that is hardly better than a constant, so other starts were searched."
)


def fit_least_squares(
    model: Model, problem: Problem, options: SolverOptions, is_start_trusted: bool = False
) -> tuple[SolverResult, CovarianceFactor]:
    """A strict minimum from a trusted start is kept, even if it is no better than a constant fit."""
    has_full_start = not math.isnan(sum(problem.initial_values.tolist()))
    start = problem.initial_values if has_full_start else search_for_start_point(model, problem)
    solution = solve_least_squares(problem.copy_with_start(start), options)
    if not solution.is_strict_minimum and _should_restart(problem, solution):
        restarts = _generate_restart_solutions(model, problem, solution.result)
        solution = select_best_restart(
            solution, restarts, _is_lower_cost_or_first_success, attrgetter("is_strict_minimum")
        )
    elif (
        not is_start_trusted
        and _should_restart(problem, solution)
        and is_near_constant_fit(model, solution.result)
    ):
        solution = _replace_near_constant_fit(model, problem, solution)
    result, inverse_factor = solution.result, solution.inverse_factor
    if not result.success:
        return result, make_nan_covariance(problem.size)
    if problem.is_bounded:
        active_mask = is_on_bound(result.x, problem.lower, problem.upper)
    else:
        active_mask = np.zeros(problem.size, bool)
    if inverse_factor is None or (problem.is_bounded and active_mask.any()):
        return result, invert_gauss_newton_matrix(solution.linearization, active_mask)
    is_ill_conditioned = solution.condition_number > _MIN_REFINED_CONDITION_NUMBER
    if is_ill_conditioned and get_sum_of_squares(problem.kernel).is_linear:
        result, inverse_factor = refine_linear_fit(model, solution, inverse_factor)
    return result, CovarianceFactor(inverse_factor, problem.size, active_mask, active_mask)


def _should_restart(problem: Problem, solution: LeastSquaresSolution) -> bool:
    """Whether a nonlinear fit from the user's start ended on its own, so that another start may help."""
    result = solution.result
    if result.options.max_iter is not None or result.status == Status.INTERRUPTED:
        return False
    return not (
        get_sum_of_squares(problem.kernel).is_linear or all(map(math.isnan, problem.initial_values.tolist()))
    )


def _generate_restart_solutions(
    model: Model, problem: Problem, first: SolverResult
) -> Iterator[LeastSquaresSolution]:
    """Retry from the same start by variable projection, and then from a searched start."""
    start = solve_by_variable_projection(first.problem)
    solution = solve_least_squares(problem.copy_with_start(start), first.options)
    if solution.result.status == Status.INTERRUPTED:
        return
    yield solution
    solution = _solve_from_searched_start(model, problem, first.options, _RESTART_MESSAGE)
    if solution.result.status != Status.INTERRUPTED:
        yield solution


def _replace_near_constant_fit(
    model: Model, problem: Problem, local: LeastSquaresSolution
) -> LeastSquaresSolution:
    searched = _solve_from_searched_start(model, problem, local.result.options, _CONSTANT_FIT_MESSAGE)
    is_better = searched.result.success and _is_lower_cost_or_first_success(searched, local)
    return searched if is_better and not is_separate_feature(model, local.result, searched.result) else local


def _solve_from_searched_start(
    model: Model, problem: Problem, options: SolverOptions, explanation: str
) -> LeastSquaresSolution:
    start = search_for_start_point(model, problem.copy_without_start())
    solution = solve_least_squares(problem.copy_with_start(start), options)
    message = solution.result.message + explanation
    return solution._replace(result=dataclasses.replace(solution.result, message=message))


def _is_lower_cost_or_first_success(attempt: LeastSquaresSolution, best: LeastSquaresSolution) -> bool:
    if attempt.result.success and not best.result.success and attempt.result.fun <= best.result.fun:
        return True
    return attempt.result.fun < best.result.fun * (1 - _MIN_RESTART_IMPROVEMENT)
