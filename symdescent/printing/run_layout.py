"""Document blocks that describe one solver run."""

import itertools
from collections.abc import Sequence

import numpy as np
import sympy as sp

from symdescent.printing import document
from symdescent.printing.document import (
    Block,
    Details,
    Formulas,
    Inline,
    Math,
    ParameterValues,
    Section,
    StatusBanner,
    Table,
    make_literal_math,
)
from symdescent.printing.unicode import format_unicode
from symdescent.solvers.core.result import SolverResult
lazy from symdescent.printing.latex import format_latex
lazy from symdescent.printing.update_rule_layout import build_update_rule
lazy from symdescent.solvers.root.newton_raphson import NewtonRaphson

MAX_ITERATE_COLUMN_COUNT = 4  # parameter columns that fit the width of a LaTeX page
_MAX_ITERATE_ROW_COUNT = 30
_LEADING_ROW_COUNT, _SAMPLED_ROW_COUNT = 10, 12  # of a longer history
_RESIDUAL_NORM_LABEL = make_literal_math("|F|", r"\| F \|")


def format_status_headline(result: SolverResult) -> str:
    """The status in one line. Only a failure is in capitals."""
    steps = f"{result.nit:,} {'step' if result.nit == 1 else 'steps'} of {result.method.name}"
    if document.is_failure_status(result.status):
        return f"NOT CONVERGED ({result.status}) after {steps}."
    return f"{result.status.capitalize()} after {steps}."


def build_status_banner(result: SolverResult, summary: str = "") -> StatusBanner:
    details = [result.message]
    if result.reason:
        details.append(f"{result.method.name} was chosen because {result.reason}.")
    severity = document.classify_status_severity([result.status])
    return StatusBanner(format_status_headline(result), details, severity, summary)


def build_summary_blocks(result: SolverResult) -> list[Block]:
    """The status, the parameters and the cost."""
    label = (
        _RESIDUAL_NORM_LABEL
        if _is_root_finding_result(result)
        else make_literal_math("cost", r"\text{cost } J")
    )
    values = ParameterValues(result.params, result.problem.fixed, label, result.fun)
    return [build_status_banner(result), values]


def build_update_rule_and_iterate_blocks(result: SolverResult) -> list[Block]:
    return [
        Details("Update rule", lambda: [build_update_rule(result.method, result.problem, result.options)]),
        Details("Iterates", lambda: [build_iterate_table(result)]),
    ]


def build_equation_sections(equations: Sequence[sp.Expr], jacobian: sp.MatrixBase | None) -> list[Section]:
    """The system F(x) = 0, and its Jacobian if there is one to show."""
    lines = [document.make_expression_math(sp.Eq(equation, 0, evaluate=False)) for equation in equations]
    sections = [Section("Equations", [Formulas(lines)])]
    if jacobian is not None:
        matrix = Math(
            lambda: "\n".join(f"[{', '.join(map(format_unicode, row))}]" for row in jacobian.tolist()),
            lambda browser: f"J = {format_latex(jacobian, browser=browser)}",
        )
        sections.append(Section("Jacobian", [Formulas([matrix])]))
    return sections


def build_iterate_table(result: SolverResult) -> Table:
    header = build_iterate_header(result)
    rows = [format_iterate_cells(result, row) for row in _sample_history_row_indices(len(result.history.k))]
    size = result.problem.size
    footnote = ""
    if len(rows) <= result.nit or size > MAX_ITERATE_COLUMN_COUNT:
        footnote = (
            f"Shown: {len(rows)} of {result.nit + 1:,} iterates, "
            f"{min(size, MAX_ITERATE_COLUMN_COUNT)} of {size:,} parameters. See history.to_frame()."
        )
    return Table(header, rows, "r" * len(header), footnote=footnote)


def build_iterate_header(result: SolverResult) -> list[Inline]:
    if _is_root_finding_result(result):
        measures = [_RESIDUAL_NORM_LABEL]
    else:
        measures = [make_literal_math("cost", "J"), make_literal_math("|gradient|", r"\| \nabla J \|")]
    labels = document.generate_parameter_entry_labels(result.problem.shapes)
    return [make_literal_math("k", "k"), *measures, *itertools.islice(labels, MAX_ITERATE_COLUMN_COUNT)]


def format_iterate_cells(result: SolverResult, row: int) -> list[str]:
    history = result.history
    cells = [str(history.k[row]), f"{history.fun[row]:.10g}"]
    if not _is_root_finding_result(result):
        gradient_norm = history.gradient_norm[row]
        cells.append("" if np.isnan(gradient_norm) else f"{gradient_norm:.3g}")
    return cells + [f"{value:.7g}" for value in history.x[row, :MAX_ITERATE_COLUMN_COUNT]]


def _sample_history_row_indices(row_count: int) -> list[int]:
    """The first rows, a geometrically spaced sample, and the last three."""
    if row_count <= _MAX_ITERATE_ROW_COUNT:
        return list(range(row_count))
    sample = np.geomspace(_LEADING_ROW_COUNT, row_count - 3, _SAMPLED_ROW_COUNT).astype(int).tolist()
    return sorted({*range(_LEADING_ROW_COUNT), *sample, row_count - 2, row_count - 1})


def _is_root_finding_result(result: SolverResult) -> bool:
    return isinstance(result.method, NewtonRaphson)
