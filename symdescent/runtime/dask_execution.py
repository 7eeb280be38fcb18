"""Runs a kernel's stages on the blocks of Dask arrays. Only parameters and partial sums are transferred."""

import contextlib
import ctypes
import uuid
from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
from dask.layers import ArraySliceDep

from symdescent import threads
from symdescent.backends.cpu import loader, user_functions
from symdescent.backends.cpu.compiled_program import CompiledProgram, ResourceRequirements
from symdescent.compiler import frame
from symdescent.compiler.inputs import (
    assign_size_and_data_slots,
    get_array_frame_slot_values,
    get_data_address,
)
from symdescent.compiler.schedule import Schedule, Stage
from symdescent.data.dask_blocks import get_client_id
from symdescent.data.large import is_dask_collection
from symdescent.data.libraries import Container
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm, get_reference_name

type NestedBlock = np.ndarray | list[NestedBlock]

_PERSISTED_PREFIX = "symdescent-blocks-"


def align_and_persist_row_chunks(form: IndexForm, values: dict[str, Container]) -> dict[str, da.Array]:
    """The data that share a row axis with a Dask array, rechunked alike and persisted on the workers."""
    chunks_by_axis = {
        form.arrays[name].axes[0]: value.chunks[0]
        for name, value in values.items()
        if is_dask_collection(value)
    }
    aligned = {}
    for name, value in values.items():
        if value.ndim and (row_chunks := chunks_by_axis.get(form.arrays[name].axes[0])):
            aligned[name] = _convert_to_dask(name, value).rechunk((row_chunks, *value.shape[1:]))
    if get_client_id() is None:  # blocks are recomputed on each pass, so they need not fit in memory together
        return aligned
    return dict(zip(aligned, dask.persist(*map(_rename_for_persist, aligned.values())), strict=True))


def _rename_for_persist(array: da.Array) -> da.Array:
    """The caller may compute `array` again, and a scheduler warns if a key in memory is fused differently."""
    if array.name.startswith(_PERSISTED_PREFIX):
        return array
    return array.map_blocks(np.asarray, name=_PERSISTED_PREFIX + uuid.uuid4().hex, meta=array._meta)


class DaskStageRunner:
    """Evaluates the stages of a compiled program that read Dask arrays."""

    def __init__(
        self,
        compiled: CompiledProgram,
        requirements: ResourceRequirements,
        values: dict[str, Container],
        parameter_count: int,
    ) -> None:
        self._compiled_program, self._requirements, self._values = compiled, requirements, values
        self._parameter_count = parameter_count
        self._slots = assign_size_and_data_slots(compiled.schedule.program.form)
        self.dask_inputs_by_stage: dict[int, list[str]] = {}  # the names of the Dask arrays, by stage index
        for stage_index, stage in enumerate(compiled.schedule.stages):
            if names := _find_and_validate_dask_inputs(compiled.schedule, stage, values):
                self.dask_inputs_by_stage[stage_index] = names

    def compute_partial_sums(self, slots: np.ndarray, x_address: int, workspace: np.ndarray) -> np.ndarray:
        """The sums of the stage that `slots` selects, with one row per block."""
        compiled, names = self._compiled_program, self.dask_inputs_by_stage[int(slots[frame.STAGE])]
        has_direction = bool(compiled.schedule.program.direction_names)
        block_task = _BlockTask(
            source=compiled.source,
            uses_blas=compiled.uses_blas,
            requirements=self._requirements,
            slots=slots.copy(),
            workspace=workspace.copy(),
            x=self._copy_vector_from_address(x_address),
            direction=self._copy_vector_from_address(int(slots[frame.DIRECTION])) if has_direction else None,
            values_by_slot={
                self._slots[name]: value
                for name, value in self._values.items()
                if not is_dask_collection(value)
            },
            tables=compiled.tables,
            block_slots=[self._slots[name] for name in names],
            registered_functions=user_functions.find_user_functions_in_source(compiled.source),
        )
        arrays = [self._values[name] for name in names]
        # Each task embeds its row slice. An array of offsets would double the number of tasks.
        operands = [ArraySliceDep(arrays[0].chunks[:1]), ("row",)]
        for index, array in enumerate(arrays):
            operands += [array, ("row", *(f"{index}.{axis}" for axis in range(1, array.ndim)))]
        sums = da.blockwise(
            block_task,
            ("row", "sum"),
            *operands,
            name=f"symdescent-{uuid.uuid4().hex}",
            meta=np.empty((0, 0)),
            align_arrays=False,
            new_axes={"sum": self._requirements.reduction_size},
            adjust_chunks={"row": 1},
            concatenate=False,
        )
        with threads.limit_blas_to_one_thread() if compiled.uses_blas else contextlib.nullcontext():
            return sums.compute()

    def _copy_vector_from_address(self, vector_address: int) -> np.ndarray:
        return np.array((ctypes.c_double * self._parameter_count).from_address(vector_address))


