"""Poles, cancellation, minima at infinity and weak negative curvature never end as a success."""

import numpy as np
import pytest
from scipy import stats

import symdescent as sd

NEGATIVE_BINOMIAL = (
    "-sum(loggamma(z + r) - loggamma(r) - loggamma(z + 1) + r*log(r/(r + m)) + z*log(m/(r + m)))"
)


@pytest.mark.parametrize(
    ("cost", "start"),
    [
        ("1/(x - 1)", [0]),
        ("tan(x)", [0]),
        ("1/(x*y - 1)", [0.3, 0.2]),
        ("-1/(x^2 + y^2)", [1, 2]),
        ("log(x - 1)", [3]),
    ],
)
def test_falling_singularity_is_unbounded(cost, start):
    result = sd.minimize(cost, start)
    assert result.status == "unbounded" and "singularity" in result.message


@pytest.mark.parametrize("method", ["newton", "lbfgs"])
def test_line_search_does_not_cross_data_dependent_pole(method):
    rng = np.random.default_rng(0)
    for _ in range(10):
        c = rng.uniform(0.5, 3, 4)
        start = {"w": c + 10 ** rng.uniform(-1, 2, 4)}
        result = sd.minimize("sum(w^2 + 1/(w - c))", start, data={"c": c}, method=method)
        assert result.success and (result.history.x > c).all()
        assert result.x == pytest.approx([np.roots([2, -4 * k, 2 * k * k, -1]).real.max() for k in c])


def test_minimum_on_bound_is_accepted_where_derivative_is_a_limit():
    result = sd.minimize("x + 1/(1 + 1/x)", [0.3], bounds={"x": (0, 1)})
    assert result.success and result.x == [0]


def test_underdispersed_negative_binomial_ends_at_poisson_limit():
    for seed in 3, 6:
        z = np.random.default_rng(seed).poisson(5, 100)
        result = sd.mle(NEGATIVE_BINOMIAL, {"z": z})
        assert z.var() < z.mean() and result.status == "unbounded"
        assert result.fun == pytest.approx(-stats.poisson.logpmf(z, z.mean()).sum(), abs=1e-3)


def test_fit_that_improves_as_offset_diverges_is_unbounded():
    t = np.linspace(0, 5, 40)
    y = 3 * np.exp(-0.7 * t) + 0.5 + np.random.default_rng(0).normal(0, 0.1, 40)
    assert sd.fit("log(y - c) = a - b*t", {"t": t, "y": y}).status == "unbounded"


@pytest.mark.parametrize(("e", "status"), [(0, "unbounded"), (1e-4, "converged")])
def test_nonsmooth_valley_is_profiled(e, status):
    assert sd.minimize("1 + (x*y - 1)^2 + abs(x - e)", {"x": 1, "y": 2}, data={"e": e}).status == status


def test_weak_negative_curvature_is_found_among_many_parameters():
    cost = "sum((w[j + 1] - w[j])^2, (j, 0, d - 2)) + sum(w^4 - c*w^2)"
    assert sd.minimize(cost, {"w": np.zeros(3000)}, data={"c": 1e-4}).fun == pytest.approx(-7.5e-6)
