"""The interface of a solver: a `Method` holds its settings, and a `SolverRun` its state."""

import abc

import numpy as np
import sympy as sp

from symdescent.solvers.core.constants import DEFAULT_RELATIVE_TOLERANCE
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.progress import Progress
from symdescent.solvers.core.status import OptimalityResult


class Method(abc.ABC):
    """A minimisation algorithm and its settings. It is picklable, and holds no state of a run."""

    name: str  # for display: "L-BFGS"
    symbol_legend = ""  # defines the symbols of the update rule
    supports_batches = False  # whether it accepts batch_size, epochs and replace
    solves_profiles = False  # whether the optimality check should use it, rather than Newton's method

    @abc.abstractmethod
    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        """A run from `problem.start`. Raises `Error` if the method does not apply to the problem."""

    @abc.abstractmethod
    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        """One step, as equations to print in order."""

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({options})"


class SolverRun(abc.ABC):
    """The state of one run. `run_loop` calls `advance_chunk` repeatedly, and reads the rest from `progress`.

    The iterates must not depend on where the chunks end. A run ends when `progress.status` is no longer
    RUNNING, or at `max_iter`. The loop then checks optimality, and calls `try_resume` if the check fails.
    """

    max_iter = 1000  # the default; a stochastic run derives it from the epochs
    step_flop_count = 10**9  # an estimate, which sizes the first chunk; elapsed time sizes the others
    record_interval = 1  # chunks end, and callbacks run, at multiples of this many steps
    last_evaluation: np.ndarray | None = None  # [J, ∇J] at the last iterate, optionally with a recent Hessian

    def __init__(self, problem: Problem, options: SolverOptions) -> None:
        self.problem = problem
        self.options = options
        self.progress = Progress(problem, options)
        if options.max_iter is not None:
            self.max_iter = options.max_iter

    @abc.abstractmethod
    def advance_chunk(self) -> None:
        """Record the start if `progress.nit` is -1, then step and record while `progress.should_continue`.

        Call `raise_pending_error` on each evaluator that native code used. To request an optimality check,
        set the status to CONVERGED, but only if `options.uses_default_stopping`.
        """

    def check_optimality(self, x: np.ndarray) -> OptimalityResult | None:
        """The method's own exact check, or None to use the general one."""
        return None

    def try_resume(self, rejection: OptimalityResult) -> bool:
        """Return True to continue after the optimality check has rejected a converged or stalled run.

        The status is already RUNNING. A run that stops again without taking a step ends.
        """
        return False

    def get_status_hint(self, status: str) -> str:
        """A sentence of advice for a run that ended with `status`, or "" for the default advice."""
        return ""

    @property
    def relative_tolerance(self) -> float:
        """The tolerance on x of the optimality check."""
        return self.options.tol if self.options.tol and not self.options.stop else DEFAULT_RELATIVE_TOLERANCE
