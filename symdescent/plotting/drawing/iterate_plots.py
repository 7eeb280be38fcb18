"""Draws iterates: on the cost curve, over contours, along Newton's tangents, and by iteration."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from symdescent.plotting.drawing import canvas
from symdescent.plotting.drawing.canvas import (
    COLORS,
    FOREGROUND_COLOR,
    MAX_PLOTTED_MAGNITUDE,
    MUTED_COLOR,
    Trajectory,
)

_MAX_MARKER_COUNT, _SPARSE_MARKER_COUNT = 40, 12
_MAX_LABELED_ITERATE_COUNT = 8
_MIN_LABEL_DISTANCE = 0.04  # as a fraction of the axes; closer labels overlap
_CONTOUR_LEVEL_COUNT = 17
_SYMLOG_COST_RATIO = 1e6  # a cost this many times below its initial magnitude gets a symlog axis
_MAX_HEADROOM_RANGE = 1e24  # the range of costs that counts towards the space above a log plot
_SYMLOG_ITERATION_COUNT, _SYMLOG_LENGTH_RATIO = 200, 30  # runs this long and unequal get a symlog axis
_LOW_COST_COLOR, _HIGH_COST_COLOR = np.array(to_rgb("#FFFFFF")), np.array(to_rgb("#C9D5E2"))


class IterateSeries(NamedTuple):
    """One run in one plot: a point for each iteration in `k`."""

    label: str
    k: np.ndarray
    points: np.ndarray
    has_diverged: bool


class _ValueRange(NamedTuple):
    """Values beyond `floor` or `ceiling` are cut off. The opposite limit is then `top` or `bottom`."""

    floor: float
    ceiling: float
    bottom: float
    top: float


def draw_curve(ax: Axes, x: np.ndarray, y: np.ndarray, shown_values: np.ndarray) -> None:
    ax.plot(x, y, color=FOREGROUND_COLOR, linewidth=1.6)
    _set_axis_limits_around_iterates(ax, x, y, shown_values)


def mark_stationary_points(ax: Axes, points: np.ndarray) -> None:
    style = {"color": FOREGROUND_COLOR, "markersize": 9, "markeredgewidth": 1.4, "zorder": 2}
    if len(points):
        ax.plot(*points.T, "+", gid="stationary", scalex=False, scaley=False, **style)


def draw_iterates_on_curve(
    ax: Axes, x: np.ndarray, y: np.ndarray, runs: Sequence[IterateSeries], shown_points: np.ndarray
) -> list[Trajectory]:
    """The y axis covers those of `shown_points` that are within the range of x."""
    draw_curve(ax, x, y, shown_points[_is_within_range(shown_points[:, 0], x), 1])
    for last_x, last_cost in (run.points[-1] for run in runs):
        if math.isnan(last_cost) and _is_within_range(last_x, x):  # a step out of the domain
            ax.axvline(last_x, color=canvas.FAILURE_COLOR, linestyle=":")
            note = " the cost is undefined here"
            ax.text(last_x, 0.5, note, color=canvas.FAILURE_COLOR, transform=ax.get_xaxis_transform())
    trajectories = _draw_trajectories_with_endpoints(ax, runs)
    if len(runs) == 1:
        labels = [f"${k}$" for k in runs[0].k[:_MAX_LABELED_ITERATE_COUNT]]
        _label_nonoverlapping_iterates(ax, labels, runs[0].points, np.full(len(labels), 8))
    return trajectories


def draw_iterates_on_contours(
    ax: Axes, x: np.ndarray, y: np.ndarray, costs: np.ndarray, runs: Sequence[IterateSeries]
) -> list[Trajectory]:
    finite_costs = costs[abs(costs) < MAX_PLOTTED_MAGNITUDE]
    # Levels at squared quantiles suit any cost, and are evenly spaced ellipses on a quadratic.
    quantiles = np.linspace(0, 1, _CONTOUR_LEVEL_COUNT) ** 2
    levels = np.unique(np.quantile(finite_costs, quantiles)) if finite_costs.size else finite_costs
    if len(levels) > 2:
        _draw_contours(ax, x, y, np.clip(costs, levels[0], levels[-1]), levels)
    ax.set_facecolor("#EEEEEE")  # visible where the cost is undefined
    ax.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))
    if 1 / 2 < (x[-1] - x[0]) / (y[-1] - y[0]) < 2:
        ax.set_aspect("equal")  # so that a gradient appears perpendicular to its contour
    return _draw_trajectories_with_endpoints(ax, runs)


def draw_zero_contours(ax: Axes, x: np.ndarray, y: np.ndarray, residuals: np.ndarray) -> None:
    for number, values in enumerate(residuals, 1):
        color, line_style = COLORS[number], canvas.LINE_STYLES[number]
        ax.contour(x, y, values, [0], colors=color, linestyles=line_style, linewidths=1.5, zorder=1.5)
        ax.plot([], [], color=color, linestyle=line_style, label=f"$F_{number} = 0$")


def hatch_infeasible_region(ax: Axes, lower: np.ndarray, upper: np.ndarray) -> None:
    style = {
        "facecolor": "#FFFFFFAA",
        "edgecolor": MUTED_COLOR,
        "hatch": "//",
        "linewidth": 0.8,
        "zorder": 1.2,
    }
    axis_limits = (ax.axvspan, ax.get_xlim()), (ax.axhspan, ax.get_ylim())
    for (draw_span, limits), lower_bound, upper_bound in zip(axis_limits, lower, upper, strict=False):
        for start, stop in (limits[0], lower_bound), (upper_bound, limits[1]):
            if start < stop:
                draw_span(start, stop, **style)


def draw_newton_tangents(
    ax: Axes, x: np.ndarray, y: np.ndarray, run: IterateSeries, intercepts: np.ndarray, name: str
) -> list[Trajectory]:
    """`intercepts` are the zeros of the tangents. A safeguarded step may choose another next iterate."""
    count = _count_drawn_iterates(run, _is_within_range(run.points[:, 0], x))
    iterates, values = run.points[:count].T
    zeros = np.zeros(count)
    ax.axhline(0, color=MUTED_COLOR, linewidth=0.9)
    draw_curve(ax, x, y, np.append(values[_is_within_range(iterates, x)], 0))
    vertices = np.column_stack([iterates, zeros, iterates, values, intercepts[:count], zeros])
    vertices = canvas.clamp_distant_points(ax, vertices.reshape(-1, 2)[:-1])
    (line,) = ax.plot(*vertices.T, color=COLORS[0], linewidth=1.4, marker="o", markersize=4, zorder=3)
    labels = [
        canvas.format_math_label(sp.Symbol(name), (int(k),)) for k in run.k[:_MAX_LABELED_ITERATE_COUNT]
    ]
    _label_nonoverlapping_iterates(
        ax, labels, np.column_stack([iterates, zeros]), np.where(values > 0, -15, 7)
    )
    if not run.has_diverged:
        _mark_last_iterate(ax, run.points[count - 1], COLORS[1])
    return [Trajectory(line, np.repeat(run.k[:count], 3)[1:], vertices)]


def draw_values_by_iteration(ax: Axes, runs: Sequence[IterateSeries]) -> list[Trajectory]:
    """Diverging runs are cut off at the edge, so that they do not compress the others."""
    bounded_runs = [run for run in runs if not run.has_diverged]
    scaled_runs = bounded_runs or runs
    values = np.concatenate([run.points[:, 1] for run in scaled_runs] + [run.points[:1, 1] for run in runs])
    limits = _set_y_scale_and_compute_limits(
        ax, values[abs(values) < MAX_PLOTTED_MAGNITUDE], needs_headroom=bool(bounded_runs)
    )
    trajectories = []
    for run in runs:
        is_defined = ~np.isnan(run.points[:, 1])
        k, values = run.k[is_defined], run.points[is_defined, 1]
        count = _count_drawn_iterates(run, (limits.floor <= values) & (values <= limits.ceiling))
        clip_limit = 1e3 * MAX_PLOTTED_MAGNITUDE
        points = np.column_stack([k, np.clip(values, -clip_limit, clip_limit)])[:count]
        marker_interval = 1 if count <= _MAX_MARKER_COUNT else count // _SPARSE_MARKER_COUNT
        trajectories.append(_draw_trajectory(ax, run._replace(k=k[:count], points=points), marker_interval))
    drawn_values = np.concatenate([trajectory.points[:, 1] for trajectory in trajectories])
    if (drawn_values > limits.ceiling).any():
        ax.set_ylim(limits.bottom, limits.ceiling)
    elif (drawn_values < limits.floor).any():
        ax.set_ylim(limits.floor, limits.top)
    lengths = [run.k[-1] for run in scaled_runs]
    if max(lengths) > max(_SYMLOG_ITERATION_COUNT, _SYMLOG_LENGTH_RATIO * min(lengths)):
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(0, 1.2 * max(lengths))
    else:
        ax.xaxis.set_major_locator(
            ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
        )
    return trajectories


def _set_y_scale_and_compute_limits(ax: Axes, values: np.ndarray, needs_headroom: bool) -> _ValueRange:
    """Choose a log, symlog or linear y axis for `values`."""
    minimum, maximum = (values.min(), values.max()) if values.size else (0.0, 1.0)
    min_positive = values[values > 0].min(initial=math.inf)
    initial_magnitude = abs(values[:2]).max(initial=0) or 1.0
    if minimum >= 0 and maximum > canvas.MIN_LOG_SCALE_RATIO * min_positive:
        ax.set_yscale("log")
        ratio = maximum / max(min_positive, maximum / _MAX_HEADROOM_RANGE)
        headroom = max(10, ratio**0.25) if needs_headroom else 1
        return _ValueRange(-math.inf, maximum * headroom, min_positive / 3, maximum)
    if minimum < -_SYMLOG_COST_RATIO * initial_magnitude:
        decade_count = math.log10(-minimum / initial_magnitude)
        ax.set_yscale(
            "symlog", linthresh=10 ** math.ceil(math.log10(initial_magnitude)), linscale=decade_count / 6
        )
        ax.yaxis.get_major_locator().set_params(numticks=7)
        top = float(max(maximum, initial_magnitude))
        return _ValueRange(minimum, top, minimum, top)
    return _ValueRange(
        *canvas.pad_interval(minimum, maximum, 0.5), *canvas.pad_interval(minimum, maximum, 0.07)
    )


def _draw_contours(ax: Axes, x: np.ndarray, y: np.ndarray, costs: np.ndarray, levels: np.ndarray) -> None:
    colors = np.linspace(_LOW_COST_COLOR, _HIGH_COST_COLOR, len(levels) - 1)
    ax.contourf(x, y, costs, levels, colors=colors, zorder=0)
    lines = ax.contour(x, y, costs, levels[1:-1], colors="#93A3B5", linewidths=0.6, linestyles="-", zorder=1)
    labeled_levels = levels[3:-1:3]
    # Enough digits to distinguish neighbouring levels.
    resolution = (abs(labeled_levels[1:]) / np.diff(labeled_levels)).max(initial=0)
    digit_count = min(12, 2 + int(math.log10(1 + resolution)))

    def format_level(level: float) -> str:
        rounded = float(f"{level:.{digit_count}g}")
        return f"{rounded:.{max(digit_count, 5)}g}"

    for label in ax.clabel(lines, labeled_levels, fmt=format_level, fontsize=7):
        label.set(color="#5C6B7C", zorder=1)


def _set_axis_limits_around_iterates(
    ax: Axes, x: np.ndarray, y: np.ndarray, iterate_values: np.ndarray
) -> None:
    """Show all iterates, and the part of the curve that is within their padded range."""
    values = iterate_values[abs(iterate_values) < MAX_PLOTTED_MAGNITUDE]
    y = y[abs(y) < MAX_PLOTTED_MAGNITUDE]
    ax.set_xlim(x[0], x[-1])
    if values.size and y.size:
        floor, ceiling = (
            canvas.pad_interval(values.min(), values.max(), 0.6) if np.ptp(values) else (y.min(), y.max())
        )
        bottom = min(values.min(), max(y.min(), floor))
        top = max(values.max(), min(y.max(), ceiling))
        ax.set_ylim(canvas.pad_interval(bottom, top, 0.08))


def _count_drawn_iterates(run: IterateSeries, is_in_view: np.ndarray) -> int:
    """A diverging run is drawn up to the step that leaves the axes. Later steps would obscure the plot."""
    return int(is_in_view.argmin()) + 1 if run.has_diverged and not is_in_view.all() else len(is_in_view)


def _is_within_range(values: np.ndarray, limits: np.ndarray | Sequence[float]) -> np.ndarray:
    return (limits[0] <= values) & (values <= limits[-1])


def _draw_trajectories_with_endpoints(ax: Axes, runs: Sequence[IterateSeries]) -> list[Trajectory]:
    trajectories = []
    for run in runs:
        x, y = run.points.T
        count = _count_drawn_iterates(
            run, _is_within_range(x, ax.get_xlim()) & _is_within_range(y, ax.get_ylim())
        )
        visible_run = run._replace(
            k=run.k[:count], points=canvas.clamp_distant_points(ax, run.points[:count])
        )
        trajectory = _draw_trajectory(ax, visible_run, slice(_MAX_MARKER_COUNT))
        if not run.has_diverged:
            _mark_last_iterate(ax, run.points[-1], trajectory.line.get_color())
        ax.plot(
            x[0], y[0], "o", color="white", markeredgecolor=FOREGROUND_COLOR, markeredgewidth=1.5, zorder=5
        )
        trajectories.append(trajectory)
    return trajectories


def _mark_last_iterate(ax: Axes, point: np.ndarray, color: str) -> None:
    ax.plot(*point, "*", color=color, markersize=14, markeredgecolor="white", zorder=4)


def _draw_trajectory(ax: Axes, run: IterateSeries, markevery: int | slice) -> Trajectory:
    style = canvas.get_series_style(sum(line.get_gid() == "run" for line in ax.lines))
    style |= {"markevery": markevery, "markersize": 3.5, "linewidth": 1.5, "zorder": 3}
    (line,) = ax.plot(*run.points.T, label=run.label, gid="run", **style)
    return Trajectory(line, run.k, run.points)


def _label_nonoverlapping_iterates(
    ax: Axes, labels: list[str], points: np.ndarray, y_offsets: np.ndarray
) -> None:
    """Label the first iterates, skipping any that is too close to a labelled one."""
    spans = np.ptp([ax.get_xlim(), ax.get_ylim()], axis=1)
    labeled_points = [np.full(2, math.inf)]
    style = {"textcoords": "offset points", "ha": "center", "color": COLORS[0], **canvas.FONT_OPTIONS}
    for label, point, y_offset in zip(labels, points, y_offsets, strict=False):
        is_finite = abs(point).max() < MAX_PLOTTED_MAGNITUDE
        if is_finite and (abs(point - labeled_points) / spans).max(axis=1).min() > _MIN_LABEL_DISTANCE:
            ax.annotate(label, point, (0, y_offset), **style)
            labeled_points.append(point)
