"""The common case of root finding: full Newton steps, each of which at least halves ‖F‖."""

import math
from typing import Annotated

from symdescent.backends.cpu.native.memory import evaluate_kernel, ints
from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined
from symdescent.compiler.frame import FAILED
from symdescent.solvers.core.native.lu import solve_linear_system
from symdescent.solvers.core.native.progress import record_iterate_external, should_continue
from symdescent.solvers.core.native.progress_state import CONVERGED, RUNNING, STALLED
from symdescent.solvers.core.native.record_type import RecordType
from symdescent.solvers.core.native.vectors import compute_norm, copy_vector, offset_pointer
from symdescent.solvers.optimality.native.root_check import is_simple_root
from symdescent.solvers.root.native.state import FAST_REDUCTION_RATIO, VANISHING_RATIO, RootState

StateReference = Annotated[RootState, RecordType(RootState)]

_MAX_REDUCTION_RATIO = 0.5  # a weaker step is left to the safeguards


@always_inlined
def _has_vanishing_entry(state: StateReference, x: Floats, size: int) -> bool:
    """Whether an entry may be converging to exactly 0, which no relative tolerance would accept."""
    is_vanishing = False
    for j in range(size):
        is_vanishing |= 0 < abs(x[j]) < VANISHING_RATIO * abs(state.start[j])
    return is_vanishing


def take_full_newton_steps(state: StateReference) -> int:
    """RUNNING at the end of a chunk, CONVERGED at a verified root, or STALLED to request safeguards."""
    progress, evaluation, trial_x, trial = (
        state.progress,
        state.evaluation,
        state.trial_x,
        state.trial_evaluation,
    )
    size, x = progress.parameter_count, progress.last_x
    output_size = size + size * size
    while progress.iteration < 0 or should_continue(progress):
        norm, is_root = progress.cost, 0
        if progress.iteration < 0:
            copy_vector(trial_x, state.start, size)
        else:
            is_root = is_simple_root(evaluation, x, size, state.tolerance, norm, progress.initial_cost)
            if is_root and (norm == 0 or state.reduction_ratio > FAST_REDUCTION_RATIO):
                return CONVERGED
            if state.reduction_ratio > FAST_REDUCTION_RATIO and _has_vanishing_entry(state, x, size):
                return STALLED
            copy_vector(trial, evaluation, output_size)
            solve_linear_system(trial_x, offset_pointer(trial, size), trial, size)
            for j in range(size):
                trial_x[j] = min(max(x[j] - trial_x[j], state.lower[j]), state.upper[j])
        evaluate_kernel(state.evaluator, trial_x, trial)
        if ints(state.evaluator)[FAILED]:
            return RUNNING
        trial_norm = compute_norm(trial, size)
        if progress.iteration >= 0:
            if not (trial_norm < _MAX_REDUCTION_RATIO * norm and compute_norm(trial_x, size) < math.inf):
                return CONVERGED if is_root else STALLED
            state.reduction_ratio = trial_norm / norm
        copy_vector(evaluation, trial, output_size)
        record_iterate_external(progress, progress.iteration + 1, trial_x, trial_norm, evaluation)
    return RUNNING
