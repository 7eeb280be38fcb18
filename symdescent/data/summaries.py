"""Recognizes summary rows by arithmetic, so that their label can be in any language or absent.

A summary row differs from the data by its label or follows a blank row, and its numbers equal the sum,
mean or standard deviation of the rows above, to the digits written.
"""

import functools
import math
from collections import Counter
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from symdescent.data import layout
from symdescent.data.cells import PADDING, TableOrigin, normalize_numbers_and_nullify_text

_MAX_SUMMARY_ROWS = 8  # at the end of a table: count, sum, mean, standard deviation, extremes and so on
_MAX_COMPARED_COLUMNS = 8  # more would add time but no certainty
_MAX_SIGNATURE_COLUMNS = 32  # labels are in the first columns of a wide table
_MIN_BLOCK_ROWS = 2  # a single row has nothing to summarize
_MIN_ROWS_FOR_SIGNIFICANT_SUM = 4  # on a regular grid, fewer rows add up to the next: 0, 1, 2, 3
_MAX_COINCIDENCE_PROBABILITY = 1e-3  # per table, of rejecting a data row that is not clearly separate
_RELATIVE_TOLERANCE = 1e-9  # covers the round-off error of another summation order


class _Candidate(NamedTuple):
    row_index: int
    is_clearly_separate: bool  # unlike, say, one more name in a column of names
    next_row_index: int | None  # of the next row with the same kind of label


class _Match(NamedTuple):
    is_exact: bool  # no rounding was needed
    is_significant_sum: bool
    coincidence_probability: float  # a rough estimate that a data row would match as closely


class _Statistics(NamedTuple):
    """Of one column in a block of rows."""

    row_count: int
    minimum: float
    maximum: float
    sum: float
    mean: float
    sample_deviation: float
    population_deviation: float


class _SummaryRowMatcher:
    """Compares rows with the statistics of blocks. A column is parsed only when a comparison reaches it."""

    def __init__(self, cells: pa.Table, numeric_columns: list[int], origin: TableOrigin) -> None:
        self.cells, self.origin = cells, origin
        self.column_indices = [index for index in numeric_columns if index < cells.num_columns][
            :_MAX_COMPARED_COLUMNS
        ]
        self.parse_column = functools.cache(self._parse_column)
        self.may_be_total = functools.cache(self._may_be_total_row)
        self.compute_statistics = functools.cache(self._compute_block_statistics)

    def match_row_to_block_statistics(self, row_index: int, block: range) -> _Match | None:
        """Compare a row with the rows in `block`. A total may have rates in half of its columns."""
        matches: list[_Match | None] = []
        non_sum_count = 0
        for column_index in self.column_indices:
            texts, values = self.parse_column(column_index, row_index >= layout.MAX_SAMPLE_ROWS)
            value, statistics = values[row_index], self.compute_statistics(column_index, block)
            # An empty cell or a constant column is no evidence either way.
            if not np.isfinite(value) or not statistics or statistics.minimum == statistics.maximum == value:
                continue
            number = Decimal(texts[row_index].as_py())
            if not self.origin.delimiter and value % 1:  # a sheet does not store trailing decimal zeros
                number = number.normalize()
            matches.append(match := _match_number_to_statistics(number, statistics))
            non_sum_count += not (match and match.is_significant_sum)
            if match is None and not self.may_be_total(row_index):
                return None
        successes = list(filter(None, matches))
        is_partial = len(successes) < len(matches)
        if not successes or (is_partial and 2 * non_sum_count > len(matches)):
            return None
        return _Match(
            not is_partial and all(match.is_exact for match in successes),
            non_sum_count < len(matches),
            math.prod(match.coincidence_probability for match in successes),
        )

    def _may_be_total_row(self, row_index: int) -> bool:
        """Whether half of a row's numbers exceed those of the first rows, without a pass over all rows."""
        exceeds_maximum = []
        for column_index in self.column_indices:
            _, values = self.parse_column(column_index, False)
            if row_index < len(values):
                value = values[row_index]
            else:
                cell = self.cells.column(column_index).slice(row_index, 1)
                value = normalize_numbers_and_nullify_text(cell, self.origin).cast(pa.float64()).to_numpy()[0]
            if np.isfinite(value):
                exceeds_maximum.append(not (values[:row_index] >= value).any())
        return 2 * sum(exceeds_maximum) >= len(exceeds_maximum)

    def _parse_column(self, column_index: int, is_complete: bool) -> tuple[pa.ChunkedArray, np.ndarray]:
        column = self.cells.column(column_index).slice(0, None if is_complete else layout.MAX_SAMPLE_ROWS)
        texts = normalize_numbers_and_nullify_text(column, self.origin)
        return texts, texts.cast(pa.float64()).to_numpy()

    def _compute_block_statistics(self, column_index: int, block: range) -> _Statistics | None:
        _, values = self.parse_column(column_index, block.stop > layout.MAX_SAMPLE_ROWS)
        values = values[block.start : block.stop]
        values = values[np.isfinite(values)]
        if (count := len(values)) < _MIN_BLOCK_ROWS:
            return None
        with np.errstate(all="ignore"):
            total, deviation = float(values.sum()), float(values.std())
        sample_deviation = deviation * math.sqrt(count / (count - 1))
        return _Statistics(
            count, float(values.min()), float(values.max()), total, total / count, sample_deviation, deviation
        )


