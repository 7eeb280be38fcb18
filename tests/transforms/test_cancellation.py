"""Formulas whose terms cancel: the value and two derivatives, against mpmath on the formula as typed."""

import mpmath
import numpy as np
import pytest
import sympy as sp

import symdescent as sd
from symdescent.transforms.stability.series_guards import guard_cancellation_by_series

X = sp.Symbol("x")
MAGNITUDES = [1e-40, 1e-12, 1e-6, 1e-3, *np.geomspace(0.01, 5, 24)]
NEAR_ZERO = [sign * magnitude for magnitude in MAGNITUDES for sign in (1, -1)]
WITHIN_ONE = [x for x in NEAR_ZERO if abs(x) < 0.9]
LARGE = [0.3, 2, 7, 15.9, 16.1, 33, 100, 1e4, 1e8, 1e15, 1e40]


def make_slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def compute_reference_derivatives(text, x, data):
    function = sp.lambdify(X, sp.sympify(text, rational=True).subs(data), "mpmath")
    with mpmath.workdps(500):
        step = mpmath.mpf(abs(x) or 1) * mpmath.mpf(10) ** -60
        below, center, above = (function(x + (k + mpmath.mpf(0.5)) * step) for k in (-1, 0, 1))
        return [
            float(center),
            float((above - below) / (2 * step)),
            float((above - 2 * center + below) / step**2),
        ]


@pytest.mark.parametrize(
    "text, points",
    [
        ("x - sin(x)", NEAR_ZERO),
        ("coth(x) - 1/x", [0, *NEAR_ZERO]),
        ("exp(x) - 1 - x", [-50, *NEAR_ZERO]),
        ("(coth(x) - 1/x)/x", [0, *NEAR_ZERO]),
        make_slow_case("c/x*(t - (1 - exp(-x*t))/x)", [0, *NEAR_ZERO]),
        make_slow_case("(x - sin(x))/(x - tan(x))", [0, *WITHIN_ONE]),
        ("loggamma(t + x) - loggamma(x)", LARGE),
        make_slow_case("x*log(x/(x + t))", LARGE),
        make_slow_case("sqrt(x^2 + t) - x", [-10, -1, *LARGE]),
        make_slow_case("(1 + t/x)^x", LARGE),
        make_slow_case("c*t/x - c/x^2 + c*exp(-x*t)/x^2", [0, *NEAR_ZERO]),
        make_slow_case("log(1 + x) - x", WITHIN_ONE),
        make_slow_case("(sqrt(1 + x) - 1)/x", [0, *WITHIN_ONE]),
        make_slow_case("3*(sin(t*x) - t*x*cos(t*x))/(t*x)^3", [0, *NEAR_ZERO]),
        make_slow_case("1/x - 1/(exp(x) - 1)", [0, *NEAR_ZERO]),
        make_slow_case("1/sin(x)^2 - 1/x^2", [0, *NEAR_ZERO]),
        make_slow_case("cos(x) - 1 + x^2/2", NEAR_ZERO),
        make_slow_case("atan(x) - asinh(x)", NEAR_ZERO),
        make_slow_case("erf(x) - 2*x/sqrt(pi)", NEAR_ZERO),
        make_slow_case("2*coth(2*x) - coth(x)", [0, *NEAR_ZERO]),
        make_slow_case("(2*c + 1)/(2*c)*coth((2*c + 1)*x/(2*c)) - coth(x/(2*c))/(2*c)", [0, *NEAR_ZERO]),
        make_slow_case("(exp(-x*t) - exp(-c*t))/(c - x)", [7 + x for x in NEAR_ZERO]),
        make_slow_case("(exp(-t*x) - exp(-c*x))/x", [0, *NEAR_ZERO]),
        make_slow_case("((1 + x)^c - 1)/x", [0, -3, *WITHIN_ONE]),
        make_slow_case("x - 1 - log(x)", [1 + x for x in WITHIN_ONE if abs(x) > 1e-15]),
        make_slow_case("exp(x - t) - 1 - x + t", [3 + x for x in NEAR_ZERO if abs(x) > 1e-15]),
        make_slow_case("loggamma((x + 1)/2) - loggamma(x/2)", LARGE),
        make_slow_case("log(gamma(x + t)/gamma(x))", LARGE),
        make_slow_case("polygamma(0, x + t) - polygamma(0, x)", LARGE),
        make_slow_case("log(x + 1) - log(x)", LARGE),
        make_slow_case("x*log(x) - (x + t)*log(x + c)", LARGE),
        make_slow_case("sqrt(x + 1) - sqrt(x)", LARGE),
        make_slow_case("(1 + x*t)^(-1/x)", [0, *(x for x in NEAR_ZERO if x > -0.3)]),
    ],
)
def test_value_and_derivatives_match_mpmath(text, points):
    data = {
        name: value
        for name, value in {"t": 3, "c": 7}.items()
        if sp.Symbol(name) in sp.sympify(text).free_symbols
    }
    kernel = sd.Cost(text, wrt="x").compile(data)
    for x in points:
        expected = compute_reference_derivatives(text, x, data)
        actual = [kernel.value([x]), kernel.gradient([x])[0], kernel.hessian([x])[0, 0]]
        for order, rtol in enumerate((1e-12, 1e-11, 1e-9)):
            # Where a function tends to a constant, its derivatives have the round-off of that constant.
            limit_roundoff = 1e-14 * abs(expected[0]) / x**order if x > 100 else 0
            assert actual[order] == pytest.approx(
                expected[order], rel=rtol, abs=1e-55 * (x == 0) + limit_roundoff
            ), (x, order)


@pytest.mark.parametrize(
    "text", ["exp(x) - x", "y - a + a*exp(-k*t)", "exp(z) - y*z", "x - e*sin(x) - m", "sin(x) + cos(x) - y"]
)
def test_formula_without_cancellation_gets_no_branch(text):
    expr = sp.sympify(text)
    assert guard_cancellation_by_series(expr) == expr


def test_standard_error_is_right_where_the_model_cancels():
    t = np.linspace(0.1, 10, 50)
    y = 4.9 * t**2 + np.random.default_rng(2).normal(0, 0.1, 50)
    result = sd.fit("y = g/k*(t - (1 - exp(-k*t))/k)", {"t": t, "y": y})
    g, k = result.x
    jacobian = np.c_[t**2 / 2 - k * t**3 / 6, g * (k * t**4 / 12 - t**3 / 6)]  # from the Maclaurin series
    expected = np.sqrt(np.diag(np.linalg.inv(jacobian.T @ jacobian)) * result.rss / 48)
    assert result.success and [result.stderr["g"], result.stderr["k"]] == pytest.approx(expected, rel=1e-4)


def test_negative_binomial_likelihood_tends_to_poisson():
    from scipy import stats

    z = np.random.default_rng(3).poisson(5, 100)
    cost = "sum(loggamma(z + r) - loggamma(r) - loggamma(z + 1) + r*log(r/(r + m)) + z*log(m/(r + m)))"
    kernel = sd.Cost(cost, wrt="m, r").compile({"z": z})
    for r in (1e14, 1e30, 1e200):
        assert kernel.value([5, r]) == pytest.approx(stats.poisson.logpmf(z, 5).sum(), rel=1e-11)
    assert kernel.value([5, 20]) == pytest.approx(stats.nbinom.logpmf(z, 20, 0.8).sum(), rel=1e-13)


def test_beta_is_accurate_for_a_large_argument():
    assert sd.Cost("beta(x, 2)").compile().value([9e5]) == pytest.approx(1 / (9e5 * 900001), rel=1e-13, abs=0)
