"""Taylor polynomials and Jacobians, of one expression or of several."""

from collections.abc import Iterable
from typing import TypeIs

import numpy as np
import sympy as sp

from symdescent.api.arguments import (
    ShapesLike,
    SymbolMapping,
    SymbolsLike,
    get_symbol_name,
    parse_symbol_names,
)
from symdescent.api.cost import Cost
from symdescent.api.expansion_point import check_expansion_variables, parse_expansion_point
from symdescent.derivation.symbolic_derivatives import get_symbolic_derivatives
from symdescent.errors import Error
from symdescent.transforms.power_series import check_taylor_order

type Expression = str | sp.Basic | Cost

_EXPRESSION_LIST_TYPES = (list, tuple, np.ndarray, sp.MatrixBase)


def taylor(
    F: Expression | Iterable[Expression],
    at: SymbolMapping[object],
    order: int = 2,
    *,
    wrt: SymbolsLike | None = None,
    shapes: ShapesLike | None = None,
) -> sp.Expr | sp.Matrix:
    """The Taylor polynomial of total degree `order` in the variables of `at`. A list gives a column vector.

    >>> import symdescent as sd
    >>> sd.taylor("exp(x)", {"x": 0}, order=3)
    x**3/6 + x**2/2 + x + 1
    >>> sd.taylor(["x*y", "sin(x)"], {"x": 0, "y": 2}, order=1)
    Matrix([
    [2*x],
    [  x]])
    """
    if not _is_expression_list(F):
        return Cost(F, wrt, shapes).taylor(at, order)
    order = check_taylor_order(order)
    centers = parse_expansion_point(at)
    costs = _build_cost_per_expression(F, shapes)
    check_expansion_variables(
        centers, dict.fromkeys(name for cost in costs for name in cost.wrt or cost.names)
    )
    polynomials = []
    for cost in costs:
        cost_centers = {name: center for name, center in centers.items() if name in cost.names}
        polynomials.append(cost.taylor(cost_centers, order) if cost_centers else cost.expr)
    return sp.Matrix(polynomials)


def jacobian(
    F: Expression | Iterable[Expression], wrt: SymbolsLike, *, shapes: ShapesLike | None = None
) -> sp.Matrix:
    """The m×d matrix of the partial derivatives of m expressions with respect to d symbols.

    >>> import symdescent as sd
    >>> sd.jacobian(["r*cos(t)", "r*sin(t)"], ["r", "t"])
    Matrix([
    [cos(t), -r*sin(t)],
    [sin(t),  r*cos(t)]])
    """
    names = parse_symbol_names(wrt)
    rows = []
    for cost in _build_cost_per_expression(F if _is_expression_list(F) else [F], shapes):
        partials = {}
        if used_names := [name for name in names if name in cost.names]:
            form = Cost(cost, used_names).lower_to_index_form()
            if array_names := [array.name for array in form.parameters if array.axes]:
                raise Error(
                    f"{array_names[0]} is an array. For each row of its Jacobian, use Cost(...).gradient()."
                )
            partials = {name: get_symbolic_derivatives(form).build_gradient(name) for name in used_names}
        rows.append([partials.get(name, 0) for name in names])
    return sp.Matrix(rows)


def _is_expression_list(F: object) -> TypeIs[Iterable[Expression]]:
    """False for one expression, and for a list that is one expression after its definitions."""
    if isinstance(F, list | tuple) and F and isinstance(F[0], sp.Eq):
        return not any(isinstance(item, sp.Basic) and item.has(F[0].lhs) for item in F[1:])
    return isinstance(F, _EXPRESSION_LIST_TYPES)


def _build_cost_per_expression(expressions: Iterable[Expression], shapes: ShapesLike | None) -> list[Cost]:
    """Build one cost per expression, with the `shapes` of the names that it references."""
    costs = [Cost(expression) for expression in expressions]
    if not costs:
        raise Error("The list of expressions is empty.")
    shape_by_name = {get_symbol_name(name): shape for name, shape in (shapes or {}).items()}
    return [
        Cost(cost, shapes={name: shape_by_name[name] for name in cost.names if name in shape_by_name})
        for cost in costs
    ]
