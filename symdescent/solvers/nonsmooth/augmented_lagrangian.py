"""The method of multipliers (Hestenes, 1969; Bertsekas, 1982), for any nonsmooth term in any cost.

Each outer iteration minimises the smoothed cost by Newton's method, takes the derivatives of the smoothed
terms as the next multipliers, and reduces the smoothing widths. `analysis.smoothing` explains why a minimum
of the smoothed cost at a fixed point of the multipliers is a minimum of the cost.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.analysis.smoothing import build_smoothed_cost
from symdescent.autodiff import kernel_programs
from symdescent.ir.index_form import IndexForm, make_scalar
from symdescent.runtime.allocation import check_allocation
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.nonsmooth import decorrelation
from symdescent.solvers.nonsmooth.iterates import (
    Iterate,
    IterateGenerator,
    advance_inner_run_one_chunk,
    build_problem_treated_as_smooth,
    check_smooth_optimality,
)
lazy from symdescent.solvers.smooth.newton import Newton

# Smoothing widths, relative to the mean magnitude of their nonsmooth term.
INITIAL_SOLVE_WIDTH = 2.0  # smooths nearly every instance of the term
INITIAL_CHECK_WIDTH = 1e-4  # keeps the iterates near the point that is checked
_RESTART_WIDTH_FACTORS = 1, 1e-3, 1e-6
_NARROW_WIDTH = 1e-7  # below this width Newton's method loses digits, so widths shrink slowly
_RIDGE_WIDTH_FACTOR = 1e-3  # of the narrow width, for resuming next to a ridge
_FAST_SHRINK_DIVISOR, _SLOW_SHRINK_DIVISOR = 10, 2
_NEGLIGIBLE_WIDTH = 1e-100  # absolute: gives the unsmoothed terms, without a division by 0
_MIN_WIDTH_IN_ROUNDOFFS = 1e4  # a narrower width would let round-off determine the multipliers
_RESCALING_GROWTH_RATIO = 100  # a term that grew this much started near 0, so its width had no valid scale

_RELATIVE_TOLERANCE = 1e-13  # of the inner solves and of the smoothing error: a few hundred ulps
_ROUNDOFF_MARGIN = 8  # round-off is measured by one perturbation, which may underestimate it
_SIGNIFICANT_ROUNDOFF_COUNT = 100  # a change of the cost that is certainly not round-off
_MULTIPLIER_TOLERANCE = 0.01  # multipliers are of order 1, and the optimality check verifies the rest
_NEGLIGIBLE_STEP_IN_WIDTHS = 1e-12  # such a step from 0 only reflects round-off in the smoothed cost
_MAX_OUTER_ITERATION_COUNT, _MAX_REJECTION_COUNT = 120, 3

# An entry is set to 0 if it is this small beside its own largest value, or finally beside the largest entry.
_VANISHED_ENTRY_RATIO, _NEGLIGIBLE_ENTRY_RATIO = 1e-9, 1e-10
_MAX_SNAPPING_INCREASE = 1e-11  # relative increase of the cost that the final exact zeros may cause

_DIVERGENCE_RATIO = 1e12  # of x to the start: round-off then masks the gradient of the smoothed cost
_RAY_FACTORS = 2, 1e6, 1e30  # multiples of such an x, at which the cost must continue to decrease
_HASH_MULTIPLIER, _HASH_BIT = 2654435761, 4096  # Knuth's multiplicative hash gives pseudo-random signs

_CONVERGED = OptimalityResult(
    Status.CONVERGED, "A subgradient is zero within tolerance, and no tested direction decreases the cost."
)
_UNBOUNDED = OptimalityResult(Status.UNBOUNDED, "The cost is unbounded below, so it has no minimum.")
_NOT_CONVERGED = OptimalityResult(Status.STALLED, "The method of multipliers found no zero subgradient.")


def generate_iterates(problem: Problem, x: np.ndarray, relative_width: float) -> IterateGenerator:
    """Solve, and if the parameters prove nearly collinear, continue in coordinates in which they are not."""
    smoothed = _SmoothedProblem(problem)
    optimality = yield from _generate_iterates_with_restarts(smoothed, x, relative_width)
    if optimality.status == Status.UNBOUNDED or not (decorrelated := smoothed.try_decorrelate()):
        return optimality
    iterates = _generate_iterates_with_restarts(
        _SmoothedProblem(decorrelated.problem), decorrelated.problem.start, relative_width
    )
    try:
        while True:
            yield smoothed.evaluate_iterate(decorrelated.basis @ next(iterates).x)
    except StopIteration as stop:
        return OptimalityResult(stop.value.status, stop.value.reason)


def _generate_iterates_with_restarts(
    smoothed: _SmoothedProblem, x: np.ndarray, relative_width: float
) -> IterateGenerator:
    """Wide smoothing can leave a narrow basin, so a solve that ends above x restarts with smaller widths."""
    start = smoothed.evaluate_iterate(x)
    yield start
    for width_factor in _RESTART_WIDTH_FACTORS:
        optimality = yield from _generate_multiplier_iterates(smoothed, x, relative_width * width_factor)
        if optimality.status == Status.UNBOUNDED:
            return optimality
        tolerance = _SIGNIFICANT_ROUNDOFF_COUNT * smoothed.estimate_cost_roundoff(x, start.fun)
        if smoothed.last_iterate.fun <= start.fun + tolerance:
            return optimality
    yield start
    return _NOT_CONVERGED


def check_multiplier_memory(problem: Problem) -> None:
    """The method stores its multipliers, and the two evaluations of `compute_multipliers_and_term_errors`."""
    state_shapes, output_shapes = _compute_state_and_output_shapes(
        problem.kernel.form, tuple(problem.kernel.sizes.items())
    )
    state_size = sum(map(math.prod, state_shapes))
    check_allocation(
        state_size + 2 * sum(map(math.prod, output_shapes)),
        f"The method of multipliers, with about {state_size:,} nonsmooth terms,",
        "Use fewer terms, or a smooth function such as log(1 + exp(u)) in place of max(0, u).",
    )


class _SmoothingStatistics(NamedTuple):
    """The three middle fields hold one mean for each nonsmooth term."""

    next_multipliers: np.ndarray
    magnitudes: np.ndarray
    smoothing_errors: np.ndarray  # the exact value minus the smoothed value
    roundoff_errors: np.ndarray
    may_be_concave: bool  # whether the cost may decrease as some nonsmooth term increases


class _SmoothedProblem:
    """The smoothed cost. Its widths and multipliers are data, which change in place."""

    def __init__(self, problem: Problem) -> None:
        check_multiplier_memory(problem)
        self.problem = problem
        cost = build_smoothed_cost(problem.kernel.form)
        term_count = cost.nonsmooth_term_count
        state_shapes, output_shapes = _compute_state_and_output_shapes(
            problem.kernel.form, tuple(problem.kernel.sizes.items())
        )
        state = np.zeros(sum(map(math.prod, state_shapes)))
        self.widths, self.multipliers = state[:term_count], state[term_count:]
        self.widths[:] = 1
        values = {name: np.array(table) for name, table in cost.constant_tables.items()}
        state_slices = _build_consecutive_slices(state_shapes)
        for array, state_slice, shape in zip(cost.state_arrays, state_slices, state_shapes, strict=True):
            values[array.name] = state[state_slice].reshape(shape)
        self.smooth_problem = build_problem_treated_as_smooth(
            problem, problem.kernel.create_kernel_for_form(cost.form, **values)
        )
        # Messages name the user's parameters, even where the smoothed cost has them in one vector.
        self.smooth_problem.format_entry_label = problem.format_entry_label  # type: ignore[method-assign]
        self._statistics_evaluator = self.smooth_problem.kernel.create_evaluator(
            kernel_programs.build_expression_values_program, cost.output_blocks
        )
        # The output is the multipliers, a magnitude block and an error block for each term, and one flag.
        term_slices = _build_consecutive_slices(output_shapes)[-1 - 2 * term_count : -1]
        self._term_slices = list(itertools.batched(term_slices, 2, strict=True))
        # Changes the last digits of every entry, some up and some down.
        is_increased = np.arange(problem.size) * _HASH_MULTIPLIER & _HASH_BIT
        self._perturbation_factors = 1 + 4 * EPSILON * np.where(is_increased, 1, -2)
        self.last_iterate: Iterate

    def compute_unsmoothed_cost(self, x: np.ndarray) -> float:
        return self.problem.compute_value_and_gradient(x)[0]

    def compute_smoothed_cost(self, x: np.ndarray) -> float:
        return self.smooth_problem.compute_value_and_gradient(x)[0]

    def evaluate_iterate(self, x: np.ndarray) -> Iterate:
        self.last_iterate = Iterate(x, *self.problem.compute_value_and_gradient(x))
        return self.last_iterate

    def reset_smoothing(self, x: np.ndarray, relative_width: float) -> np.ndarray:
        """Zero the multipliers, and scale the widths to the terms' magnitudes at x. Return those."""
        self.multipliers[:] = 0
        self.widths[:] = _NEGLIGIBLE_WIDTH
        magnitudes = self.compute_multipliers_and_term_errors(x).magnitudes
        self.widths[:] = relative_width * np.where(magnitudes > 0, magnitudes, 1)
        return magnitudes

    def try_decorrelate(self) -> decorrelation.DecorrelatedProblem | None:
        """The problem from the last iterate in other coordinates, if wide smoothing is ill-conditioned."""
        x, kernel = self.last_iterate.x, self.smooth_problem.kernel
        if not 1 < len(x) <= decorrelation.MAX_PARAMETER_COUNT or not self.problem.kernel.form.data:
            return None
        self.reset_smoothing(x, INITIAL_SOLVE_WIDTH)
        with np.errstate(all="ignore"):
            return decorrelation.try_decorrelate_problem(self.problem, kernel, x)

    def compute_multipliers_and_term_errors(self, x: np.ndarray) -> _SmoothingStatistics:
        output = self._statistics_evaluator(x)
        perturbed_output = self._statistics_evaluator(x * self._perturbation_factors)
        for values in output, perturbed_output:
            values[~np.isfinite(values)] = 0  # from a branch that is not taken
        means = np.empty((3, len(self._term_slices)))
        for term_index, (magnitude_slice, error_slice) in enumerate(self._term_slices):
            magnitudes = output[magnitude_slice]
            blocks = magnitudes, output[error_slice], abs(magnitudes - perturbed_output[magnitude_slice])
            means[:, term_index] = [block.sum() / max(len(block), 1) for block in blocks]
        return _SmoothingStatistics(
            output[: len(self.multipliers)], means[0], means[1], means[2], may_be_concave=output[-1] > 0
        )

    def estimate_cost_roundoff(self, x: np.ndarray, fun: float) -> float:
        """The absolute error of the cost `fun` at x."""
        perturbed_fun = self.compute_unsmoothed_cost(
            self.problem.clip_to_bounds(x * self._perturbation_factors)
        )
        measured_error = abs(perturbed_fun - fun) if math.isfinite(perturbed_fun) else 0
        return _RELATIVE_TOLERANCE * abs(fun) + _ROUNDOFF_MARGIN * measured_error

    def round_entries_to_zero(self, x: np.ndarray, is_zero: np.ndarray, max_increase: float) -> np.ndarray:
        """Return x with zeros at `is_zero`, or x itself if they increase the cost by over `max_increase`."""
        snapped_x = self.problem.clip_to_bounds(np.where(is_zero, 0.0, x))
        if (snapped_x != x).any() and self.compute_unsmoothed_cost(snapped_x) <= self.compute_unsmoothed_cost(
            x
        ) + max_increase:
            return snapped_x
        return x

    def check_optimality(
        self, inner_problem: Problem, x: np.ndarray, roundoff: float, is_retry: bool
    ) -> OptimalityResult:
        """Narrow widths amplify round-off into gradients. A retry ignores one that yields no decrease."""
        optimality = check_smooth_optimality(inner_problem, x)
        better_point = optimality.better_point
        if is_retry and optimality.status == Status.STALLED and better_point is not None:
            # At 0 the cost has no measurable round-off, although the smoothed cost does.
            if not x.any() and abs(better_point).max() <= _NEGLIGIBLE_STEP_IN_WIDTHS * self.widths.max():
                return _CONVERGED
            if self.compute_smoothed_cost(better_point) >= self.compute_smoothed_cost(x) - roundoff:
                return _CONVERGED
        return _CONVERGED if optimality.status == Status.CONVERGED else optimality

    def check_for_nonsmooth_ridge(self, x: np.ndarray, fun: float, roundoff: float) -> OptimalityResult:
        """Smoothing can mask a ridge, as in x² − |x|. Check with a narrow width, then with no smoothing."""
        self.widths *= _NARROW_WIDTH
        max_fun = fun - _SIGNIFICANT_ROUNDOFF_COUNT * roundoff
        for problem in self.smooth_problem, build_problem_treated_as_smooth(self.problem):
            point = check_smooth_optimality(problem.copy_with_start(x), x).better_point
            if point is not None and (lower_fun := self.compute_unsmoothed_cost(point)) < max_fun:
                self.widths /= _RIDGE_WIDTH_FACTOR
                reason = f"x is on a nonsmooth ridge: the cost is lower by {fun - lower_fun:.3g} nearby."
                return OptimalityResult(Status.SADDLE, reason, point)
        self.widths /= _NARROW_WIDTH
        return _CONVERGED

    def update_smoothing_widths(
        self,
        statistics: _SmoothingStatistics,
        scales: np.ndarray,
        tolerances: np.ndarray,
        relative_width: float,
    ) -> None:
        """`scales` holds each term's largest earlier magnitude, and `tolerances` its permitted error."""
        widths, magnitudes = self.widths, statistics.magnitudes
        is_overestimated = statistics.smoothing_errors < -tolerances  # no multiplier update corrects this
        is_fast = (widths > _NARROW_WIDTH * magnitudes) | is_overestimated
        widths /= np.where(is_fast, _FAST_SHRINK_DIVISOR, _SLOW_SHRINK_DIVISOR)
        has_grown = magnitudes > _RESCALING_GROWTH_RATIO * scales
        widths[:] = np.where(has_grown, relative_width * magnitudes / _FAST_SHRINK_DIVISOR, widths)
        min_widths = _MIN_WIDTH_IN_ROUNDOFFS * statistics.roundoff_errors
        widths[:] = np.where(is_overestimated, widths, np.maximum(widths, min_widths))


