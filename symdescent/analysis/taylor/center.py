"""The center of a Taylor expansion, validated against a cost and expressed in its index form's symbols."""

import dataclasses
import itertools
from collections.abc import Mapping

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.analysis.sympy_conversion import unroll_reductions_within_spans
from symdescent.derivation.matrix_algebra import multiply_scalars_and_matrices
from symdescent.derivation.nodes import Ones, OrderedMatrixSum
from symdescent.derivation.user_symbols import UserSymbolMapper
from symdescent.errors import Error
from symdescent.ir import special_functions
from symdescent.ir.index_form import ArrayDeclaration, IndexForm, get_reference_name, make_entry, make_scalar
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions

# A polynomial shows these by name, and every other special function by its definition.
_UNEXPANDED_FUNCTIONS = (
    special_functions.Sigmoid,
    special_functions.Softplus,
    special_functions.LogNormalCdf,
    special_functions.InverseMills,
)


class ExpansionCenter:
    """The center of an array is a scalar that is broadcast, the symbol of an array, or an explicit array."""

    def __init__(self, form: IndexForm, center_by_name: Mapping[str, sp.Basic]) -> None:
        self.form = form
        self.center_by_name = center_by_name
        self.center_by_reference: dict[sp.Expr, sp.Expr] = {}  # scalars, and entries of explicit arrays
        self.explicit_array_names = [
            name for name, center in center_by_name.items() if isinstance(center, sp.NDimArray)
        ]
        self.has_symbolic_array = any(
            form.arrays[name].axes and name not in self.explicit_array_names for name in center_by_name
        )
        self.sizes: dict[sp.Expr, int] = {}  # determined by the explicit arrays
        self._original_symbols = dict(form.original_symbols)
        self._arrays = dict(form.arrays)
        for name, center in center_by_name.items():
            if name in self.explicit_array_names:
                self._add_explicit_array_center(form.arrays[name], center)
            elif not form.arrays[name].axes:
                self.center_by_reference[make_scalar(name)] = self._convert_scalar_center(name, center)
            elif not center.is_number:
                self._add_symbolic_array_center(form.arrays[name], center)
        extended_form = dataclasses.replace(form, original_symbols=self._original_symbols)
        self.user_symbols = UserSymbolMapper(extended_form, self._arrays, {})

    def get_center_of_reference(self, reference: sp.Expr) -> sp.Expr | None:
        """Return None if `reference` is not a variable of the expansion."""
        name = get_reference_name(reference)
        if name not in self.center_by_name or reference in self.center_by_reference or reference.is_Symbol:
            return self.center_by_reference.get(reference)
        if name in self.explicit_array_names:
            raise Error(
                f"The subscript of {reference} depends on the data. Expand {name} about a symbol or a scalar."
            )
        center = self.center_by_name[name]
        return center if center.is_number else make_entry(center.name, *reference.indices)

    def convert_to_user_symbols(self, expr: sp.Expr) -> sp.Expr:
        return self.user_symbols.convert_index_formula(rewrite_bottom_up(expr, _expand_special_function))

    def unroll_explicit_arrays(self, expr: sp.Expr) -> sp.Expr:
        spans = [span for name in self.explicit_array_names for span in self.form.arrays[name].axes]
        return unroll_reductions_within_spans(expr, spans, self.sizes)

    def convert_center_to_scalar_or_matrix(self, name: str) -> sp.Expr:
        """Return the center of the variable `name`, as a scalar or a matrix in the user's symbols."""
        variable, center = self.user_symbols.get_symbol(name), self.center_by_name[name]
        if not variable.is_Matrix:
            return self.convert_to_user_symbols(self.center_by_reference[make_scalar(name)])
        if name in self.explicit_array_names:
            entries = [
                value for key, value in self.center_by_reference.items() if get_reference_name(key) == name
            ]
            column = sp.ImmutableMatrix(list(map(self.convert_to_user_symbols, entries)))
            return column.reshape(center.shape[0], len(entries) // center.shape[0])
        if not center.is_number:
            return self.user_symbols.get_symbol(center.name)
        if center.is_zero:
            return sp.ZeroMatrix(*variable.shape)
        return multiply_scalars_and_matrices(center, Ones(*variable.shape))

    def build_displacement(self, name: str) -> sp.Expr:
        """Return the variable `name` minus its center."""
        variable, center = self.user_symbols.get_symbol(name), self.convert_center_to_scalar_or_matrix(name)
        if not variable.is_Matrix:
            return variable - center
        if isinstance(center, sp.ZeroMatrix):
            return variable
        return OrderedMatrixSum(variable, multiply_scalars_and_matrices(sp.S.NegativeOne, center))

    def _convert_scalar_center(self, name: str, center: sp.Basic) -> sp.Expr:
        if center.is_Matrix or isinstance(center, sp.IndexedBase) or not isinstance(center, sp.Expr):
            raise Error(f"{name} is a scalar, so it cannot be expanded about {center}.")
        scalars = {
            leaf: make_scalar(str(leaf)) for leaf in center.atoms(sp.Symbol, sp.Indexed, MatrixElement)
        }
        for leaf, scalar in scalars.items():
            self._original_symbols.setdefault(scalar.name, leaf)
        return substitute_subexpressions(center, scalars)

    def _add_symbolic_array_center(self, array: ArrayDeclaration, center: sp.Basic) -> None:
        if not isinstance(center, sp.Symbol | sp.MatrixSymbol | sp.IndexedBase):
            raise Error(
                f"{array.name} is an array. Expand it about a symbol, a number or an array, not {center}."
            )
        shape = UserSymbolMapper(self.form, self._arrays, {}).get_symbol(array.name).shape
        if center.is_Matrix and (
            list(map(str, center.shape)) != list(map(str, shape)) or any(first for first, _ in array.axes)
        ):
            raise Error(
                f"The indices of {center}, of shape {center.shape}, do not match those of {array.name}, "
                f"of shape {shape}. Give the center as a name."
            )
        if self._arrays.setdefault(center.name, ArrayDeclaration(center.name, array.axes)).axes != array.axes:
            raise Error(
                f"{center} occurs in the cost with a different shape than {array.name}. Use another name."
            )
        if center.is_Symbol and self.form.original_symbols[array.name].is_Matrix:
            center = sp.MatrixSymbol(center.name, *shape)
        self._original_symbols.setdefault(center.name, center)

    def _add_explicit_array_center(self, array: ArrayDeclaration, center: sp.NDimArray) -> None:
        shape = center.shape[:1] if len(array.axes) == 1 and center.shape[1:] == (1,) else center.shape
        for length, size in zip(array.shape, shape, strict=False):
            offset, symbol = length.as_coeff_Add()
            if symbol.is_Symbol:
                self.sizes.setdefault(symbol, size - offset)
        if tuple(length.subs(self.sizes) for length in array.shape) != shape:
            raise Error(f"{array.name} has the shape {array.shape}, but its center has the shape {shape}.")
        ranges = (range(first, first + size) for (first, _), size in zip(array.axes, shape, strict=True))
        for subscripts, value in zip(itertools.product(*ranges), sp.flatten(center.tolist()), strict=True):
            entry = make_entry(array.name, *subscripts)
            self.center_by_reference[entry] = self._convert_scalar_center(array.name, value)


def _expand_special_function(node: sp.Basic) -> sp.Basic:
    if isinstance(node, special_functions.SpecialFunction) and not isinstance(node, _UNEXPANDED_FUNCTIONS):
        return node._eval_expand_func()
    return node
