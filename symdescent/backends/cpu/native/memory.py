"""Strided views of raw memory, indexed by integers or by lane ranges, and calls by address.

    X = view(address, row_stride, column_stride)
    for first in range(0, n, LANES):
        i = lanes(first, n)      # up to LANES indices, all below n
        y[i] = 2.0 * X[i, 0]     # one vector at a time; inactive lanes access no memory

Nothing here checks bounds. Binding data to a cost proves every access to be inside its array.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing.templates import Signature
from numba.extending import models, register_model

from symdescent.backends.cpu.native.numba_compiler import resolve_external_symbol
from symdescent.backends.cpu.native.simd import (
    DOUBLE,
    INT32,
    INT64,
    NativeCallable,
    TracedValue,
    broadcast_to_lanes,
    emit_call_by_name,
    format_intrinsic_suffix,
    make_traced_value,
    register_builtin,
    vector_type,
)
from symdescent.compiler import frame
from symdescent.compiler.frame import LANES

# Values that exist only in Numba's type system, named for the annotations of native code.
type View = Any
type LaneRange = Any
type _ArgumentTypes = tuple[types.Type, ...]

CACHE_LINE_BYTES = 64
PREFETCH_DISTANCE_BYTES = 4096  # one page ahead, where hardware prefetchers stop
_MAX_PREFETCH_LINE_COUNT = 64  # per row; the hardware prefetcher follows a longer row
_LANE_INDICES = ir.VectorType(INT64, LANES)(list(range(LANES)))
# In little-endian order, the address of an int64 is also the address of its value as an int32.
_BLAS_INTEGER = types.int64 if sys.byteorder == "little" else types.int32


class ViewType(types.Type):
    """An address and its strides, in elements. A padded view may be accessed in full vectors."""

    def __init__(self, element: types.Number, rank: int, is_padded: bool) -> None:
        super().__init__(f"view({element}, {rank}, {is_padded})")
        self.element, self.rank, self.is_padded = element, rank, is_padded


class LanesType(types.Type):
    """The indices first, first + step, ..., of which `count` are active."""


@register_model(ViewType)
class _ViewModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: ViewType) -> None:
        super().__init__(manager, numba_type, ir.ArrayType(INT64, 1 + numba_type.rank))


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: LanesType) -> None:
        super().__init__(manager, numba_type, ir.ArrayType(INT64, 3))


_lanes_type = LanesType("lanes")


def _define_intrinsic(
    infer_result_type: Callable[..., types.Type | None],
    function: NativeCallable | None = None,
    *signatures: tuple[object, ...],
) -> Callable[[NativeCallable], NativeCallable]:
    """Decorate `emit(context, builder, argument_types, *values)`. Integers arrive as int64."""

    def register_intrinsic(emit: NativeCallable) -> NativeCallable:
        def lower(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
        ) -> ir.Value:
            widened = [
                context.cast(builder, value, numba_type, types.int64)
                if isinstance(numba_type, types.Integer)
                else value
                for value, numba_type in zip(values, signature.args, strict=True)
            ]
            result = emit(context, builder, signature.args, *widened)
            return context.get_dummy_value() if signature.return_type == types.none else result

        register_builtin(function or emit, infer_result_type, lower, *signatures)
        return emit

    return register_intrinsic


def _convert_to_address(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return value if value.type == INT64 else builder.ptrtoint(value, INT64)


def make_view_constructor(element: types.Number, is_padded: bool = False) -> NativeCallable:
    """A native function `(address or pointer, *strides)` that views memory as an array of `element`."""

    @_define_intrinsic(lambda address, *strides: ViewType(element, len(strides), is_padded))
    def make_view(
        context: BaseContext,
        builder: ir.IRBuilder,
        argument_types: _ArgumentTypes,
        address: ir.Value,
        *strides: ir.Value,
    ) -> ir.Value:
        return cgutils.pack_array(builder, [_convert_to_address(builder, address), *strides])

    return make_view


view = make_view_constructor(types.float64)
padded_view = make_view_constructor(types.float64, is_padded=True)
view_float32 = make_view_constructor(types.float32)
view_int64 = make_view_constructor(types.int64)
view_int32 = make_view_constructor(types.int32)


@_define_intrinsic(lambda first, stop: _lanes_type)
def lanes(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: _ArgumentTypes,
    first: ir.Value,
    stop: ir.Value,
) -> ir.Value:
    return cgutils.pack_array(builder, [first, INT64(1), builder.sub(stop, first)])


def _define_lane_range_operator(
    function: NativeCallable, transform: Callable[..., tuple[TracedValue, TracedValue]]
) -> None:
    def infer_result_type(left: types.Type, right: types.Type) -> types.Type | None:
        return _lanes_type if left == _lanes_type and isinstance(right, types.Integer) else None

    @_define_intrinsic(infer_result_type, function, (LanesType, types.Integer))
    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        argument_types: _ArgumentTypes,
        lane_range: ir.Value,
        number: ir.Value,
    ) -> ir.Value:
        first, step, count = (
            TracedValue(builder, field) for field in cgutils.unpack_tuple(builder, lane_range)
        )
        fields = (*transform(first, step, TracedValue(builder, number)), count)
        return cgutils.pack_array(builder, [field.value for field in fields])


_define_lane_range_operator(operator.add, lambda first, step, number: (first + number, step))
_define_lane_range_operator(operator.mul, lambda first, step, number: (first * number, step * number))


def _build_lane_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", _LANE_INDICES, broadcast_to_lanes(builder, count))


@_define_intrinsic(lambda lane_range, value, filler: vector_type)
def mask_lanes(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: _ArgumentTypes,
    lane_range: ir.Value,
    *values: ir.Value,
) -> ir.Value:
    """`mask_lanes(i, value, filler)` is `value` in the active lanes of i, and `filler` in the others."""
    value, filler = (
        make_traced_value(context, builder, *pair) for pair in zip(values, argument_types[1:], strict=True)
    )
    return (
        TracedValue(builder, _build_lane_mask(builder, builder.extract_value(lane_range, 2)))
        .select(value, filler)
        .value
    )


@_define_intrinsic(lambda index: vector_type if index in (_lanes_type, vector_type) else types.float64)
def convert_to_float(
    context: BaseContext, builder: ir.IRBuilder, argument_types: _ArgumentTypes, index: ir.Value
) -> ir.Value:
    """An index as a float64, for a formula that uses its value."""
    if argument_types[0] != _lanes_type:
        return make_traced_value(
            context, builder, index, types.int64 if index.type == INT64 else argument_types[0]
        ).value
    first, step, _ = (TracedValue(builder, field) for field in cgutils.unpack_tuple(builder, index))
    return (TracedValue(builder, _LANE_INDICES) * step + first).cast("sitofp", DOUBLE).value


class _MemoryAccess:
    """The address of `array[index]`. For a lane range, `stride` and `count` describe the lanes."""

    def __init__(
        self,
        context: BaseContext,
        builder: ir.IRBuilder,
        argument_types: _ArgumentTypes,
        array: ir.Value,
        index: ir.Value,
    ):
        self.builder, self.is_padded = builder, argument_types[0].is_padded
        self.has_mask_registers = "+avx512f" in context.codegen().magic_tuple()[2]
        self.element = context.get_value_type(argument_types[0].element)
        address, *strides = cgutils.unpack_tuple(builder, array)
        is_tuple = isinstance(argument_types[1], types.BaseTuple)
        indices = cgutils.unpack_tuple(builder, index, len(argument_types[1])) if is_tuple else [index]
        offset, self.stride, self.count = INT64(0), INT64(0), None
        for subscript, stride in zip(indices, strides, strict=True):
            if isinstance(subscript.type, ir.ArrayType):
                subscript, step, self.count = cgutils.unpack_tuple(builder, subscript)
                self.stride = builder.add(self.stride, builder.mul(step, stride))
            offset = builder.add(offset, builder.mul(builder.sext(subscript, INT64), stride))
        self.pointer = builder.gep(builder.inttoptr(address, self.element.as_pointer()), [offset])
        self.vector_type = ir.VectorType(self.element, LANES)

    def load(self) -> ir.Value:
        builder = self.builder
        if self.count is None:
            return builder.load(self.pointer)
        if self.is_padded:
            return builder.load(self._get_vector_pointer(), align=1)
        result = cgutils.alloca_once(builder, self.vector_type)
        with builder.if_else(self._emit_is_contiguous(), likely=True) as (contiguous, strided):
            with contiguous:
                self._load_contiguous(result)
            with strided:
                gathered = self.vector_type(None)
                for lane in range(LANES):
                    gathered = builder.insert_element(
                        gathered, builder.load(self._get_lane_pointer(lane)), INT32(lane)
                    )
                builder.store(gathered, result)
        return builder.load(result)

    def _load_contiguous(self, result: ir.Value) -> None:
        """Masks cost nothing with AVX-512. Other processors mask only the last, partial vector of a loop."""
        builder = self.builder
        if self.has_mask_registers:
            builder.store(self._load_masked(), result)
            return
        with builder.if_else(self._emit_are_all_lanes_active(), likely=True) as (full, tail):
            with full:
                builder.store(builder.load(self._get_vector_pointer(), align=1), result)
            with tail:
                builder.store(self._load_masked(), result)

    def _load_masked(self) -> ir.Value:
        arguments = (
            self._get_vector_pointer(),
            INT32(1),
            _build_lane_mask(self.builder, self.count),
            self.vector_type(None),
        )
        return emit_call_by_name(
            self.builder, self._get_masked_intrinsic_name("load"), self.vector_type, *arguments
        )

    def store(self, value: ir.Value) -> None:
        builder = self.builder
        if self.count is None:
            builder.store(value, self.pointer)
            return
        value = broadcast_to_lanes(builder, value)
        if self.is_padded:
            builder.store(value, self._get_vector_pointer(), align=1)
            return
        with builder.if_else(self._emit_is_contiguous(), likely=True) as (contiguous, strided):
            with (
                contiguous,
                builder.if_else(self._emit_are_all_lanes_active()) as (full, partial),
            ):
                with full:
                    builder.store(value, self._get_vector_pointer(), align=1)
                with partial:
                    arguments = (
                        value,
                        self._get_vector_pointer(),
                        INT32(1),
                        _build_lane_mask(builder, self.count),
                    )
                    emit_call_by_name(
                        builder, self._get_masked_intrinsic_name("store"), ir.VoidType(), *arguments
                    )
            with strided:
                # Inactive lanes alias the last active lane, so they are written first.
                for lane in reversed(range(LANES)):
                    builder.store(builder.extract_element(value, INT32(lane)), self._get_lane_pointer(lane))

    def _emit_is_contiguous(self) -> ir.Value:
        return self.builder.icmp_signed("==", self.stride, INT64(1))

    def _emit_are_all_lanes_active(self) -> ir.Value:
        return self.builder.icmp_signed(">=", self.count, INT64(LANES))

    def _get_vector_pointer(self) -> ir.Value:
        return self.builder.bitcast(self.pointer, self.vector_type.as_pointer())

    def _get_masked_intrinsic_name(self, action: str) -> str:
        return f"llvm.masked.{action}.{format_intrinsic_suffix(self.vector_type)}.p0"

    def _get_lane_pointer(self, lane: int) -> ir.Value:
        clamped = (TracedValue(self.builder, self.count) - 1).call_intrinsic("smin", lane)
        return self.builder.gep(self.pointer, [self.builder.mul(clamped.value, self.stride)])


def _infer_getitem_result_type(array: types.Type, index: types.Type) -> types.Type | None:
    if not isinstance(array, ViewType):
        return None
    if _lanes_type in (index if isinstance(index, types.BaseTuple) else [index]):
        return vector_type
    return types.int64 if isinstance(array.element, types.Integer) else types.float64


@_define_intrinsic(_infer_getitem_result_type, operator.getitem, (ViewType, types.Any))
def _emit_getitem(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: _ArgumentTypes,
    array: ir.Value,
    index: ir.Value,
) -> ir.Value:
    loaded = TracedValue(builder, _MemoryAccess(context, builder, argument_types, array, index).load())
    if isinstance(argument_types[0].element, types.Integer):
        return loaded.cast("sitofp", DOUBLE).value if loaded.is_vector else builder.sext(loaded.value, INT64)
    return loaded.cast("fpext", DOUBLE).value


@_define_intrinsic(
    lambda array, index, value: types.none if isinstance(array, ViewType) else None,
    operator.setitem,
    (ViewType, types.Any, types.Any),
)
def _emit_setitem(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: _ArgumentTypes,
    array: ir.Value,
    index: ir.Value,
    value: ir.Value,
) -> None:
    if value.type == INT64 and argument_types[0].element == types.float64:
        value = builder.sitofp(value, DOUBLE)
    _MemoryAccess(context, builder, argument_types, array, index).store(value)


@_define_intrinsic(lambda *arguments: types.int64)
def address(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: _ArgumentTypes,
    array: ir.Value,
    index: ir.Value | None = None,
) -> ir.Value:
    """`address(pointer)`, or `address(view, index)` of one entry."""
    pointer = (
        array if index is None else _MemoryAccess(context, builder, argument_types, array, index).pointer
    )
    return _convert_to_address(builder, pointer)


def make_pointer_cast(element: types.Type) -> NativeCallable:
    """A native function from an address to a pointer to `element`, which may be a record."""

    @_define_intrinsic(lambda address: types.CPointer(element))
    def cast_pointer(
        context: BaseContext, builder: ir.IRBuilder, argument_types: _ArgumentTypes, address: ir.Value
    ) -> ir.Value:
        return builder.inttoptr(
            _convert_to_address(builder, address), context.get_value_type(types.CPointer(element))
        )

    return cast_pointer


floats, ints = make_pointer_cast(types.float64), make_pointer_cast(types.int64)


@_define_intrinsic(lambda address, count, value: types.none)
def fill(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: _ArgumentTypes,
    start: ir.Value,
    count: ir.Value,
    value: ir.Value,
) -> None:
    """Set `count` float64 values from an address on."""
    pointer = builder.inttoptr(_convert_to_address(builder, start), DOUBLE.as_pointer())
    with cgutils.for_range(builder, count) as loop:
        builder.store(value, builder.gep(pointer, [loop.index]))


@_define_intrinsic(lambda value: types.CPointer(_BLAS_INTEGER if isinstance(value, types.Integer) else value))
def pass_by_reference(
    context: BaseContext, builder: ir.IRBuilder, argument_types: _ArgumentTypes, value: ir.Value
) -> ir.Value:
    """A pointer to a copy of a number, for a BLAS with 32-bit (LP64) or 64-bit (ILP64) integers."""
    if value.type == INT64:
        value = context.cast(builder, value, types.int64, _BLAS_INTEGER)
    return cgutils.alloca_once_value(builder, value)


@_define_intrinsic(lambda address: types.none)
def prefetch(
    context: BaseContext, builder: ir.IRBuilder, argument_types: _ArgumentTypes, address: ir.Value
) -> None:
    """Prefetch the cache line at an address, which need not be valid."""
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    emit_call_by_name(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))


@_define_intrinsic(lambda first, stop: types.none)
def prefetch_range(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: _ArgumentTypes,
    first: ir.Value,
    stop: ir.Value,
) -> None:
    """Prefetch the address range that lies PREFETCH_DISTANCE_BYTES after this one."""
    with cgutils.for_range_slice(builder, first, stop, INT64(CACHE_LINE_BYTES)) as (line, _):
        prefetch(context, builder, argument_types, builder.add(line, INT64(PREFETCH_DISTANCE_BYTES)))


@_define_intrinsic(lambda first, last, stride, part_index, part_count: types.none)
def prefetch_row_part(
    context: BaseContext, builder: ir.IRBuilder, argument_types: _ArgumentTypes, *values: ir.Value
) -> None:
    """Prefetch every `part_count`-th cache line from `first` to `last`, starting at line `part_index`."""
    first, last, stride, part_index, part_count = (TracedValue(builder, field) for field in values)
    step = (stride * 8).call_intrinsic("smax", CACHE_LINE_BYTES)
    stop = last.call_intrinsic("smin", first + step * _MAX_PREFETCH_LINE_COUNT)
    start, part_step = first + step * part_index, step * part_count
    with cgutils.for_range_slice(builder, start.value, stop.value, part_step.value) as (line, _):
        prefetch(context, builder, argument_types, line)
    prefetch(context, builder, argument_types, stop.value)


@_define_intrinsic(lambda address, *arguments: types.none)
def call_function_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: _ArgumentTypes,
    address: ir.Value,
    *arguments: ir.Value,
) -> None:
    """Call, by its address, a C function that returns nothing."""
    prototype = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, prototype.as_pointer()), arguments)


@_define_intrinsic(lambda frame_address, x, out: types.none)
def evaluate_kernel(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: _ArgumentTypes,
    frame_address: ir.Value,
    x: ir.Value,
    out: ir.Value,
) -> None:
    """Run the kernel of a frame. Each argument is a pointer or an address."""
    slots = builder.inttoptr(_convert_to_address(builder, frame_address), INT64.as_pointer())
    call_function_pointer(
        context,
        builder,
        argument_types,
        builder.load(builder.gep(slots, [INT64(frame.FUNCTION)])),
        frame_address,
        x,
        out,
    )


def declare_external(name: str, result: types.Type = types.none) -> NativeCallable:
    """A native function that calls the C function `module:function`, which the loader resolves.

    It is linked by name and compiled separately, so it adds nothing to the compile time of its caller.
    """

    @_define_intrinsic(lambda *arguments: result)
    def call_external(
        context: BaseContext, builder: ir.IRBuilder, argument_types: _ArgumentTypes, *arguments: ir.Value
    ) -> ir.Value:
        llvm_type = ir.VoidType() if result == types.none else context.get_value_type(result)
        return emit_call_by_name(builder, resolve_external_symbol(name), llvm_type, *arguments)

    return call_external
