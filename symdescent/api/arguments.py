"""Types and parsers of the arguments that the public functions share."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy as sp
lazy from numpy.typing import ArrayLike

from symdescent.data import sources
from symdescent.errors import Error
from symdescent.frontend import parser
from symdescent.frontend.axis_extents import lower_index_expression
from symdescent.frontend.notation import convert_to_expression
from symdescent.frontend.shape_inference import Shape

type SymbolLike = str | sp.Basic
type SymbolsLike = SymbolLike | Iterable[SymbolLike]
type ShapeLike = int | str | sp.Expr | Iterable[int | str | sp.Expr]
type SymbolMapping[Value] = Mapping[Any, Value]  # keys are `SymbolLike`; Mapping is invariant in them
type ShapesLike = SymbolMapping[ShapeLike]
type ValuesLike = SymbolMapping[ArrayLike]
type StartLike = ValuesLike | ArrayLike
type BoundsLike = SymbolMapping[Iterable[ArrayLike | None]]
type SpanLike = Iterable[float] | SymbolMapping[Iterable[float]]
type DataSource = sources.DataSource
type ColumnsLike = sources.ColumnSelections
type NamedShapes = tuple[tuple[str, Shape], ...]  # hashable, for cache keys


def get_symbol_name(symbol: object) -> str:
    name = symbol if isinstance(symbol, str) else getattr(symbol, "name", None)
    if not isinstance(name, str) or isinstance(symbol, sp.Indexed):
        raise Error(f"Expected a symbol or a name, not {symbol!r}.")
    return name


def parse_symbol_names(symbols: SymbolsLike) -> tuple[str, ...]:
    """The names of one symbol, of several, or in text such as "a, b"."""
    if isinstance(symbols, str):
        symbols = [name.strip() for name in symbols.split(",")]
    elif hasattr(symbols, "name") or not isinstance(symbols, Iterable | sp.MatrixBase):
        symbols = [symbols]
    names = tuple(map(get_symbol_name, symbols))
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise Error(f"The parameter {duplicates[0]} is named twice.")
    return names


def parse_shapes(shapes: ShapesLike | None) -> NamedShapes:
    return (
        tuple((get_symbol_name(name), _parse_shape(shape)) for name, shape in shapes.items())
        if shapes
        else ()
    )


def _parse_shape(shape: ShapeLike) -> Shape:
    if isinstance(shape, str):
        return _parse_shape_text(shape)
    return tuple(
        _parse_shape_text(size)[0]
        if isinstance(size, str)
        else lower_index_expression(convert_to_expression(size))
        for size in (shape if isinstance(shape, Iterable) else [shape])
    )


@functools.lru_cache(maxsize=256)
def _parse_shape_text(text: str) -> Shape:
    return tuple(map(lower_index_expression, parser.parse_shape(text)))
