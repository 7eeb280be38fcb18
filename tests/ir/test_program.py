import dataclasses

import pytest
import sympy as sp
from interpreter import interpret_program

from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import (
    ArrayDeclaration,
    IndexForm,
    IndexSum,
    NameGenerator,
    make_entry,
    make_scalar,
)
from symdescent.ir.program import select_outputs

a, n = make_scalar("a"), make_scalar("n")
i, j = sp.symbols("i j", integer=True)
ROWS = (sp.S.Zero, n - 1)
FORM = IndexForm(a, (ArrayDeclaration("a"),), (ArrayDeclaration("y", (ROWS,)),), ("n",), NameGenerator("any"))


def build_sum_of_squares(index):
    return IndexSum((make_entry("y", index) - a) ** 2, index, *ROWS)


def build_program(**outputs):
    builder = ProgramBuilder(FORM)
    for label, expr in outputs.items():
        builder.add_statement(
            make_entry(builder.declare_output(label, label)), builder.flatten_to_reference(expr)
        )
    return builder.build()


def test_program_is_printed_as_statements():
    assert str(build_program(rss=build_sum_of_squares(i))).splitlines() == [
        "parameters: a",
        "data: y[n]",
        "    r[i] += -a + y[i]  for i in 0..n - 1",
        "    S += r[i]**2  for i in 0..n - 1",
        "    rss += S",
        "output rss: rss",
    ]


def test_named_outputs_share_intermediates_whatever_their_indices():
    program = build_program(rss=build_sum_of_squares(i), mse=build_sum_of_squares(j) / n)
    assert sum("y" in statement.read_names for statement in program.statements) == 1
    assert interpret_program(program, {"a": 1, "y": [2, 4], "n": 2}) == {"rss": [10], "mse": [5]}


def test_selecting_an_output_removes_the_statements_of_the_others():
    program = build_program(rss=build_sum_of_squares(i), penalty=a**2)
    penalty = select_outputs(program, "penalty")
    assert interpret_program(penalty, {"a": 3}) == {"penalty": [9]}
    assert all("y" not in statement.read_names for statement in penalty.statements)
    assert program.outputs == ("rss", "penalty")


def test_program_is_immutable():
    program = build_program(penalty=a**2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        program.statements = ()
    with pytest.raises(TypeError):
        program.arrays["b"] = ArrayDeclaration("b")


def test_resumed_builder_reuses_intermediates_and_leaves_the_program_unchanged():
    program = build_program(rss=build_sum_of_squares(i))
    text, used_names = str(program), set(program.name_generator.used_names)
    builder = ProgramBuilder.from_program(program)
    builder.flatten_to_reference(sp.log(build_sum_of_squares(j)))
    assert len(builder.statements) == len(program.statements) + 1
    assert (str(program), program.name_generator.used_names) == (text, used_names)
