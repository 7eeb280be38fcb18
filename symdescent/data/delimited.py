"""Splits delimited text into cells. PyArrow is the only parser, for the header and the data alike."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from symdescent.data import layout, tables
from symdescent.data.cells import PADDING, TableOrigin, is_number_with_decimal_mark
from symdescent.data.layout import Layout, Row
from symdescent.errors import Error

_DELIMITERS = "\t;|, "  # in order of preference; the space stands for any run of whitespace
_NO_DELIMITER = "\x1f"  # does not occur in text, so each line is one cell
_MAX_BLOCK_SIZE = 2**26  # bytes that PyArrow parses at once, which also limits the length of a row
_MIN_SAMPLE_SIZE = 2**18  # characters; limits the sample only for very wide tables
_MIN_SAMPLE_ROWS = 6  # rows of the widest kind, enough for a header, units and some data
_HEADER_BONUS = 0.5  # a header outweighs anything but a majority of rows without numbers
_LIBSVM_LINE = re.compile(r"[-+\d.,eE]+(\s+(qid|[1-9]\d*|0):[-+\d.eE]+)+\s*(#.*)?")
_TIME_OF_DAY = re.compile(r"\S+\s+[012]?\d:[0-5]\d")


class _DelimiterSplit(NamedTuple):
    delimiter: str
    rows: list[Row]
    layout: Layout | None


def parse_delimited_text(text: str, source: str) -> tables.Columns:
    """The columns of the table in `text`. `source` names it in error messages."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = _strip_inline_comments_and_quotes(text if text.endswith("\n") else text + "\n")
    sample = _take_leading_lines(text)
    _check_not_libsvm(sample, source)
    delimiter, sample_rows, table_layout = _split_with_best_delimiter(sample)
    origin = TableOrigin(source, "line", delimiter)
    table_layout = tables.require_unambiguous_layout(table_layout, sample_rows, origin)
    grid = _parse_grid(_normalize_spaces_for_pyarrow(text, delimiter), delimiter, table_layout.column_count)
    if '"' in text and text.count("\n") > len(grid.cells):  # some row spans several lines
        _reject_quotes_spanning_rows(grid, origin)
    return tables.extract_data_columns(
        grid.slice_rows(table_layout.body_index), table_layout, sample_rows, origin
    )


def _strip_inline_comments_and_quotes(text: str) -> str:
    """Remove comments that follow numbers on their line, and unmatched quotes in comment lines."""
    if not any(marker in text for marker in layout.COMMENT_MARKERS):
        return text
    if " # " in text or " % " in text:
        text = re.sub(r"(?m)^([ \t]*[-+.\d][-+.,;|\deE \t]*?)(?<=\d) +[#%] [^,;|\t\n]*$", r"\1", text)
    if '"' in text:
        text = re.sub(
            r"(?m)^[#%].*", lambda line: line[0].replace('"', "") if line[0].count('"') % 2 else line[0], text
        )
    return text


def _take_leading_lines(text: str) -> str:
    end = max_line_length = 0
    for _ in range(layout.MAX_SAMPLE_ROWS):
        if end == len(text) or end > max(_MIN_SAMPLE_SIZE, _MIN_SAMPLE_ROWS * max_line_length):
            break
        start, end = end, text.index("\n", end) + 1
        max_line_length = max(max_line_length, end - start)
    return text[:end]


def _check_not_libsvm(sample: str, source: str) -> None:
    lines = [
        line
        for line in map(str.strip, sample.splitlines())
        if re.search(r"\s", line) and not line.startswith("#")
    ]
    if lines and all(map(_LIBSVM_LINE.fullmatch, lines)) and not all(map(_TIME_OF_DAY.fullmatch, lines)):
        raise Error(
            f"{source} is in libsvm format (label index:value ...), which is not supported. "
            "Load it with sklearn.datasets.load_svmlight_file, and pass data={'X': X, 'y': y}."
        )


def _split_with_best_delimiter(sample: str) -> _DelimiterSplit:
    """Split `sample` with the delimiter that gives the most consistent table."""
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in sample]
    splits = [_split_with_delimiter(sample, delimiter) for delimiter in delimiters]
    best = max(splits, key=_score_delimiter_split, default=None)
    if best is None or best.layout is None or not _score_delimiter_split(best)[0]:
        return _split_with_delimiter(sample, _NO_DELIMITER)
    if not best.layout.names and best.layout.body_index:
        single_column = _split_with_delimiter(sample, _NO_DELIMITER)
        if _is_decimal_comma_column(single_column):
            return single_column
    return best


def _is_decimal_comma_column(split: _DelimiterSplit) -> bool:
    """Whether `split` is one name above numbers such as 1,5, which would otherwise be two unnamed columns."""
    if split.layout is None or split.layout.header_index is None or not split.layout.numeric_columns:
        return False
    is_title = layout.is_comment(split.rows[split.layout.header_index]) and " " in split.layout.names[0]
    cells = [row[0] for row in split.rows[split.layout.body_index :] if layout.is_number(row[0])]
    return not is_title and all(is_number_with_decimal_mark(cell, ",") for cell in cells)


