"""Recognizes the containers that are not converted to dense arrays, and validates sparse matrices."""

import copy
from collections.abc import Callable

import numpy as np
lazy from scipy import sparse

from symdescent.data.libraries import Container, get_library_name
from symdescent.errors import Error

type Converter = Callable[[str, Container], np.ndarray]


def is_memory_mapped(value: object) -> bool:
    """Whether `value` is a memory-mapped array or a view of one."""
    while isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
        value = value.base
    return isinstance(value, np.memmap)


def is_dask_collection(value: object) -> bool:
    """Whether `value` is a Dask collection."""
    return type(value) is not np.ndarray and get_library_name(type(value)) == "dask"


def is_sparse(value: object) -> bool:
    """Whether `value` is a SciPy sparse array or matrix."""
    return hasattr(type(value), "tocsr") and get_library_name(type(value)) == "scipy"


def convert_to_csr(name: str, matrix: Container, convert: Converter) -> Container:
    """A canonical CSR array of finite float64. A matrix that is one already is not copied."""

    matrix = copy.copy(matrix)  # the steps below rebind attributes
    try:
        if hasattr(matrix, "check_format"):  # format conversions and kernels do not check indices
            matrix.check_format(full_check=True)
    except ValueError as error:
        raise Error(f"{name!r} is a corrupt sparse matrix: {error}. Rebuild it with valid indices.") from None
    # Duplicate entries are summed: booleans with logical or, and numbers in float64 to avoid wraparound.
    if matrix.dtype.kind in "iuf" and matrix.format in ("bsr", "coo", "csc", "csr"):
        matrix.data = matrix.data.astype(np.float64, copy=False)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or 0 in matrix.shape:
        return convert(name, matrix.toarray())
    csr = sparse.csr_array(matrix)
    buffers = csr.data, csr.indices, csr.indptr
    if not csr.has_canonical_format or not all(buffer.flags.c_contiguous for buffer in buffers):
        csr = csr.copy()
        csr.sum_duplicates()
    csr.data = csr.data.astype(np.float64, copy=False)
    if not np.isfinite(np.einsum("i->", csr.data)) and not (is_finite := np.isfinite(csr.data)).all():
        offset = is_finite.argmin()
        row_index = np.searchsorted(csr.indptr, offset, side="right") - 1
        raise Error(
            f"{name!r} has {csr.data[offset]} in row {row_index} (counting from 0), "
            f"column {csr.indices[offset]}. Every value must be finite."
        )
    return csr
