"""The calling conventions of exported code: names, shapes, dtypes, errors and automatic differentiation."""

import ctypes
import math

import numpy as np
import pytest
import sympy as sp
from exported import TARGETS, build_c_data, compile_c_library, evaluate_source, load_module

import symdescent as sd
from symdescent.cli import main

RIDGE = sd.Cost("norm(X @ w + b - y)^2 + lambda*norm(w)^2", "w, b")
GROUPS = sd.Cost("sum((a[g[i]] - y[i])^2, (i, 0, n-1))", "a")
LOGISTIC = sd.Cost("sum(log(1 + exp(X @ w)) - y*(X @ w))", "w")
X, y = np.array([[1.0, 2], [3, -1], [0, 1]]), np.array([1.0, 0, 1])
INPUTS = {"X": X, "y": y, "w": np.ones(2), "b": 0.0, "lambda": 0.5}
HESSIAN = np.array([[21.0, -2, 8], [-2, 13, 4], [8, 4, 6]])


def test_results_have_the_shapes_of_the_inputs():
    functions = RIDGE.lambdify()
    value, gradient = functions.value_and_gradient(**INPUTS)
    assert (value, gradient["w"].tolist(), gradient["b"]) == (9, [17, 5], 8)
    columns = INPUTS | {"w": np.ones((2, 1)), "y": y[:, None]}
    assert functions.gradient(**columns)["w"].tolist() == [[17], [5]]
    assert load_module(functions.source)["gradient"](X=X, y=y[:, None], w=[[1], [1]], b=0, lambda_=0.5)[
        "w"
    ].shape == (2, 1)
    np.testing.assert_array_equal(functions.hessian(**INPUTS), HESSIAN)
    np.testing.assert_array_equal(functions.hvp([0, 1, 0], **INPUTS), HESSIAN[1])
    assert functions.hvp({"w": [0, 0], "b": 1}, **INPUTS)["w"].tolist() == [8, 4]


def test_inputs_decide_which_names_are_arrays():
    functions = sd.Cost("sum((y - a*x)^2) + c*sum(x)", "a").lambdify()
    assert functions.value(a=1, x=[1, 2], y=[2, 4], c=10, unused=0) == 35


def test_sizes_are_inferred_or_given():
    assert sd.Cost("sum((a - x)^2)/n", "a").lambdify().value(a=0, x=[1, 3]) == 5
    prefix_sum = sd.Cost("sum(a*x[i], (i, 0, m-1))", "a").lambdify()
    assert (prefix_sum.value(a=1, x=[1, 2, 4]), prefix_sum.value(a=1, x=[1, 2, 4], m=2)) == (7, 3)


@pytest.mark.parametrize(
    ("cost", "inputs", "message"),
    [
        (RIDGE, {"w": [1, 1]}, "No value is given for X, b, lambda, y"),
        (RIDGE, INPUTS | {"y": [1, 2]}, r"y has shape \(2,\), but the cost needs \(3,\)"),
        (RIDGE, INPUTS | {"y": y * 1j}, "Cannot cast"),
        (GROUPS, {"a": [0, 0], "g": [0, -1, 1], "y": y}, "subscript of a runs from -1 to 1"),
        (GROUPS, {"a": [0, 0], "g": [0, 0.5, 1], "y": y}, "g is used as a subscript"),
        (sd.Cost("sum(a^j, (j, 1, m))", "a"), {"a": 2}, "size m cannot be inferred"),
    ],
)
def test_invalid_inputs_are_rejected(cost, inputs, message):
    with pytest.raises(sd.Error, match=message):
        cost.lambdify().value(**inputs)


def test_invalid_requests_are_rejected():
    bump = sd.register_function(sp.Function("export_bump"), lambda x: 1, lambda x: x)
    for call, message in [
        (lambda: RIDGE.lambdify("c"), "generate_code"),
        (lambda: RIDGE.generate_code("fortran"), "language must be"),
        (lambda: RIDGE.generate_code("c", prefix="a b"), "prefix must be"),
        (lambda: sd.Cost(bump(sp.Symbol("a"))).generate_code("c"), "export_bump is a registered function"),
        (
            lambda: sd.Cost(sp.Function("unknown")(sp.Symbol("a"))).lambdify().source,
            "unknown is not a function",
        ),
    ]:
        with pytest.raises(sd.Error, match=message):
            call()


