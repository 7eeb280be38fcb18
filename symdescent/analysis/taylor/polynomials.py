"""The Taylor polynomial of a cost about a center a, in powers of the displacements x - a."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import sympy as sp

from symdescent.analysis.taylor.center import ExpansionCenter
from symdescent.derivation.matrix_algebra import multiply_scalars_and_matrices, transpose_matrix
from symdescent.derivation.matrix_notation import MatrixNotationConverter, NoMatrixFormError
from symdescent.derivation.nodes import InnerProduct
from symdescent.derivation.simplification import build_sum_with_hoisted_factors
from symdescent.derivation.symbolic_derivatives import (
    IndexFormula,
    SymbolicDerivatives,
    get_symbolic_derivatives,
)
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm, IndexSum, find_references
from symdescent.ir.traversal import rewrite_bottom_up
from symdescent.transforms.power_series import NotSmoothError, Series, SeriesExpander
from symdescent.transforms.stability import stabilize_expression


class OrderedSum(sp.Add):
    """A sum that prints its terms in argument order. Any operation on it returns an ordinary `Add`."""

    func = property(lambda self: sp.Add)

    def __new__(cls, *operands: sp.Expr, **options: object) -> sp.Expr:
        return cls._from_args([term for operand in operands for term in sp.Add.make_args(operand)])

    def as_ordered_terms(self, order: str | None = None, data: bool = False) -> list[sp.Expr]:
        return list(self.args)


def build_taylor_polynomial(form: IndexForm, center_by_name: Mapping[str, sp.Basic], order: int) -> sp.Expr:
    center = ExpansionCenter(form, center_by_name)
    convert = center.convert_to_user_symbols
    if center.has_symbolic_array:
        series = expand_along_line(center, order)
        terms = list_matrix_form_terms(center, build_matrix_form_derivatives(center, order))
        return OrderedSum(*(terms or [convert(series[key]) for key in sorted(series)]))
    series = expand_series_in_each_scalar_entry(center, order)
    terms = convert_series_to_polynomial_terms(center, series)
    nonconstant_terms = terms[1:] if () in series else terms
    would_merge_displacement = len(terms) > 1 and any(term.is_Add for term in nonconstant_terms)
    return sp.Add(*terms, evaluate=not would_merge_displacement)


def expand_along_line(center: ExpansionCenter, order: int) -> Series:
    """Expand J(a + t(x - a)) in the one variable t, which works for symbolic sizes."""
    # `UnevaluatedExpr` keeps the products of a high order from expanding the powers of x - a.
    series = _expand_cost_about_center(
        center, order, lambda reference, value: {(): value, (0,): sp.UnevaluatedExpr(reference - value)}
    )
    return {
        monomial: rewrite_bottom_up(
            value, lambda node: node.args[0] if isinstance(node, sp.UnevaluatedExpr) else node
        )
        for monomial, value in series.items()
    }


def expand_series_in_each_scalar_entry(
    center: ExpansionCenter, order: int, *, is_center_generic: bool = False
) -> Series:
    """Expand in each scalar and entry. A generic center is the variables themselves."""
    indices = {reference: index for index, reference in enumerate(center.center_by_reference)}
    return _expand_cost_about_center(
        center,
        order,
        lambda reference, value: {
            (): reference if is_center_generic else value,
            (indices[reference],): sp.S.One,
        },
    )


def convert_series_to_polynomial_terms(center: ExpansionCenter, series: Series) -> list[sp.Expr]:
    """Return the terms of a series in the user's symbols, by rising degree."""
    convert = center.convert_to_user_symbols
    displacements = [convert(reference - value) for reference, value in center.center_by_reference.items()]
    return [
        _multiply_without_distributing(
            convert(series[monomial]), sp.Mul(*(displacements[index] for index in monomial))
        )
        for monomial in sorted(series, key=lambda monomial: (len(monomial), monomial))
    ]


