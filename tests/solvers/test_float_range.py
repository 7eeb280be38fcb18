"""Parameters and roots anywhere in the range of float64."""

import numpy as np
import pytest

import symdescent as sd

YEARS = np.arange(2015.0, 2023)
COUNTS = np.array([10, 13, 16, 21, 27, 34, 45, 57.0])


@pytest.mark.parametrize(
    "equation, values, solve",
    [
        ("x^2 = c", [6e-53, 1e-280, 1e200], np.sqrt),
        ("log10(x) = c", [-20, -290, 250], lambda c: 10.0**c),
        ("1/x = c", [1e40, 1e-40], lambda c: 1 / c),
        ("sqrt(x) = c", [1e-30], np.square),
    ],
)
def test_root_has_full_relative_accuracy(equation, values, solve):
    for c in values:
        result = sd.root(equation, {"x": 1}, data={"c": c})
        assert result.success and abs(result.x[0]) == pytest.approx(solve(c), rel=1e-12, abs=0)


def test_root_at_zero_is_exact_and_a_near_miss_fails():
    result = sd.root("x^2 = c", {"x": 1}, data={"c": 0.0})
    assert result.success and result.x[0] == 0
    assert not sd.root("x^2 = c", {"x": 1}, data={"c": -1e-60}).success


def test_equations_of_different_scales_all_hold():
    result = sd.root(["h*o = 1e-14", "h = o + a", "a*h = 1e-40"], {"a": 1, "h": 1, "o": 1})
    assert result.success and abs(result.x) == pytest.approx([1e-33, 1e-7, 1e-7], rel=1e-12, abs=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("y", [COUNTS, COUNTS[::-1], COUNTS[::-1] ** 1.2])
def test_exponential_over_calendar_years_matches_the_centered_fit(y):
    result, centered = (sd.fit("y = a*exp(b*x)", {"x": x, "y": y}) for x in (YEARS, YEARS - 2015))
    a, b = centered.x
    assert result.success and result.x == pytest.approx([a * np.exp(-2015 * b), b], rel=1e-7, abs=0)
    gradient = np.array([1 / a, -2015])  # of log(a) in the original coordinates
    assert result.stderr["a"] / result.x[0] == pytest.approx(
        np.sqrt(gradient @ centered.cov @ gradient), rel=1e-6
    )
    assert result.stderr["b"] == pytest.approx(centered.stderr["b"], rel=1e-6)


@pytest.mark.parametrize("unit", [1e-266, 1e219])
def test_linear_fit_is_invariant_to_the_unit_of_a_column(unit):
    result, expected = (sd.fit("y = a*x + b", {"x": x, "y": COUNTS}) for x in (YEARS * unit, YEARS))
    assert result.x * [unit, 1] == pytest.approx(expected.x, rel=1e-9)
    assert result.stderr["a"] * unit == pytest.approx(expected.stderr["a"], rel=1e-9)


@pytest.mark.parametrize("seed", [4, 5, 7])
def test_median_regression_on_timestamps_matches_the_centered_solve(seed):
    rng = np.random.default_rng(seed)
    t = 1.7e9 + np.sort(rng.uniform(0, 3600, 100))
    y = 3 * (t - 1.7e9) / 3600 + rng.standard_t(3, 100)
    result, centered = (
        sd.minimize("sum(abs(y - a*t - b))", data={"t": times, "y": y}, wrt="a, b")
        for times in (t, t - 1.7e9)
    )
    assert result.success and result.fun == pytest.approx(centered.fun, rel=1e-9)
    assert result.params["a"] == pytest.approx(centered.params["a"], rel=1e-7)


@pytest.mark.parametrize("x, y", [(YEARS, COUNTS**2), (YEARS, COUNTS[::-1] ** 2), (YEARS + 1.7e9, COUNTS)])
def test_optimum_outside_the_range_fails_and_suggests_centering(x, y):
    result = sd.fit("y = a*exp(b*x)", {"x": x, "y": y})
    assert not result.success and "Center the variable" in result.message


@pytest.mark.parametrize("unit", [1e-219, 1e266])
def test_likelihood_with_a_hessian_out_of_range_has_standard_errors(unit):
    result = sd.mle("sum(log(s) + x/s)", {"x": COUNTS * unit})
    assert result.success and result.x[0] / unit == pytest.approx(COUNTS.mean(), rel=1e-7)
    assert result.stderr["s"] / unit == pytest.approx(COUNTS.mean() / np.sqrt(len(COUNTS)), rel=1e-6)
