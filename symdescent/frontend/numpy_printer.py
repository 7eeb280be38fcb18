"""Prints array expressions for `sympy.lambdify`, and holds the functions that the printed code calls.

SymPy's own printer assumes that a vector is a 2-D column, that subscripts start at 0, and that the size of
an identity is a number. Nodes are matched by class name, as in every SymPy printer.
"""

import functools
from collections.abc import Iterable, Sequence

import sympy as sp
from sympy.printing.printer import Printer
lazy import numpy as np
lazy from numpy.typing import ArrayLike

_TEXT_NODE_NAMES = frozenset({"SumOf", "MeanOf", "NormOf", "MatrixProduct", "Transposed", "Element"})


def convert_to_matrix(value: ArrayLike, is_row: bool) -> np.ndarray:
    matrix = np.asarray(value) * 1.0 if np.asarray(value).dtype.kind in "iub" else np.asarray(value)
    return matrix if matrix.ndim == 2 else matrix.reshape((1, -1) if is_row else (-1, 1))


def convert_to_rank(value: ArrayLike, rank: int) -> np.ndarray:
    """A column of an `IndexedBase` with one subscript is a vector."""
    array = np.asarray(value)
    return array.reshape(-1) if rank == 1 and array.ndim == 2 and 1 in array.shape else array


def resolve_size(size: float | sp.Symbol, *matrices_and_axes: tuple[np.ndarray, int]) -> float | sp.Symbol:
    """A size that is not an argument of the function is still a symbol. A shape then gives its value."""
    if not isinstance(size, sp.Symbol):
        return size
    return next((matrix.shape[axis] for matrix, axis in matrices_and_axes), size)


def match_vector_rank(result: np.ndarray, *vectors: ArrayLike) -> np.ndarray:
    """A column result is 1-D if a vector argument is."""
    return result[:, 0] if any(np.ndim(vector) == 1 for vector in vectors) else result


def align_columns(*values: ArrayLike) -> list[np.ndarray]:
    """Beside a vector, an array of shape (n, 1) is a vector too, and not an operand of an outer product."""
    arrays = [np.asarray(value) * 1.0 for value in values]
    has_vector = any(array.ndim == 1 and array.size > 1 for array in arrays)
    if has_vector and all(array.ndim < 2 or array.shape[1:] == (1,) for array in arrays):
        return [array.reshape(-1) if array.ndim == 2 else array for array in arrays]
    return arrays


def format_array_expression(expr: sp.Basic, outer_printer: Printer) -> str:
    """`expr` as the call of a lambda, whose arguments are its arrays in the ranks of their symbols."""
    if isinstance(outer_printer, _ArrayPrinterMixin):
        raise NotImplementedError(f"lambdify cannot print {type(expr).__name__}.")
    printer = _create_printer_class(outer_printer.__class__)(outer_printer._settings)
    printer.module_imports = outer_printer.module_imports
    printer.first_indices = dict(getattr(expr, "first_indices", ()))
    matrices = {
        symbol: printer.format_call("convert_to_matrix", symbol, symbol.rows == 1)
        for symbol in sorted(expr.atoms(sp.MatrixSymbol), key=str)
    }
    arguments = {
        entry.base.label: printer.format_call("convert_to_rank", entry.base.label, entry.rank)
        for entry in sorted(expr.atoms(sp.Indexed), key=str)
    }
    for size in sorted(expr.free_symbols, key=str):
        sources = [
            f"({source}, {symbol.shape.index(size)})"
            for symbol, source in matrices.items()
            if size in symbol.shape
        ]
        if sources:
            arguments[size] = printer.format_call("resolve_size", size, sources[0])
    arguments |= matrices
    source = printer.format_lambda_call(arguments, printer._print(expr), arguments.values())
    if expr.is_Matrix and expr.shape[1] == 1:
        return printer.format_call(
            "match_vector_rank", source, *(symbol for symbol in arguments if symbol.is_symbol)
        )
    return source


