"""Convexity of a piecewise smooth function of one variable, such as the Huber loss.

It is convex if each piece has a nonnegative second derivative, and at each breakpoint it is continuous and
its derivative does not decrease.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.convexity.formula_checks import is_provably_nonnegative, is_provably_smooth
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions

_MAX_PIECE_COUNT = 16  # each piece needs a factorization


class _UndecidedError(Exception):
    """A breakpoint or a sign cannot be determined."""


class _Piece(NamedTuple):
    formula: sp.Expr
    low: sp.Expr
    high: sp.Expr


class _BranchSwitch(NamedTuple):
    """A node that equals `if_negative` or `if_positive`, depending on the sign of `discriminant`."""

    discriminant: sp.Expr
    if_negative: sp.Basic
    if_positive: sp.Basic


@functools.lru_cache(maxsize=256)  # the terms of an unrolled sum share one function
def prove_univariate_convex(function: sp.Expr, t: sp.Symbol, continuity_tolerance: sp.Expr) -> str | None:
    """Return the rule by which `function` is convex for all real `t`, or None."""
    try:
        all_pieces = _iterate_smooth_pieces(_Piece(function, -sp.oo, sp.oo), t)
        pieces = list(itertools.islice(all_pieces, _MAX_PIECE_COUNT + 1))
    except _UndecidedError:
        return None
    if len(pieces) > _MAX_PIECE_COUNT or not all(_is_convex_on_piece(piece, t) for piece in pieces):
        return None
    for left, right in itertools.pairwise(pieces):
        try:
            left_limit, right_limit, value = (
                formula.doit().subs(t, left.high) for formula in (left.formula, right.formula, function)
            )
        except TypeError:  # an unselected branch compares non-real numbers
            return None
        for jump in map(sp.expand, (right_limit - left_limit, value - left_limit)):
            if jump != 0 and not (
                jump.is_Rational
                and left_limit.is_Rational
                and abs(jump) <= continuity_tolerance * abs(left_limit)
            ):
                return None
        derivative_jump = differentiate_expression(right.formula - left.formula, t).doit().subs(t, left.high)
        if not is_provably_nonnegative(derivative_jump):
            return None
    if len(pieces) == 1:
        return "the second derivative with respect to its one affine argument is nonnegative"
    return "the pieces of a loss are convex, and join continuously with a nondecreasing derivative"


def _iterate_smooth_pieces(piece: _Piece, t: sp.Symbol) -> Iterator[_Piece]:
    """Yield, from left to right, the open intervals on which `piece` is a single smooth formula."""
    formula, low, high = piece
    for branching_node in sp.postorder_traversal(formula):  # innermost first
        if branching_node.has(t) and (switch := _get_discriminant_and_sign_branches(branching_node)):
            break
    else:
        yield piece
        return
    if roots := _find_linear_factor_roots_in_piece(switch.discriminant, t, piece):
        yield from _iterate_smooth_pieces(_Piece(formula, low, roots[0]), t)
        yield from _iterate_smooth_pieces(_Piece(formula, roots[0], high), t)
        return
    interior_point = (
        _map_positive_reals_to_interval(piece, sp.S.One) if low.is_finite or high.is_finite else 0
    )
    sign = _determine_sign_of_constant(switch.discriminant.subs(t, interior_point))
    if sign == 0:
        raise _UndecidedError
    branch = switch.if_positive if sign > 0 else switch.if_negative
    formula = rewrite_bottom_up(
        formula, lambda node: _resolve_decided_piecewise(branch if node == branching_node else node)
    )
    yield from _iterate_smooth_pieces(_Piece(formula, low, high), t)


def _find_linear_factor_roots_in_piece(expr: sp.Expr, t: sp.Symbol, piece: _Piece) -> list[sp.Expr]:
    """Return the roots inside `piece` of a product of linear factors."""
    if not expr.is_polynomial(t):
        raise _UndecidedError
    roots = []
    for factor, _ in sp.factor_list(expr, t)[1]:
        if not factor.is_polynomial(t) or sp.degree(factor, t) != 1:
            raise _UndecidedError
        coefficient = differentiate_expression(factor, t)
        root = -factor.subs(t, 0) / coefficient
        if (
            _determine_sign_of_constant(coefficient)
            and _determine_sign_of_constant(root - piece.low) > 0
            and _determine_sign_of_constant(piece.high - root) > 0
        ):
            roots.append(root)
    return roots


def _get_discriminant_and_sign_branches(node: sp.Basic) -> _BranchSwitch | None:
    if isinstance(node, sp.Abs):
        return _BranchSwitch(node.args[0], -node.args[0], node.args[0])
    if isinstance(node, sp.sign | sp.Heaviside):
        return _BranchSwitch(node.args[0], sp.Integer(-1 if node.func is sp.sign else 0), sp.S.One)
    if isinstance(node, sp.Max | sp.Min):
        a, b, *other_operands = node.args
        without_b, without_a = (
            node.func(operand, *other_operands, evaluate=False) if other_operands else operand
            for operand in (a, b)
        )
        return _BranchSwitch(b - a if node.func is sp.Max else a - b, without_b, without_a)
    if isinstance(node, sp.Lt | sp.Le | sp.Gt | sp.Ge):
        return _BranchSwitch(node.gts - node.lts, sp.false, sp.true)
    return None


def _resolve_decided_piecewise(node: sp.Basic) -> sp.Basic:
    if isinstance(node, sp.Piecewise):
        reachable_branches = [branch for branch in node.args if branch.cond is not sp.false]
        if reachable_branches and reachable_branches[0].cond is sp.true:
            return reachable_branches[0].expr
    return node


def _determine_sign_of_constant(constant: sp.Expr) -> int:
    constant = sp.factor_terms(sp.expand(constant))
    if constant.is_extended_positive or constant.is_extended_negative or constant.is_zero:
        return int(sp.sign(constant))
    raise _UndecidedError


def _map_positive_reals_to_interval(piece: _Piece, s: sp.Expr) -> sp.Expr:
    """Map s in (0, ∞) onto the interval of `piece`, which has at least one finite endpoint."""
    if piece.high is sp.oo:
        return piece.low + s
    if piece.low is -sp.oo:
        return piece.high - s
    return (piece.low + piece.high * s) / (1 + s)


def _is_convex_on_piece(piece: _Piece, t: sp.Symbol) -> bool:
    is_real_line = piece.low is -sp.oo and piece.high is sp.oo
    parametrization = (
        {} if is_real_line else {t: _map_positive_reals_to_interval(piece, sp.Dummy(positive=True))}
    )
    if not is_provably_smooth(piece.formula, [t], parametrization):
        return False
    second_derivative = differentiate_expression(differentiate_expression(piece.formula, t), t)
    return is_provably_nonnegative(substitute_subexpressions(second_derivative, parametrization))
