"""A failed first-order run reports its cause and a hint."""

import re

import numpy as np
import pytest

import symdescent as sd

PARABOLA = "(3*t - 6)^2"
RSS = sd.Cost("sum((X @ w - y)^2)", wrt="w")


@pytest.mark.parametrize(
    "options", [{}, {"stop": "gradient"}, {"stop": "cost"}, {"stop": "step"}, {"tol": 0, "max_iter": 25}]
)
def test_two_cycle_is_oscillating_under_every_stopping_rule(options):
    result = sd.minimize(PARABOLA, [0], method=sd.GD(1 / 9), **options)
    assert (result.status, result.success) == ("oscillating", False)
    assert "largest stable rate is 0.111111" in result.message


@pytest.mark.parametrize("options", [{}, {"max_iter": 10}, {"tol": 0, "max_iter": 10}])
def test_divergence_returns_best_iterate(options):
    result = sd.minimize(PARABOLA, [0], method=sd.GD(0.12), **options)
    assert (result.status, result.x[0], result.fun) == ("diverged", 0, 36)


def test_overflowing_squared_step_is_not_a_cycle():
    assert sd.minimize("x^2", [1], method=sd.GD(2)).status == "diverged"


@pytest.mark.parametrize("d", [3, 210])
@pytest.mark.parametrize("method", [sd.GD, sd.Momentum, sd.Nesterov])
def test_reported_stable_rate_is_stability_limit(method, d):
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(4 * d, d)), "y": rng.normal(size=4 * d)}
    message = sd.minimize(RSS, data=data, method=method(10)).message
    limit = float(re.search(r"On this quadratic the largest stable rate is (\S+):", message)[1])
    assert sd.minimize(RSS, data=data, method=method(0.98 * limit)).success
    assert sd.minimize(RSS, data=data, method=method(1.02 * limit)).status == "diverged"


@pytest.mark.parametrize(
    ("cost", "start", "rate", "status"),
    [
        ("x - log(x)", 5, 10, "left_domain"),
        ("x - log(x)", 2, 4, "left_domain"),  # lands on 0, where the cost is infinite
        ("cosh(x)", 10, 1, "diverged"),  # overflows in one step
        ("x^4 - x^2", 3, 1, "diverged"),  # ends in inf - inf
        ("(x - 0.3)^2 + abs(x)", 1, 0.1, "oscillating"),
        ("x^2", 1, 1e-9, "max_iter"),
    ],
)
def test_failure_status_names_cause(cost, start, rate, status):
    result = sd.minimize(cost, [start], method=sd.GD(rate))
    assert (result.status, result.success) == (status, False)
    assert np.isfinite(result.fun)
    assert "On this quadratic" not in result.message


@pytest.mark.parametrize("method", ["gd", sd.GD(0.1), sd.Adam(0.1)])
@pytest.mark.parametrize(("cost", "start"), [("x", 0), ("exp(x)", 0), ("-x^2", 1), ("x^3", 0), ("x^3", 1)])
def test_cost_without_minimum_never_converges(cost, start, method):
    result = sd.minimize(cost, [start], method=method)
    assert not result.success
    assert result.status in ("unbounded", "saddle", "stalled", "max_iter")


def test_transient_cost_increase_is_not_failure():
    for steps in range(1, 60):
        assert sd.minimize("x^2", [1], method=sd.Momentum(0.05), max_iter=steps, tol=0).status == "finished"
        assert sd.minimize("x^2", [1e-4], method=sd.Adam(0.1), max_iter=steps, tol=0).status == "finished"


def test_start_at_minimum_takes_no_step():
    result = sd.minimize(PARABOLA, [2], method="adam")
    assert (result.status, result.nit) == ("converged", 0)
