"""Times the implementations of one benchmark in interleaved rounds, and checks that their results agree."""

import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

SYMDESCENT = "symdescent"
ROUND_COUNT = 5
COOLDOWN_SECONDS = 0.15  # long enough for the previous implementation's threads to stop spinning
ROUND_SECONDS = 0.1


@dataclass
class Benchmark:
    implementations: dict[str, Callable[[], object]]
    tolerance: float = 1e-9  # relative to the largest entry of symdescent's result
    extract_result: Callable[[object], object] = lambda result: result  # runs outside the timing
    hardware_limits: dict[str, Callable[[], object]] = field(default_factory=dict)  # timed, but not peers
    round_count: int = ROUND_COUNT
    clean_up: Callable[[], object] = lambda: None


@dataclass
class Row:
    name: str
    description: str
    target_speedup: float
    prepare_benchmark: Callable[[], Benchmark]


ROWS: list[Row] = []


def register_row(name: str, description: str, target_speedup: float, *arguments: object) -> Callable:
    """Decorate a function that prepares a benchmark from `arguments`."""

    def register_function(prepare: Callable[..., Benchmark]) -> Callable[..., Benchmark]:
        ROWS.append(Row(name, description, target_speedup, lambda: prepare(*arguments)))
        return prepare

    return register_function


def flatten_arrays(value: object) -> np.ndarray:
    if isinstance(value, tuple | list):
        return np.concatenate([*map(flatten_arrays, value)])
    return np.ravel(value)


def format_duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def measure_best_times(benchmark: Benchmark) -> dict[str, float]:
    """The best time of each implementation, in seconds, after one warm-up call."""
    results = {
        name: flatten_arrays(benchmark.extract_result(call()))
        for name, call in benchmark.implementations.items()
    }
    for name, result in results.items():
        error = abs(result - results[SYMDESCENT]).max() / abs(results[SYMDESCENT]).max()
        if not error <= benchmark.tolerance:
            raise AssertionError(f"{name} differs from {SYMDESCENT} by {error:.1e}")
    calls = benchmark.implementations | benchmark.hardware_limits
    best_times = dict.fromkeys(calls, np.inf)
    for _ in range(benchmark.round_count):
        for name, call in calls.items():
            time.sleep(COOLDOWN_SECONDS)
            deadline = time.perf_counter() + ROUND_SECONDS
            while time.perf_counter() < deadline:
                best_times[name] = min(best_times[name], timeit.timeit(call, number=1))
    benchmark.clean_up()
    return best_times
