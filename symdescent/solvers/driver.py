"""Resolves the method, runs it, and restarts a failed automatic solve."""

from collections.abc import Iterator

from symdescent.errors import Error
from symdescent.solvers import method_selection
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.restarts import select_best_restart
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.core.resumable_run import ResumableRun
from symdescent.solvers.core.status import Status
from symdescent.solvers.method_selection import MethodChoice
from symdescent.solvers.registry import convert_to_method
from symdescent.solvers.run_loop import RunCallback, run_method, run_to_completion

_DEFAULT_OPTIONS = SolverOptions()
_COST_TIE_FRACTION = 0.01  # final costs within this fraction of a run's total decrease count as equal


def solve_problem(
    problem: Problem,
    method: Method | type[Method] | str = "auto",
    options: SolverOptions = _DEFAULT_OPTIONS,
    callback: RunCallback | None = None,
    monitor: RunCallback | None = None,
) -> SolverResult:
    """`callback` is called at every iterate after the first; `monitor` about ten times a second."""
    method, reason = resolve_method(problem, method, options)
    result = run_and_export_state(method.start_run(problem, options), method, reason, callback, monitor)
    if not reason or result.success:
        return result
    attempts = _generate_restart_results(result, callback, monitor)
    return select_best_restart(
        result, attempts, _is_lower_cost_or_successful_tie, is_final=lambda best: best.success
    )


def run_and_export_state(
    run: SolverRun, method: Method, reason: str, callback: RunCallback | None, monitor: RunCallback | None
) -> SolverResult:
    result = run_to_completion(run, method, reason, callback, monitor)
    if isinstance(run, ResumableRun):
        result.method_state = run.export_state()
    return result


def resolve_method(
    problem: Problem, method: Method | type[Method] | str, options: SolverOptions
) -> MethodChoice:
    if isinstance(method, str) and method == "auto":
        return method_selection.select_method(problem, options)
    method = convert_to_method(method)
    if options.is_stochastic and not method.supports_batches:
        raise Error(
            f"{method.name} uses all the rows in each step, so it takes no batch_size, epochs or replace. "
            "Omit them, or choose a first-order method such as 'adam'."
        )
    return MethodChoice(method, "")


def _generate_restart_results(
    failed: SolverResult, callback: RunCallback | None, monitor: RunCallback | None
) -> Iterator[SolverResult]:
    for restart in method_selection.generate_reseeded_restarts(failed):
        result = run_method(
            restart.problem, restart.method, restart.options, restart.reason, callback, monitor
        )
        if result.status in (Status.INTERRUPTED, Status.STOPPED):
            return
        yield result


def _is_lower_cost_or_successful_tie(attempt: SolverResult, best: SolverResult) -> bool:
    """A lower cost wins, and success breaks a tie."""
    margin = _COST_TIE_FRACTION * (best.history.fun[0] - best.fun)
    return (attempt.success and attempt.fun <= best.fun + margin) or attempt.fun < best.fun - margin
