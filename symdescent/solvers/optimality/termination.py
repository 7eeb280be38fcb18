"""Combines the solver's status with the optimality check into the final status and message."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from symdescent.solvers.core.method import SolverRun
from symdescent.solvers.core.progress import History
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.optimality.advice import select_status_hint
lazy from symdescent.solvers.optimality.verification import InnerSolver, verify_end_point

_STATUS_MESSAGES = {
    Status.FINISHED: "Completed the requested number of steps ({nit}).",
    Status.STOPPED: "The stopping criterion was met at step {nit}.",
    Status.MAX_ITER: "Reached the iteration limit ({nit}).",
    Status.STALLED: "The method stalled at step {nit}.",
    Status.DIVERGED: "The iterates diverged by step {nit}. x is the best iterate.",
    Status.OSCILLATING: "The iterates oscillate without decreasing the cost.",
    Status.UNBOUNDED: "The cost is unbounded below, so it has no minimum.",
    Status.LEFT_DOMAIN: "The iterates left the domain of the cost by step {nit}. x is the best iterate.",
    Status.INTERRUPTED: "Interrupted at step {nit}. x is the best iterate.",
}
_BEST_POINT_STATUSES = Status.DIVERGED, Status.LEFT_DOMAIN, Status.INTERRUPTED

_MIN_GROWTH_CHECK_STEP_COUNT = 1000  # in a shorter run, growth may be the approach to a distant minimum
_MIN_RECENT_GROWTH_RATIO = 1.1  # over the second half of the run: the entry has not converged
_MIN_TOTAL_GROWTH_RATIO = 30  # since the start: the entry has left the problem's initial scale
_RELATIVE_ROUNDOFF = 1e-12  # a smaller relative difference of costs is no difference
_MAX_FINAL_DECREASE = 1e-6  # of the last step, relative to the whole run; this selects only the advice
_MAX_OSCILLATION_ASYMMETRY = 1e-6  # of the costs at both ends of a step, relative to its midpoint's depth


class FinalStatus(NamedTuple):
    """The leading fields of `SolverResult`."""

    x: np.ndarray
    fun: float
    status: Status
    success: bool
    message: str
    nit: int
    history: History


def determine_final_status(
    run: SolverRun,
    optimality: OptimalityResult | None,
    check_optimality: Callable[[np.ndarray], OptimalityResult],
    minimize_profile: InnerSolver,
    is_method_automatic: bool = False,
) -> FinalStatus:
    """`optimality` is the result of checking the last iterate, or None if it has not been checked."""
    progress = run.progress
    status, fun, nit = progress.status, progress.fun, progress.nit
    history, success = progress.build_history(), False
    if status in _BEST_POINT_STATUSES or not math.isfinite(fun):
        x, fun, message = progress.best_x, progress.best_fun, _format_status_message(status, nit)
    elif status == Status.UNBOUNDED:
        x, message = progress.last_x, _format_status_message(status, nit)
    else:
        x = progress.last_x
        optimality = optimality or check_optimality(x)
        success = optimality.status == Status.CONVERGED
        if not success and status in (Status.STOPPED, Status.MAX_ITER) and _is_last_step_oscillating(run):
            status = Status.OSCILLATING
        if optimality.status != Status.STALLED and status not in (Status.FINISHED, Status.STOPPED):
            status, message = optimality.status, optimality.reason
        else:
            status = Status.STALLED if status == Status.CONVERGED else status
            message = f"{_format_status_message(status, nit)} {optimality.reason}".strip()
    if _needs_verification(run, status, success, optimality):
        history, classification = verify_end_point(
            run.problem, history, status == Status.UNBOUNDED, minimize_profile
        )
        if history.k[-1] != nit:
            x, fun, nit = history.x[-1].copy(), float(history.fun[-1]), int(history.k[-1])
        if classification:
            verified = classification.build_optimality_result(run.problem, x, np.zeros(len(x)))
            status, success, message = verified.status, False, verified.reason
    if not success and (
        hint := select_status_hint(status, is_method_automatic, _does_cost_appear_bounded_below(run))
    ):
        message += f" {run.get_status_hint(status) or hint}"
        if status in (Status.MAX_ITER, Status.STALLED) and (label := _find_diverging_parameter_label(run)):
            message += f" {label} is still growing in magnitude, so the cost may have no minimum."
    return FinalStatus(x, fun, status, success, message, nit, history)


def _needs_verification(
    run: SolverRun, status: Status, success: bool, optimality: OptimalityResult | None
) -> bool:
    if optimality is None or optimality.is_certified or run.problem.kernel.form.outputs:  # a root has outputs
        return False
    return success or (status in (Status.STALLED, Status.UNBOUNDED) and math.isfinite(run.progress.fun))


def _does_cost_appear_bounded_below(run: SolverRun) -> bool:
    """Whether the cost has stopped changing, as a logistic loss does on separable data."""
    costs = run.progress.build_history().fun
    if run.progress.status == Status.UNBOUNDED or len(costs) < 2:
        return False
    return bool(costs[-1] >= 0 or costs[-2] - costs[-1] <= _MAX_FINAL_DECREASE * (costs[0] - costs[-1]))


def _format_status_message(status: Status, nit: int) -> str:
    return _STATUS_MESSAGES.get(status, "").format(nit=nit)


def _find_diverging_parameter_label(run: SolverRun) -> str | None:
    """Return the label of the largest entry, if it has grown far and monotonically in a long run."""
    if run.progress.nit < _MIN_GROWTH_CHECK_STEP_COUNT:
        return None
    magnitudes = abs(run.progress.build_history().x)
    index = int(np.argmax(magnitudes[-1]))
    recent_magnitudes = magnitudes[len(magnitudes) // 2 :, index]
    is_diverging = (
        (np.diff(recent_magnitudes) >= 0).all()
        and recent_magnitudes[-1] > _MIN_RECENT_GROWTH_RATIO * recent_magnitudes[0]
        and recent_magnitudes[-1] > _MIN_TOTAL_GROWTH_RATIO * max(magnitudes[0].max(), 1)
    )
    return run.problem.format_entry_label(index) if is_diverging else None


def _is_last_step_oscillating(run: SolverRun) -> bool:
    """Whether the cost is equal at both ends of the last step, and lower at its midpoint."""
    progress = run.progress
    if progress.nit < 1 or run.record_interval > 1 or run.options.is_stochastic:
        return False
    previous_cost = run.problem.compute_value_and_gradient(progress.previous_x)[0]
    midpoint_cost = run.problem.compute_value_and_gradient((progress.previous_x + progress.last_x) / 2)[0]
    depth = min(previous_cost, progress.fun) - midpoint_cost
    return (
        depth > _RELATIVE_ROUNDOFF * abs(midpoint_cost)
        and abs(previous_cost - progress.fun) < _MAX_OSCILLATION_ASYMMETRY * depth
    )
