"""Lowering: translates every notation to the index form."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import sympy as sp
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.errors import Error
from symdescent.frontend.axis_extents import (
    Axis,
    SymbolLabel,
    get_limits_outermost_first,
    get_symbol_label,
    lower_index_expression,
)
from symdescent.frontend.notation import (
    ALL_AXES,
    Aggregate,
    AxisAggregate,
    Element,
    Entrywise,
    MatrixProduct,
    MeanOf,
    NormOf,
    SumOf,
    Transposed,
    is_number,
)
from symdescent.frontend.parser import builders
from symdescent.frontend.shape_inference import (
    Shape,
    get_elementwise_operands,
    is_column_shape,
    is_sympy_matrix_expression,
)
from symdescent.frontend.signature import Signature, infer_signature
from symdescent.frontend.symbol_table import COST_OUTPUT_NAME, SymbolTable, make_natural_sort_key
from symdescent.ir.construction import build_piecewise, make_unevaluated_node, rebuild_node
from symdescent.ir.index_form import (
    ExpressionBlock,
    IndexForm,
    IndexProduct,
    Loop,
    build_sum,
    find_referenced_names,
    make_entry,
    make_scalar,
)
from symdescent.ir.primitives import PRIMITIVES, apply_unevaluated
from symdescent.ir.traversal import rewrite_bottom_up, substitute_subexpressions
from symdescent.ir.undefined_functions import is_undefined_call
from symdescent.ir.validation import check_supported_expression, list_undefined_calls

IndexTuple = tuple[sp.Expr, ...]  # one subscript for each axis


def lower_to_index_form(
    table: SymbolTable, parameters: Sequence[str], ranks: Mapping[str, int], unit_axes: Collection[Axis] = ()
) -> IndexForm:
    """Lower a scalar cost, as it was written."""
    form = lower_outputs(table, parameters, ranks, unit_axes)
    (block,) = form.outputs[COST_OUTPUT_NAME]
    cost_name = table.statement.name if table.statement else ""
    form.name_generator.used_names.add(cost_name)
    return dataclasses.replace(form, expr=block.expr, outputs={}, cost_name=cost_name)


def lower_outputs(
    table: SymbolTable, parameters: Sequence[str], ranks: Mapping[str, int], unit_axes: Collection[Axis] = ()
) -> IndexForm:
    """Lower every output over one set of names and sizes. `infer_signature` describes the arguments.

    An output has one block, unless an explicit matrix is unrolled. The caller supplies `expr`, which is 0.
    """
    if index_arrays := [name for name in table.size_names - table.length_names if ranks.get(name)]:
        table = SymbolTable(table.source, table.user_shapes, [*table.index_column_names, *index_arrays])
    table.reject_unknown_or_size_parameters(parameters)
    table = _unpack_vector_arguments(table, parameters)
    signature = infer_signature(table, parameters, ranks, unit_axes)
    scope = _Lowering(signature, {} if signature.row_count is None else {"n": signature.row_count}, ())
    outputs = {name: scope.lower_output(expr) for name, expr in table.outputs.items()}
    arrays = signature.arrays
    sizes = table.size_names.union(
        *(find_referenced_names(sp.Tuple(*array.shape)) for array in arrays.values())
    )
    return IndexForm(
        sp.S.Zero,
        parameters=tuple(arrays[name] for name in parameters),
        data=tuple(arrays[name] for name in table.names if name in arrays and name not in parameters),
        sizes=tuple(sorted(sizes, key=make_natural_sort_key)),
        name_generator=signature.name_generator,
        original_symbols=table.original_symbols,
        inferred_axes=signature.inferred_axes,
        index_array_names=frozenset(table.index_array_names),
        unit_sizes=signature.unit_sizes,
        outputs=outputs,
    )


class _Lowering:
    """Lowers the subexpressions inside one loop nest. `bindings` maps each bound label to its value."""

    def __init__(
        self, signature: Signature, bindings: dict[SymbolLabel, sp.Expr], indices: tuple[sp.Symbol, ...]
    ) -> None:
        self.signature = signature
        self.infer_shape = signature.shape_inference
        self.bindings = bindings
        self.enclosing_indices = indices
        self._entry_cache: dict[tuple[sp.Basic, IndexTuple], sp.Expr] = {}

    def lower_output(self, expr: sp.Basic) -> tuple[ExpressionBlock, ...]:
        return tuple(self._lower_output_axes_to_loop_blocks(expr, self.infer_shape(expr), (), ()))

    def _lower_output_axes_to_loop_blocks(
        self, expr: sp.Basic, shape: Shape, subscripts: IndexTuple, loops: tuple[Loop, ...]
    ) -> Iterator[ExpressionBlock]:
        """The entries of `expr` whose first subscripts are `subscripts`. `shape` has the remaining axes."""
        if not shape:
            entry = rewrite_bottom_up(self.lower_entry(expr, subscripts), _rewrite_kronecker_as_piecewise)
            check_supported_expression(entry, allow_undefined_functions=True)
            yield ExpressionBlock(entry, loops)
        elif _is_unit_or_explicit_matrix_axis(expr, shape[0]):
            for index in range(shape[0]):
                yield from self._lower_output_axes_to_loop_blocks(
                    expr, shape[1:], (*subscripts, sp.Integer(index)), loops
                )
        else:
            loop = self.signature.name_generator.make_loop((sp.S.Zero, shape[0] - 1), self.enclosing_indices)
            scope = self._make_nested_scope({}, loop.index)
            yield from scope._lower_output_axes_to_loop_blocks(
                expr, shape[1:], (*subscripts, loop.index), (*loops, loop)
            )

    def lower_entry(self, expr: sp.Basic, subscripts: IndexTuple = ()) -> sp.Expr:
        """The entry of `expr` at `subscripts`."""
        if (expr, subscripts) not in self._entry_cache:
            self._entry_cache[expr, subscripts] = (
                self._lower_matrix_entry(expr, subscripts)
                if is_sympy_matrix_expression(expr)
                else self._lower_non_matrix_entry(expr, subscripts)
            )
        return self._entry_cache[expr, subscripts]

    def _lower_non_matrix_entry(self, expr: sp.Basic, subscripts: IndexTuple) -> sp.Basic:
        if isinstance(expr, sp.Symbol | sp.Idx | sp.IndexedBase):
            return (
                self.bindings[get_symbol_label(expr)]
                if get_symbol_label(expr) in self.bindings
                else self._lower_named_array_entry(expr.name, subscripts)
            )
        if isinstance(expr, sp.Indexed):
            return lower_index_expression(expr, self._map_index_arrays_to_current_entries(expr, subscripts))
        if expr.is_Atom:
            return expr
        if isinstance(expr, MatrixElement | Element):
            return self._lower_subscripted_expression(
                expr, self._map_index_arrays_to_current_entries(expr, subscripts)
            )
        if isinstance(expr, sp.Sum | sp.Product):
            return self._lower_sum_or_product_with_limits(expr, get_limits_outermost_first(expr), subscripts)
        if isinstance(expr, Aggregate):
            return self._lower_aggregate(expr, subscripts)
        if isinstance(expr, MatrixProduct):
            left, right = expr.args
            split = len(self.infer_shape(left)) - 1
            return self._build_sum_over_shape(
                expr,
                self.infer_shape(right)[:1],
                lambda scope, summed_indices: (
                    scope.lower_entry(left, subscripts[:split] + summed_indices)
                    * scope.lower_entry(right, summed_indices + subscripts[split:])
                ),
            )
        if isinstance(expr, Transposed):
            return self.lower_entry(expr.args[0], subscripts[::-1])
        if isinstance(expr, sp.Trace) and expr.arg.is_MatMul and self.infer_shape(first := expr.arg.args[0]):
            other_factors = sp.MatMul(
                *expr.arg.args[1:]
            )  # tr(AᵀB) is the sum of A∘B, in one pass over their rows
            return self._build_sum_over_shape(
                expr,
                self.infer_shape(first)[::-1],
                lambda scope, summed_indices: (
                    scope.lower_entry(first, summed_indices[::-1])
                    * scope.lower_entry(other_factors, summed_indices)
                ),
            )
        if isinstance(expr, sp.Trace):
            return self._build_sum_over_shape(
                expr,
                self.infer_shape(expr.arg)[:1],
                lambda scope, summed_indices: scope.lower_entry(expr.arg, summed_indices + summed_indices),
            )
        if isinstance(expr, sp.DotProduct):
            left, right = (side if is_column_shape(self.infer_shape(side)) else side.T for side in expr.args)
            return self._lower_matrix_chain_product([left.T, right], sp.S.Zero, sp.S.Zero)
        operands = self._lower_broadcast_operands(expr, expr.args, subscripts)
        if isinstance(expr, sp.re | sp.conjugate | sp.im | sp.UnevaluatedExpr):  # every symbol is real
            return sp.S.Zero if isinstance(expr, sp.im) else operands[0]
        if expr.is_Pow and _list_numeric_factors(operands) != _list_numeric_factors(expr.args):
            return _build_within_parser_limits(expr, builders.build_power, *operands)
        if expr.func in PRIMITIVES and all(map(is_number, operands)) and not is_number(expr):
            return _build_within_parser_limits(expr, builders.build_function_call, expr.func, operands)
        return rebuild_node(expr, operands)

    def _lower_matrix_entry(self, expr: sp.Basic, subscripts: IndexTuple) -> sp.Expr:
        row, column = subscripts
        if isinstance(expr, sp.MatrixSymbol):
            return make_entry(expr.name, *subscripts[: len(self.signature.arrays[expr.name].axes)])
        if isinstance(expr, sp.Transpose | sp.Adjoint):
            return self.lower_entry(expr.arg, (column, row))
        if isinstance(expr, sp.MatMul):
            scalars = [factor for factor in expr.args if self.infer_shape(factor) in ((), (1, 1))]
            factors = [
                self.lower_entry(factor, (sp.S.Zero,) * len(self.infer_shape(factor))) for factor in scalars
            ]
            return sp.Mul(
                *factors,
                self._lower_matrix_chain_product(
                    [factor for factor in expr.args if factor not in scalars], row, column
                ),
            )
        if isinstance(expr, AxisAggregate):
            return self._lower_aggregate(expr.args[0], (column if expr.args[0].args[1] == 0 else row,))
        if (parts := get_elementwise_operands(expr)) is not None:
            operands = self._lower_broadcast_operands(expr, parts, subscripts)
            if isinstance(expr, Entrywise | ElementwiseApplyFunction):
                formula = expr.args[0]
                scope = self._make_nested_scope(
                    dict(zip(map(get_symbol_label, formula.variables), operands, strict=True))
                )
                return scope._lower_broadcast_operands(expr, [formula.expr], subscripts)[0]
            combine = sp.Add if expr.is_MatAdd else sp.Mul if isinstance(expr, sp.HadamardProduct) else sp.Pow
            if combine is sp.Pow and len(operands) == 1:  # the inverse of a 1×1 matrix
                return sp.Pow(operands[0], -1)
            return combine(*operands)
        if isinstance(expr, sp.MatrixSlice):
            slices = zip((expr.rowslice, expr.colslice), subscripts, strict=True)
            return self.lower_entry(
                expr.parent,
                tuple(
                    lower_index_expression(start) + lower_index_expression(step) * position
                    for (start, _, step), position in slices
                ),
            )
        if isinstance(expr, sp.Identity | sp.DiagMatrix):
            on_diagonal = (
                sp.S.One if isinstance(expr, sp.Identity) else self._lower_vector_entry(expr.args[0], row)
            )
            return sp.KroneckerDelta(row, column) * on_diagonal
        if isinstance(expr, sp.ZeroMatrix | sp.OneMatrix):
            return sp.Integer(isinstance(expr, sp.OneMatrix))
        if isinstance(expr, sp.MatrixBase):
            if row.is_Integer and column.is_Integer:
                return self.lower_entry(expr[row, column])
            raise Error(
                f"The explicit matrix {expr} is indexed by a symbol. Make it a MatrixSymbol, given as data."
            )
        raise Error(f"{type(expr).__name__} is not supported, in {expr}. Write its entries with subscripts.")

    def _lower_named_array_entry(self, name: str, subscripts: IndexTuple) -> sp.Expr:
        if not subscripts:
            return make_scalar(name)
        axes = self.signature.arrays[name].axes
        return make_entry(
            name,
            *(first + position for (first, _), position in zip(axes, subscripts[: len(axes)], strict=True)),
        )

    def _lower_vector_entry(self, vector: sp.Basic, position: sp.Expr) -> sp.Expr:
        return self.lower_entry(
            vector,
            (position, sp.S.Zero) if is_column_shape(self.infer_shape(vector)) else (sp.S.Zero, position),
        )

    def _map_index_arrays_to_current_entries(
        self, element: sp.Basic, subscripts: IndexTuple
    ) -> dict[SymbolLabel, sp.Expr]:
        """The bindings, with each index array in the subscripts of `element` read at `subscripts`."""
        columns = self.infer_shape.find_index_arrays(element)
        entries = self._lower_broadcast_operands(element, columns, subscripts)
        return dict(zip(map(get_symbol_label, columns), entries, strict=True)) | self.bindings

    def _lower_subscripted_expression(self, expr: sp.Basic, bindings: dict[SymbolLabel, sp.Expr]) -> sp.Expr:
        operand = expr.args[0]
        subscripts = tuple(lower_index_expression(subscript, bindings) for subscript in expr.args[1:])
        zero_subscripts = [0, *self.signature.name_generator.indices_by_span.get((sp.S.Zero, sp.S.Zero), [])]
        # An axis of length 1 is dropped, so binding the data would not see this.
        if any(
            size == 1 and position not in zero_subscripts
            for size, position in zip(self.infer_shape(operand), subscripts, strict=True)
        ):
            raise Error(f"{expr} could read outside {operand}, whose shape is {self.infer_shape(operand)}.")
        return self.lower_entry(operand, subscripts)

    def _lower_broadcast_operands(
        self, expr: sp.Basic, operands: Sequence[sp.Basic], subscripts: IndexTuple
    ) -> list[sp.Basic]:
        """The entry of each operand that broadcasts to the entry of `expr` at `subscripts`."""
        aligns_with_rows = len(subscripts) == 2 and self.infer_shape.broadcasts_vectors_as_columns(expr)
        entries = []
        for operand in operands:
            shape = self.infer_shape(operand)
            operand_subscripts = (
                subscripts[:1]
                if aligns_with_rows and len(shape) == 1
                else subscripts[len(subscripts) - len(shape) :]
            )
            entries.append(
                self.lower_entry(
                    operand,
                    tuple(
                        sp.S.Zero if size == 1 else position
                        for size, position in zip(shape, operand_subscripts, strict=True)
                    ),
                )
            )
        return entries

    def _lower_matrix_chain_product(self, matrices: list[sp.Basic], row: sp.Expr, column: sp.Expr) -> sp.Expr:
        """An entry of a product of matrices, bracketed so that vectors are multiplied first."""
        if len(matrices) <= 1:
            return sp.Mul(
                *(
                    self.lower_entry(matrix, (row, column)[: len(self.infer_shape(matrix))])
                    for matrix in matrices
                )
            )
        starts_with_row = self.infer_shape(matrices[0])[0] == 1
        ends_with_column = self.infer_shape(matrices[-1])[1:] in ((), (1,))
        split = (
            len(matrices) // 2
            if starts_with_row and ends_with_column
            else 1
            if ends_with_column
            else len(matrices) - 1
        )
        left, right = matrices[:split], matrices[split:]
        return self._build_sum_over_shape(
            sp.Tuple(*matrices),
            self.infer_shape(right[0])[:1],
            lambda scope, summed_indices: (
                scope._lower_matrix_chain_product(left, row, summed_indices[0])
                * scope._lower_matrix_chain_product(right, summed_indices[0], column)
            ),
        )

    def _lower_aggregate(self, expr: Aggregate, subscripts: IndexTuple) -> sp.Expr:
        operand, axis = expr.args[:2]
        shape = self.infer_shape(operand)
        if not shape and isinstance(expr, SumOf):
            raise Error(
                f"{expr} has no column or array to sum over. Leave the sum out, "
                "or multiply by n to count a number once for each row."
            )
        summed_shape = shape if axis == ALL_AXES else shape[axis : axis + 1]
        order = self.lower_entry(expr.args[2]) if isinstance(expr, NormOf) else None

        def build_power(base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
            is_within_limits = order in (1, 2) or not _list_numeric_factors([base])
            return (
                base**exponent
                if is_within_limits
                else _build_within_parser_limits(expr, builders.build_power, base, exponent)
            )

        def build_term(scope: _Lowering, summed_indices: IndexTuple) -> sp.Expr:
            value = scope.lower_entry(
                operand,
                summed_indices
                if axis == ALL_AXES
                else subscripts[:axis] + summed_indices + subscripts[axis:],
            )
            if order is None:
                return value
            if not summed_shape:
                return apply_unevaluated(sp.Abs, value)
            return build_power(value if order.is_even else sp.Abs(value, evaluate=False), order)

        result = self._build_sum_over_shape(operand, summed_shape, build_term)
        if isinstance(expr, MeanOf):
            return result / sp.Mul(*summed_shape)
        return result if order is None or not summed_shape else build_power(result, 1 / order)

    def _build_sum_over_shape(
        self, source: sp.Basic, summed_shape: Shape, build_term: Callable[[_Lowering, IndexTuple], sp.Expr]
    ) -> sp.Expr:
        """The sum of `term` over every index tuple of an array of shape `summed_shape`."""
        if not summed_shape:
            return build_term(self, ())

        def sum_remaining_axes(scope: _Lowering, position: sp.Expr) -> sp.Expr:
            return scope._build_sum_over_shape(
                source,
                summed_shape[1:],
                lambda innermost, summed_indices: build_term(innermost, (position, *summed_indices)),
            )

        if _is_unit_or_explicit_matrix_axis(source, summed_shape[0]):
            return sp.Add(
                *(sum_remaining_axes(self, sp.Integer(position)) for position in range(summed_shape[0]))
            )
        loop = self.signature.name_generator.make_loop(
            (sp.S.Zero, summed_shape[0] - 1), self.enclosing_indices
        )
        body = sum_remaining_axes(self._make_nested_scope({}, loop.index), loop.index)
        for factor in sp.Mul.make_args(body):
            if (
                isinstance(factor, sp.KroneckerDelta)
                and loop.index in factor.args
                and source.has(sp.Identity, sp.DiagMatrix)
            ):
                return substitute_subexpressions(
                    body / factor, {loop.index: sp.Add(*factor.args) - loop.index}
                )
        return build_sum(body, loop)

    def _lower_sum_or_product_with_limits(
        self, expr: sp.Sum | sp.Product, limits: list[tuple[sp.Basic, ...]], subscripts: IndexTuple
    ) -> sp.Expr:
        if not limits:
            return self.lower_entry(expr.function, subscripts)
        index, first, last = limits[0]
        span = lower_index_expression(first, self.bindings), lower_index_expression(last, self.bindings)
        preferred_name = "i" if isinstance(get_symbol_label(index), sp.Dummy) else index.name
        loop: Loop = self.signature.name_generator.make_loop(span, self.enclosing_indices, preferred_name)
        body = self._make_nested_scope(
            {get_symbol_label(index): loop.index}, loop.index
        )._lower_sum_or_product_with_limits(expr, limits[1:], subscripts)
        return build_sum(body, loop) if isinstance(expr, sp.Sum) else IndexProduct(body, *loop)

    def _make_nested_scope(self, bindings: dict[SymbolLabel, sp.Expr], *indices: sp.Symbol) -> _Lowering:
        return _Lowering(self.signature, self.bindings | bindings, self.enclosing_indices + indices)


def _unpack_vector_arguments(table: SymbolTable, parameters: Collection[str]) -> SymbolTable:
    """Write an undefined h(theta, x) as h(theta[0], theta[1], x). It would otherwise apply elementwise."""

    def is_array_parameter(node: sp.Basic) -> bool:
        return isinstance(node, sp.MatrixSymbol | sp.IndexedBase) and node.name in parameters

    def list_entries(argument: sp.Basic, call: sp.Basic) -> list[sp.Basic]:
        if not is_array_parameter(argument):
            return [argument]
        if not (argument.is_Matrix and argument.cols == 1 and argument.rows.is_Integer):
            raise Error(
                f"An undefined function takes scalars and vectors of a fixed length, but {call} is given the "
                f"array {argument}. Declare it as MatrixSymbol('{argument}', 3, 1), with its own length, "
                "or pass a scalar such as a dot product."
            )
        return [argument[index, 0] for index in range(argument.rows)]

    calls = [
        call
        for call in list_undefined_calls(table.expr)
        if len(call.args) > 1 and any(map(is_array_parameter, call.args))
    ]
    if not calls:
        return table

    def unpack_call(node: sp.Basic) -> sp.Basic:
        if not (is_undefined_call(node) and len(node.args) > 1):
            return node
        return node.func(*(entry for argument in node.args for entry in list_entries(argument, node)))

    outputs = {name: rewrite_bottom_up(expr, unpack_call) for name, expr in table.outputs.items()}
    source = outputs[COST_OUTPUT_NAME] if table.is_cost else outputs
    return SymbolTable(source, table.user_shapes, table.index_column_names)


def _is_unit_or_explicit_matrix_axis(source: sp.Basic, size: sp.Expr) -> bool:
    """An axis of length 1 needs no loop, and an explicit matrix cannot take a symbolic subscript."""
    return size == 1 or (size.is_Integer and sp.Tuple(source).has(sp.ImmutableDenseMatrix))


def _list_numeric_factors(parts: Sequence[sp.Basic]) -> list[sp.Expr]:
    return [factor for part in parts for factor in sp.Mul.make_args(part) if is_number(factor)]


def _build_within_parser_limits(
    source: sp.Basic, build: Callable[..., sp.Expr], *operands: object
) -> sp.Expr:
    """Apply the parser's limits to constants that lowering produces, as in mean(10)^999999999."""
    try:
        return build(*operands)
    except Error as error:
        raise Error(f"In {source}: {error}") from None


def _rewrite_kronecker_as_piecewise(part: sp.Basic) -> sp.Basic:
    if isinstance(part, sp.KroneckerDelta):
        return build_piecewise((1, make_unevaluated_node(sp.Eq, part.args[:2])), (0, True))
    return part