@functools.cache
def _create_printer_class(base: type[Printer]) -> type[Printer]:
    return type("ArrayPrinter", (_ArrayPrinterMixin, base), {})


class _ArrayPrinterMixin(Printer):
    first_indices: dict[str, tuple[int, ...]]  # of the arrays whose subscripts do not start at 0
    _loop_depth = 0

    def _print(self, expr: sp.Basic, **options: object) -> str:
        if plain_class := getattr(expr, "plain_class", None):
            name = plain_class.__name__
        else:
            name = type(expr).__name__
        if isinstance(expr, sp.Basic) and (method := getattr(self, f"_format_{name}", None)):
            return method(expr)
        if isinstance(expr, sp.MatAdd):
            return f"({' + '.join(map(self._print_operand, expr.args))})"
        return super()._print(expr.convert_to_plain_node() if plain_class else expr, **options)

    def _print_operand(self, expr: sp.Basic) -> str:
        return f"({self._print(expr)})"

    def _print_integer(self, expr: sp.Expr) -> str:
        return str(expr) if expr.is_Integer else f"builtins.int({self._print(expr)})"

    def format_call(self, function: str, *arguments: object) -> str:
        """A call of `function`, which is a qualified name or a function of this module."""
        texts = (self._print(item) if isinstance(item, sp.Basic) else str(item) for item in arguments)
        name = self._module_format(function if "." in function else f"{__name__}.{function}")
        return f"{name}({', '.join(texts)})"

    def format_lambda_call(self, parameters: Iterable[sp.Basic], body: str, arguments: Iterable[str]) -> str:
        return f"(lambda {', '.join(map(self._print, parameters))}: {body})({', '.join(arguments)})"

    def _print_generator(self, body: sp.Expr, limits: Iterable[Sequence[sp.Expr]]) -> str:
        self._loop_depth += 1
        parts = [self._print_operand(body)]
        self._loop_depth -= 1
        for index, first, last in limits:
            start, stop = self._print_integer(first), self._print_integer(last + 1)
            parts.append(f"for {self._print(index)} in range({start}, {stop})")
        return " ".join(parts)

    def _print_subscripts(self, subscripts: Iterable[sp.Expr]) -> str:
        return f"[{', '.join(map(self._print_integer, subscripts))}]"

    def _format_MatMul(self, expr: sp.MatMul) -> str:
        scalars = [self._print_operand(factor) for factor in expr.args if not factor.is_Matrix]
        product = " @ ".join(self._print_operand(factor) for factor in expr.args if factor.is_Matrix)
        return f"({' * '.join([*scalars, f'({product})'])})"

    def _format_Transpose(self, expr: sp.Expr) -> str:
        return self.format_call("numpy.transpose", self._print_elementwise(expr.args[0]))

    def _format_Identity(self, expr: sp.Identity) -> str:
        return self.format_call("numpy.eye", self._print_integer(expr.rows))

    def _format_Ones(self, expr: sp.MatrixExpr) -> str:
        return self.format_call("numpy.ones", self._print_subscripts(expr.shape))

    def _format_ZeroMatrix(self, expr: sp.MatrixExpr) -> str:
        return self.format_call("numpy.zeros", self._print_subscripts(expr.shape))

    def _format_Trace(self, expr: sp.Trace) -> str:
        return self.format_call("numpy.trace", expr.arg)

    def _format_HadamardPower(self, expr: sp.Expr) -> str:
        return self.format_call("numpy.power", *expr.args)

    def _format_MatPow(self, expr: sp.MatPow) -> str:
        return self._print_MatPow(expr) if expr.base.is_square else self._format_HadamardPower(expr)

    def _format_DiagMatrix(self, expr: sp.Expr) -> str:
        return self.format_call("numpy.diagflat", expr.args[0])

    def _format_Entrywise(self, expr: sp.Expr) -> str:
        formula, *operands = expr.args
        return self.format_lambda_call(
            formula.variables, self._print(formula.expr), map(self._print, operands)
        )

    def _format_MatrixElement(self, expr: sp.Expr) -> str:
        return self._print_elementwise(expr.args[0]) + self._print_subscripts(expr.args[1:])

    def _format_Indexed(self, entry: sp.Indexed) -> str:
        first_indices = self.first_indices.get(entry.base.name, (0,) * entry.rank)
        if own_first_indices := getattr(entry, "first_indices", ()):
            ((_, first_indices),) = own_first_indices
        offsets = (subscript - first for subscript, first in zip(entry.indices, first_indices, strict=True))
        return self._print(entry.base.label) + self._print_subscripts(offsets)

    def _format_KroneckerDeltaEntry(self, expr: sp.Expr) -> str:
        return f"(1.0 if {' == '.join(map(self._print_operand, expr.args))} else 0.0)"

    def _format_Sum(self, expr: sp.Sum) -> str:
        return f"builtins.sum({self._print_generator(expr.function, expr.limits[::-1])})"

    def _format_Product(self, expr: sp.Product) -> str:
        return self.format_call("numpy.prod", f"[{self._print_generator(expr.function, expr.limits[::-1])}]")

    def _format_Piecewise(self, expr: sp.Piecewise) -> str:
        """In a loop, the branch is selected first, since the others may have subscripts out of bounds."""
        if not self._loop_depth:
            return self._print_Piecewise(expr)
        branches = (
            f"{self._print_operand(b.expr)} if {self._print_operand(b.cond)} else " for b in expr.args
        )
        return f"({''.join(branches)}{self._print(sp.nan)})"

    def _format_IndexNotationMatrix(self, expr: sp.MatrixExpr) -> str:
        formula, rows, columns = expr.args
        entries = f"[{self._print_generator(formula, [*rows, *columns])}]"
        return self.format_call("numpy.reshape", entries, self._print_subscripts(expr.shape))

    def _print_elementwise(self, formula: sp.Expr) -> str:
        """A formula of plain symbols, each of which may be an array."""
        operands: dict[sp.Basic, sp.Dummy] = {}
        traversal = sp.preorder_traversal(formula)
        for node in traversal:
            if node.is_Matrix or node.is_Indexed or isinstance(node, sp.Sum | sp.Product):
                return self._print_operand(formula)
            if node.is_Symbol or type(node).__name__ in _TEXT_NODE_NAMES:
                operands.setdefault(node, sp.Dummy())
                traversal.skip()
        arguments = "*" + self.format_call("align_columns", *operands)
        return self.format_lambda_call(
            operands.values(), self._print(formula.xreplace(operands)), [arguments]
        )

    def _print_reduction(self, method: str, operand: str, aggregate: sp.Expr) -> str:
        axis = aggregate.args[1]
        options = "" if axis < 0 else f"{axis}, keepdims={bool(aggregate.args[0].is_Matrix)}"
        return f"{self.format_call('numpy.asarray', operand)}.{method}({options})"

    def _format_SumOf(self, expr: sp.Expr) -> str:
        return self._print_reduction(expr.text_name, self._print_elementwise(expr.args[0]), expr)

    def _format_NormOf(self, expr: sp.Expr) -> str:
        order = self._print_operand(expr.args[2])
        powers = f"builtins.abs({self._print_elementwise(expr.args[0])}) ** {order}"
        return f"({self._print_reduction('sum', powers, expr)} ** (1 / {order}))"

    def _format_AxisAggregate(self, expr: sp.Expr) -> str:
        return self._print(expr.args[0])

    def _format_MatrixProduct(self, expr: sp.Expr) -> str:
        return self.format_call("numpy.dot", *map(self._print_elementwise, expr.args))

    _format_OneMatrix = _format_Ones
    _format_Transposed = _format_Transpose
    _format_ElementwiseApplyFunction = _format_Entrywise
    _format_Element = _format_MatrixElement
    _format_MeanOf = _format_SumOf
