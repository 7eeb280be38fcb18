"""`method="auto"`: selects a method from the structure of the cost, and gives the reason."""

from collections.abc import Iterator
from typing import NamedTuple

from symdescent.analysis.least_squares import find_sum_of_squares, is_quadratic
from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.solvers.core.hessian_budget import MAX_CHEAP_HESSIAN_SIZE, is_hessian_affordable
from symdescent.solvers.core.method import Method
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.core.status import Status
from symdescent.solvers.registry import convert_to_method
from symdescent.solvers.smooth.newton import Newton
lazy from symdescent.solvers.least_squares.levenberg_marquardt import is_sum_of_squares
lazy from symdescent.solvers.nonsmooth.proximal import Proximal, describe_selection_reason
lazy from symdescent.solvers.smooth import hybrid
lazy from symdescent.solvers.smooth.lbfgs import LBFGS

# Parameter counts above which factorising the Jacobian is slower than a general smooth method.
_MAX_LINEAR_LEAST_SQUARES_SIZE, _MAX_NONLINEAR_LEAST_SQUARES_SIZE = 512, 64
_MAX_UNCONDITIONAL_NEWTON_SIZE = 16  # parameters; the Hessian then costs few gradients on any data
_MAX_NEWTON_FLOP_COUNT = 2e7  # of a Hessian, estimated as parameters × data entries

_MAX_RESTART_FLOP_COUNT = 5_000_000  # of a gradient; restarts of a more expensive cost take too long
_MAX_CHEAP_RESTART_FLOP_COUNT = 100_000
# Runs that converge are mostly short, so a cheap cost is first given many short runs.
_CHEAP_RESTART_OPTIONS = (SolverOptions(max_iter=1500),) * 30 + (SolverOptions(),) * 2
_EXPENSIVE_RESTART_OPTIONS = (SolverOptions(),) * 5


class MethodChoice(NamedTuple):
    method: Method
    reason: str  # completes "Chosen because ..."; empty if the user chose the method


class Restart(NamedTuple):
    problem: Problem
    method: Method
    options: SolverOptions
    reason: str


def select_method(problem: Problem, options: SolverOptions) -> MethodChoice:
    """This runs on every solve, so each analysis of the expression must be memoised on the form."""
    if options.is_stochastic:
        return MethodChoice(convert_to_method("sgd"), "mini-batches were requested")
    if has_nonsmooth_terms(problem.kernel.form):
        return MethodChoice(Proximal(), describe_selection_reason(problem))
    return _select_least_squares_method(problem) or _select_smooth_method(problem)


def _select_least_squares_method(problem: Problem) -> MethodChoice | None:
    squares = find_sum_of_squares(problem.kernel.form)
    if squares is None or not problem.kernel.form.sizes:
        return None
    max_size = _MAX_LINEAR_LEAST_SQUARES_SIZE if squares.is_linear else _MAX_NONLINEAR_LEAST_SQUARES_SIZE
    if problem.size > max_size or not is_sum_of_squares(problem.kernel):
        return None
    if squares.is_linear:
        return MethodChoice(
            convert_to_method("direct"), "the cost is linear least squares, which has a direct solve"
        )
    return MethodChoice(convert_to_method("lm"), "the cost is a sum of squares over the data")


def _select_smooth_method(problem: Problem) -> MethodChoice:
    size = problem.size
    if is_quadratic(problem.kernel.form) and is_hessian_affordable(problem):
        return MethodChoice(Newton(), "the cost is quadratic, so that one Newton step solves it")
    if size > hybrid.MAX_PARAMETER_COUNT:
        return MethodChoice(
            LBFGS(), f"the cost is smooth, and {size:,} parameters make its Hessian too expensive"
        )
    if size > MAX_CHEAP_HESSIAN_SIZE or (
        size > _MAX_UNCONDITIONAL_NEWTON_SIZE
        and size * sum(value.size for value in problem.kernel.values.values()) > _MAX_NEWTON_FLOP_COUNT
    ):
        return MethodChoice(
            hybrid.LBFGSNewtonHybrid(), "the cost is smooth, and its Hessian costs many gradients"
        )
    return MethodChoice(Newton(), "the cost is smooth, and its exact Hessian handles any scaling")


def generate_reseeded_restarts(failed: SolverResult) -> Iterator[Restart]:
    """Other seeds, after a failure from a random initial point, such as one that saturates a network's unit.

    They use L-BFGS, whose shorter steps follow such an asymptote less often.
    """
    problem = failed.problem
    is_random = (problem.start != problem.zero_filled_start).any()
    if (
        not is_random
        or failed.options != SolverOptions()
        or failed.status in (Status.INTERRUPTED, Status.STOPPED)
    ):
        return
    if has_nonsmooth_terms(problem.kernel.form):
        return
    flop_count = problem.get_gradient_evaluator().requirements.flop_count
    if flop_count > _MAX_RESTART_FLOP_COUNT:
        return
    bounds = (problem.lower, problem.upper) if problem.is_bounded else None
    schedule = (
        _CHEAP_RESTART_OPTIONS if flop_count < _MAX_CHEAP_RESTART_FLOP_COUNT else _EXPENSIVE_RESTART_OPTIONS
    )
    reason = f"{failed.method.name} found no minimum from a seeded start"
    for attempt, options in enumerate(schedule):
        reseeded = Problem(
            problem.kernel, problem.initial_values, bounds, problem.seed + attempt, problem.fixed
        )
        yield Restart(reseeded, LBFGS(), options, reason)
