"""Runs of first-order methods: their memory, their iteration limits, and their optimality checks."""

import ctypes
import dataclasses
import math
import time
from collections.abc import Mapping

import numpy as np

from symdescent import threads
from symdescent.autodiff import kernel_programs
from symdescent.backends.cpu import loader
from symdescent.compiler.frame import LANES
from symdescent.compiler.inputs import get_data_address
from symdescent.errors import Error
from symdescent.runtime.allocation import check_allocation
from symdescent.runtime.evaluation import Evaluation
from symdescent.solvers.core.method import SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.resumable_run import MethodState, ResumableRun
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.first_order.equations import RUN_LENGTH_NAME
from symdescent.solvers.first_order.hints import LearningRateRule, format_failure_hint
from symdescent.solvers.first_order.native.state import FirstOrderState
from symdescent.solvers.first_order.sampling import BatchPlan, BatchSampler
from symdescent.solvers.first_order.update_codegen import (
    ENTRY_COUNT_NAME,
    STEPS_PER_EPOCH_NAME,
    CompiledUpdate,
)
from symdescent.solvers.optimality import trajectory
from symdescent.solvers.optimality.check import reject_by_gradient_step
from symdescent.solvers.optimality.classification import PointClassification, PointKind

_LINE_SEARCH_PATH = "symdescent.solvers.first_order.native.line_search:run_backtracking_descent"
_UPDATE_LOOP_PATH = "symdescent.solvers.first_order.native.descent:run_update_loop"
_BATCH_STEPS_PATH = "symdescent.solvers.first_order.native.batches:take_minibatch_steps"

_RULE_STATE_PREFIX = "rule "  # separates the user's names from the others in a `MethodState`
_MAX_UNVECTORIZED_SIZE = 4  # with so few entries, a vector load would wait for the preceding scalar stores
_MAX_STALL_COUNT = 1000  # records: long enough for momentum to decay, or for a schedule to change

# The first optimality check comes when the gradient has shrunk by this multiple of the tolerance.
_GRADIENT_TOLERANCE_FACTOR, _MAX_GRADIENT_REDUCTION = 100, 0.1
# After a rejection it must shrink by the first factor, or after many rejections by the second.
_RETRY_GRADIENT_REDUCTION, _FINAL_GRADIENT_REDUCTION, _MAX_RETRY_COUNT = 0.1, 1e-10, 12

# A second is about 10**10 floating-point operations.
_STEP_OVERHEAD_FLOP_COUNT, _UPDATE_FLOPS_PER_PARAMETER = 200, 8
_RUN_FLOP_BUDGET = 4 * 10**9  # determines the default iteration limit, within these ranges:
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 1000, 100_000
_MIN_EPOCH_COUNT, _MAX_EPOCH_COUNT = 10, 10_000
_BATCH_FLOP_BUDGET = _RUN_FLOP_BUDGET // 16  # steps on random rows are bound by memory latency
_HISTORY_FLOP_BUDGET, _MAX_RECORD_COUNT = 2 * 10**7, 2000  # for recording more often than once an epoch
_PAUSE_INTERVAL_FLOP_COUNT = 10**8  # an epoch may be too long for the latency of Ctrl-C
_PAUSE_SECONDS = 0.15  # exceeds the driver's chunk duration, which would otherwise keep growing


