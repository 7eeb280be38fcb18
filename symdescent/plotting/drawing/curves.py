"""Draws fitted curves, Taylor polynomials and solution paths."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from symdescent.plotting.drawing import canvas
from symdescent.plotting.drawing.canvas import COLORS, FOREGROUND_COLOR, LINE_STYLES, MUTED_COLOR, Trajectory

_MAX_ERROR_BAR_COUNT = 300  # more bars would hide the data
_MAX_VECTOR_MARKER_COUNT = 2000  # more markers are rasterised, to limit the file size
_LOG_COUNT_RANGE = (1.5, 5)  # from 10^1.5 to 10^5 points, markers shrink and fade
_TAYLOR_RANGE_QUANTILES = (0.04, 0.96)  # exclude the neighbourhood of a pole


def draw_observations(
    ax: Axes, x: np.ndarray, y: np.ndarray, errors: np.ndarray | None, series_index: int = 0, label: str = ""
) -> None:
    style = canvas.get_series_style(series_index) | {"linestyle": "none", "label": label, "zorder": 2}
    if errors is not None and len(x) <= _MAX_ERROR_BAR_COUNT:
        ax.errorbar(x, y, errors, markersize=4, elinewidth=0.9, **style)
        return
    size = np.interp(np.log10(len(x)), _LOG_COUNT_RANGE, [5, 1])
    alpha = np.interp(np.log10(len(x)), _LOG_COUNT_RANGE, [0.9, 0.2])
    is_rasterized = len(x) > _MAX_VECTOR_MARKER_COUNT
    ax.plot(x, y, markersize=size, alpha=alpha, markeredgewidth=0, rasterized=is_rasterized, **style)


def draw_fitted_curve_with_band(
    ax: Axes, x: np.ndarray, band: Sequence[np.ndarray], series_index: int | None = None
) -> None:
    """`band` is the curve with its lower and upper limits. Without `series_index`, both get legend labels."""
    value, lower, upper = band
    is_only_curve = series_index is None
    color = canvas.get_series_style(1 if series_index is None else series_index)["color"]
    ax.plot(x, value, color=color, linewidth=1.8, label="fit" if is_only_curve else "", zorder=3)
    if np.isfinite(lower).any():
        label = "95% band" if is_only_curve else ""
        ax.fill_between(x, lower, upper, color=color, alpha=0.2, linewidth=0, label=label)


def limit_y_axis_to_data(ax: Axes, observed: np.ndarray) -> None:
    """A pole or a very wide band must not compress the observations."""
    bottom, top = ax.get_ylim()
    lower, upper = canvas.pad_interval(observed.min(), observed.max(), 0.75)
    ax.set_ylim(max(bottom, lower), min(top, upper))


def create_model_curve_trajectory(ax: Axes, k: np.ndarray, x: np.ndarray, curves: np.ndarray) -> Trajectory:
    """The model curve at each iterate, which only an animation or a slider shows."""
    points = canvas.clamp_distant_points(ax, np.column_stack([np.tile(x, len(k)), curves.ravel()]))
    (line,) = ax.plot([], [], color=FOREGROUND_COLOR, linewidth=1.4, zorder=4)
    return Trajectory(line, np.repeat(k, len(x)), points, is_cumulative=False)


def draw_zero_line(ax: Axes) -> None:
    ax.axhline(0, color=MUTED_COLOR, linewidth=0.9, zorder=1)


def draw_taylor_polynomials(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    polynomials: Mapping[int, np.ndarray],
    center: tuple[float, float],
    label: str,
) -> None:
    ax.plot(x, y, color=FOREGROUND_COLOR, linewidth=2.6, label=label)
    finite_values = y[np.isfinite(y)]
    center_value = center[1]
    lower, upper = np.quantile(finite_values if finite_values.size else center_value, _TAYLOR_RANGE_QUANTILES)
    ax.set(
        xlim=(x[0], x[-1]), ylim=canvas.pad_interval(min(lower, center_value), max(upper, center_value), 0.5)
    )
    for index, (order, values) in enumerate(polynomials.items()):
        color = canvas.get_series_style(index)["color"]
        line_style = LINE_STYLES[(index + 1) % len(LINE_STYLES)]
        ax.plot(x, values, color=color, linestyle=line_style, linewidth=1.7, label=f"order {order}")
    ax.plot(*center, "o", color="white", markeredgecolor=FOREGROUND_COLOR, markeredgewidth=1.5, zorder=5)


def draw_solution_paths(
    ax: Axes, values: np.ndarray, x: np.ndarray, format_label: Callable[[int], str], failure_mask: np.ndarray
) -> None:
    """Each column of `x` against `values`. The largest columns are labelled, and the rest are grey."""
    draw_zero_line(ax)
    labeled_columns = np.sort(
        np.argsort(-abs(np.nan_to_num(x)).max(axis=0), kind="stable")[: 2 * len(COLORS)]
    )
    unlabeled = np.delete(x, labeled_columns, axis=1)
    ax.plot(values, unlabeled[:, unlabeled.any(axis=0)], color=MUTED_COLOR, linewidth=0.6, alpha=0.6)
    for index, column in enumerate(labeled_columns):
        style = canvas.get_series_style(index) | {"markersize": 4, "markevery": max(1, len(values) // 8)}
        ax.plot(values, x[:, column], linewidth=1.6, label=format_label(column), **style)
    if failure_mask.any():
        zeros = np.zeros(failure_mask.sum())
        ax.plot(values[failure_mask], zeros, "x", color=canvas.FAILURE_COLOR, label="not converged", zorder=5)
