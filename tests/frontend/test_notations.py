"""One cost gives the same numbers in every notation, and an invalid one raises a specific error."""

import pickle

import numpy as np
import pytest
import sympy as sp
from sympy import Abs, Sum, exp, log

import symdescent as sd
from symdescent.backends.cpu import expression_printer, identifiers

n, d = sp.symbols("n d", integer=True, positive=True)
i, j = sp.symbols("i j")
a, b, lam = sp.symbols("a b lambda")
X, y, w, A = (
    sp.MatrixSymbol("X", n, d),
    sp.MatrixSymbol("y", n, 1),
    sp.MatrixSymbol("w", d, 1),
    sp.MatrixSymbol("A", d, d),
)
Xi, yi, wi = map(sp.IndexedBase, "Xyw")
rng = np.random.default_rng(0)
DATA = {"X": rng.normal(size=(6, 3)), "y": rng.normal(size=6), "A": rng.normal(size=(3, 3)), "lambda": 0.3}
W = rng.normal(size=3)
R = DATA["X"] @ W - DATA["y"]
r = X * w - y
row, column = sp.Idx("i", n), sp.Idx("j", d)

RIDGE = [
    sd.norm(r) ** 2 / n + lam * sd.norm(w) ** 2,
    r.T * r / n + lam * w.T * w,
    sd.sum(r.T * r) / n + lam * sp.Trace(w * w.T),
    (r.T * r)[0, 0] / n + lam * Sum(w[j, 0] ** 2, (j, 0, d - 1)),
    w.T * (X.T * X / n + lam * sp.Identity(d)) * w - 2 * y.T * X * w / n + y.T * y / n,
    sd.mean(sp.HadamardProduct(r, r)) + lam * sp.DotProduct(w, w),
    sd.mean(sp.HadamardPower(r, 2)) + lam * sd.sum(Abs(w) ** 2),
    sd.mean(sd.entrywise(lambda z, t: (z - t) ** 2, X * w, y))
    + lam * sd.sum(sd.norm(w, axis=1).applyfunc(lambda t: t**2)),
    sd.ridge(X, y, w, lam, mean=True),
    sd.ridge(*sp.symbols("X y w"), lam, mean=True),
    sd.ridge(Xi, yi, wi, lam, mean=True),
    Sum(((X * w)[i, 0] - y[i, 0]) ** 2, (i, 0, n - 1)) / n + lam * sd.norm(w) ** 2,
    Sum((Sum(Xi[i, j] * wi[j], (j, 1, d)) - yi[i]) ** 2, (i, 1, n)) / n + lam * Sum(wi[j] ** 2, (j, 1, d)),
    Sum((Sum(Xi[row, column] * wi[column], (column, 0, d - 1)) - yi[row]) ** 2, (row, 0, n - 1)) / n
    + lam * Sum(wi[i] ** 2, (i, 0, d - 1)),
    "norm(X @ w - y)^2/n + lambda*norm(w)^2",
    "mean((X @ w - y)^2) + lambda * (w @ w)",
    "(X @ w - y).T @ (X @ w - y)/n + lambda*sum(w[j]^2, (j, 0, d-1))",
    "mean((w @ X.T - y)^2) + lambda*(w[0]^2 + w[1]^2 + w[2]^2)",
]


