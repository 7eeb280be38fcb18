"""Seeded random formulas, from text to kernel, against mpmath with at least 50 guard digits."""

import random

import numpy as np
import precise
import pytest

import symdescent as sd

NAMES = ["a", "b"]
GENERAL_TEMPLATES = [
    *(
        f"{name}({{}})"
        for name in [
            "exp",
            "sin",
            "cos",
            "tan",
            "atan",
            "tanh",
            "sinh",
            "cosh",
            "asinh",
            "erf",
            "erfc",
            "abs",
            "sigmoid",
            "softplus",
        ]
    ),
    *("({} + {})", "({} - {})", "({}*{})", "({}/{})", "({})^2", "({})^3", "(1 - {})", "(1 + {})", "(-{})")
    * 2,
    *(
        "log({})",
        "sqrt({})",
        "({})^({})",
        "2^({})",
        "max({}, {})",
        "min({}, {})",
        "atan2({}, {})",
        "hypot({}, {})",
    ),
    *("log(1 + exp({}))", "1/(1 + exp({}))", "(exp({}) + exp({}))", "(exp({}) - 1)", "(1 - exp({}))") * 2,
    *("log({}*{})", "log({}/{})", "sqrt(({})^2 + ({})^2)", "where({} > {}, {}, {})", "(1 + erf({}))"),
]
UNSTABLE_TEMPLATES = [
    "log(1 + exp({0}))",
    "log(2 + 5*exp({0}))",
    "1/(1 + exp({0}))",
    "exp({0})/(1 + exp({0}))",
    "(1 - 1/(1 + exp({0})))",
    "log(1/(1 + exp({0})))",
    "log(1 - exp({0})/(1 + exp({0})))",
    "log(exp({0}) + exp({1}))",
    "exp({0})/(exp({0}) + exp({1}))",
    "log(exp({0})/(exp({0}) + exp({1}) + 1))",
    "log(cosh({0}))",
    "log(1 + ({0})^2)",
    "sqrt(({0})^2 + ({1})^2)",
    "log(erfc({0})/2)",
    "log(3*exp({0})*exp({1}))",
    "tanh({0})",
]


def generate_formula(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(["a", "b", "a", "b", "a", "b", "0.5", "3"])
    return rng.choice(GENERAL_TEMPLATES).format(*(generate_formula(rng, depth - 1) for _ in range(4)))


def compare_with_mpmath(text, points, digits):
    """Assert that the kernel matches mpmath. Return the number of points in the domain."""
    kernel, count = sd.Cost(text, wrt=NAMES).compile(), 0
    for point in points:
        try:
            value, gradient, hessian = precise.compute_derivatives(
                precise.compile_formula(text, NAMES), point, digits
            )
        except ZeroDivisionError, TypeError:  # a complex power has no float
            continue
        if np.isfinite([value, *gradient, *hessian.flat]).all():
            count += 1
            computed = (*kernel.value_and_gradient(point), kernel.hessian(point))
            for actual, expected in zip(computed, (value, gradient, hessian), strict=True):
                tolerance = 1e-9 * np.abs(expected).max() + (1e-12 if digits < 500 else 1e-300)
                np.testing.assert_allclose(
                    actual, expected, rtol=0, atol=tolerance, err_msg=f"{text} at {point}"
                )
    return count


@pytest.mark.parametrize("seed", range(24))
def test_random_formula_is_accurate_at_moderate_points(seed):
    rng = random.Random(seed)
    while True:
        text = f"{generate_formula(rng, 3)} + a*b"
        points = [[rng.uniform(-2, 2) for _ in NAMES] for _ in range(6)]
        if has_real_values(text, points):
            break
    assert compare_with_mpmath(text, points, 200) > 0


def has_real_values(text, points):
    try:
        return np.isfinite(
            precise.compute_derivatives(precise.compile_formula(text, NAMES), points[0], 50)[0]
        )
    except ZeroDivisionError, TypeError, OverflowError:
        return False


@pytest.mark.parametrize("seed", range(12))
def test_unstable_formula_is_accurate_at_extreme_points(seed):
    rng = random.Random(seed)
    arguments = [["a", "-a", "a - b", "0.5*a + b"], ["b", "-b/2", "1 - b"]]
    text = "*".join(
        rng.choice(UNSTABLE_TEMPLATES).format(*map(rng.choice, arguments[::order])) for order in (1, -1)
    )
    magnitude_ranges = [(1e-9, 1e-8), (0.1, 2), (30, 45), (300, 400), (710, 800)]
    points = [
        [rng.choice([-1, 1]) * rng.uniform(*rng.choice(magnitude_ranges)) for _ in NAMES] for _ in range(5)
    ]
    assert compare_with_mpmath(text, points, 900) == len(points)
