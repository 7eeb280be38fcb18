"""Shape inference: symbolic shapes of subexpressions, by SymPy's matrix rules and NumPy's broadcasting."""

import itertools
from collections.abc import Collection, Iterator, Mapping

import sympy as sp
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.errors import Error
from symdescent.frontend.axis_extents import SymbolLabel, get_symbol_label, lower_index_expression
from symdescent.frontend.notation import (
    ALL_AXES,
    Aggregate,
    AxisAggregate,
    Element,
    Entrywise,
    MatrixProduct,
    Transposed,
)

Shape = tuple[sp.Expr, ...]
_GREEK_SCALAR_NAMES = frozenset([
    "alpha", "beta", "gamma", "delta", "epsilon", "eta", "kappa", "lambda", "lamda", "lam", "mu", "nu", "rho",
    "tau", *"αβγδεηκλμνρτ",
])  # fmt: skip
_SCALAR_NODE_TYPES = (sp.Indexed, MatrixElement, Element, sp.Trace, sp.DotProduct)
_NON_BROADCASTING_NODE_TYPES = (Aggregate, MatrixProduct, Transposed, *_SCALAR_NODE_TYPES)


def is_sympy_matrix_expression(expr: sp.Basic) -> bool:
    return isinstance(expr, sp.MatrixExpr)


def get_elementwise_operands(expr: sp.Basic) -> tuple[sp.Basic, ...] | None:
    """The operands of a SymPy matrix that is formed entry by entry. None for any other."""
    if isinstance(expr, Entrywise):
        return expr.args[1:]
    if isinstance(expr, ElementwiseApplyFunction):
        return (expr.expr,)
    return (
        expr.args if isinstance(expr, sp.MatAdd | sp.HadamardProduct | sp.HadamardPower | sp.MatPow) else None
    )


def iterate_elementwise_symbols(expr: sp.Basic) -> Iterator[sp.Symbol]:
    """The plain symbols that act entrywise in `expr`, outside every sum and matrix product within it."""
    if isinstance(expr, sp.Symbol):
        yield expr
    elif isinstance(expr, sp.Sum | sp.Product):
        bound = {get_symbol_label(limit[0]) for limit in expr.limits}
        yield from (
            symbol
            for symbol in iterate_elementwise_symbols(expr.function)
            if get_symbol_label(symbol) not in bound
        )
    elif not isinstance(expr, _NON_BROADCASTING_NODE_TYPES):
        for part in (get_elementwise_operands(expr) or ()) if is_sympy_matrix_expression(expr) else expr.args:
            yield from iterate_elementwise_symbols(part)


