"""Recognizes a misspelled column name, which a fit would otherwise estimate as a parameter."""

from collections.abc import Collection
lazy import difflib

_MIN_NAME_LENGTH = 3  # shorter names, such as x and x0, are similar by convention


def is_likely_typo(name: str, column: str) -> bool:
    """Whether `name` is `column` with one letter omitted or doubled, or with two adjacent letters swapped.

    Other edits often give a legitimate parameter name, such as `rate` for `date` or `temp0` for `temp`.

    >>> [is_likely_typo(name, "conc") for name in ("con", "cocn", "connc", "conc0", "cond")]
    [True, True, True, False, False]
    """
    if len(name) < _MIN_NAME_LENGTH or name[0] != column[:1] or abs(len(name) - len(column)) > 1:
        return False
    for index, letter in enumerate(column):
        head, tail = column[:index], column[index + 1 :]
        if letter.isalpha() and name in (
            head + tail,
            head + 2 * letter + tail,
            head + tail[:1] + letter + tail[1:],
        ):
            return True
    return False


def format_column_suggestion(names: Collection[str], columns: Collection[str]) -> str:
    """A question that ends in a space, for the first name that resembles a column, or "" if none does."""
    for name in names:
        matches = difflib.get_close_matches(name, columns, 1)
        if len(name) >= _MIN_NAME_LENGTH:
            matches = matches or sorted(column for column in columns if column.startswith(name))
        if matches:
            return f"Did you mean {matches[0]} for {name}? "
    return ""
