"""Derivations have the form that a textbook gives them, and their equations hold."""

import numpy as np
import pytest
import sympy as sp
from derivation_evaluator import assert_steps_hold, evaluate_flat_gradient, evaluate_flat_hessian

import symdescent as sd
from symdescent.derivation.nodes import KroneckerDeltaEntry, Nabla, PartialDerivative
from symdescent.printing.unicode import format_unicode

n, d, k = sp.symbols("n d k", integer=True, positive=True)
A, W = sp.MatrixSymbol("A", d, d), sp.MatrixSymbol("W", d, k)
RNG = np.random.default_rng(5)
SHAPES = {"A": (2, 2), "W": (2, 2), "w": 2, "y": 3, "x": 4, "h": 2, "P": (3, 3)} | dict.fromkeys(
    "XQKVY", (3, 2)
)
VALUES = {name: RNG.uniform(0.5, 1.5, shape) for name, shape in SHAPES.items()}
VALUES |= {"n": 3, "d": 2, "k": 2, "m": 2, "a": 0.7, "b": -0.4}
CONVOLUTION = "sum((sum(h[j]*x[i + j], (j, 0, m-1)) - y[i])^2, (i, 0, n-1))"
CURVATURE = "sum((x[i + 2] - 2*x[i + 1] + x[i])^2, (i, 0, n-2))"
SCORE = "exp(sum(Q[i, e]*K[{}, e], (e, 0, d-1)))"
ATTENTION = (
    f"sum(sum((sum({SCORE.format('j')}/sum({SCORE.format('l')}, (l, 0, n-1))*V[j, t], (j, 0, n-1))"
    " - Y[i, t])^2, (t, 0, k-1)), (i, 0, n-1))"
)
SIMILARITY = "1/(1 + sum((Y[i, t] - Y[j, t])^2, (t, 0, d-1)))"
OVER_PAIRS = "sum(sum({}, (j, 0, n-1)), (i, 0, n-1))"
TSNE = OVER_PAIRS.format(f"P[i, j]*log(P[i, j]/({SIMILARITY}))") + f" + log({OVER_PAIRS.format(SIMILARITY)})"


@pytest.mark.parametrize(
    ("formula", "wrt", "first_line", "expected"),
    [
        ("w.T @ A @ w", "w", "wᵀAw", "∇J = (A + Aᵀ) w"),
        (sp.Trace(W.T * A * W), "W", "tr(WᵀAW)", "∇J = (A + Aᵀ) W"),
        (sp.Trace(A) ** 2, "A", "tr(A)²", "∇J = 2 tr(A) I"),
        ("(1 + b*a)/(1 + a^2)", "a", "(1 + a b)/(1 + a²)", "∂J/∂a = (u ∂v/∂a − v ∂u/∂a)/u²"),
        ("(w@A@w)/(w@w)", "w", "wᵀAw/‖w‖²", "(1/‖w‖⁴) (‖w‖² (A + Aᵀ) w − 2(wᵀAw) w)"),
        ("a/(1 + a)", "a", "a/(1 + a)", "= 1/(1 + a)²"),
        ("mean((y - b - X@w)^2) + a*norm(w)^2", "w, b", "(1/n) Σᵢ (yᵢ − b − (Xw)ᵢ)² + a‖w‖²", "= δⱼₖ"),
        ("sum(y*log(y/(X@w)))", "w", "Σᵢ yᵢ log(yᵢ/(Xw)ᵢ)", "∇J = −Xᵀ(y/(Xw))"),
        ("sum((X@W - Y)^2)", "W", "Σᵢ Σ", "∇J = 2Xᵀ(XW − Y)"),
        (CONVOLUTION, "x", "Σᵢ (Σⱼ", "2 Σ[i=max(0,k−m+1)…min(k,n−1)] hₖ₋ᵢ rᵢ"),
        (CURVATURE, "x", "Σᵢ", "{rⱼ₋₂ if 0 ≤ j − 2 ≤ n − 2; 0 otherwise}"),
        (ATTENTION, "Q", "Σᵢ Σₜ", "P = softmax(Z)"),
        (TSNE, "Y", "", "Zᵢⱼ = 1 + Σₜ (Yᵢₜ − Yⱼₜ)²"),
    ],
    ids=range(13),
)
def test_derivation_has_textbook_form_and_ends_in_its_result(formula, wrt, first_line, expected):
    cost = sd.Cost(formula, wrt)
    derivation = cost.derivation()
    assert str(derivation).partition("J = ")[2].startswith(first_line)
    assert expected in str(derivation)
    last_step = derivation.steps[-1]
    assert last_step.lhs.args[0] == derivation.steps[0].lhs
    assert not last_step.rhs.has(Nabla, PartialDerivative)
    assert_steps_hold(cost, VALUES, derivation)


def test_relative_entropy_gradient_is_finite_where_p_is_zero():
    gradient = sd.Cost("sum(p*log(p/q))", "q", {"p": "3", "q": "3"}).gradient()
    p, q = sorted(gradient.free_symbols, key=str)
    values = {p: sp.Matrix([0, 1, 3]), q: sp.Matrix([2, 4, 6])}
    assert list(gradient.subs(values).doit()) == [0, -sp.Rational(1, 4), -sp.Rational(1, 2)]


def test_named_product_cancels_in_matrix_notation():
    cost = sd.Cost("sum(p*log(p/q) + (p/q)^2*sin(p/q))", "q", {"p": "n", "q": "n"})
    values = {"p": np.array([0.0, 1.0]), "q": np.array([1.0, 2.0]), "n": 2}
    expected = -1 / 2 - (np.sin(0.5) + np.cos(0.5) / 4) / 4
    np.testing.assert_allclose(evaluate_flat_gradient(cost, values), [0, expected])


