"""Reports: the document of a result or a comparison, with its derivation and plots, written to a file."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from symdescent.api.comparison import Comparison
from symdescent.api.result import Result
from symdescent.api.solver_arguments import FilePath, ParameterSelection
from symdescent.errors import Error
from symdescent.plotting import run_plots
from symdescent.plotting.drawing import canvas
from symdescent.printing import run_layout
from symdescent.printing.document import (
    Block,
    Details,
    Document,
    Figure,
    Inline,
    Section,
    Statement,
    StatusBanner,
    make_literal_math,
)
from symdescent.printing.update_rule_layout import build_update_rule
from symdescent.reporting import html_document, html_figure, latex_document

_MAX_SLIDER_STEP_COUNT = 300  # limits the size of the page
_PDF_CREATOR = "symdescent report"


def write_report(result: Result, path: FilePath, parameters: ParameterSelection | None) -> Path:
    _check_report_path(path)
    history = result.history
    rows = run_plots.subsample_indices_densest_first(len(history.k), _MAX_SLIDER_STEP_COUNT)
    steps = [
        html_figure.SliderStep(int(history.k[row]), run_layout.format_iterate_cells(result, row))
        for row in rows
    ]
    return _write_page(
        path,
        result._report_title,
        functools.partial(_build_report_document, result),
        *run_plots.draw_report_figure(result, parameters),
        run_layout.build_iterate_header(result),
        steps,
    )


def write_comparison_report(
    comparison: Comparison, path: FilePath, parameters: ParameterSelection | None
) -> Path:
    _check_report_path(path)
    histories = [result.history for result in comparison.values()]
    iterations = np.unique(np.concatenate([history.k for history in histories]))
    steps = []
    for k in iterations[run_plots.subsample_indices_densest_first(len(iterations), _MAX_SLIDER_STEP_COUNT)]:
        costs = [history.fun[np.searchsorted(history.k, k, "right") - 1] for history in histories]
        steps.append(html_figure.SliderStep(int(k), [str(k), *(f"{cost:.6g}" for cost in costs)]))
    return _write_page(
        path,
        "Comparison",
        functools.partial(_build_comparison_document, comparison),
        *run_plots.draw_comparison_report_figure(comparison, parameters),
        [make_literal_math("k", "k"), *comparison],
        steps,
    )


def _check_report_path(path: FilePath) -> None:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm", ".tex"):
        raise Error(f"A report's path ends in .html or .tex, as in 'run.html'; not {path!r}.")


def _write_page(
    path: FilePath,
    title: str,
    build_document: Callable[[Figure], Document],
    figure: canvas.Figure,
    trajectories: Sequence[canvas.Trajectory],
    slider_header: Sequence[Inline],
    slider_steps: Sequence[html_figure.SliderStep],
) -> Path:
    target = Path(path).expanduser()

    def render_figure() -> str:
        return html_figure.render_interactive_figure(figure, trajectories, slider_header, slider_steps)

    try:
        if target.suffix.lower() == ".tex":
            figure_path = _choose_figure_pdf_path(target)
            blocks = build_document(Figure(render_figure, figure_path.name))
            target.write_text(latex_document.render_page(title, blocks), "utf-8")
            metadata = {"CreationDate": None, "Creator": _PDF_CREATOR}
            figure.savefig(figure_path, dpi=html_figure.RASTER_DPI, metadata=metadata)
        else:
            blocks = build_document(Figure(render_figure, ""))
            target.write_text(html_document.render_page(title, blocks), "utf-8")
    except OSError as error:
        raise Error(
            f"Cannot write the report {str(path)!r}: {error.strerror}. Choose another path."
        ) from None
    return target


def _build_report_document(result: Result, figure: Figure) -> Document:
    blocks = result._build_document()
    statement, *derivatives = result._build_problem_sections()
    rule = build_update_rule(result.method, result.problem, result.options)
    body: list[Block] = [
        block for block in blocks if not isinstance(block, StatusBanner | Statement | Details)
    ]
    return [
        *(block for block in blocks if isinstance(block, StatusBanner)),
        statement,
        Section("The run", [figure]),
        Section("Result", body),
        *derivatives,
        Section(f"Update rule: {result.method.name}", [rule]),
        Section("Iterates", [run_layout.build_iterate_table(result)]),
    ]


def _build_comparison_document(comparison: Comparison, figure: Figure) -> Document:
    statement, *derivatives = comparison[0]._build_problem_sections()
    run_sections = [
        Section(
            label,
            [
                *run_layout.build_summary_blocks(result),
                build_update_rule(result.method, result.problem, result.options),
            ],
        )
        for label, result in comparison.items()
    ]
    return [
        *comparison._build_document(),
        statement,
        Section("The runs", [figure]),
        *derivatives,
        *run_sections,
    ]


def _choose_figure_pdf_path(document_path: Path) -> Path:
    """A file name that TeX can read. It may overwrite only the plots of an earlier report."""
    stem = re.sub(r"[^A-Za-z0-9_-]", lambda match: f"-{ord(match[0]):x}-", document_path.stem)
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (document_path.with_name(f"{stem}-plots{suffix}.pdf") for suffix in suffixes)
    return next(path for path in paths if not path.exists() or _PDF_CREATOR.encode() in path.read_bytes())
