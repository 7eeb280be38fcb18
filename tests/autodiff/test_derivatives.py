"""Compiled values and derivatives, against NumPy versions of the same costs."""

import numpy as np
import pytest
import reference
from models import MODELS, generate_values
from random_costs import generate_random_cost

import symdescent as sd


@pytest.mark.parametrize("notation", ["index", "matrix"])
@pytest.mark.parametrize("name", MODELS)
def test_standard_model_matches_reference(name, notation):
    model = MODELS[name]
    for values in generate_values(), generate_values(rows=11, columns=2, classes=3, seed=1):
        kernel = model.build_cost(notation).compile(values, start={key: values[key] for key in model.wrt})
        reference.assert_matches(kernel, model.bind_numpy_cost(values), model.flatten_parameters(values))


def check_directional_derivatives(model, values):
    kernel = model.build_cost("index").compile(values, start={key: values[key] for key in model.wrt})
    x, function = model.flatten_parameters(values), model.bind_numpy_cost(values)
    v = np.cos(np.arange(len(x)))
    value, gradient = kernel.value_and_gradient(x)
    assert value == pytest.approx(function(x), rel=1e-12)
    assert gradient @ v == pytest.approx(function(x + 1e-30j * v).imag / 1e-30, rel=1e-10)
    difference = (kernel.gradient(x + 1e-6 * v) - kernel.gradient(x - 1e-6 * v)) / 2e-6
    np.testing.assert_allclose(kernel.hvp(x, v), difference, rtol=1e-6, atol=1e-3)
    return kernel, x, v, difference


@pytest.mark.parametrize("name", ["logistic", "softmax", "network"])
@pytest.mark.parametrize("order", ["C", "F", "strided"])
def test_tiled_evaluation_is_correct_in_any_memory_order(name, order):
    model, values = MODELS[name], generate_values(rows=70_001, columns=11, classes=3)
    X = values["X"]
    values["X"] = np.repeat(X, 2, axis=1)[:, ::2] if order == "strided" else np.asarray(X, order=order)
    kernel, x, v, difference = check_directional_derivatives(model, values)
    np.testing.assert_allclose(kernel.hessian(x) @ v, difference, rtol=1e-6, atol=1e-3)


@pytest.mark.parametrize("name", ["logistic", "softmax", "factorisation"])
def test_wide_matrix_matches_reference(name):
    model, values = MODELS[name], generate_values(rows=203, columns=37, classes=35)
    check_directional_derivatives(model, values)


@pytest.mark.parametrize("seed", range(10))
def test_random_cost_matches_reference(seed):
    cost, values, x, function = generate_random_cost(seed)
    reference.assert_matches(cost.compile(values), function, x)


