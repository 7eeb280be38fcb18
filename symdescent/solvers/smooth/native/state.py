"""The state of a line-search descent, shared by Python and native code. This module does not import Numba."""

import ctypes

from symdescent.solvers.core.native.progress_state import ProgressState
from symdescent.solvers.core.native.record import FloatPointer, define_record

# Python has moved x to a new point, or to the last recorded iterate; or x is already evaluated.
POINT_NEW, POINT_RECORDED, POINT_EVALUATED = range(3)

PAIR_HEADER_SIZE = 2  # a curvature pair is [1/(sᵀy), its coefficient in the two-loop recursion, *s, *y]
POLE_ROW_SIZE = 3  # a row of the pole table is [first index, last index + 1, value at the pole]


@define_record
class DescentState(ctypes.Structure):
    # Vectors of `size` entries
    x: FloatPointer
    step: FloatPointer  # the search direction
    trial_x: FloatPointer
    best_trial_x: FloatPointer
    projected_gradient: FloatPointer  # 0 where a bound is active
    scale: FloatPointer  # the distance over which the curvature changes the cost by about 1; 0 if excluded
    hessian_diagonal: FloatPointer  # a positive estimate
    last_step: FloatPointer
    gradient_change: FloatPointer  # over `last_step`
    lower: FloatPointer
    upper: FloatPointer

    # Evaluator outputs: [J, ∇J], then the most recent Hessian if the strategy uses one
    evaluation: FloatPointer  # at x
    trial_evaluation: FloatPointer
    best_trial_evaluation: FloatPointer

    curvature_pairs: FloatPointer  # a ring buffer
    work: FloatPointer  # of the direction function
    pole_table: FloatPointer
    region_indices: FloatPointer  # two outputs of `region_evaluator`
    progress: ProgressState

    size: int
    is_bounded: int
    pole_count: int
    region_evaluator: int  # locates the poles that are not in the table; see `poles.py`
    region_index_count: int  # its output size, or 0 if there is none
    direction_function: int  # the address of a function of this state that sets step, scale and decrement
    gradient_evaluator: int
    curvature_evaluator: int  # of the Hessian, or of Hessian-vector products
    next_evaluator: int  # one of these two
    output_size: int  # of `next_evaluator`
    point_state: int
    max_pair_count: int
    stored_pair_count: int  # since the buffer was last cleared
    failed_search_count: int  # consecutive
    stall_count: int  # consecutive steps without progress
    max_stall_count: int
    needs_hessian: int  # at the next step

    relative_tolerance: float  # a step this small relative to x is negligible
    min_relative_step: float  # a step this small relative to x is not taken
    max_stall_fraction: float  # of the iteration count; may raise `max_stall_count`
    hessian_cost_ratio: float  # Hessian time over gradient time; 0 if the Hessian is never reused
    early_stop_decrement: float  # relative to the cost; a smaller decrement ends the run
    step_length: float  # the last multiple of `step`: 0 after a failed search, -1 at a new point
    decrement: float  # -∇J·step
    last_progress_decrement: float  # when `stall_count` was last reset
    last_hessian_decrement: float  # when the Hessian was last evaluated
    cost_decrease: float  # over the last step
    cost_roundoff: float
    damping: float  # μ in H + μD
    damping_decay: float  # the factor by which a full step reduces the damping
    directional_curvature: float  # of the model along `step`, in the scaled norm
