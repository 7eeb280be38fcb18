"""Patterns: the structure of an expression, with its numbers and constant subscripts abstracted to slots."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.ir.construction import rebuild_node
from symdescent.ir.index_form import (
    Reduction,
    find_references,
    get_reference_name,
    get_subscripts,
    make_entry,
)
from symdescent.ir.special_functions import FiniteMaxShift, PowerOfTwoScale

type SlotValue = int | sp.Expr  # a Python integer is a subscript

_MAX_SHIFT_ARGUMENT_COUNT = 64  # a longer shift recurs in every term of its sum, so it gets no slots
_MAX_UNHASHED_KEY_LENGTH = 1000  # a key is copied into the key of every enclosing node


class Pattern(NamedTuple):
    structure_key: str  # equal for expressions that differ only in their slots
    slot_values: tuple[SlotValue, ...]
    node_count: int
    instantiate: Callable[[Iterator[sp.Expr]], sp.Basic]  # consumes one expression per slot


def extract_term_pattern(term: sp.Expr, has_exponent_slots: bool) -> Pattern:
    """The coefficient always has a slot, so that x and 2*x match. `has_exponent_slots` matches x² and x³."""
    factors = sp.Mul.make_args(term)
    coefficient = sp.Mul(*(factor for factor in factors if factor.is_number))
    variables = [factor for factor in factors if not factor.is_number]
    patterns = _extract_sorted_patterns(variables, _extract_pattern, has_exponent_slots)
    return _build_parent_pattern(
        "*", [_make_slot_pattern(coefficient), *patterns], lambda nodes: sp.Mul(*nodes)
    )


@functools.lru_cache(maxsize=2**14)
def _extract_pattern(node: sp.Basic, has_exponent_slots: bool) -> Pattern:
    if node.is_Indexed and all(subscript.is_Integer for subscript in node.indices):
        name = get_reference_name(node)
        slots = [_make_slot_pattern(int(subscript)) for subscript in node.indices]
        return _build_parent_pattern(repr(name), slots, lambda subscripts: make_entry(name, *subscripts))
    is_long_shift = (
        node.func in (FiniteMaxShift, PowerOfTwoScale) and len(node.args) > _MAX_SHIFT_ARGUMENT_COUNT
    )
    if not node.args or node.is_Indexed or isinstance(node, Reduction) or is_long_shift:
        return _make_literal_pattern(node)
    if node.is_Add:
        constant = sp.Add(*(term for term in node.args if term.is_number))
        terms = [term for term in node.args if not term.is_number]
        patterns = _extract_sorted_patterns(terms, extract_term_pattern, has_exponent_slots)
        return _build_parent_pattern(
            "+", [_make_slot_pattern(constant), *patterns], lambda nodes: sp.Add(*nodes)
        )
    if node.is_Mul:
        return extract_term_pattern(node, has_exponent_slots)
    # A rational argument, such as an integer exponent, selects the implementation of its function.
    is_exponent_slot = has_exponent_slots and node.is_Pow and node.exp.is_Integer and node.exp > 1
    keeps_rationals = isinstance(node, sp.Function | sp.Pow) and not is_exponent_slot
    patterns = []
    for argument in node.args:
        if not argument.is_number:
            patterns.append(_extract_pattern(argument, has_exponent_slots))
        elif keeps_rationals and argument.is_Rational:
            patterns.append(_make_literal_pattern(argument))
        else:
            patterns.append(_make_slot_pattern(argument))
    return _build_parent_pattern(node.func.__name__, patterns, functools.partial(rebuild_node, node))


def _extract_sorted_patterns(
    nodes: Sequence[sp.Basic], extract: Callable[[sp.Basic, bool], Pattern], has_exponent_slots: bool
) -> list[Pattern]:
    """The patterns of `nodes` in a canonical order. SymPy's own order depends on the numbers."""
    patterns = [extract(node, has_exponent_slots) for node in nodes]
    if len(nodes) < 2:
        return patterns

    def make_sort_key(index: int) -> tuple[str, list[tuple[str, ...]]]:
        return patterns[index].structure_key, sorted(
            map(_make_reference_sort_key, find_references(nodes[index]))
        )

    return [patterns[index] for index in sorted(range(len(nodes)), key=make_sort_key)]


def _make_reference_sort_key(reference: sp.Expr) -> tuple[str, ...]:
    subscripts = (f"{int(node):9}" if node.is_Integer else str(node) for node in get_subscripts(reference))
    return get_reference_name(reference), *subscripts


def _make_slot_pattern(value: SlotValue) -> Pattern:
    return Pattern("#", (value,), 1, next)


def _make_literal_pattern(node: sp.Basic) -> Pattern:
    key = sp.srepr(node)
    if len(key) >= _MAX_UNHASHED_KEY_LENGTH:
        key = hashlib.sha256(key.encode()).hexdigest()
    return Pattern(key, (), 1, lambda slots: node)


def _build_parent_pattern(
    label: str, children: list[Pattern], build_node: Callable[[list[sp.Basic]], sp.Basic]
) -> Pattern:
    return Pattern(
        f"{label}({','.join(child.structure_key for child in children)})",
        tuple(value for child in children for value in child.slot_values),
        1 + sum(child.node_count for child in children),
        lambda slots: build_node([child.instantiate(slots) for child in children]),
    )
