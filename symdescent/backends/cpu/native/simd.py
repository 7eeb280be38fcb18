"""SIMD vectors of float64 for Numba, and functions that are written once for scalars and vectors.

LLVM's loop vectoriser fails at the first call of `exp`, so kernels use explicit vectors.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import lower_builtin, models, register_model

from symdescent.compiler.frame import LANES

# Values that exist only in Numba's type system, named for the annotations of native code.
type Scalar = Any
type Vector = Any
type NativeCallable = Callable[..., Any]

DOUBLE, INT64, INT32, BIT = ir.DoubleType(), ir.IntType(64), ir.IntType(32), ir.IntType(1)


class SimdType(types.Type):
    """LANES values in one SIMD register."""

    def __init__(self, name: str, element: ir.Type) -> None:
        super().__init__(name)
        self.llvm = ir.VectorType(element, LANES)


@register_model(SimdType)
class _SimdModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, simd_type: SimdType) -> None:
        super().__init__(manager, simd_type, simd_type.llvm)


vector_type, mask_type = SimdType("vector", DOUBLE), SimdType("mask", BIT)


def register_builtin(
    function: NativeCallable,
    infer_result_type: Callable[..., types.Type | None],
    emit: Callable[..., ir.Value],
    *signatures: tuple[object, ...],
) -> None:
    """Register `function` with Numba. `infer_result_type` returns None for unsupported argument types.

    Unlike `numba.extending.intrinsic` this needs no overload search at each call site.
    """

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[types.Type, ...], keywords: object) -> Signature | None:
            arguments = tuple(map(types.unliteral, arguments))
            result = infer_result_type(*arguments)
            return None if result is None else result(*arguments)

    infer_global(function, types.Function(Template))
    for argument_types in signatures or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *argument_types)(emit)


def broadcast_to_lanes(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if isinstance(value.type, ir.VectorType):
        return value
    undefined = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    first = builder.insert_element(undefined, value, INT32(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(INT32, LANES)([0] * LANES))


def format_intrinsic_suffix(llvm_type: ir.Type) -> str:
    """The suffix for this type in the name of an overloaded LLVM intrinsic."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{format_intrinsic_suffix(llvm_type.element)}"
    return llvm_type.intrinsic_name


