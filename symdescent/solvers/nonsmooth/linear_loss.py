"""A loss on a linear predictor z = Xw, whose Hessian on a working set needs only those columns of X."""

import numpy as np
import sympy as sp
lazy from scipy.sparse import sparray

from symdescent import threads
from symdescent.analysis.linear_predictor import LinearPredictor
from symdescent.autodiff import kernel_programs
from symdescent.autodiff.minibatches import compute_prefetch_padding_row_count
from symdescent.backends.cpu import loader
from symdescent.compiler.inputs import get_data_address
from symdescent.ir.index_form import get_reference_name, get_subscripts, make_scalar
from symdescent.runtime.kernel import Kernel

_INDEXED_PRODUCT_PATH = "symdescent.backends.cpu.native.batch_products:multiply_indexed_columns"
_PRODUCT_PATH = "symdescent.backends.cpu.native.matrix_products:multiply_matrix_vector"
_GATHER_PATH = "symdescent.solvers.nonsmooth.native.columns:gather_scaled_columns"
_GRAM_PATH = "symdescent.solvers.nonsmooth.native.columns:add_gram_lower_triangle"

_TILE_ROW_COUNT = 256  # rows that are gathered at a time
_MIN_BLOCK_FLOP_COUNT = 2**21  # exceeds the cost of dispatching to a thread
_MAX_BLOCK_COUNT = 32
_MAX_PARTIAL_SUM_COUNT = 2**23  # values in the Gram matrices of all blocks: 64 MiB
_GATHER_FLOPS_PER_ENTRY = 64  # a strided read, in multiplications
# A dense Hessian is worthwhile only while it is not much larger than the data.
_MAX_DENSE_WORKING_SET_SIZE, _MAX_SPARSE_WORKING_SET_SIZE = 4096, 1024


