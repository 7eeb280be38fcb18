"""Builds a `Program`, flattening index forms into named intermediates (A-normal form).

Every reduction, function argument and function value gets a name, so a body is one function of references or
a polynomial in them. Value numbering gives equal subexpressions one name, whatever their indices are called.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.ir.construction import Branch, build_piecewise, rebuild_node
from symdescent.ir.index_form import (
    ArrayDeclaration,
    IndexForm,
    IndexMaxShift,
    IndexProduct,
    IndexSum,
    Loop,
    Loops,
    Reduction,
    Span,
    find_free_indices,
    find_limit_indices,
    find_references,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.ir.primitives import may_be_infinite
from symdescent.ir.program import Accumulate, Operation, Program, Statement, select_loops_binding_indices
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.ir.subscript_bounds import compute_loop_bounds
from symdescent.ir.traversal import substitute_subexpressions

_OPERATION_BY_REDUCTION_TYPE: dict[type[Reduction], Operation] = {
    IndexSum: "sum",
    IndexMaxShift: "max",
    IndexProduct: "product",
}


class _Definition(NamedTuple):
    """The value of an intermediate. The first `rank` loops index it, and the others reduce `body`."""

    body: sp.Expr
    loops: Loops
    rank: int
    operation: Operation


class ProgramBuilder:
    """The mutable counterpart of `Program`, which documents the shared attributes."""

    def __init__(self, form: IndexForm) -> None:
        self.form = form
        self.name_generator = form.name_generator.copy()
        self.arrays = dict(form.arrays)
        self.statements: list[Statement] = []
        self.named_outputs: dict[str, tuple[str, ...]] = {}
        self.direction_names: tuple[str, ...] = ()
        self.constant_tables: dict[str, tuple[float, ...]] = {}
        self.write_once_outputs: set[str] = set()
        self.parameter_dependent_names = set(form.parameter_names)
        self.is_differentiating = False  # the `is_derivative` of new statements
        self._name_by_definition: dict[_Definition, str] = {}
        self._flatten_cache: dict[tuple[sp.Expr, Loops], sp.Expr] = {}
        self._partials_cache: dict[sp.Expr, dict[sp.Expr, sp.Expr]] = {}

    @classmethod
    def from_declarations(cls, program: Program) -> ProgramBuilder:
        """A builder with everything of `program` but its statements, for a pass that rewrites them."""
        builder = cls(program.form)
        builder.name_generator = program.name_generator.copy()
        builder.arrays = dict(program.arrays)
        builder.named_outputs = dict(program.named_outputs)
        builder.direction_names = program.direction_names
        builder.constant_tables = dict(program.constant_tables)
        builder.write_once_outputs = set(program.write_once_outputs)
        return builder

    @classmethod
    def from_program(cls, program: Program) -> ProgramBuilder:
        """A builder that appends to the statements of `program` and reuses its intermediates."""
        builder = cls.from_declarations(program)
        writer_counts = Counter(statement.target_name for statement in program.statements)
        for statement in program.statements:
            builder.append_statement(statement)
            name, subscripts = statement.target_name, get_subscripts(statement.target)
            is_definition = subscripts == tuple(loop.index for loop in statement.loops[: len(subscripts)])
            if is_definition and writer_counts[name] == 1 and name not in program.outputs:
                definition = _Definition(
                    statement.body, statement.loops, len(subscripts), statement.operation
                )
                builder._name_by_definition[definition] = name
        return builder

    def build(self) -> Program:
        return Program(
            form=self.form,
            arrays=frozendict(self.arrays),
            statements=tuple(self.statements),
            named_outputs=frozendict(self.named_outputs),
            direction_names=self.direction_names,
            constant_tables=frozendict(self.constant_tables),
            write_once_outputs=frozenset(self.write_once_outputs),
            name_generator=self.name_generator.copy(),
        )

    def declare_array(self, label: str, axes: Iterable[Span] = ()) -> str:
        name = self.name_generator.generate_name(label)
        self.arrays[name] = ArrayDeclaration(name, tuple(axes))
        return name

    def declare_array_indexed_by_loops(self, label: str, loops: Loops) -> str:
        """Declare an array with an entry for each iteration of `loops`."""
        return self.declare_array(label, (compute_loop_bounds(loop, loops) for loop in loops))

    def declare_output(self, output_label: str, array_label: str, shape: Iterable[sp.Expr | int] = ()) -> str:
        """Declare a zero-based array of `shape`, as the whole of the output `output_label`."""
        name = self.declare_array(array_label, ((sp.S.Zero, length - sp.S.One) for length in shape))
        self.named_outputs[output_label] = (name,)
        return name

    def add_constant_table(self, values: tuple[float, ...]) -> str:
        for name, table in self.constant_tables.items():
            if table == values and type(table[0]) is type(values[0]):
                return name
        name = self.declare_array("table", [(sp.S.Zero, sp.Integer(len(values) - 1))])
        self.constant_tables[name] = values
        return name

    def append_statement(self, statement: Statement) -> None:
        if statement.operation != "max" and not self.parameter_dependent_names.isdisjoint(
            statement.read_names
        ):
            self.parameter_dependent_names.add(statement.target_name)
        self.statements.append(statement)

    def add_statement(
        self, target: sp.Expr, body: sp.Expr, loops: Loops = (), operation: Operation = "sum"
    ) -> None:
        self.append_statement(Accumulate(target, body, loops, operation, self.is_differentiating))

    def accumulate_terms(self, target: sp.Expr, terms: Sequence[sp.Expr], loops: Loops) -> None:
        """Add `terms` to `target` in one statement, or in one each if they may be matrix products."""
        is_reduction = any(loop.index not in find_free_indices(target) for loop in loops)
        for body in terms if target.is_Indexed and is_reduction else [sp.Add(*terms)]:
            if body != 0:
                self.add_statement(target, body, loops)

    def define_intermediate_unless_atomic(
        self, body: sp.Expr, scope: Loops, over: Loops = (), operation: Operation = "sum", label: str = "u"
    ) -> sp.Expr:
        """A reference to `body` reduced by the loops `over`, inside `scope`. An atom is not copied."""
        if not over and (body.is_Atom or body.is_Indexed):
            return body
        return self.materialize_intermediate(body, scope, over, operation, label)

    def materialize_intermediate(
        self, body: sp.Expr, scope: Loops, over: Loops = (), operation: Operation = "sum", label: str = "u"
    ) -> sp.Expr:
        """Like `define_intermediate_unless_atomic`, but copies an atom or an entry too."""
        outer_loops = _find_fewest_loops_covering_indices(
            find_free_indices(body) | find_limit_indices(*over), scope
        )
        loops, renaming = self.canonicalize_loop_indices((*outer_loops, *over))
        definition = _Definition(
            substitute_subexpressions(body, renaming), loops, len(outer_loops), operation
        )
        if definition not in self._name_by_definition:
            output_loops = loops[: definition.rank]
            name = self._name_by_definition[definition] = self.declare_array_indexed_by_loops(
                label, output_loops
            )
            target = make_entry(name, *(loop.index for loop in output_loops))
            self.add_statement(target, definition.body, loops, operation)
        return make_entry(self._name_by_definition[definition], *(loop.index for loop in outer_loops))

    def canonicalize_loop_indices(
        self,
        loops: Loops,
        avoid: Collection[sp.Symbol] = (),
        outer_renaming: Mapping[sp.Symbol, sp.Expr] | None = None,
    ) -> tuple[Loops, dict[sp.Symbol, sp.Expr]]:
        """`loops` by the canonical index of each span, and the renaming, which extends `outer_renaming`."""
        renaming, renamed_loops, used_indices = dict(outer_renaming or {}), [], set(avoid)
        for index, first, last in loops:
            span = substitute_subexpressions(first, renaming), substitute_subexpressions(last, renaming)
            loop = self.name_generator.make_loop(span, used_indices, index.name)
            renaming[index] = loop.index
            used_indices.add(loop.index)
            renamed_loops.append(loop)
        return tuple(renamed_loops), {old: new for old, new in renaming.items() if old != new}

    def flatten_to_reference(self, expr: sp.Expr, scope: Loops = (), label: str = "u") -> sp.Expr:
        """A reference to the value of the index form `expr`."""
        return self.define_intermediate_unless_atomic(
            self.flatten_to_polynomial(expr, scope), scope, label=label
        )

    def flatten_to_polynomial(self, expr: sp.Expr, scope: Loops = ()) -> sp.Expr:
        """`expr` as a Laurent polynomial in references."""
        if (expr, scope) not in self._flatten_cache:
            self._flatten_cache[expr, scope] = self._flatten_to_polynomial_uncached(expr, scope)
        return self._flatten_cache[expr, scope]

    def flatten_to_monomial(self, expr: sp.Expr, scope: Loops) -> sp.Expr:
        """`expr` as a monomial in references, so that multiplying by it distributes nothing."""
        polynomial = self.flatten_to_polynomial(expr, scope)
        return (
            self.define_intermediate_unless_atomic(polynomial, scope, label="r")
            if polynomial.is_Add
            else polynomial
        )

    def compute_partials(self, body: sp.Expr) -> dict[sp.Expr, sp.Expr]:
        """The nonzero partial derivatives of `body` by its parameter-dependent references."""
        if body not in self._partials_cache:
            terms_by_reference = defaultdict(list)
            for term in sp.Add.make_args(body):
                for reference in find_references(term):
                    if get_reference_name(reference) in self.parameter_dependent_names:
                        terms_by_reference[reference].append(differentiate_expression(term, reference))
            self._partials_cache[body] = {
                reference: partial
                for reference, terms in terms_by_reference.items()
                if (partial := sp.Add(*terms)) != 0
            }
        return self._partials_cache[body]

    def _flatten_to_polynomial_uncached(self, expr: sp.Expr, scope: Loops) -> sp.Expr:
        if expr.is_Indexed or expr.is_Atom or expr.is_number:
            return expr
        if isinstance(expr, Reduction):
            return self._flatten_reduction(expr, scope)
        if expr.is_Add:
            return sp.Add(*(self.flatten_to_polynomial(term, scope) for term in expr.args))
        if expr.is_Mul:
            return sp.Mul(*(self.flatten_to_monomial(factor, scope) for factor in expr.args))
        if expr.is_Pow and expr.exp.is_Integer:
            return self.flatten_to_reference(expr.base, scope, "r") ** expr.exp
        if isinstance(expr, sp.Piecewise):
            return self.define_intermediate_unless_atomic(
                self._flatten_piecewise(expr, scope), scope, label="h"
            )
        arguments = [node if node.is_number else self.flatten_to_reference(node, scope) for node in expr.args]
        return self.define_intermediate_unless_atomic(rebuild_node(expr, arguments), scope, label="h")

    def _flatten_reduction(self, expr: Reduction, scope: Loops) -> sp.Expr:
        """Directly nested reductions of one type become one statement."""
        reduction_type = type(expr)
        loops: Loops = ()
        while type(expr) is reduction_type:
            loops, expr = (*loops, expr.loop), expr.body
        body = self.flatten_to_polynomial(expr, (*scope, *loops))
        operation = _OPERATION_BY_REDUCTION_TYPE[reduction_type]
        return self.define_intermediate_unless_atomic(body, scope, loops, operation, "z" if scope else "S")

    def _flatten_piecewise(self, expr: sp.Piecewise, scope: Loops) -> sp.Expr:
        """A branch stays inline, because an intermediate would be evaluated where the branch is not taken."""
        unconditional_nodes = set(sp.preorder_traversal(expr.args[0].cond))

        def flatten_in_branch(node: sp.Basic, mask: Callable[[sp.Expr], sp.Expr]) -> sp.Basic:
            if node.is_Indexed or node.is_Atom or node.is_number:
                return node
            if node in unconditional_nodes and isinstance(node, sp.Expr):
                return self.flatten_to_reference(node, scope, "r")
            if node.is_Relational and node.has(sp.Piecewise):  # generated code repeats each condition
                return rebuild_node(node, [self.flatten_to_reference(side, scope, "r") for side in node.args])
            if isinstance(node, IndexSum) and may_be_infinite(node.body):
                return self.flatten_to_reference(IndexSum(mask(node.body), *node.loop), scope)
            if isinstance(node, Reduction | sp.Piecewise) and node.has(Reduction):
                return self.flatten_to_reference(node, scope)
            return rebuild_node(node, [flatten_in_branch(argument, mask) for argument in node.args])

        branches: list[Branch] = []
        for index, (value, condition) in enumerate(expr.args):
            mask = functools.partial(_mask_outside_branch, expr, index)
            branches.append((flatten_in_branch(value, mask), flatten_in_branch(condition, lambda body: body)))
        return build_piecewise(*branches)


def _find_fewest_loops_covering_indices(indices: frozenset[sp.Symbol], scope: Loops) -> Loops:
    """The fewest loops that visit every value that `indices` take in `scope`."""
    loops = select_loops_binding_indices(indices, scope)
    if len(indices) == 1 < len(loops):  # z[j] for j ≤ i is computed once for all i
        return (Loop(loops[-1].index, *compute_loop_bounds(loops[-1], scope)),)
    return loops


def _mask_outside_branch(piecewise: sp.Piecewise, branch_index: int, body: sp.Expr) -> sp.Expr:
    """`body` where `piecewise` takes the branch at `branch_index`, and 0 elsewhere."""
    condition = piecewise.args[branch_index].cond
    earlier = [(0, branch.cond) for branch in piecewise.args[:branch_index]]
    default = [] if condition == sp.true else [(0, True)]
    return build_piecewise(*earlier, (body, condition), *default)
