"""Steps on single rows and on batches."""

import numpy as np
import pytest
import scipy.sparse

import symdescent as sd
from symdescent.solvers.first_order import runs

rng = np.random.default_rng(0)
N = 203
X, x, weights = rng.normal(size=(N, 5)), rng.uniform(0, 3, N), rng.random(N)
y = X @ [1, -2, 0.5, 0, 3] + rng.normal(size=N)
RIDGE = "sum((X @ w - y)^2) + 7*sum(w^2)"
TABLE = {"X": X, "y": y}
COSTS = {
    "ridge": (RIDGE, TABLE, {"w": 0.5}),
    "logistic": ("mean(log(1 + exp(X @ w)) - y*(X @ w)) + sum(w^2)/50", {"X": X, "y": y > 0}, {"w": 0.5}),
    "scale": ("n*log(s) + sum((y - m)^2)/(2*s^2)", {"y": y + 9}, {"m": 0.5, "s": 2}),
    "constants": (
        "sum(u*(y - a - b*(x - mean(x)))^2)/sum(u)",
        {"y": y + 3 * x, "x": x, "u": weights},
        {"a": 1, "b": 1},
    ),
    "one-based": ("sum((y[i] - sum(X[i, j]*w[j], (j, 1, d)))^2, (i, 1, n))", TABLE, {"w": 0.5}),
    "look-up": ("sum((y[i] - u[c[i]])^2, (i, 0, n - 1))", {"y": y + 9, "c": np.arange(N) % 3}, {"u": 1}),
    "ragged": ("sum((y[i] - sum(exp(a*x[j]), (j, 0, i)))^2, (i, 0, n - 1))", {"y": y, "x": x}, {"a": -9}),
    "sparse": (RIDGE, {"X": scipy.sparse.csr_array(X * (X > 0)), "y": y}, {"w": 0.5}),
    "factors": ("sum((U @ V - X)^2)", {"X": X}, {"U": X[:, :2], "V": np.ones((2, 5))}),
    "lags": (
        "sum((y[i] - sum(x[i + j]*w[j], (j, 0, 2)))^2, (i, 0, n - 1))",
        {"y": y, "x": np.append(x, [1, 2])},
        {"w": 0.5},
    ),
    "filter": (
        "sum(sum((sum(X[i, j + k]*w[k], (k, 0, 1)) - y[i])^2, (j, 0, d - 2)), (i, 0, n - 1))",
        TABLE,
        {"w": 0.5},
    ),
}


def record_row_weights(n, **options):
    """Return each step's weight on each row. The gradient of row i is the i-th unit vector."""
    result = sd.minimize("sum(X @ w)", {"w": 0}, data={"X": np.eye(n)}, method=sd.SGD(1), tol=0, **options)
    return -np.diff(result.history.x, axis=0) / n


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("name", COSTS)
def test_batch_gradients_of_one_epoch_average_to_full_gradient(name, size):
    cost, data, start = COSTS[name]
    steps = N // size
    # This rule accumulates the gradients of one epoch, and then steps once by their mean.
    rule = sd.Rule(["s = s + g", "theta = theta + where(k == K, s/K, 0)"], state={"s": 0}, K=steps)
    result = sd.minimize(cost, start, data=data, method=rule, batch_size=size, epochs=1, tol=0)
    first, last = result.history.x[[0, -1]]
    assert result.nit == steps
    assert last - first == pytest.approx(result.problem.kernel.gradient(first), rel=1e-9)


def test_epochs_are_reshuffled_and_short_batch_is_scaled_by_its_size():
    epochs = record_row_weights(10, batch_size=4, epochs=3).reshape(3, 3, 10) * np.array([[4], [4], [2]])
    np.testing.assert_allclose(epochs.sum(axis=1), 1)
    np.testing.assert_allclose(epochs.sum(axis=2), [[4, 4, 2]] * 3)
    assert len({epoch.round().tobytes() for epoch in epochs}) == 3


def test_shuffle_is_uniform_over_permutations():
    orders = record_row_weights(3, epochs=600).argmax(axis=1).reshape(600, 3)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 6
    assert ((counts - 100) ** 2 / 100).sum() < 20.5  # χ² on 5 degrees of freedom, at 0.001


def test_draws_with_replacement_are_independent_and_uniform():
    pairs = record_row_weights(3, epochs=600, replace=True).argmax(axis=1).reshape(900, 2)
    _, counts = np.unique(pairs, axis=0, return_counts=True)
    assert len(counts) == 9
    assert ((counts - 100) ** 2 / 100).sum() < 26.1
    np.testing.assert_allclose(record_row_weights(10, batch_size=4, epochs=2, replace=True).sum(axis=1), 1)


