"""The stability rewrites that a derivation prints. Each preserves the value wherever that was defined.

A rule takes a node whose arguments are already rewritten. It returns its name and the new node, or None.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import sympy as sp

from symdescent.ir.primitives import FUNCTION_ALIASES, apply_unevaluated
from symdescent.ir.special_functions import Expm1, Hypot, Log1p, LogAddExp, LogCosh, Sigmoid, Softplus, XLogX
from symdescent.ir.traversal import rewrite_bottom_up
from symdescent.transforms.stability.logarithms import build_log_sum_exp, build_stable_log
from symdescent.transforms.term_matching import (
    ComplementIdentities,
    apply_complement_identity,
    build_exp,
    compute_log_of_constant,
    find_constant_ratio,
    iterate_terms_with_function_factor,
    match_sum_of_exponentials,
    remove_factors,
    simplify_even_power_of_abs,
    split_base_and_exponent,
    split_weight_and_exp_argument,
    try_divide_factors,
    try_extract_root_of_square,
)

type RuleResult = tuple[str, sp.Expr] | None
type RulesByNodeType = dict[type, list[Callable[[sp.Expr], RuleResult]]]

_MAX_PAIRWISE_TERM_COUNT = 8  # bounds the rules whose work is quadratic in the number of terms
_MAX_COEFFICIENT_MAGNITUDE = 1e50  # beyond it or its reciprocal, the exponential factor risks overflow


class Rewrite(NamedTuple):
    rule: str
    before: sp.Expr
    after: sp.Expr


def stabilize_expression(expr: sp.Expr) -> tuple[sp.Expr, list[Rewrite]]:
    """`expr` with stable functions substituted for their unstable definitions, and the rewrites applied."""
    rewrites: list[Rewrite] = []

    def apply_rules(rules: RulesByNodeType, node: sp.Basic) -> sp.Basic:
        if node.func in FUNCTION_ALIASES:
            node = FUNCTION_ALIASES[node.func](*node.args)
        for rule in rules.get(node.func, ()):
            if not node.is_number and (result := rule(node)) and result[1] != node:
                rewrites.append(Rewrite(result[0], node, result[1]))
                return apply_rules(rules, result[1])
        return node

    for rules in _REWRITE_PASSES:
        expr = rewrite_bottom_up(expr, functools.partial(apply_rules, rules))
    return expr, rewrites


def _rewrite_log_by_stable_identities(call: sp.Expr) -> RuleResult:
    argument = call.args[0] + int(call.func is Log1p)
    return build_stable_log(apply_complement_identity(argument, _COMPLEMENT_IDENTITIES_UNDER_LOG) or argument)


def _rewrite_logaddexp_as_softplus(call: sp.Expr) -> RuleResult:
    return "softplus", build_log_sum_exp(list(call.args))


_COMPLEMENT_IDENTITIES: ComplementIdentities = {
    (Sigmoid, 1, -1): lambda u: apply_unevaluated(Sigmoid, -u),
    (Sigmoid, 1, -2): lambda u: -apply_unevaluated(sp.tanh, u / 2),
    (sp.tanh, 1, 1): lambda u: 2 * apply_unevaluated(Sigmoid, 2 * u),
    (sp.tanh, 1, -1): lambda u: 2 * apply_unevaluated(Sigmoid, -2 * u),
    (sp.erf, 1, 1): lambda u: apply_unevaluated(sp.erfc, -u),
    (sp.erf, 1, -1): lambda u: apply_unevaluated(sp.erfc, u),
    (sp.erfc, 1, -1): lambda u: apply_unevaluated(sp.erf, u),
    (sp.erfc, 1, -0.5): lambda u: apply_unevaluated(sp.erfc, -u) / 2,
}
_COMPLEMENT_IDENTITIES_UNDER_LOG = {
    **_COMPLEMENT_IDENTITIES,
    (sp.tanh, 2, -1): lambda u: apply_unevaluated(sp.sech, u) ** 2,
}


def _rewrite_by_complement_identity(pair: sp.Add) -> RuleResult:
    result = apply_complement_identity(pair, _COMPLEMENT_IDENTITIES)
    return None if result is None else ("complement", result)


def _replace_summand_subsets_if_present(
    expr: sp.Add, changes: list[tuple[tuple[sp.Expr, ...], sp.Expr]]
) -> sp.Expr:
    """The sum with groups of its terms replaced. A group applies only if all its terms remain."""
    remaining, added = dict.fromkeys(expr.args), []
    for old, new in changes:
        if all(term in remaining for term in old):
            added.append(new)
            for term in old:
                remaining.pop(term, None)
    return sp.Add(*remaining, *added) if added else expr


def _rewrite_opposite_sigmoids_as_tanh(expr: sp.Add) -> RuleResult:
    changes = [
        ((term, -weight * apply_unevaluated(Sigmoid, -u)), weight * apply_unevaluated(sp.tanh, u / 2))
        for term, weight, call in iterate_terms_with_function_factor(expr, Sigmoid)
        if not (u := call.args[0]).could_extract_minus_sign()
    ]
    return "tanh", _replace_summand_subsets_if_present(expr, changes)


def _merge_opposite_softplus_terms(expr: sp.Add) -> RuleResult:
    """y*softplus(-z) + (1 - y)*softplus(z) is softplus(z) - y*z, whose gradient is the textbook's."""
    terms_by_argument = {
        call.args[0]: (term, weight)
        for term, weight, call in iterate_terms_with_function_factor(expr, Softplus)
    }
    changes = []
    for z, (term, weight) in terms_by_argument.items():
        if -z in terms_by_argument:
            other, label = terms_by_argument[-z]
            total_weight = sp.expand_mul(weight + label, deep=False)
            is_simpler = (sp.count_ops(label), z.could_extract_minus_sign()) <= (sp.count_ops(weight), False)
            label_ratio = (
                try_divide_factors(label, total_weight) if total_weight != 0 and is_simpler else None
            )
            if total_weight == 0 or (label_ratio is not None and not label_ratio.is_number):
                changes.append(((term, other), total_weight * apply_unevaluated(Softplus, z) - label * z))
    return "cross-entropy", _replace_summand_subsets_if_present(expr, changes)


