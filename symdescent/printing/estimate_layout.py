"""The documents of estimates with standard errors: one fit, or one fit per group."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from symdescent.printing import document, run_layout
from symdescent.printing.document import MAX_TABLE_ROW_COUNT, Block, Document, Inline, Statement, Table
from symdescent.solvers.core.result import SolverResult

_STRONG_CORRELATION_THRESHOLD = 0.9
_MAX_CORRELATION_COUNT = 4
_MAX_LISTED_NAME_COUNT = 12
_ERROR_DIGIT_COUNT = 3
_MIN_DIGIT_COUNT, _MAX_DIGIT_COUNT = 4, 12  # significant digits of an estimate
_COLUMN_GAP = 3


@dataclass(frozen=True, kw_only=True)
class EstimateSummary:
    """What an estimate adds to a solver run. Arrays are in the order of x."""

    statement: Statement
    columns: Sequence[str]
    row_count: int
    standard_errors: np.ndarray
    intervals: Mapping[str, tuple[float | np.ndarray, float | np.ndarray]]  # at 95%
    correlations: np.ndarray
    unidentified_labels: Sequence[str]
    bound_labels: Sequence[str]
    statistics: Sequence[str]  # such as "RSS = 0.25"
    missing_error_cause: str  # why there are no standard errors, or empty


@dataclass(frozen=True, kw_only=True)
class GroupsSummary:
    """Each array has one row per group."""

    statement: Statement
    by: str
    message: str
    labels: np.ndarray
    statuses: np.ndarray
    shapes: Mapping[str, tuple[int, ...]]
    x: np.ndarray
    standard_errors: np.ndarray
    row_counts: np.ndarray


def build_estimate_document(result: SolverResult, summary: EstimateSummary) -> Document:
    status = result.status if result.success else f"NO MINIMUM FOUND, {result.status}"
    entry_count = result.problem.size + sum(map(np.size, result.problem.fixed.values()))
    blocks: list[Block] = [
        summary.statement,
        f"Columns: {', '.join(summary.columns)} ({summary.row_count} rows)",
        run_layout.build_status_banner(result, f"{status}: {result.message}"),
        Table(
            ["parameter", "estimate", "std. error", "95% interval", ""],
            list(itertools.islice(_generate_parameter_rows(result, summary), MAX_TABLE_ROW_COUNT)),
            "lrrrl",
            footnote=document.format_omitted_rows_footnote(entry_count, "params"),
            column_gap=_COLUMN_GAP,
        ),
    ]
    if result.success:
        blocks += [
            document.InlineList(summary.statistics),
            *_generate_uncertainty_notes(result.problem.labels, summary),
        ]
    return blocks + run_layout.build_update_rule_and_iterate_blocks(result)


def build_grouped_fit_document(summary: GroupsSummary) -> Document:
    header: list[Inline] = [
        summary.by,
        *document.generate_parameter_entry_labels(summary.shapes, str),
        "rows",
        "status",
    ]
    rows = [
        [
            str(summary.labels[index]),
            *map(_format_with_standard_error, summary.x[index], summary.standard_errors[index], strict=True),
            str(summary.row_counts[index]),
            str(summary.statuses[index]),
        ]
        for index in range(min(len(summary.labels), MAX_TABLE_ROW_COUNT))
    ]
    return [
        Statement(f"{summary.statement.text}, by {summary.by}", summary.statement.formula),
        document.StatusBanner(summary.message, [], document.classify_status_severity(summary.statuses)),
        Table(
            header,
            rows,
            f"l{'r' * (len(header) - 2)}l",
            document.find_failure_status_indices(summary.statuses[: len(rows)]),
            document.format_omitted_rows_footnote(len(summary.labels), "to_frame()"),
            _COLUMN_GAP,
        ),
    ]


def _generate_parameter_rows(result: SolverResult, summary: EstimateSummary) -> Iterator[list[Inline]]:
    lower, upper = (
        np.concatenate([np.ravel(interval[side]) for interval in summary.intervals.values()])
        for side in (0, 1)
    )
    notes = dict.fromkeys(summary.unidentified_labels, "not identified")
    notes |= dict.fromkeys(summary.bound_labels, "on its bound")
    for index, label in enumerate(document.generate_parameter_entry_labels(result.problem.shapes, str)):
        error = summary.standard_errors[index]
        interval = "-"
        if error >= 0:
            interval = " to ".join(
                _format_to_error_precision(bound[index], error) for bound in (lower, upper)
            )
        note = notes.get(result.problem.labels[index], "")
        yield [
            label,
            _format_to_error_precision(result.x[index], error),
            _format_standard_error(error),
            interval,
            note,
        ]
    for name, array in result.problem.fixed.items():
        labels = document.generate_parameter_entry_labels({name: np.shape(array)}, str)
        for label, value in zip(labels, np.ravel(array), strict=True):
            yield [label, f"{value:.7g}", "-", "-", "fixed"]


def _generate_uncertainty_notes(labels: Sequence[str], summary: EstimateSummary) -> Iterator[str]:
    correlations = np.triu(np.nan_to_num(summary.correlations), 1)
    pairs = list(zip(*np.nonzero(abs(correlations) > _STRONG_CORRELATION_THRESHOLD), strict=True))
    if pairs:
        strongest = sorted(pairs, key=lambda pair: -abs(correlations[pair]))[:_MAX_CORRELATION_COUNT]
        listed = ", ".join(f"{labels[i]}~{labels[j]} {correlations[i, j]:+.4f}" for i, j in strongest)
        yield f"Strongest correlations: {listed}"
    if summary.unidentified_labels:
        names = ", ".join(summary.unidentified_labels[:_MAX_LISTED_NAME_COUNT])
        yield (
            f"Not identifiable from the data: {names}. Other values fit equally well. "
            "Fix a parameter, or simplify the model."
        )
    if summary.bound_labels:
        names = ", ".join(summary.bound_labels[:_MAX_LISTED_NAME_COUNT])
        yield f"On a bound: {names}. The other standard errors treat these as fixed."
    if summary.missing_error_cause:
        yield f"There are no standard errors, because {summary.missing_error_cause}."


def _format_with_standard_error(value: float, error: float) -> str:
    if not math.isfinite(value):
        return "-"
    return f"{_format_to_error_precision(value, error)} ± {_format_standard_error(error)}"


def _format_to_error_precision(value: float, error: float) -> str:
    """Round `value` at the last printed digit of its standard error."""
    if not (error > 0 and math.isfinite(value) and value):
        return f"{value:.7g}"
    digit_count = _MIN_DIGIT_COUNT
    if math.isfinite(error):
        digit_count = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + _ERROR_DIGIT_COUNT
    return f"{value:#.{min(max(digit_count, _MIN_DIGIT_COUNT), _MAX_DIGIT_COUNT)}g}".rstrip(".")


def _format_standard_error(error: float) -> str:
    return f"{error:#.{_ERROR_DIGIT_COUNT}g}".rstrip(".") if error >= 0 else "-"
