"""The layout of a kernel's inputs: the slots of the frame after its header, and their values.

The slots hold the sizes; then the address and strides of each array of data, or the three addresses of a
sparse matrix; then the extents, which are the bounds of each index array and the number of stored
entries of each sparse matrix; then the addresses of the program's constant tables.
"""

import ctypes
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.compiler import frame
from symdescent.data.large import is_dask_collection, is_sparse
from symdescent.data.libraries import Container
from symdescent.ir.index_form import IndexForm
from symdescent.ir.program import Program
from symdescent.ir.subscript_bounds import make_index_array_span

# The name and the format of the data that are sparse, float32 or wide.
StorageFormats = tuple[tuple[str, str], ...]
WIDE_FORMAT = "wide"  # a dense matrix with contiguous rows that span several SIMD vectors
_MIN_WIDE_COLUMN_COUNT = 32
_OBJECT_HEADER_BYTES = object.__basicsize__
_read_pointer = ctypes.c_size_t.from_address
SPARSE_PARTS = ("data", "indices", "indptr")
_VIEW_FUNCTIONS = {"float64": "view", "float32": "view_float32", "int64": "view_int64", "int32": "view_int32"}


class KernelInput(NamedTuple):
    element: str  # the name of the dtype
    slot: int
    strides: tuple[sp.Expr, ...]
    first_indices: tuple[sp.Expr, ...] = ()

    @property
    def view_function_name(self) -> str:
        return _VIEW_FUNCTIONS[self.element]

    @property
    def origin_byte_offset(self) -> sp.Expr:
        pairs = zip(self.first_indices, self.strides, strict=False)
        return np.dtype(self.element).itemsize * sp.Add(*(first * stride for first, stride in pairs))


def get_data_address(array: np.ndarray) -> int:
    """`array.ctypes.data` at a fifth of the cost: the first field of NumPy's C structure."""
    assert isinstance(array, np.ndarray)
    return _read_pointer(id(array) + _OBJECT_HEADER_BYTES).value


def detect_storage_format(value: Container) -> str | None:
    if type(value) is np.ndarray and value.itemsize == 8:
        is_wide = value.ndim == 2 and value.shape[1] >= _MIN_WIDE_COLUMN_COUNT and value.strides[1] == 8
        return WIDE_FORMAT if is_wide else None
    if is_sparse(value):
        return f"sparse {value.indices.dtype}"
    return "float32" if value.dtype == np.float32 else None


def get_array_frame_slot_values(value: Container) -> list[int]:
    if is_sparse(value):
        return [get_data_address(getattr(value, part)) for part in SPARSE_PARTS]
    if is_dask_collection(value):  # each block task sets these slots
        return [0] * (1 + value.ndim)
    return [get_data_address(value), *[stride // value.itemsize for stride in value.strides]]


def assign_size_and_data_slots(form: IndexForm) -> dict[str, int]:
    """The slot of each size, and the first slot of each array of data."""
    slots = {name: frame.HEADER_SIZE + index for index, name in enumerate(form.sizes)}
    next_slot = frame.HEADER_SIZE + len(slots)
    for array in form.data:
        slots[array.name] = next_slot
        next_slot += 1 + len(array.axes)
    return slots


def make_nonzero_count_symbol(name: str) -> sp.Symbol:
    return sp.Symbol(f"entries({name})")


def assign_extent_slots(form: IndexForm, formats: StorageFormats) -> dict[sp.Symbol, int]:
    extents = [bound for name in sorted(form.index_array_names) for bound in make_index_array_span(name)]
    extents += [
        make_nonzero_count_symbol(name) for name, data_format in formats if data_format.startswith("sparse")
    ]
    return {extent: slot for slot, extent in enumerate(extents, _get_first_extent_slot(form))}


def build_kernel_input_layouts(program: Program, formats: StorageFormats) -> dict[str, KernelInput]:
    form, inputs = program.form, {}
    formats_by_name = {name: data_format for name, data_format in formats if data_format != WIDE_FORMAT}
    slots = assign_size_and_data_slots(form)
    for array in form.data:
        slot = slots[array.name]
        data_format = formats_by_name.get(
            array.name, "int64" if array.name in form.index_array_names else "float64"
        )
        if data_format.startswith("sparse"):
            for index, part in enumerate(SPARSE_PARTS):
                inputs[f"{array.name}.{part}"] = KernelInput(
                    data_format.split()[1] if index else "float64", slot + index, (sp.S.One,)
                )
        else:
            strides = tuple(sp.Dummy(f"frame[{slot + 1 + axis}]") for axis in range(len(array.axes)))
            inputs[array.name] = KernelInput(
                data_format, slot, strides, tuple(first for first, _ in array.axes)
            )
    first_table_slot = _get_first_extent_slot(form) + len(assign_extent_slots(form, formats))
    for slot, (name, table) in enumerate(program.constant_tables.items(), first_table_slot):
        inputs[name] = KernelInput("int64" if isinstance(table[0], int) else "float64", slot, (sp.S.One,))
    return inputs


def _get_first_extent_slot(form: IndexForm) -> int:
    return frame.HEADER_SIZE + len(form.sizes) + sum(1 + len(array.axes) for array in form.data)
