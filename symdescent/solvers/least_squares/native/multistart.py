"""Many solves in one call: from several starts, and on several groups of rows."""

from math import inf

from numba import types

from symdescent.backends.cpu.native.memory import declare_external
from symdescent.backends.cpu.native.numba_compiler import Floats, Ints
from symdescent.solvers.core.native.vectors import copy_vector, offset_pointer
from symdescent.solvers.least_squares.native.linear_model import StateReference
from symdescent.solvers.least_squares.state import (
    GROUP_CONDITION_NUMBER,
    GROUP_COST,
    GROUP_HEADER_SIZE,
    GROUP_STATUS,
    GROUP_STEP_COUNT,
    UNEVALUATED,
)

_STEPS_PER_GROUP_START = 50  # enough to rank the starts; the best one is then solved to convergence

_take_lm_steps = declare_external(
    "symdescent.solvers.least_squares.native.trust_region:take_lm_steps", types.int64
)
_run_multistart = declare_external(
    "symdescent.solvers.least_squares.native.multistart:run_multistart", types.int64
)


def run_multistart(
    state: StateReference, points: Floats, costs: Floats, count: int, refined_count: int, max_step_count: int
) -> int:
    """Solve for the linear parameters at each point, and refine the `refined_count` best in place.

    The costs of the other points are set to infinity. Return the index of the best point.
    """
    state.uses_variable_projection = 0
    for k in range(state.size):
        state.uses_variable_projection |= state.linear_flags[k] != 0.0
    for index in range(count):
        state.status = UNEVALUATED
        _take_lm_steps(state, offset_pointer(points, index * state.size), 0)
        costs[index] = -state.cost  # negative until the point is refined
    for _ in range(refined_count):
        best = -1
        for index in range(count):
            if -inf < costs[index] < 0 and (best < 0 or costs[index] > costs[best]):
                best = index
        if best >= 0:
            state.status = UNEVALUATED
            state.radius = 0.0
            _take_lm_steps(state, offset_pointer(points, best * state.size), max_step_count)
            costs[best] = state.cost
    state.uses_variable_projection = 0
    best = 0
    for index in range(count):
        costs[index] = inf if costs[index] < 0 else abs(costs[index])
        if costs[index] < costs[best]:
            best = index
    return best


def solve_row_groups(
    state: StateReference, spans: Ints, group_count: int, max_step_count: int,
    starts: Floats, start_count: int, refined_count: int, scratch: Floats, output: Floats,
) -> None:  # fmt: skip
    """Solve each span (first row, row count), from the first start or by a multistart from all of them."""
    size, initial_radius, is_gauss_newton_accurate = state.size, state.radius, state.is_gauss_newton_accurate
    for group in range(group_count):
        state.first_row, state.row_count = spans[2 * group], spans[2 * group + 1]
        row = offset_pointer(output, group * (GROUP_HEADER_SIZE + size + size * size))
        x = offset_pointer(row, GROUP_HEADER_SIZE)
        copy_vector(scratch, starts, start_count * size)
        best = 0
        if refined_count:
            costs = offset_pointer(scratch, start_count * size)
            best = _run_multistart(state, scratch, costs, start_count, refined_count, _STEPS_PER_GROUP_START)
        copy_vector(x, offset_pointer(scratch, best * size), size)
        state.status, state.radius, state.step_count = UNEVALUATED, initial_radius, 0
        row[GROUP_STATUS] = _take_lm_steps(state, x, max_step_count)
        row[GROUP_STEP_COUNT] = state.step_count
        row[GROUP_COST] = state.cost
        row[GROUP_CONDITION_NUMBER] = state.condition_number
        inverse_factor = offset_pointer(x, size)
        for k in range(size):
            for i in range(size):
                inverse_factor[i * size + k] = state.inverse_factor[k * (size + 1) + i]
        # No result may depend on which groups this thread solved before.
        state.radius, state.is_gauss_newton_accurate = initial_radius, is_gauss_newton_accurate
