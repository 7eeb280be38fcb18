"""A Matplotlib figure as HTML, with a slider that replays the iterates."""

import base64
import html
import io
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from symdescent.plotting.drawing.canvas import Trajectory
from symdescent.printing.document import Inline, Table
from symdescent.reporting.html_document import render_table

RASTER_DPI = 200
_POINTS_PER_INCH = 72
_MAX_SVG_COORDINATE = 1e6  # browsers draw larger coordinates incorrectly
_BACKGROUND_TRAJECTORY_ALPHA = 0.3


class SliderStep(NamedTuple):
    iteration: int
    cells: Sequence[str]


def render_interactive_figure(
    figure: Figure, trajectories: Sequence[Trajectory], header: Sequence[Inline], steps: Sequence[SliderStep]
) -> str:
    """The figure with faint trajectories. The page's script redraws them up to the slider's iteration."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    width, height = figure.get_size_inches() * _POINTS_PER_INCH

    def convert_to_svg_coordinates(pixels: np.ndarray) -> np.ndarray:
        points = figure.transFigure.inverted().transform(pixels) * (width, -height) + (0, height)
        return np.clip(points, -_MAX_SVG_COORDINATE, _MAX_SVG_COORDINATE).round(1)

    iterations = [step.iteration for step in steps]
    layers, trails = [], []
    for trajectory in trajectories:
        line = trajectory.line
        assert line.axes is not None
        (left, bottom), (right, top) = convert_to_svg_coordinates(line.axes.bbox.get_points())
        box_width, box_height = f"{right - left:.1f}", f"{bottom - top:.1f}"
        layers.append(
            f'<svg class="trail" x="{left}" y="{top}" width="{box_width}" height="{box_height}" '
            f'viewBox="{left} {top} {box_width} {box_height}" color="{line.get_color()}">'
            '<polyline/><circle r="5"/></svg>'
        )
        points = convert_to_svg_coordinates(line.axes.transData.transform(trajectory.points))
        mask = np.isfinite(points).all(axis=1) & (
            trajectory.is_cumulative | np.isin(trajectory.k, iterations)
        )
        trails.append(
            {
                "k": trajectory.k[mask].tolist(),
                "points": points[mask].tolist(),
                "grows": trajectory.is_cumulative,
            }
        )
        line.set_alpha(_BACKGROUND_TRAJECTORY_ALPHA)
    run = json.dumps({"trails": trails, "stops": steps}, separators=(",", ":"))
    last_index = len(steps) - 1
    return (
        f"<figure data-run='{html.escape(run)}'>"
        f'<svg viewBox="0 0 {width:g} {height:g}" role="img" aria-label="The plots of the run">'
        f'<image width="{width:g}" height="{height:g}" href="{_encode_as_data_url(figure)}"/>'
        f"{''.join(layers)}</svg>"
        f'<div class="controls"><button>Play</button>'
        f'<input type="range" min="0" max="{last_index}" value="{last_index}" aria-label="Iterate"></div>'
        f"{render_table(Table(header, [steps[-1].cells], 'r' * len(header)))}</figure>"
    )


def _encode_as_data_url(figure: Figure) -> str:
    image = io.BytesIO()
    with rc_context({"svg.fonttype": "path", "svg.hashsalt": "symdescent", "savefig.bbox": "standard"}):
        figure.savefig(image, format="svg", dpi=RASTER_DPI, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
