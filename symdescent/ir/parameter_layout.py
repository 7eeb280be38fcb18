"""The position of every parameter in the flat vector x."""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import sympy as sp
lazy import numpy as np
lazy from numpy.typing import ArrayLike

type Size = int | sp.Expr
type Shape = tuple[Size, ...]


def compute_row_major_index(subscripts: Iterable[Size], shape: Shape) -> Size:
    """The flat index of the entry at the zero-based `subscripts` of an array of `shape`."""
    flat_index: Size = 0
    for subscript, length in zip(subscripts, shape, strict=True):
        flat_index = flat_index * length + subscript
    return flat_index


class ParameterLayout:
    """Parameters concatenated in the order of `shapes`, each in row-major order. Immutable and hashable.

    `size`, `offsets` and `compute_flat_index` accept symbolic shapes. The other members need integers.

    >>> layout = ParameterLayout({"b": (), "W": (2, 3)})
    >>> layout.size, layout.slices["W"], layout.format_label(5)
    (7, slice(1, 7, None), 'W[1, 1]')
    """

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes: Mapping[str, Shape] = dict(shapes)
        self._boundaries = list(itertools.accumulate(map(math.prod, shapes.values()), initial=0))
        self.offsets: Mapping[str, Size] = dict(zip(shapes, self._boundaries, strict=False))
        self.size: Size = self._boundaries[-1]

    def __repr__(self) -> str:
        return f"ParameterLayout({self.shapes})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ParameterLayout) and [*self.shapes.items()] == [*other.shapes.items()]

    def __hash__(self) -> int:
        return hash(tuple(self.shapes.items()))

    @cached_property
    def slices(self) -> Mapping[str, slice]:
        ranges = itertools.pairwise(self._boundaries)
        return {name: slice(start, stop) for name, (start, stop) in zip(self.shapes, ranges, strict=True)}

    def compute_flat_index(self, name: str, subscripts: Sequence[Size] = ()) -> Size:
        """The index in x of the entry of parameter `name` at the zero-based `subscripts`."""
        return self.offsets[name] + compute_row_major_index(subscripts, self.shapes[name])

    def locate_entry(self, flat_index: int) -> tuple[str, tuple[int, ...]]:
        """The parameter name and the zero-based subscripts of `x[flat_index]`."""
        if not 0 <= flat_index < self.size:
            raise IndexError(f"Index {flat_index} is out of range for {self.size} parameters.")
        name = list(self.shapes)[bisect.bisect_right(self._boundaries, flat_index) - 1]
        return name, tuple(map(int, np.unravel_index(flat_index - self.offsets[name], self.shapes[name])))

    def list_entries(self) -> list[tuple[str, tuple[int, ...]]]:
        """The parameter name and the zero-based subscripts of every entry of x."""
        return [(name, subscripts) for name, shape in self.shapes.items() for subscripts in np.ndindex(shape)]

    def format_label(self, flat_index: int) -> str:
        return _format_entry(*self.locate_entry(flat_index))

    def format_labels(self) -> list[str]:
        return list(itertools.starmap(_format_entry, self.list_entries()))

    def split(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Views of the last axis of `x` in the shape of each parameter. Leading axes are preserved."""
        return {
            name: x[..., self.slices[name]].reshape((*x.shape[:-1], *shape))
            for name, shape in self.shapes.items()
        }

    def unpack(self, x: np.ndarray) -> dict[str, float | np.ndarray]:
        """Copies of the parameters in the vector `x`: a float for a scalar, otherwise an array."""
        return {
            name: x[self.slices[name]].reshape(shape).copy() if shape else float(x[self.offsets[name]])
            for name, shape in self.shapes.items()
        }

    def pack(self, values: Mapping[str, ArrayLike], default: float = math.nan) -> np.ndarray:
        """The flat vector of `values`, broadcast to their shapes. A missing parameter is set to `default`."""
        x = np.empty(self.size)
        for name, view in self.split(x).items():
            view[...] = values.get(name, default)
        return x


def _format_entry(name: str, subscripts: tuple[int, ...]) -> str:
    return f"{name}{list(subscripts)}" if subscripts else name
