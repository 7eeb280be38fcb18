"""Newton's method, L-BFGS and "auto" reach minima that are known independently."""

import json

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import sympy as sp

import symdescent as sd

ROSENBROCK = "(1 - a)^2 + 100*(b - a^2)^2"
LOGISTIC = "sum(log(1 + exp(X@w + b)) - y*(X@w + b)) + sum(w^2)/2"
SAFEGUARDED_METHODS = ["newton", "lbfgs", sd.Newton(hessian_free=True)]


def compute_logistic_newton_step(X, y, x):
    """Newton's step for LOGISTIC in NumPy: the remaining distance to the optimum."""
    A, penalty = np.c_[X, np.ones(len(X))], np.r_[np.ones(X.shape[1]), 0]
    p = scipy.special.expit(A @ x)
    return np.linalg.solve(A.T * (p * (1 - p)) @ A + np.diag(penalty), A.T @ (p - y) + penalty * x)


@pytest.mark.parametrize("index", range(18))
def test_more_garbow_hillstrom_problems(shared_data, index):
    problem = json.loads((shared_data / "mgh.json").read_text())[index]
    cost = sd.Cost(f"s*({' + '.join(f'({r})^2' for r in problem['residuals'])})", wrt=problem["variables"])
    minima = [
        pytest.approx(minimum, rel=1e-5, abs=1e-18)
        for minimum in (problem["f_star"], *problem["local_minima"])
    ]
    for scale in (1, 1e-12, 1e12):
        result = sd.minimize(cost, problem["start"], data={"s": scale})
        assert result.success
        assert result.fun / scale in minima


@pytest.mark.parametrize("method", SAFEGUARDED_METHODS, ids=str)
@pytest.mark.parametrize(
    ("cost", "start", "expected"),
    [
        ("(x^2 - 1)^2", [0.2], [1]),
        ("(x^2 - 1)^2", [0], [1]),
        ("(x^2 - 1)^2 + y^2", [0.1, 0.5], [1, 0]),
        ("(x^2 - 1)^2 + y^2", [0, 0.5], [1, 0]),
        ("sqrt(1 + x^2)", [1.5], [0]),
        ("1e-12*(x - 5)^2", [0], [5]),
        ("1e20 + (x - 5)^2", [0], [5]),
        ("1 - exp(-x^2)", [7], [0]),
        ("exp(x) - x", [300], [0]),
    ],
)
def test_safeguards_reach_minimum(cost, start, expected, method):
    result = sd.minimize(cost, start, method=method)
    assert result.success
    assert abs(result.x) == pytest.approx(expected, abs=1e-7)


def test_newton_solves_quadratic_in_one_step():
    result = sd.minimize("(x - 1)^2", [3], method="newton")
    assert (result.nit, result.x[0]) == (1, 1)


def test_undamped_newton_matches_closed_form_iterates():
    result = sd.minimize("sqrt(1 + x^2)", [1.5], method=sd.Newton(safeguard=False))
    assert result.history.x[:4, 0] == pytest.approx([1.5, -(1.5**3), 1.5**9, -(1.5**27)])
    assert (result.status, result.x[0]) == ("diverged", 1.5)
    assert sd.minimize("(x^2 - 1)^2 + y^2", [0.1, 0.5], method=sd.Newton(safeguard=False)).status == "saddle"


@pytest.mark.parametrize("method", ["auto", *SAFEGUARDED_METHODS], ids=str)
def test_logistic_regression_on_raw_features(shared_data, method):
    table = np.genfromtxt(shared_data / "breast_cancer.csv", delimiter=",", names=True)
    X = np.column_stack([table[name] for name in table.dtype.names if name != "malignant"])
    result = sd.minimize(LOGISTIC, wrt="w, b", data={"X": X, "y": table["malignant"]}, method=method)
    assert result.success
    assert abs(compute_logistic_newton_step(X, table["malignant"], result.x)).max() < 1e-6


def test_poisson_regression_on_raw_features(shared_data):
    table = np.genfromtxt(shared_data / "randhie.csv", delimiter=",", names=True)
    y = table["mdvis"]
    X = np.column_stack([np.ones(len(y)), *(table[name] for name in table.dtype.names if name != "mdvis")])
    result = sd.minimize("sum(exp(X@w) - y*(X@w))", wrt="w", data={"X": X, "y": y})
    rate = np.exp(X @ result.x)
    assert result.success
    assert abs(np.linalg.solve(X.T * rate @ X, X.T @ (rate - y))).max() < 1e-7


