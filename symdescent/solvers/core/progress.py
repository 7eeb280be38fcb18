"""The Python view of a run's progress, and its history of iterates."""

import ctypes
import math
from typing import NamedTuple

import numpy as np
lazy import pandas

from symdescent.backends.cpu import loader
from symdescent.ir.parameter_layout import ParameterLayout
from symdescent.runtime.evaluator import get_data_address
from symdescent.solvers.core.native import progress_state as codes
from symdescent.solvers.core.native.progress_state import ROW_HEADER_SIZE, ProgressState
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.status import Status

_MIN_HISTORY_ROW_COUNT, _MAX_HISTORY_ROW_COUNT = 8, 2048
_MAX_HISTORY_VALUE_COUNT = 2**22  # 32 MiB
_STATUSES = tuple(Status)
_STOPPING_RULE_CODES = {
    None: codes.STOP_DEFAULT,
    "gradient": codes.STOP_ON_GRADIENT,
    "cost": codes.STOP_ON_COST,
    "step": codes.STOP_ON_STEP,
}


class History(NamedTuple):
    """The iterates of a run, from the initial point to the last. Long runs are subsampled."""

    k: np.ndarray  # the iteration numbers
    fun: np.ndarray  # the cost on all the data
    gradient_norm: np.ndarray
    x: np.ndarray
    shapes: dict[str, tuple[int, ...]]  # of the free parameters
    validation_fun: np.ndarray | None = None  # the cost on `validation_data`

    def to_frame(self) -> pandas.DataFrame:
        """A pandas table indexed by k: the costs, the gradient norm, and each entry of x."""
        validation = {} if self.validation_fun is None else {"validation_fun": self.validation_fun}
        columns = {"fun": self.fun, **validation, "gradient_norm": self.gradient_norm}
        return pandas.DataFrame(
            np.column_stack([*columns.values(), self.x]),
            pandas.Index(self.k, name="k"),
            [*columns, *ParameterLayout(self.shapes).format_labels()],
        )


def compute_history_capacity(parameter_count: int) -> int:
    """The even number of rows that a run stores."""
    affordable_count = _MAX_HISTORY_VALUE_COUNT // (ROW_HEADER_SIZE + parameter_count)
    return max(_MIN_HISTORY_ROW_COUNT, min(_MAX_HISTORY_ROW_COUNT, affordable_count)) & ~1


class Progress:
    """Owns a `ProgressState` and its arrays. Native code receives `address`."""

    def __init__(self, problem: Problem, options: SolverOptions) -> None:
        self._problem = problem
        size = self._size = problem.size
        width = ROW_HEADER_SIZE + size
        capacity = compute_history_capacity(size)
        self._memory = np.empty(3 * size + capacity * width)  # last_x, previous_x, best_x, history
        self._memory[: 3 * size] = math.nan
        base = get_data_address(self._memory)
        self._state = state = ProgressState()
        state.iteration = -1
        state.cost = math.nan
        state.best_cost = math.inf
        state.parameter_count = size
        state.stopping_rule = codes.STOP_NEVER if options.tol == 0 else _STOPPING_RULE_CODES[options.stop]
        state.tolerance = options.tol or 0.0
        state.last_x = base
        state.previous_x = base + 8 * size
        state.best_x = base + 16 * size
        state.history = base + 24 * size
        state.history_capacity = capacity
        state.history_interval = 1
        self.address = ctypes.addressof(state)

    @property
    def status(self) -> Status:
        return _STATUSES[self._state.status]

    @status.setter
    def status(self, status: str) -> None:
        self._state.status = _STATUSES.index(status)

    @property
    def nit(self) -> int:
        """The iteration number of the last iterate, or -1 before the initial point is recorded."""
        return self._state.iteration

    @property
    def chunk_end(self) -> int:
        """The iteration at which the current chunk ends."""
        return self._state.chunk_end

    @chunk_end.setter
    def chunk_end(self, iteration: int) -> None:
        self._state.chunk_end = int(iteration)

    @property
    def should_continue(self) -> bool:
        state = self._state
        return state.status == codes.RUNNING and state.iteration < state.chunk_end

    @property
    def fun(self) -> float:
        return self._state.cost

    @property
    def best_fun(self) -> float:
        return self._state.best_cost

    @property
    def last_x(self) -> np.ndarray:
        return self._memory[: self._size].copy()

    @property
    def previous_x(self) -> np.ndarray:
        """The iterate recorded before the last, or NaN."""
        return self._memory[self._size : 2 * self._size].copy()

    @property
    def best_x(self) -> np.ndarray:
        return self._memory[2 * self._size : 3 * self._size].copy()

    def record_iterate(self, iteration: int, x: np.ndarray, cost: float, gradient: np.ndarray) -> None:
        """See `native.progress.record_iterate`. The arrays are contiguous float64."""
        record = loader.load_native_function(
            "symdescent.solvers.core.native.progress:record_iterate_entry_point"
        )
        record.call(self.address, iteration, get_data_address(x), cost, get_data_address(gradient))

    def build_history(self) -> History:
        rows = self._memory[3 * self._size :].reshape(-1, ROW_HEADER_SIZE + self._size)
        rows = rows[: self._state.history_row_count]
        if rows[-1, 0] == self._state.iteration:
            rows = rows.copy()
        else:
            rows = np.vstack([rows, [self.nit, self.fun, math.nan, *self.last_x]])
        return History(rows[:, 0].astype(int), rows[:, 1], rows[:, 2], rows[:, 3:], self._problem.shapes)
