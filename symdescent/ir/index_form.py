"""The index form: a cost as a scalar SymPy expression over entries of named arrays.

Every notation is lowered to it. Scalars are real symbols, entries are `Indexed`, indices are integer
symbols, and sums are `IndexSum`. Sizes stay symbolic. A scalar or an entry is called a reference.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import sympy as sp

from symdescent.ir.parameter_layout import ParameterLayout

Span = tuple[sp.Expr, sp.Expr]  # the first and the last index, inclusive
_INDEX_LETTERS = "ijklmpqrst"


@functools.lru_cache(maxsize=4096)
def make_scalar(name: str) -> sp.Symbol:
    return sp.Symbol(name, real=True)


@functools.lru_cache(maxsize=4096)
def _make_indexed_base(name: str) -> sp.IndexedBase:
    return sp.IndexedBase(make_scalar(name))


def make_entry(name: str, *subscripts: sp.Expr | int) -> sp.Expr:
    """`name[subscripts]`, or the scalar `name`."""
    return _make_indexed_base(name)[subscripts] if subscripts else make_scalar(name)


def get_reference_name(reference: sp.Expr) -> str:
    return reference.base.name if reference.is_Indexed else reference.name


def get_subscripts(reference: sp.Expr) -> tuple[sp.Expr, ...]:
    return tuple(reference.indices) if reference.is_Indexed else ()


class Loop(NamedTuple):
    index: sp.Symbol
    first: sp.Expr
    last: sp.Expr

    @property
    def span(self) -> Span:
        return self.first, self.last

    @property
    def length(self) -> sp.Expr:
        return self.last - self.first + 1


Loops = tuple[Loop, ...]  # a loop nest, outermost first


class Reduction(sp.Expr):
    """`Reduction(body, index, first, last)`. Unlike `sympy.Sum`, it never rearranges its body."""

    is_commutative = True
    is_real = True
    is_number = False

    @property
    def body(self) -> sp.Expr:
        return self.args[0]

    @property
    def loop(self) -> Loop:
        return Loop(*self.args[1:])

    @property
    def free_symbols(self) -> set[sp.Basic]:
        index, first, last = self.loop
        return (self.body.free_symbols - {index}) | first.free_symbols | last.free_symbols


class IndexSum(Reduction):
    """A sum over an index."""


class IndexProduct(Reduction):
    """A product over an index."""


class IndexMaxShift(Reduction):
    """A maximum that is constant under differentiation, for a shift that cancels, as in log-sum-exp."""


def build_sum(body: sp.Expr, *loops: Loop) -> sp.Expr:
    """The sum of `body` over `loops`, outermost first, with loop-invariant factors hoisted."""
    for loop in reversed(loops):
        factors = sp.Mul.make_args(body)
        varying = [factor for factor in factors if loop.index in find_free_indices(factor)]
        invariant = [factor for factor in factors if loop.index not in find_free_indices(factor)]
        length = loop.length
        if not varying and (length.is_Symbol or length.is_positive) and not find_free_indices(length):
            body *= length
        else:
            body = sp.Mul(*invariant) * IndexSum(sp.Mul(*varying), *loop)
    return body


@functools.lru_cache(maxsize=2**16)
def find_free_indices(expr: sp.Basic) -> frozenset[sp.Symbol]:
    if expr.is_Symbol and not expr.args:
        return frozenset([expr] if expr.is_integer else [])
    children = get_subscripts(expr) if expr.is_Indexed else expr.args
    indices = frozenset().union(*map(find_free_indices, children))
    return indices - {expr.loop.index} if isinstance(expr, Reduction) else indices


def find_limit_indices(*loops: Loop) -> frozenset[sp.Symbol]:
    """The indices on which the limits of `loops` depend. Empty for a rectangular loop nest."""
    return frozenset().union(*(find_free_indices(limit) for loop in loops for limit in loop.span))


@functools.lru_cache(maxsize=2**16)
def find_references(expr: sp.Basic) -> tuple[sp.Expr, ...]:
    """The distinct scalars and entries in `expr` and its subscripts, in preorder. Indices are excluded."""
    if expr.is_Indexed:
        return tuple(dict.fromkeys([expr, *itertools.chain(*map(find_references, expr.indices))]))
    if expr.is_Symbol:
        return () if expr.is_integer else (expr,)
    return tuple(dict.fromkeys(itertools.chain(*map(find_references, expr.args))))


def find_referenced_names(expr: sp.Basic) -> set[str]:
    return {get_reference_name(reference) for reference in find_references(expr)}


@dataclass(frozen=True)
class ArrayDeclaration:
    """A named array, with the span of indices along each axis. A scalar has no axes."""

    name: str
    axes: tuple[Span, ...] = ()

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        return tuple(last - first + 1 for first, last in self.axes)

    @property
    def size(self) -> sp.Expr:
        return sp.Mul(*self.shape)


class NameGenerator:
    """Generates names that collide with none of the user's. Loops over one span reuse the same indices."""

    def __init__(
        self, used_names: Collection[str], indices_by_span: Mapping[Span, list[sp.Symbol]] | None = None
    ) -> None:
        self.indices_by_span = {span: list(indices) for span, indices in (indices_by_span or {}).items()}
        index_names = (index.name for indices in self.indices_by_span.values() for index in indices)
        self.used_names = {*used_names, *index_names}
        self._next_suffixes: dict[str, int] = {}

    def copy(self) -> NameGenerator:
        return NameGenerator(self.used_names, self.indices_by_span)

    def generate_name(self, *candidates: str) -> str:
        """The first unused candidate, or else the first candidate with a numeric suffix."""
        stem = candidates[0]
        name = next((name for name in candidates if name not in self.used_names), stem)
        while name in self.used_names:
            suffix = self._next_suffixes.get(stem, 2)
            self._next_suffixes[stem] = suffix + 1
            name = f"{stem}{suffix}"
        self.used_names.add(name)
        return name

    def make_loop(self, span: Span, avoid: Collection[sp.Symbol] = (), preferred_name: str = "i") -> Loop:
        """A loop over `span`, by the first of its indices that is not in `avoid`."""
        indices = self.indices_by_span.setdefault(span, [])
        if all(index in avoid for index in indices):
            indices.append(sp.Symbol(self.generate_name(preferred_name, *_INDEX_LETTERS), integer=True))
        return Loop(next(index for index in indices if index not in avoid), *span)

    def make_loops(self, spans: Iterable[Span], avoid: Collection[sp.Symbol] = ()) -> Loops:
        """Nested loops over `spans`, by distinct indices."""
        loops: Loops = ()
        for span in spans:
            loops += (self.make_loop(span, [*avoid, *(loop.index for loop in loops)]),)
        return loops


