"""Infers the sizes from the shapes of the data, and proves that every subscript is within bounds."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import sympy as sp

from symdescent.errors import Error
from symdescent.ir.index_form import (
    ArrayDeclaration,
    ExpressionBlock,
    IndexForm,
    get_reference_name,
    make_scalar,
)
from symdescent.ir.parameter_layout import ParameterLayout
from symdescent.ir.subscript_bounds import (
    compute_subscript_bounds,
    iterate_array_accesses,
    make_index_array_span,
)

type NamedShapes = tuple[tuple[str, tuple[int, ...]], ...]


class BoundSizes(NamedTuple):
    values: tuple[int, ...]  # in the order of `form.sizes`
    shapes: dict[str, tuple[int, ...]]  # of the data and the parameters
    layout: ParameterLayout


class _SubscriptBounds(NamedTuple):
    name: str
    axis: int
    lower: sp.Expr
    upper: sp.Expr


@functools.lru_cache(maxsize=1024)
def infer_sizes_and_check_subscripts(
    form: IndexForm,
    input_shapes: NamedShapes,
    explicit_sizes: tuple[tuple[str, int], ...],
    index_bounds: tuple[tuple[str, tuple[int, int]], ...],
) -> BoundSizes:
    """`index_bounds` has the minimum and the maximum of each index array."""
    solver = _SizeSolver(form, dict(explicit_sizes))
    for name, bounds in index_bounds:
        solver.size_values.update(zip(make_index_array_span(name), map(sp.Integer, bounds), strict=True))
    shapes = {name: _adjust_shape_to_rank(form.arrays[name], shape) for name, shape in input_shapes}
    solver.solve_sizes(shapes)
    for name, shape in shapes.items():
        solver.check_shape(form.arrays[name], shape)
    for array in form.parameters:
        shapes[array.name] = tuple(map(solver.evaluate_size, array.shape))
        if min(shapes[array.name], default=1) < 1:
            raise Error(f"{array.name} would have the shape {shapes[array.name]}, with no entries.")
    solver.check_subscripts(shapes)
    layout = ParameterLayout({array.name: shapes[array.name] for array in form.parameters})
    return BoundSizes(tuple(solver.evaluate_size(make_scalar(name)) for name in form.sizes), shapes, layout)


def _adjust_shape_to_rank(array: ArrayDeclaration, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Add or remove axes of length 1 in `shape`, to match the declaration unambiguously."""
    if len(shape) == len(array.axes):
        return shape
    lengths = [length for length in shape if length != 1]
    free_axes = [axis for axis, length in enumerate(array.shape) if length != 1]
    if len(lengths) > len(free_axes) or (len(lengths) < len(free_axes) > 1):
        expected = f"of shape {_format_shape(array.shape)}" if array.axes else "one number"
        raise Error(f"{array.name} should be {expected}, but its value has shape {shape}.")
    length_by_axis = dict(zip(free_axes, lengths, strict=False))
    return tuple(length_by_axis.get(axis, 1) for axis in range(len(array.axes)))


