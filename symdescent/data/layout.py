"""Classifies the first rows of a file or sheet, to locate the header and the start of the data."""

import functools
import itertools
import re
import statistics
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

type Row = list[str]

MAX_SAMPLE_ROWS = 300  # the header must be among these; longer than the preambles of instrument files
COMMENT_MARKERS = "#%"

_SPREADSHEET_ERROR = r"#(n/a|nv|[^\s!?]+[!?])"  # such as #DIV/0! and #NAME?, in any language
MISSING_VALUE = re.compile(rf"|-+|\?|\.|n/?a|#na|nan|null|none|missing|{_SPREADSHEET_ERROR}", re.IGNORECASE)
_NUMBER = re.compile(r"[-+−]?(\d([\d.]|[,'’]\d|\s\d{3})*|[.,]\d+)([eE][-+−]?\d+)?|true|false", re.IGNORECASE)
_DATE = re.compile(r"\d+\.\d\d?\.\d+")
_BRACKETED = re.compile(r"\[[^][]*\]|\([^()]*\)")
_SECTION_MARKER = re.compile(
    r"[<>*=`]{3}.*|-{4}[- ]*|\[[a-z ]{4,}\]|(begin|start|end|eof)\b\D*", re.IGNORECASE
)
_HEADER_LABEL = re.compile(r"(data|columns?|fields|variables|header|(column )?names):\s+", re.IGNORECASE)
# Between two words, these make a phrase such as "y vs x". Plausible column names ("in", "to") are omitted.
_CONNECTIVE = re.compile(
    r"vs\.?|versus|against|over|of|and|by|per|with|for|as|the|[-=~/:>–→]+", re.IGNORECASE
)


@dataclass(frozen=True)
class Layout:
    """The position and column names of a table. Row indices are zero-based."""

    names: Row  # empty if there is no header
    header_index: int | None
    body_index: int  # of the first row after the header or preamble
    column_count: int
    numeric_columns: list[int]
    rival_header_index: int | None = None  # of a second row that is an equally good header


class _HeaderRank(NamedTuple):
    """Of several header candidates, the greatest wins."""

    numeric_column_name_count: int
    name_count: int
    is_uncommented: bool
    is_comment_of_symbols: bool  # "# x y" beats "# scan started"
    position: int  # the row index for a comment, otherwise the number of blank rows above


@functools.lru_cache(maxsize=4096)
def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) and not _DATE.fullmatch(cell)


def is_non_missing_text(cell: str) -> bool:
    return not (is_number(cell) or MISSING_VALUE.fullmatch(cell))


def has_number(row: Row) -> bool:
    return any(map(is_number, row))


def is_comment(row: Row) -> bool:
    """Whether `row` starts with a comment marker. A lone marker also counts, though it may name a column."""
    return bool(row) and row[0].startswith(tuple(COMMENT_MARKERS)) and not MISSING_VALUE.fullmatch(row[0])


def is_unit_row(row: Row) -> bool:
    """Whether `row` holds only bracketed units. `(5)` alone is an accountant's negative number."""
    text = remainder = re.sub(r"^\w+:", "", " ".join(row))
    while (shorter := _BRACKETED.sub("", remainder)) != remainder:
        remainder = shorter
    return not remainder.strip(" -") and bool(re.search(r"[^-+\d\s.,()]", text))


def is_section_marker(row: Row) -> bool:
    """Whether `row` is a line such as `>>> start of values <<<` or `END`."""
    return bool(_SECTION_MARKER.fullmatch(" ".join(row).strip())) and not has_number(row)


def count_cells_to_last_nonempty(row: Row) -> int:
    """The length of `row` without its trailing empty cells."""
    return next((index + 1 for index in reversed(range(len(row))) if row[index]), 0)


def compute_row_pattern(row: Row) -> tuple[str, ...]:
    """`row` with its digits and single letters masked, so that `S1` matches `T20` but not `Mean`."""
    return tuple("9" if is_number(cell) else _mask_digits_and_single_letters(cell) for cell in row)


@functools.lru_cache(maxsize=4096)
def _mask_digits_and_single_letters(label: str) -> str:
    return re.sub(r"\b[^\W\d]\b", "a", re.sub(r"\d+", " 9 ", label))


def normalize_whitespace_and_unicode(cell: str) -> str:
    return unicodedata.normalize("NFC", " ".join(cell.split()))


def parse_column_names(row: Row, column_count: int, is_whitespace_delimited: bool) -> Row:
    """The column names in `row`, without a comment marker or a leading label such as `Data:`."""
    names = list(map(normalize_whitespace_and_unicode, row))
    if not is_whitespace_delimited:
        is_label = names[0].endswith(":") or not names[0].strip(COMMENT_MARKERS)
        if names[0] and is_label and count_cells_to_last_nonempty(names) == column_count + 1:
            return names[1:]
        first_name = re.sub(r"^(#+ ?|%+ )(?=\S)", "", names[0])
        return [_HEADER_LABEL.sub("", first_name, count=1), *names[1:]]
    names[0] = names[0].lstrip(COMMENT_MARKERS)
    label_length = max((index + 1 for index, name in enumerate(names) if name.endswith(":")), default=0)
    merged_names: Row = []
    for name in filter(None, names[label_length:]):
        if merged_names and _BRACKETED.fullmatch(name):  # a unit, as in "t (s)"
            merged_names[-1] += f" {name}"
        else:
            merged_names.append(name.rstrip(",;"))
    return merged_names


