"""The results of `fit` and `mle`."""

import math
import numbers
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import ClassVar, NamedTuple, overload

import numpy as np
import sympy as sp
lazy from scipy.special import stdtrit

from symdescent.api.arguments import DataSource
from symdescent.api.cost import Cost
from symdescent.api.problem_builder import build_problem
from symdescent.api.result import Result
from symdescent.data import Data
from symdescent.errors import Error
from symdescent.fitting.covariance import CovarianceFactor
from symdescent.fitting.model import Columns, Model, evaluate_per_row, list_symbol_names
from symdescent.solvers.driver import solve_problem
lazy from symdescent.api import verbose
lazy from symdescent.fitting.profile_intervals import estimate_distance_from_bound, find_profile_endpoint
lazy from symdescent.printing import document, estimate_layout

type ParameterValue = float | np.ndarray


@dataclass(eq=False, repr=False)
class Estimate(Result):
    """A `Result` with the uncertainty of its parameters, which is NaN wherever the data do not determine it.

    `cov` and `corr` are in the order of `x`. `data` holds the columns that were used.

    >>> import symdescent as sd
    >>> result = sd.mle("sum((y - mu)^2/2)", {"y": [1, 2, 4, 5]})
    >>> result.params, result.stderr
    ({'mu': 3.0}, {'mu': 0.5})
    """

    data: Columns
    rows: int
    covariance_factor: CovarianceFactor
    _report_title: ClassVar[str] = "Maximum likelihood"

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.data)

    @cached_property
    def stderr(self) -> dict[str, ParameterValue]:
        """The standard error of each free parameter."""
        return self.problem.kernel.unpack(self.covariance_factor.standard_errors)

    @property
    def cov(self) -> np.ndarray:
        return self.covariance_factor.covariance

    @property
    def corr(self) -> np.ndarray:
        return self.covariance_factor.correlation

    @property
    def unidentified(self) -> list[str]:
        """The parameters that are not identifiable from the data."""
        return list(compress(self.problem.labels, self.covariance_factor.unidentified_mask))

    @property
    def on_bound(self) -> list[str]:
        return list(compress(self.problem.labels, self.covariance_factor.active_bound_mask))

    @property
    def dof(self) -> int:
        """The residual degrees of freedom: the number of rows minus the rank of the covariance."""
        return self.rows - self.covariance_factor.rank

    @property
    def aic(self) -> float:
        return 2 * self.fun + 2 * self.covariance_factor.rank

    def confint(
        self, level: float = 0.95, profile: bool = False
    ) -> dict[str, tuple[ParameterValue, ParameterValue]]:
        """(lower, upper) for each free parameter: the Wald interval, or the profile likelihood interval."""
        quantile = self._compute_t_quantile("level", level)
        half_widths = quantile * self.covariance_factor.standard_errors
        endpoints = np.array([self.x - half_widths, self.x + half_widths])
        if profile:
            self._require_unmodified_data()
            cost_increase = quantile**2 * self._get_one_sigma_cost_increase()
            if self.success:
                for index in np.flatnonzero(self.covariance_factor.active_bound_mask).tolist():
                    half_widths[index] = estimate_distance_from_bound(self, index, cost_increase)
            for index in np.flatnonzero(half_widths > 0).tolist():
                endpoints[:, index] = [
                    find_profile_endpoint(self, index, sign * half_widths[index], cost_increase)
                    for sign in (-1, 1)
                ]
        lower, upper = map(self.problem.kernel.unpack, self.problem.clip_to_bounds(endpoints))
        return {name: (lower[name], upper[name]) for name in lower}

    def _build_document(self) -> document.Document:
        missing_error_cause = ""
        if np.isnan(self.covariance_factor.factor).any():
            missing_error_cause = (
                "no degree of freedom is left" if self.dof <= 0 else "the cost is nonsmooth at its minimum"
            )
        summary = estimate_layout.EstimateSummary(
            statement=self._build_problem_statement(),
            columns=self.columns,
            row_count=self.rows,
            standard_errors=self.covariance_factor.standard_errors,
            intervals=self.confint(),
            correlations=self.corr,
            unidentified_labels=self.unidentified,
            bound_labels=self.on_bound,
            statistics=self._format_goodness_of_fit_statistics() if self.success else [],
            missing_error_cause=missing_error_cause,
        )
        return estimate_layout.build_estimate_document(self, summary)

    def _build_problem_statement(self) -> document.Statement:
        return document.Statement(format_likelihood_title(self.cost))

    def _format_goodness_of_fit_statistics(self) -> list[str]:
        return [f"-log L = {self.fun:z.8g}", f"AIC = {self.aic:.8g}"]

    def _print_verbose_output(self) -> None:
        verbose.print_derivation(self.cost, self.problem, self.method, self.options)
        verbose.print_update_rule(self.method, self.problem, self.options)
        verbose.print_iterates(self)
        verbose.print_document(self._build_document(), end="\n")

    def _get_one_sigma_cost_increase(self) -> float:
        return 0.5

    def _get_error_degrees_of_freedom(self) -> float:
        return math.inf

    def _compute_t_quantile(self, argument_name: str, level: float) -> float:
        if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
            raise Error(
                f"{argument_name} must be a probability between 0 and 1, such as 0.95; not {level!r}."
            )
        return -float(stdtrit(self._get_error_degrees_of_freedom(), (1 - float(level)) / 2))


def format_likelihood_title(cost: Cost) -> str:
    return f"Maximum likelihood for {cost.source_text}"


def build_model_statement(model: Model) -> document.Statement:
    return document.Statement(f"Fit of {model}", document.make_expression_math(model.equation))


