"""The common case of the root check: a simple root that Newton's method has converged to."""

import math

from numba import types

from symdescent.backends.cpu.native.memory import declare_external
from symdescent.backends.cpu.native.numba_compiler import Floats
from symdescent.solvers.core.constants import UNDERFLOW_THRESHOLD

_MAX_RESIDUAL_RATIO = 1e-6  # of ‖F‖ to its initial value; near a pole, ‖F‖ has not decreased
_MIN_DERIVATIVE_AT_ZERO = 1e-100  # with a smaller one, F may be 0 by underflow

is_simple_root = declare_external(
    "symdescent.solvers.optimality.native.root_check:is_simple_root_entry_point", types.int64
)


def is_simple_root_entry_point(
    evaluation: Floats, x: Floats, size: int, tolerance: float, norm: float, initial_norm: float
) -> int:
    """Whether each equation depends on x, and has a residual that a relative error `tolerance` of x explains.

    `evaluation` holds F, then the column-major Jacobian.
    """
    if not norm <= _MAX_RESIDUAL_RATIO * initial_norm:
        return 0
    for i in range(size):
        max_residual = max_derivative = 0.0
        for j in range(size):
            derivative = abs(evaluation[size + j * size + i])
            max_residual += derivative * abs(x[j]) * tolerance
            max_derivative = max(max_derivative, derivative)
        is_determined = max_residual > UNDERFLOW_THRESHOLD or max_derivative > _MIN_DERIVATIVE_AT_ZERO
        if not (abs(evaluation[i]) <= max_residual < math.inf and is_determined):
            return 0
    return 1
