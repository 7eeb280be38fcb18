"""Animates the trajectories of a plot."""

from collections.abc import Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from mpl_toolkits.mplot3d.art3d import Line3D

from symdescent.plotting.drawing import canvas
from symdescent.plotting.drawing.canvas import Trajectory

_MAX_FRAME_MILLISECONDS, _MAX_TOTAL_MILLISECONDS = 500, 8000


class Animation(FuncAnimation):
    """One frame for each of `iterations`. A notebook displays it as a player."""

    def __init__(self, ax: Axes, trajectories: Sequence[Trajectory], iterations: Sequence[int]) -> None:
        self._figure = ax.get_figure(root=True)
        self._figure.draw_without_rendering()
        self._figure.set_layout_engine("none")  # otherwise each frame would repeat the layout
        self._trajectories = trajectories
        self._head_markers = list(map(_create_marker_and_freeze_legend, trajectories))
        self._iteration_label = self._figure.text(0.99, 0.99, "", ha="right", va="top", **canvas.FONT_OPTIONS)
        interval = min(_MAX_FRAME_MILLISECONDS, _MAX_TOTAL_MILLISECONDS // len(iterations))
        super().__init__(self._figure, self._update_frame, iterations, interval=interval)

    def _update_frame(self, iteration: int) -> list[Artist]:
        for trajectory, marker in zip(self._trajectories, self._head_markers, strict=True):
            mask = trajectory.k <= iteration if trajectory.is_cumulative else trajectory.k == iteration
            _set_line_points(trajectory.line, trajectory.points[mask])
            _set_line_points(marker, trajectory.points[mask & trajectory.is_cumulative][-1:])
        self._iteration_label.set_text(f"$k = {iteration}$")
        return []

    def _repr_html_(self) -> str:
        pyplot.close(self._figure)  # otherwise a notebook also shows the static figure
        return self.to_jshtml()


def _set_line_points(line: Line2D, points: np.ndarray) -> None:
    set_data = line.set_data_3d if isinstance(line, Line3D) else line.set_data
    set_data(*points.T)


def _create_marker_and_freeze_legend(trajectory: Trajectory) -> Line2D:
    ax = trajectory.line.axes
    if (legend := ax.get_legend()) is not None:  # with loc="best", it would move between frames
        corner = ax.transAxes.inverted().transform(np.array(legend.get_window_extent())[0])
        legend.set_loc(tuple(corner))
    color = trajectory.line.get_color()
    return ax.plot([], [], "o", color=color, markersize=9, markeredgecolor="white", zorder=6)[0]
