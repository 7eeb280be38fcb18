"""Newton's method: safeguarded, Hessian-free, or undamped."""

import numpy as np
import sympy as sp

from symdescent.autodiff import kernel_programs
from symdescent.errors import Error
from symdescent.runtime.evaluation import Evaluation
from symdescent.solvers.core import rule_symbols as symbols
from symdescent.solvers.core.hessian_budget import MAX_DENSE_HESSIAN_SIZE, is_hessian_affordable
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.newton_step import has_diverged, run_newton_loop, solve_newton_system
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.status import Status
from symdescent.solvers.smooth.line_search_run import EXPENSIVE_FLOP_COUNT, DirectionStrategy, WolfeSearchRun

_MAX_FACTORIZED_SIZE = 4 * MAX_DENSE_HESSIAN_SIZE  # where the user requests a dense Hessian
_TYPICAL_TRIAL_COUNT = 4  # evaluations and factorisations in one step
_TYPICAL_PRODUCT_COUNT, _CG_FLOPS_PER_PARAMETER = 100, 10  # in one Hessian-free step
_MATRIX_PRODUCT_SPEEDUP = 8  # flop rate of a Hessian over that of a gradient, which is bound by memory
_MAX_HESSIAN_REUSE_COUNT = 20
# An undamped step is round-off error relative to x, or relative to the start if the solution is 0.
_NEGLIGIBLE_RELATIVE_STEP, _NEGLIGIBLE_STEP_AT_ZERO = 1e-15, 1e-30


class Newton(Method):
    """Newton's method on the exact Hessian.

    The safeguards are a line search, damping of an indefinite or singular Hessian, and escape from saddle
    points and maxima. `safeguard=False` takes the undamped step θ ← θ − H⁻¹g, even if it increases the cost.
    `hessian_free` solves for the step by conjugate gradients, which is the default for many parameters.

    >>> import symdescent as sd
    >>> sd.minimize("(x^2 - 1)^2", [0.2], method=sd.Newton()).x
    array([1.])
    >>> sd.minimize("(x^2 - 1)^2", [0.2], method=sd.Newton(safeguard=False)).status
    'saddle'
    """

    name = "Newton"

    def __init__(self, safeguard: bool = True, hessian_free: bool | None = None) -> None:
        if hessian_free and not safeguard:
            raise Error(
                "safeguard=False needs the dense Hessian, so it excludes hessian_free=True. Omit one."
            )
        self.safeguard = safeguard
        self.hessian_free = hessian_free

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        if self.hessian_free or (
            self.hessian_free is None and self.safeguard and not is_hessian_affordable(problem)
        ):
            return WolfeSearchRun(problem, options, _build_newton_cg_strategy(problem))
        if problem.size > _MAX_FACTORIZED_SIZE:
            raise Error(
                f"{problem.size} parameters exceed the limit of {_MAX_FACTORIZED_SIZE} for a dense Hessian. "
                "Use sd.Newton() with its defaults, or sd.LBFGS()."
            )
        if self.safeguard:
            return WolfeSearchRun(problem, options, build_dense_newton_strategy(problem))
        return _UndampedNewtonRun(problem, options)

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        definitions = [
            (symbols.gradient, symbols.make_phrase("∇#0(#1)", r"\nabla #0(#1)", "J theta")),
            (symbols.hessian, symbols.make_phrase("∇²#0(#1)", r"\nabla^2 #0(#1)", "J theta")),
        ]
        if self.safeguard:
            definitions += [
                (symbols.make_matrix_symbol("D"), symbols.make_text_phrase("a positive diagonal scaling")),
                (
                    symbols.damping,
                    symbols.make_text_phrase("0, or a damping that makes the matrix positive definite"),
                ),
                (symbols.step_length, symbols.make_text_phrase("1, or the result of a line search")),
            ]
            damped_hessian = sp.MatAdd(symbols.hessian, symbols.damping * symbols.make_matrix_symbol("D"))
            step = symbols.step_length * sp.Inverse(damped_hessian) * symbols.gradient
        else:
            step = sp.Inverse(symbols.hessian) * symbols.gradient
        update = symbols.theta, sp.MatAdd(symbols.theta, -step)
        return [symbols.build_assignment(target, value) for target, value in (*definitions, update)]


