"""A method's update rule, with every symbol defined and with letters that differ from the user's."""

import re
from collections.abc import Collection

import sympy as sp
from sympy.core.function import AppliedUndef

from symdescent.derivation.nodes import OrderedMatrixSum
from symdescent.printing.document import Formulas, make_assignment_math
from symdescent.printing.layout import GREEK_LETTERS, PrintContext, split_letter_and_subscript
from symdescent.printing.unicode import format_unicode_name
from symdescent.solvers.core.method import Method
from symdescent.solvers.core.problem import Problem, SolverOptions
lazy from symdescent.solvers.first_order.rule import Rule
lazy from symdescent.solvers.root.newton_raphson import NewtonRaphson

_MAX_LISTED_PARAMETER_COUNT = 8
# The conventional substitutes for a letter, and then the spare letters of each alphabet.
_SUBSTITUTES = {"α": "ηγ", "θ": "φψ", "b": "B", "n": "N", "k": "t", "x": "θ", "J": "LF"}
_SPARE_ALPHABETS = ("γτκωξζνρχψφηβαδε", "upqcwrhzfesvlo", "MGCPQWUVSTENK")
_NAME_BY_GREEK_LETTER = {letter: name for name, letter in GREEK_LETTERS.items()}
_SUFFIX_PATTERN = re.compile(r"(?:hat|tilde|[_0-9]).*")  # the accent and the subscript of a name
# A letter in prose: Greek, or Latin and alone. The article "a" counts only before an equals sign.
_PROSE_LETTER_PATTERN = re.compile(r"[α-ωΔ]|(?<![A-Za-z'-])(?:a(?= =)|[A-Zb-z])(?![A-Za-z0-9'-])")
_ROOT_LEGEND = "F is the vector of the equations' residuals at x, and J is its Jacobian."
_DESCRIPTIONS = {
    "k": "k counts the steps, from 1.",
    "g_new": "g_new is the gradient after the step.",
    "lower": "clip moves each entry to within its bounds.",
}


def build_update_rule(method: Method, problem: Problem, options: SolverOptions) -> Formulas:
    steps = method.build_update_rule(problem, options)
    symbol_by_name = {_get_name(symbol): symbol for symbol in _list_symbols(steps)}
    vector_name = "x" if isinstance(method, NewtonRaphson) else "theta"
    legend = " ".join(filter(None, _list_legend_sentences(method, problem, options, symbol_by_name)))

    form = problem.kernel.form
    user_names = {*form.arrays, *form.sizes} - ({"n"} & set(form.sizes))  # n counts the rows in both
    vector_letter = _get_letter(vector_name)
    if {name for name in user_names if _get_letter(name) == vector_letter} == set(problem.shapes):
        user_names -= set(problem.shapes)  # the parameters are the vector, or its entries
    substitutes = _choose_substitute_letters(
        {*map(_get_letter, symbol_by_name), *_PROSE_LETTER_PATTERN.findall(legend)},
        set(map(_get_letter, user_names)),
    )
    legend = _PROSE_LETTER_PATTERN.sub(lambda match: substitutes.get(match[0], match[0]), legend)
    vector_letter = substitutes.get(vector_letter, vector_letter)
    if list(problem.shapes) != [vector_name] and not legend.startswith(f"{vector_letter} is"):
        legend = f"{_describe_vector(vector_letter, problem)} {legend}".strip()
    context = PrintContext(user_names=frozenset(form.arrays))
    lines = [make_assignment_math(_substitute_letters(step, substitutes), context) for step in steps]
    return Formulas(lines, legend)


def _list_legend_sentences(
    method: Method, problem: Problem, options: SolverOptions, names: Collection[str]
) -> list[str]:
    sentences = [method.symbol_legend]
    if isinstance(method, Rule):
        sentences += method.list_legend_sentences(problem, options)
    if isinstance(method, NewtonRaphson):
        sentences += [_ROOT_LEGEND, "α comes from a line search." if "alpha" in names else ""]
    return sentences + [sentence for name, sentence in _DESCRIPTIONS.items() if name in names]


def _describe_vector(letter: str, problem: Problem) -> str:
    if len(problem.shapes) == 1:
        return f"{letter} is the parameter {format_unicode_name(next(iter(problem.shapes)))}."
    if len(problem.shapes) > _MAX_LISTED_PARAMETER_COUNT:
        return f"{letter} is the vector of all parameters."
    return f"{letter} is the vector of the parameters {', '.join(map(format_unicode_name, problem.shapes))}."


def _list_symbols(steps: list[sp.Eq]) -> set[sp.Basic]:
    return sp.Tuple(*steps).atoms(sp.Symbol, sp.MatrixSymbol, AppliedUndef)


def _get_name(symbol: sp.Basic) -> str:
    return str(symbol.name)


def _get_letter(name: str) -> str:
    """The letter as which `name` prints, without its accent and subscript. A word is returned whole."""
    parts = split_letter_and_subscript(name)
    return parts[0][0] if parts else name


def _choose_substitute_letters(rule_letters: set[str], user_letters: set[str]) -> dict[str, str]:
    used_letters = rule_letters | user_letters
    substitutes = {}
    for letter in sorted(rule_letters & user_letters):
        if len(letter) == 1:
            alphabet = _SPARE_ALPHABETS[letter.isascii() + (letter.isascii() and letter.isupper())]
            candidates = _SUBSTITUTES.get(letter, "") + alphabet + "".join(_SPARE_ALPHABETS)
            substitutes[letter] = next((other for other in candidates if other not in used_letters), letter)
            used_letters.add(substitutes[letter])
    return substitutes


def _substitute_letters(node: sp.Basic, substitutes: dict[str, str]) -> sp.Basic:
    """Rename the symbols and functions of `node`, and keep the terms of a matrix sum in their order."""
    is_renamed = any(_get_letter(_get_name(symbol)) in substitutes for symbol in _list_symbols([node]))
    if not (is_renamed or node.has(sp.MatAdd)):
        return node
    if node.is_Symbol:
        return sp.Symbol(_substitute_letter(node.name, substitutes), **node.assumptions0)
    if isinstance(node, sp.MatrixSymbol):
        return sp.MatrixSymbol(_substitute_letter(node.name, substitutes), *node.shape)
    arguments = [_substitute_letters(argument, substitutes) for argument in node.args]
    if isinstance(node, AppliedUndef):
        return sp.Function(_substitute_letter(node.name, substitutes), commutative=node.is_commutative)(
            *arguments
        )
    if isinstance(node, sp.Eq) or (isinstance(node, sp.Mul | sp.Add) and not node.is_Matrix):
        return node.func(*arguments, evaluate=False)
    return (OrderedMatrixSum if isinstance(node, sp.MatAdd) else node.func)(*arguments)


def _substitute_letter(name: str, substitutes: dict[str, str]) -> str:
    letter = _get_letter(name)
    if letter not in substitutes:
        return name
    spelling = _NAME_BY_GREEK_LETTER.get(substitutes[letter], substitutes[letter])
    return spelling + "".join(_SUFFIX_PATTERN.findall(name, 1))
