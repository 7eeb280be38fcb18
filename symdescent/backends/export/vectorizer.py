"""Converts the statements of a `Program` to whole-array operations.

A loop becomes an array axis. A subscript that is linear in one index becomes a slice, and any other an array
of indices. A loop whose limits depend on another runs over its bounding range, under a mask. A sum of
products becomes a matrix product or an `einsum`.
"""

import itertools
import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.backends.cpu.identifiers import IntegerPrinter
from symdescent.backends.export.array_libraries import ArrayTarget
from symdescent.backends.export.programs import build_infinity_test
from symdescent.backends.export.scalar_printer import Identifiers, ScalarPrinter
from symdescent.errors import Error
from symdescent.ir.index_form import (
    Span,
    find_free_indices,
    find_limit_indices,
    find_references,
    get_reference_name,
    get_subscripts,
)
from symdescent.ir.primitives import is_evaluable_constant
from symdescent.ir.program import Accumulate, Program
from symdescent.ir.special_functions import IsZero, Select
from symdescent.ir.subscript_bounds import compute_loop_bounds, make_index_array_span

type Axes = tuple[sp.Symbol, ...]  # the loop index along each axis of an array

_INDEX_LOWER_BOUND = -(2**53)


class Value(NamedTuple):
    source: str  # one operand: a name, a call or an expression in parentheses
    axes: Axes


class Access(NamedTuple):
    """The subscripts that select the entries of a reference on all iterations."""

    subscripts: list[str]  # empty for the whole array
    axes: Axes
    has_index_arrays: bool = False


class ArrayIntegerPrinter(IntegerPrinter):
    printmethod = "_integer_source"  # so that an entry does not print itself

    def _print_LatticeOp(self, expr: sp.Expr) -> str:
        return f"{type(expr).__name__.lower()}_index({', '.join(map(self._print, expr.args))})"


