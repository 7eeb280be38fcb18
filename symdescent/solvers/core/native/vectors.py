"""Operations on contiguous vectors. A vector argument may be a pointer or an address.

Each public name is linked, not inlined, so it is compiled once for all solvers. A linked call converts no
argument: pass `1.0`, never `1`, for a float.
"""

import math

from numba import types

from symdescent.backends.cpu.native.memory import address, declare_external, floats, lanes, view
from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined
from symdescent.backends.cpu.native.simd import broadcast, multiply_add, reduce_add
from symdescent.compiler.frame import LANES

# Within this range, a sum of squares is accurate, and its root can multiply any number from 1e-280 to 1e280.
MIN_SAFE_SQUARE, MAX_SAFE_SQUARE = 1e-50, 1e50

copy_vector = declare_external("symdescent.solvers.core.native.vectors:copy_vector_entry_point")
dot = declare_external("symdescent.solvers.core.native.vectors:dot_entry_point", types.float64)
add_scaled_vector = declare_external("symdescent.solvers.core.native.vectors:add_scaled_vector_entry_point")
compute_norm = declare_external(
    "symdescent.solvers.core.native.vectors:compute_norm_entry_point", types.float64
)


@always_inlined
def offset_pointer(vector: Floats, offset: int) -> Floats:
    """The pointer to `vector[offset]`."""
    return floats(address(vector) + 8 * offset)


def copy_vector_entry_point(target: Floats, source: Floats, count: int) -> None:
    for j in range(count):
        target[j] = source[j]


def dot_entry_point(first: Floats, second: Floats, count: int) -> float:
    if count < LANES:  # a masked load of values that were just stored stalls
        total = 0.0
        for index in range(count):
            total += first[index] * second[index]
        return total
    partial_sums = broadcast(0.0)
    for start in range(0, count, LANES):
        j = lanes(start, count)
        partial_sums = multiply_add(view(first, 1)[j], view(second, 1)[j], partial_sums)
    return reduce_add(partial_sums)


def add_scaled_vector_entry_point(
    target: Floats, base: Floats, factor: float, vector: Floats, count: int
) -> None:
    """target = base + factor·vector."""
    if count < LANES:  # without AVX-512, a masked store costs more than this whole loop
        for index in range(count):
            target[index] = base[index] + factor * vector[index]
        return
    for start in range(0, count, LANES):
        j = lanes(start, count)
        view(target, 1)[j] = view(base, 1)[j] + factor * view(vector, 1)[j]


def compute_norm_entry_point(vector: Floats, count: int) -> float:
    """The Euclidean norm, without overflow or underflow of the squares."""
    squared_norm = dot(vector, vector, count)
    if MIN_SAFE_SQUARE < squared_norm < MAX_SAFE_SQUARE:
        return math.sqrt(squared_norm)
    norm = 0.0
    for j in range(count):
        norm = math.hypot(norm, vector[j])
    return norm
