"""Curvature at a point: a diagonal scaling, the Newton step, and the directions of weak curvature."""

from typing import NamedTuple

import numpy as np

from symdescent.autodiff import kernel_programs
from symdescent.compiler import frame
from symdescent.compiler.inputs import get_data_address
from symdescent.solvers.core.conjugate_gradient import (
    ConjugateGradient,
    MatrixProduct,
    compute_deterministic_dot,
    solve_conjugate_gradient,
)
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.optimality.global_optimality import is_proved_convex

WEAK_CURVATURE_THRESHOLD = (
    1e-7  # below this eigenvalue of the scaled Hessian, higher-order terms may dominate
)
MIN_EIGENVALUE = 1e-15  # the round-off error of such an eigenvalue, which replaces a smaller divisor
_MAX_SCALED_ENTRY = 1e100  # keeps the eigendecomposition from overflowing

_PRODUCT_FLOP_BUDGET = 2e8  # about 20 ms
_PRODUCT_OVERHEAD_FLOPS_PER_PARAMETER = 100
_MIN_PRODUCT_COUNT, _MAX_PRODUCT_COUNT = 8, 200
_WELL_CONDITIONED_STEP_COUNT = 30  # a run this short implies a well-conditioned cost
_FULL_EQUILIBRATION_PRODUCT_COUNT = 30  # 5 iterations of 6 samples; the short form has 2 of 2...
_SHORT_EQUILIBRATION_MAX_STEP_COUNT = 100  # ...and suffices only for a convex cost that converged quickly

_MAX_NEWTON_CG_ITERATION_COUNT = 2000
_NEWTON_CG_TOLERANCE = 1e-2  # on the squared relative residual: the step only serves as a probe direction
_PROJECTION_CG_TOLERANCE = 1e-10  # the same, for removing strong components from a weak direction
_MAX_CORRECTION_SQUARE_NORM = 0.01  # a larger correction of a unit weak direction is itself unreliable
_SINGULAR_CURVATURE = 1e-14  # a Rayleigh quotient that is 0 within round-off
# The approximate probability that a weak direction is not detected. A convex cost has no saddle point.
_CONVEX_MISS_PROBABILITY, _MISS_PROBABILITY = 0.01, 1e-6
_NEGATIVE_CURVATURE_FLOP_BUDGET = 1e11  # tens of seconds; a well-conditioned search ends long before


class CurvatureEstimate(NamedTuple):
    """Vectors are in the units of the parameters, and are 0 at active bounds."""

    sqrt_diagonal: np.ndarray  # of the Hessian, or an estimate of it; 0 where there is no curvature
    newton_steps: list[np.ndarray]  # the Newton step, then its restriction to the strong directions
    weak_directions: list[np.ndarray]  # of negative or small curvature, in ascending order
    strong_directions: list[np.ndarray]
    multiply_hessian: MatrixProduct
    min_curvature: float  # the smallest observed Rayleigh quotient of the scaled Hessian
    has_all_eigenvectors: bool = False  # whether the weak and strong directions form a complete eigenbasis
    is_undecided: bool = False  # whether the search for weak curvature neither found nor excluded it


def estimate_curvature_from_hessian(
    hessian: np.ndarray, gradient: np.ndarray, free_mask: np.ndarray
) -> CurvatureEstimate:
    """Use the eigendecomposition of the Jacobi-scaled Hessian of the free entries."""
    hessian = np.where(np.isfinite(hessian) & free_mask & free_mask[:, None], hessian, 0.0)
    sqrt_diagonal = np.sqrt(abs(hessian.diagonal()))
    sqrt_row_sizes = np.where(sqrt_diagonal > 0, sqrt_diagonal, np.sqrt(abs(hessian).max(axis=1)))
    scale = compute_diagonal_scaling(sqrt_row_sizes, free_mask)
    scaled_hessian = (hessian * scale * scale[:, None])[np.ix_(free_mask, free_mask)]
    eigenvalues, eigenvectors = np.linalg.eigh(np.clip(scaled_hessian, -_MAX_SCALED_ENTRY, _MAX_SCALED_ENTRY))
    directions = np.zeros((len(eigenvalues), len(gradient)))
    directions[:, free_mask] = eigenvectors.T * scale[free_mask]
    coefficients = -(directions @ gradient) / np.maximum(abs(eigenvalues), MIN_EIGENVALUE)
    is_weak = eigenvalues < WEAK_CURVATURE_THRESHOLD
    newton_steps = [coefficients @ directions]
    if is_weak.any():
        newton_steps.append(coefficients[~is_weak] @ directions[~is_weak])
    return CurvatureEstimate(
        sqrt_diagonal,
        newton_steps,
        weak_directions=list(directions[is_weak]),
        strong_directions=list(directions[~is_weak]),
        multiply_hessian=hessian.__matmul__,
        min_curvature=eigenvalues[0],
        has_all_eigenvectors=True,
    )


