"""`root` finds roots, and reports no false ones."""

import json
import math

import numpy as np
import pytest
import sympy as sp

import symdescent as sd


def test_iterates_match_newton_raphson_sequence():
    result = sd.root("x^2 = 2", 1)
    assert result.history.x[:4, 0] == pytest.approx([1, 3 / 2, 17 / 12, 577 / 408], rel=1e-15)
    assert result.x[0] == pytest.approx(math.sqrt(2), rel=4e-16)
    assert result.residuals.tolist() == [pytest.approx(0, abs=1e-15)]


@pytest.mark.parametrize(
    ("equation", "start", "expected"),
    [
        ("x^3 - 2*x + 2", 0, pytest.approx(-1.7692923542386314)),  # the undamped step cycles
        ("atan(x)", 3, pytest.approx(0)),  # the undamped step diverges
        ("tanh(x) - 0.5", 50, pytest.approx(math.atanh(0.5))),
        ("log(x)", 10, pytest.approx(1)),  # the undamped step leaves the domain
        ("x*exp(-x)", 2, pytest.approx(0)),  # it also tends to 0 at infinity
        ("x^3 - 3*x^2 + 3*x - 1", 2, pytest.approx(1, abs=1e-4)),
        ("x - 1e-30", 1, pytest.approx(1e-30, abs=0)),
    ],
)
def test_safeguards_reach_root(equation, start, expected):
    result = sd.root(equation, [start])
    assert (result.status, result.x[0]) == ("converged", expected)


def test_undamped_step_diverges_or_cycles():
    assert sd.root("atan(x)", [3], safeguard=False).status == "diverged"
    result = sd.root("x^3 - 2*x + 2", [0], safeguard=False)
    assert (result.status, result.history.x[:, 0].tolist()) == ("oscillating", [0, 1, 0])


@pytest.mark.parametrize(
    ("equations", "start"),
    [("x^2 + 4", [2]), ("exp(x)", [0]), ("1/(x - 1)", [3]), ("1e20*(x - 1)^2 + 1", [2]),
     (["x + y = 1", "x + y = 2"], [0, 0])],
)  # fmt: skip
def test_system_without_root_fails(equations, start):
    result = sd.root(equations, start)
    assert not result.success
    assert "no root" in result.message


def test_square_systems_of_more_garbow_and_hillstrom(shared_data):
    for problem in json.loads((shared_data / "mgh.json").read_text()):
        if problem["square_zero_root"] and len(problem["start"]) <= 4:
            for factor in (1, 10, 100):
                result = sd.root(
                    problem["residuals"], factor * np.array(problem["start"]), wrt=problem["variables"]
                )
                assert result.success
                assert result.fun < 1e-12


def test_array_and_scalar_unknowns():
    A, b = np.eye(3) + 0.1, np.array([1.0, 2.0, 3.0])
    result = sd.root(["A@x + x^3 = c*b", "sum(x) = 1"], {"x": np.zeros(3), "c": 1}, data={"A": A, "b": b})
    x, c = result.params["x"], result.params["c"]
    assert result.success
    assert [*(A @ x + x**3), x.sum()] == pytest.approx([*(c * b), 1], rel=1e-14)


def test_sympy_equations_bounds_and_verbose(capsys):
    x, y = sp.symbols("x y")
    result = sd.root([sp.Eq(x**2 + y**2, 25), x - y - 1], {x: 0, y: 0}, bounds={x: (None, 0)}, verbose=True)
    assert result.params == pytest.approx({"x": -3, "y": -4})
    assert "[2x, 2y]" in capsys.readouterr().out


def test_nonsquare_system_raises_error():
    with pytest.raises(sd.Error, match="has 1 equation and 2 unknowns"):
        sd.root("x + y", [1, 1])


def test_underflow_is_no_root_but_zero_piece_is():
    assert not sd.root("(abs(x) + 1)*exp(-x)", [2]).success
    assert sd.root("max(0, x)", [-1]).success


def test_pivoted_step_matches_numpy_with_and_without_callback():
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(11, 11)) * (1 - np.eye(11)), rng.normal(size=11)
    result, with_callback = (
        sd.root("A@x - b", {"x": np.ones(11)}, data={"A": A, "b": b}, callback=callback)
        for callback in (None, lambda _: False)
    )
    assert result.success
    assert result.history.x[1] == pytest.approx(np.linalg.solve(A, b), rel=1e-10)
    assert np.array_equal(result.history.x, with_callback.history.x)
