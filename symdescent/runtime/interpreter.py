"""Evaluates a `Program` with NumPy, one statement at a time, in any `Arithmetic`. It compiles nothing."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import sympy as sp

from symdescent.backends.cpu.compiled_program import ProgramFactory
from symdescent.data.large import is_sparse
from symdescent.ir.index_form import IndexForm, Loops, find_limit_indices, get_reference_name, get_subscripts
from symdescent.ir.primitives import Primitive, build_decomposition, get_primitive, is_evaluable_constant
from symdescent.ir.program import Accumulate, Operation, Program
from symdescent.runtime.kernel import Kernel

type Index = tuple[np.ndarray, ...]
type IndexGrid = dict[sp.Symbol, np.ndarray]  # the values of the loop indices, which broadcast together

MAX_ARRAY_SIZE = 2**25  # entries of one intermediate, or of the dense copy of a sparse matrix: 256 MiB
_MAX_GRID_SIZE = 2**18  # iterations that are evaluated at once
_IDENTITIES: dict[Operation, float] = {"sum": 0.0, "product": 1.0, "max": -math.inf}
_COMPARISONS = {
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal,
    "!=": np.not_equal,
}  # fmt: skip
_INTEGER_FUNCTIONS: dict[sp.FunctionClass, Callable[..., np.ndarray]] = {
    sp.Add: operator.add, sp.Mul: operator.mul, sp.Pow: np.float_power, sp.Mod: np.mod, sp.Max: np.maximum,
    sp.Min: np.minimum,
}  # fmt: skip


class ProgramTooLargeError(Exception):
    """The data are distributed, or the evaluation would exceed its limit on memory or iterations."""


class Arithmetic[Array](Protocol):
    """Elementwise operations, with NumPy's broadcasting, on one representation of real arrays."""

    def convert_from_floats(self, values: np.ndarray) -> Array: ...
    def convert_constant(self, constant: sp.Expr) -> Array: ...
    def round_to_floats(self, array: Array) -> np.ndarray: ...
    def gather(self, array: Array, index: Index) -> Array: ...
    def add(self, terms: Sequence[Array]) -> Array: ...
    def multiply(self, factors: Sequence[Array], is_zero_safe: bool) -> Array: ...
    def power(self, base: Array, exponent: Array) -> Array: ...
    def select(self, condition: np.ndarray, if_true: Array, if_false: Array) -> Array: ...
    def apply_base_primitive(self, primitive: Primitive, arguments: Sequence[Array]) -> Array: ...
    def accumulate(
        self, target: Array, index: Index, body: Array, shape: tuple[int, ...], operation: Operation
    ) -> Array:
        """Combine `body` into `target[index]`, both broadcast to `shape`. It may update `target` in place."""


@functools.lru_cache(maxsize=256)
def get_cached_program(build_program: ProgramFactory, form: IndexForm, *arguments: Hashable) -> Program:
    return build_program(form, *arguments)


def evaluate_expression[Array](
    arithmetic: Arithmetic[Array],
    expr: sp.Expr,
    read_reference: Callable[[sp.Expr], Array],
    is_derivative: bool = False,
) -> Array:
    """Evaluate an expression without reductions. In a derivative, 0·∞ is 0."""
    values: dict[sp.Expr, Array] = {}

    def evaluate(node: sp.Expr) -> Array:
        if node not in values:
            values[node] = evaluate_uncached(node)
        return values[node]

    def evaluate_uncached(node: sp.Expr) -> Array:
        if node.is_Symbol or node.is_Indexed:
            return read_reference(node)
        if _is_constant(node):
            return arithmetic.convert_constant(node)
        if isinstance(node, sp.Piecewise):
            result = undefined = arithmetic.convert_constant(sp.nan)
            for value, condition in reversed(node.args):
                otherwise = arithmetic.select(test_condition(condition, False), result, undefined)
                result = arithmetic.select(test_condition(condition, True), evaluate(value), otherwise)
            return result
        arguments = list(map(evaluate, node.args))
        if node.is_Add:
            return arithmetic.add(arguments)
        if node.is_Mul:
            return arithmetic.multiply(arguments, is_derivative)
        if node.is_Pow:
            return arithmetic.power(*arguments)
        primitive = get_primitive(node)
        if primitive.decomposition is None:
            return arithmetic.apply_base_primitive(primitive, arguments)
        parameters, body = build_decomposition(primitive, len(arguments))
        return evaluate_expression(
            arithmetic, body, dict(zip(parameters, arguments, strict=True)).__getitem__
        )

    def test_condition(condition: sp.Basic, expected: bool) -> np.ndarray:
        """Where `condition` has the truth value `expected`. A comparison with NaN has neither."""
        if isinstance(condition, sp.logic.boolalg.BooleanAtom):
            return np.asarray(bool(condition) == expected)
        if condition.is_Symbol:
            return test_condition(sp.Ne(condition, 0, evaluate=False), expected)
        if isinstance(condition, sp.Not):
            return test_condition(condition.args[0], not expected)
        if isinstance(condition, sp.And | sp.Or):
            combine = operator.and_ if isinstance(condition, sp.And) == expected else operator.or_
            return functools.reduce(
                combine, (test_condition(operand, expected) for operand in condition.args)
            )
        if not condition.is_Relational:
            return test_condition(condition.to_nnf(simplify=False), expected)
        left, right = (arithmetic.round_to_floats(evaluate(side)) for side in condition.args)
        return (_COMPARISONS[condition.rel_op](left, right) == expected) & (left == left) & (right == right)

    return evaluate(expr)


