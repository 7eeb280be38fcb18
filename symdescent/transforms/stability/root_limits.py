"""Derivatives where a root is exactly 0, as in sqrt(x)*sin(sqrt(x)) or (y - a*sqrt(x))**2.

The chain rule is exact for a multiple of a root. Any other function of it can have derivative 0 where that of
the root is infinite. There the root is treated as constant, and the function's Puiseux series (its power
series in the root) supplies the derivatives. Where no such series is found, they are NaN.
"""

import functools
import math
from collections import Counter, defaultdict

import sympy as sp
from sympy.functions.elementary.piecewise import ExprCondPair

from symdescent.errors import Error
from symdescent.ir.construction import build_piecewise, compute_tree_depth, rebuild_node
from symdescent.ir.index_form import IndexSum, Reduction, find_referenced_names
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.special_functions import Hypot, IsZero, OpaqueQuotient, OpaqueSum, Select, ZeroSafeProduct
from symdescent.ir.traversal import (
    Visitor,
    rewrite,
    rewrite_bottom_up,
    substitute_subexpressions,
)
from symdescent.transforms.stability.singularities import (
    Singularity,
    SingularityAnalysis,
    exceeds_root_and_log_nesting_limit,
)
from symdescent.transforms.term_matching import simplify_even_power_of_abs
lazy from symdescent.transforms.power_series import NotSmoothError, Series, SeriesExpander

# Limits on an expression that gets a series, which keep the symbolic work and the kernel small.
_MAX_SERIES_NODE_COUNT = 60
_MAX_SERIES_DEPTH = 14
_MAX_BASE_COUNT = 2
_MAX_ROOT_DEGREE = 4
_ROOT_PLACEHOLDER_NAME = " root"  # of the temporary symbols for roots; the space avoids users' names
_ROOT_PLACEHOLDER = sp.Dummy(_ROOT_PLACEHOLDER_NAME, real=True)

SingularityByRoot = dict[sp.Expr, Singularity]  # the roots of one base


def guard_derivatives_at_roots(expr: sp.Expr, parameters: frozenset[str], order: int) -> sp.Expr:
    """The same value, with derivatives up to `order` that are their limits or NaN at every singularity."""
    analysis = SingularityAnalysis(parameters | {_ROOT_PLACEHOLDER_NAME})
    rewriter = _RootLimitRewriter(analysis, order)

    def guard_node(node: sp.Basic, visit: Visitor) -> sp.Basic:
        if exceeds_root_and_log_nesting_limit(node):
            return rebuild_node(node, list(map(visit, node.args)))
        if isinstance(node, ExprCondPair):
            return rebuild_node(node, [visit(node.expr), node.cond])
        if not isinstance(node, sp.Expr):  # a condition has no derivative
            return node
        marked = rewrite_bottom_up(
            rewriter.guard_root_derivatives(node, False), analysis.add_nan_markers_at_removable_poles
        )
        return rewrite_bottom_up(marked, analysis.guard_power_of_zero_data)

    return rewrite(expr, guard_node)


