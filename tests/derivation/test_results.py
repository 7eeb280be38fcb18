"""Gradients, Hessians and directional derivatives as SymPy objects."""

import pickle

import numpy as np
import pytest
import sympy as sp
from derivation_evaluator import DerivationEvaluator, evaluate_flat_gradient
from models import MODELS, d, generate_values, k, lam, n

import symdescent as sd

X, y, w = sp.MatrixSymbol("X", n, d), sp.MatrixSymbol("y", n, 1), sp.MatrixSymbol("w", d, 1)
a, b = sp.symbols("a b")
RIDGE = sd.Cost(sd.norm(X * w - y) ** 2 / n + lam * sd.norm(w) ** 2, wrt=w)
VALUES = generate_values(rows=3, columns=2) | {"n": 3, "d": 2, "k": 2, "b": 0.3}
SIZES = {n: 3, d: 2, k: 2}


def list_blocks(result):
    return (
        [block for value in result.values() for block in list_blocks(value)]
        if isinstance(result, dict)
        else [result]
    )


def evaluate_by_substitution(expr):
    matrices = {symbol: sp.Matrix(VALUES[symbol.name]) for symbol in expr.atoms(sp.MatrixSymbol)}
    scalars = {symbol: VALUES[symbol.name] for symbol in expr.atoms(sp.Symbol) if symbol.name in VALUES}
    return np.array(expr.subs(matrices | scalars).doit().evalf(), dtype=float)


def compute_complex_step_gradient(model):
    function, x = model.bind_numpy_cost(VALUES), model.flatten_parameters(VALUES)
    return np.array([function(x + 1e-30j * step).imag / 1e-30 for step in np.eye(len(x))])


def test_scalar_parameters_give_sympy_matrices():
    rosenbrock = (1 - a) ** 2 + 100 * (b - a**2) ** 2
    assert sd.Cost(a**2).gradient() == sd.Cost("a^2").gradient() == sp.Matrix([2 * a])
    assert sd.Cost(abs(a)).gradient() == sp.Matrix([sp.sign(a)])
    assert sd.Cost(sp.sqrt(1 + a**2)).gradient() == sp.Matrix([a / sp.sqrt(1 + a**2)])
    assert sd.Cost(rosenbrock).hessian() == sp.hessian(rosenbrock, [a, b]).expand()
    assert sd.Cost(rosenbrock).hessian("a", b) == -400 * a


def test_polynomial_costs_give_sympy_matrix_expressions():
    assert RIDGE.gradient() == 2 / n * X.T * (X * w - y) + 2 * lam * w
    assert RIDGE.hessian() == 2 / n * X.T * X + 2 * lam * sp.Identity(d)
    assert sp.latex(RIDGE.gradient()) == r"\frac{2}{n} X^{T} \left(X w - y\right) + 2 \lambda w"


@pytest.mark.parametrize("notation", ["index", "matrix"])
@pytest.mark.parametrize("name", MODELS)
def test_results_contain_no_internal_nodes(name, notation):
    cost = MODELS[name].build_cost(notation)
    for result in list_blocks(cost.gradient()) + list_blocks(cost.hessian()):
        assert not result.has(sp.KroneckerDelta, sp.DiracDelta, sp.Dummy, sp.Lambda, sp.re, sp.im)
        assert result.has(sp.Piecewise) == (name == "huber")
        assert {symbol.name for symbol in result.free_symbols if not symbol.is_Indexed} <= set(VALUES)
        assert "+ -" not in sp.latex(result)
        assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("name", MODELS)
def test_substituting_and_lambdifying_give_the_gradient(name):
    gradients, expected = (
        list_blocks(MODELS[name].build_cost("matrix").gradient()),
        compute_complex_step_gradient(MODELS[name]),
    )
    np.testing.assert_allclose(
        np.concatenate([evaluate_by_substitution(block).ravel() for block in gradients]), expected
    )
    actual = []
    for gradient in gradients:
        symbols = list(gradient.free_symbols)
        arguments = (
            np.reshape(VALUES[s.name], (len(VALUES[s.name]), -1)) if s.is_Matrix else VALUES[s.name]
            for s in symbols
        )
        actual += list(sp.lambdify(symbols, gradient)(*arguments).ravel())
    np.testing.assert_allclose(actual, expected)


def test_hessian_with_identity_term_evaluates():
    expected = 2 / 3 * VALUES["X"].T @ VALUES["X"] + 0.6 * np.eye(2)
    np.testing.assert_allclose(evaluate_by_substitution(RIDGE.hessian()), expected)


