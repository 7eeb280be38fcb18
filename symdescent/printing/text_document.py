"""Renders a document as text for a terminal."""

import itertools
import textwrap

import numpy as np

from symdescent.printing import document
from symdescent.printing.document import Block, Document, Inline, ParameterValues, Table
from symdescent.printing.terminal import LINE_WIDTH, escape_for_stdout
from symdescent.printing.unicode import format_unicode_name, measure_display_width, wrap_formula

_INDENT = "  "
_CONTINUATION_INDENT = "    "
_MAX_PARAMETER_COUNT = 20
_MAX_ARRAY_SIZE = 60  # NumPy prints only the edges of a larger array


def render_text(blocks: Document) -> str:
    """A table is separated from its neighbours by blank lines."""
    lines: list[str] = []
    follows_table = False
    for block in blocks:
        if block_lines := _render_block(block):
            is_table = isinstance(block, Table)
            if lines and (is_table or follows_table):
                lines.append("")
            lines += block_lines
            follows_table = is_table
    return escape_for_stdout("\n".join(lines))


def _render_block(block: Block, table_indent: str = "") -> list[str]:
    match block:
        case str(text) | document.Statement(text):
            return [text]
        case document.Paragraph(parts):
            return textwrap.wrap(
                "".join(map(_render_inline, parts)),
                LINE_WIDTH,
                subsequent_indent=_CONTINUATION_INDENT,
                break_long_words=False,
                break_on_hyphens=False,
            )
        case document.InlineList(items):
            return ["   ".join(items)]
        case document.StatusBanner(headline, details, _, summary):
            if summary:
                return [summary]
            return [headline, *(textwrap.fill(detail, LINE_WIDTH) for detail in details)]
        case document.Formulas(formulas, legend):
            lines = [
                line for formula in formulas for line in _wrap_and_indent_formula_lines(formula.format_text())
            ]
            return lines + textwrap.wrap(legend, LINE_WIDTH)
        case Table():
            return _render_table(block, table_indent)
        case ParameterValues():
            return _render_parameter_values(block)
        case document.Section(title, blocks):
            return [title, *(line for child in blocks for line in _render_block(child, _INDENT))]
        case document.Details() | document.Figure():
            return []
        case derivation:
            return [derivation.text()]


def _render_inline(inline: Inline) -> str:
    return inline if isinstance(inline, str) else inline.format_text()


def _wrap_and_indent_formula_lines(text: str) -> list[str]:
    return [
        (_CONTINUATION_INDENT if index else _INDENT) + line
        for formula in text.split("\n")
        for index, line in enumerate(wrap_formula(formula, LINE_WIDTH - len(_CONTINUATION_INDENT)))
    ]


def _pad_cell(cell: str, width: int, alignment: str) -> str:
    padding = " " * (width - measure_display_width(cell))
    return cell + padding if alignment == "l" else padding + cell


def _render_table(table: Table, indent: str) -> list[str]:
    rows = [list(map(_render_inline, row)) for row in (table.header, *table.rows) if row]
    widths = [max(map(measure_display_width, column)) for column in zip(*rows, strict=True)]
    gap = " " * table.column_gap
    lines = [
        indent + gap.join(map(_pad_cell, row, widths, table.column_alignments, strict=True)).rstrip()
        for row in rows
    ]
    return [*lines, table.footnote] if table.footnote else lines


def _render_parameter_values(block: ParameterValues) -> list[str]:
    named_values = itertools.islice(block.values.items(), _MAX_PARAMETER_COUNT)
    labelled_values: list[tuple[str, float | np.ndarray]] = [(block.cost_label.format_text(), block.cost)]
    labelled_values += [(format_unicode_name(name), value) for name, value in named_values]
    width = max(measure_display_width(label) for label, _ in labelled_values)
    lines = []
    for label, value in labelled_values:
        prefix = f"{_INDENT}{_pad_cell(label, width, 'l')} = "
        lines.append(prefix + _format_scalar_or_array(value, measure_display_width(prefix)))
    if len(block.values) > _MAX_PARAMETER_COUNT:
        lines.append(f"{_INDENT}and {len(block.values) - _MAX_PARAMETER_COUNT} more in .params")
    return lines


def _format_scalar_or_array(value: float | np.ndarray, indent_width: int) -> str:
    if np.ndim(value) == 0:
        return f"{value:.10g}"
    return np.array2string(
        np.asarray(value),
        LINE_WIDTH,
        separator=", ",
        prefix=" " * indent_width,
        formatter={"float_kind": "{:.7g}".format},
        threshold=_MAX_ARRAY_SIZE,
    )
