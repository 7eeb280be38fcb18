"""A result never reports figures from arrays that changed after the solve."""

import copy

import numpy as np
import pytest

import symdescent as sd
from symdescent.solvers.core.data_snapshot import MAX_COPIED_SIZE

QUARTIC = "sum(c*w^2) + sum(w^4) + w[0]/4"
LARGE_ROW_COUNT = 100_001


@pytest.mark.parametrize("sign", [-1.0, 1.0])
def test_is_global_uses_the_data_of_the_solve(sign):
    c = np.full(2, sign)
    result = sd.minimize(QUARTIC, {"w": [1.0, 1.0]}, data={"c": c})
    path = sd.path(f"{QUARTIC} + t*w[1]", {"t": [0, 0.1]}, {"w": [1.0, 1.0]}, data={"c": c})
    c *= -1
    assert [member.is_global for member in (copy.deepcopy(result), result, *path)] == [sign > 0] * 4


@pytest.mark.parametrize("shape", [(2 * MAX_COPIED_SIZE,), (MAX_COPIED_SIZE, 2)])
def test_is_global_detects_one_changed_entry_of_a_large_array(shape):
    weights = np.ones(shape)
    arguments = {"cost": "sum(c*(a - 2)^2) + a^4", "wrt": "a", "data": {"c": weights}}
    assert sd.minimize(**arguments).is_global
    weights.flat[3] = -1e6
    result = sd.minimize(**arguments)
    weights.flat[3] = 1
    assert result.success and not result.is_global


def test_plot_uses_the_data_of_the_solve():
    y = np.array([1.0, 2.0, 6.0])
    expected, result = (
        sd.minimize("sum((y - a)^2)", wrt="a", data={"y": column}) for column in (y.copy(), y)
    )
    y += 100
    np.testing.assert_array_equal(result.plot().lines[0].get_xydata(), expected.plot().lines[0].get_xydata())


def test_large_fit_rejects_figures_that_need_modified_data(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, LARGE_ROW_COUNT))
    result = sd.fit("y = a*x + b", {"x": x, "y": y})
    expected = str(sd.fit("y = a*x + b", {"x": x, "y": y}))
    y[[5, 6]] = y[[6, 5]]
    assert str(result) == expected
    assert result.predict({"x": [0]}) == pytest.approx([result.params["b"]])
    for compute in (
        lambda: result.residuals,
        lambda: result.confint(profile=True),
        lambda: sd.save_result(result, tmp_path / "fit"),
        result.plot,
    ):
        with pytest.raises(sd.Error, match="'y' was modified"):
            compute()


def test_group_is_refitted_with_the_original_arguments():
    fixed, data = {"b": 1.0}, {"x": [1, 2, 1, 2], "y": [3, 5, 4, 7]}
    result = sd.fit("y = a*x + b", data, by=["p", "p", "q", "q"], fixed=fixed)
    fixed["b"] = 50.0
    assert result["q"].params == pytest.approx({"a": 3, "b": 1})


@pytest.mark.parametrize("noise", [0.0, 0.1])
@pytest.mark.parametrize("penalty", ["", " + norm(w, 1)"])
def test_large_matrix_is_stored_until_one_entry_changes(noise, penalty):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(MAX_COPIED_SIZE, 3))
    data, cost = {"X": X, "y": X @ [1, 2, 3] + noise * rng.normal(size=len(X))}, f"norm(X @ w - y)^2{penalty}"
    result = sd.minimize(cost, sd.minimize(cost, wrt="w", data=data).params, data=data)
    assert copy.deepcopy(result).fun == result.fun
    X[1, 1] += 1
    with pytest.raises(sd.Error, match="'X' was modified"):
        copy.deepcopy(result)
