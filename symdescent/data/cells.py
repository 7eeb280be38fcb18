"""Parses a column of text as numbers or labels. Each number is rounded once, or rejected if ambiguous."""

import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from symdescent.data.layout import MAX_SAMPLE_ROWS, MISSING_VALUE
from symdescent.data.values import MISSING_VALUE_HINT, DeferredValue
from symdescent.errors import Error

PADDING = ' \t\r\n\0\xa0\u202f\u3000"'
UNCACHED_FORMULA = "#UNCACHED!"  # stands for a formula whose result the workbook does not store

_GROUPED_NUMBER = r"[1-9]\d{0,2}([, '’]\d{3})+([.]\d*)?"
_PLAIN_NUMBER = r"(\d+[.]?\d*|[.]\d+)([eE][-+]?\d+)?"
_POINT_PATTERN = f"^[-+]?({_GROUPED_NUMBER}|{_PLAIN_NUMBER})$"
_PATTERN_BY_DECIMAL_MARK = {
    ".": _POINT_PATTERN,
    ",": _POINT_PATTERN.replace("[, ", "[. ").replace("[.]", "[,]"),
}
_BELOW_MILLION_WITH_THOUSANDS_POINTS = r"^[-+]?(\d{1,3}|[1-9]\d{0,2}[.]\d{3})$"


@dataclass(frozen=True)
class TableOrigin:
    """What the columns of one table share: where they come from, and how their numbers are written."""

    source: str  # the quoted path, or "standard input"
    row_term: str  # "line" or "row"
    delimiter: str  # empty for a sheet
    decimal_marks: frozenset[str] = frozenset()

    def format_row(self, row_number: int) -> str:
        return f"{self.row_term} {row_number} of {self.source}"

    def infer_decimal_mark(self, separator: str) -> str | None:
        """The decimal mark if `separator` always precedes three digits, or None if that is ambiguous."""
        if separator == ".":
            is_ambiguous = "," in self.decimal_marks or (self.delimiter == ";" and not self.decimal_marks)
            return None if is_ambiguous else "."
        if self.decimal_marks == {","}:
            return ","
        return "." if self.decimal_marks == {"."} and self.delimiter == "," else None


def find_decimal_marks(cells: Iterable[str]) -> frozenset[str]:
    """The decimal marks that some cell proves, as 0,5 does and 1,234 does not."""
    point, comma = (re.compile(_PATTERN_BY_DECIMAL_MARK[mark]) for mark in ".,")
    matches = {(bool(point.match(cell)), bool(comma.match(cell))) for cell in set(cells)}
    return frozenset(mark for mark, match in ((".", (True, False)), (",", (False, True))) if match in matches)


def is_number_with_decimal_mark(cell: str, mark: str) -> bool:
    """Whether `cell` is a valid number with the decimal mark `mark`."""
    return bool(re.match(_PATTERN_BY_DECIMAL_MARK[mark], cell.replace("−", "-").replace("\xa0", " ")))


