"""The native functions of kernels against mpmath, on vectors and on scalars."""

import ctypes
import functools
import math

import mpmath as mp
import numpy as np
import pytest
import scipy.special
from scipy.special import cython_special

from symdescent.backends.cpu import loader


def compute_real_power(x, p):
    """C's pow gives numbers for nan**0, 1**nan and (-inf)**0.5."""
    return np.where(np.isnan(x) | np.isnan(p) | (x < 0) & (np.floor(p) != p), np.nan, np.power(x + 0.0, p))


UNARY_CASES = {  # name: exact function, NumPy or SciPy reference for special values, tolerance in ulps
    "exp": (mp.exp, np.exp, 1.5),
    "expm1": (mp.expm1, np.expm1, 3),
    "log": (mp.log, np.log, 1.5),
    "log1p": (mp.log1p, np.log1p, 2),
    "softplus": (lambda z: mp.log1p(mp.exp(z)), lambda z: np.logaddexp(0, z), 4),
    "sigmoid": (lambda z: 1 / (1 + mp.exp(-z)), scipy.special.expit, 4),
    "tanh": (mp.tanh, np.tanh, 4),
    "sech": (mp.sech, lambda x: 1 / np.cosh(x), 4),
    "sech_squared": (lambda x: mp.sech(x) ** 2, lambda x: np.cosh(x) ** -2.0, 6),
    "sinh": (mp.sinh, np.sinh, 4),
    "cosh": (mp.cosh, np.cosh, 3),
    "logcosh": (lambda x: mp.log1p(2 * mp.sinh(x / 2) ** 2), lambda x: np.log(np.cosh(x)), 6),
    "log1mexp": (
        lambda x: mp.log1p(-mp.exp(x)) if x < -1 else mp.log(-mp.expm1(x)),
        lambda x: np.log(-np.expm1(x)),
        4,
    ),
    "asinh": (mp.asinh, np.arcsinh, 3),
    "acosh": (mp.acosh, np.arccosh, 4),
    "atanh": (mp.atanh, np.arctanh, 3),
    "sin": (mp.sin, np.sin, 2),
    "cos": (mp.cos, np.cos, 2),
    "tan": (mp.tan, np.tan, 4),
    "asin": (mp.asin, np.arcsin, 4),
    "acos": (mp.acos, np.arccos, 4),
    "sign": (mp.sign, np.sign, 0),
    "floor": (mp.floor, np.floor, 0),
}
BINARY_CASES = {
    "power": (mp.power, compute_real_power, 2),
    "atan2": (mp.atan2, lambda y, x: np.arctan2(y, x + 0.0), 3),
    "hypot": (mp.hypot, lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, np.hypot(a, b)), 2),
    "maximum": (max, np.maximum, 0),
    "minimum": (min, np.minimum, 0),
}
CALLS = (
    [f"{name}(a)" for name in UNARY_CASES]
    + [f"{name}(a, b)" for name in (*BINARY_CASES, "logaddexp", "modulo")]
    + [f"polygamma({order}.0, a)" for order in (0, 1, 2, 6)]
    + [f"{name}(a)" for name in ("log_gamma", "log_ndtr", "inverse_mills", "mills_gap", "erfc")]
)
SPECIAL_VALUES = np.array([0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, np.inf, -np.inf, np.nan])


@functools.cache
def compile_kernel():
    def format_loop(header, index):
        lines = [header, f"i = {index}", "a = inputs[0, i]", "b = inputs[1, i]"]
        return "\n        ".join(lines + [f"results[{k}, i] = {call}" for k, call in enumerate(CALLS)])

    source = f"""
def apply(arguments: Floats, out: Floats, n: int, is_vectorized: int) -> None:
    inputs, results = view(arguments, n, 1), view(out, n, 1)
    {format_loop("for first in range(0, n * is_vectorized, LANES):", "lanes(first, n)")}
    {format_loop("for row in range(n * (1 - is_vectorized)):", "row")}
"""
    return loader.load_generated_function(source, "apply")


def evaluate_call(call, a, b=None):
    arguments = np.array([a, a if b is None else b], dtype=float)
    results = np.empty((2, len(CALLS), arguments.shape[1]))
    for is_vectorized in (0, 1):
        compile_kernel().call(
            arguments.ctypes.data, results[is_vectorized].ctypes.data, arguments.shape[1], is_vectorized
        )
    np.testing.assert_array_equal(*results[:, CALLS.index(call)])
    return results[1, CALLS.index(call)]