def test_index_notation_evaluates_in_bounds():
    x, j = sp.IndexedBase("x"), sp.Symbol("j", integer=True)
    chained = sp.Sum(100 * (x[j + 1] - x[j] ** 2) ** 2 + (1 - x[j]) ** 2, (j, 0, d - 2))
    cost, entries = sd.Cost(chained, wrt=x), [x[index] for index in range(4)]
    unrolled = chained.subs(d, 4).doit()
    assert (
        cost.gradient().subs(d, 4).doit().expand() == sp.Matrix([unrolled.diff(e) for e in entries]).expand()
    )
    assert cost.hessian().subs(d, 4).as_explicit().expand() == sp.hessian(unrolled, entries).expand()


def test_blocks_are_keyed_by_parameter_name():
    cost = sd.Cost(sd.logistic(X, y, w, intercept=b), wrt=[w, b])
    assert cost.gradient() == {"w": cost.gradient(w), "b": cost.gradient("b")}
    assert cost.hessian()["w"]["b"] == cost.hessian()["w", "b"] == cost.hessian(w, b)
    assert (cost.hessian(w, b).shape, cost.hessian(b, w).shape) == ((d, 1), (1, d))
    assert cost.gradient(X).shape == X.shape
    with pytest.raises(sd.Error, match="z is not in the cost"):
        cost.gradient("z")
    with pytest.raises(sd.Error, match="'gradient', 'hessian'.*'jacobian'"):
        cost.derivation(of="jacobian")


def test_row_vector_gradient_preserves_shape():
    v = sp.MatrixSymbol("v", 1, d)
    gradient = sd.Cost(sd.norm(v * X.T - y.T) ** 2, wrt=v).gradient()
    assert (gradient - 2 * (v * X.T - y.T) * X).doit().expand() == sp.ZeroMatrix(1, d)


def test_exponentially_large_cost_is_rejected():
    value = a
    for _ in range(15):
        value = sp.sin(value) * sp.cos(value)
    with pytest.raises(sd.Error, match="too long to derive"):
        sd.Cost(value, wrt=a).derivation()


def test_directional_derivatives_use_the_unit_vector():
    cost = sd.Cost(a**2 * b)
    assert cost.directional([3, 4]) == cost.directional({a: 6, "b": 8}) == 6 * a * b / 5 + 4 * a**2 / 5
    assert cost.directional({"b": -2}) == -(a**2)
    gradient = evaluate_flat_gradient(RIDGE, VALUES)
    assert evaluate_by_substitution(RIDGE.directional([3, 4])) == pytest.approx(gradient @ [0.6, 0.8])
    derivative_along_w = RIDGE.directional(w)
    assert evaluate_by_substitution(derivative_along_w) == pytest.approx(
        gradient @ VALUES["w"] / np.linalg.norm(VALUES["w"])
    )


@pytest.mark.parametrize(
    ("direction", "message"),
    [
        ([0, 0], "zero"),
        ([1], "1 entries"),
        ({"c": 1}, "has c"),
        ([1, np.nan], "b contains nan"),
        (["1", 2], "a contains"),
    ],
)
def test_invalid_direction_is_rejected(direction, message):
    with pytest.raises(sd.Error, match=message):
        sd.Cost(a**2 * b).directional(direction)


def test_steepest_descent_is_normalized_negative_gradient():
    cost = sd.Cost(sd.ridge(X, y, w, lam, intercept=b), wrt=[w, b])
    gradient, (direction, rate) = evaluate_flat_gradient(cost, VALUES), cost.steepest_descent()
    assert evaluate_by_substitution(rate) == pytest.approx(np.linalg.norm(gradient))
    actual = np.concatenate([evaluate_by_substitution(block).ravel() for block in direction.values()])
    np.testing.assert_allclose(actual, -gradient / np.linalg.norm(gradient))
    assert evaluate_by_substitution(cost.directional(direction)) == pytest.approx(
        -evaluate_by_substitution(rate)
    )


@pytest.mark.parametrize("name", MODELS)
def test_mean_of_row_gradients_equals_gradient(name):
    cost = MODELS[name].build_cost("index")
    rows = [evaluate_flat_gradient(cost, VALUES, cost.row_gradient(), {"i": row}) for row in range(3)]
    np.testing.assert_allclose(np.mean(rows, axis=0), compute_complex_step_gradient(MODELS[name]))


def test_row_gradient_reads_only_its_row():
    row = DerivationEvaluator(RIDGE, VALUES).evaluate_matrix(RIDGE.row_gradient(), {"i": 1}).ravel()
    features, weights = VALUES["X"][1], VALUES["w"]
    np.testing.assert_allclose(row, 2 * (features @ weights - VALUES["y"][1]) * features + 0.6 * weights)
    with pytest.raises(sd.Error, match="square root"):
        sd.Cost(sd.norm(X * w - y), wrt=w).row_gradient()
