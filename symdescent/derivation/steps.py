"""A derivation as data: the definitions and equations that lead from a cost to its derivatives.

A cost with few intermediates, or one chain of them, is differentiated under the summation sign.
One with layers of matrices is differentiated in reverse mode, which is backpropagation.
"""

import itertools
from functools import cached_property

import sympy as sp

from symdescent.derivation.calculus_rules import list_derivative_caveats
from symdescent.derivation.chain_rule_steps import (
    add_backpropagation_steps,
    add_forward_chain_rule_steps,
    add_second_order_chain_rule_steps,
)
from symdescent.derivation.definition_steps import (
    add_definition_steps,
    add_matrix_definition_steps,
    add_primitive_derivative_steps,
)
from symdescent.derivation.intermediate_names import get_output_loops
from symdescent.derivation.nodes import PartialDerivative
from symdescent.derivation.result_steps import add_result_steps, build_gradient_descent_updates
from symdescent.derivation.stated_cost import StatedCost
from symdescent.derivation.step_recorder import StepRecorder
from symdescent.derivation.symbolic_derivatives import SymbolicDerivatives
from symdescent.ir.index_form import find_free_indices, get_subscripts


class DerivationBuilder:
    """Builds the steps to the gradient for `order` 1, and continues to the Hessian for `order` 2."""

    def __init__(self, derivatives: SymbolicDerivatives, order: int, stated: StatedCost | None) -> None:
        self._derivatives = derivatives
        recorder = StepRecorder(derivatives)
        add_definition_steps(recorder, stated)
        add_primitive_derivative_steps(recorder, recorder.body_by_statement.values())
        if recorder.is_backpropagated:
            _add_reverse_mode_gradient_steps(recorder)
        else:
            _add_forward_mode_gradient_steps(recorder)
        add_result_steps(recorder, [(name,) for name in derivatives.parameter_names])
        self.updates = build_gradient_descent_updates(recorder) if order == 1 else []
        if order == 2:
            _add_hessian_steps(recorder)
        self.steps = recorder.steps
        index_derivatives = derivatives.index_derivatives
        self.notes = list_derivative_caveats(
            index_derivatives.stabilized_formulas, index_derivatives.builder.parameter_dependent_names, order
        )

    @cached_property
    def ranges(self) -> list[sp.Tuple]:
        """(index, first, last) for each index, except a summation index whose limits depend on another."""
        rhs_symbols = sp.Tuple(*(step.rhs for step in self.steps)).atoms(sp.Symbol)
        lhs_symbols = sp.Tuple(*(step.lhs for step in self.steps)).atoms(sp.Symbol)
        indices_by_span = self._derivatives.index_derivatives.builder.name_generator.indices_by_span
        return [
            self._derivatives.user_symbols.convert_index_formula(sp.Tuple(index, *span))
            for span, indices in indices_by_span.items()
            for index in indices
            if index in lhs_symbols or (index in rhs_symbols and not find_free_indices(sp.Tuple(*span)))
        ]


def _add_forward_mode_gradient_steps(recorder: StepRecorder) -> None:
    cost_symbol = recorder.index_derivatives.cost_symbol
    for name in recorder.symbolic_derivatives.parameter_names:
        (variable,), scope = recorder.make_generic_array_entries(name)
        lhs = PartialDerivative(cost_symbol, variable)
        cost_body = recorder.index_derivatives.build_intermediate_definition(cost_symbol, scope)
        add_forward_chain_rule_steps(recorder, lhs, cost_body, variable, scope)
        gradient = recorder.symbolic_derivatives.build_derivative_index_formula(name)
        recorder.add_index_form_step("substitute", lhs, gradient.entry)


def _add_reverse_mode_gradient_steps(recorder: StepRecorder) -> None:
    adjoints = {}
    for statement in reversed(recorder.index_derivatives.displayed_statements):
        scope = get_output_loops(statement)
        adjoints[statement.target, scope] = add_backpropagation_steps(recorder, statement.target, scope)
    for name in recorder.symbolic_derivatives.parameter_names:
        (variable,), scope = recorder.make_generic_array_entries(name)
        adjoints[variable, scope] = add_backpropagation_steps(recorder, variable, scope)
    if recorder.symbolic_derivatives.has_only_scalar_parameters:
        return
    step_count = len(recorder.steps)
    cost_symbol = recorder.index_derivatives.cost_symbol
    is_complete = add_matrix_definition_steps(recorder) and all(
        recorder.add_matrix_form_step(PartialDerivative(cost_symbol, variable), adjoint, scope)
        for (variable, scope), adjoint in adjoints.items()
        if scope
    )
    if not is_complete:  # a partial backward pass would only repeat some of the steps
        del recorder.steps[step_count:]


def _add_hessian_steps(recorder: StepRecorder) -> None:
    derivatives = recorder.symbolic_derivatives
    upper_blocks = list(itertools.combinations_with_replacement(derivatives.parameter_names, 2))
    nonzero_blocks = [
        names for names in upper_blocks if derivatives.build_derivative_index_formula(*names).entry != 0
    ]
    blocks = nonzero_blocks or upper_blocks[:1]
    if recorder.has_nested_intermediates:
        add_second_order_chain_rule_steps(recorder)
    for row_name, column_name in blocks:
        (row_variable, column_variable), scope = recorder.make_generic_array_entries(row_name, column_name)
        lhs = PartialDerivative(recorder.index_derivatives.cost_symbol, row_variable, column_variable)
        if not recorder.has_nested_intermediates:
            subscripts = get_subscripts(row_variable)
            gradient_entry = recorder.index_derivatives.build_gradient_entry_at(row_name, subscripts, scope)
            add_primitive_derivative_steps(recorder, [gradient_entry])
            add_forward_chain_rule_steps(
                recorder, lhs, gradient_entry, column_variable, scope, "differentiate again"
            )
        hessian = derivatives.build_derivative_index_formula(row_name, column_name)
        recorder.add_index_form_step("substitute", lhs, hessian.entry)
    add_result_steps(recorder, blocks)
