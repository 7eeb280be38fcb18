"""The inner solver of the start search for a likelihood: short Newton runs with no optimality check."""

import itertools
import math

import numpy as np

from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.autodiff import kernel_programs
from symdescent.fitting.search_formula import SearchFormula
from symdescent.solvers.core.bounds import is_bound_active
from symdescent.solvers.core.linearization import build_parameter_mask
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.least_squares.multistart import Candidates, LocalMinimum
from symdescent.solvers.smooth.line_search_run import WolfeSearchRun
from symdescent.solvers.smooth.newton import build_dense_newton_strategy

_OPTIONS = SolverOptions()
_PROJECTION_STEP_COUNT = 5
_MAX_STATIONARY_DECREMENT = 1e-2  # in units of log-likelihood
_CONTINUITY_STEP = 1e-12  # relative
_EIGENVALUE_TOLERANCE = 1e-8  # of the Hessian with unit diagonal


class NewtonMultistartSolver:
    """The counterpart of `MultistartSolver`. Only a stationary point without negative curvature has a cost.

    That excludes a run towards a singularity, such as a component that collapses on one row.
    """

    def __init__(self, problem: Problem, formula: SearchFormula) -> None:
        self._fraction_masks = [
            build_parameter_mask(problem.kernel.layout, names) for names in formula.fraction_groups
        ]
        self.problem = problem = _bound_weights_and_shapes(problem, formula)
        self._strategy = build_dense_newton_strategy(problem)
        self.step_flop_count = self._strategy.step_flop_count
        # These take the role of the linear parameters: they are fitted before the starts are ranked.
        self.linear_mask = ~build_parameter_mask(problem.kernel.layout, formula.shape_names)
        self.lowest_point: LocalMinimum | None = None  # stationary or not

    def refine_best_starts(self, starts: np.ndarray, refined_count: int, max_step_count: int) -> Candidates:
        projected = [self._fit_parameters_of_linear_mask(start) for start in starts]
        points, costs = starts.copy(), np.full(len(starts), np.inf)
        for index in np.argsort([point.cost for point in projected])[:refined_count]:
            if projected[index].cost < np.inf:
                minimum = self.solve_to_strict_minimum(projected[index].x, max_step_count)
                if minimum is not None:
                    points[index], costs[index] = minimum
        return Candidates(points, costs)

    def solve_to_strict_minimum(self, start: np.ndarray, max_step_count: int) -> LocalMinimum | None:
        point = self._take_newton_steps(self.problem.copy_with_start(start), max_step_count)
        if point.cost < (self.lowest_point.cost if self.lowest_point else np.inf):
            self.lowest_point = point
        return point if point.cost < np.inf and is_nearly_stationary(self.problem, point.x) else None

    def evaluate_cost(self, x: np.ndarray) -> float:
        cost = self.problem.compute_value_and_gradient(x)[0]
        return cost if math.isfinite(cost) else math.inf

    def _fit_parameters_of_linear_mask(self, start: np.ndarray) -> LocalMinimum:
        cost = self.evaluate_cost(start)
        if cost == np.inf or not self.linear_mask.any():
            return LocalMinimum(start, cost)
        problem = self.problem.copy_with_start(start).copy_with_bounds(
            np.where(self.linear_mask, self.problem.lower, start),
            np.where(self.linear_mask, self.problem.upper, start),
        )
        return self._take_newton_steps(problem, _PROJECTION_STEP_COUNT)

    def _take_newton_steps(self, problem: Problem, step_count: int) -> LocalMinimum:
        run = WolfeSearchRun(problem, _OPTIONS, self._strategy)
        run.progress.chunk_end = step_count
        run.advance_chunk()
        x = run.progress.best_x
        has_negative_weight = any(x[mask].sum() > 1 for mask in self._fraction_masks if mask.sum() > 1)
        return LocalMinimum(x, np.inf if has_negative_weight else run.progress.best_fun)


def _bound_weights_and_shapes(problem: Problem, formula: SearchFormula) -> Problem:
    """With a negative weight or shape the formula is no density, and its cost is often unbounded below."""
    layout, is_missing = problem.kernel.layout, np.isnan(problem.initial_values)
    is_fraction = is_missing & build_parameter_mask(layout, itertools.chain(*formula.fraction_groups))
    is_positive = is_fraction | (is_missing & build_parameter_mask(layout, formula.positive_names))
    if not is_positive.any():
        return problem
    lower = np.where(is_positive, np.clip(0, problem.lower, problem.upper), problem.lower)
    upper = np.where(is_fraction, np.clip(1, problem.lower, problem.upper), problem.upper)
    return Problem(problem.kernel, problem.initial_values, (lower, upper), problem.seed)


def is_nearly_stationary(problem: Problem, x: np.ndarray) -> bool:
    """True near a minimum or a finite infimum. Near a singularity the cost is concave or steep."""
    if has_nonsmooth_terms(problem.kernel.form):  # the gradient need not vanish, so test continuity instead
        points = problem.clip_to_bounds(np.outer([1 - _CONTINUITY_STEP, 1, 1 + _CONTINUITY_STEP], x))
        with np.errstate(invalid="ignore"):
            return bool(np.ptp([problem.compute_value_and_gradient(point)[0] for point in points]) < 1)
    evaluation = problem.get_evaluator(kernel_programs.build_hessian_program).evaluate(x)
    is_free = ~is_bound_active(x, evaluation.gradient, problem.lower, problem.upper)
    hessian = evaluation.hessian[np.ix_(is_free, is_free)]
    with np.errstate(all="ignore"):
        scales = np.sqrt(abs(hessian.diagonal()))
        scales[scales == 0] = 1.0
        hessian, gradient = hessian / scales / scales[:, None], evaluation.gradient[is_free] / scales
        if not (np.isfinite(hessian).all() and np.isfinite(gradient).all()):
            return False
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        decrement = ((gradient @ eigenvectors) ** 2 / (abs(eigenvalues) + _EIGENVALUE_TOLERANCE)).sum()
    is_semidefinite = (eigenvalues > -math.sqrt(_EIGENVALUE_TOLERANCE)).all()
    return bool(is_semidefinite and decrement < _MAX_STATIONARY_DECREMENT)
