"""The normal equations: a quadratic cost is stationary where H x = -∇J(0)."""

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.analysis.taylor.polynomials import build_derivative_at_point
from symdescent.derivation.matrix_algebra import multiply_scalars_and_matrices
from symdescent.derivation.matrix_notation import NoMatrixFormError
from symdescent.derivation.nodes import KroneckerDeltaEntry
from symdescent.derivation.simplification import split_into_factors
from symdescent.derivation.symbolic_derivatives import (
    IndexFormula,
    SymbolicDerivatives,
    get_symbolic_derivatives,
)
from symdescent.ir.index_form import IndexForm, find_free_indices, make_scalar
from symdescent.ir.parameter_layout import ParameterLayout
from symdescent.ir.traversal import substitute_subexpressions


def build_and_solve_normal_equations(form: IndexForm) -> tuple[sp.Eq, dict[str, sp.Expr]] | None:
    """Return the equation and its solution by name.

    Return None for a matrix parameter, unless it is the only parameter and its columns are decoupled.
    """
    derivatives = get_symbolic_derivatives(form)
    names = derivatives.parameter_names

    def build_derivative_at_zero(*names: str) -> IndexFormula:
        return build_derivative_at_point(
            derivatives, names, lambda reference: sp.S.Zero if form.depends_on_parameters(reference) else None
        )

    hessian_blocks = [[build_derivative_at_zero(row, column) for column in names] for row in names]
    gradient_blocks = list(map(build_derivative_at_zero, names))
    if any(len(array.axes) > 1 for array in form.parameters):
        if len(names) > 1 or not (column_hessian := _match_kronecker_with_identity(hessian_blocks[0][0])):
            return None
        hessian_blocks = [[column_hessian]]
    scale = _compute_scale_cancelling_n_and_2(form, hessian_blocks[0][0].entry)
    parameters = list(map(derivatives.user_symbols.get_symbol, names))
    vectors = [symbol if symbol.is_Matrix else sp.ImmutableMatrix([symbol]) for symbol in parameters]
    matrix = _build_block_matrix(
        [
            [_convert_block_to_scaled_matrix(derivatives, block, scale) for block in row]
            for row in hessian_blocks
        ]
    )
    rhs = _build_block_matrix(
        [[_convert_block_to_scaled_matrix(derivatives, block, -scale)] for block in gradient_blocks]
    )
    solution = multiply_scalars_and_matrices(sp.Inverse(matrix), rhs)
    unknown = _build_block_matrix([[vector] for vector in vectors])
    equation = sp.Eq(multiply_scalars_and_matrices(matrix, unknown), rhs, evaluate=False)
    if len(names) == 1:
        return equation, {names[0]: solution}
    layout = ParameterLayout({name: vector.shape for name, vector in zip(names, vectors, strict=True)})
    point = {}
    for name, parameter in zip(names, parameters, strict=True):
        offset = layout.offsets[name]
        if parameter.is_Matrix:
            point[name] = sp.MatrixSlice(solution, (offset, offset + parameter.rows), (0, 1))
        else:
            point[name] = MatrixElement(solution, offset, 0)
    return equation, point


def _compute_scale_cancelling_n_and_2(form: IndexForm, hessian_entry: sp.Expr) -> sp.Expr:
    """Return the factor that cancels the 1/n of a mean and the 2 of a squared term."""
    term_factors = [split_into_factors(term) for term in sp.Add.make_args(hessian_entry)]
    sizes = [
        size for size in map(make_scalar, form.sizes) if any(1 / size in factors for factors in term_factors)
    ]
    return sp.Mul(*sizes) / (2 if all(factors[0].is_even for factors in term_factors) else 1)


def _build_block_matrix(blocks: list[list[sp.MatrixExpr]]) -> sp.MatrixExpr:
    return sp.BlockMatrix(blocks) if len(blocks) > 1 else blocks[0][0]


def _match_kronecker_with_identity(hessian: IndexFormula) -> IndexFormula | None:
    """Return A if the Hessian is A ⊗ I, in which case every column of the parameter has the matrix A."""
    entry, rows, columns = hessian
    if len(rows) != 2:
        return None
    column_indices = {rows[1].index, columns[1].index}
    deltas = [delta for delta in entry.atoms(KroneckerDeltaEntry) if set(delta.args) == column_indices]
    off_diagonal, diagonal = (
        substitute_subexpressions(entry, dict.fromkeys(deltas, value)) for value in (0, 1)
    )
    if off_diagonal != 0 or find_free_indices(diagonal) & column_indices:
        return None
    return IndexFormula(diagonal, rows[:1], columns[:1])


def _convert_block_to_scaled_matrix(
    derivatives: SymbolicDerivatives, block: IndexFormula, scale: sp.Expr
) -> sp.MatrixExpr:
    entry = sp.Add(*(scale * term for term in sp.Add.make_args(block.entry)))
    try:
        matrix = derivatives.matrix_converter.convert_block(entry, block.rows, block.columns)
    except NoMatrixFormError:
        return derivatives.user_symbols.build_index_notation_matrix(entry, block.rows, block.columns)
    return matrix if matrix.is_Matrix else sp.ImmutableMatrix([matrix])
