"""Turns the cells of delimited text or a sheet into named columns, without the rows that are not data."""

import itertools
import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from symdescent.data import layout, summaries
from symdescent.data.cells import PADDING, TableOrigin, TextColumn, find_decimal_marks
from symdescent.data.layout import Layout, Row
from symdescent.data.values import NO_HEADER_HINT
from symdescent.errors import Error

# One mapping per column, since a name can occur twice. An unnamed column has the key None.
type Columns = list[dict[str | None, TextColumn]]

_MAX_EXCERPT_LENGTH = 40  # characters of a row in an error message


@dataclass(frozen=True)
class Grid:
    """Rows of text cells, padded or truncated to one length."""

    cells: pa.Table
    row_numbers: np.ndarray  # one-based, as an editor shows them
    ragged_rows: dict[int, Row]  # the rows that have another length, unchanged, by row number

    def get_row(self, index: int) -> Row:
        row = self.ragged_rows.get(int(self.row_numbers[index]))
        return row or [column[index].as_py().strip(PADDING) for column in self.cells.columns]

    def slice_rows(self, start: int) -> Grid:
        return Grid(self.cells.slice(start), self.row_numbers[start:], self.ragged_rows)

    def filter_rows(self, mask: np.ndarray) -> Grid:
        return self if mask.all() else Grid(self.cells.filter(mask), self.row_numbers[mask], self.ragged_rows)


def convert_rows_to_arrow_table(rows: list[Row], column_count: int) -> pa.Table:
    columns = ([row[index] if index < len(row) else "" for row in rows] for index in range(column_count))
    return pa.table({str(index): pa.array(column, pa.string()) for index, column in enumerate(columns)})


def require_unambiguous_layout(
    table_layout: Layout | None, sample_rows: list[Row], origin: TableOrigin
) -> Layout:
    """Return `table_layout` if it describes exactly one table."""
    if table_layout is None:
        raise Error(f"{origin.source} is empty. It needs a row of column names, with the data below.")
    if table_layout.header_index is not None and table_layout.rival_header_index is not None:
        first, second = (
            f"{origin.row_term} {index + 1} ({_format_row_excerpt(sample_rows[index])})"
            for index in (table_layout.header_index, table_layout.rival_header_index)
        )
        raise Error(
            f"In {origin.source}, either {first} or {second} could name the columns. "
            "Keep one row of names. Put units in brackets, and start notes with #."
        )
    return table_layout


def extract_data_columns(
    body: Grid, table_layout: Layout, sample_rows: list[Row], origin: TableOrigin
) -> Columns:
    """The columns of `body`, the rows below the header. Without a header, the names are the indices."""
    is_blank = _find_blank_rows(body)
    is_comment = _find_comment_rows(body, is_blank, table_layout, origin)
    is_data = ~(is_blank | is_comment)
    _exclude_preamble_and_footer_rows(body, is_data, is_blank, table_layout, origin)
    _check_no_repeated_header(body, is_data, is_comment, table_layout, origin)
    _check_cell_counts(body, is_data, table_layout, origin)

    follows_blank = np.diff(is_blank.cumsum()[is_data], prepend=0) > 0
    if sum(map(bool, table_layout.names or range(1, table_layout.column_count + 1))) == 1 and is_data.any():
        # In a single column, a blank row above the last value is a missing value.
        is_blank[np.flatnonzero(is_data)[-1] :] = False
        if not table_layout.names:
            is_blank[: is_data.argmax()] = False
        is_data |= is_blank
        follows_blank = np.zeros(is_data.sum(), bool)
    data_rows = itertools.compress(sample_rows[table_layout.body_index :], is_data)
    origin = replace(origin, decimal_marks=find_decimal_marks(itertools.chain.from_iterable(data_rows)))
    grid = body.filter_rows(is_data)
    if (
        index := summaries.find_summary_row(grid.cells, follows_blank, table_layout.numeric_columns, origin)
    ) >= 0:
        raise Error(
            f"{_format_row_excerpt(grid.get_row(index))} in {origin.format_row(grid.row_numbers[index])} "
            "looks like a total or another summary of the rows above. "
            "Delete the summary rows or start them with '# '. If this row is data, move it to the top."
        )

    names = table_layout.names or list(map(str, range(table_layout.column_count)))
    header_hint = _format_missing_header_hint(table_layout, sample_rows, origin)
    index_error = _format_ambiguous_column_index_error(table_layout, origin)
    columns = [
        TextColumn(cells, grid.row_numbers, origin, header_hint, index_error) for cells in grid.cells.columns
    ]
    if literal_name := _get_first_header_cell_with_prefix(table_layout, sample_rows, origin):
        if names[0] in names[1:]:  # as in "% fat,fat"
            names = [literal_name, *names[1:]]
        elif literal_name not in names:
            columns[0].alias = literal_name
    return [{name or None: column} for name, column in zip(names, columns, strict=True)]


