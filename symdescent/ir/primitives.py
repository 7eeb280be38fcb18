"""The table of primitives: the derivative, shape, text names and decomposition of each scalar function.

At a nonsmooth point the derivative is the mean of the one-sided derivatives, and a jump contributes 0.
Sums, products, powers and `Piecewise` are structural nodes, which differentiation and each back end handle.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict

import sympy as sp
from sympy import cos, cosh, exp, log, pi, sin, sinh, sqrt, tan, tanh
from sympy.codegen import cfunctions, numpy_nodes

from symdescent.errors import Error
from symdescent.ir import decompositions as rules
from symdescent.ir import special_functions as special
from symdescent.ir.construction import build_piecewise
from symdescent.ir.special_functions import DirectionCosine, Hypot, Sigmoid, StableHypot
from symdescent.ir.traversal import substitute_subexpressions

type Curvature = Literal["convex", "concave"]
type Monotonicity = Literal["rising", "falling", "v_shaped"]  # "v_shaped": increasing in |x|

MAX_POLYGAMMA_ORDER = 4
UNLIMITED_ARITY = sys.maxsize


@dataclass(frozen=True)
class Primitive:
    """`curvature` and `monotonicity` hold in every argument on the whole domain, which is then an interval.

    A variadic primitive is associative, and its `decomposition` takes two arguments.
    """

    function: sp.FunctionClass
    derivative: Callable[..., sp.Expr | Sequence[sp.Expr]]  # from the arguments to the partial derivatives
    decomposition: Callable[..., sp.Expr] | None = None  # None for a base primitive
    text_names: str = ""  # separated by spaces
    arity: tuple[int, int] = (1, 1)  # the minimum and maximum argument count
    curvature: Curvature | None = None
    monotonicity: Monotonicity | None = None
    value_range: tuple[float, float] = (-math.inf, math.inf)
    is_nonsmooth: bool = False  # or discontinuous
    is_finite: bool = False  # its value and derivatives are finite for all finite arguments
    is_user_defined: bool = False

    def needs_binary_decomposition(self, argument_count: int) -> bool:
        """Whether a call must be decomposed into binary calls before a back end can implement it."""
        return self.arity[1] == UNLIMITED_ARITY and argument_count != 2


class Decomposition(NamedTuple):
    """A back end binds each parameter to the computed value of an argument, and evaluates `body`.

    Substituting the argument expressions would let SymPy reorder the operations.
    """

    parameters: tuple[sp.Symbol, ...]
    body: sp.Expr


def apply_unevaluated(function: sp.FunctionClass, *arguments: sp.Expr | float) -> sp.Expr:
    """Build a call without SymPy's rules for complex arguments. A call on numbers is evaluated."""
    is_numeric = all(sp.sympify(argument, strict=True).is_Number for argument in arguments)
    return function(*arguments, evaluate=is_numeric)


def build_digamma(x: sp.Expr) -> sp.Expr:
    return sp.polygamma(0, x, evaluate=False)


def _make_zero_partials(*arguments: sp.Expr) -> list[int]:
    return [0] * len(arguments)


def _differentiate_extremum(function: sp.FunctionClass, sign: int, *terms: sp.Expr) -> list[sp.Expr]:
    """Terms that tie for the maximum or minimum share its derivative equally."""
    if len(terms) == 2:
        return [apply_unevaluated(sp.Heaviside, sign * (a - b)) for a, b in (terms, terms[::-1])]
    extremum = apply_unevaluated(function, *terms)
    ties = [apply_unevaluated(sp.Heaviside, sign * (term - extremum)) for term in terms]
    tie_count = sp.Add(*ties)
    return [tie / tie_count for tie in ties]


def _differentiate_beta(a: sp.Expr, b: sp.Expr) -> list[sp.Expr]:
    return [sp.beta(a, b) * (build_digamma(x) - build_digamma(a + b)) for x in (a, b)]


def _differentiate_binomial(n: sp.Expr, k: sp.Expr) -> list[sp.Expr]:
    value, shared = sp.binomial(n, k), build_digamma(n - k + 1)
    return [value * (build_digamma(n + 1) - shared), value * (shared - build_digamma(k + 1))]


