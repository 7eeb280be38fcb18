"""`Cost`: a stated objective function, with its derivations, analyses and kernel."""

import dataclasses
import functools
from collections.abc import Sequence

import sympy as sp
lazy from matplotlib.axes import Axes

from symdescent.api import binding
from symdescent.api.arguments import (
    ColumnsLike,
    DataSource,
    NamedShapes,
    ShapesLike,
    SpanLike,
    StartLike,
    SymbolLike,
    SymbolMapping,
    SymbolsLike,
    ValuesLike,
    get_symbol_name,
    parse_shapes,
    parse_symbol_names,
)
from symdescent.api.storage.pickling import PicklesAsRecord
from symdescent.data import Data
from symdescent.errors import Error
from symdescent.frontend.definitions import convert_to_expression_or_tuple, rewrite_head_as_lambda
from symdescent.frontend.parser import format_on_one_line
from symdescent.ir.index_form import IndexForm
lazy from symdescent.analysis.taylor.polynomials import build_taylor_polynomial
lazy from symdescent.api.analysis import Convexity, CriticalPoints, analyze_convexity, find_critical_points
lazy from symdescent.api.expansion_point import check_expansion_variables, parse_expansion_point
lazy from symdescent.api.export import ExportedCost, Library, generate_code
lazy from symdescent.api.point_evaluation import PointEvaluation, evaluate_cost_at
lazy from symdescent.derivation.directional_derivatives import (
    SteepestDescent,
    build_directional_derivative,
    build_steepest_direction_and_rate,
)
lazy from symdescent.derivation.lambdifiable import make_lambdifiable
lazy from symdescent.derivation.row_gradient import build_row_cost_derivatives
lazy from symdescent.derivation.stated_cost import StatedCost, build_cost_formula_for_display
lazy from symdescent.derivation.symbolic_derivatives import (
    SymbolicDerivatives,
    get_symbolic_derivatives,
)
lazy from symdescent.frontend.named_lowering import lower_with_definitions
lazy from symdescent.plotting.cost_plots import plot_cost
lazy from symdescent.printing.derivations import Derivation, build_print_context
lazy from symdescent.printing.latex import format_latex
lazy from symdescent.printing.layout import PrintContext
lazy from symdescent.printing.named_derivation import NamedDerivation
lazy from symdescent.printing.newton_derivation import NewtonDerivation
lazy from symdescent.printing.taylor_derivation import TaylorDerivation
lazy from symdescent.printing.terminal import escape_for_stdout
lazy from symdescent.printing.unicode import format_unicode, wrap_formula
lazy from symdescent.runtime.kernel import Kernel
lazy from symdescent.transforms.power_series import check_taylor_order

_LINE_WIDTH = 96  # with the continuation indent, a line has 100 columns


type CostLike = str | sp.Basic | Sequence[sp.Basic] | Cost
type Derivative = sp.Basic | sp.MatrixBase | dict[str, sp.Basic]


