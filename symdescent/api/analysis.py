"""Analyses of a cost that need no data: its convexity and its critical points."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal

import sympy as sp

from symdescent.analysis.convexity import DataCondition, Proof, prove_convexity
from symdescent.analysis.convexity.proof import Semidefinite
from symdescent.analysis.critical_points.classification import CriticalPointKind
from symdescent.analysis.critical_points.normal_equations import build_and_solve_normal_equations
from symdescent.analysis.critical_points.search import (
    solve_stationarity_equations,
    split_coordinates_by_parameter,
)
from symdescent.api.counterexample import Counterexample, find_convexity_counterexample
from symdescent.api.display import Displayable
from symdescent.derivation.user_symbols import UserSymbolMapper
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm, get_reference_name
from symdescent.ir.polynomial_degree import compute_polynomial_degree
from symdescent.printing.analysis_layout import build_convexity_blocks, build_critical_point_blocks
from symdescent.printing.document import Block, Document, Paragraph
from symdescent.transforms.stability import stabilize_expression

_MAX_UNROLLED_ENTRY_COUNT = 100  # each entry of an array parameter becomes one symbolic unknown
_MAX_SECONDS = 86_400  # one day
_INVERTIBILITY_NOTE = (
    "The formula requires an invertible matrix. Otherwise every solution of the equation is a critical point."
)
_INCOMPLETE_NOTE = "There may be other critical points: the equations were not solved completely."
_NONSMOOTH_NOTE = "Nondifferentiable points have no gradient and are not listed, though one may be a minimum."


@dataclass(frozen=True, repr=False)
class Convexity(Displayable):
    """A cost is "convex" for all data that satisfy `conditions`, or "not convex" on the data of `witness`.

    >>> import symdescent as sd
    >>> convexity = sd.Cost("norm(X @ w - y)^2 + lambda*norm(w, 1)", wrt="w").convexity()
    >>> convexity.verdict, convexity.conditions
    ('convex', [lambda >= 0])
    """

    verdict: Literal["convex", "not convex", "unknown"]
    reason: str
    conditions: list[sp.Basic] = dataclasses.field(default_factory=list)
    witness: Counterexample | None = None

    def _build_document(self) -> Document:
        return build_convexity_blocks(self.verdict, self.reason, self.conditions, self.witness)


@dataclass(frozen=True)
class CriticalPoint:
    """`point` has the parameters by name. `kind` holds for all data that satisfy `conditions`.

    >>> import symdescent as sd
    >>> sd.Cost("(x - 3)^2").critical_points()[0]
    CriticalPoint(point={'x': 3}, kind='minimum', conditions=[], equation=None)
    """

    point: dict[str, sp.Expr]
    kind: CriticalPointKind
    conditions: list[sp.Basic] = dataclasses.field(default_factory=list)
    equation: sp.Eq | None = None  # the normal equation, if `point` is its solution


class CriticalPoints(Displayable, list[CriticalPoint]):
    """A list, which is `complete` if the gradient vanishes nowhere else. `notes` state its limitations.

    >>> import symdescent as sd
    >>> print(sd.Cost("x^3 - 3*x").critical_points())
    maximum at x = −1
    minimum at x = 1
    """

    def __init__(self, points: list[CriticalPoint], complete: bool, notes: list[str]) -> None:
        super().__init__(points)
        self.complete = complete
        self.notes = notes

    def _build_document(self) -> Document:
        blocks: list[Block] = [] if self else ["The gradient is nonzero wherever the cost is smooth."]
        for point in self:
            blocks += build_critical_point_blocks(point.kind, point.point, point.conditions, point.equation)
        return blocks + [Paragraph([note]) for note in self.notes]


def analyze_convexity(form: IndexForm) -> Convexity:
    stabilized_form = _stabilize_form(form)
    if proof := prove_convexity(stabilized_form):
        reason = f"By these rules: {'; '.join(proof.rules)}."
        return Convexity("convex", reason, _list_proof_conditions(proof, form))
    if violation := find_convexity_counterexample(stabilized_form):
        counterexample, (first_cost, midpoint_cost, second_cost) = violation
        reason = (
            f"At the midpoint of two points the cost is {midpoint_cost:.10g}, which exceeds "
            f"{(first_cost + second_cost) / 2:.10g}, the mean of its values at them."
        )
        return Convexity("not convex", reason, witness=counterexample)
    return Convexity("unknown", "No rule proves it convex, and the search found no counterexample.")


def find_critical_points(form: IndexForm, seconds: float) -> CriticalPoints:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= _MAX_SECONDS:
        raise Error(
            f"seconds, the CPU time limit, must be above 0 and at most {_MAX_SECONDS}, not {seconds!r}."
        )
    form = _stabilize_form(form)
    has_array_parameter = any(array.axes for array in form.parameters)
    has_array_data = any(array.axes for array in form.data)
    size = sp.sympify(form.layout.size)
    can_unroll = not has_array_parameter or (size.is_Integer and size <= _MAX_UNROLLED_ENTRY_COUNT)
    if (
        compute_polynomial_degree(form.expr, form.parameter_names) == 2
        and ((has_array_parameter and has_array_data) or not can_unroll)
        and (normal_equations := build_and_solve_normal_equations(form))
    ):
        equation, solution = normal_equations
        point = _classify_undecided_by_convexity(
            form, CriticalPoint(solution, "undecided", equation=equation)
        )
        return CriticalPoints([point], complete=True, notes=[_INVERTIBILITY_NOTE])
    try:
        result = solve_stationarity_equations(form, seconds) if can_unroll else None
    except TimeoutError:
        raise _make_no_closed_form_error(f" within {seconds:g} seconds, which `seconds=` can raise") from None
    if result is None:
        raise _make_no_closed_form_error()
    notes = [] if result.is_complete else [_INCOMPLETE_NOTE]
    if result.has_nonsmooth_points:
        notes.append(_NONSMOOTH_NOTE)
    points = [
        _classify_undecided_by_convexity(
            form, CriticalPoint(split_coordinates_by_parameter(form, coordinates), kind)
        )
        for coordinates, kind in result.points
    ]
    return CriticalPoints(points, result.is_complete, notes)


@functools.lru_cache(maxsize=256)
def _stabilize_form(form: IndexForm) -> IndexForm:
    return dataclasses.replace(form, expr=stabilize_expression(form.expr)[0])


def _list_proof_conditions(proof: Proof, form: IndexForm) -> list[sp.Basic]:
    symbols = UserSymbolMapper(form, form.arrays, {})
    relations = (_convert_condition_to_relation(condition, symbols) for condition in proof.conditions)
    return list(dict.fromkeys(relations))


def _convert_condition_to_relation(condition: DataCondition, symbols: UserSymbolMapper) -> sp.Basic:
    """Move the constant to the right-hand side, as in y <= 1."""
    if condition.relation == "semidefinite":
        sign, matrix_entry = condition.expr.as_coeff_Mul()
        return Semidefinite(sign * symbols.get_symbol(get_reference_name(matrix_entry)))
    constant, quantity = condition.expr.as_coeff_Add()
    sign = -1 if all(term.could_extract_minus_sign() for term in sp.Add.make_args(quantity)) else 1
    relation = condition.relation if sign > 0 else condition.relation.replace(">", "<")
    return sp.Rel(symbols.convert_index_formula(sign * quantity), -sign * constant, relation, evaluate=False)


def _make_no_closed_form_error(detail: str = "") -> Error:
    return Error(
        f"No closed form was found for the critical points{detail}. sd.minimize finds one numerically."
    )


def _classify_undecided_by_convexity(form: IndexForm, point: CriticalPoint) -> CriticalPoint:
    """Resolve an undecided point: it is a minimum if the cost is convex, and a maximum if it is concave."""
    if point.kind == "undecided":
        if proof := prove_convexity(form):
            return dataclasses.replace(point, kind="minimum", conditions=_list_proof_conditions(proof, form))
        if proof := prove_convexity(form, -1):
            return dataclasses.replace(point, kind="maximum", conditions=_list_proof_conditions(proof, form))
    return point
