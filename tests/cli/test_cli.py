"""The `symdescent` command, as a user at a shell meets it."""

import inspect
import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
import sympy as sp
from scipy.optimize import curve_fit

import symdescent as sd
from symdescent.cli import arguments, main
from symdescent.solvers.registry import METHOD_PATHS

ROOT = Path(__file__).resolve().parents[2]
PENALISED = 'minimize "norm(X @ w + b - y)^2 + lambda*{}" --wrt w,b'
TABLE = "--data stackloss.csv"
POWER_LAW = 'fit "foodexp = a*income^b" engel.csv'
PARABOLA = 'minimize "(3*t - 6)^2" --start t=0'


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs a line in this process, beside the examples' data. Returns the exit code and both streams."""
    shutil.copytree(ROOT / "examples" / "data", tmp_path, dirs_exist_ok=True)
    (tmp_path / "groups.csv").write_text("Time (s),y,kind\n1,2,p\n2,4.2,p\n3,5.8,p\n1,3,q_%&\n")
    monkeypatch.chdir(tmp_path)

    def run_line(line):
        try:
            code = main(shlex.split(line))
        except SystemExit as system_exit:
            code = system_exit.code
        return code, *capsys.readouterr()

    return run_line


@pytest.fixture
def run_json(run_command):
    """The JSON that a line prints, read strictly."""

    def parse_output(line, code=0):
        exit_code, out, err = run_command(f"{line} --json")
        assert exit_code == code, err
        return json.loads(out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))

    return parse_output


def load_stackloss():
    table = np.loadtxt("stackloss.csv", delimiter=",", skiprows=1)
    return table[:, 1:], table[:, 0]


@pytest.mark.parametrize(
    ("command", "example"), [(name, line) for name, lines in arguments.EXAMPLES.items() for line in lines]
)
def test_the_examples_in_the_help_work(run_command, command, example):
    assert example in run_command(f"{command} --help")[1]
    code, out, err = run_command(f"{command} {example}".replace("\\\n", ""))
    assert code == 0 and out, err


@pytest.mark.parametrize("command", ["minimize", "root", "fit", "mle"])
def test_every_keyword_has_an_option(run_command, command):
    parameters = inspect.signature(getattr(sd, command)).parameters
    keywords = {name.replace("safeguard", "no_safeguard") for name in list(parameters)[1:]} - {"callback"}
    text = run_command(f"{command} --help")[1]
    assert [name for name in keywords if f"--{name.replace('_', '-')} " not in text] == []


def test_the_help_names_every_method(run_command):
    text = run_command("minimize --help")[1]
    assert [name for name in METHOD_PATHS if name not in text] == []


@pytest.mark.parametrize(
    "columns",
    [
        "y=stackloss,X=*",
        "X=airflow,watertemp,acidconc,y=stackloss",
        "'X=[airflow, watertemp, acidconc]; y=stackloss'",
        "X=airflow,* --columns y=stackloss",
    ],
)
def test_ridge_solves_the_normal_equation(run_json, columns):
    output = run_json(f"{PENALISED.format('norm(w)^2')} --set lambda=100 {TABLE} --columns {columns}")[
        "params"
    ]
    X, y = load_stackloss()
    X = np.column_stack([X, np.ones(len(y))])
    expected = np.linalg.solve(X.T @ X + np.diag([100, 100, 100, 0]), X.T @ y)
    np.testing.assert_allclose([*output["w"], output["b"]], expected, rtol=1e-9)


def test_lasso_satisfies_kkt_conditions_with_an_exact_zero(run_json):
    output = run_json(f"{PENALISED.format('norm(w, 1)')} --set lambda=200 {TABLE} --columns y=stackloss,X=*")[
        "params"
    ]
    X, y = load_stackloss()
    negative_gradient = 2 * X.T @ (y - X @ output["w"] - output["b"])
    np.testing.assert_allclose(negative_gradient[:2], 200, rtol=1e-8)
    assert output["w"][2] == 0 and abs(negative_gradient[2]) < 200


def test_a_fit_agrees_with_scipy(run_json):
    output = run_json(POWER_LAW)
    x, y = np.loadtxt("engel.csv", delimiter=",", skiprows=1).T
    expected, covariance = curve_fit(lambda x, a, b: a * x**b, x, y, [2.7, 0.8], ftol=1e-14)
    np.testing.assert_allclose([output["params"][name] for name in "ab"], expected, rtol=1e-6)
    np.testing.assert_allclose(
        [output["stderr"][name] for name in "ab"], np.diag(covariance) ** 0.5, rtol=1e-5
    )
    assert (output["rows"], output["columns"]) == (235, ["foodexp", "income"])


