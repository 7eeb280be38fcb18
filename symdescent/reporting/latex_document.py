"""Renders a document as LaTeX that pdflatex compiles with its standard packages."""

import re
from collections.abc import Sequence

from symdescent.printing import document
from symdescent.printing.document import Block, Document, Inline, Table
from symdescent.printing.latex import format_latex_name, wrap_latex_with_indent

_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2.4cm]{geometry}
\usepackage{amsmath,amssymb,booktabs,color,graphicx}
\setlength{\parindent}{0pt}
\setlength{\parskip}{0.6em}
\allowdisplaybreaks
\begin{document}"""
_FAILURE_COLOR = r"\color[rgb]{0.7,0.15,0.12}"
_SPECIAL_CHARACTER_PATTERN = re.compile(r"[^A-Za-z0-9 .,;:!?()'=+/]")
_SYMBOL_COMMANDS = {
    "∇": r"\nabla", "‖": r"\|", "|": "|", "≥": r"\geq", "≤": r"\leq", "±": r"\pm", "∞": r"\infty",
    "…": r"\dots", "∂": r"\partial", "−": "-", "×": r"\times", "·": r"\cdot", "⊙": r"\odot", "ᵀ": "{}^{T}",
    "←": r"\leftarrow", "≠": r"\neq", "≈": r"\approx", "√": r"\surd",
}  # fmt: skip


def render_page(title: str, blocks: Document) -> str:
    """A complete document. It compiles even if the image file of a figure is missing."""
    heading = rf"{{\LARGE\bfseries {_escape_text(title)}\par}}"
    return "\n\n".join([_PREAMBLE, heading, render_fragment(blocks), "\\end{document}\n"])


def render_fragment(blocks: Document) -> str:
    return "\n\n".join(filter(None, map(_render_block, blocks)))


def _render_block(block: Block) -> str:
    match block:
        case str():
            return _escape_text(block)
        case document.Paragraph(parts):
            return "".join(map(_render_inline, parts))
        case document.InlineList(items):
            return _escape_text(",  ".join(items))
        case document.Statement(_, formula):
            return rf"\[ {formula.format_latex(False)} \]" if formula else ""
        case document.StatusBanner(headline, details, severity):
            color = _FAILURE_COLOR if severity == "failure" else ""
            return rf"{{{color}\large\bfseries {_escape_text(headline)}}}" + "\n\n" + render_fragment(details)
        case document.Formulas(formulas, legend):
            rows = " \\\\\n".join(
                f"& {line} &"
                for formula in formulas
                for line in wrap_latex_with_indent(formula.format_latex(False))
            )
            return _append_escaped_paragraph(f"\\begin{{flalign*}}\n{rows}\n\\end{{flalign*}}", legend)
        case Table():
            return _render_table(block)
        case document.ParameterValues():
            return _render_table(block.build_table())
        case document.Section(title, blocks):
            return rf"\section*{{{_escape_text(title)}}}" + "\n" + render_fragment(blocks)
        case document.Details(title, build_blocks):
            return render_fragment([document.Section(title, build_blocks())] if title else build_blocks())
        case document.Figure(_, name):
            return rf"\IfFileExists{{{name}}}{{\includegraphics[width=\linewidth]{{{name}}}}}{{}}"
        case derivation:
            return derivation.latex()


def _append_escaped_paragraph(latex: str, text: str) -> str:
    return f"{latex}\n\n{_escape_text(text)}" if text else latex


def _render_table(table: Table) -> str:
    lines = [rf"\begin{{tabular}}{{{table.column_alignments}}} \toprule"]
    if table.header:
        lines += [_render_table_row(table.header), r"\midrule"]
    lines += [*map(_render_table_row, table.rows), r"\bottomrule \end{tabular}"]
    return _append_escaped_paragraph("\n".join(lines), table.footnote)


def _render_table_row(cells: Sequence[Inline]) -> str:
    return " & ".join(map(_render_inline, cells)) + r" \\"


def _render_inline(inline: Inline) -> str:
    return _escape_text(inline) if isinstance(inline, str) else f"${inline.format_latex(False)}$"


def _escape_text(text: str) -> str:
    def escape_character(match: re.Match[str]) -> str:
        character = match[0]
        if character == "-":
            is_minus = text[match.end() :][:1].isdigit() and not text[: match.start()][-1:].isalpha()
            return "$-$" if is_minus else "-{}"
        if character.isspace():
            return " "
        return f"${_SYMBOL_COMMANDS.get(character) or format_latex_name(character)}$"

    return _SPECIAL_CHARACTER_PATTERN.sub(escape_character, text)
