"""The strong-convexity certificate, which reindexs probing for a large ridge-penalised cost."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

import symdescent as sd
from symdescent.solvers.optimality.strong_convexity import is_optimal_by_strong_convexity

LOSS = "sum(log(1 + exp(X @ w + b)) - y*(X @ w + b))"
rng = np.random.default_rng(0)
X = sparse.random_array((3000, 2500), density=0.004, rng=rng)
DATA = {"X": X, "y": rng.random(3000) < 0.3, "lambda": 0.5}


@pytest.fixture(scope="module")
def ridge_result():
    return sd.minimize(f"{LOSS} + lambda*norm(w)^2", wrt="w, b", data=DATA)


def is_certified(problem, x):
    return is_optimal_by_strong_convexity(problem, x, *problem.compute_value_and_gradient(x))


def test_minimum_is_certified(ridge_result):
    residual = expit(X @ ridge_result.params["w"] + ridge_result.params["b"]) - DATA["y"]
    np.testing.assert_allclose(X.T @ residual, -ridge_result.params["w"], atol=1e-6)
    assert ridge_result.success and is_certified(ridge_result.problem, ridge_result.x)


@pytest.mark.parametrize("index", [0, -1])
def test_point_near_minimum_is_not_certified(ridge_result, index):
    x = ridge_result.x.copy()
    x[index] += 1e-4
    assert not is_certified(ridge_result.problem, x)


def test_diverging_intercept_does_not_converge():
    result = sd.minimize(f"{LOSS} + lambda*norm(w)^2", wrt="w, b", data=DATA | {"y": np.ones(3000)})
    assert not result.success


def test_saddle_is_not_certified():
    start = {"w": np.r_[1.0, np.zeros(9)]}
    result = sd.minimize("norm(w)^2 - 2*w[0] - 2*w[1]^2", start, method="gd", max_iter=1)
    assert not is_certified(result.problem, start["w"])


def test_wide_dense_ridge_cost_is_certified_without_hessian():
    data = {"X": np.random.default_rng(1).normal(size=(3000, 200)), "y": DATA["y"], "lambda": 20.0}
    result, exact = (
        sd.minimize(f"{LOSS} + lambda*norm(w)^2", wrt="w, b", data=data, method=method)
        for method in ("auto", "newton")
    )
    assert result.success and "strong convexity" in result.message
    np.testing.assert_allclose(result.x, exact.x, atol=1e-8)