def test_a_failed_group_is_null_and_exits_1(run_json):
    output = run_json("fit 'y = a*`Time (s)` + b' groups.csv --by kind", code=1)
    assert output["groups"] == ["p", "q_%&"]
    assert output["params"]["a"] == [pytest.approx(1.9), None]


def test_michaelis_menten_by_group_needs_no_start(run_json, shared_data):
    path = shlex.quote(str(shared_data / "puromycin.csv"))
    output = run_json(f"fit 'rate = V*conc/(K + conc)' {path} --by treated")
    assert output["params"]["V"] == pytest.approx([212.68, 160.28], abs=0.01)  # Bates and Watts
    assert output["params"]["K"] == pytest.approx([0.06412, 0.04771], abs=1e-5)
    assert output["success"] and output["stderr"]["V"] == pytest.approx([6.947, 6.480], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "iterates"),
    [
        ("--method gd --lr 0.05", [0, 1.8, 1.98]),
        ("--method 'GD(1/20)'", [0, 1.8, 1.98]),
        ("--method gd --lr 0.05/k", [0, 1.8, 1.89]),
        ("--method 'momentum(beta=0.5)' --lr 0.05", [0, 1.8, 2.88]),
        ("--method gd --lr 0.05 --bounds t=-1:1.9", [0, 1.8, 1.9]),
        ("--method gd --lr 0.05 --bounds 't=(None, 1.9)'", [0, 1.8, 1.9]),
        ("--method 'newton(safeguard=false)'", [0, 2, 2]),
    ],
)
def test_method_options_determine_the_iterates(run_json, options, iterates):
    output = run_json(f"{PARABOLA} {options} --max-iter 2 --tol 0")
    assert output["status"] == "finished"
    np.testing.assert_allclose(np.ravel(output["history"]["x"]), iterates)


@pytest.mark.parametrize(
    ("line", "x"),
    [
        ("minimize -x*exp(-x) --start 0.5", [1]),
        ("minimize --start x=0.5 -x*exp(-x)", [1]),
        ("minimize -h*exp(-h) --start=0.5", [1]),
        ("root -x^2+4 --start -pi/2", [-2]),
        ("root '-x^2 - y^2 = -25' -x+y+1 --start -5,-5", [-3, -4]),
    ],
)
def test_leading_minus_is_not_parsed_as_an_option(run_json, line, x):
    assert run_json(line)["x"] == pytest.approx(x)


def test_arrays_and_fixed_values(run_json):
    output = run_json(f"{PENALISED.format('norm(w)^2')} --set X=[[1,0],[0,2]],y=[3,6],lambda=0 --fixed b=2")
    assert output["params"] == {"w": pytest.approx([1, 2]), "b": 2}


@pytest.mark.parametrize(
    ("line", "status", "code"),
    [
        (f"{PARABOLA} --method gd --lr 0.01 --stop step --tol 0.1", "stopped", 0),
        (f"{PARABOLA} --method gd --lr 0.01 --max-iter 3", "max_iter", 1),
        (f"{PARABOLA} --method gd --lr 1", "diverged", 1),
        ("minimize -x^2 --start 1", "unbounded", 1),
        ("root x^2+4 --start 2", "stalled", 1),
    ],
)
def test_the_exit_code_follows_the_status(run_command, run_json, line, status, code):
    assert run_json(line, code)["status"] == status
    exit_code, out, _ = run_command(line)
    assert (exit_code, "NOT CONVERGED" in out) == (code, code == 1)


def test_json_is_alone_on_standard_output(run_command):
    code, out, err = run_command(f"{PARABOLA} --verbose --json")
    assert (code, json.loads(out)["params"]) == (0, {"t": pytest.approx(2)})
    assert "Iterates" in err


def test_derive_json_formulas_parse_with_sympy(run_json):
    output = run_json("derive 'x^3*y' --of hessian --taylor 1 --at x=1,y=2 --convexity")
    assert sp.Matrix(output["result"]) == sp.hessian(sp.sympify("x**3*y"), sp.symbols("x y"))
    assert sp.sympify(output["taylor"]) == sp.sympify("6*x + y - 6")
    assert output["convexity"]["verdict"] == "not convex"


def test_newton_derivation_is_printed_and_reported(run_command, tmp_path):
    status, output, *_ = run_command(
        f"derive 'sum((X@w - y)^2)' --wrt w --of newton --report {tmp_path}/newton.tex"
    )
    assert status == 0
    assert "H = ∇²J = 2XᵀX" in output and "w = (XᵀX)⁻¹ Xᵀy" in output
    assert "one step solves a quadratic cost" in (tmp_path / "newton.tex").read_text()