class _RootLimitRewriter:
    def __init__(self, analysis: SingularityAnalysis, order: int) -> None:
        self.singularity_analysis, self.order = analysis, order
        self.guard_root_derivatives = functools.cache(self._guard_root_derivatives_uncached)
        self._find_singularity_parameters = functools.cache(self._find_singularity_parameters_uncached)

    def _find_node_singularities(self, node: sp.Basic) -> list[Singularity]:
        return [
            singularity
            for singularity in self.singularity_analysis.find_singularities(node)
            if self.order > 1 or not singularity.is_norm
        ]

    def _find_singularity_parameters_uncached(self, node: sp.Basic) -> frozenset[str]:
        if self._find_node_singularities(node):
            return self.singularity_analysis.parameters.intersection(find_referenced_names(node))
        return frozenset().union(
            *map(self._find_singularity_parameters, () if node.is_Indexed else node.args)
        )

    def _guard_root_derivatives_uncached(
        self, node: sp.Basic, is_indeterminate: bool, expanded_base: sp.Expr | None = None
    ) -> sp.Basic:
        """`is_indeterminate`: the derivative with respect to `node` may vanish where a root in it does.

        A series already covers the singularity of `node` at `expanded_base`.
        """
        if not self._find_singularity_parameters(node):
            return node
        if isinstance(node, sp.Piecewise):
            return build_piecewise(
                *(
                    (self.guard_root_derivatives(value, is_indeterminate), condition)
                    for value, condition in node.args
                )
            )
        nonlinear_flags = self._flag_arguments_nonlinear_in_roots(node)
        if (any(nonlinear_flags) or node.is_Add) and (
            expanded := self._try_add_puiseux_series(node, is_indeterminate)
        ) is not None:
            return expanded
        is_inherited = is_indeterminate and not self._is_power_of_norm(node)
        arguments = tuple(
            self.guard_root_derivatives(argument, is_inherited or is_nonlinear)
            for argument, is_nonlinear in zip(node.args, nonlinear_flags, strict=True)
        )
        result = node if arguments == node.args else rebuild_node(node, arguments)
        singularities = [
            singularity
            for singularity in self._find_node_singularities(node)
            if singularity.base != expanded_base and node.func is not sp.Abs
        ]
        return self._add_nan_derivative_markers(
            result,
            [
                singularity
                for singularity in singularities
                if is_indeterminate or self.singularity_analysis.may_vanish_to_odd_order(singularity.base)
            ],
        )

    def _is_power_of_norm(self, node: sp.Basic) -> bool:
        """A power of a norm counts as a single root."""
        return (
            node.is_Pow
            and self.singularity_analysis.is_norm(node.base)
            and not (node.exp.is_Integer and node.exp > 0)
        )

    def _flag_arguments_nonlinear_in_roots(self, node: sp.Basic) -> list[bool]:
        """For each argument, whether `node` is nonlinear in the roots that it contains."""
        singular_names = list(map(self._find_singularity_parameters, node.args))
        if node.is_Mul or node.func is ZeroSafeProduct:
            factor_counts = Counter(name for names in singular_names for name in names)
            return [any(factor_counts[name] > 1 for name in names) for names in singular_names]
        is_linear = (
            node.is_Add
            or isinstance(node, IndexSum)
            or node.func is OpaqueQuotient
            or self._is_power_of_norm(node)
        )
        return [bool(names) and not is_linear for names in singular_names]

    def _add_nan_derivative_markers(self, node: sp.Expr, singularities: list[Singularity]) -> sp.Expr:
        """Powers of 1 or more have a finite derivative, and need no marker."""
        markers = []
        for singularity in singularities:
            has_infinite_derivative = apply_unevaluated(
                sp.Heaviside, singularity.power * (1 - singularity.power), 0
            )
            if has_infinite_derivative != 0:
                markers.append(
                    self.singularity_analysis.build_nan_derivative_marker(
                        singularity, IsZero(node) if singularity.is_norm else has_infinite_derivative
                    )
                )
        return OpaqueSum(node, sp.Add(*markers)) if markers else node

    def _try_add_puiseux_series(self, expr: sp.Expr, is_indeterminate: bool) -> sp.Expr | None:
        """`expr` plus its series in one of its roots, or None if there is no such series."""
        if (
            len(nodes := _list_nodes_outside_sums_and_branches(expr)) > _MAX_SERIES_NODE_COUNT
            or compute_tree_depth(expr) > _MAX_SERIES_DEPTH
        ):
            return None
        bases: dict[sp.Expr, SingularityByRoot] = defaultdict(dict)
        for node in nodes[1:]:
            for singularity in self._find_node_singularities(node)[:1]:
                if singularity.power.is_Rational:
                    bases[singularity.base][node] = singularity
        if expr.is_Add:  # infinite derivatives may cancel between terms
            terms = [set(_list_nodes_outside_sums_and_branches(term)) for term in expr.args]
            bases = {
                base: roots
                for base, roots in bases.items()
                if sum(not term.isdisjoint(roots) for term in terms) > 1
            }
        if len(bases) <= _MAX_BASE_COUNT:
            for base, roots in bases.items():
                if (result := self._try_add_series_in_root(expr, base, roots, is_indeterminate)) is not None:
                    return result
        return None

    def _try_add_series_in_root(
        self, expr: sp.Expr, base: sp.Expr, roots: SingularityByRoot, is_indeterminate: bool
    ) -> sp.Expr | None:
        root_degree = math.lcm(*(singularity.power.q for singularity in roots.values()))
        is_norm = all(singularity.is_norm for singularity in roots.values())
        if root_degree > _MAX_ROOT_DEGREE or all(singularity.power > 1 for singularity in roots.values()):
            return None
        symbols = {node: sp.Dummy(_ROOT_PLACEHOLDER_NAME, real=True) for node in roots}
        formula = _replace_outside_sums_and_branches(expr, symbols)
        root_functions = {
            symbols[node]: singularity.outer_function(_ROOT_PLACEHOLDER ** (singularity.power * root_degree))
            for node, singularity in roots.items()
        }
        expansion = SeriesExpander(root_degree * (1 if is_norm else self.order), _get_root_placeholder_series)
        try:
            series = expansion.expand_expression(substitute_subexpressions(formula, root_functions))
        except NotSmoothError, Error:
            return None
        terms = []
        for monomial, coefficient in series.items():
            if monomial:
                singularity = Singularity(base, sp.Rational(len(monomial), root_degree))
                power = self._raise_singular_base_to_power(singularity, roots)
                # A coefficient such as x**1.5 has no marker of its own, and its curvature is infinite.
                shares_singularity = self.order > 1 and not self._find_singularity_parameters(
                    coefficient
                ).isdisjoint(find_referenced_names(base))
                if (is_indeterminate or shares_singularity) and sp.Abs not in map(type, roots):
                    power = self._add_nan_derivative_markers(power, [singularity])
                terms.append(ZeroSafeProduct(self.guard_root_derivatives(coefficient, True), power))
        is_zero = IsZero(next(iter(roots)) if is_norm else base)  # squares underflow before their norm does
        frozen_roots = {
            symbol: Select(
                is_zero,
                root_functions[symbol].xreplace({_ROOT_PLACEHOLDER: 0}),
                self.guard_root_derivatives(node, True, base),
            )
            for node, symbol in symbols.items()
        }
        frozen_expr = substitute_subexpressions(
            self.guard_root_derivatives(formula, is_indeterminate), frozen_roots
        )
        return frozen_expr + build_piecewise(
            (sp.Add(*terms), apply_unevaluated(sp.Gt, is_zero, 0)), (0, True)
        )

    def _raise_singular_base_to_power(self, singularity: Singularity, roots: SingularityByRoot) -> sp.Expr:
        for node in roots:
            if node.func in (sp.Abs, Hypot) and singularity.power == sp.S.Half:
                return node
        power = rebuild_node(
            sp.sqrt(_ROOT_PLACEHOLDER),
            (self.guard_root_derivatives(singularity.base, True), singularity.power),
        )
        return rewrite_bottom_up(power, lambda node: simplify_even_power_of_abs(node) or node)


def _get_root_placeholder_series(leaf: sp.Expr) -> Series | None:
    return {(0,): sp.S.One} if leaf == _ROOT_PLACEHOLDER else None


def _list_nodes_outside_sums_and_branches(expr: sp.Basic) -> list[sp.Basic]:
    """`expr` and its subexpressions outside reductions and branches: up to one more than the limit."""
    nodes = [expr]
    for node in nodes:
        for argument in () if node.is_Indexed or isinstance(node, Reduction | sp.Piecewise) else node.args:
            if len(nodes) <= _MAX_SERIES_NODE_COUNT and not argument.is_Number and argument not in nodes:
                nodes.append(argument)
    return nodes


def _replace_outside_sums_and_branches(expr: sp.Basic, symbols: dict[sp.Expr, sp.Symbol]) -> sp.Basic:
    def replace_node(node: sp.Basic, _: Visitor) -> sp.Basic | None:
        if node in symbols or node.is_Indexed or isinstance(node, Reduction | sp.Piecewise):
            return symbols.get(node, node)
        return None

    return rewrite(expr, replace_node)
