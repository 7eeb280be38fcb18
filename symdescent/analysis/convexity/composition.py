"""Composition rules for convex functions (Boyd and Vandenberghe, Convex Optimization, 2004, section 3.2).

`sign` is 1 to prove convexity and -1 to prove concavity: the claim is that `sign * expr` is convex.
"""

import functools

import sympy as sp

from symdescent.analysis.convexity.proof import (
    TRIVIAL_PROOF,
    DataCondition,
    Proof,
    assume_nonnegative,
    combine_proofs,
)
from symdescent.analysis.convexity.second_derivatives import prove_by_second_derivatives
from symdescent.analysis.dependence import is_data_conditioned_piecewise
from symdescent.analysis.interval_arithmetic import compute_value_interval
from symdescent.analysis.sympy_conversion import get_declared_signs
from symdescent.ir.index_form import (
    IndexForm,
    IndexSum,
    find_free_indices,
    find_references,
    get_reference_name,
    make_scalar,
)
from symdescent.ir.polynomial_degree import compute_polynomial_degree
from symdescent.ir.primitives import PRIMITIVES, apply_unevaluated
from symdescent.ir.special_functions import Log1p, XLogY
from symdescent.ir.traversal import substitute_subexpressions
from symdescent.transforms.term_matching import split_base_and_exponent

_CURVATURE_NAME_BY_SIGN = {1: "convex", -1: "concave"}


@functools.lru_cache(maxsize=256)
def prove_convexity(form: IndexForm, sign: int = 1) -> Proof | None:
    """Prove a stabilized form convex, or concave for `sign=-1`. None is inconclusive, not a disproof."""
    declared_signs = get_declared_signs(form)
    signed_references = {
        reference: _attach_sign_assumption(reference, declared_signs[get_reference_name(reference)])
        for reference in find_references(form.expr)
        if get_reference_name(reference) in declared_signs and form.depends_on_parameters(reference)
    }
    proof = _ConvexityProver(form).prove_convex(substitute_subexpressions(form.expr, signed_references), sign)
    if proof is None:
        return None
    return proof._replace(rules=proof.rules or ("it is affine",))


def _attach_sign_assumption(reference: sp.Expr, sign: int) -> sp.Expr:
    """Attach a parameter's declared sign, which `minimize` enforces as a bound."""
    symbol = sp.Symbol(get_reference_name(reference), **{"nonnegative" if sign > 0 else "nonpositive": True})
    return sp.IndexedBase(symbol)[reference.indices] if reference.is_Indexed else symbol


