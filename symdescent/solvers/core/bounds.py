"""Tests against box bounds, elementwise on arrays. `native.bounds` compiles them for scalars."""

import numpy as np


def is_on_bound(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return (x <= lower) | (x >= upper)


def is_bound_active(x: np.ndarray, gradient: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Whether x is fixed, or on a bound that blocks the descent direction `-gradient`."""
    return ((x <= lower) & (gradient > 0)) | ((x >= upper) & (gradient < 0)) | (lower == upper)