@pytest.mark.parametrize("expr", RIDGE, ids=range(len(RIDGE)))
def test_ridge_in_every_notation(expr):
    kernel = sd.Cost(expr, wrt="w").compile(DATA)
    value, gradient = kernel.value_and_gradient(W)
    assert value == pytest.approx(R @ R / 6 + 0.3 * W @ W, rel=1e-13)
    np.testing.assert_allclose(gradient, DATA["X"].T @ R / 3 + 0.6 * W, rtol=1e-12)
    assert kernel.unpack(W)["w"].shape == (3,)


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (sd.sum(exp(X * w)), np.exp(DATA["X"] @ W).sum()),
        (sd.sum(log(1 + exp(X * w))), np.log1p(np.exp(DATA["X"] @ W)).sum()),
        (sd.sum(Abs(r)) + sd.sum(Abs(w)), abs(R).sum() + abs(W).sum()),
        (
            sd.sum(Abs(X * w)) + sd.mean(Abs(2 * y - X * w / 3) ** 3),
            abs(R + DATA["y"]).sum() + np.mean(abs(2 * DATA["y"] - DATA["X"] @ W / 3) ** 3),
        ),
        (sd.sum(r**2) + sd.sum(Abs(lam * w - A * w)), R @ R + abs(0.3 * W - DATA["A"] @ W).sum()),
        (w.T * A * w, W @ DATA["A"] @ W),
        (r.T * sp.DiagMatrix(y) * r, R @ (DATA["y"] * R)),
        (sd.norm(w[1:, :], 3), np.linalg.norm(W[1:], 3)),
        (sd.norm(sd.mean(X, axis=0) - w.T, 1), abs(DATA["X"].mean(axis=0) - W).sum()),
        (sd.lasso(X, y, w, lam, squared=True, intercept=2), (R + 2) @ (R + 2) + 0.3 * abs(W).sum() ** 2),
        ("sum(norm(X - w, axis=1))", np.linalg.norm(DATA["X"] - W, axis=1).sum()),
    ],
    ids=range(11),
)
def test_matrix_notation(expr, expected):
    assert sd.Cost(expr, wrt="w").compile(DATA, {"w": W}).value(W) == pytest.approx(expected, rel=1e-13)


def test_explicit_matrices_of_scalars():
    v = sp.ImmutableMatrix([a - 1, a * b])
    assert sd.Cost(sd.norm(v) ** 2).compile().value([3, 2]) == 40
    assert sd.Cost(v.T * v).compile().value([3, 2]) == 40


def test_data_determine_rank_of_plain_symbol():
    x, t, s = sp.symbols("x t s")
    cost = sd.Cost(sd.sum((t - a * x) ** 2 / s) / n, wrt=a)
    assert cost.compile({"x": [1, 2], "t": [[0], [0]], "s": 2}).value([1]) == 1.25
    assert cost.compile({"x": [1, 2], "t": [0, 0], "s": [1, 4]}).value([1]) == 1
    assert cost.compile({"x": [1, 2], "t": [0, 0], "s": [1, 4], "n": 4}).value([1]) == 0.5


def test_parameters_and_their_order():
    assert sd.Cost("w10 + w2^2 + b").parameters == ("b", "w2", "w10")
    assert sd.Cost("w10 + w2^2", wrt=[sp.Symbol("w10", positive=True), "w2"]).parameters == ("w10", "w2")
    kernel = sd.Cost("sum((y - a - b)^2)").compile({"y": [1, 2], "a": [5, 5]}, start={"b": 0, "a": 0})
    assert kernel.unpack([1, 2]) == {"b": 1, "a": 2}


def test_sum_may_cover_subrange_of_data():
    series = {"y": [1.0, 2.0, 4.0], "x": [9.0, 1.0, 1.0]}
    assert sd.Cost("sum((y[t] - a*y[t-1] - x[t])^2, (t, 1, n-1))", "a").compile(series).value([1]) == 1
    assert sd.Cost("sum(a*y[t], (t, 0, m-1))", "a").compile(series | {"m": 2}).value([1]) == 3


def test_one_row_one_column_and_empty_sums():
    assert sd.Cost("norm(X @ w - y)^2", "w").compile({"X": [[2.0]], "y": [1.0]}).value([3]) == 25
    chain = sd.Cost("w[0]^2 + sum((w[j+2] - w[j])^2, (j, 0, d-3))", "w")
    assert chain.compile(start={"w": [0]}).value_and_gradient([3]) == (9, [6])


def test_names_that_generated_code_uses_are_ordinary_symbols():
    names = ["x", "out", "frame", "i_0", "lanes", "exp", "range", "None", "θ", "a b", "import os", "tile"]
    data = {name: np.full(3, index + 1.0) for index, name in enumerate(names)}
    cost = sd.Cost(sd.sum(exp(a) * sp.Add(*map(sp.Symbol, names))), wrt=a)
    assert cost.compile(data).value([0]) == 3 * 78
    assert not expression_printer.RESERVED_NAMES & {
        "x",
        "out",
        "frame",
        "work",
        "sums",
        "scratch",
        "direction",
        "start",
        "stop",
        "first",
    }
    assert identifiers.IdentifierTable()("__class__").isidentifier()


