"""Plain `sympy.lambdify` on the row gradient and on directional derivatives."""

import numpy as np
import pytest
import sympy as sp

import symdescent as sd

rng = np.random.default_rng(0)
X, y, w = rng.normal(size=(4, 3)), rng.normal(size=4), rng.normal(size=3)
VALUES = {"X": X, "x": X[:, 0], "y": y, "w": w, "a": 0.7, "b": 0.3, "n": 4, "d": 3}
MATRIX_COST = sd.Cost("mean((X @ w + b - y)^2)", "w, b")
SCALAR_COST = sd.Cost("mean((a*x + b - y)^2)", "a, b")
MATRIX_ROW_GRADIENTS = 2 * (X @ w + 0.3 - y)[:, None] * np.c_[X, np.ones(4)]
SCALAR_ROW_GRADIENTS = 2 * (0.7 * X[:, 0] + 0.3 - y)[:, None] * np.c_[X[:, 0], np.ones(4)]


def evaluate_by_lambdify(expr, **indices):
    symbols = sorted((symbol for symbol in expr.free_symbols if not symbol.is_Indexed), key=str)
    values = VALUES | indices
    return np.ravel(sp.lambdify(symbols, expr)(*(values[symbol.name] for symbol in symbols)))


@pytest.mark.parametrize(
    ("cost", "wrt", "expected"),
    [
        (SCALAR_COST, None, SCALAR_ROW_GRADIENTS),
        (MATRIX_COST, "w", MATRIX_ROW_GRADIENTS[:, :3]),
        (MATRIX_COST, "b", MATRIX_ROW_GRADIENTS[:, 3:]),
    ],
)
def test_row_gradient(cost, wrt, expected):
    row_gradient = cost.row_gradient(wrt)
    np.testing.assert_allclose([evaluate_by_lambdify(row_gradient, i=i) for i in range(4)], expected)


@pytest.mark.parametrize(
    ("cost", "direction", "expected"),
    [
        (SCALAR_COST, [3, 4], SCALAR_ROW_GRADIENTS.mean(0) @ [0.6, 0.8]),
        (MATRIX_COST, {"w": [1, 2, -2], "b": 4}, MATRIX_ROW_GRADIENTS.mean(0) @ [1, 2, -2, 4] / 5),
    ],
)
def test_directional_derivative(cost, direction, expected):
    np.testing.assert_allclose(evaluate_by_lambdify(cost.directional(direction)), [expected])
