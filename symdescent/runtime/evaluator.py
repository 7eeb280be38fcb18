"""A compiled program bound to its data and its own workspace. Solvers call it from Python or by address."""

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from symdescent import threads
from symdescent.backends.cpu.compiled_program import CompiledProgram, ResourceRequirements
from symdescent.compiler import frame
from symdescent.compiler.inputs import get_data_address
from symdescent.runtime.evaluation import Evaluation, ResidualEvaluation

_KERNEL_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_FLOAT_BYTES = 8
_CACHE_LINE_BYTES = 64
_PADDING_SIZE = 2 * _CACHE_LINE_BYTES // _FLOAT_BYTES  # allows alignment, and prevents false sharing


class StageRunner(Protocol):
    """Runs the stages whose data are not in this process's memory."""

    @property
    def dask_inputs_by_stage(self) -> Mapping[int, Sequence[str]]: ...

    def compute_partial_sums(
        self, slots: np.ndarray, x_address: int, workspace: np.ndarray
    ) -> np.ndarray: ...


class Evaluator:
    """Not thread-safe. An evaluation over many rows is itself distributed among threads.

    Python calls `evaluator(x, out)`. Native code calls the function in the frame at `address`, and its Python
    caller then calls `raise_pending_error`.
    """

    def __init__(
        self,
        compiled: CompiledProgram,
        requirements: ResourceRequirements,
        input_slots: Sequence[int],
        data_owner: object,
        stage_runner: StageRunner | None = None,
    ) -> None:
        self.requirements, self.output_size = requirements, requirements.output_size
        self._function = compiled.function
        self._owners = data_owner, compiled  # keep alive the arrays whose addresses are in the frame
        self._memory = np.zeros(requirements.scratch_size + requirements.work_size + _PADDING_SIZE)
        scratch_address = _get_cache_line_aligned_address(self._memory)
        work_address = scratch_address + _FLOAT_BYTES * requirements.scratch_size
        slots = [0] * frame.HEADER_SIZE
        slots[frame.FUNCTION] = self._function.address
        slots[frame.STAGE] = frame.EVERY_STAGE
        slots[frame.TILE] = requirements.tile_row_count
        slots[frame.WORK] = slots[frame.SUMS] = work_address
        slots[frame.SCRATCH] = scratch_address
        self.frame = np.array([*slots, *input_slots, *map(get_data_address, compiled.tables)], dtype=np.int64)
        self.address = get_data_address(self.frame)
        self._block_runner = None
        if requirements.has_multiple_blocks or stage_runner:
            offset = (work_address - get_data_address(self._memory)) // _FLOAT_BYTES
            workspace = self._memory[offset : offset + requirements.work_size]
            self._block_runner = _BlockRunner(compiled, requirements, self.frame, workspace, stage_runner)
            self.frame[frame.FUNCTION] = ctypes.cast(self._block_runner.callback, ctypes.c_void_p).value or 0

    @property
    def uses_python_callback(self) -> bool:
        """Whether a call from native code returns to Python, to distribute the blocks of rows."""
        return self._block_runner is not None

    def disable_threading(self) -> None:
        """Native code may then point the frame at other rows, up to the original row count."""
        self._block_runner = None
        self.frame[frame.FUNCTION] = self._function.address

    def __call__(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The flat output at `x`. Both arrays must be contiguous float64."""
        out = np.empty(self.output_size) if out is None else out
        if self._block_runner is None:
            self._function.call(self.address, get_data_address(x), get_data_address(out))
        else:
            self._block_runner.run_stages(get_data_address(x), get_data_address(out))
        return out

    def evaluate(self, x: np.ndarray) -> Evaluation:
        return Evaluation(self(x), x.size)

    def evaluate_residuals(self, x: np.ndarray) -> ResidualEvaluation:
        return ResidualEvaluation.from_output(self(x), x.size)

    def preload_next_evaluation_result(self, x: np.ndarray, out: np.ndarray) -> None:
        """Return `out` from the next evaluation if that is at `x`, which saves a pass over large data."""
        if self._block_runner is not None:
            self._block_runner.cached_result = x.tobytes(), out

    def raise_pending_error(self) -> None:
        """Raise the exception, if any, that occurred in a callback from native code."""
        if self._block_runner is not None and (error := self._block_runner.error) is not None:
            self._block_runner.error = None
            self.frame[frame.FAILED] = 0
            raise error


class _BlockRunner:
    """Runs a kernel stage by stage. The partial sums of the blocks are added in order, deterministically."""

    def __init__(
        self,
        compiled: CompiledProgram,
        requirements: ResourceRequirements,
        slots: np.ndarray,
        workspace: np.ndarray,
        stage_runner: StageRunner | None,
    ) -> None:
        self._call_kernel, self._requirements = compiled.function.call, requirements
        self._slots, self._workspace, self._stage_runner = slots, workspace, stage_runner
        self._blas_context = (
            threads.limit_blas_to_one_thread if compiled.uses_blas else contextlib.nullcontext
        )
        max_block_count = max(map(len, requirements.row_blocks))
        self._partial_sums = np.empty((max_block_count, requirements.reduction_size + _PADDING_SIZE))
        self._scratch_by_worker: dict[int, np.ndarray] = {}
        self.error: BaseException | None = None
        self.cached_result: tuple[bytes, np.ndarray] | None = None
        self.callback = _KERNEL_CALLBACK_TYPE(self._handle_native_callback)

    def run_stages(self, x_address: int, out_address: int) -> None:
        if self.cached_result is not None:
            x_bytes, output = self.cached_result
            self.cached_result = None
            if ctypes.string_at(x_address, len(x_bytes)) == x_bytes:
                ctypes.memmove(out_address, get_data_address(output), output.nbytes)
                return
        runner = self._stage_runner
        with self._blas_context():
            for stage, row_ranges in enumerate(self._requirements.row_blocks):
                frames = np.tile(self._slots, (len(row_ranges), 1))
                frames[:, frame.STAGE] = stage
                frames[:, [frame.FIRST_ROW, frame.STOP_ROW]] = row_ranges
                if runner and stage in runner.dask_inputs_by_stage:
                    self._combine_partial_sums(
                        runner.compute_partial_sums(frames[0], x_address, self._workspace)
                    )
                elif len(row_ranges) == 1:
                    self._call_kernel(get_data_address(frames), x_address, out_address)
                else:
                    self._combine_partial_sums(self._run_blocks_in_parallel(frames, x_address, out_address))

    def _run_blocks_in_parallel(self, frames: np.ndarray, x_address: int, out_address: int) -> np.ndarray:
        sum_size, block_count = self._requirements.sum_size, len(frames)
        partial_sums = self._partial_sums[:block_count, : self._requirements.reduction_size]
        row_offsets = self._partial_sums.strides[0] * np.arange(block_count)
        frames[:, frame.SUMS] = get_data_address(self._partial_sums) + row_offsets
        frames_address, frame_stride = get_data_address(frames), frames.strides[0]

        def run_block(block: int, worker: int) -> None:
            if worker not in self._scratch_by_worker:
                self._scratch_by_worker[worker] = np.zeros(self._requirements.scratch_size + _PADDING_SIZE)
            # Initialised here, the accumulators are loaded into this worker's cache. Maxima follow the sums.
            partial_sums[block, :sum_size] = 0.0
            partial_sums[block, sum_size:] = -np.inf
            frames[block, frame.SCRATCH] = _get_cache_line_aligned_address(self._scratch_by_worker[worker])
            self._call_kernel(frames_address + block * frame_stride, x_address, out_address)

        threads.run_in_parallel(run_block, block_count)
        return partial_sums

    def _combine_partial_sums(self, partial_sums: np.ndarray) -> None:
        sum_size, reduction_size = self._requirements.sum_size, self._requirements.reduction_size
        with np.errstate(all="ignore"):
            self._workspace[:sum_size] += partial_sums[:, :sum_size].sum(axis=0)
            if reduction_size > sum_size:
                maxima = self._workspace[sum_size:reduction_size]
                np.fmax(maxima, partial_sums[:, sum_size:].max(axis=0), out=maxima)

    def _handle_native_callback(self, frame_address: int, x_address: int, out_address: int) -> None:
        try:
            if self.error is None:
                self.run_stages(x_address, out_address)
                return
        except BaseException as error:  # ctypes would discard it
            self.error = error
        self._slots[frame.FAILED] = 1
        output = (ctypes.c_double * self._requirements.output_size).from_address(out_address)
        np.ctypeslib.as_array(output).fill(np.nan)


def _get_cache_line_aligned_address(array: np.ndarray) -> int:
    """The address of the first cache line that starts inside `array`."""
    return -(-get_data_address(array) // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
