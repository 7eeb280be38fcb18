"""Splits a cost into a smooth loss and a sparsity-inducing penalty.

The penalty has the form  Σ a|x| + (Σ b|x|)² + Σ over groups of √(Σ c x²).  Kernels compute its weights:
each part is returned as an index form whose gradient at x = 1 lists them, for any ranges and index arrays.
"""

import dataclasses
import functools
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.dependence import split_constant_factor
from symdescent.analysis.nonsmooth_terms import (
    NonsmoothNorm,
    SquaredComponent,
    mark_nonsmooth_terms,
    remove_nonsmooth_markers,
)
from symdescent.analysis.weighted_terms import WeightedTerm, iterate_weighted_terms
from symdescent.ir.index_form import (
    ArrayDeclaration,
    IndexForm,
    Loops,
    build_sum,
    find_free_indices,
    make_scalar,
)
from symdescent.ir.parameter_layout import compute_row_major_index
from symdescent.ir.polynomial_degree import compute_polynomial_degree
from symdescent.ir.primitives import apply_unevaluated


class PenalizedCost(NamedTuple):
    loss: IndexForm
    is_quadratic: bool  # of the loss
    l1: IndexForm | None  # its gradient is a
    squared_l1: IndexForm | None  # its gradient is b
    group_l2: IndexForm | None  # its gradient is c * group_number**exponent, with groups numbered from 1
    group_exponent_name: str  # the data scalar that holds that exponent


@functools.lru_cache(maxsize=256)
def split_loss_and_penalty(form: IndexForm) -> PenalizedCost | None:
    """Return None if the cost has a nonsmooth term that is not part of such a penalty."""
    name_generator = form.name_generator.copy()
    group_exponent = make_scalar(name_generator.generate_name("moment"))
    next_group_number = sp.S.One
    loss_terms, l1_terms, group_terms = [], [], []
    squared_l1_terms: list[sp.Expr | None] = []
    for summand in sp.Add.make_args(mark_nonsmooth_terms(form)):
        if not summand.has(NonsmoothNorm):
            loss_terms.append(summand)
            continue
        for term in iterate_weighted_terms(form, summand):
            weight, body, loops = term
            if not body.has(NonsmoothNorm):
                loss_terms.append(build_sum(weight * body, *loops))
            elif (linearized := _try_remove_abs_from_l1_term(form, term)) is not None:
                l1_terms.append(linearized)
            elif body.is_Pow and body.exp == 2 and not (loops or squared_l1_terms or weight.is_negative):
                squared_l1_terms = [
                    _try_remove_abs_from_l1_term(
                        form, base_term._replace(weight=sp.sqrt(weight) * base_term.weight)
                    )
                    for base_term in iterate_weighted_terms(form, body.base)
                ]
            elif isinstance(body, NonsmoothNorm) and _is_group_norm(form, body, loops):
                shape = tuple(loop.length for loop in loops)
                offset = compute_row_major_index((loop.index - loop.first for loop in loops), shape)
                signed_squared_weight = weight * apply_unevaluated(sp.Abs, weight)
                scale = signed_squared_weight * (next_group_number + offset) ** group_exponent / 2
                group_terms.append(build_sum(scale * remove_nonsmooth_markers(body.sum_of_squares), *loops))
                next_group_number += sp.Mul(*shape)
            else:
                return None
    if None in squared_l1_terms or (squared_l1_terms and group_terms):
        return None

    def build_form_from_terms(terms: list[sp.Expr], *extra_data: ArrayDeclaration) -> IndexForm:
        data = (*form.data, *extra_data)
        return dataclasses.replace(form, expr=sp.Add(*terms), data=data, name_generator=name_generator)

    loss = build_form_from_terms(loss_terms)
    return PenalizedCost(
        loss=loss,
        is_quadratic=compute_polynomial_degree(loss.expr, form.parameter_names) <= 2,
        l1=build_form_from_terms(l1_terms) if l1_terms else None,
        squared_l1=build_form_from_terms(squared_l1_terms) if squared_l1_terms else None,
        group_l2=build_form_from_terms(group_terms, ArrayDeclaration(group_exponent.name))
        if group_terms
        else None,
        group_exponent_name=group_exponent.name,
    )


def _match_parameter_multiple(form: IndexForm, expr: sp.Expr) -> tuple[sp.Expr, sp.Expr] | None:
    coefficient, entry = split_constant_factor(form, expr)
    return (coefficient, entry) if entry.is_Indexed or entry.is_Symbol else None


def _try_remove_abs_from_l1_term(form: IndexForm, term: WeightedTerm) -> sp.Expr | None:
    """Return a*x for a term a*|x|, and None for any other term."""
    if not (isinstance(term.body, NonsmoothNorm) and isinstance(term.body.sum_of_squares, SquaredComponent)):
        return None
    if (match := _match_parameter_multiple(form, term.body.sum_of_squares.args[0])) is None:
        return None
    coefficient, entry = match
    return build_sum(term.weight * apply_unevaluated(sp.Abs, coefficient) * entry, *term.loops)


def _is_group_norm(form: IndexForm, norm: NonsmoothNorm, loops: Loops) -> bool:
    is_rectangular = not any(find_free_indices(loop.length) for loop in loops)
    return is_rectangular and all(
        _match_parameter_multiple(form, square.args[0]) for square in norm.atoms(SquaredComponent)
    )
