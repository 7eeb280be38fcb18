"""Advances one run in chunks of bounded duration, and checks its last iterate for optimality."""

import functools
import math
import time
from collections.abc import Callable

import numpy as np

from symdescent.errors import Error
from symdescent.solvers.core.interrupts import DeferredInterrupt
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.general_check import check_optimality, minimize_profile
from symdescent.solvers.optimality.termination import determine_final_status

type RunCallback = Callable[[SolverRun], object]  # called between chunks; a true result stops the run

_FIRST_CHUNK_FLOP_COUNT = 10_000_000  # a few milliseconds
_STEP_OVERHEAD_FLOP_COUNT = 100  # bookkeeping, which dominates a tiny step
_CHUNK_SECONDS = 0.1  # the latency of Ctrl-C and of the progress display
_MAX_CHUNK_GROWTH = 8.0  # the duration of a short chunk is a poor predictor


def run_method(
    problem: Problem,
    method: Method,
    options: SolverOptions,
    reason: str = "",
    callback: RunCallback | None = None,
    monitor: RunCallback | None = None,
) -> SolverResult:
    """One run with no restarts. `reason` says why "auto" selected the method."""
    return run_to_completion(method.start_run(problem, options), method, reason, callback, monitor)


def run_to_completion(
    run: SolverRun,
    method: Method,
    reason: str = "",
    callback: RunCallback | None = None,
    monitor: RunCallback | None = None,
) -> SolverResult:
    """Advance, check and resume a run that `method` has started, until it ends."""
    progress, checked_iteration = run.progress, -1
    check = functools.partial(check_run_optimality, run)
    minimize = functools.partial(minimize_profile, method)
    try:
        while True:
            optimality = None
            _advance_until_stopped(run, callback, monitor)
            if progress.status not in (Status.CONVERGED, Status.STALLED) or progress.nit == checked_iteration:
                break
            checked_iteration = progress.nit
            optimality = check(progress.last_x)
            if optimality.status == Status.CONVERGED or not _try_resume_run(run, optimality):
                break
        termination = determine_final_status(
            run, optimality, check, minimize, is_method_automatic=bool(reason)
        )
    except KeyboardInterrupt:
        if not progress.best_fun < math.inf:
            raise
        progress.status = Status.INTERRUPTED
        termination = determine_final_status(run, None, check, minimize)
    return SolverResult(*termination, run.problem, run.options, method, reason)


def check_run_optimality(run: SolverRun, x: np.ndarray) -> OptimalityResult:
    """The method's own check if it decides, and otherwise the general one."""
    return run.check_optimality(x) or check_optimality(
        run.problem, x, run.relative_tolerance, run.last_evaluation, run.progress.nit
    )


def _try_resume_run(run: SolverRun, rejection: OptimalityResult) -> bool:
    status = run.progress.status
    run.progress.status = Status.RUNNING
    if run.progress.nit < run.max_iter and run.try_resume(rejection):
        return True
    run.progress.status = status
    return False


def _advance_until_stopped(run: SolverRun, callback: RunCallback | None, monitor: RunCallback | None) -> None:
    progress, interval = run.progress, run.record_interval
    interval_flop_count = interval * (run.step_flop_count + _STEP_OVERHEAD_FLOP_COUNT)
    interval_count = 1 if callback else max(1, _FIRST_CHUNK_FLOP_COUNT // interval_flop_count)
    while True:
        chunk_start, start_time = max(progress.nit, 0), time.perf_counter()
        progress.chunk_end = min((chunk_start // interval + interval_count) * interval, run.max_iter)
        with DeferredInterrupt(run.problem):
            run.advance_chunk()
        if progress.best_fun == math.inf:
            raise Error(
                f"The cost is {progress.fun} at the start, {run.problem.format_point(progress.last_x)}. "
                "Start where it is finite, or omit the start to have one selected."
            )
        if callback and progress.nit > chunk_start and callback(run) and progress.status == Status.RUNNING:
            progress.status = Status.STOPPED
        if progress.status != Status.RUNNING:
            return
        if progress.nit >= run.max_iter:
            is_count_requested = run.options.tol == 0 or run.options.epochs is not None
            progress.status = Status.FINISHED if is_count_requested else Status.MAX_ITER
            return
        if monitor:
            monitor(run)
        if not callback:
            duration = max(time.perf_counter() - start_time, _CHUNK_SECONDS / _MAX_CHUNK_GROWTH)
            interval_count = max(1, int(interval_count * _CHUNK_SECONDS / duration))