class LinearPredictorLoss:
    def __init__(self, kernel: Kernel, predictor: LinearPredictor, is_quadratic: bool) -> None:
        self._kernel = kernel
        self._is_quadratic = is_quadratic
        self._matrix = matrix = kernel.values[predictor.matrix_name]
        self._curvature_evaluator = kernel.create_evaluator(
            kernel_programs.build_expression_values_program, predictor.second_derivatives
        )
        self._separable_kernel = predictor.separable_form and kernel.create_kernel_for_form(
            predictor.separable_form
        )
        self._cached_curvatures: tuple[np.ndarray, np.ndarray] | None = None
        first_column, column_count = map(self._evaluate_size_expression, predictor.column_range)
        first_weight = self._compute_flat_index(predictor.first_coefficient)
        self._column_slice = slice(first_column, first_column + column_count)
        self._weight_slice = slice(first_weight, first_weight + column_count)
        self._column_by_parameter = np.full(kernel.size, -1)
        self._column_by_parameter[self._weight_slice] = np.arange(first_column, first_column + column_count)
        self._scalar_indices = np.fromiter(
            map(self._compute_flat_index, predictor.scalar_parameters), np.intp
        )
        self._is_dense = isinstance(matrix, np.ndarray)
        self.max_working_set_size = (
            _MAX_DENSE_WORKING_SET_SIZE if self._is_dense else _MAX_SPARSE_WORKING_SET_SIZE
        )
        is_column_major = self._is_dense and matrix.strides[0] == matrix.itemsize == 8
        self._outer_kernel = (
            kernel.create_kernel_for_form(predictor.outer_loss_form) if is_column_major else None
        )

    @staticmethod
    def is_float_ndarray_or_sparse(matrix: object) -> bool:
        """Whether columns can be read from `matrix` without converting it."""
        if isinstance(matrix, np.ndarray):
            return matrix.dtype in (np.float64, np.float32)
        return hasattr(matrix, "tocsr")

    def compute_value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """For a column-major X, computing z reads only the columns in the support."""
        if self._outer_kernel is None:
            return self._kernel.value_and_gradient(x)
        matrix = self._matrix[:, self._column_slice]
        predictions = _multiply_skipping_zero_entries(matrix, x[self._weight_slice])
        fun, gradient = self._outer_kernel.value_and_gradient(np.concatenate([x, predictions]))
        _add_transpose_product(gradient[self._weight_slice], matrix, gradient[len(x) :])
        return fun, gradient[: len(x)]

    def compute_hessian_rows(self, x: np.ndarray, indices: np.ndarray, first_row: int) -> np.ndarray:
        """Rows of XᵀDX, bordered by the scalar parameters. They are NaN if some row's loss is concave."""
        if self._cached_curvatures is None or not self._is_quadratic:
            ones = np.ones(len(x))
            separable_diagonal = self._separable_kernel.hvp(x, ones) if self._separable_kernel else 0 * ones
            self._cached_curvatures = self._curvature_evaluator(x), separable_diagonal
        curvatures, separable_diagonal = self._cached_curvatures
        row_count, scalar_count = self._matrix.shape[0], len(self._scalar_indices)
        scalar_offset = row_count * (scalar_count + 1)
        row_curvatures = curvatures[:scalar_offset].reshape(-1, row_count)
        scalar_hessian = curvatures[scalar_offset:].reshape(scalar_count, scalar_count)
        columns = self._column_by_parameter[indices]
        compute_gram = _compute_dense_weighted_gram if self._is_dense else _compute_sparse_weighted_gram
        hessian, borders = compute_gram(self._matrix, np.maximum(columns, 0), row_curvatures, first_row)
        has_no_column, is_scalar = columns < 0, self._scalar_indices[:, None] == indices
        hessian[:, has_no_column] = hessian[has_no_column[first_row:]] = borders[:, has_no_column] = 0
        borders += scalar_hessian @ is_scalar / 2  # each border is added as a row and as a column
        for border, (positions,) in zip(borders, map(np.nonzero, is_scalar), strict=True):
            hessian[:, positions] += border[first_row:, None]
            hessian[positions[positions >= first_row] - first_row] += border
        hessian[:, first_row:].flat[:: len(hessian) + 1] += separable_diagonal[indices[first_row:]]
        return hessian

    def _evaluate_size_expression(self, expr: sp.Expr) -> int:
        return int(expr.xreplace({make_scalar(name): size for name, size in self._kernel.sizes.items()}))

    def _compute_flat_index(self, reference: sp.Expr) -> int:
        """The index in x of a parameter entry with constant subscripts."""
        name = get_reference_name(reference)
        axes = self._kernel.form.arrays[name].axes
        subscripts = [
            self._evaluate_size_expression(subscript) - self._evaluate_size_expression(first_index)
            for subscript, (first_index, _) in zip(get_subscripts(reference), axes, strict=True)
        ]
        return self._kernel.layout.compute_flat_index(name, subscripts)


