"""Each renderer shows the same document, and escapes its text."""

import io
import sys

import numpy as np
import pytest
import sympy as sp
from bs4 import BeautifulSoup

import symdescent as sd
from symdescent.printing import document
from symdescent.printing.text_document import render_text
from symdescent.reporting import html_document, latex_document

RENDERERS = [render_text, html_document.render_fragment, latex_document.render_fragment]
BLOCK_FACTORIES = {
    "text": lambda text: text,
    "paragraph": lambda text: document.Paragraph([text, document.make_expression_math(sp.Symbol("x"))]),
    "list": lambda text: document.InlineList(["a", text]),
    "headline": lambda text: document.StatusBanner(text, [], "failure"),
    "detail": lambda text: document.StatusBanner("a", [text], "success"),
    "legend": lambda text: document.Formulas([document.make_parameter_label_math("x")], text),
    "header": lambda text: document.Table([text], [["1"]], "r"),
    "cell": lambda text: document.Table(["a"], [[text]], "r"),
    "footnote": lambda text: document.Table([], [["1"]], "r", footnote=text),
    "section": lambda text: document.Section(text, ["a"]),
}


@pytest.mark.parametrize("name", BLOCK_FACTORIES)
def test_text_appears_escaped_in_each_format(name):
    text = r"<b>marker\input{f}"
    plain, html, latex = (render([BLOCK_FACTORIES[name](text)]) for render in RENDERERS)
    page = BeautifulSoup(html, "html.parser")
    assert text in plain
    assert text in page.text and not page.b
    assert "marker" in latex and r"\input" not in latex


def test_text_does_not_build_details():
    assert render_text(["a", document.Details("Iterates", lambda: pytest.fail("built"))]) == "a"


def test_text_table_aligns_wide_characters():
    table = document.Table(["name", "value"], [["温度", "1"], ["a", "22"]], "lr")
    assert render_text([table]).splitlines() == ["name  value", "温度      1", "a        22"]


def test_long_parameter_table_counts_omitted_entries():
    values = {"w": np.arange(45.0), "b": 2.0}
    table = document.ParameterValues(
        values, {"b"}, document.make_literal_math("cost", "J"), 0.5
    ).build_table()
    assert [row[1] for row in table.rows] == [*map(str, range(40)), "0.5"]
    assert "6 more" in table.footnote


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_printing_does_not_raise_on_a_legacy_encoding(encoding, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stream)
    cost = sd.Cost("(theta - 1)^2")
    result = sd.minimize(cost, verbose=True)
    comparison = sd.compare(cost, {"θ": "newton"})
    for value in result, [result], comparison, cost, cost.derivation(), cost.critical_points():
        position = stream.tell()
        print(value)
        stream.seek(position)
        assert r"\u03b8" in stream.read()


def test_latex_typesets_mathematical_symbols_in_text():
    assert latex_document.render_fragment(["∂r/∂θ"]).startswith(r"$\partial$r/$\partial$")
