"""Robust regression: M-estimation with a MAD scale (Huber, Robust Statistics, 1981) and sandwich errors."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.api.arguments import BoundsLike
from symdescent.api.binding import cache_parsed_text
from symdescent.api.cost import Cost
from symdescent.api.problem_builder import build_problem
from symdescent.autodiff import kernel_programs
from symdescent.data import Data
from symdescent.errors import Error
from symdescent.fitting.covariance import CovarianceFactor, make_nan_covariance
from symdescent.fitting.covariance_refinement import refine_minimum_and_invert_hessian
from symdescent.fitting.model import Model, evaluate_per_row, extract_row_summand, list_symbol_names
from symdescent.fitting.results import Fit, ParameterValue
from symdescent.fitting.start_search import search_for_start_point, solve_by_variable_projection
from symdescent.frontend import notation, parser
from symdescent.ir.traversal import substitute_subexpressions
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.core.status import Status
from symdescent.solvers.driver import solve_problem
from symdescent.solvers.least_squares.residuals import (
    get_sum_of_squares,
    has_only_numpy_data,
    is_row_separable,
    select_kernel_rows,
    subsample_problem_rows,
    subsample_rows_for_search,
)
from symdescent.solvers.least_squares.solve import linearize_residuals
from symdescent.solvers.optimality.identifiability import mark_unbounded_if_unidentified

type _Params = dict[str, ParameterValue]

# The tuning constants give 95% of the efficiency of least squares for normal errors.
LOSS_FORMULAS = {
    "huber": "where(r^2 <= 1.345^2, r^2/2, 1.345*abs(r) - 1.345^2/2)",
    "soft_l1": "r^2/(1 + sqrt(1 + (r/1.287)^2))",
    "cauchy": "2.385^2/2*log(1 + (r/2.385)^2)",
    "tukey": "where(r^2 <= 4.685^2, r^2/2 - r^4/(2*4.685^2) + r^6/(6*4.685^4), 4.685^2/6)",
}
_NORMAL_QUARTILE = 0.6744897501960817  # makes the MAD consistent for the standard deviation
_SCALE_SAMPLE_ROW_COUNT = 1_000_000  # of data that are not in memory
_MAX_STORED_JACOBIAN_SIZE = 2**24  # entries; 128 MB
_RETAINED_FRACTIONS = (0.95, 0.8, 0.65)  # of the rows, in the trimmed fits
_MAX_HUBER_SCALE_RATIO = 3  # a larger increase in scale means that leverage points attracted the Huber fit

# The fixed-point iteration on the scale.
_MAX_ROUND_COUNT = 200
_ROUNDS_BEFORE_BISECTION = 20  # on a few rows, the plain iteration may cycle
_MIN_RELATIVE_SCALE = 1e-9  # if most rows are fitted exactly, the scale would otherwise converge to 0
_MIN_SCALE_TOLERANCE, _MAX_SCALE_TOLERANCE = 1e-9, 1e-4  # relative
_RESIDUAL_ROUNDOFF = 1e-15  # relative to the terms that cancel in a residual

# A loss is smooth if its derivative changes by a small fraction of its range across a tiny interval at 0.
_SMOOTHNESS_RADIUS = 1e-12
_MAX_DERIVATIVE_JUMP = 1e-9


@dataclass(frozen=True)
class RobustLoss:
    formula: sp.Expr
    is_built_in: bool

    @property
    def is_smooth_at_zero(self) -> bool:
        """False for |r|, whose standard errors would need the density of the residuals at 0."""
        if self.is_built_in:
            return True
        compute_derivative = Cost(self.formula).compile().gradient
        jump, change = (
            abs(compute_derivative([r]) - compute_derivative([-r]))[0] for r in (_SMOOTHNESS_RADIUS, 1.0)
        )
        return bool(jump <= _MAX_DERIVATIVE_JUMP * change)


class _ScaledSolution(NamedTuple):
    result: SolverResult
    inverse_hessian: CovarianceFactor
    scale: float


def convert_to_robust_loss(loss: object) -> RobustLoss:
    if not isinstance(loss, str | sp.Expr):
        raise _make_invalid_loss_error(loss)
    return _parse_loss(loss)


@cache_parsed_text(max_size=64)
def _parse_loss(loss: str | sp.Expr) -> RobustLoss:
    formula = parser.parse_expression(LOSS_FORMULAS.get(loss, loss)) if isinstance(loss, str) else loss
    if formula.is_Symbol or len(list_symbol_names(formula)) != 1:
        raise _make_invalid_loss_error(loss)
    return RobustLoss(formula, is_built_in=loss in LOSS_FORMULAS)


def _make_invalid_loss_error(loss: object) -> Error:
    return Error(
        f"loss must be one of {', '.join(LOSS_FORMULAS)}, or a formula in the residual r alone; not {loss!r}."
    )


def refit_robustly(
    fit: Fit, loss: RobustLoss, initial_values: np.ndarray, scale: float | None, bounds: BoundsLike | None
) -> Fit:
    """Refit a least-squares `fit`. Huber's loss comes first, since it has no local minimum at an outlier."""
    huber = _parse_loss("huber")
    start = fit.params
    if not (loss == huber and get_sum_of_squares(fit.problem.kernel).is_linear):  # that case is convex
        starts = [start, *_fit_on_rows_without_extreme_responses(fit, initial_values)]
        start = min(starts, key=functools.partial(_estimate_mad_scale, fit))
    solution = _alternate_fit_and_scale(fit, huber, start, scale, bounds)
    if loss != huber:
        huber_params = solution.result.params
        if not _estimate_mad_scale(fit, huber_params) > _MAX_HUBER_SCALE_RATIO * _estimate_mad_scale(
            fit, start
        ):
            start = huber_params
        solution = _alternate_fit_and_scale(fit, loss, start, scale, bounds)
    result = solution.result
    if result.success and not fit.covariance_factor.unidentified_mask.any():
        result = mark_unbounded_if_unidentified(result, linearize_residuals(fit.problem, result.x))
    if result.success:
        covariance = _compute_sandwich_covariance(result, solution.inverse_hessian, fit.rows)
    else:
        covariance = make_nan_covariance(len(result.x))
    return dataclasses.replace(
        fit,
        **{field.name: getattr(result, field.name) for field in dataclasses.fields(SolverResult)},
        cost=_build_robust_cost(loss, fit.model),
        covariance_factor=covariance,
        rss=float(fit.problem.kernel.create_evaluator(kernel_programs.build_value_program)(result.x)[0]),
        loss=loss.formula,
        scale=solution.scale,
    )