class _SizeSolver:
    def __init__(self, form: IndexForm, explicit_sizes: dict[str, int]) -> None:
        self.form = form
        self.size_values = {make_scalar(name): sp.Integer(size) for name, size in explicit_sizes.items()}
        self.explicit_sizes = set(self.size_values)
        self.size_sources = dict.fromkeys(self.explicit_sizes, "as given")

    def evaluate_size(self, expr: sp.Expr) -> int:
        return int(expr.xreplace(self.size_values))

    def solve_sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        form = self.form
        equations = [
            (length, actual_length, f"from {name}")
            for name, shape in shapes.items()
            for axis, (length, actual_length) in enumerate(zip(form.arrays[name].shape, shape, strict=True))
            if not self._is_partially_indexed_axis(name, axis)
        ]
        # Plain sizes are solved first, so that a mismatch names the array whose length has an offset.
        equations.sort(key=lambda equation: not equation[0].is_Symbol)
        for _ in range(2):  # the second sweep solves lengths with two sizes
            for equation in equations:
                self._solve_size_equation(*equation)
        row_counts = {shapes[array.name][0] for array in form.data if array.axes and array.name in shapes}
        if (
            len(row_counts) == 1
            and "n" in form.sizes
            and not self._occurs_in_any_array_shape(make_scalar("n"))
        ):
            self._solve_size_equation(make_scalar("n"), row_counts.pop(), "the number of rows")
        for name, axis, _, upper in _list_subscript_bounds(form):
            depends_on_index_array = not all(symbol.is_real for symbol in upper.free_symbols)
            if name not in shapes and depends_on_index_array:
                _, last = form.arrays[name].axes[axis]
                self._solve_size_equation(
                    last, upper.xreplace(self.size_values), f"the largest subscript of {name}"
                )
        for name in form.unit_sizes:
            self._solve_size_equation(make_scalar(name), 1, "from an axis of length 1")
        for size in map(make_scalar, form.sizes):
            if size not in self.size_values:
                names = [array.name for array in form.parameters if sp.Tuple(*array.shape).has(size)]
                alternative = f", or give {names[0]} an array as its start" if names else ""
                raise Error(
                    f"The size {size} has no value, and cannot be inferred from the data. "
                    f"Pass it as data{alternative}."
                )

    def check_shape(self, array: ArrayDeclaration, shape: tuple[int, ...]) -> None:
        for axis, (length, actual_length) in enumerate(zip(array.shape, shape, strict=True)):
            min_length = max_length = self.evaluate_size(length)
            first_index, _ = array.axes[axis]
            if (array.name, axis) in self.form.inferred_axes and first_index == 0 and array in self.form.data:
                # A sum may cover a prefix of its data, if its limit is explicit or has a negative offset.
                is_explicit = length.free_symbols <= self.explicit_sizes
                max_length = actual_length if is_explicit else min_length - min(length.as_coeff_Add()[0], 0)
            if not min_length <= actual_length <= max_length:
                message = f"{array.name} has shape {shape}, but the cost needs {_format_shape(array.shape)}"
                sizes = ", ".join(
                    f"{size} = {self.size_values[size]} ({self.size_sources[size]})"
                    for size in sorted(length.free_symbols, key=str)
                )
                message += f", where {sizes}." if sizes else "."
                if first_index == 1:
                    message += " Its subscripts start at 1; to count from 0, give its shape."
                raise Error(message)

    def check_subscripts(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, axis, *bounds in _list_subscript_bounds(self.form):
            lower, upper = map(self.evaluate_size, bounds)
            first = self.evaluate_size(self.form.arrays[name].axes[axis][0])
            last = first + shapes[name][axis] - 1
            if lower <= upper and (lower < first or upper > last):
                raise Error(
                    f"A subscript of {name} runs from {lower} to {upper}, which is out of bounds: "
                    f"along that axis, {name} runs from {first} to {last}."
                )

    def _is_partially_indexed_axis(self, name: str, axis: int) -> bool:
        """A sum up to n - 2 does not determine n: its array may have n or n - 1 entries."""
        offset, _ = self.form.arrays[name].shape[axis].as_coeff_Add()
        return (name, axis) in self.form.inferred_axes and offset < 0

    def _occurs_in_any_array_shape(self, size: sp.Symbol) -> bool:
        return any(sp.Tuple(*array.shape).has(size) for array in self.form.arrays.values())

    def _solve_size_equation(self, length: sp.Expr, actual_length: int, source: str) -> None:
        """Solve `length == actual_length`, if it is linear in one unknown size with a valid solution."""
        remainder = length.xreplace(self.size_values)
        if len(remainder.free_symbols) == 1:
            (size,) = remainder.free_symbols
            offset, linear_term = remainder.as_independent(size, as_Add=True)
            if (value := (actual_length - offset) / (linear_term / size)).is_Integer and value >= 0:
                self.size_values[size], self.size_sources[size] = value, source


@functools.lru_cache(maxsize=256)
def _list_subscript_bounds(form: IndexForm) -> list[_SubscriptBounds]:
    blocks = [ExpressionBlock(form.expr), *(block for output in form.outputs.values() for block in output)]
    bounds = (
        _SubscriptBounds(get_reference_name(entry), axis, *compute_subscript_bounds(subscript, loops))
        for block in blocks
        for entry, loops in iterate_array_accesses(*block)
        for axis, subscript in enumerate(entry.indices)
    )
    return list(dict.fromkeys(bounds))


def _format_shape(shape: tuple[sp.Expr, ...]) -> str:
    return f"({shape[0]},)" if len(shape) == 1 else f"({', '.join(map(str, shape))})"
