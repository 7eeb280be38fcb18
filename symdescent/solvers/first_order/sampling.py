"""The mini-batches of a problem: their evaluators, and an estimate of a stable learning rate."""

import math
from collections.abc import Mapping

import numpy as np
import sympy as sp

from symdescent.autodiff import kernel_programs
from symdescent.autodiff.minibatches import (
    build_gradient_only_program,
    build_minibatch_cost,
    compute_prefetch_padding_row_count,
)
from symdescent.compiler.inputs import assign_size_and_data_slots, get_data_address
from symdescent.errors import Error
from symdescent.ir.index_form import make_scalar
from symdescent.runtime.evaluator import Evaluator
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.first_order.native.state import SPLITMIX_INCREMENT, BatchState

_CURVATURE_SAMPLE_COUNT, _MIN_CURVATURE_SAMPLE_COUNT = 48, 4  # divided by √b, since larger batches vary less

# A secant step should change the gradient by this fraction: it then spans nearby nonsmooth points too.
_TARGET_GRADIENT_CHANGE, _MIN_GRADIENT_CHANGE, _MAX_GRADIENT_CHANGE = 0.5, 0.25, 0.75
_MAX_SECANT_TRIAL_COUNT = 12
_MAX_RATE_RATIO = 1e4  # between consecutive trials, since the change saturates
_UNDEFINED_RATE_FACTOR = 0.1  # after a trial outside the cost's domain


