"""A start for a fit or a likelihood: a random multistart, with the linear parameters solved for."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
import sympy as sp

from symdescent.errors import Error
from symdescent.fitting.frequency_scan import FrequencyScan, scan_periodic_arguments
from symdescent.fitting.model import Model
from symdescent.fitting.parameter_sampling import ROWS_PER_SAMPLE, sample_parameters
from symdescent.fitting.search_formula import (
    PERIODIC_FUNCTIONS,
    SearchFormula,
    build_model_search_formula,
    evaluate_approximately,
)
from symdescent.solvers.core.constants import TINY
from symdescent.solvers.core.linearization import build_parameter_mask
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.least_squares.multistart import Candidates, LocalMinimum, MultistartSolver
from symdescent.solvers.least_squares.residuals import (
    SEARCH_ROW_COUNT,
    count_residuals,
    subsample_rows_for_search,
)

_MIN_BATCH_SIZE = 64  # random starts
_REFINED_STARTS_PER_BATCH = 3
_STEPS_PER_START = 60
_FRESH_BATCH_COUNT = 4  # per round, besides those that resample a part of the best point
_MAX_ROUND_COUNT = 60
_FLOP_BUDGET = 2e10  # a few seconds
_MIN_ROUND_IMPROVEMENT = 1e-5  # a smaller relative decrease is the same minimum, converged further
_MAX_RESAMPLED_ARRAY_SIZE = 24  # the entries of a larger array are not resampled individually
_UNIFORM_SAMPLE_PROBABILITY = 0.2  # of sampling uniformly between finite bounds, whatever the data suggest

# The final selection among the candidates.
_MAX_FINALIST_COUNT = 12
_MAX_FINALIST_COST_EXCESS = 0.01  # relative
_MAX_FINAL_STEP_COUNT = 1000
_COST_TIE_TOLERANCE = 1e-9  # relative; minima related by a symmetry differ by round-off error
_MAX_SIGN_FLIP_PARAMETER_COUNT = 16  # all pairs of them are tried


class SearchSolver(Protocol):
    """Solves one problem from many starts: by variable projection for a fit, by Newton for a likelihood."""

    problem: Problem
    linear_mask: np.ndarray
    step_flop_count: int

    def refine_best_starts(
        self, starts: np.ndarray, refined_count: int, max_step_count: int
    ) -> Candidates: ...

    def solve_to_strict_minimum(self, start: np.ndarray, max_step_count: int) -> LocalMinimum | None: ...

    def evaluate_cost(self, x: np.ndarray) -> float: ...


class SearchEffort(NamedTuple):
    batch_size: int  # random starts
    max_stall_count: int  # rounds without improvement


def search_for_start_point(model: Model, problem: Problem) -> np.ndarray:
    """The best point of the search. A parameter with an initial value begins every trial at that value."""
    solver = MultistartSolver(subsample_rows_for_search(problem))
    missing_mask = np.isnan(problem.initial_values)
    if solver.linear_mask[missing_mask].all():
        start = problem.clip_to_bounds(problem.zero_filled_start)
        if not solver.linear_mask.all():
            start = solver.refine_best_starts(start[None], 0, 0).points[0]
        return np.where(missing_mask, start, problem.initial_values)
    if solver.problem.kernel.is_distributed:
        raise Error(
            f"The rows of {model} depend on each other and cannot be sampled, so Dask data need a start. "
            "Give one."
        )
    row_count = count_residuals(problem.kernel)
    searched_count = int((missing_mask & ~solver.linear_mask).sum())
    effort = SearchEffort(
        choose_random_start_count(model, row_count),
        max_stall_count=1 + 2 * min(searched_count, 6),  # more parameters have more local minima
    )
    best_point = run_start_search(build_model_search_formula(model), solver, problem, row_count, effort)
    if best_point is None:
        raise Error(
            f"No values of {', '.join(problem.shapes)} were found at which {model} is finite on every row. "
            "Check the data against the domain of each function, such as log, or give a start."
        )
    return best_point


def run_start_search(
    formula: SearchFormula, solver: SearchSolver, problem: Problem, row_count: int, effort: SearchEffort
) -> np.ndarray | None:
    """The best point, or None if none has a cost. `solver.problem` has a sample of the `row_count` rows."""
    sample = solver.problem.kernel.values
    columns = _select_columns(problem.kernel.values, row_count)
    sample_row_count = max(
        (sample[name].shape[0] for name in sample if _has_row_axis(problem.kernel.values[name], row_count)),
        default=1,
    )
    sampled_columns = _select_columns(sample, sample_row_count)
    initial_values = problem.kernel.unpack(problem.initial_values)
    searched_names = [name for name, value in initial_values.items() if np.isnan(value).any()]
    scans = scan_periodic_arguments(formula, columns or sampled_columns, searched_names)
    candidates = _run_multistart_search(formula, solver, sample_row_count, scans, effort)
    return (
        _select_lowest_minimum_with_tiebreak(formula, solver, candidates) if len(candidates.costs) else None
    )


def _has_row_axis(array: np.ndarray, row_count: int) -> bool:
    return array.shape[:1] == (row_count,)


def _select_columns(values: Mapping[str, np.ndarray], row_count: int) -> dict[str, np.ndarray]:
    return {
        name: array
        for name, array in values.items()
        if isinstance(array, np.ndarray) and array.shape == (row_count,)
    }


def solve_by_variable_projection(problem: Problem) -> np.ndarray:
    """Minimize from `problem.start` on sampled rows, solving for the linear parameters at each step."""
    solver = MultistartSolver(subsample_rows_for_search(problem))
    points, costs = solver.refine_best_starts(problem.start[None], 1, _MAX_FINAL_STEP_COUNT)
    return points[0] if costs[0] < np.inf else problem.start


def choose_random_start_count(model: Model, row_count: int) -> int:
    """A periodic model needs a start for every frequency up to the Nyquist frequency."""
    if model.right.has(*PERIODIC_FUNCTIONS):
        return max(_MIN_BATCH_SIZE, min(row_count, SEARCH_ROW_COUNT) // 2)
    return _MIN_BATCH_SIZE


def sample_candidate_starts(
    formula: SearchFormula,
    problem: Problem,
    row_count: int,
    count: int,
    rng: np.random.Generator,
    scans: Mapping[sp.Expr, FrequencyScan],
    spans: np.ndarray | None = None,
) -> np.ndarray:
    """`count` points within the bounds. Each is scaled to all rows, or to a random one of the row `spans`."""
    values = problem.kernel.values
    chosen_spans = np.array([[0, row_count]]) if spans is None else rng.choice(spans, count)
    first_rows, span_lengths = chosen_spans.T[:, :, None]
    rows = first_rows + rng.integers(span_lengths, size=(count, ROWS_PER_SAMPLE))
    response = values.get(formula.response.name) if isinstance(formula.response, sp.Symbol) else None
    if spans is None and response is not None and response.shape == (row_count,):
        # Sample half of the rows in proportion to the response's deviation from its median, to hit peaks.
        weights = np.cumsum(abs(response - np.median(response)))
        rows[:, ::2] = np.searchsorted(weights, weights[-1] * rng.random((count, ROWS_PER_SAMPLE // 2)))
    known_values = {
        name: array[rows] if array.shape == (row_count,) else array.flat[0] for name, array in values.items()
    }
    initial_values = problem.kernel.unpack(problem.initial_values)
    for name, value in initial_values.items():
        if not np.isnan(value).any() or (np.ndim(value) and name not in formula.indexed_names):
            known_values[name] = np.float64(np.mean(value))
    samples = sample_parameters(formula, known_values, scans, int(span_lengths.max()), count, rng)
    points = np.column_stack(
        [
            _expand_samples_to_array_entries(samples.get(name), (count, np.size(value)), rng)
            for name, value in initial_values.items()
        ]
    )
    if problem.is_bounded:
        points = _resample_or_reflect_into_bounds(points, problem.lower, problem.upper, rng)
    return np.where(np.isnan(problem.initial_values), points, problem.initial_values)


def _expand_samples_to_array_entries(
    samples: np.ndarray | None, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """An array's entries are equal in half of the points, as for replicates, and independent in the rest."""
    if samples is None:
        return rng.normal(size=shape)
    if shape[1] == 1:
        return samples
    return np.where(rng.random((shape[0], 1)) < 0.5, samples[:, None], rng.choice(samples, shape))


