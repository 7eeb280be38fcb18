"""One evaluation of a cost and its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import SYMDESCENT, Benchmark, flatten_arrays, register_row
from samples import (
    CURVE,
    CURVE_TRUTH,
    LOGISTIC,
    evaluate_curve,
    generate_classification_data,
    generate_noisy_curve,
)
from scipy.special import expit

import symdescent as sd


def bind_jitted(function, *arguments):
    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(compiled(*arguments))


def compare_with_jax(text, start, data, compute_loss, **other_peers):
    """`compute_loss` takes a list of the parameters, then the data."""
    kernel, x = sd.Cost(text).compile(data, start), flatten_arrays(list(start.values()))
    peer = bind_jitted(jax.value_and_grad(compute_loss), list(start.values()), *data.values())
    return Benchmark({SYMDESCENT: lambda: kernel.value_and_gradient(x), "JAX": peer, **other_peers})


def build_bandwidth_limit(array):
    """BLAS on all cores, with nothing to compute."""
    values = array.ravel(order="K")
    return {"one read": lambda: values @ values}


def build_flop_limit(flop_count):
    """The time of `flop_count` flops at the rate of a large square matrix product."""
    side = round((flop_count / 2) ** (1 / 3))
    square, out = np.ones((side, side)), np.empty((side, side))
    return {"BLAS": lambda: np.matmul(square, square, out=out)}


def compute_logistic_loss(parameters, X, y):
    z = X @ parameters[0]
    return jnp.sum(jnp.logaddexp(0, z) - y * z)


@register_row("kernel-logistic", "logistic value and gradient, 200,000×50", 2.5, 200_000, 50)
@register_row("kernel-logistic-tall", "the same, 1,000,000×8", 3, 1_000_000, 8)
@register_row("kernel-logistic-wide", "the same, 20,000×500", 1.5, 20_000, 500)
@register_row("other-columns", "logistic value and gradient, 150,001×37, column-major", 2, 150_001, 37, "F")
@register_row("other-short", "logistic value and gradient, 700×6,003", 2, 700, 6003)
@register_row("other-small", "logistic value and gradient, 300×7", 2, 300, 7)
@register_row("other-tenfold", "logistic value and gradient, 2,000,000×50", 2, 2_000_000, 50)
def prepare_logistic_gradient(n, d, order="C"):
    X, y, w = generate_classification_data(n, d, order)

    def run_numpy():
        z = X @ w
        small = np.exp(-abs(z))
        return np.sum(np.maximum(z, 0) + np.log1p(small)) - y @ z, (expit(z) - y) @ X

    benchmark = compare_with_jax(LOGISTIC, {"w": w}, {"X": X, "y": y}, compute_logistic_loss, NumPy=run_numpy)
    benchmark.hardware_limits = build_bandwidth_limit(X)
    return benchmark


@register_row("kernel-curve", "exponential plus Gaussian, RSS and gradient, 1,000,000 rows", 5)
def prepare_curve_gradient():
    t, y = generate_noisy_curve(1_000_000)
    start = {name: 1.1 * value for name, value in CURVE_TRUTH.items()}
    benchmark = compare_with_jax(
        f"sum((y - ({CURVE}))^2)",
        start,
        {"t": t, "y": y},
        lambda p, t, y: jnp.sum((y - evaluate_curve(t, *p, jnp)) ** 2),
    )
    benchmark.hardware_limits = build_bandwidth_limit(np.array([t, y]))
    return benchmark


@register_row("kernel-hessian", "logistic Hessian, 200,000×50", 2.5)
def prepare_logistic_hessian():
    X, y, w = generate_classification_data(200_000, 50)
    kernel = sd.Cost(LOGISTIC, "w").compile({"X": X, "y": y})

    def compute_gram_matrix(X, w, xp, sigmoid):
        p = sigmoid(X @ w)
        scaled = X * xp.sqrt(p * (1 - p))[:, None]
        return scaled.T @ scaled

    implementations = {
        SYMDESCENT: lambda: kernel.hessian(w),
        "JAX": bind_jitted(lambda X, w: compute_gram_matrix(X, w, jnp, jax.nn.sigmoid), X, w),
        "NumPy": lambda: compute_gram_matrix(X, w, np, expit),
    }
    return Benchmark(implementations, hardware_limits=build_flop_limit(2 * X.size * 50))


@register_row("kernel-network", "tanh network, 50,000×64, 32 hidden, value and gradient", 1.5)
def prepare_network_gradient():
    X, y, _ = generate_classification_data(50_000, 64)
    rng = np.random.default_rng(0)
    start = {"W": rng.normal(size=(64, 32)) / 8, "b": rng.normal(size=32), "v": rng.normal(size=32) / 6}

    def compute_loss(p, X, y):
        return jnp.mean((jnp.tanh(X @ p[0] + p[1]) @ p[2] - y) ** 2)

    benchmark = compare_with_jax("mean((tanh(X @ W + b) @ v - y)^2)", start, {"X": X, "y": y}, compute_loss)
    benchmark.hardware_limits = build_flop_limit(4 * X.size * 32)
    return benchmark


@register_row("kernel-softmax", "softmax, 50,000×64, 10 classes, value and gradient", 1.5)
def prepare_softmax_gradient():
    X, rng = generate_classification_data(50_000, 64)[0], np.random.default_rng(0)
    data = {"X": X, "Y": np.eye(10)[rng.integers(0, 10, len(X))]}

    def compute_loss(p, X, Y):
        Z = X @ p[0]
        return jnp.sum(jax.nn.logsumexp(Z, axis=1)) - jnp.sum(Y * Z)

    text = "sum(log(sum(exp(X @ W), axis=1))) - sum(Y*(X @ W))"
    benchmark = compare_with_jax(text, {"W": rng.normal(size=(64, 10)) / 8}, data, compute_loss)
    benchmark.hardware_limits = build_bandwidth_limit(X)
    return benchmark


@register_row("scale-ratings", "ratings factorisation, 1,000,000 ratings, rank 16, value and gradient", 2)
def prepare_ratings_gradient():
    rng, n = np.random.default_rng(0), 1_000_000
    data = {"user": rng.integers(0, 6000, n), "item": rng.integers(0, 4000, n), "r": rng.normal(size=n)}
    start = {"U": rng.normal(size=(6000, 16)), "V": rng.normal(size=(4000, 16))}

    def compute_loss(p, user, item, r):
        return jnp.sum((r - jnp.sum(p[0][user] * p[1][item], axis=1)) ** 2)

    text = "sum((r[i] - sum(U[user[i], k]*V[item[i], k], (k, 0, m-1)))^2, (i, 0, n-1))"
    return compare_with_jax(text, start, data, compute_loss)


@register_row("other-huber", "Huber value and gradient, 123,457×19", 2)
def prepare_huber_gradient():
    X, y, w = generate_classification_data(123_457, 19)

    def compute_loss(p, X, y):
        r = abs(X @ p[0] - y)
        return jnp.mean(jnp.where(r <= 1, r**2 / 2, r - 0.5))

    text = "mean(where(abs(X @ w - y) <= 1, (X @ w - y)^2/2, abs(X @ w - y) - 1/2))"
    return compare_with_jax(text, {"w": w}, {"X": X, "y": y}, compute_loss)


@register_row("other-factorisation", "dense factorisation, 3,000×700, rank 12, value and gradient", 2)
def prepare_factorization_gradient():
    rng = np.random.default_rng(0)
    start, data = (
        {"U": rng.normal(size=(3000, 12)), "V": rng.normal(size=(700, 12))},
        {"M": generate_classification_data(3000, 700)[0]},
    )
    return compare_with_jax(
        "norm(U @ V.T - M)^2", start, data, lambda p, M: jnp.sum((p[0] @ p[1].T - M) ** 2)
    )


@register_row("other-chain", "chained Rosenbrock, 100,000 parameters, value and gradient", 2)
def prepare_chained_rosenbrock_gradient():
    def compute_loss(p):
        return jnp.sum(100 * (p[0][1:] - p[0][:-1] ** 2) ** 2 + (1 - p[0][:-1]) ** 2)

    text = "sum(100*(w[j+1] - w[j]^2)^2 + (1 - w[j])^2, (j, 0, d-2))"
    return compare_with_jax(text, {"w": np.random.default_rng(0).normal(size=100_000)}, {}, compute_loss)


@register_row("other-pairs", "pairwise potential, 2,000 points in 3 dimensions, value and gradient", 2)
def prepare_pairwise_gradient():
    def compute_loss(p):
        return jnp.sum(jnp.exp(-jnp.sum((p[0][:, None] - p[0]) ** 2, axis=2)))

    text = "sum(exp(-sum((P[i, c] - P[j, c])^2, (c, 0, k-1))), (j, 0, m-1), (i, 0, m-1))"
    return compare_with_jax(text, {"P": np.random.default_rng(0).normal(size=(2000, 3))}, {}, compute_loss)