def test_iterates_depend_only_on_seed(monkeypatch):
    def solve(**options):
        return sd.minimize(RIDGE, {"w": 0}, data=TABLE, method="adam", batch_size=7, epochs=90, **options).x

    expected = solve(seed=1)
    assert not np.array_equal(solve(seed=2), expected)
    np.testing.assert_array_equal(solve(seed=1, callback=lambda state: None), expected)
    monkeypatch.setattr(runs, "_PAUSE_INTERVAL_FLOP_COUNT", 0)
    np.testing.assert_array_equal(solve(seed=1), expected)


@pytest.mark.parametrize("size", [N, 10 * N])
def test_batch_of_all_rows_equals_full_gradient_descent(size):
    options = {"data": TABLE, "tol": 0, "epochs": 20}
    batched = sd.minimize(RIDGE, {"w": 0}, method=sd.SGD(1e-3), batch_size=size, **options)
    full = sd.minimize(RIDGE, {"w": 0}, method=sd.GD(1e-3), **options)
    np.testing.assert_array_equal(batched.history.x, full.history.x)


@pytest.mark.parametrize("size", [1, 32])
@pytest.mark.parametrize("name", ["ridge", "logistic", "scale", "constants", "look-up"])
def test_automatic_rate_converges_at_any_batch_size(name, size):
    cost, data, start = COSTS[name]
    reference = sd.minimize(cost, start, data=data, method="newton")
    result = sd.minimize(cost, start, data=data, method="sgd", batch_size=size)
    assert result.x == pytest.approx(reference.x, abs=5e-3 * np.abs(reference.x).max())
    assert result.history.fun[-1] == pytest.approx(reference.problem.kernel.value(result.x))


@pytest.mark.parametrize(("factor", "unit"), [(1e-12, 1), (1 / N, 1e6), (1e12, 1e-6)])
def test_automatic_rate_is_scale_invariant(factor, unit):
    data = {"X": X * unit, "y": y, "c": factor}
    result = sd.minimize("c*sum((X @ w - y)^2)", {"w": 0}, data=data, method="sgd", epochs=200)
    assert result.x * unit == pytest.approx(np.linalg.lstsq(X, y)[0], abs=0.01)


def test_automatic_rate_recovers_from_divergence():
    outlier = np.r_[np.tile(x, 10), 300.0]  # a row that the first estimate is unlikely to see
    data = {"X": outlier[:, None], "y": 2 * outlier + np.r_[np.tile(y, 10), 0]}
    result = sd.minimize(RIDGE, {"w": 0}, data=data, method="sgd")
    assert result.x == pytest.approx(outlier @ data["y"] / (outlier @ outlier + 7), rel=0.01)


def test_large_row_major_and_column_major_data_give_same_steps():
    tall = {"X": np.tile(X, (300, 1)), "y": np.tile(y, 300)}
    for size in (1, 50_000):
        options = {"method": sd.SGD(1e-7), "batch_size": size, "epochs": 2}
        row_major = sd.minimize(RIDGE, {"w": 0}, data=tall, **options)
        column_major = sd.minimize(
            RIDGE, {"w": 0}, data=tall | {"X": np.asfortranarray(tall["X"])}, **options
        )
        assert (row_major.status, row_major.success) == ("finished", False)
        assert row_major.fun < row_major.history.fun[0]
        assert row_major.x == pytest.approx(column_major.x, rel=1e-9)


@pytest.mark.parametrize("size", [3, 32, 150])
@pytest.mark.parametrize(
    ("cost", "start"),
    [
        ("mean(log(1 + exp(X @ w)) - y*(X @ w))", {"w": 0}),
        ("sum((y[i] - w[0] - sum(X[i, j]*w[j], (j, 1, d)))^2, (i, 1, n))", {"w": 0}),
        ("mean((X @ w + b*(X @ v) - y)^2) + mean(exp(X @ (w*v)))", {"w": 0, "b": 1}),
    ],
)
def test_wide_strided_rows_give_same_steps_as_column_major_data(cost, start, size):
    local_rng = np.random.default_rng(1)
    wide = np.lib.stride_tricks.sliding_window_view(local_rng.normal(size=N + 36), 37)
    options = {"method": sd.Adam(0.01), "batch_size": size, "epochs": 2, "tol": 0}
    other_data = {"y": y > 0, "v": local_rng.normal(size=74)[::2] / 9}
    expected, *solutions = (
        sd.minimize(cost, start, data={"X": matrix, **other_data}, **options).x
        for matrix in (np.asfortranarray(wide), wide.copy(), wide, wide[::-1].copy()[::-1])
    )
    for solution in solutions:
        assert solution == pytest.approx(expected, rel=1e-7, abs=1e-10)


