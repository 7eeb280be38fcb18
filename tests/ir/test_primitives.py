"""The table of primitives, real-valued calculus, constants and user-defined functions."""

import math
import pickle
import subprocess
import sys

import numpy as np
import precise
import pytest
import scipy.special
import sympy as sp
from sympy.codegen import cfunctions

import symdescent as sd
from symdescent.backends.cpu import expression_printer
from symdescent.ir import primitives, special_functions
from symdescent.ir.index_form import make_entry, make_scalar
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.transforms.stability import stabilize_expression

a, b, z = map(make_scalar, "abz")
DEFINED_ON_UNIT_INTERVAL = (
    "sin cos tan cot sec csc asin acos atan acot sinh cosh tanh coth sech csch asinh atanh acsch erf erfc"
)
FORMULAS = (
    [(f"{name}(a*b)", [[0.7, 0.9], [-0.6, 0.5]]) for name in DEFINED_ON_UNIT_INTERVAL.split()]
    + [(f"{name}(a*b)", [[1.7, 1.9], [-1.6, 1.5]]) for name in ("asec", "acsc", "acoth", "gamma", "digamma")]
    + [
        (f"{name}(a*b)", [[1.7, 1.9]])
        for name in ("acosh", "loggamma", "factorial", "log10", "log1p", "expm1")
    ]
    + [(f"{name}(a, b)", [[4.7, 1.9]]) for name in ("beta", "binomial", "logaddexp", "hypot")]
    + [
        ("asech(a*b) + polygamma(4, a - b)", [[0.7, 0.9]]),
        ("atan2(a, b)", [[0.7, 0.9], [-0.6, -0.5]]),
        ("a^2*floor(b) + b^2*ceil(a) + frac(a*b) + mod(a^2, b) + sign(a)*b^2", [[2.7, 1.9], [-1.6, -0.7]]),
        ("max(a*b, a^2, b^3)*min(a, b, 1)", [[2.7, 1.9], [-1.6, 0.7], [0.1, 2]]),
        ("a^7/b^5 + a^40 + b^1.5 + b^-2.5 + b^(1/3) + 2^a + a^-1", [[-1.1, 1.9]]),
    ]
)


@pytest.mark.parametrize(("text", "points"), FORMULAS, ids=[text for text, _ in FORMULAS])
def test_values_and_derivatives(text, points):
    kernel = sd.Cost(text).compile()
    for point in points:
        value, gradient, hessian = precise.compute_derivatives(
            precise.compile_formula(text, "ab"), point, 200
        )
        computed = *kernel.value_and_gradient(point), kernel.hessian(point)
        for actual, exact in zip(computed, (value, gradient, hessian), strict=True):
            np.testing.assert_allclose(actual, exact, rtol=1e-11, atol=1e-15)


UNARY_PRIMITIVES = [
    primitive
    for primitive in primitives.PRIMITIVES.values()
    if primitive.arity == (1, 1) and not issubclass(primitive.function, special_functions.KernelOnlyFunction)
]


@pytest.mark.parametrize("primitive", UNARY_PRIMITIVES, ids=lambda primitive: primitive.function.__name__)
def test_declared_range_monotonicity_and_curvature_hold(primitive):
    grid = np.linspace(-4.05, 4.05, 28)
    samples = {x: primitive.function(sp.Float(x)).evalf() for x in grid}
    x, y = np.array([(x, y) for x, y in samples.items() if y.is_real], dtype=float).T
    secant_slopes = np.diff(y) / np.diff(x)
    assert primitive.value_range[0] <= y.min() and y.max() <= primitive.value_range[1]
    direction = {"rising": 1, "falling": -1, "v_shaped": x[1:] + x[:-1], None: 0}[primitive.monotonicity]
    assert (secant_slopes * direction >= -1e-12).all()
    assert (
        np.diff(secant_slopes) * {"convex": 1, "concave": -1, None: 0}[primitive.curvature] >= -1e-12
    ).all()


