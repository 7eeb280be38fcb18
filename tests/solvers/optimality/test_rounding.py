"""`error_estimate` covers the true error of a solution, and is not far above it."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest

import symdescent as sd


def test_estimate_follows_the_error_of_an_early_stop():
    result = sd.minimize("exp(x) - 2*x", [0], method=sd.GD(0.1), tol=1e-4)
    error = abs(result.x[0] - math.log(2))
    assert result.success and error > 1e-9
    assert result.error_estimate["x"] == pytest.approx(error, rel=0.01)


def test_estimate_of_a_root_is_near_machine_precision_and_survives_pickling():
    result = pickle.loads(pickle.dumps(sd.root("x^2 = 2", [1])))
    assert abs(result.x[0] - math.sqrt(2)) <= result.error_estimate["x"] < 1e-14


@pytest.mark.parametrize("offset", [0, 1e4, 1e9])
def test_estimate_covers_the_error_of_a_line_against_rational_arithmetic(offset):
    rng = np.random.default_rng(0)
    t, y = offset + rng.uniform(0, 10, 20), rng.normal(size=20)
    result = sd.minimize("sum((y - a*t - b)^2)", data={"t": t, "y": y}, wrt="a, b")
    t, y = (np.array(list(map(Fraction, column))) for column in (t, y))
    centered = t - t.sum() / 20
    slope = centered @ y / (centered @ centered)
    assert abs(Fraction(result.x[0]) - slope) <= result.error_estimate["a"] < 1e-14 * (1 + offset)


def test_estimate_marks_undetermined_bounded_and_failed_parameters():
    result = sd.minimize("(a*b - 2)^2 + (c - 1)^2 + d", [1, 1, 0, 1], bounds={"d": (0, None)})
    expected = {"a": math.inf, "b": math.inf, "c": pytest.approx(0, abs=1e-14), "d": 0}
    assert result.error_estimate == expected
    assert math.isnan(sd.minimize("x", [0]).error_estimate["x"])