def sample_points(seed, count=120):
    uniform = np.random.default_rng(seed).uniform
    magnitudes = [uniform(0, 1, count), uniform(0, 4, count), uniform(0, 45, count), uniform(700, 750, count)]
    magnitudes += [
        10 ** uniform(-18, 18, count),
        10 ** uniform(-323, 308, count),
        1 + uniform(-1, 1, count) ** 15,
    ]
    magnitudes += [np.arange(1, count) * math.pi / 2, [5e-324, 2.0**-1022, 1.7e308, 709.78, 710.47, 2.0**40]]
    return np.concatenate(magnitudes) * np.sign(uniform(-1, 1, sum(map(len, magnitudes))))


def assert_within_ulps(actual, exact, max_ulps, *arguments):
    with mp.workprec(150):
        for value, *point in zip(actual, *arguments, strict=True):
            expected = mp.mpmathify(exact(*map(mp.mpf, point)))
            if expected.imag:
                assert math.isnan(value), point
            elif math.isinf(float(expected)):
                assert value == float(expected), point
            else:
                assert abs(value - expected) <= max_ulps * mp.mpf(math.ulp(float(expected))), point


@pytest.mark.parametrize("name", UNARY_CASES)
def test_unary_function_accuracy(name):
    exact, reference, max_ulps = UNARY_CASES[name]
    x = sample_points(1)
    assert_within_ulps(evaluate_call(f"{name}(a)", x), exact, max_ulps, x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            evaluate_call(f"{name}(a)", SPECIAL_VALUES), reference(SPECIAL_VALUES), rtol=2e-15
        )


@pytest.mark.parametrize("name", BINARY_CASES)
def test_binary_function_accuracy(name):
    exact, reference, max_ulps = BINARY_CASES[name]
    a, b = sample_points(2), np.random.default_rng(3).permutation(sample_points(4))
    if name == "power":  # exponents that take the result across the whole range
        a = a[abs(a) != 1]
        b = np.random.default_rng(5).uniform(-750, 715, len(a)) / np.log(abs(a))
        b[::3] = np.round(b[::3])
    assert_within_ulps(evaluate_call(f"{name}(a, b)", a, b), exact, max_ulps, a, b)
    a, b = (grid.ravel() for grid in np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_call(f"{name}(a, b)", a, b), reference(a, b), rtol=1e-15)


@pytest.mark.parametrize(("name", "reference"), [("logaddexp", np.logaddexp), ("modulo", np.mod)])
def test_against_numpy(name, reference):
    values = np.concatenate([SPECIAL_VALUES, [800.0, 801.0, -1e10, 7.25, 1e22]])
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_call(f"{name}(a, b)", a, b), reference(a, b), rtol=2e-15)


def compute_mills_ratio(z):
    return mp.npdf(z) / mp.ncdf(z)


@pytest.mark.parametrize(
    ("call", "exact"),
    [(f"polygamma({order}.0, a)", functools.partial(mp.psi, order)) for order in (0, 1, 2, 6)]
    + [
        ("log_gamma(a)", lambda x: mp.log(mp.gamma(x))),
        ("log_ndtr(a)", lambda z: mp.log1p(-mp.ncdf(-z)) if z > 0 else mp.log(mp.ncdf(z))),
        ("inverse_mills(a)", compute_mills_ratio),
        ("mills_gap(a)", lambda z: z + compute_mills_ratio(z)),
        ("erfc(a)", mp.erfc),
    ],
)
def test_special_functions(call, exact):
    x = np.array([-300.3, -20.1, -19.9, -4.75, -1.3, -0.2, 1e-9, 0.3, 1.0, 2.5, 9.0, 25.0, 1e3, 1e9])
    assert_within_ulps(evaluate_call(call, x), exact, 2000, x)
    assert np.isnan(evaluate_call(call, [np.nan]))


def test_scipy_exports_the_signatures_that_kernels_call():
    get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    fused = [f"__pyx_fuse_1{name}" for name in ("erf", "erfc", "erfcx", "log_ndtr", "gamma", "psi")]
    for name, count in {**dict.fromkeys([*fused, "gammaln"], 1), "binom": 2}.items():
        assert get_capsule_name(cython_special.__pyx_capi__[name]).startswith(
            b"double (" + b"double, " * count + b"int "
        )