_is_constant = functools.lru_cache(maxsize=2**14)(is_evaluable_constant)


class Interpreter[Array]:
    """A program bound to the data of a kernel. Raises `ProgramTooLargeError`, here or in `run`."""

    def __init__(
        self,
        arithmetic: Arithmetic[Array],
        program: Program,
        kernel: Kernel,
        max_iteration_count: float = math.inf,
    ) -> None:
        """`max_iteration_count` limits the iterations of all the loops together, in one run."""
        if kernel.is_distributed:
            raise ProgramTooLargeError
        self._arithmetic, self._program, self._max_iteration_count = arithmetic, program, max_iteration_count
        self._inputs: dict[str, np.ndarray] = {name: np.asarray(size) for name, size in kernel.sizes.items()}
        self._inputs |= {name: np.array(table) for name, table in program.constant_tables.items()}
        for name, value in kernel.values.items():
            if is_sparse(value) and math.prod(value.shape) > min(MAX_ARRAY_SIZE, max_iteration_count):
                raise ProgramTooLargeError
            self._inputs[name] = value.toarray() if is_sparse(value) else np.asarray(value)
        self._shapes = {
            name: tuple(
                max(int(self._evaluate_integer(last, {})) - int(self._evaluate_integer(first, {})) + 1, 0)
                for first, last in array.axes
            )
            for name, array in program.arrays.items()
            if name not in self._inputs
        }
        if any(
            math.prod(shape) > min(MAX_ARRAY_SIZE, max_iteration_count) for shape in self._shapes.values()
        ):
            raise ProgramTooLargeError

    def run(self, x: np.ndarray, direction: np.ndarray | None = None) -> list[Array]:
        """The output arrays, in the order in which a kernel concatenates them."""
        arithmetic, program = self._arithmetic, self._program
        memory = self._unpack_vector_into_arrays(x, [array.name for array in program.form.parameters])
        if direction is not None:
            memory |= self._unpack_vector_into_arrays(direction, program.direction_names)
        remaining_count = self._max_iteration_count

        def get_array(name: str, operation: Operation = "sum") -> Array:
            if name not in memory:
                memory[name] = arithmetic.convert_from_floats(
                    np.full(self._shapes[name], _IDENTITIES[operation])
                )
            return memory[name]

        def read_reference(grid: IndexGrid, reference: sp.Expr) -> Array:
            name = get_reference_name(reference)
            if reference in grid or name in self._inputs:
                return arithmetic.convert_from_floats(np.asarray(self._read_input(reference, grid), float))
            return arithmetic.gather(get_array(name), self._compute_zero_based_subscripts(reference, grid))

        def execute_statement(statement: Accumulate, grid: IndexGrid, shape: tuple[int, ...]) -> None:
            read = functools.partial(read_reference, grid)
            body = evaluate_expression(arithmetic, statement.body, read, statement.is_derivative)
            target = get_array(statement.target_name, statement.operation)
            index = self._compute_zero_based_subscripts(statement.target, grid)
            memory[statement.target_name] = arithmetic.accumulate(
                target, index, body, shape, statement.operation
            )

        with np.errstate(all="ignore"):
            for statement in program.statements:
                get_array(statement.target_name, statement.operation)
                for grid in self._generate_index_grids(statement.loops):
                    shape = np.broadcast_shapes(*(indices.shape for indices in grid.values()))
                    remaining_count -= math.prod(shape)
                    if remaining_count < 0:
                        raise ProgramTooLargeError
                    execute_statement(statement, grid, shape)
        return list(map(get_array, program.outputs))

    def _unpack_vector_into_arrays(self, vector: np.ndarray, names: Sequence[str]) -> dict[str, Array]:
        arrays, offset = {}, 0
        for name in names:
            shape = self._shapes[name]
            entries = vector[offset : (offset := offset + math.prod(shape))]
            arrays[name] = self._arithmetic.convert_from_floats(entries.reshape(shape))
        return arrays

    def _generate_index_grids(self, loops: Loops) -> Iterator[IndexGrid]:
        """One axis for each loop of a rectangular nest, else one in all. A large grid comes in parts."""
        if find_limit_indices(*loops):
            yield self._build_flat_index_grid(loops)
            return
        axes = [
            np.arange(int(self._evaluate_integer(first, {})), int(self._evaluate_integer(last, {})) + 1)
            for _, first, last in loops
        ]
        lengths = list(map(len, axes))
        if 0 in lengths:
            return
        longest = max(range(len(axes)), key=lengths.__getitem__, default=0)
        part_count = min(math.ceil(math.prod(lengths) / _MAX_GRID_SIZE), max(lengths, default=1))
        for part in np.array_split(axes[longest], part_count) if part_count > 1 else [None]:
            if part is not None:
                axes[longest] = part
            yield {
                loop.index: axis.reshape(-1, *[1] * (len(loops) - 1 - depth))
                for depth, (loop, axis) in enumerate(zip(loops, axes, strict=True))
            }

    def _build_flat_index_grid(self, loops: Loops) -> IndexGrid:
        grid: IndexGrid = {}
        size = 1
        for index, first, last in loops:
            firsts, lasts = (
                np.broadcast_to(self._evaluate_integer(limit, grid), size) for limit in (first, last)
            )
            counts = np.maximum(lasts - firsts + 1, 0)
            if (size := int(counts.sum())) > MAX_ARRAY_SIZE:
                raise ProgramTooLargeError
            grid = {outer: np.repeat(indices, counts) for outer, indices in grid.items()}
            grid[index] = np.arange(size) + np.repeat(firsts - np.cumsum(counts) + counts, counts)
        return grid

    def _read_input(self, reference: sp.Expr, grid: Mapping[sp.Symbol, np.ndarray]) -> np.ndarray:
        if reference in grid:
            return grid[reference]
        return self._inputs[get_reference_name(reference)][
            self._compute_zero_based_subscripts(reference, grid)
        ]

    def _compute_zero_based_subscripts(
        self, reference: sp.Expr, grid: Mapping[sp.Symbol, np.ndarray]
    ) -> Index:
        if not reference.is_Indexed:
            return ()
        axes = self._program.arrays[get_reference_name(reference)].axes
        return tuple(
            self._evaluate_integer(subscript, grid) - self._evaluate_integer(first, {})
            if first is not sp.S.Zero
            else self._evaluate_integer(subscript, grid)
            for subscript, (first, _) in zip(get_subscripts(reference), axes, strict=True)
        )

    def _evaluate_integer(self, expr: sp.Expr, grid: Mapping[sp.Symbol, np.ndarray]) -> np.ndarray:
        """A subscript or a loop limit."""

        def evaluate(node: sp.Expr) -> np.ndarray:
            if node.is_Symbol or node.is_Indexed:
                return self._read_input(node, grid)
            if node.is_Number:
                return np.asarray(node.p if node.is_Integer else float(node))
            operands = list(map(evaluate, node.args))
            if node.func in _INTEGER_FUNCTIONS:
                return functools.reduce(_INTEGER_FUNCTIONS[node.func], operands)
            return {sp.floor: np.floor, sp.ceiling: np.ceil, sp.Abs: np.abs}[node.func](*operands)

        value = evaluate(sp.sympify(expr))
        return value if value.dtype.kind == "i" else np.rint(value).astype(np.int64)
