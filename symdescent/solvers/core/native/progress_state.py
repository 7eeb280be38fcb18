"""The progress of a run, which Python and native code share. This module does not import Numba."""

import ctypes

from symdescent.solvers.core.native.record import FloatPointer, define_record

# The codes of `Status`. A method that sets CONVERGED only requests an optimality check.
(
    RUNNING, CONVERGED, FINISHED, STOPPED, MAX_ITER, STALLED, DIVERGED, OSCILLATING,
    SADDLE, UNBOUNDED, LEFT_DOMAIN, INTERRUPTED,
) = range(12)  # fmt: skip

# Stopping rules. STOP_DEFAULT is the method's own rule, and STOP_NEVER is tol=0.
STOP_DEFAULT, STOP_NEVER, STOP_ON_GRADIENT, STOP_ON_COST, STOP_ON_STEP = range(5)

ROW_HEADER_SIZE = 3  # a history row is [iteration, cost, gradient norm, *x]


@define_record
class ProgressState(ctypes.Structure):
    status: int
    iteration: int  # of the last iterate recorded; -1 before the initial point
    chunk_end: int  # the iteration at which native code returns to Python
    cost: float  # at the last iterate
    best_cost: float
    initial_cost: float
    parameter_count: int
    stopping_rule: int
    tolerance: float  # of the stopping rule
    last_x: FloatPointer
    previous_x: FloatPointer
    best_x: FloatPointer
    history: FloatPointer
    history_capacity: int  # an even number of rows
    history_interval: int  # one iterate in this many is stored
    history_countdown: int  # iterates to skip before the next is stored
    history_row_count: int
