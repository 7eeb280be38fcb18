"""What `minimize` does around any method: options, history, callbacks, output and input validation."""

import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import symdescent as sd

ROSENBROCK, START = "(1 - a)^2 + 100*(b - a^2)^2", [-1.2, 1.0]


def compute_rosenbrock(x):
    return (1 - x[..., 0]) ** 2 + 100 * (x[..., 1] - x[..., 0] ** 2) ** 2


@pytest.mark.parametrize("method", ["newton", "lbfgs", sd.Newton(safeguard=False)], ids=str)
def test_tol_0_runs_exactly_max_iter_steps(method):
    for step_count in (0, 3, 100):
        result = sd.minimize(ROSENBROCK, START, method=method, tol=0, max_iter=step_count)
        assert (result.status, result.nit, len(result.history.x)) == ("finished", step_count, step_count + 1)
        assert result.success == (step_count == 100)


def test_reaching_max_iter_is_a_failure():
    result = sd.minimize(ROSENBROCK, START, max_iter=3)
    assert (result.status, result.success, result.nit) == ("max_iter", False, 3)
    assert "NOT CONVERGED" in str(result)


@pytest.mark.parametrize("stop", ["gradient", "cost", "step"])
def test_stop_rule_ends_run_at_first_satisfying_iterate(stop):
    result = sd.minimize(ROSENBROCK, START, method="newton", stop=stop, tol=1e-2)
    history, kernel = result.history, sd.Cost(ROSENBROCK).compile()
    measures = {
        "gradient": [np.linalg.norm(kernel.gradient(x)) for x in history.x],
        "cost": abs(np.diff(compute_rosenbrock(history.x))),
        "step": np.linalg.norm(np.diff(history.x, axis=0), axis=1),
    }[stop]
    assert measures[-1] < 1e-2 <= min(measures[:-1])
    assert (result.status, result.success) == ("stopped", False)


def test_long_history_is_subsampled_and_keeps_endpoints():
    result = sd.minimize(ROSENBROCK, START, method=sd.GD(1e-4), tol=0, max_iter=10_001)
    history = result.history
    assert len(history.k) <= 2049
    assert (history.k[0], history.k[-1], len(set(np.diff(history.k[256:-1])))) == (0, 10_001, 1)
    assert history.k[:257].tolist() == list(range(257))
    assert (history.x[0].tolist(), history.x[-1].tolist()) == (START, result.x.tolist())
    assert history.fun == pytest.approx(compute_rosenbrock(history.x))
    shorter = sd.minimize(ROSENBROCK, START, method=sd.GD(1e-4), tol=0, max_iter=history.k[500])
    assert np.array_equal(shorter.x, history.x[500])


def test_result_survives_pickle_and_converts_to_frame():
    result = pickle.loads(pickle.dumps(sd.minimize(ROSENBROCK, fixed={"a": 2})))
    assert result.params == {"b": pytest.approx(4), "a": 2}
    assert result.problem.kernel.value(result.x) == result.fun
    pytest.importorskip("pandas")
    assert result.history.to_frame()["b"].tolist() == result.history.x[:, 0].tolist()


def test_callback_receives_every_iterate_and_can_stop_run():
    iterates = []
    result = sd.minimize(ROSENBROCK, START, callback=iterates.append)
    assert [iterate.nit for iterate in iterates] == list(range(1, result.nit + 1))
    assert np.array_equal([iterate.x for iterate in iterates], sd.minimize(ROSENBROCK, START).history.x[1:])
    stopped = sd.minimize(ROSENBROCK, START, callback=lambda iterate: iterate.params["a"] > 0)
    assert stopped.status == "stopped"
    assert stopped.history.x[-2, 0] <= 0 < stopped.x[0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("row_count", [10, 400_000])  # the larger runs on threads, behind a callback
def test_ctrl_c_returns_best_point(row_count):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
    keywords = {"data": {"y": np.linspace(1, 2, row_count)}, "method": "lbfgs", "tol": 0}
    sd.minimize("mean(cosh(a - y))", {"a": 5}, max_iter=2, **keywords)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        result = sd.minimize("mean(cosh(a - y))", {"a": 5}, max_iter=10**15, **keywords)
    finally:
        timer.cancel()
    assert (result.status, result.success) == ("interrupted", False)
    assert result.fun == result.problem.kernel.value(result.x) <= result.history.fun.min()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_verbose_prints_derivation_rule_iterates_and_status(capsys):
    data = {"x": [1, 2, 3], "y": [3, 5, 7]}
    sd.minimize("mean((y - a*x - b)^2)", {"a": 0}, data=data, fixed={"b": 1}, method="newton", verbose=True)
    text = capsys.readouterr().out
    offsets = [
        text.index(part) for part in ("∂J/∂a", "Update rule (Newton)", "Iterates", "Converged", "a    = 2")
    ]
    assert offsets == sorted(offsets)
    assert "bᵢ" not in text


def test_cached_run_imports_neither_numba_nor_scipy():
    sd.minimize(ROSENBROCK, START)
    code = f"import symdescent, sys; symdescent.minimize({ROSENBROCK!r}, {START}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numba", "scipy"} & set(modules.split())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"start": [1, 2, 3]}, "start has 3 numbers"),
        ({"start": [1e200, 0]}, "at the start, a = 1e\\+200"),
        ({"start": START, "bounds": {"a": (0, 1)}}, "a = -1.2 is outside its bounds"),
        ({"bounds": {"a": (1, 0)}}, "No value of a"),
        ({"bounds": {"a": 1}}, "bounds of a must be a pair"),
        ({"bounds": {"c": (0, 1)}}, "bounds gives c"),
        ({"bounds": {"a": (0, 1)}, "fixed": {"a": 2}}, "a is fixed outside"),
        ({"method": "simplex"}, "lbfgs.*not 'simplex'"),
        ({"method": "newton", "batch_size": 2}, "takes no batch_size"),
        ({"stop": "never"}, "stop must be"),
        ({"tol": -1}, "tol must be"),
        ({"max_iter": 2.5}, "max_iter must be"),
        ({"seed": -1}, "seed must be"),
        ({"callback": 3}, "callback must be"),
    ],
)
def test_invalid_arguments_raise_error(keywords, message):
    with pytest.raises(sd.Error, match=message):
        sd.minimize(ROSENBROCK, **keywords)
