"""The matrix products that kernels call on each tile. Strides are in elements, and are arbitrary."""

from symdescent.backends.cpu.native.memory import (
    CACHE_LINE_BYTES,
    PREFETCH_DISTANCE_BYTES,
    LaneRange,
    View,
    address,
    declare_external,
    lanes,
    mask_lanes,
    pass_by_reference,
    prefetch,
    view,
)
from symdescent.backends.cpu.native.numba_compiler import always_inlined
from symdescent.backends.cpu.native.simd import Vector, broadcast, multiply_add, reduce_add, reduce_add_each
from symdescent.compiler.frame import LANES

_dgemm = declare_external("scipy.linalg.cython_blas:dgemm")
_multiply_matrix_vector = declare_external(
    "symdescent.backends.cpu.native.matrix_products:multiply_matrix_vector"
)
_multiply_matrices = declare_external("symdescent.backends.cpu.native.matrix_products:multiply_matrices")
# Panels of a symmetric product: short ones skip more of the lower triangle, tall ones suit BLAS.
_PANEL_HEIGHT, _ROWS_PER_PANEL = 24, 128
# BLAS flags, repeated in each byte so that they are valid in either byte order.
_NOT_TRANSPOSED, _TRANSPOSED = (ord(flag) * 0x01010101 for flag in "NT")
_BLAS_INTEGER_LIMIT = 2**31

type EightIndices = tuple[int, ...]
type EightValues = tuple[float, ...]
type EightVectors = tuple[Vector, ...]


def multiply_matrix_vector(
    y: int, y_stride: int,
    a: int, row_stride: int, column_stride: int,
    x: int, x_stride: int,
    row_count: int, column_count: int, accumulate: int, is_paired: int,
) -> None:  # fmt: skip
    """y = A x, or y += A x if `accumulate`.

    Hardware prefetchers cannot follow eight interleaved rows, so later rows are prefetched explicitly.
    `is_paired` means that the same tile is also multiplied by its transpose: each of the two products
    then prefetches half of the next tile.
    """
    if not accumulate:
        fill_with_zeros(view(y, y_stride), row_count)
    if column_stride == 1 and x_stride == 1 and column_count > 1:
        _add_row_dot_products(
            view(y, y_stride), a, row_stride, view(x, 1), row_count, column_count, is_paired
        )
    elif row_stride == 1 and y_stride == 1:
        _add_scaled_columns(
            view(y, 1), a, column_stride, view(x, x_stride), row_count, column_count, is_paired
        )
    else:
        for row in range(row_count):
            terms = broadcast(0.0)
            for first in range(0, column_count, LANES):
                j = lanes(first, column_count)
                terms += mask_lanes(j, view(a, row_stride, column_stride)[row, j] * view(x, x_stride)[j], 0.0)
            view(y, y_stride)[row] += reduce_add(terms)


@always_inlined
def _add_row_dot_products(
    y: View, a: int, row_stride: int, x: View, row_count: int, column_count: int, is_paired: int
) -> None:
    """Eight rows at a time share each load of x. A contiguous load gives 0 in its inactive lanes."""
    A = view(a, row_stride, 1)
    prefetch_address = a + (
        8 * row_count * row_stride if is_paired else PREFETCH_DISTANCE_BYTES + 64 * row_stride
    )
    stride = (
        32 * row_stride // max((column_count + LANES - 1) // LANES, 1)
        if 0 < row_stride <= 2 * column_count
        else 0
    )
    unrolled_count = row_count - row_count % LANES
    for i in range(0, unrolled_count, LANES):
        sums = make_eight_accumulators()
        for first in range(0, column_count, LANES):
            j = lanes(first, column_count)
            prefetch_address = (
                _prefetch_and_advance(prefetch_address, stride)
                if is_paired
                else _prefetch_and_advance(_prefetch_and_advance(prefetch_address, stride), stride)
            )
            sums = accumulate_eight_dot_products(A, _make_eight_indices(i), j, x[j], sums)
        y[lanes(i, i + LANES)] += reduce_add_each(*sums)
    for i in range(unrolled_count, row_count):
        row_sum = broadcast(0.0)
        for first in range(0, column_count, LANES):
            j = lanes(first, column_count)
            row_sum = multiply_add(A[i, j], x[j], row_sum)
        y[i] += reduce_add(row_sum)


@always_inlined
def _add_scaled_columns(
    y: View, a: int, column_stride: int, x: View, row_count: int, column_count: int, is_paired: int
) -> None:
    """Eight columns at a time share each load and store of y."""
    A = view(a, 1, column_stride)
    prefetch_address, stride = (
        a + 12 * column_count * column_stride,
        32 * column_stride // max((row_count + LANES - 1) // LANES, 1),
    )
    unrolled_count = column_count - column_count % 8
    for j in range(0, unrolled_count, 8):
        weights = load_eight_values(x, j)
        for first in range(0, row_count, LANES):
            i = lanes(first, row_count)
            if column_stride > 2 * row_count:  # a tile of a column-major matrix, whose next tile is below it
                for column in range(j, j + 8):
                    prefetch(address(A, (first + row_count, column)))
            elif is_paired:
                prefetch_address = _prefetch_and_advance(prefetch_address, stride)
            y[i] += sum_eight_scaled_columns(A, i, _make_eight_indices(j), weights)
    for j in range(unrolled_count, column_count):
        for first in range(0, row_count, LANES):
            i = lanes(first, row_count)
            y[i] = multiply_add(A[i, j], x[j], y[i])


@always_inlined
def fill_with_zeros(y: View, length: int) -> None:
    for first in range(0, length, LANES):
        y[lanes(first, length)] = 0.0


