"""Selects the native matrix product that computes a contraction on one tile, and builds its arguments."""

from collections.abc import Mapping
from typing import NamedTuple

import sympy as sp

from symdescent.backends.cpu.storage import TILE_LENGTH, TILE_START, ArrayLocation, StageLayout
from symdescent.compiler.contractions import Contraction, compute_subscript_stride, find_batch_row_lookup
from symdescent.compiler.inputs import KernelInput
from symdescent.ir.index_form import Loops, get_reference_name
from symdescent.ir.traversal import substitute_subexpressions


class ContractionCall(NamedTuple):
    function_name: str
    argument_groups: list[list[sp.Expr]]  # one group per source line; an array entry stands for its address


def build_contraction_call(
    product: Contraction,
    layout: StageLayout,
    locations: Mapping[str, KernelInput | ArrayLocation],
    *,
    accumulate: bool,
) -> ContractionCall:
    rows, columns, depth = product.row_loops, product.column_loops, product.reduction_loops
    tile_loop = layout.schedule.find_row_loop(product.loops)
    first_indices = {loop.index: TILE_START if loop == tile_loop else loop.first for loop in product.loops}

    def compute_stride(reference: sp.Expr, index: sp.Symbol) -> sp.Expr:
        axes = zip(reference.indices, locations[get_reference_name(reference)].strides, strict=True)
        return sp.Add(*(compute_subscript_stride(subscript, index) * stride for subscript, stride in axes))

    def build_operand_address_and_strides(reference: sp.Expr, *dimensions: Loops) -> list[sp.Expr]:
        strides = (compute_stride(reference, loops[-1].index) for loops in dimensions if loops)
        return [substitute_subexpressions(reference, first_indices), *strides]

    sizes = [
        TILE_LENGTH if tile_loop in loops else _count_iterations(loops)
        for loops in (rows, columns, depth)
        if loops
    ]
    scalars = [*sizes, sp.Integer(int(accumulate))]
    if columns:
        function_name = "multiply_to_symmetric" if product.is_symmetric else "multiply_matrices"
    else:
        function_name = "multiply_matrix_vector"
        scalars.append(sp.Integer(int(_has_paired_transpose_product(product, layout))))
    target = build_operand_address_and_strides(product.target, rows, columns)
    right = build_operand_address_and_strides(product.right, depth, columns)
    if not product.has_batch_rows:
        return ContractionCall(
            function_name,
            [target, build_operand_address_and_strides(product.left, rows, depth), right, scalars],
        )
    lookup = find_batch_row_lookup(layout.schedule.program.form, product.left)
    first_row = substitute_subexpressions(product.left, {lookup: sp.S.Zero})
    left = [
        substitute_subexpressions(first_row, first_indices),
        locations[get_reference_name(first_row)].strides[0],
        substitute_subexpressions(lookup, first_indices),
    ]
    function_name = "multiply_indexed_rows" if tile_loop in rows else "multiply_indexed_columns"
    return ContractionCall(function_name, [target[:1], left, right[:1], scalars])


def _count_iterations(loops: Loops) -> sp.Expr:
    """Two negative lengths must not give a positive count."""
    return sp.Mul(*(sp.Max(loop.length, 0) if len(loops) > 1 else loop.length for loop in loops))


def _has_paired_transpose_product(product: Contraction, layout: StageLayout) -> bool:
    """Whether the matrix is used in exactly one other product, and there transposed."""
    uses = layout.uses[get_reference_name(product.left)]
    products = [statement for statement, _ in uses if isinstance(statement, Contraction)]
    return len(products) == len({other.reduction_loops for other in products if not other.column_loops}) == 2