def _generate_multiplier_iterates(
    smoothed: _SmoothedProblem, start: np.ndarray, relative_width: float
) -> IterateGenerator:
    x, max_magnitudes = start, abs(start)
    optimality, rejection_count = _NOT_CONVERGED, 0
    scales = smoothed.reset_smoothing(x, relative_width)
    for _ in range(_MAX_OUTER_ITERATION_COUNT):
        inner_problem = smoothed.smooth_problem.copy_with_start(x)
        run = Newton().start_run(inner_problem, SolverOptions(tol=_RELATIVE_TOLERANCE))
        while advance_inner_run_one_chunk(run):
            yield smoothed.evaluate_iterate(run.progress.last_x)
        if run.progress.status == Status.UNBOUNDED:
            yield smoothed.evaluate_iterate(run.progress.last_x)
            return _UNBOUNDED
        inner_x = run.progress.last_x if math.isfinite(run.progress.fun) else x
        roundoff = smoothed.estimate_cost_roundoff(inner_x, smoothed.compute_unsmoothed_cost(inner_x))
        max_magnitudes = np.maximum(max_magnitudes, abs(inner_x))
        has_vanished = abs(inner_x) <= _VANISHED_ENTRY_RATIO * max_magnitudes
        x = smoothed.round_entries_to_zero(inner_x, has_vanished, roundoff)
        iterate = smoothed.evaluate_iterate(x)
        yield iterate
        if _is_unbounded_along_ray(smoothed, start, iterate):
            return _UNBOUNDED

        statistics = smoothed.compute_multipliers_and_term_errors(x)
        # At an exact 0 a multiplier would never change, so the update uses the unsnapped point.
        next_multipliers = (
            statistics if x is inner_x else smoothed.compute_multipliers_and_term_errors(inner_x)
        ).next_multipliers
        tolerances = (
            _RELATIVE_TOLERANCE * statistics.magnitudes
            + _ROUNDOFF_MARGIN * statistics.roundoff_errors
            + EPSILON**2 * scales
        )
        is_fixed_point = (
            abs(iterate.fun - smoothed.compute_smoothed_cost(x)) <= _ROUNDOFF_MARGIN * roundoff
            and (abs(statistics.smoothing_errors) <= tolerances).all()
            and abs(next_multipliers - smoothed.multipliers).max(initial=0) <= _MULTIPLIER_TOLERANCE
        )
        if is_fixed_point:
            optimality = smoothed.check_optimality(inner_problem, x, roundoff, is_retry=rejection_count > 0)
            if optimality.status == Status.CONVERGED and statistics.may_be_concave:
                optimality = smoothed.check_for_nonsmooth_ridge(x, iterate.fun, roundoff)
            if optimality.status == Status.CONVERGED:
                for is_zero in has_vanished, abs(x) <= _NEGLIGIBLE_ENTRY_RATIO * abs(x).max():
                    x = smoothed.round_entries_to_zero(x, is_zero, _MAX_SNAPPING_INCREASE * abs(iterate.fun))
                yield smoothed.evaluate_iterate(x)
                return optimality
            rejection_count += 1
            if optimality.status == Status.UNBOUNDED or rejection_count > _MAX_REJECTION_COUNT:
                return optimality
            if optimality.better_point is not None:
                x = optimality.better_point
        else:
            smoothed.update_smoothing_widths(statistics, scales, tolerances, relative_width)
            scales = np.maximum(scales, statistics.magnitudes)
        smoothed.multipliers[:] = next_multipliers
    return _detect_asymptote(smoothed.problem, x) or optimality


