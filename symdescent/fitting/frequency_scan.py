"""The dominant frequencies of the data, as starts for the parameters inside a sine or a cosine.

A zero-padded FFT of the binned rows locates the peaks of the periodogram. A least-squares sinusoid ranks
them, as in the Lomb-Scargle method. The best is subtracted before the next scan (prewhitening).
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.fitting.search_formula import SearchFormula, evaluate_approximately, get_free_symbol_names

_MAX_ROW_COUNT = 2048  # a random sample of more rows has no aliases, so it resolves the same frequencies
_MIN_NYQUIST_MULTIPLE = 10  # of the mean Nyquist frequency, which uneven sampling can exceed
_SPACING_QUANTILE = 0.05  # clustered rows resolve frequencies up to the Nyquist frequency of this spacing
_OVERSAMPLING_FACTOR = 4
_MAX_FFT_SIZE = 2**20
_PEAK_COUNT = 24
_PEAK_OFFSETS = np.linspace(-0.5, 0.5, 5)  # in FFT bins
_EXTRA_COMPONENT_COUNT = 2  # beyond one for each periodic argument, for a trend or a harmonic
_BINS_PER_EVENT = 4
# Aliases are equal if they differ by less than these multiples of the noise variance and of the peak power.
_ALIAS_VARIANCE_COUNT, _ALIAS_POWER_FRACTION = 4, 0.005
_RIDGE = 1e-9  # relative to the row count; at the Nyquist frequency the sine is 0 on every row


class FrequencyScan(NamedTuple):
    variable: sp.Expr  # t in sin(w*(t - t0) + p)
    angular_frequencies: np.ndarray  # per unit of `variable`, strongest first


def scan_periodic_arguments(
    formula: SearchFormula, columns: Mapping[str, np.ndarray], searched_names: Collection[str]
) -> dict[sp.Expr, FrequencyScan]:
    """A scan for each periodic argument in which a searched parameter multiplies a formula of `columns`."""
    frequencies_by_variable: dict[sp.Expr, np.ndarray] = {}
    scans = {}
    for argument in formula.periodic_arguments:
        variable = _find_phase_variable(argument, columns, searched_names)
        if variable is None:
            continue
        if variable not in frequencies_by_variable:
            with np.errstate(all="ignore"):
                times = np.asarray(evaluate_approximately(variable, columns), float)
                response = evaluate_approximately(formula.response or sp.S.One, columns)
                component_count = len(formula.periodic_arguments) + _EXTRA_COMPONENT_COUNT
                frequencies_by_variable[variable] = _scan_rows_or_events(times, response, component_count)
        if len(frequencies := frequencies_by_variable[variable]):
            scans[argument] = FrequencyScan(variable, frequencies)
    return scans


def _find_phase_variable(
    argument: sp.Expr, columns: Mapping[str, np.ndarray], searched_names: Collection[str]
) -> sp.Expr | None:
    def has_column(expr: sp.Expr) -> bool:
        return not get_free_symbol_names(expr).isdisjoint(columns)

    for term in filter(has_column, sp.Add.make_args(argument)):
        factors = filter(has_column, sp.Mul.make_args(term))
        variable = sp.Mul(*(sp.Add(*filter(has_column, sp.Add.make_args(factor))) for factor in factors))
        is_searched = not get_free_symbol_names(term).isdisjoint(searched_names)
        if is_searched and get_free_symbol_names(variable) <= columns.keys():
            return variable
    return None


def _scan_rows_or_events(times: np.ndarray, response: np.ndarray | float, component_count: int) -> np.ndarray:
    """Without a response on each row, the rows are events, and their histogram is the response."""
    if times.ndim != 1 or not 0 < np.ptp(times) < math.inf or not np.isfinite(response).all():
        return np.empty(0)
    if np.shape(response) != times.shape:
        response, edges = np.histogram(times, min(_BINS_PER_EVENT * len(times), _MAX_ROW_COUNT))
        times = edges[:-1]
    return find_dominant_frequencies(times, np.asarray(response, float), component_count)


def find_dominant_frequencies(times: np.ndarray, response: np.ndarray, component_count: int) -> np.ndarray:
    """Angular frequencies, strongest first. Of aliases that fit equally well, only the lowest is returned.

    >>> times = np.arange(50.0)
    >>> find_dominant_frequencies(times, np.sin((2*np.pi + 0.8) * times), 1).round(1)
    array([0.8])
    """
    duration = np.ptp(times)
    times = (times - times.min()) / duration
    spacings = np.diff(np.unique(times))
    half_cycle_count = max(
        _MIN_NYQUIST_MULTIPLE * len(spacings), 1 / np.quantile(spacings, _SPACING_QUANTILE)
    )
    # Two time bins per half cycle keep the phase error of binning below π/4.
    bin_count = min(2 ** math.ceil(math.log2(2 * half_cycle_count)), _MAX_FFT_SIZE // _OVERSAMPLING_FACTOR)
    bin_width = 2 * math.pi / _OVERSAMPLING_FACTOR
    max_bin = int(math.pi * min(half_cycle_count, bin_count / 2) / bin_width)
    if len(times) > _MAX_ROW_COUNT:
        rows = np.random.default_rng(0).choice(len(times), _MAX_ROW_COUNT, replace=False)
        times, response = times[rows], response[rows]
    trend = np.column_stack([np.ones(len(times)), times])
    residuals = response - trend @ np.linalg.lstsq(trend, response)[0]
    residuals /= abs(residuals).max() or 1
    time_bins = np.rint(times * bin_count).astype(int)
    frequencies = []
    for _ in range(component_count):
        spectrum = np.fft.rfft(np.bincount(time_bins, residuals), _OVERSAMPLING_FACTOR * bin_count)
        amplitudes = abs(spectrum[: max_bin + 2])
        peaks = 1 + np.flatnonzero(
            (amplitudes[1:-1] >= amplitudes[:-2]) & (amplitudes[1:-1] > amplitudes[2:])
        )
        if not len(peaks):
            break
        peaks = np.sort(peaks[np.argsort(-amplitudes[peaks])[:_PEAK_COUNT]])
        frequency, residuals = _subtract_best_sinusoid(
            times, residuals, bin_width * (peaks[:, None] + _PEAK_OFFSETS)
        )
        frequencies.append(frequency)
    return np.array(frequencies) / duration


def _subtract_best_sinusoid(
    times: np.ndarray, residuals: np.ndarray, frequencies: np.ndarray
) -> tuple[float, np.ndarray]:
    """`frequencies` has one row for each peak, in ascending order. Return one, and the remainder."""
    phases = frequencies[..., None] * times
    basis = np.stack([np.cos(phases), np.sin(phases)], axis=-2)
    basis -= basis.mean(axis=-1, keepdims=True)
    projections = basis @ residuals
    gram = basis @ basis.mT + _RIDGE * len(times) * np.eye(2)
    coefficients = np.linalg.solve(gram, projections[..., None])[..., 0]
    powers = np.vecdot(coefficients, projections)
    variance = max(residuals @ residuals - powers.max(), 0) / len(times)
    min_power = (1 - _ALIAS_POWER_FRACTION) * powers.max() - _ALIAS_VARIANCE_COUNT * variance
    peak = np.argmax(powers.max(axis=1) >= min_power)
    best = peak, powers[peak].argmax()
    return float(frequencies[best]), residuals - coefficients[best] @ basis[best]
