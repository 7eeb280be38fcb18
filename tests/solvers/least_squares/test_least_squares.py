"""Sums of squares: recognising them, Levenberg-Marquardt, and the direct solve."""

import json

import mpmath
import numpy as np
import pytest
import sympy as sp
from scipy.optimize import lsq_linear

import symdescent as sd
from symdescent.analysis.least_squares import find_sum_of_squares

n, d = sp.symbols("n d", integer=True, positive=True)
X, y, w = sp.MatrixSymbol("X", n, d), sp.MatrixSymbol("y", n, 1), sp.MatrixSymbol("w", d, 1)
i, j = sp.symbols("i j", integer=True)
lam, r = sp.Symbol("lam"), X * w - y
RIDGE = "norm(X @ w - y)^2 + lam*norm(w)^2"
ROSENBROCK = "(1 - a)^2 + 100*(b - a^2)^2"


def solve_ridge_exactly(features, target, strength):
    with mpmath.workdps(50):
        A = mpmath.matrix(features.tolist())
        normal = A.T * A + strength * mpmath.eye(A.cols)
        return np.array(mpmath.lu_solve(normal, A.T * mpmath.matrix(target.tolist())), float).ravel()


@pytest.mark.parametrize(
    "cost",
    [
        RIDGE,
        "sum((X @ w - y)^2) + sum(lam*abs(w)^2)",
        sd.ridge(X, y, w, lam),
        r.T * r + lam * w.T * w,
        sp.Trace(r.T * r) + lam * sp.Trace(w.T * w),
        sp.Sum(r[i, 0] ** 2, (i, 0, n - 1)) + lam * sp.Sum(w[j, 0] ** 2, (j, 0, d - 1)),
    ],
    ids=str,
)
def test_ridge_is_linear_least_squares_in_every_notation(cost):
    squares = find_sum_of_squares(sd.Cost(cost, wrt="w").lower_to_index_form())
    assert squares.is_linear and len(squares.residuals) == 2


@pytest.mark.parametrize("cost", ["a^2 - b^2", "a^2 + b", "a^2*b", "abs(a)^3 + b^2", "log(1 + a^2) + b^2"])
def test_other_costs_are_not_squares(cost):
    assert find_sum_of_squares(sd.Cost(cost).lower_to_index_form()) is None
    with pytest.raises(sd.Error, match="needs a sum of squares"):
        sd.minimize(cost, 1.0, method="lm")


def test_the_amplitude_is_the_linear_parameter():
    cost = sd.Cost("sum((y - b*(x^2 + a*x)/(x + k) - c)^2)", wrt="a, b, c, k", shapes={"x": "n", "y": "n"})
    assert find_sum_of_squares(cost.lower_to_index_form()).linear_parameter_names == ("b", "c")


def test_ridge_on_raw_diabetes_matches_the_normal_equation(shared_data):
    table = np.loadtxt(shared_data / "diabetes.csv", delimiter=",", skiprows=1)
    result = sd.minimize(RIDGE, data={"X": table[:, :-1], "y": table[:, -1], "lam": 0.1}, wrt="w")
    assert result.success and result.method.name == "Gauss-Newton" and result.nit == 1
    np.testing.assert_allclose(result.x, solve_ridge_exactly(table[:, :-1], table[:, -1], 0.1), rtol=1e-11)


def test_the_direct_solve_does_not_square_the_condition_number():
    features = np.vander(np.linspace(1, 2, 40), 9)
    target = features @ np.ones(9)
    result = sd.minimize(RIDGE, data={"X": features, "y": target, "lam": 0.0}, wrt="w")
    assert result.success and np.linalg.cond(features) > 1e9
    np.testing.assert_allclose(result.x, solve_ridge_exactly(features, target, 0), rtol=1e-4)


def test_large_ridge_is_refined_past_the_accuracy_of_its_gram_matrix():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30_000, 1)) + 1e-5 * rng.normal(size=(30_000, 6))
    target = features @ np.arange(1, 7) + 1e-6 * rng.normal(size=30_000)
    result = sd.minimize(RIDGE, data={"X": features, "y": target, "lam": 0.0}, wrt="w")
    assert result.success
    np.testing.assert_allclose(result.x, np.linalg.lstsq(features, target)[0], rtol=1e-8)


@pytest.mark.parametrize("seed", range(20))
def test_bounded_linear_least_squares_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(20, 8)) @ rng.normal(size=(8, 8))
    target, data = rng.normal(size=20), {"lam": 0.0}
    result = sd.minimize(RIDGE, data=data | {"X": features, "y": target}, wrt="w", bounds={"w": (0, 0.2)})
    assert result.success
    np.testing.assert_allclose(result.x, lsq_linear(features, target, (0, 0.2), method="bvls").x, atol=1e-10)


