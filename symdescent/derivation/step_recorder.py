"""The list of steps of a derivation in progress, and the dependencies between its intermediates."""

import itertools
from typing import NamedTuple

import sympy as sp

from symdescent.derivation.inlining import get_loop_subscripts
from symdescent.derivation.intermediate_names import get_output_loops
from symdescent.derivation.matrix_notation import MatrixNotationConverter, NoMatrixFormError
from symdescent.derivation.offset_deltas import collapse_offset_deltas
from symdescent.derivation.symbolic_derivatives import SymbolicDerivatives
from symdescent.ir.index_form import Loops, find_referenced_names, make_entry

_MAX_INNER_DERIVATIVE_COUNT = 6  # with more, backpropagation is shorter


class DerivationStep(NamedTuple):
    """`lhs = rhs`, by `rule`. A definition binds its `lhs` for all later steps."""

    rule: str
    lhs: sp.Expr
    rhs: sp.Expr
    is_definition: bool = False


class StepRecorder:
    def __init__(self, derivatives: SymbolicDerivatives) -> None:
        self.symbolic_derivatives = derivatives
        self.index_derivatives = index_derivatives = derivatives.index_derivatives
        self.user_symbols = derivatives.user_symbols
        self.matrix_converter = MatrixNotationConverter(self.user_symbols)  # keeps the named intermediates
        self.steps: list[DerivationStep] = []
        self.body_by_statement = {
            statement: index_derivatives.build_intermediate_definition(
                statement.target, get_output_loops(statement)
            )
            for statement in (*index_derivatives.definition_statements, index_derivatives.cost_statement)
        }
        # The parameters and named intermediates on which each name depends, including itself.
        self.dependencies = {name: {name} for name in derivatives.parameter_names}
        for statement, body in self.body_by_statement.items():
            self.dependencies[statement.target_name] = self.find_parameters_and_intermediates_read(body) | {
                statement.target_name
            }
        displayed_names = {statement.target_name for statement in index_derivatives.displayed_statements}
        self.has_nested_intermediates = any(
            find_referenced_names(self.body_by_statement[statement]) & displayed_names
            for statement in index_derivatives.displayed_statements
        )
        self.is_backpropagated = self.has_nested_intermediates and not self._is_forward_mode_concise()
        self.placeholder_argument = index_derivatives.get_auxiliary_symbol("u", "x", "t")
        self._recorded_keys: set[tuple[str, ...]] = set()

    def _is_forward_mode_concise(self) -> bool:
        """Forward mode derives each intermediate once per parameter, and has no matrix form for a layer."""
        derivatives = self.index_derivatives
        names = [statement.target_name for statement in derivatives.displayed_statements]
        parameter_names = derivatives.form.parameter_names
        if any(len(derivatives.builder.arrays[name].axes) > 1 for name in (*names, *parameter_names)):
            return False
        inner_derivative_count = sum(len(self.dependencies[name] & parameter_names) for name in names)
        return inner_derivative_count <= max(len(names), _MAX_INNER_DERIVATIVE_COUNT)

    def find_parameters_and_intermediates_read(self, expr: sp.Expr) -> set[str]:
        return set().union(*(self.dependencies.get(name, ()) for name in find_referenced_names(expr)))

    def append_step_unless_redundant(self, step: DerivationStep) -> None:
        """Append `step`, unless it is an identity or repeats the previous equation."""
        is_repeated = self.steps and (self.steps[-1].lhs, self.steps[-1].rhs) == (step.lhs, step.rhs)
        if step.lhs != step.rhs and not is_repeated:
            self.steps.append(step)

    def add_index_form_step(self, rule: str, lhs: sp.Expr, rhs: sp.Expr, is_definition: bool = False) -> None:
        convert = self.user_symbols.convert_index_formula
        rhs = collapse_offset_deltas(rhs, self.index_derivatives.builder.name_generator, allow_cases=True)
        self.append_step_unless_redundant(DerivationStep(rule, convert(lhs), convert(rhs), is_definition))

    def add_matrix_form_step(self, lhs: sp.Expr, rhs: sp.Expr, loops: Loops) -> bool:
        """Add an equation of index formulas in matrix notation. Return False if a side has no matrix form."""
        try:
            sides = [self.matrix_converter.convert_expression(side, loops) for side in (lhs, rhs)]
        except NoMatrixFormError:
            return False
        self.append_step_unless_redundant(DerivationStep("in matrix form", *sides))
        return True

    def register_key_if_new(self, *key: str) -> bool:
        """Return True on the first call with `key`, so that an auxiliary equation is recorded once."""
        is_new = key not in self._recorded_keys
        self._recorded_keys.add(key)
        return is_new

    def make_generic_array_entries(self, *names: str) -> tuple[list[sp.Expr], Loops]:
        """Return one entry of each array, subscripted by distinct indices, and the loops of those indices."""
        array_loops = self.index_derivatives.make_array_loops(*names)
        entries = [
            make_entry(name, *get_loop_subscripts(loops))
            for name, loops in zip(names, array_loops, strict=True)
        ]
        return entries, tuple(itertools.chain(*array_loops))
