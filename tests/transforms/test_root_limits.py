"""Derivatives where a root is exactly 0: their limit from inside the domain, or else NaN."""

import functools

import mpmath as mp
import numpy as np
import precise
import pytest

import symdescent as sd

BOUNDARY_OFFSET = 1e-60


def compute_derivative_limits(function, point):
    """Derivatives just inside the domain. One that is very large there is infinite on the boundary."""
    _, *derivatives = precise.compute_derivatives(
        function, [entry or BOUNDARY_OFFSET for entry in point], digits=600
    )
    return [np.where(abs(entry) > 1e12, np.copysign(np.inf, entry), entry) for entry in derivatives]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize(
    "text",
    [
        "sqrt(x)*sin(sqrt(x))",
        "cosh(sqrt(x))",
        "(1 + sqrt(3*x))*exp(-sqrt(3*x))",
        "x^0.5*log(1 + x^0.5)",
        "sin(x^(1/3))^3",
        "exp(sqrt(x)) + exp(-sqrt(x))",
        "tanh(sqrt(x))/sqrt(x)",
        "acos(1 - x)^2 + acosh(1 + 2*x)^2",
        "max(sqrt(x), 1)^2 + where(x > 1, sqrt(x), x)^2",
        "(1 + abs(x))*exp(-abs(x))",
    ],
)
def test_derivatives_at_root_equal_their_limits(text):
    kernel, reference = sd.Cost(text).compile(), precise.compile_formula(text, "x")
    gradient, hessian = compute_derivative_limits(reference, [0])
    assert_close(kernel.gradient([0]), gradient)
    assert_close(kernel.hessian([0]), hessian)
    assert_close(
        np.hstack(kernel.value_and_gradient([0.3])),
        np.hstack(precise.compute_derivatives(reference, [0.3])[:2]),
    )


@pytest.mark.parametrize(
    "text",
    ["sin(x^0.2)^5", "sqrt(x)*sqrt(sin(x))", "(x^3)^(1/3)", "1/(1 + 1/x)", "atan(1/x)", "sigmoid(log(x))"],
)
def test_unknown_gradient_limit_is_nan(text):
    kernel, reference = sd.Cost(text).compile(), precise.compile_formula(text, "x")
    assert abs(compute_derivative_limits(reference, [0])[0]) == pytest.approx(1)
    value, gradient = kernel.value_and_gradient([0])
    assert np.isfinite(value) and np.isnan(gradient)
    assert_close(kernel.gradient([0.3]), precise.compute_derivatives(reference, [0.3])[1])


@pytest.mark.parametrize("text", ["x^(3/2)*sqrt(x + x^2)", "x^1.5*sqrt(sin(x))", "x^(5/4)*sqrt(sin(x))"])
def test_unknown_hessian_limit_is_nan(text):
    kernel = sd.Cost(text).compile()
    assert compute_derivative_limits(precise.compile_formula(text, "x"), [0])[1] > 1
    assert kernel.gradient([0]) == 0
    assert np.isnan(kernel.hessian([0]))


@pytest.mark.parametrize(
    ("text", "curvature"),
    [
        ("(1 + sqrt(3)*norm(w))*exp(-sqrt(3)*norm(w))", -3),
        ("norm(w)*tanh(norm(w))", 2),
        ("sin(norm(w))/norm(w)", -1 / 3),
        ("(1 - cos(norm(w)))/norm(w)^2", -1 / 12),
        ("exp(hypot(w[0], w[1])) - hypot(w[0], w[1])", 1),
    ],
)
def test_smooth_function_of_norm_has_hessian_at_zero(text, curvature):
    kernel = sd.Cost(text, wrt="w").compile(start={"w": np.zeros(2)})
    assert_close(kernel.hessian([0, 0]), curvature * np.eye(2))
    assert_close(kernel.hvp([0, 0], [1, 2]), [curvature, 2 * curvature])


@pytest.mark.parametrize(
    ("text", "derivative"),
    [("sum(sqrt(w))^2", np.nan), ("sum(sqrt(abs(w)))^2", 0), ("sqrt(w @ A @ w)^1.5", 0)],
)
def test_roots_inside_a_sum(text, derivative):
    data = {"A": np.eye(2)} if "A" in text else {}
    kernel = sd.Cost(text, wrt="w").compile(data, start={"w": np.zeros(2)})
    np.testing.assert_equal(kernel.gradient([0, 0]), [derivative, derivative])


def test_residual_vanishes_with_its_root():
    kernel = sd.Cost("sum((y - a*sqrt(k*t))^2)", wrt="a, k").compile({"y": [0, 0], "t": [0, 3]})
    assert_close(kernel.gradient([2, 0]), [0, 12])  # the cost is 3*a^2*k
    assert_close(kernel.hessian([2, 0]), [[0, 12], [12, 0]])


@pytest.mark.parametrize("model", ["exp(-(t/k)^a)", "exp(-a*sqrt(k*t))", "1 - 1/(1 + (t/k)^-a)"])
def test_zero_data_inside_root(model):
    kernel = sd.Cost(f"sum((y - ({model}))^2)", wrt="a, k").compile({"y": [0.5, 0.25], "t": [0, 2]})
    other_row = functools.partial(precise.compile_formula(f"(0.25 - ({model}))^2", "tak"), 2)
    _, gradient, hessian = precise.compute_derivatives(other_row, [0.7, 1.5])
    assert_close(kernel.gradient([0.7, 1.5]), gradient)
    assert_close(kernel.hessian([0.7, 1.5]), hessian)


def test_pairwise_distances_include_zero_diagonal():
    r = "sqrt(Sum(((X[i, k] - X[j, k])/w[k])^2, (k, 0, d - 1)))"
    text = f"Sum((Sum((1 + {r})*exp(-{r}), (j, 0, n - 1)) - 1)^2, (i, 0, n - 1))"
    kernel = sd.Cost(text, wrt="w").compile({"X": [[0, 1], [1, 3]]})

    def reference(a, b):
        distance = mp.hypot(1 / a, 2 / b)
        return 2 * ((1 + distance) * mp.exp(-distance)) ** 2

    _, gradient, hessian = precise.compute_derivatives(reference, [1, 2])
    assert_close(kernel.gradient([1, 2]), gradient)
    assert_close(kernel.hessian([1, 2]), hessian)
