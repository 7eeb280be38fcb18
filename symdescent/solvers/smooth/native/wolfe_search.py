"""A projected line search for the weak Wolfe conditions (Nocedal and Wright, 2006, chapter 3).

Where the cost is constant to round-off error, the approximate Wolfe conditions of Hager and Zhang (2005)
decide from the directional derivative. The search does not cross a pole of the cost.
"""

import math

from numba import types

from symdescent.backends.cpu.native.memory import declare_external, evaluate_kernel, ints
from symdescent.backends.cpu.native.numba_compiler import Floats, compiled
from symdescent.compiler.frame import FAILED
from symdescent.solvers.core.native.vectors import offset_pointer
from symdescent.solvers.smooth.native.accessors import StateReference
from symdescent.solvers.smooth.native.state import POLE_ROW_SIZE

_ARMIJO_COEFFICIENT, _CURVATURE_COEFFICIENT = 1e-4, 0.9  # c₁ and c₂, the usual values for Newton-type steps
_MAX_TRIAL_COUNT = 60
_MAX_BISECTION_COUNT = 6  # once a trial satisfies the Armijo condition
_EXPANSION_FACTOR = 4.0
_MAX_SHRINK_FACTOR = 0.5
# The smallest shrink factor in each group of trials, so that any scale is reached within the trial limit.
_MIN_SHRINK_FACTORS, _SHRINK_GROUP_SIZE = (0.1, 1e-3, 1e-8), 6
_MAX_DAMPED_RELATIVE_STEP = 3.0  # a longer damped step is first tried at the magnitude of x
_MAX_FLAT_PREDICTION = 1e3  # in round-off errors; a larger predicted decrease would be measurable
_BREAKPOINT_OVERSHOOT = 1 + 1e-12  # so that rounding cannot leave an entry short of its bound
_MAX_BREAKPOINT_FRACTION = 0.99  # of the rejected length; a later breakpoint would repeat that trial

_POLE_PROBE_FRACTION = 1 - 1e-9  # of the distance to a pole
_POLE_ACCURACY, _MAX_POLE_BISECTION_COUNT = 1e-12, 200  # relative: far closer than that probe
_MIN_POLE_ELASTICITY = 1e-3  # the derivative times the remaining distance, over the change of the cost
_MAX_POLE_PROBE_COUNT = 8
_MAX_POLE_CHECK_SIZE = 16  # among more parameters, the others mask the jump at an unlisted pole
_SECANT_TOLERANCE, _SECANT_ROUNDOFF_FACTOR = 1 + 1e-14, 10  # margins of the test for such a jump

search_wolfe_step = declare_external(
    "symdescent.solvers.smooth.native.wolfe_search:search_wolfe_step_entry_point", types.float64
)


@compiled
def _find_step_length_to_next_pole(state: StateReference, min_length: float) -> float:
    """The smallest step length above `min_length` at which a denominator is 0."""
    table, nearest = state.pole_table, math.inf
    for row in range(0, POLE_ROW_SIZE * state.pole_count, POLE_ROW_SIZE):
        pole = table[row + 2]
        for j in range(int(table[row]), int(table[row + 1])):
            if state.lower[j] < pole < state.upper[j] and state.step[j] != 0:
                length = (pole - state.x[j]) / state.step[j]
                if min_length < length < nearest:
                    nearest = length
    return nearest


@compiled
def _evaluate_region_indices(state: StateReference, length: float, output: Floats) -> None:
    for j in range(state.size):
        state.trial_x[j] = min(max(state.x[j] + length * state.step[j], state.lower[j]), state.upper[j])
    evaluate_kernel(state.region_evaluator, state.trial_x, output)


@compiled
def _find_region_boundary(state: StateReference, low: float, high: float) -> float:
    """Bisect for the first length in (`low`, `high`] that is beyond a pole. Infinite if there is none."""
    reference = state.region_indices
    indices = offset_pointer(reference, state.region_index_count)
    _evaluate_region_indices(state, low, reference)
    length, boundary = high, math.inf
    for _ in range(_MAX_POLE_BISECTION_COUNT):
        _evaluate_region_indices(state, length, indices)
        has_crossed = False
        for k in range(state.region_index_count):
            has_crossed |= abs(indices[k] - reference[k]) > 1.5  # a sign of 0 is on neither side
        if has_crossed:
            boundary = length
        else:
            low = length
        if boundary == math.inf or boundary - low <= _POLE_ACCURACY * boundary:
            break
        length = (low + boundary) / 2
    return boundary