@pytest.mark.parametrize("length", [4, 7])
def test_convolution_has_no_delta_also_if_the_signal_is_longer(length):
    cost = sd.Cost(CONVOLUTION, "x", {"x": str(length)} if length > 4 else None)
    values = VALUES | {"x": RNG.normal(size=length)}
    matrix = np.array([np.roll(np.pad(values["h"], (0, length - 2)), row) for row in range(3)])
    gradient = 2 * matrix.T @ (matrix @ values["x"] - values["y"])
    assert not cost.gradient().has(KroneckerDeltaEntry)
    np.testing.assert_allclose(evaluate_flat_gradient(cost, values), gradient)
    np.testing.assert_allclose(evaluate_flat_hessian(cost, values), 2 * matrix.T @ matrix)


def test_one_chain_is_derived_once():
    derivation = sd.Cost("sum((tanh(X @ w) - y)^2)", "w").derivation()
    assert len(derivation.steps) <= 12
    assert [step.rhs.is_Matrix for step in derivation.steps].count(True) == 1


def test_identity_and_delta_avoid_user_names():
    text = str(sd.Cost("norm(X@w - I)^2 + delta*norm(w)^2", "w").derivation("hessian"))
    assert "2XᵀX + 2δ Id" in text
    assert "= Idⱼₖ" in text


@pytest.mark.parametrize(
    ("formula", "wrt", "design_matrix"),
    [
        ("norm(X @ theta - y)^2", "theta", ""),
        (
            "sum((theta[0] + sum(theta[j]*x[i, j], (j, 1, d)) - y[i])^2, (i, 1, n))/(2*n)",
            "theta",
            "X = [𝟏, x]",
        ),
        ("mean((y - a*x - b)^2)", "a, b", "X = [x, 𝟏]"),
        ("mean((y - a*x^2 - b)^2)", "b, a", "X = [𝟏, x ⊙ x]"),
    ],
)
def test_newton_derivation_reaches_the_normal_equation(formula, wrt, design_matrix):
    text = str(sd.Cost(formula, wrt).derivation("newton"))
    assert design_matrix in text
    assert "substitute g and H" in text
    assert "θ = (XᵀX)⁻¹ Xᵀy" in text


def test_newton_steps_of_a_regression_evaluate_to_the_least_squares_solution():
    derivation = sd.Cost("mean((y - X @ w - b)^2)", "b, w").derivation("newton")
    design_matrix = np.c_[np.ones(3), VALUES["X"]]
    values = {**VALUES, "X_tilde": design_matrix, "theta": np.array([3.0, -1.0, 2.0])}

    def evaluate(expr):
        arguments = {s: sp.Matrix(values[s.name]) for s in expr.atoms(sp.MatrixSymbol)}
        return np.array(expr.xreplace(arguments | {n: 3, d: 2}).doit(), dtype=float).ravel()

    solution = np.linalg.lstsq(design_matrix, VALUES["y"])[0]
    assert format_unicode(derivation.steps[1].rhs) == "[𝟏, X]"
    np.testing.assert_allclose(evaluate(derivation.updates[-1].rhs), solution)
    for step in derivation.steps[-2:]:
        np.testing.assert_allclose(values["theta"] + evaluate(step.rhs), solution)


@pytest.mark.parametrize(
    ("formula", "wrt", "solution"),
    [
        ("(a - 3)^2", "a", "3"),
        ("a^2 + a*b + b^2 - a", "a, b", "[2/3, −1/3]ᵀ"),
        ("mean((y - a*x)^2)", "a", "xᵀy/‖x‖²"),
        ("norm(X@w - y)^2 + lam*norm(w)^2", "w", "(XᵀX + λI)⁻¹ Xᵀy"),
        (sd.norm(sp.MatrixSymbol("X", n, d) * W - sp.MatrixSymbol("Y", n, k)) ** 2, "W", "(XᵀX)⁻¹ XᵀY"),
    ],
)
def test_newton_derivation_solves_a_quadratic_cost(formula, wrt, solution):
    assert format_unicode(sd.Cost(formula, wrt).derivation("newton").updates[-1].rhs) == solution


@pytest.mark.parametrize(("formula", "wrt"), [("2*a", "a"), ("(a - b)^2", "a, b"), ("c @ w", "w")])
def test_newton_derivation_inverts_no_singular_hessian(formula, wrt):
    derivation = sd.Cost(formula, wrt).derivation("newton")
    assert "substitute" not in str(derivation)
    assert len(derivation.updates) == 1


def test_second_difference_derivatives_have_no_summed_delta():
    cost = sd.Cost("sum((x[i + 1] - 2*x[i] + x[i - 1])^2, (i, 1, n-2))", "x")
    point = RNG.integers(-9, 9, 6)
    differences = np.diff(np.eye(6), 2, axis=0)
    hessian = 2 * differences.T @ differences
    arguments = sp.IndexedBase("x"), *cost.gradient().shape[0].free_symbols
    for result, expected in ((cost.gradient(), hessian @ point), (cost.hessian(), hessian)):
        assert not any(node.has(KroneckerDeltaEntry) for node in result.atoms(sp.Sum))
        np.testing.assert_allclose(sp.lambdify(arguments, result)(point, 6), expected)
        substituted = result.subs(dict(zip(arguments, (sp.Array(point), 6), strict=True))).doit()
        np.testing.assert_allclose(np.array(substituted, dtype=float).squeeze(), expected)


def test_like_matrix_terms_are_collected():
    cost = sd.Cost(sp.Trace(A**3), "A")
    assert not cost.gradient().has(sp.MatAdd)
    np.testing.assert_allclose(
        evaluate_flat_gradient(cost, VALUES), 3 * (VALUES["A"] @ VALUES["A"]).T.ravel()
    )