def _multiply_skipping_zero_entries(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return `matrix @ vector` for a column-major matrix. Columns with a zero coefficient are not read."""
    multiply = loader.load_native_function(_INDEXED_PRODUCT_PATH).call
    product, support = np.empty(len(matrix)), vector.nonzero()[0]
    coefficients, column_stride = vector[support], matrix.strides[1] // 8
    padded_support = np.zeros(len(support) + compute_prefetch_padding_row_count(len(support)), np.int64)
    padded_support[: len(support)] = support
    block_count = 8 * len(matrix) * len(support) // _MIN_BLOCK_FLOP_COUNT
    blocks = _split_into_blocks(len(matrix), min(block_count, len(matrix) // (2 * _TILE_ROW_COUNT)))

    def multiply_block(block_index: int, worker_index: int) -> None:
        target, source = product[blocks[block_index]], matrix[blocks[block_index]]
        multiply(
            get_data_address(target), get_data_address(source), column_stride,
            get_data_address(padded_support), get_data_address(coefficients), len(target), len(support), 0, 1,
        )  # fmt: skip

    threads.run_in_parallel(multiply_block, len(blocks))
    return product


def _add_transpose_product(sums: np.ndarray, matrix: np.ndarray, vector: np.ndarray) -> None:
    """`sums += matrix.T @ vector`, for a column-major matrix."""
    multiply = loader.load_native_function(_PRODUCT_PATH).call
    column_stride = matrix.strides[1] // 8
    blocks = _split_into_blocks(len(sums), matrix.size // _MIN_BLOCK_FLOP_COUNT * 4)

    def add_block(block_index: int, worker_index: int) -> None:
        target, source = sums[blocks[block_index]], matrix[:, blocks[block_index]]
        multiply(
            get_data_address(target), 1, get_data_address(source), column_stride, 1,
            get_data_address(vector), 1, len(target), len(vector), 1, 0,
        )  # fmt: skip

    threads.run_in_parallel(add_block, len(blocks))


def _compute_dense_weighted_gram(
    matrix: np.ndarray, columns: np.ndarray, weights: np.ndarray, first_row: int
) -> tuple[np.ndarray, np.ndarray]:
    """With A = matrix[:, columns], return Aᵀ diag(weights[0]) A from `first_row` on, and weights[1:] A."""
    gather, add_gram = (loader.load_native_function(path).call for path in (_GATHER_PATH, _GRAM_PATH))
    size, new_count = len(columns), len(columns) - first_row
    row_stride, column_stride = (stride // matrix.itemsize for stride in matrix.strides)
    is_row_major = abs(column_stride) < abs(row_stride)
    scales = np.sqrt(weights[0])
    border_weights = np.divide(weights[1:], scales, out=np.zeros_like(weights[1:]), where=scales > 0)
    # Each block has its own partial sums, which must remain a small part of its work.
    block_count = min(
        len(matrix) * size * (new_count + _GATHER_FLOPS_PER_ENTRY) // (4 * _MIN_BLOCK_FLOP_COUNT),
        len(matrix) // (3 * _TILE_ROW_COUNT),
        max(2, _MAX_PARTIAL_SUM_COUNT // size**2),
    )
    blocks = _split_into_blocks(len(matrix), block_count)
    partial_sums = np.empty((len(blocks), new_count + len(border_weights), size))

    def add_block(block_index: int, worker_index: int) -> None:
        block, sums, tile = blocks[block_index], partial_sums[block_index], np.empty(_TILE_ROW_COUNT * size)
        sums[:] = 0.0  # np.zeros would be read before it is written, so each page would fault twice
        for start in range(block.start, block.stop, _TILE_ROW_COUNT):
            row_count = min(_TILE_ROW_COUNT, block.stop - start)
            gather(
                get_data_address(tile), get_data_address(matrix[start:]), row_stride, column_stride,
                matrix.itemsize, get_data_address(columns), size, get_data_address(scales[start:]), row_count,
            )  # fmt: skip
            add_gram(get_data_address(sums), get_data_address(tile), is_row_major, row_count, size, first_row)
            if len(border_weights):
                rows = tile[: row_count * size].reshape((row_count, size), order="C" if is_row_major else "F")
                sums[new_count:] += border_weights[:, start : start + row_count] @ rows

    threads.run_in_parallel(add_block, len(blocks))
    total = partial_sums[0]
    for sums in partial_sums[1:]:
        total += sums
    return total[:new_count], total[new_count:]


def _compute_sparse_weighted_gram(
    matrix: sparray, columns: np.ndarray, weights: np.ndarray, first_row: int
) -> tuple[np.ndarray, np.ndarray]:
    submatrix = matrix[:, columns]
    gram = submatrix[:, first_row:].multiply(weights[0][:, None]).T @ submatrix
    return gram.toarray(), weights[1:] @ submatrix


def _split_into_blocks(length: int, max_block_count: int) -> list[slice]:
    """The count is a power of two. It never depends on the thread count, so results are reproducible."""
    count = 1 << (max(1, min(max_block_count, _MAX_BLOCK_COUNT)).bit_length() - 1)
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]