class _FirstOrderRun(SolverRun, ResumableRun):
    sampler: BatchSampler | None = None

    def __init__(
        self, rule: LearningRateRule, problem: Problem, options: SolverOptions, state_row_count: int
    ) -> None:
        super().__init__(problem, options)
        self._rule = rule
        self._evaluator = problem.get_evaluator(kernel_programs.build_gradient_program)
        self._rejection_count = 0
        size = problem.size
        self.step_flop_count = (
            self._evaluator.requirements.flop_count
            + _UPDATE_FLOPS_PER_PARAMETER * size
            + _STEP_OVERHEAD_FLOP_COUNT
        )
        affordable_step_count = _RUN_FLOP_BUDGET // self.step_flop_count
        self._set_iteration_limit(1, min(max(affordable_step_count, _MIN_STEP_COUNT), _MAX_STEP_COUNT))

        # Each vector starts a cache line and fills whole SIMD vectors. A cost lies just before its gradient.
        stride = -(-size // LANES) * LANES
        padded_size = size if size <= _MAX_UNVECTORIZED_SIZE else stride
        workspace_size = 3 * LANES + (4 + state_row_count) * stride
        check_allocation(workspace_size, "The workspace of the solver", "Reduce the number of parameters.")
        self._memory = np.zeros(workspace_size)
        base_address = get_data_address(self._memory)
        x_offset = -base_address // 8 % LANES
        evaluation_offset = x_offset + stride + LANES - 1
        trial_x_offset = evaluation_offset + 1 + stride
        trial_evaluation_offset = trial_x_offset + stride + LANES - 1
        rule_state_offset = trial_evaluation_offset + 1 + stride
        self._x = self._memory[x_offset : x_offset + size]
        self._kernel_output = self.last_evaluation = self._memory[
            evaluation_offset : evaluation_offset + 1 + size
        ]
        self._rule_state = self._memory[rule_state_offset:][: state_row_count * padded_size].reshape(
            -1, padded_size
        )
        self._state = FirstOrderState(
            progress=self.progress.address,
            evaluator=self._evaluator.address,
            size=size,
            x=base_address + 8 * x_offset,
            evaluation=base_address + 8 * evaluation_offset,
            trial_x=base_address + 8 * trial_x_offset,
            trial_evaluation=base_address + 8 * trial_evaluation_offset,
            update_state=base_address + 8 * rule_state_offset,
            padded_size=padded_size,
            gradient_threshold=min(
                _GRADIENT_TOLERANCE_FACTOR * self.relative_tolerance, _MAX_GRADIENT_REDUCTION
            ),
            gradient_max_norm=math.inf,
        )
        self._state_address = ctypes.addressof(self._state)
        if problem.is_bounded:
            self._state.lower, self._state.upper = problem.bound_addresses

    def check_optimality(self, x: np.ndarray) -> OptimalityResult | None:
        """Try the inexpensive rejections, and otherwise defer to the general check."""
        evaluation = Evaluation(self._kernel_output, self.problem.size)
        if self.sampler and trajectory.is_far_from_stationary(self):
            return PointClassification(PointKind.NONSTATIONARY).build_optimality_result(
                self.problem, x, evaluation.gradient
            )
        if self.progress.status == Status.FINISHED:  # the status stays, so the cause of a rejection is unused
            return reject_by_gradient_step(self.problem, x, self.relative_tolerance, evaluation)
        return None

    def try_resume(self, rejection: OptimalityResult) -> bool:
        """Request the next check once the gradient is much smaller."""
        state = self._state
        self._rejection_count += 1
        has_retries = self._rejection_count < _MAX_RETRY_COUNT
        reduction = _RETRY_GRADIENT_REDUCTION if has_retries else _FINAL_GRADIENT_REDUCTION
        state.gradient_threshold = reduction * state.gradient_max_norm
        return (
            rejection.status != Status.UNBOUNDED
            and state.stall_count <= state.max_stall_count
            and state.gradient_max_norm > 0
        )

    def get_status_hint(self, status: str) -> str:
        with np.errstate(all="ignore"):
            return format_failure_hint(self, self._rule, self.sampler, Status(status))

    def export_state(self) -> dict[str, np.ndarray]:
        state = self._state
        step_count = state.step_offset + state.step_count
        scalars = np.array([step_count, state.initial_gradient_max_norm, state.next_learning_rate])
        return {"x": self._x, "step_count": scalars[:1], "gradient_scale": scalars[1:2], "rate": scalars[2:]}

    def import_state(self, state: MethodState, step_offset: int) -> None:
        self._state.step_offset = step_offset
        if "rate" in state:
            self._state.initial_gradient_max_norm = state["gradient_scale"].item()
            self._state.next_learning_rate = state["rate"].item()

    def _set_iteration_limit(self, steps_per_epoch: int, default_epoch_count: int) -> None:
        max_iter, epochs = self.options.max_iter, self.options.epochs
        if epochs is not None or max_iter is None:
            step_count = steps_per_epoch * (default_epoch_count if epochs is None else epochs)
            self.max_iter = min(step_count, 2**53 if max_iter is None else max_iter)  # k is a float64

    def _raise_errors_and_update_status(self) -> None:
        self._evaluator.raise_pending_error()
        progress = self.progress
        if progress.status == Status.CONVERGED and progress.nit == self.max_iter:
            progress.status = Status.RUNNING  # the driver checks the last iterate anyway
        if progress.nit > 0 and (progress.status != Status.RUNNING or progress.nit == self.max_iter):
            with np.errstate(all="ignore"):
                progress.status = trajectory.classify_trajectory(self, self.sampler is not None)


class LineSearchRun(_FirstOrderRun):
    def __init__(self, rule: LearningRateRule, problem: Problem, options: SolverOptions) -> None:
        super().__init__(rule, problem, options, state_row_count=0)
        self._x[:] = problem.start

    def advance_chunk(self) -> None:
        loader.load_native_function(_LINE_SEARCH_PATH).call(self._state_address)
        self._raise_errors_and_update_status()


class UpdateRuleRun(_FirstOrderRun):
    """Call `set_options_and_initial_state` before the first chunk."""

    def __init__(
        self,
        rule: LearningRateRule,
        problem: Problem,
        options: SolverOptions,
        update: CompiledUpdate,
        plan: BatchPlan | None,
    ) -> None:
        super().__init__(rule, problem, options, len(update.elementwise_state_names))
        self._update = update
        self._state.update_function = update.load_function(problem.size > _MAX_UNVECTORIZED_SIZE).address
        self._state.max_stall_count = _MAX_STALL_COUNT if update.is_stateful else 0
        self._overlaps_start_evaluation = plan is not None and self._evaluator.uses_python_callback
        self._x[:] = problem.zero_filled_start if self._overlaps_start_evaluation else problem.start
        if plan is not None:
            self._configure_minibatches(plan)

    def set_options_and_initial_state(self, values: Mapping[str, float | np.ndarray]) -> None:
        """`values` holds the hyperparameters and the initial state of the rule, by name."""
        self._initial_values = values
        run_values = {
            RUN_LENGTH_NAME: self._state.step_offset + self.max_iter,
            STEPS_PER_EPOCH_NAME: self.sampler.plan.steps_per_epoch if self.sampler else 1,
            ENTRY_COUNT_NAME: self.problem.size,
        }
        scalars = self._update.compute_initial_scalars({**run_values, **values}, self._state.step_offset)
        self._update_scalars = np.array(scalars, dtype=np.float64)
        self._state.update_scalars = get_data_address(self._update_scalars)
        for row, name in zip(self._rule_state, self._update.elementwise_state_names, strict=True):
            row[:] = np.resize(value, len(row)) if isinstance(value := values[name], np.ndarray) else value

    def export_state(self) -> dict[str, np.ndarray]:
        if self._state.has_rate_backoff:
            self._state.next_learning_rate = self._update_scalars[0]
        return super().export_state() | self._get_rule_state()

    def import_state(self, state: MethodState, step_offset: int) -> None:
        super().import_state(state, step_offset)
        values = dict(self._initial_values)
        for key, array in self._get_rule_state().items():
            name = key.removeprefix(_RULE_STATE_PREFIX)
            if np.shape(state.get(key, 0)) != array.shape:
                raise Error(
                    f"resume_from does not hold the state {name} of this rule: it comes from another rule, "
                    "or an earlier version saved it. Pass start=result.x and omit resume_from."
                )
            values[name] = state[key] if name in self._update.elementwise_state_names else state[key].item()
        if self._state.has_rate_backoff:  # the automatic rate continues its decay, over the longer run
            values["alpha_0"] = self._state.next_learning_rate or values["alpha_0"]
            del values[RUN_LENGTH_NAME]
        self.set_options_and_initial_state(values)
        if self.sampler:
            self.sampler.seek_to_step(step_offset)

    def set_record_interval_to_one_epoch(self) -> None:
        if self.sampler:
            self.record_interval = self._state.record_interval = self.sampler.plan.steps_per_epoch

    def _get_rule_state(self) -> dict[str, np.ndarray]:
        """Views of the rule's persistent variables."""
        arrays = self._update.get_scalar_state(self._update_scalars)
        for index, name in enumerate(self._update.elementwise_state_names):
            arrays[name] = self._rule_state[index, : self.problem.size]
        return {_RULE_STATE_PREFIX + name: array for name, array in arrays.items()}

    def enable_rate_backoff(self) -> None:
        """If the cost far exceeds the initial cost, restore the last record and reduce the first option."""
        self._state.has_rate_backoff = True

    def advance_chunk(self) -> None:
        run_update_loop = loader.load_native_function(_UPDATE_LOOP_PATH).call
        progress, state = self.progress, self._state
        deadline = time.perf_counter() + _PAUSE_SECONDS
        pause_interval = max(_PAUSE_INTERVAL_FLOP_COUNT // self.step_flop_count, 1)
        if progress.nit < 0 and self._overlaps_start_evaluation:
            self._step_while_evaluating_start(min(self.record_interval, progress.chunk_end, pause_interval))
        while True:
            state.pause_step = state.step_count + pause_interval
            run_update_loop(self._state_address)
            for evaluator in self.sampler.evaluators if self.sampler else ():
                evaluator.raise_pending_error()
            self._raise_errors_and_update_status()
            if not progress.should_continue or time.perf_counter() > deadline:
                return

    def _step_while_evaluating_start(self, step_count: int) -> None:
        """Mini-batch steps use one core, so the others evaluate the start on all rows meanwhile."""
        assert self.sampler is not None
        problem, progress, state, evaluator = self.problem, self.progress, self._state, self._evaluator
        take_minibatch_steps = loader.load_native_function(_BATCH_STEPS_PATH).call
        wait_for_evaluation = threads.start_in_background(
            lambda: evaluator.preload_next_evaluation_result(problem.start, evaluator(problem.start))
        )
        take_minibatch_steps(self._state_address, step_count)
        wait_for_evaluation()
        if (problem.start != problem.zero_filled_start).any():  # the steps began at the wrong point
            state.step_count = 0
            self._memory[:] = 0
            self._x[:] = problem.start
            self.set_options_and_initial_state(self._initial_values)
            self.sampler.seek_to_step(0)
        # Record the start as if no step had been taken.
        x, step_count, chunk_end = self._x.copy(), state.step_count, progress.chunk_end
        self._x[:], state.step_count, progress.chunk_end = problem.start, 0, 0
        loader.load_native_function(_UPDATE_LOOP_PATH).call(self._state_address)
        self._x[:], state.step_count, progress.chunk_end = x, step_count, chunk_end

    def _configure_minibatches(self, plan: BatchPlan) -> None:
        self.options = dataclasses.replace(self.options, batch_size=plan.batch_size)  # SGD's is implicit
        self.sampler = BatchSampler(self.problem, plan, self._update.reads_cost)
        self.sampler.seek_to_step(0)
        record_flop_count = self.step_flop_count
        self.step_flop_count += (
            self.sampler.evaluators[0].requirements.flop_count - self._evaluator.requirements.flop_count
        )
        epoch_count = _BATCH_FLOP_BUDGET // (plan.steps_per_epoch * self.step_flop_count)
        self._set_iteration_limit(
            plan.steps_per_epoch, min(max(epoch_count, _MIN_EPOCH_COUNT), _MAX_EPOCH_COUNT)
        )
        self.record_interval = plan.steps_per_epoch
        record_count = min(_HISTORY_FLOP_BUDGET // record_flop_count, _MAX_RECORD_COUNT)
        if record_count and not self.options.stop:  # a stopping rule compares whole epochs
            self.record_interval = max(1, min(plan.steps_per_epoch, -(-self.max_iter // record_count)))
        state = self._state
        state.batches = ctypes.addressof(self.sampler.state)  # type: ignore[assignment]  # stored as a pointer
        state.batch_step_function = loader.load_native_function(_BATCH_STEPS_PATH).address
        state.record_interval = self.record_interval
        state.max_stall_count = _MAX_STALL_COUNT + 2 * plan.steps_per_epoch // self.record_interval