class Band(NamedTuple):
    """A prediction with its pointwise confidence band."""

    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(eq=False, repr=False)
class Fit(Estimate):
    """A fitted `model`. With `sigma`, `rss` is χ² and `r2` is weighted.

    >>> import symdescent as sd
    >>> result = sd.fit("y = a*x + b", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 7]})
    >>> round(result.r2, 4), result.predict({"x": [10]}).round(6)
    (0.9627, array([19.9]))
    """

    model: Model
    rss: float
    has_known_errors: bool  # whether sigma is absolute
    loss: sp.Expr | None = None
    scale: float | None = None  # of the residuals, under a robust loss
    _report_title: ClassVar[str] = "Curve fit"

    @property
    def columns(self) -> tuple[str, ...]:
        return self.model.columns

    @property
    def sigma(self) -> np.ndarray | None:
        return self.data[self.model.sigma] if self.model.sigma else None

    @property
    def observed(self) -> np.ndarray:
        """The left side on each row."""
        self._require_unmodified_data()
        return evaluate_per_row(self.model.left, Data(self.data), self.params).values

    @property
    def residuals(self) -> np.ndarray:
        """The left side minus the right side, on each row."""
        return self.observed - self.predict(self.data)

    @cached_property
    def r2(self) -> float:
        """The coefficient of determination, about the mean of the left side."""
        model = self.model
        left_names = set(list_symbol_names(model.left))
        if not left_names or not left_names <= set(model.columns):
            return math.nan
        mean = model.make_unique_name("mean")
        null_model = Model(model.left, sp.Symbol(mean), model.columns, (mean,), model.sigma)
        total_squares = solve_problem(build_problem(null_model.cost, {mean: 0.0}, self.data), "lm").fun
        return 1 - self.rss / total_squares if total_squares > 0 else math.nan

    @cached_property
    def aic(self) -> float:
        """−2 log L + 2p for normal errors. NaN under a robust loss, which is not a likelihood."""
        if self.loss is not None:
            return math.nan
        with np.errstate(divide="ignore"):
            deviance = self.rss if self.has_known_errors else self.rows * (1 + np.log(self.rss / self.rows))
        mean_log_variance = 0.0 if self.sigma is None else 2 * float(np.log(self.sigma).mean())
        normalization = self.rows * (math.log(2 * math.pi) + mean_log_variance)
        return float(deviance + normalization + 2 * self.covariance_factor.rank)

    @overload
    def predict(self, data: DataSource, band: None = None) -> np.ndarray: ...
    @overload
    def predict(self, data: DataSource, band: float) -> Band: ...
    def predict(self, data: DataSource, band: float | None = None) -> np.ndarray | Band:
        """The right side on new data. With `band=0.95`, also the limits of its confidence band."""
        right, aliases = self.model.prediction_expression
        if right != self.model.right:  # it aggregates the fitted rows
            self._require_unmodified_data()
        columns, shape = self._prepare_prediction_data(Data(data), right)
        params = self.params | {alias: self.data[name] for alias, name in aliases.items()}
        wrt = () if band is None else tuple(self.problem.shapes)
        values, derivatives = evaluate_per_row(right, columns, params, wrt)
        if band is None:
            return values.reshape(shape)
        gradients = np.zeros((self.problem.size, len(values)))
        for name, derivative in derivatives.items():
            gradients[self.problem.kernel.layout.slices[name]] = derivative
        half_widths = self._compute_t_quantile("band", band) * self.covariance_factor.propagate_errors(
            gradients
        )
        return Band(*(curve.reshape(shape) for curve in (values, values - half_widths, values + half_widths)))

    def _prepare_prediction_data(self, data: Data, right: sp.Expr) -> tuple[Data, tuple[int, ...]]:
        """The data with any grid flattened, and the shape of the prediction. Scalars default to the fit's."""
        values = {name: array for name, array in self.data.items() if not array.ndim}
        for name in list_symbol_names(right, self.data):
            if name in self.data and (name in data or name not in values):
                values[name] = data.get_array(name)
        fitted_values = self.problem.kernel.values
        vectors = {
            name: array
            for name, array in values.items()
            if array.ndim and fitted_values.get(name, array).ndim < 2
        }
        shapes = {array.shape for array in vectors.values()}
        if len(shapes) != 1 or (shape := shapes.pop())[1:] in ((), (1,)):
            return Data(values), (-1,)
        return Data(values | {name: array.ravel() for name, array in vectors.items()}), shape

    def _build_problem_statement(self) -> document.Statement:
        return build_model_statement(self.model)

    def _format_goodness_of_fit_statistics(self) -> list[str]:
        statistics = [f"{'RSS' if self.sigma is None else 'χ²'} = {self.rss:.6g}", f"dof = {self.dof}"]
        if self.sigma is not None and self.dof > 0:
            statistics.append(f"χ²/dof = {self.rss / self.dof:.4g}")
        if math.isfinite(self.r2):
            statistics.append(f"R² = {self.r2:z.6f}")
        statistics.append(
            f"AIC = {self.aic:.6g}" if self.loss is None else f"robust scale = {self.scale:.4g}"
        )
        return statistics

    def _get_one_sigma_cost_increase(self) -> float:
        if self.loss is not None:
            raise Error(
                "A robust loss is not a likelihood, so it has no profile interval. Use profile=False."
            )
        return 1.0 if self.has_known_errors else self.rss / max(self.dof, 1)

    def _get_error_degrees_of_freedom(self) -> float:
        return math.inf if self.has_known_errors else self.dof
