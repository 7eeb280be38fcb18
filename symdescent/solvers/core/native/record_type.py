"""Numba's view of a `record`: a pointer whose attributes load and store the fields.

StateReference = Annotated[State, RecordType(State)]

def advance(state: StateReference) -> None:
    state.count += 1
"""

import ctypes
from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing.templates import AttributeTemplate, Signature
from numba.extending import (
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

from symdescent.solvers.core.native.record import FloatPointer, IntPointer

_FIELD_TYPES = {
    int: types.int64,
    float: types.float64,
    FloatPointer: types.CPointer(types.float64),
    IntPointer: types.CPointer(types.int64),
}


class RecordType(types.Type):
    def __init__(self, record: type[ctypes.Structure]) -> None:
        super().__init__(f"record({record.__module__}.{record.__qualname__})")
        self.offsets = {name: getattr(record, name).offset for name in record.__annotations__}
        self.field_types = {
            name: _FIELD_TYPES.get(annotation) or RecordType(annotation)
            for name, annotation in record.__annotations__.items()
        }


register_model(RecordType)(models.OpaqueModel)


@infer_getattr
class _FieldTyping(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record_type: RecordType, name: str) -> types.Type | None:
        return record_type.field_types.get(name)


def _emit_field_pointer(
    context: BaseContext, builder: ir.IRBuilder, record_type: RecordType, record: ir.Value, name: str
) -> ir.Value:
    byte_pointer = builder.gep(record, [ir.IntType(64)(record_type.offsets[name])])
    return builder.bitcast(byte_pointer, context.get_value_type(record_type.field_types[name]).as_pointer())


@lower_getattr_generic(RecordType)
def _emit_field_load(
    context: BaseContext, builder: ir.IRBuilder, record_type: RecordType, record: ir.Value, name: str
) -> ir.Value:
    return builder.load(_emit_field_pointer(context, builder, record_type, record, name))


@lower_setattr_generic(RecordType)
def _emit_field_store(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value], name: str
) -> None:
    record, value = values
    builder.store(value, _emit_field_pointer(context, builder, signature.args[0], record, name))
