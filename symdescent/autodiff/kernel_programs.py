"""The programs that a kernel can compute. Their outputs are concatenated in one flat vector.

With d parameters and m residuals:

    value           [J]
    gradient        [J, ∇J (d)]
    hessian         [J, ∇J (d), H (d×d)]
    hvp             [Hv (d)]
    entries         [r (m)]
    jacobian        [r (m), the transposed Jacobian (d×m)]
    gauss_newton    [Σr², 2 Jᵀr (d), 2 JᵀJ (d×d)]
"""

import sympy as sp

from symdescent.autodiff import passes
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import ExpressionBlock, IndexForm, make_entry
from symdescent.ir.parameter_layout import compute_row_major_index
from symdescent.ir.program import Program, eliminate_dead_statements, select_outputs
from symdescent.ir.traversal import substitute_subexpressions
from symdescent.transforms.loop_rerolling import (
    build_table_lookup,
    pack_scalar_parameters,
    reroll_expression,
    reroll_terms,
)
from symdescent.transforms.stability import insert_numerical_guards


def build_value_program(form: IndexForm) -> Program:
    return _build_guarded_cost_program(form, derivative_order=0)


def build_gradient_program(form: IndexForm) -> Program:
    return eliminate_dead_statements(
        passes.add_gradient(_build_guarded_cost_program(form, derivative_order=1))
    )


def build_hessian_program(form: IndexForm) -> Program:
    return eliminate_dead_statements(
        passes.add_gradient_and_hessian(_build_guarded_cost_program(form, derivative_order=2))
    )


def build_hvp_program(form: IndexForm) -> Program:
    return select_outputs(
        passes.add_hessian_vector_product(_build_guarded_cost_program(form, derivative_order=2)), "hvp"
    )


def build_expression_values_program(form: IndexForm, blocks: tuple[ExpressionBlock, ...]) -> Program:
    """The values of `blocks`, concatenated. Their loop nests must be rectangular."""
    return _build_guarded_expressions_program(form, blocks, derivative_order=0)


def build_jacobian_program(form: IndexForm, blocks: tuple[ExpressionBlock, ...]) -> Program:
    return eliminate_dead_statements(
        passes.add_transposed_jacobian(_build_guarded_expressions_program(form, blocks, derivative_order=1))
    )


def build_gauss_newton_program(form: IndexForm, blocks: tuple[ExpressionBlock, ...]) -> Program:
    program = passes.add_gauss_newton_model(
        _build_guarded_expressions_program(form, blocks, derivative_order=1)
    )
    return select_outputs(program, "value", "gradient", "hessian")


def _build_guarded_cost_program(form: IndexForm, derivative_order: int) -> Program:
    """The program with the output "value", guarded for derivatives up to `derivative_order`."""
    packed_form, packed_entries = pack_scalar_parameters(form)
    builder = ProgramBuilder(packed_form)
    guarded = insert_numerical_guards(form.expr, form.parameter_names, derivative_order)
    rerolled = reroll_expression(builder, substitute_subexpressions(guarded, packed_entries))
    cost = builder.flatten_to_reference(rerolled, label="cost")
    builder.add_statement(make_entry(builder.declare_output("value", "J")), cost)
    return builder.build()


def _build_guarded_expressions_program(
    form: IndexForm, blocks: tuple[ExpressionBlock, ...], derivative_order: int
) -> Program:
    """The program with the output "entries", guarded for derivatives up to `derivative_order`."""
    packed_form, packed_entries = pack_scalar_parameters(form)
    builder = ProgramBuilder(packed_form)
    indexed_blocks: list[tuple[ExpressionBlock, sp.Expr]] = []  # each with its subscript in the output
    scalars_by_offset: dict[int, sp.Expr] = {}
    entry_count = sp.S.Zero
    for expr, loops in blocks:
        guarded = insert_numerical_guards(expr, form.parameter_names, derivative_order)
        block = ExpressionBlock(substitute_subexpressions(guarded, packed_entries), loops)
        shape = tuple(loop.length for loop in loops)
        if loops or not entry_count.is_Integer:
            flat_index = compute_row_major_index((loop.index - loop.first for loop in loops), shape)
            indexed_blocks.append((block, entry_count + flat_index))
        else:
            scalars_by_offset[int(entry_count)] = block.expr
        entry_count += sp.Mul(*shape)
    scalar_offsets = list(scalars_by_offset)
    for block, term_indices in reroll_terms(builder, list(scalars_by_offset.values())):
        offsets = [scalar_offsets[index] for index in term_indices]
        subscript = build_table_lookup(builder, offsets, block.loops[0]) if block.loops else offsets[0]
        indexed_blocks.append((block, subscript))
    references = [
        builder.flatten_to_reference(reroll_expression(builder, block.expr), block.loops, "r")
        for block, _ in indexed_blocks
    ]
    name = builder.declare_output("entries", "entries", [entry_count])
    builder.write_once_outputs.add(name)
    for reference, (block, subscript) in zip(references, indexed_blocks, strict=True):
        builder.add_statement(make_entry(name, subscript), reference, block.loops)
    return builder.build()
