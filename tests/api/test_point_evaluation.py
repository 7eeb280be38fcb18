"""`evaluate_at`, derivatives by data, and row gradients."""

from fractions import Fraction

import numpy as np
import pytest
import sympy as sp

import symdescent as sd

RIDGE = sd.Cost("norm(X @ w - y)^2 + lambda*norm(w)^2", wrt="w")
DATA = {"X": [[1, 2], [3, -1], [0, 1]], "y": [1, 0, 2], "lambda": Fraction(1, 2)}
X, y = sp.ImmutableMatrix(DATA["X"]), sp.ImmutableMatrix(DATA["y"])
a, b = sp.symbols("a b")


@pytest.mark.parametrize("w", [[1, Fraction(1, 3)], [a, sp.sqrt(2)]], ids=str)
def test_exact_input_gives_exact_output(w):
    value, gradient, hessian = RIDGE.evaluate_at({"w": w}, DATA)
    w = sp.Matrix(w)
    assert sp.expand(value - (X * w - y).dot(X * w - y) - w.dot(w) / 2) == 0
    assert (gradient - 2 * X.T * (X * w - y) - w).expand().is_zero_matrix
    assert hessian == 2 * X.T * X + sp.eye(2)


def test_one_float_gives_float64():
    value, gradient, hessian = RIDGE.evaluate_at({"w": [1, 1], "lambda": 0.5}, DATA)
    assert type(value) is float and value == 10
    assert gradient.tolist() == [17, 3] and hessian.tolist() == [[21, -2], [-2, 13]]


@pytest.mark.parametrize("seed", range(8))
def test_scalar_costs_match_sympy(seed):
    generator = np.random.default_rng(seed)
    functions = [sp.sin, sp.exp, sp.atan, lambda u: sp.log(1 + sp.exp(u)), lambda u: 1 / (1 + u**2)]
    outer, inner = (functions[index] for index in generator.integers(len(functions), size=2))
    expr = outer(a * inner(a - b)) + b**3 * inner(b)
    point = {symbol: sp.Rational(int(generator.integers(1, 9)), 7) for symbol in (a, b)}
    value, gradient, hessian = sd.Cost(expr).evaluate_at(point)
    expected = [expr, expr.diff(a), expr.diff(b), *sp.hessian(expr, (a, b))]
    for actual, formula in zip([value, *gradient, *hessian], expected, strict=True):
        assert not actual.has(sp.Float) and abs(actual.evalf(40) - formula.subs(point).evalf(40)) < 1e-30


def test_nonsmooth_point_and_inactive_branch():
    value, gradient, _ = sd.Cost("abs(a) + where(b > 0, log(b), 3*b)").evaluate_at({"a": 0, "b": -1})
    assert (value, list(gradient)) == (-3, [0, 3])


def test_zero_probability_contributes_nothing():
    value, gradient, _ = sd.Cost("sum(p*log(p/q))", wrt="q").evaluate_at({"q": "1/2"}, {"p": [0, 1]})
    assert (value, list(gradient)) == (sp.log(2), [-2])


def test_file_with_index_array(tmp_path):
    (tmp_path / "data.csv").write_text("g,y\n0,1\n1,2\n1,4\n")
    cost = sd.Cost("mean((m[g] - y)^2)", wrt="m")
    value, gradient, _ = cost.evaluate_at({"m": [0, "1/2"]}, tmp_path / "data.csv")
    assert (value, list(gradient)) == (sp.Rational(31, 6), [sp.Rational(-2, 3), sp.Rational(-10, 3)])


@pytest.mark.parametrize(
    ("text", "point", "message"),
    [
        ("a*b", {"a": 1}, "no value for the parameter b"),
        ("a^2", {"a": 1, "c": 2}, "point gives c"),
        ("a^2", [1], "point maps"),
        ("log(a)", {"a": -1}, "no finite real value"),
        ("a^2", {"a": sp.I}, "real number"),
        ("a^a", {"a": 10**9}, "too many digits"),
        ("norm(w)^4", {"w": list(range(1000))}, "too many rows or parameters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_point_is_rejected(text, point, message):
    with pytest.raises(sd.Error, match=message):
        sd.Cost(text).evaluate_at(point)


def test_gradient_by_data():
    w, penalty = sp.ImmutableMatrix([2, -1]), sp.Symbol("lambda")
    residual = X * w - y
    expected = {"lambda": 5, "X": 2 * residual * w.T, "y": -2 * residual}
    for name, value in expected.items():
        gradient = RIDGE.gradient(name)
        arrays = {symbol: {"X": X, "y": y, "w": w}[symbol.name] for symbol in gradient.atoms(sp.MatrixSymbol)}
        assert gradient.xreplace(arrays).doit() == value
    assert RIDGE.hessian("w", penalty) == 2 * RIDGE.hessian("w", penalty).atoms(sp.MatrixSymbol).pop()
    assert RIDGE.parameters == ("w",)
    with pytest.raises(sd.Error, match="not in the cost"):
        RIDGE.gradient("mu")


def test_row_gradients_of_sum_with_penalty():
    generator = np.random.default_rng(0)
    features, targets, w = generator.normal(size=(37, 3)), generator.normal(size=37), generator.normal(size=3)
    kernel = RIDGE.compile({"X": features, "y": targets, "lambda": 0.3})
    expected = 2 * 37 * (features @ w - targets)[:, None] * features + 0.6 * w
    np.testing.assert_allclose(kernel.compute_row_gradients(w), expected, rtol=1e-12)


def test_row_gradients_of_weighted_mean_with_gather():
    data = {"g": [1, 0, 1], "y": np.array([1.0, 2, 4]), "v": np.array([1.0, 2, 5])}
    kernel = sd.Cost("sum(v*(m[g] + c - y)^2)/sum(v)", wrt="m, c").compile(data)
    scales = 3 * 2 * data["v"] * (np.array([2, 1, 2]) + 0.5 - data["y"]) / 8
    expected = scales[:, None] * np.array([[0, 1, 1], [1, 0, 1], [0, 1, 1]])
    np.testing.assert_allclose(kernel.compute_row_gradients([1, 2, 0.5]), expected)


def test_row_gradients_need_a_sum_over_rows():
    with pytest.raises(sd.Error, match="Row gradients need"):
        sd.Cost("sqrt(sum((a - y)^2))", wrt="a").compile({"y": [1, 2]}).compute_row_gradients([0])
