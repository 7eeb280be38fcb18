"""Formulas that plain SymPy and lambdify get wrong, from text to kernel, compared with mpmath."""

import json
from pathlib import Path

import mpmath as mp
import numpy as np
import precise
import pytest
import sympy as sp

import symdescent as sd

SHARED_CASES_PATH = Path(__file__).parents[3] / "shared" / "data" / "hard-expressions.json"
CASES = json.loads(SHARED_CASES_PATH.read_text()) if SHARED_CASES_PATH.exists() else []


def assert_close(actual, reference, rtol=1e-9):
    np.testing.assert_allclose(
        actual, np.array(reference, dtype=float), rtol=rtol, atol=1e-300, equal_nan=False
    )


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case["id"]) for case in CASES]
    or [pytest.param(None, marks=pytest.mark.skip(reason="../shared is absent"))],
)
def test_shared_case(case):
    x = list(case["point"].values())
    try:
        kernel = sd.Cost(case["expr"], wrt=list(case["point"])).compile()
        value, gradient = kernel.value_and_gradient(x)
    except sd.Error:
        assert case.get("may_refuse")
        return
    assert_close(value, case["value"])
    if case.get("gradient"):
        assert_close(gradient, case["gradient"])
    if case.get("hessian"):
        assert_close(kernel.hessian(x), case["hessian"])


