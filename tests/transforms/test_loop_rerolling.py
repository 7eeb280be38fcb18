"""Long explicit costs compile to short kernels with correct derivatives."""

import mpmath
import numpy as np
import pytest
import reference
import sympy as sp
from scipy.optimize import linprog

import symdescent as sd
from symdescent.analysis.smoothing import build_smoothed_cost
from symdescent.autodiff import kernel_programs
from symdescent.ir.index_form import ExpressionBlock, make_scalar


def format_call(function, arguments):
    return f"{function}({', '.join(arguments)})"


def count_smoothed_hessian_statements(cost):
    form = build_smoothed_cost(cost.lower_to_index_form()).form
    return len(kernel_programs.build_hessian_program(form).statements)


def test_200_scalar_parameters_are_packed():
    chain = " + ".join(f"{k}*(x{k + 1} - x{k}^2)^2 + (1 - x{k})^2" for k in range(1, 200))
    kernel = sd.Cost(chain + " + (" + " + ".join(f"{k}*x{k}" for k in range(1, 201)) + ")^2/10000").compile()
    weights = np.arange(1, 201)

    def compute_cost(x):
        return (
            np.sum(weights[:-1] * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2) + (weights @ x) ** 2 / 1e4
        )

    reference.assert_matches(kernel, compute_cost, np.random.default_rng(0).normal(size=200))
    assert kernel.source.count("\n") < 150


def test_500_explicit_terms_are_rerolled():
    t, y = np.random.default_rng(0).normal(size=(2, 500)).round(6)
    kernel = sd.Cost(" + ".join(f"({u} - a*exp({v}*b) - c)^2" for u, v in zip(y, t, strict=True))).compile()
    reference.assert_matches(
        kernel, lambda x: np.sum((y - x[0] * np.exp(t * x[1]) - x[2]) ** 2), np.array([0.5, 0.3, -1.0])
    )
    assert kernel.source.count("\n") < 150


def test_packed_scalars_multiply_separate_columns():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 20)), rng.normal(size=40)
    cost = sd.Cost(
        "sum((y - tanh(" + " + ".join(f"b{j}*x{j}" for j in range(20)) + "))^2)", [f"b{j}" for j in range(20)]
    )
    kernel = cost.compile({"y": y} | {f"x{j}": X[:, j] for j in range(20)})
    reference.assert_matches(kernel, lambda b: np.sum((y - np.tanh(X @ b)) ** 2), rng.normal(size=20) / 5)


def test_rerolled_residuals_keep_their_order():
    a, b, t = make_scalar("a"), make_scalar("b"), np.arange(2.0, 42.0)
    blocks = tuple(ExpressionBlock(a * b - k if k % 3 else (a + k) * b**2) for k in range(2, 42))
    out = (
        sd.Cost("a*b")
        .compile()
        .create_evaluator(kernel_programs.build_jacobian_program, blocks)(np.array([2.0, 3.0]))
        .reshape(3, -1)
    )
    is_product = t % 3 > 0
    expected = np.where(is_product, [6 - t, 3 + 0 * t, 2 + 0 * t], [9 * (2 + t), 9 + 0 * t, 6 * (2 + t)])
    np.testing.assert_array_equal(out, expected)


def test_long_log_sum_exp_is_stable():
    kernel = sd.Cost("log(" + " + ".join(f"exp(x{k})" for k in range(40)) + ")").compile()
    x = np.random.default_rng(0).normal(size=40)
    softmax = np.exp(x) / np.exp(x).sum()
    np.testing.assert_allclose(kernel.hessian(x + 1000), np.diag(softmax) - np.outer(softmax, softmax), 1e-9)
    assert kernel.source.count("\n") < 250


def test_explicit_nonsmooth_terms_are_rerolled():
    y = np.random.default_rng(0).normal(size=61).round(4)
    cost = sd.Cost(" + ".join(f"abs(a - {value})" for value in y))
    result = sd.minimize(cost)
    assert result.success and abs(result.x[0] - np.median(y)) < 1e-10
    assert count_smoothed_hessian_statements(cost) < 61


