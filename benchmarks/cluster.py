"""Time and traffic of one logistic gradient on a LocalCluster: `python benchmarks/cluster.py`."""

import time

import dask.array as da
import numpy as np
import psutil
from distributed import Client
from samples import LOGISTIC

import symdescent as sd

CALL_COUNT = 20
# Rows, parameters and blocks.
CASES = [
    (100_000, 50, 2),
    (1_000_000, 50, 2),
    (8_000_000, 50, 2),
    (100_000, 5000, 2),
    (100_000, 50, 20),
    (100_000, 50, 100),
]


def count_sent_bytes() -> int:
    return sum(interface.bytes_sent for interface in psutil.net_io_counters(pernic=True).values())


def main() -> None:
    print("| Workers | Rows | Parameters | Blocks | Time | Traffic |\n|---|---|---|---|---|---|")
    for worker_count in 1, 2:
        with Client(n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
            for n, d, blocks in CASES if worker_count == 2 else CASES[:3]:
                X = da.random.default_rng(0).random((n, d), chunks=(n // blocks, d))
                kernel, w = sd.Cost(LOGISTIC, "w").compile({"X": X, "y": X[:, 0].round()}), np.zeros(d)
                kernel.gradient(w)
                start_time, start_bytes = time.perf_counter(), count_sent_bytes()
                for _ in range(CALL_COUNT):
                    kernel.gradient(w)
                seconds, size = (
                    (time.perf_counter() - start_time) / CALL_COUNT,
                    (count_sent_bytes() - start_bytes) / CALL_COUNT,
                )
                case = f"{worker_count} | {n:,} | {d:,} | {blocks}"
                print(f"| {case} | {seconds * 1e3:.0f} ms | {size / 1e3:.0f} kB |", flush=True)


if __name__ == "__main__":
    main()
