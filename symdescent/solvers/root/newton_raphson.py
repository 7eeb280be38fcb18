"""Newton's method for F(x) = 0. A run records ‖F‖ as its cost, and F as its gradient."""

import ctypes

import numpy as np
import sympy as sp

from symdescent.backends.cpu import loader
from symdescent.errors import Error
from symdescent.ir.index_form import ExpressionBlock
from symdescent.runtime.evaluator import get_data_address
from symdescent.solvers.core import rule_symbols as symbols
from symdescent.solvers.core.equation_system import EquationSystem, SystemEvaluation
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.native import progress_state as codes
from symdescent.solvers.core.newton_step import has_diverged, run_newton_loop
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.restarts import select_best_restart
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.optimality import root_check
from symdescent.solvers.root import safeguards
from symdescent.solvers.root.native.state import FAST_REDUCTION_RATIO, RootState

_MAX_UNKNOWN_COUNT = 4000  # the dense Jacobian is then 128 MB
_MAX_NATIVE_UNKNOWN_COUNT = 64  # above this, LAPACK is faster than the compiled loop
_STEP_OVERHEAD_FLOP_COUNT = 50_000  # of a step in Python
_SLOW_REDUCTION_RATIO, _MAX_SLOW_STEP_COUNT = 0.99, 40  # this many consecutive slow steps are a stall
_MAX_RESTART_COUNT = 3
_RESTART_REDUCTION_RATIO = 1e-3  # a smaller gain may be only another local minimum of ‖F‖


class NewtonRaphson(Method):
    """x ← x − α J⁻¹F. With safeguards, a line search sets α, and a stalled run restarts elsewhere."""

    name = "Newton"

    def __init__(self, blocks: tuple[ExpressionBlock, ...], safeguard: bool = True) -> None:
        self._blocks = blocks
        self.safeguard = safeguard

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        if problem.size > _MAX_UNKNOWN_COUNT:
            raise Error(
                f"{problem.size} unknowns exceed the limit of {_MAX_UNKNOWN_COUNT} for a dense Jacobian. "
                "Minimise the sum of the squared equations instead."
            )
        system = EquationSystem(problem, self._blocks)
        if system.equation_count != problem.size:
            raise Error(
                f"The system has {_format_count_with_noun(system.equation_count, 'equation')} and "
                f"{_format_count_with_noun(problem.size, 'unknown')} ({', '.join(problem.shapes)}), "
                "but root needs as "
                "many of each. Give the other symbols values in data, or minimise the sum of squares."
            )
        return _RootRun(system, options, self.safeguard)

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        x = symbols.make_vector_symbol("x")
        step = sp.Inverse(symbols.make_matrix_symbol("J")) * symbols.make_vector_symbol("F")
        step_length = symbols.step_length if self.safeguard else 1
        return [symbols.build_assignment(x, sp.MatAdd(x, -step_length * step))]

    def compute_residuals(self, problem: Problem, x: np.ndarray) -> np.ndarray:
        return EquationSystem(problem, self._blocks).evaluator.evaluate_residuals(x).residuals.copy()

    def compute_jacobian(self, problem: Problem, x: np.ndarray) -> np.ndarray:
        return EquationSystem(problem, self._blocks).evaluator.evaluate_residuals(x).jacobian


