"""Decomposition of a cost into a sum of terms with constant weights."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.dependence import is_data_conditioned_piecewise, split_constant_factor
from symdescent.analysis.nonsmooth_terms import PairwiseMax
from symdescent.ir.construction import build_piecewise
from symdescent.ir.index_form import IndexForm, IndexSum, Loops


class WeightedTerm(NamedTuple):
    """The sum of `weight * body` over `loops`. `weight` depends on no parameter."""

    weight: sp.Expr
    body: sp.Expr
    loops: Loops


def iterate_weighted_terms(
    form: IndexForm, expr: sp.Expr, *, max_loop_depth: float = math.inf, split_branches: bool = True
) -> Iterator[WeightedTerm]:
    """Expand the sums and constant factors of `expr`, into at most `max_loop_depth` nested loops.

    With `split_branches`, each branch that the data select becomes a term, weighted by its indicator.
    """

    def expand(expr: sp.Expr, weight: sp.Expr, loops: Loops) -> Iterator[WeightedTerm]:
        factor, body = split_constant_factor(form, expr)
        weight *= factor
        if isinstance(body, PairwiseMax):
            yield from expand(body.rewrite_as_sum(), weight, loops)
        elif body.is_Add:
            for term in body.args:
                yield from expand(term, weight, loops)
        elif isinstance(body, IndexSum) and len(loops) < max_loop_depth:
            yield from expand(body.body, weight, (*loops, body.loop))
        elif split_branches and is_data_conditioned_piecewise(form, body):
            for branch in body.args:
                indicator = build_piecewise(*((int(other is branch), other.cond) for other in body.args))
                yield from expand(branch.expr, weight * indicator, loops)
        elif weight != 0:
            yield WeightedTerm(weight, body, loops)

    return expand(expr, sp.S.One, ())
