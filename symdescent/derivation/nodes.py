"""SymPy node classes for the textbook notation of derivatives.

Every node prints through `sympy.latex`, and `doit()` evaluates it once its matrices are explicit.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

import mpmath
import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement
from sympy.printing.precedence import PRECEDENCE, precedence
from sympy.printing.printer import Printer

from symdescent.ir.special_functions import SpecialFunction


class KroneckerDeltaEntry(sp.Function):
    """An entry of the identity matrix: 1 where its two subscripts are equal, and otherwise 0."""

    is_real = True

    @classmethod
    def eval(cls, row: sp.Expr, column: sp.Expr) -> sp.Expr | None:
        return sp.Integer(bool((row - column).is_zero)) if (row - column).is_number else None

    def _sympystr(self, printer: Printer) -> str:
        return f"delta[{printer.stringify(self.args, ', ')}]"

    def _latex(self, printer: Printer, exp: str | None = None) -> str:
        row, column = map(printer._print, self.args)
        separator = "" if (row + column).isalpha() else ","
        symbol = getattr(printer, "delta_symbol", r"\delta")
        return f"{symbol}_{{{row}{separator}{column}}}"


class UnitStep(SpecialFunction):
    """The Heaviside function. SymPy prints `Heaviside` as θ, which is a common parameter name."""

    text_name = "step"
    definition = staticmethod(sp.Heaviside)
    evaluate_precisely = staticmethod(lambda z: (mpmath.sign(z) + 1) / 2)


class PartialDerivative(sp.Expr):
    """`PartialDerivative(function, *variables)`, in which intermediates stand for their definitions."""

    is_commutative = True
    is_number = False

    def _sympystr(self, printer: Printer) -> str:
        return f"Partial({printer.stringify(self.args, ', ')})"

    def _latex(self, printer: Printer) -> str:
        function, *variables = self.args
        order = len(variables)
        numerator = rf"\partial^{{{order}}}" if order > 1 else r"\partial"
        denominator = r" \, ".join(rf"\partial {printer._print(variable)}" for variable in variables)
        if order == 2 and variables[0] == variables[1] and function.is_Symbol and variables[0].is_Symbol:
            denominator = rf"\partial {{{printer._print(variables[0])}}}^{{2}}"
        if function.is_symbol or isinstance(function, MatrixElement):
            return rf"\frac{{{numerator} {printer._print(function)}}}{{{denominator}}}"
        return rf"\frac{{{numerator}}}{{{denominator}}} \left[{printer._print(function)}\right]"


def _has_concrete_shape(*matrices: sp.MatrixExpr) -> bool:
    return all(sp.sympify(size).is_Integer for matrix in matrices for size in matrix.shape)


def _convert_to_explicit_matrix(matrix: sp.MatrixExpr) -> sp.ImmutableMatrix:
    return sp.ImmutableMatrix(matrix.doit().as_explicit())


def _fill_numpy_call_template(printer: Printer, template: str, *arguments: sp.Basic) -> str:
    function_name, _, argument_template = template.partition("(")
    qualified_name = printer._module_format(f"numpy.{function_name}")
    return f"{qualified_name}({argument_template.format(*map(printer._print, arguments))}"


class _ScalarNode(sp.Expr):
    is_commutative = True
    is_number = False
    is_real = True

    def _eval_Abs(self) -> sp.Expr:
        """Skip SymPy's sign simplification, which fails on matrix arguments."""
        return self if self.is_nonnegative else sp.Abs(self, evaluate=False)


class _MatrixReductionNode(_ScalarNode):
    """A scalar function of matrices."""

    numpy_template: str  # for `lambdify`

    def _numpycode(self, printer: Printer) -> str:
        return _fill_numpy_call_template(printer, self.numpy_template, *self.args)

    def doit(self, **hints: object) -> sp.Expr:
        operands = [operand.doit(**hints) for operand in self.args]
        if not _has_concrete_shape(*(operand for operand in operands if operand.is_Matrix)):
            return self.func(*operands)
        return self._evaluate_explicitly(
            *(_convert_to_explicit_matrix(operand) if operand.is_Matrix else operand for operand in operands)
        )


