"""The optimality check reports converged at a minimum, and nowhere else."""

import numpy as np
import pytest
import sympy as sp

import symdescent as sd
from symdescent.api.problem_builder import build_problem
from symdescent.solvers.general_check import check_optimality

SMOOTH_METHODS = ["auto", "newton", "lbfgs", sd.Newton(hessian_free=True)]
LOGISTIC = "sum(log(1 + exp(X@w)) - y*(X@w))"


def get_status_at(cost, x, **keywords):
    return check_optimality(build_problem(sd.Cost(cost), x, **keywords), np.array(x, dtype=float)).status


@pytest.mark.parametrize("method", SMOOTH_METHODS, ids=str)
@pytest.mark.parametrize(
    ("cost", "start"),
    [("x", [0]), ("c + exp(x)", [0]), ("-x^2", [0]), ("-x^2", [1]), ("c + x^3", [0]), ("c + x^3", [1])],
)
def test_cost_without_minimum_is_unbounded(cost, start, method):
    for constant in (0, 1):
        result = sd.minimize(cost, start, wrt="x", data={"c": constant}, method=method)
        assert (result.status, result.success) == ("unbounded", False)


@pytest.mark.parametrize("method", SMOOTH_METHODS, ids=str)
def test_separable_data_are_unbounded_and_collinear_data_converge(method):
    rng = np.random.default_rng(0)
    X, labels = rng.normal(size=(60, 3)), rng.integers(0, 2, 60)
    labels[:5] = 1
    quasi_separable = np.c_[X, np.arange(60) < 5]  # its last column separates five rows, and no others

    def fit_logistic(X, y):
        return sd.minimize(LOGISTIC, wrt="w", data={"X": X, "y": y}, method=method)

    assert fit_logistic(X, X @ [1, 2, -1] > 0).status == "unbounded"
    assert fit_logistic(quasi_separable, labels).status == "unbounded"
    assert (
        fit_logistic(quasi_separable @ np.linalg.qr(rng.normal(size=(4, 4)))[0], labels).status == "unbounded"
    )
    collinear = fit_logistic(np.c_[X, X[:, 0] + X[:, 1], np.zeros(60)], labels)
    assert collinear.success
    assert collinear.fun == pytest.approx(fit_logistic(X, labels).fun, rel=1e-13)
    assert abs(collinear.x).max() < 10


@pytest.mark.parametrize("method", SMOOTH_METHODS, ids=str)
@pytest.mark.parametrize(
    ("cost", "start", "expected"),
    [("x^4", [3], 0), ("max(0, 1 - x)^2", [-2], 0), ("max(0, 1 - x)^2", [5], 0), ("(x*y - 1)^2", [0, 0], 0)],
)
def test_degenerate_minimum_converges(cost, start, expected, method):
    result = sd.minimize(cost, start, method=method)
    assert result.status == "converged"
    assert result.fun == pytest.approx(expected, abs=1e-28)


@pytest.mark.parametrize(
    ("cost", "x", "status"),
    [
        ("(x^2 - 1)^2 + y^2", [0, 0], "saddle"),
        ("(x^2 - 1)^2 + y^2", [1, 1e-3], "stalled"),
        ("(y - x^2)*(y - 2*x^2)", [0, 0], "saddle"),  # Peano's surface increases along every line
        ("x*y*z", [0, 0, 0], "saddle"),
        ("1 + exp(x) + (y - 1)^2", [-100, 1], "unbounded"),
        ("1 + exp(x) + (y - 1)^2", [-1000, 1], "unbounded"),
        ("(x*y - 1)^2 + x^2", [1e-6, 1e6], "stalled"),
        ("1e20 + (x - 5)^2", [0], "stalled"),
        ("-exp(-(x - 100)^2)", [0], "stalled"),
        ("log(x)", [1e-30], "stalled"),
        ("abs(x - 1) + 3*abs(x + y)", [2, -2], "stalled"),  # it increases along both axes
        ("abs(x - 1) + 3*abs(x + y)", [1, -1], "converged"),
    ],
)
def test_point_classification(cost, x, status):
    assert get_status_at(cost, x) == status


def test_active_bound_makes_nonstationary_point_or_saddle_a_minimum():
    assert get_status_at("x*y*z", [0, 0, 0], bounds=dict.fromkeys("xyz", (0, None))) == "converged"
    assert get_status_at("x", [-1], bounds={"x": (-1, 1)}) == "converged"
    assert get_status_at("x", [1], bounds={"x": (-1, 1)}) == "stalled"


@pytest.mark.parametrize("scale", [1e-100, 1e-12, 1, 1e12, 1e100])
@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_check_is_scale_invariant(scale, unit):
    cost = sd.Cost("s*((1 - a/u)^2 + 100*(b - (a/u)^2)^2)", wrt="a, b")
    data = {"s": scale, "u": unit}
    for method in ("newton", "lbfgs"):
        result = sd.minimize(cost, [-1.2 * unit, 1], data=data, method=method)
        assert result.success
        assert result.x == pytest.approx([unit, 1], rel=1e-7, abs=0)
    assert not sd.minimize(cost, [1.001 * unit, 1.002], data=data, max_iter=0).success


