"""Expression rewriting. Every traversal visits a shared subexpression once and preserves unchanged nodes."""

import functools
from collections.abc import Callable, Iterator, Mapping

import sympy as sp

from symdescent.ir.construction import rebuild_node

type Visitor = Callable[[sp.Basic], sp.Basic]
type RewriteRule = Callable[[sp.Basic, Visitor], sp.Basic | None]


def iterate_distinct_nodes(expr: sp.Basic) -> Iterator[sp.Basic]:
    """Each subexpression once, after a node that contains it."""
    visited, pending = set(), [expr]
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += node.args
            yield node


def map_arguments(node: sp.Basic, visit: Visitor) -> sp.Basic:
    """`node` with `visit` applied to its arguments. The array name of an entry is not traversed."""
    if isinstance(node, sp.IndexedBase):
        return node
    arguments = tuple(map(visit, node.args))
    return node if arguments == node.args else rebuild_node(node, arguments)


def rewrite(expr: sp.Basic, rule: RewriteRule) -> sp.Basic:
    """Rewrite top-down. `rule(node, visit)` returns a replacement, or None to descend into the arguments.

    A replacement is not traversed again. The rule calls `visit` on any subexpression that needs it.

    >>> x = sp.Symbol("x")
    >>> def replace_sine(node, visit):
    ...     return sp.cos(visit(*node.args)) if node.func is sp.sin else None
    >>> rewrite(sp.sin(sp.sin(x)) + 1, replace_sine)
    cos(cos(x)) + 1
    """

    @functools.cache
    def visit(node: sp.Basic) -> sp.Basic:
        replacement = rule(node, visit)
        return map_arguments(node, visit) if replacement is None else replacement

    return visit(expr)


def rewrite_bottom_up(expr: sp.Basic, transform: Visitor) -> sp.Basic:
    """Apply `transform` to every node, after its arguments."""

    def apply_after_arguments(node: sp.Basic, visit: Visitor) -> sp.Basic:
        return node if isinstance(node, sp.IndexedBase) else transform(map_arguments(node, visit))

    return rewrite(expr, apply_after_arguments)


def substitute_subexpressions(expr: sp.Basic, replacements: Mapping[sp.Basic, sp.Basic | float]) -> sp.Basic:
    """`expr.xreplace(replacements)`, through `rebuild_node`."""

    def find_replacement(node: sp.Basic, _: Visitor) -> sp.Basic | None:
        return sp.sympify(replacements[node], strict=True) if node in replacements else None

    return rewrite(expr, find_replacement) if replacements else expr
