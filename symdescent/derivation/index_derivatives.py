"""The derivatives of one cost, as index formulas in a few named intermediates."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

import sympy as sp

from symdescent.autodiff.structured_jacobians import GradientOuterProduct, JacobianBuilder, JacobianTerm
from symdescent.autodiff.sweeps import run_reverse_sweep
from symdescent.derivation.calculus_rules import list_differentiation_rules
from symdescent.derivation.inlining import IndexTuple, Inliner, build_entry_with_boundary_cases
from symdescent.derivation.intermediate_names import (
    SOFTMAX_LETTERS,
    SoftmaxDefinition,
    get_output_loops,
    iterate_softmax_statements,
    rename_reference,
    select_named_intermediates,
)
from symdescent.derivation.quotient_rule import combine_quotient_terms
from symdescent.derivation.simplification import add_and_merge_similar_terms
from symdescent.derivation.softmax_quotients import SoftmaxProgramBuilder, mark_softmax_quotients
from symdescent.derivation.user_definitions import flatten_definitions
from symdescent.ir.index_form import (
    IndexForm,
    Loop,
    Loops,
    NameGenerator,
    Reduction,
    Span,
    find_referenced_names,
    find_references,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.ir.program import Accumulate
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions
from symdescent.transforms.stability import stabilize_expression

_INDEX_LETTERS = "ijklmpstaebcq"  # those that have a Unicode subscript come first
_MAX_DISTRIBUTED_OPERATION_COUNT = 24


class _DisplayNameGenerator(NameGenerator):
    """Names each new index by the first unused letter of `_INDEX_LETTERS`."""

    def make_loop(self, span: Span, avoid: Collection[sp.Symbol] = (), preferred_name: str = "i") -> Loop:
        letter = next((letter for letter in _INDEX_LETTERS if letter not in self.used_names), preferred_name)
        return super().make_loop(span, avoid, letter)


class IndexDerivatives:
    """Differentiates the program that a kernel compiles, without its overflow guards."""

    def __init__(self, form: IndexForm) -> None:
        self.form = form
        expr, self.rewrites = stabilize_expression(form.expr)
        self.builder = builder = SoftmaxProgramBuilder(dataclasses.replace(form, expr=expr))
        builder.name_generator = _DisplayNameGenerator(
            form.name_generator.used_names, form.name_generator.indices_by_span
        )
        self.inliner = Inliner(builder)
        expr, definition_formulas, user_names = flatten_definitions(builder, form, expr)
        self.stabilized_formulas = sp.Tuple(expr, *definition_formulas)
        self.cost_symbol = make_entry(builder.declare_array("cost"))
        builder.add_statement(self.cost_symbol, builder.flatten_to_polynomial(mark_softmax_quotients(expr)))
        self.cost_statement = builder.statements[-1]

        softmax_pairs = list(iterate_softmax_statements(builder))
        softmax_names = {statement.target_name for pair in softmax_pairs for statement in pair}
        quotient_name_by_body = {
            statement.body: statement.target_name
            for statement in builder.statements[:-1]
            if not statement.reduction_loops
        }
        quotient_names = [
            quotient_name_by_body.get(exp.target / total.target, "") for exp, total in softmax_pairs
        ]
        letters_by_statement = select_named_intermediates(
            self.inliner, {self.cost_statement.target_name, *softmax_names}, quotient_names, user_names
        )
        self.displayed_statements = [  # the chain rule is shown through these
            statement
            for statement in letters_by_statement
            if statement.target_name in builder.parameter_dependent_names
        ]
        self._jacobian_builder = JacobianBuilder(builder)
        self._adjoints, self._gradient_names = run_reverse_sweep(builder, self.cost_symbol)

        self.softmax_definitions = []
        for (exp_statement, sum_statement), name in zip(softmax_pairs, quotient_names, strict=True):
            if name:  # the cost reads the softmax itself, and not only the logarithm of its normalizer
                self.softmax_definitions.append(SoftmaxDefinition(name, exp_statement, sum_statement))
                continue
            name = builder.declare_array("softmax", builder.arrays[exp_statement.target_name].axes)
            self.softmax_definitions.append(SoftmaxDefinition(name, exp_statement, sum_statement))
            builder.add_statement(
                rename_reference(exp_statement.target, name),
                exp_statement.target / sum_statement.target,
                exp_statement.loops,
            )
            letters_by_statement[builder.statements[-1]] = SOFTMAX_LETTERS
        self.definition_statements = list(letters_by_statement)  # the displayed ones and the softmaxes
        self.retained_names = frozenset(statement.target_name for statement in letters_by_statement)

        self._display_name_generator = NameGenerator(
            [*form.name_generator.used_names, "I"], builder.name_generator.indices_by_span
        )
        self.get_auxiliary_symbol = functools.cache(self._make_symbol_with_unused_display_name)
        self.display_names = {
            self.cost_statement.target_name: form.cost_name or self._generate_display_name("J", "L", "F")
        }
        for statement, letters in letters_by_statement.items():
            is_matrix = len(get_subscripts(statement.target)) == 2
            candidates = letters.upper() if is_matrix else letters
            self.display_names[statement.target_name] = user_names.get(
                statement.target_name
            ) or self._generate_display_name(*candidates)

    def _make_symbol_with_unused_display_name(self, *candidates: str) -> sp.Symbol:
        """Make a symbol that does not occur in the cost, such as the step size."""
        name = self.builder.name_generator.generate_name("variable")
        self.display_names[name] = self._generate_display_name(*candidates)
        return make_entry(name)

    def _generate_display_name(self, *candidates: str) -> str:
        """Reserve a printed name that differs from the user's names and from all indices."""
        indices_by_span = self.builder.name_generator.indices_by_span
        self._display_name_generator.used_names |= {
            index.name for indices in indices_by_span.values() for index in indices
        }
        name = self._display_name_generator.generate_name(*candidates)
        self.builder.name_generator.used_names.add(name)
        return name

    def make_array_loops(self, *names: str) -> list[Loops]:
        """Make the loops over the entries of each array, with indices that are distinct across arrays."""
        array_loops: list[Loops] = []
        for name in names:
            used_indices = [loop.index for loops in array_loops for loop in loops]
            array_loops.append(
                self.builder.name_generator.make_loops(self.builder.arrays[name].axes, used_indices)
            )
        return array_loops

    def build_intermediate_definition(self, reference: sp.Expr, scope: Loops) -> sp.Expr:
        return self.inliner.build_intermediate_definition(reference, scope, self.retained_names)

    def inline_all_intermediates(self, expr: sp.Expr, scope: Loops = ()) -> sp.Expr:
        return self.inliner.inline_intermediates(expr, scope, frozenset())

    def build_generic_gradient_entry(self, name: str, loops: Loops) -> sp.Expr:
        entry = build_entry_with_boundary_cases(functools.partial(self.build_gradient_entry_at, name), loops)
        return self.combine_fractions_if_cost_has_quotient(entry, name)

    def combine_fractions_if_cost_has_quotient(self, derivative: sp.Expr, name: str) -> sp.Expr:
        """Use a common denominator, if both parts of a quotient in the cost depend on `name`."""
        if "quotient rule" in list_differentiation_rules(self.builder.form.expr, [name]):
            return combine_quotient_terms(derivative, self._cancel_numerator_terms)
        return derivative

    def _cancel_numerator_terms(self, numerator: sp.Expr) -> sp.Expr:
        """Inline and distribute, if terms then cancel: 2x(1 + x²) − 2x³ is 2x."""
        inlined = self.inline_all_intermediates(numerator)
        if inlined.has(Reduction) or sp.count_ops(inlined) > _MAX_DISTRIBUTED_OPERATION_COUNT:
            return numerator
        distributed = sp.Add(*(sp.expand_mul(term, deep=False) for term in sp.Add.make_args(inlined)))
        return distributed if sp.count_ops(distributed) < sp.count_ops(numerator) else numerator

    def inline_product_intermediates(self, expr: sp.Expr, scope: Loops) -> sp.Expr:
        """Inline the named products and powers, so that their factors cancel against those of `expr`."""
        product_names = {
            statement.target_name
            for statement in self.displayed_statements
            if (statement.body.is_Mul or statement.body.is_Pow) and not statement.reduction_loops
        } - {softmax.name for softmax in self.softmax_definitions}
        if product_names.isdisjoint(find_referenced_names(expr)):
            return expr
        return self.inliner.inline_intermediates(expr, scope, self.retained_names - product_names)

    def build_gradient_entry_at(self, name: str, subscripts: IndexTuple, scope: Loops) -> sp.Expr:
        return self.inline_unnamed_intermediates(make_entry(self._gradient_names[name], *subscripts), scope)

    def build_generic_hessian_entry(self, row_name: str, column_name: str, loops: Loops) -> sp.Expr:
        """`loops` range over the axes of the parameter `row_name`, then over those of `column_name`."""
        axes = (*self.form.arrays[row_name].axes, *self.form.arrays[column_name].axes)
        statements = self._hessian_block_statements[row_name, column_name]
        build_entry = functools.partial(self.sum_statement_contributions, statements, axes)
        return build_entry_with_boundary_cases(build_entry, loops)

    def inline_unnamed_intermediates(self, expr: sp.Expr, scope: Loops) -> sp.Expr:
        """Rewrite `expr` in terms of the named intermediates."""
        return self._build_and_name_softmax_and_tanh(
            functools.partial(self.inliner.inline_intermediates, expr, scope), scope
        )

    def sum_statement_contributions(
        self, statements: Iterable[Accumulate], axes: Sequence[Span], subscripts: IndexTuple, scope: Loops
    ) -> sp.Expr:
        """Return what `statements` add to the entry at `subscripts` of an array with `axes`."""

        def build_formula(retained_names: frozenset[str]) -> sp.Expr:
            return add_and_merge_similar_terms(
                self.inliner.build_statement_contribution(statement, subscripts, scope, retained_names, axes)
                for statement in statements
            )

        return self._build_and_name_softmax_and_tanh(build_formula, scope)

    def compute_local_jacobian_terms(
        self, expr: sp.Expr, scope: Loops, inlined_name: str = ""
    ) -> list[JacobianTerm]:
        """Differentiate `expr` by the parameters and the displayed intermediates except `inlined_name`."""
        reference = self.builder.flatten_to_reference(expr, scope)
        input_names = [
            statement.target_name
            for statement in self.displayed_statements
            if statement.target_name != inlined_name
        ]
        return JacobianBuilder(self.builder, input_names).compute_jacobian_terms(reference, scope)

    def compute_total_jacobian_terms(self, reference: sp.Expr, scope: Loops) -> list[JacobianTerm]:
        """Differentiate an intermediate by the parameters."""
        return self._jacobian_builder.compute_jacobian_terms(reference, scope)

    @cached_property
    def hessian_outer_products(self) -> list[GradientOuterProduct]:
        return self._jacobian_builder.build_hessian_outer_products(self._adjoints)

    @cached_property
    def _hessian_block_statements(self) -> dict[tuple[str, str], list[Accumulate]]:
        blocks = defaultdict(list)
        for left, right, loops, value in self._jacobian_builder.expand_to_hessian_terms(
            self.hessian_outer_products
        ):
            for row, column in ((left, right), (right, left)):
                target = make_entry("block", *get_subscripts(row), *get_subscripts(column))
                blocks[get_reference_name(row), get_reference_name(column)].append(
                    Accumulate(target, value, loops)
                )
        return blocks

    def _build_and_name_softmax_and_tanh(
        self, build_formula: Callable[[frozenset[str]], sp.Expr], scope: Loops
    ) -> sp.Expr:
        """`build_formula` takes the names of the intermediates that it must not inline."""
        if not self.softmax_definitions:
            return rewrite_bottom_up(build_formula(self.retained_names), self._replace_tanh_with_intermediate)
        # Each exponential becomes its softmax times the normalizer, and the normalizer then cancels.
        sum_names = {softmax.sum_statement.target_name for softmax in self.softmax_definitions}
        exp_names = {softmax.exp_statement.target_name for softmax in self.softmax_definitions}
        expr = build_formula(self.retained_names | sum_names | exp_names)
        expr = rewrite_bottom_up(expr, self._rewrite_exp_as_softmax_times_sum)
        expr = self.inliner.inline_intermediates(expr, scope, self.retained_names | sum_names)
        expr = self.inliner.inline_intermediates(expr, scope, self.retained_names)
        return rewrite_bottom_up(expr, self._replace_tanh_with_intermediate)

    def _rewrite_exp_as_softmax_times_sum(self, node: sp.Basic) -> sp.Basic:
        for name, exp_statement, sum_statement in self.softmax_definitions:
            if node.is_Indexed and get_reference_name(node) == exp_statement.target_name:
                index_values = dict(
                    zip(get_subscripts(exp_statement.target), get_subscripts(node), strict=True)
                )
                return rename_reference(node, name) * substitute_subexpressions(
                    sum_statement.target, index_values
                )
        return node

    def _replace_tanh_with_intermediate(self, node: sp.Basic) -> sp.Basic:
        """Rewriting sech² as 1 − tanh² introduces a tanh that may equal a named intermediate."""
        if node.func is not sp.tanh:
            return node
        for statement in self.displayed_statements:
            if statement.body.func is not sp.tanh:
                continue
            body = self.build_intermediate_definition(statement.target, get_output_loops(statement))
            if not (find_references(body) and find_references(node)):
                continue
            indices, values = (get_subscripts(find_references(call)[0]) for call in (body, node))
            index_values = dict(zip(indices, values, strict=False))
            if (
                index_values.keys() == set(get_subscripts(statement.target))
                and substitute_subexpressions(body, index_values) == node
            ):
                return substitute_subexpressions(statement.target, index_values)
        return node