TAILS = [[-750], [-40], [-0.3], [1e-3], [38], [720]]
LABELLED = [[38, 1], [-38, 0], [-750, 1], [750, 0], [0.3, 0.25], [0, 1]]
PAIRS = [[800, 801], [-900, -860], [1, -1e10], [0.5, 0.25]]
NEAR_ZERO = [[1e-9], [-1e-5], [0.03], [0.033], [0.9]]
POINTS_BY_FORMULA = {
    "log(1 + exp(z))": TAILS,
    "log(exp(-z) + 1.0)": TAILS,
    "log1p(exp(2*z))": TAILS,
    "log(exp(z) + 1) - z": TAILS,
    "log(3 + 2*exp(z))": TAILS,
    "log(1 + 10^z)": TAILS,
    "exp(z)/(1 + exp(z))": TAILS,
    "1 - 1/(1 + exp(-z))": TAILS,
    "exp(-z)/(1 + exp(-z))^2": TAILS,
    "5/(2 + 3*exp(-z))": TAILS,
    "(1 + exp(z))^-0.01": TAILS,
    "exp(z/2)/(1 + exp(z))": TAILS,
    "log(exp(z)/(exp(z) + 1))": TAILS,
    "log(1 - sigmoid(z))": TAILS,
    "log((1 + tanh(z/2))/2)": TAILS,
    "1 - tanh(z)^2": TAILS,
    "(exp(z) - exp(-z))/(exp(z) + exp(-z))": TAILS,
    "(1 - exp(-2*z))/(1 + exp(-2*z))": TAILS,
    "sinh(z)/cosh(z)": TAILS,
    "log(1 - tanh(z)^2)": TAILS[1:5],
    "log(sinh(z))": [[1e-9], [38], [720]],
    "log(cosh(z))": [*TAILS, [1e-9]],
    "log((exp(z) + exp(-z))/2)": [*TAILS, [1e-9]],
    "log(2/cosh(z)^2)": TAILS,
    "-y*log(1/(1 + exp(-z))) - (1 - y)*log(1 - 1/(1 + exp(-z)))": LABELLED,
    "-(y*log(sigmoid(z)) + (1 - y)*log(sigmoid(-z)))": LABELLED,
    "-log(sigmoid(z)^y*(1 - sigmoid(z))^(1 - y))": LABELLED,
    "log(1 + exp(z)) - y*z": LABELLED,
    "(y - 1/(1.0 + exp(-z)))^2": LABELLED[:2],
    "(1 - y)*z + log(1 + exp(-z))": LABELLED,
    "max(z, 0) - z*y + log(1 + exp(-abs(z)))": LABELLED,
    "log(exp(z) + exp(y))": PAIRS,
    "-log(exp(z)/(exp(z) + exp(y)))": PAIRS,
    "exp(y)/(exp(y) + exp(z))": PAIRS,
    "log(1 + exp(z) + exp(y))": PAIRS,
    "exp(z)/(1 + exp(z) + exp(y))": PAIRS,
    "log(0.3*exp(z) + 0.7*exp(y))": PAIRS,
    "log(y*exp(z) + (1 - y)*exp(x))": [[800, 0.25, 801], [-800, 0.5, -803]],
    "exp(z)/exp(y)": PAIRS[:2],
    "log(1 + y*exp(z))": [[-40, 2], [2, 0.5], [1, -0.25]],
    "log(y*exp(-z^2/2)/sqrt(2*pi))": [[50, 2]],
    "log(z^y*exp(-z)/factorial(y))": [[900, 1000], [0.5, 2]],
    "log(gamma(z))": [[500], [-1.5], [1e-100]],
    "log(binomial(z, y)) + log(beta(z, y))": [[3000, 1200]],
    "log(1 + z)": NEAR_ZERO,
    "exp(z) - 1": NEAR_ZERO,
    "2 - 2*exp(-z^2)": NEAR_ZERO,
    "exp(z) - exp(-z)": NEAR_ZERO,
    "log(1 - exp(-z))": [[1e-20], [0.5], [50], [400]],
    "log(exp(z) - 1)": [[1e-20], [0.5], [800]],
    "log(1 - exp(-exp(z)))": [[-5], [0.5], [4]],
    "(exp(z) - 1)/z": NEAR_ZERO,
    "z/(1 - exp(-z/10))": [*NEAR_ZERO, [-900]],
    "(z + 40)/(1 - exp(-(z + 40)/8))": [[-40 + 2**-30], [-10]],
    "(1 - exp(-z*y))/z": [[1e-9, 2], [25, 2], [1e-40, 1e38]],
    "log(1 + z)/z": NEAR_ZERO,
    "sin(pi*z)/(pi*z)": NEAR_ZERO[1:],
    "(1 - cos(z))/z^2": NEAR_ZERO,
    "(y^z - 1)/z": [[1e-9, 3], [0.5, 3]],
    "-z*log(z) - (1 - z)*log(1 - z)": [[1e-20], [0.25]],
    "sqrt(z^2 + 4*y^2)": [[3e170, 4e170], [3e-170, -4e-170], [1, 1e-9]],
    "(1 + z^2)^0.5": [[1e9], [1e-9], [-1e200], [0]],
    "sqrt(z^2 + y^2 + x^2)": [[3e170, 4e170, 1e170], [3e-170, 4e-170, 1e-170]],
    "abs(z)^2 + hypot(z, y)^2": [[0, 0]],
    "log((1 + erf(z/sqrt(2)))/2)": [[-9], [-30], [0.5], [9]],
    "log(0.5 + 0.5*erf(z))": [[-30], [6]],
    "log(1 - (1 + erf(z/sqrt(2)))/2)": [[9], [-9]],
    "log(erfc(z))": [[1e5], [30], [-3]],
    "1 - erf(z)": [[9]],
}


def check_derivatives(kernel, point, reference):
    for actual, expected in zip(
        (*kernel.value_and_gradient(point), kernel.hessian(point)), reference, strict=True
    ):
        assert_close(actual, expected)


@pytest.mark.parametrize("text", POINTS_BY_FORMULA)
def test_unstable_formula_matches_mpmath(text):
    names = "zyx"[: len(POINTS_BY_FORMULA[text][0])]
    kernel = sd.Cost(text, wrt=list(names)).compile()
    for point in POINTS_BY_FORMULA[text]:
        check_derivatives(
            kernel, point, precise.compute_derivatives(precise.compile_formula(text, names), point)
        )


