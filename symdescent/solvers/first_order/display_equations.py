"""The printed form of a step: the gradient's definition, the options, the rule and the projection."""

import sympy as sp

from symdescent.ir.index_form import make_scalar
from symdescent.solvers.core.rule_symbols import Phrase, make_phrase, make_text_phrase
from symdescent.solvers.first_order.equations import GRADIENT_NAME, PARAMETER_NAME
from symdescent.solvers.first_order.sampling import BatchPlan

_FULL_GRADIENT_PHRASE = make_phrase("∇#0(#1)", r"\nabla #0(#1)", "J theta")
AUTO_RATE_PHRASE = make_text_phrase("selected automatically")
LINE_SEARCH_RATE_PHRASE = make_text_phrase("a trial rate, halved until it meets the Armijo condition")


def build_assignment_equation(name: str, value: sp.Expr | float) -> sp.Eq:
    return sp.Eq(make_scalar(name), value, evaluate=False)


def build_step_equations(
    rule_equations: list[sp.Eq], option_equations: list[sp.Eq], plan: BatchPlan | None, is_bounded: bool
) -> list[sp.Eq]:
    if plan is None:
        equations = [build_assignment_equation(GRADIENT_NAME, _FULL_GRADIENT_PHRASE)]
    else:
        equations = [
            build_assignment_equation("n", plan.row_count),
            build_assignment_equation("b", plan.batch_size),
            build_assignment_equation(GRADIENT_NAME, _build_batch_gradient_phrase(plan.batch.is_mean)),
        ]
    equations += [*option_equations, *rule_equations]
    if is_bounded:
        projection = sp.Function("clip")(*map(make_scalar, (PARAMETER_NAME, "lower", "upper")))
        equations.append(build_assignment_equation(PARAMETER_NAME, projection))
    return equations


def _build_batch_gradient_phrase(is_mean: bool) -> Phrase:
    numerator = "1" if is_mean else "#2"
    return make_phrase(
        f"({numerator}/#0) Σ[i in batch] ∇lossᵢ(#1) + ∇penalty(#1)",
        rf"\frac{{{numerator}}}{{#0}} \sum_{{i \in \text{{batch}}}} "
        r"\nabla \text{loss}_i(#1) + \nabla \text{penalty}(#1)",
        "b theta n",
    )