class InnerProduct(_MatrixReductionNode):
    """The Frobenius inner product of two matrices, which for vectors is the dot product."""

    precedence = PRECEDENCE["Mul"]
    numpy_template = "vdot({}, {})"

    @property
    def is_trace(self) -> bool:
        return bool(self.args[0].shape[1] != 1)

    def list_factors(self) -> list[sp.MatrixExpr]:
        """The factors of leftᵀ·right, whose trace this is."""
        left, right = self.args
        transposed = left.arg if isinstance(left, sp.Transpose) else sp.Transpose(left)
        right_factors = list(right.args) if isinstance(right, sp.MatMul) else [right]
        return right_factors if isinstance(left, sp.Identity) else [transposed, *right_factors]

    def _evaluate_explicitly(self, left: sp.Matrix, right: sp.Matrix) -> sp.Expr:
        return sp.Add(*left.multiply_elementwise(right))

    def _sympystr(self, printer: Printer) -> str:
        return f"dot({printer.stringify(self.args, ', ')})"

    def _latex(self, printer: Printer) -> str:
        factors = self.list_factors()
        if not self.is_trace:
            return " ".join(printer.parenthesize(factor, PRECEDENCE["Mul"]) for factor in factors)
        return printer._print(sp.Trace(sp.MatMul(*factors) if len(factors) > 1 else factors[0]))


class Norm(_MatrixReductionNode):
    """`Norm(matrix, p)`: the entrywise p-norm, for p = 1 or p = 2."""

    is_nonnegative = is_extended_nonnegative = True
    numpy_template = "linalg.norm(({}).ravel(), {})"

    def _evaluate_explicitly(self, matrix: sp.Matrix, order: sp.Integer) -> sp.Expr:
        return sp.Add(*(abs(entry) if order == 1 else entry**2 for entry in matrix)) ** (1 / order)

    @property
    def norm_subscript(self) -> str:
        if self.args[1] == 1:
            return "1"
        return "" if 1 in self.args[0].shape else "F"

    def _sympystr(self, printer: Printer) -> str:
        order_text = ", 1" if self.args[1] == 1 else ""
        return f"norm({printer._print(self.args[0])}{order_text})"

    def _latex(self, printer: Printer) -> str:
        subscript = f"_{{{self.norm_subscript}}}" if self.norm_subscript else ""
        return rf"\left\| {printer._print(self.args[0])} \right\|{subscript}"


class ElementwiseOperand(_ScalarNode):
    """A matrix inside the formula of an `Elementwise`, where it represents one of its entries."""

    def _numpycode(self, printer: Printer) -> str:
        return f"({printer._print(self.args[0])})"

    @property
    def precedence(self) -> int:
        return precedence(self.args[0])

    def _sympystr(self, printer: Printer) -> str:
        return printer._print(self.args[0])

    _latex = _sympystr


class _MatrixNode(sp.MatrixExpr):
    numpy_template = ""  # for `lambdify`. Without it the matrix is expanded, which needs concrete sizes

    def _numpycode(self, printer: Printer) -> str:
        if self.numpy_template:
            return _fill_numpy_call_template(printer, self.numpy_template, *self.args)
        return printer._print(self._evaluate_explicitly())

    def _evaluate_explicitly(self) -> sp.Matrix:
        raise NotImplementedError

    def _can_evaluate_explicitly(self) -> bool:
        return _has_concrete_shape(self)

    def doit(self, **hints: object) -> sp.MatrixExpr:
        if self._can_evaluate_explicitly() and not self.has(sp.MatrixSymbol):
            return _expand_to_explicit_matrix(self)
        return self

    def _entry(self, row: sp.Expr, column: sp.Expr, **options: object) -> sp.Expr:
        if self._can_evaluate_explicitly():
            return _expand_to_explicit_matrix(self)[row, column]
        return MatrixElement(self, row, column)

    def _eval_transpose(self) -> sp.MatrixExpr:
        return sp.Transpose(self)


@functools.lru_cache(maxsize=256)
def _expand_to_explicit_matrix(matrix: _MatrixNode) -> sp.ImmutableMatrix:
    return sp.ImmutableMatrix(matrix._evaluate_explicitly())


class Elementwise(_MatrixNode):
    """A scalar formula applied elementwise to `ElementwiseOperand`s of equal shape."""

    numpy_template = "asarray({})"

    def _iterate_operands(self) -> Iterator[ElementwiseOperand]:
        traversal = sp.preorder_traversal(self.args[0])
        for node in traversal:
            if isinstance(node, ElementwiseOperand):
                traversal.skip()
                yield node

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        return next(self._iterate_operands()).args[0].shape

    @property
    def precedence(self) -> int:
        return precedence(self.args[0])

    def _evaluate_explicitly(self) -> sp.Matrix:
        matrices = {node: _convert_to_explicit_matrix(node.args[0]) for node in self._iterate_operands()}

        def evaluate_entry(row: int, column: int) -> sp.Expr:
            entries = {operand: matrix[row, column] for operand, matrix in matrices.items()}
            return self.args[0].xreplace(entries).doit()

        return sp.Matrix(*self.shape, evaluate_entry)

    def _sympystr(self, printer: Printer) -> str:
        return printer._print(self.args[0])

    _latex = _sympystr


