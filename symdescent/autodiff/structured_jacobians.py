"""Jacobians and Hessians that preserve structure, so that a linear model's Hessian is Xᵀ diag(w) X.

The Jacobian of an intermediate is a short list of `JacobianTerm`s, each of which states the parameter entries
that it depends on. No Kronecker delta is generated, and no structural zero is stored.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import sympy as sp

from symdescent.autodiff.rules import compute_statement_partials
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import (
    Loop,
    Loops,
    find_free_indices,
    find_limit_indices,
    find_references,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.ir.program import Accumulate, select_loops_binding_indices
from symdescent.ir.traversal import substitute_subexpressions
from symdescent.transforms.loop_rerolling import MAX_SCALAR_PARAMETER_COUNT


class JacobianTerm(NamedTuple):
    """On each iteration of `loops`, `coefficient` is added to the derivative by `parameter_entry`."""

    parameter_entry: sp.Expr
    loops: Loops
    coefficient: sp.Expr


class HessianTerm(NamedTuple):
    """On each iteration of `loops`, `value` is added to H[row, column] and again to H[column, row]."""

    row: sp.Expr
    column: sp.Expr
    loops: Loops
    value: sp.Expr


class GradientOuterProduct(NamedTuple):
    """`weight` ∇left ∇rightᵀ summed over `loops`, plus its transpose unless `left` equals `right`."""

    left: sp.Expr
    right: sp.Expr
    loops: Loops
    weight: sp.Expr


class JacobianBuilder:
    """Computes on demand the Jacobians of the arrays that `builder` defines at construction.

    The intermediates named in `sources` are independent variables, like the parameters.
    """

    def __init__(self, builder: ProgramBuilder, sources: Iterable[str] = ()) -> None:
        builder.is_differentiating = True
        self.builder = builder
        names = [*(array.name for array in builder.form.parameters), *sources]
        self._source_order = {name: index for index, name in enumerate(names)}
        self._definitions = {statement.target_name: statement for statement in builder.statements}
        self._terms_by_name: dict[str, list[JacobianTerm]] = {}

    def compute_jacobian_terms(self, reference: sp.Expr, scope: Loops) -> list[JacobianTerm]:
        """The Jacobian of a reference or a number. The loops of its terms use no index of `scope`."""
        if reference.is_number:
            return []
        name = get_reference_name(reference)
        if name in self._source_order:
            return [JacobianTerm(reference, (), sp.S.One)]
        if name not in self.builder.parameter_dependent_names:
            return []
        definition = self._definitions[name]
        if name not in self._terms_by_name:
            self._terms_by_name[name] = self._compute_statement_jacobian(definition)
        renaming = dict(zip(get_subscripts(definition.target), get_subscripts(reference), strict=True))
        return [self._rename_term_indices(term, scope, renaming) for term in self._terms_by_name[name]]

    def build_hessian_outer_products(self, adjoints: dict[Accumulate, sp.Expr]) -> list[GradientOuterProduct]:
        """The Hessian of a cost, as the second partials of each statement weighted by its adjoint."""
        builder, products = self.builder, []
        for statement, adjoint in adjoints.items():
            if statement.operation == "max":
                continue
            partials = builder.compute_partials(statement.body)
            if statement.operation == "product" and partials:  # the target is ±exp(Σ log|body|)
                target = statement.target
                products.append(
                    GradientOuterProduct(target, target, statement.output_loops, adjoint / target)
                )
                partials = {reference: partial / statement.body for reference, partial in partials.items()}
                adjoint = adjoint * target
            order = {reference: index for index, reference in enumerate(partials)}
            for left, partial in partials.items():
                for right, second_partial in builder.compute_partials(partial).items():
                    if order.get(right, len(order)) >= order[left]:  # the upper triangle
                        weight = adjoint * builder.flatten_to_monomial(second_partial, statement.loops)
                        products.append(GradientOuterProduct(left, right, statement.loops, weight))
        return products

    def expand_to_hessian_terms(self, products: Iterable[GradientOuterProduct]) -> list[HessianTerm]:
        """Expand `products` to one term per access pattern, and reduce the loops that select no entry."""
        weights_by_pattern: dict[HessianTerm, list[sp.Expr]] = defaultdict(list)
        for product in products:
            for first, second in self._list_outer_product_term_pairs(product):
                symmetry_factor = sp.S.Half if first is second else sp.S.One
                second = self._rename_term_indices(second, (*product.loops, *first.loops))
                term_loops = (*first.loops, *second.loops)
                value = symmetry_factor * product.weight * first.coefficient * second.coefficient
                varying, weight = _partition_factors_by_indices(value, {loop.index for loop in term_loops})
                loops = (*product.loops, *term_loops)
                pattern = HessianTerm(first.parameter_entry, second.parameter_entry, loops, varying)
                weights_by_pattern[pattern].append(weight)
        terms = []
        for (row, column, loops, varying), weights in weights_by_pattern.items():
            weight = sp.Add(*weights)
            if len(weights) > 1 and varying != 1:
                weight = self.builder.define_intermediate_unless_atomic(weight, loops)
            output_loops, value = self.sum_over_unused_loops(
                varying * weight, (), loops, sp.Tuple(row, column)
            )
            terms.append(HessianTerm(row, column, output_loops, value))
        return terms

    def sum_over_unused_loops(
        self, body: sp.Expr, scope: Loops, loops: Loops, target: sp.Basic
    ) -> tuple[Loops, sp.Expr]:
        """The `loops` on which `target` depends, and the sum of `body` over the other `loops`."""
        output_loops = select_loops_binding_indices(find_free_indices(target), loops)
        if reduction_loops := tuple(loop for loop in loops if loop not in output_loops):
            varying, invariant = _partition_factors_by_indices(body, {loop.index for loop in reduction_loops})
            total = self.builder.define_intermediate_unless_atomic(
                varying, (*scope, *output_loops), reduction_loops, label="G"
            )
            body = invariant * total
        return output_loops, body

    def _list_outer_product_term_pairs(self, product: GradientOuterProduct) -> list[list[JacobianTerm]]:
        """The pairs of terms that `product` multiplies, each in the order of the sources."""
        left_terms = self.compute_jacobian_terms(product.left, product.loops)
        pairs: Iterable[tuple[JacobianTerm, JacobianTerm]]
        if product.left == product.right:
            pairs = itertools.combinations_with_replacement(left_terms, 2)
        else:
            pairs = itertools.product(left_terms, self.compute_jacobian_terms(product.right, product.loops))
        return [
            sorted(pair, key=lambda term: self._source_order[get_reference_name(term.parameter_entry)])
            for pair in pairs
        ]

    def _compute_statement_jacobian(self, statement: Accumulate) -> list[JacobianTerm]:
        scope = statement.output_loops
        coefficients_by_access: dict[tuple[sp.Expr, Loops], list[sp.Expr]] = defaultdict(list)
        for reference, partial in compute_statement_partials(self.builder, statement).items():
            for entry, inner_loops, coefficient in self.compute_jacobian_terms(reference, statement.loops):
                loops, value = self.sum_over_unused_loops(
                    partial * coefficient, scope, (*statement.reduction_loops, *inner_loops), entry
                )
                term = JacobianTerm(entry, _sort_loops_by_subscript(entry, loops), value)
                if loops and not scope and len(find_references(entry)) > 1:
                    # The outer product of a scatter such as a[g[i]] would loop over pairs of rows.
                    term = self._scatter_terms_into_dense_array([term], scope)
                term = self._rename_term_indices(term, scope)
                coefficients_by_access[term.parameter_entry, term.loops].append(term.coefficient)
        terms_by_parameter = defaultdict(list)
        for (entry, loops), coefficients in coefficients_by_access.items():
            coefficient = self._sum_coefficients_and_group_factors(coefficients, scope, loops)
            terms_by_parameter[get_reference_name(entry)].append(JacobianTerm(entry, loops, coefficient))
        jacobian = []
        for terms in terms_by_parameter.values():
            jacobian += (
                [self._scatter_terms_into_dense_array(terms, scope)]
                if len(terms) > MAX_SCALAR_PARAMETER_COUNT
                else terms
            )
        return jacobian

    def _scatter_terms_into_dense_array(self, terms: list[JacobianTerm], scope: Loops) -> JacobianTerm:
        """Scatter `terms`, which belong to one parameter, into a dense array of that parameter's shape."""
        builder = self.builder
        parameter = builder.arrays[get_reference_name(terms[0].parameter_entry)]
        outer_indices = [loop.index for loop in scope]
        loops = builder.name_generator.make_loops(parameter.axes, outer_indices)
        name = builder.declare_array_indexed_by_loops("G", (*scope, *loops))
        for term in terms:
            target = make_entry(name, *outer_indices, *get_subscripts(term.parameter_entry))
            builder.add_statement(target, term.coefficient, (*scope, *term.loops))
        indices = [loop.index for loop in loops]
        coefficient = make_entry(name, *outer_indices, *indices)
        return JacobianTerm(make_entry(parameter.name, *indices), loops, coefficient)

    def _sum_coefficients_and_group_factors(
        self, coefficients: list[sp.Expr], scope: Loops, loops: Loops
    ) -> sp.Expr:
        """The sum of `coefficients`, factored into one reference per subset of the indices of `loops`."""
        indices, scope = {loop.index for loop in loops}, (*scope, *loops)
        factor_lists = [sp.Mul.make_args(coefficient) for coefficient in coefficients]
        common = [factor for factor in factor_lists[0] if all(factor in other for other in factor_lists)]
        if len(coefficients) > 1:
            cofactors = [sp.Mul(*(f for f in factors if f not in common)) for factors in factor_lists]
            common.append(
                self.builder.define_intermediate_unless_atomic(sp.Add(*cofactors), scope, label="c")
            )
        groups = defaultdict(list)
        for factor in common:
            groups[find_free_indices(factor) & indices].append(factor)
        return sp.Mul(
            *(
                self.builder.define_intermediate_unless_atomic(sp.Mul(*group), scope, label="c")
                for group in groups.values()
            )
        )

    def _rename_term_indices(
        self, term: JacobianTerm, scope: Loops, outer_renaming: Mapping[sp.Symbol, sp.Expr] | None = None
    ) -> JacobianTerm:
        outer_indices = [loop.index for loop in scope]
        loops, renaming = self.builder.canonicalize_loop_indices(term.loops, outer_indices, outer_renaming)
        return JacobianTerm(
            substitute_subexpressions(term.parameter_entry, renaming),
            loops,
            substitute_subexpressions(term.coefficient, renaming),
        )


def _partition_factors_by_indices(
    product: sp.Expr, indices: Collection[sp.Symbol]
) -> tuple[sp.Expr, sp.Expr]:
    """The product of the factors that depend on `indices`, and that of the others."""
    factors = sp.Mul.make_args(product)
    varying = [factor for factor in factors if not find_free_indices(factor).isdisjoint(indices)]
    return sp.Mul(*varying), sp.Mul(*(factor for factor in factors if factor not in varying))


def _sort_loops_by_subscript(entry: sp.Expr, loops: Loops) -> Loops:
    """Order a rectangular loop nest like the subscripts of `entry`, so that equal accesses merge."""
    if find_limit_indices(*loops):
        return loops

    def find_indexed_axis(loop: Loop) -> int:
        subscripts = enumerate(get_subscripts(entry))
        return next(axis for axis, subscript in subscripts if loop.index in find_free_indices(subscript))

    return tuple(sorted(loops, key=find_indexed_axis))