def _differentiate_direction_cosine(a: sp.Expr, b: sp.Expr) -> list[sp.Expr]:
    cosine, sine, length = DirectionCosine(a, b), DirectionCosine(b, a), StableHypot(a, b)
    return [sine**2 / length, -sine * cosine / length]


def _differentiate_smoothed_max(
    a: sp.Expr, b: sp.Expr, width: sp.Expr, y: sp.Expr, _: sp.Expr
) -> list[sp.Expr]:
    gaps = (a - b) / width + y, (b - a) / width - y
    return [*(build_piecewise((1, t >= 1), (0, t <= -1), ((t + 1) / 2, True)) for t in gaps), 0, 0, 0]


def _differentiate_smoothed_abs(u: sp.Expr, width: sp.Expr, y: sp.Expr, _: sp.Expr) -> list[sp.Expr]:
    t = u / width + y
    return [build_piecewise((1, t > 1), (-1, t < -1), (t, True)), 0, 0, 0]


class _Properties(TypedDict, total=False):
    curvature: Curvature
    monotonicity: Monotonicity
    value_range: tuple[float, float]
    is_nonsmooth: bool
    is_finite: bool


_BINARY, _VARIADIC = (2, 2), (2, UNLIMITED_ARITY)
_FINITE = _Properties(is_finite=True)
_NONSMOOTH = _Properties(is_nonsmooth=True)
_INCREASING, _DECREASING = _Properties(monotonicity="rising"), _Properties(monotonicity="falling")
_CONVEX, _CONCAVE = _Properties(curvature="convex"), _Properties(curvature="concave")
_NONNEGATIVE, _NONPOSITIVE = _Properties(value_range=(0, math.inf)), _Properties(value_range=(-math.inf, 0))
_UNIT_RANGE, _SIGNED_UNIT_RANGE = _Properties(value_range=(0, 1)), _Properties(value_range=(-1, 1))
_NORM_LIKE = _CONVEX | _NONNEGATIVE | _Properties(monotonicity="v_shaped")


def _make_special_primitive(
    function: type[special.SpecialFunction],
    decomposition: Callable[..., sp.Expr] | None,
    properties: _Properties,
    arity: tuple[int, int] = (1, 1),
    text_names: str | None = None,
) -> Primitive:
    names = function.text_name if text_names is None else text_names
    return Primitive(function, function.compute_partials, decomposition, names, arity, **properties)


