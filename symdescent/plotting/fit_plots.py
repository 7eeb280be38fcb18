"""Plots of a fit: observations, fitted curve, confidence band and residuals."""

import dataclasses

import numpy as np
import sympy as sp

from symdescent.errors import Error
from symdescent.fitting.groups import Groups
from symdescent.fitting.model import list_symbol_names
from symdescent.fitting.results import Fit
from symdescent.plotting.drawing import canvas, curves
from symdescent.plotting.drawing.canvas import Axes, AxesArgument, Trajectory

HEIGHT_RATIOS = (3, 1)  # of the curve panel and the residual panel
_CURVE_POINT_COUNT = 240
_MAX_GROUP_COUNT = 14  # each colour is used at most twice
_MAX_TITLE_LENGTH = 110  # a longer model does not fit above the axes


def draw_fit_and_residual_panels(
    fit: Fit, kind: str, axes: list[Axes], group_index: int | None = None, label: str = "data"
) -> list[Trajectory]:
    """Plot against the model's predictor column or, if it has several, against the fitted values."""
    column = _find_single_predictor(fit)
    observed, residuals = fit.observed, fit.residuals
    x = observed - residuals if column is None else np.asarray(fit.data[column], float).ravel()
    errors = None if fit.sigma is None else np.broadcast_to(np.ravel(fit.sigma), x.shape)
    if errors is not None and not fit.has_known_errors:  # sigma is relative, so the residuals set its scale
        errors = errors * (fit.scale or np.sqrt(fit.rss / max(fit.dof, 1)))
    x_label = "fitted value" if column is None else canvas.format_math_label(sp.Symbol(column))
    constant = x[0] if column is None and np.ptp(x) == 0 else None  # as in y = a, or in an implicit model
    if constant is not None:
        x = np.arange(len(x), dtype=float)
        x_label = "row"
    x_scale = "log" if column is not None and canvas.should_use_log_scale(x) else "linear"
    trajectories = []
    if kind == "fit":
        ax, *axes = axes
        curves.draw_observations(ax, x, observed, errors, group_index or 0, label)
        grid = (np.geomspace if x_scale == "log" else np.linspace)(
            np.nanmin(x), np.nanmax(x), _CURVE_POINT_COUNT
        )
        if column is None:
            no_band = np.full_like(grid, np.nan)
            line = grid if constant is None else np.full_like(grid, constant)
            curves.draw_fitted_curve_with_band(ax, grid, (line, no_band, no_band), group_index)
        else:
            curves.draw_fitted_curve_with_band(ax, grid, fit.predict({column: grid}, band=0.95), group_index)
        ax.set_xscale(x_scale)
        canvas.label_and_style_axes(ax, "" if axes else x_label, canvas.format_math_label(fit.model.left))
        if len(str(fit.model)) <= _MAX_TITLE_LENGTH:
            canvas.set_styled_axes_title(ax, canvas.format_math_label(fit.model.equation))
        if group_index is None:
            curves.limit_y_axis_to_data(ax, observed)
            canvas.add_legend(ax)
            if column is not None:
                predictions = _predict_at_iterates(fit, column, grid)
                trajectories.append(
                    curves.create_model_curve_trajectory(ax, fit.history.k, grid, predictions)
                )
    if axes:
        curves.draw_zero_line(axes[0])
        curves.draw_observations(axes[0], x, residuals, errors, group_index or 0)
        axes[0].set_xscale(x_scale)
        canvas.label_and_style_axes(axes[0], x_label, "residual")
    return trajectories


def plot_groups(groups: Groups, labels: object, ax: AxesArgument) -> Axes:
    selected_labels = list(groups.groups if labels is None else np.ravel(np.array(labels, object)))
    if not 0 < len(selected_labels) <= _MAX_GROUP_COUNT:
        raise Error(
            f"A plot shows 1 to {_MAX_GROUP_COUNT} groups, not {len(selected_labels)}. "
            f"Choose some, as in plot({groups.groups[:3].tolist()})."
        )
    fits = [result for label in selected_labels if isinstance(result := groups[label], Fit)]
    if not fits:
        raise Error("Only fits have curves to draw together. For one group's run, use result[label].plot().")
    axes = canvas.get_or_create_axes(ax, HEIGHT_RATIOS)
    for index, (label, fit) in enumerate(zip(selected_labels, fits, strict=True)):
        legend_label = canvas.escape_label(label if fit.success else f"{label} ({fit.status})")
        draw_fit_and_residual_panels(fit, "fit", axes, index, legend_label)
    curves.limit_y_axis_to_data(axes[0], np.concatenate([fit.observed for fit in fits]))
    canvas.add_legend(axes[0], title=canvas.escape_label(groups.by))
    return axes[0]


def _find_single_predictor(fit: Fit) -> str | None:
    """The column that the model's right side depends on, if there is exactly one and it is no index array."""
    names = list_symbol_names(fit.model.right, fit.data)
    columns = [name for name in names if name in fit.data and fit.data[name].ndim]
    if len(columns) != 1 or fit.data[columns[0]].size != fit.rows:
        return None
    return None if columns[0] in fit.problem.kernel.form.index_array_names else columns[0]


def _predict_at_iterates(fit: Fit, column: str, grid: np.ndarray) -> np.ndarray:
    return np.array([dataclasses.replace(fit, x=x).predict({column: grid}) for x in fit.history.x])
