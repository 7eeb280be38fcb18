"""Taylor expansions as derivations, and undefined functions."""

import numpy as np
import pytest
import sympy as sp

import symdescent as sd
from symdescent.analysis.taylor.steps import TaylorTerm

a, b, x, y, theta, u, v = sp.symbols("a b x y theta u v")
f, h, loss = map(sp.Function, ("phi", "h", "ell"))
n, d = sp.symbols("n d", integer=True, positive=True)
RIDGE = sd.Cost("norm(X @ w - y)^2 + lambda*norm(w)^2", wrt="w")


@pytest.mark.parametrize(
    ("expr", "center", "order"),
    [
        (sp.log(x), {x: 1}, 6),
        (sp.sqrt(1 + x * b), {x: a}, 3),
        (sp.exp(x * y) * sp.cos(y), {x: 1, y: b}, 3),
        (x**2, {x: 0}, 0),
        (f(x**2) * x, {x: a}, 3),
        (h(x, x * y), {x: 2, y: b}, 2),
    ],
    ids=str,
)
def test_every_step_is_true(expr, center, order):
    derivation = sd.Cost(expr).derivation("taylor", at=center, order=order)
    definition, formula, *derivatives, polynomial = derivation.steps
    examples = {f: sp.Lambda(u, sp.sin(u)), h: sp.Lambda((u, v), sp.exp(u) * v**3)}

    def evaluate(side):
        side = side.replace(definition.lhs.func, sp.Lambda(tuple(center), expr))
        for function, example in examples.items():
            side = side.replace(function, example)
        return complex(side.doit().subs({x: 0.3, y: 0.7, a: 0.4, b: 1.1}))

    for step in (definition, *derivatives):
        assert evaluate(step.lhs) == pytest.approx(evaluate(step.rhs))
    assert evaluate(formula.rhs) == pytest.approx(evaluate(polynomial.rhs))
    assert evaluate(polynomial.rhs) == pytest.approx(evaluate(derivation.result))
    assert derivation.result == sd.taylor(expr, center, order)
    term_count = len(formula.rhs.atoms(TaylorTerm))
    assert term_count == sp.binomial(len(center) + order, order)
    assert sum(step.rule == "at the center" for step in derivatives) == term_count


def test_polynomial_prints_in_rising_order():
    derivation = sd.Cost("-log(x)").derivation("taylor", at={"x": 1}, order=3)
    assert derivation.text().endswith("T₃(x) = −(x − 1) + (x − 1)²/2 − (x − 1)³/3")
    assert r"\frac{1}{3!} J'''(1)" in derivation.latex()


def test_vector_expansion_shows_gradient_and_hessian():
    text = RIDGE.derivation("taylor", at={"w": "a"}).text()
    assert "∇J(a) = 2Xᵀ(Xa − y) + 2λa" in text and "∇²J(a) = 2XᵀX + 2λI" in text


def test_higher_order_vector_expansion_follows_a_line():
    steps = sd.Cost("sum(w^3)", wrt="w").derivation("taylor", at={"w": 1}, order=3).steps
    values = [step.rhs for step in steps if step.rule == "at the center"]
    (size,) = values[0].free_symbols
    entries = {sp.IndexedBase("w")[0]: 2, sp.IndexedBase("w")[1]: 4}
    assert [value.subs(size, 2).doit().subs(entries) for value in values] == [2, 3 * 4, 6 * 10, 6 * 28]


def test_many_derivatives_are_not_listed():
    derivation = sd.Cost("exp(x + y)").derivation("taylor", at={"x": 0, "y": 0}, order=10)
    assert len(derivation.steps) == 2 and "66 derivatives" in derivation.text()


def test_center_and_order_belong_to_taylor():
    with pytest.raises(sd.Error, match="at maps"):
        RIDGE.derivation("taylor")
    with pytest.raises(sd.Error, match="of='taylor'"):
        RIDGE.derivation(order=2)


def test_undefined_function_derivatives_match_sympy():
    expr = f(a) * h(a * b, b) + f(a) ** 2
    cost = sd.Cost(expr)

    def specialize(formula):
        formula = formula.replace(f, sp.Lambda(u, sp.sin(u))).replace(h, sp.Lambda((u, v), u**3 * sp.exp(v)))
        return formula.doit().expand()

    assert specialize(cost.gradient()) == sp.Matrix([specialize(expr)]).jacobian([a, b]).T.expand()
    assert specialize(cost.hessian()) == sp.hessian(specialize(expr), (a, b)).expand()
    assert sd.Cost(f(a)).gradient(a) == f(a).diff(a)


def test_hypothesis_and_row_loss_print_as_in_a_textbook():
    assert "∂h/∂θ(θ, xᵢ)" in sd.Cost(sd.mean((h(theta, x) - y) ** 2), wrt=theta).derivation().text()
    X, w, targets = sp.MatrixSymbol("X", n, d), sp.MatrixSymbol("w", d, 1), sp.MatrixSymbol("y", n, 1)
    derivation = sd.Cost(sd.mean(sd.entrywise(loss, X * w, targets)), wrt=w).derivation("hessian")
    assert "Xᵀ diag(∂₁²ℓ(Xw, y)) X" in derivation.text()
    assert r"\partial_{1}\ell" in derivation.latex()


@pytest.mark.parametrize("run", [lambda expr: sd.Cost(expr).compile(), sd.minimize, sd.root])
def test_compiling_rejects_undefined_function(run):
    with pytest.raises(sd.Error, match="phi is not a function.*register_function"):
        run(f(a) - 1)


def test_undefined_function_of_fixed_length_vector_matches_sympy():
    w = sp.MatrixSymbol("w", 2, 1)
    cost = sd.Cost((h(w, x) - y) ** 2, wrt=w)
    hypothesis = sp.Lambda((a, b, u), a * sp.exp(b * u))
    expected = sp.Matrix([(hypothesis(a, b, x) - y) ** 2]).jacobian([a, b]).T
    gradient = sp.Matrix(cost.gradient()).replace(h, hypothesis).doit().subs({w[0, 0]: a, w[1, 0]: b})
    assert (gradient - expected).expand().is_zero_matrix
    assert "h(w₀, w₁, xᵢ)" in sd.Cost(sd.mean((h(w, x) - y) ** 2), wrt=w).derivation().text()


def test_undefined_function_of_array_parameter_is_rejected():
    w = sp.MatrixSymbol("w", d, 1)
    with pytest.raises(sd.Error, match="takes scalars"):
        sd.Cost(sd.mean(h(w, x)), wrt=w).derivation()


def test_registered_sympy_function_has_only_its_computable_partials():
    sd.register_function(sp.lowergamma, numeric=lambda shape, limit: float(sp.lowergamma(shape, limit)))
    assert float(sd.Cost("lowergamma(3, x)").gradient(x).subs(x, 2)) == pytest.approx(4 * np.exp(-2))
    with pytest.raises(sd.Error, match="lowergamma has no derivative"):
        sd.Cost("lowergamma(x, 2)").gradient()
