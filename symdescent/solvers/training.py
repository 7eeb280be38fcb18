"""Runs that resume an earlier one, record a validation cost, or stop early at their best iterate."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.progress import History, compute_history_capacity
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.core.resumable_run import ResumableRun
from symdescent.solvers.core.status import Status
from symdescent.solvers.driver import resolve_method, run_and_export_state, solve_problem
from symdescent.solvers.first_order.methods import GD
from symdescent.solvers.first_order.runs import UpdateRuleRun
from symdescent.solvers.run_loop import RunCallback, run_method

type CostFunction = Callable[[np.ndarray], float]

_ROW_FIELDS = ("k", "fun", "gradient_norm", "x", "validation_fun")  # of `History`


@dataclasses.dataclass(frozen=True)
class Training:
    """The keywords `resume_from`, `validation_data` and `max_stall_epochs` of `minimize`."""

    previous: SolverResult | None
    compute_validation_cost: CostFunction | None
    max_stall_epochs: int | None

    @property
    def step_offset(self) -> int:
        """The number of steps before this run. An interrupted run may have stepped past its last record."""
        if self.previous is None:
            return 0
        return int((self.previous.method_state or {}).get("step_count", [self.previous.nit])[0])

    def solve_problem(
        self,
        problem: Problem,
        method: Method | type[Method] | str,
        options: SolverOptions,
        callback: RunCallback | None,
        monitor: RunCallback | None,
    ) -> SolverResult:
        """As `driver.solve_problem`. The result of a resumed run describes all steps from `problem.start`."""
        if self.previous is None and self.max_stall_epochs is None:
            return self._add_validation_costs(solve_problem(problem, method, options, callback, monitor))
        method, reason = resolve_method(problem, method, options)
        run = self._start_run(problem, method, options)
        stopping = None
        if self.max_stall_epochs is not None:
            callback = stopping = self._start_early_stopping(run, self.max_stall_epochs, callback)
        result = run_and_export_state(run, method, reason, callback, monitor)
        if self.previous is not None:
            result = self._join_results(
                self.previous, result, problem, self._add_previous_steps_to_max_iter(run)
            )
        if stopping:
            result = stopping.select_best_iterate(result)
        return self._add_validation_costs(result)

    def get_options_including_previous_steps(
        self, problem: Problem, method: Method, options: SolverOptions
    ) -> SolverOptions:
        """`options` with a limit that includes the earlier steps, on which a schedule may depend."""
        return (
            self._add_previous_steps_to_max_iter(method.start_run(problem, options))
            if self.previous
            else options
        )

    def _add_previous_steps_to_max_iter(self, run: SolverRun) -> SolverOptions:
        return dataclasses.replace(run.options, max_iter=self.step_offset + run.max_iter, epochs=None)

    def _start_run(self, problem: Problem, method: Method, options: SolverOptions) -> SolverRun:
        if self.previous is None:
            return method.start_run(problem, options)
        state = self.previous.method_state or {}
        start = problem.clip_to_bounds(np.array(state.get("x", self.previous.x), float).reshape(problem.size))
        run = method.start_run(problem.copy_with_start(start), options)
        if isinstance(run, ResumableRun):
            run.import_state(state, self.step_offset)
        return run

    def _start_early_stopping(
        self, run: SolverRun, max_stall_epochs: int, callback: RunCallback | None
    ) -> _EarlyStopping:
        if isinstance(run, UpdateRuleRun):
            run.set_record_interval_to_one_epoch()
        stopping = _EarlyStopping(self, run.problem, max_stall_epochs, callback)
        if self.previous is not None:
            history = self.previous.history
            is_epoch_end = history.k % run.record_interval == 0
            for step, x in zip(history.k[is_epoch_end], history.x[is_epoch_end], strict=True):
                stopping.observe_iterate(int(step), run.problem.clip_to_bounds(x))
        stopping.observe_iterate(self.step_offset, run.problem.start)
        return stopping

    def _join_results(
        self, previous: SolverResult, result: SolverResult, problem: Problem, options: SolverOptions
    ) -> SolverResult:
        offset = self.step_offset
        history = _merge_histories(previous.history, result.history._replace(k=result.history.k + offset))
        message = result.message.replace(f"step {result.nit}.", f"step {offset + result.nit}.")
        return dataclasses.replace(
            result,
            nit=offset + result.nit,
            message=f"Resumed after step {offset}. {message}",
            history=_subsample_history(history),
            problem=problem,
            options=options,
        )

    def _add_validation_costs(self, result: SolverResult) -> SolverResult:
        if self.compute_validation_cost:
            costs = [
                self.compute_validation_cost(x) if np.isfinite(x).all() else math.nan
                for x in result.history.x
            ]
            result.history = result.history._replace(validation_fun=np.array(costs))
        return result


class _EarlyStopping:
    """A run callback that tracks the iterate of lowest validation cost, or without one of lowest cost."""

    def __init__(
        self, training: Training, problem: Problem, max_stall_epochs: int, callback: RunCallback | None
    ) -> None:
        self._compute_cost = training.compute_validation_cost or problem.kernel.value
        self._cost_name = "validation cost" if training.compute_validation_cost else "cost"
        self._max_stall_epochs, self._callback = max_stall_epochs, callback
        self._step_offset = training.step_offset
        self._best_cost, self._best_step, self._best_x = math.inf, self._step_offset, problem.start
        self._has_stalled = False

    def observe_iterate(self, step: int, x: np.ndarray) -> None:
        if np.isfinite(x).all() and (cost := self._compute_cost(x)) < self._best_cost:
            self._best_cost, self._best_step, self._best_x = cost, step, x.copy()

    def __call__(self, run: SolverRun) -> bool:
        step = self._step_offset + run.progress.nit
        self.observe_iterate(step, run.progress.last_x)
        self._has_stalled = step - self._best_step >= self._max_stall_epochs * run.record_interval
        return bool(self._callback and self._callback(run)) or self._has_stalled

    def select_best_iterate(self, result: SolverResult) -> SolverResult:
        if self._best_cost == math.inf:
            result.message += f" The {self._cost_name} was not finite at any iterate."
            return result
        if (result.success or not self._has_stalled) and self._compute_cost(result.x) <= self._best_cost:
            return result
        # A run of no steps evaluates the iterate, and checks it for optimality.
        best = run_method(
            result.problem.copy_with_start(self._best_x), GD(1.0), SolverOptions(max_iter=0, tol=0)
        )
        status = Status.STOPPED if result.status in (Status.CONVERGED, Status.MAX_ITER) else result.status
        if self._has_stalled and status in (Status.STOPPED, Status.FINISHED):
            epochs = "1 epoch" if self._max_stall_epochs == 1 else f"{self._max_stall_epochs} epochs"
            status, cause = Status.STOPPED, f"The {self._cost_name} did not decrease for {epochs}."
        elif status in (Status.STOPPED, Status.FINISHED):
            cause = f"The run ended at step {result.nit}."
        else:
            cause = result.message
        best_row = best.history._replace(k=np.array([self._best_step]))
        return dataclasses.replace(
            best,
            status=status,
            message=f"{cause} x is the iterate of step {self._best_step}, which has the lowest "
            f"{self._cost_name}, {self._best_cost:.6g}.",
            history=_merge_histories(result.history, best_row),
            method_state={"x": result.history.x[-1], **(result.method_state or {})},
            **{name: getattr(result, name) for name in ("nit", "problem", "options", "method", "reason")},
        )


def _merge_histories(first: History, second: History) -> History:
    """The rows of both in the order of their steps. A step that is in both keeps the row of `first`."""
    if first.validation_fun is not None:
        second = second._replace(validation_fun=np.full(len(second.k), math.nan))
    _, rows = np.unique(np.concatenate([first.k, second.k]), return_index=True)
    columns = {
        name: np.concatenate([column, getattr(second, name)])
        for name, column in _get_history_arrays_by_name(first).items()
    }
    return History(shapes=first.shapes, **{name: column[rows] for name, column in columns.items()})


def _subsample_history(history: History) -> History:
    """Keep evenly spaced rows and the first ones, so that repeated resumption takes bounded memory."""
    capacity = compute_history_capacity(history.x.shape[1])
    if len(history.k) <= 2 * capacity:
        return history
    spaced_rows = np.searchsorted(history.k, np.linspace(0, history.k[-1], capacity))
    rows = np.union1d(np.arange(capacity // 8), spaced_rows)
    columns = _get_history_arrays_by_name(history)
    return History(shapes=history.shapes, **{name: column[rows] for name, column in columns.items()})


def _get_history_arrays_by_name(history: History) -> dict[str, np.ndarray]:
    return {name: column for name in _ROW_FIELDS if (column := getattr(history, name)) is not None}
