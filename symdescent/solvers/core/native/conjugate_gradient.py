"""One step of preconditioned conjugate gradients (Hestenes and Stiefel, 1952), for Python and native code."""

from numba import types

from symdescent.backends.cpu.native.memory import declare_external
from symdescent.backends.cpu.native.numba_compiler import Floats
from symdescent.solvers.core.native.vectors import add_scaled_vector

take_cg_step = declare_external(
    "symdescent.solvers.core.native.conjugate_gradient:take_cg_step_entry_point", types.float64
)


def take_cg_step_entry_point(
    solution: Floats,
    residual: Floats,
    direction: Floats,
    product: Floats,
    scale: Floats,
    size: int,
    squared_residual: float,
    curvature: float,
) -> float:
    """Update `solution`, `residual` and `direction` in place, and return the new ‖scale·residual‖².

    `product` is A·direction and `curvature` is directionᵀ·product. The preconditioner is diag(scale⁻²).
    """
    step_length = squared_residual / curvature
    add_scaled_vector(solution, solution, step_length, direction, size)
    add_scaled_vector(residual, residual, -step_length, product, size)
    next_residual = 0.0
    for j in range(size):
        next_residual += (residual[j] * scale[j]) * (residual[j] * scale[j])
    for j in range(size):
        direction[j] = residual[j] * scale[j] * scale[j] + next_residual / squared_residual * direction[j]
    return next_residual