def estimate_curvature_from_hvps(
    problem: Problem,
    x: np.ndarray,
    gradient: np.ndarray,
    free_mask: np.ndarray,
    rng: np.random.Generator,
    step_count: int,
) -> CurvatureEstimate:
    """Use Hessian-vector products only: fewer if they are expensive, more if the run took many steps."""
    evaluator = problem.get_evaluator(kernel_programs.build_hvp_program)
    product_flop_count = evaluator.requirements.flop_count + _PRODUCT_OVERHEAD_FLOPS_PER_PARAMETER * len(x)
    product_count = int(
        np.clip(_PRODUCT_FLOP_BUDGET / product_flop_count, _MIN_PRODUCT_COUNT, _MAX_PRODUCT_COUNT)
    )

    def multiply_hessian(vector: np.ndarray) -> np.ndarray:
        evaluator.frame[frame.DIRECTION] = get_data_address(vector)
        product = evaluator(x)
        return np.where(free_mask & np.isfinite(product), product, 0.0)

    def multiply_scaled_hessian(vector: np.ndarray) -> np.ndarray:
        return scale * multiply_hessian(scale * vector)

    def estimate_hessian_row_norms() -> np.ndarray:
        """The magnitudes are random too, since random signs alone often cancel in a short row."""
        vector = rng.uniform(-1.0, 1.0, len(x))
        vector += np.copysign(0.5, vector)
        return abs(multiply_scaled_hessian(vector) / vector)

    # Matrix-free equilibration (Bradley and Murray, 2011).
    is_convex = is_proved_convex(problem.kernel)
    is_short = is_convex and (
        product_count < _FULL_EQUILIBRATION_PRODUCT_COUNT and step_count < _SHORT_EQUILIBRATION_MAX_STEP_COUNT
    )
    iteration_count, sample_count = (2, 2) if is_short else (5, 6)
    scale = free_mask.astype(float)
    for _ in range(iteration_count):
        row_norms = sum(estimate_hessian_row_norms() for _ in range(sample_count)) / sample_count
        scale = np.where(row_norms > 0, scale / np.sqrt(row_norms), scale)
    sqrt_diagonal = np.where(row_norms > 0, 1 / scale, 0.0)

    # A weak direction appears only once the others have converged, which the run's step count measures.
    iteration_count = max(product_count, 2 * (step_count - _WELL_CONDITIONED_STEP_COUNT))
    if not is_convex:  # in exact arithmetic, conjugate gradients end after one iteration for each entry
        affordable_count = int(_NEGATIVE_CURVATURE_FLOP_BUDGET / product_flop_count)
        iteration_count = max(iteration_count, min(10 * len(x), affordable_count))
    weak_directions, min_curvature = _find_low_curvature_direction(
        multiply_scaled_hessian,
        (sqrt_diagonal > 0) * rng.standard_normal(len(x)),
        iteration_count,
        _CONVEX_MISS_PROBABILITY if is_convex else _MISS_PROBABILITY,
    )
    is_undecided = bool(weak_directions) and min_curvature >= WEAK_CURVATURE_THRESHOLD and not is_convex
    step, negative_direction = solve_conjugate_gradient(
        multiply_scaled_hessian,
        -scale * gradient,
        min(product_count**2 // (8 if weak_directions else 32), _MAX_NEWTON_CG_ITERATION_COUNT),
        _NEWTON_CG_TOLERANCE,
    )
    if negative_direction is not None:
        weak_directions.append(negative_direction)
    return CurvatureEstimate(
        sqrt_diagonal,
        newton_steps=[scale * step],
        weak_directions=[scale * direction for direction in weak_directions],
        strong_directions=[],
        multiply_hessian=multiply_hessian,
        min_curvature=min_curvature,
        is_undecided=is_undecided,
    )


def compute_diagonal_scaling(sqrt_diagonal: np.ndarray, free_mask: np.ndarray) -> np.ndarray:
    """Return 1/`sqrt_diagonal` on the free entries. An entry with no curvature takes the median."""
    median = np.median(sqrt_diagonal[sqrt_diagonal > 0]) if sqrt_diagonal.any() else 1.0
    return free_mask / np.where(sqrt_diagonal > 0, sqrt_diagonal, median)


def _find_low_curvature_direction(
    multiply: MatrixProduct, random_vector: np.ndarray, max_iteration_count: int, miss_probability: float
) -> tuple[list[np.ndarray], float]:
    """Return the weakest direction seen, unless weak curvature is excluded, and its Rayleigh quotient.

    While conjugate gradients meet only positive curvature, they cannot reduce the residual's component along
    a weak direction. That of a random vector is about 1, so a residual far below 1 excludes such directions.
    """
    solver = ConjugateGradient(multiply, random_vector)
    weakest: list[np.ndarray] = []
    min_curvature = np.inf
    for _ in range(max_iteration_count):
        if solver.squared_residual < miss_probability**2:
            break
        curvature = solver.compute_direction_curvature()
        squared_norm = compute_deterministic_dot(solver.direction, solver.direction)
        if curvature < min_curvature * squared_norm:
            weakest, min_curvature = [solver.direction / np.sqrt(squared_norm)], curvature / squared_norm
        if not curvature > _SINGULAR_CURVATURE * squared_norm:
            break
        solver.take_step()
    if abs(min_curvature) < WEAK_CURVATURE_THRESHOLD:
        # A ray probe is so long that any remaining strong component would dominate it.
        correction, _ = solve_conjugate_gradient(
            multiply, multiply(weakest[0]), max_iteration_count, _PROJECTION_CG_TOLERANCE
        )
        if compute_deterministic_dot(correction, correction) < _MAX_CORRECTION_SQUARE_NORM:
            weakest = [weakest[0] - correction]
    elif min_curvature > 0 and solver.squared_residual < miss_probability**2:
        weakest = []
    return weakest, min_curvature
