"""BFGS and nonlinear conjugate gradients, against SciPy."""

import pickle

import numpy as np
import pytest
from scipy import optimize
from scipy.sparse.linalg import cg

import symdescent as sd

ROSENBROCK = "(1 - a)^2 + 100*(b - a^2)^2"
RSS = sd.Cost("sum((X @ w - y)^2)", wrt="w")


def make_data(seed, d=6):
    rng = np.random.default_rng(seed)
    return {"X": rng.normal(size=(30, d)) * rng.uniform(0.3, 3, d), "y": rng.normal(size=30)}


@pytest.mark.parametrize("seed", range(3))
def test_cg_iterates_on_quadratic_match_linear_cg(seed):
    data, expected = make_data(seed), []
    X, y = data["X"], data["y"]
    cg(X.T @ X, X.T @ y, rtol=0, maxiter=6, callback=lambda x: expected.append(x.copy()))
    result = sd.minimize(RSS, data=data, method="cg", max_iter=6, tol=0)
    np.testing.assert_allclose(result.history.x[1:], expected, atol=1e-8)


def test_bfgs_directions_match_scipy_update():
    result = sd.minimize(ROSENBROCK, [-1.2, 1], method="bfgs", max_iter=20, tol=0)
    points = result.history.x
    gradients = np.array(list(map(optimize.rosen_der, points)))
    steps, changes = np.diff(points, axis=0), np.diff(gradients, axis=0)
    reference = optimize.BFGS(init_scale="auto")
    reference.initialize(2, "inv_hess")
    for k in range(1, 20):
        reference.update(steps[k - 1], changes[k - 1])
        direction = -reference.dot(gradients[k])
        expected = direction / np.linalg.norm(direction)
        np.testing.assert_allclose(steps[k] / np.linalg.norm(steps[k]), expected, atol=1e-7)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("method", ["bfgs", "cg"])
def test_rosenbrock_converges_at_any_scale(method, scale):
    result = sd.minimize(f"c*({ROSENBROCK})", {"a": -1.2, "b": 1}, data={"c": scale}, method=method)
    assert result.success and result.nit < 70
    np.testing.assert_allclose(result.x, 1, atol=1e-7)
    assert repr(pickle.loads(pickle.dumps(result)).method) == f"{method.upper()}()"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("method", ["bfgs", "cg", "fista"])
def test_bounded_least_squares_matches_scipy(method, seed):
    data = make_data(seed, d=12)
    expected = optimize.lsq_linear(data["X"], data["y"], (-0.05, 0.1), "bvls").x
    result = sd.minimize(RSS, data=data, method=method, bounds={"w": (-0.05, 0.1)})
    assert result.success
    np.testing.assert_allclose(result.x, expected, atol=1e-7)


@pytest.mark.parametrize("method", ["bfgs", "cg", "fista"])
def test_equations_are_printed(method, capsys):
    sd.minimize(ROSENBROCK, [-1.2, 1], method=method, max_iter=2, verbose=True)
    assert "θ ← " in capsys.readouterr().out.split(f"Update rule ({method.upper()})")[1]
