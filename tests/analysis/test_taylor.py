import math

import mpmath as mp
import numpy as np
import pytest
import sympy as sp
from derivation_evaluator import DerivationEvaluator
from models import MODELS, generate_values
from precise import compile_formula

import symdescent as sd

x, y, a = sp.symbols("x y a")
UNIVARIATE_FORMULAS = ["exp(sin(x))/(1 + x^2)", "log(1 + exp(3*x))", "x^x", "sqrt(1 + x^2)*atan(x)",
          "loggamma(x) + erf(x)", "abs(x - 2)*tanh(x)", "where(x > 0, tan(x), 1)",
          "max(x^3, 0)*floor(x + 2)"]  # fmt: skip


def remove_assumptions(expr):
    return expr.xreplace({symbol: sp.Symbol(symbol.name) for symbol in expr.free_symbols})


@pytest.mark.parametrize("text", UNIVARIATE_FORMULAS)
def test_coefficients_agree_with_mpmath(text):
    with mp.workdps(40):
        expected = mp.taylor(compile_formula(text, "x"), mp.mpf(3) / 4, 8)
    polynomial = remove_assumptions(sd.taylor(text, {"x": sp.Rational(3, 4)}, 8)).subs(
        x, y + sp.Rational(3, 4)
    )
    actual = [float(polynomial.doit().evalf(30).coeff(y, power)) for power in range(9)]
    np.testing.assert_allclose(actual, np.array(expected, dtype=float), rtol=1e-12, atol=1e-20)


def test_mixed_coefficients_agree_with_mpmath_and_stop_at_the_total_degree():
    text, steps = "exp(x*y) + atan2(y, x) + hypot(x, y)", sp.symbols("p q")
    shifted = remove_assumptions(sd.taylor(text, {"x": 0.5, "y": 2.0}, 4)).subs(
        {x: steps[0] + 0.5, y: steps[1] + 2.0}
    )
    polynomial = sp.Poly(shifted, *steps)
    assert (polynomial.total_degree(), len(polynomial.terms())) == (4, 15)
    for powers, actual in polynomial.terms():
        expected = mp.diff(compile_formula(text, "xy"), (0.5, 2), powers) / math.prod(
            map(math.factorial, powers)
        )
        assert float(actual) == pytest.approx(float(expected), rel=1e-10)


@pytest.mark.parametrize("order", range(6))
def test_remainder_has_next_order(order):
    texts = ["sin(x*y) + x^3", "log(x + y^2)*exp(y)"]
    for text, polynomial in zip(texts, sd.taylor(texts, {"x": 1, "y": 2}, order), strict=True):
        errors = []
        for h in (sp.Rational(1, 10**4), sp.Rational(1, 10**5)):
            with mp.workdps(60):
                point = {x: 1 + h, y: 2 - 3 * h}
                exact = compile_formula(text, "xy")(*(mp.mpf(value.p) / value.q for value in point.values()))
                errors.append(abs(exact - remove_assumptions(polynomial).subs(point).evalf(60)))
        assert math.log10(errors[0] / errors[1]) == pytest.approx(order + 1, abs=0.02)


def test_displacement_powers_are_not_expanded():
    assert str(sd.taylor(x**2, {x: 1})) == "(x - 1)**2 + 2*(x - 1) + 1"
    assert str(sd.taylor(x, {x: 1})) == "(x - 1) + 1"
    assert sd.taylor(sp.sin(x), {x: a}, 1) == sp.sin(a) + sp.cos(a) * (x - a)


@pytest.mark.parametrize(
    ("text", "center", "subexpression"),
    [
        ("abs(x)", 0, r"Abs\(x\)"),
        ("1 + sqrt(x)", 0, r"sqrt\(x\)"),
        ("x*log(x)", 0, "log"),
        ("log(x)", -1, "log"),
        ("1/(x - 2)", 2.0, "x - 2"),
        ("max(x, 1)", 1, "Max"),
        ("floor(x)", 3, "floor"),
        ("where(x > 1, x, 1)", 1, "x > 1"),
        ("tan(x)", "pi/2", "tan"),
        ("asin(x)", 1, "asin"),
    ],
)
def test_nonsmooth_center_error_names_subexpression(text, center, subexpression):
    with pytest.raises(sd.Error, match=f"no Taylor polynomial about x = .*: .*{subexpression}"):
        sd.taylor(text, {"x": center})