@pytest.mark.parametrize("target", ["numpy", "c"])
def test_user_text_stays_text(target):
    names = [
        '"""\nraise SystemExit #', "*/ oops(); /* ??/", "lambda", "lambda_", "np", "like", "value", "int",
        "NAN", "µ", "μ", "exp", "t0", "sizes", "compute_softplus", "y0", "__debug__", "max",
    ]  # fmt: skip
    cost = sd.Cost(
        sum((k + 1) * sp.log(1 + sp.exp(sp.Symbol(name))) for k, name in enumerate(names[:9]))
        + sum(sp.Symbol(name) for name in names[9:]),
        names[:9],
    )
    data = dict.fromkeys(names[9:], 1.0)
    results = evaluate_source(target, cost, cost.compile(data), data, np.zeros(9), np.zeros(9))
    assert results["value"][0] == pytest.approx(45 * math.log(2) + 9)
    np.testing.assert_allclose(results["gradient"][0], np.arange(1, 10) / 2)
    assert cost.lambdify().gradient(**data, **dict.fromkeys(names[:9], 0))["lambda_"] == 2


@pytest.mark.parametrize("target", TARGETS)
def test_zero_cancels_an_infinite_derivative_in_a_matrix_product(target):
    cost, data = sd.Cost("sum(sqrt(Z @ p))", "p"), {"Z": np.array([[0.0, 0], [1, 3]])}
    results = evaluate_source(target, cost, cost.compile(data), data, np.ones(2), np.ones(2))
    np.testing.assert_allclose(results["gradient"][0], [0.25, 0.75])
    assert results["value"][0] == 2


def test_c_reports_subscripts_out_of_bounds():
    kernel = GROUPS.compile({"g": [0, 1, 1], "y": y})
    library, data = compile_c_library(GROUPS.generate_code("c", prefix="groups")), build_c_data(kernel)
    arguments = ctypes.byref(data), (ctypes.c_double * 2)(), ctypes.byref(value := ctypes.c_double())
    assert (library.groups_value(*arguments), value.value) == (0, 2)
    kernel.values["g"][0] = 2
    assert library.groups_value(*arguments) == 1


@pytest.mark.parametrize("library_name", ["numpy", "jax", "torch"])
def test_float32_is_preserved(library_name):
    library = pytest.importorskip(library_name)
    convert = library.tensor if library_name == "torch" else np.asarray
    cost = sd.Cost("mean(where(X @ w > 2, 1, 2)*hypot(X @ w, 1)) + log(n)*a", "w, a")
    value, gradient = cost.lambdify(library_name).value_and_gradient(
        X=convert(X.astype(np.float32)), w=[1, 1], a=1.0
    )
    assert {np.asarray(array).dtype for array in (value, *gradient.values())} == {np.dtype(np.float32)}
    assert float(value) == pytest.approx((10**0.5 + 2 * 5**0.5 + 2 * 2**0.5) / 3 + math.log(3), rel=1e-6)


def test_torch_follows_the_device():
    torch = pytest.importorskip("torch")
    hessian = RIDGE.lambdify("torch").hessian(**INPUTS | {"X": torch.ones(3, 2, device="meta")})
    assert (hessian.device.type, hessian.dtype, hessian.shape) == ("meta", torch.float32, (3, 3))


def test_autograd_uses_the_exact_gradient_where_the_stable_form_has_a_kink():
    torch = pytest.importorskip("torch")
    functions, w = LOGISTIC.lambdify("torch"), torch.zeros(2, dtype=torch.float64, requires_grad=True)
    (3 * functions.value(w=w, X=X, y=y)).backward()
    np.testing.assert_allclose(w.grad, 3 * (0.5 - y) @ X)
    with pytest.raises(sd.Error, match="X is data"):
        functions.value(w=w, X=torch.tensor(X, requires_grad=True), y=y)


def test_jax_transformations_use_the_exact_derivatives():
    jax = pytest.importorskip("jax")
    compute_value = jax.jit(lambda w, X: LOGISTIC.lambdify("jax").value(w=w, X=X, y=y))
    np.testing.assert_allclose(jax.jit(jax.grad(compute_value))(np.zeros(2), X), (0.5 - y) @ X)
    np.testing.assert_allclose(jax.jit(jax.hessian(compute_value))(np.zeros(2), X), X.T @ X / 4)
    with pytest.raises(ValueError, match="X is data"):
        jax.grad(compute_value, 1)(np.zeros(2), X)


def test_traced_subscripts_out_of_bounds_give_nan():
    compute_value = pytest.importorskip("jax").jit(GROUPS.lambdify("jax").value)
    assert compute_value(a=np.zeros(2), g=np.array([0, 1, 1]), y=y) == 2
    assert np.isnan(compute_value(a=np.zeros(2), g=np.array([0, 2, 1]), y=y))


def test_command_prints_the_source(capsys):
    assert main(["derive", "norm(X @ w - y)^2", "--wrt", "w", "--code", "numpy"]) == 0
    assert load_module(capsys.readouterr().out)["value"](w=[1, 1], X=X, y=y) == 8
    assert main(["derive", "a^2", "--code", "c", "--latex"]) == 2
    assert "Run --latex separately" in capsys.readouterr().err
