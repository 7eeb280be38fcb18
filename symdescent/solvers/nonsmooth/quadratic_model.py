"""The exact minimum of a quadratic plus a penalty.

Coordinate descent identifies the support. Newton steps on the support then replace the thousands of sweeps
that an ill-conditioned Hessian would need.
"""

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from symdescent.backends.cpu import loader
from symdescent.compiler.inputs import get_data_address
from symdescent.solvers.core.bounds import is_on_bound
from symdescent.solvers.core.line_search import backtrack
from symdescent.solvers.nonsmooth.penalty import Penalty

_SWEEPS_PATH = "symdescent.solvers.nonsmooth.native.coordinate_descent:run_coordinate_sweeps"
_RIDGE, _MIN_RIDGE = 1e-9, 1e-14  # relative to the diagonal, so that a singular Hessian has a factor
_MIN_UNBIASED_PIVOT = 1e4 * _RIDGE  # below this pivot the ridge biases the step, so the smaller one is tried
_MAX_NEWTON_STEP_COUNT, _MAX_BACKTRACK_COUNT = 8, 20
_RELATIVE_ROUNDOFF = 1e-14  # of the model's change along a step
_BASE_SWEEP_COUNT, _MEMBERS_PER_SWEEP = 10, 64  # the sweeps then cost about as much as one factorisation
_INVERSE_COLUMN_BATCH_SIZE = 64  # one LAPACK solve for many columns is much faster than one for each

# Tolerances on the progress Σ H_jj Δx_j² of a sweep.
_NEGLIGIBLE_PROGRESS = 1e-27  # relative to Σ H_jj x_j²: x changes by about 100 ulps
_APPROXIMATE_PROGRESS, _EXACT_PROGRESS = 3e-3, 1e-6  # relative to the first sweep


class NotConvexError(Exception):
    """The quadratic has negative curvature, or is unbounded below."""