@always_inlined
def load_eight_values(v: View, i: int) -> tuple:
    return v[i], v[i + 1], v[i + 2], v[i + 3], v[i + 4], v[i + 5], v[i + 6], v[i + 7]


@always_inlined
def _make_eight_indices(i: int) -> EightIndices:
    return i, i + 1, i + 2, i + 3, i + 4, i + 5, i + 6, i + 7


@always_inlined
def make_eight_accumulators() -> EightVectors:
    zero = broadcast(0.0)
    return zero, zero, zero, zero, zero, zero, zero, zero


@always_inlined
def accumulate_eight_dot_products(
    A: View, rows: EightIndices, j: LaneRange, factor: Vector, sums: EightVectors
) -> EightVectors:
    return (
        multiply_add(A[rows[0], j], factor, sums[0]), multiply_add(A[rows[1], j], factor, sums[1]),
        multiply_add(A[rows[2], j], factor, sums[2]), multiply_add(A[rows[3], j], factor, sums[3]),
        multiply_add(A[rows[4], j], factor, sums[4]), multiply_add(A[rows[5], j], factor, sums[5]),
        multiply_add(A[rows[6], j], factor, sums[6]), multiply_add(A[rows[7], j], factor, sums[7]),
    )  # fmt: skip


@always_inlined
def sum_eight_scaled_columns(
    A: View, i: LaneRange, column_indices: EightIndices, weights: EightValues
) -> Vector:
    low, high = A[i, column_indices[0]] * weights[0], A[i, column_indices[4]] * weights[4]
    for k in range(1, 4):
        low = multiply_add(A[i, column_indices[k]], weights[k], low)
        high = multiply_add(A[i, column_indices[4 + k]], weights[4 + k], high)
    return low + high


@always_inlined
def _prefetch_and_advance(prefetch_address: int, stride: int) -> int:
    """Prefetch four cache lines, and return the next prefetch address."""
    for line in range(4):
        prefetch(prefetch_address + CACHE_LINE_BYTES * line)
    return prefetch_address + stride


def multiply_matrices(
    c: int, c_row_stride: int, c_column_stride: int,
    a: int, a_row_stride: int, a_column_stride: int,
    b: int, b_row_stride: int, b_column_stride: int,
    row_count: int, column_count: int, depth: int, accumulate: int,
) -> None:  # fmt: skip
    """C = A B, or C += A B if `accumulate`. Calls BLAS where the strides allow."""
    if c_row_stride != 1:  # BLAS writes columns, so compute the transpose
        a, b = b, a
        a_row_stride, b_column_stride = b_column_stride, a_row_stride
        a_column_stride, b_row_stride = b_row_stride, a_column_stride
        c_row_stride, c_column_stride = c_column_stride, c_row_stride
        row_count, column_count = column_count, row_count
    a_flag, lda = _get_blas_layout(a_row_stride, a_column_stride, row_count, depth)
    b_flag, ldb = _get_blas_layout(b_row_stride, b_column_stride, depth, column_count)
    c_flag, ldc = _get_blas_layout(c_row_stride, c_column_stride, row_count, column_count)
    if a_flag and b_flag and c_flag == _NOT_TRANSPOSED and min(row_count, column_count) > 0:
        _dgemm(
            pass_by_reference(a_flag), pass_by_reference(b_flag),
            pass_by_reference(row_count), pass_by_reference(column_count), pass_by_reference(max(depth, 0)),
            pass_by_reference(1.0), a, pass_by_reference(lda), b, pass_by_reference(ldb),
            pass_by_reference(1.0 if accumulate else 0.0), c, pass_by_reference(ldc),
        )  # fmt: skip
    else:
        for j in range(column_count):
            target, factor = c + 8 * j * c_column_stride, b + 8 * j * b_column_stride
            _multiply_matrix_vector(
                target,
                c_row_stride,
                a,
                a_row_stride,
                a_column_stride,
                factor,
                b_row_stride,
                row_count,
                depth,
                accumulate,
                0,
            )


def multiply_to_symmetric(
    c: int, c_row_stride: int, c_column_stride: int,
    a: int, a_row_stride: int, a_column_stride: int,
    b: int, b_row_stride: int, b_column_stride: int,
    row_count: int, column_count: int, depth: int, accumulate: int,
) -> None:  # fmt: skip
    """Like `multiply_matrices`, for a symmetric C: one triangle is formed, in panels, and then mirrored."""
    height = _PANEL_HEIGHT * (1 + row_count // _ROWS_PER_PANEL)
    for top in range(0, row_count, max(height, 1)):
        count = min(height, row_count - top)
        _multiply_matrices(
            c + 8 * top * (c_row_stride + c_column_stride), c_row_stride, c_column_stride,
            a + 8 * top * a_row_stride, a_row_stride, a_column_stride,
            b + 8 * top * b_column_stride, b_row_stride, b_column_stride,
            count, column_count - top, depth, accumulate,
        )  # fmt: skip
        C = view(c, c_row_stride, c_column_stride)
        for i in range(top + count, row_count):
            for j in range(top, top + count):
                C[i, j] = C[j, i]


@always_inlined
def _get_blas_layout(
    row_stride: int, column_stride: int, row_count: int, column_count: int
) -> tuple[int, int]:
    """The BLAS transpose flag and leading dimension, or zeros if BLAS cannot read the strides."""
    if row_stride == 1 and max(row_count, 1) <= column_stride < _BLAS_INTEGER_LIMIT:
        return _NOT_TRANSPOSED, column_stride
    if column_stride == 1 and max(column_count, 1) <= row_stride < _BLAS_INTEGER_LIMIT:
        return _TRANSPOSED, row_stride
    return 0, 0
