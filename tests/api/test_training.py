"""`resume_from`, `validation_data` and `max_stall_epochs`."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import symdescent as sd
from symdescent.cli import main

ROSENBROCK = "(1 - a)^2 + 100*(b - a^2)^2"
RSS = sd.Cost("sum((X @ w - y)^2)", wrt="w")
LASSO = sd.Cost("sum((X @ w - y)^2) + lam*sum(abs(w))", wrt="w")
ADAGRAD_NORM = sd.Rule(["s = s + sum(g^2)", "theta = theta - 0.9^epoch*g/sqrt(s)"], {"s": 0})


def make_data(seed, row_count=30):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 11))
    return {"X": X, "y": X[:, 0] + 2 * rng.normal(size=row_count)}


TRAINING, VALIDATION = make_data(0), make_data(1, 200)


def compute_rss(data, points):
    return ((points @ data["X"].T - data["y"]) ** 2).sum(axis=-1)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    "method", [sd.SGD("0.001/sqrt(k)"), sd.Adam(0.01), sd.Nadam(), ADAGRAD_NORM], ids=repr
)
def test_three_plus_four_epochs_equal_seven(method, replace, tmp_path):
    settings = {"data": TRAINING, "method": method, "batch_size": 8, "seed": 3, "replace": replace}
    expected, first = sd.minimize(RSS, epochs=7, **settings), sd.minimize(RSS, epochs=3, **settings)
    sd.save_result(first, tmp_path / "run.symdescent")
    for previous in (
        first,
        first,
        sd.load_result(tmp_path / "run.symdescent"),
        pickle.loads(pickle.dumps(first)),
    ):
        for keywords in {}, settings:
            result = sd.minimize(RSS, resume_from=previous, epochs=4, **keywords)
            assert (result.nit, result.status, result.fun) == (28, "finished", expected.fun)
            np.testing.assert_array_equal(result.history.k, expected.history.k)
            np.testing.assert_array_equal(result.history.x, expected.history.x)


def test_repeated_resumption_within_epochs_equals_one_run():
    settings = {"data": TRAINING, "method": sd.Adam(0.01), "batch_size": 8, "bounds": {"w": (-0.1, 0.1)}}
    result, steps = sd.minimize(RSS, max_iter=0, **settings), []
    for count in 1, 2, 6, 0, 3, 5:
        result = sd.minimize(
            RSS, resume_from=result, max_iter=count, callback=lambda state: steps.append(state.nit)
        )
    np.testing.assert_array_equal(result.x, sd.minimize(RSS, max_iter=17, **settings).x)
    assert steps == list(range(1, 18))


@pytest.mark.parametrize("method", ["gd", "momentum", "lbfgs", "bfgs", "cg", "fista"])
def test_full_batch_method_continues_with_its_state(method):
    settings = {"start": [-1.2, 1], "method": method, "tol": 0}
    first = pickle.loads(pickle.dumps(sd.minimize(ROSENBROCK, max_iter=5, **settings)))
    result = sd.minimize(ROSENBROCK, resume_from=first, max_iter=7, **settings)
    np.testing.assert_array_equal(
        result.history.x, sd.minimize(ROSENBROCK, max_iter=12, **settings).history.x
    )


@pytest.mark.parametrize("method", ["auto", "lbfgs", sd.Adam(0.01)], ids=repr)
def test_resumed_run_converges(method):
    first = sd.minimize(ROSENBROCK, [-1.2, 1], method=method, max_iter=5)
    result = sd.minimize(ROSENBROCK, resume_from=first)
    assert result.success and result.nit == result.history.k[-1] > 5
    np.testing.assert_allclose(result.x, 1, atol=1e-6)
    assert sd.minimize(ROSENBROCK, resume_from=result).success


def test_resumed_run_takes_new_rate_and_data():
    first = sd.minimize(RSS, data=TRAINING, method=sd.Momentum(0.001, 0.5), max_iter=1, tol=0)
    result = sd.minimize(RSS, data=VALIDATION, method=sd.Momentum(0.002, 0.5), resume_from=first, max_iter=1)
    gradient = 2 * VALIDATION["X"].T @ (VALIDATION["X"] @ first.x - VALIDATION["y"])
    np.testing.assert_allclose(result.x, first.x - 0.002 * (0.5 * first.x / -0.001 + gradient))


def test_automatic_rate_decays_over_whole_run(capsys):
    """Stopping a run of 7 epochs early leaves its schedule unchanged."""
    settings = {"data": TRAINING, "batch_size": 8, "epochs": 7}
    first = sd.minimize(RSS, callback=lambda state: state.nit == 12, **settings)
    result = sd.minimize(RSS, resume_from=first, epochs=4, verbose=True)
    np.testing.assert_array_equal(result.x, sd.minimize(RSS, **settings).x)
    assert "K = 28" in capsys.readouterr().out


def test_history_of_repeated_resumption_is_bounded():
    result = sd.minimize(ROSENBROCK, [-1.2, 1], method=sd.GD(1e-4), max_iter=2000, tol=0)
    for _ in range(5):
        result = sd.minimize(ROSENBROCK, resume_from=result, max_iter=2000, tol=0)
    assert len(result.history.k) <= 4096 and result.history.k[[0, 1, -1]].tolist() == [0, 1, 12000]


@pytest.mark.parametrize(
    ("keywords", "pattern"),
    [
        ({"resume_from": "run.symdescent"}, "load_result"),
        ({"method": "gd"}, "state of Adam"),
        ({"start": {"w": 5}}, "Omit start"),
        ({"data": {"X": TRAINING["X"]}}, "data has no 'y'"),
        ({"validation_data": {"X": TRAINING["X"]}}, "validation_data has no 'y'"),
        ({"validation_data": {"X": np.ones((3, 2)), "y": np.ones(3)}}, "11"),
        ({"validation_data": VALIDATION | {"y": np.full(200, np.nan)}}, "In validation_data.*NaN"),
        ({"max_stall_epochs": 0}, "max_stall_epochs must be"),
    ],
)
def test_invalid_argument_is_rejected(keywords, pattern):
    first = sd.minimize(RSS, data=TRAINING, method="adam", max_iter=2)
    with pytest.raises(sd.Error, match=pattern):
        sd.minimize(RSS, **{"resume_from": first} | keywords)


def test_run_without_usable_state_is_rejected():
    diverged = sd.minimize(RSS, data=TRAINING, method=sd.GD(1))
    with pytest.raises(sd.Error, match="'diverged'"):
        sd.minimize(RSS, resume_from=diverged)
    first = sd.minimize(RSS, data=TRAINING, method="adam", max_iter=2)
    first.method_state = None  # as in a file of an earlier version
    with pytest.raises(sd.Error, match="does not hold the state m"):
        sd.minimize(RSS, resume_from=first)


def test_validation_cost_is_recorded_stored_and_plotted():
    pytest.importorskip("matplotlib").use("Agg")
    result = sd.minimize(LASSO, data=TRAINING | {"lam": 3}, validation_data=VALIDATION)
    history = pickle.loads(pickle.dumps(result)).history
    expected = compute_rss(VALIDATION, history.x) + 3 * abs(history.x).sum(axis=1)
    np.testing.assert_allclose(history.to_frame()["validation_fun"], expected)
    ax = result.plot()
    np.testing.assert_allclose(ax.lines[1].get_ydata(), expected)
    assert ax.get_legend().texts[1].get_text() == "Proximal, validation"


@pytest.mark.parametrize(("batch_size", "steps_per_epoch"), [(None, 1), (8, 4)])
def test_early_stopping_returns_best_epoch(batch_size, steps_per_epoch):
    settings = {"data": TRAINING, "method": sd.GD(0.001), "batch_size": batch_size}
    points = sd.minimize(RSS, epochs=100, **settings).history.x[::steps_per_epoch]
    costs = compute_rss(VALIDATION, points)
    last = next(epoch for epoch in range(100) if epoch - costs[: epoch + 1].argmin() == 3)
    best = costs[: last + 1].argmin()
    stopping = {"epochs": 100, "validation_data": VALIDATION, "max_stall_epochs": 3}
    first = sd.minimize(RSS, epochs=int(best) + 1, **settings)
    for result in sd.minimize(RSS, **settings, **stopping), sd.minimize(RSS, resume_from=first, **stopping):
        assert best > 0 and (result.status, result.success) == ("stopped", False)
        assert result.nit == last * steps_per_epoch and f"step {best * steps_per_epoch}," in result.message
        np.testing.assert_array_equal(result.x, points[best])
        assert result.fun == pytest.approx(compute_rss(TRAINING, result.x))
    np.testing.assert_array_equal(sd.minimize(RSS, resume_from=result, epochs=2).x, points[last + 2])


def test_early_stopping_without_validation_data_watches_training_cost():
    result = sd.minimize(RSS, data=TRAINING, method=sd.SGD(0.001), epochs=500, max_stall_epochs=2)
    assert result.status == "stopped" and result.fun == result.history.fun.min() == result.history.fun[-3]
    assert sd.minimize(ROSENBROCK, [-1.2, 1], max_stall_epochs=2).status == "converged"


def test_validation_keeps_fixed_values_and_may_omit_a_group():
    training, validation = {"g": [0, 1, 2], "y": [1, 2, 3]}, {"g": [1, 0], "y": [5, 1]}
    settings = {"wrt": ["a", "b"], "fixed": {"b": 1}, "validation_data": validation}
    result = sd.minimize("sum((a[g] + b - y)^2)", data=training, **settings)
    np.testing.assert_allclose(result.history.validation_fun[[0, -1]], [16, 9])


def test_command_line_resumes_and_validates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in ("train", TRAINING), ("validation", VALIDATION):
        pd.DataFrame(data["X"]).add_prefix("x").assign(y=data["y"]).to_csv(f"{name}.csv", index=False)
    command = ["minimize", "sum((X @ w - y)^2)", "--wrt", "w", "--columns", "y=y,X=*", "--data", "train.csv"]
    options = "--method adam --batch-size 8 --epochs 3 --save run"
    assert main([*command, *options.split()]) == 0
    options = "--resume-from run --epochs 4 --validation-data validation.csv --max-stall-epochs 9 --save run"
    assert main([*command, *options.split()]) == 0
    history = sd.load_result(Path("run")).history
    expected = sd.minimize(RSS, data=TRAINING, method="adam", batch_size=8, epochs=7).x
    np.testing.assert_allclose(history.x[-1], expected)
    np.testing.assert_allclose(history.validation_fun, compute_rss(VALIDATION, history.x))
