"""The inner solver that the optimality check uses to compute a profile of the cost."""

import numpy as np

from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.progress import Progress
from symdescent.solvers.core.status import Status
from symdescent.solvers.smooth.lbfgs import build_lbfgs_strategy
from symdescent.solvers.smooth.line_search_run import WolfeSearchRun
from symdescent.solvers.smooth.newton import build_dense_newton_strategy

_CHUNK_STEP_COUNT = 20  # few enough that Ctrl-C is handled promptly


def minimize_subproblem(
    problem: Problem, hessian_diagonal: np.ndarray | None, max_step_count: int
) -> Progress:
    """Newton's method, or L-BFGS preconditioned by `hessian_diagonal`, with no optimality check."""
    if hessian_diagonal is None:
        run = WolfeSearchRun(problem, SolverOptions(), build_dense_newton_strategy(problem))
    else:
        run = WolfeSearchRun(problem, SolverOptions(), build_lbfgs_strategy(problem))
        run.set_diagonal_preconditioner(hessian_diagonal)
    while run.progress.status == Status.RUNNING and run.progress.nit < max_step_count:
        run.progress.chunk_end += _CHUNK_STEP_COUNT
        run.advance_chunk()
    return run.progress
