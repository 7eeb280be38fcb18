"""The optimality check for any cost, composed with the inner solvers that it needs."""

import numpy as np

from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.solvers.core.constants import DEFAULT_RELATIVE_TOLERANCE
from symdescent.solvers.core.method import Method
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.progress import Progress
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.optimality.check import run_optimality_check
lazy from symdescent.solvers.nonsmooth.proximal import Proximal, check_nonsmooth_optimality
lazy from symdescent.solvers.smooth.subproblem import minimize_subproblem

_MAX_PROFILE_STEP_COUNT = 200


def check_optimality(
    problem: Problem,
    x: np.ndarray,
    relative_tolerance: float = DEFAULT_RELATIVE_TOLERANCE,
    kernel_output: np.ndarray | None = None,
    step_count: int = 0,
) -> OptimalityResult:
    """See `run_optimality_check`."""
    return run_optimality_check(
        problem,
        x,
        relative_tolerance,
        kernel_output,
        step_count,
        _minimize_subproblem,
        _check_nonsmooth_optimality,
    )


def minimize_profile(method: Method, problem: Problem) -> Progress:
    """Minimise from the start of `problem` with no final check. `method` is that of the outer run."""
    if has_nonsmooth_terms(problem.kernel.form):
        method = Proximal()
    elif not method.solves_profiles:
        return minimize_subproblem(problem, None, _MAX_PROFILE_STEP_COUNT)
    run = method.start_run(problem, SolverOptions())
    while run.progress.status == Status.RUNNING and run.progress.nit < _MAX_PROFILE_STEP_COUNT:
        run.progress.chunk_end += 1
        run.advance_chunk()
    return run.progress


# Passing a lazy name would import its solver. These wrappers defer that to the first call.
def _minimize_subproblem(
    problem: Problem, hessian_diagonal: np.ndarray | None, max_step_count: int
) -> Progress:
    return minimize_subproblem(problem, hessian_diagonal, max_step_count)


def _check_nonsmooth_optimality(
    problem: Problem, x: np.ndarray, relative_tolerance: float
) -> OptimalityResult:
    return check_nonsmooth_optimality(problem, x, relative_tolerance)
