"""Suggests a function only where it is the same function, spelled differently.

Similar names are often different functions, as median and mean or sinc and sin are.
"""

from collections.abc import Iterable

_SYNONYMS = {
    "average": "mean", "avg": "mean", "absolute": "abs", "power": "pow", "logistic": "sigmoid", "sgn": "sign",
    "clamp": "clip", "fmax": "max", "fmin": "min", "ifelse": "where", "loge": "log",
}  # fmt: skip
_MIN_LENGTH_FOR_OMITTED_VOWEL = 7


def suggest_function_name(name: str, known_names: Iterable[str]) -> str | None:
    """A synonym, or a name that differs in case, underscores, two swapped letters or a vowel of a long name.

    >>> [suggest_function_name(name, ["mean", "sqrt"]) for name in ("Mean", "sqtr", "median")]
    ['mean', 'sqrt', None]
    """
    key = _lowercase_and_remove_underscores(name)
    names_by_key = {
        _lowercase_and_remove_underscores(known_name): known_name for known_name in sorted(known_names)
    }
    if exact_match := names_by_key.get(key) or _SYNONYMS.get(key):
        return exact_match
    matches = [names_by_key[known_key] for known_key in names_by_key if key in _list_misspellings(known_key)]
    return matches[0] if len(matches) == 1 else None


def _lowercase_and_remove_underscores(name: str) -> str:
    return name.lower().replace("_", "")


def _list_misspellings(name: str) -> list[str]:
    inner_indices = range(1, len(name) - 1)
    misspellings = [
        name[:index] + name[index + 1] + name[index] + name[index + 2 :] for index in inner_indices
    ]
    if len(name) >= _MIN_LENGTH_FOR_OMITTED_VOWEL:
        misspellings += [
            name[:index] + name[index + 1 :] for index in inner_indices if name[index] in "aeiou"
        ]
    return misspellings