def test_large_problem_is_checked_without_dense_hessian():
    cost = sd.Cost("sum(c*(x^2 - 1)^2)", wrt="x")
    data, x = {"c": np.logspace(-3, 3, 1500)}, np.ones(1500)
    assert check_optimality(build_problem(cost, {"x": x}, data), x).status == "converged"
    for value, status in ((0.0, "saddle"), (1.001, "stalled")):
        x[700] = value
        assert check_optimality(build_problem(cost, {"x": x}, data), x).status == status


@pytest.mark.parametrize("stop", [None, "gradient", "cost", "step"])
def test_learning_rate_at_stability_limit_oscillates(stop):
    result = sd.minimize("(3*theta - 6)^2", [0], method=sd.GD(1 / 9), stop=stop, tol=stop and 1e-6)
    assert (result.status, result.success) == ("oscillating", False)


def make_saturation_data(seed):
    x = np.linspace(1, 5, 30)
    return {"x": x, "y": (2 * x + 1) / (x + 3) + 0.01 * np.random.default_rng(seed).normal(size=30)}


@pytest.mark.parametrize("method", ["auto", "newton"])
def test_scale_invariant_ratio_converges(method):
    cost = sd.Cost("sum((y - (a*x + b)/(c*x + d))^2)", list("abcd"))
    for seed in range(12):
        start = np.random.default_rng(seed).uniform(0.5, 3, 4)
        free = sd.minimize(cost, start, data=make_saturation_data(seed), method=method)
        fixed = sd.minimize(cost, start[:3], data=make_saturation_data(seed), fixed={"d": 3.0})
        assert (free.status, free.fun) == ("converged", pytest.approx(fixed.fun, rel=1e-9))


def test_exponential_converges_at_zero_amplitude_and_diverges_towards_a_line():
    cost, data = sd.Cost("sum((y - c - a*exp(-b*x))^2)", list("abc")), make_saturation_data(0)
    constant = sd.minimize(cost, [1, 0], data=data, fixed={"a": 0})
    assert (constant.status, constant.params["c"]) == ("converged", pytest.approx(data["y"].mean()))
    # A positive amplitude gives the wrong sign of curvature, so the best fit is the limit: a line.
    assert sd.minimize(cost, [0, 1, 0], data=data, bounds={"a": (0, None)}).status == "unbounded"


def test_half_infinite_valley_of_minima_is_not_an_asymptote():
    assert sd.minimize("(x^2 - y^2 - 1)^2", [1000, 999]).status == "converged"


@pytest.mark.parametrize(
    ("cost", "start", "expected"),
    [("x + 1/x", 5, 1), ("x + 1/x", 1000, 1), ("x + 1/(x - 1)", 30, 2), ("sin(x)", 0, -np.pi / 2)],
)
def test_long_step_does_not_skip_nearest_minimum(cost, start, expected):
    result = sd.minimize(cost, [start])
    assert (result.status, result.x[0]) == ("converged", pytest.approx(expected))


def test_quadratic_takes_one_newton_step_in_any_notation():
    result = sd.minimize("x^2 + 3*y^2 + x*y", [1, 2])
    assert (result.nit, result.x.tolist()) == (1, [0, 0])
    rng = np.random.default_rng(0)
    factor, b = rng.normal(size=(150, 200)), rng.normal(size=150)
    data = {"A": factor @ factor.T, "b": b}
    result = sd.minimize("x.T@A@x/2 - b.T@x", data=data, wrt="x")
    assert result.success
    assert result.history.x[1] == pytest.approx(np.linalg.solve(data["A"], b), abs=1e-11)


def test_amplitude_within_roundoff_of_zero_converges():
    data = {"x": np.linspace(0, 5, 20), "y": np.full(20, 2.1)}
    for start in ([1, 1, 0], [3, 0.3, 1], [0.1, 2, 5]):
        result = sd.minimize("sum((y - c - a*exp(-b*x))^2)", start, data=data, wrt=list("abc"))
        assert (result.status, result.fun) == ("converged", pytest.approx(0, abs=1e-25))


def test_smallest_positive_float_is_neither_start_nor_minimum():
    p = sp.Symbol("p", positive=True)
    assert sd.minimize(p - sp.log(p), method="adam").x == pytest.approx([1])
    assert get_status_at(p - sp.log(p), [np.finfo(float).tiny]) == "stalled"


def test_undamped_newton_diverges_on_asymptotically_linear_cost():
    assert sd.root("tanh(x)", [1.5], safeguard=False).status == "diverged"
    assert sd.minimize("log(cosh(x))", [1.5], method=sd.Newton(safeguard=False)).status == "diverged"


def test_rejection_message_gives_projected_gradient_norm():
    problem = build_problem(sd.Cost("(x - 3)^2 + (y - 4)^2 + z"), [0, 0, 0], bounds={"z": (0, 1)})
    assert (
        "(norm 10)" in check_optimality(problem, np.zeros(3)).reason
    )  # ‖(-6, -8)‖; the bound on z is active
