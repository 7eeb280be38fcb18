"""Selects the intermediates that a derivation shows by name, and candidate letters for each."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import sympy as sp
from sympy.core.function import Application

from symdescent.derivation.inlining import Inliner
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import (
    Loops,
    Reduction,
    find_referenced_names,
    find_references,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.ir.program import Accumulate
from symdescent.ir.special_functions import XLogY

# A larger formula always gets a name. The chain rule repeats the argument of a nonlinear function.
_MAX_NONLINEAR_OPERAND_NODE_COUNT = 24
_MAX_LINEAR_OPERAND_NODE_COUNT = 96
SOFTMAX_LETTERS = "pqs"


class SoftmaxDefinition(NamedTuple):
    """The array `name` is the target of `exp_statement` divided by the target of `sum_statement`."""

    name: str
    exp_statement: Accumulate
    sum_statement: Accumulate


def get_output_loops(statement: Accumulate) -> Loops:
    """Return the loops that visit each entry of the target once."""
    return tuple(loop for loop in statement.loops if loop not in statement.reduction_loops)


def rename_reference(reference: sp.Expr, name: str) -> sp.Expr:
    return make_entry(name, *get_subscripts(reference))


def iterate_softmax_statements(builder: ProgramBuilder) -> Iterator[tuple[Accumulate, Accumulate]]:
    """Yield each exponential whose sum is used only in logarithms and denominators, with that sum."""
    statement_by_name = {statement.target_name: statement for statement in builder.statements}
    readers_by_name = _map_names_to_reading_statements(builder)
    for sum_statement in builder.statements:
        summand, sum_name = sum_statement.body, sum_statement.target_name
        exp_statement = statement_by_name.get(get_reference_name(summand)) if summand.is_Indexed else None
        if (
            exp_statement
            and exp_statement.body.func is sp.exp
            and sum_statement.operation == "sum"
            and sum_name in builder.parameter_dependent_names
            and len(sum_statement.reduction_loops) == 1
            and (summand, set(sum_statement.loops)) == (exp_statement.target, set(exp_statement.loops))
            and all(
                reader.body.func is sp.log or sum_name in find_referenced_names(sp.denom(reader.body))
                for reader in readers_by_name[sum_name]
            )
        ):
            yield exp_statement, sum_statement


def select_named_intermediates(
    inliner: Inliner, excluded_names: set[str], softmax_names: Collection[str], user_names: Collection[str]
) -> dict[Accumulate, str]:
    """Return the statements to display, each with its candidate letters in order of preference."""
    builder = inliner.builder
    dependent_names = builder.parameter_dependent_names
    readers_by_name = _map_names_to_reading_statements(builder)
    letters_by_statement: dict[Accumulate, str] = {}
    for statement in builder.statements[:]:
        name = statement.target_name
        if name in user_names:
            letters_by_statement[statement] = ""
            continue
        if name not in dependent_names or name in excluded_names:
            continue
        if name in softmax_names:
            letters_by_statement[statement] = SOFTMAX_LETTERS
            continue
        readers = readers_by_name[name]
        retained_names = frozenset(selected.target_name for selected in letters_by_statement)
        body = inliner.build_intermediate_definition(
            statement.target, get_output_loops(statement), retained_names
        )
        if statement.operation == "product":
            if any(
                reader.body != statement.target or reader.target_name not in excluded_names
                for reader in readers
            ):
                letters_by_statement[statement] = "PQ"
            continue
        has_sum = any(find_referenced_names(node) & dependent_names for node in body.atoms(Reduction))
        is_shared_array = len(readers) > 1 and bool(get_subscripts(statement.target))
        # A scalar that only loops read, such as the amplitude of a curve, is clearer inline.
        is_loop_invariant = not has_sum and not statement.loops and all(reader.loops for reader in readers)
        is_nonlinear_operand = not is_loop_invariant and not all(
            _is_linear_in(reader, name, dependent_names) for reader in readers
        )
        is_call = isinstance(body, Application)
        is_activation = is_call and body.func is not sp.Abs and find_referenced_names(body) & retained_names
        is_hidden_layer = is_activation and any(reader.reduction_loops for reader in readers)
        # The factors of a product cancel in the derivative of its logarithm, unless a name hides them.
        is_logarithm_of_product = (body.is_Mul or body.is_Pow) and all(map(_is_logarithm, readers))
        is_denominator = body.is_Pow and body.exp.is_negative and body.base in find_references(body)
        is_pairwise_difference = len(get_subscripts(statement.target)) > 2 and len(body.args) == 2
        is_simple = (
            is_call or is_logarithm_of_product or is_denominator or is_pairwise_difference
        ) or _is_multiple_of_reference(body, dependent_names)
        max_node_count = (
            _MAX_NONLINEAR_OPERAND_NODE_COUNT if is_nonlinear_operand else _MAX_LINEAR_OPERAND_NODE_COUNT
        )
        if (
            sum(1 for _ in sp.preorder_traversal(body)) > max_node_count
            or (has_sum and is_shared_array)
            or (is_nonlinear_operand and (has_sum or is_hidden_layer or not is_simple))
        ):
            letters_by_statement[statement] = _choose_conventional_name_letters(
                statement, body, readers, has_sum
            )
    return letters_by_statement


def _map_names_to_reading_statements(builder: ProgramBuilder) -> dict[str, list[Accumulate]]:
    readers_by_name = defaultdict(list)
    for statement in builder.statements:
        for name in dict.fromkeys(map(get_reference_name, statement.read_references)):
            readers_by_name[name].append(statement)
    return readers_by_name


def _is_logarithm(statement: Accumulate) -> bool:
    return statement.body.func in (sp.log, XLogY)


def _is_multiple_of_reference(product: sp.Expr, dependent_names: Collection[str]) -> bool:
    """Whether the only factor that reads `dependent_names` is a scalar or an array entry."""
    factors = [
        factor
        for factor in sp.Mul.make_args(product)
        if not find_referenced_names(factor).isdisjoint(dependent_names)
    ]
    return len(factors) == 1 and factors[0] in find_references(product)


def _is_linear_in(reader: Accumulate, name: str, dependent_names: Collection[str]) -> bool:
    return reader.operation == "sum" and all(
        _is_multiple_of_reference(term, dependent_names)
        for term in sp.Add.make_args(reader.body)
        if name in find_referenced_names(term)
    )


def _choose_conventional_name_letters(
    statement: Accumulate, body: sp.Expr, readers: list[Accumulate], has_sum: bool
) -> str:
    """Follow convention: h for an activation, r for a residual, z for a linear predictor, S for a sum."""
    if isinstance(body, Application):
        return "hagf"
    is_residual = body.is_Add and any(
        node.args[0] == reference and not (node.is_Pow and node.exp.is_negative)
        for reader in readers
        for node in reader.body.atoms(sp.Pow, sp.Abs)
        for reference in reader.read_references
        if get_reference_name(reference) == statement.target_name
    )
    if is_residual:
        return "rsuv"
    if not has_sum:
        return "uvwz"
    return "zuvw" if get_subscripts(statement.target) else "STsu"