def test_negative_weight_is_not_a_sum_of_squares():
    data = {"X": 2 * np.eye(2), "y": [3.0, 6.0], "lam": -1.0}
    with pytest.raises(sd.Error, match="negative weight"):
        sd.minimize(RIDGE, data=data, wrt="w", method="lm")
    np.testing.assert_allclose(sd.minimize(RIDGE, data=data, wrt="w").x, [2, 4])


def test_history_includes_the_constant_term_and_is_nonincreasing():
    result = sd.minimize(ROSENBROCK + " + 7", [-1.2, 1], method=sd.LM())
    a, b = result.history.x.T
    np.testing.assert_allclose(result.history.fun, (1 - a) ** 2 + 100 * (b - a**2) ** 2 + 7)
    assert result.history.x[0].tolist() == [-1.2, 1] and (np.diff(result.history.fun) <= 0).all()
    assert result.success and result.fun == pytest.approx(7)


def test_steps_do_not_depend_on_chunks_and_obey_the_limits():
    unchunked = sd.minimize(ROSENBROCK, [-1.2, 1], method="lm")
    stepped = sd.minimize(ROSENBROCK, [-1.2, 1], method="lm", callback=lambda state: False)
    np.testing.assert_array_equal(unchunked.history.x, stepped.history.x)
    truncated = sd.minimize(ROSENBROCK, [-1.2, 1], method="lm", max_iter=3)
    assert (truncated.status, truncated.nit, truncated.success) == ("max_iter", 3, False)
    exact = sd.minimize(ROSENBROCK, [-1.2, 1], method="lm", tol=0, max_iter=60)
    assert (exact.status, exact.nit, exact.success) == ("finished", 60, True)
    assert sd.minimize(ROSENBROCK, [-1.2, 1], method="lm", stop="cost", tol=1e-3).status == "stopped"


def test_lm_escapes_a_local_maximum():
    result = sd.minimize("(a - 0.1*a^2)^2 + (a^2 - 4)^2", [0.0], method="lm")
    assert result.success and abs(result.x[0]) > 1.8


@pytest.mark.slow
@pytest.mark.parametrize("factor", ["1", "1e-12", "1e12"])
def test_more_garbow_hillstrom(shared_data, factor):
    for case in json.loads((shared_data / "mgh.json").read_text()):
        cost = f"{factor}*({' + '.join(f'({residual})^2' for residual in case['residuals'])})"
        result = sd.minimize(cost, case["start"], wrt=case["variables"], method="lm")
        minima = np.array([case["f_star"], *case["local_minima"]])
        assert result.success, case["name"]
        assert np.isclose(result.fun / float(factor), minima, rtol=1e-5, atol=1e-18).any(), case["name"]


def test_underdetermined_problem_gives_the_minimum_norm_solution():
    rng = np.random.default_rng(0)
    features, target = rng.normal(size=(5, 9)), rng.normal(size=5)
    result = sd.minimize(RIDGE, data={"X": features, "y": target, "lam": 0.0}, wrt="w")
    assert result.success
    np.testing.assert_allclose(result.x, np.linalg.pinv(features) @ target)


@pytest.mark.parametrize("decades", [0, 3, 6, 9])
@pytest.mark.parametrize("bounds", [None, {"w": (-0.5, None)}])
def test_wide_problems_are_as_accurate_as_their_condition_allows(decades, bounds):
    rng = np.random.default_rng(decades)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 40)))[0] for rows in (90, 40))
    features, expected = left * np.logspace(0, -decades, 40) @ right, rng.uniform(size=40)
    result = sd.minimize(
        RIDGE, data={"X": features, "y": features @ expected, "lam": 0.0}, wrt="w", bounds=bounds
    )
    assert result.success
    np.testing.assert_allclose(result.x, expected, atol=10.0 ** (decades - 13))


@pytest.mark.parametrize("last_column", [[0.3, -1, 2, 5], [1, 1, 1, 1]], ids=["regular", "singular"])
def test_a_direct_solve_is_one_step(last_column):
    data = {"X": np.column_stack([np.ones(4), np.arange(4), last_column]), "y": [1, 0, 2, 7.1], "lam": 0.0}
    result = sd.minimize(RIDGE, data=data, wrt="w", max_iter=1)
    assert result.success and result.history.k.tolist() == [0, 1]
    np.testing.assert_allclose(result.x, np.linalg.lstsq(data["X"], data["y"])[0])
