"""Points where a subexpression has an infinite derivative, and the NaN that marks an unknown limit.

The chain rule takes 0*inf as 0. That can be wrong where the expression vanishes to a low order in the step.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import sympy as sp

from symdescent.ir.construction import rebuild_node
from symdescent.ir.index_form import IndexMaxShift, IndexSum, Reduction, find_referenced_names
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.special_functions import (
    CrossEntropy,
    Hypot,
    IsZero,
    LogAbs,
    LogAddExp,
    NanDerivativeMarker,
    OpaqueQuotient,
    Select,
    Sigmoid,
    Softplus,
)
from symdescent.transforms.term_matching import (
    is_positive_constant,
    iterate_terms_with_function_factor,
    split_weight_and_exp_argument,
    try_extract_root_of_square,
)

_CONSTANT_VANISHING_ORDER = sp.Integer(2**100)  # effectively infinite: a constant does not change
_UNKNOWN_VANISHING_ORDER = sp.Rational(1, 1024)  # the worst case: every derivative is marked as NaN
_MAX_NESTING_DEPTH = 8  # the expression for the vanishing order doubles at each level
_MAX_SINGULARITY_DEPTH = 5  # a marker repeats its expression, so nested markers grow exponentially
_POSITIVE_FUNCTIONS = (sp.exp, sp.cosh, Sigmoid, Softplus)
_EXPONENTIAL_FUNCTIONS = (sp.exp, sp.tanh, Sigmoid, Softplus, CrossEntropy, LogAddExp)


class Singularity(NamedTuple):
    """Near a zero of `base`, a subexpression equals outer_function(base**power)."""

    base: sp.Expr
    power: sp.Expr
    outer_function: Callable[[sp.Expr], sp.Expr] = lambda root: root

    @property
    def is_norm(self) -> bool:
        """Whether it is a norm, whose derivative at 0 is 0 by convention."""
        return self.power == sp.S.Half and _is_sum_of_squares(self.base)


def _acos_one_minus_square(root: sp.Expr) -> sp.Expr:
    """acos(1 - root**2)."""
    return 2 * sp.asin(root / sp.sqrt(2))


_HALF = sp.S.Half
_SINGULARITIES_BY_FUNCTION: dict[sp.FunctionClass, Callable[[sp.Expr], list[Singularity]]] = {
    sp.Abs: lambda x: [Singularity(x**2, _HALF)],
    Hypot: lambda *components: [Singularity(sp.Add(*(component**2 for component in components)), _HALF)],
    sp.acos: lambda x: [
        Singularity(1 - x, _HALF, _acos_one_minus_square),
        Singularity(1 + x, _HALF, lambda root: sp.pi - _acos_one_minus_square(root)),
    ],
    sp.asin: lambda x: [
        Singularity(1 - x, _HALF, lambda root: sp.pi / 2 - _acos_one_minus_square(root)),
        Singularity(1 + x, _HALF, lambda root: _acos_one_minus_square(root) - sp.pi / 2),
    ],
    sp.acosh: lambda x: [Singularity(x - 1, _HALF, lambda root: 2 * sp.asinh(root / sp.sqrt(2)))],
    sp.asec: lambda x: _SINGULARITIES_BY_FUNCTION[sp.acos](1 / x),
    sp.acsc: lambda x: _SINGULARITIES_BY_FUNCTION[sp.asin](1 / x),
    sp.asech: lambda x: _SINGULARITIES_BY_FUNCTION[sp.acosh](1 / x),
}


class SingularityAnalysis:
    """The singularities that a change of the names in `parameters` can reach."""

    def __init__(self, parameters: frozenset[str]) -> None:
        self.parameters = parameters
        self.find_singularities = functools.cache(self._find_singularities_uncached)
        self._estimate_vanishing_order = functools.cache(self._estimate_vanishing_order_uncached)

    def build_nan_derivative_marker(self, singularity: Singularity, applies: sp.Expr = sp.S.One) -> sp.Expr:
        """A zero term, whose derivatives at `singularity` are NaN from the first that can be nonzero."""
        degree = self._estimate_vanishing_order(singularity.base)
        order = degree * singularity.power
        if not self.may_vanish_to_odd_order(
            singularity.base
        ):  # with a zero gradient, it is nonsmooth like a norm
            order = Select(
                apply_unevaluated(sp.Heaviside, degree - 2, 1),
                apply_unevaluated(sp.Max, order, 3 * _HALF),
                order,
            )
        return NanDerivativeMarker(
            singularity.base, Select(applies * IsZero(singularity.base), order, _CONSTANT_VANISHING_ORDER)
        )

    def may_vanish_to_odd_order(self, base: sp.Expr) -> bool:
        """Whether `base` may vanish to an odd order, like x**3, whose root is not a norm."""
        if base.is_Add or base.is_Mul or isinstance(base, IndexSum):
            return any(map(self.may_vanish_to_odd_order, base.args))
        if not base.is_Pow or not self._can_vanish(base) or self.is_norm(base.base):
            return False
        return not (base.exp.is_Number and (base.exp < 1 or float(base.exp) % 2 == 0))

    def is_norm(self, node: sp.Basic) -> bool:
        return any(singularity.is_norm for singularity in self.find_singularities(node))

    def add_nan_markers_at_removable_poles(self, call: sp.Basic) -> sp.Basic:
        """1/(1 + 1/x) and exp(log(x)) are finite at 0, but have an infinite intermediate value."""
        if call.func in _EXPONENTIAL_FUNCTIONS:
            singularities = list(
                self._iterate_log_singularities(
                    sp.Add(*call.args) if call.func is LogAddExp else call.args[0]
                )
            )
        elif call.func is sp.atan:
            singularities = list(self._iterate_negative_power_poles(call.args[0], sp.S.One))
        elif call.is_Pow and call.exp.could_extract_minus_sign():
            singularities = list(self._iterate_negative_power_poles(call.base, -call.exp))
        else:
            return call
        markers = [
            self.build_nan_derivative_marker(
                Singularity(base, apply_unevaluated(sp.Abs, power)), 1 - IsZero(power)
            )
            for base, power, _ in dict.fromkeys(singularities)
        ]
        if not markers:
            return call
        if call.func in _EXPONENTIAL_FUNCTIONS:  # inside, so that a sum of them can still be shifted
            return rebuild_node(call, (sp.Add(call.args[0], *markers), *call.args[1:]))
        return sp.Add(call, *markers)

    def guard_power_of_zero_data(self, power: sp.Basic) -> sp.Basic:
        """(t/k)**p where the datum t is 0. The derivative by the base is infinite before t cancels it."""
        if not (
            power.is_Pow and power.base.is_Mul and self._depends_on_parameters(power.base)
        ) or self.is_norm(power):
            return power
        base, exponent = power.args
        data_factor = sp.Mul(
            *(
                operand
                for operand in base.args
                if operand.has(sp.Indexed) and not self._depends_on_parameters(operand)
            )
        )
        if data_factor == 1 or exponent.is_Number and float(exponent) % 1 == 0:
            return power
        is_zero = IsZero(data_factor) * IsZero(base)
        at_zero, elsewhere = (
            rebuild_node(power, (operand, exponent)) for operand in (OpaqueQuotient(0, 1), base + is_zero)
        )
        return Select(is_zero, at_zero, elsewhere)

    def _find_singularities_uncached(self, node: sp.Basic) -> list[Singularity]:
        if node.is_Pow and not (node.exp.is_Number and (node.exp < 0 or float(node.exp) % 1 == 0)):
            singularities = [Singularity(node.base, _rationalize_exponent(node.exp))]
        else:
            singularities = (
                _SINGULARITIES_BY_FUNCTION[node.func](*node.args)
                if node.func in _SINGULARITIES_BY_FUNCTION
                else []
            )
        return [singularity for singularity in singularities if self._can_vanish(singularity.base)]

    def _depends_on_parameters(self, expr: sp.Basic) -> bool:
        return not self.parameters.isdisjoint(find_referenced_names(expr))

    def _can_vanish(self, expr: sp.Expr) -> bool:
        if expr.is_Mul:
            return any(map(self._can_vanish, expr.args))
        if expr.is_Pow:
            return not expr.exp.is_negative and self._can_vanish(expr.base)
        others = [term for term in sp.Add.make_args(expr) if not _has_positive_constant_weight(term)]
        if len(others) < len(sp.Add.make_args(expr)) and all(map(_is_sum_of_squares, others)):
            return False
        return expr.func not in _POSITIVE_FUNCTIONS and self._depends_on_parameters(expr)

    def _iterate_negative_power_poles(self, expr: sp.Expr, power: sp.Expr) -> Iterator[Singularity]:
        if expr.is_Pow and not expr.exp.could_extract_minus_sign():
            yield from self._iterate_negative_power_poles(expr.base, power * expr.exp)
        elif expr.is_Pow and self._can_vanish(expr.base):
            yield Singularity(expr.base, -power * expr.exp)
        elif expr.is_Add or expr.is_Mul:
            for node in expr.args:
                yield from self._iterate_negative_power_poles(node, power)

    def _iterate_log_singularities(self, expr: sp.Expr) -> Iterator[Singularity]:
        for _, weight, node in iterate_terms_with_function_factor(expr, sp.log, LogAbs, sp.Add):
            if node.is_Add:
                yield from (
                    Singularity(base, weight * power)
                    for base, power, _ in self._iterate_log_singularities(node)
                )
            elif not node.has(sp.exp) and self._can_vanish(node.args[0]):
                yield Singularity(node.args[0], weight)

    def _estimate_vanishing_order_uncached(self, expr: sp.Expr) -> sp.Expr:
        """An order p such that a step h in the parameters changes `expr` by O(h**p)."""
        if not self._depends_on_parameters(expr):
            return _CONSTANT_VANISHING_ORDER
        if expr.is_Symbol or expr.is_Indexed or isinstance(expr, sp.Piecewise):
            return sp.S.One
        if _compute_power_and_product_depth(expr) > _MAX_NESTING_DEPTH:
            return _UNKNOWN_VANISHING_ORDER
        if self.is_norm(expr):  # at 0, it takes the order of its square
            return Select(
                IsZero(expr), self._estimate_vanishing_order(self.find_singularities(expr)[0].base), 1
            )
        if isinstance(expr, Reduction):
            degree = self._estimate_vanishing_order(expr.body)
            return degree if degree.is_Number else -IndexMaxShift(-degree, *expr.loop)
        degrees = dict.fromkeys(
            map(self._estimate_vanishing_order, filter(self._depends_on_parameters, expr.args))
        )
        min_order = apply_unevaluated(sp.Min, *degrees) if len(degrees) > 1 else next(iter(degrees))
        if expr.is_Mul:
            factors = [factor for factor in expr.args if not factor.is_number]
            zeros = sp.Add(*(IsZero(factor) * self._estimate_vanishing_order(factor) for factor in factors))
            return Select(IsZero(zeros), min_order, zeros) if factors[1:] else min_order
        if expr.is_Pow and not expr.exp.is_negative and not expr.base.is_number:
            return Select(
                IsZero(expr.base),
                apply_unevaluated(sp.Abs, expr.exp) * self._estimate_vanishing_order(expr.base),
                min_order,
            )
        return min_order


def exceeds_root_and_log_nesting_limit(expr: sp.Basic) -> bool:
    return _compute_root_and_log_nesting_depth(expr) > _MAX_SINGULARITY_DEPTH


@functools.lru_cache(maxsize=2**16)
def _compute_root_and_log_nesting_depth(expr: sp.Basic) -> int:
    is_singular = (
        expr.is_Pow
        and not (expr.exp.is_Integer and expr.exp > 0)
        or expr.func in (*_SINGULARITIES_BY_FUNCTION, sp.log)
    )
    return bool(is_singular and not expr.is_number) + max(
        map(_compute_root_and_log_nesting_depth, expr.args), default=0
    )


@functools.lru_cache(maxsize=2**16)
def _compute_power_and_product_depth(expr: sp.Basic) -> int:
    """The nesting depth of powers, norms and non-constant products."""
    is_product = expr.is_Mul and sum(not factor.is_number for factor in expr.args) > 1
    is_nesting_node = bool(expr.is_Pow or is_product or expr.func in _SINGULARITIES_BY_FUNCTION)
    return is_nesting_node + max(map(_compute_power_and_product_depth, expr.args), default=0)


def _rationalize_exponent(power: sp.Expr) -> sp.Expr:
    """Convert 0.5 to 1/2, and 0.3333333333333333 to 1/3."""
    if power.is_Float and float(fraction := sp.Rational(power).limit_denominator(4)) == float(power):
        return fraction
    return power


def _has_positive_constant_weight(term: sp.Expr) -> bool:
    return is_positive_constant(split_weight_and_exp_argument(term)[0])


def _is_sum_of_squares(expr: sp.Expr) -> bool:
    if expr.is_Add:
        return all(map(_is_sum_of_squares, expr.args))
    return all(
        _is_sum_of_squares(factor.body)
        if isinstance(factor, IndexSum)
        else try_extract_root_of_square(factor) is not None
        for factor in sp.Mul.make_args(expr)
    )
