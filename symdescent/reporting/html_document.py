"""Renders a document as HTML. Formulas are MathML, which needs no script and no network."""

import html
import itertools
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element

from symdescent.printing import document
from symdescent.printing.document import Block, Document, Inline, Table
from symdescent.printing.latex import add_thin_space_before_function_names, wrap_latex_with_indent

_FORMULA_LINE_WIDTH = 70  # in glyphs
_CHARACTER_REFERENCE_PATTERN = re.compile(r"&#x([0-9A-Fa-f]+);")
_BIG_OPERATOR_PATTERN = re.compile(r"\\(sum|prod)(?=_)")
_OPERATORS_BEFORE_UNARY_MINUS = tuple("=←([,<>≤≥")
_BOLD_DIGITS = {ord("0") + digit: ord("\N{MATHEMATICAL BOLD DIGIT ZERO}") + digit for digit in range(10)}
_ONES_AFTER_DIGIT_PATTERN = re.compile(r"(?<=\d) (?=\\mathbf\{1\})")


def render_fragment(blocks: Document) -> str:
    """HTML for a notebook, status first. The classes stop MathJax from parsing a user's dollar signs."""
    classes = "symdescent tex2jax_ignore mathjax_ignore"
    ordered = sorted(blocks, key=lambda block: not isinstance(block, document.StatusBanner))
    return f'<div class="{classes}"><style>{_read_asset("style.css")}</style>{_render_blocks(ordered)}</div>'


def render_page(title: str, blocks: Document) -> str:
    template = Template(_read_asset("report.html"))
    return template.substitute(title=html.escape(title), body=render_fragment(blocks))


def render_table(table: Table) -> str:
    def render_row(tag: str, cells: Sequence[Inline], has_failed: bool = False) -> str:
        content = "".join(
            f'<{tag} class="{alignment}">{_render_inline(cell)}</{tag}>'
            for cell, alignment in zip(cells, table.column_alignments, strict=True)
        )
        return f'<tr class="failure">{content}</tr>' if has_failed else f"<tr>{content}</tr>"

    head = f"<thead>{render_row('th', table.header)}</thead>" if table.header else ""
    body = "".join(
        render_row("td", cells, index in table.failed_row_indices) for index, cells in enumerate(table.rows)
    )
    footnote = _render_block(table.footnote)
    return f'<div class="wide"><table>{head}<tbody>{body}</tbody></table></div>{footnote}'


def convert_latex_to_mathml(latex: str) -> str:
    latex = _ONES_AFTER_DIGIT_PATTERN.sub(r" \\cdot ", latex)
    # latex2mathml's serializer would turn an escaped < back into markup, so ElementTree serializes.
    tree = convert_to_element(
        _BIG_OPERATOR_PATTERN.sub(r"\g<0>\\limits", add_thin_space_before_function_names(latex))
    )
    tree.set("displaystyle", "true")
    for element in tree.iter():
        if element.text:
            element.text = _CHARACTER_REFERENCE_PATTERN.sub(
                lambda match: chr(int(match[1], 16)), element.text
            )
            if element.tag == "mn" and element.get("mathvariant") == "bold":  # browsers ignore that attribute
                element.text = element.text.translate(_BOLD_DIGITS)
                del element.attrib["mathvariant"]
    for row in tree.iter("mrow"):
        _fix_unary_minus_and_fence_stretch(row)
    return ElementTree.tostring(tree, "unicode", short_empty_elements=False)


def _fix_unary_minus_and_fence_stretch(row: ElementTree.Element) -> None:
    """Mark each unary minus as a prefix, and stretch brackets only around tall content."""
    for previous, element in itertools.pairwise(row):
        is_unary = previous.text in _OPERATORS_BEFORE_UNARY_MINUS or previous.get("form") == "prefix"
        if element.text == "−" and is_unary:
            element.set("form", "prefix")
    if not any(element.tag in ("mfrac", "mtable") or element.text in ("∑", "∏") for element in row.iter()):
        for element in row:
            if element.get("fence") == "true":
                element.set("stretchy", "false")


def _read_asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text("utf-8")


def _render_blocks(blocks: Document) -> str:
    return "\n".join(filter(None, map(_render_block, blocks)))


def _render_block(block: Block) -> str:
    match block:
        case str():
            return f"<p>{html.escape(block)}</p>" if block else ""
        case document.Paragraph(parts):
            return f"<p>{''.join(map(_render_inline, parts))}</p>"
        case document.InlineList(items):
            return _render_block(",  ".join(items))
        case document.Statement(_, formula):
            return _render_block(document.Formulas([formula])) if formula else ""
        case document.StatusBanner(headline, details, severity):
            content = f"<strong>{html.escape(headline)}</strong>{_render_blocks(details)}"
            return f'<div class="verdict {severity}">{content}</div>'
        case document.Formulas(formulas, legend):
            rows = (
                (line, "")
                for formula in formulas
                for line in wrap_latex_with_indent(formula.format_latex(True), _FORMULA_LINE_WIDTH)
            )
            return "\n".join(filter(None, [_render_formula_rows(rows), _render_block(legend)]))
        case Table():
            return render_table(block)
        case document.ParameterValues():
            return render_table(block.build_table())
        case document.Section(title, blocks):
            return f"<section><h2>{html.escape(title)}</h2>{_render_blocks(blocks)}</section>"
        case document.Details(title, build_blocks):
            content = _render_blocks(build_blocks())
            return (
                f"<details><summary>{html.escape(title)}</summary>{content}</details>" if title else content
            )
        case document.Figure(render_html):
            return render_html()
        case derivation:
            return _render_formula_rows(derivation.format_latex_rows_for_browser()) + _render_blocks(
                derivation.notes
            )


def _render_formula_rows(rows: Iterable[tuple[str, str]]) -> str:
    """Each row is a line of LaTeX and the rule that is printed beside it. A long rule has extra rows."""
    content = "".join(
        f"<div>{convert_latex_to_mathml(formula or '{}')}<span>{html.escape(rule)}</span></div>"
        for formula, rule in rows
    )
    return f'<div class="worked">{content}</div>'


def _render_inline(inline: Inline) -> str:
    return (
        html.escape(inline) if isinstance(inline, str) else convert_latex_to_mathml(inline.format_latex(True))
    )
