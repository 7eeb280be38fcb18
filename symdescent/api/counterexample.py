"""A seeded random search for data and two points at which a cost violates midpoint convexity."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.analysis.high_precision import evaluate_in_high_precision
from symdescent.analysis.sympy_conversion import get_declared_signs
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm, make_scalar
from symdescent.ir.subscript_bounds import compute_loop_bounds, iterate_array_accesses
lazy from symdescent.runtime.kernel import Kernel

type NamedValues = dict[str, float | np.ndarray]

# These bound the time of the search.
MAX_TERM_COUNT = 200_000  # in a sum, which high precision evaluates term by term
_MAX_HESSIAN_SIZE = 400
_MAX_SMALL_HESSIAN_SIZE = 20
_MAX_CONFIRMATION_COUNT = 3  # high-precision evaluations per kernel and chord generator
_DATA_SAMPLE_COUNT = 6  # per trial size
_CHORDS_PER_SCALE = 40
_HESSIANS_PER_SCALE = 4
_DATA_FREE_SAMPLE_FACTOR = 10  # a cost without data has only one kernel to sample

_TRIAL_SCALES = (1, 4, 1 / 4, 16, 1 / 64, 256, 2**-12, 2**14)
_TRIAL_SIZES = (2, 3, 5, 8)
_FLOAT64_TOLERANCE = 1e-9  # relative violation that is unlikely to be round-off error
_HIGH_PRECISION_TOLERANCE = sp.Rational(1, 10**10)  # lower, so that a true violation passes both tests
_PERTURBATION_DIVISOR = 997  # a prime, so that a perturbed point leaves the binary grid
_DIRECTION_GRID_SIZE = 2**20  # rounding a direction to a binary grid keeps the midpoint exact


class Counterexample(NamedTuple):
    """On `data`, the cost at the midpoint of two points exceeds the mean of its values at them."""

    data: NamedValues  # including the sizes, as `Cost.compile` takes it
    first: NamedValues  # the parameters
    second: NamedValues

    @property
    def points(self) -> tuple[NamedValues, NamedValues]:
        return self.first, self.second

    @property
    def x(self) -> tuple[np.ndarray, np.ndarray]:
        """The two points as flat vectors."""
        first, second = (
            np.concatenate([np.ravel(value) for value in point.values()]) for point in self.points
        )
        return first, second


def find_convexity_counterexample(form: IndexForm) -> tuple[Counterexample, list[float]] | None:
    """Return a counterexample, with the cost at its first point, its midpoint and its second point."""
    rng = np.random.default_rng(0)
    declared_signs = get_declared_signs(form)
    kernels = list(_generate_random_data_kernels(form, rng))
    for generate_chords in (_generate_random_chords, _generate_negative_curvature_chords):
        for kernel in kernels:
            signs = kernel.layout.pack(declared_signs, default=0)
            candidates = (
                (chord, costs)
                for chord in generate_chords(kernel, rng, signs)
                if np.all((signs * chord > 0) | (signs == 0))
                and _is_midpoint_above_chord(costs := list(map(kernel.value, chord)))
                and not _is_any_chord_point_isolated(kernel, chord)
            )
            data = {name: value if value.ndim else value.item() for name, value in kernel.values.items()}
            data |= kernel.sizes
            for chord, costs in itertools.islice(candidates, _MAX_CONFIRMATION_COUNT):
                first, midpoint, second = map(kernel.unpack, chord)
                if _violates_convexity_in_high_precision(
                    form, [data | point for point in (first, midpoint, second)]
                ):
                    return Counterexample(data, first, second), costs
    return None


def _is_midpoint_above_chord(costs: list[float]) -> bool:
    first, midpoint, second = costs
    tolerance = _FLOAT64_TOLERANCE * max(map(abs, costs))
    return all(map(math.isfinite, costs)) and midpoint - (first + second) / 2 > tolerance


def _is_any_chord_point_isolated(kernel: Kernel, chord: np.ndarray) -> bool:
    """x^x is real at the negative integers, but they are not considered part of its domain."""
    step = (chord[2] - chord[1]) / _PERTURBATION_DIVISOR
    return not all(
        math.isfinite(kernel.value(x + step)) or math.isfinite(kernel.value(x - step)) for x in chord
    )


def _violates_convexity_in_high_precision(form: IndexForm, points: list[NamedValues]) -> bool:
    """Round-off error can make a convex cost appear to violate convexity in float64."""
    first, midpoint, second = costs = [evaluate_in_high_precision(form, point) for point in points]
    if not all(cost.is_finite for cost in costs):
        return False
    return bool(midpoint - (first + second) / 2 > _HIGH_PRECISION_TOLERANCE * max(map(abs, costs)))


def _generate_random_data_kernels(form: IndexForm, rng: np.random.Generator) -> Iterator[Kernel]:
    """Yield kernels on small random data."""
    trial_sizes = _TRIAL_SIZES if form.sizes else [1]
    for size, sample_index in itertools.product(trial_sizes, range(_DATA_SAMPLE_COUNT if form.data else 1)):
        sizes = {make_scalar(name): size for name in form.sizes}
        values = {name: np.asarray(size) for name in form.sizes}
        if _estimate_max_loop_iteration_count(form, sizes) > MAX_TERM_COUNT:
            return
        for array in form.data:
            shape = [int(length.subs(sizes)) for length in array.shape]
            if min(shape, default=1) < 1:
                break
            if array.name in form.index_array_names:
                first_index = sample_index % 2  # the indexed array may start at 0 or at 1
                values[array.name] = rng.integers(first_index, first_index + 2, shape)
            else:
                values[array.name] = _generate_random_data_array(rng, shape, sample_index)
        else:
            try:
                yield Kernel(form, values)
            except Error:  # a subscript is out of bounds at this size
                continue


def _generate_random_data_array(rng: np.random.Generator, shape: list[int], sample_index: int) -> np.ndarray:
    """Sample multiples of 1/8. Most are positive, as probabilities, weights, counts and penalties are."""
    if sample_index < 2:
        low, high = 1, 8
    elif sample_index < 4 or not shape:
        low, high = 1, 40
    else:
        low, high = -16, 16
    return np.asarray(rng.integers(low, high, shape) / 8)


def _estimate_max_loop_iteration_count(form: IndexForm, sizes: Mapping[sp.Symbol, int]) -> int:
    """Return the largest iteration count of a loop nest. A data-dependent loop length counts as 2."""
    counts = []
    for _, loops in iterate_array_accesses(form.expr):
        spans = (compute_loop_bounds(loop, loops) for loop in loops)
        lengths = ((last - first + 1).subs(sizes) for first, last in spans)
        counts.append(math.prod(int(length) if length.is_number else 2 for length in lengths))
    return max(counts, default=1)


def _generate_random_grid_midpoints(
    rng: np.random.Generator, signs: np.ndarray, count: int
) -> Iterator[tuple[np.ndarray, float]]:
    """Yield `count` points per scale on a binary grid, so that they print in few digits and sum exactly."""
    for scale, sample_index in itertools.product(_TRIAL_SCALES, range(count)):
        grid_step = scale / 4
        midpoint = rng.integers(-8, 9, signs.size) * grid_step
        if sample_index == 0:
            midpoint *= 0
        # Every second point is positive, for the domains of logarithms and roots.
        required_signs = np.where(signs, signs, sample_index % 2)
        yield np.where(required_signs, required_signs * (abs(midpoint) + grid_step), midpoint), scale


def _generate_random_chords(
    kernel: Kernel, rng: np.random.Generator, signs: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield rows (endpoint, midpoint, endpoint). Two in five chords are parallel to a coordinate axis."""
    count = _CHORDS_PER_SCALE * (1 if kernel.values else _DATA_FREE_SAMPLE_FACTOR)
    for sample_index, (midpoint, scale) in enumerate(_generate_random_grid_midpoints(rng, signs, count)):
        step = rng.integers(-4, 5, kernel.size) * (scale / 4 ** (1 + sample_index % 3))
        if sample_index % 5 < 2:
            step *= np.arange(kernel.size) == rng.integers(kernel.size)
        yield np.array([midpoint - step, midpoint, midpoint + step])


def _generate_negative_curvature_chords(
    kernel: Kernel, rng: np.random.Generator, signs: np.ndarray
) -> Iterator[np.ndarray]:
    """Follow the eigenvector of the smallest Hessian eigenvalue, which random chords are likely to miss."""
    if kernel.size > _MAX_HESSIAN_SIZE:
        return
    is_cheap = not kernel.values and kernel.size <= _MAX_SMALL_HESSIAN_SIZE
    count = _HESSIANS_PER_SCALE * (_DATA_FREE_SAMPLE_FACTOR if is_cheap else 1)
    for midpoint, scale in _generate_random_grid_midpoints(rng, signs, count):
        if not np.isfinite(hessian := kernel.hessian(midpoint)).all():
            continue
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        if eigenvalues[0] < 0:
            direction = np.round(eigenvectors[:, 0] * _DIRECTION_GRID_SIZE) / _DIRECTION_GRID_SIZE
            for step_length in (scale, scale / 16, scale / 256):
                step = step_length * direction
                yield np.array([midpoint - step, midpoint, midpoint + step])
