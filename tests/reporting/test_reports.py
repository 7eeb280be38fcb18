"""Reports in a real browser and a real LaTeX, and the displays of a notebook."""

import shutil
import subprocess

import numpy as np
import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import sync_playwright

import symdescent as sd
from symdescent.reporting.html_document import convert_latex_to_mathml

MARKUP_NAME = r"</script><b id='x'>5% & $y_1$ #{\input{z} &#x3C; é"
BROWSER_FLAGS = """disable-gpu disable-quic no-first-run disable-sync
disable-background-networking disable-component-update"""
X = np.linspace(0, 4, 9)
Y = 2 * X + np.cos(3 * X)


def run_gradient_descent(rate=0.1):
    return sd.minimize("x^2 + 8*y^2", [4, 1], method=sd.GD(rate), max_iter=20, tol=0)


def fit_with_markup_names():
    return sd.fit(f"y = a*`{MARKUP_NAME}` + `{MARKUP_NAME}!`", {MARKUP_NAME: X, "y": Y})


def minimize_huber_cost():
    cost = "mean(where(abs(y - a*x) < 1, (y - a*x)^2/2, abs(y - a*x) - 1/2)) + lambda*a^2"
    return sd.minimize(
        cost, {"a": 0}, data={"x": X, "y": Y, "lambda": 0.5}, method="adam", batch_size=3, epochs=2
    )


def solve_square_root():
    return sd.root("x^2 - 2", [3])


def parse_notebook_html(result):
    return BeautifulSoup(result._repr_html_(), "html.parser")


def get_table_cells(table):
    return [[cell.text for cell in row("td")] for row in table.tbody("tr")]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=[f"--{flag}" for flag in BROWSER_FLAGS.split()]
        )


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a result's report with no network. The page must make no request and log nothing."""
    page, unexpected_events, path = browser.new_page(offline=True), [], tmp_path / "run.html"
    page.on("console", lambda message: unexpected_events.append(message.text))
    page.on("pageerror", lambda error: unexpected_events.append(error))
    page.on(
        "request",
        lambda request: request.url.startswith((path.as_uri(), "data:")) or unexpected_events.append(request),
    )

    def load_page(result):
        page.goto(result.report(path).as_uri())
        return page

    yield load_page
    page.close()
    assert unexpected_events == []


def test_the_slider_steps_through_the_iterates_on_the_plot(open_report):
    page, marker_positions = open_report(run_gradient_descent()), []
    for k in range(4):
        page.locator("input").fill(str(k))
        readout = list(map(float, page.locator("figure td").all_inner_texts()))
        np.testing.assert_allclose([readout[0], *readout[3:]], [k, 4 * 0.8**k, (-0.6) ** k])
        box = page.locator(".trail circle").first.bounding_box()
        marker_positions.append([box["x"], -box["y"]])
    # The axes have one scale, so each move on the screen is the same multiple of the step.
    k = np.arange(4)
    scales = np.diff(marker_positions, axis=0) / np.diff(np.column_stack([4 * 0.8**k, (-0.6) ** k]), axis=0)
    assert scales.min() > 20 and np.ptp(scales) < 0.02 * scales.min()
    page.locator("input").fill("19")
    page.get_by_text("Play").click()
    page.locator("figure td").first.get_by_text("20", exact=True).wait_for()


def test_the_browser_typesets_the_mathematics(open_report):
    page = open_report(run_gradient_descent())
    numerator, denominator = (
        page.locator("mfrac").first.locator("> *").nth(side).bounding_box() for side in (0, 1)
    )
    assert numerator["y"] + numerator["height"] <= denominator["y"]
    assert page.locator("h2").all_inner_texts() == [
        "Cost",
        "The run",
        "Result",
        "Derivation",
        "Update rule: GD",
        "Iterates",
    ]


def test_user_text_is_escaped_in_the_page(open_report):
    page = open_report(fit_with_markup_names())
    assert page.locator("b, #x").count() == 0 and page.locator("script").count() == 1
    assert "</script><bid='x'>5%&$y_1$#{" in "".join(page.locator("math").first.text_content().split())
    page.locator("input").fill("0")
    assert page.locator(".trail polyline").first.get_attribute("points").count(",") > 100


