"""Writes a linear regression whose coefficients are split, as in θ₀ + Σⱼ θⱼxⱼ, as c·‖Xθ − y‖² + λθᵀDθ."""

from typing import NamedTuple

import sympy as sp

from symdescent.derivation.matrix_notation import NoMatrixFormError
from symdescent.derivation.nodes import Ones
from symdescent.derivation.symbolic_derivatives import SymbolicDerivatives
from symdescent.ir.index_form import (
    IndexForm,
    IndexSum,
    Loops,
    Span,
    find_free_indices,
    find_references,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.transforms.term_matching import remove_factors


class Regression(NamedTuple):
    scale: sp.Expr
    design_matrix: sp.BlockMatrix
    response: sp.MatrixExpr
    penalty_weight: sp.Expr
    penalty_mask: sp.BlockMatrix | None  # the diagonal of D: 1 for a penalized entry, and otherwise 0


class _ColumnBlock(NamedTuple):
    """The coefficient in the residual of the entries `span` of one parameter."""

    name: str
    span: Span
    coefficient: sp.Expr
    loops: Loops


def match_multi_term_linear_regression(derivatives: SymbolicDerivatives) -> Regression | None:
    """Match a sum of squares whose residual has several linear terms, with an optional ridge penalty."""
    form = derivatives.index_derivatives.form
    terms = _list_weighted_terms(form, form.expr)
    if len(terms) > 2 or not all(
        isinstance(term, IndexSum) and term.body.as_base_exp()[1] == 2 for _, term in terms
    ):
        return None
    return _match_regression(derivatives, *sorted(terms, key=lambda term: not term[1].body.base.is_Add))


def _list_weighted_terms(form: IndexForm, expr: sp.Expr) -> list[tuple[sp.Expr, sp.Expr]]:
    """List the (weight, term) pairs that sum to `expr`. No weight depends on the parameters."""
    if expr.is_Add:
        return [pair for term in expr.args for pair in _list_weighted_terms(form, term)]
    factors = [factor for factor in sp.Mul.make_args(expr) if form.depends_on_parameters(factor)]
    if not expr.is_Mul or len(factors) != 1:
        return [(sp.S.One, expr)]
    scale = remove_factors(expr, *factors)
    return [(scale * weight, term) for weight, term in _list_weighted_terms(form, *factors)]


def _match_regression(
    derivatives: SymbolicDerivatives,
    loss: tuple[sp.Expr, IndexSum],
    penalty: tuple[sp.Expr, IndexSum] | None = None,
) -> Regression | None:
    form, (scale, squares) = derivatives.index_derivatives.form, loss
    terms = sp.Add.make_args(squares.body.base)
    matches = [
        _match_term_as_design_matrix_columns(form, term) for term in terms if form.depends_on_parameters(term)
    ]
    blocks = _order_as_parameter_vector(form, [block for block in matches if block])
    response = -sp.Add(*(term for term in terms if not form.depends_on_parameters(term)))
    if len(blocks) != len(matches) or len(blocks) < 2 or response == 0:
        return None
    mask = None if penalty is None else _build_penalty_mask(derivatives, blocks, penalty[1])
    if penalty is not None and mask is None:
        return None
    sign = -1 if blocks[0].coefficient.could_extract_minus_sign() else 1
    convert, rows = derivatives.matrix_converter.convert_expression, (squares.loop,)
    try:
        columns = [convert(sign * block.coefficient, (*rows, *block.loops)) for block in blocks]
        weight = sp.S.Zero if penalty is None else convert(penalty[0], ())
        return Regression(
            convert(scale, ()), sp.BlockMatrix([columns]), convert(sign * response, rows), weight, mask
        )
    except NoMatrixFormError:
        return None


def _build_penalty_mask(
    derivatives: SymbolicDerivatives, blocks: list[_ColumnBlock], penalty: IndexSum
) -> sp.BlockMatrix | None:
    """Return None unless `penalty` is the squared norm of one block, or of one whole parameter."""
    arrays, loop = derivatives.index_derivatives.form.arrays, penalty.loop
    is_penalized = [
        penalty.body == make_entry(block.name, loop.index) ** 2
        and loop.span in (block.span, *arrays[block.name].axes)
        for block in blocks
    ]
    lengths = [
        derivatives.user_symbols.convert_index_formula(last - first + 1) for _, (first, last), *_ in blocks
    ]
    columns = [
        [Ones(length, sp.S.One) if flag else sp.ZeroMatrix(length, 1)]
        for length, flag in zip(lengths, is_penalized, strict=True)
    ]
    return sp.BlockMatrix(columns) if any(is_penalized) else None


def _match_term_as_design_matrix_columns(form: IndexForm, term: sp.Expr) -> _ColumnBlock | None:
    loops: Loops = ()
    for factor in sp.Mul.make_args(term):
        if isinstance(factor, IndexSum) and form.depends_on_parameters(factor):
            term, loops = remove_factors(term, factor) * factor.body, (factor.loop,)
            break
    entry, *other_entries = filter(form.depends_on_parameters, find_references(term))
    coefficient, subscripts = remove_factors(term, entry), get_subscripts(entry)
    if other_entries or form.depends_on_parameters(coefficient) or len(subscripts) > 1:
        return None
    if loops and subscripts == (loops[0].index,):
        return _ColumnBlock(get_reference_name(entry), loops[0].span, coefficient, loops)
    if loops or find_free_indices(entry):
        return None
    position = subscripts[0] if subscripts else sp.S.Zero
    return _ColumnBlock(get_reference_name(entry), (position, position), coefficient, ())


def _order_as_parameter_vector(form: IndexForm, blocks: list[_ColumnBlock]) -> list[_ColumnBlock]:
    """Return the blocks that partition the parameter vector, in its order, or [] if they leave a gap."""
    block_by_start = {(block.name, block.span[0]): block for block in blocks}
    ordered = []
    for array in form.parameters:
        position, last = array.axes[0] if array.axes else (sp.S.Zero, sp.S.Zero)
        while position != last + 1:
            if (block := block_by_start.pop((array.name, position), None)) is None:
                return []
            ordered.append(block)
            position = block.span[1] + 1
    return ordered
