"""Steps on random mini-batches of rows."""

from typing import Annotated

import numpy as np

from symdescent.backends.cpu.native.memory import address, evaluate_kernel, ints
from symdescent.backends.cpu.native.numba_compiler import always_inlined
from symdescent.compiler.frame import FAILED
from symdescent.solvers.core.native.record_type import RecordType
from symdescent.solvers.core.native.vectors import offset_pointer
from symdescent.solvers.first_order.native.descent import apply_update_rule
from symdescent.solvers.first_order.native.iterates import StateReference
from symdescent.solvers.first_order.native.state import SPLITMIX_INCREMENT, BatchState

_BatchReference = Annotated[BatchState, RecordType(BatchState)]

_SPLITMIX_INCREMENT, _SPLITMIX_MULTIPLIER_1, _SPLITMIX_MULTIPLIER_2 = map(
    np.uint64, (SPLITMIX_INCREMENT, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_SHIFT_11, _SHIFT_27, _SHIFT_30, _SHIFT_31 = map(np.uint64, (11, 27, 30, 31))


def take_minibatch_steps(state: StateReference, last_step: int) -> None:
    batches, size = state.batches, state.size
    while state.step_count < last_step:
        if batches.epoch_position >= batches.epoch_row_count:
            _sample_epoch_rows(batches)
            batches.epoch_position = batches.first_position
            batches.first_position = 0
        start = batches.epoch_position
        stop = start + batches.batch_size
        evaluator = batches.evaluator if stop <= batches.epoch_row_count else batches.last_evaluator
        ints(evaluator)[batches.row_indices_slot] = address(batches.row_order) + 8 * start
        evaluate_kernel(evaluator, state.x, offset_pointer(state.evaluation, batches.output_offset))
        if ints(evaluator)[FAILED]:
            return
        batches.epoch_position = stop
        apply_update_rule(state, size)


@always_inlined
def _sample_epoch_rows(batches: _BatchReference) -> None:
    """Independent draws, or the inside-out Fisher-Yates shuffle, from SplitMix64 (Steele et al., 2014)."""
    random_state, row_order = np.uint64(batches.random_state), batches.row_order
    row_count, with_replacement = batches.row_count, batches.with_replacement
    for position in range(batches.epoch_row_count):
        random_state += _SPLITMIX_INCREMENT
        bits = (random_state ^ (random_state >> _SHIFT_30)) * _SPLITMIX_MULTIPLIER_1
        bits = (bits ^ (bits >> _SHIFT_27)) * _SPLITMIX_MULTIPLIER_2
        uniform = np.int64((bits ^ (bits >> _SHIFT_31)) >> _SHIFT_11) * 2.0**-53
        if with_replacement:
            row_order[position] = int(uniform * row_count)
        else:
            swap_position = int(uniform * (position + 1))
            row_order[position] = row_order[swap_position]
            row_order[swap_position] = position
    batches.random_state = int(np.int64(random_state))
