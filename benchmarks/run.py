"""Runs symdescent beside its peers and prints a table of speedups: `python benchmarks/run.py [row ...]`."""

import importlib
import os
import sys
from pathlib import Path

# BLAS picks its best kernel for this processor, for symdescent and the peers alike.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ["JAX_ENABLE_X64"] = "1"

import harness  # noqa: E402  (NumPy reads the variables above when it loads)


def main(name_prefixes: list[str]) -> None:
    for path in sorted(Path(__file__).parent.glob("rows_*.py")):
        importlib.import_module(path.stem)

    print("| Row | Work | symdescent | Fastest peer | Speedup | Target | Hardware limit |")
    print("|---|---|---|---|---|---|---|")
    for row in sorted(harness.ROWS, key=lambda row: row.name):
        if name_prefixes and not row.name.startswith(tuple(name_prefixes)):
            continue
        benchmark = row.prepare_benchmark()
        times = harness.measure_best_times(benchmark)
        durations = {name: harness.format_duration(seconds) for name, seconds in times.items()}
        peer = min(benchmark.implementations.keys() - {harness.SYMDESCENT}, key=times.__getitem__)
        speedup = times[peer] / times[harness.SYMDESCENT]
        cells = [
            f"`{row.name}`",
            row.description,
            durations[harness.SYMDESCENT],
            f"{peer} {durations[peer]}",
            f"{speedup:.3g} (below target)" if speedup < row.target_speedup else f"{speedup:.3g}",
            f"{row.target_speedup:g}",
            ", ".join(f"{name} {durations[name]}" for name in benchmark.hardware_limits),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