def test_costs_and_kernels_pickle():
    cost = pickle.loads(pickle.dumps(sd.Cost(RIDGE[0], wrt=w)))
    assert pickle.loads(pickle.dumps(cost.compile(DATA))).value(W) == pytest.approx(R @ R / 6 + 0.3 * W @ W)


@pytest.mark.parametrize(
    ("expr", "wrt", "data_overrides", "message"),
    [
        ("sum((y - a*z)^2)", "a", {}, "'z' has no value"),
        ("sum((y - a)^2)", "b", {}, "parameter b is not in the cost"),
        ("sum((y - a)^2)", None, {}, "no free parameter"),
        ("(y - a)^2", "a", {}, "y holds many values"),
        ("sum((y - a*t)^2)", "a", {"t": [1, 2]}, r"y has shape \(6,\).*n = 2 \(from t\)"),
        (RIDGE[0], "w", {"y": np.ones((6, 2))}, "y should be"),
        (RIDGE[0], "w", {"lambda": [1, 2]}, "lambda holds many values"),
        (RIDGE[0], "w", {"y": [1, 2, np.nan, 4, 5, 6]}, "'y'.*row 2"),
        (RIDGE[0], "w", {"X": np.full((6, 3), np.inf)}, "'X' has an infinite"),
        ("sum((X*w - y)^2)", "w", {}, r"\* stands between a matrix and a vector"),
        ("sum((y - e^a)^2)", "a", {}, r"Write exp"),
        ("sum(a*y[i-1], (i, 0, n-1))", "a", {}, "subscript of y runs from -1"),
        (Sum(w[j + 1, 0] * w[j, 0], (j, 0, d - 1)) + sd.sum(X), "w", {}, "subscript of w runs from 1 to 3"),
        (Sum(a * y[i, 0], (i, 1, n)), "a", {}, "subscript of y runs from 1 to 6"),
        ("sum(a*y[i], (i, 1, n-1))", "a", {}, "from 0 or from 1"),
        ("sum(a*y[i], (i, 0, n-2))", "a", {}, "size n has no value"),
        ("sum(a*y[i*i], (i, 0, n-1))", "a", {}, "cannot be shown to stay inside"),
        ("sum(a*y[g[i]], (i, 0, m-1))", "a", {"g": [0, 6]}, "subscript of y runs from 0 to 6"),
        ("sum(a*y[g[i]], (i, 0, m-1))", "a", {"g": [0, -1]}, "subscript of y runs from -1"),
        ("sum(a*y[g[i]], (i, 0, m-1))", "a", {"g": [0, 0.5]}, "g is used as a subscript.*0.5"),
        ("mean((y[i] - a)^2)", "a", {}, "i is a subscript that no sum binds"),
        ("sum(w[j]^2, (j, 0, d-1))", "w", {}, "size d has no value"),
        ("sum(log(s)) + sum((y/s)^2)", "s", {}, "s could be a number or a vector"),
        (sp.Function("f")(a) ** 2, "a", {}, "f"),
        (w.T * A.inv() * w, "w", {}, "Inverse is not supported"),
        (sp.Determinant(A), "A", {}, "Determinant is not supported"),
        (sd.sum(exp(A)), "A", {}, "ambiguous"),
        (X * w, "w", {}, "one number"),
    ],
    ids=str,
)
def test_invalid_cost_raises_error(expr, wrt, data_overrides, message):
    with pytest.raises(sd.Error, match=message):
        sd.Cost(expr, wrt).compile(DATA | data_overrides)


@pytest.mark.parametrize("x", [[1, 2], [1j, 2, 3], "abc", None])
def test_invalid_parameter_vector_raises_error(x):
    with pytest.raises(sd.Error, match="flat vector of 3 real numbers"):
        sd.Cost(RIDGE[0], wrt=w).compile(DATA).value(x)


def test_condition_may_contain_piecewise_without_default():
    cost = sd.Cost("Piecewise((a^2, Piecewise((1, a > 0), (0, a < 0))), (3*a, True))")
    assert [cost.compile().gradient([point])[0] for point in (2, -2)] == [4, 3]