def _rewrite_softmax_loss_as_softplus(expr: sp.Add) -> RuleResult:
    """log(exp(a) + exp(b)) - a is softplus(b - a)."""
    changes, present = [], set(expr.args)
    for term, weight, call in iterate_terms_with_function_factor(expr, Softplus, LogAddExp):
        exponents = [*call.args, sp.S.Zero] if call.func is Softplus else list(call.args)
        for index, a in enumerate(exponents):
            if not a.is_number and set(subtracted := sp.Add.make_args(-weight * a)) <= present:
                others = build_log_sum_exp(exponents[:index] + exponents[index + 1 :])
                changes.append(((term, *subtracted), weight * apply_unevaluated(Softplus, others - a)))
    return "softplus", _replace_summand_subsets_if_present(expr, changes)


def _rewrite_max_abs_as_softplus(expr: sp.Add) -> RuleResult:
    """max(z, 0) + softplus(-|z|), a common form of softplus, has two nonsmooth terms that cancel."""
    changes = []
    for term, weight, call in iterate_terms_with_function_factor(expr, Softplus):
        rate, magnitude = (-call.args[0]).as_coeff_Mul()
        if magnitude.func is sp.Abs and rate > 0:
            for z in (magnitude.args[0], -magnitude.args[0]):
                changes.append(
                    (
                        (term, weight * rate * apply_unevaluated(sp.Max, 0, z)),
                        weight * apply_unevaluated(Softplus, rate * z),
                    )
                )
            smooth = apply_unevaluated(LogCosh, rate * magnitude.args[0] / 2) + sp.log(2)
            changes.append(((term, weight * rate * magnitude / 2), weight * smooth))
    return "softplus", _replace_summand_subsets_if_present(expr, changes)


def _rewrite_power_as_sigmoid_or_softplus(expr: sp.Pow) -> RuleResult:
    base, power = split_base_and_exponent(expr)
    if base.func is Sigmoid and not power.is_Integer:
        return "power of a sigmoid", build_exp(-power * apply_unevaluated(Softplus, -base.args[0]))
    match = match_sum_of_exponentials(base)
    if not match or len(match[1]) != 2 or power.is_Number and power > 0:
        return None
    constant, u = sorted(match[1], key=lambda exponent: not exponent.is_number)
    if not constant.is_number:
        return None
    scale = split_weight_and_exp_argument(next(term for term in base.args if term.is_number))[0] ** power
    if power.is_Integer:
        return "sigmoid", scale * apply_unevaluated(Sigmoid, constant - u) ** -power
    return "softplus", scale * build_exp(power * apply_unevaluated(Softplus, u - constant))


def _contains_nonconstant_terms_of(minuend: sp.Expr, subtrahend: sp.Expr) -> bool:
    """Whether `minuend - subtrahend` only cancels terms, apart from constants."""
    available = minuend.as_coefficients_dict()
    terms = [
        (term, coefficient)
        for term, coefficient in subtrahend.as_coefficients_dict().items()
        if not term.is_number
    ]
    return bool(terms) and all(
        term in available and available[term] / coefficient >= 1 for term, coefficient in terms
    )


