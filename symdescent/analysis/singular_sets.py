"""The sets on which a cost is singular: the zeros of its denominators, and of the arguments of logarithms."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.interval_arithmetic import compute_value_interval
from symdescent.ir import special_functions as special
from symdescent.ir.index_form import (
    ExpressionBlock,
    IndexForm,
    Loops,
    Reduction,
    find_free_indices,
    find_limit_indices,
)
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.program import select_loops_binding_indices
from symdescent.transforms.term_matching import split_base_and_exponent

# A function has its poles at the zeros of this expression in its argument.
_DENOMINATORS: dict[sp.FunctionClass, Callable[[sp.Expr], sp.Expr]] = {
    sp.tan: functools.partial(apply_unevaluated, sp.cos),
    sp.sec: functools.partial(apply_unevaluated, sp.cos),
    sp.cot: functools.partial(apply_unevaluated, sp.sin),
    sp.csc: functools.partial(apply_unevaluated, sp.sin),
    sp.coth: lambda u: u,
    sp.csch: lambda u: u,
    sp.gamma: lambda u: apply_unevaluated(sp.sin, sp.pi * apply_unevaluated(sp.Min, u, sp.S.Half)),
}
_SIGN_PRESERVING_FUNCTIONS = sp.sinh, sp.tanh, sp.atan, sp.asinh, sp.erf, special.Expm1


class SingularFactor(NamedTuple):
    """The cost may be infinite where an entry of `block` is 0."""

    block: ExpressionBlock
    is_crossable: bool  # whether it is a pole with the cost defined on both sides


@functools.lru_cache(maxsize=256)
def find_singular_factors(form: IndexForm) -> tuple[SingularFactor, ...]:
    """The factors that depend on the parameters, may be 0, and have rectangular loops."""
    factors: dict[SingularFactor, None] = {}

    @functools.cache
    def visit_node(node: sp.Basic, scope: Loops) -> None:
        if node.is_Indexed or not node.args or not form.depends_on_parameters(node):
            return
        for factor, is_crossable in _generate_singular_factors(node):
            if form.depends_on_parameters(factor):
                low, high = compute_value_interval(factor)
                loops = select_loops_binding_indices(find_free_indices(factor), scope)
                if low <= 0 <= high and not find_limit_indices(*loops):
                    block = ExpressionBlock(factor, loops)
                    factors[SingularFactor(block, is_crossable and bool(low < 0 < high))] = None
        if isinstance(node, Reduction):
            visit_node(node.body, (*scope, node.loop))
        else:
            for argument in node.args:
                visit_node(argument, scope)

    visit_node(form.expr, ())
    return tuple(factors)


def build_region_index(factor: sp.Expr) -> sp.Expr:
    """An expression that changes by 2 at each zero of `factor`, and is constant between them."""
    if factor.func in (sp.sin, sp.cos):
        half_periods = factor.args[0] / sp.pi + (sp.S.Half if factor.func is sp.cos else 0)
        return 2 * apply_unevaluated(sp.floor, half_periods)
    return apply_unevaluated(sp.sign, factor)


def _generate_singular_factors(node: sp.Basic) -> Iterator[tuple[sp.Expr, bool]]:
    if node.is_Pow:
        base, exponent = split_base_and_exponent(node)
        if not (exponent.is_Number and exponent >= 0):
            yield from _generate_factors(base, bool(exponent.is_Integer))
    elif node.func in _DENOMINATORS:
        yield from _generate_factors(_DENOMINATORS[node.func](node.args[0]), True)
    elif node.func in (sp.log, special.LogAbs, special.XLogY, sp.loggamma):
        yield from ((factor, False) for factor, _ in _generate_factors(node.args[-1], False))
    elif node.func is special.Log1p:
        yield 1 + node.args[0], False


def _generate_factors(expr: sp.Expr, may_be_negative: bool) -> Iterator[tuple[sp.Expr, bool]]:
    """Each factor whose zeros are zeros of `expr`, and whether the cost is defined where it is negative."""
    base, exponent = split_base_and_exponent(expr)
    if expr.is_Mul:
        for factor in expr.args:
            yield from _generate_factors(factor, may_be_negative)
    elif expr.is_Pow:
        if not (exponent.is_Number and exponent < 0):
            yield from _generate_factors(base, bool(exponent.is_even or exponent.is_odd and may_be_negative))
    elif expr.func is sp.Abs or expr.func in _SIGN_PRESERVING_FUNCTIONS:
        yield from _generate_factors(expr.args[0], may_be_negative or expr.func is sp.Abs)
    elif expr.func is not sp.exp:
        yield expr, may_be_negative
