"""The programs of the exported functions, and the facts about their inputs that every target needs."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import sympy as sp

from symdescent.autodiff import kernel_programs
from symdescent.errors import Error
from symdescent.ir.index_form import (
    IndexForm,
    Span,
    find_free_indices,
    find_referenced_names,
    get_reference_name,
    get_subscripts,
)
from symdescent.ir.primitives import may_be_infinite
from symdescent.ir.program import Accumulate, Program, eliminate_dead_statements, select_outputs
from symdescent.ir.special_functions import IsZero, OpaqueSum, Select, ShiftCorrection
from symdescent.ir.subscript_bounds import compute_subscript_bounds, iterate_array_accesses
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions

# The program of each function, and the outputs that the function returns.
_FUNCTIONS: dict[str, tuple[Callable[[IndexForm], Program], tuple[str, ...]]] = {
    "value": (kernel_programs.build_value_program, ("value",)),
    "gradient": (kernel_programs.build_gradient_program, ("gradient",)),
    "value_and_gradient": (kernel_programs.build_gradient_program, ("value", "gradient")),
    "hessian": (kernel_programs.build_hessian_program, ("hessian",)),
    "hvp": (kernel_programs.build_hvp_program, ("hvp",)),
}
FUNCTION_NAMES = tuple(_FUNCTIONS)


class SubscriptCheck(NamedTuple):
    """The subscripts of the array `name` cover `accessed`, which must be empty or inside `declared`."""

    name: str
    accessed: Span
    declared: Span


@functools.lru_cache(maxsize=64)
def build_export_program(form: IndexForm, function_name: str) -> Program:
    build_program, labels = _FUNCTIONS[function_name]
    program = select_outputs(build_program(form), *labels)
    for statement in program.statements:
        if type(statement) is not Accumulate or statement.operation == "product":
            raise Error(f"The statement `{statement}` cannot be exported. Use cost.compile() for this cost.")
    program = eliminate_dead_statements(_defer_scalar_factors(_fold_shift_corrections(program)))
    return eliminate_dead_statements(_fuse_selections(_compare_indices_directly(program)))


def _fold_shift_corrections(program: Program) -> Program:
    """Propagate the value 0 of `ShiftCorrection`. An array library would spend a pass on each use."""
    writer_counts = Counter(statement.target_name for statement in program.statements)
    constants: dict[str, sp.Expr] = {}

    def fold_node(node: sp.Basic) -> sp.Basic:
        if node.is_Indexed or node.is_Symbol:
            return constants.get(get_reference_name(node), node)
        if node.func is OpaqueSum and all(argument.is_Integer for argument in node.args):
            return sp.Add(*node.args)
        return sp.S.Zero if node.func is ShiftCorrection else node

    statements = []
    for statement in program.statements:
        if statement.body.has(ShiftCorrection) or not statement.read_names.isdisjoint(constants):
            statement = dataclasses.replace(statement, body=rewrite_bottom_up(statement.body, fold_node))
            body, name = statement.body, statement.target_name
            is_definition = statement.operation == "sum" and writer_counts[name] == 1
            covers_array = tuple(loop.span for loop in statement.loops) == program.arrays[name].axes
            if is_definition and body.is_Integer and (body == 0 or covers_array):
                constants[name] = body
        statements.append(statement)
    return dataclasses.replace(program, statements=tuple(statements))


def _defer_scalar_factors(program: Program) -> Program:
    """Substitute an adjoint such as 2*r[i] into the sums that read it, which then scale their results."""
    writer_counts = Counter(statement.target_name for statement in program.statements)
    definitions: dict[str, Accumulate] = {}
    substitute_definition = functools.partial(_substitute_definition, definitions)
    statements = []
    for statement in program.statements:
        name, factors = statement.target_name, sp.Mul.make_args(statement.body)
        if statement.is_derivative and statement.reduction_loops:
            if not statement.read_names.isdisjoint(definitions):
                statement = dataclasses.replace(statement, body=sp.Mul(*map(substitute_definition, factors)))
        elif statement.is_derivative and writer_counts[name] == 1:
            varying = [factor for factor in factors if find_free_indices(factor)]
            if _is_elementwise(statement, program) and len(varying) == 1 and varying[0].is_Indexed:
                definitions[name] = statement
        statements.append(statement)
    return dataclasses.replace(program, statements=tuple(statements))


def _compare_indices_directly(program: Program) -> Program:
    """Replace IsZero(u[i, j]), where u[i, j] is j - z[i], with a comparison that needs no array u."""
    writer_counts = Counter(statement.target_name for statement in program.statements)
    differences: dict[str, Accumulate] = {}
    statements = []
    for statement in program.statements:
        name, body = statement.target_name, statement.body
        if body.func is IsZero:
            difference = _substitute_definition(differences, body.args[0])
            if (index := _find_minuend_index(difference, statement)) is not None:
                statement = dataclasses.replace(statement, body=sp.KroneckerDelta(index, index - difference))
        is_difference = _find_minuend_index(body, statement) is not None
        if is_difference and writer_counts[name] == 1 and _is_elementwise(statement, program):
            differences[name] = statement
        statements.append(statement)
    return dataclasses.replace(program, statements=tuple(statements))


def _find_minuend_index(expr: sp.Expr, statement: Accumulate) -> sp.Symbol | None:
    """The loop index j of `statement` for which `expr` is j minus an array entry, or None."""
    indices = (loop.index for loop in statement.loops if expr.is_Add and loop.index in expr.args)
    return next((index for index in indices if (index - expr).is_Indexed), None)


def _fuse_selections(program: Program) -> Program:
    """Substitute a single-use `IsZero` into its `Select`, and a single-use `Select` into its reduction."""
    writer_counts = Counter(statement.target_name for statement in program.statements)
    reader_counts = Counter(name for statement in program.statements for name in statement.read_names)
    indicators: dict[str, Accumulate] = {}
    selections: dict[str, Accumulate] = {}
    statements = []
    for statement in program.statements:
        name, body = statement.target_name, statement.body
        if body.func is Select:
            body = Select(_substitute_definition(indicators, body.args[0]), *body.args[1:])
        elif statement.reduction_loops:
            body = _substitute_definition(selections, body)
        if body != statement.body:
            statement = dataclasses.replace(statement, body=body)
        # A derivative has other rules for products and quotients, so these must stay in their statement.
        is_fusible = body.func in (IsZero, Select) and not body.has(sp.Mul, sp.Pow)
        is_single_use = writer_counts[name] == reader_counts[name] == 1
        if is_fusible and is_single_use and _is_elementwise(statement, program):
            (indicators if body.func is IsZero else selections)[name] = statement
        statements.append(statement)
    return dataclasses.replace(program, statements=tuple(statements))


def _is_elementwise(statement: Accumulate, program: Program) -> bool:
    """Whether `statement` writes each entry of its target once, with the loop indices as subscripts."""
    covers_array = tuple(loop.span for loop in statement.loops) == program.arrays[statement.target_name].axes
    return covers_array and get_subscripts(statement.target) == tuple(loop.index for loop in statement.loops)


def _substitute_definition(definitions: Mapping[str, Accumulate], expr: sp.Expr) -> sp.Expr:
    if not expr.is_Indexed or (definition := definitions.get(get_reference_name(expr))) is None:
        return expr
    renaming = dict(zip(definition.target.indices, expr.indices, strict=True))
    return substitute_subexpressions(definition.body, renaming)


def build_infinity_test(program: Program) -> Callable[[sp.Expr], bool]:
    """A test of whether an expression over the arrays of `program` can be infinite for finite inputs."""
    names: set[str] = set()

    def is_possibly_infinite(expr: sp.Expr) -> bool:
        return may_be_infinite(expr) or not names.isdisjoint(find_referenced_names(expr))

    for statement in program.statements:
        if is_possibly_infinite(statement.body):
            names.add(statement.target_name)
    return is_possibly_infinite


def list_subscript_checks(form: IndexForm) -> list[SubscriptCheck]:
    """The bounds checks that the shapes of the inputs do not imply."""
    checks = []
    for entry, loops in iterate_array_accesses(form.expr):
        name = get_reference_name(entry)
        for subscript, (first, last) in zip(entry.indices, form.arrays[name].axes, strict=True):
            lower, upper = compute_subscript_bounds(subscript, loops)
            if not all(margin.is_Integer and margin >= 0 for margin in (lower - first, last - upper)):
                checks.append(SubscriptCheck(name, (lower, upper), (first, last)))
    return list(dict.fromkeys(checks))