def _format_count_with_noun(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


class _RootRun(SolverRun):
    """Takes full steps in native code while they succeed, and then continues in Python."""

    _current: SystemEvaluation

    def __init__(self, system: EquationSystem, options: SolverOptions, safeguard: bool) -> None:
        problem = system.problem
        super().__init__(problem, options)
        self.step_flop_count = (
            system.evaluator.requirements.flop_count + problem.size**3 + _STEP_OVERHEAD_FLOP_COUNT
        )
        self._system = system
        self._safeguard = safeguard
        self._tolerance = (
            options.tol if options.tol and not options.stop else root_check.DEFAULT_ROOT_TOLERANCE
        )
        self._reduction_ratio = 0.0
        self._slow_step_count = self._restart_count = 0
        self._is_root_verified = False
        is_native = options.uses_default_stopping and problem.size <= _MAX_NATIVE_UNKNOWN_COUNT
        self._native_state = self._create_native_state() if is_native else None
        self._pending = None if is_native else system.evaluate(problem.start)  # the next iterate, if known

    def advance_chunk(self) -> None:
        if self._native_state is not None:
            self._advance_with_native_full_steps(self._native_state)
        if self._native_state is None:
            with np.errstate(all="ignore"):
                self._advance_in_python()

    def check_optimality(self, x: np.ndarray) -> OptimalityResult:
        if self._is_root_verified:
            return root_check.ROOT_FOUND
        return root_check.check_root(self._system, x, self._tolerance, self.options.tol or 0.0)

    def try_resume(self, rejection: OptimalityResult) -> bool:
        self._restart_count += 1
        if self._safeguard and self._restart_count <= _MAX_RESTART_COUNT:
            current, is_acceptable = self._current, self._reduces_residual_or_is_root
            attempts = safeguards.generate_restart_attempts(
                self._system, current, self._restart_count, self.step_flop_count, is_acceptable
            )
            with np.errstate(all="ignore"):
                best = select_best_restart(
                    current, attempts, lambda point, _: is_acceptable(point), lambda best: best is not current
                )
            self._pending = None if best is current else best
        return self._pending is not None

    def get_status_hint(self, status: str) -> str:
        if status == Status.MAX_ITER and self.options.max_iter is not None:
            return "Raise max_iter."
        return "There may be none; or try another start." if self._safeguard else "Try safeguard=True."

    def _create_native_state(self) -> RootState:
        size, evaluator = self.problem.size, self._system.evaluator
        self._memory = np.zeros(size + 2 * evaluator.output_size)
        base = get_data_address(self._memory)
        lower, upper = self.problem.bound_addresses
        return RootState(
            progress=self.progress.address,
            evaluator=evaluator.address,
            start=get_data_address(self.problem.start),
            lower=lower,
            upper=upper,
            trial_x=base,
            evaluation=base + 8 * size,
            trial_evaluation=base + 8 * (size + evaluator.output_size),
            tolerance=self._tolerance,
        )

    def _advance_with_native_full_steps(self, state: RootState) -> None:
        loop = loader.load_native_function("symdescent.solvers.root.native.newton:take_full_newton_steps")
        code = loop.call(ctypes.addressof(state))
        self._system.evaluator.raise_pending_error()
        if code == codes.CONVERGED:
            self.progress.status = Status.CONVERGED
            self._is_root_verified = True
        elif code == codes.STALLED or self.progress.status != Status.RUNNING:
            self._current = self._system.evaluate(self.progress.last_x)
            self._reduction_ratio = state.reduction_ratio
            self._native_state = None

    def _advance_in_python(self) -> None:
        if self._pending is not None:
            self._accept_and_record_iterate(self._pending)
            self._pending = None
        run_newton_loop(
            self._current,
            safeguards.compute_newton_step,
            self._take_step,
            self._mark_converged_or_should_continue,
        )

    def _mark_converged_or_should_continue(self, current: SystemEvaluation) -> bool:
        """Set the status to CONVERGED if `current` is a root."""
        if not self.progress.should_continue:
            return False
        if self.options.uses_default_stopping and self._has_converged(current):
            self.progress.status = Status.CONVERGED
            return False
        return True

    def _has_converged(self, current: SystemEvaluation) -> bool:
        return current.residual_norm == 0 or (
            self._reduction_ratio > FAST_REDUCTION_RATIO and self._are_residuals_within_tolerance(current)
        )

    def _take_step(self, current: SystemEvaluation, step: np.ndarray | None) -> SystemEvaluation | None:
        iterate = self._find_next_iterate(current, step)
        is_stalled = iterate is current or self._slow_step_count > _MAX_SLOW_STEP_COUNT
        if self.options.uses_default_stopping and self._safeguard and is_stalled:
            self.progress.status = Status.STALLED
            return None
        self._accept_and_record_iterate(iterate)
        return iterate

    def _find_next_iterate(self, current: SystemEvaluation, step: np.ndarray | None) -> SystemEvaluation:
        """The next iterate, or `current` if no step reduces ‖F‖."""
        system = self._system
        trial = current if step is None else system.evaluate(current.x - step)
        if self._safeguard and step is not None:
            trial = safeguards.improve_step_across_magnitudes(system, current, step, trial)
        if (
            not self._safeguard
            or trial.residual_norm < safeguards.SUFFICIENT_REDUCTION_RATIO * current.residual_norm
        ):
            return trial
        if self._are_residuals_within_tolerance(current):
            return current
        if refined := safeguards.refine_unsatisfied_equations(system, current, self._tolerance):
            return refined
        if step is None:
            return safeguards.find_best_damped_trial_point(system, current)
        return safeguards.backtrack_newton_step(system, current, step, trial)

    def _accept_and_record_iterate(self, iterate: SystemEvaluation) -> None:
        progress = self.progress
        previous_norm = (iterate if progress.nit < 0 else self._current).residual_norm
        self._current = iterate
        self._reduction_ratio = iterate.residual_norm / previous_norm if previous_norm else 1.0
        self._slow_step_count = (
            self._slow_step_count + 1 if self._reduction_ratio > _SLOW_REDUCTION_RATIO else 0
        )
        progress.record_iterate(progress.nit + 1, iterate.x, iterate.residual_norm, iterate.residuals)
        if not self._safeguard and has_diverged(self.problem, progress):
            progress.status = Status.DIVERGED

    def _are_residuals_within_tolerance(self, point: SystemEvaluation) -> bool:
        return root_check.are_residuals_within_tolerance(point, self._tolerance)

    def _reduces_residual_or_is_root(self, point: SystemEvaluation) -> bool:
        return point.residual_norm < _RESTART_REDUCTION_RATIO * self._current.residual_norm or (
            self._are_residuals_within_tolerance(point)
            and root_check.is_root(self._system, point, self._tolerance, self.options.tol or 0.0)
        )
