"""An inexpensive optimality certificate for a convex cost with a ridge penalty, of any number of parameters.

If J − μ‖w‖²/2 is convex, no change of w decreases J by more than ‖∇_w J‖²/2μ (Boyd and Vandenberghe, 2004,
section 9.1.2). For a few unpenalised scalars, such as an intercept, a nearby minimum is bracketed instead.
"""

import dataclasses
import functools
import math

import numpy as np
import sympy as sp

from symdescent.analysis.weighted_terms import iterate_weighted_terms
from symdescent.ir.index_form import IndexForm, find_references, make_entry, make_scalar
from symdescent.solvers.core.constants import EPSILON, TINY
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.optimality.global_optimality import is_proved_convex

_RELATIVE_ROUNDOFF = 256 * EPSILON  # of a cost that is summed over many rows
_MAX_RELATIVE_ERROR = 1e-4  # of w; otherwise a large constant in the cost would permit any error
_MAX_UNPENALIZED_COUNT = 4  # each needs one gradient evaluation


def is_optimal_by_strong_convexity(problem: Problem, x: np.ndarray, fun: float, gradient: np.ndarray) -> bool:
    """False means only that there is no certificate."""
    indices = find_unpenalized_if_rest_optimal(problem, x, fun, gradient)
    max_decrease = _RELATIVE_ROUNDOFF * abs(fun)
    return indices is not None and all(
        _has_nearby_coordinate_minimum(problem, x, index, gradient[index], max_decrease) for index in indices
    )


def find_unpenalized_if_rest_optimal(
    problem: Problem, x: np.ndarray, fun: float, gradient: np.ndarray
) -> list[int] | None:
    """Return the unpenalised indices if strong convexity certifies all the others, else None."""
    kernel = problem.kernel
    loss_form, weights = _split_ridge_penalty(kernel.form)
    shapes = kernel.layout.shapes
    if problem.is_bounded or any(shape and name not in weights for name, shape in shapes.items()):
        return None
    scalar_values = {name: value for name, value in kernel.values.items() if not value.ndim} | kernel.sizes
    substitutions = {make_scalar(name): sp.Float(float(value)) for name, value in scalar_values.items()}
    moduli = np.zeros(problem.size)
    for name, weight in weights.items():
        modulus = 2 * weight.xreplace(substitutions)
        if not (modulus.is_Number and modulus.is_nonnegative):
            return None
        moduli[kernel.layout.slices[name]] = float(modulus)
    is_penalized, unpenalized_indices = moduli > 0, np.flatnonzero(moduli == 0)
    error_bounds = gradient[is_penalized] / moduli[is_penalized]
    is_certified = (
        len(unpenalized_indices) <= _MAX_UNPENALIZED_COUNT
        and (gradient[is_penalized] * error_bounds).sum() / 2 <= _RELATIVE_ROUNDOFF * abs(fun)
        and (error_bounds**2).sum() <= _MAX_RELATIVE_ERROR**2 * (x[is_penalized] ** 2).sum()
        and is_proved_convex(kernel.create_kernel_for_form(loss_form))
    )
    return unpenalized_indices.tolist() if is_certified else None


def _has_nearby_coordinate_minimum(
    problem: Problem, x: np.ndarray, index: int, derivative: float, max_decrease: float
) -> bool:
    """Whether the partial derivative changes sign before the cost can decrease by `max_decrease`."""
    step_length = min(max_decrease / (abs(derivative) + TINY), _MAX_RELATIVE_ERROR * abs(x[index]))
    point = x.copy()
    point[index] -= math.copysign(step_length, derivative)
    return bool(math.copysign(1, derivative) * problem.compute_value_and_gradient(point)[1][index] < 0)


@functools.lru_cache(maxsize=256)
def _split_ridge_penalty(form: IndexForm) -> tuple[IndexForm, dict[str, sp.Expr]]:
    """Return the cost without its terms c‖w‖², and c by the name of w."""
    loss_terms: list[sp.Expr] = []
    weights: dict[str, sp.Expr] = {}
    for term in sp.Add.make_args(form.expr):
        match _match_ridge_term(form, term):
            case (name, weight) if name not in weights:
                weights[name] = weight
            case _:
                loss_terms.append(term)
    return dataclasses.replace(form, expr=sp.Add(*loss_terms)), weights


def _match_ridge_term(form: IndexForm, term: sp.Expr) -> tuple[str, sp.Expr] | None:
    weighted_terms = list(iterate_weighted_terms(form, term))
    if len(weighted_terms) != 1:
        return None
    weight, summand, loops = weighted_terms[0]
    if any(reference.is_Indexed for reference in find_references(weight)):
        return None
    for array in form.parameters:
        is_square = summand == make_entry(array.name, *(loop.index for loop in loops)) ** 2
        if is_square and array.axes == tuple(loop.span for loop in loops):
            return array.name, weight
    return None
