"""A pass that moves gathers such as a[g[i]] into separate loops, so that the remaining loop vectorises."""

from dataclasses import replace

import sympy as sp

from symdescent.compiler.contractions import has_constant_stride
from symdescent.compiler.tiling import RowTiling
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import Loop, find_free_indices, find_limit_indices, get_reference_name
from symdescent.ir.program import Accumulate, Program
from symdescent.ir.traversal import substitute_subexpressions


def move_gathers_to_separate_loops(program: Program, tiling: RowTiling) -> Program:
    builder = ProgramBuilder.from_declarations(program)
    for statement in program.statements:
        if row_loop := tiling.find_row_loop(statement.loops):
            copies = {
                gather: builder.materialize_intermediate(gather, (row_loop,), label=name)
                for gather in _find_gathers_blocking_vectorization(statement, row_loop)
                if (name := get_reference_name(gather)) not in program.form.index_array_names
            }
            if copies:
                statement = replace(statement, body=substitute_subexpressions(statement.body, copies))
        builder.append_statement(statement)
    return builder.build()


def _find_gathers_blocking_vectorization(statement: Accumulate, row_loop: Loop) -> list[sp.Expr]:
    """The reads with no constant stride along `row_loop`, if nothing else prevents its vectorisation."""
    row = row_loop.index
    if row in find_limit_indices(*statement.loops) or not has_constant_stride(statement.target, row):
        return []
    gathers = [
        reference for reference in statement.read_references if not has_constant_stride(reference, row)
    ]
    return gathers if all(find_free_indices(gather) == {row} for gather in gathers) else []
