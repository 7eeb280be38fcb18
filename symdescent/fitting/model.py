"""A model equation: which of its names are columns, its cost, and its value on each row."""

import functools
import re
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from symdescent.api.arguments import get_symbol_name
from symdescent.api.binding import cache_parsed_text
from symdescent.api.cost import Cost
from symdescent.autodiff import kernel_programs
from symdescent.data import Data
from symdescent.data.large import is_dask_collection
from symdescent.errors import Error
from symdescent.fitting.spelling import format_column_suggestion, is_likely_typo
from symdescent.frontend import notation, parser
from symdescent.frontend.definitions import inline_definitions_into_equations
from symdescent.frontend.symbol_table import SymbolTable
from symdescent.ir.index_form import ExpressionBlock, IndexForm, IndexSum
from symdescent.solvers.core.data_snapshot import DataSnapshot
from symdescent.solvers.least_squares.residuals import count_residuals

type Columns = dict[str, np.ndarray]  # a value may also be a sparse or Dask array

_MAX_COPIED_ARRAY_SIZE = 100_000  # entries
_MAX_LISTED_NAME_COUNT = 20  # in an error message


@dataclass(frozen=True)
class Model:
    """`left = right`. The residual is their difference on each row, divided by `sigma` if that is set."""

    left: sp.Expr
    right: sp.Expr
    columns: tuple[str, ...]
    parameters: tuple[str, ...]  # including the fixed ones
    sigma: str | None = None  # the name of the column of standard deviations
    source_text: str = ""  # empty for a SymPy equation

    def __str__(self) -> str:
        return self.source_text or f"{self.left} = {self.right}"

    @property
    def equation(self) -> sp.Eq:
        return sp.Eq(self.left, self.right, evaluate=False)

    @property
    def residual(self) -> sp.Expr:
        return self._divide_by_sigma(self.left - self.right)

    @property
    def weighted_response(self) -> sp.Expr:
        """The left side, in the units of the residual."""
        return self._divide_by_sigma(self.left)

    @cached_property
    def cost(self) -> Cost:
        return Cost(notation.sum(self.residual**2), self.parameters)

    @cached_property
    def cached_forms(self) -> dict[tuple[int, ...], IndexForm]:
        """The lowered forms of `cost` with free scalar parameters, keyed by the ranks of the data."""
        return {}

    @cached_property
    def prediction_expression(self) -> tuple[sp.Expr, dict[str, str]]:
        """The right side, with the columns inside aggregates such as mean(x) renamed to aliases.

        The aliases stand for the fitted rows. The mapping gives the column of each alias.
        """
        aliases = {name: self.make_unique_name(f"{name}_fitted") for name in self.columns}
        symbols = [symbol for symbol in self.right.atoms(sp.Symbol) if symbol.name in aliases]
        renaming = {symbol: sp.Symbol(aliases[symbol.name]) for symbol in symbols}
        aggregates = {
            aggregate: aggregate.xreplace(renaming)
            for aggregate in self.right.atoms(notation.Aggregate)
            if aggregate.args[1] in (notation.ALL_AXES, 0)
        }
        return self.right.xreplace(aggregates), {alias: name for name, alias in aliases.items()}

    def make_unique_name(self, name: str) -> str:
        """Append underscores to `name` until the model does not use it."""
        while name in (*self.columns, *self.parameters, self.sigma):
            name += "_"
        return name

    def _divide_by_sigma(self, expr: sp.Expr) -> sp.Expr:
        return expr / sp.Symbol(self.sigma) if self.sigma else expr