def build_derivative_at_point(
    derivatives: SymbolicDerivatives, names: Sequence[str], get_value: Callable[[sp.Expr], sp.Expr | None]
) -> IndexFormula:
    """Build the cost, a gradient block or a Hessian block, for zero, one or two parameter `names`.

    Each reference for which `get_value` returns an expression is replaced by it.
    """

    def substitute_value_or_factor_sum(node: sp.Basic) -> sp.Basic:
        if isinstance(node, IndexSum):
            return build_sum_with_hoisted_factors(node.body, [node.loop])
        value = get_value(node) if node.is_Symbol or node.is_Indexed else None
        return node if value is None else value

    cost_symbol = derivatives.index_derivatives.cost_symbol
    entry, rows, columns = (
        derivatives.build_derivative_index_formula(*names) if names else IndexFormula(cost_symbol)
    )
    entry = derivatives.index_derivatives.inline_all_intermediates(entry, (*rows, *columns))
    return IndexFormula(rewrite_bottom_up(entry, substitute_value_or_factor_sum), rows, columns)


def _expand_cost_about_center(
    center: ExpansionCenter, order: int, build_seed: Callable[[sp.Expr, sp.Expr], Series]
) -> Series:
    """`build_seed(reference, value)` returns the series of one variable, given its value at the center."""
    expr = center.unroll_explicit_arrays(stabilize_expression(center.form.expr)[0])
    values = {reference: center.get_center_of_reference(reference) for reference in find_references(expr)}
    seeds = {
        reference: build_seed(reference, value) for reference, value in values.items() if value is not None
    }
    try:
        return SeriesExpander(order, seeds.get).expand_expression(expr)
    except NotSmoothError as error:
        subexpression, reason = error.args
        point = ", ".join(f"{name} = {value}" for name, value in center.center_by_name.items())
        raise Error(
            f"There is no Taylor polynomial about {point}: {center.convert_to_user_symbols(subexpression)} "
            f"{reason}. Expand about a point where the function is smooth."
        ) from None


def build_matrix_form_derivatives(center: ExpansionCenter, order: int) -> dict[tuple[str, ...], sp.Expr]:
    """Return J(a) and the blocks of ∇J(a) and H(a) by their variables, or {} if one has no matrix form."""
    has_matrix_variable = any(len(center.form.arrays[name].axes) > 1 for name in center.center_by_name)
    if order > (1 if has_matrix_variable else 2) or center.explicit_array_names:
        return {}
    derivatives = get_symbolic_derivatives(center.form)
    converter = MatrixNotationConverter(center.user_symbols)
    blocks = {}
    for degree in range(order + 1):
        for names in itertools.combinations_with_replacement(center.center_by_name, degree):
            derivative = build_derivative_at_point(derivatives, names, center.get_center_of_reference)
            try:
                blocks[names] = converter.convert_block(*derivative)
            except NoMatrixFormError:
                return {}
    return blocks


def list_matrix_form_terms(
    center: ExpansionCenter, blocks: Mapping[tuple[str, ...], sp.Expr]
) -> list[sp.Expr]:
    """Return the nonzero terms of J(a) + sᵀ∇J(a) + ½ sᵀH(a)s."""
    terms = []
    for names, block in blocks.items():
        if block != 0 and not isinstance(block, sp.ZeroMatrix):
            term = _contract_with_displacements(block, list(map(center.build_displacement, names)))
            is_diagonal_block = len(set(names)) < len(names)
            terms.append(term / 2 if is_diagonal_block else term)
    return terms


def _contract_with_displacements(block: sp.Expr, displacements: list[sp.Expr]) -> sp.Expr:
    """Contract a gradient block with one displacement, or a Hessian block with two."""
    vectors = [displacement for displacement in displacements if displacement.is_Matrix]
    scalar = sp.Mul(*(displacement for displacement in displacements if not displacement.is_Matrix))
    if not vectors:
        return _multiply_without_distributing(block, scalar)
    block = block if displacements[0].is_Matrix else transpose_matrix(block)
    coefficient, factors = block.as_coeff_matrices() if isinstance(block, sp.MatMul) else (1, [block])
    return (
        coefficient * scalar * InnerProduct(vectors[0], multiply_scalars_and_matrices(*factors, *vectors[1:]))
    )


def _multiply_without_distributing(coefficient: sp.Expr, monomial: sp.Expr) -> sp.Expr:
    """SymPy would expand 2*(x - 1)."""
    if coefficient.is_Number and coefficient != 1 and monomial.is_Add:
        return sp.Mul(coefficient, monomial, evaluate=False)
    return coefficient * monomial
