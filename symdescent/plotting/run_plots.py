"""Plots of one run, and of several runs on the same problem."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from symdescent.api.result import Result
from symdescent.api.solver_arguments import ParameterSelection
from symdescent.errors import Error
from symdescent.fitting.results import Fit
from symdescent.plotting import cost_surface, fit_plots
from symdescent.plotting.drawing import canvas, iterate_plots
from symdescent.plotting.drawing.canvas import Axes, AxesArgument, Figure, Trajectory
from symdescent.plotting.drawing.iterate_plots import IterateSeries
from symdescent.printing.document import is_failure_status
from symdescent.printing.run_layout import format_status_headline
from symdescent.solvers.core.problem import validate_integer
from symdescent.solvers.root.newton_raphson import NewtonRaphson
lazy from symdescent.plotting.drawing import surfaces
lazy from symdescent.plotting.drawing.animation import Animation

type ResultsByLabel = Mapping[str, Result]

_PLOT_KINDS = ("curve", "contours", "surface", "tangents", "history", "cost", "gradient", "fit", "residuals")
_VALIDATION_LABEL = "{}, validation"


class Plot(NamedTuple):
    axes: Axes  # the main panel
    trajectories: list[Trajectory]


def plot_result(
    result: Result, kind: str | None, parameters: ParameterSelection | None, ax: AxesArgument
) -> Plot:
    kind, indices = _resolve_plot_kind_and_indices(result, kind, parameters)
    height_ratios: Sequence[float] = (1,)
    if kind == "fit":
        height_ratios = fit_plots.HEIGHT_RATIOS
    elif kind == "history" and _has_gradient_history(result):
        height_ratios = (1, 1)
    axes = _get_or_create_axes_for_kind(kind, ax, height_ratios)
    trajectories = _draw_runs_by_plot_kind({result.method.name: result}, kind, indices, axes)
    if kind not in ("fit", "residuals") or not result.success:
        title = canvas.escape_label(format_status_headline(result).rstrip("."))
        canvas.set_styled_axes_title(axes[0], title, is_failure_status(result.status))
    return Plot(axes[0], trajectories)


def plot_comparison(
    runs: ResultsByLabel, kind: str | None, parameters: ParameterSelection | None, ax: AxesArgument
) -> Plot:
    """The default shows the costs, beside the trajectories if there are at most two parameters."""
    resolved_kind, indices = _resolve_plot_kind_and_indices(next(iter(runs.values())), kind, parameters)
    runs = _append_failure_statuses(runs)
    if kind is None and resolved_kind != "history":
        axes = canvas.get_or_create_axes(ax, width_ratios=(1.25, 1))[:2]
        trajectories = _draw_runs_by_plot_kind(runs, resolved_kind, indices, axes[:1])
        if len(axes) == 2:
            trajectories += _draw_runs_by_plot_kind(runs, "cost", indices, axes[1:])
        canvas.add_legend(axes[-1])
    else:
        axes = _get_or_create_axes_for_kind(kind, ax, (1, 1) if kind == "history" else (1,))
        trajectories = _draw_runs_by_plot_kind(runs, kind or "cost", indices, axes)
        canvas.add_legend(axes[0])
    return Plot(axes[0], trajectories)


def plot_comparison_panels(
    runs: ResultsByLabel, kind: str | None, parameters: ParameterSelection | None, ax: AxesArgument
) -> Plot:
    """One panel for each run, all with the same axes."""
    kind, indices = _resolve_plot_kind_and_indices(next(iter(runs.values())), kind, parameters)
    if kind == "surface":
        axes = surfaces.get_or_create_surface_axes(ax, len(runs))
    else:
        axes = canvas.get_or_create_shared_axes(ax, len(runs))
    if len(axes) != len(runs):
        raise Error(
            f"With panels=True, ax must hold one axes for each of the {len(runs)} runs, not {len(axes)}."
        )
    runs = _append_failure_statuses(runs)
    if kind in cost_surface.PARAMETER_COUNTS:
        panels = [(panel, {label: runs[label]}) for panel, label in zip(axes, runs, strict=True)]
        trajectories = _draw_in_parameter_space(panels, kind, indices)
    else:  # the other runs stay in the background, and so determine the scale
        trajectories = []
        for panel, label in zip(axes, runs, strict=True):
            lines = _draw_runs_by_plot_kind(runs, kind, indices, [panel])
            own_labels = {canvas.escape_label(label), canvas.escape_label(_VALIDATION_LABEL.format(label))}
            for trajectory in lines:
                if trajectory.line.get_label() in own_labels:
                    trajectories.append(trajectory)
                else:
                    trajectory.line.set(color=canvas.MUTED_COLOR, alpha=0.3, marker="", zorder=2)
    for panel, (label, result) in zip(axes, runs.items(), strict=True):
        canvas.set_styled_axes_title(panel, canvas.escape_label(label), is_failure_status(result.status))
    return Plot(axes[0], trajectories)


def draw_comparison_report_figure(
    runs: ResultsByLabel, parameters: ParameterSelection | None
) -> tuple[Figure, list[Trajectory]]:
    """The default plot of a comparison, in a figure that opens no window."""
    kind, _ = _resolve_plot_kind_and_indices(next(iter(runs.values())), None, parameters)
    names = ["cost"] if kind == "history" else ["main", "cost"]
    axes = canvas.create_offscreen_axes([names, names])
    plot = plot_comparison(runs, None, parameters, [axes[name] for name in names])
    return axes["cost"].figure, plot.trajectories


def draw_report_figure(
    result: Result, parameters: ParameterSelection | None
) -> tuple[Figure, list[Trajectory]]:
    """The default plot of the run beside its history, in a figure that opens no window."""
    kind, indices = _resolve_plot_kind_and_indices(result, None, parameters)
    second_kind = "gradient" if _has_gradient_history(result) else "cost"
    history_column = ["cost", "cost", second_kind, second_kind]
    main_column = ["main", "main", "main", "below" if kind == "fit" else "main"]
    runs = {result.method.name: result}
    if kind == "history":
        axes = canvas.create_offscreen_axes([history_column])
        trajectories = []
    else:
        rows = zip(main_column, history_column, strict=True)
        axes = canvas.create_offscreen_axes([[main] * 3 + [history] * 2 for main, history in rows])
        trajectories = _draw_runs_by_plot_kind(
            runs, kind, indices, [axes[name] for name in dict.fromkeys(main_column)]
        )
    for name in dict.fromkeys(history_column):
        trajectories += _draw_runs_by_plot_kind(runs, name, indices, [axes[name]])
    if kind != "history" and "gradient" in axes:
        axes["cost"].sharex(axes["gradient"])
        axes["cost"].set_xlabel("")
    return axes["cost"].figure, trajectories


def animate_results(results: list[Result], draw_plot: Callable[[], Plot], max_frame_count: int) -> Animation:
    max_frame_count = validate_integer("frames", max_frame_count, 2)
    plot = draw_plot()
    bounded_results = [result for result in results if not cost_surface.has_diverged(result)] or results
    iterations = np.unique(np.concatenate([result.history.k for result in bounded_results]))
    frames = iterations[subsample_indices_densest_first(len(iterations), max_frame_count)].tolist()
    return Animation(plot.axes, plot.trajectories, frames)


def subsample_indices_densest_first(count: int, max_count: int) -> np.ndarray:
    """At most `max_count` of `count` indices, with the last. They are densest at the start of the run."""
    if count <= max_count:
        return np.arange(count)
    skipped_counts = np.round((count - max_count) * np.linspace(0, 1, max_count) ** 3)
    return np.arange(max_count) + skipped_counts.astype(int)


def _get_or_create_axes_for_kind(
    kind: str | None, ax: AxesArgument, height_ratios: Sequence[float]
) -> list[Axes]:
    if kind == "surface":
        return surfaces.get_or_create_surface_axes(ax)
    return canvas.get_or_create_axes(ax, height_ratios)


def _append_failure_statuses(runs: ResultsByLabel) -> ResultsByLabel:
    return {
        f"{label} ({result.status})" if is_failure_status(result.status) else label: result
        for label, result in runs.items()
    }


def _is_root_finding_result(result: Result) -> bool:
    return isinstance(result.method, NewtonRaphson)


def _has_gradient_history(result: Result) -> bool:
    return not _is_root_finding_result(result) and not np.isnan(result.history.gradient_norm).all()


def _resolve_plot_kind_and_indices(
    result: Result, kind: str | None, parameters: ParameterSelection | None
) -> tuple[str, list[int]]:
    """Return the kind of plot, and the indices in x of the parameters on its axes."""
    problem = result.problem
    is_scalar_root = _is_root_finding_result(result) and problem.size == 1
    if kind is not None and kind not in _PLOT_KINDS:
        raise Error(f"kind must be one of {', '.join(map(repr, _PLOT_KINDS))}; not {kind!r}.")
    indices = cost_surface.resolve_parameter_indices(problem, parameters)
    if kind is None:
        if parameters is None and isinstance(result, Fit):
            kind = "fit"
        elif parameters is None and (problem.size > 2 or result.history.validation_fun is not None):
            kind = "history"
        elif len(indices) > 1:
            kind = "contours"
        else:
            kind = "tangents" if is_scalar_root else "curve"
    if kind in cost_surface.PARAMETER_COUNTS:
        cost_surface.check_parameter_count(problem, kind, indices)
    elif parameters is not None and kind != "tangents":
        raise Error(
            f"parameters chooses the axes of a curve, contours or a surface, and does not apply to {kind!r}."
        )
    if kind == "tangents" and not is_scalar_root:
        raise Error("A plot of 'tangents' is for sd.root with one unknown. Omit kind for the default plot.")
    if kind in ("fit", "residuals") and not isinstance(result, Fit):
        raise Error(f"A plot of {kind!r} is for a result of sd.fit. Omit kind for the default plot.")
    if kind == "gradient" and not _has_gradient_history(result):
        raise Error(f"{result.method.name} recorded no gradient on this run. Use kind='cost'.")
    return kind, indices


def _draw_runs_by_plot_kind(
    runs: ResultsByLabel, kind: str, indices: list[int], axes: list[Axes]
) -> list[Trajectory]:
    first_result = next(iter(runs.values()))
    if isinstance(first_result, Fit) and kind in ("fit", "residuals"):
        return fit_plots.draw_fit_and_residual_panels(first_result, kind, axes)
    if kind in (*cost_surface.PARAMETER_COUNTS, "tangents"):
        return _draw_in_parameter_space([(axes[0], runs)], kind, indices)
    panels = list(zip(axes, ["cost", "gradient"] if kind == "history" else [kind], strict=False))
    trajectories = []
    for ax, panel_kind in panels:
        series = []
        for label, result in runs.items():
            history = result.history
            values = history.fun if panel_kind == "cost" else history.gradient_norm
            series.append(_build_iterate_series(label, result, np.column_stack([history.k, values])))
            if panel_kind == "cost" and history.validation_fun is not None:
                validation_label = _VALIDATION_LABEL.format(label)
                series.append(
                    _build_iterate_series(
                        validation_label, result, np.column_stack([history.k, history.validation_fun])
                    )
                )
        trajectories += iterate_plots.draw_values_by_iteration(ax, series)
        if len(runs) == 1 and len(series) > 1:
            canvas.add_legend(ax)
        x_label = "iteration $k$" if ax is panels[-1][0] else ""
        y_label = _get_cost_label(first_result) if panel_kind == "cost" else r"$\Vert \nabla J \Vert$"
        canvas.label_and_style_axes(ax, x_label, y_label)
    return trajectories


def _draw_in_parameter_space(
    panels: Sequence[tuple[Axes, ResultsByLabel]], kind: str, indices: list[int]
) -> list[Trajectory]:
    """Every panel gets the same limits and the same contours."""
    all_runs = {label: result for _, runs in panels for label, result in runs.items()}
    ranked_results = sorted(all_runs.values(), key=lambda result: (not result.success, result.fun))
    best = ranked_results[0]
    problem, method = best.problem, best.method
    shows_all_parameters = len(indices) == problem.size
    function: cost_surface.PointFunction = problem.kernel.value
    shows_residuals = False
    if isinstance(method, NewtonRaphson) and shows_all_parameters and kind in ("contours", "tangents"):
        function = functools.partial(method.compute_residuals, problem)
        shows_residuals = True
    stationary_points = []
    if shows_all_parameters and not _is_root_finding_result(best):
        stationary_points = cost_surface.find_approached_stationary_points(ranked_results)
    limits = cost_surface.compute_axis_limits(ranked_results, indices, stationary_points, len(panels))
    grid, values = cost_surface.evaluate_on_grid(problem, function, best.x, indices, limits)

    def locate_points(x: np.ndarray) -> np.ndarray:
        """The coordinates in the plot of each row of x."""
        if kind == "contours":
            return x[:, indices]
        heights = cost_surface.evaluate_with_replaced_coordinates(function, best.x, indices, x[:, indices])
        return np.column_stack([x[:, indices], heights])

    markers = locate_points(np.reshape(stationary_points, (-1, problem.size)))
    series = {
        label: _build_iterate_series(label, result, locate_points(result.history.x))
        for label, result in all_runs.items()
    }
    labels = [cost_surface.format_axis_label(problem, index) for index in indices]
    labels[0] += "" if shows_all_parameters else "   (other parameters fixed at the result)"
    labels.append("$F$" if kind == "tangents" else _get_cost_label(best))
    trajectories = []
    for ax, runs in panels:
        panel_series = [series[label] for label in runs]
        if kind == "surface":
            surfaces.draw_surface(ax, grid[0], grid[1], values, labels)
            trajectories += surfaces.draw_iterates_on_surface(ax, panel_series)
            continue
        if kind == "contours":
            costs = np.hypot(values[..., 0], values[..., 1]) if shows_residuals else values
            trajectories += iterate_plots.draw_iterates_on_contours(ax, grid[0], grid[1], costs, panel_series)
            if shows_residuals:
                iterate_plots.draw_zero_contours(ax, grid[0], grid[1], np.moveaxis(values, -1, 0))
                canvas.add_legend(ax)
        elif kind == "tangents" and isinstance(method, NewtonRaphson):
            points = panel_series[0].points
            derivatives = np.ravel([method.compute_jacobian(problem, x) for x in best.history.x])
            with np.errstate(all="ignore"):
                intercepts = points[:, 0] - points[:, 1] / derivatives
            trajectories += iterate_plots.draw_newton_tangents(
                ax, grid[0], values[:, 0], panel_series[0], intercepts, problem.labels[0]
            )
        else:
            shown_points = np.vstack([markers, *(run.points for run in series.values())])
            trajectories += iterate_plots.draw_iterates_on_curve(
                ax, grid[0], values, panel_series, shown_points
            )
        iterate_plots.mark_stationary_points(ax, markers)
        iterate_plots.hatch_infeasible_region(ax, problem.lower[indices], problem.upper[indices])
        canvas.label_and_style_axes(ax, labels[0], labels[1], has_grid=kind != "contours")
    return trajectories


def _build_iterate_series(label: str, result: Result, points: np.ndarray) -> IterateSeries:
    return IterateSeries(
        canvas.escape_label(label), result.history.k, points, cost_surface.has_diverged(result)
    )


def _get_cost_label(result: Result) -> str:
    return r"$\Vert F \Vert$" if _is_root_finding_result(result) else "cost $J$"
