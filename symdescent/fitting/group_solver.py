"""Solves many small least-squares groups together, in native code."""

import numpy as np

from symdescent.fitting.constant_fit import compute_negligible_r2, evaluate_left_side, is_left_side_data
from symdescent.fitting.groups import Groups
from symdescent.fitting.model import Model
from symdescent.fitting.requests import FitRequest
from symdescent.fitting.search_formula import build_model_search_formula
from symdescent.fitting.start_search import choose_random_start_count, sample_candidate_starts
from symdescent.solvers.core.bounds import is_on_bound
from symdescent.solvers.core.linearization import build_parameter_mask
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.status import Status
from symdescent.solvers.least_squares.multistart import MAX_GROUP_JACOBIAN_SIZE, solve_row_groups
from symdescent.solvers.least_squares.residuals import get_sum_of_squares

_FULL_SEARCH_GROUP_COUNT = 16  # with no start, these get a full search, and their solutions seed the rest
_MAX_SEARCH_DIMENSION = 8  # the number of random starts grows with the nonlinear parameters up to here
_REFINED_STARTS_PER_PARAMETER = 3
_MAX_LINEAR_CONDITION_NUMBER = 1e5  # a worse linear fit needs the iterative refinement of a single fit

# A group is refitted alone if its 1 − R² exceeds this multiple of the median, plus the offset.
_OUTLIER_RATIO, _OUTLIER_OFFSET = 10, 0.01
_MAX_REFIT_COUNT = 500


def solve_small_groups(result: Groups, request: FitRequest, problem: Problem) -> None:
    """Fill in the groups that reach a strict minimum. The others keep an empty status."""
    is_small = (result.rows >= problem.size) & (result.rows * problem.size <= MAX_GROUP_JACOBIAN_SIZE)
    indices = np.flatnonzero(is_small)
    if not indices.size:
        return
    is_linear = get_sum_of_squares(problem.kernel).is_linear
    has_start = is_linear or not np.isnan(problem.initial_values).any()
    if has_start:
        start = problem.clip_to_bounds(problem.zero_filled_start)
        _solve_and_store_group_batch(result, request, problem, indices, start[None], refined_count=0)
        if not is_linear and request.options.max_iter is None:
            _refit_near_constant_groups(result, request.model, indices[result.status[indices] != ""])
    else:
        positions = np.unique(np.linspace(0, len(indices) - 1, _FULL_SEARCH_GROUP_COUNT).astype(int))
        result._solve_groups_individually(indices[positions])
    indices = indices[result.status[indices] == ""]
    # A few failures from the user's start are cheap to solve individually.
    max_individual_count = _FULL_SEARCH_GROUP_COUNT if has_start else 0
    if len(indices) > max_individual_count and not is_linear and request.options.max_iter is None:
        searched = Problem(problem.kernel, None, (problem.lower, problem.upper)) if has_start else problem
        _solve_by_multistart(result, request, searched, indices, problem.seed)
        _make_even_parameters_positive(result, request.model, searched, indices)
        _refit_worst_fitting_groups(result, request.model, indices[result.status[indices] != ""])


def _solve_by_multistart(
    result: Groups, request: FitRequest, problem: Problem, indices: np.ndarray, seed: int
) -> None:
    """All groups share one set of starts: the solutions so far, and random points."""
    linear_names = get_sum_of_squares(problem.kernel).linear_parameter_names
    nonlinear_count = problem.size - int(build_parameter_mask(problem.kernel.layout, linear_names).sum())
    start_count = choose_random_start_count(request.model, int(result.rows[indices].max()))
    start_count *= min(nonlinear_count, _MAX_SEARCH_DIMENSION)
    rng, formula = np.random.default_rng(seed), build_model_search_formula(request.model)
    samples = sample_candidate_starts(
        formula, problem, int(result.rows.sum()), start_count, rng, {}, result.row_spans[indices]
    )
    starts = np.vstack([result.x[result.status == Status.CONVERGED][:_FULL_SEARCH_GROUP_COUNT], samples])
    _solve_and_store_group_batch(
        result, request, problem, indices, starts, _REFINED_STARTS_PER_PARAMETER * nonlinear_count
    )


