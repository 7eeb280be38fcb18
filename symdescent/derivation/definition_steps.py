"""The steps that define the cost, its intermediates and its functions."""

from collections.abc import Iterable

import sympy as sp

from symdescent.derivation.calculus_rules import format_function_name
from symdescent.derivation.intermediate_names import get_output_loops
from symdescent.derivation.nodes import InnerProduct, Norm, PartialDerivative
from symdescent.derivation.stated_cost import StatedCost, build_cost_formula_for_display
from symdescent.derivation.step_recorder import DerivationStep, StepRecorder
from symdescent.ir.primitives import PRIMITIVES, apply_unevaluated, compute_primitive_partials
from symdescent.ir.special_functions import SpecialFunction


def add_definition_steps(recorder: StepRecorder, stated: StatedCost | None) -> None:
    derivatives = recorder.index_derivatives
    cost_symbol, form = derivatives.cost_symbol, derivatives.form
    display_symbol = recorder.user_symbols.convert_index_formula(cost_symbol)
    formula = build_cost_formula_for_display(form, stated, keep_matrix_products=True)
    recorder.append_step_unless_redundant(DerivationStep("the cost", display_symbol, formula, True))
    convert = recorder.user_symbols.convert_index_formula
    # The intermediates expand each matrix product, so only norms and traces need a step of their own.
    if not derivatives.definition_statements or formula.has(Norm, InnerProduct, sp.Trace):
        recorder.add_index_form_step("with indices", cost_symbol, form.expr)
    for statement in derivatives.definition_statements:
        body = recorder.body_by_statement[statement]
        recorder.add_index_form_step("define intermediates", statement.target, body, is_definition=True)
    cost_body = recorder.body_by_statement[derivatives.cost_statement]
    labels = ["with intermediates"] if derivatives.definition_statements else []
    inline = derivatives.inline_all_intermediates
    if form.definitions and str(convert(cost_body)) == str(convert(form.expr)):
        return
    if derivatives.rewrites and inline(cost_body) != inline(form.expr):
        rewrite_rules = dict.fromkeys(rewrite.rule for rewrite in derivatives.rewrites)
        labels.append(f"rewritten ({', '.join(rewrite_rules)})")
    if labels:
        recorder.add_index_form_step(", ".join(labels), cost_symbol, cost_body)


def add_primitive_derivative_steps(recorder: StepRecorder, formulas: Iterable[sp.Expr]) -> None:
    """Add the derivative of each unary primitive in `formulas`, and define the special functions in it."""
    argument = recorder.placeholder_argument
    for node in sp.preorder_traversal(sp.Tuple(*formulas)):
        if not (
            node.func in PRIMITIVES
            and len(node.args) == 1
            and recorder.find_parameters_and_intermediates_read(node)
            and recorder.register_key_if_new("function derivative", node.func.__name__)
        ):
            continue
        generic_call = apply_unevaluated(node.func, argument)
        (partial,) = compute_primitive_partials(generic_call)
        derivative = recorder.index_derivatives.inline_unnamed_intermediates(partial, ())
        for call in (generic_call, *sp.ordered(derivative.atoms(SpecialFunction))):
            if isinstance(call, SpecialFunction) and recorder.register_key_if_new("function", call.text_name):
                lhs = apply_unevaluated(call.func, argument)
                recorder.add_index_form_step("where", lhs, call.definition(argument), is_definition=True)
        rule = f"derivative of {format_function_name(node.func)}"
        recorder.add_index_form_step(rule, PartialDerivative(generic_call, argument), derivative)


def add_matrix_definition_steps(recorder: StepRecorder) -> bool:
    """Restate each vector and matrix intermediate in matrix notation. Return whether all have that form."""
    is_complete = True
    for statement in recorder.index_derivatives.definition_statements:
        loops = get_output_loops(statement)
        if len(loops) in (1, 2) and recorder.register_key_if_new("matrix definition", statement.target_name):
            body = recorder.body_by_statement[statement]
            is_complete &= recorder.add_matrix_form_step(statement.target, body, loops)
    return is_complete
