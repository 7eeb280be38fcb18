"""The native Levenberg-Marquardt iteration, bound to a kernel and to one factorization of its Jacobian."""

import ctypes
import functools
import math
from typing import Literal

import numpy as np
import sympy as sp

from symdescent.autodiff import kernel_programs
from symdescent.backends.cpu import loader
from symdescent.compiler.inputs import assign_size_and_data_slots, get_data_address
from symdescent.ir.parameter_layout import ParameterLayout
from symdescent.solvers.core.linearization import Linearization, build_parameter_mask
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.progress import Progress
from symdescent.solvers.least_squares import state
from symdescent.solvers.least_squares.residuals import (
    count_residuals,
    get_row_structure,
    get_sum_of_squares,
    has_only_numpy_data,
    select_kernel_rows,
)

# "stored" evaluates the whole Jacobian and "streamed" a chunk of rows at a time: both give its QR factor.
# "gram" accumulates JᵀJ in one fused pass, which is faster on large data but squares the condition number.
type JacobianMode = Literal["stored", "streamed", "gram"]

MAX_STORED_JACOBIAN_SIZE = 2**17  # entries; 1 MB stays in the cache
_MIN_GRAM_PARAMETER_COUNT = 24  # from here on, JᵀJ is faster for a linear problem with any number of rows
_STREAMED_CHUNK_SIZE = 2**14  # entries
_MIN_STREAMED_ROW_COUNT = 64