class ShapeInference:
    """Infers shapes by unification. An unnamed size is a Dummy until it is unified with a named one.

    `arrays` gives the shapes that are known. Any other plain symbol inside a sum is assumed to be a column.
    `column_vectors` names the vectors whose values have shape (n, 1), and `outer_expressions` are those in
    which a column and a vector broadcast to a matrix. A pass that finds more columns to need their second
    axis, or more such expressions, sets `needs_another_pass`, and its shapes are then invalid.
    """

    def __init__(
        self,
        arrays: Mapping[str, Shape],
        parameters: Collection[str],
        guessed_rank_names: Collection[str],
        index_array_names: Collection[str],
        column_vectors: Collection[str] = (),
        outer_expressions: Collection[sp.Basic] = (),
    ) -> None:
        self.column_vectors, self.outer_expressions = set(column_vectors), set(outer_expressions)
        self.needs_another_pass = False
        # For each vector on the left of @ that has such columns: their names, and the two inner sizes.
        self.open_products: dict[sp.Basic, tuple[set[str], sp.Expr, sp.Expr]] = {}
        self.stretched_sizes: set[sp.Expr] = set()  # those to which an axis of length 1 was broadcast
        self._aligns_with_rows: dict[sp.Basic, bool] = {}
        self.index_array_names = index_array_names  # columns that occur as subscripts
        self.array_shapes = dict(arrays)
        self.parameters = parameters
        self.guessed_rank_names = guessed_rank_names  # names whose rank no input determines
        self.broadcast_count = 0  # how often a vector was broadcast over a matrix
        self._unified_sizes: dict[sp.Expr, sp.Expr] = {}
        self._index_lengths: dict[SymbolLabel, sp.Expr] = {}  # how many values each index takes
        self._shape_cache: dict[sp.Basic, Shape] = {}

    def __call__(self, expr: sp.Basic) -> Shape:
        if expr not in self._shape_cache:
            self._shape_cache[expr] = self._infer_shape(expr)
        return tuple(map(self.resolve_size, self._shape_cache[expr]))

    def resolve_size(self, size: sp.Expr) -> sp.Expr:
        while size in self._unified_sizes:
            size = self._unified_sizes[size]
        return size

    def unify_sizes(self, left: sp.Expr, right: sp.Expr) -> bool:
        """Record that two sizes are equal. Return False if they cannot be."""
        left, right = sorted(map(self.resolve_size, (left, right)), key=lambda size: not size.is_Dummy)
        if left != right and left.is_Dummy:
            self._unified_sizes[left] = right
            return True
        return sp.expand(left - right) == 0

    def broadcasts_vectors_as_columns(self, expr: sp.Basic) -> bool:
        """Whether the vectors among the operands of `expr` run along its first axis, like its columns."""
        self(expr)
        return self._aligns_with_rows.get(expr, False)

    def _infer_shape(self, expr: sp.Basic) -> Shape:
        if isinstance(expr, sp.Symbol):
            return () if expr.is_Dummy else self.array_shapes.get(expr.name, ())
        if isinstance(expr, sp.IndexedBase):
            return self(expr.label)
        if isinstance(expr, sp.Inverse | sp.Determinant) and (
            expr.arg.shape != (1, 1) or not is_sympy_matrix_expression(expr)
        ):
            raise Error(
                f"{type(expr).__name__} is not supported, in {expr}. Parametrise by a triangular factor, "
                "or pass the inverse or determinant of a constant matrix as data."
            )
        if isinstance(expr, Aggregate):
            return self._infer_aggregate_shape(expr)
        if isinstance(expr, MatrixProduct):
            left = self._infer_shape_assuming_array(expr.args[0], 2)
            right = self._infer_shape_assuming_array(expr.args[1], 1)
            self._promote_outer_product_columns(expr.args[:1], expr.args[1:])
            if right and (columns := self._find_column_vector_names(expr.args[0])):
                self.open_products[expr] = columns, left[0], right[0]
                left = right[:1]
            return self._infer_matrix_product_shape(expr, left, right)
        if isinstance(expr, Transposed):
            return self._infer_shape_assuming_array(expr.args[0], 2)[::-1]
        if isinstance(expr, _SCALAR_NODE_TYPES):
            return self._infer_scalar_node_shape(expr)
        if is_sympy_matrix_expression(expr):
            return self._infer_sympy_matrix_shape(expr)
        if isinstance(expr, sp.Sum | sp.Product):
            for index, first, last in expr.limits:
                self._index_lengths[get_symbol_label(index)] = (
                    lower_index_expression(last + 1) if first == 0 else sp.S.Zero
                )
            return self(expr.function)
        if isinstance(expr, sp.Idx):
            return ()
        self._reject_ambiguous_matrix_function(expr)
        return self._infer_broadcast_shape(expr, expr.args)

    def _infer_scalar_node_shape(self, expr: sp.Basic) -> Shape:
        if isinstance(expr, Element):
            shape = self._infer_shape_assuming_array(expr.args[0], len(expr.args) - 1)
            if len(shape) != len(expr.args) - 1:
                raise Error(
                    f"{expr.args[0]} has {len(shape)} axes, but {expr} gives {len(expr.args) - 1} subscripts."
                )
            for size, subscript in zip(shape, expr.args[1:], strict=True):
                length = (
                    self._index_lengths.get(subscript.name, sp.S.Zero) if subscript.is_Symbol else sp.S.Zero
                )
                if size.is_Dummy and length.is_Symbol and length.name not in self._index_lengths:
                    self.unify_sizes(size, length)
        elif not isinstance(expr, sp.Indexed):
            for part in filter(is_sympy_matrix_expression, expr.args):
                self(part)
        return self._infer_broadcast_shape(expr, self.find_index_arrays(expr))

    def find_index_arrays(self, element: sp.Basic) -> list[sp.Symbol]:
        symbols = sp.Tuple(*element.args[1:]).atoms(sp.Symbol) if self.index_array_names else ()
        return sorted((symbol for symbol in symbols if symbol.name in self.index_array_names), key=str)

    def _infer_sympy_matrix_shape(self, expr: sp.MatrixExpr) -> Shape:
        if isinstance(expr, AxisAggregate):
            self(expr.args[0])
        elif isinstance(expr, sp.MatMul):
            matrices = [shape for shape in map(self, expr.args) if shape not in ((), (1, 1))]
            shape = matrices[0] if matrices else (sp.S.One, sp.S.One)
            for following in matrices[1:]:
                shape = self._infer_matrix_product_shape(
                    expr, *(sizes + (sp.S.One,) * (2 - len(sizes)) for sizes in (shape, following))
                )
            return shape
        elif (operands := get_elementwise_operands(expr)) is not None:
            self._reject_ambiguous_matrix_function(expr)
            if isinstance(expr, Entrywise | ElementwiseApplyFunction):
                operands += (expr.args[0].expr,)
            return self._infer_broadcast_shape(expr, operands)
        elif isinstance(expr, sp.Transpose | sp.Adjoint):
            return self(expr.arg)[::-1]
        else:
            for part in filter(is_sympy_matrix_expression, expr.args):
                self(part)
        return tuple(lower_index_expression(sp.sympify(size)) for size in expr.shape)

    def _infer_aggregate_shape(self, expr: Aggregate) -> Shape:
        axis = expr.args[1]
        shape = self._infer_shape_assuming_array(expr.args[0], 1 if axis == ALL_AXES else 2)
        if axis == ALL_AXES:
            return ()
        if axis >= len(shape):
            self._promote_column_vectors_to_rank_2(self._find_column_vector_names(expr.args[0]))
            raise Error(f"{expr.args[0]} has no axis {axis}, in {expr}: its shape is {_format_shape(shape)}.")
        return shape[:axis] + shape[axis + 1 :]

    def _infer_shape_assuming_array(self, expr: sp.Basic, rank: int) -> Shape:
        """The shape of an operand that must be an array. Its symbols of unknown shape take that shape."""
        unknown_names = [
            name
            for name in dict.fromkeys(symbol.name for symbol in iterate_elementwise_symbols(expr))
            if name not in self.array_shapes
        ]
        columns = [name for name in unknown_names if name not in self.parameters]
        shape = self(expr)
        array_names = [name for name in columns if name not in _GREEK_SCALAR_NAMES] or (
            [] if shape else columns or unknown_names
        )
        for name in unknown_names:
            self.array_shapes[name] = ()
        if array_names:
            self.array_shapes.update(dict.fromkeys(array_names, shape or make_unknown_shape(rank)))
            self._shape_cache.clear()
        return self(expr)

    def _infer_matrix_product_shape(self, expr: sp.Basic, left: Shape, right: Shape) -> Shape:
        if not (0 < len(left) < 3 and 0 < len(right) < 3 and self.unify_sizes(left[-1], right[0])):
            hint = "" if left and right else " Give each array parameter its shape, or an array as its start."
            raise Error(
                f"The shapes {_format_shape(left)} and {_format_shape(right)} "
                f"do not fit the matrix product {expr}.{hint}"
            )
        return left[:-1] + right[1:]

    def _infer_broadcast_shape(self, expr: sp.Basic, operands: Collection[sp.Basic]) -> Shape:
        result: Shape = ()
        shapes = list(map(self, operands))
        if not any(shapes):
            return result
        has_matrix = any(len(shape) > 1 and not is_column_shape(shape) for shape in shapes)
        if has_matrix:
            for operand in operands:
                self._promote_column_vectors_to_rank_2(self._find_column_vector_names(operand))
                self._mark_column_times_vector_as_matrix(operand)
            self.broadcast_count += any(map(is_column_shape, shapes))
        else:
            self._promote_outer_product_columns(operands, operands)
        aligns_with_rows = self._aligns_with_rows[expr] = (
            {len(shape) for shape in shapes} >= {1, 2}
            and not has_matrix
            and expr not in self.outer_expressions
        )
        for operand in operands:
            shape = self(operand)
            if {len(shape), len(result)} == {1, 2}:
                if aligns_with_rows:
                    shape, result = (sizes + (sp.S.One,) * (2 - len(sizes)) for sizes in (shape, result))
                elif any(map(self._may_mean_matrix_product, (expr, *operands))):
                    raise Error(
                        f"In {expr}, * stands between a matrix and a vector, where it would act entrywise. "
                        "Write @ for the matrix product, or use subscripts to scale rows or columns."
                    )
                else:
                    self.broadcast_count += 1
            pairs = list(itertools.zip_longest(result[::-1], shape[::-1], fillvalue=sp.S.One))
            if not all(left == 1 or right == 1 or self.unify_sizes(left, right) for left, right in pairs):
                raise Error(
                    f"{operand} has shape {_format_shape(shape)}, "
                    f"which does not fit {_format_shape(result)} in {expr}."
                )
            for left, right in zip(result[::-1], shape[::-1], strict=False):
                if 1 in (left, right):
                    self.stretched_sizes.add(left * right)
            result = tuple(right if left == 1 else left for left, right in reversed(pairs))
        return result

    def _find_column_vector_names(self, expr: sp.Basic, is_transposed: bool = False) -> set[str]:
        """The `column_vectors` that make the vector `expr` (n, 1) in NumPy, or (1, n) if `is_transposed`."""
        if not self.column_vectors or isinstance(expr, Aggregate) or len(self(expr)) != 1:
            return set()
        if isinstance(expr, sp.Symbol):
            return set() if is_transposed else {expr.name} & self.column_vectors
        if isinstance(expr, Transposed):
            return self._find_column_vector_names(expr.args[0], not is_transposed)
        if isinstance(expr, MatrixProduct):
            return self._find_column_vector_names(expr.args[0 if is_transposed else 1], is_transposed)
        parts = (
            self.find_index_arrays(expr)
            if isinstance(expr, _SCALAR_NODE_TYPES)
            else _get_broadcast_arguments(expr)
        )
        return set().union(*(self._find_column_vector_names(part, is_transposed) for part in parts))

    def _promote_column_vectors_to_rank_2(self, names: set[str]) -> None:
        self.column_vectors -= names
        self.needs_another_pass |= bool(names)

    def _promote_outer_product_columns(
        self, lefts: Collection[sp.Basic], rights: Collection[sp.Basic]
    ) -> None:
        """A column and a transposed column form a matrix, as in c - c.T."""
        columns = set().union(*map(self._find_column_vector_names, lefts))
        rows = set().union(*(self._find_column_vector_names(right, is_transposed=True) for right in rights))
        if rows and (columns or any(is_column_shape(self(left)) for left in lefts)):
            self._promote_column_vectors_to_rank_2(columns | rows)

    def _mark_column_times_vector_as_matrix(self, expr: sp.Basic) -> None:
        """Beside a matrix, NumPy's rules also hold inside the column `expr`, as for c*b in X - c*b."""
        if is_column_shape(self(expr)) and not is_sympy_matrix_expression(expr):
            if self._aligns_with_rows.get(expr):
                self.outer_expressions.add(expr)
                self.needs_another_pass = True
            for part in _get_broadcast_arguments(expr):
                self._mark_column_times_vector_as_matrix(part)

    def _may_mean_matrix_product(self, expr: sp.Basic) -> bool:
        """Whether a matrix is multiplied by a vector, or by a parameter that might be one."""
        shapes = map(self, expr.args if expr.is_Mul else ())
        ranks = [len(shape) for shape in shapes if not is_column_shape(shape)]
        is_rank_guessed = (
            factor.is_Symbol and factor.name in self.guessed_rank_names and factor.name in self.parameters
            for factor in expr.args
        )
        return 2 in ranks and (1 in ranks or any(is_rank_guessed))

    def _reject_ambiguous_matrix_function(self, expr: sp.Basic) -> None:
        if isinstance(expr, sp.Function | sp.Pow | sp.MatPow):
            for operand in filter(is_sympy_matrix_expression, expr.args):
                if operand.shape[0] == operand.shape[1] != 1:
                    raise Error(
                        f"{expr} is ambiguous, since {operand} is square: it could be a matrix function or "
                        "act entrywise. Use sd.entrywise for the entries, or subscripts for a matrix power."
                    )


def _get_broadcast_arguments(expr: sp.Basic) -> tuple[sp.Basic, ...]:
    if isinstance(expr, sp.Sum | sp.Product):
        return (expr.function,)
    return () if isinstance(expr, _NON_BROADCASTING_NODE_TYPES) else expr.args


def is_column_shape(shape: Shape) -> bool:
    return len(shape) == 2 and shape[1] == 1


def make_unknown_shape(rank: int) -> Shape:
    return tuple(sp.Dummy("size") for _ in range(rank))


def _format_shape(shape: Shape) -> str:
    return "(" + ", ".join("?" if size.is_Dummy else str(size) for size in shape) + ")"
