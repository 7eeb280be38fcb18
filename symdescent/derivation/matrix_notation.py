"""Conversion of an index formula to matrix notation. It changes the notation and never differentiates."""

import functools
from collections.abc import Callable, Iterable, Sequence

import sympy as sp

from symdescent.derivation.matrix_algebra import (
    add_matrices,
    build_hadamard_product,
    build_inner_product,
    build_kronecker_product,
    multiply_scalars_and_matrices,
    transpose_matrix,
)
from symdescent.derivation.nodes import (
    Diag,
    Elementwise,
    ElementwiseOperand,
    ElementwisePower,
    KroneckerDeltaEntry,
    MatrixRow,
    Nabla,
    Norm,
    Ones,
    PartialDerivative,
    Softmax,
)
from symdescent.derivation.simplification import build_sum_with_hoisted_factors
from symdescent.derivation.user_symbols import UserSymbolMapper, rebuild_node_for_display
from symdescent.ir.index_form import (
    IndexSum,
    Loop,
    Loops,
    Reduction,
    find_free_indices,
    find_references,
    get_reference_name,
    get_subscripts,
)
from symdescent.ir.traversal import substitute_subexpressions
from symdescent.transforms.term_matching import remove_factors


class NoMatrixFormError(Exception):
    """The formula cannot be written without indices."""