@pytest.mark.parametrize("run", [minimize_huber_cost, solve_square_root, lambda: run_gradient_descent(1e200)])
def test_reports_contain_no_unconverted_latex(run, open_report):
    page = open_report(run())
    page.locator("input").fill("1")
    assert page.locator("figure td").first.inner_text() == "1"
    assert page.locator("math").count() > 5 and "\\" not in page.locator("body").inner_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize(
    "run", [fit_with_markup_names, minimize_huber_cost, solve_square_root, lambda: run_gradient_descent(1.0)]
)
def test_a_tex_report_compiles_with_its_plots(run, tmp_path):
    run().report(tmp_path / "a 5%.tex").rename(tmp_path / "run.tex")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "run.tex"]
    latex = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="latin-1")
    assert latex.returncode == 0, latex.stdout
    assert "-plots.pdf>" in latex.stdout.replace("\n", "")


def test_a_tex_report_replaces_only_its_own_plots(tmp_path):
    (tmp_path / "run-plots.pdf").write_bytes(b"mine")
    for _ in range(2):
        run_gradient_descent().report(tmp_path / "run.tex")
    assert (tmp_path / "run-plots.pdf").read_bytes() == b"mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run-plots-2.pdf", "run-plots.pdf", "run.tex"]
    assert "{run-plots-2.pdf}" in (tmp_path / "run.tex").read_text(encoding="utf-8")


def test_the_same_run_writes_the_same_page(tmp_path):
    first, second = (
        solve_square_root().report(tmp_path / name).read_bytes() for name in ("a.html", "b.html")
    )
    assert first == second


@pytest.mark.parametrize(
    ("name", "message"), [("run.pdf", ".html or .tex"), ("absent/run.html", "Cannot write")]
)
def test_invalid_report_path_raises(name, message, tmp_path):
    with pytest.raises(sd.Error, match=message):
        solve_square_root().report(tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_mathml_keeps_text_that_looks_like_markup():
    tree = BeautifulSoup(convert_latex_to_mathml(r"\text{<b>} < \theta"), "html.parser")
    assert tree.text == "<b><θ" and not tree.b


def test_a_result_shows_its_values_rule_and_iterates():
    page = parse_notebook_html(sd.minimize("(a - b)^2 + 1", {"a": 0}, fixed={"b": 2}, method=sd.GD(0.5)))
    assert get_table_cells(page.table) == [["a", "2", ""], ["b", "2", "fixed"], ["cost\xa0J", "1", ""]]
    assert "θ←θ−αg" in page.text
    assert get_table_cells(page("table")[-1])[0] == ["0", "5", "4", "0"]


def test_only_failures_are_highlighted():
    assert (
        "NOT CONVERGED" in parse_notebook_html(run_gradient_descent(1.0)).select_one(".verdict.failure").text
    )
    assert parse_notebook_html(run_gradient_descent()).select(".verdict.neutral") and parse_notebook_html(
        solve_square_root()
    ).select(".verdict.success")
    comparison = sd.compare("x^2 + 8*y^2", {"<b>": sd.GD(0.1), "divergent": sd.GD(1)}, [4, 1])
    assert [row.td.text for row in parse_notebook_html(comparison).select("tr.failure")] == ["divergent"]
    assert get_table_cells(parse_notebook_html(comparison).table)[0][0] == "<b>"


def test_a_fit_shows_its_errors():
    page = parse_notebook_html(fit_with_markup_names())
    (slope, _), covariance = np.polyfit(X, Y, 1, cov=True)
    row = next(row for row in get_table_cells(page.table) if row[0] == "a")
    np.testing.assert_allclose([float(row[1]), float(row[2])], [slope, covariance[0, 0] ** 0.5], rtol=5e-3)
    assert not page("b") and not page("script")


def test_rule_shows_its_equations_and_only_its_options():
    page = parse_notebook_html(
        sd.Rule(["z = beta*z + g", "theta = theta - z"], {"z": 0}, "<i>mine", beta=0.5)
    )
    assert page.h2.text == "<i>mine" and page.math.text in ("z←βz+g", "z←g+βz")
    assert get_table_cells(page.table) == [["β", "0.5", ""], ["z", "0", "at the start"]]
    assert "automatically" in get_table_cells(parse_notebook_html(sd.GD()).table)[0][1]


def test_path_and_groups_show_one_row_per_result():
    path = sd.path("(a - 1)^2 + t*a^2", over={"t": [0, 1, 3]})
    assert [row[-1] for row in get_table_cells(parse_notebook_html(path).table)] == ["1", "0.5", "0.25"]
    groups = sd.fit("y = a*x", {"x": X, "y": Y, "kind": [*["<p>"] * 5, *"qqqq"]}, by="kind")
    assert [(row[0], row[2]) for row in get_table_cells(parse_notebook_html(groups).table)] == [
        ("<p>", "5"),
        ("q", "4"),
    ]