def _make_even_parameters_positive(
    result: Groups, model: Model, problem: Problem, indices: np.ndarray
) -> None:
    """Make a searched parameter positive if the model is even in it, as in the width of a peak."""
    for column, label in enumerate(problem.labels):
        negation = {symbol: -symbol for symbol in model.residual.free_symbols if symbol.name == label}
        is_searched = np.isnan(problem.initial_values[column]) and problem.upper[column] == np.inf
        if negation and is_searched and model.residual.xreplace(negation) == model.residual:
            result.x[indices, column] = abs(result.x[indices, column])


def _refit_worst_fitting_groups(result: Groups, model: Model, indices: np.ndarray) -> None:
    """Shared starts may miss the minimum of an atypical group, so give the worst fits a full search."""
    if not indices.size or not is_left_side_data(model):
        return
    unexplained = _compute_unexplained_fractions(result, model)[indices]
    worst = np.argsort(-unexplained, kind="stable")[:_MAX_REFIT_COUNT]
    is_outlier = unexplained[worst] > _OUTLIER_RATIO * np.median(unexplained) + _OUTLIER_OFFSET
    result._solve_groups_individually(indices[worst[is_outlier]])


def _refit_near_constant_groups(result: Groups, model: Model, indices: np.ndarray) -> None:
    """A single fit follows a start that ends no better than a constant by a search."""
    if not indices.size or not is_left_side_data(model):
        return
    r2 = 1 - _compute_unexplained_fractions(result, model)[indices]
    is_poor = r2 < compute_negligible_r2(result.x.shape[1], result.rows[indices])
    result._solve_groups_individually(indices[is_poor][:_MAX_REFIT_COUNT])


def _compute_unexplained_fractions(result: Groups, model: Model) -> np.ndarray:
    """1 − R² of each group."""
    response = evaluate_left_side(model, result.data).ravel()
    if model.sigma:
        response = response / result.data[model.sigma].ravel()
    if len(response) == 1:
        return np.zeros(len(result.rows))
    first_rows = result.row_spans[:, 0]
    deviations = np.repeat(np.add.reduceat(response, first_rows) / result.rows, result.rows)
    deviations -= response  # in place: these passes are a noticeable part of small fits
    deviations *= deviations
    with np.errstate(all="ignore"):
        return np.nan_to_num(result.fun / np.add.reduceat(deviations, first_rows))


def _solve_and_store_group_batch(
    result: Groups,
    request: FitRequest,
    problem: Problem,
    indices: np.ndarray,
    starts: np.ndarray,
    refined_count: int,
) -> None:
    solutions = solve_row_groups(
        problem, result.row_spans[indices], starts, refined_count, request.options.max_iter
    )
    is_solved = solutions.is_strict_minimum
    if get_sum_of_squares(problem.kernel).is_linear:
        is_solved = is_solved & ~(solutions.condition_numbers > _MAX_LINEAR_CONDITION_NUMBER)
    with np.errstate(all="ignore"):
        active_mask = is_on_bound(solutions.x, problem.lower, problem.upper)
        variances = np.einsum("gij,gij->gi", solutions.inverse_factors, solutions.inverse_factors)
        if not request.has_known_errors:
            dof = result.rows[indices] - problem.size + active_mask.sum(axis=1)
            variances *= np.where(dof > 0, solutions.costs / dof, np.nan)[:, None]
        standard_errors = np.where(active_mask, np.nan, np.sqrt(variances))
    solved = indices[is_solved]
    result.status[solved] = Status.CONVERGED
    result.nit[solved] = solutions.step_counts[is_solved]
    result.fun[solved] = solutions.costs[is_solved]
    result.x[solved] = solutions.x[is_solved]
    result.standard_errors[solved] = standard_errors[is_solved]