def _get_first_header_cell_with_prefix(
    table_layout: Layout, sample_rows: list[Row], origin: TableOrigin
) -> str | None:
    """The first header cell, if a prefix was removed from it: `% fat` may be a name and not a comment."""
    if table_layout.header_index is None or origin.delimiter == " ":
        return None
    cell = layout.normalize_whitespace_and_unicode(sample_rows[table_layout.header_index][0])
    name = table_layout.names[0]
    return cell if cell != name and cell.endswith(name) else None


def _select_and_trim_cells_by_first_byte(
    column: pa.ChunkedArray, initials: str
) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The indices and trimmed text of the cells that may be blank, or start with a character of `initials`.

    Reading one byte of each cell is much faster than trimming it, and excludes most numeric cells.
    """
    is_candidate_byte = np.zeros(256, bool)
    is_candidate_byte[[character.encode()[0] for character in initials + PADDING]] = True
    is_candidate = [np.zeros(0, bool)]
    for chunk in filter(len, column.chunks):
        _, offset_buffer, text_buffer = chunk.buffers()
        offsets = np.frombuffer(offset_buffer, np.int32, len(chunk) + 1, 4 * chunk.offset)
        first_bytes = np.frombuffer(text_buffer or b"\0", np.uint8).take(offsets[:-1], mode="clip")
        is_candidate.append(is_candidate_byte.take(first_bytes) | (offsets[:-1] == offsets[1:]))
    indices = np.flatnonzero(np.concatenate(is_candidate))
    return indices, pc.utf8_trim(column if len(indices) == len(column) else column.take(indices), PADDING)


def _find_cells_equal_to(column: pa.ChunkedArray, text: str) -> np.ndarray:
    """A mask of the cells that equal `text` after trimming."""
    indices, cells = _select_and_trim_cells_by_first_byte(column, text[:1])
    is_equal = np.zeros(len(column), bool)
    is_equal[indices] = pc.equal(cells, text).to_numpy()
    return is_equal


def _find_blank_rows(grid: Grid) -> np.ndarray:
    is_blank = np.ones(len(grid.cells), bool)
    for column in grid.cells.columns:
        if not is_blank.any():
            return is_blank
        is_blank &= _find_cells_equal_to(column, "")
    nonblank_numbers = [number for number, row in grid.ragged_rows.items() if any(row)]
    return is_blank & ~np.isin(grid.row_numbers, nonblank_numbers)


def _find_comment_rows(
    grid: Grid, is_blank: np.ndarray, table_layout: Layout, origin: TableOrigin
) -> np.ndarray:
    """Rows that start with a comment marker. In a column of labels, `#A3` may instead be a label."""
    indices, first_cells = _select_and_trim_cells_by_first_byte(grid.cells.column(0), layout.COMMENT_MARKERS)
    is_comment = np.zeros(len(grid.cells), bool)
    for marker in layout.COMMENT_MARKERS:
        is_comment[indices] |= pc.starts_with(first_cells, marker).to_numpy()
    ambiguous_indices = []
    for index in np.flatnonzero(is_comment).tolist():
        row = grid.get_row(index)
        is_comment[index] = layout.is_comment(row)
        has_label = (
            0 not in table_layout.numeric_columns and row[0].lstrip(layout.COMMENT_MARKERS)[:1].strip()
        )
        if (
            is_comment[index]
            and has_label
            and len(row) == table_layout.column_count
            and layout.has_number(row)
        ):
            ambiguous_indices.append(index)
    if ambiguous_indices and not (is_comment | is_blank).all():
        index = ambiguous_indices[0]
        raise Error(
            f"{_format_row_excerpt(grid.get_row(index))} in {origin.format_row(grid.row_numbers[index])} "
            "could be a comment or a data row. To skip it, put a space after its first character. "
            "To use it, remove that character."
        )
    is_comment[ambiguous_indices] = False  # every label starts with the marker
    return is_comment


def _exclude_preamble_and_footer_rows(
    grid: Grid, is_data: np.ndarray, is_blank: np.ndarray, table_layout: Layout, origin: TableOrigin
) -> None:
    """Clear `is_data` for the units and markers above the first data row, and the footer below the last."""
    if not table_layout.numeric_columns:
        return
    indices = np.flatnonzero(is_data)
    for index in map(int, indices):
        row = grid.get_row(index)
        if not (layout.is_unit_row(row) or layout.is_section_marker(row)):
            break
        is_data[index] = False
    for index in map(int, reversed(indices[1:])):
        row = grid.get_row(index)
        follows_blank = is_blank[index - 1]
        if not (layout.is_section_marker(row) or _is_footer(row, follows_blank, table_layout, origin)):
            break
        is_data[index] = False


def _is_footer(row: Row, follows_blank: bool, table_layout: Layout, origin: TableOrigin) -> bool:
    """Whether a trailing `row` is a line of prose, as opposed to a truncated or invalid data row."""
    if (
        table_layout.column_count == 1
        or not layout.is_non_missing_text(row[0])
        or re.match(r"\W{0,2}\d", row[0])
    ):
        return False
    if origin.delimiter == " ":
        word_count = len(set(filter(layout.is_non_missing_text, row)))
        is_prose = (
            word_count == len(row) if len(row) == table_layout.column_count else 2 * word_count > len(row)
        )
    else:
        is_prose = layout.count_cells_to_last_nonempty(row) == 1
    return is_prose and (follows_blank or 0 in table_layout.numeric_columns)


def _check_no_repeated_header(
    grid: Grid, is_data: np.ndarray, is_comment: np.ndarray, table_layout: Layout, origin: TableOrigin
) -> None:
    """Reject stacked blocks: a row between data rows, commented or not, that repeats the column names."""
    names, data_indices = table_layout.names, np.flatnonzero(is_data)
    words = set(filter(layout.is_non_missing_text, names))
    if not words or not table_layout.numeric_columns or not len(data_indices):
        return
    column_index = min(table_layout.numeric_columns[-1], len(names) - 1)
    is_candidate = is_comment | np.isin(grid.row_numbers, list(grid.ragged_rows))
    if layout.is_non_missing_text(names[column_index]):
        is_candidate |= _find_cells_equal_to(grid.cells.column(column_index), names[column_index])
    for index in np.flatnonzero(is_candidate[: data_indices[-1]]).tolist():
        row = layout.parse_column_names(grid.get_row(index), len(names), origin.delimiter == " ")
        if (
            index > data_indices[0]
            and len(row) == len(names)
            and 2 * len(words.intersection(row)) > len(words)
        ):
            raise Error(
                f"The column names are repeated in {origin.format_row(grid.row_numbers[index])}, so it holds "
                "stacked blocks. Save each block as its own file, or keep one header and add a column that "
                "identifies the block."
            )


def _check_cell_counts(grid: Grid, is_data: np.ndarray, table_layout: Layout, origin: TableOrigin) -> None:
    """Reject long rows, and short rows of whitespace-delimited text, where any cell could be missing."""
    if not grid.ragged_rows:
        return
    for number in grid.row_numbers[is_data & np.isin(grid.row_numbers, list(grid.ragged_rows))].tolist():
        cell_count = layout.count_cells_to_last_nonempty(grid.ragged_rows[number])
        if cell_count > table_layout.column_count or origin.delimiter == " ":
            raise Error(
                f"Line {number} of {origin.source} has {cell_count} cells, but the table has "
                f"{table_layout.column_count} columns. Give each column a name and a cell, and quote a cell "
                f"that contains {origin.delimiter!r}."
            )


def _format_missing_header_hint(
    table_layout: Layout, sample_rows: list[Row], origin: TableOrigin
) -> str | None:
    if table_layout.names:
        return None
    hint = f"{origin.source} has no column names."
    preamble = [(index, row) for index, row in enumerate(sample_rows[: table_layout.body_index]) if any(row)]
    if preamble:
        index, row = preamble[-1]
        hint += (
            f" {origin.row_term.capitalize()} {table_layout.body_index + 1} starts rows of "
            f"{table_layout.column_count} cells, and {origin.row_term} {index + 1} "
            f"({_format_row_excerpt(row)}) is not one name for each."
        )
    return f"{hint} {NO_HEADER_HINT}"


def _format_ambiguous_column_index_error(table_layout: Layout, origin: TableOrigin) -> str | None:
    """Indices suggest a file without a header, so a header with numbers may be its first data row."""
    if table_layout.header_index is None or not layout.has_number(table_layout.names):
        return None
    return (
        f"{_format_row_excerpt(table_layout.names)} in {origin.format_row(table_layout.header_index + 1)} "
        "could be column names or data, so a column index is ambiguous. "
        "If it is data, add a row of names above it. "
        "Otherwise select the columns by name, as in '1' (`1` on the command line)."
    )


def _format_row_excerpt(row: Row) -> str:
    return repr(", ".join(row)[:_MAX_EXCERPT_LENGTH])
