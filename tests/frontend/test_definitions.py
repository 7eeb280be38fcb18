"""Named definitions and the heads of costs, in text and in SymPy."""

import pickle

import numpy as np
import pytest
import sympy as sp
from derivation_evaluator import assert_steps_hold

import symdescent as sd

a, b, x, y, mu = sp.symbols("a b x y mu")
n, d = sp.symbols("n d", integer=True, positive=True)
X, w, Z = sp.MatrixSymbol("X", n, d), sp.MatrixSymbol("w", d, 1), sp.MatrixSymbol("Z", d, d)
J = sp.Function("J")
POISSON = "sum(exp(a + b*x) - y*log(exp(a + b*x)))"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mu = exp(a + b*x); sum(mu - y*log(mu))", POISSON),
        ("\n  eta = a + b*x\r\n  mu = exp(eta);\n\n  J = sum(mu - y*log(mu));\n", POISSON),
        ("u = a\n + b*x\n(u - 1)^2", "(a + b*x - 1)^2"),
        ("p = sigmoid(a*x)\n-sum(log(p))\n + a^2", "-sum(log(sigmoid(a*x))) + a^2"),
        ("J = a^2\n - b", "a^2 - b"),
        ("u = max(a,\n b) *\n 2\nu^2", "(max(a, b)*2)^2"),
        ("r = y[i] - w[i]; sum(r^2, (i, 0, n - 1))", "sum((y[i] - w[i])^2, (i, 0, n - 1))"),
        ("z = X @ w; m = n - 1; sum(z[i]^2, (i, 0, m))", "sum((X @ w)[i]^2, (i, 0, n - 1))"),
        ("k = 2; where(k > 1 and a > k, a^k, b)", "where(2 > 1 and a > 2, a^2, b)"),
        ("`log rate` = 2*a; exp(`log rate`)", "exp(2*a)"),
    ],
)
def test_definitions_equal_substituted_text(text, expected):
    cost = sd.Cost(text)
    assert cost.expr == sd.Cost(expected).expr == sd.Cost(cost.source_text).expr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("u = a; u = b; u^2", "u is defined twice"),
        ("u = u + 1; u^2", "in terms of itself"),
        ("u = v; v = a; u*v", "v is used before it is defined"),
        ("mu = exp(a); sum(nu - y)", "mu is defined but never used"),
        ("J = J^2", "names the cost"),
        ("a + b; a^2", "must define a plain name"),
        ("i = 2; sum(w[i], (i, 0, 3))", "index of a sum"),
        ("pi = 3; pi*a", "constant"),
        ("k = 10^300; a*k^k", "digits"),
        ("k = 0; a/k", "division by zero"),
        ("p = a\n+ b\n-log(p)", "End the definition with ';'"),
        ("u0 = a;" + "".join(f"u{k + 1} = sin(u{k})*cos(u{k});" for k in range(40)) + "u40", "500,000 parts"),
        (sp.Eq(J(a + 1), a**2), "must be a symbol"),
        (sp.Eq(J(w), w.T * w), "evaluate=False"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_statement_is_rejected(source, message):
    with pytest.raises(sd.Error, match=message):
        sd.Cost(source)


@pytest.mark.parametrize(
    "source",
    [
        "J(b, a) = a^2*b + x",
        sp.Eq(J(b, a), a**2 * b + x),
        sp.Lambda((b, a), a**2 * b + x),
        [sp.Eq(mu, a**2), sp.Eq(J(b, a), mu * b + x)],
    ],
    ids=str,
)
def test_head_names_the_parameters_and_survives_pickling(source):
    for cost in (sd.Cost(source), pickle.loads(pickle.dumps(sd.Cost(source)))):
        assert cost.parameters == ("b", "a")
        assert list(cost.gradient()) == [a**2, 2 * a * b]


def test_head_may_list_the_data():
    result = sd.minimize("J(a, x, y) = sum((a*x - y)^2)", data={"x": [1, 2], "y": [3, 6]})
    assert result.params == {"a": pytest.approx(3)}


def test_result_with_sympy_definitions_is_saved(tmp_path):
    result = sd.minimize([sp.Eq(mu, a - 3), sp.Eq(J(a), mu**2)])
    sd.save_result(result, tmp_path / "result")
    assert sd.load_result(tmp_path / "result").cost.expr == (a - 3) ** 2


def test_taylor_and_jacobian_take_definitions():
    source = [sp.Eq(mu, sp.exp(x)), mu**2]
    assert sd.taylor(source, {x: 0}, 1) == 1 + 2 * x
    assert sd.jacobian(source, x) == sp.Matrix([2 * sp.exp(2 * x)])


def test_derivation_ends_in_the_simplified_gradient():
    text = sd.Cost("mu = exp(X @ w); L(w) = sum(mu - y*log(mu))").derivation().text()
    assert "= Xᵀ(exp(Xw) − y)" in text and "w ← w − α ∇L" in text


def test_matrix_definition():
    z = sp.MatrixSymbol("z", n, 1)
    assert sd.Cost([sp.Eq(z, X * w), sd.norm(z) ** 2], wrt=w).gradient() == 2 * X.T * X * w


@pytest.mark.parametrize("model", ["mu = a*x\ny = mu + b", [sp.Eq(mu, a * x), sp.Eq(y, mu + b)]], ids=str)
def test_model_with_definitions(model):
    data = {"x": [0, 1, 2, 3], "y": [1.1, 2.9, 5.2, 6.8]}
    result = sd.fit(model, data)
    np.testing.assert_allclose([result.params["a"], result.params["b"]], np.polyfit(data["x"], data["y"], 1))


@pytest.mark.parametrize(
    "equations",
    [
        ["mu = x - y; x^2 + y^2 = 25*mu", "mu = 1"],
        [[sp.Eq(mu, x - y), sp.Eq(x**2 + y**2, 25 * mu)], mu - 1],
    ],
    ids=["text", "sympy"],
)
def test_later_equations_share_definitions(equations):
    assert sd.root(equations, {"x": 5, "y": 1}).params == pytest.approx({"x": 4, "y": 3})


@pytest.mark.parametrize("exponent", [1, 2, 4])
def test_absolute_value_of_a_square_matrix_is_not_a_matrix_product(exponent):
    with pytest.raises(sd.Error, match="ambiguous"):
        sd.Cost(sd.sum(sp.Abs(Z) ** exponent), wrt=Z).gradient()


def test_powers_of_a_square_matrix_are_matrix_products():
    values = np.array([[1, 2], [-3, 5]])
    cost = sd.Cost(sp.Trace(Z * Z) + sp.Trace(Z**3 * Z.T), wrt=Z)
    value, gradient, _ = cost.evaluate_at({Z: values})
    entries = sp.Matrix(2, 2, sp.symbols("z:4"))
    expected = (entries**2).trace() + (entries**3 * entries.T).trace()
    point = dict(zip(entries, values.flat, strict=True))
    assert value == expected.subs(point)
    assert list(gradient) == [expected.diff(entry).subs(point) for entry in entries]


@pytest.mark.parametrize(
    "name", ["median", "logdet", "sinc", "erfcx", "softmax", "cumsum", "log1exp", "gammainc"]
)
def test_different_function_is_not_suggested(name):
    with pytest.raises(sd.Error, match="register_function"):
        sd.Cost(f"{name}(x)")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("sqtr", "sqrt"), ("sigmod", "sigmoid"), ("logsigmoid", "log_sigmoid"), ("avg", "mean")],
)
def test_misspelt_function_is_suggested(name, expected):
    with pytest.raises(sd.Error, match=rf"Did you mean {expected}\?"):
        sd.Cost(f"{name}(x)")