rng = np.random.default_rng(3)
X, y, t, s = rng.normal(size=(13, 4)), rng.normal(size=13), rng.normal(size=6), rng.normal(size=6)
g, h = rng.integers(0, 3, 13), rng.integers(0, 2, 13)
g[0], h[0] = 2, 1
DATA = {"X": X, "y": y, "t": t, "s": s, "g": g, "h": h, "G": np.c_[g, h]}
OTHER_COSTS = {
    "chained Rosenbrock": (
        "sum(100*(w[j+1] - w[j]^2)^2 + (1 - w[j])^2, (j, 0, d-2))",
        {"w": 11},
        lambda w: np.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2),
    ),
    "variance": (
        "mean((tanh(X@w) - y - mean(tanh(X@w) - y))^2)",
        {"w": 4},
        lambda w: np.mean((np.tanh(X @ w) - y - np.mean(np.tanh(X @ w) - y)) ** 2),
    ),
    "functions of sums": (
        "norm(X@w - y) + log(sum((y - b*(X@w))^2))/sum(y^2)",
        {"w": 4, "b": ()},
        lambda w, b: np.sqrt(np.sum((X @ w - y) ** 2)) + np.log(np.sum((y - b * (X @ w)) ** 2)) / (y @ y),
    ),
    "log-sum-exp": ("log(sum(exp(X@w)))", {"w": 4}, lambda w: np.log(np.exp(X @ w).sum())),
    "pairwise": (
        "sum(exp(-sum((P[i,c] - P[j,c])^2, (c,0,k-1))), (j,0,m-1), (i,0,m-1))",
        {"P": (9, 2)},
        lambda P: np.exp(-((P[:, None] - P) ** 2).sum(axis=2)).sum(),
    ),
    "triangular": (
        "sum(log(sum(exp((X@w)[j]), (j,i,n-1))) - (X@w)[i], (i,0,n-1))",
        {"w": 4},
        lambda w: np.sum(np.log(np.cumsum(np.exp(X @ w)[::-1])) - (X @ w)[::-1]),
    ),
    "product": ("(prod(w[j] - 2, (j,0,d-1)) - 1)^2", {"w": 3}, lambda w: (np.prod(w - 2) - 1) ** 2),
    "two data sets": (
        "sum((y - a*(X@w))^2) + mean((s - exp(a*t))^2)",
        {"w": 4, "a": ()},
        lambda w, a: np.sum((y - a * (X @ w)) ** 2) + np.mean((s - np.exp(a * t)) ** 2),
    ),
    "counted from 1": (
        "sum((y[i] - w[0] - sum(w[j]*X[i,j], (j,1,d)))^4, (i,1,n))",
        {"w": 5},
        lambda w: np.sum((y - w[0] - X @ w[1:]) ** 4),
    ),
    "polynomial, reversed and periodic": (
        "sum((s[i] - sum(w[j]*t[i]^j, (j,0,d-1)))^2, (i,0,m-1)) + sum(w[d-1-j]*w[Mod(j+1,d)]^2, (j,0,d-1))",
        {"w": 4},
        lambda w: np.sum((s - np.polyval(w[::-1], t)) ** 2) + np.sum(w[::-1] * np.roll(w, -1) ** 2),
    ),
    "group effects": (
        "log(sum(exp(a[g[i]] + b*y[i]), (i,0,n-1))) + sum((y[i] - a[g[i]]*b)^2, (i,0,n-1))",
        {"a": 3, "b": ()},
        lambda a, b: np.log(np.exp(a[g] + b * y).sum()) + np.sum((y - a[g] * b) ** 2),
    ),
    "a subscript that is a factor too": (
        "sum((g[i]*(X@w)[i] - y[i])^2 + a[g[i]]^2*sum(X[i,j]*w[j], (j,0,d-1)), (i,0,n-1))"
        " + sum(sum(g[i]*X[i,j], (i,0,n-1))*w[j]^2, (j,0,d-1))",
        {"w": 4, "a": 3},
        lambda w, a: np.sum((g * (X @ w) - y) ** 2 + a[g] ** 2 * (X @ w)) + (g @ X) @ w**2,
    ),
    "a matrix of subscripts that is a factor too": (
        "sum((sum(G[i,j]*w[j], (j,0,d-1)) + a[G[i,0]])^2, (i,0,n-1))",
        {"w": 2, "a": 3},
        lambda w, a: np.sum((np.c_[g, h] @ w + a[g]) ** 2),
    ),
    "ratings": (
        "sum((y[i] - sum(U[g[i],c]*V[h[i],c], (c,0,k-1)))^2, (i,0,n-1))",
        {"U": (3, 2), "V": (2, 2)},
        lambda U, V: np.sum((y - (U[g] * V[h]).sum(axis=1)) ** 2),
    ),
    "class labels": (
        "sum(log(sum(exp((X@W)[i,c]), (c,0,k-1))) - (X@W)[i,g[i]], (i,0,n-1))",
        {"W": (4, 3)},
        lambda W: np.sum(np.log(np.exp(X @ W).sum(axis=1)) - (X @ W)[np.arange(13), g]),
    ),
    "two layers and a bias": (
        "mean((sum(tanh(tanh(X@A)@B + b), axis=1) - y)^2)",
        {"A": (4, 3), "B": (3, 2), "b": 2},
        lambda A, B, b: np.mean((np.tanh(np.tanh(X @ A) @ B + b).sum(axis=1) - y) ** 2),
    ),
}


@pytest.mark.parametrize("name", OTHER_COSTS)
def test_general_cost_matches_reference(name):
    text, shapes, function = OTHER_COSTS[name]
    start_rng = np.random.default_rng(0)
    start = {name: start_rng.uniform(-1, 1, shape) for name, shape in shapes.items()}

    def compute_cost(x):
        return function(*reference.split_vector(x, shapes).values())

    x = np.concatenate([value.ravel() for value in start.values()])
    reference.assert_matches(sd.Cost(text).compile(DATA, start), compute_cost, x)


@pytest.mark.parametrize(
    ("text", "pass_count"),
    [("sum(exp(X@w) - y*(X@w))", 1), ("log(sum((X@w - y)^2))", 1), ("mean((X@w - mean(X@w))^2)", 2)],
)
def test_gradient_minimizes_passes_over_the_data(text, pass_count):
    assert sd.Cost(text, "w").compile(DATA).source.count("for start in range") == pass_count
