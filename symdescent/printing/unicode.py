"""Mathematics on one line of a terminal."""

import itertools
import re
import string
import unicodedata
from collections.abc import Sequence

import sympy as sp
from sympy.printing.str import StrPrinter

from symdescent.ir.special_functions import SpecialFunction
from symdescent.printing.layout import (
    DEFAULT_CONTEXT,
    BreakPoint,
    LayoutMixin,
    PrintContext,
    break_into_lines,
    move_lone_symbol_to_right_side,
    split_letter_and_subscript,
)

_SUBSCRIPT_CHARACTERS = dict(
    zip("0123456789+−aehijklmnoprstuvx", "₀₁₂₃₄₅₆₇₈₉₊₋ₐₑₕᵢⱼₖₗₘₙₒₚᵣₛₜᵤᵥₓ", strict=True)
)
_SUPERSCRIPT_TRANSLATION = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")
_SUBSCRIPT_LIST_PATTERN = re.compile(r"(?<=\w)\[[^\[\]]*\]")
_RELATION_SIGNS = {"==": "=", "!=": "≠", "<=": "≤", ">=": "≥"}
# Relative to a line break before +, − or = outside all brackets.
_LIST_BREAK_PENALTY, _BRACKET_BREAK_PENALTY, _FACTOR_BREAK_PENALTY, _WORD_BREAK_PENALTY = -2, 1.5, 2, 1000


def format_unicode(expr: sp.Basic, context: PrintContext = DEFAULT_CONTEXT) -> str:
    """An expression or equation.

    >>> theta, x = sp.symbols("theta1 x")
    >>> format_unicode(sp.Eq(x, (1 - theta) ** 2 / 2))
    'x = (1 − θ₁)²/2'
    """
    printer = _UnicodePrinter()
    printer.context = context
    return printer.doprint(expr)


def format_unicode_name(name: str) -> str:
    """A symbol's name. One that would read as a formula is quoted.

    >>> [format_unicode_name(name) for name in ("theta10", "learning_rate", "Time (s)")]
    ['θ₁₀', 'learning_rate', '`Time (s)`']
    """
    if parts := split_letter_and_subscript(name):
        return parts[0] + (_convert_to_subscript(parts[1]) or (parts[1] and f"_{parts[1]}"))
    return name if name.isidentifier() else f"`{repr(name)[1:-1] if not name.isprintable() else name}`"


