"""Storage allocation: each array is a register, a tile, a part of the work area or a kernel argument."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Literal, NamedTuple

import sympy as sp

from symdescent.backends.cpu.loop_nests import fuse_loops
from symdescent.compiler.contractions import Contraction
from symdescent.compiler.schedule import Schedule, Stage
from symdescent.ir.index_form import ArrayDeclaration, get_reference_name, get_subscripts
from symdescent.ir.program import Accumulate

type Region = Literal["x", "direction", "out", "work", "sums", "scratch"]  # a variable of the kernel

# Symbols in offsets and strides: the row count of a tile, and the first row of the current tile.
TILE, TILE_START = sp.Dummy("tile"), sp.Dummy("start")
TILE_LENGTH = sp.Dummy("stop") - TILE_START  # the last tile may be shorter


class ArrayLocation(NamedTuple):
    """An array in memory. Offsets, sizes and strides are in elements."""

    region: Region
    offset: sp.Expr
    size: sp.Expr
    strides: tuple[sp.Expr, ...]
    origin_offset: sp.Expr  # from the first entry to entry [0, 0, ...], which may lie outside the array
    is_padded: bool = False


class StageLayout:
    """The loops, registers and tiles of one stage."""

    def __init__(self, stage: Stage, schedule: Schedule, local_names: Container[str]) -> None:
        self.stage, self.schedule = stage, schedule
        self.root, self.paths = fuse_loops(stage, schedule)
        self.uses: dict[str, list[tuple[Accumulate, sp.Expr]]] = defaultdict(list)
        for statement in stage.statements:
            for reference in (statement.target, *statement.read_references):
                self.uses[get_reference_name(reference)].append((statement, reference))
        self.written_names = dict.fromkeys(statement.target_name for statement in stage.statements)
        self.registers = {
            name for name in self.written_names if name in local_names and self._can_use_register(name)
        }
        self.tiles: dict[str, ArrayLocation] = {}
        self.scratch_size = sp.S.Zero
        for name in self.written_names:
            if name in schedule.tiled_names and name not in self.registers:
                self.tiles[name] = self._allocate_tile(schedule.program.arrays[name])
                self.scratch_size += self.tiles[name].size

    def _can_use_register(self, name: str) -> bool:
        """Whether each entry is written and read within one iteration of the same loops."""
        first_statement, first_reference = self.uses[name][0]
        rank = len(self.schedule.program.arrays[name].axes)
        outer_loops = self.paths[first_statement][:rank]
        return (
            len(outer_loops) == rank
            and {nest.index for nest in outer_loops} == set(get_subscripts(first_reference))
            and all(
                reference == first_reference
                and self.paths[statement][:rank] == outer_loops
                and not isinstance(statement, Contraction)
                for statement, reference in self.uses[name]
            )
        )

    def _allocate_tile(self, array: ArrayDeclaration) -> ArrayLocation:
        row_axis = self.schedule.row_axis[array.name][0]
        other_axes = [axis for axis in range(len(array.axes)) if axis != row_axis]
        paths = [path for statement, _ in self.uses[array.name] if (path := self.paths[statement])]
        # The contiguous axis is the one that the first use vectorises.
        is_row_major = paths and not paths[0][0].level.is_vector
        axis_order = [row_axis, *other_axes] if is_row_major else [*other_axes, row_axis]
        has_inner_vector_loop = any(nest.level.is_vector for path in paths for nest in path[1:])
        axes = list(array.axes)
        axes[row_axis] = TILE_START, TILE_START + TILE - 1
        tile = ArrayDeclaration(array.name, tuple(axes))
        location = _build_contiguous_location(tile, "scratch", self.scratch_size, axis_order)
        return location._replace(is_padded=axis_order[-1] == row_axis and not has_inner_vector_loop)


class StoragePlan:
    def __init__(self, schedule: Schedule) -> None:
        program = schedule.program
        stages_by_name = defaultdict(set)
        for stage in schedule.stages:
            for statement in stage.statements:
                for reference in (statement.target, *statement.read_references):
                    stages_by_name[get_reference_name(reference)].add(stage)
        local_names = {name for name, stages in stages_by_name.items() if len(stages) == 1}
        local_names = (local_names | schedule.tiled_names) - {*program.outputs, *schedule.reductions}
        self.layouts = [StageLayout(stage, schedule, local_names) for stage in schedule.stages]
        self._arrays = program.arrays
        self.locations: dict[str, ArrayLocation] = {}
        self._allocate_arrays("x", [array.name for array in program.form.parameters])
        self._allocate_arrays("direction", program.direction_names)
        self.output_size = self._allocate_arrays("out", program.outputs)
        allocated_names = schedule.tiled_names.union(
            program.outputs, *(layout.registers for layout in self.layouts)
        )
        names_by_reduction = defaultdict(list)
        for name in schedule.writers:
            if name not in allocated_names:
                names_by_reduction[schedule.reductions.get(name)].append(name)
        # The work area starts with the sums and the maxima over rows, of which each block has a copy.
        self.sum_size = self._allocate_arrays("work", names_by_reduction["sum"])
        self.reduction_size = self._allocate_arrays("work", names_by_reduction["max"], self.sum_size)
        self.work_size = self._allocate_arrays("work", names_by_reduction[None], self.reduction_size)

    def _allocate_arrays(self, region: Region, names: Iterable[str], offset: sp.Expr = sp.S.Zero) -> sp.Expr:
        """Allocate consecutive row-major arrays from `offset`, and return the offset of their end."""
        for name in names:
            array = self._arrays[name]
            self.locations[name] = _build_contiguous_location(array, region, offset, range(len(array.axes)))
            offset += self.locations[name].size
        return offset


def _build_contiguous_location(
    array: ArrayDeclaration, region: Region, offset: sp.Expr, axis_order: Sequence[int]
) -> ArrayLocation:
    strides, size = [sp.S.One] * len(array.axes), sp.S.One
    for axis in reversed(axis_order):
        strides[axis] = size
        size *= _clamp_to_nonnegative_length(array.shape[axis])
    origin_offset = -sp.Add(*(first * strides[axis] for axis, (first, _) in enumerate(array.axes)))
    return ArrayLocation(region, offset, size, tuple(strides), origin_offset)


def _clamp_to_nonnegative_length(length: sp.Expr) -> sp.Expr:
    """The range from 2 to d - 1 has length 0, not -1, for d = 1."""
    return length if length.is_Symbol or length.is_positive else sp.Max(length, 0, evaluate=False)
