"""Double-double arithmetic on arrays, by the error-free sums and products of Dekker (1971)."""

from typing import NamedTuple

import numpy as np

type Real = np.ndarray | float

_SPLITTER = 2.0**27 + 1  # splits a 53-bit significand into two halves whose products are exact


class DoubleDouble(NamedTuple):
    """The unevaluated sum `high + low`."""

    high: Real
    low: Real = 0.0

    def add(self, other: DoubleDouble) -> DoubleDouble:
        high = self.high + other.high
        other_part = high - self.high
        error = (self.high - (high - other_part)) + (other.high - other_part)
        return _renormalize_sum(high, error + (self.low + other.low))

    def multiply(self, other: DoubleDouble) -> DoubleDouble:
        high = self.high * other.high
        a, b = _split_significand(self.high)
        c, d = _split_significand(other.high)
        error = ((a * c - high) + a * d + b * c) + b * d
        return _renormalize_sum(high, error + (self.high * other.low + self.low * other.high))

    def compute_reciprocal(self) -> DoubleDouble:
        """One Newton step from the float64 reciprocal."""
        estimate = 1 / self.high
        residual = self.multiply(DoubleDouble(-estimate)).add(DoubleDouble(1.0))
        return _renormalize_sum(estimate, estimate * residual.high)

    def insert_second_axis(self) -> DoubleDouble:
        return DoubleDouble(np.expand_dims(self.high, 1), np.expand_dims(self.low, 1))

    def transpose(self) -> DoubleDouble:
        return DoubleDouble(np.transpose(self.high), np.transpose(self.low))

    def sum_first_axis(self) -> DoubleDouble:
        """Pairwise summation."""
        high, low = np.broadcast_arrays(*self)
        while len(high) > 1:
            if len(high) % 2:
                high, low = (np.concatenate([part, 0 * part[:1]]) for part in (high, low))
            half = len(high) // 2
            partial_sums = DoubleDouble(high[:half], low[:half]).add(DoubleDouble(high[half:], low[half:]))
            high, low = map(np.asarray, partial_sums)
        return DoubleDouble(high[0], low[0])


def _renormalize_sum(large: Real, small: Real) -> DoubleDouble:
    high = large + small
    return DoubleDouble(high, small - (high - large))


def _split_significand(value: Real) -> tuple[Real, Real]:
    scaled = value * _SPLITTER
    high = scaled - (scaled - value)
    return high, value - high
