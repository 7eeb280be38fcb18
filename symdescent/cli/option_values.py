"""Parses option text, such as `a=1,b=2`, into the library's keyword arguments. No text is run as code."""

import inspect
import math
import re
from collections.abc import Collection, Sequence
from typing import Literal

from symdescent.errors import Error
from symdescent.frontend import parser
lazy from symdescent.solvers.core.method import Method
lazy from symdescent.solvers.registry import METHOD_PATHS, convert_to_method

type NestedFloats = float | list[NestedFloats]
type ColumnKey = str | int  # a column name or a zero-based column index

_MAX_ARRAY_DEPTH = 8  # bounds the recursion on nested brackets
_UNBOUNDED_VALUES = ("", "none", "inf", "+inf", "-inf")


def split_top_level(line: str, separators: str = ",;") -> list[str]:
    """Split `line` at the separators that are outside brackets and backticks.

    >>> split_top_level("a=[1,2], `u,v`; b")
    ['a=[1,2]', '`u,v`', 'b']
    """
    items, depth, is_quoted = [""], 0, False
    for character in line:
        is_quoted ^= character == "`"
        if not is_quoted:
            depth += (character in "([") - (character in ")]")
        if character in separators and depth == 0 and not is_quoted:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]


def parse_names(lines: Sequence[str]) -> list[str]:
    return [item.strip("`") for item in _split_lines_into_items(lines)]


def parse_named_lists(option: str, lines: Sequence[str], example: str) -> dict[str, list[str]]:
    """Parse named lists. Each `name=` starts a list, which ends at the next name.

    >>> parse_named_lists("shapes", ["X=n,d,w=d"], "")
    {'X': ['n', 'd'], 'w': ['d']}
    """
    lists: dict[str, list[str]] = {}
    for item in _split_lines_into_items(lines):
        name, *values = split_top_level(item, "=")
        if not name or len(values) > 1 or not (values or lists):
            raise Error(f"--{option} cannot read {item!r}. Write it as in --{option} {example}.")
        if not values:
            next(reversed(lists.values())).append(item)
        elif lists.setdefault(name.strip("`"), values) is not values:
            raise Error(f"--{option} gives {name} twice. Keep one.")
    return lists


def parse_assignments(option: str, lines: Sequence[str], example: str) -> dict[str, str]:
    """Parse `name=value` pairs, with exactly one value per name."""
    lists = parse_named_lists(option, lines, example)
    for name, values in lists.items():
        if len(values) > 1:
            raise Error(
                f"--{option} gives {name} several values: {', '.join(values)}. Write decimals with a point "
                f"and an array in square brackets, and name each value, as in --{option} {example}."
            )
    return {name: values[0] for name, values in lists.items()}


def parse_named_numbers_and_arrays(option: str, lines: Sequence[str]) -> dict[str, NestedFloats]:
    """Parse named numbers and arrays.

    >>> parse_named_numbers_and_arrays("set", ["a=1/4,w=[1,-2]"])
    {'a': 0.25, 'w': [1.0, -2.0]}
    """
    assignments = parse_assignments(option, lines, "a=1.5,w=[1,2]")
    return {name: _parse_number_or_array(f"--{option} {name}", value) for name, value in assignments.items()}


def parse_start(lines: Sequence[str]) -> dict[str, NestedFloats] | NestedFloats:
    if any("=" in line for line in lines):
        return parse_named_numbers_and_arrays("start", lines)
    values = [_parse_number_or_array("--start", item) for item in _split_lines_into_items(lines)]
    return values[0] if len(values) == 1 else values


def parse_bounds(lines: Sequence[str]) -> dict[str, tuple[NestedFloats | None, ...]]:
    """Parse bounds that are written as `lower:upper` or as a Python pair.

    >>> parse_bounds(["a=0:,b=(None,1)"])
    {'a': (0.0, None), 'b': (None, 1.0)}
    """
    bounds, example = {}, "a=0:1,b=0:"
    for name, values in parse_named_lists("bounds", lines, example).items():
        limits = split_top_level(values[0], ":")
        if len(limits) == 1 and _is_bracketed(values[0], "()", "[]"):
            limits = split_top_level(values[0][1:-1])
        if len(limits) != 2 or len(values) > 1 or limits[0] in ("inf", "+inf") or limits[1] == "-inf":
            raise Error(f"--bounds {name} needs a lower and an upper bound, as in --bounds {example}.")
        bounds[name] = tuple(
            None if limit.lower() in _UNBOUNDED_VALUES else _parse_number_or_array(f"--bounds {name}", limit)
            for limit in limits
        )
    return bounds


def parse_shapes(lines: Sequence[str]) -> dict[str, str]:
    return {name: ",".join(sizes) for name, sizes in parse_named_lists("shapes", lines, "X=n,d,w=d").items()}


