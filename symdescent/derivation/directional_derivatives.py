"""Directional derivatives, and the direction of steepest descent."""

import numbers
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.derivation.matrix_algebra import build_inner_product, multiply_scalars_and_matrices
from symdescent.derivation.nodes import Norm
from symdescent.derivation.symbolic_derivatives import SymbolicDerivatives
from symdescent.errors import Error
from symdescent.frontend.notation import convert_to_expression


class SteepestDescent(NamedTuple):
    """The unit vector −∇J/‖∇J‖, laid out like the gradient, and the rate of decrease ‖∇J‖ along it."""

    direction: sp.Expr | dict[str, sp.Expr]
    rate: sp.Expr


def build_directional_derivative(derivatives: SymbolicDerivatives, direction: object) -> sp.Expr:
    components = {
        name: _convert_direction_for_parameter(name, value, derivatives.user_symbols.get_symbol(name))
        for name, value in _split_direction_by_parameter(derivatives, direction).items()
    }
    norm = _build_euclidean_norm(components.values())
    if norm.is_zero:
        raise Error("The direction is the zero vector, which cannot be normalized. Give it a nonzero entry.")
    terms = []
    for name, component in components.items():
        gradient = derivatives.build_derivative_block(name)
        terms.append(
            build_inner_product(component, gradient) if component.is_Matrix else component * gradient
        )
    return sp.Add(*terms) / norm


def build_steepest_direction_and_rate(derivatives: SymbolicDerivatives) -> SteepestDescent:
    gradients = {name: derivatives.build_derivative_block(name) for name in derivatives.parameter_names}
    rate = _build_euclidean_norm(gradients.values())
    if rate.is_zero:
        raise Error("The gradient is zero everywhere, so there is no descent direction.")
    components = {
        name: multiply_scalars_and_matrices(-1 / rate, gradient) if gradient.is_Matrix else -gradient / rate
        for name, gradient in gradients.items()
    }
    if derivatives.has_only_scalar_parameters:
        return SteepestDescent(sp.Matrix(list(components.values())), rate)
    if len(components) == 1:
        return SteepestDescent(components[derivatives.parameter_names[0]], rate)
    return SteepestDescent(components, rate)


def _build_euclidean_norm(blocks: Iterable[sp.Expr]) -> sp.Expr:
    entries = [
        entry for block in blocks for entry in (block if isinstance(block, sp.MatrixBase) else [block])
    ]
    squares = ((Norm(entry, sp.Integer(2)) if entry.is_Matrix else entry) ** 2 for entry in entries)
    return sp.sqrt(sp.Add(*squares))


def _split_direction_by_parameter(derivatives: SymbolicDerivatives, direction: sp.Basic) -> dict[str, object]:
    names = derivatives.parameter_names
    name_list = ", ".join(names)
    if isinstance(direction, Mapping):
        components = {str(getattr(key, "name", key)): value for key, value in direction.items()}
        for name in components:
            if name not in names:
                raise Error(f"The direction has {name}, which is not one of the parameters: {name_list}.")
        return components
    if not derivatives.has_only_scalar_parameters:
        if len(names) > 1:
            raise Error(f"Give the direction as a mapping by name, with any of: {name_list}.")
        return {names[0]: direction}
    if isinstance(direction, sp.MatrixExpr) and all(sp.sympify(size).is_Integer for size in direction.shape):
        direction = direction.as_explicit()
    entries = np.ravel(np.array(direction, dtype=object))
    if len(entries) != len(names):
        raise Error(f"The direction has {len(entries)} entries. It needs one for each of: {name_list}.")
    return dict(zip(names, entries, strict=True))


def _convert_direction_for_parameter(name: str, value: sp.Basic, parameter: sp.Expr) -> sp.Expr:
    """Convert `value` to a SymPy scalar or matrix with the shape of `parameter`."""
    if not parameter.is_Matrix:
        return _convert_direction_scalar(name, value)
    if isinstance(value, sp.Symbol | sp.IndexedBase):
        return sp.MatrixSymbol(value.name, *parameter.shape)
    if not isinstance(value, sp.MatrixExpr) or isinstance(value, sp.MatrixBase):
        array = np.atleast_1d(np.array(value, dtype=object))
        entries = [_convert_direction_scalar(name, entry) for entry in array.flat]
        if array.ndim == 1 and parameter.rows == 1:
            shape = (1, len(entries))
        elif array.ndim == 1 and parameter.rows * parameter.cols == len(entries):
            shape = parameter.shape
        else:
            shape = (len(array), array[:1].size)
        value = sp.ImmutableMatrix(*shape, entries)
    sizes = zip(map(sp.sympify, value.shape), parameter.shape, strict=True)
    if any(expected.is_Integer and actual != expected for actual, expected in sizes):
        raise Error(
            f"The direction for {name} has the shape {value.shape}, but {name} has {parameter.shape}."
        )
    return value


def _convert_direction_scalar(name: str, value: object) -> sp.Expr:
    if isinstance(value, sp.Expr | numbers.Real):
        entry = convert_to_expression(value)
        if isinstance(entry, sp.Expr) and not (
            entry.is_Matrix or entry.has(sp.nan, sp.oo, -sp.oo, sp.zoo, sp.I)
        ):
            return entry
    raise Error(f"The direction for {name} contains {value!r}. Give finite real numbers or symbols.")