def _resample_or_reflect_into_bounds(
    points: np.ndarray, lower: np.ndarray, upper: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Resample an infeasible value uniformly between finite bounds, or reflect it in a single bound."""
    with np.errstate(all="ignore"):
        reflected = np.where(points > upper, 2 * upper - points, points)
        reflected = np.where(points < lower, 2 * lower - points, reflected)
        uniform = lower + (upper - lower) * rng.random(points.shape)
    is_resampled = (points < lower) | (points > upper)
    is_resampled |= rng.random(points.shape) < _UNIFORM_SAMPLE_PROBABILITY
    return np.clip(np.where(is_resampled & np.isfinite(uniform), uniform, reflected), lower, upper)


def _run_multistart_search(
    formula: SearchFormula,
    solver: SearchSolver,
    row_count: int,
    scans: Mapping[sp.Expr, FrequencyScan],
    effort: SearchEffort,
) -> Candidates:
    """All refined points. Each round tries fresh starts, and the best point with one block resampled."""
    problem = solver.problem
    rng = np.random.default_rng(problem.seed)
    searched_mask = np.isnan(problem.initial_values) & ~solver.linear_mask
    masks = [*[None] * _FRESH_BATCH_COUNT, *_build_resampling_masks(formula, problem, searched_mask)]
    batch_size, max_stall_count = effort
    # Variable projection evaluates the Jacobian twice per point.
    evaluation_count = 2 * len(masks) * (batch_size + _REFINED_STARTS_PER_BATCH * _STEPS_PER_START)
    round_count = min(_MAX_ROUND_COUNT, 1 + int(_FLOP_BUDGET // (solver.step_flop_count * evaluation_count)))
    all_points, all_costs = [], []
    best_point, best_cost, last_improved_round = None, np.inf, 0
    for round_index in range(round_count):
        batches = sample_candidate_starts(formula, problem, row_count, len(masks) * batch_size, rng, scans)
        for starts, mask in zip(batches.reshape(-1, batch_size, problem.size), masks, strict=True):
            if mask is not None and best_point is not None:
                starts[:, ~mask] = best_point[~mask]
            points, costs = solver.refine_best_starts(starts, _REFINED_STARTS_PER_BATCH, _STEPS_PER_START)
            all_points.append(points[costs < np.inf])
            all_costs.append(costs[costs < np.inf])
            if _add_relative_margin(costs.min(), _MIN_ROUND_IMPROVEMENT) < best_cost:
                last_improved_round = round_index
            if costs.min() < best_cost:
                best_point, best_cost = points[costs.argmin()], costs.min()
        if round_index - last_improved_round >= max_stall_count:
            break
    return Candidates(np.concatenate(all_points), np.concatenate(all_costs))


def _add_relative_margin(cost: float, fraction: float) -> float:
    return cost + fraction * abs(cost)


def _build_resampling_masks(
    formula: SearchFormula, problem: Problem, searched_mask: np.ndarray
) -> list[np.ndarray]:
    """Blocks of searched parameters to resample together.

    A block is one term of a sum, such as one peak among several, the argument of one periodic function, or
    the same entry of all arrays of one shape.
    """
    masks = [build_parameter_mask(problem.kernel.layout, names) for names in formula.blocks]
    for shape in sorted(set(problem.shapes.values())):
        entry_count = math.prod(shape)
        if 1 < entry_count <= _MAX_RESAMPLED_ARRAY_SIZE:
            offsets = [
                problem.kernel.layout.offsets[name]
                for name in problem.shapes
                if problem.shapes[name] == shape
            ]
            masks += [np.isin(np.arange(problem.size) - entry, offsets) for entry in range(entry_count)]
    masks = [mask & searched_mask for mask in masks]
    return list({mask.tobytes(): mask for mask in masks if 0 < mask.sum() < searched_mask.sum()}.values())


def _select_lowest_minimum_with_tiebreak(
    formula: SearchFormula, solver: SearchSolver, candidates: Candidates
) -> np.ndarray:
    """The lowest strict minimum. Among those that a symmetry makes equal, the most conventional."""
    points, costs = candidates
    order = np.argsort(costs, kind="stable")
    finalists = order[costs[order] <= _add_relative_margin(costs.min(), _MAX_FINALIST_COST_EXCESS)][
        :_MAX_FINALIST_COUNT
    ]
    solutions = [solver.solve_to_strict_minimum(point, _MAX_FINAL_STEP_COUNT) for point in points[finalists]]
    minima = [minimum for minimum in solutions if minimum is not None]
    if not minima:
        return points[order[0]]
    max_cost = _add_relative_margin(min(minimum.cost for minimum in minima), _COST_TIE_TOLERANCE)

    def compute_sort_key(x: np.ndarray) -> tuple[float, ...]:
        """Prefer the lowest alias, then positive values, then small ones, then terms in ascending order."""
        log_magnitude = round(np.log(abs(x) + TINY).sum(), 3)
        negative_counts = int(sum(x < 0)), int(sum(x[solver.linear_mask] < 0))
        return (
            _measure_log_frequency(formula, solver.problem, x),
            *negative_counts,
            log_magnitude,
            *x[~solver.linear_mask],
        )

    tied_points = [_flip_redundant_signs(solver, minimum) for minimum in minima if minimum.cost <= max_cost]
    return min(tied_points, key=compute_sort_key)


def _measure_log_frequency(formula: SearchFormula, problem: Problem, x: np.ndarray) -> float:
    """The logarithm of the angle that the periodic arguments sweep over the rows, rounded to equate ties."""
    values = {name: array for name, array in problem.kernel.values.items() if array.ndim < 2}
    values |= {name: np.abs(value).mean() for name, value in problem.kernel.unpack(x).items()}
    with np.errstate(all="ignore"):
        angle = sum(
            np.ptp(evaluate_approximately(argument, values)) for argument in formula.periodic_arguments
        )
    return round(math.log1p(angle), 3)


def _flip_redundant_signs(solver: SearchSolver, minimum: LocalMinimum) -> np.ndarray:
    """Make one or two parameters positive, such as a width and its amplitude, if the cost is unchanged."""
    x = minimum.x
    negative_indices = np.flatnonzero(x < 0)[:_MAX_SIGN_FLIP_PARAMETER_COUNT]
    for flip_count in (1, 2):
        for indices in map(list, itertools.combinations(negative_indices, flip_count)):
            flipped = x.copy()
            flipped[indices] = abs(x[indices])
            flipped = solver.problem.clip_to_bounds(flipped)
            if solver.evaluate_cost(flipped) <= _add_relative_margin(minimum.cost, _COST_TIE_TOLERANCE):
                x = flipped
    return x
