"""The run that Newton's method and L-BFGS share. `native.descent` computes its steps."""

import ctypes
import functools
import itertools
from typing import NamedTuple

import numpy as np

from symdescent.autodiff import kernel_programs
from symdescent.backends.cpu import loader
from symdescent.runtime.allocation import check_allocation
from symdescent.runtime.evaluator import Evaluator, get_data_address
from symdescent.solvers.core.hessian_budget import is_hessian_affordable
from symdescent.solvers.core.method import SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.smooth.native.state import PAIR_HEADER_SIZE, POINT_NEW, DescentState
from symdescent.solvers.smooth.poles import find_poles, get_region_evaluator

EXPENSIVE_FLOP_COUNT = 2_000_000  # above this, saving an evaluation is worth extra logic
# The smallest relative step taken: just under the default tolerance if steps are expensive, else round-off.
_MIN_EXPENSIVE_STEP, _MIN_CHEAP_STEP = 3e-9, 1e-14
_MIN_DEFAULT_MAX_ITER, _MAX_DEFAULT_MAX_ITER = 2000, 20_000
_RUN_FLOP_BUDGET = 10**11  # sets the default max_iter within that range
_MAX_RESUME_COUNT = 30

_VECTOR_FIELDS = (
    "x", "step", "trial_x", "best_trial_x", "projected_gradient", "scale", "hessian_diagonal", "last_step",
    "gradient_change",
)  # fmt: skip
_EVALUATION_FIELDS = ("evaluation", "trial_evaluation", "best_trial_evaluation")


class DirectionStrategy(NamedTuple):
    """How a run computes its search directions. `DescentState` documents the fields of the same name."""

    native_function: str
    initial_evaluator: Evaluator  # for a new point: the gradient, or a Hessian, which includes it
    gradient_evaluator: Evaluator
    curvature_evaluator: Evaluator
    step_flop_count: int
    max_pair_count: int = 0
    work_size: int = 0
    max_stall_count: int = 2
    max_stall_fraction: float = 0.0
    hessian_cost_ratio: float = 0.0
    early_stop_decrement: float = 0.0


