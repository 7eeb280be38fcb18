"""The smooth part of a penalised cost: its gradient, and its Hessian on a working set of parameters."""

from collections.abc import Callable

import numpy as np

from symdescent.analysis.linear_predictor import find_linear_predictor
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.nonsmooth.linear_loss import LinearPredictorLoss

MAX_FULL_WORKING_SET_SIZE = 64  # up to this many parameters, a partial working set saves nothing
_MAX_FULL_HESSIAN_SIZE = 2048  # parameters: 32 MiB
_PANEL_ROW_COUNT = 64  # rows that are copied at a time, to stay in the CPU cache


class SmoothLoss:
    """The Hessian of a quadratic is cached, so each working set computes only the rows of its new members."""

    def __init__(self, kernel: Kernel, is_quadratic: bool) -> None:
        self._kernel = kernel
        self._is_quadratic = is_quadratic
        self._working_set = np.empty(0, np.intp)
        self._working_set_hessian = np.empty((0, 0))
        self._full_hessian: np.ndarray | None = None
        self.compute_value_and_gradient: Callable[[np.ndarray], tuple[float, np.ndarray]] = (
            kernel.value_and_gradient
        )
        self._compute_hessian_rows = self._slice_full_hessian
        self.max_working_set_size = kernel.size if kernel.size <= _MAX_FULL_HESSIAN_SIZE else 0
        if (
            kernel.size > MAX_FULL_WORKING_SET_SIZE
            and (predictor := find_linear_predictor(kernel.form))
            and LinearPredictorLoss.is_float_ndarray_or_sparse(kernel.values[predictor.matrix_name])
        ):
            linear_loss = LinearPredictorLoss(kernel, predictor, is_quadratic)
            self.compute_value_and_gradient = linear_loss.compute_value_and_gradient
            self._compute_hessian_rows = linear_loss.compute_hessian_rows
            self.max_working_set_size = linear_loss.max_working_set_size

    def compute_working_set_hessian(
        self, x: np.ndarray, indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `indices` with the uncached members moved to the end, and the Hessian in that order."""
        is_new = np.zeros(len(x), bool)
        is_new[indices] = True
        cached_rows = is_new[self._working_set].nonzero()[0] if self._is_quadratic else self._working_set[:0]
        cached_indices, cached_count = self._working_set[cached_rows], len(cached_rows)
        is_new[cached_indices] = False
        indices = np.concatenate([cached_indices, indices[is_new[indices]]])
        hessian = np.empty((len(indices), len(indices)))
        if cached_count < len(indices):
            hessian[cached_count:] = self._compute_hessian_rows(x, indices, cached_count)
        for first_row in range(0, cached_count, _PANEL_ROW_COUNT):
            cached_panel = self._working_set_hessian[cached_rows[first_row : first_row + _PANEL_ROW_COUNT]]
            hessian[first_row : first_row + len(cached_panel), :cached_count] = cached_panel.take(
                cached_rows, 1
            )
        for first_row in range(cached_count, len(indices), _PANEL_ROW_COUNT):  # mirror the lower triangle
            panel = slice(first_row, first_row + _PANEL_ROW_COUNT)
            hessian[:first_row, panel] = hessian[panel, :first_row].T
            diagonal_block = hessian[panel, panel]
            np.copyto(diagonal_block.T, diagonal_block, where=np.tri(len(diagonal_block), dtype=bool))
        self._working_set, self._working_set_hessian = indices, hessian
        return indices, hessian

    def _slice_full_hessian(self, x: np.ndarray, indices: np.ndarray, first_row: int) -> np.ndarray:
        """Return the Hessian on `indices`, from `first_row` on. Only its lower triangle is used."""
        if self._full_hessian is None or not self._is_quadratic:
            self._full_hessian = self._kernel.hessian(x)
        return self._full_hessian.take(indices[first_row:], axis=0).take(indices, axis=1)
