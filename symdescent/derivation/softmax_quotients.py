"""Finds exp(z[j]) / Σₖ exp(z[k]) in a cost, so that a derivation can show it as one intermediate."""

import sympy as sp

from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.index_form import IndexSum, Loops, Reduction, find_free_indices
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions
from symdescent.transforms.term_matching import remove_factors


class _SoftmaxQuotient(sp.Expr):
    """Wraps the quotient, whose factors a product would otherwise absorb."""

    is_commutative = True
    is_number = False


class SoftmaxProgramBuilder(ProgramBuilder):
    """Gives each quotient that `mark_softmax_quotients` marked its own statement."""

    def flatten_to_polynomial(self, expr: sp.Expr, scope: Loops = ()) -> sp.Expr:
        if isinstance(expr, _SoftmaxQuotient):
            return self.flatten_to_reference(expr.args[0], scope)
        return super().flatten_to_polynomial(expr, scope)


def mark_softmax_quotients(expr: sp.Expr) -> sp.Expr:
    """Mark each softmax, also where the normalizer was hoisted out of a weighted sum, as in attention."""
    return rewrite_bottom_up(expr, _mark_quotient_in_product) if expr.has(sp.exp) else expr


def _mark_quotient_in_product(product: sp.Basic) -> sp.Basic:
    if product.is_Mul:
        for factor in product.args:
            normalizer, exponent = factor.as_base_exp()
            if exponent == -1 and isinstance(normalizer, IndexSum) and normalizer.body.func is sp.exp:
                marked = _move_normalizer_under_exp_factor(remove_factors(product, factor), normalizer, ())
                if marked is not None:
                    return _mark_quotient_in_product(marked)
    return product


def _move_normalizer_under_exp_factor(product: sp.Expr, normalizer: IndexSum, loops: Loops) -> sp.Expr | None:
    """Divide the factor that is a term of `normalizer` by it. That factor may be inside index sums."""
    for factor in sp.Mul.make_args(product):
        quotient = None
        if factor.func is sp.exp and _is_term_of_sum(factor, normalizer):
            quotient = _SoftmaxQuotient(factor / _rename_bound_indices(normalizer, loops))
        elif isinstance(factor, IndexSum) and factor.loop.index not in find_free_indices(normalizer):
            body = _move_normalizer_under_exp_factor(factor.body, normalizer, (*loops, factor.loop))
            quotient = None if body is None else IndexSum(body, *factor.loop)
        if quotient is not None:
            return remove_factors(product, factor) * quotient
    return None


def _is_term_of_sum(term: sp.Expr, index_sum: IndexSum) -> bool:
    own_indices = find_free_indices(term) - find_free_indices(index_sum)
    if len(own_indices) != 1:
        return False
    summand = substitute_subexpressions(index_sum.body, {index_sum.loop.index: next(iter(own_indices))})
    return bool(_number_bound_indices(summand) == _number_bound_indices(term))


def _number_bound_indices(expr: sp.Expr) -> sp.Expr:
    """Name the bound indices by their order, so that sums that differ only in those names compare equal."""
    indices = dict.fromkeys(
        node.loop.index for node in sp.preorder_traversal(expr) if isinstance(node, Reduction)
    )
    numbered = {index: sp.Symbol(f"#{number}", integer=True) for number, index in enumerate(indices)}
    return substitute_subexpressions(expr, numbered)


def _rename_bound_indices(normalizer: IndexSum, enclosing_loops: Loops) -> sp.Expr:
    """Prime the indices of `enclosing_loops`, which the sums of `normalizer` must not bind again."""
    primed = {loop.index: sp.Symbol(f"{loop.index.name}''", integer=True) for loop in enclosing_loops}
    return substitute_subexpressions(normalizer, primed)