@pytest.mark.parametrize("scale_decades", [0, 2])
@pytest.mark.parametrize(("n", "d"), [(30_000, 30), (600, 150), (900, 450)])
def test_hybrid_handles_expensive_hessian_at_any_scaling(n, d, scale_decades):
    rng = np.random.default_rng(d)
    X = rng.normal(size=(n, d)) * 10 ** rng.uniform(-scale_decades, scale_decades, d) + scale_decades
    y = rng.integers(0, 2, n)
    result = sd.minimize(LOGISTIC, wrt="w, b", data={"X": X, "y": y})
    assert (result.success, result.method.name) == (True, "L-BFGS with Newton")
    assert abs(compute_logistic_newton_step(X, y, result.x)).max() < 1e-5 * abs(result.x).max()
    assert np.array_equal(result.history.k, np.arange(result.nit + 1))
    with_callback = sd.minimize(LOGISTIC, wrt="w, b", data={"X": X, "y": y}, callback=lambda iterate: None)
    assert np.array_equal(with_callback.history.x, result.history.x)


@pytest.mark.parametrize("method", ["auto", "newton"])
def test_thousands_of_parameters(method):
    c = np.logspace(-2, 2, 5000)
    result = sd.minimize("sum(exp(x) - c*x)", {"x": np.zeros(5000)}, data={"c": c}, method=method)
    assert result.success
    assert result.x == pytest.approx(np.log(c), abs=1e-5)


@pytest.mark.parametrize(("size", "decades"), [(2500, 2), (4000, 1.5), (7000, 2)])
def test_lbfgs_does_not_take_slow_linear_rate_for_stall(size, decades):
    c = np.random.default_rng(size).permutation(np.logspace(-decades, decades, size))
    result = sd.minimize("sum(exp(x) - c*x)", {"x": np.zeros(size)}, data={"c": c}, method="lbfgs")
    assert result.success
    assert result.x == pytest.approx(np.log(c), abs=5e-6)


@pytest.mark.parametrize("method", SAFEGUARDED_METHODS, ids=str)
def test_bounds_against_an_active_set_solver(method):
    rng = np.random.default_rng(1)
    for _ in range(40):
        n, d = rng.integers(5, 40), rng.integers(2, 25)
        X, y = rng.normal(size=(n, d)) * 10 ** rng.uniform(-2, 2, d), rng.normal(size=n)
        X += rng.choice([0, 3]) * X[:, :1]
        box = np.where(rng.random(d) < 0.7, 0, -np.inf), np.where(rng.random(d) < 0.4, 0.2, np.inf)
        result = sd.minimize(
            "sum((X@w - y)^2)", wrt="w", data={"X": X, "y": y}, bounds={"w": box}, method=method
        )
        expected = 2 * scipy.optimize.lsq_linear(X, y, box, method="bvls", tol=1e-15, max_iter=1000).cost
        assert result.success
        assert result.fun <= expected * (1 + 1e-9) + 1e-16
        assert np.all((box[0] <= result.history.x) & (result.history.x <= box[1]))


def test_sign_assumption_becomes_bound():
    a, b = sp.Symbol("a", nonnegative=True), sp.Symbol("b", positive=True)
    result = sd.minimize((a + 1) ** 2 + (b + 1) ** 2, [1, 1])
    assert result.success
    assert result.params["a"] == 0 < result.params["b"] < 1e-300


@pytest.mark.parametrize(("mean", "deviation"), [(3, 2), (1e6, 1e-3), (1e-6, 1e-9), (5e4, 1e4)])
def test_gaussian_likelihood_needs_no_start(mean, deviation):
    y = np.random.default_rng(0).normal(mean, deviation, 200)
    result = sd.minimize("sum(log(s) + (y - m)^2/(2*s^2))", wrt="m, s", data={"y": y})
    assert result.success
    assert result.x == pytest.approx([y.mean(), y.std()], rel=1e-7, abs=0)


@pytest.mark.parametrize("method", ["auto", "newton", "lbfgs"])
def test_factorisation_needs_no_start(method):
    M = np.random.default_rng(0).normal(size=(8, 6))
    cost = sd.Cost("sum((M - U@V.T)^2)", wrt="U, V", shapes={"U": "n,2", "V": "m,2"})
    result = sd.minimize(cost, data={"M": M}, method=method)
    assert result.success
    assert result.fun == pytest.approx((np.linalg.svd(M)[1][2:] ** 2).sum(), rel=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_network_needs_no_start(seed):
    rng = np.random.default_rng(seed)
    X, noise = rng.normal(size=(200, 3)), 0.1 * rng.normal(size=200)
    data = {"X": X, "y": np.tanh(X @ rng.normal(size=(3, 2))) @ [1, -2] + noise}
    cost = sd.Cost("mean((tanh(X@W)@v - y)^2)", wrt="W, v", shapes={"W": (3, 3), "v": 3})
    result = sd.minimize(cost, data=data)
    assert result.success
    assert result.fun <= np.mean(noise**2)
    assert np.array_equal(result.x, sd.minimize(cost, data=data).x)
    assert not np.array_equal(result.history.x[0], sd.minimize(cost, data=data, seed=9).history.x[0])


def test_default_start_is_zero_within_bounds():
    assert sd.minimize(ROSENBROCK).history.x[0].tolist() == [0, 0]
    assert sd.minimize(ROSENBROCK, {"b": 3}, bounds={"a": (2, 5)}).history.x[0].tolist() == [2, 3]
