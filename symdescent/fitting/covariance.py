"""The covariance of estimates, from the Jacobian or the Hessian at their minimum."""

from typing import NamedTuple

import numpy as np

from symdescent.solvers.core.linearization import NULL_SPACE_TOLERANCE, Linearization, ScaledSVD

_HESSIAN_RANK_TOLERANCE = 1e-6  # for the square root of an eigenvalue of the Hessian with unit diagonal
_NULL_VECTOR_ROUNDOFF = 1e-9  # smaller entries of a unit null vector are set to 0


class CovarianceFactor(NamedTuple):
    """The covariance is factor·factorᵀ. It is undefined for unidentified parameters and those on a bound."""

    factor: np.ndarray
    rank: int
    unidentified_mask: np.ndarray
    active_bound_mask: np.ndarray
    null_space: np.ndarray | None = None  # its columns are the directions that the data do not identify

    def scale_errors(self, scale: float) -> CovarianceFactor:
        return CovarianceFactor(
            self.factor * scale, self.rank, self.unidentified_mask, self.active_bound_mask, self.null_space
        )

    def scale_parameters(self, scales: np.ndarray) -> CovarianceFactor:
        """The covariance of the parameters multiplied by `scales`."""
        null_space = None if self.null_space is None else self.null_space * scales[:, None]
        return self._replace(factor=self.factor * scales[:, None], null_space=null_space)

    def propagate_errors(self, gradients: np.ndarray) -> np.ndarray:
        """Delta-method standard errors for the columns of `gradients`. NaN for those not estimable."""
        errors = np.hypot.reduce(self.factor.T @ gradients, axis=0, initial=0.0)
        if self.null_space is not None:
            tolerances = NULL_SPACE_TOLERANCE * abs(self.null_space.T) @ abs(gradients)
            errors[(abs(self.null_space.T @ gradients) > tolerances).any(axis=0)] = np.nan
        return errors

    @property
    def standard_errors(self) -> np.ndarray:
        errors = np.hypot.reduce(self.factor, axis=1, initial=0.0)  # a variance may be out of range
        errors[self.unidentified_mask | self.active_bound_mask] = np.nan
        return errors

    @property
    def covariance(self) -> np.ndarray:
        one_or_nan = np.where(self.unidentified_mask | self.active_bound_mask, np.nan, 1.0)
        with np.errstate(over="ignore"):  # a standard error above 1e154 has an infinite variance
            return self.factor @ self.factor.T * np.outer(one_or_nan, one_or_nan)

    @property
    def correlation(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            unit_rows = self.factor / self.standard_errors[:, None]
        return unit_rows @ unit_rows.T


def make_nan_covariance(size: int) -> CovarianceFactor:
    return CovarianceFactor(np.full((size, size), np.nan), size, np.zeros(size, bool), np.zeros(size, bool))


def invert_gauss_newton_matrix(linearization: Linearization, active_mask: np.ndarray) -> CovarianceFactor:
    """A generalized inverse of JᵀJ over the parameters that are not on a bound."""
    spectrum = linearization.compute_scaled_svd(active_mask)
    covariance = _build_pseudoinverse_factor(spectrum, linearization.rank_tolerance)
    # The rate of a term whose amplitude is round-off error has an independent column, but is unidentified.
    negligible_mask = (
        linearization.find_parameters_with_negligible_effect() & ~linearization.linear_mask & ~active_mask
    )
    return covariance._replace(unidentified_mask=covariance.unidentified_mask | negligible_mask)


def invert_hessian(hessian: np.ndarray, active_mask: np.ndarray) -> CovarianceFactor:
    """A generalized inverse of `hessian` over the parameters that are not on a bound."""
    free_hessian = hessian[np.ix_(~active_mask, ~active_mask)]
    if not np.isfinite(free_hessian).all():
        return make_nan_covariance(len(active_mask))
    scales = np.sqrt(abs(np.diag(free_hessian)))
    scales[scales == 0] = 1.0
    eigenvalues, eigenvectors = np.linalg.eigh(free_hessian / np.outer(scales, scales))
    spectrum = ScaledSVD(np.sqrt(eigenvalues.clip(0)), eigenvectors, scales, active_mask)
    return _build_pseudoinverse_factor(spectrum, _HESSIAN_RANK_TOLERANCE)


def _build_pseudoinverse_factor(spectrum: ScaledSVD, rank_tolerance: float) -> CovarianceFactor:
    """Invert on the identified subspace, which gives the exact variance of every identified parameter."""
    singular_values, singular_vectors, column_norms, active_mask = spectrum
    is_nonzero = singular_values > rank_tolerance
    rank = int(is_nonzero.sum())
    factor = np.zeros((len(active_mask), rank))
    factor[~active_mask] = (
        singular_vectors[:, is_nonzero] / singular_values[is_nonzero] / column_norms[:, None]
    )
    null_vectors = singular_vectors[:, ~is_nonzero]
    null_vectors[abs(null_vectors) <= _NULL_VECTOR_ROUNDOFF] = 0
    null_space = np.zeros((len(active_mask), null_vectors.shape[1]))
    null_space[~active_mask] = null_vectors / column_norms[:, None]
    unidentified_mask = spectrum.find_unidentified_parameters(rank_tolerance)
    return CovarianceFactor(factor, rank, unidentified_mask, active_mask, null_space)