def _count_nonconstant_difference_terms(minuend: sp.Expr, candidate: tuple[int, sp.Expr]) -> int:
    return sum(not term.is_number for term in sp.Add.make_args(minuend - candidate[1]))


def _convert_exp_ratios_to_sigmoids(product: sp.Expr) -> sp.Expr:
    """exp(a)/(exp(a) + exp(b)) is sigmoid(a - b), and exp(-u)*sigmoid(u) is sigmoid(-u)."""
    weight, exponent = split_weight_and_exp_argument(product)
    factors, has_changed = [], False
    for factor in sp.Mul.make_args(weight):
        base, power = split_base_and_exponent(factor)
        is_sigmoid = base.func is Sigmoid
        match = (sp.S.One, [sp.S.Zero, -base.args[0]]) if is_sigmoid else match_sum_of_exponentials(base)
        count = int(power if is_sigmoid else -power) if match and power.is_Integer else 0
        scale, exponents = match or (1, [])
        for index, a in sorted(
            enumerate(exponents), key=functools.partial(_count_nonconstant_difference_terms, exponent)
        ):
            for _ in range(_MAX_PAIRWISE_TERM_COUNT):
                if count > 0 and _contains_nonconstant_terms_of(exponent, a):
                    others = build_log_sum_exp(exponents[:index] + exponents[index + 1 :])
                    factors.append(apply_unevaluated(Sigmoid, a - others) / scale)
                    exponent, count, has_changed = exponent - a, count - 1, True
                    factor = base ** (count if is_sigmoid else -count)
        factors.append(factor)
    return sp.Mul(build_exp(exponent), *factors) if has_changed else product


def _rewrite_quotient_as_sigmoid(product: sp.Mul) -> RuleResult:
    bases = [split_base_and_exponent(factor) for factor in product.args]
    if not any(
        base.func is Sigmoid or base.is_Add and power.is_Integer and power < 0 for base, power in bases
    ):
        return None
    if (result := _convert_exp_ratios_to_sigmoids(product)) != product:
        return "sigmoid", result
    for numerator in product.args:
        if numerator.is_Add and len(numerator.args) <= _MAX_PAIRWISE_TERM_COUNT:
            terms = [remove_factors(product, numerator) * term for term in numerator.args]
            if (converted_terms := list(map(_convert_exp_ratios_to_sigmoids, terms))) != terms:
                return "sigmoid", sp.Add(*converted_terms)
    return None


def _rewrite_quotient_as_tanh(product: sp.Mul) -> RuleResult:
    powers = dict(map(split_base_and_exponent, product.args))
    for base, power in powers.items():
        if (
            base.func is sp.sinh
            and power.is_Integer
            and powers.get(cosh := apply_unevaluated(sp.cosh, *base.args)) == -power
        ):
            other_factors = (other ** powers[other] for other in powers if other not in (base, cosh))
            return "tanh", sp.Mul(apply_unevaluated(sp.tanh, *base.args) ** power, *other_factors)
    return None


def _move_extreme_coefficient_into_exponent(product: sp.Mul) -> RuleResult:
    """SymPy writes exp(x - 1000.0) as 5e-435*exp(x)."""
    coefficient, cofactor = product.as_coeff_Mul()
    if (
        not coefficient.is_finite
        or 1 / _MAX_COEFFICIENT_MAGNITUDE < abs(coefficient) < _MAX_COEFFICIENT_MAGNITUDE
    ):
        return None
    weight, exponent = split_weight_and_exp_argument(cofactor)
    if exponent == 0:
        return None
    shift = compute_log_of_constant(abs(coefficient)).evalf(17)
    return "constant into the exponent", sp.sign(coefficient) * weight * build_exp(exponent + shift)


def _rewrite_even_power_of_abs(expr: sp.Pow) -> RuleResult:
    result = simplify_even_power_of_abs(expr)
    return None if result is None else ("even power", result)


def _rewrite_magnitude_test_as_zero_test(condition: sp.Basic) -> RuleResult:
    """|x| > 0 is x != 0, which differentiation treats as excluding a single point."""
    magnitude, zero = (
        (condition.gts, condition.lts) if condition.func in (sp.Gt, sp.Lt) else (condition.lts, condition.gts)
    )
    is_magnitude = (
        magnitude.func is sp.Abs
        or magnitude.is_Pow
        and magnitude.exp.is_Integer
        and magnitude.exp % 2 == 0 < magnitude.exp
    )
    if is_magnitude and zero.is_Number and zero.is_zero:  # is_zero is very slow on a deep expression
        return "condition", apply_unevaluated(
            sp.Ne if condition.func in (sp.Gt, sp.Lt) else sp.Eq, magnitude.args[0], 0
        )
    return None


