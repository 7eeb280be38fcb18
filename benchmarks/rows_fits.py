"""Whole calls of `sd.fit`, standard errors included. `curve_fit` gets the exact Jacobian."""

import numpy as np
from harness import SYMDESCENT, Benchmark, register_row
from samples import CURVE, CURVE_TRUTH, compute_curve_jacobian, evaluate_curve, generate_noisy_curve
from scipy.optimize import curve_fit

import symdescent as sd


@register_row("fit-large", "curve fit, 1,000,000 rows", 10, 1_000_000)
@register_row("fit-small", "curve fit, 250 rows, repeated", 2, 250)
@register_row("other-fit", "curve fit, 7,919 rows", 2, 7919)
def prepare_curve_fit(n):
    t, y = generate_noisy_curve(n)
    model, start = f"y = {CURVE}", {"a": 4.0, "b": 0.5, "c": 1.5, "m": 5.5, "s": 1.0}

    def run_symdescent():
        result = sd.fit(model, {"t": t, "y": y}, start)
        return [[part[name] for name in CURVE_TRUTH] for part in (result.params, result.stderr)]

    def run_peer():
        values, covariance = curve_fit(evaluate_curve, t, y, list(start.values()), jac=compute_curve_jacobian)
        return values, np.sqrt(np.diag(covariance))

    return Benchmark({SYMDESCENT: run_symdescent, "curve_fit": run_peer}, tolerance=1e-5)


@register_row("fit-groups", "10,000 fits of 30 rows with by=", 20)
def prepare_grouped_fits():
    rng, t = np.random.default_rng(0), np.linspace(0, 5, 30)
    a, b, c = rng.uniform([2, 0.5, 0], [6, 1.5, 1], (10_000, 3)).T[:, :, None]
    y = a * np.exp(-b * t) + c + rng.normal(0, 0.05, (10_000, 30))
    data = {"t": np.tile(t, 10_000), "y": y.ravel(), "g": np.repeat(np.arange(10_000), 30)}

    def evaluate_model(t, a, b, c):
        return a * np.exp(-b * t) + c

    def compute_jacobian(t, a, b, c):
        decay = np.exp(-b * t)
        return np.array([decay, -a * t * decay, np.ones_like(t)]).T

    def run_symdescent():
        result = sd.fit("y = a*exp(-b*t) + c", data, {"a": 4, "b": 1, "c": 0.5}, by="g")
        return np.transpose([result.params[name] for name in "abc"])

    def run_peer():
        return np.array(
            [curve_fit(evaluate_model, t, group_y, [4, 1, 0.5], jac=compute_jacobian)[0] for group_y in y]
        )

    return Benchmark(
        {SYMDESCENT: run_symdescent, "a loop of curve_fit": run_peer}, tolerance=1e-4, round_count=3
    )
