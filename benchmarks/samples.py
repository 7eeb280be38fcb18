"""Seeded data for the benchmarks."""

import numpy as np
from scipy.special import expit

LOGISTIC = "sum(log(1 + exp(X @ w)) - y*(X @ w))"
ROSENBROCK = "(1 - a)^2 + 100*(b - a^2)^2"
CURVE = "a*exp(-b*t) + c*exp(-((t - m)/s)^2)"
CURVE_TRUTH = {"a": 5.0, "b": 0.4, "c": 2.0, "m": 6.0, "s": 1.2}


def generate_classification_data(n, d, order="C"):
    rng = np.random.default_rng(n + d)
    X = np.asarray(rng.normal(size=(n, d)), order=order)
    w = rng.normal(size=d) * 2 / np.sqrt(d)
    return X, (rng.random(n) < expit(X @ w)).astype(float), w


def evaluate_curve(t, a, b, c, m, s, xp=np):
    return a * xp.exp(-b * t) + c * xp.exp(-(((t - m) / s) ** 2))


def compute_curve_jacobian(t, a, b, c, m, s):
    u = (t - m) / s
    decay, peak = np.exp(-b * t), np.exp(-u * u)
    derivative_by_center = (2 * c / s) * u * peak
    return np.array([decay, -a * t * decay, peak, derivative_by_center, derivative_by_center * u]).T


def generate_noisy_curve(n):
    t = np.linspace(0, 10, n)
    return t, evaluate_curve(t, *CURVE_TRUTH.values()) + np.random.default_rng(n).normal(0, 0.1, n)


def evaluate_rosenbrock(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
