"""The real solutions of a system of equations, and whether they are provably all of them."""

import itertools
from typing import NamedTuple

import sympy as sp
from sympy.polys.polyerrors import BasePolynomialError

WORKING_DIGITS = 200
ZERO_TOLERANCE = sp.Rational(1, 10 ** (WORKING_DIGITS // 2))  # allows half the digits to cancel
_SOLVER_ERRORS = (NotImplementedError, BasePolynomialError, TypeError, ValueError, RecursionError)

Point = dict[sp.Symbol, sp.Expr]


class NoClosedFormError(Exception):
    pass


class Solutions(NamedTuple):
    points: list[Point]  # a free unknown maps to itself
    is_complete: bool


class _Root(NamedTuple):
    exact: sp.Expr
    numerical: sp.Expr


def solve_equations(equations: list[sp.Expr], unknowns: list[sp.Symbol]) -> Solutions:
    """Find the common zeros of the numerators of `equations`. A denominator may vanish at some of them."""
    equations = [_remove_nonvanishing_factors(equation, unknowns) for equation in equations if equation != 0]
    if not all(equation.has(*unknowns) for equation in equations):
        return Solutions([], True)
    edges = [edge for equation in equations for edge in itertools.pairwise(filter(equation.has, unknowns))]
    component_solutions = [
        _solve_connected_system([equation for equation in equations if equation.has(*component)], component)
        for component in sp.utilities.iterables.connected_components((unknowns, edges))
    ]
    if Solutions([], True) in component_solutions:
        return Solutions([], True)
    points = [
        {unknown: unknown for unknown in unknowns}
        | {unknown: value for component_point in combination for unknown, value in component_point.items()}
        for combination in itertools.product(*(solutions.points for solutions in component_solutions))
    ]
    return Solutions(points, all(solutions.is_complete for solutions in component_solutions))


def evaluate_to_working_digits(number: sp.Expr) -> sp.Expr:
    """Evaluate to `WORKING_DIGITS`. For a `CRootOf`, the secant method is much faster than `evalf`."""
    roots = {root: root.eval_approx(WORKING_DIGITS) for root in number.atoms(sp.CRootOf)}
    return number.xreplace(roots).evalf(WORKING_DIGITS, chop=ZERO_TOLERANCE)


def _remove_nonvanishing_factors(equation: sp.Expr, unknowns: list[sp.Symbol]) -> sp.Expr:
    """Remove the denominator, the multiplicities and the factors that are never 0."""
    factors = []
    for factor in sp.Mul.make_args(sp.factor(sp.numer(sp.together(equation)))):
        base = factor.base if factor.is_Pow and factor.exp.is_positive else factor
        if base == 0 or (base.has(*unknowns) and base.func is not sp.exp and not base.is_positive):
            factors.append(base)
    return sp.Mul(*factors)


def _solve_connected_system(equations: list[sp.Expr], unknowns: list[sp.Symbol]) -> Solutions:
    if not equations:
        return Solutions([{}], True)
    is_univariate = len(unknowns) == len(equations) == 1
    if all(equation.is_polynomial(*unknowns) for equation in equations):
        polynomials = [sp.Poly(equation, *unknowns) for equation in equations]
        if all(polynomial.total_degree() <= 1 for polynomial in polynomials):
            solution_set = sp.linsolve([polynomial.as_expr() for polynomial in polynomials], unknowns)
            return Solutions([dict(zip(unknowns, values, strict=True)) for values in solution_set], True)
        if all(polynomial.domain.is_Exact and polynomial.domain.is_Numerical for polynomial in polynomials):
            basis = sp.groebner(equations, *unknowns, order="grevlex")
            if basis.exprs == [1]:
                return Solutions([], True)
            if basis.is_zero_dimensional:
                return Solutions(_solve_by_elimination(basis.exprs, unknowns), True)
        elif is_univariate:
            multiplicity_by_root = sp.roots(polynomials[0])
            if sum(multiplicity_by_root.values()) == polynomials[0].degree():
                return Solutions([{unknowns[0]: root} for root in multiplicity_by_root], True)
    elif is_univariate and (roots := _find_all_real_solutions(equations[0], unknowns[0])) is not None:
        return Solutions([{unknowns[0]: root} for root in roots], True)
    try:
        points = sp.solve(equations, unknowns, dict=True)
    except _SOLVER_ERRORS:
        points = []
    if not points:
        raise NoClosedFormError
    return Solutions(points, False)


def _solve_by_elimination(polynomials: list[sp.Expr], unknowns: list[sp.Symbol]) -> list[Point]:
    """Combine the real roots of each unknown's elimination polynomial, and keep the common zeros."""
    points: list[dict[sp.Symbol, _Root]] = [{}]
    triangular_basis = _compute_lex_groebner_basis(polynomials, unknowns)
    for index, unknown in reversed(list(enumerate(unknowns))):
        elimination_order = [*unknowns[:index], *unknowns[index + 1 :], unknown]
        eliminant = sp.Poly(_compute_lex_groebner_basis(polynomials, elimination_order)[-1], unknown)
        roots = [_Root(root, evaluate_to_working_digits(root)) for root in eliminant.sqf_part().real_roots()]
        constraints = [
            polynomial
            for polynomial in triangular_basis
            if polynomial.has(unknown) and not polynomial.has(*unknowns[:index])
        ]
        candidates = [point | {unknown: root} for point in points for root in roots]
        points = [
            point
            for point in candidates
            if all(_is_zero_at_point(constraint, point) for constraint in constraints)
        ]
    return [{unknown: root.exact for unknown, root in point.items()} for point in points]


def _compute_lex_groebner_basis(polynomials: list[sp.Expr], unknowns: list[sp.Symbol]) -> list[sp.Expr]:
    """Convert a grevlex basis by the FGLM algorithm (Faugère, Gianni, Lazard and Mora, 1993)."""
    return sp.groebner(polynomials, *unknowns, order="grevlex", field=True).fglm("lex").exprs


def _is_zero_at_point(polynomial: sp.Expr, point: dict[sp.Symbol, _Root]) -> bool:
    values = {unknown: root.numerical for unknown, root in point.items()}
    terms = [term.xreplace(values) for term in sp.Add.make_args(polynomial)]
    return bool(abs(sum(terms)) <= ZERO_TOLERANCE * sum(map(abs, terms)))


def _find_all_real_solutions(equation: sp.Expr, unknown: sp.Symbol) -> list[sp.Expr] | None:
    """Return all real solutions, with an integer symbol in each periodic family, or None if incomplete."""
    try:
        solution_set = sp.solveset(equation, unknown, sp.S.Reals)
    except _SOLVER_ERRORS:
        return None
    roots = []
    for subset in solution_set.args if isinstance(solution_set, sp.Union) else [solution_set]:
        if isinstance(subset, sp.ImageSet) and subset.base_sets == (sp.S.Integers,):
            roots.append(subset.lamda(sp.Dummy("k", integer=True)))
        elif isinstance(subset, sp.FiniteSet) or subset is sp.S.EmptySet:
            roots += subset.args
        else:
            return None
    return roots
