"""The nodes that SymPy lacks: sums, means and norms of whole arrays, and entrywise formulas.

These nodes are unevaluated. A plain symbol may be a scalar, a column or a matrix, so their meaning is
determined only when the cost is lowered to index form.
"""

from collections.abc import Callable

import sympy as sp
from sympy.printing.printer import Printer

from symdescent.errors import Error
lazy from symdescent.frontend.numpy_printer import format_array_expression

type ExpressionLike = sp.Basic | sp.MatrixBase | float

ALL_AXES = sp.Integer(-1)


class _ArrayNode(sp.Expr):
    def _numpycode(self, printer: Printer) -> str:
        return format_array_expression(self, printer)


class Aggregate(_ArrayNode):
    """`Aggregate(operand, axis, ...)`, over one axis or ALL_AXES."""

    is_commutative = True
    is_number = False
    text_name = ""

    def _format_optional_arguments(self) -> list[str]:
        return [] if self.args[1] == ALL_AXES else [f"axis={self.args[1]}"]

    def _sympystr(self, printer: Printer) -> str:
        arguments = [printer._print(self.args[0]), *self._format_optional_arguments()]
        return f"{self.text_name}({', '.join(arguments)})"

    def _format_axis_subscript(self) -> str:
        return "" if self.args[1] == ALL_AXES else rf"_{{\text{{axis }} {self.args[1]}}}"

    def _latex(self, printer: Printer) -> str:
        operator = rf"\operatorname{{{self.text_name}}}{self._format_axis_subscript()}"
        return rf"{operator}\left({printer._print(self.args[0])}\right)"


class SumOf(Aggregate):
    text_name = "sum"


class MeanOf(Aggregate):
    text_name = "mean"


class NormOf(Aggregate):
    """`NormOf(operand, axis, p)`."""

    text_name = "norm"

    def _format_optional_arguments(self) -> list[str]:
        return ([] if self.args[2] == 2 else [str(self.args[2])]) + super()._format_optional_arguments()

    def _latex(self, printer: Printer) -> str:
        order = printer._print(self.args[2]) + (
            rf",\,\text{{axis }} {self.args[1]}" if self._format_axis_subscript() else ""
        )
        return rf"\left\lVert {printer._print(self.args[0])} \right\rVert" + (
            "" if order == "2" else f"_{{{order}}}"
        )


class _MatrixNode(sp.MatrixExpr):
    _numpycode = _ArrayNode._numpycode

    def _entry(self, row: sp.Expr, column: sp.Expr, **options: object) -> sp.Expr:
        return sp.matrices.expressions.matexpr.MatrixElement(self, row, column)


class AxisAggregate(_MatrixNode):
    """An aggregate of a SymPy matrix over one axis, which keeps a length of 1."""

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        operand, axis = self.args[0].args[:2]
        return tuple(sp.S.One if index == axis else size for index, size in enumerate(operand.shape))

    def _sympystr(self, printer: Printer) -> str:
        return printer._print(self.args[0])

    _latex = _sympystr


class Entrywise(_MatrixNode):
    """`Entrywise(Lambda, *operands)`: a scalar formula of matrices, with NumPy's broadcasting."""

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        shapes = [operand.shape for operand in self.args[1:] if isinstance(operand, sp.MatrixExpr)]
        return tuple(
            next((size for size in sizes if size != 1), sp.S.One) for sizes in zip(*shapes, strict=True)
        )

    def _sympystr(self, printer: Printer) -> str:
        formula, *operands = self.args
        names = [
            printer._print(operand) if operand.is_symbol else f"({printer._print(operand)})"
            for operand in operands
        ]
        return f"({printer._print(formula(*map(sp.Symbol, names)))})"

    def _latex(self, printer: Printer) -> str:
        formula, *operands = self.args
        names = [rf"{{{printer.parenthesize(operand, 45)}}}" for operand in operands]
        return rf"\left({printer._print(formula(*map(sp.Symbol, names)))}\right)"


class MatrixProduct(_ArrayNode):
    """`left @ right` in text, by NumPy's rules for vectors and matrices."""

    is_commutative = True
    is_number = False

    def _sympystr(self, printer: Printer) -> str:
        return "(" + " @ ".join(printer.parenthesize(side, 50) for side in self.args) + ")"

    def _latex(self, printer: Printer) -> str:
        return r"\left(" + " ".join(printer.parenthesize(side, 50) for side in self.args) + r"\right)"


