"""The cost surface under a run: which parameters to plot, over which range, and the cost there."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import sympy as sp
lazy from scipy import optimize

from symdescent.api.arguments import SpanLike, get_symbol_name, parse_symbol_names
from symdescent.api.result import Result
from symdescent.api.solver_arguments import ParameterSelection
from symdescent.autodiff import kernel_programs
from symdescent.errors import Error
from symdescent.plotting.drawing.canvas import MAX_PLOTTED_MAGNITUDE, format_math_label
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.status import Status

type PointFunction = Callable[[np.ndarray], float | np.ndarray]

PARAMETER_COUNTS = {"curve": 1, "contours": 2, "surface": 2}

_FLOP_BUDGET = 4e9  # for all points of a plot: a few seconds at most
_MIN_POINT_COUNT, _MAX_POINT_COUNT = 24**2, 200**2
_CURVE_RESOLUTION_FACTOR = 3  # a curve has this many times the points of one side of a grid
_MAX_LISTED_LABEL_COUNT = 8
_DIVERGENCE_RATIO = 1e6  # of the last iterate's magnitude to that of the first two
_MIN_RELATIVE_SPAN = 1e-9  # a narrower range of iterates is round-off error
_MARGIN_FRACTION = 0.35
_ASPECT_RATIO = 1.4  # width over height
_MIN_SPAN_RATIO, _MAX_SPAN_RATIO = 1 / 4, 6  # within these, both axes get the same scale
_DIVERGENT_DISTANCE_FACTOR = 4  # how far a diverging run is followed, relative to its descent
_PANEL_DISTANCE_FACTOR = 1.25  # the same in a panel whose axes other runs share
_MAX_STATIONARY_DISTANCE = 20  # relative to the extent of the iterates, which a more distant point would hide
# At a stationary point, the gradient is this much smaller than at that fraction of the plot's scale away.
_STATIONARY_GRADIENT_RATIO, _NEIGHBOR_FRACTION = 1e-4, 0.01


def resolve_parameter_indices(problem: Problem, parameters: ParameterSelection | None) -> list[int]:
    """Indices in x, from names such as "a", "w[3]" or, for all its entries, "w". None selects all."""
    if parameters is None:
        return list(range(problem.size))
    if isinstance(parameters, str) and "[" in parameters:
        parameters = [parameters]
    if isinstance(parameters, list | tuple):
        parameters = [str(symbol) if isinstance(symbol, sp.Indexed) else symbol for symbol in parameters]
    labels = [label.replace(" ", "") for label in problem.labels]
    indices = []
    for name in parse_symbol_names(parameters):
        key = name.replace(" ", "")
        matches = [index for index, label in enumerate(labels) if label == key or label.startswith(f"{key}[")]
        if not matches:
            choices = ", ".join(problem.labels[:_MAX_LISTED_LABEL_COUNT])
            if problem.size > _MAX_LISTED_LABEL_COUNT:
                choices += ", ..."
            raise Error(f"parameters names {name}, which is not one of the free parameters: {choices}.")
        indices += matches
    return list(dict.fromkeys(indices))


def check_parameter_count(problem: Problem, kind: str, indices: list[int]) -> None:
    required_count = PARAMETER_COUNTS[kind]
    if len(indices) != required_count:
        example = problem.labels[:required_count]
        hint = (
            f"Choose, as in parameters={example}." if len(example) == required_count else "Use kind='curve'."
        )
        expected = "one parameter" if required_count == 1 else "two parameters"
        raise Error(f"A plot of {kind!r} shows {expected}, not {len(indices)}. {hint}")


def parse_span(span: SpanLike | None, labels: Sequence[str]) -> np.ndarray:
    """The limits of each axis, from one interval for all or a mapping by name. NaN where none is given."""
    limits = np.full((len(labels), 2), np.nan)
    if span is None:
        return limits
    intervals = span if isinstance(span, Mapping) else dict.fromkeys(labels, span)
    keys = [label.replace(" ", "") for label in labels]
    for symbol, interval in intervals.items():
        name = str(symbol) if isinstance(symbol, sp.Indexed) else get_symbol_name(symbol)
        if name.replace(" ", "") not in keys:
            raise Error(f"span names {name}, but the axes of the plot are {', '.join(labels)}.")
        limits[keys.index(name.replace(" ", ""))] = _parse_interval(interval)
    return limits


def _parse_interval(interval: Iterable[float]) -> tuple[float, float]:
    try:
        lower, upper = map(float, interval)
        if -np.inf < lower < upper < np.inf:
            return lower, upper
    except TypeError, ValueError:
        pass
    raise Error(f"span is the interval to show, as in (-3, 3); not {interval!r}.")


def format_axis_label(problem: Problem, index: int) -> str:
    name, subscripts = problem.kernel.layout.locate_entry(index)
    return format_math_label(sp.Symbol(name), tuple(map(int, subscripts)))


def has_diverged(result: Result) -> bool:
    x = result.history.x
    is_distant = not result.success and abs(x[-1]).max() > _DIVERGENCE_RATIO * abs(x[:2]).max()
    return result.status in (Status.DIVERGED, Status.UNBOUNDED) or bool(is_distant)


def find_stationary_point(problem: Problem, start: np.ndarray, scales: np.ndarray) -> np.ndarray | None:
    """A feasible zero of the gradient near `start`. A plateau or an asymptote has none."""
    gradient = problem.kernel.gradient
    with np.errstate(all="ignore"):
        x = start + scales * optimize.root(lambda z: scales * gradient(start + scales * z), 0 * start).x
        if not (np.isfinite(x).all() and np.isfinite(problem.kernel.value(x))):
            return None
        neighbors = x + _NEIGHBOR_FRACTION * np.vstack([np.diag(scales), -np.diag(scales)])
        norm, *neighbor_norms = (abs(scales * gradient(point)).max() for point in (x, *neighbors))
    is_stationary = norm < _STATIONARY_GRADIENT_RATIO * np.min(neighbor_norms)
    return x if is_stationary and (problem.clip_to_bounds(x) == x).all() else None


def find_approached_stationary_points(results: Sequence[Result]) -> list[np.ndarray]:
    """For each run that did not converge, the minimum or the saddle point that it came closest to."""
    points = []
    for result in results:
        history = result.history
        if result.success or np.isnan(history.gradient_norm).all():
            continue
        extent = np.ptp(_get_iterates_before_divergence(result, _DIVERGENT_DISTANCE_FACTOR), axis=0).max()
        if 0 < extent < MAX_PLOTTED_MAGNITUDE:
            start = history.x[np.nanargmin(history.gradient_norm)]
            x = find_stationary_point(result.problem, start, np.full(len(start), extent))
            if x is not None and abs(x - start).max() < _MAX_STATIONARY_DISTANCE * extent:
                points.append(x)
    return points


def compute_axis_limits(
    results: Sequence[Result],
    indices: list[int],
    stationary_points: Sequence[np.ndarray],
    panel_count: int,
) -> np.ndarray:
    """The lower and upper limit of each axis, enclosing those points and all iterates before a divergence."""
    factor = None
    if panel_count == len(results):
        factor = _DIVERGENT_DISTANCE_FACTOR if panel_count == 1 else _PANEL_DISTANCE_FACTOR
    iterates = [_get_iterates_before_divergence(result, factor) for result in results]
    centers = [results[0].x] if results[0].success else stationary_points
    center = centers[0][indices] if len(indices) == 1 and centers else None
    return enclose_points(np.vstack([*iterates, *stationary_points])[:, indices], center)


def enclose_points(points: np.ndarray, center: np.ndarray | None = None) -> np.ndarray:
    """The lower and upper limit of each axis, with a margin. They show both sides of `center`."""
    points = points[abs(points).max(axis=1) < MAX_PLOTTED_MAGNITUDE]
    lower, upper = points.min(axis=0), points.max(axis=0)
    spans = np.where(upper - lower > _MIN_RELATIVE_SPAN * abs(upper), upper - lower, 0.0)
    if center is not None:
        lower = np.minimum(lower, center - _MARGIN_FRACTION * spans)
        upper = np.maximum(upper, center + _MARGIN_FRACTION * spans)
        spans = np.where(spans, upper - lower, 0.0)
    spans = (1 + _MARGIN_FRACTION) * np.where(spans, spans, spans.max() or np.maximum(abs(upper), 1.0))
    if len(spans) == 2 and _MIN_SPAN_RATIO < spans[0] / spans[1] < _MAX_SPAN_RATIO:
        spans = max(spans[0] / _ASPECT_RATIO, spans[1]) * np.array([_ASPECT_RATIO, 1])
    return np.column_stack([(lower + upper - spans) / 2, (lower + upper + spans) / 2])


def evaluate_on_grid(
    problem: Problem, function: PointFunction, base_point: np.ndarray, indices: list[int], limits: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the coordinates of a grid over `indices`, and `function` on that grid."""
    flop_count = math.inf
    if not problem.kernel.is_distributed:
        flop_count = problem.get_evaluator(kernel_programs.build_value_program).requirements.flop_count
    side_count = int(np.clip(_FLOP_BUDGET / max(flop_count, 1), _MIN_POINT_COUNT, _MAX_POINT_COUNT) ** 0.5)
    if len(indices) == 1:
        side_count *= _CURVE_RESOLUTION_FACTOR
    coordinates = [np.linspace(lower, upper, side_count) for lower, upper in limits]
    points = np.stack(np.meshgrid(*coordinates), axis=-1)
    values = evaluate_with_replaced_coordinates(
        function, base_point, indices, points.reshape(-1, len(indices))
    )
    return coordinates, values.reshape(*points.shape[:-1], *values.shape[1:])


def evaluate_with_replaced_coordinates(
    function: PointFunction, base_point: np.ndarray, indices: list[int], points: np.ndarray
) -> np.ndarray:
    """Evaluate `function` at `base_point` with its entries at `indices` replaced by each of `points`."""
    x = base_point.copy()
    values = []
    for point in points:
        x[indices] = point
        values.append(function(x))
    return np.array(values)


def _get_iterates_before_divergence(result: Result, distance_factor: float | None) -> np.ndarray:
    """The iterates up to the lowest cost or, if the cost is unbounded, up to the smallest gradient.

    With `distance_factor`, they continue until they are that many times as far from the start.
    """
    x = result.history.x
    if not has_diverged(result):
        return x
    measures = result.history.fun if result.status == Status.DIVERGED else result.history.gradient_norm
    best_index = int(np.nan_to_num(measures, nan=np.inf).argmin())
    if distance_factor is None:
        return x[: best_index + 1]
    with np.errstate(all="ignore"):
        distances = abs(x - x[0]).max(axis=1)
        is_near = distances <= distance_factor * distances[: best_index + 2].max()
    return x[: max(1, np.argmin(np.append(is_near, False)))]