@cache_parsed_text(max_size=256)
def parse_model(
    equation: str | sp.Basic, data_names: tuple[str, ...], declared_names: tuple[str, ...], has_sigma: bool
) -> Model:
    """`declared_names` have a start or a fixed value, which makes them parameters."""
    (resolved,) = inline_definitions_into_equations(
        [parser.parse_statements(equation) if isinstance(equation, str) else equation]
    )
    if not isinstance(resolved, sp.Eq):
        raise Error(f"The model {equation!r} has no left side. Write an equation, such as 'y = a*x + b'.")
    left, right = resolved.args
    if left.is_Matrix or right.is_Matrix:
        raise Error("A model has one value per row. Write a matrix product as text, as in 'y = X @ w'.")
    if left.is_Symbol and left.name not in (*data_names, *declared_names):
        raise _make_placeholder_data(data_names).make_missing_name_error(left.name)
    sides = sp.Tuple(left, right)
    names = list_symbol_names(sides, data_names)
    columns, parameters = split_columns_and_parameters(names, data_names, declared_names)
    _reject_left_side_without_data(left, columns, data_names, declared_names)
    source_text = ""
    if isinstance(equation, str):
        reject_undeclared_e_as_power_base(sides, parameters, declared_names)
        source_text = parser.format_on_one_line(equation)
    right_names = set(list_symbol_names(right, data_names))
    if left.is_Symbol and len(parameters) > 1 and right_names.isdisjoint(columns):
        raise Error(
            f"The right side reads no column, so all of {', '.join(parameters)} would be parameters. "
            f"{format_column_suggestion(parameters, set(data_names) - set(names))}"
            f"The data have {_format_data_names(data_names)}."
        )
    model = Model(left, right, columns, parameters, None, source_text)
    return replace(model, sigma=model.make_unique_name("sigma")) if has_sigma else model


def _reject_left_side_without_data(
    left: sp.Expr, columns: tuple[str, ...], data_names: tuple[str, ...], declared_names: tuple[str, ...]
) -> None:
    """Parameters on both sides can make every residual zero, whatever the data."""
    numerator, denominator = left.as_numer_denom() if left.is_Mul else (left, sp.S.One)
    is_derivative = all(
        part.is_Symbol and re.fullmatch("d.+", part.name) for part in (numerator, denominator)
    )
    if is_derivative and numerator.name not in columns and numerator.name[1:] in data_names:
        raise Error(
            f"The left side {left} is read as a quotient of two names, not as a derivative. Fit the solution "
            f"of the differential equation, or add a column of derivatives of {numerator.name[1:]}."
        )
    names = list_symbol_names(left, data_names)
    undeclared_names = [name for name in names if name not in declared_names]
    if undeclared_names and set(names).isdisjoint(columns):
        raise Error(
            f"The left side {left} reads no column. "
            f"{format_column_suggestion(undeclared_names, set(data_names) - set(columns))}"
            f"The data have {_format_data_names(data_names)}. To estimate {', '.join(undeclared_names)} "
            "from an implicit equation, write it as 0 = ..., or give a start."
        )


