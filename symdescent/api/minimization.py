"""`minimize`: from a cost to its minimum."""

import contextlib
import functools
import sys

import numpy as np

from symdescent.api import arguments
from symdescent.api.cost import Cost, CostLike
from symdescent.api.problem_builder import build_problem
from symdescent.api.result import Result, specialize_cost_to_problem_shapes  # noqa: F401
from symdescent.api.solver_arguments import Callback, CallbackState, MethodLike
from symdescent.data.values import run_finite_checks_in_background
from symdescent.errors import Error
from symdescent.solvers.core.method import SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.driver import resolve_method, solve_problem
lazy from symdescent.api.training_arguments import (
    build_resumed_problem,
    build_training,
    inherit_method_and_sampling,
)
lazy from symdescent.api.verbose import print_derivation, print_iterates, print_summary, print_update_rule
lazy from symdescent.printing.terminal import StatusLine
lazy from symdescent.solvers.training import Training

# A run of so few epochs leaves cores idle, and ends too soon for a late validation error to waste time.
_BACKGROUND_VALIDATION_EPOCHS = frozenset(range(1, 6))


def minimize(
    cost: CostLike,
    start: arguments.StartLike | None = None,
    *,
    data: arguments.DataSource | None = None,
    method: MethodLike = "auto",
    bounds: arguments.BoundsLike | None = None,
    fixed: arguments.ValuesLike | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    replace: bool = False,
    max_iter: int | None = None,
    tol: float | None = None,
    stop: str | None = None,
    seed: int = 0,
    verbose: bool = False,
    callback: Callback | None = None,
    wrt: arguments.SymbolsLike | None = None,
    shapes: arguments.ShapesLike | None = None,
    columns: arguments.ColumnsLike | None = None,
    resume_from: Result | None = None,
    validation_data: arguments.DataSource | None = None,
    max_stall_epochs: int | None = None,
) -> Result:
    """Minimise a cost: a `Cost`, a SymPy expression or text.

    start       a mapping or a flat sequence. Omitted parameters start at zero, or else at a seeded point
    data        a mapping, a data frame, a file path, or a list of these
    columns     builds arrays from a table, as in {"X": ["age", "bmi"]}
    method      "auto", a name such as "adam" or "lbfgs", or an object such as `sd.GD(0.1)`
    bounds      lower and upper bounds, as in {"a": (0, None)}
    fixed       parameters with constant values, as in {"b": 2.0}
    batch_size  rows per step of a first-order method, for `epochs` passes; `replace` samples with replacement
    max_iter    the maximum number of steps
    tol         the relative tolerance on x. 0 runs exactly `max_iter` steps
    stop        "gradient", "cost" or "step": stop when ‖∇J‖, |ΔJ| or ‖Δx‖ is below `tol`
    verbose     print the derivation, the update rule, the iterates and the status
    callback    called with each iterate's `x`, `fun`, `nit` and `params`. Return True to stop

    resume_from       a result to continue, with its state. `epochs` and `max_iter` count further steps
    validation_data   other data, on which `history.validation_fun` records the cost
    max_stall_epochs  stop after this many epochs without a lower validation cost, and return the best iterate

    >>> import symdescent as sd
    >>> result = sd.minimize("mean((y - a*x)^2)", {"a": 0}, data={"x": [1, 2], "y": [3, 6]})
    >>> result.success, round(result.params["a"], 12)
    (True, 3.0)
    """
    if not isinstance(cost, Cost) or wrt is not None or shapes is not None:
        cost = Cost(cost, wrt, shapes)
    options = SolverOptions(max_iter, tol, stop, batch_size, epochs, replace)
    is_short_run = options.epochs in _BACKGROUND_VALIDATION_EPOCHS and not verbose and callback is None
    with run_finite_checks_in_background() if is_short_run else contextlib.nullcontext():
        if resume_from is None:
            problem = build_problem(cost, start, data, columns, bounds, fixed, seed)
        else:
            problem = build_resumed_problem(resume_from, cost, start, data, columns, bounds, fixed, seed)
            method, options = inherit_method_and_sampling(resume_from, method, options)
        training = None
        if resume_from is not None or validation_data is not None or max_stall_epochs is not None:
            training = build_training(cost, problem, columns, resume_from, validation_data, max_stall_epochs)
        if verbose:
            print_derivation(cost, problem, resolve_method(problem, method, options).method, options)
        solver_result = solve_with_progress_and_callback(
            problem, method, options, verbose, callback, training
        )
        return Result(**vars(solver_result), cost=cost)._take_data_snapshot()


def solve_with_progress_and_callback(
    problem: Problem,
    method: MethodLike,
    options: SolverOptions,
    verbose: bool,
    callback: Callback | None,
    training: Training | None = None,
) -> SolverResult:
    """`solve_problem` with the user's callback, a status line on a terminal, and the verbose output."""
    if callback is not None and not callable(callback):
        raise Error(f"callback must be a function of one argument, not {callback!r}.")
    if verbose:
        resolved = resolve_method(problem, method, options).method
        shown_options = (
            training.get_options_including_previous_steps(problem, resolved, options) if training else options
        )
        print_update_rule(resolved, problem, shown_options)
    status_line = None

    def show_progress(run: SolverRun) -> None:
        nonlocal status_line
        if status_line is None and sys.stderr is not None and sys.stderr.isatty():
            status_line = StatusLine()
        if status_line is not None:
            status_line.show_progress(run.progress.nit, run.max_iter, run.progress.fun)

    solve, step_offset = (training.solve_problem, training.step_offset) if training else (solve_problem, 0)
    should_stop = None
    if callback is not None:
        should_stop = functools.partial(_invoke_callback_and_check_stop, callback, step_offset)
    try:
        result = solve(problem, method, options, should_stop, show_progress)
    finally:
        if status_line is not None:
            status_line.clear_line()
    if verbose:
        print_iterates(result)
        print_summary(result)
    return result


def _invoke_callback_and_check_stop(callback: Callback, step_offset: int, run: SolverRun) -> bool:
    """Whether the callback requests a stop: by returning True, or by raising StopIteration as in SciPy."""
    progress = run.progress
    parameters = run.problem.unpack_parameters(progress.last_x)
    try:
        returned_value = callback(
            CallbackState(progress.last_x, progress.fun, step_offset + progress.nit, parameters)
        )
    except StopIteration:
        return True
    return isinstance(returned_value, bool | np.bool_) and bool(returned_value)
