"""The gradient of each row's cost. The full cost is the mean of the rows' costs."""

import dataclasses
import itertools

import sympy as sp

from symdescent.autodiff.kernel_programs import build_jacobian_program
from symdescent.autodiff.minibatches import build_minibatch_cost
from symdescent.errors import Error
from symdescent.ir.index_form import ExpressionBlock, IndexForm, get_reference_name
from symdescent.ir.program import Program
from symdescent.ir.traversal import Visitor, rewrite


def build_row_gradients_program(form: IndexForm) -> Program:
    """The program [the cost of each row (n), their transposed Jacobian (d×n)]."""
    try:
        batch = build_minibatch_cost(form, True)
    except Error:
        raise Error(
            "Row gradients need a cost that is linear in its sums over the rows of the data, such as "
            "mean(loss) + penalty. Use gradient(x) for any other cost."
        ) from None
    name_generator = batch.form.name_generator.copy()
    used_indices = list(itertools.chain(*name_generator.indices_by_span.values()))
    row_loop = name_generator.make_loop((sp.S.Zero, batch.row_count - 1), used_indices)

    def replace_batch_reference(node: sp.Basic, _: Visitor) -> sp.Basic | None:
        name = get_reference_name(node) if node.is_Indexed or node.is_Symbol else ""
        if name in batch.precomputed_sums:
            return batch.precomputed_sums[name].expr
        return row_loop.index if name == batch.batch_rows_name else None

    row_costs = ExpressionBlock(rewrite(batch.form.expr, replace_batch_reference), (row_loop,))
    return build_jacobian_program(dataclasses.replace(form, name_generator=name_generator), (row_costs,))