NAMED_COSTS = {
    "mu = exp(a + b*x); L(a, b) = sum(mu - y*log(mu))": ["L", "mu"],
    "z = X @ w; p = sigmoid(z); J(w) = -mean(y*log(p) + (1 - y)*log(1 - p))": ["J", "z", "p"],
    "c = x - mean(x); sigma = exp(b); J(a, b) = sum((y - a*c)^2)/sigma": ["J", "c", "sigma"],
    "E = exp(X @ w); S = sum(E); J(w) = log(S) - sum(y*E)/S": ["J", "E", "S"],
    "u = a*b; v = a*b; k = 2; u^k*sin(v)": ["J", "u", "v"],
}


@pytest.mark.parametrize("of", ["gradient", "hessian"])
@pytest.mark.parametrize("text", NAMED_COSTS)
def test_derivation_keeps_the_names_and_is_true(text, of):
    cost = sd.Cost(text)
    derivation = cost.derivation(of)
    defined_names = {str(step.lhs).partition("[")[0] for step in derivation.steps if step.is_definition}
    assert defined_names >= set(NAMED_COSTS[text])
    assert derivation.result == getattr(cost, of)()
    generator = np.random.default_rng(0)
    values = {"a": 0.4, "b": -0.3, "n": 3, "d": 2, "X": generator.normal(size=(3, 2))}
    values |= {"w": generator.normal(size=2), "x": generator.normal(size=3), "y": generator.uniform(size=3)}
    assert_steps_hold(cost, values, derivation)