class PenalizedQuadratic:
    def __init__(self, hessian: np.ndarray, penalty: Penalty) -> None:
        self.hessian = hessian
        self.penalty = penalty
        self.diagonal = hessian.diagonal()
        self.min_pivot = 1.0  # scaled and squared, of the last factor; small if the minimum is ill-determined
        self._factor_key = b""
        self._factor = hessian
        if not self.diagonal.min(initial=0) >= 0:
            raise NotConvexError

    def find_minimum(
        self, start: np.ndarray, gradient: np.ndarray, is_approximate: bool
    ) -> tuple[np.ndarray, bool]:
        """`gradient` is that of the quadratic at `start`. Return the point, and whether it is exact."""
        x, gradient = start.copy(), gradient.copy()
        initial_progress = self._run_coordinate_descent(x, gradient)
        negligible_progress = _NEGLIGIBLE_PROGRESS * (self.diagonal @ (x * x))
        relative_tolerance = _APPROXIMATE_PROGRESS if is_approximate else _EXACT_PROGRESS
        tolerance = max(negligible_progress, initial_progress * relative_tolerance)
        sweep_count = _BASE_SWEEP_COUNT + len(x) // _MEMBERS_PER_SWEEP
        for _ in range(1 if is_approximate else _MAX_NEWTON_STEP_COUNT):
            if (
                self._run_coordinate_descent(x, gradient, sweep_count, tolerance) <= tolerance
                and is_approximate
            ):
                break
            is_full_step = self._take_newton_step_on_support(x, gradient)
            if (
                self._run_coordinate_descent(x.copy(), gradient.copy()) <= negligible_progress
                and is_full_step
            ):
                return x, True
        return x, False

    def _run_coordinate_descent(
        self, x: np.ndarray, gradient: np.ndarray, max_sweep_count: int = 1, tolerance: float = 0.0
    ) -> float:
        """Update x and `gradient` in place, and return the progress of the last sweep."""
        workspace = np.empty(2 * len(x))
        addresses = map(get_data_address, (self.hessian, gradient, x, self.penalty.table))
        progress = loader.load_native_function(_SWEEPS_PATH).call(
            *addresses, len(x), max_sweep_count, tolerance, get_data_address(workspace)
        )
        if not progress < np.inf:
            raise NotConvexError
        return progress

    def _take_newton_step_on_support(self, x: np.ndarray, gradient: np.ndarray) -> bool:
        """Step in place on the support, off the bounds. Return whether no entry reached 0 or a bound."""
        penalty = self.penalty
        has_l1 = penalty.l1_mask
        is_free = ~is_on_bound(x, penalty.lower, penalty.upper) & ((x != 0) | ~has_l1)
        if penalty.has_groups:
            is_free &= (penalty.group_ids == 0) | (penalty.compute_group_norm_per_entry(x) > 0)
        free_indices = is_free.nonzero()[0]
        if not free_indices.size:
            return True
        free_x = x[free_indices]
        lower = np.where(has_l1 & (x > 0), np.maximum(penalty.lower, 0), penalty.lower)[free_indices]
        upper = np.where(has_l1 & (x < 0), np.minimum(penalty.upper, 0), penalty.upper)[free_indices]
        descent_direction = -penalty.compute_min_norm_subgradient(x, gradient)[free_indices]
        self._factorize_free_hessian(x, free_indices, _RIDGE)
        step = self._solve_with_cholesky_factor(descent_direction)
        if self.min_pivot < _MIN_UNBIASED_PIVOT and ((lower < free_x + step) & (free_x + step < upper)).all():
            self._factorize_free_hessian(x, free_indices, _MIN_RIDGE)
            step = self._solve_with_cholesky_factor(descent_direction)
        target = x.copy()
        target[free_indices], is_full_step = self._follow_active_set_path(free_x, step, lower, upper)

        def try_step(step_length: float) -> tuple[np.ndarray, np.ndarray] | None:
            point = target if step_length == 1 else x + step_length * (target - x)  # a full step is exact
            displacement = point - x
            gradient_change = self.hessian @ displacement
            change = (gradient + gradient_change / 2) @ displacement + penalty.compute_value_change(x, point)
            roundoff = _RELATIVE_ROUNDOFF * (abs(gradient) @ abs(displacement))
            return (point, gradient_change) if change <= roundoff else None

        if trial := backtrack(try_step, _MAX_BACKTRACK_COUNT):
            x[:], gradient_change = trial
            gradient += gradient_change
        return is_full_step

    def _follow_active_set_path(
        self, x: np.ndarray, step: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """A primal active-set path: fix each entry that reaches a bound, and update the step of the others.

        The inverse Hessian of the remaining entries is the full inverse minus UᵀU, where U is `downdates`.
        """
        inverse_columns: dict[int, np.ndarray] = {}
        downdates, active_count = np.empty((0, len(x))), 0
        while (blocked_indices := ((x + step < lower) | (x + step > upper)).nonzero()[0]).size:
            bounds = np.where(step[blocked_indices] < 0, lower[blocked_indices], upper[blocked_indices])
            breakpoints = (bounds - x[blocked_indices]) / step[blocked_indices]
            nearest = breakpoints.argmin()
            index, step_length = blocked_indices[nearest], breakpoints[nearest]
            if index not in inverse_columns:
                upcoming = blocked_indices[breakpoints.argsort()[: _INVERSE_COLUMN_BATCH_SIZE + active_count]]
                missing_indices = [j for j in upcoming if j not in inverse_columns]
                unit_vectors = np.zeros((len(missing_indices), len(x)))
                unit_vectors[range(len(missing_indices)), missing_indices] = 1
                inverse_columns.update(
                    zip(missing_indices, self._solve_with_cholesky_factor(unit_vectors), strict=True)
                )
            x = np.clip(x + step_length * step, lower, upper)
            step = (1 - step_length) * step
            x[index] = lower[index] = upper[index] = bounds[nearest]
            column = inverse_columns.pop(index) - downdates[:active_count, index] @ downdates[:active_count]
            if not column[index] > 0:
                return x, False
            step = (step - step[index] / column[index] * column) * (lower < upper)
            if active_count == len(downdates):
                downdates = np.vstack([downdates, np.empty((active_count + 8, len(x)))])
            downdates[active_count] = column / np.sqrt(column[index])
            active_count += 1
        return x + step, not active_count

    def _factorize_free_hessian(self, x: np.ndarray, free_indices: np.ndarray, ridge: float) -> None:
        """LAPACK's blocked Cholesky is much faster than the solver core's at these sizes."""
        key = np.append(free_indices, ridge).tobytes()
        if self.penalty.has_squared_l1:
            key += np.sign(x).tobytes()
        if key == self._factor_key and not self.penalty.has_groups:
            return
        hessian = self.hessian.take(free_indices, axis=0).take(free_indices, axis=1)
        self.penalty.add_penalty_hessian(hessian, x, free_indices)
        scales = np.where(hessian.diagonal() > 0, hessian.diagonal(), 1)
        hessian.flat[:: len(free_indices) + 1] += ridge * scales
        factor, error_code = dpotrf(hessian.T, lower=True, clean=False, overwrite_a=True)
        if not error_code:
            self._factor_key, self._factor = key, factor
            self.min_pivot = (factor.diagonal() ** 2 / scales).min()
        elif ridge == _RIDGE:
            raise NotConvexError

    def _solve_with_cholesky_factor(self, right_sides: np.ndarray) -> np.ndarray:
        return dpotrs(self._factor, right_sides.T, lower=True)[0].T
