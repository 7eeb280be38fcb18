"""Nine models, each in index notation, in matrix notation and in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sympy as sp
from reference import compute_analytic_abs, split_vector
from sympy import Abs, Piecewise, Sum, exp, log, tanh

import symdescent as sd

n, d, k = sp.symbols("n d k", integer=True, positive=True)
i, j, c = sp.symbols("i j c", integer=True)
lam, delta = sp.symbols("lambda delta")
ROWS, COLUMNS, CLASSES = (i, 0, n - 1), (j, 0, d - 1), (c, 0, k - 1)


class Model(NamedTuple):
    index: sp.Expr
    matrix: sp.Expr
    wrt: tuple[str, ...]
    numpy: Callable  # of the data and the parameters, by name

    def build_cost(self, notation):
        return sd.Cost(getattr(self, notation), wrt=self.wrt)

    def flatten_parameters(self, values):
        return np.concatenate([np.ravel(values[name]) for name in self.wrt])

    def bind_numpy_cost(self, values):
        """The cost as a NumPy function of the flat vector."""

        shapes = {name: np.shape(values[name]) for name in self.wrt}
        return lambda x: self.numpy(**{**values, **split_vector(x, shapes), "lam": values["lambda"]})


def generate_values(rows=5, columns=3, classes=2, seed=0):
    """A value for every name in the models: data and parameters alike."""
    rng = np.random.default_rng(seed)
    return {
        "X": rng.normal(size=(rows, columns)),
        "y": rng.integers(0, 2, rows).astype(float),
        "Y": np.eye(classes)[rng.integers(0, classes, rows)],
        "w": rng.normal(size=columns) / np.sqrt(columns),
        "W": rng.normal(size=(columns, classes)) / np.sqrt(columns),
        "v": rng.normal(size=classes),
        "U": rng.normal(size=(rows, classes)),
        "lambda": 0.3,
        "delta": 0.7,
    }


def _build_huber_loss(r):
    return Piecewise((r**2 / 2, Abs(r) <= delta), (delta * (Abs(r) - delta / 2), True))


def _build_index_costs():
    X, y, Y, w, W, v, U = map(sp.IndexedBase, "XyYwWvU")
    z, Z = Sum(X[i, j] * w[j], COLUMNS), Sum(X[i, j] * W[j, c], COLUMNS)
    rss = Sum((z - y[i]) ** 2, ROWS)
    return {
        "rss": rss,
        "ridge": rss + lam * Sum(w[j] ** 2, COLUMNS),
        "lasso": rss + lam * Sum(Abs(w[j]), COLUMNS),
        "logistic": Sum(log(1 + exp(z)) - y[i] * z, ROWS),
        "poisson": Sum(exp(z) - y[i] * z, ROWS),
        "huber": Sum(_build_huber_loss(z - y[i]), ROWS),
        "softmax": Sum(log(Sum(exp(Z), CLASSES)) - Sum(Y[i, c] * Z, CLASSES), ROWS),
        "network": Sum((Sum(tanh(Z) * v[c], CLASSES) - y[i]) ** 2, ROWS),
        "factorisation": Sum((Sum(U[i, c] * W[j, c], CLASSES) - X[i, j]) ** 2, COLUMNS, ROWS),
    }


def _build_matrix_costs():
    shapes = {"X": (n, d), "y": (n, 1), "Y": (n, k), "w": (d, 1), "W": (d, k), "v": (k, 1), "U": (n, k)}
    X, y, Y, w, W, v, U = (sp.MatrixSymbol(name, *shape) for name, shape in shapes.items())
    r = X * w - y
    return {
        "rss": r.T * r,
        "ridge": sp.Trace(r.T * r) + lam * sp.Trace(w.T * w),
        "lasso": sd.lasso(X, y, w, lam),
        "logistic": sd.logistic(X, y, w),
        "poisson": sd.sum((X * w).applyfunc(exp)) - sd.sum(y.T * X * w),
        "huber": sd.sum(r.applyfunc(_build_huber_loss)),
        "softmax": sd.sum(log(sd.sum((X * W).applyfunc(exp), axis=1))) - sp.Trace(Y.T * X * W),
        "network": sd.norm((X * W).applyfunc(tanh) * v - y) ** 2,
        "factorisation": sd.norm(U * W.T - X) ** 2,
    }


def _compute_huber_cost(X, y, w, delta, **_):
    r = compute_analytic_abs(X @ w - y)
    return np.sum(np.where(r.real <= delta, r**2 / 2, delta * (r - delta / 2)))


_NUMPY = {
    "rss": ("w", lambda X, y, w, **_: np.sum((X @ w - y) ** 2)),
    "ridge": ("w", lambda X, y, w, lam, **_: np.sum((X @ w - y) ** 2) + lam * w @ w),
    "lasso": ("w", lambda X, y, w, lam, **_: np.sum((X @ w - y) ** 2) + lam * compute_analytic_abs(w).sum()),
    "logistic": ("w", lambda X, y, w, **_: np.sum(np.log(1 + np.exp(X @ w)) - y * (X @ w))),
    "poisson": ("w", lambda X, y, w, **_: np.sum(np.exp(X @ w) - y * (X @ w))),
    "huber": ("w", _compute_huber_cost),
    "softmax": ("W", lambda X, Y, W, **_: np.log(np.exp(X @ W).sum(axis=1)).sum() - np.sum(Y * (X @ W))),
    "network": ("Wv", lambda X, y, W, v, **_: np.sum((np.tanh(X @ W) @ v - y) ** 2)),
    "factorisation": ("UW", lambda X, U, W, **_: np.sum((U @ W.T - X) ** 2)),
}
_INDEX, _MATRIX = _build_index_costs(), _build_matrix_costs()
MODELS = {
    name: Model(_INDEX[name], _MATRIX[name], tuple(wrt), numpy) for name, (wrt, numpy) in _NUMPY.items()
}
