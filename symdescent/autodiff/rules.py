"""The derivative rules of each statement type, for reverse and forward mode."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import sympy as sp

from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import Loops, get_reference_name, get_subscripts, make_entry
from symdescent.ir.program import Accumulate, Statement


class Contribution(NamedTuple):
    """On each iteration of `loops`, `value` is added to the adjoint or the tangent of `reference`."""

    reference: sp.Expr
    loops: Loops
    value: sp.Expr


class DerivativeRule(NamedTuple):
    """Either function may add statements of its own to the builder, such as a transposed solve."""

    # From the adjoint of the target, to those of the references that the statement reads.
    compute_vjp: Callable[[ProgramBuilder, Statement, sp.Expr], list[Contribution]]
    # From the tangent array of each name, to the tangent of the target.
    compute_jvp: Callable[[ProgramBuilder, Statement, Mapping[str, str]], list[Contribution]]


def compute_statement_partials(builder: ProgramBuilder, statement: Accumulate) -> dict[sp.Expr, sp.Expr]:
    """The derivative of the target by each reference in the body, on one iteration of the loops."""
    if statement.operation == "max":
        return {}
    other_factors = statement.target / statement.body if statement.operation == "product" else 1
    return {
        reference: builder.flatten_to_monomial(partial * other_factors, statement.loops)
        for reference, partial in builder.compute_partials(statement.body).items()
    }


def _compute_accumulate_vjp(
    builder: ProgramBuilder, statement: Accumulate, adjoint: sp.Expr
) -> list[Contribution]:
    partials = compute_statement_partials(builder, statement)
    return [Contribution(reference, statement.loops, adjoint * partials[reference]) for reference in partials]


def _compute_accumulate_jvp(
    builder: ProgramBuilder, statement: Accumulate, tangent_names: Mapping[str, str]
) -> list[Contribution]:
    return [
        Contribution(
            statement.target, statement.loops, partial * make_entry(name, *get_subscripts(reference))
        )
        for reference, partial in compute_statement_partials(builder, statement).items()
        if (name := tangent_names.get(get_reference_name(reference)))
    ]


DERIVATIVE_RULES: dict[type[Statement], DerivativeRule] = {
    Accumulate: DerivativeRule(_compute_accumulate_vjp, _compute_accumulate_jvp),
}
