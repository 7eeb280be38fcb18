"""Plain `sympy.lambdify` and SymPy's code printers, on the expressions that a cost returns."""

import ctypes
import pickle

import numpy as np
import pytest
import sympy as sp
from exported import compile_c_library
from models import MODELS, generate_values

import symdescent as sd
from symdescent.derivation.nodes import UnitStep
from symdescent.ir import special_functions as special

VALUES = generate_values(rows=4, columns=3) | {"n": 4, "d": 3, "k": 2, "b": 0.3}
VALUES |= {"x": VALUES["X"][:, 0], "theta": np.array([0.5, -1, 2, 0.25]), "g": np.array([0.0, 2, 2, 1])}


def evaluate_by_lambdify(expr, as_columns=False):
    symbols = sorted((symbol for symbol in expr.free_symbols if not symbol.is_Indexed), key=str)
    values = [VALUES[symbol.name] for symbol in symbols]
    if as_columns:
        values = [value[:, None] if np.ndim(value) == 1 else value for value in values]
    return np.asarray(sp.lambdify(symbols, expr)(*values), dtype=float)


def assert_lambdify_matches_export(cost):
    functions, names = cost.lambdify(), cost.parameters
    gradient = functions.gradient(**VALUES)
    boundaries = np.cumsum([0, *(np.size(VALUES[name]) for name in names)])
    hessian = functions.hessian(**VALUES)
    for as_columns in (False, True):
        for row, name in enumerate(names):
            actual = evaluate_by_lambdify(cost.gradient(name), as_columns)
            assert actual.shape == gradient[name].shape + (1,) * (as_columns and gradient[name].ndim == 1)
            np.testing.assert_allclose(actual.ravel(), gradient[name].ravel(), atol=1e-12)
            for column, other_name in enumerate(names):
                block = hessian[slice(*boundaries[row : row + 2]), slice(*boundaries[column : column + 2])]
                actual = evaluate_by_lambdify(cost.hessian(name, other_name), as_columns)
                np.testing.assert_allclose(actual.ravel(), block.ravel(), atol=1e-12)