def measure_display_width(text: str) -> int:
    """The width of `text` in terminal columns."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def wrap_formula(formula: str, width: int = 100) -> list[str]:
    """Break `formula` into lines, preferably before an operator and outside brackets.

    >>> wrap_formula("a (b + c) + d (e + f)", 15)
    ['a (b + c)', '+ d (e + f)']
    """
    depths = itertools.accumulate((c in "([{") - (c in ")]}") for c in formula)
    widths = [0, *itertools.accumulate(map(measure_display_width, formula))]
    subscript_positions = {
        position for match in _SUBSCRIPT_LIST_PATTERN.finditer(formula) for position in range(*match.span())
    }
    break_points = []
    for position, depth in enumerate(depths):
        if formula[position] != " " or position in subscript_positions:
            penalty = _WORD_BREAK_PENALTY
        elif formula[position - 1] in ",;":
            penalty = _LIST_BREAK_PENALTY
        else:
            penalty = (
                0 if formula[position + 1 : position + 3] in ("+ ", "− ", "= ") else _FACTOR_BREAK_PENALTY
            )
        break_points.append(BreakPoint(position, _BRACKET_BREAK_PENALTY * depth + penalty, widths[position]))
    return break_into_lines(formula, width, [*break_points, BreakPoint(len(formula), 0, widths[-1])])


def _convert_to_subscript(text: str) -> str:
    return (
        "".join(map(_SUBSCRIPT_CHARACTERS.__getitem__, text))
        if set(text) <= _SUBSCRIPT_CHARACTERS.keys()
        else ""
    )


class _UnicodePrinter(LayoutMixin, StrPrinter):
    printmethod = "_unicode"
    minus_sign, hadamard_sign = "−", "⊙"

    def add_parentheses(self, text: str) -> str:
        return f"({text})"

    def format_fraction(self, numerator: list[str], denominator: list[str], is_followed: bool) -> str:
        needs_parentheses = denominator[1:] or re.match(r"[Σ∏]|\w+ᵀ", denominator[0])
        top = (
            self.add_parentheses(self.join_factors(numerator))
            if numerator[-1][0] in "Σ∏"
            else self.join_factors(numerator)
        )
        bottom = self.add_parentheses(self.join_factors(denominator)) if needs_parentheses else denominator[0]
        text = f"{top}/{bottom}"
        return self.add_parentheses(text) if is_followed else text

    def join_factors(self, factors: list[str]) -> str:
        text = "".join(factors[:1])
        for previous, factor in itertools.pairwise(factors):
            is_letter = re.match(r"[^\W\d](?![A-Za-z_(])|𝟏", factor) and factor[0] not in "Σ∏"
            is_word = (previous + factor[0]).isascii() and (previous + factor[0]).islower()
            is_joined = (
                (previous.endswith("ᵀ") and (is_letter or factor[0] == "("))
                or (previous.isdecimal() and (is_letter or factor[0] in "(‖"))
                or (len(previous) == 1 and (is_letter or factor[0] == "‖") and not is_word)
            )
            text += ("·" if factor[0] in string.digits else "" if is_joined else " ") + factor
        return text

    def format_subscripted_name(self, name: str, indices: Sequence[sp.Expr]) -> str:
        texts = [self._print(index).replace(" ", "") for index in indices]
        stem = format_unicode_name(name)
        is_plain = measure_display_width(stem) == 1 or not split_letter_and_subscript(name)
        if (
            is_plain
            and (not texts[1:] or all(len(text) == 1 for text in texts))
            and _convert_to_subscript("".join(texts))
        ):
            return stem + _convert_to_subscript("".join(texts))
        return f"{stem}[{', '.join(texts)}]"

    def _print_Basic(self, expr: sp.Basic) -> str:
        return expr._sympystr(self) if hasattr(expr, "_sympystr") else super()._print_Basic(expr)

    def _print_Symbol(self, expr: sp.Symbol) -> str:
        return format_unicode_name(expr.name)

    _print_Dummy = _print_MatrixSymbol = _print_IndexedBase = _print_Idx = _print_Symbol

    def _print_Number(self, expr: sp.Number) -> str:
        text = str(float(f"{float(expr):.15g}")) if expr.is_Float else str(expr).replace("oo", "∞")
        return re.sub("^-", "−", text)

    _print_Integer = _print_Rational = _print_Float = _print_Infinity = _print_NegativeInfinity = (
        _print_Number
    )

    def _print_Pi(self, expr: sp.Expr) -> str:
        return "π"

    def _print_Exp1(self, expr: sp.Expr) -> str:
        return "exp(1)"

    def _print_Pow(self, expr: sp.Pow) -> str:
        base, power = expr.args
        if power.is_Number and power < 0 and not expr.is_Matrix:
            return self._print_Mul(expr)
        if power == sp.S.Half:
            return f"√{self.format_as_power_base(base)}"
        return self.format_as_power_base(base) + self._format_exponent(power)

    _print_MatPow = _print_Pow

    def format_elementwise_power(self, base: sp.Expr, power: sp.Expr) -> str:
        return f"{self.format_as_power_base(base)}^⊙{self.format_as_power_base(power)}"

    def _format_exponent(self, power: sp.Expr) -> str:
        return (
            str(power).translate(_SUPERSCRIPT_TRANSLATION)
            if power.is_Integer
            else f"^{self.format_as_power_base(power)}"
        )

    def _print_Function(self, expr: sp.Function) -> str:
        name = expr.func.__name__
        if isinstance(expr, SpecialFunction):
            name = expr.printed_symbols[1] if expr.printed_symbols else expr.text_name
        name = {"Max": "max", "Min": "min", "gamma": "Γ", "Heaviside": "step"}.get(name, name)
        return f"{name}({self.stringify(getattr(expr, 'pargs', expr.args), ', ')})"

    _print_Max = _print_Min = _print_Heaviside = _print_Function

    def _print_Abs(self, expr: sp.Abs) -> str:
        return f"|{self._print(expr.args[0])}|"

    def _print_Relational(self, expr: sp.Rel) -> str:
        expr = move_lone_symbol_to_right_side(expr)
        return (
            f"{self._print(expr.lhs)} {_RELATION_SIGNS.get(expr.rel_op, expr.rel_op)} {self._print(expr.rhs)}"
        )

    def _print_And(self, expr: sp.And) -> str:
        return " and ".join(self.format_conjuncts(expr, "≤"))

    def _print_Or(self, expr: sp.Or) -> str:
        return " or ".join(
            f"({self._print(operand)})" if isinstance(operand, sp.And) else self._print(operand)
            for operand in expr.args
        )

    def _print_Piecewise(self, expr: sp.Piecewise) -> str:
        cases = (
            f"{self._print(value)} {'otherwise' if condition == sp.true else 'if ' + self._print(condition)}"
            for value, condition in expr.args
        )
        return "{" + "; ".join(cases) + "}"

    def _print_Sum(self, expr: sp.Sum | sp.Product) -> str:
        text = ""
        for limit in expr.limits[::-1]:
            index, first, last = (self._print(bound).replace(" ", "") for bound in limit)
            limit_text = (
                (_convert_to_subscript(index) or f"_{index}")
                if limit in self.context.implicit_ranges
                else f"[{index}={first}…{last}]"
            )
            text += f"{'Σ' if isinstance(expr, sp.Sum) else '∏'}{limit_text} "
        return text + (self.format_as_power_base if expr.function.is_Add else self._print)(expr.function)

    _print_Product = _print_Sum

    def _print_MatrixBase(self, expr: sp.MatrixBase) -> str:
        rows = [self.stringify(row, ", ") for row in expr.tolist()]
        is_column = expr.cols == 1 < expr.rows and not any(entry.is_Matrix for entry in expr)
        return f"[{', '.join(rows)}]ᵀ" if is_column else f"[{'; '.join(rows)}]"

    def _print_Transpose(self, expr: sp.Transpose) -> str:
        return f"{self.format_as_power_base(expr.arg)}ᵀ"

    def _print_Inverse(self, expr: sp.Inverse) -> str:
        return f"{self.format_as_power_base(expr.arg)}⁻¹"

    def _print_Kronecker(self, expr: sp.MatrixExpr) -> str:
        return " ⊗ ".join(map(self.format_as_factor, expr.args))

    def _print_Ones(self, expr: sp.MatrixExpr) -> str:
        return "𝟏" if expr.cols == 1 else "𝟏ᵀ" if expr.rows == 1 else "𝟏𝟏ᵀ"

    def _print_KroneckerDeltaEntry(self, expr: sp.Expr) -> str:
        return self.format_subscripted_name(
            self._print_Identity(expr) if self.has_user_delta_name else "δ", expr.args
        )

    def _print_Identity(self, expr: sp.Expr) -> str:
        return "Id" if self.has_user_identity_name else "I"

    def _print_Trace(self, expr: sp.Trace) -> str:
        return f"tr({self._print(expr.arg)})"

    def _print_MatrixRow(self, expr: sp.MatrixExpr) -> str:
        index = self._print(expr.args[1])
        return self.format_as_power_base(expr.args[0]) + (_convert_to_subscript(index) or f"[{index}]")

    def _print_InnerProduct(self, expr: sp.Expr) -> str:
        product = self._print(sp.MatMul(*expr.list_factors()))
        return f"tr({product})" if expr.is_trace else product

    def _print_Norm(self, expr: sp.Expr) -> str:
        return f"‖{self._print(expr.args[0])}‖" + ("₁" if expr.args[1] == 1 else "")

    def _print_IndexNotationMatrix(self, expr: sp.Expr) -> str:
        return f"[{self._print(expr.args[0])}]_{{{expr.format_index_label(self)}}}"

    def _print_PartialDerivative(self, expr: sp.Expr) -> str:
        function, *variables = expr.args
        top = "∂²" if len(variables) > 1 else "∂"
        bottom = "".join(f"∂{self._print(variable)}" for variable in variables)
        if variables[1:] == variables[:1] and variables[0].is_Symbol:
            bottom = f"∂{self._print(variables[0])}²"
        is_name = function.is_symbol or isinstance(function, sp.matrices.expressions.matexpr.MatrixElement)
        return (
            f"{top}{self._print(function)}/{bottom}"
            if is_name
            else f"{top}/{bottom} [{self._print(function)}]"
        )

    def _print_Nabla(self, expr: sp.MatrixExpr) -> str:
        variables = ",".join(map(self._print, expr.args[4:]))
        return (
            ("∇²" if expr.args[1] == 2 else "∇")
            + (f"_{variables} " if variables else "")
            + self._print(expr.args[0])
        )

    def _print_MatrixExpr(self, expr: sp.MatrixExpr) -> str:
        return self._print_Basic(expr)
