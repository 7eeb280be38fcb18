"""Profile likelihood intervals: the values of a parameter whose cost, with the others refitted, is low."""

import functools

import numpy as np
lazy from scipy.optimize import brentq

from symdescent.errors import Error
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.driver import solve_problem

# Trial distances, in units of the Wald half-width. The offset of 1.2 brackets an endpoint that is near 1.
_TRIAL_DISTANCES = [1.2 * 2.0**exponent for exponent in range(-2, 30)]
_RELATIVE_TOLERANCE = 1e-10  # of the endpoint, in the same units
_MIN_LOG_DISTANCE, _MAX_LOG_DISTANCE = -900, 900  # binary exponents


def estimate_distance_from_bound(best: SolverResult, index: int, cost_increase: float) -> float:
    """The scale of the interval of a parameter on its bound, where it has no standard error.

    This is the distance at which the cost rises by about `cost_increase` with the others fixed. It uses
    values only, since a derivative may be infinite on the bound.
    """
    problem, x = best.problem, best.x.copy()
    is_on_upper = problem.upper[index] - x[index] < x[index] - problem.lower[index]
    max_distance = problem.upper[index] - problem.lower[index]
    low, high = _MIN_LOG_DISTANCE, _MAX_LOG_DISTANCE
    while high - low > 1:  # bisection of the exponent
        middle = (low + high) // 2
        distance = min(2.0**middle, max_distance)
        x[index] = best.x[index] + (-distance if is_on_upper else distance)
        is_inside = problem.compute_value_and_gradient(x)[0] < best.fun + cost_increase
        low, high = (middle, high) if is_inside else (low, middle)
    return min(2.0**high, max_distance)


def find_profile_endpoint(best: SolverResult, index: int, wald_offset: float, cost_increase: float) -> float:
    """The value of x[index] at which the profile cost exceeds the minimum by `cost_increase`.

    The sign of `wald_offset` selects the side. If there is no such value, return the bound or infinity.
    """
    problem, estimate = best.problem, best.x[index]
    bound = (problem.upper if wald_offset > 0 else problem.lower)[index]
    if estimate == bound:
        return float(bound)
    warm_start = best.x  # the latest refit inside the interval

    def compute_excess_over_cost_threshold(value: float) -> float:
        """Negative inside the interval, positive outside, and linear in `value` for a quadratic cost."""
        nonlocal warm_start
        start, lower, upper = warm_start.copy(), problem.lower.copy(), problem.upper.copy()
        start[index] = lower[index] = upper[index] = value
        try:
            result = solve_problem(Problem(problem.kernel, start, (lower, upper)), best.method)
        except Error:  # outside the domain of the cost
            return 1.0
        if result.fun < best.fun + cost_increase:
            warm_start = result.x
        return float(np.sqrt(max(result.fun - best.fun, 0) / cost_increase) - 1)

    get_cached_excess = functools.cache(compute_excess_over_cost_threshold)
    inner = estimate
    for distance in _TRIAL_DISTANCES:
        outer = float(np.clip(estimate + wald_offset * distance, problem.lower[index], problem.upper[index]))
        if get_cached_excess(outer) > 0:
            endpoint = brentq(get_cached_excess, inner, outer, xtol=_RELATIVE_TOLERANCE * abs(wald_offset))
            # A refit from a distant start may miss the minimum, so confirm the bracket from the new one.
            if compute_excess_over_cost_threshold(outer) > 0:
                return float(endpoint)
            get_cached_excess.cache_clear()
        if outer == bound:
            break
        inner = outer
    return float(bound)