@pytest.mark.parametrize("notation", ["matrix", pytest.param("index", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_model_derivatives(name, notation):
    assert_lambdify_matches_export(MODELS[name].build_cost(notation))


@pytest.mark.parametrize(
    ("text", "wrt"),
    [
        ("mean((X @ w + b - y)^2) + lambda*norm(w)^2", "w, b"),
        ("sum((theta[0] + sum(theta[j]*X[i, j], (j, 1, d)) - y[i])^2, (i, 1, n))", "theta"),
        ("sum(where((x[i] > 0) & (y[i] < b), b*x[i]^2, exp(b*y[i])), (i, 1, n))", "b"),
        ("sum((w[j+1] - w[j]^2)^2, (j, 0, d-2))", "w"),
        ("sum((w[g[i]] - y[i])^2, (i, 0, n-1)) + norm(w)^2", "w"),
        ("sum(max(0, 1 - y*(X @ w + b))^2)", "w, b"),
    ],
)
def test_derivatives_of_text(text, wrt):
    assert_lambdify_matches_export(sd.Cost(text, wrt))


@pytest.mark.parametrize("as_columns", [False, True])
@pytest.mark.parametrize(
    "name", sorted(MODELS.keys() - {"ridge", "softmax"})
)  # these two are SymPy's own Trace
def test_stated_matrix_cost(name, as_columns):
    model = MODELS[name]
    expected = model.bind_numpy_cost(VALUES)(model.flatten_parameters(VALUES))
    assert evaluate_by_lambdify(model.build_cost("matrix").expr, as_columns).item() == pytest.approx(expected)


def test_column_beside_vector_is_a_vector():
    expr = sd.Cost("mean((X @ w + b - y)^2) + norm(w, 1) + sum(log(sum(exp(X), axis=1)))", "w, b").expr
    X, w, y = (VALUES[name] for name in "Xwy")
    expected = np.mean((X @ w + 0.3 - y) ** 2) + abs(w).sum() + np.log(np.exp(X).sum(1)).sum()
    assert sp.lambdify(sp.symbols("X w b y"), expr)(X, w, 0.3, y[:, None]) == pytest.approx(expected)


def test_sizes_come_from_the_shapes():
    hessian = sd.Cost("mean((X @ w - y)^2) + alpha*norm(w)^2", "w").hessian()
    X = VALUES["X"]
    np.testing.assert_allclose(sp.lambdify(sp.symbols("X alpha"), hessian)(X, 2), X.T @ X / 2 + 4 * np.eye(3))


def test_result_behaves_as_the_plain_expression():
    x, a = sp.IndexedBase("x"), sp.Symbol("a")
    i, n = sp.symbols("i n", integer=True)
    gradient = sd.Cost(sp.Sum(sp.sin(a * x[i]), (i, 1, n)), "a").gradient("a")
    plain = sp.Sum(sp.cos(a * x[i]) * x[i], (i, 1, n))
    assert (
        gradient == plain
        and plain == gradient
        and hash(gradient) == hash(plain)
        and str(gradient) == str(plain)
    )
    copy, values = pickle.loads(pickle.dumps(gradient)), np.array([1.0, 2.0])
    assert (
        sp.lambdify((a, x, n), copy)(0, values, 2) == sp.lambdify((a, x), gradient.subs(n, 2))(0, values) == 3
    )
    restated = pickle.loads(pickle.dumps(sd.Cost(gradient**2, "a")))
    assert (
        restated.lambdify().value(a=0, x=values)
        == sd.Cost(gradient**2, "a").lambdify().value(a=0, x=values)
        == 9
    )


z = sp.Symbol("z")
UNARY_FUNCTIONS = [
    special.Softplus, special.Sigmoid, special.Expm1, special.LogCosh, special.LogNormalCdf,
    special.InverseMills, special.MillsGap, UnitStep,
]  # fmt: skip
CALLS = [
    *(function(z) for function in UNARY_FUNCTIONS),
    special.Log1p(z**2), special.Log1mExp(-(z**2)), special.XLogX(z**2), special.XLogY(z, z**2 + 2),
    special.LogAddExp(z, 2 * z, 1), special.Hypot(1, z),
]  # fmt: skip
POINTS = np.array([-700, -25, -3, -1e-9, 0.4, 6, 30.0])


@pytest.mark.parametrize("library_name", ["c", "jax", "torch"])
def test_scalar_functions_in_code_printers(library_name):
    if library_name == "c":
        functions = (f"double f{k}(double z) {{ return {sp.ccode(call)}; }}" for k, call in enumerate(CALLS))
        library = compile_c_library("\n".join(["#include <math.h>", *functions, ""]))
        prototype = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)
        results = [list(map(prototype((f"f{k}", library)), POINTS)) for k in range(len(CALLS))]
    else:
        library = pytest.importorskip(library_name)
        function = sp.lambdify(z, CALLS, library_name)
        if library_name == "jax":
            with library.enable_x64():
                results = library.jit(function)(POINTS)
        else:
            results = function(library.tensor(POINTS))
    for call, actual in zip(CALLS, results, strict=True):
        expected = [float(call.evalf(30, subs={z: sp.Float(point, 30)})) for point in POINTS]
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-9, err_msg=str(call))


@pytest.mark.parametrize("array", [sp.IndexedBase("u"), sp.MatrixSymbol("u", 2, 1)])
def test_subs_replaces_entries_and_subexpressions_of_a_derivative(array):
    first, second = array[0], array[1]
    gradient = sd.Cost(first**2 * sp.sin(second), wrt=array).gradient()
    assert list(gradient.subs({first: 3, second: 1})) == [6 * sp.sin(1), 9 * sp.cos(1)]
    assert gradient[0].subs(sp.sin(second), 5) == 10 * first


def test_subs_replaces_a_matrix_sum():
    matrix = sp.MatrixSymbol("X", 3, 2)
    weights, targets, residual = (sp.MatrixSymbol(*pair, 1) for pair in (("w", 2), ("y", 3), ("r", 3)))
    gradient = sd.Cost(sd.norm(matrix * weights - targets) ** 2, wrt=weights).gradient()
    assert gradient.subs(matrix * weights - targets, residual) == 2 * matrix.T * residual
