"""A pass that rewrites the statements that are matrix products as C[m, n] += A[m, k] B[k, n]."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sympy as sp

from symdescent.compiler.tiling import RowTiling
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import (
    IndexForm,
    Loop,
    Loops,
    find_free_indices,
    find_limit_indices,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.ir.program import Accumulate, Program
from symdescent.ir.traversal import substitute_subexpressions


@dataclass(frozen=True, eq=False, kw_only=True)
class Contraction(Accumulate):
    """`target += left*right`. `row_loops` and `column_loops` are each traversed as one flat index."""

    left: sp.Expr
    right: sp.Expr
    row_loops: Loops
    column_loops: Loops  # empty if `right` is a vector
    is_symmetric: bool
    has_batch_rows: bool  # `left` gathers the rows of a mini-batch, so it has no constant stride


def compute_subscript_stride(subscript: sp.Expr, index: sp.Symbol) -> sp.Expr | None:
    """The coefficient of `index` in `subscript`, or None if it is not constant."""
    if index not in find_free_indices(subscript):
        return sp.S.Zero
    expanded = sp.expand(subscript)
    stride = expanded.coeff(index)
    if find_free_indices(stride) or index in find_free_indices(sp.expand(expanded - stride * index)):
        return None
    return stride


def has_constant_stride(reference: sp.Expr, index: sp.Symbol) -> bool:
    return all(
        compute_subscript_stride(subscript, index) is not None for subscript in get_subscripts(reference)
    )


def find_batch_row_lookup(form: IndexForm, reference: sp.Expr) -> sp.Indexed | None:
    """The `batch[t]` of an entry such as X[batch[t], j]."""
    if not reference.is_Indexed:
        return None
    lookup = reference.indices[0].as_independent(sp.Indexed, as_Add=True)[1]
    return lookup if lookup.is_Indexed and get_reference_name(lookup) == form.batch_rows_name else None


def rewrite_products_as_contractions(
    program: Program, tiling: RowTiling, input_names: Collection[str], wide_names: Collection[str]
) -> Program:
    """`input_names` are in memory before they are read. `wide_names` are the data in `WIDE_FORMAT`."""
    extractor = _ContractionExtractor(program, tiling, input_names, wide_names)
    for statement in program.statements:
        if not extractor.try_add_contraction(statement):
            extractor.builder.append_statement(statement)
    return extractor.builder.build()


class _ContractionExtractor:
    def __init__(
        self, program: Program, tiling: RowTiling, input_names: Collection[str], wide_names: Collection[str]
    ) -> None:
        self.builder, self._form = ProgramBuilder.from_declarations(program), program.form
        self._tiling, self._input_names, self._wide_names = tiling, input_names, wide_names
        self._writer_counts = Counter(statement.target_name for statement in program.statements)

    def try_add_contraction(self, statement: Accumulate) -> bool:
        """Add `statement` as a `Contraction` with its operands, unless a fused loop is as fast."""
        builder, loops = self.builder, statement.loops
        if len(statement.reduction_loops) != 1 or statement.operation != "sum" or find_limit_indices(*loops):
            return False
        (inner_loop,) = statement.reduction_loops
        tiled_loop = self._tiling.find_row_loop(loops)
        factors = sp.Mul.make_args(statement.body)
        varying = _select_loop_dependent_factors(factors, [inner_loop])
        rows, columns = _split_row_and_column_loops(varying, statement.output_loops)
        if not rows or (tiled_loop in rows + columns and len(rows + columns) > 2):
            return False
        left, right = (
            sp.Mul(*_select_loop_dependent_factors(varying, rows)),
            sp.Mul(*_select_loop_dependent_factors(varying, columns)),
        )
        weights = [factor for factor in varying if find_free_indices(factor) == {inner_loop.index}]

        def is_constant_stride_float_operand(operand: sp.Expr, operand_loops: Loops) -> bool:
            is_float = operand.is_Indexed and get_reference_name(operand) not in self._form.index_array_names
            has_strides = all(has_constant_stride(operand, loop.index) for loop in loops)
            return is_float and len(operand_loops) <= 1 and has_strides

        has_batch_rows = not columns and self._is_wide_matrix_batch_read(
            left, (*rows, inner_loop), tiled_loop
        )
        if not columns:
            # The rows of an intermediate tile are reduced fastest in the loop that computes the tile.
            is_fused = (
                tiled_loop in rows and left.is_Indexed and get_reference_name(left) not in self._input_names
            )
            if (
                is_fused
                or not weights
                or not (has_batch_rows or is_constant_stride_float_operand(left, rows))
            ):
                return False
        is_symmetric = tiled_loop not in rows + columns and _are_operands_transposes(
            left, rows, right, columns
        )
        if (
            columns
            and is_constant_stride_float_operand(right, columns)
            and not is_constant_stride_float_operand(left, rows)
        ):
            left *= sp.Mul(*weights)
        else:
            right *= sp.Mul(*weights)
        builder.is_differentiating = statement.is_derivative
        if not (has_batch_rows or is_constant_stride_float_operand(left, rows)):
            left = builder.materialize_intermediate(left, (inner_loop, *rows), label="operand")
        if not (
            self._is_unit_stride_vector(right, inner_loop)
            if has_batch_rows
            else is_constant_stride_float_operand(right, columns)
        ):
            right = builder.materialize_intermediate(right, (inner_loop, *columns), label="operand")
        scale = sp.Mul(*(factor for factor in factors if factor not in varying))
        target = statement.target
        if scale != 1 or not self._can_write_directly_to_target(statement, rows + columns, is_symmetric):
            name = builder.declare_array("product", (loop.span for loop in rows + columns))
            target = make_entry(name, *(loop.index for loop in rows + columns))
        contraction = Contraction(
            target,
            left * right,
            tuple(loop for loop in loops if loop in (inner_loop, *rows, *columns)),
            left=left,
            right=right,
            row_loops=rows,
            column_loops=columns,
            is_symmetric=is_symmetric,
            has_batch_rows=has_batch_rows,
        )
        builder.append_statement(contraction)
        if target != statement.target:
            builder.add_statement(statement.target, scale * target, statement.output_loops)
        return True

    def _can_write_directly_to_target(
        self, statement: Accumulate, product_loops: Loops, is_symmetric: bool
    ) -> bool:
        """Whether the target of `statement` is a vector or a matrix indexed by exactly `product_loops`."""
        if is_symmetric and self._writer_counts[statement.target_name] > 1:
            return False  # mirroring the triangle would overwrite the terms of the other statements
        subscripts, output_loops = get_subscripts(statement.target), statement.output_loops
        has_equal_ranks = len(subscripts) == len(output_loops) == len(product_loops) <= 2
        return has_equal_ranks and set(subscripts) == {loop.index for loop in output_loops}

    def _is_wide_matrix_batch_read(self, entry: sp.Expr, loops: Loops, tiled_loop: Loop | None) -> bool:
        """Whether `entry` is X[batch[t], j] for a wide matrix X, and `loops` are those of t and j."""
        lookup = find_batch_row_lookup(self._form, entry)
        if lookup is None or tiled_loop is None or get_reference_name(entry) not in self._wide_names:
            return False
        row, column = entry.indices
        return (
            lookup.indices == (tiled_loop.index,)
            and not find_free_indices(row - lookup)
            and {tiled_loop.index, column} == {loop.index for loop in loops}
        )

    def _is_unit_stride_vector(self, entry: sp.Expr, loop: Loop) -> bool:
        """Whether `entry` has unit stride along `loop`. The strides of data are known only at run time."""
        if get_subscripts(entry) != (loop.index,):
            return False
        return self.builder.arrays[get_reference_name(entry)] not in self._form.data


def _select_loop_dependent_factors(factors: Sequence[sp.Expr], loops: Sequence[Loop]) -> list[sp.Expr]:
    """The `factors` that depend on an index of `loops`."""
    return [factor for factor in factors if any(loop.index in find_free_indices(factor) for loop in loops)]


def _split_row_and_column_loops(factors: Sequence[sp.Expr], loops: Loops) -> tuple[Loops, Loops]:
    """Partition the `loops` that `factors` use into two sides, so that no factor depends on both."""
    components = [[loop] for loop in loops if _select_loop_dependent_factors(factors, [loop])]
    for factor in factors:
        connected = [
            component for component in components if _select_loop_dependent_factors([factor], component)
        ]
        for component in connected[1:]:
            connected[0] += component
            components.remove(component)
    middle = (len(components) + 1) // 2
    return tuple(itertools.chain(*components[:middle])), tuple(itertools.chain(*components[middle:]))


def _are_operands_transposes(left: sp.Expr, rows: Loops, right: sp.Expr, columns: Loops) -> bool:
    if [loop.span for loop in rows] != [loop.span for loop in columns]:
        return False
    renaming = {row.index: column.index for row, column in zip(rows, columns, strict=True)}
    return substitute_subexpressions(left, renaming) == right
