"""Finds the nonsmooth terms of a cost, in any notation, and marks each as a norm: |u| or ‖u‖."""

import dataclasses
import functools
from collections.abc import Callable

import sympy as sp

from symdescent.analysis.dependence import is_data_conditioned_piecewise, split_constant_factor
from symdescent.analysis.hinges import INEQUALITY_TYPES, rewrite_branches_as_hinges
from symdescent.ir.construction import build_piecewise
from symdescent.ir.index_form import IndexForm, IndexSum, Reduction
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.special_functions import Hypot
from symdescent.ir.traversal import Visitor, map_arguments, rewrite, rewrite_bottom_up


class NonsmoothNorm(sp.Expr):
    """The square root of its argument, which is a weighted sum of `SquaredComponent`s."""

    is_commutative = True
    is_real = True
    is_number = False

    @property
    def sum_of_squares(self) -> sp.Expr:
        return self.args[0]


class PairwiseMax(NonsmoothNorm):
    """max(a, b). The equivalent (a + b + |a − b|)/2 would lose the digits of the smaller magnitude."""

    @property
    def sum_of_squares(self) -> sp.Expr:
        return SquaredComponent(self.args[0] - self.args[1])

    def rewrite_as_sum(self) -> sp.Expr:
        return (sp.Add(*self.args) + NonsmoothNorm(self.sum_of_squares)) / 2


class NonsmoothIndexMax(Reduction, NonsmoothNorm):
    """The maximum over a loop. Only `long_extrema` creates one."""


class SquaredComponent(sp.Expr):
    """The square of one component of a norm. Unlike `Pow`, it never simplifies its base."""

    is_commutative = True
    is_real = True
    is_number = False


class SmoothIndexForm(IndexForm):
    """A form that is known to be differentiable wherever it is evaluated, whatever functions it uses."""


def build_norm_from_squares(squares: sp.Expr) -> sp.Expr:
    """Return the square root of `squares`, without markers."""
    if isinstance(squares, SquaredComponent):
        return apply_unevaluated(sp.Abs, squares.args[0])
    return sp.sqrt(remove_nonsmooth_markers(squares))


def remove_nonsmooth_markers(expr: sp.Expr) -> sp.Expr:
    def replace_marker_with_formula(node: sp.Basic, visit: Visitor) -> sp.Basic | None:
        if isinstance(node, PairwiseMax):
            return apply_unevaluated(sp.Max, *map(visit, node.args))
        if isinstance(node, NonsmoothNorm):
            return visit(build_norm_from_squares(node.sum_of_squares))
        if isinstance(node, SquaredComponent):
            base = visit(node.args[0])
            return sp.Pow(base, 2, evaluate=not base.is_Add)  # evaluating a squared sum is slow and a no-op
        return None

    return rewrite(expr, replace_marker_with_formula)


@functools.lru_cache(maxsize=256)
def has_nonsmooth_terms(form: IndexForm) -> bool:
    """Whether the gradient can be discontinuous. That of max(0, u)², |u|³ or the Huber loss is not."""
    return not isinstance(form, SmoothIndexForm) and bool(mark_nonsmooth_terms(form).has(NonsmoothNorm))


@functools.lru_cache(maxsize=256)
def mark_as_smooth(form: IndexForm) -> IndexForm:
    return SmoothIndexForm(**{field.name: getattr(form, field.name) for field in dataclasses.fields(form)})


