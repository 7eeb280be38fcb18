"""Every decomposition, and every CPU implementation of a primitive, against mpmath."""

import ast
import functools
import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import scipy.special
import sympy as sp

from symdescent.backends.cpu import expression_printer, loader
from symdescent.backends.cpu.implementations import IMPLEMENTATIONS
from symdescent.backends.cpu.native import kernel_namespace
from symdescent.ir import special_functions as special
from symdescent.ir.primitives import PRIMITIVES, UNLIMITED_ARITY

BUILTIN = [function for function, primitive in PRIMITIVES.items() if not primitive.is_user_defined]
DECOMPOSED = [function for function in BUILTIN if PRIMITIVES[function].decomposition]
BASE_IMPLEMENTATIONS = {
    function: IMPLEMENTATIONS[function] for function in BUILTIN if function not in DECOMPOSED
}
PARAMETERS = sp.symbols("a b c d e")

# A complete NumPy back end: the base primitives, powers and branches.
NUMPY_NAMES = ["exp", "expm1", "log", "log1p", "abs", "floor", "sin", "cos", "atan2", "sqrt", "square"]
NUMPY_NAMESPACE = {
    **{name: getattr(np, name) for name in NUMPY_NAMES},
    "modulo": np.mod,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "gamma_function": scipy.special.gamma,
    "log_abs_gamma": scipy.special.gammaln,
    "power": np.power,
    "integer_power": np.power,
    "cube": lambda x: x**3,
    "select_branch": lambda is_true, a, is_false, b: np.where(is_true, a, np.where(is_false, b, np.nan)),
    "nan": np.nan,
}

MAGNITUDES = [
    5e-324, 1e-300, 1e-160, 1e-20, 1e-9, 0.01, 0.3, 0.69, 0.7, 1 - 1e-12, 1 + 1e-12, 1.7, 2.5, 5.9, 6.1, 19.5,
    20.5, 36.25, 40.5, 170.5, 400.25, 710.25, 746.5, 1e9 + 0.5, 2e17, 1e160, 1.7e308,
]  # fmt: skip
REALS = [*MAGNITUDES, *(-x for x in MAGNITUDES)]
MODERATE = [x for x in REALS if 1e-20 <= abs(x) < 1e10]
SPARSE = [0.0, *REALS[::3], 1.7e308]
LABELS = [0.0, 0.25, 1.0]
SMOOTHING_ARGUMENTS = [[1e-9, 0.5], [-1.0, 0.25, 1.0], [0.0, 1.0]]  # width, multiplier, offset


def compute_sigmoid(z):
    return 1 / (1 + mp.exp(-z))


def compute_softplus(z):
    return mp.log1p(mp.exp(z))


def compute_mills_ratio(z):
    return mp.npdf(z) / mp.ncdf(z)


def compute_smoothed_max(a, b, width, y, offset):
    """The maximum over weights of their mean of a and b, less a proximal term."""
    t = max(-1, min(1, (a - b) / width + y))
    return ((1 + t) * a + (1 - t) * b) / 2 - width * ((t - y) ** 2 - offset) / 4


def compute_smoothed_abs(u, width, y, offset):
    t = max(-1, min(1, u / width + y))
    return t * u - width * ((t - y) ** 2 - offset) / 2


def make_grid(*axes):
    return list(itertools.product(*axes))


