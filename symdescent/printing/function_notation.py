"""Prints undefined functions and their derivatives at a point, and series in their own order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import sympy as sp

from symdescent.ir.primitives import PRIMITIVES
from symdescent.ir.undefined_functions import SUBSCRIPT_DIGITS

_SUPERSCRIPT_TRANSLATION = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_PRIMES = "′″‴"
_POSITION_NOTE = "A subscript on the partial derivative sign is the position of the argument that varies."


def list_function_notation_notes(formulas: Iterable[sp.Basic]) -> list[str]:
    has_positions = any(
        len(derivative.expr.args) > 1 and not _has_named_variables(derivative)
        for formula in formulas
        for derivative in formula.atoms(sp.Derivative)
    )
    return [_POSITION_NOTE] if has_positions else []


def _has_named_variables(derivative: sp.Derivative) -> bool:
    """In f(0, b), b is a value and not the name of an argument."""
    return not any(argument.is_Dummy or argument.is_number for argument in derivative.expr.args)


class FunctionNotationMixin:
    """f′(u) for one argument. For several, ∂h/∂θ(θ, x) by a named one, and ∂₁h(u, x) by its position."""

    minus_sign: ClassVar[str]
    has_stacked_fractions: ClassVar[bool]  # true for LaTeX
    _print: Callable[[sp.Basic], str]
    _print_Function: Callable[[sp.Basic], str]
    add_parentheses: Callable[..., str]
    format_as_factor: Callable[..., str]

    def _print_AppliedUndef(self, call: sp.Expr) -> str:
        if call.func in PRIMITIVES:
            return self._print_Function(call)
        return self._format_function_name(call) + self._format_arguments(call.args)

    def _print_Derivative(self, derivative: sp.Derivative) -> str:
        return self._format_derivative_at_point(derivative, {})

    def _print_Subs(self, expr: sp.Subs) -> str:
        return self._format_derivative_at_point(expr.expr, dict(zip(expr.variables, expr.point, strict=True)))

    def _print_SeriesSum(self, series: sp.Add) -> str:
        texts = [
            self.add_parentheses(self._print(term)) if term.is_Add else self._print(term)
            for term in series.args
        ]
        return texts[0] + "".join(
            f" {self.minus_sign} {text[1:]}" if text.startswith(self.minus_sign) else f" + {text}"
            for text in texts[1:]
        )

    def _print_TaylorTerm(self, term: sp.Expr) -> str:
        derivative, multi_index, monomial = term.args
        text = self._print(derivative)
        if denominator := " ".join(f"{count}!" for count in multi_index if count > 1):
            if self.has_stacked_fractions:
                text = rf"\frac{{1}}{{{denominator}}} {text}"
            else:
                text = f"(1/({denominator})) {text}" if " " in denominator else f"(1/{denominator}) {text}"
        if monomial == 1:
            return text
        factors = self._print(monomial) if monomial.is_Mul else self.format_as_factor(monomial, True)
        return rf"{text} \, {factors}" if self.has_stacked_fractions else f"{text} {factors}"

    def _format_derivative_at_point(self, derivative: sp.Derivative, point: Mapping[sp.Expr, sp.Expr]) -> str:
        call, order = derivative.expr, derivative.derivative_count
        name, is_latex = self._format_function_name(call), self.has_stacked_fractions
        partial = r"\partial" if is_latex else "∂"
        if len(call.args) == 1:
            head = self._add_primes(name, order)
        elif not _has_named_variables(derivative):
            counts = sorted(
                (call.args.index(variable), count) for variable, count in derivative.variable_count
            )
            operators = (
                self._add_power(partial + self._format_subscript(index + 1), count) for index, count in counts
            )
            head = "".join(operators) + name
        else:
            space = " " if is_latex else ""
            top = self._add_power(partial, order) + space + name
            bottom = space.join(
                partial + space + self._add_power(self._print(variable), count)
                for variable, count in derivative.variable_count
            )
            head = rf"\frac{{{top}}}{{{bottom}}}" if is_latex else f"{top}/{bottom}"
        return head + self._format_arguments([point.get(argument, argument) for argument in call.args])

    def _format_function_name(self, call: sp.Expr) -> str:
        if call.func.__name__ in ("ell", "ℓ"):
            return r"\ell" if self.has_stacked_fractions else "ℓ"
        return self._print(sp.Symbol(call.func.__name__))

    def _format_arguments(self, arguments: Sequence[sp.Expr]) -> str:
        text = ", ".join(map(self._print, arguments))
        return self.add_parentheses(text) if r"\sum" in text or r"\frac" in text else f"({text})"

    def _add_primes(self, name: str, order: int) -> str:
        if self.has_stacked_fractions:
            return name + ("'" * order if order <= len(_PRIMES) else f"^{{({order})}}")
        if order <= len(_PRIMES):
            return name + _PRIMES[order - 1]
        return f"{name}⁽{str(order).translate(_SUPERSCRIPT_TRANSLATION)}⁾"

    def _add_power(self, base: str, power: int) -> str:
        if power == 1:
            return base
        if self.has_stacked_fractions:
            return f"{base}^{{{power}}}"
        return base + str(power).translate(_SUPERSCRIPT_TRANSLATION)

    def _format_subscript(self, number: int) -> str:
        return f"_{{{number}}}" if self.has_stacked_fractions else str(number).translate(SUBSCRIPT_DIGITS)
