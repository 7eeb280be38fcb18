"""`solve_least_squares`: a minimum of a sum of squares, with the factorization that its covariance needs."""

from typing import NamedTuple

import numpy as np

from symdescent.solvers.core.linearization import Linearization
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.progress import Progress
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.core.status import Status
from symdescent.solvers.least_squares import state
from symdescent.solvers.least_squares.levenberg_marquardt import LM, STRICT_MINIMUM
from symdescent.solvers.least_squares.residuals import (
    count_residuals,
    get_sum_of_squares,
    subsample_rows_for_search,
)
from symdescent.solvers.least_squares.workspace import LMWorkspace
from symdescent.solvers.optimality.identifiability import (
    MAX_CERTIFIED_CONDITION_NUMBER,
    LeastSquaresHooks,
    classify_singular_solution,
)
from symdescent.solvers.run_loop import run_to_completion

_METHOD = LM()
# One uninterruptible native call of this size takes milliseconds.
_MAX_FAST_PATH_JACOBIAN_SIZE = 20_000
_MAX_FAST_PATH_STEP_COUNT = 100
_MAX_REFIT_STEP_COUNT = 200
# Looser than the rank tolerances, since a diverging run stalls before its Jacobian is singular to round-off.
_QR_DIVERGENCE_TOLERANCE = 1e-8
_GRAM_DIVERGENCE_TOLERANCE = 1e-6


class LeastSquaresSolution(NamedTuple):
    result: SolverResult
    linearization: Linearization  # at `result.x`, if the run succeeded
    inverse_factor: np.ndarray | None  # F with FFᵀ = (JᵀJ)⁻¹ over the free parameters, at a strict minimum
    condition_number: float  # of the Jacobian with unit columns, at a strict minimum

    @property
    def is_strict_minimum(self) -> bool:
        return self.inverse_factor is not None


def solve_least_squares(problem: Problem, options: SolverOptions) -> LeastSquaresSolution:
    """Minimize a sum of squared residuals, with no weights or constant term, by Levenberg-Marquardt."""
    if (solution := _try_solve_in_one_native_call(problem, options)) is not None:
        return solution
    run = _METHOD.start_run(problem, options)
    result = run_to_completion(run, _METHOD)
    solution = _build_solution(result, run.workspace)
    if run.is_verified or not (result.success or result.fun == 0):
        return solution
    is_gram = run.workspace.jacobian_mode == "gram"
    tolerance = _GRAM_DIVERGENCE_TOLERANCE if is_gram else _QR_DIVERGENCE_TOLERANCE
    hooks = LeastSquaresHooks(subsample_rows_for_search, linearize_residuals, _refit_if_cost_exceeds)
    return solution._replace(
        result=classify_singular_solution(result, solution.linearization, tolerance, hooks)
    )


def linearize_residuals(problem: Problem, x: np.ndarray) -> Linearization | None:
    """Return None if a residual or its derivative is not finite at `x`."""
    workspace = LMWorkspace(problem)
    return workspace.get_linearization() if workspace.restart_and_evaluate_at(x) < np.inf else None


def _try_solve_in_one_native_call(problem: Problem, options: SolverOptions) -> LeastSquaresSolution | None:
    """Solve in one native call. Most small problems converge in less time than the run loop's overhead."""
    if options.max_iter is not None or options.tol is not None:
        return None
    if count_residuals(problem.kernel) * problem.size > _MAX_FAST_PATH_JACOBIAN_SIZE:
        return None
    workspace, progress = LMWorkspace(problem), Progress(problem, options)
    record = workspace.state
    workspace.attach_progress(progress)
    workspace.restart_at(problem.start)
    if (
        workspace.jacobian_mode == "gram"
        or workspace.take_steps(_MAX_FAST_PATH_STEP_COUNT) != state.CONVERGED
    ):
        return None
    if (
        record.condition_number > MAX_CERTIFIED_CONDITION_NUMBER
        and not get_sum_of_squares(problem.kernel).is_linear
    ):
        return None
    result = SolverResult(
        workspace.x.copy(), record.cost, Status.CONVERGED, True, STRICT_MINIMUM.reason, record.step_count,
        progress.build_history(), problem, options, _METHOD, "",
    )  # fmt: skip
    return _build_solution(result, workspace)


def _build_solution(result: SolverResult, workspace: LMWorkspace) -> LeastSquaresSolution:
    record = workspace.state
    inverse_factor = (
        workspace.copy_inverse_factor() if record.status == state.CONVERGED and result.success else None
    )
    linearization = workspace.get_linearization(result.x)
    return LeastSquaresSolution(result, linearization, inverse_factor, record.condition_number)


def _refit_if_cost_exceeds(problem: Problem, max_cost: float) -> Linearization | None:
    """Minimize by variable projection and then over all parameters, unless the start meets `max_cost`."""
    workspace = LMWorkspace(problem)
    if workspace.restart_and_evaluate_at(problem.start) <= max_cost:  # a refit could only add round-off error
        return None
    points = problem.start[None].copy()
    workspace.run_multistart(points, 1, _MAX_REFIT_STEP_COUNT)
    workspace.restart_at(points[0])
    workspace.take_steps(_MAX_REFIT_STEP_COUNT)
    return workspace.get_linearization()
