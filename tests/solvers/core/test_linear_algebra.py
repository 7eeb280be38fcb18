"""The compiled vector operations and factorisations agree with NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg

from symdescent.backends.cpu import loader
from symdescent.backends.cpu.imports import hash_import_closure

SIZES = [1, 2, 7, 8, 9, 23]  # on both sides of the SIMD width


def call_native(name, *arguments):
    function = loader.load_native_function(f"symdescent.solvers.core.native.{name}_entry_point")
    return function.call(
        *(value.ctypes.data if isinstance(value, np.ndarray) else value for value in arguments)
    )


def make_definite_matrix(rng, size):
    A = rng.normal(size=(size + 3, size))
    return A.T @ A


@pytest.mark.parametrize("size", [0, *SIZES])
def test_vector_operations_touch_only_count_entries(size):
    a, b, target = np.random.default_rng(size).normal(size=(3, size + 8))
    tail = target[size:].copy()
    assert call_native("vectors:dot", a, b, size) == pytest.approx(a[:size] @ b[:size])
    call_native("vectors:add_scaled_vector", target, a, -2.5, b, size)
    assert np.array_equal(target, [*(a - 2.5 * b)[:size], *tail])
    call_native("vectors:copy_vector", target, b, size)
    assert np.array_equal(target, [*b[:size], *tail])


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_norm_neither_overflows_nor_underflows(scale):
    norm = call_native("vectors:compute_norm", scale * np.array([3.0, -4.0, 12.0]), 3)
    assert norm == pytest.approx(13 * scale, abs=0)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("size", SIZES)
def test_cholesky_and_triangular_solves_match_lapack(size, padding):
    rng = np.random.default_rng(size)
    matrix, stride = make_definite_matrix(rng, size), size + padding
    factor, expected = np.pad(matrix, (0, padding)), np.linalg.cholesky(matrix)
    min_pivot = call_native("cholesky:factorize_cholesky", factor, size, stride, 0.0)
    assert np.tril(factor[:size, :size]) == pytest.approx(expected)
    assert min_pivot == pytest.approx(expected.diagonal().min() ** 2)
    for name, transpose in ("solve_lower", "N"), ("solve_upper", "T"):
        vector = rng.normal(size=size)
        solution = scipy.linalg.solve_triangular(expected, vector, transpose, lower=True)
        call_native(f"cholesky:{name}", factor, size, stride, vector)
        assert vector == pytest.approx(solution)


@pytest.mark.parametrize("entry", [2.0, 1.0, np.nan])
def test_cholesky_reports_matrix_that_is_not_definite(entry):
    assert call_native("cholesky:factorize_cholesky", np.array([[1, entry], [entry, 1]]), 2, 2, 0.0) == 0


def test_dependent_column_solves_to_zero():
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(20, 4)), rng.normal(size=20)
    A[:, 2] = A[:, 0] - 3 * A[:, 1]
    factor, solution = A.T @ A, A.T @ b
    assert call_native("cholesky:factorize_cholesky", factor, 4, 4, 1e-12) == 0
    call_native("cholesky:solve_lower", factor, 4, 4, solution)
    call_native("cholesky:solve_upper", factor, 4, 4, solution)
    assert solution == pytest.approx(np.insert(np.linalg.lstsq(A[:, [0, 1, 3]], b)[0], 2, 0))


@pytest.mark.parametrize("size", SIZES)
def test_scaled_cholesky_solves_damped_system_on_included_entries(size):
    rng = np.random.default_rng(size)
    matrix, vector = make_definite_matrix(rng, size), rng.normal(size=size)
    is_included = np.arange(size) % 3 != 1
    scale = is_included * rng.uniform(0.1, 10, size)
    damped = matrix[np.ix_(is_included, is_included)] + np.diag(0.3 / scale[is_included] ** 2)
    matrix[~is_included] = np.nan
    factor, solution = np.empty((size, size)), np.empty(size)
    assert call_native("cholesky:factorize_scaled_cholesky", factor, matrix, scale, 0.3, size) > 0
    call_native("cholesky:solve_scaled_lower", solution, factor, scale, vector, size)
    call_native("cholesky:solve_scaled_upper", solution, factor, scale, size)
    assert solution[is_included] == pytest.approx(np.linalg.solve(damped, vector[is_included]))
    assert not solution[~is_included].any()


@pytest.mark.parametrize("size", SIZES[1:])
def test_elimination_pivots_on_zero_diagonal(size):
    rng = np.random.default_rng(size)
    matrix, right_side = rng.normal(size=(size, size)) * (1 - np.eye(size)), rng.normal(size=size)
    solution = np.empty(size)
    call_native("lu:solve_linear_system", solution, matrix.copy("F"), right_side.copy(), size)
    assert solution == pytest.approx(np.linalg.solve(matrix, right_side))


QR_SOURCE = """
from symdescent.backends.cpu.native.numba_compiler import Floats
from symdescent.solvers.core.native.qr import compute_gradient_from_factor, update_qr_factor

def add_rows(factor: Floats, size: int, columns: int, right_side: int, count: int, gradient: Floats) -> None:
    update_qr_factor(factor, size, columns, count, right_side, count, 0.0)
    compute_gradient_from_factor(factor, size, gradient)
"""


@pytest.fixture(scope="module")
def add_rows_to_factor():
    digest = hash_import_closure("symdescent.solvers.core.native.qr")  # part of the cache key
    function = loader.load_generated_function(f"{QR_SOURCE}# {digest}", "add_rows")
    yield function.call


@pytest.mark.parametrize("size", SIZES)
def test_blockwise_qr_matches_lapack(size, add_rows_to_factor):
    rows = np.random.default_rng(size).normal(size=(50, size + 1))
    factor, gradient = np.zeros((size + 1, size + 1), order="F"), np.empty(size)
    for block in np.split(rows, [1, 17]):
        block = block.copy("F")
        add_rows_to_factor(
            factor.ctypes.data,
            size,
            block.ctypes.data,
            block[:, -1].ctypes.data,
            len(block),
            gradient.ctypes.data,
        )
    expected = np.linalg.qr(rows, "r")
    assert factor == pytest.approx(expected * np.sign(expected.diagonal())[:, None], abs=1e-11)
    assert gradient == pytest.approx(rows[:, :-1].T @ rows[:, -1])


def test_preconditioned_conjugate_gradient_iterates_match_scipy():
    rng = np.random.default_rng(0)
    matrix, residual, scale = make_definite_matrix(rng, 9), rng.normal(size=9), rng.uniform(0.5, 2, 9)
    expected_iterates = []
    scipy.sparse.linalg.cg(
        matrix,
        residual,
        M=np.diag(scale**2),
        maxiter=5,
        callback=lambda x: expected_iterates.append(x.copy()),
    )
    assert len(expected_iterates) == 5
    solution, direction = np.zeros(9), scale**2 * residual
    squared_residual = residual @ direction
    for expected in expected_iterates:
        product = matrix @ direction
        vectors = solution, residual, direction, product, scale
        squared_residual = call_native(
            "conjugate_gradient:take_cg_step", *vectors, 9, squared_residual, direction @ product
        )
        assert solution == pytest.approx(expected)
