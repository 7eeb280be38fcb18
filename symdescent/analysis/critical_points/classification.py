"""Finds the critical points of a cost with scalar parameters, and classifies them by derivative tests."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import mpmath
import sympy as sp

from symdescent.analysis.critical_points.equation_solving import (
    WORKING_DIGITS,
    ZERO_TOLERANCE,
    NoClosedFormError,
    Point,
    evaluate_to_working_digits,
    solve_equations,
)
from symdescent.analysis.interval_arithmetic import compute_value_interval
from symdescent.analysis.sympy_conversion import replace_leaves_with_symbols
from symdescent.ir.index_form import IndexSum, build_sum, find_referenced_names
from symdescent.ir.primitives import PRIMITIVES
from symdescent.ir.scalar_derivatives import differentiate_expression
from symdescent.ir.special_functions import Hypot, SpecialFunction
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions
from symdescent.transforms.power_series import NotSmoothError, Series, SeriesExpander

CriticalPointKind = Literal["minimum", "maximum", "saddle", "undecided"]
_MAX_DERIVATIVE_TEST_ORDER = 12  # of the higher-order derivative test in one variable


class CriticalPointSearchResult(NamedTuple):
    points: list[tuple[tuple[sp.Expr, ...], CriticalPointKind]]
    is_complete: bool
    has_nonsmooth_points: bool


def find_critical_points(
    expr: sp.Expr, parameter_names: tuple[str, ...], signs: Mapping[str, int]
) -> CriticalPointSearchResult | None:
    """Return None if no closed form is found. `signs` has the strict sign, 1 or -1, of some names."""
    expr = rewrite_bottom_up(expr, lambda node: _factor_parameters_out_of_sum(node, parameter_names))
    formula, leaf_by_symbol = replace_leaves_with_symbols(expr)
    if any(
        not leaf.is_Symbol and not find_referenced_names(leaf).isdisjoint(parameter_names)
        for leaf in leaf_by_symbol.values()
    ):
        return None
    symbol_by_name = {leaf.name: symbol for symbol, leaf in leaf_by_symbol.items() if leaf.is_Symbol}
    unknowns = [symbol_by_name.get(name, sp.Dummy(real=True)) for name in parameter_names]
    inverse_substitution = leaf_by_symbol | {
        unknown: sp.Symbol(name, real=True) for unknown, name in zip(unknowns, parameter_names, strict=True)
    }
    signed_constants = {}
    for name, symbol in symbol_by_name.items():
        if name in signs and name not in parameter_names:
            magnitude = sp.Dummy(positive=True)
            signed_constants[symbol] = signs[name] * magnitude
            inverse_substitution[magnitude] = signs[name] * leaf_by_symbol[symbol]
    has_nonsmooth_points = any(_is_nonsmooth_node(node, unknowns) for node in sp.preorder_traversal(formula))
    formula = rewrite_bottom_up(
        substitute_subexpressions(formula, signed_constants), _expand_special_function
    )
    try:
        branches = list(dict.fromkeys(_iterate_smooth_branches(formula, unknowns)))
        branch_solutions = [
            solve_equations([differentiate_expression(branch, unknown) for unknown in unknowns], unknowns)
            for branch in branches
        ]
    except NoClosedFormError:
        return None
    kind_by_coordinates = {}
    for point in itertools.chain.from_iterable(solutions.points for solutions in branch_solutions):
        coordinates = tuple(point[unknown] for unknown in unknowns)
        if len(branches) > 1 and not all(value.is_number for value in coordinates):
            return None  # whether the point lies in its branch depends on the data
        if any(
            name in signs and (signs[name] * value).is_nonpositive
            for name, value in zip(parameter_names, coordinates, strict=True)
        ):
            continue
        if kind := _classify_smooth_critical_point(formula, point) or _classify_point_on_branch_boundary(
            branches, point
        ):
            coordinates = tuple(
                substitute_subexpressions(value, inverse_substitution) for value in coordinates
            )
            kind_by_coordinates[coordinates] = kind
    is_complete = all(solutions.is_complete for solutions in branch_solutions)
    if not (kind_by_coordinates or is_complete):
        return None
    points = sorted(kind_by_coordinates.items(), key=lambda item: _make_point_sort_key(item[0]))
    return CriticalPointSearchResult(points, is_complete, has_nonsmooth_points)


def _make_point_sort_key(coordinates: tuple[sp.Expr, ...]) -> list[tuple[float, str]]:
    return [
        (complex(evaluate_to_working_digits(value)).real, "") if value.is_number else (0.0, str(value))
        for value in coordinates
    ]


def _factor_parameters_out_of_sum(node: sp.Basic, parameter_names: tuple[str, ...]) -> sp.Basic:
    """Expand an index sum into one sum per term, with the parameters hoisted where possible."""
    if not isinstance(node, IndexSum) or find_referenced_names(node).isdisjoint(parameter_names):
        return node
    body, leaf_by_symbol = replace_leaves_with_symbols(rewrite_bottom_up(node.body, _expand_special_function))
    terms = sp.Add.make_args(sp.expand(body))
    return sp.Add(*(build_sum(substitute_subexpressions(term, leaf_by_symbol), node.loop) for term in terms))


def _expand_special_function(node: sp.Basic) -> sp.Basic:
    return node._eval_expand_func() if isinstance(node, SpecialFunction) else node


def _is_nonsmooth_node(node: sp.Basic, unknowns: list[sp.Symbol]) -> bool:
    if node.func is Hypot and any(operand.is_number for operand in node.args):
        return False
    is_nonsmooth_primitive = node.func in PRIMITIVES and PRIMITIVES[node.func].is_nonsmooth
    return (isinstance(node, sp.Piecewise) or is_nonsmooth_primitive) and node.has(*unknowns)


def _iterate_smooth_branches(formula: sp.Expr, unknowns: list[sp.Symbol]) -> Iterator[sp.Expr]:
    """Yield every smooth formula that `formula` may equal locally."""
    for node in sp.preorder_traversal(formula):
        if _is_nonsmooth_node(node, unknowns):
            for value in _list_branch_expressions(node):
                yield from _iterate_smooth_branches(
                    substitute_subexpressions(formula, {node: value}), unknowns
                )
            return
    yield formula


def _list_branch_expressions(node: sp.Expr) -> list[sp.Expr]:
    if isinstance(node, sp.Piecewise):
        return [branch.expr for branch in node.args]
    if isinstance(node, sp.Max | sp.Min):
        return list(node.args)
    if isinstance(node, sp.Abs):
        return [node.args[0], -node.args[0]]
    if isinstance(node, sp.sign | sp.Heaviside):
        return [1, -1 if node.func is sp.sign else 0]
    raise NoClosedFormError


def _classify_smooth_critical_point(formula: sp.Expr, point: Point) -> CriticalPointKind | None:
    """Apply the second derivative test. Return None unless `point` is real, smooth and stationary."""
    if any(value.is_number and value.has(sp.CRootOf, sp.I, sp.LambertW) for value in point.values()):
        point = {unknown: evaluate_to_working_digits(value) for unknown, value in point.items()}
    log_arguments = [substitute_subexpressions(call.args[0], point) for call in formula.atoms(sp.log)]
    is_outside_domain = not formula.has(sp.Piecewise) and any(
        compute_value_interval(argument)[1] <= 0 for argument in log_arguments
    )
    if is_outside_domain or any(value.is_real is False for value in point.values()):
        return None
    seeds = {unknown: {(): value, (index,): sp.S.One} for index, (unknown, value) in enumerate(point.items())}
    try:
        series = SeriesExpander(2, seeds.get).expand_expression(formula)
    except NotSmoothError:
        return None
    if any(_infer_sign(coefficient) for monomial, coefficient in series.items() if len(monomial) == 1):
        return None
    hessian = sp.Matrix(
        len(point), len(point), lambda row, column: _read_hessian_entry_from_series(series, row, column)
    )
    signs = _compute_eigenvalue_signs(hessian)
    if signs == {0} and len(point) == 1:  # the first nonzero derivative decides
        series = SeriesExpander(_MAX_DERIVATIVE_TEST_ORDER, seeds.get).expand_expression(formula)
        for order in range(3, _MAX_DERIVATIVE_TEST_ORDER + 1):
            if (sign := _infer_sign(series.get((0,) * order, sp.S.Zero))) != 0:
                signs = {1, -1} if sign and order % 2 else {sign}
                break
    if {1, -1} <= signs:
        return "saddle"
    if signs == {1}:
        return "minimum"
    return "maximum" if signs == {-1} else "undecided"


def _classify_point_on_branch_boundary(branches: list[sp.Expr], point: Point) -> CriticalPointKind | None:
    """If all branches agree and are stationary, as for |x|**3, the gradient is 0 but no Hessian exists."""
    values = [branch.subs(point) for branch in branches]
    if not all(value.is_real for value in (*values, *point.values())):
        return None
    differences = [value - values[0] for value in values]
    partials = [
        differentiate_expression(branch, unknown).subs(point) for branch in branches for unknown in point
    ]
    return "undecided" if all(value.is_zero for value in (*differences, *partials)) else None


def _read_hessian_entry_from_series(series: Series, row: int, column: int) -> sp.Expr:
    return series.get((min(row, column), max(row, column)), sp.S.Zero) * (2 if row == column else 1)


def _compute_eigenvalue_signs(hessian: sp.Matrix) -> set[int | None]:
    """Return the set of the eigenvalues' signs. It contains None if some are unknown."""
    hessian = hessian.applyfunc(lambda entry: entry if entry.is_number else _expand_and_factor(entry))
    if all(entry.is_number for entry in hessian):
        with mpmath.workdps(WORKING_DIGITS):
            eigenvalues = mpmath.eigsy(
                mpmath.matrix(hessian.evalf(WORKING_DIGITS).tolist()), eigvals_only=True
            )
            tolerance = mpmath.mpf(ZERO_TOLERANCE.evalf()) * max(1, *map(abs, eigenvalues))
            return {int(mpmath.sign(value)) if abs(value) > tolerance else 0 for value in eigenvalues}
    # Jacobi's rule: the ratios of consecutive leading principal minors have the signs of the eigenvalues.
    minor_signs = [1, *(_infer_sign(hessian[:size, :size].det()) for size in range(1, hessian.rows + 1))]
    if all(minor_signs):
        return {previous * current for previous, current in itertools.pairwise(filter(None, minor_signs))}
    return {None, *map(_infer_sign, hessian.diagonal())}


def _expand_and_factor(expr: sp.Expr) -> sp.Expr:
    return sp.factor(sp.expand(expr.doit()))


def _infer_sign(value: sp.Expr) -> int | None:
    """Return None if the sign is unknown. Symbols are assumed generic, so they do not make `value` zero."""
    value = value if value.is_number else _expand_and_factor(value)
    if value.is_number:
        value = value.evalf(WORKING_DIGITS, maxn=2 * WORKING_DIGITS)
        if abs(value) < ZERO_TOLERANCE:
            return 0
        return int(sp.sign(value)) if value.is_Number else None
    low, high = compute_value_interval(value)
    if low >= 0:
        return 1
    return -1 if high <= 0 else None
