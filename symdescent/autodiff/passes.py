"""Differentiation passes. Each maps a `Program` to a new one with further outputs."""

from collections.abc import Iterable

import sympy as sp

from symdescent.autodiff.structured_jacobians import GradientOuterProduct, JacobianBuilder
from symdescent.autodiff.sweeps import (
    build_gradient_minimizing_row_passes,
    run_forward_sweep,
    run_reverse_sweep,
)
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import IndexForm, get_reference_name, get_subscripts, make_entry
from symdescent.ir.program import Program


def add_gradient(program: Program) -> Program:
    """Add "gradient", the gradient of the output "value"."""
    builder = ProgramBuilder.from_program(program)
    builder.named_outputs["gradient"] = tuple(
        build_gradient_minimizing_row_passes(builder, _get_cost_expression(program))
    )
    return builder.build()


def add_gradient_and_hessian(program: Program) -> Program:
    """Add "gradient" and "hessian", the derivatives of the output "value"."""
    builder = ProgramBuilder.from_program(program)
    jacobians = JacobianBuilder(builder)
    sweep = run_reverse_sweep(builder, _get_cost_expression(program))
    builder.named_outputs["gradient"] = tuple(sweep.gradient_names.values())
    _add_hessian_output(jacobians, jacobians.build_hessian_outer_products(sweep.adjoints))
    return builder.build()


def add_hessian_vector_product(program: Program) -> Program:
    """Add "hvp", the Hessian of the output "value" times a direction, by forward-over-reverse mode."""
    builder = ProgramBuilder.from_program(program)
    gradient_names = run_reverse_sweep(builder, _get_cost_expression(program)).gradient_names
    seed_names = {
        array.name: builder.declare_array(f"v_{array.name}", array.axes) for array in builder.form.parameters
    }
    builder.direction_names = tuple(seed_names.values())
    tangent_names = run_forward_sweep(builder, seed_names)
    builder.named_outputs["hvp"] = tuple(
        tangent_names.get(name) or builder.declare_array("zero", builder.arrays[name].axes)
        for name in gradient_names.values()
    )
    return builder.build()


def add_transposed_jacobian(program: Program) -> Program:
    """Add "jacobian", the transposed Jacobian of the output "entries"."""
    builder = ProgramBuilder.from_program(program)
    jacobians, form = JacobianBuilder(builder), program.form
    (entries_name,) = program.named_outputs["entries"]
    name = builder.declare_output(
        "jacobian", "jacobian", (form.layout.size, program.arrays[entries_name].size)
    )
    builder.write_once_outputs.add(name)
    for statement in program.find_output_statements("entries"):
        for term in jacobians.compute_jacobian_terms(statement.body, statement.loops):
            target = make_entry(
                name, _compute_parameter_flat_index(form, term.parameter_entry), *statement.target.indices
            )
            builder.add_statement(target, term.coefficient, (*statement.loops, *term.loops))
    return builder.build()


def add_gauss_newton_model(program: Program) -> Program:
    """Add "value" Σr², "gradient" 2Jᵀr and "hessian" 2JᵀJ, for the residuals r of the output "entries"."""
    builder = ProgramBuilder.from_program(program)
    jacobians = JacobianBuilder(builder)
    residuals = [(statement.body, statement.loops) for statement in program.find_output_statements("entries")]
    sums = [
        builder.define_intermediate_unless_atomic(residual**2, (), loops) for residual, loops in residuals
    ]
    cost = builder.define_intermediate_unless_atomic(sp.Add(*sums), ())
    builder.add_statement(make_entry(builder.declare_output("value", "J")), cost)
    builder.named_outputs["gradient"] = tuple(run_reverse_sweep(builder, cost).gradient_names.values())
    products = (
        GradientOuterProduct(residual, residual, loops, sp.Integer(2)) for residual, loops in residuals
    )
    _add_hessian_output(jacobians, products)
    return builder.build()


def _get_cost_expression(program: Program) -> sp.Expr:
    (statement,) = program.find_output_statements("value")
    return statement.body


def _compute_parameter_flat_index(form: IndexForm, parameter_entry: sp.Expr) -> sp.Expr:
    name = get_reference_name(parameter_entry)
    axes = zip(get_subscripts(parameter_entry), form.arrays[name].axes, strict=True)
    return sp.sympify(
        form.layout.compute_flat_index(name, [subscript - first for subscript, (first, _) in axes])
    )


def _add_hessian_output(jacobians: JacobianBuilder, products: Iterable[GradientOuterProduct]) -> None:
    builder, form = jacobians.builder, jacobians.builder.form
    terms = jacobians.expand_to_hessian_terms(products)
    name = builder.declare_output("hessian", "H", (form.layout.size, form.layout.size))
    for row_entry, column_entry, loops, value in terms:
        row, column = (
            _compute_parameter_flat_index(form, row_entry),
            _compute_parameter_flat_index(form, column_entry),
        )
        if row_entry == column_entry:
            builder.add_statement(make_entry(name, row, column), 2 * value, loops)
        else:
            shared_value = builder.define_intermediate_unless_atomic(value, loops, label="H")
            builder.add_statement(make_entry(name, row, column), shared_value, loops)
            builder.add_statement(make_entry(name, column, row), shared_value, loops)