SPECIAL_FUNCTIONS = [
    primitive.function
    for primitive in primitives.PRIMITIVES.values()
    if issubclass(primitive.function, special_functions.SpecialFunction)
]


@pytest.mark.parametrize("function", SPECIAL_FUNCTIONS, ids=lambda function: function.text_name)
def test_special_function_works_in_plain_sympy(function):
    call = function(*[z, 3 * z + 2][: primitives.PRIMITIVES[function].arity[0]])
    point = -0.75 if function is special_functions.Log1mExp else 0.75
    for expr, expanded in [(call, call.doit()), (call.diff(z, 2), call.doit().doit().diff(z, 2))]:
        exact = float(expanded.doit().subs(z, point))
        assert float(expr.subs(z, point)) == pytest.approx(exact, rel=1e-12)
        assert float(expr.subs(z, sp.Rational(point))) == pytest.approx(exact, rel=1e-12)
        assert sp.lambdify(z, expr)(np.array([point, point])) == pytest.approx([exact, exact], rel=1e-12)
    assert pickle.loads(pickle.dumps(call)) == call
    assert all(function.__name__ not in printer(call**2 / 3) for printer in (str, sp.latex, sp.pretty))


def test_sigmoid_prints_as_sigma():
    assert sp.latex(special_functions.Sigmoid(z) ** 2) == r"\sigma\left(z\right)^{2}"
    assert sp.pretty(special_functions.Sigmoid(z), use_unicode=True) == "σ(z)"


def test_stabilization_reports_its_rewrites():
    result, rewrites = stabilize_expression(a + sp.log(1 + sp.exp(z)))
    assert result == a + special_functions.Softplus(z)
    assert rewrites == [("softplus", sp.log(1 + sp.exp(z)), special_functions.Softplus(z))]


def test_other_entries_are_constants():
    i, j = sp.symbols("i j", integer=True)
    assert differentiate_expression(
        make_entry("w", i) ** 2 * make_entry("w", j), make_entry("w", i)
    ) == 2 * make_entry("w", i) * make_entry("w", j)


@pytest.mark.parametrize(
    ("text", "derivative"),
    [
        ("abs(a)", 0),
        ("max(a, 0)", 0.5),
        ("min(3*a, a)", 2),
        ("max(a, 2*a, 6*a)", 3),
        ("floor(a) + sign(a) + heaviside(a)", 0),
        ("where(a > 0, a, 5*a)", 5),
        ("where(sign(a + b) == 1, 4*a, a)", 4),
        ("where(a > 2, sqrt(a - 2) + 1/a, 3*a)", 3),
        ("where((a > 0) & (log(a - 1) < 1), log(a), 3*a)", 3),
    ],
)
def test_derivatives_at_nonsmooth_points_and_unselected_branches(text, derivative):
    kernel = sd.Cost(f"{text} + b^2").compile()
    np.testing.assert_array_equal(kernel.gradient([0, 1]), [derivative, 2])
    np.testing.assert_array_equal(kernel.hessian([0, 1]), [[0, 0], [0, 2]])


@pytest.mark.parametrize(
    "text",
    [
        "max(0, log(a))",
        "min(log(a), 0)",
        "sign(log(a))",
        "heaviside(log(a))",
        "where(log(a) > 0, 1, 2)",
        "Piecewise((1, a > 0))",
        "(a + 1)*log(a)",
        "log(a*exp(a))",
        "log(gamma(a/2))",
        "log(a^(a + 2))",
        "log(exp(a) - 1)",
        "a^(1/3)",
    ],
)
def test_nan_propagates(text):
    assert math.isnan(sd.Cost(text).compile().value([-1.0]))


