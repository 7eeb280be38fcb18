"""Separates the parts of an expression that depend on the parameters from those that do not."""

import sympy as sp

from symdescent.ir.index_form import IndexForm


def split_constant_factor(form: IndexForm, expr: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """Return the product of the factors that depend on no parameter, and the product of the others."""
    factors = sp.Mul.make_args(expr)
    return (
        sp.Mul(*(factor for factor in factors if not form.depends_on_parameters(factor))),
        sp.Mul(*filter(form.depends_on_parameters, factors)),
    )


def has_parameter_dependent_condition(form: IndexForm, piecewise: sp.Piecewise) -> bool:
    return any(form.depends_on_parameters(branch.cond) for branch in piecewise.args)


def is_data_conditioned_piecewise(form: IndexForm, expr: sp.Expr) -> bool:
    return isinstance(expr, sp.Piecewise) and not has_parameter_dependent_condition(form, expr)
