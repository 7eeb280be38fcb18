"""A convexity proof: the rules that it applies, and its conditions on the data."""

import itertools
from collections.abc import Iterable
from typing import Literal, NamedTuple, Protocol

import sympy as sp
from sympy.printing.printer import Printer

from symdescent.analysis.interval_arithmetic import compute_value_interval
from symdescent.ir.index_form import Loop, Loops, find_free_indices, find_references
from symdescent.transforms.term_matching import find_constant_ratio, split_base_and_exponent


class DataCondition(NamedTuple):
    """`expr` is >= 0 or > 0 on every iteration of `loops`, or is the entry of a semidefinite matrix."""

    expr: sp.Expr
    relation: Literal[">=", ">", "semidefinite"] = ">="
    loops: Loops = ()


class Semidefinite(sp.logic.boolalg.Boolean):
    """The proposition that xᵀAx ≥ 0 for all x."""

    def _sympystr(self, printer: Printer) -> str:
        return f"{printer._print(self.args[0])} is positive semidefinite"

    _unicode = _sympystr

    def _latex(self, printer: Printer) -> str:
        return rf"{printer._print(self.args[0])} \succeq 0"


class Proof(NamedTuple):
    rules: tuple[str, ...] = ()  # innermost first
    conditions: tuple[DataCondition, ...] = ()

    def quantify_conditions_over_loop(self, loop: Loop) -> Proof:
        """Return the proof with its conditions required on every iteration of `loop`."""

        def quantify_condition(condition: DataCondition) -> DataCondition:
            indices = find_free_indices(sp.Tuple(condition.expr, *itertools.chain(*condition.loops)))
            if loop.index in indices and condition.relation != "semidefinite":
                return condition._replace(loops=(loop, *condition.loops))
            return condition

        return Proof(self.rules, tuple(map(quantify_condition, self.conditions)))


TRIVIAL_PROOF = Proof()


class ProofContext(Protocol):
    """What the second-derivative tests need from the prover that calls them."""

    def depends_on_parameters(self, expr: sp.Basic) -> bool: ...

    def compute_degree(self, expr: sp.Basic) -> float: ...

    def prove_convex(self, expr: sp.Expr, sign: int = 1) -> Proof | None: ...

    def assume_nonnegative(self, constant: sp.Expr, *, strict: bool = False) -> Proof | None: ...


def combine_proofs(proofs: Iterable[Proof | None], rule: str = "") -> Proof | None:
    """Conjoin `proofs` and append `rule`. Return None if one failed or their conditions are contradictory."""
    rules: dict[str, None] = {}
    conditions: dict[DataCondition, None] = {}
    for proof in proofs:
        if proof is None:
            return None
        rules |= dict.fromkeys(proof.rules)
        conditions |= dict.fromkeys(proof.conditions)
    if _has_contradictory_bounds(conditions):
        return None
    if rule:
        rules[rule] = None
    return Proof(tuple(rules), tuple(conditions))


def assume_nonnegative(constant: sp.Expr, *, strict: bool = False) -> Proof | None:
    """Prove `constant` >= 0 (> 0 if `strict`), or make that a condition on the data. None if it is false."""
    factors = []
    for factor in sp.Mul.make_args(constant):
        low, high = compute_value_interval(factor)
        if low < 0 < high or (strict and low <= 0 <= high):
            base, exponent = split_base_and_exponent(factor)
            factors.append(base if exponent.is_odd else factor)
        elif low < 0:
            factors.append(sp.S.NegativeOne)
    constant = sp.Mul(*factors)
    low, high = compute_value_interval(constant)
    if low > 0 or (low == 0 and not strict):
        return TRIVIAL_PROOF
    if high <= 0 or not find_references(constant):
        return None
    return Proof(conditions=(DataCondition(constant, ">" if strict else ">="),))


def _has_contradictory_bounds(conditions: Iterable[DataCondition]) -> bool:
    """Whether two conditions bound one quantity to an interval with an empty interior."""
    bounds_by_references: dict[frozenset[sp.Expr], list[tuple[sp.Expr, sp.Expr]]] = {}
    for condition in conditions:
        offset, quantity = condition.expr.as_coeff_Add()
        bounds = bounds_by_references.setdefault(frozenset(find_references(quantity)), [])
        for other_offset, other_quantity in bounds:
            ratio = find_constant_ratio(quantity, other_quantity)
            if ratio is not None and ratio < 0 and offset - ratio * other_offset <= 0:
                return True
        bounds.append((offset, quantity))
    return False
