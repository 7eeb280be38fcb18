"""Thread counts, uninitialized memory, and the settings of Numba and BLAS in the user's process."""

import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS)
from threadpoolctl import threadpool_info, threadpool_limits

import symdescent as sd
from symdescent import threads
from symdescent.backends.cpu import loader
from symdescent.solvers.least_squares.workspace import LMWorkspace

TIMEOUT_SECONDS = 60


def run_script(script, **environment):
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@contextlib.contextmanager
def create_user_threads():
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        yield [
            lambda *call, pool=pool: pool.submit(*call).result(TIMEOUT_SECONDS) for pool in (first, second)
        ]


def test_blas_limit_is_restored_by_the_last_thread_to_finish():
    # The main thread is threadpoolctl's controlling thread here.
    with threadpool_limits(3, "blas"), create_user_threads() as (run_in_first, run_in_second):
        first_limit, second_limit = threads.limit_blas_to_one_thread(), threads.limit_blas_to_one_thread()
        run_in_first(first_limit.__enter__)
        run_in_second(second_limit.__enter__)
        run_in_first(first_limit.__exit__, None, None, None)
        counts_while_limited = run_in_second(get_blas_thread_counts)
        run_in_second(second_limit.__exit__, None, None, None)
        assert 1 in counts_while_limited
        assert get_blas_thread_counts() == {3}


def test_user_can_limit_blas_after_a_solve_in_another_thread():
    with create_user_threads() as (run_in_first, _):
        run_in_first(threads.limit_blas_to_one_thread()(lambda: None))
        with threadpool_limits(3, "blas"):
            assert get_blas_thread_counts() == {3}


@pytest.fixture
def local_blas(monkeypatch):
    """A BLAS whose thread count is thread-local, as MKL's is."""

    class State(threading.local):
        count = 4

    state = State()
    library = threads._BlasLibrary(lambda: state.count, lambda count: setattr(state, "count", count), True)
    monkeypatch.setattr(threads, "_find_blas_libraries", lambda: [library])
    return library


def test_thread_local_blas_limit_is_restored_in_each_thread(local_blas):
    with create_user_threads() as runners:
        limits = [threads.limit_blas_to_one_thread() for _ in runners]
        for run, limit in zip(runners, limits, strict=True):
            run(limit.__enter__)
            assert run(local_blas.get_thread_count) == 1
        for run, limit in zip(runners, limits, strict=True):
            run(limit.__exit__, None, None, None)
            assert run(local_blas.get_thread_count) == 4


def test_thread_local_blas_limit_reaches_workers(local_blas, monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 2)
    barrier, counts = threading.Barrier(2, timeout=TIMEOUT_SECONDS), {}

    def record_count(item, worker):
        barrier.wait()
        counts[worker] = local_blas.get_thread_count()

    with threads.limit_blas_to_one_thread():
        threads.run_in_parallel(record_count, 2)
    assert counts == {0: 1, 1: 1}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_child_forked_during_a_solve_gets_its_blas_threads_back(monkeypatch):
    counts = [4]
    library = threads._BlasLibrary(lambda: counts[-1], counts.append, False)
    monkeypatch.setattr(threads, "_find_blas_libraries", lambda: [library])
    with threads.limit_blas_to_one_thread():
        if not (process_id := os.fork()):
            os._exit(counts[-1])
        assert (os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), counts[-1]) == (4, 1)


@pytest.mark.parametrize(
    ("own_cap", "numba_cap", "expected"),
    [("", "", 8), ("", "3", 3), ("", "64", 8), ("", "many", 8), ("", "0", 8), ("5", "1", 5)],
)
def test_thread_count_follows_caps(monkeypatch, own_cap, numba_cap, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.setenv("SYMDESCENT_THREADS", own_cap)
    monkeypatch.setenv("NUMBA_NUM_THREADS", numba_cap)
    assert threads.get_thread_count() == expected


def test_joblib_worker_has_the_same_cache_key_and_a_thread_cap(monkeypatch):
    monkeypatch.delenv("SYMDESCENT_THREADS", raising=False)
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        describe_worker = joblib.delayed(
            lambda: (loader._build_toolchain_cache_key(), threads.get_thread_count())
        )
        assert joblib.Parallel(2)([describe_worker()]) == [(loader._build_toolchain_cache_key(), 1)]


def test_each_item_is_processed_once(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 4)
    items = []
    threads.run_in_parallel(lambda item, worker: items.append(item), 50_000)
    assert sorted(items) == list(range(50_000))


def test_error_in_a_worker_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 2)
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def fail_in_helper(item, worker):
        barrier.wait()
        if worker:
            raise KeyError(item)

    with pytest.raises(KeyError):
        threads.run_in_parallel(fail_in_helper, 2)


def test_disabled_jit_is_rejected_with_a_warm_cache():
    assert sd.minimize("(a - 2)^2").success
    script = "import symdescent as sd\ntry: sd.minimize('(a - 2)^2')\nexcept sd.Error as error: print(error)"
    assert "Unset NUMBA_DISABLE_JIT" in run_script(script, NUMBA_DISABLE_JIT="1")


def test_jit_disabled_by_the_program_is_rejected(monkeypatch, tmp_path):
    monkeypatch.setenv("SYMDESCENT_CACHE", str(tmp_path))
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    with pytest.raises(sd.Error, match="NUMBA_DISABLE_JIT"):
        sd.fit("y = a*x + 0.7310585", {"x": [1, 2, 3], "y": [2, 4, 7]})


ILP64_SCRIPT = """
import ctypes, os, numpy as np, symdescent as sd
from symdescent.backends.cpu import loader
dgemm = ctypes.CDLL(os.environ["ILP64_LIBRARY"]).scipy_dgemm_64_
requests = []
def get_address():
    requests.append(1)
    return ctypes.cast(dgemm, ctypes.c_void_p).value
loader.register_symbol_provider("scipy.linalg.cython_blas:dgemm", get_address)
X = np.random.default_rng(0).normal(size=(300, 40))
hessian = sd.Cost("sum(exp(X @ w))", wrt="w").compile({"X": X}).hessian(np.zeros(40))
print(bool(requests), np.allclose(hessian, X.T @ X))
"""


def test_kernels_work_with_ilp64_blas():
    """NumPy's wheels bundle an ILP64 OpenBLAS, which replaces SciPy's here."""
    paths = [library["filepath"] for library in threadpool_info()]
    paths = [path for path in paths if Path(path).name.startswith("libscipy_openblas64_")]
    if not paths:
        pytest.skip("no ILP64 OpenBLAS is loaded")
    assert run_script(ILP64_SCRIPT, ILP64_LIBRARY=paths[0]) == "True True"


@pytest.mark.parametrize("start", [{"k": 0.4}, {"a": 2.0}, {"k": 1.0, "c": 0.0}, None])
def test_partial_start_reads_no_uninitialized_workspace(start, monkeypatch):
    initialize, is_filled = LMWorkspace.__init__, []

    def record_workspace(workspace, *arguments):
        initialize(workspace, *arguments)
        is_filled.append(np.isnan(workspace._memory).all())

    monkeypatch.setattr(LMWorkspace, "__init__", record_workspace)
    x = np.linspace(0, 6, 25)
    result = sd.fit("y = a*exp(-k*x) + c", {"x": x, "y": 3 * np.exp(-0.7 * x) + 1}, start=start)
    assert dict(result.params) == pytest.approx({"a": 3, "k": 0.7, "c": 1})
    assert set(is_filled) == {True}  # by conftest.py
