"""The text, HTML and LaTeX output of each result type equals the stored file of the same name.

After an intended change of output, rewrite the files and review their diff:

    SYMDESCENT_UPDATE_SNAPSHOTS=1 pytest tests/reporting/snapshots
"""

import functools
import os
import re
import shlex
from pathlib import Path

import pytest

import symdescent as sd
from symdescent.cli import main

SNAPSHOT_DIRECTORY = Path(__file__).resolve().parent / "expected"
README_PATH = Path(__file__).resolve().parents[3] / "README.md"

QUADRATIC = "(a - 1)^2 + 5*(b - a)^2 + 1"
START = {"a": 0, "b": 1}
LINE = "y = a + b*x"
LIKELIHOOD = "sum(log(m) + y/m)"
RIDGE = "norm(X @ w - y)^2 + lambda*norm(w)^2"
TABLE = {"x": range(8), "y": [8.1, 3.9, 2.0, 1.1, 0.4, 0.3, 0.1, 0.1], "g": list("pqpqpqpq")}

# These runs take a fixed number of steps, with a learning rate that keeps each iterate exact in float64.
FIXED_LENGTH_RUNS = {
    "minimize_gd": functools.partial(sd.minimize, QUADRATIC, START, method=sd.GD(1 / 16), max_iter=3, tol=0),
    "root_max_iter": functools.partial(sd.root, "x^2 = 2", {"x": 1}, max_iter=1),
}
CONVERGED_RUNS = {
    "minimize": functools.partial(sd.minimize, QUADRATIC, START),
    "root": functools.partial(sd.root, "x^2 = 2", {"x": 1}),
    "fit": functools.partial(sd.fit, LINE, TABLE),
    "mle": functools.partial(sd.mle, LIKELIHOOD, TABLE, start={"m": 1}),
}
RUNS = FIXED_LENGTH_RUNS | CONVERGED_RUNS
OTHER_RESULTS = {
    "groups": lambda: sd.fit(LINE, TABLE, by="g"),
    "path": lambda: sd.path("(a - 1)^2 + 1 + lambda*a^2", over={"lambda": [3, 1]}),
    "compare": lambda: sd.compare(QUADRATIC, "gd", START, lr=[1 / 16, 1 / 2], max_iter=3, tol=0),
    "convexity": lambda: sd.Cost(RIDGE, wrt="w").convexity(),
    "critical_points": lambda: sd.Cost("x^3 - 3*x").critical_points(seconds=600),
    "normal_equation": lambda: sd.Cost(RIDGE, wrt="w").critical_points(seconds=600),
}
DERIVATIONS = {
    "ridge_gradient": (RIDGE, "w", "gradient"),
    "logistic_hessian": ("sum(log(1 + exp(X @ w)) - y*(X @ w))", "w", "hessian"),
    "rosenbrock_hessian": ("(1 - a)^2 + 100*(b - a^2)^2", "a, b", "hessian"),
    "lasso_gradient": ("mean((X @ w - y)^2) + lambda*norm(w, 1)", "w", "gradient"),
}
GD_COMMAND = f"minimize '{QUADRATIC}' --start a=0,b=1 --method gd --lr 0.0625 --max-iter 3 --tol 0"
COMMANDS = {
    "cli_derive.txt": "derive 'x^3 - 3*x' --taylor 2 --at x=1 --critical-points",
    "cli_derive.tex": f"derive '{RIDGE}' --wrt w --latex",
    "cli_derive.json": "derive 'x^3 - 3*x' --json",
    "cli_minimize.txt": f"{GD_COMMAND} --verbose",
    "cli_minimize.tex": f"{GD_COMMAND} --latex",
    "cli_minimize.json": f"{GD_COMMAND} --json",
    "cli_root.txt": "root 'x^2 = 2' --start x=1 --max-iter 1",
    "cli_fit.txt": f"fit '{LINE}' table.csv",
    "cli_fit.tex": f"fit '{LINE}' table.csv --latex",
    "cli_groups.txt": f"fit '{LINE}' table.csv --by g",
    "cli_mle.txt": f"mle '{LIKELIHOOD}' table.csv --start m=1",
    "cli_syntax_error.txt": "minimize '(a - 1^2'",
}


