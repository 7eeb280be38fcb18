"""Mathematics as LaTeX that needs only amsmath. Any character in a name prints as text."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

import sympy as sp
from sympy.printing.latex import LatexPrinter

from symdescent.printing.layout import (
    DEFAULT_CONTEXT,
    GREEK_LETTERS,
    BreakPoint,
    LayoutMixin,
    PrintContext,
    break_into_lines,
    move_lone_symbol_to_right_side,
    split_letter_and_subscript,
)

# Escapes for math mode, where LaTeX and MathJax agree. In braces, < cannot open an HTML tag.
_CHARACTER_ESCAPES = {
    **{letter: rf"{{\{word}}}" for word, letter in GREEK_LETTERS.items()},
    **{c: f"\\{c}" for c in "#$%_{} "},
    **{c: f"{{{c}}}" for c in "<>[]=+*:,"},
    **{c: rf"\text{{{c}}}" for c in "-'\""},
    "&": r"{\&}", "\\": r"{\backslash}", "^": r"{\wedge}", "~": r"{\sim}", "`": r"\grave{\ }", "µ": r"{\mu}",
    "ε": r"{\varepsilon}", "°": r"{{}^{\circ}}", "²": "{{}^{2}}", "³": "{{}^{3}}", "ß": r"\text{ß}",
    "ø": r"\text{ø}", "Ø": r"\text{Ø}", "æ": r"\text{æ}", "€": r"\text{€}", "£": r"\text{£}",
}  # fmt: skip
_ACCENT_COMMANDS = {
    "\u0300": "grave", "\u0301": "acute", "\u0302": "hat", "\u0303": "tilde", "\u0304": "bar",
    "\u0306": "breve", "\u0307": "dot", "\u0308": "ddot", "\u030a": "mathring", "\u030c": "check",
}  # fmt: skip
_TOKEN_PATTERN = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|\\.|.", re.DOTALL)
_SPACE_BEFORE_FUNCTION_PATTERN = re.compile(r"(?<=[\w})]) (?=\\(?:exp|log|sin|cos|tan|operatorname))")
_FIXED_SIZE_DELIMITERS = {r"\left": r"\Bigl", r"\right": r"\Bigr"}
_ZERO_WIDTH_TOKENS = {
    r"\left", r"\right", r"\Bigl", r"\Bigr", r"\mathrm", r"\operatorname", r"\text", r"\mathbf", " ", "&",
}  # fmt: skip
_TOKEN_WIDTHS = {
    **dict.fromkeys((r"\log", r"\exp", r"\sin", r"\cos", r"\tanh", r"\max"), 3.0),
    **dict.fromkeys(("+", "-", "=", r"\sum", r"\odot"), 2.2),
}
_SCRIPT_SCALE, _STACKED_SCALE = 0.7, 0.6  # glyph width in a subscript, and in a fraction or a matrix
_BRACKET_BREAK_PENALTY, _FACTOR_BREAK_PENALTY = 2.5, 3  # lines preferably break between outer terms


def format_latex(expr: sp.Basic, context: PrintContext = DEFAULT_CONTEXT, browser: bool = False) -> str:
    """An expression or equation for math mode. See `format_unicode` and `format_latex_name` for the options.

    >>> print(format_latex(sp.Symbol("theta10") - sp.Symbol("learning_rate") * sp.Symbol("g")))
    \\theta_{10} - g \\, \\mathrm{learning\\_rate}
    """
    printer = _LatexPrinter({"mat_str": "bmatrix", "mat_delim": ""})
    printer.context = context
    printer.is_for_browser = browser
    return printer.doprint(expr)


def format_latex_name(name: str, browser: bool = False) -> str:
    """A name for math mode. A character that pdflatex lacks becomes its code point, unless for a `browser`.

    >>> print(format_latex_name("Time (s)"), format_latex_name("a_b%"), format_latex_name("x_max"))
    \\mathrm{Time\\ (s)} \\mathrm{a\\_b\\%} x_{\\mathrm{max}}
    """
    letter, subscript = _format_letter_and_subscript(name, browser)
    return f"{letter}_{{{subscript}}}" if subscript else letter


def wrap_latex(formula: str, width: int = 64) -> list[str]:
    """A long formula in lines of about `width` glyphs, for the rows of an alignment."""
    break_points = _find_line_break_points(formula)
    if break_points[-1].width <= width:
        return [formula]
    if all(map(_has_balanced_delimiters, lines := break_into_lines(formula, width, break_points))):
        return lines
    # \left and \right cannot stand on different lines.
    formula = _TOKEN_PATTERN.sub(lambda token: _FIXED_SIZE_DELIMITERS.get(token[0], token[0]), formula)
    return break_into_lines(formula, width, _find_line_break_points(formula))


def wrap_latex_with_indent(formula: str, width: int = 64) -> list[str]:
    first_line, *continuation_lines = wrap_latex(formula, width)
    return [first_line, *(rf"\qquad {line}" for line in continuation_lines)]


def add_thin_space_before_function_names(latex: str) -> str:
    """Add the thin space before a function name, which TeX inserts but MathML and mathtext do not."""
    return _SPACE_BEFORE_FUNCTION_PATTERN.sub(r"\\,", latex).replace(r"\operatorname", r"\mathrm")


def _has_balanced_delimiters(line: str) -> bool:
    depth = 0
    for token in _TOKEN_PATTERN.findall(line):
        depth += (token == r"\left") - (token == r"\right")
        if depth < 0:
            return False
    return depth == 0


def _find_line_break_points(formula: str) -> list[BreakPoint]:
    """The spaces outside braces, and the end of the formula. Widths are estimates, in glyphs."""
    break_points = []
    width = 0.0
    bracket_depth = 0
    group_scales = [1.0]
    next_scale = 1.0  # of the group that the next brace opens
    for match in _TOKEN_PATTERN.finditer(formula):
        token = match[0]
        if token == "{" or token.startswith(r"\begin"):
            group_scales.append(group_scales[-1] * (next_scale if token == "{" else _STACKED_SCALE))
            next_scale = 1.0
        elif token == "}" or token.startswith(r"\end"):
            group_scales.pop()
            next_scale = _STACKED_SCALE if formula.startswith("{", match.end()) else 1.0  # a denominator
        elif token in ("_", "^", r"\frac"):
            next_scale = _STACKED_SCALE if token == r"\frac" else _SCRIPT_SCALE
        elif (
            token == " "
            and len(group_scales) == 1
            and not formula.endswith((r"\left", r"\right"), 0, match.start())
        ):
            penalty = _BRACKET_BREAK_PENALTY * bracket_depth
            if not formula.startswith(("+ ", "- "), match.end()):
                penalty += _FACTOR_BREAK_PENALTY
            break_points.append(BreakPoint(match.start(), penalty, width))
        elif token not in _ZERO_WIDTH_TOKENS:
            width += group_scales[-1] * _TOKEN_WIDTHS.get(token, 1)
        bracket_depth += (token in (r"\left", r"\Bigl")) - (token in (r"\right", r"\Bigr"))
    return [*break_points, BreakPoint(len(formula), 0, width)]


def _escape_character(character: str, browser: bool) -> str:
    base, *marks = list(unicodedata.normalize("NFKD", character))
    if character in _CHARACTER_ESCAPES or (character.isascii() and character.isprintable()):
        return _CHARACTER_ESCAPES.get(character, character)
    if base.isascii() and base.isalnum() and set(marks) <= _ACCENT_COMMANDS.keys():
        return "".join(rf"\{_ACCENT_COMMANDS[mark]}{{" for mark in marks[::-1]) + base + "}" * len(marks)
    return (
        rf"\text{{{character}}}"
        if browser and character.isprintable()
        else rf"\text{{[U+{ord(character):04X}]}}"
    )


def _format_letter_and_subscript(name: str, browser: bool) -> tuple[str, str]:
    if parts := split_letter_and_subscript(name):
        stem, subscript = parts
        letter = re.sub(r"^\{(.*)\}$", r"\1", _escape_character(stem[0], browser))
        if len(subscript) > 1 and not subscript.isdigit():
            subscript = rf"\mathrm{{{subscript}}}"
        return rf"\{_ACCENT_COMMANDS[stem[1]]}{{{letter}}}" if stem[1:] else letter, subscript
    return rf"\mathrm{{{''.join(_escape_character(c, browser) for c in name)}}}", ""


class _LatexPrinter(LayoutMixin, LatexPrinter):
    minus_sign, hadamard_sign = "-", r"\odot"
    has_stacked_fractions = True
    is_for_browser = False

    def add_parentheses(self, text: str) -> str:
        return rf"\left({text}\right)"

    def format_fraction(self, numerator: list[str], denominator: list[str], is_followed: bool) -> str:
        top, bottom = self.join_factors(numerator), self.join_factors(denominator)
        return rf"\frac{{{top}}}{{{bottom}}}"

    def join_factors(self, factors: list[str]) -> str:
        text = "".join(factors[:1])
        for previous, factor in itertools.pairwise(factors):
            is_word = previous.startswith(r"\mathrm") or factor.startswith(r"\mathrm")
            text += (r" \cdot " if factor[0].isdigit() else r" \, " if is_word else " ") + factor
        return text

    def format_subscripted_name(self, name: str, indices: Sequence[sp.Expr]) -> str:
        letter, name_subscript = _format_letter_and_subscript(name, self.is_for_browser)
        texts = [self._print(index) for index in indices]
        joined = ("" if all(len(text) == 1 and text.isalpha() for text in texts) else ",").join(texts)
        return f"{letter}_{{{name_subscript},{joined}}}" if name_subscript else f"{letter}_{{{joined}}}"

    def _print_Symbol(self, expr: sp.Symbol, style: str = "plain") -> str:
        return format_latex_name(expr.name, self.is_for_browser)

    _print_Dummy = _print_MatrixSymbol = _print_IndexedBase = _print_Idx = _print_Symbol

    def _print_Pow(self, expr: sp.Pow) -> str:
        base, power = expr.args
        if power.is_Number and power < 0:
            return self._print_Mul(expr)
        if power == sp.S.Half:
            return rf"\sqrt{{{self._print(base)}}}"
        return self._format_power(
            base, f"{power.p}/{power.q}" if power.is_Rational and power.q > 1 else self._print(power)
        )

    def _format_power(self, base: sp.Expr, power: str) -> str:
        text = self.format_as_power_base(base)
        if text.startswith("e^") or text.endswith("!"):
            text = self.add_parentheses(text)
        return f"{text}^{{{power}}}"

    def format_elementwise_power(self, base: sp.Expr, power: sp.Expr) -> str:
        return self._format_power(base, rf"\odot {self.format_as_power_base(power)}")

    def _print_Transpose(self, expr: sp.Transpose) -> str:
        return self._format_power(expr.arg, "T")

    def _print_ExpBase(self, expr: sp.exp, exp: str | None = None) -> str:
        return self._format_call(r"\exp", expr.args)

    def _print_Function(self, expr: sp.Function, exp: str | None = None) -> str:
        name = expr.func.__name__
        if name in ("log", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
            return self._format_call(f"\\{name}", expr.args)
        return self._format_call(
            rf"\operatorname{{{''.join(_escape_character(c, self.is_for_browser) for c in name)}}}", expr.args
        )

    _print_log = _print_sign = _print_Function

    def _format_call(self, name: str, arguments: Sequence[sp.Expr]) -> str:
        argument_text = ", ".join(map(self._print, arguments))
        return (
            f"{name}({argument_text})"
            if not re.search(r"\\(sum|frac|prod|begin)", argument_text)
            else name + self.add_parentheses(argument_text)
        )

    def _print_Relational(self, expr: sp.Rel) -> str:
        return super()._print_Relational(move_lone_symbol_to_right_side(expr))

    def _print_Abs(self, expr: sp.Abs, exp: str | None = None) -> str:
        return rf"\left|{self._print(expr.args[0])}\right|"

    def _print_Sum(self, expr: sp.Sum | sp.Product) -> str:
        sign = r"\sum" if isinstance(expr, sp.Sum) else r"\prod"
        operators = (
            sign
            + ("_{{{}}} " if limit in self.context.implicit_ranges else "_{{{}={}}}^{{{}}} ").format(
                *map(self._print, limit)
            )
            for limit in expr.limits[::-1]
        )
        return "".join(operators) + (self.format_as_power_base if expr.function.is_Add else self._print)(
            expr.function
        )

    _print_Product = _print_Sum

    def _print_And(self, expr: sp.And) -> str:
        return r" \text{ and } ".join(self.format_conjuncts(expr, r"\leq"))

    def _print_Identity(self, expr: sp.Identity | None = None) -> str:
        return r"\mathrm{Id}" if self.has_user_identity_name else "I"

    @property
    def delta_symbol(self) -> str:
        return self._print_Identity() if self.has_user_delta_name else r"\delta"

    def _print_ZeroMatrix(self, expr: sp.ZeroMatrix) -> str:
        return "0"

    def _print_KroneckerProduct(self, expr: sp.KroneckerProduct) -> str:
        return r" \otimes ".join(map(self.format_as_factor, expr.args))
