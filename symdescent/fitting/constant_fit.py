"""Whether a least-squares fit is hardly better than a constant, as on a side lobe of a sine's frequency."""

import functools
from collections.abc import Mapping

import numpy as np
import sympy as sp

from symdescent.data import Data
from symdescent.fitting.model import Model, evaluate_per_row
from symdescent.fitting.search_formula import NUMPY_FUNCTIONS, evaluate_approximately, get_free_symbol_names
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.least_squares.residuals import has_only_numpy_data

# R² is negligible below a base value plus what each parameter can gain by fitting noise.
_BASE_R2, _ROWS_PER_PARAMETER, _MAX_NEGLIGIBLE_R2 = 0.1, 3, 0.5
_MAX_SAMPLE_ROW_COUNT = 4096
_MIN_FEATURE_SCORE = 25  # rows × R²; the best of many fits to noise reaches about 15
_MIN_FEATURE_SLOPE = 0.5


def is_near_constant_fit(model: Model, result: SolverResult) -> bool:
    """This runs after every nonlinear fit from a start, so it uses NumPy on a sample and compiles nothing."""
    kernel = result.problem.kernel
    column = kernel.values.get(model.left.name) if model.left.is_Symbol and not model.sigma else None
    if type(column) is np.ndarray:  # two rows bound the total sum of squares, which decides most fits
        first = column.item(0)
        spread = max(abs(first - column.item(column.size // 2)), abs(first - column.item(-1)))
        if result.fun < (1 - _MAX_NEGLIGIBLE_R2) * spread * spread / 2:
            return False
    if not (is_left_side_data(model) and has_only_numpy_data(kernel)):
        return False
    response = evaluate_left_side(model, kernel.values)
    row_count = response.size
    stride = row_count // _MAX_SAMPLE_ROW_COUNT | 1
    sample = response[::stride] if response.ndim == 1 else response.ravel()
    deviations = sample - sample[0]
    sigma = kernel.values[model.sigma] if model.sigma else None
    if sigma is None:
        total = deviations @ deviations - np.add.reduce(deviations) ** 2 / len(sample)
    else:
        weights = np.broadcast_to(sigma.ravel(), row_count)[::stride] ** -2.0 if row_count > 1 else np.ones(1)
        total = weights @ deviations**2 - (weights @ deviations) ** 2 / weights.sum()
    total *= row_count / len(sample)
    r2 = 1 - result.fun / total if total > 0 else 1.0
    return bool(r2 < _MAX_NEGLIGIBLE_R2 and r2 < compute_negligible_r2(len(result.x), row_count))


def compute_negligible_r2(parameter_count: int, row_count: int | np.ndarray) -> float | np.ndarray:
    return np.minimum(_BASE_R2 + _ROWS_PER_PARAMETER * parameter_count / row_count, _MAX_NEGLIGIBLE_R2)


def evaluate_left_side(model: Model, values: Mapping[str, np.ndarray]) -> np.ndarray:
    if model.left.is_Symbol:
        return values[model.left.name]
    if _is_evaluated_exactly(model.left):
        return np.asarray(evaluate_approximately(model.left, values))
    return evaluate_per_row(model.left, Data(dict(values)), {}).values


def is_separate_feature(model: Model, local: SolverResult, best: SolverResult) -> bool:
    """Whether `local` fits what `best` leaves unexplained, such as a smaller peak that the start selected."""
    data = Data(dict(best.problem.kernel.values))
    residuals = evaluate_per_row(model.residual, data, best.params).values
    curve = evaluate_per_row(model.weighted_response - model.residual, data, local.params).values
    residuals, curve = residuals - residuals.mean(), curve - curve.mean()
    covariance, variance = curve @ residuals, curve @ curve
    is_significant = len(residuals) * covariance**2 > _MIN_FEATURE_SCORE * variance * (residuals @ residuals)
    return bool(is_significant and covariance > _MIN_FEATURE_SLOPE * variance)


@functools.lru_cache(maxsize=256)
def is_left_side_data(model: Model) -> bool:
    names = get_free_symbol_names(model.left)
    return bool(names) and names <= set(model.columns)


@functools.lru_cache(maxsize=256)
def _is_evaluated_exactly(expr: sp.Expr) -> bool:
    return all(
        node.is_Atom or node.is_Add or node.is_Mul or node.is_Pow or node.func in NUMPY_FUNCTIONS
        for node in sp.preorder_traversal(expr)
    )
