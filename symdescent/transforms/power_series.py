"""Taylor-mode differentiation: arithmetic on truncated multivariate power series.

Repeated differentiation of a whole expression causes expression swell. Here only single functions are
differentiated and their series composed (Griewank and Walther, "Evaluating Derivatives", chapter 13).
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsIndex

import sympy as sp
from sympy.core.relational import Relational

from symdescent.errors import Error
from symdescent.ir.construction import build_piecewise, rebuild_node
from symdescent.ir.index_form import IndexProduct, IndexSum, build_sum
from symdescent.ir.primitives import PRIMITIVES, is_evaluable_constant
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.ir.traversal import rewrite_bottom_up

MAX_TAYLOR_ORDER = 50
MAX_TERM_PRODUCT_COUNT = 200_000  # of two terms: a few seconds of SymPy

_SYMBOLIC_PRODUCT_WEIGHT = 10  # the cost of a symbolic product, relative to one of two numbers
_MAX_EXACT_GAMMA_ARGUMENT = 1000  # gamma(10**9) has billions of digits
_GAMMA_FUNCTIONS = (sp.gamma, sp.loggamma, sp.polygamma, sp.factorial, sp.beta, sp.binomial)

Monomial = tuple[int, ...]  # the indices of its variables, sorted, with multiplicity
Series = dict[Monomial, sp.Expr]


class NotSmoothError(Exception):
    """Its arguments are the subexpression that has no series, and the reason."""


def check_taylor_order(order: object) -> int:
    if (
        isinstance(order, bool)
        or not isinstance(order, SupportsIndex)
        or not 0 <= int(order) <= MAX_TAYLOR_ORDER
    ):
        raise Error(
            f"The order of a Taylor polynomial is an integer from 0 to {MAX_TAYLOR_ORDER}, not {order!r}."
        )
    return int(order)


class SeriesExpander:
    """Expands to total degree `order`. `get_leaf_series` expands a scalar or an entry: None if constant."""

    def __init__(self, order: int, get_leaf_series: Callable[[sp.Expr], Series | None]) -> None:
        self.order = order
        self.get_leaf_series = get_leaf_series
        self.product_count = 0
        self.expand_expression = functools.cache(self._expand_expression_uncached)
        self._depends_on_expansion_variable = functools.cache(self._depends_on_expansion_variable_uncached)

    def _depends_on_expansion_variable_uncached(self, expr: sp.Basic) -> bool:
        if expr.is_Symbol or expr.is_Indexed:
            return self.get_leaf_series(expr) is not None
        return any(map(self._depends_on_expansion_variable, expr.args))

    def _expand_expression_uncached(self, expr: sp.Expr) -> Series:
        if not self._depends_on_expansion_variable(expr):
            return {(): expr}
        if expr.is_Symbol or expr.is_Indexed:
            return {
                monomial: value
                for monomial, value in (self.get_leaf_series(expr) or {}).items()
                if len(monomial) <= self.order
            }
        if expr.is_Add:
            return _add_series(map(self.expand_expression, expr.args))
        if expr.is_Mul:
            return functools.reduce(self._multiply_series, map(self.expand_expression, expr.args))
        if isinstance(expr, IndexSum):
            return {
                monomial: build_sum(sp.factor_terms(value), expr.loop)
                for monomial, value in self.expand_expression(expr.body).items()
            }
        if isinstance(expr, IndexProduct):
            raise NotSmoothError(expr, "is a product over an index, which has no expansion here")
        return (
            self._expand_piecewise(expr)
            if isinstance(expr, sp.Piecewise)
            else self._expand_function_call(expr)
        )

    def _evaluate_at_center(self, expr: sp.Basic) -> sp.Basic:
        """The value at the center of the expansion, whether or not `expr` is smooth there."""
        return rewrite_bottom_up(
            expr,
            lambda node: _evaluate_constant_call(
                (self.get_leaf_series(node) or {(): node}).get((), sp.S.Zero)
                if node.is_Symbol or node.is_Indexed
                else node
            ),
        )

    def _multiply_series(self, left: Series, right: Series) -> Series:
        terms: dict[Monomial, list[sp.Expr]] = defaultdict(list)
        by_degree = sorted(right.items(), key=lambda item: len(item[0]))
        for monomial, a in left.items():
            for other, b in by_degree:
                if len(monomial) + len(other) > self.order:
                    break
                terms[tuple(sorted(monomial + other))] += self._multiply_coefficients(a, b)
        return _sum_coefficients_dropping_zeros(terms)

    def _multiply_coefficients(self, a: sp.Expr, b: sp.Expr) -> list[sp.Expr]:
        """Coefficients stay factored up to order 2, for readability. Higher orders expand to limit swell."""
        summands = [
            (coefficient,) if self.order <= 2 else sp.Add.make_args(coefficient) for coefficient in (a, b)
        ]
        self.product_count += (
            len(summands[0])
            * len(summands[1])
            * (1 if a.is_Number and b.is_Number else _SYMBOLIC_PRODUCT_WEIGHT)
        )
        if self.product_count > MAX_TERM_PRODUCT_COUNT:
            raise Error(
                f"The Taylor polynomial of order {self.order} has too many terms to compute. "
                "Lower the order, or expand in fewer variables, about decimal numbers."
            )
        return [p * q for p, q in itertools.product(*summands)]

    def _expand_piecewise(self, piecewise: sp.Piecewise) -> Series:
        reachable_branches = []
        for formula, condition in piecewise.args:
            for relation in condition.atoms(Relational):
                if self._depends_on_expansion_variable(relation) and _is_zero(
                    self._evaluate_at_center(relation.lhs - relation.rhs)
                ):
                    raise NotSmoothError(relation, "changes there from one branch to another")
            condition = rewrite_bottom_up(condition, self._evaluate_condition_at_center)
            if condition is not sp.false:
                reachable_branches.append((self.expand_expression(formula), condition))
            if condition is sp.true:
                break
        if not reachable_branches:
            raise NotSmoothError(piecewise, "has no branch there")
        monomials = dict.fromkeys(monomial for series, _ in reachable_branches for monomial in series)
        if reachable_branches[0][1] is sp.true:
            return reachable_branches[0][0]
        return {
            monomial: build_piecewise(
                *((series.get(monomial, 0), relation) for series, relation in reachable_branches)
            )
            for monomial in monomials
        }

    def _evaluate_condition_at_center(self, node: sp.Basic) -> sp.Basic:
        if isinstance(node, Relational):
            sides = list(map(self._evaluate_at_center, node.args))
            if any(
                is_evaluable_constant(argument) and not _is_finite_real_constant(argument)
                for argument in sides
            ):
                raise NotSmoothError(node, "has no real value there")
            return node.func(*sides, evaluate=all(map(is_evaluable_constant, sides)))
        return node.func(*node.args) if isinstance(node, sp.And | sp.Or | sp.Not) else node

    def _expand_function_call(self, call: sp.Expr) -> Series:
        """f(u + h) is the sum of f's derivatives at u, times the powers of h, over their factorials."""
        variable_indices = tuple(
            index for index, argument in enumerate(call.args) if self._depends_on_expansion_variable(argument)
        )
        argument_series = list(map(self.expand_expression, call.args))
        values = [series.get((), sp.S.Zero) for series in argument_series]
        if _is_at_nonsmooth_point(call, values):
            raise NotSmoothError(
                call, "is not differentiable there" if call.func in PRIMITIVES else "is not smooth there"
            )
        increments = {
            index: {monomial: value for monomial, value in argument_series[index].items() if monomial}
            for index in variable_indices
        }
        placeholders = tuple(
            _make_argument_placeholder(index) if index in variable_indices else argument
            for index, argument in enumerate(call.args)
        )
        generic_call = rebuild_node(call, placeholders)
        center = {_make_argument_placeholder(index): values[index] for index in variable_indices}
        powers: dict[Monomial, Series] = {(): {(): sp.S.One}}
        parts, pending = [], list(powers)
        while pending:
            multi_index = pending.pop()
            derivative = _compute_mixed_partial(generic_call, multi_index)
            if derivative == 0:
                continue
            if multi_index:
                powers[multi_index] = self._multiply_series(
                    powers[multi_index[:-1]], increments[multi_index[-1]]
                )
            value = _substitute_and_evaluate(derivative, center)
            if (
                value.has(sp.nan, sp.zoo)
                or is_evaluable_constant(value)
                and not _is_finite_real_constant(value)
            ):
                raise NotSmoothError(
                    call, "has no finite derivative there" if multi_index else "has no real value there"
                )
            factorials = math.prod(math.factorial(multi_index.count(index)) for index in variable_indices)
            parts.append(self._multiply_series({(): value / factorials}, powers[multi_index]))
            if len(multi_index) < self.order and powers[multi_index]:
                pending += [
                    (*multi_index, index)
                    for index in variable_indices
                    if index >= max(multi_index, default=0)
                ]
        return _add_series(parts)


