"""Iterative refinement of an ill-conditioned linear fit in double-double precision.

Rounding the powers of x to float64 can already cost a polynomial fit half of its digits, so the columns of
the Jacobian are also formed in double-double precision.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np
import sympy as sp

from symdescent.data import Data
from symdescent.fitting.double_double import DoubleDouble
from symdescent.fitting.model import Model, evaluate_per_row, list_symbol_names
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.least_squares.residuals import (
    count_residuals,
    get_row_structure,
    has_only_numpy_data,
    is_row_separable,
)
from symdescent.solvers.least_squares.solve import LeastSquaresSolution

_JACOBIAN_CHUNK_SIZE = 2**15  # entries; limits the memory of the temporaries
_MIN_CHUNK_ROW_COUNT = 16
_TARGET_RELATIVE_ERROR = 1e-10
# The inverse factor has a relative error of condition number × ε, and a step reduces that of x by as much.
_MAX_ACCURATE_FACTOR_CONDITION_NUMBER = 1e6
_MAX_SINGLE_STEP_CONDITION_NUMBER = 1e7
_CONSTANT_DIGIT_COUNT = 40  # more than the 32 of a double-double


def refine_linear_fit(
    model: Model, solution: LeastSquaresSolution, inverse_factor: np.ndarray
) -> tuple[SolverResult, np.ndarray]:
    """Return the result and the factor of (JᵀJ)⁻¹, refined if round-off error is significant."""
    result = solution.result
    kernel = result.problem.kernel
    if not (_has_scalar_parameters_and_numpy_rows(kernel) and _has_precision_loss(solution, inverse_factor)):
        return result, inverse_factor
    x = result.x
    refines_factor = solution.condition_number > _MAX_ACCURATE_FACTOR_CONDITION_NUMBER
    with np.errstate(all="ignore"):
        x, cost, inverse_factor = _take_refinement_step(model, kernel, x, inverse_factor, refines_factor)
        if solution.condition_number >= _MAX_SINGLE_STEP_CONDITION_NUMBER:
            x, cost, inverse_factor = _take_refinement_step(model, kernel, x, inverse_factor, False)
    return dataclasses.replace(result, x=result.problem.clip_to_bounds(x), fun=cost), inverse_factor


def _has_scalar_parameters_and_numpy_rows(kernel: Kernel) -> bool:
    if any(kernel.parameter_shapes.values()) or any(array.ndim > 1 for array in kernel.values.values()):
        return False
    return is_row_separable(kernel) and has_only_numpy_data(kernel)


def _has_precision_loss(solution: LeastSquaresSolution, inverse_factor: np.ndarray) -> bool:
    """Whether the first-order perturbation bound of some parameter exceeds the target relative error."""
    x = solution.result.x
    magnitude = np.linalg.norm(solution.linearization.column_norms * x)
    roundoff = EPSILON * (magnitude + solution.condition_number * np.sqrt(solution.result.fun))
    return bool((roundoff * np.hypot.reduce(inverse_factor, axis=1) > _TARGET_RELATIVE_ERROR * abs(x)).any())


def _take_refinement_step(
    model: Model, kernel: Kernel, x: np.ndarray, inverse_factor: np.ndarray, refines_factor: bool
) -> tuple[np.ndarray, float, np.ndarray]:
    """Return the new x, cost and inverse factor F. JF is near orthogonal, so its Gram matrix is accurate."""
    gram, gradient, cost = np.zeros_like(inverse_factor), DoubleDouble(np.zeros(len(x))), 0.0
    for residuals, jacobian in _generate_residual_jacobian_chunks(model, kernel, x):
        if refines_factor:
            products = jacobian.insert_second_axis().multiply(DoubleDouble(inverse_factor[:, :, None]))
            whitened_jacobian = np.asarray(products.sum_first_axis().high)
            gram += whitened_jacobian @ whitened_jacobian.T
        gradient = gradient.add(jacobian.multiply(residuals).transpose().sum_first_axis())
        cost += np.dot(residuals.high, residuals.high)
    if refines_factor:
        inverse_factor = np.linalg.solve(np.linalg.cholesky(gram), inverse_factor.T).T
    products = DoubleDouble(inverse_factor).multiply(gradient.insert_second_axis())
    whitened_gradient = np.asarray(products.sum_first_axis().high)
    cost = max(cost - whitened_gradient @ whitened_gradient, 0.0)
    return x - inverse_factor @ whitened_gradient, float(cost), inverse_factor


def _generate_residual_jacobian_chunks(
    model: Model, kernel: Kernel, x: np.ndarray
) -> Iterator[tuple[DoubleDouble, DoubleDouble]]:
    """Yield the residuals and their Jacobian (parameters × rows) for each chunk of rows."""
    parameters = dict(zip(kernel.parameter_shapes, x, strict=True))
    symbols = {symbol.name: symbol for symbol in model.residual.free_symbols}
    derivatives = [differentiate_expression(model.residual, symbols[name]) for name in parameters]
    column_names = get_row_structure(kernel).column_names
    chunk_row_count = max(_JACOBIAN_CHUNK_SIZE // len(x), _MIN_CHUNK_ROW_COUNT)
    for first_row in range(0, count_residuals(kernel), chunk_row_count):
        columns = {
            name: kernel.values[name][first_row : first_row + chunk_row_count] for name in column_names
        }
        evaluator = _DoubleDoubleEvaluator({**kernel.values, **columns, **parameters})
        residuals = evaluator.evaluate(model.residual)
        highs, lows = zip(*map(evaluator.evaluate, derivatives), strict=True)
        high, low = (np.array(np.broadcast_arrays(residuals.high, *parts)[1:]) for parts in (highs, lows))
        yield residuals, DoubleDouble(high, low)


class _DoubleDoubleEvaluator:
    """Evaluates sums, products and integer powers in double-double precision, and the rest in float64."""

    def __init__(self, values: Mapping[str, np.ndarray]) -> None:
        self._values = values
        self._cache: dict[sp.Expr, DoubleDouble] = {}

    def evaluate(self, expr: sp.Expr) -> DoubleDouble:
        if expr not in self._cache:
            self._cache[expr] = self._evaluate_uncached(expr)
        return self._cache[expr]

    def _evaluate_uncached(self, expr: sp.Expr) -> DoubleDouble:
        if expr.is_Symbol:
            return DoubleDouble(self._values[expr.name])
        if expr.is_number:
            high = float(expr)
            low = sp.N(expr, _CONSTANT_DIGIT_COUNT) - sp.Float(high, _CONSTANT_DIGIT_COUNT)
            return DoubleDouble(high, float(low))
        if expr.is_Add or expr.is_Mul:
            operation = DoubleDouble.add if expr.is_Add else DoubleDouble.multiply
            return functools.reduce(operation, map(self.evaluate, expr.args))
        if expr.is_Pow and expr.exp.is_Integer:
            if expr.exp < 0:
                return self.evaluate(expr.base**-expr.exp).compute_reciprocal()
            half = expr.exp // 2
            return self.evaluate(expr.base**half).multiply(self.evaluate(expr.base ** (expr.exp - half)))
        data = Data({name: self._values[name] for name in list_symbol_names(expr)})
        return DoubleDouble(evaluate_per_row(expr, data, {}).values)
