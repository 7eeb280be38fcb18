"""How time and memory grow with the rows: `python benchmarks/growth.py`. It needs some 3 GB."""

import timeit
import tracemalloc

import run  # noqa: F401  (sets the BLAS variables before NumPy loads)

# isort: split
import numpy as np
from harness import format_duration
from samples import CURVE, CURVE_TRUTH, LOGISTIC, generate_classification_data, generate_noisy_curve

import symdescent as sd

NEAR_TRUTH = {name: 1.1 * value for name, value in CURVE_TRUTH.items()}


def build_table_generator(columns):
    return lambda n: dict(zip("Xy", generate_classification_data(n, columns), strict=False))


def generate_signal(n):
    return dict(zip("ty", generate_noisy_curve(n), strict=True))


def generate_multiclass_data(n):
    rows = build_table_generator(64)(n)
    return {"X": rows["X"], "Y": np.eye(10)[np.arange(n) % 10]}


def generate_groups(n):
    t = np.tile(np.linspace(0, 5, 30), n // 30)
    noise = np.random.default_rng(0).normal(0, 0.02, n)
    return {"t": t, "y": 3 * np.exp(-t) + noise, "g": np.arange(n) // 30}


def generate_regression_data(n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, n)).T
    y = X[:, :100] @ rng.normal(size=100) + rng.normal(size=n)
    return {"X": X, "y": y, "lambda": np.array(0.1 * abs(y @ X).max() / n)}


def prepare_kernel(text, start, method="value_and_gradient"):
    def bind_data(data):
        compiled = sd.Cost(text).compile(data, start)
        x = np.concatenate([np.ravel(array) for array in start.values()])
        return lambda: getattr(compiled, method)(x)

    return bind_data


def prepare_solve(text, **options):
    return lambda data: lambda: sd.minimize(text, wrt="w", data=data, **options)


def prepare_fit(model, start, **options):
    return lambda data: lambda: sd.fit(model, data, start, **options)


def generate_weights(*shape):
    return np.random.default_rng(0).normal(size=shape) / 8


MEAN = LOGISTIC.replace("sum", "mean")
NETWORK = (
    "mean((tanh(X @ W + b) @ v - y)^2)",
    {"W": generate_weights(64, 32), "b": generate_weights(32), "v": generate_weights(32)},
)
SOFTMAX = "sum(log(sum(exp(X @ W), axis=1))) - sum(Y*(X @ W))", {"W": generate_weights(64, 10)}
WORKLOADS = {
    "logistic gradient, 50 columns": (
        200_000,
        build_table_generator(50),
        prepare_kernel(LOGISTIC, {"w": generate_weights(50)}),
    ),
    "the same, 8 columns": (
        1_000_000,
        build_table_generator(8),
        prepare_kernel(LOGISTIC, {"w": generate_weights(8)}),
    ),
    "the same, 500 columns": (
        20_000,
        build_table_generator(500),
        prepare_kernel(LOGISTIC, {"w": generate_weights(500)}),
    ),
    "curve gradient": (1_000_000, generate_signal, prepare_kernel(f"sum((y - ({CURVE}))^2)", NEAR_TRUTH)),
    "logistic Hessian": (
        200_000,
        build_table_generator(50),
        prepare_kernel(LOGISTIC, {"w": generate_weights(50)}, "hessian"),
    ),
    "network gradient": (50_000, build_table_generator(64), prepare_kernel(*NETWORK)),
    "softmax gradient": (50_000, generate_multiclass_data, prepare_kernel(*SOFTMAX)),
    "per-row SGD": (
        200_000,
        build_table_generator(50),
        prepare_solve(MEAN, method=sd.SGD(1e-3), epochs=3, tol=0),
    ),
    "Adam in batches": (
        200_000,
        build_table_generator(50),
        prepare_solve(MEAN, method="adam", batch_size=32, epochs=1, tol=0),
    ),
    "penalised logistic regression": (
        200_000,
        build_table_generator(50),
        prepare_solve(LOGISTIC + " + norm(w)^2/2"),
    ),
    "lasso, 5,000 columns": (
        2000,
        generate_regression_data,
        prepare_solve("norm(X @ w - y)^2/(2*n) + lambda*norm(w, 1)"),
    ),
    "curve fit": (1_000_000, generate_signal, prepare_fit(f"y = {CURVE}", NEAR_TRUTH)),
    "fits by groups of 30 rows": (
        300_000,
        generate_groups,
        prepare_fit("y = a*exp(-b*t)", {"a": 1, "b": 0.5}, by="g"),
    ),
}


def measure_time_and_memory(data, prepare):
    """The best time, and the peak allocation as a fraction of the data size."""
    call = prepare(data)
    seconds = min(timeit.repeat(call, number=1, repeat=6))
    tracemalloc.start()
    prepare(data)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / sum(array.nbytes for array in data.values())


if __name__ == "__main__":
    print("| Work | Rows | Time | With ten times the rows | Growth | Peak allocation / data size |")
    print("|---|---|---|---|---|---|")
    for name, (rows, generate_data, prepare) in WORKLOADS.items():
        (small, _), (large, memory_fraction) = (
            measure_time_and_memory(generate_data(n), prepare) for n in (rows, 10 * rows)
        )
        cells = (
            name,
            f"{rows:,}",
            format_duration(small),
            format_duration(large),
            f"{large / small:.1f}",
            f"{memory_fraction:.1%}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