@functools.cache
def _make_argument_placeholder(index: int) -> sp.Symbol:
    return sp.Dummy(f"u{index}", real=True)


@functools.lru_cache(maxsize=4096)
def _compute_mixed_partial(generic_call: sp.Expr, multi_index: Monomial) -> sp.Expr:
    if not multi_index:
        return generic_call
    derivative = differentiate_expression(
        _compute_mixed_partial(generic_call, multi_index[:-1]), _make_argument_placeholder(multi_index[-1])
    )
    if len(multi_index) <= 2:
        return derivative
    return sp.Add(
        *(product for term in sp.Add.make_args(derivative) for product in _distribute_product(term))
    )


def _distribute_product(term: sp.Expr) -> Iterable[sp.Expr]:
    return itertools.starmap(sp.Mul, itertools.product(*map(sp.Add.make_args, sp.Mul.make_args(term))))


def _substitute_and_evaluate(formula: sp.Basic, values: dict[sp.Symbol, sp.Expr]) -> sp.Basic:
    if formula in values or not formula.has(*values):
        return values.get(formula, formula)
    arguments = [_substitute_and_evaluate(argument, values) for argument in formula.args]
    is_call = formula.func in PRIMITIVES and all(map(is_evaluable_constant, arguments))
    return (
        _evaluate_constant_call(formula.func(*arguments, evaluate=False))
        if is_call
        else rebuild_node(formula, arguments)
    )


