"""The statement form: an immutable list of statements over named arrays, such as z[i] += X[i, j]*w[j].

Invariants of a `Program`:

- Every name that a statement reads or writes is declared in `arrays`, or is a size of the form.
- An array is zero (the identity of its operation) before its first statement, and complete before it is read.
- A body contains no `Reduction`. Parameters, data and constant tables are never written.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import sympy as sp

from symdescent.ir.index_form import (
    ArrayDeclaration,
    IndexForm,
    Loop,
    Loops,
    NameGenerator,
    find_free_indices,
    find_limit_indices,
    find_references,
    get_reference_name,
    get_subscripts,
)

Operation = Literal["sum", "max", "product"]
_OPERATOR_SYMBOLS: dict[Operation, str] = {"sum": "+=", "max": "max=", "product": "*="}


@dataclass(frozen=True, eq=False)
class Accumulate:
    """`target += body`, or another `operation`, on each iteration of `loops`. Compares by identity."""

    target: sp.Expr
    body: sp.Expr
    loops: Loops = ()
    operation: Operation = "sum"
    is_derivative: bool = False  # its products come from the chain rule, where 0·∞ is 0

    def __str__(self) -> str:
        assignment = f"{self.target} {_OPERATOR_SYMBOLS[self.operation]} {self.body}"
        loops = ", ".join(f"{index} in {first}..{last}" for index, first, last in self.loops)
        return f"{assignment}  for {loops}" if loops else assignment

    @property
    def target_name(self) -> str:
        return get_reference_name(self.target)

    @cached_property
    def read_references(self) -> tuple[sp.Expr, ...]:
        limits = (limit for loop in self.loops for limit in loop.span)
        return find_references(sp.Tuple(self.body, *get_subscripts(self.target), *limits))

    @cached_property
    def read_names(self) -> frozenset[str]:
        return frozenset(map(get_reference_name, self.read_references))

    @cached_property
    def reduction_loops(self) -> Loops:
        """The loops whose iterations all update the same entry of the target."""
        return tuple(loop for loop in self.loops if loop.index not in find_free_indices(self.target))

    @cached_property
    def output_loops(self) -> Loops:
        """The loops that select the entry of the target."""
        return tuple(loop for loop in self.loops if loop not in self.reduction_loops)


# The union of the statement types. Each has `target_name`, `loops`, `read_references` and `read_names`,
# and a row in `autodiff.rules.DERIVATIVE_RULES`.
Statement = Accumulate


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    """Statements in execution order. `ProgramBuilder` creates one, and a pass maps one to another."""

    form: IndexForm
    arrays: Mapping[str, ArrayDeclaration]
    statements: tuple[Statement, ...]
    named_outputs: Mapping[str, tuple[str, ...]]  # the arrays of each output, such as "gradient"
    direction_names: tuple[str, ...]  # the arrays that form the vector v of a Hessian-vector product
    constant_tables: Mapping[str, tuple[float, ...]]  # vectors of constants, which a kernel reads like data
    write_once_outputs: frozenset[str]  # output arrays whose last subscript is distinct on each iteration
    name_generator: NameGenerator  # copy it before generating a name

    def __str__(self) -> str:
        inputs = {
            "parameters": [array.name for array in self.form.parameters],
            "data": [array.name for array in self.form.data],
            "directions": self.direction_names,
            "tables": list(self.constant_tables),
        }
        lines = [f"{label}: {self._format_declarations(names)}" for label, names in inputs.items() if names]
        lines += [f"    {statement}" for statement in self.statements]
        lines += [
            f"output {label}: {self._format_declarations(names)}"
            for label, names in self.named_outputs.items()
        ]
        return "\n".join(lines)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The arrays of all outputs, in the order in which a kernel concatenates them."""
        return tuple(name for names in self.named_outputs.values() for name in names)

    def find_output_statements(self, label: str) -> list[Statement]:
        return [
            statement for statement in self.statements if statement.target_name in self.named_outputs[label]
        ]

    def _format_declarations(self, names: Iterable[str]) -> str:
        return ", ".join(f"{name}{list(self.arrays[name].shape) or ''}" for name in names)


def eliminate_dead_statements(program: Program) -> Program:
    """Remove the statements on which no output depends."""
    live_names, live_statements = set(program.outputs), []
    for statement in reversed(program.statements):
        if statement.target_name in live_names:
            live_statements.append(statement)
            live_names |= statement.read_names
    return dataclasses.replace(program, statements=tuple(reversed(live_statements)))


def select_outputs(program: Program, *labels: str) -> Program:
    """The program that computes only the outputs `labels`, in that order."""
    named_outputs = frozendict({label: program.named_outputs[label] for label in labels})
    return eliminate_dead_statements(dataclasses.replace(program, named_outputs=named_outputs))


def iterate_statement_reads(statements: Iterable[Statement]) -> Iterator[tuple[sp.Expr, Loops]]:
    """Yield each reference that `statements` read, with its enclosing loops."""
    for statement in statements:
        for reference in statement.read_references:
            yield reference, statement.loops


def select_loops_binding_indices(indices: frozenset[sp.Symbol], scope: Loops) -> tuple[Loop, ...]:
    """The loops of `scope` over `indices`, and those on which their limits depend."""
    for loop in reversed(scope):
        if loop.index in indices:
            indices |= find_limit_indices(loop)
    return tuple(loop for loop in scope if loop.index in indices)