# fmt: off
_BUILTIN_PRIMITIVES = [
    Primitive(exp, exp, None, "exp", **_CONVEX | _INCREASING | _NONNEGATIVE),
    Primitive(log, lambda x: 1 / x, None, **_CONCAVE | _INCREASING),

    Primitive(sp.Abs, sp.sign, None, "abs Abs fabs", **_NORM_LIKE | _FINITE | _NONSMOOTH),
    Primitive(sp.sign, _make_zero_partials, rules.decompose_sign, "sign",
        **_INCREASING | _SIGNED_UNIT_RANGE | _FINITE | _NONSMOOTH),
    Primitive(sp.Heaviside, _make_zero_partials, rules.decompose_heaviside, "heaviside Heaviside", (1, 2),
        **_UNIT_RANGE | _FINITE | _NONSMOOTH),
    Primitive(sp.floor, _make_zero_partials, None, "floor", **_INCREASING | _FINITE | _NONSMOOTH),
    Primitive(sp.ceiling, _make_zero_partials, lambda x: -sp.floor(-x), "ceil ceiling",
        **_INCREASING | _FINITE | _NONSMOOTH),
    Primitive(sp.frac, lambda x: 1, lambda x: x - sp.floor(x), "frac", **_UNIT_RANGE | _FINITE | _NONSMOOTH),
    Primitive(sp.Mod, lambda a, b: (1, -sp.floor(a / b)), None, "mod Mod", _BINARY, **_NONSMOOTH),
    Primitive(sp.Max, functools.partial(_differentiate_extremum, sp.Max, 1), rules.decompose_max,
        "max Max maximum", _VARIADIC, **_CONVEX | _INCREASING | _FINITE | _NONSMOOTH),
    Primitive(sp.Min, functools.partial(_differentiate_extremum, sp.Min, -1), rules.decompose_min,
        "min Min minimum", _VARIADIC, **_CONCAVE | _INCREASING | _FINITE | _NONSMOOTH),
    Primitive(sp.KroneckerDelta, _make_zero_partials, rules.decompose_equality_indicator, "KroneckerDelta",
              _BINARY,
        **_UNIT_RANGE | _FINITE | _NONSMOOTH),

    Primitive(sin, cos, None, "sin", **_SIGNED_UNIT_RANGE | _FINITE),
    Primitive(cos, lambda x: -sin(x), None, "cos", **_SIGNED_UNIT_RANGE | _FINITE),
    Primitive(tan, lambda x: 1 + tan(x) ** 2, lambda x: sin(x) / cos(x), "tan", **_FINITE),
    Primitive(sp.cot, lambda x: -1 - sp.cot(x) ** 2, lambda x: 1 / tan(x), "cot"),
    Primitive(sp.sec, lambda x: sp.sec(x) * tan(x), lambda x: 1 / cos(x), "sec", **_FINITE),
    Primitive(sp.csc, lambda x: -sp.csc(x) * sp.cot(x), lambda x: 1 / sin(x), "csc"),
    Primitive(sp.asin, lambda x: 1 / sqrt((1 - x) * (1 + x)), rules.decompose_asin, "asin arcsin",
        **_INCREASING),
    Primitive(sp.acos, lambda x: -1 / sqrt((1 - x) * (1 + x)), rules.decompose_acos, "acos arccos",
        **_DECREASING | _NONNEGATIVE),
    Primitive(sp.atan, lambda x: 1 / (1 + x**2), lambda x: sp.atan2(x, 1, evaluate=False), "atan arctan",
        **_INCREASING | _FINITE),
    Primitive(sp.acot, lambda x: -1 / (1 + x**2), rules.decompose_acot, "acot arccot",
        **_FINITE | _NONSMOOTH),
    Primitive(sp.asec, lambda x: 1 / (abs(x) * sqrt((x - 1) * (x + 1))), rules.decompose_asec, "asec arcsec"),
    Primitive(sp.acsc, lambda x: -1 / (abs(x) * sqrt((x - 1) * (x + 1))), rules.decompose_acsc,
        "acsc arccsc"),
    Primitive(sp.atan2, lambda y, x: (x / (x**2 + y**2), -y / (x**2 + y**2)), None, "atan2 arctan2", _BINARY),

    Primitive(sinh, cosh, rules.decompose_sinh, "sinh", **_INCREASING),
    Primitive(cosh, sinh, rules.decompose_cosh, "cosh", **_NORM_LIKE),
    Primitive(tanh, lambda x: sp.sech(x) ** 2, rules.decompose_tanh, "tanh",
        **_INCREASING | _SIGNED_UNIT_RANGE | _FINITE),
    Primitive(sp.coth, lambda x: -sp.csch(x) ** 2, lambda x: 1 / tanh(x), "coth"),
    Primitive(sp.sech, lambda x: -sp.sech(x) * tanh(x), rules.decompose_sech, "sech",
        **_UNIT_RANGE | _FINITE),
    Primitive(sp.csch, lambda x: -sp.csch(x) * sp.coth(x), lambda x: 1 / sinh(x), "csch"),
    Primitive(sp.asinh, lambda x: 1 / Hypot(1, x), rules.decompose_asinh, "asinh arcsinh",
        **_INCREASING | _FINITE),
    Primitive(sp.acosh, lambda x: 1 / (sqrt(x - 1) * sqrt(x + 1)), rules.decompose_acosh, "acosh arccosh",
        **_CONCAVE | _INCREASING | _NONNEGATIVE),
    Primitive(sp.atanh, lambda x: 1 / ((1 - x) * (1 + x)), rules.decompose_atanh, "atanh arctanh",
        **_INCREASING),
    Primitive(sp.acoth, lambda x: 1 / ((1 - x) * (1 + x)), rules.decompose_acoth, "acoth arccoth"),
    Primitive(sp.asech, lambda x: -1 / (x * sqrt((1 - x) * (1 + x))), rules.decompose_asech, "asech arcsech",
        **_DECREASING),
    Primitive(sp.acsch, lambda x: -1 / (abs(x) * Hypot(1, x)), rules.decompose_acsch, "acsch arccsch"),

    Primitive(sp.erf, lambda x: 2 * exp(-x**2) / sqrt(pi), None, "erf",
        **_INCREASING | _SIGNED_UNIT_RANGE | _FINITE),
    Primitive(sp.erfc, lambda x: -2 * exp(-x**2) / sqrt(pi), None, "erfc",
        **_DECREASING | _FINITE | _Properties(value_range=(0, 2))),
    Primitive(sp.gamma, lambda x: sp.gamma(x) * build_digamma(x), None, "gamma"),
    Primitive(sp.loggamma, build_digamma, rules.decompose_loggamma, "loggamma lgamma gammaln"),
    Primitive(sp.polygamma, lambda n, x: (0, sp.polygamma(n + 1, x)), None, "polygamma", _BINARY),
    Primitive(sp.factorial, lambda x: sp.factorial(x) * build_digamma(x + 1), lambda x: sp.gamma(x + 1),
        "factorial"),
    Primitive(sp.beta, _differentiate_beta, rules.decompose_beta, "beta", _BINARY),
    Primitive(sp.binomial, _differentiate_binomial, rules.decompose_binomial, "binomial", _BINARY),

    _make_special_primitive(special.Softplus, rules.decompose_softplus,
        _CONVEX | _INCREASING | _NONNEGATIVE | _FINITE),
    _make_special_primitive(Sigmoid, rules.decompose_sigmoid, _INCREASING | _UNIT_RANGE | _FINITE,
        text_names="sigmoid expit"),
    _make_special_primitive(special.Log1p, None, _CONCAVE | _INCREASING),
    _make_special_primitive(special.Expm1, None,
                            _CONVEX | _INCREASING | _Properties(value_range=(-1, math.inf))),
    _make_special_primitive(special.Log1mExp, rules.decompose_log1mexp,
                            _CONCAVE | _DECREASING | _NONPOSITIVE),
    _make_special_primitive(special.LogCosh, rules.decompose_logcosh, _NORM_LIKE | _FINITE),
    _make_special_primitive(special.LogAddExp, rules.decompose_logaddexp,
                            _CONVEX | _INCREASING | _FINITE, _VARIADIC),
    _make_special_primitive(Hypot, rules.decompose_hypot, _NORM_LIKE | _NONSMOOTH, _VARIADIC),
    _make_special_primitive(special.XLogX, lambda x: special.XLogY(x, x), _CONVEX),
    _make_special_primitive(special.XLogY, lambda x, y: special.ZeroSafeProduct(x, log(y)), {}, _BINARY),
    _make_special_primitive(special.LogNormalCdf, rules.decompose_log_normal_cdf,
        _CONCAVE | _INCREASING | _NONPOSITIVE | _FINITE),
    _make_special_primitive(special.InverseMills, rules.decompose_inverse_mills,
        _CONVEX | _DECREASING | _NONNEGATIVE | _FINITE),
    _make_special_primitive(special.MillsGap, rules.decompose_mills_gap,
        _CONVEX | _INCREASING | _NONNEGATIVE | _FINITE, text_names=""),

    Primitive(special.CrossEntropy, lambda z, y: (special.SigmoidResidual(z, y), -z),
        rules.decompose_cross_entropy, arity=_BINARY, **_FINITE),
    Primitive(special.SigmoidResidual, lambda z, y: (Sigmoid(z) * Sigmoid(-z), -1),
        rules.decompose_sigmoid_residual, arity=_BINARY, **_FINITE),
    Primitive(StableHypot, lambda a, b: (DirectionCosine(a, b), DirectionCosine(b, a)), Hypot,
        arity=_BINARY, **_NORM_LIKE | _NONSMOOTH),
    Primitive(DirectionCosine, _differentiate_direction_cosine, rules.decompose_direction_cosine,
        arity=_BINARY, **_NONSMOOTH),
    Primitive(special.ZeroSafeProduct, lambda a, b: (b, a), rules.decompose_zero_safe_product, arity=_BINARY),
    # These three are nonsmooth because their second derivatives are discontinuous.
    Primitive(special.SmoothedMax, _differentiate_smoothed_max, rules.decompose_smoothed_max,
        arity=(5, 5), **_FINITE | _NONSMOOTH),
    Primitive(special.SmoothedAbs, _differentiate_smoothed_abs, rules.decompose_smoothed_abs,
        arity=(4, 4), **_FINITE | _NONSMOOTH),
    Primitive(special.HuberOfSqrt, lambda s: build_piecewise((sp.S.Half, s <= 1), (1 / (2 * sqrt(s)), True)),
        rules.decompose_huber_of_sqrt, **_FINITE | _NONSMOOTH),
    Primitive(special.IsZero, _make_zero_partials, rules.decompose_equality_indicator, **_FINITE),
    Primitive(special.LogAbs, lambda x: 1 / x, lambda x: log(abs(x))),
    Primitive(special.LogAbsGamma, build_digamma, None),
    Primitive(special.GammaSign, _make_zero_partials, rules.decompose_gamma_sign, **_FINITE),
    Primitive(special.PowerSign, _make_zero_partials, rules.decompose_power_sign, arity=_BINARY, **_FINITE),
    Primitive(special.FiniteMaxShift, _make_zero_partials, rules.decompose_finite_max_shift,
        arity=(1, UNLIMITED_ARITY), **_FINITE),
    Primitive(special.ApproximateLogAbs, _make_zero_partials, lambda x: log(special.PowerOfTwoScale(x)),
        **_FINITE),
    Primitive(special.PowerOfTwoScale, _make_zero_partials, rules.decompose_power_of_two_scale,
        arity=(1, UNLIMITED_ARITY), **_FINITE),
    Primitive(special.OpaqueQuotient, lambda x, scale: (1 / scale, 0), lambda x, scale: x / scale,
        arity=_BINARY, **_FINITE),
    Primitive(special.OpaqueSum, lambda a, b: (1, 1), lambda a, b: a + b, arity=_BINARY, **_FINITE),
    Primitive(special.Select, lambda flag, a, b: (0, flag, 1 - flag), rules.decompose_select,
        arity=(3, 3), **_FINITE),
    Primitive(special.ShiftCorrection, lambda x: -1 - special.ShiftCorrection(x), lambda x: sp.S.Zero,
        **_FINITE),
    Primitive(special.NanDerivativeMarker, lambda x, order: (special.NanDerivativeMarker(x, order - 1), 0),
        rules.decompose_nan_derivative_marker, arity=_BINARY, **_FINITE),
    Primitive(special.LogNearOne, lambda x, s: (0, 1 / s), rules.decompose_log_near_one, arity=_BINARY),
    Primitive(special.SoftmaxResidual,
        lambda x, a, b, y: (1 / (a + b), -x / (a + b) ** 2, -x / (a + b) ** 2, -1),
        rules.decompose_softmax_residual, arity=(4, 4)),
]
# fmt: on
PRIMITIVES: dict[sp.FunctionClass, Primitive] = {
    primitive.function: primitive for primitive in _BUILTIN_PRIMITIVES
}

