"""The linearization of a sum of squares at a point, and the numerical rank of its Jacobian."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from symdescent.ir.parameter_layout import ParameterLayout

# A parameter is unidentified if its unit vector has more than this norm in the null space.
NULL_SPACE_TOLERANCE = 1e-5
# Doubling a negligible parameter changes the residuals by less than this fraction of the largest such change.
_NEGLIGIBLE_EFFECT = 1e-10


def build_parameter_mask(layout: ParameterLayout, names: Iterable[str]) -> np.ndarray:
    """Mask of the entries of x that belong to the named parameters. Other names are ignored."""
    return layout.pack(dict.fromkeys(names, 1.0), default=0.0) != 0


class ScaledSVD(NamedTuple):
    """The SVD of the free columns of a Jacobian, after scaling them to unit norm."""

    singular_values: np.ndarray
    singular_vectors: np.ndarray  # the right singular vectors, as columns
    column_norms: np.ndarray
    active_mask: np.ndarray  # the parameters whose columns were omitted

    def find_unidentified_parameters(self, rank_tolerance: float) -> np.ndarray:
        """Mask of the parameters that involve a singular value of at most `rank_tolerance`."""
        null_vectors = self.singular_vectors[:, ~(self.singular_values > rank_tolerance)]
        mask = np.zeros(len(self.active_mask), bool)
        mask[~self.active_mask] = np.linalg.norm(null_vectors, axis=1) > NULL_SPACE_TOLERANCE
        return mask


class Linearization(NamedTuple):
    """The residuals r and their Jacobian J at `x`, reduced to a triangular factor."""

    x: np.ndarray
    cost: float  # ‖r‖²
    augmented_factor: np.ndarray  # [R c], with RᵀR = JᵀJ and Rᵀc = Jᵀr
    linear_mask: np.ndarray  # the parameters in which r is linear
    rank_tolerance: float  # the smallest scaled singular value that the factorization distinguishes from 0

    @property
    def factor(self) -> np.ndarray:
        return np.ascontiguousarray(self.augmented_factor[:, :-1])

    @property
    def gradient(self) -> np.ndarray:
        return 2 * self.augmented_factor[:, -1] @ self.augmented_factor[:, :-1]

    @property
    def column_norms(self) -> np.ndarray:
        return np.hypot.reduce(self.factor, axis=0)

    @property
    def cancelling_term_norm(self) -> float:
        """‖J·diag(x)‖: the size of the terms that cancel in r, which sets its round-off error."""
        return float(np.linalg.norm(self.factor * self.x))

    def compute_scaled_svd(self, active_mask: np.ndarray) -> ScaledSVD:
        columns = self.factor[:, ~active_mask]
        column_norms = np.hypot.reduce(columns, axis=0)
        column_norms[column_norms == 0] = 1.0
        _, singular_values, singular_vectors = np.linalg.svd(columns / column_norms)
        return ScaledSVD(singular_values, singular_vectors.T, column_norms, active_mask)

    def find_parameters_with_negligible_effect(self) -> np.ndarray:
        """Mask of the nonzero parameters that could be doubled with almost no effect on the residuals."""
        effects = np.linalg.norm(self.factor * self.x, axis=0)
        return (effects < _NEGLIGIBLE_EFFECT * effects.max()) & (self.x != 0)

    def find_unidentified_parameters(self, active_mask: np.ndarray, rank_tolerance: float) -> np.ndarray:
        """Mask of the free parameters that, jointly or alone, have almost no effect on the residuals."""
        dependent_mask = self.compute_scaled_svd(active_mask).find_unidentified_parameters(rank_tolerance)
        return dependent_mask | self.find_parameters_with_negligible_effect() & ~active_mask