ELEMENTARY_NAMES = "tan cot sec csc asin acos atan acot asec acsc sinh cosh tanh coth sech csch asinh acosh"
ELEMENTARY_NAMES += " atanh acoth asech acsch sign frac"
# For each function: an independent definition, and the points at which to compare.
CASES = {
    **{getattr(sp, name): (getattr(mp, name), make_grid(REALS)) for name in ELEMENTARY_NAMES.split()},
    sp.ceiling: (mp.ceil, make_grid([*REALS, 0, 3, -3])),
    sp.Heaviside: (lambda x, at_zero: int(x > 0) if x else at_zero, make_grid(SPARSE, LABELS)),
    sp.Max: (max, make_grid(SPARSE, SPARSE)),
    sp.Min: (min, make_grid(SPARSE, SPARSE)),
    sp.KroneckerDelta: (lambda a, b: int(a == b), make_grid(SPARSE, SPARSE)),
    sp.loggamma: (lambda x: mp.log(mp.gamma(x)), make_grid([x for x in MODERATE if abs(x - 1) > 1e-6])),
    sp.factorial: (mp.factorial, make_grid([0, 5, 170, 171, 1e-20, -0.5, -2.5, 20.5, -170.5])),
    sp.beta: (
        mp.beta,
        make_grid([1e-300, 0.3, -2.25, 7.5, 15.9, 16.1, 200, 1e10, 1e100], [0.5, -1.5, 2, 30]),
    ),
    sp.binomial: (mp.binomial, make_grid([0, 0.25, -2.25, 5, 40, 1000, 1e10], [0, 1, 2.5, 7, 20])),
    special.Softplus: (compute_softplus, make_grid(REALS)),
    special.Sigmoid: (compute_sigmoid, make_grid(REALS)),
    special.Log1mExp: (lambda x: mp.log(-mp.expm1(x)), make_grid(REALS)),
    special.LogCosh: (lambda x: mp.log(mp.cosh(x)), make_grid(REALS)),
    special.LogAddExp: (lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), make_grid(SPARSE, SPARSE)),
    special.Hypot: (mp.hypot, make_grid(SPARSE, SPARSE)),
    special.XLogX: (lambda x: x and x * mp.log(x), make_grid([0, *REALS])),
    special.XLogY: (lambda x, y: x and x * mp.log(y), make_grid(SPARSE, [0, *MAGNITUDES[::3]])),
    special.LogNormalCdf: (lambda z: mp.log(mp.ncdf(z)), make_grid([0, *MODERATE, -1e100])),
    special.InverseMills: (compute_mills_ratio, make_grid([0, *MODERATE, -1e100])),
    special.MillsGap: (lambda z: z + compute_mills_ratio(z), make_grid([0, *MODERATE, -1e60])),
    special.CrossEntropy: (lambda z, y: compute_softplus(z) - y * z, make_grid(REALS, LABELS)),
    special.SigmoidResidual: (lambda z, y: compute_sigmoid(z) - y, make_grid(REALS, LABELS)),
    special.StableHypot: (mp.hypot, make_grid(SPARSE, SPARSE)),
    special.DirectionCosine: (lambda a, b: a and a / mp.hypot(a, b), make_grid(SPARSE, SPARSE)),
    special.ZeroSafeProduct: (
        lambda a, b: a and b and a * b,
        make_grid(*[[*SPARSE, math.inf, -math.inf]] * 2),
    ),
    special.SmoothedMax: (compute_smoothed_max, make_grid([-1e9, 1, 1.1, 1e9], [1, 3], *SMOOTHING_ARGUMENTS)),
    special.SmoothedAbs: (compute_smoothed_abs, make_grid([-1e200, -0.3, 0, 2, 1e9], *SMOOTHING_ARGUMENTS)),
    special.HuberOfSqrt: (lambda s: min(s, 1) / 2 + mp.sqrt(max(s, 1)) - 1, make_grid(MAGNITUDES)),
    special.IsZero: (lambda x: int(x == 0), make_grid(SPARSE)),
    special.LogAbs: (lambda x: mp.log(abs(x)), make_grid([0, *REALS])),
    special.GammaSign: (lambda x: mp.sign(mp.gamma(x)), make_grid(MODERATE)),
    special.PowerSign: (lambda x, p: mp.sign(x**p), make_grid([-2, 1e-300], [-3, -2, 0, 0.5, 7, 2.0**60])),
    special.FiniteMaxShift: (
        lambda a, b: min(max(a, b, -1e308), 1e308),
        make_grid(*[[*SPARSE, math.inf, -math.inf]] * 2),
    ),
    special.OpaqueQuotient: (lambda x, scale: x / scale, make_grid(SPARSE, REALS[::3])),
    special.OpaqueSum: (lambda a, b: a + b, make_grid(SPARSE, SPARSE)),
    special.Select: (lambda flag, a, b: a if flag else b, make_grid([0, 1], [2, math.nan], [3, math.inf])),
    special.ShiftCorrection: (lambda x: mp.expm1(x - x), make_grid(SPARSE)),
    special.NanDerivativeMarker: (
        lambda x, order: 0 if order > 0 else mp.nan,
        make_grid([0], [-1, 0, 0.5, 2]),
    ),
    special.LogNearOne: (lambda x, s: mp.log1p(x), [(x, 1 + x) for x in REALS if x > -0.9]),
    special.SoftmaxResidual: (
        lambda x, a, b, y: x / (a + b) - y,
        make_grid([0, 1], [1], [1e-300, 1e-20, 0.7, 1e20], [0, 1]),
    ),
}
APPROXIMATE = [special.PowerOfTwoScale, special.ApproximateLogAbs]
# These subtract large logarithms, or round z**2 inside an exponential.
LOOSE_TOLERANCES = dict.fromkeys(
    [sp.beta, sp.binomial, special.LogNormalCdf, special.InverseMills, special.MillsGap], 1e-12
)


def get_argument_count(function):
    minimum, maximum = PRIMITIVES[function].arity
    return min(max(minimum, 2), maximum)


def format_call(function, argument_count, bind_subexpression=str):
    call = function(*PARAMETERS[:argument_count], evaluate=False)
    return expression_printer.format_expression(call, str, None, bind_subexpression)


@pytest.fixture(params=["decomposition", "cpu"])
def evaluate(request, monkeypatch):
    """Evaluate a primitive at many points: by base primitives alone in NumPy, or in a CPU kernel."""
    if request.param == "cpu":
        return evaluate_on_cpu
    monkeypatch.setattr(expression_printer, "IMPLEMENTATIONS", BASE_IMPLEMENTATIONS)
    return evaluate_in_numpy


def evaluate_in_numpy(function, points):
    columns = np.array(points, dtype=float).T
    namespace = NUMPY_NAMESPACE | dict(zip(map(str, PARAMETERS), columns, strict=False))

    def bind_subexpression(source):
        name = f"temp_{len(namespace)}"
        namespace[name] = eval(source, namespace)
        return name

    with np.errstate(all="ignore"):
        value = eval(format_call(function, len(columns), bind_subexpression), namespace)
    return np.broadcast_to(value, len(points))


