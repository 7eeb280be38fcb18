"""Decides whether a point is a root, and not a pole, a jump or a tail in which F underflows."""

import math

import numpy as np
import sympy as sp

from symdescent.autodiff import kernel_programs
from symdescent.solvers.core.constants import EPSILON, UNDERFLOW_THRESHOLD
from symdescent.solvers.core.equation_system import EquationSystem, SystemEvaluation
from symdescent.solvers.core.status import OptimalityResult, Status
lazy from symdescent.runtime.error_bounds import evaluate_with_error_bounds
lazy from symdescent.solvers.optimality.probing import is_piecewise_in_parameters

DEFAULT_ROOT_TOLERANCE = 8 * EPSILON  # on x: Newton's method reaches a simple root to a few ulps
ROOT_FOUND = OptimalityResult(Status.CONVERGED, "Every equation holds, to within rounding.")

# ‖F‖ must grow by this factor at a relative distance well beyond the error of x.
_MIN_RESIDUAL_GROWTH, _MIN_PROBE_DISTANCE, _PROBE_TOLERANCE_RATIO = 10, 1e-3, 100
_BISECTION_COUNT = 64  # locates the edge of a region to full precision


def check_root(
    system: EquationSystem, x: np.ndarray, tolerance: float, requested_tolerance: float
) -> OptimalityResult:
    """`tolerance` is the relative error allowed in x. `requested_tolerance` is the user's `tol`, or 0."""
    point = system.evaluate(x)
    with np.errstate(all="ignore"):
        if is_root(system, point, tolerance, requested_tolerance):
            return ROOT_FOUND
    if point.residual_norm < UNDERFLOW_THRESHOLD:
        return OptimalityResult(Status.STALLED, "This is no root: F is 0 only by underflow.")
    return OptimalityResult(
        Status.STALLED, f"This is no root: the residual norm is {point.residual_norm:.3g}."
    )


def are_residuals_within_tolerance(point: SystemEvaluation, tolerance: float) -> bool:
    return bool((abs(point.residuals) <= _compute_residual_tolerances(point, tolerance)).all())


def compute_unsatisfied_residuals(point: SystemEvaluation, tolerance: float) -> np.ndarray:
    """F with 0 for the equations that hold, whose round-off error may exceed all the other residuals."""
    is_satisfied = abs(point.residuals) <= _compute_residual_tolerances(point, tolerance)
    return np.where(is_satisfied, 0.0, point.residuals)


def is_root(
    system: EquationSystem, point: SystemEvaluation, tolerance: float, requested_tolerance: float
) -> bool:
    if not math.isfinite(point.residual_norm):
        return False
    excess = abs(point.residuals) - _compute_residual_tolerances(point, tolerance)
    # Cancellation, as at a multiple root, leaves a larger error than the rounding of x does.
    if (excess > 0).any() and not (excess <= _estimate_residual_roundoff(system, point)).all():
        return False
    is_constant = abs(point.jacobian).max(axis=1) < UNDERFLOW_THRESHOLD
    if point.residual_norm == 0 and not is_constant.any():
        return True
    # |F| grows around a root. It does not around a pole or a jump, and it stays 0 in a tail that underflows.
    distance = max(_MIN_PROBE_DISTANCE, _PROBE_TOLERANCE_RATIO * requested_tolerance)
    offset = distance * np.maximum(abs(point.x), system.assumed_magnitude_near_zero)
    offset *= 1 + np.arange(len(offset)) / (len(offset) + 0.5)  # unequal, so that x - y changes too
    nearby = np.fmax(*(abs(system.evaluate(point.x + sign * offset).residuals) for sign in (1, -1)))
    is_locally_zero = is_constant & (nearby < UNDERFLOW_THRESHOLD)
    if is_locally_zero.any() and _is_zero_by_underflow(system, point, is_locally_zero):
        return False
    return (
        point.residual_norm == 0 or math.hypot(*nearby.tolist()) > _MIN_RESIDUAL_GROWTH * point.residual_norm
    )


def _compute_residual_tolerances(point: SystemEvaluation, tolerance: float) -> np.ndarray:
    """The residual of each equation that the allowed error of x explains."""
    tolerances = np.where(point.x == 0, 0.0, abs(point.jacobian)) @ abs(point.x) * tolerance
    return np.where(tolerances < math.inf, tolerances, 0.0)


def _estimate_residual_roundoff(system: EquationSystem, point: SystemEvaluation) -> np.ndarray | float:
    """The running error bound of each residual, or 0 where none is available."""
    residuals = evaluate_with_error_bounds(
        system.problem.kernel, kernel_programs.build_expression_values_program, point.x, system.blocks
    )
    return 0.0 if residuals is None else np.nan_to_num(residuals.error, posinf=0.0)


def _is_zero_by_underflow(system: EquationSystem, point: SystemEvaluation, equation_mask: np.ndarray) -> bool:
    """Whether equations that are locally 0 have underflowed. Only a piecewise one can be exactly 0."""
    if not is_piecewise_in_parameters(
        system.problem.kernel.form, sp.Tuple(*(block.expr for block in system.blocks))
    ):
        return True
    nonzero_x, zero_x, edge_residual = system.problem.start, point.x, math.inf
    for _ in range(_BISECTION_COUNT):
        middle = system.evaluate((nonzero_x + zero_x) / 2)
        if residual := abs(middle.residuals[equation_mask]).max():
            nonzero_x = middle.x
            edge_residual = residual
        else:
            zero_x = middle.x
    return edge_residual < UNDERFLOW_THRESHOLD
