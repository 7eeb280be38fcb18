"""A new Python process that solves one problem, from start to exit."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile

from harness import SYMDESCENT, Benchmark, register_row

# {} takes a new number for a cost that was never seen.
SYMDESCENT_PROGRAM = """
import symdescent as sd
print(*sd.minimize("(1 - a)^2 + {}*(b - a^2)^2", [-1.2, 1.0]).x)
"""
PEER_PROGRAM = """
import jax.numpy as jnp, optimistix as optx
cost = lambda x, _: (1 - x[0])**2 + {}*(x[1] - x[0]**2)**2
print(*optx.minimise(cost, optx.BFGS(rtol=1e-8, atol=1e-8), jnp.array([-1.2, 1.0])).value.tolist())
"""


@register_row("process-seen", "a new process solves Rosenbrock, cost seen before", 1.3, False, False)
@register_row("process-new", "a new process solves a cost never seen before", 1, True, False)
@register_row("process-first", "the very first run after installing", 0.15, False, True)
def prepare_process(is_new, is_first):
    cache_directory, factors = tempfile.mkdtemp(), itertools.count(100, int(is_new))

    def run_program(program, clears_cache=False):
        if clears_cache:
            shutil.rmtree(cache_directory, ignore_errors=True)
        command = [sys.executable, "-c", program.format(next(factors))]
        process = subprocess.run(
            command, env=os.environ | {"SYMDESCENT_CACHE": cache_directory}, capture_output=True, check=True
        )
        return [float(word) for word in process.stdout.split()]

    implementations = {
        SYMDESCENT: lambda: run_program(SYMDESCENT_PROGRAM, is_first),
        "JAX + Optimistix": lambda: run_program(PEER_PROGRAM),
    }
    return Benchmark(
        implementations, tolerance=1e-6, round_count=3, clean_up=lambda: shutil.rmtree(cache_directory)
    )