@pytest.mark.parametrize("cost", ["mean((X @ w - y)^2)", "mean((X @ w - y)^2)/s + log(s)"])
def test_background_start_evaluation_does_not_change_steps(cost, monkeypatch):
    """The second cost cannot start at zero, so its first steps must be discarded."""
    data = {"X": np.tile(X, (1500, 1)), "y": np.tile(y, 1500)}
    options = {"wrt": [name for name in "sw" if name in cost], "batch_size": 64, "epochs": 2, "tol": 0}
    overlapped = sd.minimize(cost, data=data, method="adam", **options)
    assert overlapped.problem.get_gradient_evaluator().uses_python_callback
    monkeypatch.setattr(runs.UpdateRuleRun, "_step_while_evaluating_start", lambda run, steps: None)
    sequential = sd.minimize(cost, overlapped.problem.start, data=data, method="adam", **options)
    for actual, expected in zip(overlapped.history[:4], sequential.history[:4], strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("thread_count", ["1", "2"])
@pytest.mark.parametrize(("value", "pattern"), [(np.nan, "missing"), (np.inf, "infinite")])
def test_short_run_rejects_nonfinite_data_despite_finite_cost(value, pattern, thread_count, monkeypatch):
    monkeypatch.setenv("SYMDESCENT_THREADS", thread_count)
    times = np.linspace(0, 5, 5000)
    times[4321] = value
    with pytest.raises(sd.Error, match=f"'t' has an? {pattern} value.* in row 4321"):
        sd.minimize("mean((exp(-a*t) - 0.5)^2)", {"a": 1}, data={"t": times}, batch_size=8, epochs=1)


def test_minibatch_run_succeeds_only_at_interpolating_minimum():
    true_weights, successes = np.arange(1.0, 6.0), []
    for epochs in range(1, 12):
        options = {"data": {"X": X, "y": X @ true_weights}, "method": sd.SGD(0.05), "batch_size": 4, "tol": 0}
        result = sd.minimize("mean((X @ w - y)^2)", wrt="w", epochs=epochs, **options)
        error = abs(result.x / true_weights - 1).max()
        assert error < 1e-7 if result.success else error > 1e-9
        successes.append(result.success)
    assert successes[-1] and not successes[0]


def test_stochastic_steps_respect_bounds():
    result = sd.minimize(RIDGE, {"w": 0}, data=TABLE, method="sgd", epochs=5, bounds={"w": (-1, 1)})
    assert np.abs(result.history.x).max() == 1


@pytest.mark.parametrize("options", [{}, {"epochs": 1}, {"max_iter": 40, "tol": 0}])
def test_sum_scaling_factor_appears_in_message_and_rule(options):
    result = sd.minimize(RIDGE, {"w": 0}, data=TABLE, method=sd.SGD(0.05), batch_size=2, **options)
    assert result.status == "diverged"
    assert f"n/b = {N}/2" in result.message
    assert "n/b" in str(result.method.build_update_rule(result.problem, result.options)[2])


def test_stochastic_step_between_equal_costs_is_not_oscillation():
    for seed in range(6):  # at this rate a step lands on its row's y, and 0 and 6 have equal cost
        options = {"data": {"y": [1, 2, 6]}, "method": sd.SGD(1 / 6), "max_iter": 1, "seed": seed}
        assert sd.minimize("sum((y - a)^2)", {"a": 0}, **options).status == "max_iter"


def test_mean_cost_message_omits_scaling_factor():
    result = sd.minimize("mean((X @ w - y)^2)", {"w": 0}, data=TABLE, method=sd.SGD(5))
    assert result.status == "diverged"
    assert "n/b" not in result.message


@pytest.mark.parametrize(
    ("cost", "pattern"),
    [
        ("a^2", "no rows of data"),
        ("sqrt(mean((y - a)^2))", "square root of such a sum"),
        ("log(sum(exp(a*y)))", "log of such a sum"),
        ("sum((y - a)^2)/sum(exp(a*y))", "two such sums"),
        ("(a - mean(y))^2", "not linear"),
    ],
)
def test_cost_that_is_not_sum_over_rows_is_rejected(cost, pattern):
    with pytest.raises(sd.Error, match=f"sum over rows plus a penalty.*{pattern}"):
        sd.minimize(cost, {"a": 1}, data={"y": y}, method="adam", batch_size=4)
