"""Loop ordering, vectorisation and fusion for the statements of one stage."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy as sp

from symdescent.compiler.contractions import Contraction, has_constant_stride
from symdescent.compiler.frame import LANES
from symdescent.compiler.schedule import Schedule, Stage
from symdescent.ir.index_form import (
    Loop,
    find_free_indices,
    find_limit_indices,
    get_reference_name,
    get_subscripts,
)
from symdescent.ir.program import Accumulate

type LoopPath = tuple[LoopNest, ...]  # the loops around a statement, outermost first


class LoopLevel(NamedTuple):
    loop: Loop
    is_vector: bool
    is_row: bool = False


@dataclass(eq=False)
class LoopBody:
    items: list[LoopNest | Accumulate] = field(default_factory=list, kw_only=True)


@dataclass(eq=False)
class LoopNest(LoopBody):
    level: LoopLevel

    @property
    def index(self) -> sp.Symbol:
        return self.level.loop.index


def fuse_loops(stage: Stage, schedule: Schedule) -> tuple[LoopBody, dict[Accumulate, LoopPath]]:
    """Return the body of a stage and the path to each statement.

    Greedy list scheduling: the next statement is the ready one that can share the most open loops.
    """
    operand_names = {
        get_reference_name(read)
        for statement in stage.statements
        if isinstance(statement, Contraction)
        for read in statement.read_references
    }
    levels = {
        statement: _choose_loop_order_and_vectorization(
            statement, schedule, statement.target_name in operand_names
        )
        for statement in stage.statements
    }
    writers, readers = defaultdict(list), defaultdict(list)
    for statement in stage.statements:
        writers[statement.target_name].append(statement)
    dependency_counts: Counter[Accumulate] = Counter()
    for statement in stage.statements:
        for name in set(map(get_reference_name, statement.read_references)):
            dependency_counts[statement] += len(writers[name])
            readers[name].append(statement)
    positions = {statement: position for position, statement in enumerate(stage.statements)}
    root = LoopBody()
    path: LoopPath = ()
    paths: dict[Accumulate, LoopPath] = {}

    def can_fuse(statement: Accumulate, nest: LoopNest) -> bool:
        are_reads_ready = all(
            _is_same_iteration_dependency(writer.target, read, nest.index)
            for read in statement.read_references
            for writer in writers[get_reference_name(read)]
            if nest in paths[writer]
        )
        return are_reads_ready and not any(
            _has_partial_vector_overlap(writer.target, statement.target, nest.index)
            for writer in writers[statement.target_name]
            if nest.level.is_vector and nest in paths.get(writer, ())
        )

    def count_shared_loops(statement: Accumulate) -> int:
        for depth, nest in enumerate(path):
            if levels[statement][depth : depth + 1] != (nest.level,) or not can_fuse(statement, nest):
                return depth
        return len(path)

    def shares_exactly_the_open_loops(statement: Accumulate) -> bool:
        return len(levels[statement]) == len(path) == count_shared_loops(statement)

    def compute_priority(statement: Accumulate) -> tuple[int, int, int]:
        return -count_shared_loops(statement), len(levels[statement]), positions[statement]

    ready = [statement for statement in stage.statements if not dependency_counts[statement]]
    while ready:
        statement = next(filter(shares_exactly_the_open_loops, ready), None) or min(
            ready, key=compute_priority
        )
        ready.remove(statement)
        path = path[: count_shared_loops(statement)]
        body = path[-1] if path else root
        for level in levels[statement][len(path) :]:
            nest = LoopNest(level)
            body.items.append(nest)
            body, path = nest, (*path, nest)
        body.items.append(statement)
        paths[statement] = path
        for reader in readers[statement.target_name]:
            dependency_counts[reader] -= 1
            if not dependency_counts[reader]:
                ready.append(reader)
    return root, paths


def _is_same_iteration_dependency(written: sp.Expr, read: sp.Expr, index: sp.Symbol) -> bool:
    """Whether an iteration of the loop over `index` reads only entries that the same iteration wrote."""
    return (index, index) in zip(get_subscripts(written), get_subscripts(read), strict=True)


def _has_partial_vector_overlap(first: sp.Expr, second: sp.Expr, index: sp.Symbol) -> bool:
    """Whether vectors at these entries partly overlap, as at g[j] and g[j + 1]: a store-forwarding stall."""
    offsets = [a - b for a, b in zip(get_subscripts(first), get_subscripts(second), strict=True)]
    is_same_row = bool(offsets) and index in find_free_indices(first.indices[-1]) and not any(offsets[:-1])
    return is_same_row and offsets[-1].is_Integer and 0 < abs(offsets[-1]) < LANES


def _choose_loop_order_and_vectorization(
    statement: Accumulate, schedule: Schedule, is_contraction_operand: bool
) -> tuple[LoopLevel, ...]:
    if isinstance(statement, Contraction):
        return ()
    row_loop = schedule.find_row_loop(statement.loops)
    inner_loops = [loop for loop in statement.loops if loop != row_loop]
    limit_indices = find_limit_indices(*inner_loops)
    if not limit_indices - {row_loop and row_loop.index}:
        inner_loops.sort(key=lambda loop: loop in statement.reduction_loops)
    entries = [entry for entry in (statement.target, *statement.read_references) if entry.is_Indexed]

    def can_vectorize(loop: Loop) -> bool:
        return loop.index not in limit_indices and all(
            has_constant_stride(entry, loop.index) for entry in entries
        )

    def count_contiguous_accesses(loop: Loop) -> int:
        return sum(loop.index in find_free_indices(entry.indices[-1]) for entry in entries)

    def is_data_matrix_row_access(entry: sp.Expr) -> bool:
        is_data_matrix = get_reference_name(entry) in schedule.input_names and entry.rank == 2
        return is_data_matrix and row_loop is not None and entry.indices[0] == row_loop.index

    # A scaled copy of the data for a matrix product is vectorised along the rows of the data.
    copies_data_rows = (
        is_contraction_operand
        and not statement.reduction_loops
        and len(inner_loops) == 1
        and (statement.body.is_Mul or statement.body.is_Indexed)
        and any(map(is_data_matrix_row_access, entries))
    )
    is_wide = any(loop.span in schedule.wide_spans and can_vectorize(loop) for loop in inner_loops)
    if row_loop and can_vectorize(row_loop) and not (copies_data_rows or is_wide):
        return LoopLevel(row_loop, True, True), *(LoopLevel(loop, False) for loop in inner_loops)
    vector_loop = max(
        filter(can_vectorize, reversed(inner_loops)), key=count_contiguous_accesses, default=None
    )
    levels = [LoopLevel(row_loop, False, True)] if row_loop else []
    levels += [LoopLevel(loop, False) for loop in inner_loops if loop != vector_loop]
    if vector_loop:
        levels.append(LoopLevel(vector_loop, True))
    return tuple(levels)