def test_maximum_of_eight_terms_is_minimized():
    points = [(3, 0), (-3, 0), (1, 2), (0, -2), (2, 1), (-1, 1), (-2, -2), (1, -1)]
    result = sd.minimize("max(" + ", ".join(f"(a - {u} - 1)^2 + (b - {v})^2" for u, v in points) + ")")
    assert result.success and abs(result.fun - 9) < 1e-9  # the squared radius of the minimum enclosing circle


@pytest.mark.parametrize("seed", range(3))
def test_minimax_fit_of_200_points_matches_linprog(seed):
    rng = np.random.default_rng(seed)
    t = np.linspace(1, 5, 200).round(4)
    y = (2 * t + 0.1 + rng.normal(size=200) * 10.0 ** (3 - 3 * seed)).round(8)
    cost = sd.Cost(format_call("max", (f"abs(a*{u} + b - {v})" for u, v in zip(t, y, strict=True))))
    A, ones = np.c_[t, np.ones(200)], np.ones((200, 1))
    expected = linprog([0, 0, 1], np.block([[A, -ones], [-A, -ones]]), np.r_[y, -y], bounds=(None, None))
    result = sd.minimize(cost)
    assert result.success and result.fun == pytest.approx(expected.fun, rel=1e-9)
    np.testing.assert_allclose(result.x, expected.x[:2], rtol=1e-7)
    assert cost.compile().source.count("\n") < 100
    assert count_smoothed_hessian_statements(cost) < 100


def test_minimum_enclosing_circle_of_200_points_in_sympy():
    x, y = sp.symbols("x y")
    interior_points = np.random.default_rng(0).uniform(-2, 2, size=(197, 2)).round(3).tolist()
    points = [*interior_points, (6, 2), (-3, 5), (-2, -2)]
    result = sd.minimize(sp.Max(*((x - u) ** 2 + (y - v) ** 2 for u, v in points), evaluate=False))
    assert result.success and result.fun == pytest.approx(25, rel=1e-11)
    np.testing.assert_allclose(result.x, [1, 2], rtol=1e-9)


@pytest.mark.parametrize(("function", "sign"), [("max", 1), ("min", -1)])
def test_ties_in_a_long_extremum_share_the_derivative(function, sign):
    kernel = sd.Cost(format_call(function, [*(f"x{k}" for k in range(30)), "x30^3"])).compile()
    x, derivative = sign * np.linspace(-3, 0.5, 31), np.zeros(31)
    x[[3, 7, 30]], derivative[[3, 7, 30]] = sign, [1 / 3, 1 / 3, 1]
    assert kernel.value(x) == sign and kernel.source.count("\n") < 100
    np.testing.assert_allclose(kernel.gradient(x), derivative, rtol=1e-15)
    np.testing.assert_allclose(kernel.hessian(x), np.diag([0] * 30 + [2 * sign]), rtol=1e-15)
    for nonfinite, expected in [(np.nan, np.nan), (sign * np.inf, sign * np.inf), (-sign * np.inf, sign)]:
        x[5] = nonfinite
        np.testing.assert_equal(kernel.value(x), expected)


def test_maximum_of_many_parameters_is_minimized():
    c = np.linspace(0.5, 20, 40)
    squares = " + ".join(f"(x{k} - {value})^2/2" for k, value in enumerate(c))
    result = sd.minimize("2.25*" + format_call("max", (f"x{k}" for k in range(40))) + " + " + squares)
    assert result.success  # the largest entries are clipped, by 2.25 in total
    np.testing.assert_allclose(result.x, np.minimum(c, 18.75), rtol=1e-9)


def test_long_maximum_inside_a_row_sum_is_minimized():
    y, coefficients = np.random.default_rng(0).normal(size=31), np.linspace(-1, 1, 20).round(4)
    cost = "sum(" + format_call("max", (f"{k}*(y - a)" for k in coefficients)) + ")"  # which is |y - a|
    result = sd.minimize(cost, data={"y": y}, wrt="a")
    assert result.success and result.x[0] == pytest.approx(np.median(y), rel=1e-9)