@pytest.mark.parametrize(
    ("at", "order", "message"),
    [
        ({"x": 0}, 51, "from 0 to 50"),
        ({"x": 0}, -1, "from 0 to 50"),
        ({"x": 0}, 1.5, "is an integer"),
        ({"z": 0}, 2, "at gives z"),
        ({"x": float("nan")}, 2, "finite"),
        ({"x": [1, 2]}, 2, "shape"),
        ([0], 2, "at maps"),
        ({"x": "a"}, 50, "too many terms"),
    ],
)
def test_invalid_arguments_are_rejected(at, order, message):
    with pytest.raises(sd.Error, match=message):
        sd.taylor("exp(sin(x))/(2 + cos(x))", at, order)


@pytest.mark.parametrize("notation", ["index", "matrix"])
@pytest.mark.parametrize("name", MODELS)
def test_remainder_is_third_order_with_symbolic_sizes(name, notation):
    model, values = MODELS[name], generate_values() | {"n": 5, "d": 3, "k": 2}
    cost = model.build_cost(notation)
    polynomial = cost.taylor({parameter: parameter + "0" for parameter in model.wrt})
    polynomial = polynomial.replace(sp.sech, lambda u: 1 / sp.cosh(u))
    rng, errors = np.random.default_rng(1), []
    steps = {parameter: rng.normal(size=values[parameter].shape) for parameter in model.wrt}
    for h in (1e-3, 5e-4):
        displaced_values = values | {
            parameter: values[parameter] + h * steps[parameter] for parameter in model.wrt
        }
        evaluator = DerivationEvaluator(
            cost, displaced_values | {parameter + "0": values[parameter] for parameter in model.wrt}
        )
        evaluator.arrays = evaluator.arrays | {
            parameter + "0": evaluator.arrays[parameter] for parameter in model.wrt
        }
        errors.append(
            abs(
                evaluator.evaluate_scalar(polynomial, {})
                - model.bind_numpy_cost(values)(model.flatten_parameters(displaced_values))
            )
        )
    assert errors[0] < 1e-13 or errors[0] / errors[1] == pytest.approx(8, rel=0.1)


def test_second_order_polynomial_uses_matrix_notation():
    polynomial = sd.Cost("norm(X @ w - y)^2", "w").taylor({"w": "a"})
    assert str(polynomial).replace(" ", "") == "norm(X*a-y)**2+2*(dot(w-a,X.T*(X*a-y)))+dot(w-a,X.T*X*(w-a))"


def test_explicit_array_center():
    w = sp.IndexedBase("w")
    polynomial = sd.Cost(sd.norm(w), w, {"w": "d"}).taylor({w: np.array([3, 4])}, 1)
    assert sp.expand(polynomial.doit()) == (3 * w[0] + 4 * w[1]) / 5


def test_jacobian_matches_sympy():
    F = [x**2 * y, sp.sin(x), sp.Integer(3)]
    assert sd.jacobian(F, [y, x]) == sp.Matrix(F).jacobian([y, x])
    assert sd.jacobian([sp.Abs(x - y)], [x]).subs({x: 1, y: 3}) == sp.Matrix([-1])


def test_newton_step_minimizes_quadratic_model_and_solves_linear_model():
    cost, at = sd.Cost(sp.exp(x * y) + x**4 + y**2), {x: 1, y: sp.Rational(1, 2)}
    derivation = cost.derivation(of="newton")
    step = derivation.result.subs(at).doit().evalf()
    next_point = {x: at[x] + step[0], y: at[y] + step[1]}
    quadratic = cost.taylor(at)
    for partial in (*sp.Matrix([quadratic]).jacobian([x, y]), *sd.taylor(cost.gradient(), at, 1)):
        assert float(partial.subs(next_point)) == pytest.approx(0, abs=1e-12)
    assert "q = J + sᵀg + (1/2) sᵀHs" in str(derivation)
    assert "H^{-1}" in derivation.latex()