class MatrixNotationConverter:
    """With `get_definition`, named intermediates are inlined. Without it, they become matrix symbols."""

    def __init__(
        self,
        user_symbols: UserSymbolMapper,
        get_definition: Callable[[sp.Expr, Loops], sp.Expr] | None = None,
    ) -> None:
        self.user_symbols = user_symbols
        self.get_definition = get_definition
        self.convert_expression = functools.cache(self._convert_uncached)

    def convert_block(self, entry: sp.Expr, rows: Loops, columns: Loops) -> sp.Expr:
        """Return the matrix with this generic `entry`. Two loops per axis give Kronecker products."""
        if len(rows) <= 1 and len(columns) <= 1:
            matrix = self.convert_expression(entry, (*rows, *columns))
            return transpose_matrix(matrix) if columns and not rows else matrix
        if entry == 0:
            return sp.ZeroMatrix(*(sp.Mul(*map(self._get_loop_length, loops)) for loops in (rows, columns)))
        if not len(rows) == len(columns) == 2:
            raise NoMatrixFormError
        left_loops, right_loops = zip(rows, columns, strict=True)
        terms = []
        for term in sp.Add.make_args(entry):
            scalars, left, right = _group_factors_by_indices(
                sp.Mul.make_args(term), (), left_loops, right_loops
            )
            product = build_kronecker_product(
                self._multiply_factors_and_convert(left, left_loops),
                self._multiply_factors_and_convert(right, right_loops),
            )
            terms.append(
                multiply_scalars_and_matrices(self._multiply_factors_and_convert(scalars, ()), product)
            )
        return add_matrices(terms)

    def _get_loop_length(self, loop: Loop) -> sp.Expr:
        return self.user_symbols.convert_index_formula(loop.length)

    def _multiply_factors_and_convert(self, factors: Iterable[sp.Expr], loops: Loops) -> sp.Expr:
        return self.convert_expression(sp.Mul(*factors), loops)

    def _convert_uncached(self, expr: sp.Expr, loops: Loops) -> sp.Expr:
        """Return a scalar, a column vector or a matrix, for zero, one or two `loops`."""
        used_loops = tuple(loop for loop in loops if loop.index in find_free_indices(expr))
        is_rectangular = not any(find_free_indices(sp.Tuple(*loop.span)) for loop in loops)
        if len(used_loops) < len(find_free_indices(expr)) or not is_rectangular:
            raise NoMatrixFormError
        if used_loops != loops:
            return self._broadcast_to_loops(expr, used_loops, loops)
        if expr.is_Indexed or expr.is_Symbol:
            return self._convert_reference(expr, loops)
        if expr.is_Atom:
            return expr
        if isinstance(expr, IndexSum):
            return (
                self._convert_sum_to_matrix_product(expr, loops)
                if loops
                else self._convert_sum_to_norm_or_inner_product(expr)
            )
        if isinstance(expr, PartialDerivative):
            return self._convert_partial_derivative(expr, loops)
        if isinstance(expr, Reduction) or (isinstance(expr, KroneckerDeltaEntry) and len(loops) == 1):
            raise NoMatrixFormError
        if not loops:
            return rebuild_node_for_display(
                expr, [self.convert_expression(operand, ()) for operand in expr.args]
            )
        if _has_transposed_subscripts(expr, loops):
            return transpose_matrix(self.convert_expression(expr, loops[::-1]))
        if expr.is_Add:
            return self._convert_sum_of_terms(expr, loops)
        if expr.is_Mul or isinstance(expr, KroneckerDeltaEntry) or _has_negative_exponent(expr):
            return self._match_softmax(expr, loops) or self._convert_factors_to_vector_or_matrix(
                sp.Mul.make_args(expr), loops
            )
        if expr.is_Pow and not find_free_indices(expr.exp) and expr.exp != sp.S.Half:
            base = self.convert_expression(expr.base, loops)
            return ElementwisePower(base, self.convert_expression(expr.exp, ()))
        return self._build_elementwise_matrix(self._convert_function_arguments(expr, loops), loops)

    def _convert_sum_of_terms(self, expr: sp.Add, loops: Loops) -> sp.Expr:
        constant, variable_part = expr.as_coeff_Add()
        # A scalar added to a diagonal matrix would be misread as a multiple of the identity.
        if constant == 0 or variable_part.has(KroneckerDeltaEntry):
            return add_matrices([self.convert_expression(term, loops) for term in expr.args])
        terms = (
            coefficient * ElementwiseOperand(self.convert_expression(term, loops))
            for coefficient, term in (term.as_coeff_Mul() for term in sp.Add.make_args(variable_part))
        )
        return self._build_elementwise_matrix(sp.Add(constant, *terms), loops)

    def _build_elementwise_matrix(self, formula: sp.Expr, loops: Loops) -> sp.Expr:
        if formula.has(ElementwiseOperand):
            return Elementwise(formula)
        # Two intermediates had the same matrix form, and cancelled.
        return multiply_scalars_and_matrices(formula, self._broadcast_to_loops(sp.S.One, (), loops))

    def _broadcast_to_loops(self, expr: sp.Expr, used_loops: Loops, loops: Loops) -> sp.Expr:
        row_count, column_count = (*map(self._get_loop_length, loops), sp.S.One)[:2]
        if expr == 0:
            return sp.ZeroMatrix(row_count, column_count)
        operand = self.convert_expression(expr, used_loops)
        if not used_loops:
            return multiply_scalars_and_matrices(operand, Ones(row_count, column_count))
        if used_loops[0] == loops[0]:
            return multiply_scalars_and_matrices(operand, Ones(1, column_count))
        return multiply_scalars_and_matrices(Ones(row_count, 1), transpose_matrix(operand))

    def _convert_reference(self, reference: sp.Expr, loops: Loops) -> sp.Expr:
        name, symbols = get_reference_name(reference), self.user_symbols
        if reference.is_Symbol and reference.is_integer:
            raise NoMatrixFormError
        if self.get_definition and name in symbols.display_names:
            if _has_transposed_subscripts(reference, loops):
                return transpose_matrix(self.convert_expression(reference, loops[::-1]))
            return self.convert_expression(self.get_definition(reference, loops), loops)
        if not reference.is_Indexed:
            return symbols.get_symbol(name)
        array = symbols.arrays[name]
        offsets = [index - first for index, (first, _) in zip(reference.indices, array.axes, strict=True)]
        looped_axes = [axis for axis, offset in enumerate(offsets) if find_free_indices(offset)]
        length_by_offset = {loop.index - loop.first: loop.length for loop in loops}
        if len(array.axes) > 2 or len(looped_axes) != len(loops):
            raise NoMatrixFormError
        if any(length_by_offset.get(offsets[axis]) != array.shape[axis] for axis in looped_axes):
            raise NoMatrixFormError
        matrix = symbols.get_symbol(name)
        if not loops:
            return matrix[(*map(symbols.convert_index_formula, offsets), 0)[:2]]
        if len(loops) == len(array.axes):
            return matrix if offsets[0] == loops[0].index - loops[0].first else transpose_matrix(matrix)
        matrix, row = (matrix, offsets[0]) if looped_axes == [1] else (transpose_matrix(matrix), offsets[1])
        if matrix.shape[0] == 1:
            return transpose_matrix(matrix)
        return MatrixRow(matrix, symbols.convert_index_formula(row))

    def _convert_partial_derivative(self, partial: PartialDerivative, loops: Loops) -> sp.Expr:
        if not loops:
            return self.user_symbols.convert_index_formula(partial)
        if _has_transposed_subscripts(partial, loops):
            return transpose_matrix(self._convert_partial_derivative(partial, loops[::-1]))
        variable = self.convert_expression(partial.args[1], loops)
        if not isinstance(variable, sp.MatrixSymbol):
            raise NoMatrixFormError
        return Nabla(self.user_symbols.convert_index_formula(partial.args[0]), 1, *variable.shape, variable)

    def _convert_function_arguments(self, node: sp.Basic, loops: Loops) -> sp.Basic:
        """Convert the arguments of a function call or a condition to scalars and elementwise operands."""
        arguments = []
        for argument in node.args:
            if not isinstance(argument, sp.Expr):
                arguments.append(
                    self._convert_function_arguments(argument, loops) if argument.args else argument
                )
            elif find_free_indices(argument):
                arguments.append(_wrap_elementwise_operand(self.convert_expression(argument, loops)))
            else:
                arguments.append(self.convert_expression(argument, ()))
        return rebuild_node_for_display(node, arguments)

    def _match_softmax(self, expr: sp.Expr, loops: Loops) -> sp.Expr | None:
        """Match exp(z[j]) / Σₖ exp(z[k])."""
        if len(expr.args) != 2:
            return None
        for numerator, reciprocal in (expr.args, expr.args[::-1]):
            normalizer, exponent = reciprocal.as_base_exp()
            if not (numerator.func is sp.exp and isinstance(normalizer, IndexSum) and exponent == -1):
                continue
            for loop in loops:
                if (
                    loop.span == normalizer.loop.span
                    and substitute_subexpressions(normalizer.body, {normalizer.loop.index: loop.index})
                    == numerator
                    and loop.index not in find_free_indices(normalizer)
                ):
                    loop_order = (*(other for other in loops if other != loop), loop)
                    softmax = Softmax(self.convert_expression(numerator.args[0], loop_order), len(loops) - 1)
                    return softmax if loop_order == loops else transpose_matrix(softmax)
        return None

    def _convert_factors_to_vector_or_matrix(self, factors: Sequence[sp.Expr], loops: Loops) -> sp.Expr:
        if len(loops) == 1:
            scalars, vectors = _group_factors_by_indices(factors, (), loops)
            return multiply_scalars_and_matrices(
                *(self.convert_expression(scalar, ()) for scalar in scalars),
                self._convert_elementwise_product(vectors, loops),
            )
        row, column = loops
        delta = next((factor for factor in factors if isinstance(factor, KroneckerDeltaEntry)), None)
        if delta is not None:
            if set(delta.args) != {row.index, column.index} or row.span != column.span:
                raise NoMatrixFormError
            diagonal = sp.Mul(*(factor for factor in factors if factor != delta))
            if row.index in {reduction.loop.index for reduction in diagonal.atoms(Reduction)}:
                raise NoMatrixFormError  # the substitution below would capture the index
            return self._build_diagonal_matrix(
                substitute_subexpressions(diagonal, {column.index: row.index}), row
            )
        scalars, left, right, matrices = _group_factors_by_indices(factors, (), (row,), (column,), loops)
        coefficient = self._multiply_factors_and_convert(scalars, ())
        if not matrices:  # an outer product
            return multiply_scalars_and_matrices(
                coefficient,
                self._multiply_factors_and_convert(left, (row,)),
                transpose_matrix(self._multiply_factors_and_convert(right, (column,))),
            )
        row_scaling = self._build_diagonal_matrix(sp.Mul(*left), row)
        column_scaling = self._build_diagonal_matrix(sp.Mul(*right), column)
        matrix = self._convert_elementwise_product(matrices, loops)
        return multiply_scalars_and_matrices(coefficient, row_scaling, matrix, column_scaling)

    def _convert_elementwise_product(self, factors: Sequence[sp.Expr], loops: Loops) -> sp.Expr:
        multipliers = [
            self.convert_expression(factor, loops) for factor in factors if not _has_negative_exponent(factor)
        ]
        divisors = [
            self.convert_expression(1 / factor, loops) for factor in factors if _has_negative_exponent(factor)
        ]
        if not divisors:
            return build_hadamard_product(multipliers)
        numerator = ElementwiseOperand(build_hadamard_product(multipliers)) if multipliers else 1
        return self._build_elementwise_matrix(
            numerator / ElementwiseOperand(build_hadamard_product(divisors)), loops
        )

    def _build_diagonal_matrix(self, diagonal: sp.Expr, loop: Loop) -> sp.Expr:
        scalars, vectors = _group_factors_by_indices(sp.Mul.make_args(diagonal), (), (loop,))
        if vectors:
            matrix = Diag(self._multiply_factors_and_convert(vectors, (loop,)))
        else:
            matrix = sp.Identity(self._get_loop_length(loop))
        return multiply_scalars_and_matrices(self._multiply_factors_and_convert(scalars, ()), matrix)

    def _convert_sum_to_matrix_product(self, index_sum: IndexSum, loops: Loops) -> sp.Expr:
        """Convert a sum with free indices to A·v or to A·diag(v)·B."""
        sum_loop = index_sum.loop
        try:
            vectors, left, *right = _group_factors_by_indices(
                sp.Mul.make_args(index_sum.body), (sum_loop,), *((loop, sum_loop) for loop in loops)
            )
        except NoMatrixFormError:
            return self._convert_uncached(_distribute_index_sum_over_terms(index_sum), loops)
        matrix = self._multiply_factors_and_convert(left, (loops[0], sum_loop))
        if not right:
            return multiply_scalars_and_matrices(
                matrix, self._multiply_factors_and_convert(vectors, (sum_loop,))
            )
        weights = self._build_diagonal_matrix(sp.Mul(*vectors), sum_loop)
        return multiply_scalars_and_matrices(
            matrix, weights, self._multiply_factors_and_convert(right[0], (sum_loop, loops[1]))
        )

    def _convert_sum_to_norm_or_inner_product(self, index_sum: IndexSum) -> sp.Expr:
        """Convert a sum without free indices to a norm or an inner product."""
        loops: Loops = (index_sum.loop,)
        body = index_sum.body
        if isinstance(body, IndexSum) and all(
            len(find_free_indices(factor)) == 2 for factor in sp.Mul.make_args(body.body)
        ):
            loops, body = (*loops, body.loop), body.body
        if body.is_Indexed and body.indices == (index_sum.loop.index,) * 2:  # a trace
            column = Loop(sp.Dummy(integer=True), *index_sum.loop.span)
            matrix = self.convert_expression(body.base[index_sum.loop.index, column.index], (*loops, column))
            return build_inner_product(sp.Identity(matrix.rows), matrix)
        if body.is_Pow and body.exp == 2:
            return Norm(self.convert_expression(body.base, loops), sp.Integer(2)) ** 2
        if body.func is sp.Abs:
            return Norm(self.convert_expression(body.args[0], loops), sp.S.One)
        factors = sorted(
            sp.Mul.make_args(body),
            key=lambda factor: (_has_negative_exponent(factor), -len(get_subscripts(factor))),
        )
        left = factors[0] if len(factors) > 1 else sp.S.One
        right = remove_factors(body, left)
        return build_inner_product(
            self.convert_expression(left, loops), self.convert_expression(right, loops)
        )


