"""The conjugate-gradient method (Hestenes and Stiefel, 1952) on a matrix given by its products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from symdescent.backends.cpu import loader
from symdescent.runtime.evaluator import get_data_address

type MatrixProduct = Callable[[np.ndarray], np.ndarray]

_STEP_PATH = "symdescent.solvers.core.native.conjugate_gradient:take_cg_step_entry_point"
_EXACT_RESIDUAL_RATIO = 1e-20  # of squared norms; further iterations would only reduce round-off error
_MAX_MARGINAL_DECREASE = 0.2  # the last decrease of the model relative to the mean (Nash and Sofer, 1990)


def compute_deterministic_dot(first: np.ndarray, second: np.ndarray) -> float:
    return np.einsum("i,i", first, second)  # BLAS sums in an order that depends on its thread count


class ConjugateGradient:
    """Solves A·solution = right_side in place. Alternate `compute_direction_curvature` and `take_step`."""

    def __init__(self, multiply: MatrixProduct, right_side: np.ndarray) -> None:
        self._multiply = multiply
        self.solution = np.zeros(len(right_side))
        self.residual, self.direction = np.array([right_side, right_side], float)
        self._scale = np.ones(len(right_side))  # no preconditioner
        self.squared_residual = compute_deterministic_dot(right_side, right_side)

    def compute_direction_curvature(self) -> float:
        """directionᵀ A direction. A step is valid only if this is positive."""
        self._product = np.array(self._multiply(self.direction), float)  # contiguous, and not an alias
        self._curvature = compute_deterministic_dot(self.direction, self._product)
        return self._curvature

    def take_step(self) -> float:
        """Minimise along `direction`, and return twice the decrease of the quadratic model."""
        previous = self.squared_residual
        vectors = self.solution, self.residual, self.direction, self._product, self._scale
        self.squared_residual = loader.load_native_function(_STEP_PATH).call(
            *map(get_data_address, vectors), len(self.solution), previous, self._curvature
        )
        return previous / self._curvature * previous


class TruncatedSolution(NamedTuple):
    solution: np.ndarray
    negative_curvature_direction: np.ndarray | None = None  # where the iteration met curvature ≤ 0


def solve_conjugate_gradient(
    multiply: MatrixProduct, right_side: np.ndarray, max_iteration_count: int, residual_ratio: float = 1e-2
) -> TruncatedSolution:
    """Iterate until the squared residual has shrunk by `residual_ratio` and the model has levelled off."""
    scale = abs(right_side).max()
    if not scale > 0:
        return TruncatedSolution(np.zeros(len(right_side)))
    solver = ConjugateGradient(multiply, right_side / scale)
    initial_residual, total_decrease = solver.squared_residual, 0.0
    for count in range(1, max_iteration_count + 1):
        if not solver.compute_direction_curvature() > 0:
            return TruncatedSolution(scale * solver.solution, solver.direction)
        decrease = solver.take_step()
        total_decrease += decrease
        is_model_converged = count * decrease < _MAX_MARGINAL_DECREASE * total_decrease
        ratio = max(residual_ratio, _EXACT_RESIDUAL_RATIO) if is_model_converged else _EXACT_RESIDUAL_RATIO
        if solver.squared_residual < ratio * initial_residual:
            break
    return TruncatedSolution(scale * solver.solution)
