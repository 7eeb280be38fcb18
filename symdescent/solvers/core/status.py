"""The outcomes of a run and of an optimality check."""

from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np


class Status(StrEnum):
    """Why a run ended. A member compares, prints and serialises as its lower-case name.

    The order of the members defines the codes in `native.progress_state`.
    """

    RUNNING = auto()
    CONVERGED = auto()
    FINISHED = auto()
    STOPPED = auto()
    MAX_ITER = auto()
    STALLED = auto()
    DIVERGED = auto()
    OSCILLATING = auto()
    SADDLE = auto()
    UNBOUNDED = auto()
    LEFT_DOMAIN = auto()
    INTERRUPTED = auto()

    def __repr__(self) -> str:
        return repr(self.value)


class OptimalityResult(NamedTuple):
    """The classification of one point."""

    status: Status  # CONVERGED, SADDLE or UNBOUNDED; STALLED for any other point that is not a minimum
    reason: str  # a complete sentence
    better_point: np.ndarray | None = None  # a point of lower cost, if the check evaluated one
    is_certified: bool = False  # whether a sufficient condition holds, far above rounding error
