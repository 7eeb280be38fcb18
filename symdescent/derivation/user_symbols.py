"""Conversion from the symbols of the index form to the user's symbols."""

import functools
from collections.abc import Mapping

import sympy as sp

from symdescent.derivation.nodes import IndexNotationMatrix, UnitStep
from symdescent.ir.construction import rebuild_node
from symdescent.ir.index_form import (
    ArrayDeclaration,
    IndexForm,
    IndexProduct,
    Loops,
    Reduction,
    get_reference_name,
)
from symdescent.ir.undefined_functions import convert_to_sympy_derivative, is_undefined_partial


class UserSymbolMapper:
    """`arrays` has the axes of every name, and `display_names` the printed names of the intermediates."""

    def __init__(
        self, form: IndexForm, arrays: Mapping[str, ArrayDeclaration], display_names: Mapping[str, str]
    ) -> None:
        self.form = form
        self.arrays = arrays
        self.display_names = display_names
        self.convert_index_formula = functools.cache(self._convert_index_formula_uncached)

    def get_symbol(self, name: str) -> sp.Expr:
        """Return a Symbol for a scalar, and a MatrixSymbol for a vector or a matrix."""
        original = self.form.original_symbols.get(name)
        shape = self.arrays[name].shape if name in self.arrays else ()
        if isinstance(original, sp.MatrixSymbol):
            return original
        if shape:
            row_count, *trailing_sizes = map(self.convert_index_formula, shape)
            return sp.MatrixSymbol(self.display_names.get(name, name), row_count, sp.Mul(*trailing_sizes))
        if original is None and name in self.form.sizes:
            return sp.Symbol(name, integer=True, positive=True)
        return sp.Symbol(self.display_names.get(name, name)) if original is None else original

    def build_index_notation_matrix(self, entry: sp.Expr, rows: Loops, columns: Loops) -> IndexNotationMatrix:
        axes = (sp.Tuple(*(sp.Tuple(*loop) for loop in loops)) for loops in (rows, columns))
        return IndexNotationMatrix(*map(self.convert_index_formula, (entry, *axes)))

    def _convert_index_formula_uncached(self, expr: sp.Basic) -> sp.Basic:
        """Convert an index formula to the user's symbols and to SymPy's `Sum` and `Product`."""
        if expr.is_Indexed:
            name = get_reference_name(expr)
            subscripts = tuple(map(self.convert_index_formula, expr.indices))
            original = self.form.original_symbols.get(name)
            if original is not None and isinstance(original, sp.MatrixSymbol):
                return original[(*subscripts, 0)[:2]]
            if original is not None and isinstance(original, sp.IndexedBase):
                return original[subscripts]
            return sp.IndexedBase(self.display_names.get(name, name))[subscripts]
        if expr.is_Symbol:
            return expr if expr.is_integer else self.get_symbol(expr.name)
        if not expr.args:
            return expr
        arguments = list(map(self.convert_index_formula, expr.args))
        if isinstance(expr, Reduction):
            return make_sympy_reduction(sp.Product if isinstance(expr, IndexProduct) else sp.Sum, *arguments)
        return rebuild_node_for_display(expr, arguments)


def rebuild_node_for_display(expr: sp.Basic, arguments: list[sp.Basic]) -> sp.Basic:
    if expr.func is sp.Heaviside and expr.args[1] == sp.S.Half:
        return UnitStep(arguments[0], evaluate=False)
    if is_undefined_partial(expr):
        return convert_to_sympy_derivative(expr.func, arguments)
    return rebuild_node(expr, arguments)


def make_sympy_reduction(node_type: type[sp.Expr], body: sp.Expr, *loop: sp.Expr) -> sp.Expr:
    """Bypass SymPy's constructor, whose folding of the body into Piecewise branches is expensive."""
    body, *limits = body.args if isinstance(body, node_type) else [body]
    reduction = sp.Expr.__new__(node_type, body, *limits, sp.Tuple(*loop))
    reduction.is_commutative = True
    return reduction
