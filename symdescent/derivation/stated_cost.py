"""The cost in the notation in which it was stated: a sum stays a sum, a norm a norm, and a trace a trace."""

import contextlib
import re
from typing import NamedTuple

import sympy as sp
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.derivation.matrix_notation import MatrixNotationConverter, NoMatrixFormError
from symdescent.derivation.nodes import InnerProduct, MatrixRow, Norm, Ones
from symdescent.derivation.user_symbols import UserSymbolMapper, make_sympy_reduction
from symdescent.frontend import notation
from symdescent.ir.construction import rebuild_node
from symdescent.ir.index_form import (
    IndexForm,
    IndexSum,
    Loops,
    Reduction,
    find_free_indices,
    find_referenced_names,
)
from symdescent.ir.primitives import PRIMITIVES

type TermOrder = tuple[frozenset[str], ...]  # the names in each term of one sum

_TOKEN_PATTERN = re.compile(r"`[^`]*`|[\d.]+(?:[eE][-+]?\d+)?|\w+\s*\(|\w+|\S")
_SUM_TYPES = (notation.SumOf, notation.MeanOf, sp.Sum, sp.Product)
_NON_ALGEBRAIC_TYPES = (
    *_SUM_TYPES, notation.NormOf, notation.Entrywise, notation.MatrixProduct, notation.Transposed,
    ElementwiseApplyFunction,
)  # fmt: skip


class StatedCost(NamedTuple):
    """The cost before lowering. `text` is empty if it was stated in SymPy, which sorts a sum's terms."""

    expr: sp.Basic
    text: str = ""


def build_cost_formula_for_display(
    form: IndexForm, stated: StatedCost | None = None, *, keep_matrix_products: bool = False
) -> sp.Expr:
    """Return the cost in the user's symbols, with norms and inner products where `stated` has no sum.

    With `keep_matrix_products`, a stated product inside a sum is (Xw)ᵢ, and not a sum of its own.
    """
    symbols = UserSymbolMapper(form, form.arrays, {})
    expr = sp.S.Zero if stated is None else stated.expr
    if expr.has(sp.Trace) and not (algebra := _convert_matrix_norms_to_display_nodes(expr)).has(
        *_NON_ALGEBRAIC_TYPES
    ):
        return algebra
    converter = MatrixNotationConverter(symbols)
    stated_sums = [collect_term_symbol_names(node) & form.arrays.keys() for node in expr.atoms(*_SUM_TYPES)]

    def convert(node: sp.Basic) -> sp.Basic:
        if not node.has(Reduction):
            return symbols.convert_index_formula(node)
        if not isinstance(node, Reduction):
            return rebuild_node(node, list(map(convert, node.args)))
        names = find_referenced_names(node) & form.arrays.keys()
        array_names = {name for name in names if form.arrays[name].axes}
        is_stated_as_sum = any(
            array_names == {name for name in sum_names if form.arrays[name].axes} for sum_names in stated_sums
        )
        if not is_stated_as_sum and (stated or not form.parameters or any(a.axes for a in form.parameters)):
            with contextlib.suppress(NoMatrixFormError):
                matrix_form = converter.convert_expression(node, ())
                has_unstated_ones = matrix_form.has(Ones) and (stated is None or stated_sums)
                if matrix_form.has(InnerProduct, Norm) and not (
                    has_unstated_ones or matrix_form.has(MatrixRow)
                ):
                    return matrix_form
        if keep_matrix_products and expr.has(notation.MatrixProduct, sp.MatMul) and not expr.has(sp.Sum):
            return convert_products(node, ())
        return symbols.convert_index_formula(node)

    def convert_products(node: sp.Basic, enclosing_loops: Loops) -> sp.Basic:
        if not node.has(IndexSum) or not (
            isinstance(node, IndexSum | sp.Add | sp.Mul | sp.Pow) or node.func in PRIMITIVES
        ):
            return symbols.convert_index_formula(node)
        if not isinstance(node, IndexSum):
            return rebuild_node(node, [convert_products(child, enclosing_loops) for child in node.args])
        loops = tuple(loop for loop in enclosing_loops if loop.index in find_free_indices(node))
        if len(loops) in (1, 2) and all(loop.first == 0 for loop in loops):
            with contextlib.suppress(NoMatrixFormError):
                product = converter.convert_expression(node, loops)
                if product.is_MatMul and not product.has(Ones, MatrixRow):
                    return MatrixElement(product, loops[0].index, loops[1].index if loops[1:] else 0)
        body = convert_products(node.body, (*enclosing_loops, node.loop))
        return make_sympy_reduction(sp.Sum, body, *map(symbols.convert_index_formula, node.loop))

    return convert(form.expr)


def _convert_matrix_norms_to_display_nodes(expr: sp.Basic) -> sp.Basic:
    return expr.xreplace(
        {
            node: Norm(node.args[0], node.args[2])
            for node in expr.atoms(notation.NormOf)
            if node.args[0].is_Matrix and node.args[1] == notation.ALL_AXES and node.args[2] in (1, 2)
        }
    )


def collect_term_symbol_names(term: sp.Basic) -> frozenset[str]:
    return frozenset(symbol.name for symbol in term.atoms(sp.Symbol, sp.MatrixSymbol))


def parse_written_order_of_summands(text: str, names: frozenset[str]) -> list[TermOrder]:
    """List each sum of terms in `text`, as the members of `names` that its terms contain."""
    orders = []
    open_sums: list[list[set[str]]] = [[set()]]  # one per open bracket
    previous = "("
    for token in _TOKEN_PATTERN.findall(f"{text})"):
        if token[-1] in "([":
            open_sums.append([set()])
        elif token in ")]," and open_sums:
            terms = open_sums.pop()
            if len(terms) > 1:
                orders.append(tuple(map(frozenset, terms)))
            if open_sums:
                open_sums[-1][-1].update(*terms)
            if token == ",":
                open_sums.append([set()])
        elif token in "+-−" and previous[-1] not in "([,*/^@+-−=" and open_sums:
            open_sums[-1].append(set())
        elif token.strip("`") in names and open_sums:
            open_sums[-1][-1].add(token.strip("`"))
        previous = token
    return orders