def emit_call_by_name(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def _make_binary_operator(
    on_floats: str | None, on_integers: str | None, reflected: bool = False
) -> NativeCallable:
    def apply_operator(self: TracedValue, other: TracedValue | float) -> TracedValue:
        left, right = self.broadcast_operands(other)[:: -1 if reflected else 1]
        instruction = getattr(self.builder, str(on_floats if self.element == DOUBLE else on_integers))
        return TracedValue(self.builder, instruction(left, right))

    return apply_operator


def _make_comparison_operator(comparison: str) -> NativeCallable:
    def apply_operator(self: TracedValue, other: TracedValue | float) -> TracedValue:
        builder = self.builder
        on_floats = builder.fcmp_unordered if comparison == "!=" else builder.fcmp_ordered
        compare = on_floats if self.element == DOUBLE else builder.icmp_signed
        return TracedValue(builder, compare(comparison, *self.broadcast_operands(other)))

    return apply_operator


class TracedValue:
    """A float64, an int64 or a Boolean, or a vector of them. Operating on it emits instructions."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.element = value.type.element if self.is_vector else value.type

    def broadcast_operands(self, *others: TracedValue | float) -> list[ir.Value]:
        """This value and the others as LLVM values of one type."""
        values = [
            operand.value if isinstance(operand, TracedValue) else self.element(operand)
            for operand in (self, *others)
        ]
        if any(isinstance(value.type, ir.VectorType) for value in values):
            return [broadcast_to_lanes(self.builder, value) for value in values]
        return values

    def call_intrinsic(self, name: str, *others: TracedValue | float) -> TracedValue:
        """An LLVM intrinsic, such as sqrt, whose arguments and result have one type."""
        values = self.broadcast_operands(*others)
        llvm_type = values[0].type
        return TracedValue(
            self.builder,
            emit_call_by_name(
                self.builder, f"llvm.{name}.{format_intrinsic_suffix(llvm_type)}", llvm_type, *values
            ),
        )

    def select(self, if_true: TracedValue | float, if_false: TracedValue | float) -> TracedValue:
        """Select by this condition. The unselected value has no effect, even if it is NaN."""
        traced = [operand for operand in (if_true, if_false) if isinstance(operand, TracedValue)]
        prototype = traced[0] if traced else TracedValue(self.builder, DOUBLE(0))
        values = prototype.broadcast_operands(if_true, if_false)[1:]
        if self.is_vector:
            values = [broadcast_to_lanes(self.builder, value) for value in values]
        return TracedValue(self.builder, self.builder.select(self.value, *values))

    def cast(self, instruction: str, element: ir.Type) -> TracedValue:
        """A conversion such as `cast("bitcast", INT64)` or `cast("sitofp", DOUBLE)`."""
        llvm_type = ir.VectorType(element, LANES) if self.is_vector else element
        return TracedValue(self.builder, getattr(self.builder, instruction)(self.value, llvm_type))

    def __neg__(self) -> TracedValue:
        negate = self.builder.fneg if self.element == DOUBLE else self.builder.neg
        return TracedValue(self.builder, negate(self.value))

    def __invert__(self) -> TracedValue:
        return self ^ -1

    def __abs__(self) -> TracedValue:
        return self.call_intrinsic("fabs")

    __add__, __radd__ = _make_binary_operator("fadd", "add"), _make_binary_operator("fadd", "add", True)
    __sub__, __rsub__ = _make_binary_operator("fsub", "sub"), _make_binary_operator("fsub", "sub", True)
    __mul__, __rmul__ = _make_binary_operator("fmul", "mul"), _make_binary_operator("fmul", "mul", True)
    __truediv__, __rtruediv__ = _make_binary_operator("fdiv", None), _make_binary_operator("fdiv", None, True)
    __and__, __or__, __xor__ = (
        _make_binary_operator(None, "and_"),
        _make_binary_operator(None, "or_"),
        _make_binary_operator(None, "xor"),
    )
    __lshift__, __rshift__ = _make_binary_operator(None, "shl"), _make_binary_operator(None, "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_make_comparison_operator, ["<", "<=", ">", ">="])
    __eq__, __ne__ = map(_make_comparison_operator, ["==", "!="])


def make_traced_value(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, numba_type: types.Type
) -> TracedValue:
    if isinstance(numba_type, types.Number):
        value = context.cast(builder, value, numba_type, types.float64)
    return TracedValue(builder, value)


def _register_elementwise(
    function: NativeCallable,
    formula: Callable[..., TracedValue],
    is_predicate: bool,
    *signatures: tuple[object, ...],
) -> None:
    def infer_result_type(*arguments: types.Type) -> types.Type | None:
        if not all(isinstance(argument, SimdType | types.Number | types.Boolean) for argument in arguments):
            return None
        if any(isinstance(argument, SimdType) for argument in arguments):
            return mask_type if is_predicate else vector_type
        return None if signatures else types.float64  # Numba has its own operators for numbers

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        result = formula(
            *(make_traced_value(context, builder, *pair) for pair in zip(values, signature.args, strict=True))
        )
        return (
            broadcast_to_lanes(builder, result.value)
            if isinstance(signature.return_type, SimdType)
            else result.value
        )

    register_builtin(function, infer_result_type, emit, *signatures)


def inline_elementwise(formula: Callable[..., TracedValue]) -> NativeCallable:
    """Decorate a formula over `TracedValue`, so that native code can call it on scalars and vectors."""
    _register_elementwise(formula, formula, False)
    return formula


_BINARY_SIGNATURES = [(SimdType, SimdType)] + [
    pair for other in (types.Number, types.Boolean) for pair in ((SimdType, other), (other, SimdType))
]
for _name in ("add", "sub", "mul", "truediv", "iadd", "isub", "imul"):
    _register_elementwise(getattr(operator, _name), getattr(operator, _name), False, *_BINARY_SIGNATURES)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "and_", "or_"):
    _register_elementwise(getattr(operator, _name), getattr(operator, _name), True, *_BINARY_SIGNATURES)
_register_elementwise(operator.neg, operator.neg, False, (SimdType,))
_register_elementwise(abs, abs, False, (SimdType,))
_register_elementwise(operator.invert, operator.invert, True, (SimdType,))


@inline_elementwise
def where(condition: TracedValue, if_true: TracedValue | float, if_false: TracedValue | float) -> TracedValue:
    return condition.select(if_true, if_false)


@inline_elementwise
def multiply_add(a: TracedValue, b: TracedValue | float, c: TracedValue | float) -> TracedValue:
    """a*b + c, in one rounding where the processor can."""
    return a.call_intrinsic("fmuladd", b, c)


def select_with_unlikely_branch(
    condition: TracedValue, exceptional: Callable[[], TracedValue], usual: TracedValue
) -> TracedValue:
    """Like `where`, but call `exceptional` only if `condition` is true in some lane."""
    builder, entry_block = condition.builder, condition.builder.block
    is_needed = condition.value
    if condition.is_vector:
        is_needed = builder.icmp_unsigned(
            "!=", builder.bitcast(is_needed, ir.IntType(LANES)), ir.IntType(LANES)(0)
        )
    with builder.if_then(is_needed, likely=False):
        patched, exceptional_block = where(condition, exceptional(), usual), builder.block
    merged = builder.phi(usual.value.type)
    merged.add_incoming(usual.value, entry_block)
    merged.add_incoming(patched.value, exceptional_block)
    return TracedValue(builder, merged)


@inline_elementwise
def zero_safe_product(*factors: TracedValue) -> TracedValue:
    """The product of the chain rule, in which 0 * inf is 0. NaN still propagates."""

    def multiply_zero_safe_pair(a: TracedValue, b: TracedValue) -> TracedValue:
        is_ordered = TracedValue(a.builder, a.builder.fcmp_ordered("ord", *a.broadcast_operands(b)))
        return where((a * b != a * b) & is_ordered, 0.0, a * b)

    product = functools.reduce(operator.mul, factors)
    return select_with_unlikely_branch(
        product != product, lambda: functools.reduce(multiply_zero_safe_pair, factors), product
    )


@inline_elementwise
def select_larger(a: TracedValue, b: TracedValue) -> TracedValue:
    """The maximum in one instruction: it ignores a NaN in `b`."""
    return where(b > a, b, a)


def broadcast(value: float) -> Vector:
    """A vector with `value` in every lane."""


def reduce_add(values: Vector) -> Scalar:
    """The sum of the lanes."""


def reduce_max(values: Vector) -> Scalar:
    """The largest of the lanes."""


def reduce_add_each(*vectors: Vector) -> Vector:
    """The sums of LANES vectors, as one vector."""


def _emit_reduce_add_each(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
) -> ir.Value:
    # Each round halves the vector count, by adding adjacent lane groups of two vectors at once.
    width = 1
    while len(values) > 1:
        low = [lane if not lane & width else lane - width + LANES for lane in range(LANES)]
        shuffle_masks = [ir.VectorType(INT32, LANES)([lane + shift for lane in low]) for shift in (0, width)]
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [
            builder.fadd(*(builder.shuffle_vector(*pair, mask) for mask in shuffle_masks)) for pair in pairs
        ]
        width *= 2
    return values[0]


def _make_lane_reduction(
    combine: Callable[[TracedValue, TracedValue], TracedValue],
) -> Callable[..., ir.Value]:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        reduced, width = TracedValue(builder, values[0]), LANES
        while width := width // 2:
            shuffle_mask = ir.VectorType(INT32, LANES)([lane ^ width for lane in range(LANES)])
            reduced = combine(
                reduced,
                TracedValue(builder, builder.shuffle_vector(reduced.value, reduced.value, shuffle_mask)),
            )
        return builder.extract_element(reduced.value, INT32(0))

    return emit


register_builtin(
    broadcast,
    lambda value: vector_type,
    lambda context, builder, signature, values: broadcast_to_lanes(
        builder, make_traced_value(context, builder, values[0], signature.args[0]).value
    ),
)
register_builtin(reduce_add, lambda values: types.float64, _make_lane_reduction(operator.add))
register_builtin(reduce_max, lambda values: types.float64, _make_lane_reduction(select_larger))
register_builtin(reduce_add_each, lambda *vectors: vector_type, _emit_reduce_add_each)