class Ones(_MatrixNode):
    """A matrix of ones. SymPy prints `OneMatrix` in a LaTeX font that has no digits."""

    numpy_template = "ones(({}, {}))"

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        return self.args

    @property
    def precedence(self) -> int:
        return PRECEDENCE["Atom" if self.args[1] == 1 else "Mul"]

    def _evaluate_explicitly(self) -> sp.Matrix:
        return sp.ones(*self.shape)

    def _sympystr(self, printer: Printer) -> str:
        return f"ones({printer.stringify(self.args, ', ')})"

    def _latex(self, printer: Printer) -> str:
        row_count, column_count = self.shape
        if column_count == 1:
            return r"\mathbf{1}"
        return r"\mathbf{1}^{T}" if row_count == 1 else r"\mathbf{1}\mathbf{1}^{T}"


class MatrixFunction(_MatrixNode):
    """A function of a matrix, printed as a call of `text_name`."""

    text_name = ""

    def _sympystr(self, printer: Printer) -> str:
        return f"{self.text_name}({printer._print(self.args[0])})"

    def _latex(self, printer: Printer) -> str:
        return rf"\operatorname{{{self.text_name}}}\left({printer._print(self.args[0])}\right)"


class Diag(MatrixFunction):
    """The diagonal matrix whose diagonal is a column vector."""

    text_name = "diag"
    numpy_template = "diagflat({})"

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        return (self.args[0].shape[0],) * 2

    def _evaluate_explicitly(self) -> sp.Matrix:
        return sp.diag(*_convert_to_explicit_matrix(self.args[0]))


class Softmax(MatrixFunction):
    """`Softmax(matrix, axis)`: of a column vector for axis 0, and of each row for axis 1."""

    text_name = "softmax"

    def _numpycode(self, printer: Printer) -> str:
        matrix, axis = map(printer._print, self.args)
        return f"{printer._module_format('scipy.special.softmax')}({matrix}, {axis})"

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        return self.args[0].shape

    def _evaluate_explicitly(self) -> sp.Matrix:
        exponentials = _convert_to_explicit_matrix(self.args[0]).applyfunc(sp.exp)
        return sp.Matrix(
            *self.shape,
            lambda i, j: exponentials[i, j] / sp.Add(*(exponentials[i, :] if self.args[1] else exponentials)),
        )


class MatrixRow(_MatrixNode):
    """`MatrixRow(matrix, i)`: row i, as a column vector."""

    numpy_template = "take({}, [{}], 0).T"

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        return self.args[0].shape[1], sp.S.One

    def _can_evaluate_explicitly(self) -> bool:
        return _has_concrete_shape(self.args[0]) and self.args[1].is_Integer

    def _evaluate_explicitly(self) -> sp.Matrix:
        return _convert_to_explicit_matrix(self.args[0])[self.args[1], :].T

    def _sympystr(self, printer: Printer) -> str:
        return f"{printer._print(self.args[0])}[{printer._print(self.args[1])}, :]"

    def _latex(self, printer: Printer) -> str:
        return f"{{{printer._print(self.args[0])}}}_{{{printer._print(self.args[1])}}}"


class IndexNotationMatrix(_MatrixNode):
    """`IndexNotationMatrix(formula, rows, columns)`: a matrix in index notation.

    `rows` and `columns` hold (index, first, last) for any number of indices, in row-major order.
    """

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        return tuple(sp.Mul(*(last - first + 1 for _, first, last in loops)) for loops in self.args[1:])

    @property
    def indices(self) -> list[list[sp.Symbol]]:
        return [[index for index, _, _ in loops] for loops in self.args[1:] if loops]

    @property
    def free_symbols(self) -> set[sp.Basic]:
        return sp.Tuple(*self.args).free_symbols.difference(*self.indices)

    def _evaluate_explicitly(self) -> sp.Matrix:
        loops = [*self.args[1], *self.args[2]]
        index_tuples = itertools.product(*(sp.Range(first, last + 1) for _, first, last in loops))
        indices = [index for index, _, _ in loops]
        return sp.Matrix(
            *self.shape,
            [
                _evaluate_at_indices(self.args[0], dict(zip(indices, values, strict=True)))
                for values in index_tuples
            ],
        )

    def _eval_simplify(self, **options: object) -> sp.MatrixExpr:
        """Skip SymPy's `simplify`, which fails on nested sums or unbinds their indices."""
        return self

    def format_index_label(self, printer: Printer) -> str:
        labels = [",".join(map(printer._print, axis_indices)) for axis_indices in self.indices]
        return ",".join(f"({label})" if "," in label else label for label in labels)

    def _sympystr(self, printer: Printer) -> str:
        return f"[{printer._print(self.args[0])} for {self.format_index_label(printer)}]"

    def _latex(self, printer: Printer) -> str:
        return rf"\left[{printer._print(self.args[0])}\right]_{{{self.format_index_label(printer)}}}"


