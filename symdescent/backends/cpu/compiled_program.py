"""A scheduled program with its generated source, and its resource requirements for given sizes."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.backends.cpu import loader
from symdescent.backends.cpu.codegen import generate_kernel_source
from symdescent.backends.cpu.storage import TILE, StageLayout, StoragePlan
from symdescent.compiler.contractions import Contraction
from symdescent.compiler.frame import LANES
from symdescent.compiler.inputs import StorageFormats, assign_extent_slots, make_nonzero_count_symbol
from symdescent.compiler.schedule import build_schedule
from symdescent.ir.index_form import IndexForm, find_free_indices, get_reference_name, make_scalar
from symdescent.ir.program import Accumulate, Program
from symdescent.ir.subscript_bounds import compute_loop_bounds

ProgramFactory = Callable[..., Program]

_L1_TILE_BYTES = 24 * 1024  # the data and temporaries of a tile fit the L1 cache...
_L2_TILE_BYTES = 256 * 1024  # ...or the L2 cache, where BLAS or the prefetcher needs long columns
_MAX_TILE_ROW_COUNT = 520  # 65 vectors; the overhead per tile is negligible by then
_MIN_L2_TILE_ROW_COUNT = 64  # with fewer rows, memory latency and the packing in BLAS dominate
_MAX_TILE_VALUE_COUNT = 2**20  # limits the memory that reaching that row count may take
_MIN_BLOCK_FLOP_COUNT = 1_000_000  # about 0.1 ms, which amortises waking a thread
_MIN_FLOP_COUNT_PER_REDUCED_VALUE = 96  # amortises clearing and merging a block's copy of the reductions
_MAX_BLOCK_COUNT = 32  # limits the memory for those copies
_FUNCTION_FLOP_COUNT = 8  # the estimated cost of a function call, relative to an addition
_SPARSE_ENTRY_FLOP_COUNT = 4  # the estimated cost of an indirect access


class ResourceRequirements(NamedTuple):
    """Sizes count float64 values. `row_blocks` depends on the array sizes, never on the thread count."""

    output_size: int
    sum_size: int
    reduction_size: int
    work_size: int
    scratch_size: int
    tile_row_count: int
    flop_count: int  # estimated for one evaluation
    row_blocks: tuple[tuple[tuple[int, int], ...], ...]  # for each stage, its ranges of rows
    value_count: int  # the output and all the temporaries, with one thread

    @property
    def has_multiple_blocks(self) -> bool:
        return any(len(ranges) > 1 for ranges in self.row_blocks)


class _StageResources[Count](NamedTuple):
    row_count: Count
    flop_count: Count
    scratch_per_row: Count
    data_per_row: Count


class CompiledProgram:
    def __init__(self, program: Program, formats: StorageFormats) -> None:
        self.schedule = schedule = build_schedule(program, formats)
        program = schedule.program
        storage = StoragePlan(schedule)
        self.source = generate_kernel_source(schedule, storage, formats)
        self.tables = [np.array(table, dtype=type(table[0])) for table in program.constant_tables.values()]
        self.uses_blas = any(
            isinstance(statement, Contraction) and statement.column_loops for statement in program.statements
        )
        formulas = [
            [storage.output_size, storage.sum_size, storage.reduction_size, storage.work_size],
            [list(_estimate_stage_resources(layout)) for layout in storage.layouts],
        ]
        size_symbols = [*map(make_scalar, program.form.sizes), *assign_extent_slots(program.form, formats)]
        self._evaluate_size_formulas = sp.lambdify(
            size_symbols, formulas, "math", dummify=True, docstring_limit=0
        )
        self.get_requirements = functools.lru_cache(maxsize=64)(self._compute_requirements)

    @cached_property
    def function(self) -> loader.NativeFunction:
        return loader.load_generated_function(self.source, "kernel")

    def _compute_requirements(self, sizes: tuple[int, ...], is_column_major: bool) -> ResourceRequirements:
        """`sizes` holds the values of the sizes, followed by those of the extents."""
        (output_size, sum_size, reduction_size, work_size), estimates = self._evaluate_size_formulas(*sizes)
        stages = [_StageResources(*map(int, estimate)) for estimate in estimates]
        tile_row_count = self._choose_tile_row_count(stages, reduction_size, is_column_major)
        scratch_size = tile_row_count * max(stage.scratch_per_row for stage in stages)
        row_blocks = tuple(_split_rows_into_blocks(stage, reduction_size, tile_row_count) for stage in stages)
        block_count = max(map(len, row_blocks))
        block_copy_size = block_count * reduction_size if block_count > 1 else 0
        return ResourceRequirements(
            output_size=output_size,
            sum_size=sum_size,
            reduction_size=reduction_size,
            work_size=work_size,
            scratch_size=scratch_size,
            tile_row_count=tile_row_count,
            flop_count=sum(stage.flop_count for stage in stages),
            row_blocks=row_blocks,
            value_count=output_size + work_size + scratch_size + block_copy_size,
        )

    def _choose_tile_row_count(
        self, stages: Sequence[_StageResources[int]], reduction_size: int, is_column_major: bool
    ) -> int:
        row_size = max(1, *(stage.scratch_per_row + stage.data_per_row for stage in stages))
        tile_bytes = _L2_TILE_BYTES if self.uses_blas or is_column_major else _L1_TILE_BYTES
        row_count = tile_bytes // (8 * row_size)
        if is_column_major and all(
            stage.scratch_per_row < stage.data_per_row for stage in stages if stage.data_per_row
        ):
            row_count = max(row_count, _MIN_L2_TILE_ROW_COUNT)
        if self.uses_blas:  # each tile updates all reductions, which for a Hessian outweigh a few rows
            min_row_count = min(_MIN_L2_TILE_ROW_COUNT, _MAX_TILE_VALUE_COUNT // row_size)
            row_count = max(row_count, reduction_size // row_size, min_row_count)
        row_count = min(row_count, _MAX_TILE_ROW_COUNT, max(stage.row_count for stage in stages) + LANES)
        return (row_count // LANES | 1) * LANES  # an odd vector count avoids cache set conflicts


@functools.lru_cache(maxsize=512)
def get_compiled_program(
    build_program: ProgramFactory, form: IndexForm, *arguments: Hashable, formats: StorageFormats = ()
) -> CompiledProgram:
    return CompiledProgram(build_program(form, *arguments), formats)


def _split_rows_into_blocks(
    stage: _StageResources[int], reduction_size: int, tile_row_count: int
) -> tuple[tuple[int, int], ...]:
    """A power of two of blocks, each of which starts at a tile boundary."""
    min_flop_count = max(_MIN_BLOCK_FLOP_COUNT, _MIN_FLOP_COUNT_PER_REDUCED_VALUE * reduction_size)
    max_count = min(stage.flop_count // min_flop_count, _MAX_BLOCK_COUNT, stage.row_count // tile_row_count)
    count = 1 << (max(max_count, 1).bit_length() - 1)
    starts = [stage.row_count * block // count // tile_row_count * tile_row_count for block in range(count)]
    return tuple(itertools.pairwise([*starts, max(stage.row_count, 0)]))


def _estimate_stage_resources(layout: StageLayout) -> _StageResources[sp.Expr]:
    program, row_span = layout.schedule.program, layout.stage.row_span
    flop_count = sp.Add(*(_estimate_flop_count(statement, program) for statement in layout.stage.statements))
    if row_span is None:
        return _StageResources(sp.S.Zero, flop_count, sp.S.Zero, sp.S.Zero)
    data_names = {
        get_reference_name(read)
        for statement in layout.stage.statements
        if (row_loop := layout.schedule.find_row_loop(statement.loops))
        for read in statement.read_references
        if read.is_Indexed and get_reference_name(read) in program.form.arrays
        if row_loop.index in find_free_indices(read.indices[0])
    }
    return _StageResources(
        row_count=row_span[1] - row_span[0] + 1,
        flop_count=flop_count,
        scratch_per_row=layout.scratch_size.xreplace({TILE: sp.S.One}),
        data_per_row=sp.Add(*(sp.Mul(*program.arrays[name].shape[1:]) for name in data_names)),
    )


def _estimate_flop_count(statement: Accumulate, program: Program) -> sp.Expr:
    is_arithmetic = statement.body.is_Mul or statement.body.is_Add or statement.body.is_Atom
    flop_count = sp.Integer(1 if is_arithmetic else _FUNCTION_FLOP_COUNT)
    for loop in statement.loops:
        if loop.first.is_Indexed and get_reference_name(loop.first).endswith(".indptr"):
            matrix = get_reference_name(loop.first).removesuffix(".indptr")
            mean_row_length = make_nonzero_count_symbol(matrix) / program.arrays[matrix].shape[0]
            flop_count *= _SPARSE_ENTRY_FLOP_COUNT * mean_row_length
        else:
            first, last = compute_loop_bounds(loop, statement.loops)
            flop_count *= last - first + 1
    return flop_count
