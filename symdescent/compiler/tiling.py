"""Chooses the loops that are tiled by rows, and classifies arrays by how those rows access them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sympy as sp

from symdescent.ir.data_rows import find_row_spans
from symdescent.ir.index_form import Loop, Loops, Span, find_free_indices, get_reference_name, get_subscripts
from symdescent.ir.program import Operation, Program, Statement, iterate_statement_reads


class RowAxis(NamedTuple):
    axis: int
    span: Span


@dataclass(frozen=True)
class RowTiling:
    spans: tuple[Span, ...]  # in order of preference

    def find_row_loop(self, loops: Loops) -> Loop | None:
        """The one of `loops` that is split into tiles and blocks, if any."""
        return next((loop for span in self.spans for loop in loops if loop.span == span), None)

    def is_row_local_read(self, reader: Statement, reference: sp.Expr, row_axis: RowAxis | None) -> bool:
        """Whether `reader` reads `reference`, whose array has `row_axis`, only in its current row."""
        row_loop = self.find_row_loop(reader.loops)
        return row_loop is not None and row_axis in _find_axes_indexed_by(reference, row_loop)


class ArrayRoles(NamedTuple):
    writers: Mapping[str, tuple[Statement, ...]]
    row_axis: Mapping[str, RowAxis]  # the arrays of which each row writes its own slice
    reductions: Mapping[str, Operation]  # the arrays to which many rows contribute
    tiled_names: frozenset[str]  # the arrays that are written and read row by row, so that one tile suffices


def choose_row_tiling(program: Program) -> RowTiling:
    if row_spans := find_row_spans(program.form, iterate_statement_reads(program.statements)):
        return RowTiling(tuple(row_spans))
    # Without data, a sum over pairs of parameter entries still benefits from tiles and threads.
    rank = max([1, *(len(array.axes) for array in program.form.parameters)])
    for statement in program.statements:
        if len(statement.loops) > rank and not statement.is_derivative:
            return RowTiling((statement.loops[0].span,))
    return RowTiling(())


def classify_arrays_by_row_access(program: Program, tiling: RowTiling) -> ArrayRoles:
    writers_by_name: dict[str, list[Statement]] = defaultdict(list)
    for statement in program.statements:
        writers_by_name[statement.target_name].append(statement)
    row_axes: dict[str, RowAxis] = {}
    reductions: dict[str, Operation] = {}
    tiled_names = set()
    for name, writers in writers_by_name.items():
        writes = [(writer.target, loop) for writer in writers if (loop := tiling.find_row_loop(writer.loops))]
        if not writes:
            continue
        if common_axes := set.intersection(*(_find_axes_indexed_by(target, loop) for target, loop in writes)):
            row_axes[name] = min(common_axes, key=lambda row_axis: row_axis.axis)
            if len(writes) == len(writers) and name not in program.outputs:
                tiled_names.add(name)
        elif name not in program.write_once_outputs or not all(
            loop.index in find_free_indices(target.indices[-1]) for target, loop in writes
        ):
            reductions[name] = writers[0].operation
    for statement in program.statements:
        for reference in statement.read_references:
            name = get_reference_name(reference)
            if name in tiled_names and not tiling.is_row_local_read(statement, reference, row_axes[name]):
                tiled_names.remove(name)
    return ArrayRoles(
        frozendict({name: tuple(writers) for name, writers in writers_by_name.items()}),
        frozendict(row_axes),
        frozendict(reductions),
        frozenset(tiled_names),
    )


def _find_axes_indexed_by(reference: sp.Expr, row_loop: Loop) -> set[RowAxis]:
    subscripts = enumerate(get_subscripts(reference))
    return {RowAxis(axis, row_loop.span) for axis, subscript in subscripts if subscript == row_loop.index}
