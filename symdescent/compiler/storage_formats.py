"""A pass that rewrites the reads of sparse (CSR) and float32 matrices, so that none is copied as a whole."""

from dataclasses import replace
from typing import NamedTuple

import sympy as sp

from symdescent.compiler.inputs import SPARSE_PARTS, WIDE_FORMAT, StorageFormats
from symdescent.errors import Error
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import (
    ArrayDeclaration,
    Loop,
    Loops,
    find_free_indices,
    find_limit_indices,
    get_reference_name,
    make_entry,
)
from symdescent.ir.program import Accumulate, Program, select_loops_binding_indices
from symdescent.ir.traversal import substitute_subexpressions


def rewrite_for_storage_formats(program: Program, formats: StorageFormats) -> Program:
    """Loop over the stored entries of a sparse factor. Any other such read uses a dense float64 tile."""
    builder = ProgramBuilder.from_declarations(program)
    rewriter = _StorageFormatRewriter(builder, formats)
    for statement in program.statements:
        builder.append_statement(rewriter.rewrite_sparse_and_float32_reads(statement))
    return builder.build()


class _RowIteration(NamedTuple):
    """A loop over the stored entries of one row, with the value and the column of the current entry."""

    loop: Loop
    value: sp.Expr
    column: sp.Expr


class _StorageFormatRewriter:
    def __init__(self, builder: ProgramBuilder, formats: StorageFormats) -> None:
        self._builder = builder
        self._formats = {
            name: data_format
            for name, data_format in formats
            if data_format != WIDE_FORMAT and len(builder.arrays[name].axes) == 2
        }
        self._tile_names: dict[tuple[sp.Expr, Loops], str] = {}
        for name in self._formats:
            builder.arrays |= {f"{name}.{part}": ArrayDeclaration(f"{name}.{part}") for part in SPARSE_PARTS}

    def rewrite_sparse_and_float32_reads(self, statement: Accumulate) -> Accumulate:
        while entries := [
            read for read in statement.read_references if get_reference_name(read) in self._formats
        ]:
            sparse_statement = self._rewrite_over_nonzeros(statement, entries[0])
            statement = sparse_statement or self._rewrite_over_dense_tile(statement, entries[0])
        return statement

    def _rewrite_over_nonzeros(self, statement: Accumulate, entry: sp.Indexed) -> Accumulate | None:
        """Skip the iterations on which `entry` is zero, if it is a factor of every term."""
        name, (row, column) = get_reference_name(entry), entry.indices
        column_loop = Loop(column, *self._builder.arrays[name].axes[1])
        other_loops = tuple(loop for loop in statement.loops if loop != column_loop)
        if (
            self._formats[name] == "float32"
            or statement.operation != "sum"
            or column_loop not in statement.loops
            or column in find_free_indices(row) | find_limit_indices(*other_loops)
            or not all(
                _has_positive_power_of_factor(term, entry) for term in sp.Add.make_args(statement.body)
            )
        ):
            return None
        iteration = self._build_sparse_iteration(name, row, other_loops)
        replacements = {entry: iteration.value, column: iteration.column}
        return replace(
            statement,
            target=substitute_subexpressions(statement.target, replacements),
            body=substitute_subexpressions(statement.body, replacements),
            loops=(*other_loops, iteration.loop),
        )

    def _rewrite_over_dense_tile(self, statement: Accumulate, entry: sp.Indexed) -> Accumulate:
        name, (row, column) = get_reference_name(entry), entry.indices
        if entry in statement.target.atoms(sp.Indexed) - {statement.target}:
            raise Error(f"{name} is used as a subscript, so it must be a dense array of integers.")
        scope = select_loops_binding_indices(find_free_indices(row), statement.loops)
        key = make_entry(name, row), scope
        if key not in self._tile_names:
            self._tile_names[key] = self._add_dense_tile(name, row, scope)
        tile_entry = make_entry(self._tile_names[key], *(loop.index for loop in scope), column)
        return replace(statement, body=substitute_subexpressions(statement.body, {entry: tile_entry}))

    def _add_dense_tile(self, name: str, row: sp.Expr, scope: Loops) -> str:
        builder, indices = self._builder, [loop.index for loop in scope]
        column_loop = builder.name_generator.make_loop(builder.arrays[name].axes[1], indices)
        if self._formats[name] == "float32":
            iteration = _RowIteration(
                column_loop, make_entry(name, row, column_loop.index), column_loop.index
            )
        else:
            iteration = self._build_sparse_iteration(name, row, scope)
        tile_name = builder.declare_array_indexed_by_loops(f"{name}_tile", (*scope, column_loop))
        target = make_entry(tile_name, *indices, iteration.column)
        builder.add_statement(target, iteration.value, (*scope, iteration.loop))
        return tile_name

    def _build_sparse_iteration(self, name: str, row: sp.Expr, scope: Loops) -> _RowIteration:
        (first_row, _), (first_column, _) = self._builder.arrays[name].axes
        data, indices, indptr = (f"{name}.{part}" for part in SPARSE_PARTS)
        span = make_entry(indptr, row - first_row), make_entry(indptr, row - first_row + 1) - 1
        loop = self._builder.name_generator.make_loop(span, [outer.index for outer in scope], "p")
        return _RowIteration(
            loop, make_entry(data, loop.index), make_entry(indices, loop.index) + first_column
        )


def _has_positive_power_of_factor(term: sp.Expr, factor: sp.Expr) -> bool:
    powers = (node.as_base_exp() for node in sp.Mul.make_args(term))
    return any(base == factor and exponent.is_positive for base, exponent in powers)
