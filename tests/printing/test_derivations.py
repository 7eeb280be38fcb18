"""Derivations and costs in a terminal, in LaTeX and in a notebook."""

import re
import shutil
import subprocess

import pytest
import sympy as sp
from models import MODELS
from random_costs import generate_random_cost

import symdescent as sd
from symdescent.ir.primitives import PRIMITIVES
from symdescent.ir.text_functions import find_text_function, list_text_function_names
from symdescent.printing.latex import format_latex, format_latex_name
from symdescent.printing.unicode import format_unicode, measure_display_width

NAMES = [
    "Time (s)",
    "a_b%",
    "learning_rate",
    "lam",
    "theta10",
    "größe",
    "温度",
    "µ_0",
    "<b>x</b>",
    r"\input{f}$#&^~",
]
SPECIAL_NAME_COST = sd.Cost(
    "mean((y - a*(" + " + ".join(f"`{name}`" for name in NAMES) + ")^lam)^2)", wrt=["a", "a_b%"]
)

REGRESSION = """\
the cost                  J = (1/n) ‖Xθ − y‖²
with indices                = (1/n) Σᵢ (Σⱼ Xᵢⱼ θⱼ − yᵢ)²
define intermediates      rᵢ = Σⱼ Xᵢⱼ θⱼ − yᵢ
with intermediates        J = (1/n) Σᵢ rᵢ²
sum rule, constant        ∂J/∂θⱼ = (1/n) Σᵢ ∂/∂θⱼ [rᵢ²]
factor
chain rule, power rule           = (2/n) Σᵢ rᵢ ∂rᵢ/∂θⱼ
inner derivative,         ∂rᵢ/∂θⱼ = Σₖ Xᵢₖ ∂θₖ/∂θⱼ = Xᵢⱼ
Kronecker delta
substitute                ∂J/∂θⱼ = (2/n) Σᵢ rᵢ Xᵢⱼ
in matrix form            ∇J = (2/n) Xᵀ(Xθ − y)
gradient descent          θ ← θ − (2α/n) Xᵀ(Xθ − y)

Indices: i from 0 to n − 1; j, k from 0 to d − 1."""


def test_linear_regression_derivation_text():
    cost = sd.Cost("norm(X @ theta - y)^2 / n", wrt="theta")
    assert str(cost.derivation()) == REGRESSION
    assert str(cost) == "(1/n) ‖Xθ − y‖²"
    assert cost.derivation().result == cost.derivation().steps[-1].rhs == cost.gradient()
    assert "←" not in cost.derivation().text(update=False)


@pytest.mark.parametrize("notation", ["index", "matrix"])
@pytest.mark.parametrize(
    ("name", "of", "textbook"),
    [
        ("ridge", "hessian", "2XᵀX + 2λI"),
        ("lasso", "gradient", "2Xᵀ(Xw − y) + λ sign(w)"),
        ("logistic", "gradient", "Xᵀ(σ(Xw) − y)"),
        ("logistic", "hessian", "Xᵀ diag(σ(Xw) ⊙ (1 − σ(Xw))) X"),
        ("poisson", "hessian", "Xᵀ diag(exp(Xw)) X"),
        ("softmax", "gradient", "Xᵀ(softmax(XW) − Y)"),
        ("factorisation", "gradient", "{U: 2(UWᵀ − X) W, W: 2(UWᵀ − X)ᵀU}"),
    ],
)
def test_textbook_forms(name, of, textbook, notation):
    assert format_unicode(MODELS[name].build_cost(notation).derivation(of).result) == textbook


def test_a_network_reads_as_backpropagation():
    page = str(MODELS["network"].build_cost("matrix").derivation())
    backward_pass = ["∇_r J = 2r", "∇_H J = (∇_r J) vᵀ", "∇_Z J = ∇_H J ⊙ (1 − H ⊙ H)", "∇_W J = Xᵀ ∇_Z J"]
    assert re.search(r"\s+".join(map(re.escape, backward_pass)), page)
    assert len(page.splitlines()) <= 30


def test_nonsmooth_costs_have_a_subgradient_note():
    assert "subgradient" in str(MODELS["lasso"].build_cost("matrix").derivation())
    assert "subgradient" in sd.Cost("max(0, 1 - x)").derivation().latex()
    assert "differentiable" not in str(MODELS["ridge"].build_cost("matrix").derivation())


