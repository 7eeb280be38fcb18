"""The minimum of a negative log-likelihood, from any start or none."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import sympy as sp

from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.errors import Error
from symdescent.fitting.covariance import invert_hessian
from symdescent.fitting.search_formula import SearchFormula, build_likelihood_search_formula
from symdescent.ir.index_form import IndexForm, find_references, get_reference_name
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.bounds import is_on_bound
from symdescent.solvers.core.linearization import build_parameter_mask
from symdescent.solvers.core.method import Method
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.restarts import select_best_restart
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.core.status import Status
from symdescent.solvers.driver import solve_problem
from symdescent.solvers.least_squares.residuals import draw_stratified_rows, has_only_numpy_data
lazy from symdescent.analysis.convexity import prove_convexity
lazy from symdescent.fitting.newton_multistart import NewtonMultistartSolver, is_nearly_stationary
lazy from symdescent.fitting.start_search import SearchEffort, run_start_search

_MAX_SEARCHED_PARAMETER_COUNT = 40
_MAX_SEARCH_ROW_COUNT = 4096
_BATCH_SIZE = 24  # random starts
_MAX_STALL_COUNT = 4  # rounds
_MAX_ONE_ROUND_SIZE = 2  # parameters of a single component, such as a location and a scale
_COST_TOLERANCE = 1e-6  # in units of log-likelihood
_MAX_EDGE_DISTANCE = 1e-6  # of a threshold from the extreme row, relative to the range of the column

# Decreases in cost.
_MIN_SIGNIFICANT_GAIN = 12.5  # 5 standard errors; the largest of many fluctuations reaches 3 or 4
_MIN_GAIN_PER_ROW = 0.5  # a term that is smaller than the noise, on average over the rows
_MIN_GAIN_RATIO = 4
_MIN_EDGE_GAIN = 1.0

_FAILED_START_MESSAGE = " The given start led to no minimum, so other starts were searched."
_POOR_START_MESSAGE = (
    " The given start led to a fit that is hardly better than one without its nonlinear terms, "
    "so other starts were searched."
)
_THRESHOLD_MESSAGE = (
    " This is an interior minimum. It is preferred to the edge where {edge}, at which the likelihood can be "
    "singular."
)
_NO_INTERIOR_MINIMUM_MESSAGE = (
    "The likelihood is singular where {edge}, and the search found no interior minimum. "
    "Fix {parameter}, or bound it away from the data."
)
_SINGULARITY_MESSAGE = (
    " This is an interior minimum. It is preferred to a singular edge, where the cost is lower "
    "but has no minimum."
)


def minimize_likelihood(
    cost: sp.Expr, problem: Problem, row_count: int, method: Method | str, options: SolverOptions
) -> SolverResult:
    """Solve from the given or default start, unless the formula or the outcome calls for a start search."""
    if (
        options.max_iter is not None
        or problem.size > _MAX_SEARCHED_PARAMETER_COUNT
        or not has_only_numpy_data(problem.kernel)
    ):
        return solve_problem(problem, method, options)
    formula = _build_formula(cost, problem.kernel.form)
    search = _LikelihoodSearch(formula, row_count, method, options)
    attempts = search.generate_results(problem)
    result = select_best_restart(next(attempts), attempts, search.is_improvement, search.is_final)
    result.message = search.add_edge_explanation(result)
    return result


@functools.lru_cache(maxsize=256)
def _build_formula(cost: sp.Expr, form: IndexForm) -> SearchFormula:
    columns = frozenset(array.name for array in form.data if array.axes)
    return build_likelihood_search_formula(cost, columns, form.parameter_names)


@dataclasses.dataclass
class _LikelihoodSearch:
    formula: SearchFormula
    row_count: int
    method: Method | str
    options: SolverOptions
    has_given_start: bool = False
    lowest_cost: float = np.inf  # on all rows, of any point that a search reached

    def generate_results(self, problem: Problem) -> Iterator[SolverResult]:
        """At least one result, in the order in which the starts are likely to succeed."""
        is_missing = np.isnan(problem.initial_values)
        self.has_given_start = not is_missing.all()
        can_search = functools.partial(_may_benefit_from_search, problem.kernel.form)
        is_search_first = is_missing.any() and self.formula.may_have_local_minima and can_search()
        result = self._solve_from_searched_start(problem) if is_search_first else None
        if result is not None:
            yield result
        start_error = None
        try:
            result = solve_problem(problem, self.method, self.options)
        except Error as error:  # the default start is outside the domain
            if not is_missing.any():
                raise
            start_error = error
        else:
            yield result
        should_search = not is_search_first and is_missing.any() and (start_error or can_search())
        if should_search and (searched := self._solve_from_searched_start(problem)) is not None:
            result = searched
            yield result
        if result is None:
            assert start_error is not None
            raise start_error
        if self.has_given_start and can_search():
            message = _POOR_START_MESSAGE if result.success else _FAILED_START_MESSAGE
            self.has_given_start = False
            if (result := self._solve_from_searched_start(problem.copy_without_start())) is not None:
                yield dataclasses.replace(result, message=result.message + message)

    def is_final(self, result: SolverResult) -> bool:
        """A minimum is final unless it comes from a given start, and a term of the model explains little."""
        if not (result.success and self.has_given_start):
            return result.success or result.status == Status.INTERRUPTED
        row_count = 0 if self.formula.response is None else self.row_count
        return self._estimate_amplitude_gain(result) > max(
            _MIN_SIGNIFICANT_GAIN, _MIN_GAIN_PER_ROW * row_count
        )

    def is_improvement(self, attempt: SolverResult, best: SolverResult) -> bool:
        """A lower cost wins, except that a run towards a singularity loses to any other."""
        if attempt.status == Status.INTERRUPTED:
            return True
        if _is_near_singularity(attempt):
            return False
        if not best.success:
            return _is_near_singularity(best) or attempt.fun < best.fun - _COST_TOLERANCE
        gain = self._estimate_amplitude_gain(
            best
        )  # a significant feature is the user's choice, unless dwarfed
        margin = _MIN_GAIN_RATIO * gain if gain > _MIN_SIGNIFICANT_GAIN else _COST_TOLERANCE
        return attempt.success and attempt.fun < best.fun - margin

    def _estimate_amplitude_gain(self, result: SolverResult) -> float:
        """The least increase in cost from setting one amplitude to 0, by the Wald approximation."""
        if not self.formula.amplitude_names:
            return np.inf
        problem, x = result.problem, result.x
        active_mask = is_on_bound(x, problem.lower, problem.upper)
        errors = invert_hessian(problem.kernel.hessian(x), active_mask).standard_errors
        mask = build_parameter_mask(problem.kernel.layout, self.formula.amplitude_names)
        return float(np.square(np.nan_to_num(x[mask] / errors[mask])).min() / 2)

    def add_edge_explanation(self, result: SolverResult) -> str:
        """The message of `result`, with what the search found about singularities."""
        if self.lowest_cost == np.inf:
            return result.message
        for parameter, column, is_lower in self.formula.thresholds:
            values = result.problem.kernel.values[column]
            edge = f"{parameter} reaches the {'smallest' if is_lower else 'largest'} {column}"
            if result.success:
                return result.message + _THRESHOLD_MESSAGE.format(edge=edge)
            gap = np.abs(result.params[parameter] - (values.min() if is_lower else values.max())).min()
            if result.status != Status.INTERRUPTED and gap <= _MAX_EDGE_DISTANCE * np.ptp(values):
                return _NO_INTERIOR_MINIMUM_MESSAGE.format(edge=edge, parameter=parameter)
        is_above_edge = result.success and self.lowest_cost < result.fun - _MIN_EDGE_GAIN
        return result.message + _SINGULARITY_MESSAGE if is_above_edge else result.message

    def _solve_from_searched_start(self, problem: Problem) -> SolverResult | None:
        """None if the cost is not finite at any sampled point."""
        solver = NewtonMultistartSolver(_subsample_rows(problem, self.row_count), self.formula)
        is_multimodal = bool(self.formula.amplitude_names or self.formula.periodic_arguments)
        stall_count = _MAX_STALL_COUNT if is_multimodal else int(problem.size > _MAX_ONE_ROUND_SIZE)
        effort = SearchEffort(_BATCH_SIZE, stall_count)
        start = run_start_search(self.formula, solver, problem, self.row_count, effort)
        if solver.lowest_point is None:
            return None
        lowest_cost = problem.compute_value_and_gradient(solver.lowest_point.x)[0]
        self.lowest_cost = min(self.lowest_cost, lowest_cost)
        start = solver.lowest_point.x if start is None else start
        if not np.isfinite(problem.compute_value_and_gradient(start)[0]):
            return None
        return solve_problem(problem.copy_with_start(start), self.method, self.options)


def _may_benefit_from_search(form: IndexForm) -> bool:
    return prove_convexity(form) is None


def _is_near_singularity(result: SolverResult) -> bool:
    if result.status == Status.UNBOUNDED and has_nonsmooth_terms(result.problem.kernel.form):
        return True  # there is no Hessian to tell a singularity from a finite infimum
    return not (result.success or is_nearly_stationary(result.problem, result.x))


def _subsample_rows(problem: Problem, row_count: int) -> Problem:
    """A stratified sample of the rows, and the extreme rows of each column, which delimit the domain."""
    kernel = problem.kernel
    names = [name for name, array in kernel.values.items() if array.shape[:1] == (row_count,)]
    reads_other_rows = any(
        not reference.indices[0].is_Symbol
        for reference in find_references(kernel.form.expr)
        if get_reference_name(reference) in names
    )
    if row_count <= _MAX_SEARCH_ROW_COUNT or reads_other_rows or kernel.form.index_array_names:
        return problem
    if not all(array.shape[0].is_Symbol for array in kernel.form.data if array.name in names):
        return problem
    columns = [kernel.values[name] for name in names if kernel.values[name].ndim == 1]
    extreme_rows = [row for column in columns for row in (column.argmin(), column.argmax())]
    rows = np.union1d(draw_stratified_rows(row_count, _MAX_SEARCH_ROW_COUNT), np.array(extreme_rows, int))
    values = kernel.values | {name: kernel.values[name][rows] for name in names}
    sample = Kernel(kernel.form, values, kernel.parameter_shapes)
    return Problem(sample, problem.initial_values, (problem.lower, problem.upper), problem.seed)
