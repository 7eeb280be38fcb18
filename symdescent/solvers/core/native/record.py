"""Records that Python and native code share by address. This module does not import Numba.

    @define_record
    class State(ctypes.Structure):
        count: int
        x: FloatPointer
        progress: ProgressState  # a pointer to another record

Python assigns addresses to the pointer fields, keeps their arrays alive, and passes the record's address.
Native code reads `state.x[j]` and `state.progress.cost`; see `record_type`.
"""

import ctypes
from typing import Annotated, Any

# An integer address in Python, and an indexable pointer in native code.
FloatPointer = Annotated[Any, "float64*"]
IntPointer = Annotated[Any, "int64*"]


def define_record[Record: ctypes.Structure](record: type[Record]) -> type[Record]:
    """Lay out the annotated fields in order, 8 bytes each. All start at 0."""
    record._fields_ = [
        (name, ctypes.c_double if annotation is float else ctypes.c_int64)
        for name, annotation in record.__annotations__.items()
    ]
    return record