def _rewrite_equality_as_interval_test(condition: sp.Basic) -> RuleResult:
    """sign(x) == 1 holds on an interval, so it must not be treated as a single point."""
    if not condition.has(sp.sign, sp.floor, sp.ceiling, sp.Heaviside, sp.Max, sp.Min, sp.Piecewise):
        return None
    connective, relations = (sp.And, (sp.Le, sp.Ge)) if condition.func is sp.Eq else (sp.Or, (sp.Lt, sp.Gt))
    return "condition", connective(*(apply_unevaluated(kind, *condition.args) for kind in relations))


def _rewrite_as_expm1_or_sinh(pair: sp.Add) -> RuleResult:
    if len(pair.args) != 2:
        return None
    terms = [split_weight_and_exp_argument(term) for term in pair.args]
    for (weight, a), (other, b) in (terms, terms[::-1]):
        if (
            a != 0
            and (b == 0 or a + b == 0)
            and (multiple := find_constant_ratio(other, weight))
            and (multiple + 1).is_zero
        ):
            return (
                ("expm1", weight * apply_unevaluated(Expm1, a))
                if b == 0
                else ("sinh", 2 * weight * apply_unevaluated(sp.sinh, a))
            )
    return None


def _rewrite_exp_over_expm1(product: sp.Mul) -> RuleResult:
    """exp(u)/expm1(u) is -1/expm1(-u), which does not overflow."""
    for base, power in map(split_base_and_exponent, product.args):
        if base.func is Expm1 and power.is_Integer and power < 0:
            weight, exponent = split_weight_and_exp_argument(product)
            if (
                _contains_nonconstant_terms_of(exponent, u := base.args[0])
                and not u.could_extract_minus_sign()
            ):
                return "expm1", -weight * base * build_exp(exponent - u) / apply_unevaluated(Expm1, -u)
    return None


def _rewrite_as_log1p(call: sp.Expr) -> RuleResult:
    constant, increment = call.args[0].as_coeff_Add()
    return ("log1p", apply_unevaluated(Log1p, increment)) if (constant - 1).is_zero else None


def _rewrite_as_xlogx(product: sp.Mul) -> RuleResult:
    for factor in product.args:
        if factor.func in (sp.log, Log1p) and not factor.is_number:
            x = factor.args[0] + int(factor.func is Log1p)
            if (weight := try_divide_factors(remove_factors(product, factor), x)) is not None:
                return "x log x", weight * apply_unevaluated(XLogX, x)
    return None


def _rewrite_as_hypot(expr: sp.Pow) -> RuleResult:
    base, power = expr.args
    if not (power.is_Number and float(power) % 1 == 0.5):
        return None
    components = list(map(try_extract_root_of_square, sp.Add.make_args(base)))
    return (
        None
        if None in components
        else ("hypot", apply_unevaluated(Hypot if components[1:] else sp.Abs, *components) ** int(2 * power))
    )


# Two passes, because the rules of the second remove the sums that those of the first match.
_REWRITE_PASSES: list[RulesByNodeType] = [
    {
        sp.Add: [
            _rewrite_by_complement_identity,
            _rewrite_opposite_sigmoids_as_tanh,
            _merge_opposite_softplus_terms,
            _rewrite_softmax_loss_as_softplus,
            _rewrite_max_abs_as_softplus,
        ],
        sp.Mul: [
            _move_extreme_coefficient_into_exponent,
            _rewrite_quotient_as_sigmoid,
            _rewrite_quotient_as_tanh,
        ],
        sp.Pow: [_rewrite_power_as_sigmoid_or_softplus, _rewrite_even_power_of_abs],
        sp.log: [_rewrite_log_by_stable_identities],
        Log1p: [_rewrite_log_by_stable_identities],
        LogAddExp: [_rewrite_logaddexp_as_softplus],
        **dict.fromkeys((sp.Lt, sp.Le, sp.Gt, sp.Ge), [_rewrite_magnitude_test_as_zero_test]),
    },
    {
        sp.Add: [_rewrite_as_expm1_or_sinh],
        sp.Mul: [_rewrite_exp_over_expm1, _rewrite_as_xlogx],
        sp.Pow: [_rewrite_as_hypot],
        sp.log: [_rewrite_as_log1p],
        **dict.fromkeys((sp.Eq, sp.Ne), [_rewrite_equality_as_interval_test]),
    },
]