def _is_unbounded_along_ray(smoothed: _SmoothedProblem, start: np.ndarray, iterate: Iterate) -> bool:
    """Whether x has diverged along a nonsmooth set, with a cost that continues to decrease."""
    if not abs(iterate.x).max() > _DIVERGENCE_RATIO * (1 + abs(start).max()):
        return False
    points = (smoothed.problem.clip_to_bounds(iterate.x * factor) for factor in _RAY_FACTORS)
    costs = [iterate.fun, *map(smoothed.compute_unsmoothed_cost, points)]
    return all(later < earlier for earlier, later in itertools.pairwise(costs))


def _detect_asymptote(problem: Problem, x: np.ndarray) -> OptimalityResult | None:
    """The outer iteration never converges if a nonsmooth point is reached only in a limit, as in |exp(x)|."""
    smooth_problem = build_problem_treated_as_smooth(problem).copy_with_start(x)
    optimality = check_smooth_optimality(smooth_problem, x)
    if optimality.status == Status.STALLED and optimality.better_point is not None:
        optimality = check_smooth_optimality(smooth_problem, optimality.better_point)
    return optimality if optimality.status == Status.UNBOUNDED else None


@functools.lru_cache(maxsize=256)
def _compute_state_and_output_shapes(
    form: IndexForm, sizes: tuple[tuple[str, int], ...]
) -> list[list[tuple[int, ...]]]:
    """Return the shapes of the smoothed cost's state arrays, and those of its output blocks."""
    substitutions = {make_scalar(name): sp.Integer(size) for name, size in sizes}
    cost = build_smoothed_cost(form)
    state_shapes = [array.shape for array in cost.state_arrays]
    output_shapes = [[loop.length for loop in loops] for _, loops in cost.output_blocks]
    return [
        [tuple(max(int(length.xreplace(substitutions)), 0) for length in shape) for shape in shapes]
        for shapes in (state_shapes, output_shapes)
    ]


def _build_consecutive_slices(shapes: list[tuple[int, ...]]) -> list[slice]:
    offsets = itertools.accumulate(map(math.prod, shapes), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(offsets)))