@pytest.mark.parametrize(
    ("text", "derivative", "curvature"),
    [
        ("cos(sqrt(x))", -1 / 2, 1 / 12),
        ("sin(2*sqrt(x))^2", 4, -32 / 3),
        ("log(cosh(abs(x))) + sech(3*abs(x))", 0, -8),
        ("abs(x)^p", 0, 2),
        ("abs(x)^(p + 1)", 0, 0),
    ],
)
def test_even_function_of_sqrt_or_abs_is_smooth_at_zero(text, derivative, curvature):
    kernel = sd.Cost(text, wrt="x").compile({"p": 2})
    for x in ([0.0], [1e-30]):
        actual = kernel.gradient(x).item(), kernel.hessian(x).item()
        assert actual == pytest.approx((derivative, curvature), rel=1e-14, abs=1e-20)


def test_hessian_at_zero_of_norm_with_data_exponent():
    kernel = sd.Cost("norm(w)^p + cos(norm(w))", wrt="w").compile({"p": 2}, {"w": [0, 0]})
    assert kernel.hessian([0, 0]).tolist() == [[1, 0], [0, 1]]


def test_derivative_of_single_point_branch_is_rejected():
    for condition in ("a == 0", "abs(a) <= 0"):
        with pytest.raises(sd.Error, match="single point"):
            sd.Cost(f"where({condition}, 1, sin(a)/a)").compile().gradient([0])
    on_data = sd.Cost("sum(where(x == 0, a, a^2/x))", wrt="a").compile({"x": [0, 2]})
    assert on_data.gradient([3]) == [4]


def test_many_branches_terms_and_factors():
    product = sd.Cost("*".join(f"w{k}" for k in range(40))).compile()
    np.testing.assert_array_equal(product.gradient([0] + [2] * 39), [2.0**39] + [0] * 39)
    steps = sp.Piecewise(*((k * a, a < k) for k in range(1, 120)), (a**2, True), evaluate=False)
    kernel = sd.Cost(steps).compile()
    assert [kernel.value([x]) for x in (0.5, 77.5, 200)] == [0.5, 78 * 77.5, 40000]
    source = expression_printer.format_expression(
        sp.Add(*(make_scalar(f"x{k}") * (k - 7) for k in range(3000))), lambda leaf: "2.0"
    )
    assert eval(source) == 2 * sum(range(-7, 2993))


@pytest.mark.parametrize(
    ("expr", "point", "exact"),
    [
        (a - (0.1 + 0.2), 0.3, 0.3 - (0.1 + 0.2)),
        (a * sys.float_info.max, 0.5, sys.float_info.max / 2),
        (a * 2**80, 3, 3.0 * 2**80),
        (a * sp.Rational(10**400 + 1, 3 * 10**400), 1, 1 / 3),
        (a * sp.log(10**400), 1, 921.0340371976183),
        (sp.floor(a / 49), 49, 1),
        (sp.E * a + sp.pi, 0, math.pi),
        (a**-2, 4, 1 / 16),
        (cfunctions.log1p(a) + cfunctions.log10(a), 1, math.log(2)),
        (sp.Abs(sp.exp(sp.Symbol("a"))), 0, 1),
    ],
    ids=range(10),
)
def test_constants_keep_full_precision(expr, point, exact):
    assert sd.Cost(expr).compile().value([point]) == exact


def test_any_name_is_a_symbol():
    names = [
        "lambda",
        "gamma",
        "E",
        "I",
        "N",
        "S",
        "e",
        "θ",
        "µ",
        "exp",
        "zero_safe_product",
        "where",
        "square",
        "x",
        "inf",
    ]
    cost = sd.Cost(sum(k * sp.exp(sp.Symbol(name)) ** 2 for k, name in enumerate(names, 1)), wrt=names)
    np.testing.assert_array_equal(cost.compile().gradient(np.zeros(15)), 2 * np.arange(1, 16))


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (sp.besselk(1, a), "besselk"),
        (sp.Function("mystery")(a), "mystery"),
        (a + sp.I, "imaginary"),
        (a + sp.asin(2), r"asin\(2\)"),
        (a * 10**400, "too large"),
        (sp.polygamma(b, a), "order of polygamma"),
        (sp.Derivative(sp.sin(a), a), "Derivative"),
        ("hypot(a)", "at least 2"),
        ("a + factorial(10^9)", "Rescale"),
        (a + sp.exp(sp.exp(sp.exp(100))), "too large"),
    ],
    ids=range(10),
)
def test_error_names_the_unsupported_node(expr, message):
    with pytest.raises(sd.Error, match=message):
        sd.Cost(expr).compile().value([1.0])


