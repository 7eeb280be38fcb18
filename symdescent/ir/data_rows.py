"""Identifies the loops that iterate over the rows of the data."""

from collections import Counter
from collections.abc import Iterable

import sympy as sp

from symdescent.ir.index_form import (
    IndexForm,
    Loops,
    Span,
    find_free_indices,
    find_limit_indices,
    get_reference_name,
    get_subscripts,
)


def find_row_spans(form: IndexForm, accesses: Iterable[tuple[sp.Expr, Loops]]) -> list[Span]:
    """The loop spans that index the first axis of a data array, by descending array rank and use count.

    Except for the first, a span that also indexes a later axis is a column span, and is omitted.
    """
    data_names = {array.name for array in form.data}
    ranks: dict[Span, int] = {}
    use_counts: Counter[Span] = Counter()
    column_spans = set()
    for reference, loops in accesses:
        if get_reference_name(reference) not in data_names:
            continue
        subscripts = get_subscripts(reference)
        for axis, subscript in enumerate(subscripts):
            for loop in loops:
                if loop.index not in find_free_indices(subscript) or find_limit_indices(loop):
                    continue
                if axis:
                    column_spans.add(loop.span)
                else:
                    ranks[loop.span] = max(ranks.get(loop.span, 0), len(subscripts))
                    use_counts[loop.span] += 1
    spans = sorted(ranks, key=lambda span: (-ranks[span], -use_counts[span]))
    return spans[:1] + [span for span in spans[1:] if span not in column_spans]