@functools.lru_cache(maxsize=256)
def mark_nonsmooth_terms(form: IndexForm) -> sp.Expr:
    """Return the cost with a `NonsmoothNorm` for each nonsmooth term. Discontinuities are not marked."""

    @functools.cache
    def visit(node: sp.Basic, smooth_calls: frozenset[sp.Expr]) -> sp.Basic:
        """`smooth_calls` are nonsmooth functions that the enclosing expression makes differentiable."""
        if node.is_Indexed or not node.args or not form.depends_on_parameters(node):
            return node
        # An exponent that depends on the parameters is assumed not to be exactly 1.
        if (
            node.is_Pow
            and _is_zero_at_nonsmooth_point(node.base)
            and (node.exp > 1 if node.exp.is_Number else form.depends_on_parameters(node.exp))
        ):
            smooth_calls |= {node.base}
        if node.is_Mul:  # u·|u|, and u²·|u|, which is how SymPy writes |u|³
            smooth_calls |= {
                apply_unevaluated(sp.Abs, base)
                for base, exponent in (factor.as_base_exp() for factor in node.args)
                if exponent.is_Number and exponent > 0
            }
        if isinstance(node, sp.Piecewise):
            branches = (
                (visit(value, smooth_calls | _find_abs_calls_nonzero_in_branch(node, index)), condition)
                for index, (value, condition) in enumerate(node.args)
            )
            return build_piecewise(*branches)

        def visit_operand(operand: sp.Basic) -> sp.Basic:
            return visit(operand, smooth_calls)

        if node.is_Pow and node.exp.is_Number and float(node.exp) == 0.5:
            squares = _try_wrap_squares_as_norm_components(form, node.base, visit_operand)
            if squares is not None:
                return NonsmoothNorm(squares)
        if node not in smooth_calls:
            if node.func is sp.Abs or (
                node.func is Hypot and all(map(form.depends_on_parameters, node.args))
            ):
                return NonsmoothNorm(sp.Add(*map(SquaredComponent, map(visit_operand, node.args))))
            if node.func in (sp.Max, sp.Min):
                sign = 1 if node.func is sp.Max else -1
                return _build_pairwise_extremum(form, list(map(visit_operand, node.args)), sign)
        return map_arguments(node, visit_operand)

    expr = rewrite_bottom_up(form.expr, functools.partial(rewrite_branches_as_hinges, form))
    return visit(expr, frozenset())


def _is_zero_at_nonsmooth_point(call: sp.Expr) -> bool:
    is_hinge = call.func in (sp.Max, sp.Min) and len(call.args) == 2 and 0 in call.args
    return is_hinge or call.func in (sp.Abs, Hypot)


def _find_abs_calls_nonzero_in_branch(piecewise: sp.Piecewise, branch_index: int) -> frozenset[sp.Expr]:
    """Return the absolute values that exceed a threshold whenever that branch is selected."""
    *false_conditions, true_condition = (branch.cond for branch in piecewise.args[: branch_index + 1])
    larger_sides = [
        condition.lts for condition in false_conditions if isinstance(condition, INEQUALITY_TYPES)
    ]
    if isinstance(true_condition, INEQUALITY_TYPES):
        larger_sides.append(true_condition.gts)
    return frozenset(side for side in larger_sides if side.func is sp.Abs)


def _build_pairwise_extremum(form: IndexForm, terms: list[sp.Expr], sign: int) -> sp.Expr:
    """Build the maximum (`sign` 1) or the minimum (`sign` -1) as a balanced binary tree."""
    if len(terms) == 1:
        return terms[0]
    left = _build_pairwise_extremum(form, terms[::2], sign)
    right = _build_pairwise_extremum(form, terms[1::2], sign)
    if not form.depends_on_parameters(left - right):
        return apply_unevaluated(sp.Max if sign > 0 else sp.Min, left, right)
    return sign * PairwiseMax(sign * left, sign * right)


def _try_wrap_squares_as_norm_components(
    form: IndexForm, expr: sp.Expr, visit: Callable[[sp.Expr], sp.Expr]
) -> sp.Expr | None:
    """Mark each square of a weighted sum of squares with no constant term. Return None for anything else."""
    if expr == 0:
        return expr
    if expr.is_Add:
        terms = [_try_wrap_squares_as_norm_components(form, term, visit) for term in expr.args]
        return None if None in terms else sp.Add(*terms)
    if is_data_conditioned_piecewise(form, expr):
        branches = [
            (_try_wrap_squares_as_norm_components(form, value, visit), condition)
            for value, condition in expr.args
        ]
        return None if any(value is None for value, _ in branches) else build_piecewise(*branches)
    weight, body = split_constant_factor(form, expr)
    if weight.is_negative or body == 1:
        return None
    if body.is_Pow and body.exp == 2:
        return weight * SquaredComponent(visit(body.base))
    if isinstance(body, IndexSum):
        squares = _try_wrap_squares_as_norm_components(form, body.body, visit)
        return None if squares is None else weight * IndexSum(squares, *body.loop)
    squares = None if body == expr else _try_wrap_squares_as_norm_components(form, body, visit)
    return None if squares is None else weight * squares
