"""Cyclic block coordinate descent on a quadratic plus a penalty, within bounds.

It keeps the gradient current, as in the covariance updates of Friedman, Hastie and Tibshirani (2010).
"""

import math

from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined
from symdescent.solvers.core.constants import TINY
from symdescent.solvers.core.native.vectors import add_scaled_vector, offset_pointer
from symdescent.solvers.nonsmooth.native import penalty_table as rows

_THRESHOLD_MARGIN = 1 + 1e-13  # round-off alone never moves a parameter off 0
_MIN_RELATIVE_GROUP_NORM = 1e-14  # a norm below this fraction of its unpenalised value is 0
_BISECTION_COUNT = 54  # the test for 0, then one for each bit of a float64 significand


def run_coordinate_sweeps(
    hessian: Floats, gradient: Floats, x: Floats, table: Floats, size: int,
    max_sweep_count: int, tolerance: float, workspace: Floats,
) -> float:  # fmt: skip
    """Sweep until the progress Σ H_jj Δx_j² of a sweep is at most `tolerance`, and return the last progress.

    `gradient` is that of the quadratic at x; both change in place. In `table`, the members of each group are
    adjacent. `workspace` has 2·`size` values.
    """
    l1_weights = offset_pointer(table, rows.L1_WEIGHT * size)
    squared_l1_weights = offset_pointer(table, rows.SQUARED_L1_WEIGHT * size)
    group_ids = offset_pointer(table, rows.GROUP_ID * size)
    lower, upper = offset_pointer(table, rows.LOWER * size), offset_pointer(table, rows.UPPER * size)
    next_x = workspace
    progress = math.inf
    for _ in range(max_sweep_count):
        progress = l1_norm = 0.0
        for j in range(size):
            l1_norm += squared_l1_weights[j] * abs(x[j])
        start = 0
        while start < size:
            stop = start + 1
            if group_ids[start]:
                while stop < size and group_ids[stop] == group_ids[start]:
                    stop += 1
                _take_group_proximal_step(hessian, gradient, x, table, size, start, stop, workspace)
            else:
                j = start
                diagonal, weight = hessian[j * size + j], squared_l1_weights[j]
                l1_norm -= weight * abs(x[j])
                threshold = l1_weights[j] + 2 * weight * l1_norm
                numerator = _apply_soft_threshold(diagonal * x[j] - gradient[j], threshold, x[j])
                curvature = diagonal + 2 * weight * weight
                if curvature == 0 and gradient[j] == 0 and l1_weights[j] == 0:
                    next_x[j] = x[j]  # the cost does not depend on it
                else:
                    next_x[j] = min(max(numerator / curvature if numerator else 0.0, lower[j]), upper[j])
                l1_norm += weight * abs(next_x[j])
            for k in range(start, stop):
                change = next_x[k] - x[k]
                if change != 0.0:
                    x[k] = next_x[k]
                    add_scaled_vector(gradient, gradient, change, offset_pointer(hessian, k * size), size)
                    progress += hessian[k * size + k] * change * change
            start = stop
        if not progress > tolerance:
            break
    return progress


@always_inlined
def _apply_soft_threshold(value: float, threshold: float, current_x: float) -> float:
    is_zero = abs(value) <= threshold * (1.0 if current_x else _THRESHOLD_MARGIN)
    return 0.0 if is_zero else value - math.copysign(threshold, value)


@always_inlined
def _take_group_proximal_step(
    hessian: Floats, gradient: Floats, x: Floats, table: Floats, size: int,
    start: int, stop: int, workspace: Floats,
) -> None:  # fmt: skip
    """Write to `workspace[start:stop]` a proximal step under a diagonal majorant of the group's Hessian.

    Each member has a closed form for a given group norm. Bisection finds the norm that is consistent.
    """
    l1_weights = offset_pointer(table, rows.L1_WEIGHT * size)
    weights = offset_pointer(table, rows.GROUP_WEIGHT * size)
    lower, upper = offset_pointer(table, rows.LOWER * size), offset_pointer(table, rows.UPPER * size)
    numerators, curvatures = workspace, offset_pointer(workspace, size)
    max_squared_norm = 0.0
    for j in range(start, stop):
        curvatures[j] = TINY
        for k in range(start, stop):
            entry = hessian[j * size + k]
            if entry:
                curvatures[j] += abs(entry) * math.sqrt(hessian[j * size + j] / hessian[k * size + k])
        numerators[j] = _apply_soft_threshold(curvatures[j] * x[j] - gradient[j], l1_weights[j], x[j])
        member = min(max(numerators[j] / curvatures[j], lower[j]), upper[j])
        max_squared_norm += weights[j] * member * member
    low, high = 0.0, math.sqrt(max_squared_norm)
    norm = _MIN_RELATIVE_GROUP_NORM * high
    for _ in range(_BISECTION_COUNT):
        squared_norm = 0.0
        for j in range(start, stop):
            member = min(max(numerators[j] * norm / (curvatures[j] * norm + weights[j]), lower[j]), upper[j])
            squared_norm += weights[j] * member * member
        if squared_norm > norm * norm * (1.0 if low else _THRESHOLD_MARGIN):
            low = norm
        elif low:
            high = norm
        else:
            break
        norm = (low + high) / 2
    for j in range(start, stop):
        workspace[j] = min(max(numerators[j] * low / (curvatures[j] * low + weights[j]), lower[j]), upper[j])
