"""A linear change of coordinates for nearly collinear parameters, such as a slope on Unix timestamps.

Forming a Hessian squares their condition number, which leaves Newton's method no correct digit. A
Hessian-vector product does not, so it can find coordinates z, with x = T z, in which the Hessian is diagonal.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.ir.index_form import (
    ArrayDeclaration,
    IndexForm,
    IndexSum,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.ir.traversal import Visitor, rewrite
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.problem import Problem

MAX_PARAMETER_COUNT = 100  # T is dense, and each column takes several passes over the data
# Curvatures, relative to the Hessian's diagonal.
_MIN_ACCURATE_CURVATURE = 1e-9  # leaves 7 digits, of which narrow smoothing takes several
_MIN_RESOLVED_CURVATURE = 1e-26  # a smaller one is the round-off error of a redundant parameter
_ORTHOGONALIZATION_PASS_COUNT = 3


class DecorrelatedProblem(NamedTuple):
    problem: Problem  # in z
    basis: np.ndarray  # T


def try_decorrelate_problem(
    problem: Problem, smooth_kernel: Kernel, x: np.ndarray
) -> DecorrelatedProblem | None:
    """`problem` in z, starting at x. None unless the Hessian of `smooth_kernel` is ill-conditioned there."""
    hessian = smooth_kernel.hessian(x)
    diagonal = hessian.diagonal()
    indices = np.flatnonzero(diagonal > 0)
    if len(indices) < 2 or not np.isfinite(hessian).all():
        return None
    scales = np.sqrt(diagonal[indices])
    scaled_hessian = hessian[np.ix_(indices, indices)] / scales / scales[:, None]
    if abs(np.linalg.eigvalsh(scaled_hessian)[0]) > _MIN_ACCURATE_CURVATURE:
        return None
    is_bounded = np.isfinite(problem.lower) | np.isfinite(problem.upper)
    # An intercept comes before its slopes, so that they keep their own coordinates.
    order = indices[np.lexsort((diagonal[indices], is_bounded[indices]))]
    basis, curvatures = _orthogonalize_axes(smooth_kernel, x, order, diagonal, is_bounded)
    if not (curvatures < _MIN_ACCURATE_CURVATURE * diagonal).any():
        return None
    form, table_names = _build_linearly_transformed_form(problem.kernel.form, problem.size)
    columns = problem.kernel.layout.split(basis.T)
    tables = {table_names[name]: np.moveaxis(value, 0, -1).copy() for name, value in columns.items()}
    kernel = problem.kernel.create_kernel_for_form(form, **tables)
    z = x.copy()
    for index in order[::-1]:  # back substitution: T is unit triangular in this order
        z[index] -= basis[index] @ z - z[index]
    bounds = (problem.lower, problem.upper) if problem.is_bounded else None
    return DecorrelatedProblem(Problem(kernel, z, bounds, problem.seed), basis)


def _orthogonalize_axes(
    kernel: Kernel, x: np.ndarray, order: np.ndarray, diagonal: np.ndarray, is_bounded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt in the inner product of the Hessian. Return the basis and the curvature of each column.

    No multiple of a bounded axis is subtracted, so x and z have the same bounds.
    """
    basis, curvatures = np.eye(len(x)), diagonal.copy()
    pivots: list[int] = []
    for index in order:
        column = basis[:, index].copy()
        for _ in range(_ORTHOGONALIZATION_PASS_COUNT):
            column -= basis[:, pivots] @ (kernel.hvp(x, column) @ basis[:, pivots] / curvatures[pivots])
        if (curvature := column @ kernel.hvp(x, column)) > _MIN_RESOLVED_CURVATURE * diagonal[index]:
            basis[:, index], curvatures[index] = column, curvature
            if not is_bounded[index]:
                pivots.append(index)
    return basis, curvatures


@functools.lru_cache(maxsize=64)
def _build_linearly_transformed_form(form: IndexForm, size: int) -> tuple[IndexForm, dict[str, str]]:
    """The cost as a function of z, and for each parameter the name of the data that hold its rows of T."""
    generator = form.name_generator.copy()
    span = sp.S.Zero, sp.Integer(size - 1)
    coordinates = ArrayDeclaration(generator.generate_name("z"), (span,))
    index = sp.Symbol(generator.generate_name("column"), integer=True)
    tables = {
        array.name: ArrayDeclaration(generator.generate_name("T"), (*array.axes, span))
        for array in form.parameters
    }

    def replace_parameter(node: sp.Basic, _: Visitor) -> sp.Basic | None:
        if not (node.is_Symbol or node.is_Indexed) or get_reference_name(node) not in tables:
            return None
        coefficient = make_entry(tables[get_reference_name(node)].name, *get_subscripts(node), index)
        return IndexSum(coefficient * make_entry(coordinates.name, index), index, *span)

    transformed = dataclasses.replace(
        form,
        expr=rewrite(form.expr, replace_parameter),
        parameters=(coordinates,),
        data=(*form.data, *tables.values()),
        name_generator=generator,
    )
    return transformed, {name: table.name for name, table in tables.items()}
