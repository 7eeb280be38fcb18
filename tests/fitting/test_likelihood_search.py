"""`mle` with no start or a poor one, against SciPy's estimates and the parameters that generated the data."""

import numpy as np
import pytest
from scipy import optimize, stats

import symdescent as sd

MEAN = "(b + A*exp(-(x - m)^2/(2*s^2)))"
PEAK = f"sum({MEAN} - k*log({MEAN}))"
MIXTURE = "-sum(log(p*exp(-(y - m1)^2/(2*s1^2))/s1 + (1 - p)*exp(-(y - m2)^2/(2*s2^2))/s2))"
WEIBULL = "-sum(log(c/s) + (c - 1)*log((x - m)/s) - ((x - m)/s)^c)"


def draw_spectrum(seed):
    x = np.arange(600.0, 720)
    return {"x": x, "k": np.random.default_rng(seed).poisson(5 + 40 * np.exp(-((x - 662) ** 2) / 32))}


@pytest.mark.parametrize("start", [None, {"s": 3}])
def test_peak_on_background_is_found(start):
    for seed in range(3):
        result = sd.mle(PEAK, draw_spectrum(seed), start)
        assert result.success and result.params == pytest.approx({"A": 40, "b": 5, "m": 662, "s": 4}, rel=0.2)
        assert result.params["m"] == pytest.approx(662, abs=1)


def test_start_on_background_is_followed_by_search():
    result = sd.mle(PEAK, draw_spectrum(0), {"A": 1, "b": 8, "m": 612, "s": 2})
    assert result.params["m"] == pytest.approx(662, abs=1) and "other starts were searched" in result.message
    assert "searched" not in sd.mle(PEAK, draw_spectrum(0), {"A": 30, "b": 8, "m": 660, "s": 2}).message


@pytest.mark.parametrize(("offset", "unit", "row_count"), [(0, 1, 200), (1e6, 1, 200), (-3, 1e-4, 6000)])
def test_mixture_is_found_at_any_offset(offset, unit, row_count):
    rng = np.random.default_rng(0)
    first, second = rng.normal(2, 0.2, row_count // 4), rng.normal(6, 0.4, 3 * row_count // 4)
    result = sd.mle(MIXTURE, {"y": offset + unit * np.r_[first, second]})
    means = (np.sort([result.params["m1"], result.params["m2"]]) - offset) / unit
    assert result.success and means == pytest.approx([first.mean(), second.mean()], abs=1e-4)


def test_interior_minimum_is_preferred_to_singular_threshold():
    x = 1000 + stats.weibull_min(2.2, scale=3).rvs(40, random_state=1)
    shape, location, scale = stats.weibull_min.fit(x, 2.2, loc=1000, scale=3)
    result = sd.mle(WEIBULL, {"x": x})
    assert result.params == pytest.approx({"c": shape, "m": location, "s": scale}, rel=1e-3)
    assert result.success and "interior minimum" in result.message and "smallest x" in result.message


def test_threshold_without_interior_minimum_names_the_singularity():
    result = sd.mle(WEIBULL, {"x": 5 + np.random.default_rng(0).weibull(0.6, 50)})
    assert not result.success and "singular where m reaches the smallest x" in result.message


def test_start_selects_the_smaller_of_two_significant_peaks():
    data = draw_spectrum(0)
    data["k"] += np.random.default_rng(1).poisson(32 * np.exp(-((data["x"] - 620) ** 2) / 32))
    assert sd.mle(PEAK, data, {"A": 30, "b": 8, "m": 621, "s": 4}).params["m"] == pytest.approx(620, abs=1)


@pytest.mark.slow
def test_nonsmooth_mixture_is_found():
    rng = np.random.default_rng(0)
    y = np.r_[rng.laplace(1000, 1, 100), rng.laplace(1012, 1, 200)]
    result = sd.mle("-sum(log(p*exp(-abs(y - a)) + (1 - p)*exp(-abs(y - b))))", {"y": y})
    assert sorted([result.params["a"], result.params["b"]]) == pytest.approx([1000, 1012], abs=0.3)


@pytest.mark.parametrize(("sign", "unit"), [(1, 1), (-1, 1e-12)])
def test_profile_interval_of_parameter_on_bound(sign, unit):
    bounds = {"s": (0, None) if sign > 0 else (None, 0)}
    result = sd.mle("s/u + b - k*log(s/u + b)", {"k": 2, "b": 3, "u": sign * unit}, bounds=bounds)
    limit = optimize.brentq(lambda s: s - 2 * np.log(1 + s / 3) - stats.chi2.ppf(0.9, 1) / 2, 0, 10)
    expected = sorted([0, sign * unit * limit])
    assert result.confint(0.9, profile=True)["s"] == pytest.approx(expected, rel=1e-6, abs=0)
