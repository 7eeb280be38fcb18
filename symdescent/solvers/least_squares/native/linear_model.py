"""The linear model of the residuals at a point, and the steps that minimize it."""

from math import inf, isfinite, sqrt
from typing import Annotated

from symdescent.backends.cpu.native.memory import address, evaluate_kernel, fill, ints
from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined, compiled
from symdescent.solvers.core.native.bounds import is_bound_active
from symdescent.solvers.core.native.cholesky import factorize_cholesky, solve_lower, solve_upper
from symdescent.solvers.core.native.qr import compute_gradient_from_factor, update_qr_factor
from symdescent.solvers.core.native.record_type import RecordType
from symdescent.solvers.core.native.vectors import compute_norm, copy_vector, dot, offset_pointer
from symdescent.solvers.least_squares.state import (
    FACTOR_INDEX,
    INVERSE_FACTOR_INDEX,
    MATRIX_COUNT,
    UNEVALUATED,
    LMState,
)

StateReference = Annotated[LMState, RecordType(LMState)]

_TILE_ROW_COUNT = 512  # rows of the Jacobian per Householder update, to stay in the L1 cache


@always_inlined
def assign_workspace_pointers(state: StateReference) -> None:
    order = state.size + 1
    matrix_size = order * order
    state.inverse_factor = offset_pointer(state.memory, INVERSE_FACTOR_INDEX * matrix_size)
    state.factor = offset_pointer(state.memory, FACTOR_INDEX * matrix_size)
    state.trial_factor = offset_pointer(state.factor, matrix_size)
    state.subproblem_factor = offset_pointer(state.trial_factor, matrix_size)
    state.hessian_factor = offset_pointer(state.subproblem_factor, matrix_size)
    state.scratch_matrix = offset_pointer(state.hessian_factor, matrix_size)
    state.trial_x = offset_pointer(state.memory, MATRIX_COUNT * matrix_size)
    state.previous_x = offset_pointer(state.trial_x, order)
    state.step = offset_pointer(state.previous_x, order)
    state.scale = offset_pointer(state.step, order)
    state.column_norms = offset_pointer(state.scale, order)
    state.free_flags = offset_pointer(state.column_norms, order)
    state.half_gradient = offset_pointer(state.free_flags, order)
    state.whitened_gradient = offset_pointer(state.half_gradient, order)
    state.scratch_vector = offset_pointer(state.whitened_gradient, order)


@always_inlined
def clip_entry_to_bounds(state: StateReference, index: int, value: float) -> float:
    lower, upper = state.lower[index], state.upper[index]
    return lower if value < lower else upper if value > upper else value


@compiled
def evaluate_and_factorize_jacobian(state: StateReference, x: Floats, factor: Floats) -> float:
    """Factor [J r] at `x` into `factor`. Return the cost, or infinity if any value is not finite."""
    size, order, output = state.size, state.size + 1, state.output
    right_side = offset_pointer(factor, size * order)
    fill(factor, order * order, 0.0)
    if state.chunk_row_count:
        frame, columns = ints(state.evaluator), state.columns
        for chunk_start in range(0, state.row_count, state.chunk_row_count):
            row_count = min(state.chunk_row_count, state.row_count - chunk_start)
            if state.row_count_slot:
                frame[state.row_count_slot] = row_count
                for k in range(0, 3 * state.column_count, 3):
                    frame[columns[k]] = columns[k + 1] + (state.first_row + chunk_start) * columns[k + 2]
            evaluate_kernel(state.evaluator, x, output)
            for row in range(0, row_count, _TILE_ROW_COUNT):
                residuals = address(output) + 8 * row
                tile_row_count = min(_TILE_ROW_COUNT, row_count - row)
                update_qr_factor(
                    factor, size, residuals + 8 * row_count, row_count, residuals, tile_row_count, 0.0
                )
        cost = checksum = dot(right_side, right_side, order)
    elif state.gradient_evaluator and state.status != UNEVALUATED:  # the Jacobian is constant
        evaluate_kernel(state.gradient_evaluator, x, output)
        copy_vector(factor, state.factor, size * order)
        for k in range(size):
            right_side[k] = output[1 + k] / 2
        solve_lower(factor, size, order, right_side)
        cost = output[0]
        checksum = cost + dot(right_side, right_side, size)
    else:
        evaluate_kernel(state.evaluator, x, output)
        cost = checksum = output[0]
        for k in range(size):
            right_side[k] = output[1 + k] / 2
            checksum += 0.0 * (output[1 + k] + output[order + k * size + k])  # NaN unless both are finite
            for i in range(k + 1):
                factor[k * order + i] = output[order + k * size + i] / 2
        factorize_cholesky(factor, size, order, state.rank_tolerance * state.rank_tolerance)
        solve_lower(factor, size, order, right_side)
    return cost if isfinite(checksum) else inf


