"""What the start search reads from a model or a likelihood: scalar formulas, and each parameter's role."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.fitting.model import Model
from symdescent.frontend import notation

type Values = np.ndarray | np.float64 | float

PERIODIC_FUNCTIONS = (sp.sin, sp.cos, sp.tan, sp.sinc)
NUMPY_FUNCTIONS = {sp.exp: np.exp, sp.log: np.log, sp.Abs: np.abs, sp.atan: np.arctan}


class Threshold(NamedTuple):
    """A parameter that must stay on one side of a column, as m in log(x - m)."""

    parameter: str
    column: str
    is_lower: bool


@dataclass(frozen=True)
class SearchFormula:
    """The formulas have no sum over the rows, and the entries of a subscripted array are one symbol."""

    balances: tuple[tuple[sp.Expr, sp.Expr], ...]  # in order: a formula, and another of the same magnitude
    response: sp.Expr | None  # the observations that the model predicts
    blocks: tuple[frozenset[str], ...]  # the names in each term that can be resampled alone, such as a peak
    periodic_arguments: tuple[sp.Expr, ...]
    indexed_names: frozenset[str]
    # The rest is set only for a likelihood. A least-squares solver finds its linear parameters itself.
    shape_names: frozenset[str] = frozenset()  # parameters that meet a column in a nonlinear function
    amplitude_names: frozenset[str] = frozenset()  # the others that multiply a block
    positive_names: frozenset[str] = frozenset()  # a in loggamma(a)
    fraction_groups: tuple[tuple[str, ...], ...] = ()  # (p, q) for 1 - p - q
    thresholds: tuple[Threshold, ...] = ()

    @property
    def may_have_local_minima(self) -> bool:
        return bool(self.blocks or self.thresholds)


@functools.lru_cache(maxsize=4096)
def get_free_symbol_names(expr: sp.Basic) -> frozenset[str]:
    return frozenset(symbol.name for symbol in expr.free_symbols if hasattr(symbol, "name"))


def evaluate_approximately(expr: sp.Expr, values: Mapping[str, Values]) -> Values:
    """A name that is not in `values`, and a function that is not in `NUMPY_FUNCTIONS`, evaluate to 1."""
    if expr.is_Symbol:
        return values.get(expr.name, 1.0)
    if expr.is_number:
        return np.float64(expr)
    arguments = (evaluate_approximately(argument, values) for argument in expr.args)
    if expr.is_Add:
        return sum(arguments)
    if expr.is_Mul:
        return math.prod(arguments)
    if expr.is_Pow:
        return np.power(next(arguments), next(arguments))
    if expr.func in NUMPY_FUNCTIONS:
        return NUMPY_FUNCTIONS[expr.func](next(arguments))
    return 1.0


@functools.lru_cache(maxsize=256)
def build_model_search_formula(model: Model) -> SearchFormula:
    indexed_names = _collect_indexed_names(model.residual)
    left, right = model.left, model.right
    if indexed_names:
        left, right = _remove_subscripts(left), _remove_subscripts(right)
    terms = [term for factor in sp.Mul.make_args(right) if factor.is_Add for term in factor.args]
    arguments = _find_periodic_arguments(right)
    blocks = tuple(map(get_free_symbol_names, [*terms, *arguments]))
    return SearchFormula(((right, left), (left, right)), left, blocks, arguments, indexed_names)


@functools.lru_cache(maxsize=256)
def build_likelihood_search_formula(
    cost: sp.Expr, columns: frozenset[str], parameters: frozenset[str]
) -> SearchFormula:
    """Each term of the summand is of order 1 near the optimum, as is (y - m)²/(2s²)."""

    def has_column(expr: sp.Basic) -> bool:
        return not columns.isdisjoint(get_free_symbol_names(expr))

    def find_shape_names(expr: sp.Basic, is_in_logarithm: bool = False) -> frozenset[str]:
        if not has_column(expr):
            return frozenset()
        is_squared_residual = expr.is_Pow and expr.exp == 2 and not is_in_logarithm
        is_in_logarithm = is_in_logarithm or isinstance(expr, sp.log)
        if expr.is_Add or expr.is_Mul or is_squared_residual or isinstance(expr, sp.log):
            return frozenset().union(*(find_shape_names(argument, is_in_logarithm) for argument in expr.args))
        return get_free_symbol_names(expr) & parameters

    summand = _remove_subscripts(cost).replace(
        lambda node: isinstance(node, notation.SumOf | notation.MeanOf) and not node.args[0].is_Matrix,
        lambda node: node.args[0],
    )
    terms = sorted(sp.Add.make_args(summand), key=lambda term: not has_column(term))
    inner_sums = [node for node in _iterate_operands_of_nonlinear_functions(summand) if node.is_Add]
    mixtures = [node for node in inner_sums if find_shape_names(node, True)]
    components = [term for node in mixtures for term in node.args if find_shape_names(term, True)]
    arguments = tuple(
        argument
        for argument in _find_periodic_arguments(summand)
        if get_free_symbol_names(argument) & parameters
    )
    shape_names = find_shape_names(summand)
    blocks = tuple(map(get_free_symbol_names, [*components, *arguments]))
    periodic_products = [node for node in sp.preorder_traversal(summand) if node.is_Mul]
    periodic_products = [
        node for node in periodic_products if any(isinstance(arg, PERIODIC_FUNCTIONS) for arg in node.args)
    ]
    multiplied_names = get_free_symbol_names(sp.Tuple(*components, *periodic_products))
    return SearchFormula(
        balances=tuple((term, sp.S.One) for term in terms),
        response=_find_response(terms, mixtures, columns),
        blocks=blocks,
        periodic_arguments=arguments,
        indexed_names=_collect_indexed_names(cost),
        shape_names=shape_names,
        amplitude_names=multiplied_names & (parameters - shape_names),
        positive_names=_find_gamma_arguments(summand) & parameters,
        fraction_groups=tuple(dict.fromkeys(_find_fraction_groups(mixtures, parameters))),
        thresholds=tuple(dict.fromkeys(_find_thresholds(summand, columns, parameters))),
    )


def _collect_indexed_names(expr: sp.Expr) -> frozenset[str]:
    return frozenset(entry.base.name for entry in expr.atoms(sp.Indexed))


def _remove_subscripts(expr: sp.Expr) -> sp.Expr:
    summand = expr.replace(sp.Sum, lambda term, *_: term)
    return summand.xreplace({entry: sp.Symbol(entry.base.name) for entry in summand.atoms(sp.Indexed)})


def _find_periodic_arguments(expr: sp.Expr) -> tuple[sp.Expr, ...]:
    return tuple(sorted({call.args[0] for call in expr.atoms(*PERIODIC_FUNCTIONS)}, key=str))


def _iterate_operands_of_nonlinear_functions(expr: sp.Expr) -> Iterator[sp.Expr]:
    """The factors of each function's arguments and of each power's base."""
    for node in sp.preorder_traversal(expr):
        if node.is_Function or node.is_Pow:
            for argument in node.args:
                if isinstance(argument, sp.Expr) and not argument.is_Matrix:
                    yield from sp.Mul.make_args(argument)


def _find_response(terms: list[sp.Expr], mixtures: list[sp.Expr], columns: frozenset[str]) -> sp.Expr | None:
    """The column y of y·log(f), y·f or (y - f)²."""
    candidates: Iterable[sp.Expr] = [
        *(factor for term in terms if term.has(sp.log) for factor in sp.Mul.make_args(term)),
        *(term.as_coeff_Mul()[1] for node in mixtures for term in node.args),
        *(factor for term in terms for factor in sp.Mul.make_args(term)),
    ]
    return next((node for node in candidates if node.is_Symbol and node.name in columns), None)


def _find_gamma_arguments(expr: sp.Expr) -> frozenset[str]:
    """log|Γ| is finite at most negative numbers, but they are outside the domain of a density."""
    arguments = [call.args[0].as_coeff_Mul() for call in expr.atoms(sp.loggamma, sp.gamma)]
    return frozenset(symbol.name for factor, symbol in arguments if factor > 0 and symbol.is_Symbol)


def _find_fraction_groups(mixtures: list[sp.Expr], parameters: frozenset[str]) -> Iterator[tuple[str, ...]]:
    """The p and q of a weight 1 - p - q. SymPy may have distributed a number over it."""
    factors = [factor for node in mixtures for term in node.args for factor in sp.Mul.make_args(term)]
    for node in [*mixtures, *factors]:
        constant, terms = node.as_coeff_add()
        if constant != 0:
            symbols = [ratio for term in terms if (ratio := -term / constant).is_Symbol]
            if symbols and all(symbol.name in parameters for symbol in symbols):
                yield tuple(sorted(symbol.name for symbol in symbols))


def _find_thresholds(
    expr: sp.Expr, columns: frozenset[str], parameters: frozenset[str]
) -> Iterator[Threshold]:
    for node in sp.preorder_traversal(expr):
        if not (isinstance(node, sp.log) or (node.is_Pow and not node.exp.is_integer)):
            continue
        for factor in sp.Mul.make_args(node.args[0]):
            if not (factor.is_Add and len(factor.args) == 2):
                continue
            for minuend, term in (factor.args, factor.args[::-1]):
                if minuend.is_Symbol and (subtrahend := -term).is_Symbol:
                    if minuend.name in columns and subtrahend.name in parameters:
                        yield Threshold(subtrahend.name, minuend.name, is_lower=True)
                    elif minuend.name in parameters and subtrahend.name in columns:
                        yield Threshold(minuend.name, subtrahend.name, is_lower=False)
