"""The first-order methods, with the notebook display that the solver layer cannot import."""

import sympy as sp

from symdescent.solvers.first_order.methods import (
    GD,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdaMax,
    AdamW,
    AMSGrad,
    Lion,
    Momentum,
    Nadam,
    Nesterov,
    RMSProp,
)
from symdescent.solvers.first_order.rule import Rule
lazy from symdescent.printing import document
lazy from symdescent.reporting.html_document import render_fragment

__all__ = [
    "GD", "SGD", "AMSGrad", "AdaMax", "Adadelta", "Adagrad", "Adam", "AdamW", "Lion", "Momentum", "Nadam",
    "Nesterov", "RMSProp", "Rule",
]  # fmt: skip


def _build_rule_document(rule: Rule) -> document.Document:
    """The equations, then the options and the initial state."""
    blocks: list[document.Block] = [
        document.Formulas(list(map(document.make_assignment_math, rule.equations)))
    ]
    rows: list[list[document.Inline]] = [
        [
            document.make_parameter_label_math(name),
            document.make_expression_math(value) if isinstance(value, sp.Expr) else f"{value:.10g}",
            "at the start" if name in rule._state else "",
        ]
        for name, value in {**rule._get_hyperparameters_for_display(), **rule._state}.items()
    ]
    if rows:
        blocks.append(document.Table([], rows, "lrl"))
    return [document.Section(rule.name, blocks)]


Rule._repr_html_ = lambda rule: render_fragment(_build_rule_document(rule))  # type: ignore[attr-defined]
