"""Software prefetching for mini-batches, whose randomly ordered rows would each be a cache miss."""

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

import sympy as sp

from symdescent.backends.cpu.loop_nests import LoopBody, LoopPath
from symdescent.backends.cpu.storage import TILE_LENGTH, StageLayout
from symdescent.compiler.contractions import Contraction, find_batch_row_lookup
from symdescent.ir.index_form import find_free_indices, get_reference_name, make_entry
from symdescent.ir.traversal import substitute_subexpressions
lazy from symdescent.autodiff.minibatches import PREFETCH_ROW_DISTANCE


class RowPrefetch(NamedTuple):
    """Each loop that reads an array prefetches one part of its row, which spreads the memory traffic."""

    first: sp.Expr  # the first entry of the row
    last: sp.Expr
    part_index: int
    part_count: int


def plan_prefetches(layout: StageLayout, input_names: Container[str]) -> dict[LoopBody, list[RowPrefetch]]:
    """The prefetches at the start of each loop body. Matrix products do their own prefetching."""
    program = layout.schedule.program
    future_rows: dict[str, dict[LoopBody, sp.Expr]] = defaultdict(dict)
    for statement, path in layout.paths.items():
        if isinstance(statement, Contraction):
            continue
        for read in statement.read_references:
            name = get_reference_name(read)
            lookup = find_batch_row_lookup(program.form, read) if name in input_names else None
            # A window such as x[batch[t] + j] is not a single row.
            if lookup is not None and not find_free_indices(read.indices[0] - lookup):
                body, length = _find_loop_and_length_by_index(lookup.indices[0], layout.root, path)
                position = lookup.indices[0] + length + PREFETCH_ROW_DISTANCE
                future_lookup = make_entry(get_reference_name(lookup), position)
                future_rows[name][body] = substitute_subexpressions(read.indices[0], {lookup: future_lookup})
    prefetches = defaultdict(list)
    for name, rows in future_rows.items():
        axes = program.arrays[name].axes[1:]
        for part_index, (body, row) in enumerate(rows.items()):
            if axes or part_index == 0:
                first, last = (make_entry(name, row, *(span[end] for span in axes)) for end in (0, 1))
                prefetches[body].append(RowPrefetch(first, last, part_index, len(rows)))
    return prefetches


def _find_loop_and_length_by_index(
    index: sp.Expr, root: LoopBody, path: LoopPath
) -> tuple[LoopBody, sp.Expr]:
    """The loop over `index` and its length. A batch of one row has no loop, and uses `root`."""
    for nest in path:
        if nest.index == index:
            return nest, TILE_LENGTH if nest.level.is_row else nest.level.loop.length
    return root, sp.S.One
