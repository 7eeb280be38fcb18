"""FISTA, the accelerated proximal gradient method."""

import math
import numbers

import numpy as np
import sympy as sp

from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.analysis.penalties import split_loss_and_penalty
from symdescent.errors import Error
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.line_search import backtrack
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.resumable_run import MethodState, ResumableRun
from symdescent.solvers.core.rule_symbols import make_phrase
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.nonsmooth.native import penalty_table
from symdescent.solvers.nonsmooth.penalty import Penalty
from symdescent.solvers.optimality.trajectory import classify_trajectory

_MAX_BACKTRACK_COUNT = 200  # spans 60 orders of magnitude
_RELATIVE_ROUNDOFF = 1e-12  # a smaller relative change of the loss says nothing about a step
_SECANT_RELATIVE_STEP = 1e-4  # of the magnitude of x, for the first estimate of the curvature
_RETRY_REDUCTION = 0.1  # of the subgradient, from one optimality check to the next
_STEP_OVERHEAD_FLOP_COUNT = 500_000  # of the NumPy calls

type LossEvaluation = tuple[float, np.ndarray]  # the value and the gradient


class FISTA(Method):
    """The accelerated proximal gradient method (Beck and Teboulle, 2009), for a smooth loss and a penalty.

    The penalty may be L1, a group penalty, or absent. Without `lr`, backtracking selects the rate.
    `restart` resets the momentum whenever it opposes the step (O'Donoghue and Candès, 2015).

    >>> import symdescent as sd
    >>> sd.minimize("(a - 0.3)^2 + (b - 2)^2 + abs(a) + abs(b)", method=sd.FISTA(0.5)).params
    {'a': 0.0, 'b': 1.5}
    """

    name = "FISTA"
    symbol_legend = (
        "The cost is a smooth loss f plus a penalty R, and α is the rate. prox(v, α) is the z within the "
        "bounds that minimises αR(z) + ‖z − v‖²/2: for an L1 penalty, soft-thresholding. "
        "At the start, y = θ and t = 1."
    )

    def __init__(self, lr: float | None = None, restart: bool = False) -> None:
        if lr is not None and not (isinstance(lr, numbers.Real) and 0 < lr < math.inf):
            raise Error(f"The lr of FISTA must be a positive number, or None for backtracking, not {lr!r}.")
        self.lr = None if lr is None else float(lr)
        self.restart = bool(restart)

    def copy_with_learning_rate(self, lr: float | sp.Expr) -> FISTA:
        """The same method with another `lr`."""
        return FISTA(lr, self.restart)

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        return _FistaRun(self, problem, options)

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        theta, new_theta, y, g, alpha, t, new_t = sp.symbols("theta theta_new y g alpha t t_new")
        assignments = [
            *([] if self.lr is None else [(alpha, sp.Float(self.lr))]),
            (g, make_phrase("∇#0(#1)", r"\nabla #0(#1)", "f y")),
            (new_theta, sp.Function("prox")(y - alpha * g, alpha)),
            (new_t, sp.Mul(sp.S.Half, 1 + sp.sqrt(1 + 4 * t**2), evaluate=False)),
            (y, new_theta + (t - 1) / new_t * (new_theta - theta)),
            (theta, new_theta),
            (t, new_t),
        ]
        return [sp.Eq(target, value, evaluate=False) for target, value in assignments]


