"""Products with the rows of a mini-batch, which are scattered in a row-major matrix.

`order` lists their indices, followed by those of later rows, which are prefetched. Two paired products
each prefetch half of them. Vectors are contiguous, and strides are in elements.
"""

from symdescent.backends.cpu.native.matrix_products import (
    EightIndices,
    EightValues,
    accumulate_eight_dot_products,
    fill_with_zeros,
    load_eight_values,
    make_eight_accumulators,
    sum_eight_scaled_columns,
)
from symdescent.backends.cpu.native.memory import View, address, lanes, prefetch, view
from symdescent.backends.cpu.native.numba_compiler import Ints, always_inlined
from symdescent.backends.cpu.native.simd import reduce_add_each
from symdescent.compiler.frame import LANES


def multiply_indexed_rows(
    y: int,
    a: int,
    row_stride: int,
    order: Ints,
    x: int,
    row_count: int,
    column_count: int,
    accumulate: int,
    is_paired: int,
) -> None:
    """y = A[order] x, or y += A[order] x if `accumulate`."""
    A, Y = view(a, row_stride, 1), view(y, 1)
    for first_row in range(0, row_count, LANES):
        indices = load_eight_values(order, first_row)
        next_indices = load_eight_values(order, first_row + max(row_count, LANES))
        sums = make_eight_accumulators()
        for first in range(0, column_count, LANES):
            j = lanes(first, column_count)
            _prefetch_row_entries_at_column(A, next_indices, first, True, not is_paired)
            sums = accumulate_eight_dot_products(A, indices, j, view(x, 1)[j], sums)
        _prefetch_row_entries_at_column(A, next_indices, column_count - 1, True, not is_paired)
        i = lanes(first_row, row_count)
        Y[i] = Y[i] + reduce_add_each(*sums) if accumulate else reduce_add_each(*sums)


def multiply_indexed_columns(
    y: int,
    a: int,
    column_stride: int,
    order: Ints,
    x: int,
    row_count: int,
    column_count: int,
    accumulate: int,
    is_paired: int,
) -> None:
    """y = A[:, order] x, for a column-major A."""
    A, X, Y = view(a, 1, column_stride), view(x, 1), view(y, 1)
    if not accumulate:
        fill_with_zeros(Y, row_count)
    for j in range(0, column_count, LANES):
        indices = load_eight_values(order, j)
        next_indices = load_eight_values(order, j + max(column_count, LANES))
        weights = _load_eight_zero_padded(X, j, column_count)
        for first in range(0, row_count, LANES):
            i = lanes(first, row_count)
            _prefetch_row_entries_at_column(
                view(a, column_stride, 1), next_indices, first, not is_paired, True
            )
            Y[i] += sum_eight_scaled_columns(A, i, indices, weights)
        _prefetch_row_entries_at_column(
            view(a, column_stride, 1), next_indices, row_count - 1, not is_paired, True
        )


@always_inlined
def _load_eight_zero_padded(v: View, i: int, stop: int) -> EightValues:
    """With 0 from `stop` on."""
    return (
        v[i], _load_or_zero(v, i + 1, stop), _load_or_zero(v, i + 2, stop), _load_or_zero(v, i + 3, stop),
        _load_or_zero(v, i + 4, stop), _load_or_zero(v, i + 5, stop), _load_or_zero(v, i + 6, stop),
        _load_or_zero(v, i + 7, stop),
    )  # fmt: skip


@always_inlined
def _load_or_zero(v: View, i: int, stop: int) -> float:
    return v[i] if i < stop else 0.0


@always_inlined
def _prefetch_row_entries_at_column(
    A: View, row_indices: EightIndices, column: int, first_half: bool, second_half: bool
) -> None:
    for k in range(4):
        if first_half:
            prefetch(address(A, (row_indices[k], column)))
        if second_half:
            prefetch(address(A, (row_indices[4 + k], column)))
