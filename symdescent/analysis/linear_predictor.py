"""Recognizes a loss that reads a parameter vector through a linear predictor, as in a GLM."""

import dataclasses
import functools
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.dependence import split_constant_factor
from symdescent.analysis.weighted_terms import iterate_weighted_terms
from symdescent.ir.index_form import (
    ArrayDeclaration,
    ExpressionBlock,
    IndexForm,
    IndexSum,
    Reduction,
    build_sum,
    find_free_indices,
    find_limit_indices,
    find_references,
    get_reference_name,
    make_entry,
)
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.ir.traversal import substitute_subexpressions


class LinearPredictor(NamedTuple):
    """A loss Σ_i ℓ(z_i, scalars) + Σ_j r(x_j), in which z = X w."""

    matrix_name: str
    column_range: tuple[sp.Expr, sp.Expr]  # the zero-based first column of X that z uses, and the count
    first_coefficient: sp.Expr  # the parameter entry that multiplies that column
    scalar_parameters: tuple[sp.Expr, ...]
    # For each row, ℓ_zz and ℓ_zs for each scalar s; then the sum of ℓ_st for each pair of scalars.
    second_derivatives: tuple[ExpressionBlock, ...]
    separable_form: IndexForm | None  # the nonlinear terms r(x_j)
    outer_loss_form: IndexForm  # the loss, with z as an additional parameter that replaces X w


@functools.lru_cache(maxsize=256)
def find_linear_predictor(loss: IndexForm) -> LinearPredictor | None:
    """Return None unless one linear predictor is the only coupling between a parameter vector's entries."""
    linear_terms, separable_terms, coupled_terms = [], [], []
    couplings = set()
    for weight, body, loops in iterate_weighted_terms(loss, loss.expr, max_loop_depth=1):
        reductions = tuple(filter(loss.depends_on_parameters, body.atoms(Reduction)))
        if reductions or len(_find_parameter_references(loss, body)) > 1:
            if len(reductions) != 1 or len(loops) != 1:
                return None
            coupled_terms.append(weight * body)
            couplings.add((reductions[0], loops[0]))
        elif body.is_Indexed or body.is_Atom:
            linear_terms.append(build_sum(weight * body, *loops))
        else:
            separable_terms.append(build_sum(weight * body, *loops))
    if len(couplings) != 1:
        return None
    predictor, row_loop = couplings.pop()
    column_loop = predictor.loop
    matrix_entry, coefficient = split_constant_factor(loss, predictor.body)
    if not (
        isinstance(predictor, IndexSum)
        and matrix_entry.is_Indexed
        and coefficient.is_Indexed
        and matrix_entry.indices == (row_loop.index, column_loop.index)
        and coefficient.indices == (column_loop.index,)
        and not find_limit_indices(column_loop)
    ):
        return None
    matrix = loss.arrays[get_reference_name(matrix_entry)]
    z = sp.Dummy("z", real=True)
    row_loss = substitute_subexpressions(sp.Add(*coupled_terms), {predictor: z})
    scalars = _find_parameter_references(loss, row_loss)
    if matrix.axes[0] != row_loop.span or any(map(find_free_indices, scalars)):
        return None

    def differentiate_twice(first: sp.Expr, second: sp.Expr) -> sp.Expr:
        derivative = differentiate_expression(differentiate_expression(row_loss, first), second)
        return substitute_subexpressions(derivative, {z: predictor})

    name_generator = loss.name_generator.copy()
    predictions = ArrayDeclaration(name_generator.generate_name("z"), (row_loop.span,))
    outer_row_loss = substitute_subexpressions(row_loss, {z: make_entry(predictions.name, row_loop.index)})
    return LinearPredictor(
        matrix_name=matrix.name,
        column_range=(column_loop.first - matrix.axes[1][0], column_loop.length),
        first_coefficient=substitute_subexpressions(coefficient, {column_loop.index: column_loop.first}),
        scalar_parameters=scalars,
        second_derivatives=(
            *(ExpressionBlock(differentiate_twice(z, variable), (row_loop,)) for variable in (z, *scalars)),
            *(
                ExpressionBlock(build_sum(differentiate_twice(s, t), row_loop))
                for s in scalars
                for t in scalars
            ),
        ),
        separable_form=dataclasses.replace(loss, expr=sp.Add(*separable_terms)) if separable_terms else None,
        outer_loss_form=dataclasses.replace(
            loss,
            expr=sp.Add(build_sum(outer_row_loss, row_loop), *separable_terms, *linear_terms),
            parameters=(*loss.parameters, predictions),
            name_generator=name_generator,
        ),
    )


def _find_parameter_references(form: IndexForm, expr: sp.Expr) -> tuple[sp.Expr, ...]:
    return tuple(filter(form.depends_on_parameters, find_references(expr)))