class _ConvexityProver:
    def __init__(self, form: IndexForm) -> None:
        self._form = form
        self._size_symbols = set(map(make_scalar, form.sizes))
        self._proof_cache: dict[tuple[sp.Expr, int], Proof | None] = {}

    def depends_on_parameters(self, expr: sp.Basic) -> bool:
        return self._form.depends_on_parameters(expr)

    def compute_degree(self, expr: sp.Basic) -> float:
        return compute_polynomial_degree(expr, self._form.parameter_names)

    def prove_convex(self, expr: sp.Expr, sign: int = 1) -> Proof | None:
        if (expr, sign) not in self._proof_cache:
            self._proof_cache[expr, sign] = self._prove_convex_uncached(expr, sign)
        return self._proof_cache[expr, sign]

    def assume_nonnegative(self, constant: sp.Expr, *, strict: bool = False) -> Proof | None:
        """Like `proof.assume_nonnegative`, using that sizes are positive."""
        factors = sp.Mul.make_args(constant)
        constant = sp.Mul(
            *(factor for factor in factors if split_base_and_exponent(factor)[0] not in self._size_symbols)
        )
        weight_sum = 1 / constant  # in a weighted mean, require it of each weight instead
        if isinstance(weight_sum, IndexSum) and not strict and (proof := assume_nonnegative(weight_sum.body)):
            return proof.quantify_conditions_over_loop(weight_sum.loop)
        return assume_nonnegative(constant, strict=strict)

    def _split_constant_factors(self, product: sp.Expr) -> tuple[sp.Expr, list[sp.Expr]]:
        """Return the product of the constant factors, and the list of the other factors."""
        factors = sp.Mul.make_args(product)
        constant = sp.Mul(*(factor for factor in factors if not self.depends_on_parameters(factor)))
        variable_factors = list(filter(self.depends_on_parameters, factors))
        if len(variable_factors) == 2:  # SymPy writes |u|**3 as u**2*|u|
            (abs_base, abs_exponent), (base, exponent) = sorted(
                map(split_base_and_exponent, variable_factors), key=lambda power: power[0].func is not sp.Abs
            )
            if abs_base.func is sp.Abs and abs_base.args[0] == base and exponent.is_even:
                variable_factors = [sp.Pow(abs_base, abs_exponent + exponent, evaluate=False)]
        return constant, variable_factors

    def _prove_convex_uncached(self, expr: sp.Expr, sign: int) -> Proof | None:
        if self.compute_degree(expr) <= 1:
            return TRIVIAL_PROOF
        proof = self._prove_by_composition(expr, sign)
        if proof is None and sign > 0:
            proof = combine_proofs([self._prove_log_convex(expr)], "a log-convex function is convex")
        if proof is None:
            return prove_by_second_derivatives(sign * expr, self)
        if expr.is_Add and proof.conditions:  # the sum may be convex without its terms' conditions
            joint_proof = prove_by_second_derivatives(sign * expr, self)
            if joint_proof is not None and not joint_proof.conditions:
                return joint_proof
        return proof

    def _prove_by_composition(self, expr: sp.Expr, sign: int) -> Proof | None:
        curvature = _CURVATURE_NAME_BY_SIGN[sign]
        sum_rule = f"a sum of {curvature} terms is {curvature}"
        if expr.is_Add:
            return combine_proofs((self.prove_convex(term, sign) for term in expr.args), sum_rule)
        if isinstance(expr, IndexSum):
            body_proof = self.prove_convex(expr.body, sign)
            if body_proof is None:
                return self._prove_quadratic_form_convex(expr, sign)
            return combine_proofs([body_proof.quantify_conditions_over_loop(expr.loop)], sum_rule)
        if is_data_conditioned_piecewise(self._form, expr):
            branch_proofs = (self.prove_convex(branch.expr, sign) for branch in expr.args)
            return combine_proofs(branch_proofs, f"each branch is {curvature}")
        if expr.is_Mul:
            return self._prove_constant_multiple_convex(expr, sign)
        if expr.is_Pow:
            base, exponent = split_base_and_exponent(expr)
            return self._prove_power_convex(base, exponent, sign)
        if expr.func is XLogY:
            return self.prove_convex(expr.args[0] * apply_unevaluated(sp.log, expr.args[1]), sign)
        if expr.func in (sp.log, Log1p) and sign > 0:
            argument = expr.args[0] + 1 if expr.func is Log1p else expr.args[0]
            rule = "the logarithm of a sum of exponentials of convex terms is convex"
            return combine_proofs([self._prove_log_convex(argument)], rule)
        primitive = PRIMITIVES.get(expr.func)
        if primitive is None or primitive.curvature != curvature:
            return None
        name = primitive.text_names.split()[0] if primitive.text_names else expr.func.__name__
        return self._prove_function_call_convex(name, sign, primitive.monotonicity, expr.args)

    def _prove_constant_multiple_convex(self, product: sp.Expr, sign: int) -> Proof | None:
        constant, factors = self._split_constant_factors(product)
        body = factors[0] if len(factors) == 1 else sp.Mul(*factors)
        if body == product:
            return None
        for constant_sign in (1, -1):
            sign_proof = self.assume_nonnegative(constant_sign * constant)
            if sign_proof is None:
                continue
            if constant_sign < 0:
                rule = "a negative factor reverses the curvature"
            else:
                rule = "a nonnegative factor preserves the curvature" if sign_proof.conditions else ""
            if proof := combine_proofs([self.prove_convex(body, constant_sign * sign), sign_proof], rule):
                return proof
        return None

    def _prove_function_call_convex(
        self, name: str, sign: int, monotonicity: str | None, arguments: tuple[sp.Expr, ...]
    ) -> Proof | None:
        """Apply the composition rule for an outer function with curvature `sign` and that `monotonicity`."""
        curvature = _CURVATURE_NAME_BY_SIGN[sign]
        nonaffine_arguments = [argument for argument in arguments if self.compute_degree(argument) > 1]
        if not nonaffine_arguments:
            return Proof((f"{name} of an affine argument is {curvature}",))
        if monotonicity is None:
            return None
        if monotonicity == "v_shaped":
            rule = f"{name} of a nonnegative convex argument is convex"
            return combine_proofs(map(self._prove_abs_convex, nonaffine_arguments), rule)
        argument_sign, direction = (
            (sign, "nondecreasing") if monotonicity == "rising" else (-sign, "nonincreasing")
        )
        argument_curvature = _CURVATURE_NAME_BY_SIGN[argument_sign]
        rule = f"{name} is {curvature} and {direction}, and its argument is {argument_curvature}"
        return combine_proofs(
            (self.prove_convex(argument, argument_sign) for argument in nonaffine_arguments), rule
        )

    def _prove_abs_convex(self, expr: sp.Expr) -> Proof | None:
        """Prove that |expr| is convex."""
        if self.compute_degree(expr) <= 1:
            return TRIVIAL_PROOF
        attempts = (
            combine_proofs([self.prove_convex(expr, sign), self._prove_has_sign(expr, sign)])
            for sign in (1, -1)
        )
        return next(filter(None, attempts), None)

    def _prove_has_sign(self, expr: sp.Expr, sign: int = 1) -> Proof | None:
        """Prove that `sign * expr` is nonnegative."""
        if compute_value_interval(sign * expr)[0] >= 0:
            return TRIVIAL_PROOF
        if not self.depends_on_parameters(expr):
            return self.assume_nonnegative(sign * expr)
        if expr.is_Add:
            return combine_proofs(self._prove_has_sign(term, sign) for term in expr.args)
        if isinstance(expr, IndexSum):
            body_proof = self._prove_has_sign(expr.body, sign)
            return body_proof and body_proof.quantify_conditions_over_loop(expr.loop)
        if expr.is_Mul:
            constant, factors = self._split_constant_factors(expr)
            return combine_proofs(
                [self.assume_nonnegative(sign * constant), *map(self._prove_has_sign, factors)]
            )
        return None

    def _prove_power_convex(self, base: sp.Expr, exponent: sp.Expr, sign: int) -> Proof | None:
        if self.depends_on_parameters(exponent):
            return None
        name = "a power"
        if exponent.is_number:
            name = "the square" if exponent == 2 else f"the power {exponent}"

        def apply_composition_rule(monotonicity: str) -> Proof | None:
            return self._prove_function_call_convex(name, sign, monotonicity, (base,))

        is_fractional = exponent.is_number and not exponent.is_integer  # the domain is then base >= 0
        if sign < 0:
            return apply_composition_rule("rising") if is_fractional and 0 < exponent < 1 else None
        if exponent.is_number and exponent < 0:
            sign_proof = TRIVIAL_PROOF if is_fractional else self._prove_has_sign(base)
            return combine_proofs([apply_composition_rule("falling"), sign_proof])
        if exponent.is_even or (is_fractional and exponent > 1 and self.compute_degree(base) == 1):
            return apply_composition_rule("v_shaped")
        if (exponent.is_number and exponent < 1) or sp.numer(exponent) == 1:
            order = 1 / exponent
            proofs = [self._prove_root_is_convex_norm(base, order), assume_nonnegative(order - 1)]
            return combine_proofs(proofs, "a norm of convex terms is convex")
        return combine_proofs(
            [apply_composition_rule("v_shaped"), self._prove_has_sign(base), assume_nonnegative(exponent - 1)]
        )

    def _prove_root_is_convex_norm(self, expr: sp.Expr, order: sp.Expr) -> Proof | None:
        """Prove `expr` nonnegative and `expr**(1/order)` convex. By Minkowski, sums preserve this."""
        if not self.depends_on_parameters(expr):
            return self.assume_nonnegative(expr)
        if expr.is_Add:
            return combine_proofs(self._prove_root_is_convex_norm(term, order) for term in expr.args)
        if isinstance(expr, IndexSum):
            body_proof = self._prove_root_is_convex_norm(expr.body, order)
            return body_proof and body_proof.quantify_conditions_over_loop(expr.loop)
        constant, factors = self._split_constant_factors(expr)
        base, exponent = split_base_and_exponent(factors[0])
        if len(factors) > 1 or self.depends_on_parameters(exponent) or (exponent == 1 and constant == 1):
            return None
        if exponent == 1:
            return combine_proofs(
                [self.assume_nonnegative(constant), self._prove_root_is_convex_norm(base, order)]
            )
        return combine_proofs(
            [
                self.assume_nonnegative(constant),
                assume_nonnegative(exponent - order),
                TRIVIAL_PROOF if exponent.is_even else self._prove_has_sign(base),
                self._prove_abs_convex(base),
            ]
        )

    def _prove_log_convex(self, expr: sp.Expr) -> Proof | None:
        """Prove that `expr` is positive with a convex logarithm, or is identically 0."""
        if not self.depends_on_parameters(expr):
            return self.assume_nonnegative(expr)
        if expr.is_Add:
            return combine_proofs(map(self._prove_log_convex, expr.args))
        if expr.is_Mul:
            constant, factors = self._split_constant_factors(expr)
            return combine_proofs([self.assume_nonnegative(constant), *map(self._prove_log_convex, factors)])
        if isinstance(expr, IndexSum):
            body_proof = self._prove_log_convex(expr.body)
            return body_proof and body_proof.quantify_conditions_over_loop(expr.loop)
        if expr.func is sp.exp:
            return self.prove_convex(expr.args[0])
        if not expr.is_Pow:
            return None
        base, exponent = expr.args
        if not self.depends_on_parameters(base):
            logarithm = exponent * apply_unevaluated(sp.log, base)
            return combine_proofs([self.assume_nonnegative(base, strict=True), self.prove_convex(logarithm)])
        if self.depends_on_parameters(exponent):
            return None
        return combine_proofs([self._prove_log_convex(base), assume_nonnegative(exponent)])

    def _prove_quadratic_form_convex(self, outer_sum: IndexSum, sign: int) -> Proof | None:
        """Match Σᵢ u[i] Σⱼ A[i, j] u[j], for an affine u and a data matrix A."""
        factors = sp.Mul.make_args(outer_sum.body)
        if len(factors) != 2:
            return None
        for inner_sum, u in (factors, factors[::-1]):
            if not (
                isinstance(inner_sum, IndexSum)
                and inner_sum.loop.span == outer_sum.loop.span
                and self.compute_degree(u) == 1
            ):
                continue
            i, j = outer_sum.loop.index, inner_sum.loop.index
            matrix_entry, inner_factors = self._split_constant_factors(inner_sum.body)
            if (
                matrix_entry.is_Indexed
                and matrix_entry.indices in ((i, j), (j, i))
                and len(set(self._form.arrays[get_reference_name(matrix_entry)].axes)) == 1
                and j not in find_free_indices(u)
                and not u.has(IndexSum)
                and inner_factors == [substitute_subexpressions(u, {i: j})]
            ):
                rule = f"a quadratic form is {_CURVATURE_NAME_BY_SIGN[sign]} where its matrix is semidefinite"
                return Proof((rule,), (DataCondition(sign * matrix_entry, "semidefinite"),))
        return None