@dataclass
class _BlockTask:
    """Runs one stage on one block. A worker compiles or loads `source` once."""

    source: str
    uses_blas: bool
    requirements: ResourceRequirements
    slots: np.ndarray
    workspace: np.ndarray
    x: np.ndarray
    direction: np.ndarray | None  # v of a Hessian-vector product
    values_by_slot: dict[int, Container]  # the in-memory data
    tables: list[np.ndarray]
    block_slots: list[int]
    registered_functions: dict[int, user_functions.UserFunction]

    def __call__(self, row_slices: tuple[slice], *nested_blocks: NestedBlock) -> np.ndarray:
        requirements, slots, first_row = self.requirements, self.slots.copy(), int(row_slices[0].start)
        sums, scratch = np.zeros((1, requirements.reduction_size)), np.zeros(requirements.scratch_size)
        sums[0, requirements.sum_size :] = -np.inf
        blocks = [np.require(_unwrap_block(block), requirements="A") for block in nested_blocks]
        for slot, value in (*self.values_by_slot.items(), *zip(self.block_slots, blocks, strict=True)):
            slots[slot : slot + len(get_array_frame_slot_values(value))] = get_array_frame_slot_values(value)
        for slot, block in zip(self.block_slots, blocks, strict=True):
            slots[slot] -= first_row * block.strides[0]  # the kernel uses row indices of the whole array
        slots[len(slots) - len(self.tables) :] = [get_data_address(table) for table in self.tables]
        slots[[frame.FIRST_ROW, frame.STOP_ROW]] = first_row, first_row + min(map(len, blocks))
        slots[[frame.WORK, frame.SUMS, frame.SCRATCH]] = (
            get_data_address(self.workspace),
            get_data_address(sums),
            get_data_address(scratch),
        )
        slots[frame.DIRECTION] = get_data_address(self.x if self.direction is None else self.direction)
        user_functions.compile_and_link_user_functions(self.registered_functions)
        kernel = loader.load_generated_function(self.source, "kernel")
        with threads.limit_blas_to_one_thread() if self.uses_blas else contextlib.nullcontext():
            kernel.call(get_data_address(slots), get_data_address(self.x), None)
        return sums


def _unwrap_block(block: NestedBlock) -> np.ndarray:
    """Dask wraps a block in a one-item list per contracted axis. `concatenate=True` would copy it."""
    return _unwrap_block(block[0]) if isinstance(block, list) else block


def _find_and_validate_dask_inputs(
    schedule: Schedule, stage: Stage, values: dict[str, Container]
) -> list[str]:
    """The Dask arrays that `stage` reads. It may read only the current row of each, and write only sums."""
    names: dict[str, None] = {}
    for statement in stage.statements:
        row_loop = schedule.find_row_loop(statement.loops)
        for read in statement.read_references:
            if is_dask_collection(values.get(name := get_reference_name(read))):
                if (
                    row_loop is None
                    or read.indices[0] != row_loop.index
                    or row_loop.span != schedule.program.arrays[name].axes[0]
                ):
                    raise Error(
                        f"{name} is a Dask array, so it can only be read in a sum over all its rows, one "
                        "row in each term. Mini-batches, offsets and pairs of rows need data in memory."
                    )
                names[name] = None
    output_names = {statement.target_name for statement in stage.statements}
    if names and not output_names <= {*schedule.tiled_names, *schedule.reductions}:
        raise Error(
            f"This needs a result for each row of the Dask array {next(iter(names))}, but its workers return "
            "only sums. Per-row parameters and stored Jacobians need data in memory."
        )
    return list(names)


def _convert_to_dask(name: str, value: Container) -> da.Array:
    if is_dask_collection(value):
        return value
    if not isinstance(value, np.ndarray):
        raise Error(
            f"{name} is sparse, but shares its rows with a Dask array. Give both in memory, or both in Dask."
        )
    return da.from_array(value, name=False)