def format_tuple(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({', '.join(texts)}{',' if len(texts) == 1 else ''})"


def _align_axes(value: Value, axes: Axes) -> str:
    """Source for `value` that broadcasts against an array with `axes`."""
    source, order = value.source, [value.axes.index(axis) for axis in axes if axis in value.axes]
    if order != sorted(order):
        source = f"{source}.T" if len(order) == 2 else f"permute_axes({source}, {format_tuple(order)})"
    subscripts = [
        ":" if axis in value.axes else "None"
        for axis in itertools.dropwhile(lambda axis: axis not in value.axes, axes)
    ]
    while subscripts[-1:] == [":"]:
        subscripts.pop()
    return f"{source}[{', '.join(subscripts)}]" if subscripts else source


class ProgramVectorizer:
    """`lines` holds the assignments that compute the outputs of `program` from its inputs."""

    def __init__(self, program: Program, target: ArrayTarget, identifiers: Identifiers) -> None:
        self.program, self.target, self.identifiers = program, target, identifiers
        self.is_possibly_infinite = build_infinity_test(program)
        self.lines: list[str] = []
        self.integer_names = set(program.form.index_array_names)
        self.format_size = ArrayIntegerPrinter(self._format_size_leaf).doprint
        self._table_bounds: dict[sp.Expr, float] = {}
        for name, table in program.constant_tables.items():
            if isinstance(table[0], int):
                self.integer_names.add(name)
                self._table_bounds.update(
                    zip(make_index_array_span(name), (min(table), max(table)), strict=True)
                )
            conversion = "to_indices('table', " if name in self.integer_names else "to_float("
            self.lines.append(f"{identifiers(name)} = {conversion}{list(table)}, like)")
        self.has_max_reduction = any(statement.operation == "max" for statement in program.statements)
        vectorizers = [_StatementVectorizer(self, statement) for statement in program.statements]
        # These are updated in place, so they must not share memory with another array.
        self.updated_names = {
            vectorizer.statement.target_name for vectorizer in vectorizers if not vectorizer.covers_target
        }
        self.defined_names = {
            *program.form.arrays,
            *program.form.sizes,
            *program.constant_tables,
            *program.direction_names,
        }
        for vectorizer in vectorizers:
            for name in sorted(vectorizer.statement.read_names):
                self.define_as_zero(name)
            vectorizer.write_assignments()
        for name in program.outputs:
            self.define_as_zero(name)

    def _format_size_leaf(self, leaf: sp.Expr) -> str:
        if leaf in self._table_bounds:
            return f"({self._table_bounds[leaf]})"
        name = get_reference_name(leaf)
        if name not in self.integer_names:
            return self.identifiers(name)
        spans = self.program.arrays[name].axes
        offsets = (
            subscript - first for subscript, (first, _) in zip(get_subscripts(leaf), spans, strict=True)
        )
        return f"int({self.identifiers(name)}[{format_tuple(map(self.format_size, offsets))}])"

    def format_nonnegative(self, size: sp.Expr) -> str:
        """The length of an empty loop may be negative."""
        if size.is_Integer:
            return str(max(size, 0))
        offset, remainder = size.as_coeff_Add()
        is_safe = offset >= 0 and not remainder.has(sp.S.NegativeOne) and remainder.as_coeff_Mul()[0] > 0
        is_safe = is_safe and all(symbol.is_real for symbol in size.free_symbols) and not remainder.is_Add
        return self.format_size(size) if is_safe else f"max({self.format_size(size)}, 0)"

    def format_zeros(self, spans: Iterable[Span]) -> str:
        return (
            f"zeros({format_tuple(self.format_nonnegative(last - first + 1) for first, last in spans)}, like)"
        )

    def define_as_zero(self, name: str) -> None:
        if name not in self.defined_names:
            self.defined_names.add(name)
            self.lines.append(
                f"{self.identifiers(name)} = {self.format_zeros(self.program.arrays[name].axes)}"
            )

    def bind_subexpression(self, source: str) -> str:
        variable = self.identifiers.create_identifier(f"t{len(self.lines)}")
        self.lines.append(f"{variable} = {source}")
        return variable


class _StatementVectorizer:
    def __init__(self, parent: ProgramVectorizer, statement: Accumulate) -> None:
        self.parent, self.statement = parent, statement
        self.alias = parent.target.library.alias
        loops = statement.loops
        self.spans = {loop.index: compute_loop_bounds(loop, loops) for loop in loops}
        self.is_masked = bool(find_limit_indices(*loops))
        self.access = self._build_access(statement.target)
        self.covers_target = not self.access.subscripts
        self.reduced_axes = tuple(loop.index for loop in statement.reduction_loops)

    def write_assignments(self) -> None:
        parent, statement, access = self.parent, self.statement, self.access
        name, variable = statement.target_name, parent.identifiers(statement.target_name)
        value = self._build_reduced_value()
        source = _align_axes(value, access.axes)
        is_first = name not in parent.defined_names
        if statement.operation == "max" and (name in parent.updated_names or not is_first):
            raise Error(f"The statement `{statement}` cannot be exported. Use cost.compile() for this cost.")
        if name in parent.updated_names:
            parent.define_as_zero(name)
            if access.has_index_arrays:
                source = f"scatter_add({variable}, {format_tuple(access.subscripts)}, {source})"
            elif access.subscripts:
                slices = (
                    f"slice({text.replace(':', ', ')})" if ":" in text else text for text in access.subscripts
                )
                source = (
                    f"add_to_slices({variable}, {format_tuple(slices).replace('(, )', '(None)')}, {source})"
                )
            else:
                source = f"{variable} + {source}"
        elif not is_first:
            source = f"{variable} + {source}"
        else:
            is_view = (statement.body.is_Indexed or statement.body.is_Symbol) and not self.reduced_axes
            is_view = is_view and statement.target_name not in parent.program.named_outputs.get("value", ())
            if len(value.axes) < len(access.axes) or (is_view and name in parent.program.outputs):
                source = f"{parent.format_zeros(map(self.spans.__getitem__, access.axes))} + {source}"
            parent.defined_names.add(name)
        parent.lines.append(f"{variable} = {source}")

    def _select_axes(self, *exprs: sp.Basic) -> Axes:
        """The indices of `exprs`, in the order of the reference with the most indices, where possible."""
        indices = find_free_indices(sp.Tuple(*exprs))
        for reference in find_references(sp.Tuple(*exprs)):
            if len(subscripts := get_subscripts(reference)) == len(indices) and set(subscripts) == indices:
                return subscripts
        return tuple(index for index in self.spans if index in indices)

    def _build_access(self, reference: sp.Expr) -> Access:
        declared_spans = self.parent.program.arrays[get_reference_name(reference)].axes
        pairs = list(zip(get_subscripts(reference), declared_spans, strict=True))
        trailing_axes: Axes = ()
        while pairs:
            subscript, span = pairs[-1]
            is_repeated = subscript in find_free_indices(sp.Tuple(*(other for other, _ in pairs[:-1])))
            if self.spans.get(subscript) != span or is_repeated:
                break
            trailing_axes = (pairs.pop()[0], *trailing_axes)
        offsets = [subscript - first for subscript, (first, _) in pairs]
        axes = tuple(index for offset in offsets for index in find_free_indices(offset))
        slices = [self._format_slice(offset, span) for offset, (_, span) in zip(offsets, pairs, strict=True)]
        if len(set(axes)) == len(axes) and all(slices):
            return Access(slices, (*axes, *trailing_axes))
        axes = self._select_axes(*offsets)
        subscripts = [self._format_integer(offset, axes) for offset in offsets]
        if self.is_masked:  # outside the mask, a subscript may be out of bounds
            subscripts = [
                f"({subscript}) % ({self.parent.format_size(last - first + 1)})"
                for subscript, (_, (first, last)) in zip(subscripts, pairs, strict=True)
            ]
        return Access(subscripts, (*axes, *trailing_axes), has_index_arrays=True)

    def _format_slice(self, offset: sp.Expr, declared_span: Span) -> str:
        """The slice or the integer for a zero-based subscript, or "" if it needs an array of indices."""
        parent, indices = self.parent, find_free_indices(offset)
        if len(indices) > 1 or any(
            get_reference_name(r) in parent.integer_names for r in find_references(offset)
        ):
            return ""
        if not indices:
            return parent.format_size(offset)
        (index,) = indices
        start, linear_term = offset.as_independent(index, as_Add=True)
        if not ((stride := linear_term / index).is_Integer and stride > 0):
            return ""
        first, last = self.spans[index]
        start, stop = start + stride * first, start + stride * last + 1
        if start == 0 and stride == 1 and stop == declared_span[1] - declared_span[0] + 1:
            return ":"
        return f"{parent.format_size(start)}:{parent.format_nonnegative(stop)}" + (
            f":{stride}" if stride > 1 else ""
        )

    def _read_leaf(self, leaf: sp.Expr) -> Value:
        parent = self.parent
        if leaf in self.spans:
            first, last = self.spans[leaf]
            return Value(
                f"arange({parent.format_size(first)}, {parent.format_size(last + 1)}, like)", (leaf,)
            )
        name = get_reference_name(leaf)
        if name not in parent.program.arrays:
            return Value(parent.format_size(leaf), ())
        subscripts, axes, _ = self._build_access(leaf)
        variable = parent.identifiers(name)
        return Value(f"{variable}[{', '.join(subscripts)}]" if subscripts else variable, axes)

    def _format_integer(self, expr: sp.Expr, axes: Axes) -> str:
        return ArrayIntegerPrinter(lambda leaf: _align_axes(self._read_leaf(leaf), axes)).doprint(expr)

    def _build_elementwise(self, expr: sp.Expr, axes: Axes | None = None, *computed: Value) -> Value:
        """`expr` on all iterations. It refers to each of `computed` by a symbol of that source."""
        parent = self.parent
        axes = self._select_axes(expr) if axes is None else axes
        values = {sp.Symbol(value.source): value for value in computed}
        used_axes: set[sp.Symbol] = set()

        def format_reference(leaf: sp.Expr) -> str:
            value = values.get(leaf) or self._read_leaf(leaf)
            used_axes.update(value.axes)
            name, source = get_reference_name(leaf), _align_axes(value, axes)
            is_float = leaf in values or (name in parent.program.arrays and name not in parent.integer_names)
            return source if is_float else f"to_float({source}, like)"

        def is_possibly_infinite(factor: sp.Expr) -> bool:
            return parent.is_possibly_infinite(self.statement.body if factor in values else factor)

        infinity_test = is_possibly_infinite if self.statement.is_derivative else None
        printer = ScalarPrinter(parent.target, format_reference, infinity_test, parent.bind_subexpression)
        source = f"({printer.format_value(expr)})"
        if used_axes != set(axes):  # a decomposition has ignored an argument
            source = f"({parent.format_zeros(map(self.spans.__getitem__, axes))} + {source})"
        return Value(source, axes)

    def _build_reduced_value(self) -> Value:
        """The body, reduced over the loops that select no entry of the target."""
        body = self.statement.body
        if self.is_masked:
            return self._reduce_axes(self._build_masked_body())
        if not self.reduced_axes:
            indices = find_free_indices(body)
            axes = tuple(axis for axis in self.access.axes if axis in indices)
            is_outer = all(find_free_indices(reference) != indices for reference in find_references(body))
            if len(axes) == 2 and is_outer and self.parent.has_max_reduction:
                axes = axes[::-1]  # stored by columns, like the result of `multiply_scores`
            return self._build_elementwise(body, axes)
        if self.statement.operation == "max":
            return self._build_max_index(body) or self._reduce_axes(self._build_elementwise(body))
        factors = sp.Mul.make_args(body)
        invariant = [factor for factor in factors if find_free_indices(factor).isdisjoint(self.reduced_axes)]
        if not self.statement.is_derivative:  # a quotient must not overflow in the sum, so only numbers move
            invariant = (
                list(filter(is_evaluable_constant, invariant))
                if any(map(_is_divisor, factors))
                else invariant
            )
        total = self._build_sum_of_products([factor for factor in factors if factor not in invariant])
        if not invariant:
            return total
        total = total._replace(source=self.parent.bind_subexpression(total.source))
        indices = find_free_indices(body)
        axes = tuple(axis for axis in self.access.axes if axis in indices)
        return self._build_elementwise(sp.Mul(*invariant, sp.Symbol(total.source)), axes, total)

    def _build_masked_body(self) -> Value:
        loops = [loop for loop in self.statement.loops if find_limit_indices(loop)]
        axes = self._select_axes(self.statement.body, *itertools.chain(*loops))
        conditions = [
            f"({self._format_integer(loop.index, axes)} {operator} {self._format_integer(limit, axes)})"
            for loop in loops
            for operator, limit in zip((">=", "<="), loop.span, strict=True)
            if find_free_indices(limit)
        ]
        indices = find_free_indices(self.statement.body)
        body = self._build_elementwise(self.statement.body, tuple(axis for axis in axes if axis in indices))
        identity = "-inf" if self.statement.operation == "max" else "0.0"
        return Value(
            f"{self.alias}.where({' & '.join(conditions)}, {_align_axes(body, axes)}, {identity})", axes
        )

    def _reduce_axes(self, value: Value, summed_axes: Iterable[sp.Symbol] = ()) -> Value:
        """Reduce `value` over all reduced loops but `summed_axes`."""
        source, is_max = value.source, self.statement.operation == "max"
        positions = [position for position, axis in enumerate(value.axes) if axis in self.reduced_axes]
        if positions and is_max:
            source = f"reduce_max({source}, {format_tuple(positions)})"
        elif positions:
            source += ".sum()" if len(positions) == len(value.axes) else f".sum({format_tuple(positions)})"
        for axis in self.reduced_axes:
            if axis not in value.axes and axis not in summed_axes:
                first, last = self.spans[axis]
                length = self.parent.format_nonnegative(last - first + 1)
                source = f"({source} - (0.0 if {length} else inf))" if is_max else f"({source} * ({length}))"
        return Value(source, tuple(axis for axis in value.axes if axis not in self.reduced_axes))

    def _build_condition(self, flag: sp.Expr, expected: bool) -> Value:
        """A Boolean array that is true where the flag of a `Select` equals `expected`."""
        if flag.func is IsZero:
            flag, expected = flag.args[0], not expected
        value = self._build_elementwise(flag)
        return value._replace(source=f"({value.source} {'!=' if expected else '=='} 0.0)")

    def _build_max_index(self, body: sp.Expr) -> Value | None:
        """The last index at which a flag is set, or None if the maximum of `body` is something else."""
        if body.func is not Select or len(self.reduced_axes) != 1:
            return None
        (flag, position, default), (axis,) = body.args, self.reduced_axes
        is_index = (position - axis).is_Integer and default.is_Number and default <= _INDEX_LOWER_BOUND
        if not is_index or axis not in find_free_indices(flag):
            return None
        condition = self._build_condition(flag, True)
        axes = tuple(other for other in condition.axes if other != axis)
        operands = ", ".join(self._build_elementwise(operand).source for operand in (position, default))
        return Value(f"max_index_where({_align_axes(condition, (*axes, axis))}, {operands})", axes)

    def _build_conditional_sum(self, term: sp.Expr) -> Value | None:
        """The sum of a `Select` with a zero branch, or None if `term` is something else."""
        if term.func is not Select or 0 not in term.args[1:]:
            return None
        flag, if_set, if_clear = term.args
        indices = find_free_indices(flag)
        if indices != find_free_indices(term) or indices.isdisjoint(self.reduced_axes):
            return None
        condition = self._build_condition(flag, if_clear == 0)
        values = _align_axes(self._build_elementwise(if_set if if_clear == 0 else if_clear), condition.axes)
        positions = [position for position, axis in enumerate(condition.axes) if axis in self.reduced_axes]
        axes = tuple(axis for axis in condition.axes if axis not in self.reduced_axes)
        total = Value(f"sum_where({condition.source}, {values}, {format_tuple(positions)})", axes)
        return self._reduce_axes(total, condition.axes)

    def _build_sum_of_products(self, factors: Sequence[sp.Expr]) -> Value:
        if len(factors) == 1 and (total := self._build_conditional_sum(factors[0])):
            return total
        if len(factors) == 1 and factors[0].is_Pow and factors[0].exp == 2 and factors[0].base.is_Indexed:
            factors = [factors[0].base] * 2
        if len(factors) < 2 or (not self.statement.is_derivative and any(map(_is_divisor, factors))):
            return self._reduce_axes(self._build_elementwise(sp.Mul(*factors)))
        operands = list(factors)
        while len(operands) > 2:
            pairs = itertools.combinations(range(len(operands)), 2)
            i, j = min(pairs, key=lambda pair: self._estimate_product_size(*(operands[k] for k in pair)))
            operands[i] *= operands.pop(j)
        left, right = map(self._build_elementwise, operands)
        axes = tuple(axis for axis in self.access.axes if axis in (*left.axes, *right.axes))
        letters = dict(zip(self.spans, string.ascii_letters[8:], strict=False))
        left_text, right_text, result_text = (
            "".join(map(letters.__getitem__, indices)) for indices in (left.axes, right.axes, axes)
        )
        subscripts = repr(f"{left_text},{right_text}->{result_text}")
        is_guarded = self.statement.is_derivative and any(map(self.parent.is_possibly_infinite, operands))
        if is_guarded:
            left, right = (
                value._replace(source=self.parent.bind_subexpression(value.source)) for value in (left, right)
            )
        source = self._format_matrix_product(left, right, axes)
        source = source or f"einsum({subscripts}, {left.source}, {right.source})"
        if is_guarded:
            source = f"zero_safe_contraction({source}, {subscripts}, {left.source}, {right.source})"
        return self._reduce_axes(Value(source, axes), (*left.axes, *right.axes))

    def _estimate_product_size(self, left: sp.Expr, right: sp.Expr) -> tuple[int, int]:
        """The rank, then the number of axes of equal length: X[i, j]*X[i, k] is a large outer product."""
        indices = find_free_indices(left) | find_free_indices(right)
        return len(indices), -len({self.spans[index] for index in indices})

    def _format_matrix_product(self, left: Value, right: Value, axes: Axes) -> str | None:
        if left.axes == right.axes and len(left.axes) > 1 and not axes:
            return f"dot_flat({left.source}, {right.source})"
        shared = tuple(axis for axis in left.axes if axis in right.axes)
        rank = len(left.axes) + len(right.axes) - 2
        if (
            len(shared) != 1
            or shared[0] in axes
            or len(axes) != rank
            or max(len(left.axes), len(right.axes)) > 2
        ):
            return None
        if axes and axes[0] not in left.axes:
            left, right = right, left
        left_source = _align_axes(left, (*(axis for axis in axes if axis in left.axes), *shared))
        right_source = _align_axes(right, (*shared, *(axis for axis in axes if axis in right.axes)))
        if rank == 2 and self.parent.has_max_reduction and not self.statement.is_derivative:
            return f"multiply_scores({left_source}, {right_source})"
        return f"({left_source} @ {right_source})"


def _is_divisor(factor: sp.Expr) -> bool:
    return bool(factor.is_Pow and factor.exp.is_negative and not is_evaluable_constant(factor))