class LMWorkspace:
    """Native code updates `state` and `x` in place. Not thread-safe."""

    def __init__(
        self, problem: Problem, jacobian_mode: JacobianMode | None = None, max_group_row_count: int = 0
    ) -> None:
        """With `max_group_row_count`, the workspace can solve any range of up to that many rows."""
        kernel, size = problem.kernel, problem.size
        squares, row_count = get_sum_of_squares(kernel), count_residuals(kernel)
        is_wide = squares.is_linear and size >= _MIN_GRAM_PARAMETER_COUNT
        if jacobian_mode is None:
            is_small = (
                row_count * size <= MAX_STORED_JACOBIAN_SIZE and not is_wide and has_only_numpy_data(kernel)
            )
            jacobian_mode = "stored" if is_small else "gram"
        is_gram = jacobian_mode == "gram"
        self.problem, self.jacobian_mode = problem, jacobian_mode
        self.rank_tolerance = state.GRAM_RANK_TOLERANCE if is_gram else state.QR_RANK_TOLERANCE
        self.linear_mask, self._linear_flags = _build_bool_and_float_masks(
            kernel.layout, squares.linear_parameter_names
        )
        self.state = record = state.LMState()
        record.size, record.row_count, record.rank_tolerance = size, row_count, self.rank_tolerance
        if is_gram:
            self.evaluator = problem.get_evaluator(
                kernel_programs.build_gauss_newton_program, squares.residuals
            )
            if is_wide and squares.constant is sp.S.Zero:
                record.gradient_evaluator = problem.get_evaluator(
                    kernel_programs.build_gradient_program
                ).address
        elif jacobian_mode == "streamed":
            chunk_row_count = max(_STREAMED_CHUNK_SIZE // (size + 1), _MIN_STREAMED_ROW_COUNT)
            self._set_up_row_chunk_evaluator(min(row_count, chunk_row_count))
        elif max_group_row_count:
            self._set_up_row_chunk_evaluator(max_group_row_count)
        else:
            record.chunk_row_count = row_count
            self.evaluator = problem.get_evaluator(kernel_programs.build_jacobian_program, squares.residuals)
        output_offset = size + state.compute_workspace_size(size)
        self._memory = np.empty(output_offset + self.evaluator.output_size)
        self.x, self._x_address = self._memory[:size], get_data_address(self._memory)
        record.memory = self._x_address + 8 * size
        record.output = self._x_address + 8 * output_offset
        record.evaluator = self.evaluator.address
        record.linear_flags = get_data_address(self._linear_flags)
        record.lower, record.upper = problem.bound_addresses
        if squares.is_linear:
            record.is_gauss_newton_accurate, record.radius = True, math.inf
        self.address = ctypes.addressof(record)

    def _set_up_row_chunk_evaluator(self, chunk_row_count: int) -> None:
        """Create an evaluator for one chunk of rows, which native code points at successive chunks."""
        kernel, record = self.problem.kernel, self.state
        self.evaluator = select_kernel_rows(kernel, slice(chunk_row_count)).create_evaluator(
            kernel_programs.build_jacobian_program, get_sum_of_squares(kernel).residuals
        )
        self.evaluator.disable_threading()
        structure, slots = get_row_structure(kernel), assign_size_and_data_slots(kernel.form)
        columns = {slots[name]: kernel.values[name] for name in structure.column_names}
        self._column_table = np.array(
            [(slot, get_data_address(column), column.strides[0]) for slot, column in columns.items()],
            np.int64,
        )
        record.chunk_row_count = chunk_row_count
        record.row_count_slot = slots[structure.row_count_name]
        record.columns, record.column_count = get_data_address(self._column_table), len(columns)

    def attach_progress(self, progress: Progress | None) -> None:
        """Record the following steps in `progress`, or nowhere."""
        self.state.progress = progress.address if progress else 0  # type: ignore[assignment]

    def restart_at(self, x: np.ndarray) -> None:
        self.x[:] = x
        self.state.status = state.UNEVALUATED

    def restart_and_evaluate_at(self, x: np.ndarray) -> float:
        """Restart at `x` and factor the Jacobian there. Return the cost, or infinity if it is not finite."""
        self.restart_at(x)
        self.take_steps(0)
        return self.state.cost

    def take_steps(self, max_step_count: int) -> int:
        """Return the status, one of the constants in `state`. With 0 steps, only evaluate a new point."""
        status = loader.load_native_function(
            "symdescent.solvers.least_squares.native.trust_region:take_lm_steps"
        ).call(self.address, self._x_address, max_step_count)
        for evaluator in self.problem.evaluators:
            evaluator.raise_pending_error()
        return status

    def run_multistart(self, points: np.ndarray, refined_count: int, max_step_count: int) -> np.ndarray:
        """Update `points` in place and return their costs. See `native.multistart.run_multistart`."""
        costs = np.empty(len(points))
        loader.load_native_function("symdescent.solvers.least_squares.native.multistart:run_multistart").call(
            self.address, get_data_address(points), get_data_address(costs),
            len(points), refined_count, max_step_count,
        )  # fmt: skip
        self.evaluator.raise_pending_error()
        return costs

    def solve_row_groups(
        self, spans: np.ndarray, starts: np.ndarray, refined_count: int, max_step_count: int, out: np.ndarray
    ) -> None:
        """See `native.multistart.solve_row_groups`."""
        scratch = np.empty(starts.size + len(starts))
        loader.load_native_function("symdescent.solvers.least_squares.native.multistart:solve_row_groups").call(
            self.address, get_data_address(spans), len(spans), max_step_count, get_data_address(starts),
            len(starts), refined_count, get_data_address(scratch), get_data_address(out),
        )  # fmt: skip

    def get_linearization(self, x: np.ndarray | None = None) -> Linearization:
        """A view of the latest factorization, valid until the next step."""
        return Linearization(
            self.x if x is None else x,
            self.state.cost,
            self._get_matrix_view(state.FACTOR_INDEX)[:-1],
            self.linear_mask,
            self.rank_tolerance,
        )

    def copy_inverse_factor(self) -> np.ndarray:
        return self._get_matrix_view(state.INVERSE_FACTOR_INDEX)[:-1, :-1].copy()

    def _get_matrix_view(self, index: int) -> np.ndarray:
        order = len(self.x) + 1
        offset = len(self.x) + index * order * order
        return self._memory[offset : offset + order * order].reshape(order, order).T


@functools.lru_cache(maxsize=256)
def _build_bool_and_float_masks(
    layout: ParameterLayout, names: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The mask of the named parameters, and the same in float64 for native code."""
    mask = build_parameter_mask(layout, names)
    return mask, mask.astype(float)
