"""Converts an index form to expressions that SymPy's algebra accepts, and reads its sign assumptions."""

from collections.abc import Collection, Mapping

import sympy as sp

from symdescent.ir.index_form import IndexForm, IndexSum, Reduction, Span
from symdescent.ir.traversal import Visitor, rewrite, substitute_subexpressions

_MAX_FINITE_FLOAT = 1e308  # a larger SymPy Float may overflow a Python float


def replace_leaves_with_symbols(expr: sp.Expr) -> tuple[sp.Expr, dict[sp.Expr, sp.Expr]]:
    """Replace floats by rationals, and references and reductions by new symbols. Also return the inverse."""
    symbol_by_leaf: dict[sp.Expr, sp.Expr] = {}
    traversal = sp.preorder_traversal(expr)
    for node in traversal:
        if node.is_Indexed or node.is_Symbol or isinstance(node, Reduction):
            symbol_by_leaf.setdefault(node, sp.Dummy(real=True))
            traversal.skip()
    rationals = {
        number: sp.Rational(repr(float(number)))
        for number in expr.atoms(sp.Float)
        if abs(number) < _MAX_FINITE_FLOAT
    }
    leaf_by_symbol = {symbol: leaf for leaf, symbol in symbol_by_leaf.items()}
    return substitute_subexpressions(expr, rationals | symbol_by_leaf), leaf_by_symbol


def get_declared_signs(form: IndexForm) -> dict[str, int]:
    """Map each name that is declared nonnegative to 1, and each that is declared nonpositive to -1."""
    labels = {name: getattr(symbol, "label", symbol) for name, symbol in form.original_symbols.items()}
    return {
        name: 1 if label.is_nonnegative else -1
        for name, label in labels.items()
        if label.is_Symbol and (label.is_nonnegative or label.is_nonpositive)
    }


def unroll_reductions_within_spans(
    expr: sp.Expr, spans: Collection[Span], sizes: Mapping[sp.Expr, int]
) -> sp.Expr:
    """Substitute `sizes`, and unroll each sum or product whose range lies within one of `spans`."""
    spans = [substitute_subexpressions(sp.Tuple(*span), sizes) for span in spans]

    def unroll(node: sp.Basic, visit: Visitor) -> sp.Basic | None:
        if node.is_Indexed:
            return node
        if not isinstance(node, Reduction):
            return None
        index, first, last = node.loop
        if not (
            first.is_Integer and last.is_Integer and any(low <= first and last <= high for low, high in spans)
        ):
            return None
        terms = (
            visit(substitute_subexpressions(node.body, {index: value})) for value in range(first, last + 1)
        )
        return sp.Add(*terms) if isinstance(node, IndexSum) else sp.Mul(*terms)

    return rewrite(substitute_subexpressions(expr, sizes), unroll)