class ExpressionBlock(NamedTuple):
    """An array-valued expression, such as a vector of residuals: one value for each iteration of `loops`."""

    expr: sp.Expr
    loops: Loops = ()


@dataclass(frozen=True, eq=False)
class IndexForm:
    """A cost in index form, with the declaration of each of its names. Forms compare by identity."""

    expr: sp.Expr
    parameters: tuple[ArrayDeclaration, ...]  # in the order of the flat vector
    data: tuple[ArrayDeclaration, ...]  # including scalars such as lambda
    sizes: tuple[str, ...]
    name_generator: NameGenerator  # copy it before generating a name
    original_symbols: Mapping[str, sp.Basic] = field(default_factory=dict)  # the user's symbol for a name
    inferred_axes: frozenset[tuple[str, int]] = frozenset()  # axes whose length comes from subscripts alone
    index_array_names: frozenset[str] = frozenset()  # data in subscripts or limits, stored as integers
    batch_rows_name: str | None = None  # in a mini-batch cost, the index array of the sampled rows
    unit_sizes: frozenset[str] = frozenset()  # sizes that default to 1
    outputs: Mapping[str, tuple[ExpressionBlock, ...]] = field(default_factory=dict)  # besides `expr`
    cost_name: str = ""  # if the user gave one, as in "L = ..."
    # In the form for a derivation only: the formula of each name that the user defined. `data` declares it.
    definitions: Mapping[str, ExpressionBlock] = field(default_factory=dict)

    @cached_property
    def arrays(self) -> dict[str, ArrayDeclaration]:
        return {array.name: array for array in (*self.parameters, *self.data)}

    @cached_property
    def parameter_names(self) -> frozenset[str]:
        return frozenset(array.name for array in self.parameters)

    @cached_property
    def layout(self) -> ParameterLayout:
        """The layout of x in terms of the symbolic sizes."""
        return ParameterLayout({array.name: array.shape for array in self.parameters})

    def depends_on_parameters(self, expr: sp.Basic) -> bool:
        return not find_referenced_names(expr).isdisjoint(self.parameter_names)
