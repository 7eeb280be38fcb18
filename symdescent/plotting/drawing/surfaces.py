"""Draws functions of two variables in three dimensions, with iterates or Taylor polynomials."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.colors import LinearSegmentedColormap
from mpl_toolkits.mplot3d import Axes3D
lazy from matplotlib import pyplot

from symdescent.errors import Error
from symdescent.plotting.drawing import canvas
from symdescent.plotting.drawing.canvas import FOREGROUND_COLOR, AxesArgument, Trajectory
from symdescent.plotting.drawing.iterate_plots import IterateSeries

_COLOR_MAP = LinearSegmentedColormap.from_list("cost", ["#F4F7FA", "#93A3B5"])
_MESH_LINE_COUNT, _POLYNOMIAL_LINE_COUNT = 40, 12
_RANGE_QUANTILES, _RANGE_PADDING = (0.02, 0.98), 1.0  # values further out, as near a pole, are cut off
_MAX_MARKER_COUNT = 40


def get_or_create_surface_axes(ax: AxesArgument, panel_count: int = 1) -> list[Axes3D]:
    """The user's three-dimensional axes, or those of a new figure, which rotate together."""
    if ax is not None:
        axes = canvas.get_or_create_axes(ax)
        if not all(isinstance(panel, Axes3D) for panel in axes):
            raise Error("A surface needs 3-D axes, as from plt.subplots(subplot_kw={'projection': '3d'}).")
        return axes
    size = (6.4, 5.2) if panel_count == 1 else (4.4 * panel_count, 4.4)
    panels = pyplot.subplots(
        1, panel_count, figsize=size, layout="constrained", squeeze=False, subplot_kw={"projection": "3d"}
    )[1]
    first, *others = panels.ravel()
    for panel in others:
        panel.shareview(first)
    return [first, *others]


def draw_surface(ax: Axes3D, x: np.ndarray, y: np.ndarray, values: np.ndarray, labels: Sequence[str]) -> None:
    """`labels` are those of the three axes. Whatever is drawn later appears in front."""
    finite_values = values[abs(values) < canvas.MAX_PLOTTED_MAGNITUDE]
    if not finite_values.size:
        finite_values = np.zeros(1)
    low, high = np.quantile(finite_values, _RANGE_QUANTILES)
    floor, ceiling = canvas.pad_interval(low, high, _RANGE_PADDING)
    limits = canvas.pad_interval(max(floor, finite_values.min()), min(ceiling, finite_values.max()), 0.02)
    ax.computed_zorder = False
    ax.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]), zlim=limits)
    style = {"cmap": _COLOR_MAP, "edgecolor": "#93A3B5", "linewidth": 0.2, "alpha": 0.9, "zorder": 1}
    counts = {"rcount": _MESH_LINE_COUNT, "ccount": _MESH_LINE_COUNT}
    ax.plot_surface(*np.meshgrid(x, y), _mask_outside_limits(ax, values), **counts, **style)
    for axis, label in zip((ax.xaxis, ax.yaxis, ax.zaxis), labels, strict=True):
        axis.set_label_text(label, **canvas.FONT_OPTIONS)
        axis.set_major_locator(ticker.MaxNLocator(4))
        axis.set_pane_color("white")
    ax.tick_params(labelsize=9)
    ax.set_box_aspect(None, zoom=0.88)  # otherwise the figure's edge cuts off the label of z


def draw_iterates_on_surface(ax: Axes3D, runs: Sequence[IterateSeries]) -> list[Trajectory]:
    """The points of each run are (x, y, cost). Those outside the axes are omitted."""
    lower, upper = np.array([ax.get_xlim(), ax.get_ylim(), ax.get_zlim()]).T
    trajectories = []
    for run in runs:
        is_in_view = ((lower <= run.points) & (run.points <= upper)).all(axis=1, keepdims=True)
        points = np.where(is_in_view, run.points, np.nan)
        style = canvas.get_series_style(sum(line.get_gid() == "run" for line in ax.lines))
        style |= {"markevery": slice(_MAX_MARKER_COUNT), "markersize": 3.5, "linewidth": 1.5, "zorder": 3}
        (line,) = ax.plot(*points.T, label=run.label, gid="run", **style)
        if not run.has_diverged:
            ax.plot(*points[-1], "*", color=style["color"], markersize=14, markeredgecolor="white", zorder=4)
        _mark_with_ring(ax, points[0])
        trajectories.append(Trajectory(line, run.k, points))
    return trajectories


def draw_taylor_surface(
    ax: Axes3D, x: np.ndarray, y: np.ndarray, polynomials: Mapping[int, np.ndarray], center: Sequence[float]
) -> None:
    """Each polynomial as a mesh. `center` is the expansion point with the function's value there."""
    for order, values in polynomials.items():
        style = {"color": canvas.get_series_style(order - 1)["color"], "linewidth": 0.9, "zorder": 2}
        counts = {"rcount": _POLYNOMIAL_LINE_COUNT, "ccount": _POLYNOMIAL_LINE_COUNT}
        masked_values = _mask_outside_limits(ax, values)
        ax.plot_wireframe(*np.meshgrid(x, y), masked_values, label=f"order {order}", **counts, **style)
    _mark_with_ring(ax, center)


def _mask_outside_limits(ax: Axes3D, values: np.ndarray) -> np.ndarray:
    bottom, top = ax.get_zlim()
    return np.where((bottom <= values) & (values <= top), values, np.nan)


def _mark_with_ring(ax: Axes3D, point: Sequence[float] | np.ndarray) -> None:
    ax.plot(*point, "o", color="white", markeredgecolor=FOREGROUND_COLOR, markeredgewidth=1.5, zorder=5)
