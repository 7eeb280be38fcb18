"""Splits text into numbers, names and operators, and formats errors with their source location."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from symdescent.errors import Error

MAX_SOURCE_LENGTH = 1_000_000

_CONTEXT_LENGTH = 50  # characters shown before an error, so that the excerpt fits on one line
_SUPERSCRIPT_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_SUPERSCRIPT_TO_ASCII = str.maketrans("⁻" + _SUPERSCRIPT_DIGITS, "-0123456789")
_OPERATOR_ALIASES = {
    **dict.fromkeys("−–", "-"),
    **dict.fromkeys("×·⋅∗", "*"),
    **dict.fromkeys(["&", "&&"], "and"),
    **dict.fromkeys(["|", "||"], "or"),
    **{"**": "^", "÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "~": "not"},
}
_DIGITS_PATTERN = "[0-9]+(?:_[0-9]+)*"
_TOKEN_PATTERN = re.compile(
    rf"""(?P<space>[\s\u200b\ufeff]+)
    |(?P<number>(?:{_DIGITS_PATTERN}(?:\.(?:{_DIGITS_PATTERN})?)?|\.{_DIGITS_PATTERN})(?:[eE][-+−]?[0-9]+)?)
    |(?P<quoted>`[^`]+`)
    |(?P<superscript>⁻?[{_SUPERSCRIPT_DIGITS}]+)
    |(?P<operator>\*\*|[<>=!]=|&&|\|\||[-+*/^@%()\[\],;.<>=&|~−–×·⋅∗÷≤≥≠])""",
    re.VERBOSE,
)
_HINT_BY_CHARACTER = {
    "`": "Put a name between two backticks, as in `Time (s)`.",
    "!": "Write factorial(n) for n!, and 'not' to negate a condition.",
    "'": "Write X.T for a transpose, and quote a name with backticks.",
    '"': "Quote a name with backticks, as in `Time (s)`.",
    "\\": "LaTeX is not read: write exp(x), a/b and lambda.",
    ":": "There are no slices: write sum(w[j]^2, (j, 1, d-1)).",
    "√": "Write sqrt(x).",
    **dict.fromkeys("{}", "Group with round brackets."),
}


class Token(NamedTuple):
    kind: str  # "number", "name", "quoted", "end", or the operator in its canonical form
    text: str
    offset: int


def sanitize_for_message(text: str, width: int = 40) -> str:
    """`text` truncated to `width`, without control characters."""
    truncated = text if len(text) <= width else text[:width] + "…"
    return "".join(
        character if character.isprintable() else " " if character.isspace() else "�"
        for character in truncated
    )


def make_syntax_error(source: str, offset: int, message: str) -> Error:
    """An error that shows the text around `offset`, with a caret under it."""
    start = max(offset - _CONTEXT_LENGTH, 0)
    before = ("…" if start else "") + sanitize_for_message(source[start:offset], _CONTEXT_LENGTH)
    after = sanitize_for_message(source[offset:])
    return Error(f"{message}\n    {before}{after}\n    {' ' * len(before)}^")


def _is_name_character(character: str) -> bool:
    if character in _SUPERSCRIPT_DIGITS or character in _OPERATOR_ALIASES:
        return False
    return character.isalnum() or character == "_" or unicodedata.category(character) in ("Mn", "Mc")


def tokenize_source(source: str) -> Iterator[Token]:
    if not isinstance(source, str):
        raise Error(f"Expected text, not {type(source).__name__}.")
    if len(source) > MAX_SOURCE_LENGTH:
        raise Error(
            f"The text has {len(source):,} characters, and the limit is {MAX_SOURCE_LENGTH:,}. "
            "Write repeated terms as a sum over an array, and pass numbers as data."
        )
    offset = 0
    while offset < len(source):
        match = _TOKEN_PATTERN.match(source, offset)
        end = match.end() if match else _find_name_end(source, offset)
        kind, text = str(match.lastgroup) if match else "name", source[offset:end]
        if kind == "superscript":
            yield Token("^", text, offset)
            yield Token("number", text.translate(_SUPERSCRIPT_TO_ASCII), offset)
        elif kind == "operator" or text in ("and", "or", "not"):
            yield Token(_OPERATOR_ALIASES.get(text, text), text, offset)
        elif kind != "space":
            yield Token(kind, text, offset)
        offset = end
    yield Token("end", "", offset)


def _find_name_end(source: str, start: int) -> int:
    first = source[start]
    if not (first.isalpha() or first == "_"):
        hint = _HINT_BY_CHARACTER.get(first, "If it is part of a name, put the name between backticks.")
        raise make_syntax_error(source, start, f"The character {first!r} has no meaning here. {hint}")
    end = start + 1
    while end < len(source) and _is_name_character(source[end]):
        end += 1
    return end
