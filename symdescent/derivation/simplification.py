"""Local algebraic simplifications of derivative formulas. None expands a product."""

import functools
from collections import defaultdict
from collections.abc import Iterable

import sympy as sp

from symdescent.derivation.nodes import KroneckerDeltaEntry
from symdescent.ir.construction import build_piecewise
from symdescent.ir.index_form import IndexSum, Loop, find_free_indices
from symdescent.ir.special_functions import Sigmoid
from symdescent.transforms.term_matching import remove_factors

_CANCELLED_EXPONENTS = range(2, 99)  # the integer powers of u against which sign(u) = |u|/u is cancelled


def multiply_with_sigmoid_and_sign_rules(operands: Iterable[sp.Expr]) -> sp.Expr:
    """Multiply `operands`, with σ(u)·σ(−u) = σ(u)·(1 − σ(u)) and u·sign(u) = |u|."""
    factors = [factor for operand in operands for factor in split_into_factors(operand)]
    for index, factor in enumerate(factors):
        base, exponent = factor.as_base_exp()
        if base.func is Sigmoid and base.args[0].could_extract_minus_sign():
            complement = Sigmoid(-base.args[0], evaluate=False)
            if any(other.as_base_exp()[0] == complement for other in factors):
                factors[index] = (1 - complement) ** exponent
        elif factor.func is sp.sign:
            u = factor.args[0]
            if any(
                other == u or (other.is_Pow and other.base == u and other.exp in _CANCELLED_EXPONENTS)
                for other in factors
            ):
                factors[index] = sp.Abs(u, evaluate=False) / u
    return sp.Mul(*factors)


def add_and_merge_similar_terms(operands: Iterable[sp.Expr]) -> sp.Expr:
    """Add `operands`, merging Piecewise terms with equal conditions and index sums with a common factor."""
    terms = []
    piecewise_groups, sum_groups = defaultdict(list), defaultdict(list)
    for term in sp.Add.make_args(sp.Add(*operands)):
        factors = sp.Mul.make_args(term)
        node = next((factor for factor in factors if isinstance(factor, sp.Piecewise | IndexSum)), None)
        if node is None:
            terms.append(term)
            continue
        coefficient = remove_factors(term, node)
        if isinstance(node, sp.Piecewise):
            piecewise_groups[tuple(branch.cond for branch in node.args)].append((coefficient, node))
        else:
            symbolic_factors = frozenset(
                factor
                for factor in sp.Mul.make_args(coefficient)
                if not (factor.is_Number or isinstance(factor, KroneckerDeltaEntry))
            )
            sum_groups[node.loop, symbolic_factors].append((coefficient, node))
    for conditions, group in piecewise_groups.items():
        if len(group) > 1:
            values = (
                add_and_merge_similar_terms(
                    coefficient * node.args[index].expr for coefficient, node in group
                )
                for index in range(len(conditions))
            )
            group = [(sp.S.One, build_piecewise(*zip(values, conditions, strict=True)))]
        terms += [coefficient * node for coefficient, node in group]
    for (loop, _), group in sum_groups.items():
        if len(group) > 1 and set.intersection(*(set(sp.Mul.make_args(node.body)) for _, node in group)):
            body = sp.Add(*(coefficient * node.body for coefficient, node in group))
            terms.append(build_sum_with_hoisted_factors(body, [loop]))
        else:
            terms += [coefficient * node for coefficient, node in group]
    return sp.Add(*terms)


def build_sum_with_hoisted_factors(body: sp.Expr, loops: Iterable[Loop]) -> sp.Expr:
    """Sum `body` over `loops`, outermost first, and hoist its loop-invariant factors.

    Unlike `build_sum`, this also hoists the common factors of a sum's terms, and assumes non-empty loops.
    """
    for loop in reversed(tuple(loops)):
        if body == 0:
            break
        factors = split_into_factors(body)
        loop_factors = [factor for factor in factors if loop.index in find_free_indices(factor)]
        is_count = not loop_factors and not find_free_indices(loop.length)
        index_sum = loop.length if is_count else IndexSum(sp.Mul(*loop_factors), *loop)
        body = sp.Mul(*(factor for factor in factors if factor not in loop_factors), index_sum)
    return body


@functools.lru_cache(maxsize=2**14)
def split_into_factors(expr: sp.Expr) -> tuple[sp.Expr, ...]:
    """Return the factors of `expr`, with the common factors of each sum's terms factored out."""
    if expr.is_Mul:
        return tuple(factor for operand in expr.args for factor in split_into_factors(operand))
    if not expr.is_Add:
        return (expr,)
    coefficients, monomials = zip(*(term.as_coeff_Mul() for term in expr.args), strict=True)
    scale = abs(coefficients[0]) if len(set(map(abs, coefficients))) == 1 else sp.S.One
    if all(coefficient.is_Integer for coefficient in coefficients):
        scale = sp.Integer(sp.igcd(*coefficients))
    if all(coefficient.is_negative for coefficient in coefficients):
        scale = -scale
    factor_lists = list(map(sp.Mul.make_args, monomials))
    common_factors = [factor for factor in factor_lists[0] if all(factor in other for other in factor_lists)]
    if scale == 1 and not common_factors:
        return (expr,)
    terms = (
        sp.Mul(coefficient / scale, *(factor for factor in factors if factor not in common_factors))
        for coefficient, factors in zip(coefficients, factor_lists, strict=True)
    )
    return scale, *common_factors, sp.Add(*terms)
