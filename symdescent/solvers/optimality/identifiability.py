"""The status of a least-squares solution whose Jacobian may be rank-deficient.

An exponential fitted to a straight line has no minimum, but for large parameters its cost is constant to
round-off error. A redundant parameter differs from such a diverging one in that it can be shrunk towards 0,
with the others refitted, without increasing the cost.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.ir.index_form import find_referenced_names
from symdescent.solvers.core.bounds import is_on_bound
from symdescent.solvers.core.linearization import Linearization, build_parameter_mask
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.core.status import Status

NO_MINIMUM_HINT = "The data favour a limiting form of the model: use that form, or bound or fix a parameter."
MAX_CERTIFIED_CONDITION_NUMBER = 1e7  # of the Jacobian; beyond it, JᵀJ is singular within rounding error

_MAX_CANDIDATE_COUNT = 8  # limits the number of profiles, each of which takes up to 20 refits
_SHRINK_FACTORS = 0.1 ** np.arange(20)
_COST_ROUNDOFF = 1e-12  # relative
_PROFILE_TOLERANCE = 1e-5  # the relative change up to which a profile cost counts as constant
_RESIDUAL_ROUNDOFF = 1e-13  # relative to the terms that cancel in the residuals
_EXACT_FIT_TOLERANCE = 1e-8  # likewise; smaller residuals have no meaningful direction
_MAX_STATIONARY_COSINE = 1e-3  # between the residuals and a column of the Jacobian
_PIECEWISE_CONSTANT_TYPES = (sp.core.relational.Relational, sp.Heaviside, sp.sign, sp.floor, sp.ceiling)


class LeastSquaresHooks(NamedTuple):
    """The operations that the check needs from a solver."""

    subsample: Callable[[Problem], Problem]
    linearize: Callable[[Problem, np.ndarray], Linearization | None]  # None where the cost is not finite
    # Minimize from `problem.start`. None if the cost there is already at most the given one.
    refit_if_cost_exceeds: Callable[[Problem, float], Linearization | None]


def classify_singular_solution(
    result: SolverResult, linearization: Linearization, rank_tolerance: float, hooks: LeastSquaresHooks
) -> SolverResult:
    """Decide whether a point with no descent direction is a minimum, or approximates one at infinity."""
    problem = result.problem
    active_mask = is_on_bound(result.x, problem.lower, problem.upper)
    if result.fun > 0 and not linearization.find_unidentified_parameters(active_mask, rank_tolerance).any():
        return result
    if not linearization.linear_mask.all():
        indices = _find_diverging_parameters(problem, linearization, active_mask, rank_tolerance, hooks)
        if indices:
            names = ", ".join(map(problem.format_entry_label, indices[:_MAX_CANDIDATE_COUNT]))
            return _copy_with_unbounded_status(result, names)
    if result.success:
        return result
    message = "The residuals are zero, and the minimum is not isolated."
    return dataclasses.replace(result, status=Status.CONVERGED, success=True, message=message)


def mark_unbounded_if_unidentified(result: SolverResult, linearization: Linearization | None) -> SolverResult:
    """Mark `result` as unbounded if a nonlinear parameter has lost its effect on the residuals."""
    if linearization is None:
        return _copy_with_unbounded_status(result, "the parameters")
    active_mask = is_on_bound(result.x, result.problem.lower, result.problem.upper)
    mask = linearization.find_unidentified_parameters(active_mask, linearization.rank_tolerance)
    if (mask & ~linearization.linear_mask).any():
        return _copy_with_unbounded_status(result, "the parameters")
    return result


def _copy_with_unbounded_status(result: SolverResult, names: str) -> SolverResult:
    message = f"The cost approaches its infimum only in a limit of {names}, so it has no minimum."
    return dataclasses.replace(
        result, status=Status.UNBOUNDED, success=False, message=f"{message} {NO_MINIMUM_HINT}"
    )


def _find_diverging_parameters(
    problem: Problem,
    linearization: Linearization,
    active_mask: np.ndarray,
    rank_tolerance: float,
    hooks: LeastSquaresHooks,
) -> list[int]:
    """Indices of the parameters that remain unidentified once the redundant ones are fixed."""
    sample, x = hooks.subsample(problem), linearization.x
    fixed_mask = active_mask | _find_piecewise_constant_parameters(problem)
    nonstationary_mask = linearization.find_parameters_with_negligible_effect()
    nonstationary_mask &= _find_nonstationary_parameters(problem, hooks.linearize(problem, x))
    for _ in range(_MAX_CANDIDATE_COUNT):
        indices = np.flatnonzero(linearization.find_unidentified_parameters(fixed_mask, rank_tolerance))
        for index in indices[~nonstationary_mask[indices]][:_MAX_CANDIDATE_COUNT].tolist():
            if _is_redundant_parameter(sample, x, fixed_mask, index, hooks):
                fixed_mask[index] = True
                break
        else:
            return indices.tolist()
    return []


def _find_piecewise_constant_parameters(problem: Problem) -> np.ndarray:
    """Mask of the parameters that only locate a discontinuity. Any value between two rows is optimal."""
    differentiable_names = _find_names_outside_step_functions(problem.kernel.form.expr)
    return build_parameter_mask(problem.kernel.layout, problem.shapes.keys() - differentiable_names)


def _find_names_outside_step_functions(expr: sp.Basic) -> set[str]:
    if isinstance(expr, _PIECEWISE_CONSTANT_TYPES):
        return set()
    if expr.is_Atom or expr.is_Indexed:
        return set(find_referenced_names(expr))
    return set().union(*map(_find_names_outside_step_functions, expr.args))


def _is_redundant_parameter(
    problem: Problem, x: np.ndarray, fixed_mask: np.ndarray, index: int, hooks: LeastSquaresHooks
) -> bool:
    """Whether the profile cost is constant as x[index] shrinks towards 0."""
    lower, upper = np.where(fixed_mask, x, problem.lower), np.where(fixed_mask, x, problem.upper)
    x = x.copy()
    reference_cost = tolerance = math.nan
    for value in np.clip(x[index] * _SHRINK_FACTORS, lower[index], upper[index]):
        x[index] = lower[index] = upper[index] = value
        constrained = Problem(problem.kernel, x, (lower, upper))
        refitted = hooks.refit_if_cost_exceeds(constrained, reference_cost * (1 + _COST_ROUNDOFF))
        if refitted is None:
            continue
        x = refitted.x.copy()
        if math.isnan(reference_cost):
            reference_cost = refitted.cost
            tolerance = _PROFILE_TOLERANCE * refitted.cost
            tolerance += np.square(_RESIDUAL_ROUNDOFF * refitted.cancelling_term_norm)
        if not abs(refitted.cost - reference_cost) <= tolerance:
            return False
    return True


def _find_nonstationary_parameters(problem: Problem, linearization: Linearization | None) -> np.ndarray:
    """Mask of the parameters with a nonzero derivative, such as p in x^p as p → 0 where x contains 0."""
    if linearization is None or has_nonsmooth_terms(problem.kernel.form):
        return np.zeros(problem.size, bool)
    residual_norm = math.sqrt(linearization.cost)
    is_inexact_fit = residual_norm > _EXACT_FIT_TOLERANCE * linearization.cancelling_term_norm
    max_derivatives = _MAX_STATIONARY_COSINE * residual_norm * linearization.column_norms
    return is_inexact_fit & (abs(linearization.gradient) > max_derivatives)
