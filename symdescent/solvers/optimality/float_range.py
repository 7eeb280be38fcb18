"""Points with an entry so large or small that the Hessian is out of range, although the gradient is not.

In units of |x| the Hessian is in range. Central differences of the exact gradient give it to about 10 digits.
"""

import numpy as np

from symdescent.solvers.core.bounds import is_on_bound
from symdescent.solvers.core.line_search import backtrack
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.status import OptimalityResult, Status

_EXTREME_MAGNITUDE = 1e100  # or its reciprocal; a derivative may hold its third power
_EDGE_MAGNITUDE = 1e250  # or its reciprocal; the factor that balances such an entry is near overflow
_MAX_PARAMETER_COUNT = 100  # a Hessian takes two gradients for each
_DIFFERENCE_STEP = 1e-6  # relative; balances truncation and round-off errors
_MIN_SCALED_EIGENVALUE = 1e-7  # at unit diagonal; a smaller one may be the error of the differences
_STEP_TOLERANCE = 1e-11  # relative
_MAX_RELATIVE_STEP = 0.5  # keeps the sign of each entry
_MAX_STEP_COUNT, _MAX_BACKTRACK_COUNT = 50, 30
_COST_ROUNDOFF = 1e-13  # relative
_MIN_COST_CHANGE = 1e-9  # relative; an entry that changes the cost by less when halved is effectively 0
_MIN_ABSOLUTE_COST_CHANGE = 1e-50  # likewise where the cost vanishes with the entry, as x**2 does


def find_extreme_entry(problem: Problem, x: np.ndarray, magnitude: float = _EXTREME_MAGNITUDE) -> int | None:
    """The index of an entry beyond `magnitude` or its reciprocal, whose value affects the cost."""
    is_extreme = (abs(x) > magnitude) | (abs(x) < 1 / magnitude) & (x != 0)
    if problem.size > _MAX_PARAMETER_COUNT or not is_extreme.any():
        return None
    fun = problem.compute_value_and_gradient(x)[0]
    for index in np.flatnonzero(is_extreme).tolist():
        halved = x.copy()
        halved[index] /= 2
        change = abs(problem.compute_value_and_gradient(problem.clip_to_bounds(halved))[0] - fun)
        if change > max(_MIN_COST_CHANGE * abs(fun), _MIN_ABSOLUTE_COST_CHANGE):
            return index
    return None


@np.errstate(all="ignore")
def compute_relative_hessian(problem: Problem, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian with respect to x/scales, and `scales`, which is |x| with 1 in place of 0."""
    scales = np.where(x == 0, 1.0, abs(x))

    def compute_scaled_gradient(point: np.ndarray) -> np.ndarray:
        return scales * problem.compute_value_and_gradient(point)[1]

    steps = np.diag(_DIFFERENCE_STEP * scales)
    rows = np.array([compute_scaled_gradient(x + step) - compute_scaled_gradient(x - step) for step in steps])
    return (rows + rows.T) / (4 * _DIFFERENCE_STEP), scales


def reject_point_at_range_edge(problem: Problem, x: np.ndarray) -> OptimalityResult | None:
    if (index := find_extreme_entry(problem, x, _EDGE_MAGNITUDE)) is None:
        return None
    reason = (
        f"{problem.format_entry_label(index)} = {x[index]:.3g} is at the edge of the float64 range, and the "
        "minimum may lie outside it. Center the variable, as in exp(b*(x - 2000)), or change its units."
    )
    return OptimalityResult(Status.STALLED, reason, is_certified=True)


@np.errstate(all="ignore")
def find_minimum_in_relative_units(problem: Problem, x: np.ndarray) -> np.ndarray | None:
    """A strict minimum near x by Newton's method, or None."""
    for _ in range(_MAX_STEP_COUNT):
        hessian, scales = compute_relative_hessian(problem, x)
        fun, gradient = problem.compute_value_and_gradient(x)
        is_free = ~(is_on_bound(x, problem.lower, problem.upper) & ((x <= problem.lower) == (gradient > 0)))
        hessian = hessian[np.ix_(is_free, is_free)]
        units = np.sqrt(abs(hessian.diagonal()))
        hessian = hessian / units / units[:, None]
        if not (is_free.any() and np.isfinite(hessian).all()):
            return None
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        components = (scales * gradient)[is_free] / units @ eigenvectors
        step = np.zeros(len(x))
        step[is_free] = -eigenvectors @ (components / abs(eigenvalues)) / units
        if not (step_length := abs(step).max()) < np.inf:
            return None
        step *= scales * min(1.0, _MAX_RELATIVE_STEP / step_length) if step_length else 0.0
        if step_length < _STEP_TOLERANCE:
            return problem.clip_to_bounds(x + step) if eigenvalues[0] > _MIN_SCALED_EIGENVALUE else None
        if (trial := _backtrack_to_max_cost(problem, x, step, fun + _COST_ROUNDOFF * abs(fun))) is None:
            return None
        x = trial
    return None


def _backtrack_to_max_cost(
    problem: Problem, x: np.ndarray, step: np.ndarray, max_cost: float
) -> np.ndarray | None:
    def try_step(step_length: float) -> np.ndarray | None:
        trial = problem.clip_to_bounds(x + step_length * step)
        return trial if problem.compute_value_and_gradient(trial)[0] <= max_cost else None

    return backtrack(try_step, _MAX_BACKTRACK_COUNT)
