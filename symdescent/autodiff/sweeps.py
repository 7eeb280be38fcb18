"""Reverse-mode and forward-mode sweeps over the statements of a builder.

See Griewank and Walther, Evaluating Derivatives, 2nd edition (SIAM, 2008), chapter 3.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import sympy as sp

from symdescent.autodiff.rules import DERIVATIVE_RULES, Contribution
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.data_rows import find_row_spans
from symdescent.ir.index_form import (
    Loops,
    find_referenced_names,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.ir.program import Statement, iterate_statement_reads
from symdescent.ir.traversal import substitute_subexpressions

# Each preaccumulated sum needs its own gradient. More than this many cost more than a pass over the rows.
_MAX_PREACCUMULATED_SUM_COUNT = 3


class ReverseSweep(NamedTuple):
    adjoints: dict[Statement, sp.Expr]  # the derivative of the cost by the target of each statement
    gradient_names: dict[
        str, str
    ]  # the adjoint array of each parameter, and of each cut name that is reached


def run_reverse_sweep(
    builder: ProgramBuilder, cost: sp.Expr, cut_names: Collection[str] = ()
) -> ReverseSweep:
    """Add the statements for the gradient of the reference `cost`. `cut_names` are independent variables."""
    builder.is_differentiating = True
    pending: dict[str, list[Contribution]] = defaultdict(list)
    if not cost.is_number:
        pending[get_reference_name(cost)].append(Contribution(cost, (), sp.S.One))

    def materialize_adjoint(name: str) -> str:
        adjoint_name = builder.declare_array(f"d_{name}", builder.arrays[name].axes)
        _accumulate_contributions(builder, adjoint_name, pending.pop(name, []))
        return adjoint_name

    adjoints = {}
    for statement in builder.statements[::-1]:
        name = statement.target_name
        if name not in pending or name in cut_names:
            continue
        adjoint = _find_number_or_reference_adjoint(statement, pending[name])
        if adjoint is None:
            adjoint = make_entry(materialize_adjoint(name), *get_subscripts(statement.target))
        adjoints[statement] = adjoint
        for contribution in DERIVATIVE_RULES[type(statement)].compute_vjp(builder, statement, adjoint):
            pending[get_reference_name(contribution.reference)].append(contribution)
    names = [array.name for array in builder.form.parameters] + [
        name for name in cut_names if name in pending
    ]
    return ReverseSweep(adjoints, {name: materialize_adjoint(name) for name in names})


def run_forward_sweep(builder: ProgramBuilder, seed_names: Mapping[str, str]) -> dict[str, str]:
    """Add the tangent of every array. `seed_names` and the result map an array to its tangent array."""
    builder.is_differentiating = True
    tangent_names = dict(seed_names)
    for statement in builder.statements[:]:
        name = statement.target_name
        if contributions := DERIVATIVE_RULES[type(statement)].compute_jvp(builder, statement, tangent_names):
            if name not in tangent_names:
                tangent_names[name] = builder.declare_array(f"v_{name}", builder.arrays[name].axes)
            _accumulate_contributions(builder, tangent_names[name], contributions)
    return tangent_names


def build_gradient_minimizing_row_passes(builder: ProgramBuilder, cost: sp.Expr) -> list[str]:
    """Add the gradient of `cost`, and return its array for each parameter.

    In log S, where S is a sum over the rows, the adjoint of S depends on S, so plain reverse mode reads the
    rows twice. Instead ∇S is preaccumulated in the pass that computes S, and scaled afterwards.
    """
    sweep = run_reverse_sweep(builder, cost)
    sum_names = _find_row_sums_to_preaccumulate(builder, sweep.adjoints)
    if not 0 < len(sum_names) <= _MAX_PREACCUMULATED_SUM_COUNT:
        return list(sweep.gradient_names.values())

    @functools.cache
    def build_preaccumulated_gradient(name: str) -> dict[str, str]:
        cut_names = [sum_name for sum_name in sum_names if sum_name != name]
        gradient_names = run_reverse_sweep(builder, make_entry(name), cut_names).gradient_names
        inner_gradients = {
            cut: build_preaccumulated_gradient(cut) for cut in sum_names if cut in gradient_names
        }
        written_names = {statement.target_name for statement in builder.statements}
        for array in builder.form.parameters:
            loops = builder.name_generator.make_loops(array.axes)
            indices = [loop.index for loop in loops]
            terms = [
                make_entry(gradient_names[cut]) * make_entry(inner_names[array.name], *indices)
                for cut, inner_names in inner_gradients.items()
                if inner_names[array.name] in written_names
            ]
            builder.accumulate_terms(make_entry(gradient_names[array.name], *indices), terms, loops)
        return {array.name: gradient_names[array.name] for array in builder.form.parameters}

    return list(build_preaccumulated_gradient(get_reference_name(cost)).values())


def _find_row_sums_to_preaccumulate(builder: ProgramBuilder, adjoints: dict[Statement, sp.Expr]) -> list[str]:
    """The scalar sums over the rows whose adjoints are available only after a pass over the rows."""
    row_spans = find_row_spans(builder.form, iterate_statement_reads(builder.statements))
    row_reductions = {
        statement
        for statement in builder.statements
        if any(loop.span in row_spans for loop in statement.reduction_loops)
    }
    late_names: set[str] = set()
    for statement in builder.statements:
        if statement in row_reductions or not late_names.isdisjoint(statement.read_names):
            late_names.add(statement.target_name)
    return [
        statement.target_name
        for statement, adjoint in adjoints.items()
        if statement in row_reductions and statement.target.is_Symbol and statement.operation == "sum"
        if not late_names.isdisjoint(find_referenced_names(adjoint))
    ]


def _accumulate_contributions(
    builder: ProgramBuilder, name: str, contributions: Iterable[Contribution]
) -> None:
    """Add `contributions` to the array `name`, merging those with equal subscripts and loops."""
    terms_by_access: dict[tuple[sp.Expr, Loops], list[sp.Expr]] = defaultdict(list)
    for reference, loops, value in contributions:
        terms_by_access[reference, loops].append(value)
    for (reference, loops), terms in terms_by_access.items():
        builder.accumulate_terms(make_entry(name, *get_subscripts(reference)), terms, loops)


def _find_number_or_reference_adjoint(
    statement: Statement, contributions: list[Contribution]
) -> sp.Expr | None:
    """The adjoint of the target if it is a number or an existing reference, and so needs no array."""
    reference, loops, value = contributions[0]
    subscripts = get_subscripts(reference)
    if len(contributions) == 1 and len(loops) == len(subscripts) and (value.is_Atom or value.is_Indexed):
        renaming = dict(zip(subscripts, get_subscripts(statement.target), strict=True))
        return substitute_subexpressions(value, renaming)
    return None