# SymPy functions that `stabilize_expression` replaces by primitives.
FUNCTION_ALIASES: dict[sp.FunctionClass, Callable[..., sp.Expr]] = {
    cfunctions.log1p: special.Log1p,
    cfunctions.expm1: special.Expm1,
    cfunctions.hypot: Hypot,
    cfunctions.log2: lambda x: apply_unevaluated(log, x) / log(2),
    cfunctions.log10: lambda x: apply_unevaluated(log, x) / log(10),
    cfunctions.exp2: lambda x: 2**x,
    numpy_nodes.logaddexp: special.LogAddExp,
    sp.digamma: build_digamma,
    sp.trigamma: lambda x: apply_unevaluated(sp.polygamma, 1, x),
    sp.sinc: lambda x: apply_unevaluated(sin, x) / x,
    # Every value is real. SymPy cannot always prove that, and then writes |exp(z)| as exp(re(z)).
    sp.re: lambda x: x,
    sp.conjugate: lambda x: x,
    sp.im: lambda x: sp.S.Zero,
}


def get_primitive(call: sp.Basic) -> Primitive:
    if call.func not in PRIMITIVES:
        raise Error(
            f"{call.func.__name__} is not a function that symdescent knows. Write it in terms of known "
            "functions, or give its derivative and numeric form to sd.register_function."
        )
    return PRIMITIVES[call.func]


