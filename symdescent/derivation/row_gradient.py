"""The cost of one data row, whose gradient stochastic gradient descent follows."""

import dataclasses
import functools

import sympy as sp

from symdescent.autodiff.minibatches import build_minibatch_cost
from symdescent.derivation.symbolic_derivatives import SymbolicDerivatives
from symdescent.ir.data_rows import find_row_spans
from symdescent.ir.index_form import IndexForm, get_reference_name, make_entry
from symdescent.ir.subscript_bounds import iterate_array_accesses
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions


@functools.lru_cache(maxsize=64)
def build_row_cost_derivatives(form: IndexForm) -> SymbolicDerivatives:
    """Differentiate Jᵢ, the cost of a mini-batch of row i. The full cost is the mean of the Jᵢ."""
    batch = build_minibatch_cost(form, True)
    name_generator = form.name_generator.copy()
    row_span = find_row_spans(form, iterate_array_accesses(form.expr))[0]
    row_index = name_generator.make_loop(row_span).index
    name_generator.indices_by_span[row_span].remove(row_index)
    row = sp.Symbol(row_index.name)  # a constant in Jᵢ, so it must not be an integer (index) symbol

    def inline_precomputed_sum(node: sp.Basic) -> sp.Basic:
        name = get_reference_name(node) if node.is_Indexed or node.is_Symbol else ""
        return batch.precomputed_sums[name].expr if name in batch.precomputed_sums else node

    expr = rewrite_bottom_up(batch.form.expr, inline_precomputed_sum)
    row_form = dataclasses.replace(
        form,
        expr=substitute_subexpressions(expr, {make_entry(batch.batch_rows_name, 0): row - row_span[0]}),
        name_generator=name_generator,
        original_symbols={**form.original_symbols, row.name: row_index},
    )
    derivatives = SymbolicDerivatives(row_form)
    cost_name = derivatives.index_derivatives.cost_statement.target_name
    derivatives.index_derivatives.display_names[cost_name] += f"_{row.name}"
    return derivatives