def test_taylor_derivation_is_printed_and_reported(run_command, tmp_path):
    output = run_command(
        f"derive 'u = x - 1; f = exp(u)' --of taylor --at x=1 --report {tmp_path}/taylor.tex"
    )[1]
    assert "f″(1) = 1" in output and output.endswith("1 + (x − 1) + (x − 1)²/2\n")
    assert "f''(1) = 1" in (tmp_path / "taylor.tex").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("minimize 2x", "write 2*x"),
        ("minimize x^2 + y^2", "Put a formula in quotes"),
        ("minimize x^2 --maxiter 3", "does not take '--maxiter'"),
        ("minimize x^2 --max-iter many", "--max-iter"),
        ("minimize x^2 --max-iter -1", "--max-iter must be"),
        ("minimize x^2 --start x=1,5", "decimals with a point"),
        ("minimize x^2 --start x=1,x=2", "gives x twice"),
        ("minimize x^2 --start x=nan", "needs a finite number"),
        ("minimize x^2 --start x=9^9^9", "needs a finite number"),
        (f"minimize x^2 --start x={'[' * 2000}{']' * 2000}", "needs a finite number"),
        ("minimize x^2 --bounds x=0,1", "a=0:1"),
        ("minimize x^2 --bounds x=inf:", "a=0:1"),
        ("minimize x^2 --method simplex", "lbfgs"),
        ("minimize x^2 --method 'adam(rate=1)'", "lr, beta1, beta2, eps"),
        ("minimize x^2 --method 'newton(safeguard=no)'", "true or false"),
        ("minimize x^2 --lr 0.1", "--method gd"),
        ("minimize '(x - c)^2' --set C=3", "--set gives C"),
        ("minimize 'mean((y - a)^2)' --wrt a", "--data FILE or --set y="),
        ("minimize x^2 --report run.pdf", ".html"),
        ("minimize x^2 --report nowhere/run.html", "nowhere"),
        ("derive x^2 --taylor 2", "--at"),
        ("derive x^2 --convexity --report run.html", "--of gradient"),
        ("fit y=a*x absent.csv", "no file 'absent.csv'"),
        ("fit foodexp=a*Income engel.csv", "letter case"),
        ("fit y=a groups.csv --by kind --report run.html", "--by"),
    ],
    ids=lambda text: text[:50],
)
def test_bad_input_exits_2_with_a_message(run_command, line, message):
    code, out, err = run_command(f"{line} --json")
    assert (code, out) == (2, "")
    assert message in err


def test_a_report_is_written(run_command):
    assert run_command(f"{POWER_LAW} --report fit.html")[0] == 0
    assert "0.7906" in Path("fit.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "opening"), [("steps.html", "<html"), ("steps.tex", r"\begin{document}")])
def test_a_derivation_is_reported(run_command, name, opening):
    assert run_command(f"derive x^3 --report {name}")[0] == 0
    assert "power rule" in Path(name).read_text(encoding="utf-8").partition(opening)[2]


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not installed")
def test_the_latex_compiles(run_command):
    lines = [
        "derive '`a_%`^4 - `a_%`' --of hessian --taylor 2 --at a_%=1 --convexity --critical-points",
        f"{PENALISED.format('norm(w)^2')} --set lambda=100 {TABLE} --columns y=stackloss,X=*",
        "root x^2=2 --start 1",
        POWER_LAW,
        "fit 'y = a*`Time (s)` + b' groups.csv --by kind",
    ]
    parts = [run_command(f"{line} --latex")[1] for line in lines]
    assert all(parts) and r"x &= 1.414214" in parts[2] and r"\pm 0.383" in parts[3]
    body = "\n\n".join(parts)
    Path("all.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{amsmath}}\\begin{{document}}\n{body}\\end{{document}}",
        "utf-8",
    )
    compiled = subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], capture_output=True, input=b"")
    assert compiled.returncode == 0, compiled.stdout[-1000:]


def test_the_console_script_is_main():
    target = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["scripts"]["symdescent"]
    assert EntryPoint("symdescent", target, "console_scripts").load() is main


def test_output_is_utf8_on_an_ascii_console():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "symdescent", "derive", "-theta^2"]
    process = subprocess.run(command, capture_output=True, env=environment)
    assert (process.returncode, process.stderr) == (0, b"")
    assert "−2θ" in process.stdout.decode("utf-8")


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe in another way")
def test_closed_pipe_exits_141_silently():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "symdescent", "derive", "x^2"]
    process = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (141, b"")
