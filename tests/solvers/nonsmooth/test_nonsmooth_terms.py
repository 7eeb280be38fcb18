"""General nonsmooth costs and their optimality check, against linear programs and known minima."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from sklearn.svm import SVC

import symdescent as sd

DATA = Path(__file__).parents[4] / "shared" / "data"
QUANTILE = sd.Cost("sum(max(tau*(y - X@w), (tau - 1)*(y - X@w))) + lam*norm(w, 1)", "w")


def solve_linear_program(X, y, tau, lam=0.0):
    n, d = X.shape
    costs = np.repeat([lam, tau, 1 - tau], [2 * d, n, n])
    solution = linprog(costs, A_eq=np.hstack([X, -X, np.eye(n), -np.eye(n)]), b_eq=y)
    return solution.fun, solution.x[:d] - solution.x[d : 2 * d]


@pytest.mark.skipif(not DATA.exists(), reason="../shared/data is absent")
@pytest.mark.parametrize(("name", "response"), [("engel", "foodexp"), ("stackloss", "stackloss")])
@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_median_regression_matches_linear_program(name, response, scale):
    table = pd.read_csv(DATA / f"{name}.csv")
    y, X = table.pop(response).to_numpy(float), table.assign(one=1.0).to_numpy()
    result = sd.minimize("s*norm(y - X@w, 1)", data={"X": X, "y": y, "s": scale}, wrt="w")
    fun, w = solve_linear_program(X, y, 0.5)
    assert result.success and result.fun == pytest.approx(2 * fun * scale, rel=1e-11, abs=0)
    np.testing.assert_allclose(result.x, w, rtol=1e-8)


@pytest.mark.parametrize("seed", range(30))
def test_penalized_quantile_regression_matches_linear_program(seed):
    rng = np.random.default_rng(seed)
    n, d, tau, lam = rng.integers(5, 150), rng.integers(2, 30), rng.uniform(0.05, 0.95), seed % 3
    X = rng.normal(size=(n, d)) * 10 ** rng.uniform(-2, 2, d)
    y = X[:, 0] + rng.standard_cauchy(n)
    if is_tied := seed % 4 == 0:
        X, y = np.round(rng.normal(size=(n, d))), np.round(y)
    result = sd.minimize(QUANTILE, data={"X": X, "y": y, "tau": tau, "lam": lam})
    fun, w = solve_linear_program(X, y, tau, lam)
    assert result.success and result.fun == pytest.approx(fun, rel=1e-9, abs=1e-10)
    assert is_tied or not lam or np.array_equal(result.x == 0, w == 0)


@pytest.mark.parametrize("seed", range(40))
def test_ill_scaled_quantile_regression_with_offset_and_bounds(seed):
    """The penalty and the residuals need smoothing widths that are orders of magnitude apart."""
    rng = np.random.default_rng(seed)
    n, d, lam, unit = (
        rng.integers(3, 120),
        rng.integers(2, 25),
        rng.choice([0.01, 1, 30]),
        1e-8 if seed % 2 else 1e8,
    )
    X = (rng.normal(size=(n, d)) + 100 * rng.normal(size=(n, 1))) * 10 ** rng.uniform(-3, 3, d)
    X[:, 0] = 1
    y = X @ (rng.normal(size=d) / abs(X).max(axis=0)) + rng.standard_cauchy(n) + rng.choice([0, 1e6])
    data = {"X": X, "y": y * unit, "tau": 0.3, "lam": lam}
    result = sd.minimize(QUANTILE, data=data, bounds={"w": (None, 1e7 * unit)})
    assert result.success and result.fun / unit == pytest.approx(
        solve_linear_program(X, y, 0.3, lam)[0], rel=1e-9
    )


@pytest.mark.parametrize(
    "loss", ["where(y > a, tau*(y - a), (tau - 1)*(y - a))", "(y - a)*(tau - where(y < a, 1, 0))"]
)
def test_piecewise_pinball_loss_gives_quantile(loss):
    result = sd.minimize(f"mean({loss})", {"a": 0}, data={"y": np.arange(10.0) ** 2, "tau": 0.75})
    assert result.success and result.x == pytest.approx([49], rel=1e-12)


def test_hinge_loss_matches_linear_svm():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 6))
    cost = sd.Cost("sum(max(0, 1 - y*(X@w + b))) + lam*norm(w)^2", "w, b")
    y = np.sign(X[:, 0] + rng.normal(size=200))
    result, classifier = sd.minimize(cost, data={"X": X, "y": y, "lam": 0.5}), SVC(kernel="linear", tol=1e-10)
    assert result.success
    np.testing.assert_allclose(result.params["w"], classifier.fit(X, y).coef_[0], atol=1e-5)
    separable = sd.minimize(cost, data={"X": X, "y": np.sign(X[:, 0]), "lam": 0})
    assert separable.success and separable.fun < 1e-12


def test_total_variation_fuses_neighbours():
    cost = "sum((w - y)^2)/2 + sum(abs(w[j + 1] - w[j]), (j, 0, n - 2))"
    result = sd.minimize(cost, data={"y": [0.1, -0.1, 0.2, -0.2, 5.1, 4.9]}, wrt="w")
    assert result.success and result.x == pytest.approx([0.25] * 4 + [4.5] * 2, rel=1e-10)


def test_nonlinear_absolute_deviations_ignore_outliers():
    x = np.linspace(0, 5, 25)
    data = {"x": x, "y": 3 * np.exp(-0.7 * x) + 10 * (np.arange(25) % 6 == 3)}
    cost = "sum(abs(y - a*exp(-b*x)))"
    result = sd.minimize(cost, {"a": 1, "b": 2}, data=data)
    assert result.success and result.x == pytest.approx([3, 0.7], rel=1e-10)
    bounded = sd.minimize(cost, {"a": 1, "b": 2}, data=data, bounds={"a": (0, 2)})
    rates = np.linspace(0, 2, 20001)[:, None]
    assert bounded.success and bounded.x[0] == 2
    assert bounded.fun <= abs(data["y"] - 2 * np.exp(-rates * x)).sum(axis=1).min()


@pytest.mark.parametrize(
    ("cost", "start", "expected"),
    [
        ("(1 - a)^2 + 100*abs(b - a^2)", [-1.2, 1], 0),
        (
            "max(a^2 + b^4, (2 - a)^2 + (2 - b)^2, 2*exp(b - a))",
            [2, 2],
            1.9522245,
        ),  # Charalambous and Bandler
        ("hypot(a - 1, b) + hypot(a, b - 1) + 3*hypot(a - 2, b - 2)", None, 20**0.5),
        ("x^2 - abs(x)", [0], -0.25),
        ("max(0, 1 - x)", None, 0),
        ("sqrt(abs(x)) + (x - 0.2)^2", [1], 0.04),
    ],
)
def test_benchmark_problems_reach_known_minima(cost, start, expected):
    result = sd.minimize(cost, start)
    assert result.success and result.fun == pytest.approx(expected, rel=1e-7, abs=1e-14)


@pytest.mark.parametrize("cost", ["abs(a - b) - a/10", "exp(a) + (b - 1)^2 + abs(b)"])
def test_cost_without_minimum_is_unbounded(cost):
    assert sd.minimize(cost).status == "unbounded"


def test_subgradient_descent_succeeds_only_at_minimum():
    cost = "(x - 0.3)^2 + abs(x)"
    assert not sd.minimize(cost, [1], method=sd.GD(0.1), max_iter=200).success
    assert sd.minimize(cost, [0], method=sd.GD(0.1), max_iter=0).success
    assert sd.minimize(cost, [1]).x.tolist() == [0]


def test_coordinatewise_minimum_is_rejected():
    cost = "abs(a - b) + abs(a + b - 2)/100"
    assert not sd.minimize(cost, [5, 5], method=sd.GD(0.1), max_iter=0).success
    assert sd.minimize(cost, [1, 1], method=sd.GD(0.1), max_iter=0).success


def test_run_options_are_respected():
    cost, callback_costs = "abs(a - b) + abs(a + b - 2)/100", []
    assert sd.minimize(cost, [5, 4], tol=0, max_iter=30).nit == 30
    assert sd.minimize(cost, [5, 4], stop="step", tol=1e-9).status == "stopped"
    result = sd.minimize(cost, [5, 4], callback=lambda iterate: callback_costs.append(iterate.fun))
    assert result.history.x[0].tolist() == [5, 4] and callback_costs == result.history.fun[1:].tolist()


def test_all_zero_solution_converges():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(160, 10))
        y = X[:, 0] - X[:, 1] + 0.3 * rng.normal(size=160)
        cost = "mean(max(tau*(y - X@w - b), (tau - 1)*(y - X@w - b))) + norm(w, 1)"
        result = sd.minimize(cost, data={"X": X, "y": y, "tau": 0.5}, wrt=["w", "b"])
        assert (result.status, result.params["w"].any()) == ("converged", False)
        assert result.fun == pytest.approx(abs(y - np.median(y)).mean() / 2, rel=1e-12)


@pytest.mark.parametrize(("cost", "start"), [("abs(exp(x))", [0]), ("abs(x - y) + x", [0, 0])])
def test_divergence_along_nonsmooth_set_is_unbounded(cost, start):
    assert sd.minimize(cost, start).status == "unbounded"


def test_zero_target_is_fitted_exactly():
    cost = "mean(max(tau*(y - X@w - b), (tau - 1)*(y - X@w - b))) + 10*norm(w, 1)"
    for seed in range(8):
        X = np.random.default_rng(seed).normal(size=(40, 8)) * 10.0 ** (np.arange(8) % 5 - 2)
        result = sd.minimize(cost, data={"X": X.round(), "y": np.zeros(40), "tau": 0.1}, wrt=["w", "b"])
        assert (result.status, result.fun) == ("converged", 0)
