"""An orthant-wise method, after OWL-QN (Andrew and Gao, 2007), for L1 problems too large for a Hessian.

The cost is smooth within an orthant, so L-BFGS minimises it under bounds that preserve the signs. The
minimum-norm subgradient then selects the next orthant.
"""

import numpy as np

from symdescent.analysis.penalties import PenalizedCost
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.nonsmooth.iterates import (
    Iterate,
    IterateGenerator,
    advance_inner_run_one_chunk,
    build_problem_treated_as_smooth,
    check_smooth_optimality,
)
from symdescent.solvers.nonsmooth.penalty import Penalty
lazy from symdescent.solvers.smooth.lbfgs import LBFGS

_ORTHANT_MARGIN = 1e-150  # negligible, but signed, so |x| has the derivative of the orthant
_MAX_ORTHANT_COUNT = 200
_INITIAL_STEP_COUNT, _STEP_COUNT_INCREMENT = 10, 5  # while signs change, an exact inner solve is wasted
_INNER_TOLERANCE_DIVISOR = 100  # leaves a margin for the optimality check


def generate_iterates(
    problem: Problem, decomposition: PenalizedCost, penalty: Penalty, x: np.ndarray, relative_tolerance: float
) -> IterateGenerator:
    loss = problem.kernel.create_kernel_for_form(decomposition.loss)
    smooth_kernel = build_problem_treated_as_smooth(problem).kernel
    has_l1 = penalty.l1_mask

    def evaluate_iterate(x: np.ndarray) -> Iterate:
        x = problem.clip_to_bounds(np.where(has_l1 & (abs(x) <= _ORTHANT_MARGIN), 0.0, x))
        fun, gradient = loss.value_and_gradient(x)
        return Iterate(x, fun + penalty.compute_value(x), penalty.compute_min_norm_subgradient(x, gradient))

    iterate = evaluate_iterate(x)
    is_inner_run_complete = False
    for orthant_index in range(_MAX_ORTHANT_COUNT):
        yield iterate
        x, subgradient = iterate.x, iterate.subgradient
        is_entering = (x == 0) & (abs(subgradient) > relative_tolerance * penalty.compute_l1_thresholds(x))
        signs = np.sign(x) - is_entering * np.sign(subgradient)
        lower = np.maximum(problem.lower, np.where(has_l1 & (signs >= 0), signs * _ORTHANT_MARGIN, -np.inf))
        upper = np.minimum(problem.upper, np.where(has_l1 & (signs <= 0), signs * _ORTHANT_MARGIN, np.inf))
        orthant_problem = Problem(smooth_kernel, np.clip(x, lower, upper), (lower, upper), problem.seed)
        has_sign_change = (is_entering & has_l1).any()
        if is_inner_run_complete and not has_sign_change:
            return check_smooth_optimality(orthant_problem, x, relative_tolerance)
        options = SolverOptions(
            max_iter=_INITIAL_STEP_COUNT + _STEP_COUNT_INCREMENT * orthant_index if has_sign_change else None,
            tol=relative_tolerance / _INNER_TOLERANCE_DIVISOR,
        )
        run = LBFGS().start_run(orthant_problem, options)
        while advance_inner_run_one_chunk(run):
            yield evaluate_iterate(run.progress.last_x)
        iterate = evaluate_iterate(run.progress.last_x)
        is_inner_run_complete = run.progress.nit < run.max_iter
    yield iterate
    return OptimalityResult(Status.STALLED, f"The signs still changed after {_MAX_ORTHANT_COUNT} orthants.")