def find_summary_row(
    cells: pa.Table, follows_blank: np.ndarray, numeric_columns: list[int], origin: TableOrigin
) -> int:
    """The index of the first summary row, or -1. Subtotals are searched for only in the first rows."""
    matcher, candidates = (
        _SummaryRowMatcher(cells, numeric_columns, origin),
        _find_rows_with_new_label_or_after_blank(cells, follows_blank),
    )
    candidate_indices = {candidate.row_index for candidate in candidates}
    for index, is_clearly_separate, next_index in candidates:
        block = range(index)
        is_trailing = index >= len(cells) - _MAX_SUMMARY_ROWS
        if match := matcher.match_row_to_block_statistics(index, block):
            probability = match.coincidence_probability * (1 if is_trailing else len(candidates))
            is_exact_last_row = match.is_exact and index == len(cells) - 1
            if is_clearly_separate or is_exact_last_row or probability < _MAX_COINCIDENCE_PROBABILITY:
                return index
            if next_index is not None and _summarizes_rows_since_last_subtotal(matcher, index, next_index):
                return index
        # The first of several summary rows may be a count or a minimum, or be too coarse to be convincing.
        later_index = index + 1
        while is_trailing and later_index in candidate_indices:
            if match := matcher.match_row_to_block_statistics(later_index, block):
                probability = match.coincidence_probability * _MAX_SUMMARY_ROWS
                if (is_clearly_separate and match.is_exact) or probability < _MAX_COINCIDENCE_PROBABILITY:
                    return index
            later_index += 1
    return -1


def _summarizes_rows_since_last_subtotal(
    matcher: _SummaryRowMatcher, first_index: int, next_index: int
) -> bool:
    """Whether a row summarizes the rows since the first subtotal, or a block as long as the first block."""
    starts = {first_index + 1, max(first_index + 1, next_index - first_index)}
    return any(
        matcher.match_row_to_block_statistics(next_index, range(start, next_index)) for start in starts
    )


def _find_rows_with_new_label_or_after_blank(cells: pa.Table, follows_blank: np.ndarray) -> list[_Candidate]:
    """The first and last rows that introduce a new kind of label or follow a blank row."""
    row_count, head_count = len(cells), min(len(cells), layout.MAX_SAMPLE_ROWS)
    tail_start = row_count - _MAX_SUMMARY_ROWS
    tail_indices = range(max(tail_start, head_count), row_count)
    columns = [
        column.slice(0, head_count).to_pylist() + column.slice(tail_indices.start).to_pylist()
        for column in cells.columns[:_MAX_SIGNATURE_COLUMNS]
    ]
    signatures = [
        layout.compute_row_pattern([cell.strip(PADDING) for cell in row])
        for row in zip(*columns, strict=True)
    ]
    signature_counts = Counter(signatures)
    seen_signatures: set[tuple[str, ...]] = set()
    candidates = []
    for position, (index, signature) in enumerate(
        zip([*range(head_count), *tail_indices], signatures, strict=True)
    ):
        has_new_label = signature not in seen_signatures
        follows_gap = follows_blank[index] and not follows_blank[index - 1]  # not just double spacing
        if index >= _MIN_BLOCK_ROWS and (has_new_label or follows_gap):
            has_unique_label = signature_counts[signature] == 1 and 2 * len(seen_signatures) <= position
            later_signatures = signatures[position + 1 : head_count]
            is_repeated = has_new_label and signature in later_signatures
            next_index = index + 1 + later_signatures.index(signature) if is_repeated else None
            candidates.append(
                _Candidate(index, index >= tail_start and (has_unique_label or follows_gap), next_index)
            )
        seen_signatures.add(signature)
    return candidates


def _match_number_to_statistics(number: Decimal, statistics: _Statistics) -> _Match | None:
    value = float(number)
    targets = statistics.sum, statistics.mean, statistics.sample_deviation, statistics.population_deviation
    error = min(abs(target - value) for target in targets)
    roundoff = _RELATIVE_TOLERANCE * max(-statistics.minimum, statistics.maximum)
    if not error <= _get_last_digit_unit(number) / 2 + roundoff:
        return None
    is_sum = abs(statistics.sum - value) <= roundoff
    if is_sum and statistics.row_count < _MIN_ROWS_FOR_SIGNIFICANT_SUM:
        return _Match(True, False, 1.0)
    spread = max(statistics.maximum, value) - min(statistics.minimum, value)
    probability = min(1.0, max(_get_last_digit_unit(number.normalize()), roundoff) / spread)
    return _Match(error <= roundoff, is_sum and value > statistics.maximum, probability)


def _get_last_digit_unit(number: Decimal) -> float:
    """The unit of the last digit of `number`."""
    return float(f"1e{number.as_tuple().exponent}")
