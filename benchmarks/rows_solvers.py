"""Whole calls of `sd.minimize`. Peers may stop at five or six digits, where we go on to eight."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import SYMDESCENT, Benchmark, register_row
from rows_kernels import bind_jitted
from samples import LOGISTIC, ROSENBROCK, evaluate_rosenbrock, generate_classification_data
from scipy import optimize, sparse
from scipy.special import expit
from sklearn import linear_model

import symdescent as sd

MEAN_LOGISTIC = LOGISTIC.replace("sum", "mean")
PENALIZED_LOGISTIC = LOGISTIC + " + lambda*norm(w)^2"
warnings.simplefilter("ignore")


def build_optax_loop(optimizer, compute_loss):
    """An Optax loop under `lax.scan`, with one step per batch."""

    def run_loop(x, batches, *data):
        def take_step(carry, batch):
            updates, state = optimizer.update(jax.grad(compute_loss)(carry[0], batch, *data), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(take_step, (x, optimizer.init(x)), batches)[0][0]

    return run_loop


def build_mean_loss(X, y):
    return lambda w: np.mean(np.logaddexp(0, X @ w) - y * (X @ w))


@register_row("solve-adam", "100,000 Adam steps on Rosenbrock", 1)
def prepare_adam():
    start, loop = (
        np.array([-1.2, 1.0]),
        build_optax_loop(optax.adam(1e-3), lambda x, _: evaluate_rosenbrock(x)),
    )
    implementations = {
        SYMDESCENT: lambda: sd.minimize(ROSENBROCK, start, method=sd.Adam(1e-3), max_iter=100_000, tol=0).x,
        "Optax": bind_jitted(loop, start, np.zeros(100_000)),
    }
    return Benchmark(implementations, tolerance=1e-3)


@register_row("solve-sgd", "per-row SGD, logistic, 200,000×50, 3 epochs", 3)
def prepare_sgd():
    X, y, _ = generate_classification_data(200_000, 50)
    peer = linear_model.SGDClassifier(
        "log_loss",
        penalty=None,
        fit_intercept=False,
        learning_rate="constant",
        eta0=1e-3,
        max_iter=3,
        tol=None,
    )
    options = {"wrt": "w", "data": {"X": X, "y": y}, "method": sd.SGD(1e-3), "epochs": 3, "tol": 0}
    implementations = {
        SYMDESCENT: lambda: sd.minimize(MEAN_LOGISTIC, **options).x,
        "scikit-learn": lambda: peer.fit(X, y).coef_[0],
    }
    return Benchmark(implementations, tolerance=1e-2, extract_result=build_mean_loss(X, y))


@register_row("solve-batches", "Adam in batches of 32, one epoch of the same", 3)
def prepare_minibatch_adam():
    X, y, _ = generate_classification_data(200_000, 50)

    def compute_loss(w, rows, X, y):
        z = X[rows] @ w
        return jnp.mean(jnp.logaddexp(0, z) - y[rows] * z)

    loop, rng, device_data = (
        jax.jit(build_optax_loop(optax.adam(1e-3), compute_loss)),
        np.random.default_rng(0),
        jax.device_put((X, y)),
    )
    options = {
        "wrt": "w",
        "data": {"X": X, "y": y},
        "method": sd.Adam(1e-3),
        "batch_size": 32,
        "epochs": 1,
        "tol": 0,
    }
    implementations = {
        SYMDESCENT: lambda: sd.minimize(MEAN_LOGISTIC, **options).x,
        "Optax": lambda: np.asarray(
            loop(np.zeros(50), rng.permutation(len(y)).reshape(-1, 32), *device_data)
        ),
    }
    return Benchmark(implementations, tolerance=1e-2, extract_result=build_mean_loss(X, y))


def build_sklearn_solvers(X, y, tolerances):
    def build_solver(name):
        model = linear_model.LogisticRegression(
            solver=name, tol=tolerances[name], fit_intercept=False, max_iter=1000
        )
        return lambda: model.fit(X, y).coef_[0]

    return {f"scikit-learn {name}": build_solver(name) for name in tolerances}


@register_row("solve-logistic", "penalised logistic regression to convergence, 200,000×50", 3, 200_000, 50)
@register_row("other-solve-small", "penalised logistic regression to convergence, 600×13", 2, 600, 13)
@register_row("other-solve-wide", "penalised logistic regression to convergence, 5,000×700", 2, 5000, 700)
def prepare_logistic_regression(n, d):
    X, y, _ = generate_classification_data(n, d)
    tolerances = {"lbfgs": 1e-8, "newton-cg": 1e-7, "newton-cholesky": 1e-6, "liblinear": 1e-6}
    tolerances |= {"sag": 1e-5, "saga": 1e-5} if d < 100 else {}
    implementations = {
        SYMDESCENT: lambda: sd.minimize(PENALIZED_LOGISTIC, wrt="w", data={"X": X, "y": y, "lambda": 0.5}).x,
        **build_sklearn_solvers(X, y, tolerances),
    }
    return Benchmark(implementations, tolerance=1e-4, round_count=2)


@register_row("solve-lasso", "lasso to convergence, 2,000×5,000, λ a tenth of the largest", 2, 0.1)
@register_row("solve-lasso-small-penalty", "the same, λ a hundredth of the largest", 2, 0.01)
def prepare_lasso(penalty_fraction):
    import skglm

    rng = np.random.default_rng(0)
    X = np.asfortranarray(rng.normal(size=(2000, 5000)))  # the peers' preferred layout
    y = X[:, :100] @ rng.normal(size=100) + rng.normal(size=2000)
    penalty = penalty_fraction * abs(y @ X).max() / 2000
    peers = {
        "skglm": skglm.Lasso(penalty, fit_intercept=False, tol=1e-7),
        "scikit-learn": linear_model.Lasso(penalty, fit_intercept=False, tol=1e-8, copy_X=False),
    }
    text, data = "norm(X @ w - y)^2/(2*n) + lambda*norm(w, 1)", {"X": X, "y": y, "lambda": penalty}
    implementations = {name: lambda peer=peer: peer.fit(X, y).coef_ for name, peer in peers.items()}
    return Benchmark(
        {SYMDESCENT: lambda: sd.minimize(text, wrt="w", data=data).x, **implementations}, tolerance=1e-5
    )


@register_row("other-ridge", "ridge regression, 100,003×41", 2)
def prepare_ridge():
    X, y, _ = generate_classification_data(100_003, 41)
    text, peer = (
        "norm(X @ w - y)^2 + lambda*norm(w)^2",
        linear_model.Ridge(3.0, fit_intercept=False, copy_X=False),
    )
    run_symdescent = lambda: sd.minimize(text, wrt="w", data={"X": X, "y": y, "lambda": 3.0}).x  # noqa: E731
    return Benchmark({SYMDESCENT: run_symdescent, "scikit-learn": lambda: peer.fit(X, y).coef_})


@register_row("solve-rosenbrock", "Rosenbrock to convergence, repeated", 10)
def prepare_rosenbrock():
    def value_and_gradient(x):
        a, b = x
        return evaluate_rosenbrock(x), np.array([2 * (a - 1) - 400 * a * (b - a * a), 200 * (b - a * a)])

    implementations = {
        SYMDESCENT: lambda: sd.minimize(ROSENBROCK, [-1.2, 1.0]).x,
        "SciPy BFGS": lambda: optimize.minimize(value_and_gradient, [-1.2, 1.0], jac=True, method="BFGS").x,
    }
    return Benchmark(implementations, tolerance=1e-6)


@register_row("other-root", "a root of two equations, repeated", 2)
def prepare_root():
    def evaluate_system(x):
        return [x[0] ** 2 + x[1] ** 2 - 4, np.exp(x[0]) + x[1] - 1], [[2 * x[0], 2 * x[1]], [np.exp(x[0]), 1]]

    implementations = {
        SYMDESCENT: lambda: sd.root(["a^2 + b^2 - 4", "exp(a) + b - 1"], [1, -1]).x,
        "SciPy hybr": lambda: optimize.root(evaluate_system, [1, -1], jac=True).x,
    }
    return Benchmark(implementations, tolerance=1e-7)


@register_row("scale-sparse", "sparse penalised logistic regression, 500,000×100,000, 30 non-zeros a row", 4)
def prepare_sparse_logistic_regression():
    rng, n, d = np.random.default_rng(0), 500_000, 100_000
    columns, starts = rng.integers(0, d, 30 * n, dtype="i4"), np.arange(0, 30 * n + 1, 30, dtype="i4")
    X = sparse.csr_array((rng.normal(size=30 * n), columns, starts), shape=(n, d))
    X.sum_duplicates()
    y = (rng.random(n) < expit(X @ rng.normal(0, 0.3, d))).astype(float)
    implementations = {
        SYMDESCENT: lambda: sd.minimize(PENALIZED_LOGISTIC, wrt="w", data={"X": X, "y": y, "lambda": 0.5}).x,
        **build_sklearn_solvers(X, y, {"lbfgs": 1e-11, "newton-cg": 1e-10, "liblinear": 1e-7}),
    }
    return Benchmark(implementations, tolerance=1e-4, round_count=2)


@register_row("scale-cluster", "logistic regression, 1,000,000×50, on two worker processes", 2)
def prepare_cluster():
    import dask.array as da
    from dask_glm import algorithms
    from distributed import Client

    client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    X, y = client.persist(
        [
            da.from_array(array, (250_000, -1)[: array.ndim])
            for array in generate_classification_data(1_000_000, 50)[:2]
        ]
    )
    implementations = {
        SYMDESCENT: lambda: sd.minimize(LOGISTIC, wrt="w", data={"X": X, "y": y}).x,
        "dask-glm Newton": lambda: algorithms.newton(X, y, tol=1e-6),
    }
    return Benchmark(implementations, tolerance=1e-4, round_count=2, clean_up=client.shutdown)