@compiled
def update_gradient_and_active_set(state: StateReference, x: Floats) -> float:
    """Set `half_gradient`, `column_norms` and `free_flags` from `factor`. Return ‖J·diag(x)‖."""
    size, gradient, column_norms = state.size, state.half_gradient, state.column_norms
    compute_gradient_from_factor(state.factor, size, gradient)
    squared_magnitude = 0.0
    for k in range(size):
        column = offset_pointer(state.factor, k * (size + 1))
        column_norms[k] = compute_norm(column, k + 1)
        squared_magnitude += (column_norms[k] * x[k]) ** 2
        state.free_flags[k] = (
            0.0 if is_bound_active(x[k], gradient[k], state.lower[k], state.upper[k]) else 1.0
        )
    return sqrt(squared_magnitude)


@compiled
def solve_damped_step(
    state: StateReference, factor: Floats, free_flags: Floats, damping: float, step: Floats
) -> float:
    """Minimize ‖c + R·step‖² + damping·‖scale·step‖² over the free parameters, where `factor` is [R c].

    Set `subproblem_factor`, and return the decrease in that objective.
    """
    size, order, tolerance = state.size, state.size + 1, state.rank_tolerance
    subproblem, rows = state.subproblem_factor, state.scratch_matrix
    can_reuse_factor = damping == 0.0
    for k in range(size if can_reuse_factor else 0):
        column = offset_pointer(factor, k * order)
        if not (free_flags[k] and column[k] > tolerance * compute_norm(column, k)):
            can_reuse_factor = False
    copy_vector(subproblem if can_reuse_factor else rows, factor, order * order)
    if not can_reuse_factor:
        fill(subproblem, order * order, 0.0)
        for k in range(size):
            if free_flags[k]:
                subproblem[k * order + k] = sqrt(damping) * state.scale[k]
            else:
                fill(offset_pointer(rows, k * order), order, 0.0)
        update_qr_factor(
            subproblem, size, address(rows), order, address(rows) + 8 * size * order, size, tolerance
        )
    for k in range(size):
        step[k] = -subproblem[size * order + k]
    decrease = dot(step, step, size)
    solve_upper(subproblem, size, order, step)
    return decrease


@compiled
def evaluate_with_variable_projection(state: StateReference, x: Floats, factor: Floats) -> float:
    """`evaluate_and_factorize_jacobian`, after variable projection if `uses_variable_projection` is set."""
    if state.uses_variable_projection:
        step = state.scratch_vector
        for k in range(state.size):
            if state.linear_flags[k]:
                x[k] = clip_entry_to_bounds(state, k, 0.0)
        if evaluate_and_factorize_jacobian(state, x, factor) == inf:
            return inf
        solve_damped_step(state, factor, state.linear_flags, 0.0, step)
        for k in range(state.size):
            x[k] = clip_entry_to_bounds(state, k, x[k] + step[k])
    return evaluate_and_factorize_jacobian(state, x, factor)


@compiled
def accept_trial_point(state: StateReference, x: Floats, cost: float) -> None:
    copy_vector(x, state.trial_x, state.size)
    copy_vector(state.factor, state.trial_factor, (state.size + 1) * (state.size + 1))
    state.cost = cost
