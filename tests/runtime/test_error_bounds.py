"""The interpreter against SymPy, and its error bounds against 60-digit arithmetic."""

import numpy as np
import pytest
import sympy as sp
from scipy import sparse

import symdescent as sd
from symdescent.autodiff.kernel_programs import build_hessian_program, build_value_program
from symdescent.runtime.error_bounds import evaluate_with_error_bounds

a, b = sp.symbols("a b", real=True)
EPSILON = np.finfo(float).eps


@pytest.mark.parametrize(
    "expr",
    [
        (1 - a) ** 2 + 100 * (b - a**2) ** 2,
        sp.sqrt(a**2 + b) - a,
        sp.log(a + b) - sp.log(a) + sp.tanh(a * b),
        a**b / (1 + sp.exp(-a / b)) + sp.erf(b) * sp.atan(a),
        sp.cos(a * b) - sp.cos(a) + sp.loggamma(a * b),
    ],
    ids=str,
)
def test_bound_covers_error_of_value_gradient_and_hessian(expr):
    kernel = sd.Cost(expr, [a, b]).compile()
    outputs = [expr, expr.diff(a), expr.diff(b), *sp.hessian(expr, [a, b])]
    for x in 10 ** np.random.default_rng(0).uniform([-3, -3], [5, 0.5], (8, 2)):
        point = {a: sp.Float(x[0], 60), b: sp.Float(x[1], 60)}
        exact = np.array([float(output.xreplace(point).evalf(60)) for output in outputs])
        value, error = evaluate_with_error_bounds(kernel, build_hessian_program, x)
        assert (abs(value - exact) <= 2 * error + EPSILON * abs(exact) + 1e-50).all()


def test_bound_is_small_without_cancellation_and_large_with_it():
    kernel = sd.Cost("a*b - a*c", "a, b, c").compile()
    value, error = evaluate_with_error_bounds(kernel, build_value_program, np.array([0.1, 3, -1]))
    assert 0 < error[0] < 10 * EPSILON * value[0]
    value, error = evaluate_with_error_bounds(kernel, build_value_program, np.array([0.1, 3 + 1e-14, 3]))
    assert error[0] > 0.01 * value[0]


def test_interpreter_evaluates_gathers_triangular_sums_products_and_sparse_data():
    rng = np.random.default_rng(0)
    X, g, w = rng.normal(size=(7, 4)), rng.integers(0, 4, 7), rng.normal(size=4)
    cost = sd.Cost(
        "sum(w[g[i]]^2, (i, 0, n - 1)) + sum(sum(w[j]*w[k], (k, 0, j)), (j, 0, d - 1))"
        " + prod(w[j], (j, 0, d - 1)) + log(sum(exp(X@w))) + sum(max(0, w))",
        "w",
    )
    expected = (
        (w[g] ** 2).sum() + w @ w.cumsum() + w.prod() + np.log(np.exp(X @ w).sum()) + np.maximum(0, w).sum()
    )
    for matrix in X, sparse.csr_array(X):
        kernel = cost.compile({"X": matrix, "g": g, "n": 7, "d": 4})
        value, error = evaluate_with_error_bounds(kernel, build_value_program, w)
        assert value[0] == pytest.approx(expected, rel=1e-14) and error[0] < 1e-13
    assert evaluate_with_error_bounds(kernel, build_value_program, w, max_iteration_count=30) is None


def test_large_loop_nest_is_evaluated_in_parts():
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(40_000, 3)), rng.normal(size=3)
    kernel = sd.Cost("sum((X@w)^2)", "w").compile({"X": X})
    value, _ = evaluate_with_error_bounds(kernel, build_hessian_program, w)
    assert value == pytest.approx(np.r_[((X @ w) ** 2).sum(), 2 * X.T @ X @ w, 2 * (X.T @ X).ravel()])
