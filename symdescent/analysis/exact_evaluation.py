"""The value, the gradient and the Hessian of an index form in SymPy's exact arithmetic."""

import functools
import itertools
from collections.abc import Mapping

import numpy as np
import sympy as sp

from symdescent.derivation.user_symbols import rebuild_node_for_display
from symdescent.errors import Error
from symdescent.ir.construction import rebuild_node
from symdescent.ir.index_form import (
    IndexForm,
    IndexSum,
    Reduction,
    find_free_indices,
    get_reference_name,
    get_subscripts,
)
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.ir.special_functions import SpecialFunction, XLogX, XLogY
from symdescent.ir.traversal import Visitor
from symdescent.ir.undefined_functions import is_undefined_partial
from symdescent.transforms.stability import stabilize_expression

MAX_EXACT_OPERATION_COUNT = 300_000  # nodes of the unrolled cost times entries of the Hessian: some seconds
_MAX_EXACT_BITS = 100_000  # of a power, a factorial or a gamma function of numbers
_TOO_LARGE_HINT = "Give the point as floats, such as 1.0, to evaluate it with a compiled kernel."


def evaluate_exactly(
    form: IndexForm, values: Mapping[str, np.ndarray]
) -> tuple[sp.Expr, sp.Matrix, sp.Matrix]:
    """`values` has object arrays of SymPy scalars, for the sizes, the data and the parameters."""
    variables = {
        (array.name, offsets): sp.Dummy(real=True)
        for array in form.parameters
        for offsets in np.ndindex(values[array.name].shape)
    }
    point = {symbol: values[name][offsets] for (name, offsets), symbol in variables.items()}
    output_count = (len(point) + 1) * (len(point) + 2) // 2
    cost = _unroll_cost(form, values, variables, MAX_EXACT_OPERATION_COUNT // output_count)

    @functools.cache
    def evaluate(node: sp.Basic) -> sp.Basic:
        if not node.args:
            return point.get(node, node)
        if isinstance(node, sp.Piecewise):
            return _evaluate_piecewise(
                [(branch.expr, evaluate(branch.cond)) for branch in node.args], evaluate
            )
        return _evaluate_node(node, list(map(evaluate, node.args)))

    symbols = list(point)
    gradient = [differentiate_expression(cost, symbol) for symbol in symbols]
    hessian = sp.zeros(len(symbols))
    for row, column in itertools.combinations_with_replacement(range(len(symbols)), 2):
        hessian[row, column] = hessian[column, row] = evaluate(
            differentiate_expression(gradient[row], symbols[column])
        )
    results = evaluate(cost), sp.Matrix(list(map(evaluate, gradient))), hessian
    for label, result in zip(("value", "gradient", "Hessian"), results, strict=True):
        entries = list(result) if result.is_Matrix else [result]
        if result.has(sp.nan, sp.zoo, sp.I) or any(
            entry.is_number and entry.is_real is False for entry in entries
        ):
            raise Error(
                f"The formula of the {label} has no finite real value at this point. "
                "Give the point as floats, such as 0.0, to get a kernel's limits, infinities and NaNs."
            )
    return results


def _unroll_cost(
    form: IndexForm,
    values: Mapping[str, np.ndarray],
    variables: Mapping[tuple[str, tuple[int, ...]], sp.Symbol],
    max_node_count: int,
) -> sp.Expr:
    """The cost as a scalar formula in `variables`, with every sum written out."""
    node_counter = itertools.count()

    def unroll(expr: sp.Basic, index_values: Mapping[sp.Symbol, int]) -> sp.Basic:
        return unroll_cached(expr, tuple((index, index_values[index]) for index in find_free_indices(expr)))

    @functools.cache
    def unroll_cached(expr: sp.Basic, bindings: tuple[tuple[sp.Symbol, int], ...]) -> sp.Basic:
        if next(node_counter) > max_node_count:
            raise Error(f"The cost has too many rows or parameters for exact arithmetic. {_TOO_LARGE_HINT}")
        index_values = dict(bindings)
        if expr.is_Symbol and expr in index_values:
            return sp.Integer(index_values[expr])
        if expr.is_Symbol or expr.is_Indexed:
            name = get_reference_name(expr)
            axes = form.arrays[name].axes if expr.is_Indexed else ()
            offsets = tuple(
                int(unroll(subscript - first, index_values))
                for subscript, (first, _) in zip(get_subscripts(expr), axes, strict=True)
            )
            return variables.get((name, offsets), values[name][offsets])
        if isinstance(expr, Reduction):
            first, last = (int(unroll(limit, index_values)) for limit in expr.loop.span)
            terms = [unroll(expr.body, index_values | {expr.loop.index: i}) for i in range(first, last + 1)]
            return sp.Add(*terms) if isinstance(expr, IndexSum) else sp.Mul(*terms)
        operands = [unroll(operand, index_values) for operand in expr.args]
        if _is_logarithm_with_zero_weight(expr, operands):
            return sp.S.Zero
        if operands and all(operand.is_Number for operand in operands) and isinstance(expr, sp.Expr):
            return _evaluate_node(expr, operands)
        return rebuild_node(expr, operands)

    return unroll(stabilize_expression(form.expr)[0], {})


def _is_logarithm_with_zero_weight(node: sp.Basic, operands: list[sp.Basic]) -> bool:
    """As in a kernel, 0·log(0) is 0."""
    if isinstance(node, XLogX | XLogY):
        return operands[0] == 0
    return node.is_Mul and 0 in operands and any(factor.func is sp.log for factor in node.args)


def _evaluate_piecewise(branches: list[tuple[sp.Expr, sp.Basic]], evaluate: Visitor) -> sp.Expr:
    """An inactive branch is not evaluated."""
    reachable_branches = []
    for value, condition in branches:
        if condition is not sp.false:
            reachable_branches.append((evaluate(value), condition))
        if condition is sp.true:
            break
    return sp.Piecewise(*reachable_branches) if reachable_branches else sp.nan


def _evaluate_node(node: sp.Basic, operands: list[sp.Basic]) -> sp.Basic:
    if is_undefined_partial(node):
        return rebuild_node_for_display(node, operands)
    if node.is_Pow and all(operand.is_Rational for operand in operands):
        base, exponent = operands
        bit_count = abs(exponent) * (max(abs(base.p), base.q).bit_length() - 1)
    elif node.func in (sp.gamma, sp.loggamma, sp.polygamma, sp.factorial, sp.beta, sp.binomial):
        bit_count = 100 * max((abs(operand) for operand in operands if operand.is_Rational), default=0)
    else:
        bit_count = 0
    if bit_count > _MAX_EXACT_BITS:
        raise Error(f"An exact value would have too many digits. {_TOO_LARGE_HINT}")
    try:
        result = node.func(*operands)
    except TypeError, ValueError, ZeroDivisionError:  # a comparison or a maximum of undefined values
        return sp.nan if isinstance(node, sp.Expr) else sp.false
    return result._eval_expand_func() if isinstance(result, SpecialFunction) else result