class WolfeSearchRun(SolverRun):
    """Wolfe line searches along the directions of a strategy."""

    last_evaluation: np.ndarray

    def __init__(self, problem: Problem, options: SolverOptions, strategy: DirectionStrategy) -> None:
        affordable_count = _RUN_FLOP_BUDGET // (strategy.step_flop_count + 1)
        self.max_iter = max(_MIN_DEFAULT_MAX_ITER, min(_MAX_DEFAULT_MAX_ITER, affordable_count))
        super().__init__(problem, options)
        self._resume_count = 0
        self.set_direction_strategy(strategy, problem.start, POINT_NEW)

    def set_direction_strategy(self, strategy: DirectionStrategy, x: np.ndarray, point_state: int) -> None:
        """Create the native state, to continue from x."""
        problem, output_size = self.problem, strategy.initial_evaluator.output_size
        self._slices, total_size = _compute_workspace_layout(
            problem.size, output_size, strategy.max_pair_count, strategy.work_size
        )
        check_allocation(total_size, "The workspace of the solver", "Reduce the number of parameters.")
        self._memory = np.zeros(total_size)
        self._get_workspace_array("x")[:] = x
        self._strategy = strategy
        self._has_hessian = output_size > 1 + problem.size
        self._poles = find_poles(problem.kernel.form, problem.kernel.layout)
        self.last_evaluation = self._get_workspace_array("evaluation")
        self.step_flop_count = strategy.step_flop_count
        is_expensive = strategy.curvature_evaluator.requirements.flop_count > EXPENSIVE_FLOP_COUNT

        state = self._state = DescentState()
        base = get_data_address(self._memory)
        for name, span in self._slices.items():
            setattr(state, name, base + 8 * span.start)
        state.lower, state.upper = problem.bound_addresses
        state.pole_table = self._poles.address
        state.pole_count = len(self._poles.rows)
        blocks = self._poles.region_blocks
        self._region_evaluator = get_region_evaluator(problem, blocks) if blocks else None
        if self._region_evaluator:
            self._region_indices = np.empty(2 * self._region_evaluator.output_size)
            state.region_indices = get_data_address(self._region_indices)
            state.region_evaluator = self._region_evaluator.address
            state.region_index_count = self._region_evaluator.output_size
        state.progress = self.progress.address  # type: ignore[assignment]
        state.size = problem.size
        state.is_bounded = problem.is_bounded
        state.direction_function = loader.load_native_function(strategy.native_function).address
        state.gradient_evaluator = strategy.gradient_evaluator.address
        state.curvature_evaluator = strategy.curvature_evaluator.address
        state.next_evaluator = strategy.initial_evaluator.address
        state.output_size = output_size
        state.point_state = point_state
        state.max_pair_count = strategy.max_pair_count
        state.max_stall_count = strategy.max_stall_count
        state.max_stall_fraction = strategy.max_stall_fraction
        state.relative_tolerance = self.relative_tolerance
        state.min_relative_step = self.options.tol or (
            _MIN_EXPENSIVE_STEP if is_expensive else _MIN_CHEAP_STEP
        )
        state.hessian_cost_ratio = strategy.hessian_cost_ratio
        state.early_stop_decrement = strategy.early_stop_decrement

    def advance_chunk(self) -> None:
        loop = loader.load_native_function("symdescent.solvers.smooth.native.descent:run_line_search_loop")
        loop.call(ctypes.addressof(self._state))
        self._strategy.gradient_evaluator.raise_pending_error()
        self._strategy.curvature_evaluator.raise_pending_error()
        if self._region_evaluator:
            self._region_evaluator.raise_pending_error()

    def try_resume(self, rejection: OptimalityResult) -> bool:
        """Continue from the better point that the optimality check found, as at a saddle point."""
        self._resume_count += 1
        if rejection.better_point is None or rejection.status == Status.UNBOUNDED:
            return False
        self._get_workspace_array("x")[:] = rejection.better_point
        self._state.point_state = POINT_NEW
        self._state.next_evaluator = self._strategy.initial_evaluator.address
        self._state.output_size = self._strategy.initial_evaluator.output_size
        if not self._has_hessian and is_hessian_affordable(self.problem):
            evaluator = self.problem.get_evaluator(kernel_programs.build_hessian_program)
            self.set_diagonal_preconditioner(
                abs(evaluator.evaluate(rejection.better_point).hessian.diagonal())
            )
        return self._resume_count <= _MAX_RESUME_COUNT

    def set_diagonal_preconditioner(self, diagonal: np.ndarray) -> None:
        """Use the Hessian's diagonal: the estimate from steps can miss scales that differ by many orders."""
        np.copyto(
            self._get_workspace_array("hessian_diagonal"),
            diagonal,
            where=(diagonal > 0) & (diagonal < np.inf),
        )
        self._state.stored_pair_count = 0

    def _get_workspace_array(self, field: str) -> np.ndarray:
        return self._memory[self._slices[field]]


@functools.lru_cache(maxsize=64)
def _compute_workspace_layout(
    size: int, output_size: int, pair_count: int, work_size: int
) -> tuple[dict[str, slice], int]:
    """The slice of one buffer for each array of `DescentState`, and the size of the buffer."""
    sizes = dict.fromkeys(_VECTOR_FIELDS, size) | dict.fromkeys(_EVALUATION_FIELDS, output_size)
    sizes |= {"curvature_pairs": (PAIR_HEADER_SIZE + 2 * size) * pair_count, "work": work_size}
    offsets = list(itertools.accumulate(sizes.values(), initial=0))
    return dict(zip(sizes, itertools.starmap(slice, itertools.pairwise(offsets)), strict=True)), offsets[-1]