@functools.cache
def compile_all_primitives():
    calls = [format_call(function, get_argument_count(function)) for function in DECOMPOSED]
    lines = [f"results[{index}, i] = {call}" for index, call in enumerate(calls)]
    source = f"""
def apply(arguments: Floats, out: Floats, n: int) -> None:
    inputs, results = view(arguments, n, 1), view(out, n, 1)
    for i in range(n):
        a, b, c, d, e = inputs[0, i], inputs[1, i], inputs[2, i], inputs[3, i], inputs[4, i]
        {"; ".join(lines)}
"""
    return loader.load_generated_function(source, "apply")


def evaluate_on_cpu(function, points):
    arguments, results = np.ones((len(PARAMETERS), len(points))), np.empty((len(DECOMPOSED), len(points)))
    arguments[: len(points[0])] = np.transpose(points)
    compile_all_primitives().call(arguments.ctypes.data, results.ctypes.data, len(points))
    return results[DECOMPOSED.index(function)]


@functools.cache
def compute_expected_values(function):
    definition, points = CASES[function]
    with mp.workprec(1200):  # 1 + x keeps the smallest subnormal x
        values = [mp.mpmathify(definition(*map(mp.mpf, point))) for point in points]
        return [math.nan if value.imag else float(value.real) for value in values]


def test_every_decomposition_has_a_case():
    assert {*CASES, *APPROXIMATE} == set(DECOMPOSED)
    assert len(BASE_IMPLEMENTATIONS) == 15


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_values_match_mpmath(function, evaluate):
    tolerance = LOOSE_TOLERANCES.get(function, 2e-15)
    if evaluate is evaluate_on_cpu and function in (sp.beta, sp.binomial):
        tolerance = 1e-9  # SciPy subtracts log-gamma values
    actual = evaluate(function, CASES[function][1])
    np.testing.assert_allclose(actual, compute_expected_values(function), rtol=tolerance, atol=2.0**-1022)


def test_scales_are_powers_of_two_near_the_magnitude(evaluate):
    points = make_grid([*SPARSE, math.inf], SPARSE)
    magnitudes = np.clip(np.abs(points).max(axis=1), 2.0**-1000, 2.0**1000)
    scales = evaluate(special.PowerOfTwoScale, points)
    assert (np.frexp(scales)[0] == 0.5).all()
    assert (abs(np.log2(scales / magnitudes)) <= 1).all()
    logarithms = evaluate(special.ApproximateLogAbs, make_grid(magnitudes))
    np.testing.assert_allclose(logarithms, np.log(magnitudes), rtol=0, atol=0.7)


@pytest.mark.parametrize(
    "function",
    [function for function in CASES if PRIMITIVES[function].text_names and function is not sp.KroneckerDelta],
    ids=lambda function: function.__name__,
)
def test_decomposition_matches_cpu_at_special_values(function, monkeypatch):
    values = (
        [math.nan, 0.5] if function in (sp.beta, sp.binomial) else [math.nan, math.inf, -math.inf, 0, 1, -1]
    )
    points = make_grid(*[values] * get_argument_count(function))
    if function is sp.Heaviside:
        points = make_grid(values, LABELS)
    expected = evaluate_on_cpu(function, points)
    monkeypatch.setattr(expression_printer, "IMPLEMENTATIONS", BASE_IMPLEMENTATIONS)
    np.testing.assert_allclose(evaluate_in_numpy(function, points), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("function", "reduction"),
    [
        (sp.Max, np.maximum),
        (sp.Min, np.minimum),
        (special.LogAddExp, np.logaddexp),
        (special.Hypot, np.hypot),
    ],
)
def test_variadic_call_is_folded(function, reduction, monkeypatch):
    monkeypatch.setattr(expression_printer, "IMPLEMENTATIONS", BASE_IMPLEMENTATIONS)
    points = np.random.default_rng(0).normal(5, 1, size=(20, 5))
    np.testing.assert_allclose(evaluate_in_numpy(function, points), reduction.reduce(points, 1), rtol=1e-15)


def test_decomposition_keeps_the_grouping_of_its_arguments():
    a, b, c, d, _ = PARAMETERS
    source = expression_printer.format_expression(special.OpaqueSum(a + b, c + d) / sp.Symbol("e"), str)
    assert eval(source, {"a": 1.0, "b": 0.0, "c": 1e20, "d": -1e20, "e": 4.0}) == 0.25


@pytest.mark.parametrize("function", BUILTIN, ids=lambda function: function.__name__)
def test_cpu_table_with_fallback_covers_every_primitive(function):
    minimum, maximum = PRIMITIVES[function].arity
    for argument_count in range(minimum, (4 if maximum == UNLIMITED_ARITY else maximum) + 1):
        tree = ast.parse(format_call(function, argument_count))
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - set(map(str, PARAMETERS))
        assert names <= expression_printer.RESERVED_NAMES <= {*vars(kernel_namespace), "abs"}
