"""The document model: a result lays itself out as blocks, which are rendered as text, HTML or LaTeX.

A `str` is always plain text, which each renderer escapes. Only `Math` carries markup.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import sympy as sp

from symdescent.printing.layout import DEFAULT_CONTEXT, PrintContext
from symdescent.printing.unicode import format_unicode, format_unicode_name
from symdescent.solvers.core.status import Status
lazy from symdescent.printing.derivations import Derivation
lazy from symdescent.printing.latex import format_latex

MAX_TABLE_ROW_COUNT = 40  # about one screen
_NON_FAILURE_STATUSES = (Status.CONVERGED, Status.FINISHED, Status.STOPPED)
_HAT_NAME_PATTERN = re.compile(r"\\mathrm\{(\w)hat\}")

type Severity = Literal["success", "neutral", "failure"]
type Inline = str | Math
type Block = (
    str | Paragraph | InlineList | Statement | StatusBanner | Formulas | Table | ParameterValues
    | Section | Details | Figure | Derivation
)  # fmt: skip
type Document = Sequence[Block]


@dataclass(frozen=True)
class Math:
    """A formula, formatted on demand. The argument of `format_latex` is True for a browser."""

    format_text: Callable[[], str]
    format_latex: Callable[[bool], str]


@dataclass(frozen=True)
class Paragraph:
    """Prose with inline formulas. A terminal wraps it."""

    parts: Sequence[Inline]


@dataclass(frozen=True)
class InlineList:
    items: Sequence[str]


@dataclass(frozen=True)
class Statement:
    """The problem that was solved: `text` as the user typed it, and `formula` for typeset output."""

    text: str
    formula: Math | None = None


@dataclass(frozen=True)
class StatusBanner:
    headline: str
    details: Sequence[str]
    severity: Severity
    summary: str = ""  # if given, a terminal prints this line in place of the headline and the details


@dataclass(frozen=True)
class Formulas:
    lines: Sequence[Math]
    legend: str = ""


@dataclass(frozen=True)
class Table:
    header: Sequence[Inline]
    rows: Sequence[Sequence[Inline]]
    column_alignments: str  # "l" or "r" for each column
    failed_row_indices: Sequence[int] = ()
    footnote: str = ""
    column_gap: int = 2  # spaces between columns in a terminal


@dataclass(frozen=True)
class ParameterValues:
    """A point and its cost. A terminal prints each array whole, and typeset output one row per entry."""

    values: Mapping[str, float | np.ndarray]
    fixed_names: Collection[str]
    cost_label: Math
    cost: float

    def build_table(self) -> Table:
        entries = (
            (label, value, name)
            for name, array in self.values.items()
            for label, value in zip(
                generate_parameter_entry_labels({name: np.shape(array)}), np.ravel(array), strict=True
            )
        )
        rows: list[list[Inline]] = [
            [label, f"{value:.10g}", "fixed" if name in self.fixed_names else ""]
            for _, (label, value, name) in zip(range(MAX_TABLE_ROW_COUNT), entries, strict=False)
        ]
        footnote = format_omitted_rows_footnote(sum(map(np.size, self.values.values())), "params")
        rows.append([self.cost_label, f"{self.cost:.10g}", ""])
        return Table(["", "value", ""], rows, "lrl", footnote=footnote)


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Document


@dataclass(frozen=True)
class Details:
    """Blocks that a terminal omits, and so never builds. HTML collapses them if there is a title."""

    title: str
    build_blocks: Callable[[], Document]


@dataclass(frozen=True)
class Figure:
    """A plot, as HTML markup or as an image file beside a LaTeX document. A terminal omits it."""

    render_html: Callable[[], str]
    file_name: str


def make_expression_math(expr: sp.Basic, implicit_ranges: Collection[sp.Tuple] = ()) -> Math:
    """Sums over `implicit_ranges` are printed without their limits."""
    return Math(
        lambda: format_unicode(expr, PrintContext(implicit_ranges)),
        lambda browser: format_latex(expr, PrintContext(implicit_ranges), browser=browser),
    )


def make_literal_math(text: str, latex: str) -> Math:
    """`latex` is not escaped, so it must never contain user input."""
    return Math(lambda: text, lambda browser: latex)


def make_assignment_math(step: sp.Eq, context: PrintContext = DEFAULT_CONTEXT) -> Math:
    """One line of an update rule. In LaTeX, a name such as mhat is m with a hat."""
    is_definition = step.rhs.is_Number or step.lhs.is_Function

    def format_assignment(browser: bool) -> str:
        operator = " = " if is_definition else r" \leftarrow "
        latex = operator.join(format_latex(side, context, browser) for side in step.args)
        return _HAT_NAME_PATTERN.sub(r"\\hat{\1}", latex)

    operator = " = " if is_definition else " ← "
    return Math(lambda: operator.join(format_unicode(side, context) for side in step.args), format_assignment)


def make_parameter_label_math(
    name: str, index: tuple[int, ...] = (), format_name: Callable[[str], str] = format_unicode_name
) -> Math:
    """A parameter, or one entry of it. `format_name` gives the name for a terminal."""
    subscript = f"[{', '.join(map(str, index))}]" if index else ""
    return Math(
        lambda: format_name(name) + subscript,
        lambda browser: format_latex(
            sp.IndexedBase(name)[index] if index else sp.Symbol(name), browser=browser
        ),
    )


def generate_parameter_entry_labels(
    shapes: Mapping[str, tuple[int, ...]], format_name: Callable[[str], str] = format_unicode_name
) -> Iterator[Math]:
    for name, shape in shapes.items():
        for index in np.ndindex(shape):
            yield make_parameter_label_math(name, index, format_name)


def format_omitted_rows_footnote(row_count: int, location: str) -> str:
    """The footnote of a table that shows at most `MAX_TABLE_ROW_COUNT` of `row_count` rows."""
    omitted_count = row_count - MAX_TABLE_ROW_COUNT
    return f"... and {omitted_count:,} more: see {location}." if omitted_count > 0 else ""


def is_failure_status(status: str) -> bool:
    return status not in _NON_FAILURE_STATUSES


def find_failure_status_indices(statuses: Iterable[str]) -> list[int]:
    return [index for index, status in enumerate(statuses) if is_failure_status(status)]


def classify_status_severity(statuses: Iterable[str]) -> Severity:
    distinct_statuses = set(statuses)
    if any(map(is_failure_status, distinct_statuses)):
        return "failure"
    return "success" if distinct_statuses == {Status.CONVERGED} else "neutral"
