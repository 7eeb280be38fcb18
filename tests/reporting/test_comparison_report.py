"""The report of a comparison, and notation that browsers need help with."""

import html
import json
import re

import pytest

import symdescent as sd
from symdescent.reporting.html_document import convert_latex_to_mathml, render_fragment


def test_comparison_report_has_every_run(tmp_path):
    methods = {"<slow>": sd.GD(0.1), "fast & exact": sd.GD(0.5)}
    comparison = sd.compare("x^2", methods, [1], max_iter=3)
    page = comparison.report(tmp_path / "runs.html").read_text("utf-8")
    run = json.loads(html.unescape(re.search("data-run='(.*?)'", page)[1]))
    costs = [float(cell) for _, cells in run["stops"] for cell in cells[1:]]
    assert costs == pytest.approx([1, 1, 0.64, 0, 0.64**2, 0, 0.64**3, 0])
    assert len(run["trails"]) == 4 and "<slow>" not in page
    assert re.findall("<h2>(.*?)</h2>", page)[-3:] == ["Derivation", "&lt;slow&gt;", "fast &amp; exact"]
    assert "runs-plots.pdf" in comparison.report(tmp_path / "runs.tex").read_text("utf-8")
    assert (tmp_path / "runs-plots.pdf").stat().st_size


def test_ones_vector_is_a_bold_character():
    assert re.sub("<.*?>", "", convert_latex_to_mathml(r"2 \mathbf{1}^{T} x + 1")) == "2·\U0001d7cfTx+1"


def test_wide_piecewise_keeps_its_brace():
    cost = sd.Cost("where(x > 1, exp(x^2 + 3*x)*sin(x + 2)*log(1 + x^2)*cos(5*x + 1) + x^5*tanh(x), x^2)")
    rows = [row for row, _ in cost.derivation().format_latex_rows_for_browser() if "otherwise" in row]
    assert rows and all(re.search(r"\\begin\{cases\}.*for.*otherwise.*\\end\{cases\}", row) for row in rows)
    nested = sd.Cost(f"where(x < 0, where(x < -1, tanh(2*x)*exp(-x^2)*(x - 1)^4, x), {cost.source_text})")
    assert render_fragment([nested.derivation()]).count(">{</mo>") > 2
    assert any(row.count(r"\\") > 1 for row in rows)