def _evaluate_constant_call(node: sp.Basic) -> sp.Basic:
    """Evaluate a function of constants, such as sin(pi)."""
    if node.func in PRIMITIVES and all(map(is_evaluable_constant, node.args)):
        if not all(map(_is_finite_real_constant, node.args)) or node.func is sp.Mod and node.args[1].is_zero:
            return sp.nan
        is_large = any(abs(argument) > _MAX_EXACT_GAMMA_ARGUMENT for argument in node.args)
        return node.func(
            *(
                argument.evalf(30) if is_large and node.func in _GAMMA_FUNCTIONS else argument
                for argument in node.args
            )
        )
    return node


def _add_series(parts: Iterable[Series]) -> Series:
    terms = defaultdict(list)
    for series in parts:
        for monomial, value in series.items():
            terms[monomial].append(value)
    return _sum_coefficients_dropping_zeros(terms)


def _sum_coefficients_dropping_zeros(terms: dict[Monomial, list[sp.Expr]]) -> Series:
    sums = ((monomial, sp.Add(*values)) for monomial, values in terms.items())
    return {monomial: value for monomial, value in sums if not (value.is_Number and value.is_zero)}


def _is_finite_real_constant(constant: sp.Expr) -> bool:
    value = constant.evalf(20)
    return bool(value.is_Number and value.is_finite)


def _is_zero(expr: sp.Expr) -> bool:
    return bool(
        expr.is_zero
        or is_evaluable_constant(expr)
        and _is_finite_real_constant(expr)
        and expr.evalf(50, chop=True).is_zero
    )


def _is_at_nonsmooth_point(call: sp.Expr, values: Sequence[sp.Expr]) -> bool:
    if call.is_Pow:
        power = call.exp
        is_integer = power.is_integer or power.is_Float and float(power).is_integer()
        return _is_zero(values[0]) and call.base != 0 and not (is_integer and power >= 0)
    if call.func in (sp.Max, sp.Min):
        if all(map(is_evaluable_constant, values)):
            return sum(_is_zero(value - call.func(*values)) for value in values) > 1
        return any(_is_zero(a - b) for a, b in itertools.combinations(values, 2))
    if call.func in (sp.floor, sp.ceiling, sp.frac, sp.Mod):
        quotient = values[0] / values[1] if call.func is sp.Mod else values[0]
        return is_evaluable_constant(quotient) and _is_zero(quotient - sp.floor(quotient))
    if call.func is sp.atan2:
        return _is_zero(values[0]) and bool(values[1].is_nonpositive)
    if call.func is sp.Heaviside:
        return _is_zero(values[0])
    return call.func in PRIMITIVES and PRIMITIVES[call.func].is_nonsmooth and all(map(_is_zero, values))