def _build_newton_cg_strategy(problem: Problem) -> DirectionStrategy:
    gradient = problem.get_evaluator(kernel_programs.build_gradient_program)
    product = problem.get_evaluator(kernel_programs.build_hvp_program)
    iteration_flop_count = product.requirements.flop_count + _CG_FLOPS_PER_PARAMETER * problem.size
    return DirectionStrategy(
        "symdescent.solvers.smooth.native.newton_cg:compute_newton_cg_direction",
        initial_evaluator=gradient,
        gradient_evaluator=gradient,
        curvature_evaluator=product,
        step_flop_count=_TYPICAL_PRODUCT_COUNT * iteration_flop_count,
        work_size=3 * problem.size,
    )


def build_dense_newton_strategy(problem: Problem) -> DirectionStrategy:
    size, hessian = problem.size, problem.get_evaluator(kernel_programs.build_hessian_program)
    flop_count = hessian.requirements.flop_count + size**3
    if flop_count <= EXPENSIVE_FLOP_COUNT:  # only one kernel is then compiled
        return DirectionStrategy(
            "symdescent.solvers.smooth.native.newton:compute_newton_direction",
            initial_evaluator=hessian,
            gradient_evaluator=hessian,
            curvature_evaluator=hessian,
            step_flop_count=_TYPICAL_TRIAL_COUNT * flop_count,
            work_size=size * size,
        )
    gradient = problem.get_evaluator(kernel_programs.build_gradient_program)
    return DirectionStrategy(
        "symdescent.solvers.smooth.native.newton:compute_direction_reusing_hessian",
        initial_evaluator=hessian,
        gradient_evaluator=gradient,
        curvature_evaluator=hessian,
        step_flop_count=flop_count,
        max_pair_count=_MAX_HESSIAN_REUSE_COUNT,
        work_size=size * size,
        hessian_cost_ratio=1 + flop_count / (_MATRIX_PRODUCT_SPEEDUP * gradient.requirements.flop_count + 1),
    )


class _UndampedNewtonRun(SolverRun):
    """Runs in Python: it serves short demonstrations, and LAPACK solves an indefinite system."""

    max_iter = 200
    _evaluation: Evaluation

    def __init__(self, problem: Problem, options: SolverOptions) -> None:
        super().__init__(problem, options)
        self._evaluator = problem.get_evaluator(kernel_programs.build_hessian_program)
        self._is_singular = False

    def advance_chunk(self) -> None:
        progress = self.progress
        if progress.nit < 0:
            self._evaluate_and_record(self.problem.start)
        run_newton_loop(
            self._evaluation, self._compute_step, self._take_step, lambda _: progress.should_continue
        )

    def get_status_hint(self, status: str) -> str:
        if status == Status.UNBOUNDED:
            return ""
        if self._is_singular:
            return "The Hessian is singular or not finite at x. sd.Newton() has safeguards against that."
        return "The undamped step converges to any stationary point. sd.Newton() has safeguards against that."

    @staticmethod
    def _compute_step(evaluation: Evaluation) -> np.ndarray | None:
        gradient = evaluation.gradient
        return solve_newton_system(evaluation.hessian, gradient) if gradient.any() else gradient

    def _take_step(self, evaluation: Evaluation, step: np.ndarray | None) -> Evaluation | None:
        problem, progress = self.problem, self.progress
        if step is None:
            self._is_singular = True
            progress.status = Status.STALLED
        elif self.options.uses_default_stopping and self._is_step_negligible(step, progress.last_x):
            progress.status = Status.CONVERGED
            return None
        else:
            with np.errstate(all="ignore"):
                self._evaluate_and_record(problem.clip_to_bounds(progress.last_x - step))
        if has_diverged(problem, progress):
            progress.status = Status.DIVERGED
        return None if step is None else self._evaluation

    def _is_step_negligible(self, step: np.ndarray, x: np.ndarray) -> bool:
        floor = _NEGLIGIBLE_STEP_AT_ZERO * np.minimum(abs(self.problem.start), 1)
        return bool(np.all(abs(step) <= _NEGLIGIBLE_RELATIVE_STEP * abs(x) + floor))

    def _evaluate_and_record(self, x: np.ndarray) -> None:
        evaluation = self._evaluation = self._evaluator.evaluate(x)
        self.progress.record_iterate(self.progress.nit + 1, x, evaluation.value, evaluation.gradient)
