"""The gradient and the Hessian, as SymPy objects in the user's symbols."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import sympy as sp

from symdescent.derivation.index_derivatives import IndexDerivatives
from symdescent.derivation.matrix_notation import MatrixNotationConverter, NoMatrixFormError
from symdescent.derivation.offset_deltas import collapse_offset_deltas
from symdescent.derivation.user_symbols import UserSymbolMapper
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm, Loop, Loops

_MAX_EXPLICIT_MATRIX_SIZE = 8  # rows or columns: a larger block with no matrix form stays in index notation
MAX_EXPANDED_NODE_COUNT = 50_000  # of the cost as a tree: printing cannot share subexpressions


class IndexFormula(NamedTuple):
    """The generic entry of a matrix, with the loops over its rows and its columns."""

    entry: sp.Expr
    rows: Loops = ()
    columns: Loops = ()


class HessianBlocks(dict[str, dict[str, sp.Expr]]):
    """The blocks of a Hessian by parameter name: `H["W"]["b"]`, or `H["W", "b"]`."""

    def __missing__(self, names: object) -> sp.Expr:
        if not isinstance(names, tuple):
            raise KeyError(names)
        return self[names[0]][names[1]]


class SymbolicDerivatives:
    def __init__(self, form: IndexForm) -> None:
        _check_expanded_node_count(form.expr)
        self.index_derivatives = derivatives = IndexDerivatives(form)
        self.user_symbols = UserSymbolMapper(form, derivatives.builder.arrays, derivatives.display_names)
        self.matrix_converter = MatrixNotationConverter(
            self.user_symbols, derivatives.build_intermediate_definition
        )
        self.parameter_names = [array.name for array in form.parameters]
        self.has_only_scalar_parameters = not any(array.axes for array in form.parameters)
        self.build_derivative_block = functools.cache(self._build_derivative_block_uncached)

    def build_gradient(self, name: str | None = None) -> sp.Expr | dict[str, sp.Expr]:
        if name is not None:
            return self.build_derivative_block(name)
        blocks = {name: self.build_derivative_block(name) for name in self.parameter_names}
        if self.has_only_scalar_parameters:
            return sp.Matrix(list(blocks.values()))
        return blocks if len(blocks) > 1 else blocks[self.parameter_names[0]]

    def build_hessian(self, row: str | None = None, column: str | None = None) -> sp.Expr | HessianBlocks:
        if row is not None or column is not None:
            return self.build_derivative_block(row or column, column or row)
        names = self.parameter_names
        blocks = {
            row: {column: self.build_derivative_block(row, column) for column in names} for row in names
        }
        if self.has_only_scalar_parameters:
            return sp.Matrix([list(row_blocks.values()) for row_blocks in blocks.values()])
        return HessianBlocks(blocks) if len(names) > 1 else blocks[names[0]][names[0]]

    def build_derivative_index_formula(self, *names: str) -> IndexFormula:
        """Build the gradient block of one parameter, or the Hessian block of two."""
        for name in names:
            if name not in self.parameter_names:
                raise Error(
                    f"{name} is not a parameter of the cost. Choose from: {', '.join(self.parameter_names)}."
                )
        array_loops = self.index_derivatives.make_array_loops(*names)
        entry = self._build_gradient_or_hessian_entry(names, tuple(itertools.chain(*array_loops)))
        if len(names) == 2:
            return IndexFormula(entry, *array_loops)
        return IndexFormula(entry, array_loops[0][:1], array_loops[0][1:])

    def _build_gradient_or_hessian_entry(self, names: tuple[str, ...], loops: Loops) -> sp.Expr:
        if len(names) == 2:
            return self.index_derivatives.build_generic_hessian_entry(names[0], names[1], loops)
        return self.index_derivatives.build_generic_gradient_entry(names[0], loops)

    def _build_derivative_block_uncached(self, *names: str) -> sp.Expr:
        """Build a block in matrix notation, else as a small explicit matrix, else in index notation."""
        entry, rows, columns = self.build_derivative_index_formula(*names)
        if not self.has_only_scalar_parameters:
            with contextlib.suppress(NoMatrixFormError):
                cancelled = self.index_derivatives.inline_product_intermediates(entry, (*rows, *columns))
                return self.matrix_converter.convert_block(cancelled, rows, columns)
        inline = self.index_derivatives.inline_all_intermediates
        convert = self.user_symbols.convert_index_formula
        if not rows and not columns:
            return convert(inline(entry))
        name_generator = self.index_derivatives.builder.name_generator
        collapse = functools.partial(collapse_offset_deltas, name_generator=name_generator)
        shape = [sp.Mul(*(loop.length for loop in loops)) for loops in (rows, columns)]
        if all(size.is_Integer and size <= _MAX_EXPLICIT_MATRIX_SIZE for size in shape):
            single_iteration_loops = (
                [Loop(index, value, value) for value in sp.Range(first, last + 1)]
                for index, first, last in (*rows, *columns)
            )
            entries = (
                self._build_gradient_or_hessian_entry(names, loops)
                for loops in itertools.product(*single_iteration_loops)
            )
            return sp.ImmutableMatrix(
                *shape, [convert(collapse(inline(entry), allow_cases=False)) for entry in entries]
            )
        entry = collapse(inline(entry, (*rows, *columns)), allow_cases=True)
        return self.user_symbols.build_index_notation_matrix(entry, rows, columns)


def _check_expanded_node_count(expr: sp.Expr) -> None:
    """Reject a cost whose tree is too large to print. It can be exponentially larger than its DAG."""

    @functools.cache
    def count_nodes(node: sp.Basic) -> int:
        return 1 + sum(map(count_nodes, node.args))

    if count_nodes(expr) > MAX_EXPANDED_NODE_COUNT:
        raise Error(
            f"The expanded cost has more than {MAX_EXPANDED_NODE_COUNT:,} symbols and operations, which is "
            "too long to derive as a formula. Use cost.compile() to evaluate its derivatives numerically."
        )


@functools.lru_cache(maxsize=64)
def get_symbolic_derivatives(form: IndexForm) -> SymbolicDerivatives:
    return SymbolicDerivatives(form)
