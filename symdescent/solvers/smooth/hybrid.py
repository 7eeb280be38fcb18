"""The automatic method for an expensive Hessian: L-BFGS while it converges quickly, then Newton's method."""

import numpy as np
import sympy as sp

from symdescent.autodiff import kernel_programs
from symdescent.runtime.evaluation import Evaluation
from symdescent.solvers.core.constants import TINY
from symdescent.solvers.core.hessian_budget import MAX_CHEAP_HESSIAN_SIZE, is_hessian_affordable
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.status import Status
from symdescent.solvers.smooth.lbfgs import LBFGS, build_lbfgs_strategy
from symdescent.solvers.smooth.line_search_run import EXPENSIVE_FLOP_COUNT, WolfeSearchRun
from symdescent.solvers.smooth.native.state import POINT_RECORDED
from symdescent.solvers.smooth.newton import build_dense_newton_strategy
lazy from symdescent.solvers.optimality.strong_convexity import find_unpenalized_if_rest_optimal

MAX_PARAMETER_COUNT = 2000  # above this, one factorisation costs more than most L-BFGS runs
_MAX_DAMPED_NEWTON_SIZE = 400  # above this, the search for a damping takes too many factorisations
_SWITCH_DECREMENT = 1e-5  # relative to the cost; from there, one Hessian serves all the remaining steps
_EXPECTED_GRADIENT_REDUCTION = 3e-6  # between that decrement and full accuracy
# L-BFGS is slow once it has cost as much as a few Hessians and their factorisations, counted in its steps.
_MIN_LBFGS_STEP_COUNT, _PARAMETERS_PER_STEP, _MAX_FACTORIZATION_STEP_COUNT = 8, 10, 500
_POSTPONEMENT_FACTOR = 4  # of the switch, while the Hessian is indefinite
_SEMIDEFINITE_TOLERANCE = 1e-10  # relative to the diagonal


class LBFGSNewtonHybrid(Method):
    """Switches from L-BFGS to Newton if it is slow, or at the end if the check needs a Hessian."""

    name = "L-BFGS with Newton"

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        return _HybridRun(problem, options)

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        return LBFGS().build_update_rule(problem, options)


class _HybridRun(WolfeSearchRun):
    def __init__(self, problem: Problem, options: SolverOptions) -> None:
        strategy = build_lbfgs_strategy(problem)
        if is_hessian_affordable(problem):
            strategy = strategy._replace(early_stop_decrement=_SWITCH_DECREMENT)
        super().__init__(problem, options, strategy)
        factorization_step_count = min(
            problem.size**3 // (strategy.step_flop_count + 1), _MAX_FACTORIZATION_STEP_COUNT
        )
        self._switch_iteration = (
            _MIN_LBFGS_STEP_COUNT + problem.size // _PARAMETERS_PER_STEP + factorization_step_count
        )

    def advance_chunk(self) -> None:
        problem, progress, chunk_end = self.problem, self.progress, self.progress.chunk_end
        while not self._has_hessian:
            progress.chunk_end = min(chunk_end, self._switch_iteration)
            super().advance_chunk()
            progress.chunk_end = chunk_end
            if progress.status in (Status.CONVERGED, Status.STALLED) and self._state.early_stop_decrement:
                is_near_solution = progress.status == Status.CONVERGED
                progress.status = Status.RUNNING
                if is_near_solution and self._would_strong_convexity_prove_minimum():
                    self._state.early_stop_decrement = 0.0
                    continue
            elif not (progress.should_continue and progress.nit == self._switch_iteration):
                return
            elif problem.size > _MAX_DAMPED_NEWTON_SIZE and not _is_hessian_semidefinite(
                problem, progress.last_x
            ):
                self._switch_iteration *= _POSTPONEMENT_FACTOR
                continue
            self.set_direction_strategy(build_dense_newton_strategy(problem), progress.last_x, POINT_RECORDED)
        super().advance_chunk()

    def _would_strong_convexity_prove_minimum(self) -> bool:
        """Whether strong convexity would certify the final point, which saves an expensive Hessian."""
        if self.step_flop_count <= EXPENSIVE_FLOP_COUNT or self.problem.size <= MAX_CHEAP_HESSIAN_SIZE:
            return False
        evaluation = Evaluation(self.last_evaluation, self.problem.size)
        final_gradient = _EXPECTED_GRADIENT_REDUCTION * evaluation.gradient
        return (
            find_unpenalized_if_rest_optimal(
                self.problem, self.progress.last_x, evaluation.value, final_gradient
            )
            is not None
        )


def _is_hessian_semidefinite(problem: Problem, x: np.ndarray) -> bool:
    hessian = problem.get_evaluator(kernel_programs.build_hessian_program).evaluate(x).hessian
    try:
        np.linalg.cholesky(hessian + np.diag(_SEMIDEFINITE_TOLERANCE * hessian.diagonal() + TINY))
    except np.linalg.LinAlgError:
        return False
    return True
