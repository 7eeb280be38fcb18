"""Products with some columns of a dense matrix, which is read in place. Strides are in elements."""

from symdescent.backends.cpu.native.memory import (
    address,
    declare_external,
    pass_by_reference,
    view,
    view_float32,
)
from symdescent.backends.cpu.native.numba_compiler import Floats, Ints

_dgemm = declare_external("scipy.linalg.cython_blas:dgemm")
_dsyrk = declare_external("scipy.linalg.cython_blas:dsyrk")
_NOT_TRANSPOSED, _TRANSPOSED, _UPPER = (ord(letter) * 0x01010101 for letter in "NTU")  # in either byte order


def gather_scaled_columns(
    tile: Floats, matrix: int, row_stride: int, column_stride: int, item_size: int,
    columns: Ints, column_count: int, scales: Floats, row_count: int,
) -> None:  # fmt: skip
    """tile = diag(scales) matrix[:, columns], in the row-major or column-major order of `matrix`."""
    doubles, singles = (
        view(matrix, row_stride, column_stride),
        view_float32(matrix, row_stride, column_stride),
    )
    if abs(column_stride) < abs(row_stride):
        for i in range(row_count):
            scale = scales[i]
            for j in range(column_count):
                entry = doubles[i, columns[j]] if item_size == 8 else singles[i, columns[j]]
                tile[i * column_count + j] = scale * entry
    else:
        for j in range(column_count):
            column = columns[j]
            for i in range(row_count):
                entry = doubles[i, column] if item_size == 8 else singles[i, column]
                tile[j * row_count + i] = scales[i] * entry


def add_gram_lower_triangle(
    gram: Floats, tile: Floats, is_row_major: int, row_count: int, column_count: int, first_row: int
) -> None:
    """Add the lower triangle of tileᵀ·tile, from `first_row` on, to `gram`. BLAS sees an upper triangle."""
    new_columns = address(tile) + 8 * first_row * (1 if is_row_major else row_count)
    left_operation = pass_by_reference(_NOT_TRANSPOSED if is_row_major else _TRANSPOSED)
    right_operation = pass_by_reference(_TRANSPOSED if is_row_major else _NOT_TRANSPOSED)
    tile_stride = pass_by_reference(column_count if is_row_major else row_count)
    gram_stride, new_count = pass_by_reference(column_count), pass_by_reference(column_count - first_row)
    inner_size, one = pass_by_reference(row_count), pass_by_reference(1.0)
    _dgemm(
        left_operation, right_operation, pass_by_reference(first_row), new_count, inner_size,
        one, address(tile), tile_stride, new_columns, tile_stride, one, address(gram), gram_stride,
    )  # fmt: skip
    _dsyrk(
        pass_by_reference(_UPPER), left_operation, new_count, inner_size,
        one, new_columns, tile_stride, one, address(gram) + 8 * first_row, gram_stride,
    )  # fmt: skip