def search_wolfe_step_entry_point(state: StateReference) -> float:
    """The accepted multiple of `step`, or 0. The point and its evaluation are left in `best_trial_*`."""
    size, x, step, evaluation = state.size, state.x, state.step, state.evaluation
    lower, upper, roundoff = state.lower, state.upper, state.cost_roundoff
    accepted_length, rejected_length = 0.0, math.inf  # the bracket
    length, best_cost, bisection_count = 1.0, evaluation[0], 0
    if state.damping > 0:  # the length of the step then says little
        relative_step = 0.0
        for j in range(size):
            relative_step = max(relative_step, abs(step[j]) / (1 + abs(x[j])))
        if _MAX_DAMPED_RELATIVE_STEP < relative_step < math.inf:
            length = 1 / relative_step
    pole_length = _find_step_length_to_next_pole(state, 0.0)
    searched_length = 0.0 if state.region_index_count else math.inf  # for poles that are not in the table
    for trial_index in range(_MAX_TRIAL_COUNT):
        if searched_length < min(length, pole_length):
            end_length = min(length, pole_length)
            pole_length = min(pole_length, _find_region_boundary(state, searched_length, end_length))
            searched_length = min(end_length, pole_length)
        is_pole_probe = length >= pole_length
        trial_length = pole_length * _POLE_PROBE_FRACTION if is_pole_probe else length
        trial_x, trial = state.trial_x, state.trial_evaluation
        predicted_decrease, breakpoint_length, has_moved = 0.0, math.inf, False
        for j in range(size):
            unprojected = x[j] + trial_length * step[j]
            trial_x[j] = min(max(unprojected, lower[j]), upper[j])
            if trial_x[j] != x[j]:
                has_moved = True
                predicted_decrease -= evaluation[1 + j] * (trial_x[j] - x[j])
                if trial_x[j] != unprojected:
                    breakpoint_length = min(
                        breakpoint_length, (trial_x[j] - x[j]) / step[j] * _BREAKPOINT_OVERSHOOT
                    )
        if not has_moved or ints(state.next_evaluator)[FAILED]:
            break
        evaluate_kernel(state.next_evaluator, trial_x, trial)
        change = trial[0] - evaluation[0]
        derivative = free_derivative = 0.0  # at the trial, along the displacement
        for j in range(size):
            if trial_x[j] != x[j]:
                derivative += trial[1 + j] * (trial_x[j] - x[j])
                if lower[j] < trial_x[j] < upper[j]:
                    free_derivative += trial[1 + j] * (trial_x[j] - x[j])
        if is_pole_probe:
            is_steep = derivative * (1 - _POLE_PROBE_FRACTION) < _MIN_POLE_ELASTICITY * change
            if not change <= abs(evaluation[0]) or change == -math.inf or (change < 0 and is_steep):
                length = 0.5 * (accepted_length + pole_length)
                rejected_length = pole_length
            elif trial_index < _MAX_POLE_PROBE_COUNT:  # a removable singularity, as in sin(x)/x
                pole_length = _find_step_length_to_next_pole(state, pole_length)
            else:
                pole_length = searched_length = math.inf
            continue

        is_flat = abs(change) <= roundoff and predicted_decrease <= _MAX_FLAT_PREDICTION * roundoff
        if is_flat:
            is_sufficient = derivative <= _CURVATURE_COEFFICIENT * predicted_decrease
        else:
            is_sufficient = change <= -_ARMIJO_COEFFICIENT * predicted_decrease
        # A secant that is steeper than the derivatives at both ends may cross a pole, as in x + 1/x.
        min_change = (
            min(-predicted_decrease, derivative) * _SECANT_TOLERANCE - _SECANT_ROUNDOFF_FACTOR * roundoff
        )
        if size <= _MAX_POLE_CHECK_SIZE and change < min_change:
            is_sufficient = False
        is_defined = abs(change) < math.inf and derivative == derivative
        if is_sufficient and is_defined and trial[0] <= best_cost + roundoff and predicted_decrease > 0:
            state.trial_x, state.best_trial_x = state.best_trial_x, trial_x
            state.trial_evaluation, state.best_trial_evaluation = state.best_trial_evaluation, trial
            accepted_length = length
            best_cost = trial[0]
            if free_derivative >= -_CURVATURE_COEFFICIENT * predicted_decrease:
                break
        else:
            rejected_length = length

        if rejected_length == math.inf:
            length *= _EXPANSION_FACTOR
        elif accepted_length > 0:
            bisection_count += 1
            if bisection_count > _MAX_BISECTION_COUNT:
                break
            length = math.sqrt(accepted_length) * math.sqrt(rejected_length)
        else:  # the minimum of the interpolating quadratic
            factor = (
                predicted_decrease / (predicted_decrease + derivative)
                if is_flat
                else 0.5 * predicted_decrease / (predicted_decrease + change)
            )
            group = trial_index // _SHRINK_GROUP_SIZE
            min_factor = _MIN_SHRINK_FACTORS[group if group < 2 else 2]
            length *= min(factor, _MAX_SHRINK_FACTOR) if factor > min_factor else min_factor
            if length < breakpoint_length < _MAX_BREAKPOINT_FRACTION * rejected_length:
                length = (
                    breakpoint_length  # otherwise the iterates would approach the bound but never reach it
                )
    return accepted_length