def _evaluate_at_indices(formula: sp.Expr, index_values: dict[sp.Symbol, sp.Integer]) -> sp.Expr:
    return _select_branches(formula, index_values).xreplace(index_values).doit()


def _select_branches(formula: sp.Expr, index_values: dict[sp.Symbol, sp.Integer]) -> sp.Expr:
    """Drop the inactive branches of each Piecewise, because they may index out of bounds."""
    if isinstance(formula, sp.Piecewise):
        for value, condition in formula.args:
            if (truth_value := condition.xreplace(index_values)) == sp.true:
                return _select_branches(value, index_values)
            if truth_value != sp.false:
                break
    elif formula.is_Add or formula.is_Mul:
        return formula.func(*(_select_branches(operand, index_values) for operand in formula.args))
    return formula


class Nabla(sp.MatrixExpr):
    """`Nabla(cost, order, rows, columns, *variables)`: a gradient or Hessian. No `variables` means all."""

    precedence = PRECEDENCE["Mul"]

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        return self.args[2:4]

    def _sympystr(self, printer: Printer) -> str:
        function_name = "gradient" if self.args[1] == 1 else "hessian"
        return f"{function_name}({printer.stringify((self.args[0], *self.args[4:]), ', ')})"

    def _latex(self, printer: Printer) -> str:
        variables = ",".join(map(printer._print, self.args[4:]))
        superscript = "^{2}" if self.args[1] == 2 else ""
        subscript = f"_{{{variables}}}" if variables else ""
        return rf"\nabla{superscript}{subscript} {printer._print(self.args[0])}"


class OrderedMatrixSum(sp.MatAdd):
    """A matrix sum that prints its terms in argument order, and compares equal to their `MatAdd`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, sp.MatAdd) and Counter(self.args) == Counter(other.args)

    def __hash__(self) -> int:
        return hash(sp.MatAdd(*sorted(self.args, key=sp.default_sort_key)))

    def _eval_subs(self, old: sp.Basic, new: sp.Basic) -> sp.Basic | None:
        """`Add._eval_subs` would add the scalar 0 to the replacement."""
        return new if self == old else super()._eval_subs(old, new)

    def as_ordered_terms(self, order: str | None = None, data: bool = False) -> list[sp.Expr]:
        return list(self.args)

    def doit(self, **hints: object) -> sp.MatrixExpr:
        """Expand an identity that is added to an explicit matrix: SymPy cannot `evalf` that sum."""
        result = super().doit(**hints)
        is_explicit = _has_concrete_shape(result) and not result.has(sp.MatrixSymbol)
        return result.as_explicit() if is_explicit else result

    def _latex(self, printer: Printer) -> str:
        first_term, *other_terms = map(printer._print, self.args)
        return " ".join(
            [first_term, *(term if term.startswith("-") else f"+ {term}" for term in other_terms)]
        )


class ElementwisePower(sp.HadamardPower):
    """SymPy's Hadamard power, with support for `lambdify`."""

    def _numpycode(self, printer: Printer) -> str:
        return _fill_numpy_call_template(printer, "power({}, {})", *self.args)


class Kronecker(_MatrixNode):
    """The Kronecker product. SymPy's `KroneckerProduct` stays unevaluated if an operand is an identity."""

    precedence = PRECEDENCE["Mul"]
    numpy_template = "kron({}, {})"

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        left, right = self.args
        return left.shape[0] * right.shape[0], left.shape[1] * right.shape[1]

    def _evaluate_explicitly(self) -> sp.Matrix:
        return sp.kronecker_product(*map(_convert_to_explicit_matrix, self.args))

    def _sympystr(self, printer: Printer) -> str:
        return f"kron({printer.stringify(self.args, ', ')})"

    def _latex(self, printer: Printer) -> str:
        return printer._print(sp.KroneckerProduct(*self.args))