class _FistaRun(SolverRun, ResumableRun):
    max_iter = 20_000

    def __init__(self, method: FISTA, problem: Problem, options: SolverOptions) -> None:
        super().__init__(problem, options)
        self._method = method
        self._loss, self._penalty = _split_into_loss_and_penalty(problem)
        self.step_flop_count = 2 * sum(value.size for value in problem.kernel.values.values())
        self.step_flop_count += _STEP_OVERHEAD_FLOP_COUNT
        self._x = self._extrapolated_x = problem.start
        self._momentum_term, self._rate = 1.0, method.lr or math.nan
        self._subgradient_norm = self._threshold = math.nan

    def advance_chunk(self) -> None:
        progress = self.progress
        with np.errstate(all="ignore"):
            if progress.nit < 0:
                self._record_iterate(self._loss.value_and_gradient(self._x))
                self._threshold = self.relative_tolerance * self._subgradient_norm
            while progress.should_continue:
                self._record_iterate(self._take_step())
                if progress.status == Status.STALLED and (self._extrapolated_x != self._x).any():
                    progress.status = Status.RUNNING  # the momentum may move x again
                is_stationary = self._subgradient_norm <= self._threshold and progress.nit < self.max_iter
                if is_stationary and progress.status == Status.RUNNING and self.options.uses_default_stopping:
                    progress.status = Status.CONVERGED
            if progress.nit > 0 and (progress.status != Status.RUNNING or progress.nit == self.max_iter):
                progress.status = classify_trajectory(self, is_stochastic=False)

    def try_resume(self, rejection: OptimalityResult) -> bool:
        self._threshold = _RETRY_REDUCTION * self._subgradient_norm
        has_moved = (self.progress.previous_x != self._x).any()
        return bool(rejection.status == Status.STALLED and self._subgradient_norm > 0 and has_moved)

    def export_state(self) -> MethodState:
        return {
            "x": self._x,
            "y": self._extrapolated_x,
            "t_and_rate": np.array([self._momentum_term, self._rate]),
        }

    def import_state(self, state: MethodState, step_offset: int) -> None:
        self._extrapolated_x = state["y"]
        self._momentum_term, rate = state["t_and_rate"].tolist()
        self._rate = self._method.lr or rate

    def _record_iterate(self, loss: LossEvaluation) -> None:
        subgradient = self._penalty.compute_min_norm_subgradient(self._x, loss[1])
        self._subgradient_norm = float(abs(subgradient).max())
        cost = loss[0] + self._penalty.compute_value(self._x)
        self.progress.record_iterate(self.progress.nit + 1, self._x, cost, subgradient)

    def _take_step(self) -> LossEvaluation:
        """Return the loss at the new iterate."""
        x, y, term = self._x, self._extrapolated_x, self._momentum_term
        value, gradient = self._loss.value_and_gradient(y)
        if not math.isfinite(value):  # the extrapolation left the domain of the loss
            y, term = x, 1.0
            value, gradient = self._loss.value_and_gradient(y)
        if math.isnan(self._rate):
            self._rate = self._estimate_rate(y, gradient)

        def try_rate(fraction: float) -> tuple[float, np.ndarray, LossEvaluation] | None:
            rate = fraction * self._rate
            trial_x = self._penalty.apply_proximal_operator(y - rate * gradient, rate)
            trial_value, trial_gradient = trial_loss = self._loss.value_and_gradient(trial_x)
            step = trial_x - y
            if abs(trial_value - value) <= _RELATIVE_ROUNDOFF * abs(value):
                curvature = (trial_gradient - gradient) @ step
            else:
                curvature = 2 * (trial_value - value - gradient @ step)
            return (rate, trial_x, trial_loss) if self._method.lr or rate * curvature <= step @ step else None

        trial = backtrack(try_rate, _MAX_BACKTRACK_COUNT)
        self._rate, self._x, loss = trial or (self._rate, x, self._loss.value_and_gradient(x))
        if self._method.restart and (y - self._x) @ (self._x - x) > 0:
            term = 1.0
        self._momentum_term = (1 + math.sqrt(1 + 4 * term**2)) / 2
        self._extrapolated_x = self._x + (term - 1) / self._momentum_term * (self._x - x)
        return loss

    def _estimate_rate(self, x: np.ndarray, gradient: np.ndarray) -> float:
        """The reciprocal of the curvature along the gradient. Backtracking only reduces it."""
        unit_rate = abs(x).max(initial=1.0) / abs(gradient).max()
        step = _SECANT_RELATIVE_STEP * unit_rate * gradient
        rate = np.linalg.norm(step) / np.linalg.norm(self._loss.gradient(x - step) - gradient)
        return next(float(estimate) for estimate in (rate, unit_rate, 1.0) if 0 < estimate < math.inf)


def _split_into_loss_and_penalty(problem: Problem) -> tuple[Kernel, Penalty]:
    """The smooth loss, and a penalty that includes the bounds."""
    kernel = problem.kernel
    if not has_nonsmooth_terms(kernel.form):
        table = np.zeros((penalty_table.ROW_COUNT, problem.size))
        table[penalty_table.LOWER], table[penalty_table.UPPER] = problem.lower, problem.upper
        return kernel, Penalty(table)
    decomposition = split_loss_and_penalty(kernel.form)
    penalty = decomposition and Penalty.from_problem(problem, decomposition)
    if not (decomposition and penalty and penalty.has_closed_form_proximal_operator()):
        raise Error(
            "FISTA needs a smooth loss plus an L1 penalty, or plus norms of disjoint groups that have one "
            "weight each and no bounds. This cost has another nonsmooth term: use method='proximal'."
        )
    return kernel.create_kernel_for_form(decomposition.loss), penalty
