"""A mistaken model is rejected, and the advice after a failure applies to the call that failed."""

import numpy as np
import pytest

import symdescent as sd

DATA = {"time": [1.0, 2, 3, 4], "conc": [8.0, 4, 2, 1], "v": [5.0, 4, 3, 2], "date": [1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("model", "start", "message"),
    [
        ("dconc/dt = -k*conc", None, "not as a derivative"),
        ("dconc/dt = -k*conc", {"dconc": 1, "dt": 1, "k": 1}, "not as a derivative"),
        ("log(z) = a + b*time", None, r"left side log\(z\) reads no column"),
        ("1/u = a + b/conc", None, "reads no column"),
        ("v = V*con/(K + con)", None, "Did you mean conc"),
        ("v = a*time + b*cocn", None, "Did you mean conc"),
        ("v = a + b*tine", None, "Did you mean time for tine"),
    ],
)
def test_model_without_its_data_is_rejected(model, start, message):
    with pytest.raises(sd.Error, match=message):
        sd.fit(model, DATA, start)


def test_misspelled_column_in_likelihood_is_rejected():
    with pytest.raises(sd.Error, match="Did you mean conc"):
        sd.mle("sum(a*con - v*log(a*con))", DATA)


def test_legitimate_parameter_names_are_accepted():
    assert sd.fit("v = rate*conc", DATA).success
    assert sd.fit("v = tim*conc", DATA, {"tim": 1}).success


@pytest.mark.parametrize(("model", "start"), [("0 = x^2 + y^2 - q", None), ("q = x^2 + y^2", {"q": 1})])
def test_implicit_equation_is_accepted(model, start):
    assert sd.fit(model, {"x": [3, 0, -4], "y": [4, 5, 3]}, start).x == pytest.approx([25])


@pytest.mark.parametrize("offset", [0, -100])
def test_separable_data_are_not_told_to_check_the_sign(offset):
    data = {"x": [-2, -1, 1, 2], "y": [0, 0, 1, 1], "c": offset}
    result = sd.minimize("c + sum(log(1 + exp(a*x + b)) - y*(a*x + b))", data=data, wrt="a, b")
    assert result.status == "unbounded" and "penalty" in result.message and "sign" not in result.message


def test_cost_unbounded_below_is_told_to_check_the_sign():
    assert "sign of the cost" in sd.minimize("-x^2", [1]).message


def test_automatic_method_does_not_recommend_itself():
    rosenbrock = "(1 - a)^2 + 100*(b - a^2)^2"
    assert "auto" not in sd.minimize(rosenbrock, [-1.2, 1], max_iter=2).message
    assert "method='auto'" in sd.minimize(rosenbrock, [-1.2, 1], method="newton", max_iter=2).message
    data = {"y": np.arange(10.0) ** 2}
    assert "auto" not in sd.minimize("mean((y - m)^2)", data=data, wrt="m", batch_size=2, max_iter=3).message