def test_generated_names_avoid_user_names():
    derivation = sd.Cost("mean((J*r - alpha*u)^2)", wrt=["J", "alpha"]).derivation()
    defined = {str(step.lhs) for step in derivation.steps if step.is_definition}
    assert defined == {"L", "s[i]"}
    assert "J ← J − η ∂L/∂J" in str(derivation)


@pytest.mark.parametrize("width", [100, 60])
def test_lines_do_not_exceed_the_width(width):
    costs = [
        SPECIAL_NAME_COST,
        *(model.build_cost("index") for model in MODELS.values()),
        *(generate_random_cost(seed)[0] for seed in range(8)),
    ]
    for cost in costs:
        assert max(map(measure_display_width, cost.derivation("hessian").text(width).splitlines())) <= width


def test_names_are_formatted_and_escaped():
    assert format_latex_name("lambda") == format_latex_name("λ") == r"\lambda"
    assert format_latex_name("rate") == r"\mathrm{rate}"
    assert format_latex(sp.IndexedBase("W1")[sp.symbols("i j")]) == "W_{1,ij}"
    assert format_latex_name("温", browser=True) == r"\text{温}"
    assert "\x1b" not in format_unicode(sp.Symbol("\x1b[2J"))
    for page in (SPECIAL_NAME_COST._repr_latex_(), SPECIAL_NAME_COST.derivation()._repr_latex_()):
        assert not re.search(r"<[a-z/]|\\input|(?<!\\)[$%#]", page[2:-2])


def test_a_cost_with_no_parameters_yet_displays_as_stated():
    assert str(sd.Cost("mean((y - a*x)^2)")) == "mean((y − a x)²)"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")
def test_latex_compiles_within_the_margins(tmp_path):
    costs = [model.build_cost(notation) for model in MODELS.values() for notation in ("index", "matrix")]
    width_checked_parts = [cost.derivation(of).latex() for cost in costs for of in ("gradient", "hessian")]
    other_costs = [SPECIAL_NAME_COST, *(generate_random_cost(seed)[0] for seed in range(8))]
    other_parts = [f"${cost.latex()}$ {cost.derivation('hessian').latex()}" for cost in other_costs]
    other_parts += [f"${sp.latex(cost.gradient())}$ ${sp.latex(cost.hessian())}$" for cost in costs]
    excluded_names = {"polygamma", *(row.text_names for row in PRIMITIVES.values() if row.is_user_defined)}
    functions = {
        name: find_text_function(name).arity[0]
        for name in list_text_function_names()
        if name not in excluded_names
    }
    calls = (f"{name}({', '.join('abc'[:count])})^2" for name, count in functions.items())
    other_parts += [sd.Cost(call).derivation("hessian").latex() for call in calls]
    other_parts += [cost.derivation("row gradient")._repr_latex_() for cost in costs]
    preamble = r"\documentclass{article}\usepackage{amsmath,amssymb}\begin{document}"
    page = "\n\n".join(
        [preamble, *width_checked_parts, r"\typeout{THE REST}", *other_parts, r"\end{document}"]
    )
    (tmp_path / "page.tex").write_text(page, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "page.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="latin-1")
    assert run.returncode == 0, run.stdout[-1500:]
    assert not re.search(r"Overfull \\hbox.*detected", run.stdout.partition("THE REST")[0])


@pytest.mark.parametrize(
    ("text", "of", "expected"),
    [
        ("sum(abs(X @ w - y)^3)", "hessian", "∇²J = 6Xᵀ diag(|Xw − y|) X"),
        ("-sum(log(y - X @ w))", "gradient", "∇J = Xᵀ(1/(y − Xw))"),
        ("sum(w^2*log(w^2)) + sum(w)^2", "hessian", "𝟏𝟏ᵀ"),
        ("lam*norm(w - w_hat)^2", "gradient", "∇J = 2λ (w − w\u0302)"),
    ],
)
def test_result_has_its_textbook_form(text, of, expected):
    assert expected in str(sd.Cost(text, wrt="w", shapes={"w": "d"}).derivation(of))


def test_a_bias_leaves_the_data_a_matrix():
    network = sd.Cost("mean((tanh(X @ W + b) @ v - y)^2)", wrt="W, b, v", shapes={"W": "d,k", "b": "k"})
    assert "Z = XW + 𝟏bᵀ" in str(network.derivation())


def test_hat_suffix_and_lambda_aliases():
    assert sd.Cost("lam*mhat + theta_hat1").latex() == r"\lambda \hat{m} + \hat{\theta}_{1}"
