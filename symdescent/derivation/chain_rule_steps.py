"""The steps that apply the chain rule: forward, in reverse (backpropagation), and to second order."""

import itertools
from collections.abc import Iterable

import sympy as sp

from symdescent.autodiff.structured_jacobians import JacobianTerm
from symdescent.derivation.calculus_rules import list_differentiation_rules
from symdescent.derivation.inlining import get_loop_subscripts
from symdescent.derivation.intermediate_names import get_output_loops
from symdescent.derivation.nodes import KroneckerDeltaEntry, PartialDerivative
from symdescent.derivation.quotient_rule import combine_quotient_terms
from symdescent.derivation.simplification import build_sum_with_hoisted_factors
from symdescent.derivation.step_recorder import StepRecorder
from symdescent.ir.index_form import (
    IndexSum,
    Loops,
    find_referenced_names,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.ir.program import Accumulate

_LINEARITY_RULES = ("sum rule", "constant factor")


def add_forward_chain_rule_steps(
    recorder: StepRecorder, lhs: sp.Expr, expr: sp.Expr, variable: sp.Expr, scope: Loops, label: str = ""
) -> None:
    """Differentiate `expr` by linearity, then by the chain rule, then add the inner derivatives.

    `label` precedes the rule names of the first step.
    """
    name = get_reference_name(variable)
    distributed = _push_derivative_inside_sums(recorder, expr, variable)
    if distributed.has(PartialDerivative) and (label or not isinstance(distributed, PartialDerivative)):
        partials = distributed.atoms(PartialDerivative)
        placeholders = {partial: make_entry(name, index) for index, partial in enumerate(partials)}
        rules = list_differentiation_rules(distributed.xreplace(placeholders), [name])
        recorder.add_index_form_step(", ".join([label, *rules] if label else rules), lhs, distributed)
    terms = [
        term
        for term in recorder.index_derivatives.compute_local_jacobian_terms(expr, scope)
        if name in recorder.find_parameters_and_intermediates_read(term.parameter_entry)
    ]
    if distributed.has(PartialDerivative) or all(term.parameter_entry == variable for term in terms):
        rule = _format_rule_names(_list_applicable_rule_names(recorder, expr, name))
        rhs = recorder.index_derivatives.inline_unnamed_intermediates(
            _build_chain_rule_sum(terms, variable), scope
        )
        recorder.add_index_form_step(rule, lhs, _combine_fractions_if_quotient_rule(rule, rhs))
    _add_remaining_chain_partial_steps(recorder, terms, variable)


def _combine_fractions_if_quotient_rule(rule: str, derivative: sp.Expr) -> sp.Expr:
    return combine_quotient_terms(derivative) if "quotient rule" in rule else derivative


def _add_remaining_chain_partial_steps(
    recorder: StepRecorder, terms: list[JacobianTerm], variable: sp.Expr
) -> None:
    """Add the derivative by `variable` of each entry that the chain rule left in `terms`."""
    name = get_reference_name(variable)
    input_names = dict.fromkeys(get_reference_name(term.parameter_entry) for term in terms)
    if name in input_names and get_subscripts(variable) and recorder.register_key_if_new("identity", name):
        (first, second), _ = recorder.make_generic_array_entries(name, name)
        delta = sp.Mul(*map(KroneckerDeltaEntry, get_subscripts(first), get_subscripts(second), strict=True))
        recorder.add_index_form_step("Kronecker delta", PartialDerivative(second, first), delta)
    for input_name in input_names:
        if input_name != name:
            _add_intermediate_derivative_steps(recorder, input_name, name)


def add_backpropagation_steps(recorder: StepRecorder, variable: sp.Expr, scope: Loops) -> sp.Expr:
    """Derive and return the adjoint of `variable` from the adjoints of the intermediates that read it."""
    derivatives = recorder.index_derivatives
    name = get_reference_name(variable)
    symbolic_terms, evaluated_terms, rules = [], [], []
    for reader in (*derivatives.displayed_statements, derivatives.cost_statement):
        body = recorder.body_by_statement[reader]
        if reader.target_name == name or name not in find_referenced_names(body):
            continue
        reader_loops = get_output_loops(reader)
        is_cost = reader is derivatives.cost_statement
        reader_adjoint = sp.S.One if is_cost else PartialDerivative(derivatives.cost_symbol, reader.target)
        terms = [
            term
            for term in derivatives.compute_local_jacobian_terms(
                reader.target, reader_loops, reader.target_name
            )
            if get_reference_name(term.parameter_entry) == name
        ]
        # The symbol ∂reader/∂variable is ambiguous if a second dependency path connects the two.
        is_unambiguous = (
            len(terms) == 1
            and not is_cost
            and all(
                name not in recorder.dependencies.get(other_name, ())
                for other_name in find_referenced_names(body) - {name}
            )
            and all(subscript.is_Symbol for subscript in get_subscripts(terms[0].parameter_entry))
        )
        for entry, loops, coefficient in terms:
            partial = PartialDerivative(reader.target, entry) if is_unambiguous else coefficient
            symbolic_terms.append(Accumulate(entry, reader_adjoint * partial, (*reader_loops, *loops)))
            evaluated_terms.append(Accumulate(entry, reader_adjoint * coefficient, (*reader_loops, *loops)))
        if not is_cost:
            rules.append("chain rule")
        if any(softmax.name == reader.target_name for softmax in derivatives.softmax_definitions):
            rules.append("derivative of softmax")
        else:
            rules += _list_applicable_rule_names(recorder, body, name)
    lhs = PartialDerivative(derivatives.cost_symbol, variable)
    axes = derivatives.builder.arrays[name].axes
    for statements in (symbolic_terms, evaluated_terms):
        adjoint = derivatives.sum_statement_contributions(statements, axes, get_subscripts(variable), scope)
        recorder.add_index_form_step(_format_rule_names(rules), lhs, adjoint)
    return adjoint


def add_second_order_chain_rule_steps(recorder: StepRecorder) -> None:
    """Write a generic Hessian entry as weighted outer products of the intermediates' gradients."""
    derivatives = recorder.index_derivatives
    phi = derivatives.get_auxiliary_symbol("phi", "xi")
    psi = derivatives.get_auxiliary_symbol("psi", "zeta")
    terms, input_names = [], set()
    for left, right, loops, weight in derivatives.hessian_outer_products:
        left_terms = derivatives.compute_local_jacobian_terms(left, loops)
        right_terms = derivatives.compute_local_jacobian_terms(right, loops)
        input_names |= {get_reference_name(term.parameter_entry) for term in (*left_terms, *right_terms)}
        product = _build_chain_rule_sum(left_terms, phi) * _build_chain_rule_sum(right_terms, psi)
        if left != right:
            product += _build_chain_rule_sum(left_terms, psi) * _build_chain_rule_sum(right_terms, phi)
        terms.append(build_sum_with_hoisted_factors(weight * product, loops))
    recorder.add_index_form_step(
        "chain rule twice, for any two entries of the parameters",
        PartialDerivative(derivatives.cost_symbol, phi, psi),
        derivatives.inline_unnamed_intermediates(sp.Add(*terms), ()),
    )
    for statement in derivatives.displayed_statements:
        for name in recorder.symbolic_derivatives.parameter_names:
            if statement.target_name in input_names and name in recorder.dependencies[statement.target_name]:
                _add_intermediate_derivative_steps(recorder, statement.target_name, name)


def _add_intermediate_derivative_steps(
    recorder: StepRecorder, intermediate_name: str, parameter_name: str
) -> None:
    if not recorder.register_key_if_new("inner derivative", intermediate_name, parameter_name):
        return
    derivatives = recorder.index_derivatives
    statement = next(
        statement
        for statement in derivatives.displayed_statements
        if statement.target_name == intermediate_name
    )
    output_loops = get_output_loops(statement)
    axes = derivatives.form.arrays[parameter_name].axes
    parameter_loops = derivatives.builder.name_generator.make_loops(
        axes, [loop.index for loop in output_loops]
    )
    variable = make_entry(parameter_name, *get_loop_subscripts(parameter_loops))
    scope = (*output_loops, *parameter_loops)
    body = derivatives.build_intermediate_definition(statement.target, scope)
    lhs = PartialDerivative(statement.target, variable)
    terms = [
        term
        for term in derivatives.compute_local_jacobian_terms(statement.target, scope, intermediate_name)
        if parameter_name in recorder.find_parameters_and_intermediates_read(term.parameter_entry)
    ]
    is_softmax = any(softmax.name == intermediate_name for softmax in derivatives.softmax_definitions)
    own_rules = (
        ["derivative of softmax"]
        if is_softmax
        else _list_applicable_rule_names(recorder, body, parameter_name)
    )
    is_chained = any(get_reference_name(term.parameter_entry) != parameter_name for term in terms)
    if is_chained and not recorder.is_backpropagated:
        rule = _format_rule_names(["inner derivative", *own_rules])
        rhs = derivatives.inline_unnamed_intermediates(_build_chain_rule_sum(terms, variable), scope)
        recorder.add_index_form_step(rule, lhs, _combine_fractions_if_quotient_rule(rule, rhs))
        _add_remaining_chain_partial_steps(recorder, terms, variable)
        return
    contributions = [
        Accumulate(entry, coefficient, loops)
        for entry, loops, coefficient in derivatives.compute_total_jacobian_terms(statement.target, scope)
        if get_reference_name(entry) == parameter_name
    ]
    rules = ["chain rule"] if is_chained else own_rules
    if parameter_loops:
        rules.append("Kronecker delta")
    rule = _format_rule_names(["inner derivative", *rules])
    if parameter_loops and not recorder.is_backpropagated:
        distributed = _push_derivative_inside_sums(recorder, body, variable)
        if not isinstance(distributed, PartialDerivative):
            recorder.add_index_form_step(rule, lhs, distributed)
    rhs = derivatives.sum_statement_contributions(contributions, axes, get_subscripts(variable), scope)
    recorder.add_index_form_step(rule, lhs, _combine_fractions_if_quotient_rule(rule, rhs))


def _push_derivative_inside_sums(recorder: StepRecorder, expr: sp.Expr, variable: sp.Expr) -> sp.Expr:
    """Differentiate by linearity alone, leaving a `PartialDerivative` of each nonlinear term."""

    def depends_on_variable(node: sp.Expr) -> bool:
        return get_reference_name(variable) in recorder.find_parameters_and_intermediates_read(node)

    def differentiate(node: sp.Expr) -> sp.Expr:
        if not depends_on_variable(node) or (node == variable and not get_subscripts(variable)):
            return sp.Integer(node == variable)
        if node.is_Add:
            return sp.Add(*map(differentiate, node.args))
        if isinstance(node, IndexSum):
            return build_sum_with_hoisted_factors(differentiate(node.body), [node.loop])
        dependent_factor = sp.Mul(*filter(depends_on_variable, sp.Mul.make_args(node)))
        if dependent_factor == node:
            return PartialDerivative(node, variable)
        return sp.Mul(*itertools.filterfalse(depends_on_variable, node.args), differentiate(dependent_factor))

    return differentiate(expr)


def _list_applicable_rule_names(recorder: StepRecorder, expr: sp.Expr, variable_name: str) -> list[str]:
    derivatives = recorder.index_derivatives
    dependent_names = [name for name, inputs in recorder.dependencies.items() if variable_name in inputs]
    rules = list_differentiation_rules(expr, dependent_names, derivatives.retained_names - {variable_name})
    implicit_softmax_names = {softmax.name for softmax in derivatives.softmax_definitions} - {
        s.target_name for s in derivatives.displayed_statements
    }
    if implicit_softmax_names & find_referenced_names(expr):
        rules.append("derivative of softmax")
    return rules


def _format_rule_names(rules: list[str]) -> str:
    """Join the distinct rule names. The linearity rules are listed only if no other rule applies."""
    listed_rules = [rule for rule in rules if rule not in _LINEARITY_RULES] or rules
    return ", ".join(dict.fromkeys(listed_rules)) or "differentiate"


def _build_chain_rule_sum(terms: Iterable[JacobianTerm], variable: sp.Expr) -> sp.Expr:
    """Return Σ coefficient · ∂entry/∂variable over the Jacobian `terms`."""
    summands = []
    for entry, loops, coefficient in terms:
        is_scalar_variable = entry == variable and not get_subscripts(variable)
        partial = 1 if is_scalar_variable else PartialDerivative(entry, variable)
        summands.append(build_sum_with_hoisted_factors(coefficient * partial, loops))
    return sp.Add(*summands)
