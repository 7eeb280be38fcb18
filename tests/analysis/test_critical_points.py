from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy as sp
from derivation_evaluator import DerivationEvaluator
from models import MODELS, generate_values, lam

import symdescent as sd
from symdescent.reporting.latex_document import render_fragment


def list_points_with_kinds(cost):
    return [
        (*critical_point.point.values(), critical_point.kind)
        for critical_point in sd.Cost(cost).critical_points()
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(1 - x)^2 + 100*(y - x^2)^2", [(1, 1, "minimum")]),
        ("(x^2 - 1)^2 + y^2", [(-1, 0, "minimum"), (0, 0, "saddle"), (1, 0, "minimum")]),
        ("x*exp(-x^2 - y^2)", [(-sp.sqrt(2) / 2, 0, "minimum"), (sp.sqrt(2) / 2, 0, "maximum")]),
        ("x^4*(x - 7)^3", [(0, "maximum"), (4, "minimum"), (7, "saddle")]),
        ("x^4 + y^4", [(0, 0, "minimum")]),
        ("x^3 - 3*x*y^2", [(0, 0, "undecided")]),
        ("x*log(x)", [(sp.exp(-1), "minimum")]),
        ("(x - 3)^2 + abs(x)", [(sp.Rational(5, 2), "minimum")]),
        ("abs(x)^3", [(0, "minimum")]),
        ("exp(x)", []),
    ],
)
def test_points_are_found_and_classified(text, expected):
    assert list_points_with_kinds(text) == expected


def test_roots_without_radical_form_are_listed():
    cost = sd.Cost("(x^2 + y - 11)^2 + (x + y^2 - 7)^2")
    critical_points, kernel = cost.critical_points(), cost.compile()
    assert critical_points.complete
    assert (
        sorted(critical_point.kind for critical_point in critical_points)
        == ["maximum"] + ["minimum"] * 4 + ["saddle"] * 4
    )
    for critical_point in critical_points:
        assert kernel.gradient([float(value) for value in critical_point.point.values()]) == pytest.approx(
            0, abs=1e-11
        )


def test_periodic_cost_gives_families():
    assert str(sd.Cost("sin(x)").critical_points()) == "minimum at x = 2πk + 3π/2\nmaximum at x = 2πk + π/2"


def test_declared_sign_excludes_points():
    x = sp.Symbol("x", positive=True)
    assert list_points_with_kinds(x + 1 / x) == [(1, "minimum")]


def test_simple_regression_matches_polyfit():
    (critical_point,) = sd.Cost("sum((y - a*x - b)^2)", "a, b").critical_points()
    data = {"x": [0, 1, 3], "y": [1, 2, 7]}
    coefficients = [
        sd.Cost(critical_point.point[name] + sp.Symbol("t"), "t").compile(data).value([0]) for name in "ab"
    ]
    assert critical_point.kind == "minimum"
    assert coefficients == pytest.approx(np.polyfit(data["x"], data["y"], 1))


def evaluate_by_substitution(expr, values):
    matrices = {symbol: sp.ImmutableMatrix(values[symbol.name]) for symbol in expr.atoms(sp.MatrixSymbol)}
    numbers = {symbol: sp.sympify(values[symbol.name]) for symbol in expr.atoms(sp.Symbol)}
    value = expr.xreplace(matrices | numbers).doit()
    return np.array(value.as_explicit() if value.is_Matrix else value.evalf(), dtype=float).ravel()


@pytest.mark.parametrize("notation", ["index", "matrix"])
@pytest.mark.parametrize(("name", "penalty"), [("rss", 0), ("ridge", 0.3)])
def test_normal_equation_matches_numpy(name, penalty, notation):
    (critical_point,) = MODELS[name].build_cost(notation).critical_points()
    values = generate_values() | {"n": 5, "d": 3}
    X = values["X"]
    expected = np.linalg.solve(X.T @ X + penalty * np.eye(3), X.T @ values["y"])
    assert (critical_point.kind, critical_point.conditions) == ("minimum", [lam >= 0] if penalty else [])
    assert evaluate_by_substitution(critical_point.point["w"], values) == pytest.approx(expected)
    left, right = (
        evaluate_by_substitution(side, values | {"w": expected}) for side in critical_point.equation.args
    )
    assert left == pytest.approx(right)


def test_normal_equation_with_intercept():
    (critical_point,) = sd.Cost("sum((X @ w + b - y)^2)", "w, b").critical_points()
    values = generate_values() | {"n": 5, "d": 3}
    expected = np.linalg.lstsq(np.c_[values["X"], np.ones(5)], values["y"])[0]
    assert np.concatenate(
        [evaluate_by_substitution(block, values) for block in critical_point.point.values()]
    ) == pytest.approx(expected)


def test_normal_equation_with_multiple_outputs():
    (critical_point,) = sd.Cost("norm(X @ W - Y)^2", "W").critical_points()
    values = generate_values() | {"n": 5, "d": 3, "k": 2}
    assert evaluate_by_substitution(critical_point.point["W"], values) == pytest.approx(
        np.linalg.lstsq(values["X"], values["Y"])[0].ravel()
    )


def test_normal_equation_in_index_notation():
    cost = sd.Cost("sum((t[0] + sum(t[j]*X[i, j], (j, 1, d)) - y[i])^2, (i, 1, n))", "t")
    values = generate_values() | {"n": 5, "d": 3}
    (left, right), design = cost.critical_points()[0].equation.args, np.c_[np.ones(5), values["X"]]
    evaluator = DerivationEvaluator(cost, values)
    solution = np.linalg.solve(
        evaluator.evaluate_matrix(left.args[0], {}), evaluator.evaluate_matrix(right, {}).ravel()
    )
    assert solution == pytest.approx(np.linalg.lstsq(design, values["y"])[0])


@pytest.mark.parametrize("cost", [MODELS["logistic"].build_cost("matrix"), sd.Cost("x^2 + sin(x)")])
def test_missing_closed_form_raises_error(cost):
    with pytest.raises(sd.Error, match="No closed form"):
        cost.critical_points()


def test_search_times_out_in_worker_thread():
    cost = sd.Cost("(x^7*y + y^5*z - 1)^4 + (z^7*x - y^3 + 2)^4 + (x*y*z + x^5 - 3)^4")
    with ThreadPoolExecutor(1) as pool, pytest.raises(sd.Error, match="within 0.2 seconds"):
        pool.submit(cost.critical_points, seconds=0.2).result()


def test_normal_equation_of_mean_cancels_row_count():
    assert "w = (XᵀX)⁻¹ Xᵀy" in str(sd.Cost("mean((X @ w - y)^2)", wrt="w").critical_points())
    with_intercept = sd.Cost("mean((X @ w + b - y)^2) + lambda*norm(w)^2", wrt="w, b").critical_points()
    assert "[XᵀX + λnI, Xᵀ𝟏; 𝟏ᵀX, n] [w; b] = [Xᵀy; 𝟏ᵀy]" in str(with_intercept)
    assert r"\mathbf{1}^{T} X & n" in render_fragment(with_intercept._build_document())
