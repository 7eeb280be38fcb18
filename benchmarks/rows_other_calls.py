"""The other public calls: more methods, files, frames and symbolic work."""

import itertools
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import sympy as sp
from harness import SYMDESCENT, Benchmark, register_row
from rows_kernels import bind_jitted, compute_logistic_loss
from rows_solvers import build_optax_loop
from samples import (
    CURVE,
    CURVE_TRUTH,
    LOGISTIC,
    compute_curve_jacobian,
    evaluate_curve,
    generate_classification_data,
    generate_noisy_curve,
)
from scipy import optimize
from scipy.special import expit
from sklearn import linear_model

import symdescent as sd

a, b = sp.symbols("a b")


@register_row(
    "other-momentum", "300 steps of momentum, logistic, 5,003×23", 2, sd.Momentum(1e-5), optax.sgd(1e-5, 0.9)
)
@register_row(
    "other-rmsprop",
    "300 steps of RMSProp, the same",
    2,
    sd.RMSProp(1e-3),
    optax.rmsprop(1e-3, 0.99, eps_in_sqrt=False),
)
def prepare_first_order_method(method, optimizer):
    X, y, _ = generate_classification_data(5003, 23)
    loop = build_optax_loop(optimizer, lambda w, _, X, y: compute_logistic_loss([w], X, y))
    options = {"wrt": "w", "data": {"X": X, "y": y}, "method": method, "max_iter": 300, "tol": 0}
    run_peer = bind_jitted(loop, np.zeros(23), np.zeros(300), X, y)
    return Benchmark(
        {SYMDESCENT: lambda: sd.minimize(LOGISTIC, **options).x, "Optax": run_peer}, tolerance=1e-6
    )


@register_row("other-lbfgs", "L-BFGS, logistic, 30,011×17", 2)
def prepare_lbfgs():
    X, y, _ = generate_classification_data(30_011, 17)

    def value_and_gradient(w):
        z = X @ w
        return np.logaddexp(0, z).sum() - y @ z, (expit(z) - y) @ X

    def run_peer():
        return optimize.minimize(value_and_gradient, np.zeros(17), jac=True, method="L-BFGS-B", tol=1e-13).x

    options = {"wrt": "w", "data": {"X": X, "y": y}, "method": "lbfgs"}
    return Benchmark(
        {SYMDESCENT: lambda: sd.minimize(LOGISTIC, **options).x, "SciPy L-BFGS-B": run_peer}, tolerance=1e-5
    )


@register_row("other-frame", "logistic regression on a data frame, 80,000×21", 2)
def prepare_data_frame():
    X, y, _ = generate_classification_data(80_000, 21)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    names, model = list(table)[:-1], linear_model.LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-8)
    implementations = {
        SYMDESCENT: lambda: sd.minimize(LOGISTIC, wrt="w", data=table, columns={"X": names}).x,
        "scikit-learn": lambda: model.fit(table[names], table["y"]).coef_[0],
    }
    return Benchmark(implementations, tolerance=1e-4)


@register_row("other-file", "reading and fitting a CSV file, 300,000 rows", 2)
def prepare_csv_fit():
    directory = tempfile.TemporaryDirectory()
    path, (t, y) = Path(directory.name) / "curve.csv", generate_noisy_curve(300_000)
    pd.DataFrame({"t": t, "y": y}).to_csv(path, index=False)
    start = {name: 1.1 * value for name, value in CURVE_TRUTH.items()}

    def run_peer():
        table = pd.read_csv(path, engine="pyarrow")
        return optimize.curve_fit(
            evaluate_curve, table["t"], table["y"], list(start.values()), jac=compute_curve_jacobian
        )[0]

    run_symdescent = lambda: [*map(sd.fit(f"y = {CURVE}", path, start).params.get, start)]  # noqa: E731
    return Benchmark(
        {SYMDESCENT: run_symdescent, "pandas, curve_fit": run_peer},
        tolerance=1e-6,
        clean_up=directory.cleanup,
    )


def compare_on_new_formulas(build_formula, run_symdescent, run_peer):
    """Each call gets a formula that no cache has seen."""
    counts = itertools.count(2), itertools.count(2)
    implementations = {
        SYMDESCENT: lambda: run_symdescent(build_formula(next(counts[0]))),
        "SymPy": lambda: run_peer(build_formula(next(counts[1]))),
    }
    return Benchmark(
        implementations,
        extract_result=lambda expression: np.array(expression.subs({a: 0.3, b: 0.2}), dtype=float),
    )


@register_row("other-convexity", "a proof that a new formula in one variable is convex", 2)
def prepare_convexity_proof():
    return compare_on_new_formulas(
        lambda k: sp.exp(k * a) + (a - k) ** 4,
        lambda expr: sp.Integer(sd.Cost(expr).convexity().verdict == "convex"),
        lambda expr: sp.Integer(sp.is_convex(expr, a)),
    )


@register_row("other-compile", "compiling a new formula in two variables, and its first gradient", 2)
def prepare_compilation():
    first = time.time_ns() % 10**12  # new to the cache on disk too
    counts = itertools.count(first), itertools.count(first)

    def build_formula(a, b, k, xp):
        return (a * xp.exp(-(1 + k / 2**40) * b) - 1) ** 2 + xp.sin(a * b) / (2 + a**2)

    def run_peer(k):
        return np.asarray(jax.jit(jax.grad(lambda x: build_formula(*x, k, jnp)))(np.array([0.3, 0.2])))

    run_symdescent = lambda: sd.Cost(build_formula(a, b, next(counts[0]), sp)).compile().gradient([0.3, 0.2])  # noqa: E731
    return Benchmark({SYMDESCENT: run_symdescent, "JAX": lambda: run_peer(next(counts[1]))})


@register_row("other-derive", "the Hessian of a new formula in two variables", 2)
def prepare_symbolic_hessian():
    return compare_on_new_formulas(
        lambda k: (a * sp.exp(-k * b) - 1) ** 2 + sp.sin(a * b + k) / (k + a**2),
        lambda expr: sd.Cost(expr).hessian(),
        lambda expr: sp.hessian(expr, [a, b]),
    )


@register_row("other-taylor", "a Taylor polynomial of order 8 of a new formula", 2)
def prepare_taylor_polynomial():
    return compare_on_new_formulas(
        lambda k: sp.exp(sp.sin(k * a)) / (k + a),
        lambda expr: sd.taylor(expr, {a: 0}, 8),
        lambda expr: sp.series(expr, a, 0, 9).removeO(),
    )