def test_registration_uses_fdiff_and_imp():
    class cubic(sp.Function):
        _imp_ = staticmethod(lambda x, k: k * x**3)

        def fdiff(self, argindex=1):
            x, k = self.args
            return [3 * k * x**2, x**3][argindex - 1]

    sd.register_function(cubic)
    kernel = sd.Cost("sum(cubic(a*x, b))", wrt="a, b").compile({"x": np.arange(11)})
    assert kernel.value([1, 2]) == 2 * 3025
    np.testing.assert_array_equal(kernel.hessian([1, 2]), 3025 * np.array([[12, 3], [3, 0]]))


def test_uncompilable_numeric_function_is_called_through_python():
    sd.register_function(sp.besselj, numeric=scipy.special.jv)
    kernel = sd.Cost(sp.besselj(0, a) + sp.besselj(1, 2)).compile()
    assert kernel.value([1.5]) == pytest.approx(scipy.special.j0(1.5) + scipy.special.j1(2))
    assert kernel.hessian([1.5])[0, 0] == pytest.approx(scipy.special.jvp(0, 1.5, 2))
    with pytest.raises(sd.Error, match="besselj has no derivative"):
        sd.Cost(sp.besselj(a, 2)).compile().gradient([1.0])


def test_exception_in_numeric_function_gives_nan():
    def numeric(x):
        if x < 0:
            raise ValueError("negative")
        return x

    sd.register_function(sp.Function("partial_identity"), lambda x: 1, numeric)
    kernel = sd.Cost("partial_identity(a)").compile()
    assert kernel.value([2]) == 2 and math.isnan(kernel.value([-2]))


def test_cached_kernel_calls_latest_numeric_function():
    script = """
import sys, sympy as sp, symdescent as sd
for k in sys.argv[1:]:
    sd.register_function(sp.Function("f"), lambda x: 1, eval(f"lambda x: x + {k}"))
    print(sd.Cost("f(a)").compile().value([0.0]))
"""
    for offsets in (["1.0", "2.0"], ["3.0"]):
        run = subprocess.run(
            [sys.executable, "-c", script, *offsets], capture_output=True, text=True, check=True
        )
        assert run.stdout.split() == offsets


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((math.sin,), "SymPy function"),
        ((sp.sin, sp.cos, math.sin), "built in"),
        ((sp.Function("sum"), sp.cos, math.sin), "built in"),
        ((sp.Function("g"), sp.cos), "no numeric form"),
        ((sp.Function("g"), None, math.sin), "no derivative"),
        ((sp.Function("g"), math.cos, math.sin), "SymPy expressions"),
        ((sp.Function("g"), lambda x: b * x, math.sin), "free symbol b"),
        ((sp.Function("g"), lambda x, y: x, lambda x, y: x), "one for each"),
        ((sp.Function("g"), sp.cos, lambda x: x.shape), "numeric form of g fails"),
    ],
)
def test_invalid_registration_is_rejected(arguments, message):
    with pytest.raises(sd.Error, match=message):
        sd.register_function(*arguments)


def test_registering_another_derivative_is_rejected():
    sd.register_function(sp.Function("wave"), sp.cos, math.sin)
    with pytest.raises(sd.Error, match="another derivative"):
        sd.register_function(sp.Function("wave"), sp.sin, math.sin)