def _make_argument_placeholders(count: int, **assumptions: bool) -> tuple[sp.Symbol, ...]:
    return tuple(sp.Symbol(f"argument {index:04}", **assumptions) for index in range(count))


@functools.lru_cache(maxsize=256)
def _compute_placeholder_partials(primitive: Primitive, count: int) -> tuple[tuple[sp.Symbol, ...], sp.Tuple]:
    placeholders = _make_argument_placeholders(count, real=True)
    partials = primitive.derivative(*placeholders)
    return placeholders, sp.Tuple(*partials) if isinstance(partials, Sequence) else sp.Tuple(partials)


@functools.lru_cache(maxsize=1024)
def compute_primitive_partials(call: sp.Expr) -> tuple[sp.Expr, ...]:
    """The partial derivative of a primitive call with respect to each of its arguments."""
    placeholders, partials = _compute_placeholder_partials(get_primitive(call), len(call.args))
    return substitute_subexpressions(partials, dict(zip(placeholders, call.args, strict=True))).args


@functools.lru_cache(maxsize=256)
def build_decomposition(primitive: Primitive, argument_count: int) -> Decomposition:
    """One level of decomposition: the body may call other primitives that are not base primitives."""
    parameters = _make_argument_placeholders(argument_count)
    if primitive.needs_binary_decomposition(argument_count):
        operands = parameters if argument_count > 1 else parameters * 2
        return Decomposition(parameters, _fold_as_balanced_tree(primitive.function, operands))
    if primitive.decomposition is None:
        raise Error(f"This back end has no implementation of {primitive.function.__name__}.")
    return Decomposition(parameters, primitive.decomposition(*parameters))