def split_columns_and_parameters(
    names: Collection[str], data_names: tuple[str, ...], declared_names: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    data = _make_placeholder_data(data_names)
    columns = tuple(name for name in names if name in data and name not in declared_names)
    parameters = tuple(name for name in names if name not in columns)
    unused_names = [name for name in data_names if name not in names]
    for name in parameters:
        if name in declared_names:
            continue
        hint = f"If {name} is a parameter, give it a start."
        if data.find_similar_name(name) in unused_names:
            raise Error(f"{data.make_missing_name_error(name)} {hint}")
        for column in unused_names:
            if is_likely_typo(name, column):
                raise Error(f"{name!r} is not a column. Did you mean {column}? {hint}")
    if not columns:
        raise Error(
            f"None of {', '.join(names)} is a column. {format_column_suggestion(names, unused_names)}"
            f"The data have {_format_data_names(data_names)}."
        )
    if not parameters:
        raise Error(
            f"There is nothing to estimate: {', '.join(names)} are all columns. Rename the parameters."
        )
    return columns, parameters


def collect_key_names(*arguments: object) -> tuple[str, ...]:
    """The keys of the arguments that are mappings or pandas series."""
    return tuple(
        get_symbol_name(key)
        for argument in arguments
        if hasattr(argument, "keys")
        for key in argument.keys()  # noqa: SIM118 (a series iterates over its values)
    )


def reject_undeclared_e_as_power_base(
    expr: sp.Basic, parameters: tuple[str, ...], declared_names: tuple[str, ...]
) -> None:
    if (
        "e" in parameters
        and "e" not in declared_names
        and "e" in _get_cached_symbol_table(expr).power_base_names
    ):
        raise Error("In e^..., e would be a parameter. Write exp(...), or give e a start.")


def list_symbol_names(expr: sp.Basic, data_names: Container[str] = ()) -> list[str]:
    """The names in `expr`. Those of sizes and subscripts are included only if they are in `data_names`."""
    table = _get_cached_symbol_table(expr)
    return [*table.names, *(name for name in sorted(table.size_names) if name in data_names)]


def copy_small_and_snapshot_large_arrays(values: Columns) -> tuple[Columns, DataSnapshot | None]:
    """A result computes some statistics on demand, so it copies small arrays and fingerprints the rest."""
    copies, shared = dict(values), {}
    for name, value in values.items():
        if not is_dask_collection(value) and value.size <= _MAX_COPIED_ARRAY_SIZE:
            copies[name] = value.copy()
        else:
            shared[name] = value
    return copies, DataSnapshot(shared) if shared else None


def collect_first_axis_lengths(values: Mapping[str, np.ndarray]) -> set[int]:
    """The lengths of the first axes. One is the row count, and any others belong to constant arrays."""
    return {array.shape[0] for array in values.values() if array.ndim} or {1}


class RowValues(NamedTuple):
    values: np.ndarray
    derivatives: dict[str, np.ndarray]  # by parameter name, each of shape (entries, rows)


def evaluate_per_row(
    expr: sp.Expr, data: Data, params: Mapping[str, ArrayLike], wrt: Collection[str] = ()
) -> RowValues:
    """The value of `expr` on each row, and its derivatives by those parameters of `wrt` that it contains."""
    if expr == 0:  # it would vanish from the sum below
        return RowValues(np.zeros(1), {})
    names = list_symbol_names(expr, {*data.names, *params})
    columns = {name: data.get_array(name) for name in names if name not in params}
    columns = {
        name: np.asarray(array) if is_dask_collection(array) else array for name, array in columns.items()
    }
    constants = {**columns, **{name: params[name] for name in names if name in params and name not in wrt}}
    variables = {name: params[name] for name in names if name in params and name in wrt}
    # Adding zeros*shift gives a constant expression its rows, and gives the cost at least one parameter.
    zeros, shift = (max(names, key=len, default="") + suffix for suffix in ("_zeros", "_shift"))
    start = {**variables, shift: 0.0}
    row_count, *other_lengths = collect_first_axis_lengths(columns)
    if other_lengths:  # shape inference decides which axis the rows are
        probe = Cost(notation.sum((expr + sp.Symbol(shift)) ** 2), list(start))
        row_count = count_residuals(probe.compile(constants, start))
    cost = Cost(notation.sum(expr + sp.Symbol(zeros) * sp.Symbol(shift)), list(start))
    kernel = cost.compile({**constants, zeros: np.zeros(row_count)}, start)
    evaluator = kernel.create_evaluator(
        kernel_programs.build_jacobian_program, extract_row_summand(kernel.form)
    )
    x = np.concatenate([np.ravel(value) for value in start.values()], dtype=float)
    values, jacobian = evaluator.evaluate_residuals(x)
    return RowValues(values, {name: jacobian.T[kernel.layout.slices[name]] for name in variables})


@functools.lru_cache(maxsize=256)
def extract_row_summand(form: IndexForm) -> tuple[ExpressionBlock, ...]:
    """The summand of a cost that is one sum over the rows."""
    factors = sp.Mul.make_args(form.expr)
    row_sum = next(
        factor for factor in factors if isinstance(factor, IndexSum) and form.depends_on_parameters(factor)
    )
    summand = sp.Mul(*(factor.body if factor is row_sum else factor for factor in factors))
    return (ExpressionBlock(summand, (row_sum.loop,)),)


@functools.lru_cache(maxsize=256)
def _get_cached_symbol_table(expr: sp.Basic) -> SymbolTable:
    return SymbolTable(expr, {})


def _make_placeholder_data(names: tuple[str, ...]) -> Data:
    return Data(dict.fromkeys(names))


def _format_data_names(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names[:_MAX_LISTED_NAME_COUNT])) or "no columns"
