"""The structure of a kernel's residuals, and the same problem on a subset of its rows."""

import functools
import math

import numpy as np
import sympy as sp

from symdescent.analysis.least_squares import (
    RowStructure,
    SumOfSquares,
    find_sum_of_squares,
    match_one_residual_per_data_row,
)
from symdescent.data.large import is_dask_collection
from symdescent.ir.index_form import IndexForm, make_scalar
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.problem import Problem

# A search evaluates thousands of points, so it uses a sample of the rows.
SEARCH_ROW_COUNT = 1024
_SEARCH_ROWS_PER_PARAMETER = 16


def get_sum_of_squares(kernel: Kernel) -> SumOfSquares:
    squares = find_sum_of_squares(kernel.form)
    assert squares is not None
    return squares


def get_row_structure(kernel: Kernel) -> RowStructure:
    structure = match_one_residual_per_data_row(kernel.form)
    assert structure is not None
    return structure


def is_row_separable(kernel: Kernel) -> bool:
    structure = match_one_residual_per_data_row(kernel.form)
    return structure is not None and structure.is_separable


def has_only_numpy_data(kernel: Kernel) -> bool:
    return all(isinstance(value, np.ndarray) for value in kernel.values.values())


def select_kernel_rows(kernel: Kernel, rows: slice | np.ndarray) -> Kernel:
    """The same cost on the given rows, which are loaded into memory."""
    values = dict(kernel.values)
    for name in get_row_structure(kernel).column_names:
        column = values[name][rows]
        values[name] = column.compute() if is_dask_collection(column) else column
    return Kernel(kernel.form, values, kernel.parameter_shapes)


def subsample_problem_rows(problem: Problem, max_row_count: int) -> Problem:
    """The problem on a random sample of its rows, or `problem` itself if it is small or not row-separable."""
    kernel = problem.kernel
    if not is_row_separable(kernel):
        return problem
    row_count = count_residuals(kernel)
    if row_count <= max_row_count and not kernel.is_distributed:
        return problem
    sample = select_kernel_rows(kernel, draw_stratified_rows(row_count, min(row_count, max_row_count)))
    return Problem(sample, problem.initial_values, (problem.lower, problem.upper), problem.seed)


def subsample_rows_for_search(problem: Problem) -> Problem:
    return subsample_problem_rows(problem, max(SEARCH_ROW_COUNT, _SEARCH_ROWS_PER_PARAMETER * problem.size))


@functools.lru_cache(maxsize=8)
def draw_stratified_rows(row_count: int, sample_count: int) -> np.ndarray:
    """One row from each of `sample_count` equal strata. A constant stride could alias with periodic data."""
    edges = np.linspace(0, row_count, sample_count + 1).astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def count_residuals(kernel: Kernel) -> int:
    return _count_form_residuals(kernel.form, tuple(kernel.sizes.values()))


@functools.lru_cache(maxsize=1024)
def _count_form_residuals(form: IndexForm, sizes: tuple[int, ...]) -> int:
    squares = find_sum_of_squares(form)
    assert squares is not None
    size_values = dict(zip(map(make_scalar, form.sizes), map(sp.Integer, sizes), strict=True))
    return sum(
        math.prod(max(int(loop.length.xreplace(size_values)), 0) for loop in block.loops)
        for block in squares.residuals
    )
