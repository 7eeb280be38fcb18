"""Prints a scalar expression as kernel source that is valid for scalars and for vectors."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence

import sympy as sp
from sympy.functions.elementary.piecewise import ExprCondPair
from sympy.printing.printer import Printer

from symdescent.backends.cpu.implementations import IMPLEMENTATIONS
from symdescent.ir.primitives import (
    PRIMITIVES,
    Decomposition,
    build_decomposition,
    get_primitive,
    is_evaluable_constant,
)

_PRINTER_NAMES = """
    call_user_function cube inf integer_power nan power sech_squared select_branch sqrt square where
    zero_safe_product
"""
RESERVED_NAMES = frozenset(_PRINTER_NAMES.split()).union(
    *(re.findall(r"(\w+)\(", template) for template in IMPLEMENTATIONS.values())
)

_MAX_CHAIN_LENGTH = 16  # a longer chain of operands becomes a tree, since Python's compiler recurses on it
_MAX_INLINE_LENGTH = 100  # characters; a longer subexpression is bound to a variable
_MAX_EXPANDED_EXPONENT = 31  # the limit of `integer_power`
_MAX_EXACT_INTEGER = 2**53
_CONSTANT_DIGIT_COUNT = 30  # enough to round correctly to float64
_NEGATED_COMPARISONS = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


def format_expression(
    expr: sp.Expr,
    format_reference: Callable[[sp.Expr], str],
    may_be_infinite: Callable[[sp.Expr], bool] | None = None,
    bind_subexpression: Callable[[str], str] = str,
) -> str:
    """Source for an expression without reductions. `format_reference` prints each symbol and array entry.

    Pass `may_be_infinite` for a derivative. A zero then cancels the factors for which it is true, and a
    quotient becomes a product with a reciprocal, which LLVM can share and hoist out of loops.
    `bind_subexpression` may assign long source to a variable and return its name.
    """
    printer = KernelPrinter(format_reference, may_be_infinite, bind_subexpression)
    return printer._print(sp.sympify(expr, strict=True))


class KernelPrinter(Printer):
    printmethod = "_kernel_source"

    def __init__(
        self,
        format_reference: Callable[[sp.Expr], str],
        may_be_infinite: Callable[[sp.Expr], bool] | None,
        bind_subexpression: Callable[[str], str],
    ) -> None:
        super().__init__()
        self.format_reference = format_reference
        self.may_be_infinite = may_be_infinite
        self.bind_subexpression = bind_subexpression
        self._source_by_expr: dict[sp.Expr, str] = {}

    def _print(self, expr: sp.Expr, **options: object) -> str:
        if expr not in self._source_by_expr:
            source = self._format_uncached(expr)
            if len(source) > _MAX_INLINE_LENGTH:
                source = self.bind_subexpression(source)
            self._source_by_expr[expr] = source
        return self._source_by_expr[expr]

    def _format_uncached(self, expr: sp.Expr) -> str:
        if expr.is_Symbol or expr.is_Indexed:
            return self.format_reference(expr)
        if is_evaluable_constant(expr):
            return _format_float_literal(expr)
        if expr.func in PRIMITIVES:  # before SymPy's dispatch by class name, which a user's name could match
            return self.emptyPrinter(expr)
        return super()._print(expr)

    def emptyPrinter(self, call: sp.Expr) -> str:
        primitive, template = get_primitive(call), IMPLEMENTATIONS.get(call.func)
        if template is None or primitive.needs_binary_decomposition(len(call.args)):
            return self._format_decomposition(build_decomposition(primitive, len(call.args)), call.args)
        return template.format(
            *(
                self._format_argument(argument)
                if re.search(rf"(\w\(|, )\{{{index}\}}[,)]", template)
                else self._format_parenthesized_operand(argument)
                for index, argument in enumerate(call.args)
            )
        )

    def _format_decomposition(self, decomposition: Decomposition, arguments: Sequence[sp.Expr]) -> str:
        bindings = dict(zip(decomposition.parameters, arguments, strict=True))
        return _DecompositionPrinter(self, bindings)._format_parenthesized_operand(decomposition.body)

    def _format_argument(self, expr: sp.Expr) -> str:
        """Source for an argument of a call, which needs no parentheses."""
        return self._print(expr)

    def _format_parenthesized_operand(self, expr: sp.Expr) -> str:
        source = self._print(expr)
        is_compound = expr.is_Add or expr.is_Mul or source.startswith("1.0 / ")
        return f"({source})" if is_compound and not is_evaluable_constant(expr) else source

    def _print_Add(self, expr: sp.Add) -> str:
        constant = sp.Add(*filter(is_evaluable_constant, expr.args))
        terms = [self._print(term) for term in expr.args if not is_evaluable_constant(term)]
        if constant != 0:
            terms.append(_format_float_literal(constant))
        # Negative terms go last, where they need a subtraction but no negation.
        return _join_operands("+", sorted(terms, key=lambda term: term[0] == "-"))

    def _print_Mul(self, expr: sp.Mul) -> str:
        constant = sp.Mul(*filter(is_evaluable_constant, expr.args))
        factors = [factor for factor in expr.args if not is_evaluable_constant(factor)]
        if self.may_be_infinite is None:
            return self._format_quotient(constant, factors)
        finite: list[str] = []
        possibly_infinite: list[str] = []
        for factor in sorted(factors, key=lambda factor: factor.is_Pow):
            group = possibly_infinite if self.may_be_infinite(factor) else finite
            group += (
                self._format_power_as_repeated_factors(factor)
                if len(factors) > 1
                else [self._format_factor(factor)]
            )
        if not possibly_infinite or len(finite) + len(possibly_infinite) == 1:
            return _format_scaled_product(constant, finite + possibly_infinite)
        operands = [_join_operands("*", finite), *possibly_infinite] if finite else possibly_infinite
        return _format_scaled_product(constant, [_format_zero_safe_product(operands)])

    def _format_power_as_repeated_factors(self, factor: sp.Expr) -> list[str]:
        """The y**2 of x * y**2 as y, y: the product then overflows only if its result does."""
        if factor.is_Pow and factor.exp in (2, -2, -3):
            base = factor.base
            if factor.exp < 0 or base.is_Symbol or base.is_Indexed:
                source = self._format_factor(sp.Pow(base, sp.sign(factor.exp), evaluate=False))
                return [source] * abs(int(factor.exp))
        return [self._format_factor(factor)]

    def _format_factor(self, factor: sp.Expr) -> str:
        if _has_small_negative_exponent(factor):
            return f"(1.0 / {self._format_power(factor.base, -factor.exp)})"
        return self._format_parenthesized_operand(factor)

    def _format_quotient(self, constant: sp.Expr, factors: list[sp.Expr]) -> str:
        multipliers = [
            self._format_parenthesized_operand(factor)
            for factor in factors
            if not _has_small_negative_exponent(factor)
        ]
        divisors = [
            self._format_power(power.base, -power.exp)
            for power in filter(_has_small_negative_exponent, factors)
        ]
        if _is_inexact_unit_fraction(constant):
            divisors.insert(0, repr(float(constant.q)))  # 49 / 49 is 1, but 49 * (1 / 49) is not
            constant *= constant.q
        numerator = (
            _format_scaled_product(constant, multipliers) if multipliers else _format_float_literal(constant)
        )
        if not divisors:
            return numerator
        denominator = f"({_join_operands('*', divisors)})" if len(divisors) > 1 else divisors[0]
        return f"{numerator} / {denominator}"

    def _print_Pow(self, expr: sp.Pow) -> str:
        if _has_small_negative_exponent(expr):
            return f"1.0 / {self._format_power(expr.base, -expr.exp)}"
        return self._format_power(*expr.args)

    def _format_power(self, base: sp.Expr, exponent: sp.Expr) -> str:
        if not _is_small_multiple_of_half(exponent):
            return f"power({self._format_argument(base)}, {self._format_argument(exponent)})"
        twice_exponent = int(2 * exponent)
        if twice_exponent == 2:
            return self._format_parenthesized_operand(base)
        if twice_exponent == 4 and base.func is sp.sech:
            return f"sech_squared({self._format_argument(base.args[0])})"
        source, count = self._format_argument(base), twice_exponent // 2
        if twice_exponent % 2:
            source, count = f"sqrt({source})", twice_exponent
        small_powers = {1: source, 2: f"square({source})", 3: f"cube({source})"}
        return small_powers.get(count, f"integer_power({source}, {count})")

    def _print_Piecewise(self, expr: sp.Piecewise) -> str:
        return self._format_piecewise_branches(expr.args)

    def _format_piecewise_branches(self, branches: Sequence[ExprCondPair]) -> str:
        """A comparison with NaN is neither true nor false, and the result is then NaN."""
        if not branches:
            return "nan"
        if len(branches) > _MAX_CHAIN_LENGTH:
            head, tail = branches[: len(branches) // 2], branches[len(branches) // 2 :]
            skips_head = _join_operands("&", [self._format_condition(branch.cond, False) for branch in head])
            tail_source, head_source = map(self._format_piecewise_branches, (tail, head))
            return f"where({skips_head}, {tail_source}, {head_source})"
        value, condition = branches[0].args
        if condition is sp.true:
            return self._format_parenthesized_operand(value)
        is_true, is_false = self._format_condition(condition, True), self._format_condition(condition, False)
        if_true, if_false = self._format_argument(value), self._format_piecewise_branches(branches[1:])
        return f"select_branch({is_true}, {if_true}, {is_false}, {if_false})"

    def _format_condition(self, condition: sp.Basic, expected: bool) -> str:
        """Source that tests whether `condition` has the truth value `expected`."""
        if isinstance(condition, sp.logic.boolalg.BooleanAtom):
            return str(bool(condition) == expected)
        if condition.is_Symbol:
            return self._format_condition(sp.Ne(condition, 0, evaluate=False), expected)
        if isinstance(condition, sp.Not):
            return self._format_condition(condition.args[0], not expected)
        if isinstance(condition, sp.And | sp.Or):
            operator = "&" if isinstance(condition, sp.And) == expected else "|"
            operands = [self._format_condition(operand, expected) for operand in condition.args]
            return f"({_join_operands(operator, operands)})"
        if not condition.is_Relational:
            return self._format_condition(condition.to_nnf(simplify=False), expected)
        left, right = map(self._format_argument, condition.args)
        operator = condition.rel_op if expected else _NEGATED_COMPARISONS[condition.rel_op]
        if operator == "!=":  # which would be true for NaN
            return f"(({left} < {right}) | ({left} > {right}))"
        return f"({left} {operator} {right})"


class _DecompositionPrinter(KernelPrinter):
    """Prints the body of a decomposition. Each parameter is the source of an argument, as one operand."""

    def __init__(self, caller: KernelPrinter, bindings: Mapping[sp.Symbol, sp.Expr]) -> None:
        super().__init__(
            lambda parameter: caller._format_parenthesized_operand(bindings[parameter]),
            None,
            caller.bind_subexpression,
        )
        self._caller, self._bindings = caller, bindings

    def _format_argument(self, expr: sp.Expr) -> str:
        return self._caller._format_argument(self._bindings[expr]) if expr.is_Symbol else self._print(expr)


def _format_float_literal(constant: sp.Expr) -> str:
    value = constant if constant.is_Number else constant.evalf(_CONSTANT_DIGIT_COUNT)
    return repr(float(value) if value.is_Number else math.nan)


def _join_operands(operator: str, operands: Sequence[str]) -> str:
    if len(operands) > _MAX_CHAIN_LENGTH:
        chains = itertools.batched(operands, _MAX_CHAIN_LENGTH, strict=False)
        return _join_operands(operator, [f"({_join_operands(operator, chain)})" for chain in chains])
    tail = (
        f"- {operand[1:]}" if operator == "+" and operand[0] == "-" else f"{operator} {operand}"
        for operand in operands[1:]
    )
    return " ".join([operands[0], *tail])


def _format_zero_safe_product(operands: Sequence[str]) -> str:
    if len(operands) > _MAX_CHAIN_LENGTH:
        middle = (len(operands) + 1) // 2
        operands = [_format_zero_safe_product(half) for half in (operands[:middle], operands[middle:])]
    return f"zero_safe_product({', '.join(operands)})"


def _format_scaled_product(constant: sp.Expr, factors: list[str]) -> str:
    literal = _format_float_literal(constant)
    if literal in ("1.0", "-1.0"):
        return literal.removesuffix("1.0") + _join_operands("*", factors)
    return _join_operands("*", [literal, *factors])


def _is_small_multiple_of_half(exponent: sp.Expr) -> bool:
    if not (exponent.is_Rational or exponent.is_Float):
        return False
    return abs(float(exponent)) <= _MAX_EXPANDED_EXPONENT and float(2 * exponent).is_integer()


def _has_small_negative_exponent(factor: sp.Expr) -> bool:
    return bool(factor.is_Pow and _is_small_multiple_of_half(factor.exp) and factor.exp < 0)


def _is_inexact_unit_fraction(constant: sp.Expr) -> bool:
    """Whether `constant` is ±1/q, where float64 represents q exactly but not 1/q."""
    is_unit_fraction = constant.is_Rational and abs(constant.p) == 1
    return is_unit_fraction and constant.q.bit_count() > 1 and constant.q < _MAX_EXACT_INTEGER
