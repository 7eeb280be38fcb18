"""The state of the compiled Newton-Raphson loop. This module does not import Numba."""

import ctypes

from symdescent.solvers.core.native.progress_state import ProgressState
from symdescent.solvers.core.native.record import FloatPointer, define_record

# A step that reduces ‖F‖ by more than this ratio is followed by another, which may gain the last digits.
FAST_REDUCTION_RATIO = 1e-2
VANISHING_RATIO = 1e-14  # of an entry to its earlier size; below it, an exact 0 is tried


@define_record
class RootState(ctypes.Structure):
    progress: ProgressState
    evaluator: int
    start: FloatPointer
    lower: FloatPointer
    upper: FloatPointer
    trial_x: FloatPointer
    evaluation: FloatPointer  # at the last iterate: F, then the column-major Jacobian
    trial_evaluation: FloatPointer
    tolerance: float  # the relative error allowed in x
    reduction_ratio: float  # of ‖F‖, over the last step
