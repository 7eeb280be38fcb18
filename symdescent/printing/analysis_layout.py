"""Document blocks for convexity results and critical points."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from symdescent.printing.document import (
    Block,
    Inline,
    Paragraph,
    make_expression_math,
    make_parameter_label_math,
)

_MAX_PRINTED_ARRAY_SIZE = 12  # a larger array shows only its shape
_COUNTEREXAMPLE_LABELS = ("data", "first point", "second point")


def build_convexity_blocks(
    verdict: str,
    reason: str,
    conditions: Sequence[sp.Basic],
    counterexample: Iterable[Mapping[str, ArrayLike]] | None,
) -> list[Block]:
    """`counterexample` holds the data, the first point and the second point."""
    blocks: list[Block] = [
        Paragraph([verdict, *_format_provided_that_clause(conditions)]),
        Paragraph([reason]),
    ]
    for label, values in zip(_COUNTEREXAMPLE_LABELS, counterexample or (), strict=False):
        if values:
            assignments: list[list[Inline]] = [
                [make_parameter_label_math(name), " = ", _format_array_or_shape(value)]
                for name, value in values.items()
            ]
            blocks.append(Paragraph([f"  {label}: ", *_join_inline_groups(", ", assignments)]))
    return blocks


def build_critical_point_blocks(
    kind: str, point: Mapping[str, sp.Basic], conditions: Sequence[sp.Basic], equation: sp.Basic | None
) -> list[Block]:
    assignments = (
        [make_parameter_label_math(name), " = ", *_format_critical_point_coordinate(point[name])]
        for name in point
    )
    blocks: list[Block] = [
        Paragraph(
            [
                f"{kind} at ",
                *_join_inline_groups(", ", assignments),
                *_format_provided_that_clause(conditions),
            ]
        )
    ]
    if equation is not None:
        blocks.append(Paragraph(["  the normal equation: ", make_expression_math(equation)]))
    return blocks


def _join_inline_groups(separator: str, groups: Iterable[Sequence[Inline]]) -> list[Inline]:
    parts: list[Inline] = []
    for group in groups:
        parts += [separator, *group]
    return parts[1:]


def _format_provided_that_clause(conditions: Sequence[sp.Basic]) -> list[Inline]:
    parts = _join_inline_groups(" and ", ([make_expression_math(condition)] for condition in conditions))
    return [", provided that ", *parts] if parts else []


def _format_critical_point_coordinate(value: sp.Basic) -> list[Inline]:
    """An implicit polynomial root prints as digits. Sums over one full index range omit their limits."""
    if value.has(sp.CRootOf) and value.is_number:
        return [make_expression_math(sp.Float(f"{float(value):.10g}")), "…"]
    limits = {limit for summation in value.atoms(sp.Sum) for limit in summation.limits}
    is_full_range = len(limits) == 1 and all((last - first + 1).is_Symbol for _, first, last in limits)
    return [make_expression_math(value, limits if is_full_range else ())]


def _format_array_or_shape(value: ArrayLike) -> str:
    array = np.asarray(value)
    return str(array.tolist()) if array.size <= _MAX_PRINTED_ARRAY_SIZE else f"an array {array.shape}"
