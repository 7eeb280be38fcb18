"""Gaussian elimination with partial pivoting."""

from symdescent.backends.cpu.native.memory import declare_external
from symdescent.backends.cpu.native.numba_compiler import Floats
from symdescent.solvers.core.native.vectors import add_scaled_vector, offset_pointer

solve_linear_system = declare_external("symdescent.solvers.core.native.lu:solve_linear_system_entry_point")


def solve_linear_system_entry_point(solution: Floats, matrix: Floats, right_side: Floats, size: int) -> None:
    """solution = matrix⁻¹·right_side, for a column-major matrix. Overwrites both inputs."""
    for k in range(size):
        column, pivot = offset_pointer(matrix, k * size), k
        for i in range(k + 1, size):
            if abs(column[i]) > abs(column[pivot]):
                pivot = i
        column[k], column[pivot] = column[pivot], column[k]
        for j in range(k + 1, size + 1):
            target = offset_pointer(matrix, j * size) if j < size else right_side
            target[k], target[pivot] = target[pivot], target[k]
            tail = offset_pointer(target, k + 1)
            add_scaled_vector(tail, tail, -target[k] / column[k], offset_pointer(column, k + 1), size - k - 1)
    for k in range(size - 1, -1, -1):
        solution[k] = right_side[k] / matrix[k * size + k]
        add_scaled_vector(right_side, right_side, -solution[k], offset_pointer(matrix, k * size), k)
