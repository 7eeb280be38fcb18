"""What `verbose=True` prints before a run: the derivative that the method uses, and its update rule."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import symdescent as sd
from symdescent.api import verbose
from symdescent.api.problem_builder import build_problem
from symdescent.printing.update_rule_layout import build_update_rule
from symdescent.solvers.core.problem import SolverOptions
from symdescent.solvers.driver import resolve_method

LINE = sd.Cost("mean((m*x + b - I)^2) + alpha*m^2", "m, b")
LASSO = sd.Cost("mean((m*x + b - I)^2) + alpha*abs(m)", "m, b")
DATA = {"x": np.arange(6.0), "I": np.arange(6.0) ** 2, "alpha": 0.1}
METHODS = ["gd", "momentum", "adam", "nadam", "newton", "lbfgs", "cg", "fista", "auto"]


def resolve_run(cost, method, **options):
    problem, options = (
        build_problem(cost, {"m": 0, "b": 0}, DATA, None, None, None, 0),
        SolverOptions(**options),
    )
    return resolve_method(problem, method, options).method, problem, options


@pytest.mark.parametrize(
    ("cost", "method", "options", "expected_lines"),
    [
        (LINE, "newton", {}, ["∂²J/∂m² =", "H ← ∇²J(θ)"]),
        (LINE, sd.SGD(0.1), {}, ["∇Jᵢ = [", "B = 1"]),
        (
            LINE,
            "adam",
            {"batch_size": 2},
            ["u\u0302 ← u/(1 − β₁^k)", "At the start, u = 0", "k counts the steps"],
        ),
        (LINE, "lbfgs", {}, ["(Id − ", "η comes from a line search"]),
        (LASSO, "auto", {}, ["soft(u, t) = sign(u) max(|u| − t, 0)", "zⱼ ← soft("]),
    ],
)
def test_verbose_output_shows_what_the_method_uses(cost, method, options, expected_lines, capsys):
    method, problem, options = resolve_run(cost, method, **options)
    verbose.print_derivation(cost, problem, method, options)
    verbose.print_update_rule(method, problem, options)
    output = re.sub(r"\s+", " ", capsys.readouterr().out)
    assert [line for line in expected_lines if line not in output] == []


@pytest.mark.parametrize("method", METHODS)
def test_rule_letters_differ_from_user_names(method, capsys):
    verbose.print_update_rule(*resolve_run(LINE, method))
    text, parameter_list_count = re.subn("the parameters m, b", "", capsys.readouterr().out)
    assert parameter_list_count or "θ is the parameter vector" in text
    assert not re.search(r"α|(?<![A-Za-z])[mbxI](?![A-Za-z])", text)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")
def test_rules_compile_as_latex(tmp_path):
    runs = [*(resolve_run(LINE, method) for method in [*METHODS, sd.SGD(0.1)]), resolve_run(LASSO, "auto")]
    lines = [f"${line.format_latex(False)}$" for run in runs for line in build_update_rule(*run).lines]
    preamble = r"\documentclass{article}\usepackage{amsmath}\begin{document}"
    (tmp_path / "page.tex").write_text("\n\n".join([preamble, *lines, r"\end{document}"]), encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "page.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="latin-1")
    assert run.returncode == 0, run.stdout[-1500:]