class Cost(PicklesAsRecord):
    """A function to minimise, in SymPy or in text. `wrt` names its parameters.

    >>> import symdescent as sd
    >>> cost = sd.Cost("mean((y - a*x - b)^2)", wrt=["a", "b"])
    >>> cost.compile({"x": [0, 1, 2], "y": [1, 3, 5]}).value([2, 0])
    1.0
    """

    _source: str | sp.Basic
    _shapes: NamedShapes
    wrt: tuple[str, ...] | None

    def __init__(
        self, expr: CostLike, wrt: SymbolsLike | None = None, shapes: ShapesLike | None = None
    ) -> None:
        if isinstance(expr, Cost):
            wrt = expr.wrt if wrt is None else wrt
            shapes = shapes or dict(expr._shapes)
            expr = expr._source
        self._source = (
            expr if isinstance(expr, str) else rewrite_head_as_lambda(convert_to_expression_or_tuple(expr))
        )
        self._shapes = parse_shapes(shapes)
        self._symbol_table = binding.get_cost_symbol_table(self._source, self._shapes)
        self.wrt = None if wrt is None else parse_symbol_names(wrt)
        if self.wrt is not None:
            self._symbol_table.reject_unknown_or_size_parameters(self.wrt)

    def __repr__(self) -> str:
        return f"Cost({self.expr!s}" + (f", wrt={list(self.wrt)})" if self.wrt else ")")

    def __str__(self) -> str:
        lines = wrap_formula(format_unicode(self._get_display_expression(), self._print_context), _LINE_WIDTH)
        return escape_for_stdout("\n    ".join(lines))

    def _repr_latex_(self) -> str:
        return f"$${format_latex(self._get_display_expression(), self._print_context, browser=True)}$$"

    def latex(self) -> str:
        """The cost in LaTeX, for math mode. `str` gives it in Unicode.

        >>> import symdescent as sd
        >>> print(sd.Cost("theta1^2 / 2").latex())
        \\frac{\\theta_{1}^{2}}{2}
        """
        return format_latex(self._get_display_expression(), self._print_context)

    @property
    def _stated_cost(self) -> StatedCost:
        return StatedCost(self.expr, self._source if isinstance(self._source, str) else "")

    @property
    def _print_context(self) -> PrintContext:
        return build_print_context(self.names, [], self._stated_cost)

    def _get_display_expression(self) -> sp.Basic:
        try:
            if self._symbol_table.matrix_symbol_names:
                return build_cost_formula_for_display(
                    self._lower_with_parameters(self.wrt or ()), self._stated_cost
                )
            return build_cost_formula_for_display(self.lower_to_index_form(), self._stated_cost)
        except Error:  # without parameters or data, the ranks of the names can be ambiguous
            return self.expr

    @property
    def expr(self) -> sp.Basic:
        """The cost as it was stated."""
        return self._symbol_table.expr

    @property
    def source_text(self) -> str:
        """The cost as it was typed, on one line."""
        return (
            format_on_one_line(self._source, is_cost=True)
            if isinstance(self._source, str)
            else " ".join(str(self.expr).split())
        )

    @property
    def names(self) -> list[str]:
        """Every symbol but the sizes, in natural order."""
        return self._symbol_table.names

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the parameters, in the order of the flat vector x."""
        return binding.resolve_free_parameters(self._symbol_table, self.wrt, Data())

    def lower_to_index_form(self) -> IndexForm:
        """The cost as written, in index form, with the shapes inferred from its notation alone."""
        return self._lower_with_parameters(self.parameters)

    def _lower_with_parameters(self, parameters: tuple[str, ...]) -> IndexForm:
        return binding.lower_cost(binding.LoweringRequest(self._symbol_table, parameters))

    def compile(
        self,
        data: DataSource = None,
        start: StartLike | None = None,
        *,
        columns: ColumnsLike | None = None,
        fixed: ValuesLike | None = None,
    ) -> Kernel:
        """The cost bound to `data`. `start` only names parameters and supplies sizes that the data do not."""
        inputs = binding.bind_inputs(self._symbol_table, self.wrt, data, start, columns, fixed)
        return binding.build_kernel(binding.lower_and_stabilize_cost(inputs.request), inputs)

    def lambdify(
        self, library: Library = "numpy", data: DataSource = None, start: StartLike | None = None
    ) -> ExportedCost:
        """The cost and its derivatives as functions of "numpy", "jax" or "torch" arrays, with their `source`.

        As in `compile`, `data` and `start` tell which names are arrays. Their values are not stored.

        >>> import symdescent as sd
        >>> float(sd.Cost("mean((y - a*x)^2)", wrt="a").lambdify().value(a=1, x=[1, 2], y=[2, 4]))
        2.5
        """
        return ExportedCost(self._build_lowering_request(data, start), library, self.source_text)

    def generate_code(
        self,
        language: str = "c",
        data: DataSource = None,
        start: StartLike | None = None,
        *,
        prefix: str = "cost",
    ) -> str:
        """One C99 file, whose public names start with `prefix`, or the source of `lambdify(language)`.

        >>> import symdescent as sd
        >>> "int cost_value_and_gradient(" in sd.Cost("(a - 1)^2").generate_code("c")
        True
        """
        return generate_code(self._build_lowering_request(data, start), language, self.source_text, prefix)

    def _build_lowering_request(self, data: DataSource, start: StartLike | None) -> binding.LoweringRequest:
        if data is None and start is None:
            return binding.LoweringRequest(self._symbol_table, self.parameters)
        return binding.bind_inputs(self._symbol_table, self.wrt, data, start).request

    def gradient(self, wrt: SymbolLike | None = None) -> Derivative:
        """The gradient in SymPy: a Matrix for numbers, matrix notation for an array, or else a dict by name.

        `wrt` selects the derivative by one symbol, which need not be a parameter.

        >>> import symdescent as sd
        >>> sd.Cost("norm(X @ w - y)^2", wrt="w").gradient()
        2*X.T*(X*w - y)
        """
        names = _list_non_none_symbol_names(wrt)
        derivatives = self._get_symbolic_derivatives(*names)
        return make_lambdifiable(derivatives.build_gradient(*names), derivatives.user_symbols.form)

    def hessian(self, rows: SymbolLike | None = None, columns: SymbolLike | None = None) -> Derivative:
        """The Hessian in SymPy, or its block for one or two parameters. A matrix is laid out row by row.

        >>> import symdescent as sd
        >>> sd.Cost("a^2 * b").hessian().tolist()
        [[2*b, 2*a], [2*a, 0]]
        """
        names = _list_non_none_symbol_names(rows, columns)
        derivatives = self._get_symbolic_derivatives(*names)
        return make_lambdifiable(derivatives.build_hessian(*names), derivatives.user_symbols.form)

    def evaluate_at(
        self, point: SymbolMapping[object], data: DataSource = None, *, columns: ColumnsLike | None = None
    ) -> PointEvaluation:
        """The `value`, `gradient` and `hessian` at `point`: exact, unless an input is a float.

        >>> import symdescent as sd
        >>> value, gradient, hessian = sd.Cost("x^2/y").evaluate_at({"x": 1, "y": 3})
        >>> value, list(gradient)
        (1/3, [2/3, -1/9])
        """
        return evaluate_cost_at(self._symbol_table, self.wrt, point, data, columns)

    def taylor(self, at: SymbolMapping[object], order: int = 2) -> sp.Expr:
        """The Taylor polynomial of that total degree about `at`, which maps parameters to numbers or symbols.

        >>> import symdescent as sd
        >>> sd.Cost("log(x)").taylor({"x": 2})
        -(x - 2)**2/8 + (x - 2)/2 + log(2)
        """
        return build_taylor_polynomial(*self._parse_taylor_arguments(at, order))

    def _parse_taylor_arguments(self, at: object, order: int) -> tuple[IndexForm, dict[str, sp.Basic], int]:
        order = check_taylor_order(order)
        centers = parse_expansion_point(at)
        check_expansion_variables(centers, self.wrt or self.names)
        parameters = self.wrt or tuple(centers)  # like those of a start, the keys name parameters
        return Cost(self, parameters).lower_to_index_form(), centers, order

    def convexity(self) -> Convexity:
        """The result "convex" with a proof, "not convex" with a counterexample, or "unknown".

        >>> import symdescent as sd
        >>> sd.Cost("(x^2 - 1)^2").convexity().verdict
        'not convex'
        """
        return analyze_convexity(self.lower_to_index_form())

    def critical_points(self, *, seconds: float = 5) -> CriticalPoints:
        """The zeros of the gradient, in closed form. Raises `sd.Error` after a timeout of `seconds`.

        >>> import symdescent as sd
        >>> sd.Cost("norm(X @ w - y)^2", wrt="w").critical_points()[0].equation
        Eq(X.T*X*w, X.T*y)
        """
        return find_critical_points(self.lower_to_index_form(), seconds)

    def derivation(
        self, of: str = "gradient", *, at: SymbolMapping[object] | None = None, order: int | None = None
    ) -> Derivation:
        """Every step to the "gradient", the "hessian", the "row gradient" or "newton"'s step, with its rule.

        `of="taylor"` derives the Taylor polynomial about `at`, of `order` 2 by default.

        >>> import symdescent as sd
        >>> sd.Cost("norm(X @ w - y)^2", wrt="w").derivation().steps[-1].rule
        'in matrix form'
        """
        if of == "taylor":
            return TaylorDerivation(
                *self._parse_taylor_arguments(at, 2 if order is None else order), self._stated_cost
            )
        if at is not None or order is not None:
            raise Error(f"at and order belong to of='taylor', not to of={of!r}.")
        form = self.lower_to_index_form()
        if of == "newton":
            return NewtonDerivation(form, self._stated_cost)
        statement = self._symbol_table.statement
        named_form = form if of == "row gradient" else lower_with_definitions(self._symbol_table, form)
        if statement is None or named_form is form:
            return Derivation(form, of, self._stated_cost)
        return NamedDerivation(form, named_form, of, self._stated_cost._replace(expr=statement.body))

    def row_gradient(self, wrt: SymbolLike | None = None) -> Derivative:
        """The gradient of the cost of row i, on which SGD steps. Its mean over the rows is the gradient.

        >>> import symdescent as sd
        >>> sd.Cost("mean((a*x - y)^2)", wrt="a").row_gradient()
        Matrix([[2*(a*x[i] - y[i])*x[i]]])
        """
        derivative = build_row_cost_derivatives(self.lower_to_index_form()).build_gradient(
            *_list_non_none_symbol_names(wrt)
        )
        return make_lambdifiable(derivative, self.lower_to_index_form())

    def directional(self, u: object) -> sp.Expr:
        """The derivative along the unit vector in the direction of `u`: a sequence, a matrix or a mapping.

        >>> import symdescent as sd
        >>> sd.Cost("x^2 + y").directional([3, 4])
        6*x/5 + 4/5
        """
        derivative = build_directional_derivative(self._get_symbolic_derivatives(), u)
        return make_lambdifiable(derivative, self.lower_to_index_form())

    def steepest_descent(self) -> SteepestDescent:
        """The unit `direction` of steepest descent, and the `rate` of decrease along it.

        >>> import symdescent as sd
        >>> sd.Cost("3*x + 4*y").steepest_descent().rate
        5
        """
        return build_steepest_direction_and_rate(self._get_symbolic_derivatives())

    def plot(
        self,
        kind: str | None = None,
        parameters: SymbolsLike | None = None,
        ax: Axes | None = None,
        *,
        span: SpanLike | None = None,
        at: StartLike | None = None,
        data: DataSource = None,
        columns: ColumnsLike | None = None,
        fixed: ValuesLike | None = None,
    ) -> Axes:
        """Draw the cost around its minimum and nearby stationary points, and return Matplotlib's axes.

        kind        "curve" for one parameter; "contours" or "surface" for two
        parameters  the one or two parameters on the axes, such as ["a", "w[3]"]
        span        the interval to show, or a mapping from parameters to intervals
        at          the point to draw around instead. It also fixes the parameters that are not on the axes

        >>> import symdescent as sd
        >>> sd.Cost("(a^2 - 1)^2 + b^2").plot(span={"b": (-2, 2)}).get_xlabel()
        '$a$'
        """
        return plot_cost(self, kind, parameters, ax, span, at, data, columns, fixed)

    def _get_symbolic_derivatives(self, *names: str) -> SymbolicDerivatives:
        """The derivatives by the parameters, and by any data among `names`."""
        names, table = tuple(dict.fromkeys(names)), self._symbol_table
        table.reject_unknown_or_size_parameters(names)
        has_parameters = self.wrt or table.is_scalar or (table.statement and table.statement.variables)
        form = (self if has_parameters or not names else Cost(self, names)).lower_to_index_form()
        return get_symbolic_derivatives(_promote_data_to_parameters(form, names))


@functools.lru_cache(maxsize=64)
def _promote_data_to_parameters(form: IndexForm, names: tuple[str, ...]) -> IndexForm:
    if not (promoted := tuple(array for array in form.data if array.name in names)):
        return form
    data = tuple(array for array in form.data if array not in promoted)
    return dataclasses.replace(form, parameters=(*form.parameters, *promoted), data=data)


def _list_non_none_symbol_names(*symbols: SymbolLike | None) -> list[str]:
    return [get_symbol_name(symbol) for symbol in symbols if symbol is not None]