def test_long_norm_is_one_nonsmooth_term():
    y = np.random.default_rng(0).normal(size=100).round(4)
    cost = sd.Cost("sqrt(" + " + ".join(f"(a - {value})^2" for value in y) + ")")
    result = sd.minimize(cost)
    assert result.success and result.x[0] == pytest.approx(y.mean(), rel=1e-8)


def test_nested_absolute_values_grow_the_program_linearly():
    source = "x"
    for _ in range(49):
        source = f"abs({source} - 1)"
    assert count_smoothed_hessian_statements(sd.Cost(source)) < 1000


def test_long_product_is_accurate_near_its_roots():
    roots = np.linspace(-1.5, 1.5, 45).round(4)
    kernel = sd.Cost("*".join(f"(x - {root})" for root in roots)).compile()
    for x in (0.3, roots[7], roots[7] + 1e-14):
        with mpmath.workdps(50):
            exact = mpmath.diffs(lambda x: mpmath.fprod(x - root for root in roots), x, 2)
            value, derivative, second_derivative = map(float, exact)
        actual = kernel.value([x]), kernel.gradient([x])[0], kernel.hessian([x])[0, 0]
        assert actual == pytest.approx((value, derivative, second_derivative), rel=1e-12, abs=0)
    assert kernel.source.count("\n") < 150


def test_100_branches_are_rerolled():
    rng = np.random.default_rng(0)
    t, y, x = rng.uniform(0, 100, 300), rng.normal(size=300), rng.uniform(1, 2, 100)
    steps = format_call("Piecewise", (f"(log(a{k}), t < {k + 1})" for k in range(100)))
    cost = sd.Cost(f"sum((y - {steps})^2)", [f"a{k}" for k in range(100)])
    t[t.astype(int) == 4], x[4] = 0, -1  # a branch that is not taken
    kernel, bins = cost.compile({"t": t, "y": y}), t.astype(int)
    value, gradient = kernel.value_and_gradient(x)
    residuals = y - np.log(x[bins])
    assert value == pytest.approx(residuals @ residuals, rel=1e-13) and len(kernel.source) < 20_000
    np.testing.assert_allclose(gradient, np.bincount(bins, -2 * residuals / x[bins], 100), rtol=1e-12)
    t[0] = 100
    assert np.isnan(cost.compile({"t": t, "y": y}).value(x))


@pytest.mark.parametrize("point", [(-0.9, 0.7), (0.0, -1.1), (0.0, 0.0)])
def test_polynomial_of_500_terms_uses_exponent_tables(point):
    weights = np.random.default_rng(0).integers(-99, 100, (25, 20))
    kernel = sd.Cost(" + ".join(f"{c}*a^{i}*b^{j}" for (i, j), c in np.ndenumerate(weights))).compile()

    def compute_partial(order_a, order_b):
        series = np.polynomial.polynomial
        return series.polyval2d(*point, series.polyder(series.polyder(weights, order_a), order_b, axis=1))

    assert kernel.value(point) == pytest.approx(compute_partial(0, 0), rel=1e-11)
    np.testing.assert_allclose(
        kernel.gradient(point), [compute_partial(1, 0), compute_partial(0, 1)], rtol=1e-11
    )
    hessian = [[compute_partial(2, 0), compute_partial(1, 1)], [compute_partial(1, 1), compute_partial(0, 2)]]
    np.testing.assert_allclose(kernel.hessian(point), hessian, rtol=1e-11)
    assert len(kernel.source) < 10_000


def test_nonsmooth_terms_nested_in_branches_are_generated_once():
    nested = "x"
    for _ in range(8):
        nested = f"where(y > 0, max({nested}, x)*x, x)"
    result = sd.minimize(f"({nested} - 512)^2 + (y - 1)^2", {"x": 1.5, "y": 2})
    assert result.success and result.x == pytest.approx([2, 1], rel=1e-7)
    assert len(result.problem.kernel.source) < 5000
