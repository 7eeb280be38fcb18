"""Many Levenberg-Marquardt solves per native call: from many starts, or on many groups of rows."""

import itertools
from typing import NamedTuple

import numpy as np

from symdescent import threads
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.least_squares import state
from symdescent.solvers.least_squares.levenberg_marquardt import DEFAULT_MAX_STEP_COUNT
from symdescent.solvers.least_squares.workspace import MAX_STORED_JACOBIAN_SIZE, LMWorkspace

MAX_GROUP_JACOBIAN_SIZE = MAX_STORED_JACOBIAN_SIZE

_ROWS_PER_NATIVE_CALL = 16_384  # sets the latency of Ctrl-C, and the unit of work for a thread
_GROUP_OVERHEAD_ROW_COUNT = 16  # the fixed cost of a group, as an equivalent number of rows


class Candidates(NamedTuple):
    points: np.ndarray
    costs: np.ndarray  # infinite for a point that was not refined, or where the cost is not finite


class LocalMinimum(NamedTuple):
    x: np.ndarray
    cost: float


class MultistartSolver:
    """Solves one problem from many starts, reusing its memory. Not thread-safe."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._workspace = LMWorkspace(problem)
        self.linear_mask = self._workspace.linear_mask
        evaluator = self._workspace.evaluator
        self.step_flop_count = evaluator.requirements.flop_count + evaluator.output_size * problem.size

    def refine_best_starts(self, starts: np.ndarray, refined_count: int, max_step_count: int) -> Candidates:
        """Solve for the linear parameters at every start, and refine the `refined_count` of lowest cost.

        The refinement uses variable projection (Golub and Pereyra, 1973).
        """
        points = starts.copy()
        return Candidates(points, self._workspace.run_multistart(points, refined_count, max_step_count))

    def solve_to_strict_minimum(self, start: np.ndarray, max_step_count: int) -> LocalMinimum | None:
        workspace = self._workspace
        workspace.restart_at(start)
        workspace.state.radius = 0.0
        if workspace.take_steps(max_step_count) != state.CONVERGED:
            return None
        return LocalMinimum(workspace.x.copy(), workspace.state.cost)

    def evaluate_cost(self, x: np.ndarray) -> float:
        return self._workspace.restart_and_evaluate_at(x)


class GroupSolutions(NamedTuple):
    """Each field has one entry per group. The others are meaningful only where `is_strict_minimum`."""

    is_strict_minimum: np.ndarray
    x: np.ndarray
    costs: np.ndarray
    step_counts: np.ndarray
    condition_numbers: np.ndarray
    inverse_factors: np.ndarray  # F with FFᵀ = (JᵀJ)⁻¹


def solve_row_groups(
    problem: Problem, spans: np.ndarray, starts: np.ndarray, refined_count: int, max_step_count: int | None
) -> GroupSolutions:
    """Solve the problem on each (first row, row count) in `spans`, on all threads.

    With a `refined_count` of 0, every group uses `starts[0]`. Otherwise it runs a multistart from `starts`.
    """
    size, row_counts = problem.size, spans[:, 1]
    step_limit = DEFAULT_MAX_STEP_COUNT if max_step_count is None else max_step_count
    call_indices = np.cumsum(row_counts + _GROUP_OVERHEAD_ROW_COUNT) * len(starts) // _ROWS_PER_NATIVE_CALL
    edges = [0, *(np.flatnonzero(np.diff(call_indices)) + 1).tolist(), len(spans)]
    batches = list(itertools.starmap(slice, itertools.pairwise(edges)))
    worker_count = min(threads.get_thread_count(), len(batches))
    workspaces = [LMWorkspace(problem, "stored", int(row_counts.max())) for _ in range(worker_count)]
    output = np.empty((len(spans), state.GROUP_HEADER_SIZE + size + size * size))

    def solve_group_batch(batch_index: int, worker_index: int) -> None:
        batch = batches[batch_index]
        workspaces[worker_index].solve_row_groups(
            spans[batch], starts, refined_count, step_limit, output[batch]
        )

    threads.run_in_parallel(solve_group_batch, len(batches))
    factor_offset = state.GROUP_HEADER_SIZE + size
    return GroupSolutions(
        is_strict_minimum=output[:, state.GROUP_STATUS] == state.CONVERGED,
        x=output[:, state.GROUP_HEADER_SIZE : factor_offset],
        costs=output[:, state.GROUP_COST],
        step_counts=output[:, state.GROUP_STEP_COUNT],
        condition_numbers=output[:, state.GROUP_CONDITION_NUMBER],
        inverse_factors=output[:, factor_offset:].reshape(-1, size, size),
    )