def detect_table_layout(rows: list[Row], is_whitespace_delimited: bool = False) -> Layout | None:
    """Locate the table in `rows`. Return None if there is none. Every row below the header is kept."""
    numeric_rows = [row for row in rows if has_number(row)]
    # If every row has a marker directly before its label, as in "#ff0000", the rows are data.
    skips_comments = not all(is_comment(row) and row[0][1:2].strip() for row in numeric_rows)
    numeric_rows = [row for row in numeric_rows if not (skips_comments and is_comment(row))]
    if not numeric_rows:
        return _detect_layout_without_numbers(rows, is_whitespace_delimited)
    sample = numeric_rows[len(numeric_rows) // 2 :]  # the later half is past any preamble
    counts = Counter(index for row in sample for index, cell in enumerate(row) if is_number(cell))
    max_count = max(counts.values())
    numeric_columns = sorted(index for index, count in counts.items() if 2 * count > max_count)
    width_counts = Counter(map(count_cells_to_last_nonempty, numeric_rows))
    width = max(
        statistics.multimode(map(count_cells_to_last_nonempty, sample)),
        key=lambda width: (width_counts[width], width),
    )

    ranks: dict[int, _HeaderRank] = {}
    body_index = blank_row_count = 0
    for index, row in enumerate(rows):
        blank_row_count += not any(row)
        cells = [row[column] for column in numeric_columns if column < len(row)]
        is_commented = is_comment(row) and (skips_comments or not has_number(row))
        has_words = any(map(is_non_missing_text, cells))
        is_mostly_numeric = 2 * sum(map(is_number, cells)) > len(numeric_columns)
        if (
            is_mostly_numeric
            and not has_words
            and not is_commented
            and 2 * count_cells_to_last_nonempty(row) > width
        ):
            if not ranks and _is_first_numeric_row_a_header(row, cells, rows[index + 1 :]):
                return Layout(
                    parse_column_names(row, len(row), False), index, index + 1, len(row), numeric_columns
                )
            break
        if not (is_commented or any(map(is_non_missing_text, row))):
            continue
        if row[0].endswith((":", "=")) and has_number(row[1:2]):  # such as "Rate: 100"
            body_index = index + 1
            continue
        names = parse_column_names(row, width, is_whitespace_delimited)
        if _has_names_for_enough_columns(names, numeric_columns, width, is_whitespace_delimited) and not (
            (ranks and is_unit_row(row)) or (is_commented and has_number(names))
        ):
            words = {
                names[column]
                for column in numeric_columns
                if column < len(names) and is_non_missing_text(names[column])
            }
            if words and not (is_section_marker(row) and not row[0][:1].isalpha()):
                ranks[index] = _HeaderRank(
                    len(words),
                    len(set(filter(is_non_missing_text, names[:width]))),
                    not is_commented,
                    is_commented and all(re.fullmatch(r"\w\w?|.*[_(\[].*", name) for name in names),
                    index if is_commented else blank_row_count,
                )
        # A row of the full width with a number may be a data row with an invalid cell, so it is kept.
        is_preamble = is_commented or count_cells_to_last_nonempty(row) != width or not has_number(cells)
        if is_preamble:
            body_index = index + 1
    if not ranks:
        return Layout([], None, body_index, width, numeric_columns)
    best_rank = max(ranks.values())
    header_index, *rivals = (index for index, rank in ranks.items() if rank == best_rank)
    names = parse_column_names(rows[header_index], width, is_whitespace_delimited)
    return Layout(
        names, header_index, header_index + 1, len(names), numeric_columns, next(iter(rivals), None)
    )


def _detect_layout_without_numbers(rows: list[Row], is_whitespace_delimited: bool) -> Layout | None:
    """Without numbers, the header is the first row with the most cells."""
    if not any(map(any, rows)):
        return None
    index = max(range(len(rows)), key=lambda index: sum(map(bool, rows[index])))
    names = parse_column_names(rows[index], len(rows[index]), is_whitespace_delimited) or [""]
    return Layout(names, index, index + 1, len(names), [])


def _has_names_for_enough_columns(
    names: Row, numeric_columns: list[int], width: int, is_whitespace_delimited: bool
) -> bool:
    if is_whitespace_delimited:
        return len(names) == width and not any(map(_CONNECTIVE.fullmatch, names[1:-1]))
    if len(names) < width:
        return False
    # A title fills only its first cell, and an unnamed index column leaves only the first cell empty.
    named_count = sum(bool(names[column]) for column in numeric_columns if column < len(names))
    return 2 * named_count > len(numeric_columns) or sum(map(bool, names)) > 1 or not names[0]


def _is_first_numeric_row_a_header(row: Row, numeric_cells: Row, later_rows: list[Row]) -> bool:
    """Whether the first row of numbers is a header, such as `name,2023,2024` or pandas' default `0,1,2`."""
    later_rows = [later_row for later_row in later_rows if has_number(later_row)]
    names = row if row[0] else row[1:]
    if names == list(map(str, range(len(names)))):
        has_integers = any(cell.isdecimal() for later_row in later_rows for cell in later_row)
        return len(names) > 2 or not row[0] or not has_integers
    if not any(map(is_non_missing_text, row)):
        return False
    signatures = {compute_row_pattern(later_row) for later_row in later_rows}
    if compute_row_pattern(row) in signatures:
        return False
    keys = [(len(cell), cell) for cell in numeric_cells]  # orders numbers that have equal decimal counts
    is_monotonic = len({(left > right) - (left < right) for left, right in itertools.pairwise(keys)}) <= 1
    return is_monotonic or len(signatures) == 1