@pytest.mark.parametrize(
    ("text", "point", "reference"),
    [
        ("(exp(z) - 1)/z", [0], (1, [1 / 2], [[1 / 3]])),
        ("sin(z)/z", [0], (1, [0], [[-1 / 3]])),
        ("(y^z - 1)/z", [0, 1], (0, [0, 1], [[0, 0], [0, -1]])),
        ("(y^z - 1)/z", [2, -3], (4, None, None)),
        ("sin(sqrt(z^2 + y^2))/sqrt(z^2 + y^2)", [0, 0], (1, [0, 0], [[-1 / 3, 0], [0, -1 / 3]])),
        ("z*log(z/y) + y", [0, 2], (2, [-np.inf, 1], None)),
        ("z*(log(z) - 1)", [0], (0, [-np.inf], None)),
        ("(z^2*log(z) - 1)^2", [0], (1, [0], None)),
        ("z*log(z)", [1e-320], (1e-320 * np.log(1e-320), [np.log(1e-320) + 1], None)),
        ("z^2.5 + z^y", [0, 3], (0, [0, 0], [[0, 0], [0, 0]])),
        ("1/(1 + (y/z)^2.5)", [0, 2], (0, [0, 0], None)),
        ("z + sqrt(z^2 + y^2 + x^2)", [0, 0, 0], (0, [1, 0, 0], None)),
        ("(z^2 + y^2)^1.5", [0, 0], (0, [0, 0], [[0, 0], [0, 0]])),
    ],
)
def test_removable_singularity_has_its_limit(text, point, reference):
    kernel = sd.Cost(text, wrt=list("zyx"[: len(point)])).compile()
    for compute, expected in zip((kernel.value, kernel.gradient, kernel.hessian), reference, strict=True):
        if expected is not None:
            assert_close(compute(point), expected)


def compute_exponentials(w):
    return [mp.exp(entry) for entry in w]


U = [0.5, 0.0, 2.0]
LOGITS = [[800, 801, 799], [-900, -902, -899.5], [0.5, -1, 2]]
FACTORS = [[1.5, -2, 0.5], [0, -2, 3], [0, 4, 0], [0, 0, 0], [3e-9, -7, 1.1], [0.3, 0.3, -0.3]]
VECTOR_CASES = {
    "log(sum(exp(w)))": (lambda *w: mp.log(sum(compute_exponentials(w))), LOGITS),
    "log(mean(exp(w)))": (lambda *w: mp.log(sum(compute_exponentials(w)) / 3), LOGITS),
    "log(1 + sum(exp(w)))": (lambda *w: mp.log1p(sum(compute_exponentials(w))), [*LOGITS, [-40, -41, -42]]),
    "log(sum(u*exp(w)))": (
        lambda *w: mp.log(mp.fdot(U, compute_exponentials(w))),
        [*LOGITS, [-100, 700, -101]],
    ),
    "sum(u*exp(w))/sum(exp(w))": (
        lambda *w: mp.fdot(U, compute_exponentials(w)) / sum(compute_exponentials(w)),
        LOGITS,
    ),
    "sum((exp(w)/sum(exp(w)) - u)^2)": (
        lambda *w: sum(
            (e / sum(compute_exponentials(w)) - u) ** 2
            for e, u in zip(compute_exponentials(w), U, strict=True)
        ),
        LOGITS,
    ),
    "-sum(u*log(exp(w)/sum(exp(w))))": (
        lambda *w: -mp.fdot(U, [mp.log(e / sum(compute_exponentials(w))) for e in compute_exponentials(w)]),
        LOGITS,
    ),
    "sum(log(1 + exp(w)) - u*w/2)": (
        lambda *w: sum(map(mp.log1p, compute_exponentials(w))) - mp.fdot(U, w) / 2,
        [[-750, -40, 38], [750, -3, 0]],
    ),
    "norm(w)": (lambda *w: mp.norm(w), [[3e170, 4e170, 1e170], [3e-170, 4e-170, -1e-170], [1, 2, 3]]),
    "sqrt(mean((w - u)^2) + 1)": (
        lambda *w: mp.sqrt(mp.norm(np.subtract(w, U)) ** 2 / 3 + 1),
        [[3e170, 4e170, 1e170], U],
    ),
    "sum(u*log(w))": (lambda *w: 0.5 * mp.log(w[0]) + 2 * mp.log(w[2]), [[1, 0, 2]]),
    "Product(w[j], (j, 0, d - 1))": (lambda *w: mp.fprod(w), FACTORS),
    "log(Product(w[j]*exp(-w[j]^2), (j, 0, d - 1)))": (
        lambda *w: mp.log(mp.fprod(w)) - mp.norm(w) ** 2,
        [[30, -40, -1], [1e-120, 1e-120, 1e-120]],
    ),
}