def mask_roundoff(output):
    """Write numbers below 1e-10 as 0, and round those of more than 12 decimals to 10 digits."""
    output = re.sub(r"(-|\$-\$)?\d(\.\d+)?e-(\{\})?(1[1-9]|[2-9]\d)\b", "0", output)
    return re.sub(r"\d+\.\d{13,}", lambda match: f"{float(match[0]):.10g}", output)


def mask_step_count(output):
    return re.sub(r"after \d+ steps?", "after N steps", output)


def mask_convergence(output):
    """Keep only iterate 0: round-off, and so the processor, decides at which step a run converges."""
    output = re.sub(r'max="\d+" value="\d+"', 'max="N" value="N"', mask_step_count(output))
    output = re.sub(r'<tr><td class="r">[1-9]\d*</td>.*?</tr>', "", output)
    output = re.sub(r"(?m)^[1-9]\d* & .*\n", "", output)
    # The column widths of the text table depend on the rows that are removed.
    return re.sub(
        r"(?m)^Iterates\n(.+\n.+\n)(.+\n)*", lambda match: "Iterates\n" + re.sub(" +", " ", match[1]), output
    )


def mask_assets(page, *, keep_static=False):
    """Remove the plot, which depends on fonts, and the styles and script, which all pages share."""
    page = re.sub(r"(?s)<figure data-run='.*?</svg>(?=<div)", "<figure>[plot]", page)
    return page if keep_static else re.sub(r"(?s)<(style|script)>.*?</\1>", r"[\1]", page)


def assert_matches_snapshot(file_name, output):
    if file_name.endswith(".html"):  # one element a line gives a readable diff
        output = re.sub(r"(</(?:div|tr|p|h2|summary)>)(?!\n)", r"\1\n", output)
    output = mask_roundoff(output).rstrip("\n") + "\n"
    path = SNAPSHOT_DIRECTORY / file_name
    if os.environ.get("SYMDESCENT_UPDATE_SNAPSHOTS") == "1":
        path.write_text(output, newline="\n")
    assert output == path.read_text()


@pytest.mark.parametrize("name", RUNS)
def test_run_output(name, tmp_path, capsys):
    result = RUNS[name](verbose=True)
    outputs = {
        "_verbose.txt": capsys.readouterr().out,
        ".txt": str(result),
        ".html": mask_assets(result._repr_html_()),
    }
    if name not in ("minimize", "root_max_iter"):  # a report is slow to plot, so each result type gets one
        page = result.report(tmp_path / "report.html").read_text()
        outputs["_report.html"] = mask_assets(page, keep_static=name == "minimize_gd")
        outputs["_report.tex"] = result.report(tmp_path / "report.tex").read_text()
    for suffix, output in outputs.items():
        assert_matches_snapshot(name + suffix, mask_convergence(output) if name in CONVERGED_RUNS else output)


@pytest.mark.parametrize("name", OTHER_RESULTS)
def test_result_output(name):
    result = OTHER_RESULTS[name]()
    assert_matches_snapshot(f"{name}.txt", str(result))
    assert_matches_snapshot(f"{name}.html", mask_assets(result._repr_html_()))


@pytest.mark.parametrize("name", DERIVATIONS)
def test_derivation_output(name):
    formula, parameters, derivative = DERIVATIONS[name]
    derivation = sd.Cost(formula, wrt=parameters).derivation(derivative)
    assert_matches_snapshot(f"{name}.txt", str(derivation))
    assert_matches_snapshot(f"{name}.tex", derivation.latex())
    assert_matches_snapshot(f"{name}_notebook.tex", derivation._repr_latex_())


@pytest.mark.parametrize("file_name", COMMANDS)
def test_command_output(file_name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [TABLE, *zip(*TABLE.values(), strict=True)]
    Path("table.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    exit_code = main(shlex.split(COMMANDS[file_name]))
    captured = capsys.readouterr()
    assert exit_code == {"cli_root.txt": 1, "cli_syntax_error.txt": 2}.get(file_name, 0)
    assert_matches_snapshot(file_name, captured.err if exit_code == 2 else captured.out)


def test_readme_shows_actual_output(capsys):
    code, expected = re.search(
        r"(?s)```python\n(.*?)```\s*```text\n(.*?)```", README_PATH.read_text()
    ).groups()
    exec(code, {})
    assert mask_step_count(capsys.readouterr().out) == mask_step_count(expected)