class BatchPlan:
    """How rows are sampled. Raises `Error` for a cost that is not a sum over rows plus a penalty."""

    def __init__(self, problem: Problem, options: SolverOptions, batch_size: int | None) -> None:
        kernel = problem.kernel
        self.batch = build_minibatch_cost(kernel.form, batch_size == 1)
        self.row_count = _evaluate_size_expression(self.batch.row_count, kernel.sizes)
        self.replace = bool(options.replace)
        self.batch_size = min(batch_size or self.row_count, self.row_count)
        self.steps_per_epoch = -(-self.row_count // self.batch_size)
        self.is_random = self.batch_size < self.row_count or self.replace
        if self.is_random and kernel.is_distributed:
            raise Error(
                "Cannot sample mini-batches from a Dask array: every row would be fetched from a worker. "
                "Omit batch_size and use a method other than SGD, or compute() the data first."
            )


class BatchSampler:
    def __init__(self, problem: Problem, plan: BatchPlan, computes_cost: bool) -> None:
        self._problem = problem
        self._build_program = (
            kernel_programs.build_gradient_program if computes_cost else build_gradient_only_program
        )
        self.plan = plan
        precomputed_sums = {}
        for name, block in plan.batch.precomputed_sums.items():
            evaluator = problem.get_evaluator(kernel_programs.build_expression_values_program, (block,))
            shape = [_evaluate_size_expression(loop.length, problem.kernel.sizes) for loop in block.loops]
            precomputed_sums[name] = evaluator(problem.start).reshape(shape)
        epoch_row_count = plan.steps_per_epoch * plan.batch_size if plan.replace else plan.row_count
        batch_sizes = dict.fromkeys([plan.batch_size, epoch_row_count % plan.batch_size or plan.batch_size])
        self.evaluators = [
            self._create_batch_gradient_evaluator(batch_size, precomputed_sums) for batch_size in batch_sizes
        ]
        self._row_order = np.zeros(
            epoch_row_count + compute_prefetch_padding_row_count(plan.batch_size), np.int64
        )
        self._seeds = np.random.SeedSequence(problem.seed).generate_state(2, np.uint64)
        self.state = BatchState(
            row_count=plan.row_count,
            batch_size=plan.batch_size,
            evaluator=self.evaluators[0].address,
            last_evaluator=self.evaluators[-1].address,
            row_indices_slot=assign_size_and_data_slots(plan.batch.form)[plan.batch.batch_rows_name],
            row_order=get_data_address(self._row_order),
            epoch_row_count=epoch_row_count,
            output_offset=0 if computes_cost else 1,
            with_replacement=plan.replace,
        )

    def seek_to_step(self, step_count: int) -> None:
        """Make the next batch the one that follows `step_count` steps."""
        state = self.state
        epoch_count, batch_count = divmod(step_count, self.plan.steps_per_epoch)
        state.epoch_position = state.epoch_row_count
        state.first_position = batch_count * state.batch_size
        # ctypes reduces the sum modulo 2**64.
        state.random_state = int(self._seeds[0]) + epoch_count * state.epoch_row_count * SPLITMIX_INCREMENT

    def estimate_stable_rate(self, x: np.ndarray) -> float:
        """Return E[L]/E[L²] over the curvatures L of random batches near x. Large curvatures dominate it."""
        plan = self.plan
        rng = np.random.default_rng(self._seeds[1:])
        curvatures = []
        rate = math.nan
        for _ in range(
            max(_MIN_CURVATURE_SAMPLE_COUNT, _CURVATURE_SAMPLE_COUNT // math.isqrt(plan.batch_size))
        ):
            row_indices = rng.integers(plan.row_count, size=plan.batch_size)
            row_indices = np.pad(row_indices, (0, compute_prefetch_padding_row_count(plan.batch_size)))
            self.evaluators[0].frame[self.state.row_indices_slot] = get_data_address(row_indices)
            curvature = self._estimate_batch_curvature(x, rate)
            if 0 < curvature < math.inf:
                curvatures.append(curvature)
                rate = _TARGET_GRADIENT_CHANGE / curvature
        if not curvatures:  # every batch is linear, so take steps of the magnitude of x
            gradient_norm = np.abs(self._problem.compute_value_and_gradient(x)[1]).max()
            return max(np.abs(x).max(), 1.0) / gradient_norm if 0 < gradient_norm < math.inf else 1.0
        ratios = np.array(curvatures) / max(curvatures)
        return float(ratios.sum() / (ratios @ ratios) / max(curvatures))

    def _create_batch_gradient_evaluator(
        self, batch_size: int, precomputed_sums: Mapping[str, np.ndarray]
    ) -> Evaluator:
        """Binding the first and the last row proves the subscripts to be in range for every row."""
        batch = self.plan.batch
        extreme_rows = np.zeros(batch_size + compute_prefetch_padding_row_count(batch_size), np.int64)
        extreme_rows[-1] = self.plan.row_count - 1
        try:
            kernel = self._problem.kernel.create_kernel_for_form(
                batch.form, **precomputed_sums, **{batch.batch_rows_name: extreme_rows}
            )
        except Error as error:
            raise Error(
                "Cannot prove that the subscripts of this cost stay within their arrays on random rows. "
                "Omit batch_size and use a method other than SGD, such as GD."
            ) from error
        return kernel.create_evaluator(self._build_program)

    def _estimate_batch_curvature(self, x: np.ndarray, rate: float) -> float:
        """A secant estimate along the current batch's gradient. `rate` is the first trial, or NaN."""
        evaluator = self.evaluators[0]
        gradient = evaluator(x)[-len(x) :]
        norm = np.hypot.reduce(np.abs(gradient))
        if not 0 < norm < math.inf:
            return math.nan
        rate = rate if rate > 0 else 1 / norm
        low_rate, high_rate = 0.0, math.inf
        with np.errstate(all="ignore"):
            for _ in range(_MAX_SECANT_TRIAL_COUNT):
                trial_gradient = evaluator(self._problem.clip_to_bounds(x - rate * gradient))[-len(x) :]
                change = np.linalg.norm((trial_gradient - gradient) / norm)
                if _MIN_GRADIENT_CHANGE <= change <= _MAX_GRADIENT_CHANGE:
                    return float(change / rate)
                if change < _MIN_GRADIENT_CHANGE:
                    low_rate = rate
                else:
                    high_rate = rate
                if high_rate < 2 * low_rate:  # the gradient is discontinuous here
                    break
                if low_rate and high_rate < math.inf:
                    rate = math.sqrt(low_rate) * math.sqrt(high_rate)
                elif math.isnan(change):
                    rate *= _UNDEFINED_RATE_FACTOR
                else:
                    rate *= np.clip(_TARGET_GRADIENT_CHANGE / change, 1 / _MAX_RATE_RATIO, _MAX_RATE_RATIO)
        return _TARGET_GRADIENT_CHANGE / high_rate


def _evaluate_size_expression(size: sp.Expr, sizes: Mapping[str, int]) -> int:
    return int(size.xreplace({make_scalar(name): value for name, value in sizes.items()}))