@pytest.mark.parametrize("text", VECTOR_CASES)
def test_reduction_of_symbolic_size_matches_mpmath(text):
    reference, points = VECTOR_CASES[text]
    kernel = sd.Cost(text, wrt="w").compile({"u": U}, start={"w": np.zeros(3)})
    for point in points:
        value, gradient, hessian = precise.compute_derivatives(reference, point)
        roundoff_tolerance = 1e-13 * np.abs(hessian).max()  # where terms of the second derivative cancel to 0
        assert_close(kernel.value_and_gradient(point)[0], value)
        assert_close(kernel.gradient(point), gradient)
        np.testing.assert_allclose(kernel.hessian(point), hessian, rtol=1e-9, atol=roundoff_tolerance)
        np.testing.assert_allclose(
            kernel.hvp(point, [1, 0, 0]), hessian[0], rtol=1e-9, atol=roundoff_tolerance
        )


def test_norm_has_zero_gradient_at_zero():
    kernel = sd.Cost("norm(w - u)^2 + norm(w)", wrt="w").compile({"u": U})
    assert_close(kernel.gradient([0, 0, 0]), [-1, 0, -4])


def test_hill_model_with_zero_dose():
    kernel = sd.Cost("sum((y - top*x^p/(k^p + x^p))^2)", wrt=["top", "k", "p"]).compile(
        {"x": U, "y": [1, 2, 3]}
    )
    rows = "(1 - top*0.5^p/(k^p + 0.5^p))^2 + 4 + (3 - top*2^p/(k^p + 2^p))^2"
    check_derivatives(
        kernel,
        [4, 1.5, 0.7],
        precise.compute_derivatives(precise.compile_formula(rows, ["top", "k", "p"]), [4, 1.5, 0.7]),
    )


def test_log_dose_model_with_zero_dose():
    z = "(a + b*log(x))"
    kernel = sd.Cost(f"sum(log(1 + exp({z})) - y*{z})", wrt="a, b").compile({"x": [0, 2], "y": [0, 1]})
    check_derivatives(
        kernel,
        [1, 2],
        precise.compute_derivatives(precise.compile_formula("softplus(-a - b*log(2))", "ab"), [1, 2]),
    )


def test_softmax_regression_with_large_logits():
    X, Y, W = np.array([[1, 400], [1, -401], [2, 0.5]]), np.eye(2)[[0, 0, 1]], [0.5, 1, 2, 2.001]

    def reference(*w):
        logits = X @ np.reshape(w, (2, 2))
        return sum(mp.log(sum(compute_exponentials(row))) for row in logits) - (Y * logits).sum()

    probability = "exp(z[i, k])/Sum(exp(z[i, l]), (l, 0, K - 1))"
    for text in (
        "sum(log(sum(exp(X @ W), axis=1))) - sum(Y*(X @ W))",
        f"-Sum(Y[i, k]*log({probability}), (k, 0, K - 1), (i, 0, n - 1))".replace("z[", "(X @ W)["),
    ):
        kernel = sd.Cost(text, wrt="W").compile({"X": X, "Y": Y}, start={"W": np.zeros((2, 2))})
        check_derivatives(kernel, W, precise.compute_derivatives(reference, W))


def test_removable_singularity_with_divisor_outside_sum():
    kernel = sd.Cost("sum((1 - exp(-k*t))/k)", wrt="k").compile({"t": [1, 2]})
    check_derivatives(kernel, [0], (3, [-5 / 2], [[3]]))


def test_constant_factored_out_of_exponent_does_not_overflow():
    z = sp.Symbol("z")
    for expr, point in [(sp.exp(z - 1000.0), 1000), (sp.exp(z + 1000.0), -1000)]:
        check_derivatives(sd.Cost(expr).compile(), [point], (1, [1], [[1]]))