def _split_with_delimiter(sample: str, delimiter: str) -> _DelimiterSplit:
    cells, ragged_rows = _parse_regular_and_ragged_rows(
        _normalize_spaces_for_pyarrow(sample, delimiter), delimiter, 1
    )
    regular_rows = iter(_convert_table_to_rows(cells))
    rows = [
        ragged_rows.get(number) or next(regular_rows)
        for number in range(1, len(cells) + len(ragged_rows) + 1)
    ]
    return _DelimiterSplit(delimiter, rows, layout.detect_table_layout(rows, delimiter == " "))


def _score_delimiter_split(split: _DelimiterSplit) -> tuple[float, bool]:
    """The fraction of data rows with several cells and a number, and whether no cell holds two numbers."""
    if split.layout is None or split.layout.column_count < 2:
        return 0, False
    rows = [row for row in split.rows[split.layout.body_index :] if any(row)]
    rows = [row for row in rows if not layout.is_comment(row)] or rows
    if not split.layout.numeric_columns or not rows:
        return _HEADER_BONUS * all(len(row) == split.layout.column_count for row in rows), False
    if split.delimiter == " " and all(row[0].endswith(tuple(_DELIMITERS)) for row in rows):
        return 0, False
    fraction = sum(len(row) > 1 and layout.has_number(row) for row in rows) / len(rows)
    has_joined_numbers = any(re.search(r"\d\s+-?\d", cell) for cell in rows[0] if not layout.is_number(cell))
    return fraction + _HEADER_BONUS * bool(fraction and split.layout.names), not has_joined_numbers


def _normalize_spaces_for_pyarrow(text: str, delimiter: str) -> str:
    """Remove the whitespace that PyArrow has no option to skip: in alignment, and before an opening quote."""
    if delimiter == " ":
        return re.sub(r"[ \t]+", " ", re.sub(r"(?m)^[ \t]+|[ \t]+$", "", text))
    if '"' in text and ' "' in text:
        return re.sub(rf'(?m)(?:^|(?<={re.escape(delimiter)})) *("[^"]*(?:""[^"]*)*")', r"\1", text)
    return text


def _parse_grid(text: str, delimiter: str, column_count: int) -> tables.Grid:
    cells, ragged_rows = _parse_regular_and_ragged_rows(text, delimiter, column_count)
    row_numbers = np.arange(1, len(cells) + len(ragged_rows) + 1)
    if ragged_rows:
        ragged_indices = np.array(list(ragged_rows)) - 1
        order = np.concatenate([np.delete(row_numbers - 1, ragged_indices), ragged_indices]).argsort()
        padded_cells = tables.convert_rows_to_arrow_table(list(ragged_rows.values()), column_count)
        cells = pa.concat_tables([cells, padded_cells]).take(order)
    return tables.Grid(cells, row_numbers, ragged_rows)


def _parse_regular_and_ragged_rows(
    text: str, delimiter: str, column_count: int
) -> tuple[pa.Table, dict[int, Row]]:
    """The rows that have `column_count` cells, and the other rows by their one-based number."""
    texts_by_cell_count: dict[int, dict[int, str]] = defaultdict(dict)

    def record_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        texts_by_cell_count[row.actual_columns][row.number] = row.text
        return "skip"

    def parse_table(text: str, column_count: int) -> pa.Table:
        names, content = list(map(str, range(column_count))), text.encode()
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            # Row numbers are reported only without threads.
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=min(len(content), _MAX_BLOCK_SIZE)
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=record_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    cells = parse_table(text, column_count)
    ragged_rows: dict[int, Row] = {}
    for cell_count, texts in list(texts_by_cell_count.items()):
        rows = _convert_table_to_rows(parse_table("\n".join(texts.values()) + "\n", cell_count))
        ragged_rows.update(zip(texts, rows, strict=True))
    return cells, ragged_rows


def _convert_table_to_rows(cells: pa.Table) -> Iterable[Row]:
    columns = [column.to_pylist() for column in cells.columns]
    return ([cell.strip(PADDING) for cell in row] for row in zip(*columns, strict=True))


def _reject_quotes_spanning_rows(grid: tables.Grid, origin: TableOrigin) -> None:
    """Reject a stray quote that joins data rows into one cell, which would silently drop them."""
    delimiter = re.escape(origin.delimiter)
    number = re.compile(rf"(?m)(^|{delimiter}) *[-+]?[\d.,]*\d *({delimiter}|$)")
    multiline_cells = [
        (int(grid.row_numbers[index]), column[index].as_py())
        for column in grid.cells.columns
        for index in np.flatnonzero(pc.match_substring(column, "\n").to_numpy())
    ]
    multiline_cells += [
        (number, cell) for number, row in grid.ragged_rows.items() for cell in row if "\n" in cell
    ]
    for row_number, cell in sorted(multiline_cells):
        if cell.count(origin.delimiter) >= grid.cells.num_columns - 1 and number.search(cell):
            raise Error(
                f"A quote in {origin.format_row(row_number)} encloses the rows below. Close or remove it."
            )