def _alternate_fit_and_scale(
    fit: Fit, loss: RobustLoss, params: _Params, fixed_scale: float | None, bounds: BoundsLike | None
) -> _ScaledSolution:
    """Minimize at one scale and re-estimate the scale from the residuals, until it converges."""
    cost, scale_name = _build_robust_cost(loss, fit.model), fit.model.make_unique_name("scale")
    min_scale = _MIN_RELATIVE_SCALE * _estimate_response_dispersion(fit)
    next_scale = fixed_scale or max(_estimate_mad_scale(fit, params), min_scale)
    roundoff = _RESIDUAL_ROUNDOFF * _estimate_cancellation_magnitude(fit, params)
    tolerance = min(_MIN_SCALE_TOLERANCE + roundoff / next_scale, _MAX_SCALE_TOLERANCE)
    is_smooth, inverse_hessian = loss.is_smooth_at_zero, make_nan_covariance(fit.problem.size)
    lower_scale, upper_scale = 0.0, np.inf  # a bracket of the fixed point
    for round_index in range(_MAX_ROUND_COUNT):
        scale = next_scale
        start = {name: params[name] for name in fit.problem.shapes}
        values = {**fit.data, scale_name: scale}
        problem = build_problem(cost, start, values, None, bounds, fit.problem.fixed or None)
        result = solve_problem(problem, "newton" if loss.is_built_in else "auto", fit.options)
        if result.success and is_smooth:
            result, inverse_hessian = refine_minimum_and_invert_hessian(result)
        params = result.params
        next_scale = fixed_scale or max(_estimate_mad_scale(fit, params), min_scale)
        if next_scale > scale:
            lower_scale = scale
        else:
            upper_scale = scale
        if round_index >= _ROUNDS_BEFORE_BISECTION and 0 < lower_scale < upper_scale < np.inf:
            next_scale = (lower_scale + upper_scale) / 2
        if abs(next_scale - scale) <= tolerance * next_scale or result.status == Status.INTERRUPTED:
            return _ScaledSolution(result, inverse_hessian, scale)
    message = (
        f"The scale of the residuals, now {scale:.3g}, did not converge in {_MAX_ROUND_COUNT} iterations. "
        "Pass it as scale=."
    )
    result = dataclasses.replace(result, status=Status.STALLED, success=False, message=message)
    return _ScaledSolution(result, inverse_hessian, scale)


