"""Each example runs, draws, and prints the expected values."""

import os
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import numpy as np
import pytest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
# Substrings of each output. The numbers have closed forms, or come from other programs.
EXPECTED_OUTPUT = {
    "01_taylor": ["/2 + (x - 1)\n", "1.2e-03    4.0e-05    1.5e-06"],  # h²/2, h³/3 and h⁴/4, nearly
    "02_directional_derivatives": ["225 degrees, at a rate of 8.49"],  # −(6, 6)
    "03_learning_rates": ["largest stable rate is 0.111111"],
    "04_schedules_and_stopping": ["NOT CONVERGED (oscillating)"],
    "05_linear_regression": ["[1.9126 2.9308]", "after 2000 steps"],
    "06_feature_scaling": ["max_iter after 100 steps", "at a cost of 12910 (minimum: 12910)"],
    "07_ridge_and_lasso": ["0 weights are 0", "3 weights are 0"],
    "08_newton": ["1.414213562", "NOT CONVERGED (saddle)"],
    "09_saddles_and_local_minima": [
        "GD ends at a = 0.00",
        "where the cost is 0.0",
        "x = -1.057",
        "x = 0.930",
    ],
    "10_momentum_adagrad_adam": ["0.000304024"],  # GD's cost, 25·0.91¹²⁰
    "11_own_method": ["Update rule (Rprop)", "94.5024"],  # the cost at (−4.88, 1.88)
    "12_own_loss": ["81.48 + 0.5602 income"],  # the median regression of statsmodels' quantreg
    "13_small_network": ["to 0.00"],
    "14_fit_with_error_bars": ["0.8699"],  # SciPy's curve_fit
    "20_symbolic_lecture": ["(x − 1) − (x − 1)²/2 + (x − 1)³/3", "∂h/∂θ(θ, xᵢ)", "J = 27/10"],  # 10/4 + 2/10
    "16_export": ["99.16 + 0.5376 income", "int cost_hvp("],  # SciPy's Nelder-Mead
    "17_matrix_calculus": ["(A + Aᵀ) W", "∇J = −p/q", "θ = (XᵀX)⁻¹ Xᵀy", "5 weights are 0"],  # |y| ≤ 1
    "18_training": ["validation cost did not decrease for 60 epochs", "3 + 4 epochs equal 7: True"],
    "19_surfaces": ["y = 2.3738", "comparison.html"],  # 0.01·1.2³⁰
}


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    """Runs a script in this process, from another working directory. Returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.mark.filterwarnings("ignore:Animation was deleted")
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("[0-9]*.py")), ids=lambda path: path.stem)
def test_example_prints_and_plots(script, run_example, monkeypatch):
    plt.switch_backend("Agg")
    plt.close("all")
    figures = []
    monkeypatch.setattr(plt, "show", lambda: figures.extend(map(plt.figure, plt.get_fignums())))
    output = run_example(script.name)
    assert [text for text in EXPECTED_OUTPUT[script.stem] if text not in output] == []
    assert figures
    for figure in figures:
        figure.draw_without_rendering()
        assert any(axes.has_data() for axes in figure.axes)
    plt.close("all")


def test_readme_picture_is_drawn(run_example, tmp_path):
    plt.switch_backend("Agg")
    run_example("picture.py", tmp_path / "descent.png")
    assert len(plt.gca().get_legend().get_texts()) == 4
    assert plt.imread(tmp_path / "descent.png").std() > 0
    plt.close("all")


def test_index_lists_every_example():
    index = (EXAMPLES / "README.md").read_text(encoding="utf-8")
    assert [path.name for path in EXAMPLES.glob("[0-9]*") if f"({path.name})" not in index] == []


def test_notebook_typesets_and_draws(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(EXAMPLES / "15_logistic_regression.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=os.fspath(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    assert {"text/latex", "text/html", "image/png"} <= kinds
    assert "NOT CONVERGED" in str(outputs)


def assert_solves_normal_equation(output, path, response, penalty):
    table = np.genfromtxt(path, delimiter=",", names=True)
    features = [name for name in table.dtype.names if name != response]
    X, y = np.column_stack([table[name] for name in features]), table[response]
    centered = X - X.mean(axis=0)
    theta = np.linalg.solve(centered.T @ centered + len(y) * penalty * np.eye(len(features)), centered.T @ y)
    coefficients = dict(line.split() for line in output.splitlines()[-1 - len(features) :])
    assert list(coefficients) == ["intercept", *features]
    expected = [y.mean() - X.mean(axis=0) @ theta, *theta]
    np.testing.assert_allclose(list(map(float, coefficients.values())), expected, rtol=1e-9)


def test_ridge_derives_and_solves(run_example):
    output = run_example("ridge.py")
    assert r"\frac{2}{n} X^{T} \left(X \theta" in output and "Iterates" in output
    assert "\n   5  " in output and float(output.split("differ by ")[1].split(".")[0]) < 1e-8
    assert_solves_normal_equation(output, EXAMPLES / "data" / "stackloss.csv", "stackloss", 0.1)


def test_ridge_reads_given_file(run_example):
    engel = EXAMPLES / "data" / "engel.csv"
    assert_solves_normal_equation(run_example("ridge.py", engel, "--lambda", 5), engel, "foodexp", 5)


def test_ridge_on_diabetes(run_example, shared_data):
    diabetes = shared_data / "diabetes.csv"
    assert_solves_normal_equation(
        run_example("ridge.py", diabetes, "progression"), diabetes, "progression", 0.1
    )


def test_ridge_rejects_unknown_response(run_example, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example("ridge.py", EXAMPLES / "data" / "engel.csv", "food")
    assert "Did you mean foodexp?" in capsys.readouterr().err