def _fold_as_balanced_tree(function: sp.FunctionClass, operands: Sequence[sp.Expr]) -> sp.Expr:
    if len(operands) == 1:
        return operands[0]
    middle = (len(operands) + 1) // 2
    halves = operands[:middle], operands[middle:]
    return function(*(_fold_as_balanced_tree(function, half) for half in halves), evaluate=False)


def may_be_infinite(expr: sp.Basic) -> bool:
    """Whether an operation in `expr`, or in a derivative of it, can be infinite for finite operands."""
    if expr.is_Indexed or not expr.args:
        return expr in (sp.oo, -sp.oo)
    if expr.is_Pow and not expr.is_number:
        base, exponent = expr.args
        is_monomial = exponent.is_Number and exponent >= 0 and exponent % 1 == 0
        if not (is_monomial or exponent.is_Number and base.is_Symbol and base.is_positive):
            return True
    elif expr.func in PRIMITIVES and not PRIMITIVES[expr.func].is_finite and not expr.is_number:
        return True
    return any(map(may_be_infinite, expr.args))


def is_evaluable_constant(expr: sp.Basic) -> bool:
    """Whether SymPy can evaluate `expr` to a number. It cannot evaluate a user-defined function."""
    if not (isinstance(expr, sp.Expr) and expr.is_number):
        return False
    return not any(
        node.func in PRIMITIVES and PRIMITIVES[node.func].is_user_defined
        for node in sp.preorder_traversal(expr)
    )