def _compute_sandwich_covariance(
    result: SolverResult, inverse_hessian: CovarianceFactor, row_count: int
) -> CovarianceFactor:
    """H⁻¹ (Σ g gᵀ) H⁻¹ · n/(n − p), where g is the score: the gradient of one row's loss."""
    problem, basis = result.problem, inverse_hessian.factor
    terms = extract_row_summand(problem.kernel.form)
    if has_only_numpy_data(problem.kernel) and row_count * problem.size <= _MAX_STORED_JACOBIAN_SIZE:
        # Whitening the scores before their outer product loses half as many digits.
        evaluator = problem.get_evaluator(kernel_programs.build_jacobian_program, terms)
        whitened_scores = basis.T @ evaluator.evaluate_residuals(result.x).jacobian.T
        score_covariance = whitened_scores @ whitened_scores.T
    else:
        evaluator = problem.get_evaluator(kernel_programs.build_gauss_newton_program, terms)
        score_covariance = basis.T @ evaluator.evaluate(result.x).hessian @ basis / 2
    dof = row_count - inverse_hessian.rank
    if dof <= 0 or not np.isfinite(score_covariance).all():
        return make_nan_covariance(problem.size)
    eigenvalues, eigenvectors = np.linalg.eigh(score_covariance * row_count / dof)
    return inverse_hessian._replace(factor=basis @ eigenvectors * np.sqrt(eigenvalues.clip(0)))


@functools.lru_cache(maxsize=64)
def _build_robust_cost(loss: RobustLoss, model: Model) -> Cost:
    scaled_residual = model.residual / sp.Symbol(model.make_unique_name("scale"))
    row_loss = substitute_subexpressions(
        loss.formula, dict.fromkeys(loss.formula.free_symbols, scaled_residual)
    )
    return Cost(notation.sum(row_loss), model.parameters)


def _fit_on_rows_without_extreme_responses(fit: Fit, initial_values: np.ndarray) -> list[_Params]:
    """Least-squares fits without the rows of most extreme response, which may be outliers."""
    problem = fit.problem
    if not is_row_separable(problem.kernel):
        return []
    kernel = subsample_rows_for_search(problem).kernel
    response = evaluate_per_row(fit.model.left, Data(kernel.values), fit.params).values
    order = np.argsort(abs(response - np.median(response)), kind="stable")
    starts = []
    for row_count in sorted({int(fraction * len(order)) for fraction in _RETAINED_FRACTIONS}):
        if row_count > problem.size:
            trimmed_kernel = select_kernel_rows(kernel, np.sort(order[:row_count]))
            trimmed = Problem(trimmed_kernel, initial_values, (problem.lower, problem.upper))
            x = solve_by_variable_projection(
                trimmed.copy_with_start(search_for_start_point(fit.model, trimmed))
            )
            starts.append(problem.unpack_parameters(x))
    return starts


def _estimate_cancellation_magnitude(fit: Fit, params: _Params) -> float:
    """The RMS magnitude of the terms that cancel in a residual, which sets its round-off error."""
    linearization = linearize_residuals(fit.problem, fit.problem.kernel.layout.pack(params))
    return 0.0 if linearization is None else linearization.cancelling_term_norm / fit.rows**0.5


def _estimate_mad_scale(fit: Fit, params: _Params) -> float:
    magnitudes = abs(_evaluate_on_sampled_rows(fit, fit.model.residual, params))
    return float(np.median(magnitudes)) / _NORMAL_QUARTILE if np.isfinite(magnitudes).all() else np.inf


def _estimate_response_dispersion(fit: Fit) -> float:
    """A positive measure of the dispersion of the left side, in the units of the residuals."""
    response = _evaluate_on_sampled_rows(fit, fit.model.weighted_response, fit.params)
    deviations = abs(response - np.median(response))
    return float(np.median(deviations) or deviations.mean() or abs(response).mean() or 1.0)


def _evaluate_on_sampled_rows(fit: Fit, expr: sp.Expr, params: _Params) -> np.ndarray:
    problem = fit.problem
    if not has_only_numpy_data(problem.kernel):
        problem = subsample_problem_rows(problem, _SCALE_SAMPLE_ROW_COUNT)
    return evaluate_per_row(expr, Data(problem.kernel.values), params).values
