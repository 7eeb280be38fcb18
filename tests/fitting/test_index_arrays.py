"""A column of integers as a subscript: one parameter for each level."""

import numpy as np
import pytest
from scipy.optimize import curve_fit

import symdescent as sd

rng = np.random.default_rng(0)
x, g = np.linspace(0, 5, 30), np.tile([0, 1, 2], 10)
y = np.array([1.0, 2.0, 4.0])[g] + 0.5 * x + rng.normal(0, 0.1, 30)
DATA, DESIGN = {"x": x, "y": y, "g": g}, np.column_stack([np.eye(3)[g], x])
SOLUTION, (RSS,), *_ = np.linalg.lstsq(DESIGN, y)
ERRORS = np.sqrt(np.diag(np.linalg.inv(DESIGN.T @ DESIGN)))


def test_subscripted_fit_matches_indicator_columns():
    result = sd.fit("y = a[g] + b*x", DATA)
    np.testing.assert_allclose(result.x, SOLUTION, rtol=1e-12)
    np.testing.assert_allclose(
        result.covariance_factor.standard_errors, ERRORS * np.sqrt(RSS / 26), rtol=1e-10
    )
    assert result.predict({"g": [1], "x": [2]}) == pytest.approx(SOLUTION[1] + 2 * SOLUTION[3])
    assert "g" in result.columns


def test_subscripted_fit_writes_a_report(tmp_path):
    assert "Curve fit" in sd.fit("y = a[g] + b*x", DATA).report(tmp_path / "fit.html").read_text("utf-8")


def test_mle_takes_levels_that_count_from_1():
    result = sd.mle("sum((y - a[g - 1] - b*x)^2/2)", DATA | {"g": g + 1})
    np.testing.assert_allclose(
        [result.x, result.covariance_factor.standard_errors], [SOLUTION, ERRORS], rtol=1e-10
    )


def test_subscript_may_be_a_column_or_a_scalar():
    cost = sd.Cost("sum((y - a[g])^2)", wrt="a")
    kernels = [cost.compile({"y": y, "g": levels}, {"a": np.zeros(3)}) for levels in (g, 2)]
    expected = [sum((y - 3 * g) ** 2), sum((y - 6) ** 2)]
    assert [kernel.value([0, 3, 6]) for kernel in kernels] == pytest.approx(expected)


def test_start_search_finds_one_rate_per_level_in_any_units():
    def evaluate_curve(t, a, *b):
        return a * np.exp(-np.array(b)[g] * t)

    decay = evaluate_curve(x, 3, 0.3, 1, 2) + rng.normal(0, 0.02, 30)
    result = sd.fit("y = a*exp(-b[g]*x)", {"x": 1e6 * x, "y": decay, "g": g})
    np.testing.assert_allclose(
        result.x * [1, 1e6, 1e6, 1e6], curve_fit(evaluate_curve, x, decay, [3, 0.3, 1, 2])[0], 1e-5
    )


@pytest.mark.parametrize(("levels", "message"), [(g - 1, "is out of bounds"), (g / 2, "row 1 holds 0.5")])
def test_invalid_levels_are_rejected(levels, message):
    with pytest.raises(sd.Error, match=message):
        sd.fit("y = a[g] + b*x", DATA | {"g": levels})


def test_lookup_table_longer_than_the_data_does_not_set_the_row_count():
    table = np.linspace(1, 2, 100)
    data = {"t": table, "g": 45 * g, "y": y}
    regressor = table[45 * g]
    coefficient = regressor @ y / (regressor @ regressor)
    result = sd.fit("y = a*t[g]", data, sigma=np.ones(30))
    np.testing.assert_allclose(result.residuals, y - coefficient * regressor)
    assert sd.mle("sum((y - a*t[g])^2/2)", data).dof == result.dof == 29
