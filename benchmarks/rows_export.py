"""The value and gradient from `cost.lambdify("numpy")`, against the same formulas written in NumPy."""

import numpy as np
from harness import SYMDESCENT, Benchmark, register_row
from samples import LOGISTIC, generate_classification_data
from scipy.special import expit

import symdescent as sd

TARGET_SPEEDUP = 1 / 1.3
ROW_COUNT, COLUMN_COUNT, CLASS_COUNT = 100_000, 50, 10


def evaluate_rss(X, y, w, **_):
    r = X @ w - y
    return r @ r, [2 * (r @ X)]


def evaluate_ridge(X, y, w, alpha, **_):
    r = X @ w - y
    return r @ r + alpha * (w @ w), [2 * (r @ X + alpha * w)]


def evaluate_lasso(X, y, w, alpha, **_):
    r = X @ w - y
    return r @ r + alpha * abs(w).sum(), [2 * (r @ X) + alpha * np.sign(w)]


def evaluate_logistic(X, y, w, **_):
    z = X @ w
    return np.logaddexp(0, z).sum() - y @ z, [(expit(z) - y) @ X]


def evaluate_poisson(X, y, w, **_):
    z = X @ w
    rate = np.exp(z)
    return rate.sum() - y @ z, [(rate - y) @ X]


def evaluate_huber(X, y, w, **_):
    r = X @ w - y
    magnitude = abs(r)
    return np.where(magnitude <= 1, r**2 / 2, magnitude - 0.5).sum(), [np.clip(r, -1, 1) @ X]


def evaluate_softmax(X, Y, W, **_):
    Z = X @ W
    Z -= Z.max(axis=1, keepdims=True)
    exponentials = np.exp(Z)
    totals = exponentials.sum(axis=1, keepdims=True)
    return np.log(totals).sum() - np.vdot(Y, Z), [X.T @ (exponentials / totals - Y)]


def evaluate_network(X, y, W, v, **_):
    H = np.tanh(X @ W)
    r = H @ v - y
    return r @ r, [2 * (X.T @ (np.outer(r, v) * (1 - H**2))), 2 * (r @ H)]


def evaluate_factorization(X, U, W, **_):
    R = U @ W.T - X
    return np.vdot(R, R), [2 * (R @ W), 2 * (R.T @ U)]


MODELS = {
    "rss": ("norm(X @ w - y)^2", "w", evaluate_rss),
    "ridge": ("norm(X @ w - y)^2 + alpha*norm(w)^2", "w", evaluate_ridge),
    "lasso": ("norm(X @ w - y)^2 + alpha*norm(w, 1)", "w", evaluate_lasso),
    "logistic": (LOGISTIC, "w", evaluate_logistic),
    "poisson": ("sum(exp(X @ w) - y*(X @ w))", "w", evaluate_poisson),
    "huber": ("sum(where(abs(X @ w - y) <= 1, (X @ w - y)^2/2, abs(X @ w - y) - 1/2))", "w", evaluate_huber),
    "softmax": ("sum(log(sum(exp(X @ W), axis=1))) - sum(Y*(X @ W))", "W", evaluate_softmax),
    "network": ("norm(tanh(X @ W) @ v - y)^2", "W, v", evaluate_network),
    "factorisation": ("norm(U @ W.T - X)^2", "U, W", evaluate_factorization),
}


def prepare_exported_model(name):
    text, wrt, evaluate_directly = MODELS[name]
    X, y, w = generate_classification_data(ROW_COUNT, COLUMN_COUNT)
    rng = np.random.default_rng(0)
    inputs = {
        "X": X,
        "y": y,
        "Y": np.eye(CLASS_COUNT)[rng.integers(0, CLASS_COUNT, ROW_COUNT)],
        "w": w,
        "W": rng.normal(size=(COLUMN_COUNT, CLASS_COUNT)) / 8,
        "v": rng.normal(size=CLASS_COUNT),
        "U": rng.normal(size=(ROW_COUNT, CLASS_COUNT)),
        "alpha": 0.3,
    }
    functions = sd.Cost(text, wrt).lambdify("numpy")

    def evaluate_exported():
        value, gradient = functions.value_and_gradient(**inputs)
        return value, list(gradient.values())

    return Benchmark({SYMDESCENT: evaluate_exported, "NumPy": lambda: evaluate_directly(**inputs)})


for name in MODELS:
    description = f"exported NumPy, {name}, {ROW_COUNT:,}×{COLUMN_COUNT}, value and gradient"
    register_row(f"export-{name}", description, TARGET_SPEEDUP, name)(prepare_exported_model)
