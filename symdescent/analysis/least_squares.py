"""Recognizes a sum of squares in a cost, and the parameters that enter its residuals linearly."""

import functools
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.weighted_terms import iterate_weighted_terms
from symdescent.ir.index_form import (
    ExpressionBlock,
    IndexForm,
    build_sum,
    find_free_indices,
    find_limit_indices,
    find_referenced_names,
    find_references,
    get_reference_name,
)
from symdescent.ir.polynomial_degree import compute_polynomial_degree
from symdescent.ir.traversal import substitute_subexpressions


class SumOfSquares(NamedTuple):
    """A cost that equals Σr² + `constant`, provided that no weight is negative."""

    residuals: tuple[ExpressionBlock, ...]
    weights: tuple[ExpressionBlock, ...]  # the factors of unknown sign whose square roots scale the residuals
    constant: sp.Expr
    linear_parameter_names: tuple[str, ...]  # the residuals are jointly affine in these
    is_linear: bool  # the residuals are affine in all parameters


class RowStructure(NamedTuple):
    """The data rows of a cost that has one residual per row."""

    row_count_name: str
    column_names: tuple[str, ...]  # the data arrays whose first axis is the rows
    is_separable: bool  # each residual reads only its own row, so any subset of rows defines a cost


@functools.lru_cache(maxsize=256)
def find_sum_of_squares(form: IndexForm) -> SumOfSquares | None:
    """Return the cost as a sum of squares, or None if it is not written as one.

    >>> import symdescent as sd
    >>> squares = find_sum_of_squares(sd.Cost("(1 - a)^2 + 100*(a^2 - b)^2").lower_to_index_form())
    >>> sorted(str(block.expr) for block in squares.residuals), squares.linear_parameter_names
    (['1 - a', '10*a**2 - 10*b'], ('b',))
    """
    residuals, weights = [], []
    constant = sp.S.Zero
    for weight, body, loops in iterate_weighted_terms(form, form.expr, split_branches=False):
        if find_limit_indices(*loops):  # the residuals must form rectangular blocks
            return None
        if body == 1:
            constant += build_sum(weight, *loops)
            continue
        weight_root, nonsquare_weight = _extract_root_of_square_factors(weight)
        coefficient, symbolic_weight = nonsquare_weight.as_coeff_Mul()
        residual, nonsquare_body = _extract_root_of_square_factors(body)
        if nonsquare_body != 1 or (coefficient < 0 and symbolic_weight == 1):
            return None
        is_product_of_sizes = (
            find_referenced_names(symbolic_weight) <= set(form.sizes)
            and not find_free_indices(symbolic_weight)
            and not symbolic_weight.is_Add
        )
        radicand = coefficient * symbolic_weight
        if coefficient < 0 or not is_product_of_sizes:
            weights.append(ExpressionBlock(radicand, loops))
        residuals.append(ExpressionBlock(sp.sqrt(radicand) * weight_root * residual, loops))
    if not residuals:
        return None
    linear_names = _find_linear_parameters(form, [block.expr for block in residuals])
    is_linear = len(linear_names) == len(form.parameters)
    return SumOfSquares(tuple(residuals), tuple(weights), constant, linear_names, is_linear)


@functools.lru_cache(maxsize=256)
def match_one_residual_per_data_row(form: IndexForm) -> RowStructure | None:
    squares = find_sum_of_squares(form)
    if squares is None or form.index_array_names or [len(block.loops) for block in squares.residuals] != [1]:
        return None
    residual, (loop,) = squares.residuals[0]
    column_names = [array.name for array in form.data if array.axes[:1] == (loop.span,)]
    other_axes = [
        array.axes[1:] if array.name in column_names else array.axes for array in form.arrays.values()
    ]
    if not (column_names and loop.length.is_Symbol) or sp.Tuple(*other_axes).has(loop.length):
        return None
    placeholders = {
        reference: sp.Dummy()
        for reference in find_references(residual)
        if get_reference_name(reference) in column_names
    }
    reads_only_current_row = all(reference.indices[0] == loop.index for reference in placeholders)
    uses_index_or_count = substitute_subexpressions(residual, placeholders).has(loop.index, loop.length)
    return RowStructure(
        loop.length.name, tuple(column_names), reads_only_current_row and not uses_index_or_count
    )


@functools.lru_cache(maxsize=1024)
def is_quadratic(form: IndexForm) -> bool:
    return compute_polynomial_degree(form.expr, form.parameter_names) <= 2


def _extract_root_of_square_factors(product: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """Return the square root, up to sign, of the factors that are even powers, and the other factors."""
    roots, other_factors = [], []
    for factor in sp.Mul.make_args(product):
        base, exponent = factor.args if factor.is_Pow else (factor, sp.S.One)
        if exponent.is_Number and exponent % 2 == 0:
            roots.append((base.args[0] if base.func is sp.Abs else base) ** (int(exponent) // 2))
        else:
            other_factors.append(factor)
    return sp.Mul(*roots), sp.Mul(*other_factors)


def _find_linear_parameters(form: IndexForm, residuals: list[sp.Expr]) -> tuple[str, ...]:
    """Select greedily in breadth-first order, so that the outer of two multiplied parameters is chosen."""
    candidates = set(form.parameter_names)
    linear_names: frozenset[str] = frozenset()
    nodes = residuals
    while nodes and candidates:
        leaves = [node for node in nodes if node.is_Symbol or node.is_Indexed]
        for name in map(get_reference_name, find_references(sp.Tuple(*leaves))):
            if name in candidates and all(
                compute_polynomial_degree(residual, linear_names | {name}) <= 1 for residual in residuals
            ):
                linear_names |= {name}
            candidates.discard(name)
        nodes = list(dict.fromkeys(child for node in nodes if not node.is_Indexed for child in node.args))
    return tuple(array.name for array in form.parameters if array.name in linear_names)
