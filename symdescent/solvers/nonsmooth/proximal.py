"""`Proximal`, the method for nonsmooth costs, and the optimality check for such a cost."""

import numpy as np
import sympy as sp

from symdescent.analysis.penalties import split_loss_and_penalty
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.nonsmooth import augmented_lagrangian, working_set
from symdescent.solvers.nonsmooth.iterates import (
    Iterate,
    IterateGenerator,
    build_problem_treated_as_smooth,
    check_smooth_optimality,
)
from symdescent.solvers.nonsmooth.penalty import Penalty
from symdescent.solvers.nonsmooth.update_rules import build_proximal_update_rule

_RELATIVE_ROUNDOFF = 64 * EPSILON  # of x and of the cost, after an inner solve


class Proximal(Method):
    """For nonsmooth costs. A parameter that a sparsity penalty eliminates is exactly 0.

    A smooth loss with an L1, squared L1 or group penalty takes proximal Newton steps, by coordinate descent
    on a working set. Any other nonsmooth cost uses the method of multipliers, which is the proximal point
    method on the dual.

    >>> import symdescent as sd
    >>> sd.minimize("(a - 0.3)^2 + (b - 2)^2 + abs(a) + abs(b)", method=sd.Proximal()).params
    {'a': 0.0, 'b': 1.5}
    """

    name = "Proximal"

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        return _ProximalRun(problem, options)

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        return build_proximal_update_rule(split_loss_and_penalty(problem.kernel.form))


def describe_selection_reason(problem: Problem) -> str:
    """The reason that `"auto"` gives for selecting this method."""
    decomposition = split_loss_and_penalty(problem.kernel.form)
    if decomposition is None:
        return "the cost has nonsmooth terms, which the method of multipliers minimises exactly"
    kind = "a group" if decomposition.group_l2 else "a squared L1" if decomposition.squared_l1 else "an L1"
    return f"the cost is a smooth loss plus {kind} penalty, for which coordinate descent gives exact zeros"


def check_nonsmooth_optimality(
    problem: Problem, x: np.ndarray, relative_tolerance: float
) -> OptimalityResult:
    """x is a minimum if a solve from it converges without finding a distinct point of lower cost."""
    if problem.kernel.is_distributed and not split_loss_and_penalty(problem.kernel.form):
        # The workers cannot store a multiplier for each row, so only probing is available.
        smooth_problem = build_problem_treated_as_smooth(problem).copy_with_start(problem.start)
        return check_smooth_optimality(smooth_problem, x, relative_tolerance)
    iterates = _generate_iterates(problem, x, relative_tolerance, augmented_lagrangian.INITIAL_CHECK_WIDTH)
    fun = next(iterates).fun
    x_tolerance = relative_tolerance * abs(x) + _RELATIVE_ROUNDOFF * abs(problem.start)
    while True:
        try:
            iterate = next(iterates)
        except StopIteration as stop:
            return stop.value
        if iterate.fun < fun - _RELATIVE_ROUNDOFF * abs(fun) and (abs(iterate.x - x) > x_tolerance).any():
            reason = f"x is not a minimum: the nonsmooth cost is lower by {fun - iterate.fun:.3g} elsewhere."
            return OptimalityResult(Status.STALLED, reason, iterate.x)


def _generate_iterates(
    problem: Problem, x: np.ndarray, relative_tolerance: float, relative_width: float
) -> IterateGenerator:
    """Use proximal Newton steps where they apply and succeed, and the method of multipliers otherwise."""
    decomposition = split_loss_and_penalty(problem.kernel.form)
    if decomposition and (penalty := Penalty.from_problem(problem, decomposition)):
        iterates = working_set.generate_iterates(problem, decomposition, penalty, x, relative_tolerance)
        try:
            while True:
                iterate = next(iterates)
                x = iterate.x
                yield iterate
        except StopIteration as stop:
            if stop.value.status in (Status.CONVERGED, Status.UNBOUNDED):
                return stop.value
    return (yield from augmented_lagrangian.generate_iterates(problem, x, relative_width))


class _ProximalRun(SolverRun):
    max_iter = 20_000

    def __init__(self, problem: Problem, options: SolverOptions) -> None:
        super().__init__(problem, options)
        decomposition = split_loss_and_penalty(problem.kernel.form)
        if not decomposition:
            augmented_lagrangian.check_multiplier_memory(
                problem
            )  # before the search for a start evaluates every term
        # A quadratic is defined at 0, so the search for a start, a pass over the data, is unnecessary.
        x = problem.zero_filled_start if decomposition and decomposition.is_quadratic else problem.start
        self._iterates = _generate_iterates(
            problem, x, self.relative_tolerance, augmented_lagrangian.INITIAL_SOLVE_WIDTH
        )
        self._last_iterate: Iterate | None = None
        self._optimality: OptimalityResult | None = None

    def advance_chunk(self) -> None:
        progress = self.progress
        while progress.nit < 0 or progress.should_continue:
            self._advance_to_next_iterate()
            if self._optimality and self.options.tol != 0 and not self.options.stop:
                progress.status = Status.CONVERGED
            elif self._last_iterate:
                progress.record_iterate(progress.nit + 1, *self._last_iterate)
                is_stalled_early = progress.status == Status.STALLED and not self._optimality
                if is_stalled_early or progress.status == Status.OSCILLATING:
                    progress.status = Status.RUNNING  # an iteration may change only the multipliers

    def check_optimality(self, x: np.ndarray) -> OptimalityResult | None:
        return self._optimality

    def _advance_to_next_iterate(self) -> None:
        """Advance until x changes or the generator ends."""
        previous = self._last_iterate
        while not self._optimality:
            try:
                self._last_iterate = next(self._iterates)
                if previous is None or (self._last_iterate.x != previous.x).any():
                    return
            except StopIteration as stop:
                self._optimality = stop.value
