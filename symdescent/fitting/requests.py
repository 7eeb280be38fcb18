"""The arguments of `fit` and `mle` without the data, so that they can be solved for each group of rows."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import sympy as sp

from symdescent.analysis.least_squares import find_sum_of_squares
from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.api.arguments import BoundsLike, StartLike, ValuesLike
from symdescent.api.cost import Cost
from symdescent.api.problem_builder import build_problem
from symdescent.api.solver_arguments import MethodLike
from symdescent.errors import Error
from symdescent.fitting.covariance import make_nan_covariance
from symdescent.fitting.least_squares import fit_least_squares
from symdescent.fitting.model import (
    Columns,
    Model,
    collect_first_axis_lengths,
    copy_small_and_snapshot_large_arrays,
)
from symdescent.fitting.results import Estimate, Fit
from symdescent.ir.index_form import IndexForm, IndexSum, find_referenced_names, make_scalar
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.driver import solve_problem
from symdescent.solvers.least_squares.residuals import count_residuals, has_only_numpy_data
from symdescent.solvers.registry import convert_to_method
lazy from symdescent.fitting.covariance_refinement import refine_minimum_and_invert_hessian
lazy from symdescent.fitting.likelihood_search import minimize_likelihood
lazy from symdescent.fitting.robust import RobustLoss, refit_robustly

_MIN_RESPONSE_MAGNITUDE = 1e-130  # residuals at the round-off level of a smaller one underflow when squared
_MAX_PLAIN_START_MAGNITUDE = 1e300  # excludes NaN, infinity and integers that overflow a float
_MIN_LITERAL_MEAN_ROW_COUNT = 9  # a literal 1/2 belongs to the normal density, but 1/442 does not
_LITERAL_MEAN_TOLERANCE = 1e-9


@dataclass
class FitRequest:
    model: Model
    start: StartLike | None
    bounds: BoundsLike | None
    fixed: ValuesLike | None
    seed: int
    options: SolverOptions
    has_known_errors: bool
    loss: RobustLoss | None
    scale: float | None

    def build_problem(self, values: Columns, start: StartLike | None = None) -> Problem:
        start = self.start if start is None else start
        ranks = tuple([array.ndim for array in values.values()])  # noqa: C409 (faster than a generator)
        form = self.model.cached_forms.get(ranks)
        if form is not None and (x := self._try_flatten_scalar_start_dict(start)) is not None:
            return Problem(Kernel(form, values), x)
        problem = build_problem(self.model.cost, start, values, None, self.bounds, self.fixed, self.seed)
        squares = find_sum_of_squares(problem.kernel.form)
        if squares is None or [len(block.loops) for block in squares.residuals] != [1]:
            raise Error(
                f"{self.model} must give one number per row. Flatten any grid of values with ravel()."
            )
        is_constrained = problem.is_bounded or problem.fixed or self.model.cost._symbol_table.assumptions
        if not is_constrained and not any(problem.shapes.values()) and max(ranks) <= 1:
            self.model.cached_forms[ranks] = problem.kernel.form
        return problem

    def solve(self, values: Columns, start: StartLike | None = None) -> Fit:
        values, snapshot = copy_small_and_snapshot_large_arrays(values)
        problem = self.build_problem(values, start)
        row_count = count_residuals(problem.kernel)
        if row_count < problem.size:
            raise Error(
                f"Cannot estimate {problem.size} parameters ({', '.join(problem.shapes)}) from {row_count} "
                f"{'row' if row_count == 1 else 'rows'}. "
                "Fix some of them, or check that each column's name is spelled as in the data."
            )
        result, covariance = fit_least_squares(
            self.model, problem, self.options, is_start_trusted=start is not None
        )
        if not self.has_known_errors:
            dof = row_count - covariance.rank
            covariance = covariance.scale_errors(math.sqrt(result.fun / dof) if dof > 0 else math.nan)
        fit = Fit(
            **vars(result), cost=self.model.cost, data=values, rows=row_count, covariance_factor=covariance,
            model=self.model, rss=result.fun, has_known_errors=self.has_known_errors,
        )  # fmt: skip
        if result.fun < _MIN_RESPONSE_MAGNITUDE**2:
            _reject_underflowing_response(fit)
        if self.loss is not None:
            fit = refit_robustly(fit, self.loss, problem.initial_values, self.scale, self.bounds)
        if snapshot and has_only_numpy_data(problem.kernel):
            fit.r2, fit.aic  # noqa: B018 (cached now, because the caller may modify the shared arrays)
        fit._snapshot = snapshot
        return fit

    def _try_flatten_scalar_start_dict(self, start: StartLike | None) -> np.ndarray | None:
        """The start as a vector, if it has one finite number per parameter and no option needs validation."""
        if self.bounds is not None or self.fixed is not None or self.seed != 0:
            return None
        if type(start) is not dict or len(start) != len(self.model.parameters):
            return None
        numbers = [start.get(name) for name in self.model.parameters]
        for number in numbers:
            if not (isinstance(number, (float, int)) and abs(number) < _MAX_PLAIN_START_MAGNITUDE):
                return None
        return np.array(numbers, float)


def _reject_underflowing_response(fit: Fit) -> None:
    magnitude = abs(fit.observed).max()
    if 0 < magnitude < _MIN_RESPONSE_MAGNITUDE:
        raise Error(
            f"{fit.model.left} is at most {magnitude:.3g} in magnitude, so its squares underflow. "
            "Use smaller units."
        )


@dataclass
class LikelihoodRequest:
    cost: Cost
    start: StartLike | None
    bounds: BoundsLike | None
    fixed: ValuesLike | None
    seed: int
    options: SolverOptions
    method: MethodLike

    def build_problem(self, values: Columns, start: StartLike | None = None) -> Problem:
        start = self.start if start is None else start
        problem = build_problem(self.cost, start, values, None, self.bounds, self.fixed, self.seed)
        if _is_mean_over_rows(problem.kernel):
            raise Error(
                "The cost is a mean over the rows, which would inflate every standard error by √n. "
                "A negative log-likelihood is a sum: write sum(...), with no division by n."
            )
        return problem

    def solve(self, values: Columns, start: StartLike | None = None) -> Estimate:
        values, snapshot = copy_small_and_snapshot_large_arrays(values)
        problem = self.build_problem(values, start)
        method = self.method if isinstance(self.method, str) else convert_to_method(self.method)
        row_count = _infer_data_row_count(problem.kernel)
        if start is None:
            result = minimize_likelihood(self.cost.expr, problem, row_count, method, self.options)
        else:  # the known solution of a group
            result = solve_problem(problem, method, self.options)
        covariance = make_nan_covariance(problem.size)
        if result.success:
            result, inverse_hessian = refine_minimum_and_invert_hessian(result)
            # At a nonsmooth minimum, such as a median, a singular Hessian does not imply non-identifiability.
            if not (inverse_hessian.unidentified_mask.any() and has_nonsmooth_terms(problem.kernel.form)):
                covariance = inverse_hessian
        estimate = Estimate(
            **vars(result), cost=self.cost, data=values, rows=row_count, covariance_factor=covariance
        )
        estimate._snapshot = snapshot
        return estimate


type Request = FitRequest | LikelihoodRequest


def _infer_data_row_count(kernel: Kernel) -> int:
    """The longest first axis of the data, among those that the cost sums over if there are any."""
    lengths = collect_first_axis_lengths(kernel.values)
    if len(lengths) == 1:
        return lengths.pop()
    sizes = {make_scalar(name): size for name, size in kernel.sizes.items()}
    sum_lengths = [length.xreplace(sizes) for _, length in _find_sum_coefficients_and_lengths(kernel.form)]
    return max([length for length in lengths if length in sum_lengths] or lengths)


def _is_mean_over_rows(kernel: Kernel) -> bool:
    sizes = {make_scalar(name): size for name, size in kernel.sizes.items()}
    row_count = _infer_data_row_count(kernel)
    for coefficient, length in _find_sum_coefficients_and_lengths(kernel.form):
        divides_by_length = any(
            power.exp.is_negative for power in coefficient.atoms(sp.Pow) if power.base == length
        )
        if divides_by_length and length.xreplace(sizes) == row_count:
            return True
        is_literal = coefficient.is_Number and row_count >= _MIN_LITERAL_MEAN_ROW_COUNT
        if is_literal and abs(abs(float(coefficient)) * row_count - 1) < _LITERAL_MEAN_TOLERANCE:
            return True
    return False


@functools.lru_cache(maxsize=256)
def _find_sum_coefficients_and_lengths(form: IndexForm) -> list[tuple[sp.Expr, sp.Expr]]:
    """For each sum that is a term of the cost: the numbers and sizes that multiply it, and its length."""

    def visit_term(term: sp.Expr, coefficient: sp.Expr) -> Iterator[tuple[sp.Expr, sp.Expr]]:
        factors = sp.Mul.make_args(term)
        coefficient *= sp.Mul(
            *(factor for factor in factors if find_referenced_names(factor) <= set(form.sizes))
        )
        for factor in factors:
            if isinstance(factor, IndexSum) and form.depends_on_parameters(term):
                yield coefficient, factor.loop.length
            elif factor.is_Add:
                for inner_term in factor.args:
                    yield from visit_term(inner_term, coefficient)

    return list(visit_term(form.expr, sp.S.One))
