"""Periodic models: frequencies beyond the mean Nyquist frequency, aliases, and starts on a side lobe."""

import numpy as np
import pytest

import symdescent as sd

WAVE = "y = A*sin(2*pi*t/P) + B*cos(2*pi*t/P) + c"


def fit_period(t, period, rng):
    y = 50 * np.sin(2 * np.pi * t / period + 1) + rng.normal(0, 5, len(t))
    return sd.fit(WAVE, {"t": t, "y": y}).params["P"]


@pytest.mark.parametrize("period", [5.83, 1.37])
def test_uneven_sampling_resolves_period_beyond_mean_nyquist(period):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        assert fit_period(rng.uniform(0, 400, 60), period, rng) == pytest.approx(period, rel=1e-3)


@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_lowest_of_equal_aliases_is_preferred(jitter):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        t = rng.choice(200, 60, replace=False) + rng.normal(0, jitter, 60)
        assert fit_period(t, 1 / (1 + 1 / 2.3), rng) == pytest.approx(2.3, rel=1e-3)


def test_long_series_resolves_more_cycles_than_the_search_has_rows():
    assert fit_period(np.arange(30_000.0), 3.7, np.random.default_rng(0)) == pytest.approx(3.7, rel=1e-6)


def test_start_on_side_lobe_is_followed_by_search():
    x = np.arange(0, 40, 0.25)
    result = sd.fit("y = sin(w*x)", {"x": x, "y": np.sin(2.2 * x)}, {"w": 1.9})
    assert result.x == pytest.approx([2.2]) and "hardly better than a constant" in result.message
    data = {"x": np.tile(x, 2), "y": np.sin(np.r_[1.91 * x, 2.2 * x]), "g": np.repeat([0, 1], len(x))}
    assert sd.fit("y = sin(w*x)", data, {"w": 1.9}, by="g").params["w"] == pytest.approx([1.91, 2.2])
