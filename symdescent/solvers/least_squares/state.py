"""The state record that Python shares with native code, and the layout of the workspace memory."""

import ctypes

from symdescent.solvers.core.native.progress_state import ProgressState
from symdescent.solvers.core.native.record import FloatPointer, IntPointer, define_record

# CONVERGED is a strict local minimum. INCONCLUSIVE is any other point at which no step decreases the cost.
UNEVALUATED, RUNNING, CONVERGED, INCONCLUSIVE, NOT_FINITE = range(5)

# The memory holds column-major matrices of order d + 1, followed by vectors of that length.
MATRIX_COUNT, VECTOR_COUNT = 6, 9
INVERSE_FACTOR_INDEX, FACTOR_INDEX = range(2)  # the matrices that Python reads

# A row of the output of `solve_row_groups` holds these values, then x, then the inverse factor row by row.
GROUP_HEADER_SIZE = 4
GROUP_STATUS, GROUP_STEP_COUNT, GROUP_COST, GROUP_CONDITION_NUMBER = range(GROUP_HEADER_SIZE)

# A column is dependent if less than this fraction of its norm is orthogonal to the preceding columns.
QR_RANK_TOLERANCE = 1e-12
GRAM_RANK_TOLERANCE = 1e-7  # forming JᵀJ loses half of the digits


@define_record
class LMState(ctypes.Structure):
    size: int  # d, the number of parameters
    lower: FloatPointer
    upper: FloatPointer
    linear_flags: FloatPointer  # 1.0 for each parameter in which the residuals are linear
    constant: float  # added to the cost in `progress`
    progress: ProgressState  # records each step; may be null

    evaluator: int  # of the Jacobian, or of the Gauss-Newton matrix if `chunk_row_count` is 0
    gradient_evaluator: int  # for a linear problem, whose Jacobian is constant; or 0
    output: FloatPointer  # of either evaluator
    rank_tolerance: float
    first_row: int
    row_count: int
    chunk_row_count: int  # the maximum number of rows in one evaluation of the Jacobian
    row_count_slot: int  # the frame slot of the evaluator's row count, or 0 if its rows are fixed
    columns: IntPointer  # for each array with a row axis: its frame slot, address and row stride in bytes
    column_count: int

    status: int
    step_count: int
    cost: float
    radius: float  # of the trust region; 0 selects the default
    uses_variable_projection: int  # whether to solve for the linear parameters at every point
    is_gauss_newton_accurate: int  # whether JᵀJ is known to approximate the Hessian
    newton_threshold: float  # the predicted relative decrease below which Newton's method takes over
    hessian_deviation: float  # ‖H − I‖ in whitened coordinates, in which JᵀJ is the identity
    condition_number: float  # of the Jacobian with unit columns

    # Native code points the remaining fields into `memory`.
    memory: FloatPointer
    inverse_factor: FloatPointer  # after convergence, F with FFᵀ = (JᵀJ)⁻¹
    factor: FloatPointer  # the R of the QR factorization of [J r]
    trial_factor: FloatPointer
    subproblem_factor: FloatPointer  # of the damped problem in the free parameters
    hessian_factor: FloatPointer  # the Cholesky factor of the whitened Hessian
    scratch_matrix: FloatPointer
    trial_x: FloatPointer
    previous_x: FloatPointer
    step: FloatPointer
    scale: FloatPointer  # the diagonal that defines the trust region's norm
    column_norms: FloatPointer
    free_flags: FloatPointer  # 0.0 for each parameter on an active bound
    half_gradient: FloatPointer  # Jᵀr
    whitened_gradient: FloatPointer
    scratch_vector: FloatPointer


def compute_workspace_size(size: int) -> int:
    return (size + 1) * (MATRIX_COUNT * (size + 1) + VECTOR_COUNT)
