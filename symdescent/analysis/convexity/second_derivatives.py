"""Convexity from second derivatives, for small formulas in a few affine expressions.

A function of one affine expression may be piecewise smooth. A function of several must be smooth, with a
provably positive semidefinite Hessian.
"""

import itertools
from collections.abc import Iterator

import sympy as sp

from symdescent.analysis.convexity.formula_checks import (
    MAX_EXPANDED_DEGREE,
    MAX_NODE_COUNT,
    MAX_VARIABLE_COUNT,
    compute_expanded_degree_bound,
    is_provably_nonnegative,
    is_provably_smooth,
    is_within_node_limit,
)
from symdescent.analysis.convexity.proof import Proof, ProofContext, assume_nonnegative, combine_proofs
from symdescent.analysis.convexity.univariate import prove_univariate_convex
from symdescent.analysis.sympy_conversion import replace_leaves_with_symbols
from symdescent.ir.index_form import Reduction, find_references
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions

# These limits bound the time of a proof. A formula shrinks as leaves, then affine parts, become symbols.
_MAX_INDEX_FORM_NODE_COUNT = 8 * MAX_NODE_COUNT
_MAX_SYMBOLIC_NODE_COUNT = 4 * MAX_NODE_COUNT
_MAX_UNPROVED_TERM_COUNT = 3
_MAX_AFFINE_CANDIDATE_COUNT = 3
_MAX_CONSTANT_COUNT = 3  # every subset is tried as the set of positive constants
_MAX_SYMBOL_COUNT = 12
_MAX_QUADRATIC_DIMENSION = 400
_CONTINUITY_TOLERANCE = sp.Rational(1, 10**15)  # relative: decimal constants are rounded to float64
_AFFINE_ARGUMENT = sp.Dummy("t", real=True)


class _NonaffineReductionError(Exception):
    pass


def prove_by_second_derivatives(expr: sp.Expr, context: ProofContext) -> Proof | None:
    terms = [term for term in sp.Add.make_args(expr) if context.compute_degree(term) > 1]
    if proof := _prove_by_affine_argument_or_hessian(sp.Add(*terms), context):
        return proof
    if len(terms) < 2:
        return None
    # Retry without the nonquadratic terms that are convex individually.
    nonquadratic_terms = [term for term in terms if context.compute_degree(term) > 2]
    unproved_terms = list(
        itertools.islice(
            itertools.filterfalse(context.prove_convex, nonquadratic_terms), _MAX_UNPROVED_TERM_COUNT + 1
        )
    )
    if len(unproved_terms) > _MAX_UNPROVED_TERM_COUNT or len(unproved_terms) == len(nonquadratic_terms):
        return None
    convex_terms = dict.fromkeys(term for term in nonquadratic_terms if term not in unproved_terms)
    remainder = sp.Add(*(term for term in terms if term not in convex_terms))
    return combine_proofs(map(context.prove_convex, [remainder, *convex_terms]))


def _prove_by_affine_argument_or_hessian(expr: sp.Expr, context: ProofContext) -> Proof | None:
    if is_within_node_limit(expr, _MAX_INDEX_FORM_NODE_COUNT):
        return _prove_by_single_affine_argument(expr, context) or _prove_by_hessian(expr, context)
    return _prove_by_hessian(expr, context) if context.compute_degree(expr) == 2 else None


def _iterate_affine_subexpressions(expr: sp.Basic, context: ProofContext) -> Iterator[sp.Expr]:
    if not context.depends_on_parameters(expr):
        return
    if isinstance(expr, sp.Expr) and context.compute_degree(expr) == 1:
        yield expr
        return
    if isinstance(expr, Reduction):
        raise _NonaffineReductionError
    operands = expr.args
    if expr.is_Add:
        affine_part = sp.Add(*(term for term in expr.args if context.compute_degree(term) <= 1))
        operands = [affine_part, *(term for term in expr.args if context.compute_degree(term) > 1)]
    for operand in operands:
        yield from _iterate_affine_subexpressions(operand, context)


def _prove_by_single_affine_argument(expr: sp.Expr, context: ProofContext) -> Proof | None:
    """If the parameters enter only through one affine expression t, prove that `expr` is convex in t."""
    try:
        affine_exprs = list(dict.fromkeys(_iterate_affine_subexpressions(expr, context)))
    except _NonaffineReductionError:
        return None
    (formula, *affine_exprs), leaf_by_symbol = replace_leaves_with_symbols(sp.Tuple(expr, *affine_exprs))
    if (
        not is_within_node_limit(formula, _MAX_SYMBOLIC_NODE_COUNT)
        or compute_expanded_degree_bound(formula) > MAX_EXPANDED_DEGREE
    ):
        return None
    variables = [symbol for symbol, leaf in leaf_by_symbol.items() if context.depends_on_parameters(leaf)]
    function = _rewrite_in_affine_argument(formula, affine_exprs, variables)
    if function is None or function.has(*variables) or not is_within_node_limit(function):
        return None
    constants = list(filter(function.has, leaf_by_symbol))
    if len(constants) > _MAX_CONSTANT_COUNT:
        return None
    tolerance = _CONTINUITY_TOLERANCE if expr.has(sp.Float) else 0
    for positive_constants in sp.subsets(constants):  # the fewest conditions first
        assumptions = {constant: sp.Dummy(positive=True) for constant in positive_constants}
        signed_function = substitute_subexpressions(function, assumptions)
        if rule := prove_univariate_convex(signed_function, _AFFINE_ARGUMENT, tolerance):
            leaves = (leaf_by_symbol[constant] for constant in positive_constants)
            return combine_proofs((context.assume_nonnegative(leaf, strict=True) for leaf in leaves), rule)
    return None