def parse_columns(
    lines: Sequence[str], available_names: Sequence[str], used_names: Collection[str]
) -> dict[str, ColumnKey | list[ColumnKey]]:
    """Parse column selections. An unquoted integer is an index, and `*` is every column not otherwise used.

    >>> parse_columns(["X=*,y=b,Z=[d]"], "abcde", {"e"})
    {'X': ['a', 'c'], 'y': 'b', 'Z': ['d']}
    >>> parse_columns(["x=0,y=`1`"], [], ())
    {'x': 0, 'y': '1'}
    """
    lists = parse_named_lists("columns", lines, "X=age,bmi,y=score")
    keys_by_name = {name: _parse_column_keys(items) for name, items in lists.items()}
    listed_keys = [key for keys in keys_by_name.values() for key in keys]
    selections: dict[str, ColumnKey | list[ColumnKey]] = {}
    for name, keys in keys_by_name.items():
        if "*" not in keys:
            selections[name] = keys[0] if len(keys) == 1 and not lists[name][0].startswith("[") else keys
            continue
        if any(isinstance(key, int) and str(key) not in available_names for key in listed_keys):
            raise Error(
                f"--columns {name}=* cannot be combined with indices of named columns. Use the names."
            )
        excluded_names = {*used_names, *map(str, listed_keys)} - {name}
        unused_names = [column for column in available_names if column not in excluded_names]
        if not unused_names:
            raise Error(f"--columns {name}=* finds no column that is not used already. Give a table.")
        selections[name] = [column for key in keys for column in (unused_names if key == "*" else [key])]
    return selections


def _parse_column_keys(items: list[str]) -> list[ColumnKey]:
    if len(items) == 1 and _is_bracketed(items[0], "[]"):
        items = [items[0][1:-1]]
    return [
        int(item) if re.fullmatch(r"0|[1-9][0-9]{0,8}", item) else item.strip("`")
        for item in _split_lines_into_items(items)
    ]


def parse_method(specification: str | None, learning_rate: str | None) -> Method | Literal["auto"]:
    """Parse a method name, with optional arguments in parentheses.

    >>> parse_method("momentum(beta=0.5)", "0.1/k")
    Momentum(lr='0.1/k', beta=0.5)
    """
    call = re.fullmatch(r"\s*([\w-]+)\s*(?:\((.*)\))?\s*", specification or "auto")
    name = call[1].lower().replace("-", "") if call else ""
    if not call or name not in ("auto", *METHOD_PATHS):
        raise Error(f"--method is one of auto, {', '.join(sorted(METHOD_PATHS))}; not {specification!r}.")
    arguments = [split_top_level(item, "=") for item in _split_lines_into_items([call[2] or ""])]
    if learning_rate is not None:
        arguments.append(["lr", learning_rate])
    if name == "auto":
        if arguments:
            raise Error("A rate or an option needs its method, as in --method gd --lr 0.1.")
        return "auto"
    method_class = type(convert_to_method(name))
    parameters = inspect.signature(method_class).parameters
    options: dict[str, bool | float | str] = {}
    for index, (*keys, value) in enumerate(arguments):
        key = "=".join(keys or list(parameters)[index : index + 1])
        if key not in parameters or key in options:
            cause = f"is given {key} twice" if key in options else f"cannot take {'='.join([*keys, value])}"
            raise Error(f"The method {name} {cause}. Its options are: {', '.join(parameters) or 'none'}.")
        is_boolean = "bool" in str(parameters[key].annotation)
        options[key] = _parse_boolean(key, value) if is_boolean else _parse_number_or_text(value)
    return method_class(**options)


def _parse_boolean(key: str, value: str) -> bool:
    if value.lower() not in ("true", "false"):
        raise Error(f"{key} is true or false, not {value!r}.")
    return value.lower() == "true"


def _parse_number_or_text(value: str) -> float | str:
    try:
        return int(value) if value.isdecimal() else float(value)
    except ValueError:
        return value.strip("'\"")  # a schedule expression


def _split_lines_into_items(lines: Sequence[str]) -> list[str]:
    return [item for line in lines for item in split_top_level(line) if item]


def _is_bracketed(value: str, *bracket_pairs: str) -> bool:
    return value[:1] + value[-1:] in bracket_pairs


def _parse_number_or_array(label: str, value: str, depth: int = 0) -> NestedFloats:
    if _is_bracketed(value, "[]") and depth < _MAX_ARRAY_DEPTH:
        return [_parse_number_or_array(label, item, depth + 1) for item in split_top_level(value[1:-1], ",")]
    try:
        number = float(parser.parse_expression(value))
    except Error, TypeError, OverflowError:
        number = math.nan
    if not math.isfinite(number):
        raise Error(f"{label} needs a finite number, such as 0.5, 1e-3 or pi/2; not {value[:60]!r}.")
    return number
