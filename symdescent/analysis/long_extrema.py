"""Rerolls the similar operands of a long max, min or norm into loops, before it is smoothed."""

import dataclasses
from collections.abc import Iterator, Mapping

import sympy as sp

from symdescent.analysis.nonsmooth_terms import NonsmoothIndexMax
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import ExpressionBlock, IndexForm, build_sum
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.special_functions import Hypot
from symdescent.ir.traversal import Visitor, rewrite, substitute_subexpressions
from symdescent.transforms.loop_rerolling import (
    MAX_UNROLLED_ARGUMENT_COUNT,
    pack_scalar_parameters,
    reroll_terms,
)

_VARIADIC_NONSMOOTH_FUNCTIONS = (sp.Max, sp.Min, Hypot)


def reroll_long_extrema_and_norms(form: IndexForm) -> tuple[IndexForm, Mapping[str, tuple[float, ...]]]:
    """Return the rerolled form, and the constant tables that its loops read as data."""
    vector_form, vector_entries = pack_scalar_parameters(form)
    builder = ProgramBuilder(vector_form)

    def reroll_long_call(node: sp.Basic, visit: Visitor) -> sp.Basic | None:
        if node.is_Indexed or not node.has(*_VARIADIC_NONSMOOTH_FUNCTIONS):
            return node
        if node.func not in _VARIADIC_NONSMOOTH_FUNCTIONS:
            return None
        operands = list(_flatten_nested_operands(node))
        if len(operands) <= MAX_UNROLLED_ARGUMENT_COUNT:
            return None
        blocks = [ExpressionBlock(visit(term), loops) for (term, loops), _ in reroll_terms(builder, operands)]
        return (
            _build_extremum_or_norm_of_blocks(node.func, blocks)
            if any(block.loops for block in blocks)
            else None
        )

    unrolled_expr = substitute_subexpressions(form.expr, vector_entries)
    expr = rewrite(unrolled_expr, reroll_long_call)
    if expr == unrolled_expr:
        return form, {}
    tables = builder.constant_tables
    integer_table_names = {name for name, table in tables.items() if isinstance(table[0], int)}
    rerolled_form = dataclasses.replace(
        vector_form,
        expr=expr,
        data=(*form.data, *(builder.arrays[name] for name in tables)),
        name_generator=builder.name_generator,
        index_array_names=form.index_array_names | integer_table_names,
    )
    return rerolled_form, tables


def _flatten_nested_operands(call: sp.Expr) -> Iterator[sp.Expr]:
    """Yield a, b and c for max(max(a, b), c)."""
    for operand in call.args:
        yield from _flatten_nested_operands(operand) if operand.func is call.func else [operand]


def _build_extremum_or_norm_of_blocks(function: type[sp.Expr], blocks: list[ExpressionBlock]) -> sp.Expr:
    if function is Hypot:
        return sp.sqrt(sp.Add(*(build_sum(term**2, *loops) for term, loops in blocks)))
    sign = 1 if function is sp.Max else -1
    operands = [sign * NonsmoothIndexMax(sign * term, *loops[0]) if loops else term for term, loops in blocks]
    return apply_unevaluated(function, *operands) if len(operands) > 1 else operands[0]