def _rewrite_in_affine_argument(
    formula: sp.Expr, affine_exprs: list[sp.Expr], variables: list[sp.Symbol]
) -> sp.Expr | None:
    """Change one of `variables` to t, where t equals the first suitable entry of `affine_exprs`."""
    for candidate in affine_exprs[:_MAX_AFFINE_CANDIDATE_COUNT]:
        variable = next(filter(candidate.has, variables))
        coefficient = sp.expand(differentiate_expression(candidate, variable))
        # The data may make `coefficient` zero, so it must divide the coefficient in every affine expression.
        if coefficient != 0 and all(
            sp.denom(sp.cancel(differentiate_expression(other, variable) / coefficient)).is_number
            for other in affine_exprs
        ):
            solution = (_AFFINE_ARGUMENT - substitute_subexpressions(candidate, {variable: 0})) / coefficient
            return rewrite_bottom_up(
                substitute_subexpressions(formula, {variable: solution}),
                lambda node: (
                    sp.expand(node) if _occurs_only_in_sums_and_products(node, _AFFINE_ARGUMENT) else node
                ),
            )
    return None


def _occurs_only_in_sums_and_products(node: sp.Basic, t: sp.Symbol) -> bool:
    """Whether `t` occurs in `node`, and only under additions and multiplications."""
    return (
        (node.is_Add or node.is_Mul)
        and node.has(t)
        and all(
            not operand.has(t) or operand == t or _occurs_only_in_sums_and_products(operand, t)
            for operand in node.args
        )
    )


def _prove_by_hessian(expr: sp.Expr, context: ProofContext) -> Proof | None:
    formula, leaf_by_symbol = replace_leaves_with_symbols(expr)
    variables = [symbol for symbol, leaf in leaf_by_symbol.items() if context.depends_on_parameters(leaf)]
    if any(context.compute_degree(leaf_by_symbol[variable]) > 1 for variable in variables):
        return None
    is_quadratic = context.compute_degree(expr) == 2 and formula.is_polynomial(*variables)
    if is_quadratic and len(variables) == len(leaf_by_symbol) <= _MAX_QUADRATIC_DIMENSION:
        rows = _compute_hessian_rows(formula, variables)
        if all(entry.is_Rational for row in rows for entry in row):
            rule = "the constant Hessian is positive semidefinite"
            return Proof((rule,)) if _is_positive_semidefinite(rows) else None
    if not (
        len(variables) <= MAX_VARIABLE_COUNT
        and is_within_node_limit(formula)
        and is_provably_smooth(formula, variables, {})
        and compute_expanded_degree_bound(formula) * len(variables) <= MAX_EXPANDED_DEGREE
        and len(leaf_by_symbol) <= _MAX_SYMBOL_COUNT
    ):
        return None
    hessian = sp.Matrix(_compute_hessian_rows(formula, variables))

    def prove_minor_nonnegative(indices: tuple[int, ...]) -> Proof | None:
        minor = _compute_cofactor_determinant(hessian.extract(indices, indices))
        if is_provably_nonnegative(minor):
            return Proof()
        if not is_quadratic:
            return None
        minor = sp.expand(minor)
        if is_provably_nonnegative(minor):
            return Proof()
        if not find_references(minor):
            return None
        return assume_nonnegative(substitute_subexpressions(sp.factor_terms(minor), leaf_by_symbol))

    index_subsets = filter(None, sp.subsets(range(len(variables))))
    rule = "all principal minors of the Hessian are nonnegative"
    return combine_proofs(map(prove_minor_nonnegative, index_subsets), rule)


def _compute_hessian_rows(formula: sp.Expr, variables: list[sp.Symbol]) -> list[list[sp.Expr]]:
    gradient = [differentiate_expression(formula, variable) for variable in variables]
    return [[differentiate_expression(partial, variable) for variable in variables] for partial in gradient]


def _compute_cofactor_determinant(matrix: sp.Matrix) -> sp.Expr:
    """Use the Laplace expansion, because SymPy's `det` would simplify the entries."""
    if matrix.rows == 1:
        return matrix[0]
    return sp.Add(
        *(
            (-1) ** column
            * matrix[0, column]
            * _compute_cofactor_determinant(matrix.minor_submatrix(0, column))
            for column in range(matrix.cols)
        )
    )


def _is_positive_semidefinite(rows: list[list[sp.Expr]]) -> bool:
    """Test a symmetric rational matrix by exact LDLᵀ elimination, which overwrites its upper triangle."""
    for pivot_index, row in enumerate(rows):
        pivot = row[pivot_index]
        nonzeros = [(column, entry) for column, entry in enumerate(row) if column > pivot_index and entry]
        if pivot < 0 or (pivot == 0 and nonzeros):
            return False
        for (i, left), (j, right) in itertools.combinations_with_replacement(nonzeros, 2):
            rows[i][j] -= left * right / pivot
    return True
