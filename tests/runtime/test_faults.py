"""Fault injection and concurrency: the cache and the thread pool, in real processes."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import MODELS, generate_values

import symdescent as sd
from symdescent.backends.cpu import cache, loader
from symdescent.solvers.core import initial_point
from symdescent.solvers.core import problem as problem_module

PROGRAM = """
import sys, symdescent as sd
print(sd.Cost("sum((y - a)^2)", "a").compile({"y": [1, 2, 6]}).value([2]), "numba" in sys.modules)
"""
COMPILED, LOADED = "17.0 True", "17.0 False"


def start_process(cache_directory, program=PROGRAM):
    environment = os.environ | {"SYMDESCENT_CACHE": str(cache_directory)}
    return subprocess.Popen(
        [sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, text=True
    )


def run_process(cache_directory, program=PROGRAM):
    return start_process(cache_directory, program).communicate()[0].strip()


def test_concurrent_processes_write_one_cache_entry(tmp_path):
    processes = [start_process(tmp_path / "cache") for _ in range(8)]
    assert {process.communicate()[0].strip() for process in processes} <= {COMPILED, LOADED}
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert run_process(tmp_path / "cache") == LOADED


def test_interrupted_write_and_truncated_entry_are_cache_misses(tmp_path):
    crashing_program = "import os, pathlib; pathlib.Path.replace = lambda *paths: os._exit(1)" + PROGRAM
    assert run_process(tmp_path, crashing_program) == ""
    (temporary_file,) = tmp_path.iterdir()
    assert run_process(tmp_path) == COMPILED
    (entry,) = set(tmp_path.iterdir()) - {temporary_file}
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run_process(tmp_path) == COMPILED
    assert run_process(tmp_path) == LOADED


def test_unwritable_cache_falls_back_to_compiling(tmp_path):
    (tmp_path / "file").touch()
    assert run_process(tmp_path / "file" / "cache") == COMPILED


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMDESCENT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("corrupt", [lambda content: b"", lambda content: content[:-1] + b"!"])
def test_corrupt_entry_is_detected(cache_directory, corrupt):
    cache.write_entry("key", b"code")
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert cache.read_entry("key") is None


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="POSIX permissions")
def test_cache_has_owner_only_permissions(cache_directory):
    cache.write_entry("key", b"code")
    (entry,) = cache_directory.iterdir()
    assert (
        cache_directory.stat().st_mode & 0o077,
        entry.stat().st_mode & 0o077,
        cache.read_entry("key"),
    ) == (
        0,
        0,
        b"code",
    )
    entry.chmod(0o666)
    assert cache.read_entry("key") is None


def test_cache_evicts_the_least_recently_used_entry(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for timestamp, key in enumerate(["first", "second"]):
        cache.write_entry(key, bytes(1000))
        os.utime(cache_directory / f"{key}.kernel", (timestamp, timestamp))
    (cache_directory / "notes.txt").write_bytes(bytes(5000))
    cache.read_entry("first")
    cache.write_entry("third", bytes(1000))
    assert sorted(path.name for path in cache_directory.iterdir()) == [
        "first.kernel",
        "notes.txt",
        "third.kernel",
    ]


def test_cache_key_includes_the_toolchain(cache_directory, monkeypatch):
    source = "def kernel(x: Floats) -> None:\n    x[0] = 20270104.0\n"
    loader.load_generated_function(source, "kernel")
    monkeypatch.setattr(loader, "_build_toolchain_cache_key", lambda: "another Numba")
    loader.load_generated_function(source, "kernel")
    assert len(list(cache_directory.iterdir())) == 2


def test_new_data_and_sizes_compile_nothing():
    cost = MODELS["logistic"].build_cost("index")
    cost.compile(generate_values()).gradient(np.ones(3))
    loaded_count = len(loader._loaded_functions)
    values = generate_values(rows=400, columns=9)
    cost.compile(values | {"X": np.asfortranarray(values["X"], dtype="f4")}).gradient(np.ones(9))
    assert len(loader._loaded_functions) == loaded_count


def solve_logistic(seed):
    """Large enough to use several threads."""
    values = generate_values(rows=60_000, columns=12, seed=seed)
    result = sd.minimize(MODELS["logistic"].build_cost("index"), data=values)
    assert result.success
    return result.x


def test_result_is_bitwise_independent_of_the_thread_count(monkeypatch):
    expected = solve_logistic(0)
    monkeypatch.setenv("SYMDESCENT_THREADS", "1")
    np.testing.assert_array_equal(solve_logistic(0), expected)


def test_solves_and_kernels_are_thread_safe():
    kernel = MODELS["logistic"].build_cost("index").compile(generate_values(rows=60_000, columns=12))
    points = np.random.default_rng(0).normal(size=(20, 12))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            list(pool.map(solve_logistic, range(4))), list(map(solve_logistic, range(4)))
        )
        np.testing.assert_array_equal(
            list(pool.map(kernel.gradient, points)), list(map(kernel.gradient, points))
        )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_multiprocessing_after_threads_were_used(method):
    cost, values = MODELS["logistic"].build_cost("index"), generate_values(rows=60_000, columns=12)
    expected = sd.minimize(cost, data=values)
    with multiprocessing.get_context(method).Pool(1) as pool:
        result = pool.apply_async(sd.minimize, [cost], {"data": values}).get(timeout=300)
    np.testing.assert_array_equal(result.x, expected.x)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_is_safe_while_another_thread_initializes_a_solve(monkeypatch):
    expected, complete_initial_point = solve_logistic(0), initial_point.complete_initial_point
    has_entered, may_continue = threading.Event(), threading.Event()

    def block_first_call(problem):
        if not has_entered.is_set():
            has_entered.set()
            may_continue.wait()
        return complete_initial_point(problem)

    monkeypatch.setattr(problem_module, "complete_initial_point", block_first_call)
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(solve_logistic, 0)
        try:
            assert has_entered.wait(60)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                np.testing.assert_array_equal(pool.apply_async(solve_logistic, [0]).get(timeout=60), expected)
        finally:
            may_continue.set()
    np.testing.assert_array_equal(future.result(), expected)


def test_solve_works_after_the_main_thread_exits():
    program = """
import threading, numpy as np, symdescent as sd
X = np.random.default_rng(0).normal(size=(300_000, 8))
def solve():
    print(sd.minimize("mean((X @ w - y)^2)", data={"X": X, "y": 3 * X[:, 0]}, wrt="w").x[0].round(9))
solve()
threading.Thread(target=lambda: (threading.main_thread().join(), solve())).start()
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert process.stdout.split() == ["3.0", "3.0"], process.stderr
