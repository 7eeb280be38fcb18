"""`Cost.plot`: the cost itself, as a curve, as contours or as a surface."""

import itertools

import numpy as np

from symdescent.api.arguments import ColumnsLike, DataSource, SpanLike, StartLike, SymbolsLike, ValuesLike
from symdescent.api.cost import Cost
from symdescent.api.problem_builder import build_problem
from symdescent.errors import Error
from symdescent.plotting import cost_surface
from symdescent.plotting.drawing import canvas, iterate_plots
from symdescent.plotting.drawing.canvas import Axes, AxesArgument
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.driver import solve_problem
lazy from symdescent.plotting.drawing import surfaces

_MIN_SCALE = 1e-8  # a smaller coordinate of the central point is 0, and says nothing about the units
_START_COUNTS = {1: 16, 2: 8}  # along each axis, by the number of parameters
# These are in units of the central point's coordinates. A symmetric start could be singular.
_MIN_RADIUS, _SEARCH_RADIUS, _START_OFFSET_RANGE, _MIN_SEPARATION = 0.75, 2.6, (-2.45, 2.35), 0.02
_CURVE_QUANTILES = (0.02, 0.8)  # the y axis covers these values, so that steep ends do not flatten the rest


def plot_cost(
    cost: Cost,
    kind: str | None,
    parameters: SymbolsLike | None,
    ax: AxesArgument,
    span: SpanLike | None,
    at: StartLike | None,
    data: DataSource,
    columns: ColumnsLike | None,
    fixed: ValuesLike | None,
) -> Axes:
    if kind is not None and kind not in cost_surface.PARAMETER_COUNTS:
        raise Error(f"kind must be 'curve', 'contours' or 'surface'; not {kind!r}.")
    problem = build_problem(cost, at, data, columns, None, fixed)
    indices = cost_surface.resolve_parameter_indices(problem, parameters)
    kind = kind or ("curve" if len(indices) == 1 else "contours")
    cost_surface.check_parameter_count(problem, kind, indices)
    given_limits = cost_surface.parse_span(span, [problem.labels[index] for index in indices])
    center, is_minimum = problem.zero_filled_start, False
    if at is None and (result := solve_problem(problem)).success:
        center, is_minimum = result.x, True
    elif not np.isfinite(problem.kernel.value(center)):
        center = problem.start
    scales = np.where(abs(center) > _MIN_SCALE, abs(center), 1.0)
    points = _find_stationary_points(problem, [center] * is_minimum, center, scales)[:, indices]
    corners = [(center + sign * _MIN_RADIUS * scales)[indices] for sign in (-1, 1)]
    limits = cost_surface.enclose_points(np.vstack([*corners, points]))
    limits = np.where(np.isnan(given_limits), limits, given_limits)
    grid, values = cost_surface.evaluate_on_grid(problem, problem.kernel.value, center, indices, limits)
    labels = [*(cost_surface.format_axis_label(problem, index) for index in indices), "cost $J$"]
    if kind == "surface":
        axes = surfaces.get_or_create_surface_axes(ax)[0]
        surfaces.draw_surface(axes, grid[0], grid[1], values, labels)
    else:
        axes = canvas.get_or_create_axes(ax)[0]
        if kind == "curve":
            costs = cost_surface.evaluate_with_replaced_coordinates(
                problem.kernel.value, center, indices, points
            )
            points = np.column_stack([points, costs])
            finite_values = values[np.isfinite(values)]
            shown_values = (
                np.quantile(finite_values, _CURVE_QUANTILES) if finite_values.size else finite_values
            )
            iterate_plots.draw_curve(axes, grid[0], values, np.append(shown_values, costs))
        else:
            iterate_plots.draw_iterates_on_contours(axes, grid[0], grid[1], values, [])
        iterate_plots.mark_stationary_points(axes, points)
        iterate_plots.hatch_infeasible_region(axes, problem.lower[indices], problem.upper[indices])
        canvas.label_and_style_axes(axes, labels[0], labels[1], has_grid=kind == "curve")
    if len(indices) < problem.size:
        title = f"Other parameters fixed at {'the minimum' if is_minimum else 'their initial values'}"
    else:
        title = canvas.format_math_label(cost._get_display_expression())
    canvas.set_styled_axes_title(axes, title)
    return axes


def _find_stationary_points(
    problem: Problem, known_points: list[np.ndarray], center: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """`known_points` and, if a plot can show all parameters, the stationary points near `center`, as rows."""
    points = list(known_points)
    if start_count := _START_COUNTS.get(problem.size):
        offsets = np.linspace(*_START_OFFSET_RANGE, start_count)
        for offset in itertools.product(offsets, repeat=problem.size):
            x = cost_surface.find_stationary_point(problem, center + scales * offset, scales)
            if x is None or (abs(x - center) > _SEARCH_RADIUS * scales).any():
                continue
            if all(abs((x - point) / scales).max() > _MIN_SEPARATION for point in points):
                points.append(x)
    return np.reshape(points, (-1, problem.size))
