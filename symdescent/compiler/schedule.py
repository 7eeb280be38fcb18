"""Runs the compiler's passes and groups the statements into stages: passes over the rows, and serial work.

Within a stage, a row-local array exists one tile at a time. A later stage that needs it recomputes it
(rematerialisation), so that no temporary is as large as the data and stages share only their reductions.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from symdescent.compiler.contractions import Contraction, rewrite_products_as_contractions
from symdescent.compiler.gathers import move_gathers_to_separate_loops
from symdescent.compiler.inputs import WIDE_FORMAT, StorageFormats
from symdescent.compiler.storage_formats import rewrite_for_storage_formats
from symdescent.compiler.tiling import (
    ArrayRoles,
    RowAxis,
    RowTiling,
    choose_row_tiling,
    classify_arrays_by_row_access,
)
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import Loop, Loops, Span, get_reference_name, get_subscripts, make_entry
from symdescent.ir.program import Operation, Program, Statement, eliminate_dead_statements


@dataclass(frozen=True, eq=False)
class Stage:
    row_span: Span | None  # None for serial work
    statements: tuple[Statement, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Schedule:
    """The input of a back end. `ArrayRoles` documents the last four fields."""

    program: Program  # after all passes
    stages: tuple[Stage, ...]
    tiling: RowTiling
    input_names: frozenset[str]  # parameters, data, and dense tiles of sparse or float32 data
    wide_spans: frozenset[Span]  # the column spans of wide matrices that are read outside contractions
    writers: Mapping[str, tuple[Statement, ...]]
    row_axis: Mapping[str, RowAxis]
    reductions: Mapping[str, Operation]
    tiled_names: frozenset[str]

    def find_row_loop(self, loops: Loops) -> Loop | None:
        return self.tiling.find_row_loop(loops)


def build_schedule(program: Program, formats: StorageFormats) -> Schedule:
    program = eliminate_dead_statements(program)
    form, tiling = program.form, choose_row_tiling(program)
    wide_names = {
        name for name, data_format in formats if data_format == WIDE_FORMAT
    } - form.index_array_names
    original_names = program.arrays.keys()
    program = rewrite_for_storage_formats(program, formats)
    tile_names = {statement.target_name for statement in program.statements} - original_names
    input_names = frozenset({*form.arrays, *tile_names})
    program = eliminate_dead_statements(move_gathers_to_separate_loops(program, tiling))
    program = rewrite_products_as_contractions(program, tiling, input_names, wide_names)
    program = redirect_row_reductions_to_buffers(program, tiling)
    roles = classify_arrays_by_row_access(program, tiling)
    return Schedule(
        program=program,
        stages=_build_stages(program, tiling, roles),
        tiling=tiling,
        input_names=input_names,
        wide_spans=_find_wide_matrix_column_spans(program, tiling, wide_names),
        **roles._asdict(),
    )


def redirect_row_reductions_to_buffers(program: Program, tiling: RowTiling) -> Program:
    """Reduce into temporaries instead of outputs, since blocks of rows accumulate in the workspace."""
    builder, reductions = (
        ProgramBuilder.from_declarations(program),
        classify_arrays_by_row_access(program, tiling).reductions,
    )
    buffer_names = {
        name: builder.declare_array(f"{name}_rows", program.arrays[name].axes)
        for name in program.outputs
        if name in reductions
    }
    for statement in program.statements:
        if statement.target_name in buffer_names and tiling.find_row_loop(statement.loops):
            target = make_entry(buffer_names[statement.target_name], *get_subscripts(statement.target))
            statement = replace(statement, target=target)
        builder.append_statement(statement)
    for name, buffer_name in buffer_names.items():
        loops = builder.name_generator.make_loops(program.arrays[name].axes)
        indices = [loop.index for loop in loops]
        builder.add_statement(make_entry(name, *indices), make_entry(buffer_name, *indices), loops)
    return builder.build()


def _find_wide_matrix_column_spans(
    program: Program, tiling: RowTiling, wide_names: Collection[str]
) -> frozenset[Span]:
    return frozenset(
        loop.span
        for statement in program.statements
        if not isinstance(statement, Contraction)
        for reference in statement.read_references
        if get_reference_name(reference) in wide_names
        for loop in statement.loops
        if loop.index == reference.indices[-1] and loop != tiling.find_row_loop(statement.loops)
    )


def _build_stages(program: Program, tiling: RowTiling, roles: ArrayRoles) -> tuple[Stage, ...]:
    """As-soon-as-possible scheduling. Serial work has the even levels, and passes over rows the odd ones."""
    levels: dict[Statement, int] = {}
    members: dict[tuple[int, Span | None], set[Statement]] = defaultdict(set, {(0, None): set()})
    for statement in program.statements:
        level, row_loop = 0, tiling.find_row_loop(statement.loops)
        for reference in statement.read_references:
            name = get_reference_name(reference)
            is_row_local = tiling.is_row_local_read(statement, reference, roles.row_axis.get(name))
            for writer in roles.writers.get(name, ()):
                needs_barrier = levels[writer] % 2 == 1 and not is_row_local
                level = max(level, levels[writer] + 1 if needs_barrier else levels[writer])
        if (level % 2 == 1) != (row_loop is not None):
            level += 1
        levels[statement] = level
        if statement.target_name not in roles.tiled_names:
            members[level, row_loop and row_loop.span].add(statement)
    return tuple(
        Stage(
            span, _list_statements_with_tiled_dependencies(program, members[level, span], roles.tiled_names)
        )
        for level, span in sorted(members, key=lambda key: key[0])
    )


def _list_statements_with_tiled_dependencies(
    program: Program, members: set[Statement], tiled_names: frozenset[str]
) -> tuple[Statement, ...]:
    """`members` and the statements that compute the tiled arrays that they need, in program order."""
    required_names: set[str] = set()
    statements = []
    for statement in reversed(program.statements):
        if statement in members or statement.target_name in required_names:
            statements.append(statement)
            required_names |= tiled_names & statement.read_names
    return tuple(reversed(statements))
