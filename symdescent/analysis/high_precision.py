"""Evaluates an index form to 60 digits, to confirm a float64 result that may be round-off error."""

import functools
from collections.abc import Mapping

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from symdescent.ir.index_form import (
    IndexForm,
    IndexSum,
    Reduction,
    find_free_indices,
    get_reference_name,
    get_subscripts,
)

EVALUATION_DIGITS = 60


def evaluate_in_high_precision(form: IndexForm, values: Mapping[str, ArrayLike]) -> sp.Expr:
    """`values` has the sizes, the data and the parameters. Return NaN if the cost has no real value."""

    def evaluate(expr: sp.Basic, index_values: Mapping[sp.Symbol, int]) -> sp.Basic:
        return evaluate_cached(expr, tuple((index, index_values[index]) for index in find_free_indices(expr)))

    @functools.cache
    def evaluate_cached(expr: sp.Basic, bindings: tuple[tuple[sp.Symbol, int], ...]) -> sp.Basic:
        index_values = dict(bindings)
        if expr.is_Symbol and expr in index_values:
            return sp.Integer(index_values[expr])
        if expr.is_Symbol or expr.is_Indexed:
            name = get_reference_name(expr)
            axes = form.arrays[name].axes if expr.is_Indexed else ()
            offsets = tuple(
                int(evaluate(subscript - first, index_values))
                for subscript, (first, _) in zip(get_subscripts(expr), axes, strict=True)
            )
            number = np.asarray(values[name])[offsets].item()
            return sp.Integer(number) if isinstance(number, int) else sp.Float(number, EVALUATION_DIGITS)
        if isinstance(expr, Reduction):
            first, last = (int(evaluate(limit, index_values)) for limit in expr.loop.span)
            terms = (evaluate(expr.body, index_values | {expr.loop.index: i}) for i in range(first, last + 1))
            return sp.Add(*terms) if isinstance(expr, IndexSum) else sp.Mul(*terms)
        if isinstance(expr, sp.Piecewise):
            for value, condition in expr.args:
                if evaluate(condition, index_values):
                    return evaluate(value, index_values)
            return sp.nan
        if not expr.args:
            return sp.Float(expr, EVALUATION_DIGITS) if expr.is_Float else expr
        operands = [evaluate(operand, index_values) for operand in expr.args]
        if sp.nan in operands:
            return sp.nan if isinstance(expr, sp.Expr) else sp.false
        if expr.is_Pow and not operands[0].is_Float:
            operands[0] = operands[0].evalf(EVALUATION_DIGITS)
        if isinstance(expr, sp.Eq | sp.Ne):  # SymPy considers 1.0 and 1 unequal
            return sp.sympify((operands[0] - operands[1]).is_zero == isinstance(expr, sp.Eq))
        result = expr.func(*operands)
        if not isinstance(result, sp.Expr) or result.is_Rational:
            return result
        result = result.evalf(EVALUATION_DIGITS)
        return result if result.is_Number and result.is_finite else sp.nan

    return evaluate(form.expr, {})
