"""Special functions for scalars and vectors. Most call SciPy, or a user's function, once per lane."""

import math
from collections.abc import Callable
from math import nan

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.extending import intrinsic

from symdescent.backends.cpu.native.elementary_functions import floor, integer_power
from symdescent.backends.cpu.native.numba_compiler import resolve_external_symbol
from symdescent.backends.cpu.native.simd import (
    DOUBLE,
    INT32,
    NativeCallable,
    TracedValue,
    inline_elementwise,
    make_traced_value,
    select_with_unlikely_branch,
    vector_type,
    where,
)
from symdescent.compiler.frame import LANES

_ZETA_DIRECT_TERM_COUNT = 10  # after these terms, eight Euler-Maclaurin corrections reach float64 precision
_MILLS_TAIL_START = -20.0  # below it, nine levels of the continued fraction reach float64 precision
# B(2j) / (2j)!, for the Euler-Maclaurin formula.
_BERNOULLI_COEFFICIENTS = [
    number / math.factorial(2 * j)
    for j, number in enumerate((1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510), 1)
]


def _emit_scalar_call_per_lane(
    call: Callable[[list[ir.Value]], ir.Value], first: TracedValue, *others: TracedValue
) -> TracedValue:
    builder, values = first.builder, first.broadcast_operands(*others)
    if not isinstance(values[0].type, ir.VectorType):
        return TracedValue(builder, call(values))
    result = values[0]
    for lane in map(INT32, range(LANES)):
        result = builder.insert_element(
            result, call([builder.extract_element(value, lane) for value in values]), lane
        )
    return TracedValue(builder, result)


def _wrap_scipy_special_function(name: str) -> NativeCallable:
    """A function that `scipy.special.cython_special` exports. `__pyx_fuse_1` marks its real version."""

    def call_scipy(*arguments: TracedValue) -> TracedValue:
        symbol = resolve_external_symbol(f"scipy.special.cython_special:{name}")
        builder = arguments[0].builder
        prototype = ir.FunctionType(DOUBLE, [DOUBLE] * len(arguments) + [INT32])  # Cython adds a flag
        function = cgutils.get_or_insert_function(builder.module, prototype, symbol)
        for attribute in ("readnone", "nounwind"):  # so that equal calls are merged
            function.attributes.add(attribute)
        return _emit_scalar_call_per_lane(
            lambda values: builder.call(function, [*values, INT32(0)]), *arguments
        )

    return inline_elementwise(call_scipy)


erf, erfc, _erfcx, log_ndtr, gamma_function, _digamma = (
    _wrap_scipy_special_function(f"__pyx_fuse_1{name}")
    for name in ("erf", "erfc", "erfcx", "log_ndtr", "gamma", "psi")
)
log_abs_gamma, binomial = map(_wrap_scipy_special_function, ("gammaln", "binom"))


@inline_elementwise
def gamma_sign(x: TracedValue) -> TracedValue:
    half = floor(x) * 0.5
    return where((x < 0.0) & (floor(half) != half) & (floor(x) != x), -1.0, 1.0)


@inline_elementwise
def log_gamma(x: TracedValue) -> TracedValue:
    return where(gamma_sign(x) < 0.0, nan, log_abs_gamma(x))


def _hurwitz_zeta(s: TracedValue, x: TracedValue) -> TracedValue:
    """The sum of (x + k)**-s over k = 0, 1, ..., for a positive x and a small integer s."""
    tail_start = x + float(_ZETA_DIRECT_TERM_COUNT)
    inverse = 1.0 / tail_start
    tail, factor = 1.0 / (s - 1.0) + inverse * 0.5, s * inverse * inverse
    for j, coefficient in enumerate(_BERNOULLI_COEFFICIENTS):
        tail = tail + factor * coefficient
        factor = factor * ((s + (2.0 * j + 1)) * (s + (2.0 * j + 2))) * (inverse * inverse)
    total = tail * integer_power(inverse, s - 1.0)
    for k in reversed(range(_ZETA_DIRECT_TERM_COUNT)):
        total = total + integer_power(1.0 / (x + float(k)), s)
    return total


@inline_elementwise
def polygamma(order: TracedValue, x: TracedValue) -> TracedValue:
    """For a constant order below 9."""
    s = order + 1.0
    parity, factorial = where(floor(s * 0.5) == s * 0.5, 1.0, -1.0), 1.0
    for k in range(2, 9):
        factorial = factorial * where(order >= float(k), float(k), 1.0)

    def apply_reflection() -> TracedValue:
        """The sum over all integers k depends only on the fractional part of x."""
        return _hurwitz_zeta(s, x - floor(x)) + parity * (
            _hurwitz_zeta(s, floor(x) + 1.0 - x) - _hurwitz_zeta(s, 1.0 - x)
        )

    positive_order_value = select_with_unlikely_branch(
        (x < 0.0) & (order > 0.0), apply_reflection, _hurwitz_zeta(s, x)
    ) * (parity * factorial)
    return select_with_unlikely_branch(order == 0.0, lambda: _digamma(x), positive_order_value)


@inline_elementwise
def inverse_mills(z: TracedValue) -> TracedValue:
    return math.sqrt(2 / math.pi) / _erfcx(z * -math.sqrt(0.5))


@inline_elementwise
def mills_gap(z: TracedValue) -> TracedValue:
    """z + inverse_mills(z). In the left tail, where they cancel, by Laplace's continued fraction."""
    denominator = -z
    for k in reversed(range(2, 11)):
        denominator = float(k) / denominator - z
    return where(z < _MILLS_TAIL_START, 1.0 / denominator, z + inverse_mills(z))


@intrinsic(prefer_literal=True)
def call_user_function(
    typing_context: object, key: types.Type, arguments: types.BaseTuple
) -> tuple[Signature, NativeCallable] | None:
    """`call_user_function(key, (a, b))` calls through the pointer that `register_function` sets."""
    if not isinstance(key, types.IntegerLiteral):
        return None

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        symbol = resolve_external_symbol(f"registered:{key.literal_value}")
        pointer = builder.module.globals.get(symbol) or ir.GlobalVariable(
            builder.module, cgutils.voidptr_t, symbol
        )
        prototype = ir.FunctionType(DOUBLE, [DOUBLE] * len(arguments))
        function = builder.bitcast(builder.load(pointer), prototype.as_pointer())
        pairs = zip(cgutils.unpack_tuple(builder, values[1], len(arguments)), arguments, strict=True)
        traced = [make_traced_value(context, builder, *pair) for pair in pairs]
        return _emit_scalar_call_per_lane(lambda lane: builder.call(function, lane), *traced).value

    return (vector_type if vector_type in tuple(arguments) else types.float64)(key, arguments), emit
