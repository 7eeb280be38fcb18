"""Guards against overflow, underflow and cancellation in a kernel: shifts, scales and log-domain products."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

import sympy as sp

from symdescent.ir.index_form import IndexMaxShift, IndexProduct, IndexSum, Reduction, find_free_indices
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.special_functions import (
    MAX_PAIRWISE_LOGADDEXP_TERMS,
    CrossEntropy,
    GammaSign,
    Hypot,
    IsZero,
    Log1p,
    LogAbs,
    LogAbsGamma,
    LogAddExp,
    OpaqueQuotient,
    PowerOfTwoScale,
    PowerSign,
    Select,
    Sigmoid,
    SigmoidResidual,
    Softplus,
    StableHypot,
    ZeroSafeProduct,
)
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions
from symdescent.transforms.stability.differences import guard_differences
from symdescent.transforms.stability.indeterminate_forms import (
    guard_cancellation_near_zero,
    guard_even_function_of_abs_or_sqrt,
    guard_zero_times_log,
)
from symdescent.transforms.stability.root_limits import guard_derivatives_at_roots
from symdescent.transforms.stability.series_guards import guard_cancellation_by_series
from symdescent.transforms.stability.softmax import SoftmaxRewriter, expand_log_of_softmax
from symdescent.transforms.term_matching import (
    build_exp,
    iterate_terms_with_function_factor,
    remove_factors,
    try_divide_factors,
    try_extract_root_of_square,
)

_MAX_PRODUCT_FACTOR_COUNT = 12  # the product rule is quadratic in the number of factors
# Each function as a product of powers of gamma functions: their arguments and exponents.
_GAMMA_DECOMPOSITIONS: dict[type, Callable[..., list[tuple[sp.Expr, int]]]] = {
    sp.gamma: lambda x: [(x, 1)],
    sp.factorial: lambda n: [(n + 1, 1)],
    sp.beta: lambda a, b: [(a, 1), (b, 1), (a + b, -1)],
    sp.binomial: lambda n, k: [(n + 1, 1), (k + 1, -1), (n - k + 1, -1)],
}


@functools.lru_cache(maxsize=1024)
def insert_numerical_guards(expr: sp.Expr, parameters: frozenset[str], order: int) -> sp.Expr:
    """A stabilised index form as kernels compute it, with no `IndexProduct`.

    It has the same value, and the same derivatives by the parameters up to `order`, which is at most 2.
    """
    expr = guard_differences(_guard_cancellation_and_log_domain(expr), parameters)
    if order:
        expr = guard_derivatives_at_roots(expr, parameters, order)
    return _guard_against_overflow(expr, order > 1)


@functools.lru_cache(maxsize=1024)
def _guard_cancellation_and_log_domain(expr: sp.Expr) -> sp.Expr:
    def guard_node(node: sp.Basic) -> sp.Basic:
        node = guard_cancellation_near_zero(_fuse_cross_entropy(node) if node.is_Add else node)
        return _expand_log_of_overflow_prone_product(expand_log_of_softmax(node))

    expr = guard_cancellation_by_series(expr)
    return guard_zero_times_log(
        rewrite_bottom_up(rewrite_bottom_up(expr, guard_node), guard_even_function_of_abs_or_sqrt)
    )


@functools.lru_cache(maxsize=1024)
def _guard_against_overflow(expr: sp.Expr, is_second_order: bool) -> sp.Expr:
    rename_indices = functools.cache(functools.partial(_rename_bound_indices, itertools.count()))
    softmax_rewriter = SoftmaxRewriter(rename_indices, is_second_order)

    def guard_node(node: sp.Basic) -> sp.Basic:
        if node.is_number:
            return node
        if node.is_Add:
            return (
                _fuse_sigmoid_residual(node)
                if (fused := softmax_rewriter.fuse_softmax_or_logsumexp_difference(node)) is node
                else fused
            )
        if node.is_Mul:
            return _nest_long_product_in_halves(
                softmax_rewriter.stabilize_softmax_quotient(_merge_exponential_factors(node))
            )
        if node.func is LogAddExp and len(node.args) > MAX_PAIRWISE_LOGADDEXP_TERMS:
            node = apply_unevaluated(sp.log, sp.Add(*map(build_exp, node.args)))
        if node.func in (sp.log, Log1p):
            return softmax_rewriter.stabilize_log_sum_exp(node)
        if node.is_Pow or node.func is Hypot:
            return _rescale_norm(node, rename_indices)
        if isinstance(node, IndexProduct):
            return _rewrite_product_in_log_domain(
                node,
                _build_smallest_factor_indicator(node, rename_indices)
                if is_second_order
                else IsZero(node.body),
            )
        return node

    return rewrite_bottom_up(expr, guard_node)


def _rename_bound_indices(counter: Iterator[int], expr: sp.Expr) -> sp.Expr:
    """`expr` with fresh bound indices (alpha conversion), so that it can nest inside its own source."""

    def rename_index(node: sp.Basic) -> sp.Basic:
        if not isinstance(node, Reduction):
            return node
        index, first, last = node.loop
        fresh_index = sp.Dummy(index.name, dummy_index=next(counter), integer=True)
        return node.func(substitute_subexpressions(node.body, {index: fresh_index}), fresh_index, first, last)

    return rewrite_bottom_up(expr, rename_index)


def _fuse_cross_entropy(expr: sp.Add) -> sp.Expr:
    """softplus(z) - y*z suffers cancellation where the prediction is confident and correct."""
    terms, losses = dict.fromkeys(expr.args), []
    terms_by_factor = defaultdict(list)
    for term in terms:
        for factor in sp.Mul.make_args(term):
            terms_by_factor[_make_scale_invariant_key(factor)].append(term)
    for term, weight, call in iterate_terms_with_function_factor(expr, Softplus):
        z = call.args[0]
        for other in min(
            (
                terms_by_factor[_make_scale_invariant_key(z_factor)]
                for z_factor in sp.Mul.make_args(z.as_coeff_Mul()[1])
            ),
            key=len,
        ):
            label = (
                try_divide_factors(other, z) if term in terms and other in terms and other != term else None
            )
            if label is not None and (y := try_divide_factors(-label, weight)) is not None:
                losses.append(weight * CrossEntropy(z, y))
                del terms[term], terms[other]
    return sp.Add(*terms, *losses) if losses else expr


def _fuse_sigmoid_residual(expr: sp.Add) -> sp.Expr:
    """sigmoid(z) - y suffers cancellation where the prediction is confident and correct."""
    for term, weight, call in iterate_terms_with_function_factor(expr, Sigmoid):
        if len(expr.args) == 2 and weight.is_Number and abs(float(weight)) == 1:
            return weight * SigmoidResidual(call.args[0], weight * (term - expr))
    return expr


def _make_scale_invariant_key(factor: sp.Expr) -> frozenset[sp.Expr]:
    """The same for factors that differ only by a number."""
    return frozenset(factor.as_coefficients_dict())


def _merge_exponential_factors(product: sp.Mul) -> sp.Expr:
    """exp(a)/exp(b) may evaluate to inf/inf. Factors with different indices stay in separate loops."""
    groups = defaultdict(list)
    for factor in product.args:
        if factor.func is sp.exp:
            groups[find_free_indices(factor)].append(factor)
    for group in groups.values():
        if len(group) > 1:
            product = remove_factors(product, *group) * build_exp(
                sp.Add(*(factor.args[0] for factor in group))
            )
    return product


def _nest_long_product_in_halves(product: sp.Expr) -> sp.Expr:
    """The product rule repeats a product once for each factor, so a long one is split in halves."""
    factors = sp.Mul.make_args(product)
    if len(factors) <= _MAX_PRODUCT_FACTOR_COUNT:
        return product
    return sp.Mul(
        *(
            OpaqueQuotient(_nest_long_product_in_halves(sp.Mul(*half)), 1)
            for half in (factors[::2], factors[1::2])
        )
    )


def _estimate_largest_norm_component(squares: sp.Expr) -> sp.Expr | None:
    """An estimate of the largest component of a sum of squares. None for any other expression."""
    if squares.is_Add:
        estimates = list(map(_estimate_largest_norm_component, squares.args))
        return None if None in estimates else PowerOfTwoScale(*estimates)
    if (inner := _find_single_sum_factor(squares)) is None:
        return try_extract_root_of_square(squares)
    largest = _estimate_largest_norm_component(inner.body)
    return None if largest is None else IndexMaxShift(apply_unevaluated(sp.Abs, largest), *inner.loop)


def _find_single_sum_factor(term: sp.Expr) -> IndexSum | None:
    factors = [factor for factor in sp.Mul.make_args(term) if isinstance(factor, IndexSum)]
    return factors[0] if len(factors) == 1 else None


def _divide_squared_bases_by_scale(squares: sp.Expr, scale: sp.Expr) -> sp.Expr:
    if squares.is_Add:
        return sp.Add(*(_divide_squared_bases_by_scale(term, scale) for term in squares.args))
    if (inner := _find_single_sum_factor(squares)) is None:
        return OpaqueQuotient(try_extract_root_of_square(squares), scale) ** 2
    return remove_factors(squares, inner) * IndexSum(
        _divide_squared_bases_by_scale(inner.body, scale), *inner.loop
    )


def _rescale_norm(norm: sp.Expr, rename_indices: Callable[[sp.Expr], sp.Expr]) -> sp.Expr:
    if norm.func is Hypot:
        if len(norm.args) == 2:
            return StableHypot(*norm.args)
        scale = rename_indices(PowerOfTwoScale(*norm.args))
        return scale * sp.sqrt(sp.Add(*(OpaqueQuotient(component, scale) ** 2 for component in norm.args)))
    squares, power = norm.args
    if (
        not (power.is_Number and abs(float(power)) == 0.5 and squares.has(IndexSum))
        or (largest := _estimate_largest_norm_component(squares)) is None
    ):
        return norm
    scale = rename_indices(largest if largest.func is PowerOfTwoScale else PowerOfTwoScale(largest))
    return scale ** int(2 * power) * _divide_squared_bases_by_scale(squares, scale) ** power


def _expand_log_of_overflow_prone_product(call: sp.Basic) -> sp.Basic:
    """Likelihoods multiply factors that overflow or underflow, though their logarithms are in range."""
    if call.func is not sp.log or not any(map(_is_overflow_prone_factor, sp.Mul.make_args(call.args[0]))):
        return call
    log_abs, sign = _split_log_abs_and_sign(call.args[0])
    return log_abs + apply_unevaluated(sp.log, sign)  # the second term is 0, or NaN outside the domain


def _is_overflow_prone_factor(factor: sp.Expr) -> bool:
    if factor.is_Pow:
        return not factor.exp.is_number or _is_overflow_prone_factor(factor.base)
    return isinstance(factor, IndexProduct) or factor.func in _GAMMA_DECOMPOSITIONS


def _split_log_abs_and_sign(expr: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    if expr.is_number and expr.is_positive:
        return sp.log(expr), sp.S.One
    if expr.func is sp.exp:
        return expr.args[0], sp.S.One
    if expr.is_Mul:
        log_magnitudes, signs = zip(*map(_split_log_abs_and_sign, expr.args), strict=True)
        return sp.Add(*log_magnitudes), sp.Mul(*signs)
    if expr.is_Pow:
        log_abs, sign = _split_log_abs_and_sign(expr.base)
        log_abs = expr.exp * log_abs if expr.exp.is_number else ZeroSafeProduct(expr.exp, log_abs)
        return log_abs, sign if sign == 1 else PowerSign(sign, expr.exp)
    if isinstance(expr, IndexProduct):
        log_abs, sign = _split_log_abs_and_sign(expr.body)
        return IndexSum(log_abs, *expr.loop), sign if sign == 1 else PowerSign(
            -1, IndexSum((1 - sign) / 2, *expr.loop)
        )
    if expr.func in _GAMMA_DECOMPOSITIONS:
        gammas = _GAMMA_DECOMPOSITIONS[expr.func](*expr.args)
        return sp.Add(*(power * LogAbsGamma(x) for x, power in gammas)), sp.Mul(
            *(GammaSign(x) for x, _ in gammas)
        )
    return LogAbs(expr), PowerSign(expr, 1)


def _build_smallest_factor_indicator(
    product: IndexProduct, rename_indices: Callable[[sp.Expr], sp.Expr]
) -> sp.Expr:
    """1 for the factors that are 0, or else for the smallest, whose logarithm has the most curvature."""
    magnitude = apply_unevaluated(sp.Abs, product.body)
    smallest = -rename_indices(IndexMaxShift(-magnitude, *product.loop))
    is_smallest = IsZero(magnitude - smallest)
    return is_smallest * Select(
        IsZero(smallest), 1, IsZero(rename_indices(IndexSum(is_smallest, *product.loop)) - 1)
    )


def _rewrite_product_in_log_domain(product: IndexProduct, is_zero: sp.Expr) -> sp.Expr:
    """Evaluate a product in the log domain, except for the factors that `is_zero` selects.

    It selects the zero factors, or any single one. With three zeros, the first two derivatives are 0 too.
    """
    factor, loop = product.body, product.loop
    log_abs, sign = _split_log_abs_and_sign(IndexProduct((1 - is_zero) * factor + is_zero, *loop))
    zero_count, zero_sum, zero_square_sum = (
        IndexSum(summand, *loop)
        for summand in (is_zero, ZeroSafeProduct(is_zero, factor), ZeroSafeProduct(is_zero, factor**2))
    )
    zero_product = (
        IsZero(zero_count)
        + IsZero(zero_count - 1) * zero_sum
        + IsZero(zero_count - 2) * (zero_sum**2 - zero_square_sum) / 2
    )
    return sign * ZeroSafeProduct(zero_product, build_exp(log_abs))
