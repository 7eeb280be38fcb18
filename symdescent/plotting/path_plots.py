"""The plot of a solution path, such as a lasso regularisation path."""

import numpy as np
import sympy as sp

from symdescent.api.solution_path import Path
from symdescent.api.solver_arguments import ParameterSelection
from symdescent.plotting import cost_surface
from symdescent.plotting.drawing import canvas, curves
from symdescent.plotting.drawing.canvas import Axes, AxesArgument
from symdescent.printing.document import is_failure_status


def plot_solution_path(path: Path, parameters: ParameterSelection | None, ax: AxesArgument) -> Axes:
    problem = path[0].problem
    indices = cost_surface.resolve_parameter_indices(problem, parameters)
    name, values = next(iter(path.over.items()))
    x_label = canvas.format_math_label(sp.Symbol(name))
    if values.ndim > 1:
        values = np.arange(len(values))
        x_label = "index on the path"
    order = np.argsort(values, kind="stable")
    failure_mask = np.array([is_failure_status(status) for status in path.status])
    solutions = np.where(failure_mask[:, None], np.nan, path.x[:, indices])
    axes = canvas.get_or_create_axes(ax)[0]
    curves.draw_solution_paths(
        axes,
        values[order],
        solutions[order],
        lambda column: cost_surface.format_axis_label(problem, indices[column]),
        failure_mask[order],
    )
    axes.set_xscale("log" if canvas.should_use_log_scale(values) else "linear")
    canvas.label_and_style_axes(axes, x_label, "parameters at the minimum")
    canvas.add_legend(axes, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return axes
