"""The protocol of the nonsmooth solvers: a generator yields iterates and returns an `OptimalityResult`."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from symdescent.analysis.nonsmooth_terms import mark_as_smooth
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.constants import DEFAULT_RELATIVE_TOLERANCE
from symdescent.solvers.core.method import SolverRun
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.optimality.check import run_optimality_check
lazy from symdescent.solvers.smooth.subproblem import minimize_subproblem

_CHUNK_FLOP_COUNT = 10**9  # about 0.1 s, the latency of Ctrl-C


class Iterate(NamedTuple):
    x: np.ndarray
    fun: float
    subgradient: np.ndarray


# The first iterate is the initial point, and the result describes the last.
type IterateGenerator = Generator[Iterate, None, OptimalityResult]


def build_problem_treated_as_smooth(problem: Problem, kernel: Kernel | None = None) -> Problem:
    """Return `problem` with its cost marked as smooth, or with `kernel` as its cost."""
    kernel = kernel or problem.kernel.create_kernel_for_form(mark_as_smooth(problem.kernel.form))
    return Problem(kernel, None, (problem.lower, problem.upper) if problem.is_bounded else None, problem.seed)


def check_smooth_optimality(
    problem: Problem, x: np.ndarray, relative_tolerance: float = DEFAULT_RELATIVE_TOLERANCE
) -> OptimalityResult:
    return run_optimality_check(problem, x, relative_tolerance, None, 0, minimize_subproblem)


def advance_inner_run_one_chunk(run: SolverRun) -> bool:
    """Advance `run` by one chunk, and return whether it has further steps to take."""
    progress, step_count = run.progress, _CHUNK_FLOP_COUNT // (run.step_flop_count + 1) + 1
    progress.chunk_end = min(max(progress.nit, 0) + step_count, run.max_iter)
    run.advance_chunk()
    return progress.status == Status.RUNNING and progress.nit < run.max_iter