class TextColumn(DeferredValue):
    """A column of a text file or sheet, which is parsed only if the cost uses it."""

    def __init__(
        self,
        cells: pa.ChunkedArray,
        row_numbers: np.ndarray,
        origin: TableOrigin,
        header_hint: str | None,
        index_error: str | None,
    ) -> None:
        self.cells, self.row_numbers, self.origin = cells, row_numbers, origin
        self.header_hint, self.index_error = header_hint, index_error

    def load_floats(self, name: str) -> np.ndarray:
        has_decimal_points = len(self.cells) and self.origin.infer_decimal_mark(".")
        values = _try_cast_to_numpy(self.cells, pa.float64()) if has_decimal_points else None
        if values is None:
            cells = self._trim_cells(name)
            values = _try_cast_to_numpy(cells, pa.float64()) if has_decimal_points else None
        if values is None:
            values = self._normalize_number_format(name, cells).cast(pa.float64()).to_numpy()
        is_finite = np.isfinite(values)
        if not is_finite.all():
            raise self._build_invalid_cell_error(name, int(is_finite.argmin()))
        if has_decimal_points:
            self._reject_points_as_thousands_marks(name, values)
        return values

    def load_labels(self, name: str) -> np.ndarray:
        """Numbers if that keeps the labels distinct and as written, and otherwise text."""
        cells = pc.utf8_normalize(self._trim_cells(name), "NFC")
        if (index := _find_first_matching_index(cells, r"^(|#N/A|#[A-Z/0]+[!?])$")) >= 0:
            raise self._build_invalid_cell_error(name, index)
        if _find_first_matching_index(cells, r"^0\w") < 0:
            for data_type in (pa.int64(), pa.float64()):
                values = _try_cast_to_numpy(cells, data_type)
                if values is not None and len(np.unique(values)) == len(cells.unique()):
                    if np.isnan(values).any():
                        raise self._build_invalid_cell_error(name, int(np.isnan(values).argmax()))
                    return values
        return cells.to_numpy()

    def _trim_cells(self, name: str) -> pa.ChunkedArray:
        if not len(self.cells):
            raise Error(f"{name!r} is empty: {self.origin.source} has no rows below its column names.")
        return pc.utf8_trim(self.cells, PADDING)

    def _reject_points_as_thousands_marks(self, name: str, values: np.ndarray) -> None:
        """Reject a column such as 500, 750, 1.000, 1.500, whose points probably mark thousands."""
        pattern = _BELOW_MILLION_WITH_THOUSANDS_POINTS
        if not _compute_regex_match_mask(
            pc.utf8_trim(self.cells.slice(0, MAX_SAMPLE_ROWS), PADDING), pattern
        ).all():
            return  # most columns end here, without a pass over all rows
        has_point = pc.match_substring(self.cells, ".").to_numpy()
        if has_point.all() or not has_point.any():
            return
        cells = pc.utf8_trim(self.cells, PADDING)
        if not _compute_regex_match_mask(cells, pattern).all():
            return
        # Either indication suffices, unless another column proves that the file has decimal points.
        keeps_trailing_zeros = _find_first_matching_index(cells, r"[.]\d\d0$") >= 0
        has_three_digit_integers = np.abs(values[~has_point]).max() >= 100
        if int(keeps_trailing_zeros) + int(has_three_digit_integers) > len(self.origin.decimal_marks):
            raise self._build_ambiguous_separator_error(name, int(has_point.argmax()), ".")

    def _normalize_number_format(self, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """`cells` with decimal points and without thousands separators."""
        cells = _replace_unicode_minus_and_spaces(cells)
        if _find_first_matching_index(cells, "(?i)^(true|false)$") >= 0:
            for pattern, replacement in (("(?i)^true$", "1"), ("(?i)^false$", "0")):
                cells = pc.replace_substring_regex(cells, pattern, replacement)
        matches = {
            mark: _compute_regex_match_mask(cells, pattern)
            for mark, pattern in _PATTERN_BY_DECIMAL_MARK.items()
        }
        if not (is_number := matches["."] | matches[","]).all():
            raise self._build_invalid_cell_error(name, int(is_number.argmin()))
        marks = [mark for mark in matches if matches[mark].all()]
        if not marks:
            point, comma = (self._format_cell_with_location(int(matches[mark].argmin())) for mark in ",.")
            raise Error(f"{name!r} mixes decimal points and commas: {point} and {comma}. Use one of them.")
        if len(marks) == 1 or (index := _find_first_matching_index(cells, "[.,]")) < 0:
            return _normalize_number_separators(cells, marks[0])
        separator, other_separator = ".," if "." in cells[index].as_py() else ",."
        mark = self.origin.infer_decimal_mark(separator)
        if mark is None or _find_first_matching_index(cells, f"[{other_separator}]") >= 0:
            raise self._build_ambiguous_separator_error(name, index, separator)
        return _normalize_number_separators(cells, mark)

    def _format_cell_with_location(self, index: int) -> str:
        return (
            f"{reprlib.repr(self.cells[index].as_py())} in {self.origin.format_row(self.row_numbers[index])}"
        )

    def _build_ambiguous_separator_error(self, name: str, index: int, separator: str) -> Error:
        return Error(
            f"{name!r} has {self._format_cell_with_location(index)}, "
            f"where {separator!r} could mark decimals or thousands. "
            "Save the column with no thousands separator, or with a fourth decimal."
        )

    def _build_invalid_cell_error(self, name: str, index: int) -> Error:
        cell, location = (
            self.cells[index].as_py().strip(PADDING),
            self.origin.format_row(self.row_numbers[index]),
        )
        if cell == UNCACHED_FORMULA:
            return Error(
                f"{name!r} has a formula with no stored result in {location}. "
                "Open the workbook in a spreadsheet program, recalculate it and save it."
            )
        if MISSING_VALUE.fullmatch(cell):
            spreadsheet_error = f" ({cell})" if cell.startswith("#") else ""
            return Error(
                f"{name!r} has a missing value in {location}{spreadsheet_error}. {MISSING_VALUE_HINT}"
            )
        hint = ", or put units in brackets" if index == 0 else ""
        return Error(
            f"{name!r} has {self._format_cell_with_location(index)}, which is not a finite number. "
            f"Write the number alone, as in -12.5{hint}."
        )


def normalize_numbers_and_nullify_text(cells: pa.ChunkedArray, origin: TableOrigin) -> pa.ChunkedArray:
    """`cells` in a form that casts to float64, with null for each cell that is not a number."""
    mark = "," if origin.decimal_marks == {","} or not origin.infer_decimal_mark(".") else "."
    if mark == "." and _try_cast_to_numpy(cells, pa.float64()) is not None:
        return cells
    cells = _replace_unicode_minus_and_spaces(pc.utf8_trim(cells, PADDING))
    matches = {
        mark: _compute_regex_match_mask(cells, pattern) for mark, pattern in _PATTERN_BY_DECIMAL_MARK.items()
    }
    mark = max(matches, key=lambda candidate: (matches[candidate].sum(), candidate == mark))
    return pc.if_else(matches[mark], _normalize_number_separators(cells, mark), None)


def _replace_unicode_minus_and_spaces(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if _find_first_matching_index(cells, "[^ -~]") >= 0:
        for pattern, replacement in (("−", "-"), (r"\pZ", " ")):
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _normalize_number_separators(cells: pa.ChunkedArray, decimal_mark: str) -> pa.ChunkedArray:
    cells = pc.replace_substring_regex(cells, "[, '’]" if decimal_mark == "." else "[. '’]", "")
    return pc.replace_substring(cells, ",", ".")


def _compute_regex_match_mask(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy()


def _find_first_matching_index(cells: pa.ChunkedArray, pattern: str) -> int:
    """The index of the first cell that matches `pattern`, or -1."""
    matches = _compute_regex_match_mask(cells, pattern)
    return int(matches.argmax()) if matches.any() else -1


def _try_cast_to_numpy(cells: pa.ChunkedArray, data_type: pa.DataType) -> np.ndarray | None:
    try:
        return cells.cast(data_type).to_numpy()
    except pa.ArrowInvalid:
        return None
