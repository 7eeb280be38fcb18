"""Python and native code read and write the same fields of a record."""

import ctypes

import numba
import numpy as np
import pytest
from numba import types

from symdescent.solvers.core.native.record import FloatPointer, IntPointer, define_record
from symdescent.solvers.core.native.record_type import RecordType


@define_record
class Totals(ctypes.Structure):
    call_count: int
    total: float


@define_record
class State(ctypes.Structure):
    size: int
    factor: float
    values: FloatPointer
    indices: IntPointer
    totals: Totals


def call_compiled(function, state):
    compiled = numba.cfunc(types.void(RecordType(State)))(function)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)(ctypes.addressof(state))


def test_fields_are_8_bytes_each_in_order_and_start_at_zero():
    assert bytes(State()) == bytes(40)
    state = State(size=-3, factor=0.5, totals=2**40)
    assert bytes(state) == np.array([-3, np.float64(0.5).view(np.int64), 0, 0, 2**40]).tobytes()


def test_native_code_accesses_scalars_arrays_and_nested_records():
    def scale_entries(state):
        for k in range(state.size):
            state.values[state.indices[k]] *= state.factor
            state.totals.total += state.values[state.indices[k]]
        state.totals.call_count += 1
        state.factor = state.size  # an integer, which the store converts

    values, indices, totals = np.array([1.0, 2.0, 4.0]), np.array([2, 0, 1]), Totals(2**40, 0.25)
    state = State(2, 1.5, values.ctypes.data, indices.ctypes.data, ctypes.addressof(totals))
    call_compiled(scale_entries, state)
    assert values.tolist() == [1.5, 2.0, 6.0]
    assert (totals.call_count, totals.total, state.size, state.factor) == (2**40 + 1, 7.75, 2, 2.0)


def test_unknown_field_is_a_compile_error():
    def read_unknown_field(state):
        state.size = state.row_count

    with pytest.raises(numba.TypingError, match="row_count"):
        call_compiled(read_unknown_field, State())
