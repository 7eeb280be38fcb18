"""Writes the two terms of a quotient's derivative over one denominator: (v u′ − u v′)/v²."""

from collections import defaultdict
from collections.abc import Callable

import sympy as sp

from symdescent.derivation.simplification import build_sum_with_hoisted_factors
from symdescent.ir.index_form import IndexSum
from symdescent.ir.traversal import rewrite_bottom_up
from symdescent.transforms.term_matching import remove_factors

type Simplifier = Callable[[sp.Expr], sp.Expr]


def combine_quotient_terms(
    expr: sp.Expr, simplify_numerator: Simplifier = lambda numerator: numerator
) -> sp.Expr:
    """Combine the terms of each sum that are divided by consecutive powers of one base."""
    return rewrite_bottom_up(
        expr,
        lambda node: _put_terms_over_common_denominator(node, simplify_numerator) if node.is_Add else node,
    )


def _put_terms_over_common_denominator(expr: sp.Expr, simplify_numerator: Simplifier) -> sp.Expr:
    terms = sp.Add.make_args(expr)
    divisors = [
        {
            factor
            for factor in sp.Mul.make_args(term)
            if factor.is_Pow and factor.exp.is_Number and factor.exp < 0
        }
        for term in terms
    ]
    all_divisors = set().union(*divisors)
    for lower in sp.ordered(all_divisors):
        higher = sp.Pow(lower.base, lower.exp - 1)
        if higher in all_divisors:
            numerator, others = [], []
            for term, factors in zip(terms, divisors, strict=True):
                if lower in factors:
                    numerator.append(remove_factors(term, lower) * lower.base)
                elif higher in factors:
                    numerator.append(remove_factors(term, higher))
                else:
                    others.append(term)
            return sp.Add(*others, simplify_numerator(sp.Add(*numerator)) * higher)
    return _merge_index_sums_into_quotient(terms, simplify_numerator)


def _merge_index_sums_into_quotient(terms: tuple[sp.Expr, ...], simplify_numerator: Simplifier) -> sp.Expr:
    """Merge the index sums over one loop, if their summands are the terms of a quotient rule."""
    groups = defaultdict(list)
    for term in terms:
        sums = [factor for factor in sp.Mul.make_args(term) if isinstance(factor, IndexSum)]
        if len(sums) == 1:
            groups[sums[0].loop].append((term, remove_factors(term, sums[0]) * sums[0].body))
    for loop, group in groups.items():
        originals, summands = zip(*group, strict=True)
        body = sp.Add(*summands)
        if (
            body.is_Add
            and not (combined := _put_terms_over_common_denominator(body, simplify_numerator)).is_Add
        ):
            terms = (
                *(term for term in terms if term not in originals),
                build_sum_with_hoisted_factors(combined, [loop]),
            )
    return sp.Add(*terms)
