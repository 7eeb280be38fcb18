"""The state of a first-order run, which Python and native code share. This module does not import Numba."""

import ctypes

from symdescent.solvers.core.native.progress_state import ProgressState
from symdescent.solvers.core.native.record import FloatPointer, IntPointer, define_record

SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15  # each sampled row adds this to `random_state`


@define_record
class BatchState(ctypes.Structure):
    row_count: int
    batch_size: int
    evaluator: int  # the frame address of a full batch's gradient evaluator
    last_evaluator: int  # the same for the last batch of an epoch, which may be shorter
    row_indices_slot: int  # the slot of those frames that holds the address of the batch's row indices
    row_order: IntPointer  # the row indices of the current epoch
    epoch_row_count: int
    epoch_position: int  # the index in `row_order` of the next batch
    first_position: int  # `epoch_position` of the next epoch: not 0 if a run resumes within an epoch
    output_offset: int  # in `evaluation`: 0 if the evaluators write the batch's cost too, or else 1
    with_replacement: int
    random_state: int


@define_record
class FirstOrderState(ctypes.Structure):
    progress: ProgressState
    evaluator: int  # the frame address of the evaluator of [J, ∇J] on all rows
    size: int  # the number of parameters
    x: FloatPointer
    evaluation: FloatPointer  # J, followed by the gradient that the next step uses
    trial_x: FloatPointer
    trial_evaluation: FloatPointer
    lower: FloatPointer  # null without bounds
    upper: FloatPointer
    step_count: int  # includes the steps that are not recorded
    step_offset: int  # the steps of the runs that this one resumes

    # Termination
    gradient_threshold: float  # a smaller gradient requests an optimality check; relative before step 0
    gradient_max_norm: float  # of the last projected gradient
    initial_gradient_max_norm: float
    stall_count: int  # consecutive records at which x was unchanged or cycled
    max_stall_count: int

    # Line search
    next_learning_rate: float

    # Update rule: see `update_codegen`
    update_function: int
    update_scalars: FloatPointer
    update_state: FloatPointer
    padded_size: int
    has_rate_backoff: int  # whether a cost above `max_cost` restores the last record and reduces the rate
    max_cost: float

    # Mini-batches
    batch_step_function: int  # the address of `take_minibatch_steps`, or 0 if each step uses all rows
    batches: BatchState
    record_interval: int
    pause_step: int  # native code returns to Python at this step, even between records
