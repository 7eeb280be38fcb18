"""Flattens a cost with its named definitions, so that each name is one intermediate of the program."""

from typing import NamedTuple

import sympy as sp

from symdescent.derivation.intermediate_names import rename_reference
from symdescent.derivation.softmax_quotients import mark_softmax_quotients
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import IndexForm, get_reference_name, make_entry
from symdescent.ir.traversal import Visitor, rewrite
from symdescent.transforms.stability import stabilize_expression


class FlattenedDefinitions(NamedTuple):
    cost: sp.Expr  # in terms of the intermediates
    formulas: list[sp.Expr]  # of the definitions, likewise
    user_names: dict[str, str]  # by the name of the intermediate


def flatten_definitions(builder: ProgramBuilder, form: IndexForm, cost: sp.Expr) -> FlattenedDefinitions:
    intermediate_names: dict[str, str] = {}

    def rename_defined_reference(node: sp.Basic, _: Visitor) -> sp.Basic | None:
        if (node.is_Indexed or node.is_Symbol) and get_reference_name(node) in intermediate_names:
            return rename_reference(node, intermediate_names[get_reference_name(node)])
        return None

    formulas = []
    for name, (value, loops) in form.definitions.items():
        formulas.append(rewrite(stabilize_expression(value)[0], rename_defined_reference))
        reference = builder.flatten_to_reference(mark_softmax_quotients(formulas[-1]), loops)
        indices = [loop.index for loop in loops]
        intermediate = get_reference_name(reference) if reference.is_Indexed or reference.is_Symbol else ""
        is_taken = (
            not intermediate or intermediate in form.arrays or intermediate in intermediate_names.values()
        )
        if is_taken or intermediate not in builder.arrays or reference != make_entry(intermediate, *indices):
            intermediate = builder.declare_array_indexed_by_loops("definition", loops)
            builder.add_statement(make_entry(intermediate, *indices), reference, loops)
        intermediate_names[name] = intermediate
    user_names = {intermediate: name for name, intermediate in intermediate_names.items()}
    return FlattenedDefinitions(
        rewrite(cost, rename_defined_reference) if formulas else cost, formulas, user_names
    )