class Transposed(_ArrayNode):
    """`operand.T` in text. As in NumPy, it leaves a vector as it is."""

    is_commutative = True
    is_number = False

    def _sympystr(self, printer: Printer) -> str:
        return printer.parenthesize(self.args[0], 100) + ".T"

    def _latex(self, printer: Printer) -> str:
        return f"{{{printer.parenthesize(self.args[0], 100)}}}^{{T}}"


class Element(_ArrayNode):
    """`operand[indices]` in text, where the operand is not a plain name. Indices start at 0."""

    is_commutative = True
    is_number = False

    def _sympystr(self, printer: Printer) -> str:
        return f"{printer.parenthesize(self.args[0], 100)}[{printer.stringify(self.args[1:], ', ')}]"

    def _latex(self, printer: Printer) -> str:
        indices = ",".join(map(printer._print, self.args[1:]))
        return f"{{{printer.parenthesize(self.args[0], 100)}}}_{{{indices}}}"


def is_number(expr: sp.Basic) -> bool:
    """SymPy's own test builds the body of a Sum again, by constructors that can fail."""
    return not expr.has(sp.Symbol) and bool(expr.is_number)


def convert_to_expression(value: object) -> sp.Basic:
    """`value` as SymPy. Text is rejected, because `sympify` would run it as code."""
    if isinstance(value, sp.IndexedBase):
        return value.label
    try:
        return sp.sympify(value, strict=True)
    except sp.SympifyError:
        raise Error(
            f"Expected a SymPy expression, not {type(value).__name__}. "
            "State the cost in symbols, and pass their values as data."
        ) from None


def _build_aggregate(
    aggregate_type: type[Aggregate], operand: ExpressionLike, axis: int | None, *options: sp.Expr
) -> sp.Expr:
    if axis not in (None, 0, 1):
        raise Error(
            f"The axis of {aggregate_type.text_name} is 0 (down the rows) or 1 (along each row), "
            f"not {axis!r}."
        )
    operand = convert_to_expression(operand)
    node = aggregate_type(operand, ALL_AXES if axis is None else sp.Integer(axis), *options)
    return AxisAggregate(node) if axis is not None and isinstance(operand, sp.MatrixExpr) else node


def sum(operand: ExpressionLike, axis: int | None = None) -> sp.Expr:
    """The sum over the rows of a table, or over the entries of a matrix or one of its axes.

    >>> import sympy as sp, symdescent as sd
    >>> a, x, y = sp.symbols("a x y")
    >>> sd.sum((a * x - y) ** 2)
    sum((a*x - y)**2)
    """
    return _build_aggregate(SumOf, operand, axis)


def mean(operand: ExpressionLike, axis: int | None = None) -> sp.Expr:
    """The mean over the rows of a table, or over the entries of a matrix or one of its axes.

    >>> import sympy as sp, symdescent as sd
    >>> sd.mean(sp.MatrixSymbol("A", 5, 3), axis=0).shape
    (1, 3)
    """
    return _build_aggregate(MeanOf, operand, axis)


def norm(operand: ExpressionLike, p: ExpressionLike = 2, axis: int | None = None) -> sp.Expr:
    """The entrywise p-norm: Euclidean for a vector and Frobenius for a matrix, by default.

    >>> import sympy as sp, symdescent as sd
    >>> sd.norm(sp.MatrixSymbol("w", 3, 1), 1)
    norm(w, 1)
    """
    order = convert_to_expression(p)
    if order.is_number and not (order.is_positive and order.is_finite):
        raise Error(f"The order of a norm must be positive and finite, not {p}.")
    if order.is_Float and order == float(int(order)):
        order = sp.Integer(int(order))
    return _build_aggregate(NormOf, operand, axis, order)


def entrywise(formula: Callable[..., sp.Expr], *operands: ExpressionLike) -> sp.Expr:
    """A scalar formula applied to each entry of its operands, with NumPy's broadcasting.

    >>> import sympy as sp, symdescent as sd
    >>> Z, b = sp.MatrixSymbol("Z", 5, 3), sp.MatrixSymbol("b", 1, 3)
    >>> sd.entrywise(lambda z, c: sp.tanh(z + c), Z, b).shape
    (5, 3)
    """
    arguments = [convert_to_expression(operand) for operand in operands]
    if not any(isinstance(argument, sp.MatrixExpr) for argument in arguments):
        return formula(*arguments)
    entries = tuple(sp.Dummy("entry", real=True) for _ in arguments)
    return Entrywise(sp.Lambda(entries, convert_to_expression(formula(*entries))), *arguments)
