import math

import pytest
import sympy as sp

from symdescent.ir.construction import build_piecewise
from symdescent.ir.index_form import IndexSum, make_entry, make_scalar
from symdescent.ir.polynomial_degree import compute_polynomial_degree
from symdescent.ir.traversal import map_arguments, rewrite, rewrite_bottom_up, substitute_subexpressions

a, b, t = map(make_scalar, "abt")
i = sp.Symbol("i", integer=True)


def test_unchanged_expression_keeps_its_identity():
    expr = sp.Add(a, a, evaluate=False)
    assert map_arguments(expr, lambda node: node) is expr
    assert rewrite(expr, lambda node, visit: None) is expr


def test_shared_subexpression_is_visited_once():
    expr = a
    for _ in range(10):
        expr = sp.Tuple(expr, expr)
    visited = []
    rewrite(expr, lambda node, visit: visited.append(node))
    assert len(visited) == 11


def test_bottom_up_rewrite_transforms_arguments_first():
    visited = []
    rewrite_bottom_up(sp.sin(sp.cos(a)), lambda node: visited.append(node) or node)
    assert visited == [a, sp.cos(a), sp.sin(sp.cos(a))]


def test_substitution_is_simultaneous():
    assert substitute_subexpressions(a - b**2, {a: b, b: a}) == b - a**2


def test_substitution_changes_subscripts_but_not_array_names():
    assert substitute_subexpressions(make_entry("a", i), {a: b, i: 2}) == make_entry("a", 2)


def test_substitution_preserves_the_floating_point_evaluation_order():
    offset = b - 1700000000.5
    assert substitute_subexpressions(a / 10, {a: offset}).args == (sp.Rational(1, 10), offset)
    assert substitute_subexpressions(sp.exp(a), {a: b - 1000.0}).args == (b - 1000,)


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (sp.exp(t), 0),
        (sp.exp(t) * a + b, 1),
        ((a * b + 1) ** 3, 6),
        ((a + t) ** 2.0, 2),
        (IndexSum(make_entry("a", i) ** 2, i, sp.S.Zero, t), 2),
        (build_piecewise((a**2, t > 0), (b, True)), 2),
        (build_piecewise((a**2, b > 0), (b, True)), math.inf),
        (1 / a, math.inf),
        (a**2.5, math.inf),
        (2**a, math.inf),
    ],
)
def test_polynomial_degree(expr, expected):
    assert compute_polynomial_degree(expr, frozenset("ab")) == expected
