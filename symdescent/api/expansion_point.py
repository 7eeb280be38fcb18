"""Parsing and validation of `at`, the center of a Taylor expansion."""

from collections.abc import Collection, Mapping

import numpy as np
import sympy as sp

from symdescent.api.arguments import get_symbol_name
from symdescent.errors import Error
from symdescent.frontend import parser
from symdescent.frontend.notation import convert_to_expression


def parse_expansion_point(at: object) -> dict[str, sp.Basic]:
    """Return the center of each variable by name, as a scalar, an array symbol or an explicit array."""
    if not isinstance(at, Mapping) or not at:
        raise Error(f"at maps each variable to the value to expand about, as in {{'x': 0}}; not {at!r}.")
    return {get_symbol_name(name): _parse_center(get_symbol_name(name), value) for name, value in at.items()}


def check_expansion_variables(names: Collection[str], variable_names: Collection[str]) -> None:
    for name in names:
        if name not in variable_names:
            raise Error(
                f"at gives {name}, which is not one of the variables: {', '.join(variable_names) or 'none'}."
            )


def _parse_center(name: str, value: object) -> sp.Basic:
    if isinstance(value, np.ndarray | np.generic | sp.MatrixBase | sp.NDimArray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        try:
            return sp.Array([_parse_center(name, entry) for entry in value])
        except ValueError as error:
            raise Error(f"The center of {name} is not an array of numbers or symbols. {error}") from None
    if isinstance(value, sp.IndexedBase):
        return value
    center = parser.parse_expression(value) if isinstance(value, str) else convert_to_expression(value)
    if not isinstance(center, sp.Expr) or (center.is_number and not center.is_real):
        raise Error(f"The center of {name} must be a finite real number or a symbol, not {value}.")
    return center
