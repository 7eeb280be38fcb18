"""What all plots share: axes, colours, labels, and the trajectories that an animation or a slider replays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser
lazy from matplotlib import pyplot

from symdescent.errors import Error
from symdescent.printing.latex import add_thin_space_before_function_names, format_latex
from symdescent.printing.layout import split_letter_and_subscript
from symdescent.printing.unicode import format_unicode

type AxesArgument = Axes | Sequence[Axes] | None

# The Okabe-Ito palette, which colour-blind readers can distinguish. Markers and line styles differ too.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvPX"
LINE_STYLES = ("-", "--", "-.", ":")
FOREGROUND_COLOR, MUTED_COLOR, FAILURE_COLOR = "#222B35", "#8A94A0", "#B3261E"
FONT_OPTIONS: dict[str, object] = {"math_fontfamily": "cm", "fontsize": 13}
MAX_PLOTTED_MAGNITUDE = 1e100  # logarithmic ticks overflow well before a float does
MIN_LOG_SCALE_RATIO = 50  # of the largest value to the smallest
_MAX_LOG_SCALE_MEDIAN_FRACTION = 0.2  # of the largest value; a higher median suits a linear axis
_MAX_DISTANCE_IN_AXIS_SPANS = 1000  # more distant points overflow the renderer
_MAX_COLUMN_COUNT = 4
_GRID_COLOR = "#E6E9ED"


class Trajectory(NamedTuple):
    """A line whose vertices belong to the iterations `k`. Unless it is cumulative, one shows at a time."""

    line: Line2D
    k: np.ndarray
    points: np.ndarray
    is_cumulative: bool = True


def get_or_create_axes(
    ax: AxesArgument, height_ratios: Sequence[float] = (1,), width_ratios: Sequence[float] = (1,)
) -> list[Axes]:
    """The user's axes, or those of a new figure. The first is the main panel."""
    if ax is None:
        row_count, column_count = len(height_ratios), len(width_ratios)
        ax = pyplot.subplots(
            row_count,
            column_count,
            sharex="col",
            height_ratios=height_ratios,
            width_ratios=width_ratios,
            figsize=(6.4 + 4.6 * (column_count - 1), 4.4 + 0.9 * (row_count - 1)),
            layout=ConstrainedLayoutEngine(wspace=0.05),
        )[1]
    axes = list(np.ravel(np.asarray(ax)))
    if not axes or not all(isinstance(panel, Axes) for panel in axes):
        raise Error(f"ax must be Matplotlib axes, or a pair of them for a plot of two panels; not {ax!r}.")
    return axes


def get_or_create_shared_axes(ax: AxesArgument, panel_count: int) -> list[Axes]:
    """Panels that share both axes, in rows of at most `_MAX_COLUMN_COUNT`."""
    if ax is not None:
        first, *others = axes = get_or_create_axes(ax)
        for panel in others:
            if not panel.get_shared_x_axes().joined(panel, first):
                panel.sharex(first)
            if not panel.get_shared_y_axes().joined(panel, first):
                panel.sharey(first)
        return axes
    row_count = -(-panel_count // _MAX_COLUMN_COUNT)
    column_count = -(-panel_count // row_count)
    size = (4.4 * column_count, 3.9 * row_count)
    figure = pyplot.figure(figsize=size, layout="constrained")
    first = figure.add_subplot(row_count, column_count, 1)
    positions = ((row_count, column_count, number) for number in range(2, panel_count + 1))
    return [first, *(figure.add_subplot(*position, sharex=first, sharey=first) for position in positions)]


def create_offscreen_axes(mosaic: list[list[str]]) -> dict[str, Axes]:
    """The named axes of a wide figure that opens no window."""
    figure = Figure((11, 4.8 if len(mosaic) > 1 else 3.6), layout=ConstrainedLayoutEngine(w_pad=0.12))
    return figure.subplot_mosaic(mosaic)


def get_series_style(series_index: int) -> dict[str, object]:
    cycle, index = divmod(series_index, len(COLORS))
    return {
        "color": COLORS[index],
        "marker": MARKERS[index],
        "linestyle": LINE_STYLES[cycle % len(LINE_STYLES)],
    }


def label_and_style_axes(ax: Axes, x_label: str, y_label: str, has_grid: bool = True) -> None:
    ax.set_xlabel(x_label, **FONT_OPTIONS)
    ax.set_ylabel(y_label, **FONT_OPTIONS)
    ax.spines[["top", "right"]].set_visible(not has_grid)
    ax.spines[:].set_color(MUTED_COLOR)
    ax.tick_params(which="both", color=MUTED_COLOR, labelsize=9)
    if has_grid:
        ax.grid(color=_GRID_COLOR, linewidth=0.7)
        ax.set_axisbelow(True)


def set_styled_axes_title(ax: Axes, title: str, is_failure: bool = False) -> None:
    """Uses the default title position, so that a user's `set_title` replaces it."""
    is_formula = title.startswith("$")
    ax.set_title(
        title.replace(r"\frac", r"\dfrac", 1) if is_formula else title,
        color=FAILURE_COLOR if is_failure else FOREGROUND_COLOR,
        **FONT_OPTIONS | {"fontsize": 14 if is_formula else 11.5},
    )


def add_legend(ax: Axes, loc: str = "best", **options: object) -> None:
    font = {"math_fontfamily": "cm", "size": 10}
    ax.legend(prop=font, framealpha=0.92, edgecolor=_GRID_COLOR, loc=loc, **options)


def escape_label(label: object) -> str:
    """Matplotlib parses `$` as mathtext, and hides a label that starts with `_`."""
    escaped = str(label).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def format_math_label(expr: sp.Basic, index: tuple[int, ...] = ()) -> str:
    """Mathtext, or plain text for a name that is a word and for LaTeX that mathtext cannot parse."""
    if expr.is_Symbol and not split_letter_and_subscript(expr.name):
        return escape_label(f"{expr.name}{list(index) or ''}")
    expr = sp.IndexedBase(expr.name)[index] if index else expr
    formula = f"${add_thin_space_before_function_names(format_latex(expr, browser=True))}$"
    try:
        MathTextParser("path").parse(formula)
    except ValueError:
        return escape_label(format_unicode(expr))
    return formula


def should_use_log_scale(values: np.ndarray) -> bool:
    """Whether the values are positive, and more evenly spaced on a logarithmic axis."""
    minimum, median, maximum = np.quantile(values, [0, 0.5, 1])
    return bool(
        0 < MIN_LOG_SCALE_RATIO * minimum < maximum and median < _MAX_LOG_SCALE_MEDIAN_FRACTION * maximum
    )


def pad_interval(lower: float, upper: float, fraction: float) -> tuple[float, float]:
    margin = fraction * ((upper - lower) or abs(upper) or 1.0)
    return lower - margin, upper + margin


def clamp_distant_points(ax: Axes, points: np.ndarray) -> np.ndarray:
    """Move very distant points towards the centre of the axes, keeping their direction."""
    lower, upper = np.array([ax.get_xlim(), ax.get_ylim()]).T
    center = (lower + upper) / 2
    with np.errstate(all="ignore"):
        offsets = points - center
        excess = abs(offsets / (upper - lower)).max(axis=1, keepdims=True) / _MAX_DISTANCE_IN_AXIS_SPANS
        return np.where(excess <= 1, points, center + offsets / excess)