def _wrap_elementwise_operand(matrix: sp.MatrixExpr) -> sp.Expr:
    if isinstance(matrix, Elementwise) and matrix.args[0].is_Function:
        return matrix.args[0]
    return ElementwiseOperand(matrix)


def _has_negative_exponent(factor: sp.Expr) -> bool:
    return bool(factor.is_Pow and factor.exp.is_Number and factor.exp < 0)


def _group_factors_by_indices(factors: Iterable[sp.Expr], *loop_groups: Loops) -> list[list[sp.Expr]]:
    """Assign each factor to the first of `loop_groups` that binds all of its free indices."""
    groups: list[list[sp.Expr]] = [[] for _ in loop_groups]
    for factor in factors:
        if factor == 1:
            continue
        for group, loops in zip(groups, loop_groups, strict=True):
            if find_free_indices(factor) <= {loop.index for loop in loops}:
                group.append(factor)
                break
        else:
            raise NoMatrixFormError
    return groups


def _distribute_index_sum_over_terms(index_sum: IndexSum) -> sp.Expr:
    """Distribute `index_sum` over the terms of a factor that has more than two free indices."""
    for factor in sp.Mul.make_args(index_sum.body):
        if factor.is_Add and len(find_free_indices(factor)) > 2:
            cofactor = remove_factors(index_sum.body, factor)
            return sp.Add(
                *(build_sum_with_hoisted_factors(cofactor * term, [index_sum.loop]) for term in factor.args)
            )
    raise NoMatrixFormError


def _has_transposed_subscripts(expr: sp.Expr, loops: Loops) -> bool:
    """Whether the matrices of an elementwise formula are all subscripted in the reverse order of `loops`."""
    indices = tuple(loop.index for loop in loops)
    subscripts = {get_subscripts(reference) for reference in find_references(expr)}
    return len(loops) == 2 and indices[::-1] in subscripts and indices not in subscripts
