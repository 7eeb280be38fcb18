"""`fit`: least-squares estimates and standard errors from an equation and a table."""

import math
import numbers
from collections.abc import Sequence
from typing import TypedDict, Unpack, overload

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from symdescent.api.arguments import BoundsLike, ColumnsLike, DataSource, StartLike, SymbolLike, ValuesLike
from symdescent.data import Data
from symdescent.data.values import convert_to_float_array
from symdescent.errors import Error
from symdescent.fitting.model import (
    Columns,
    collect_first_axis_lengths,
    collect_key_names,
    evaluate_per_row,
    parse_model,
)
from symdescent.fitting.requests import FitRequest
from symdescent.fitting.results import Fit
from symdescent.frontend import parser
from symdescent.solvers.core.problem import SolverOptions
lazy from symdescent.fitting.grouping import fit_groups
lazy from symdescent.fitting.groups import Groups
lazy from symdescent.fitting.robust import convert_to_robust_loss

_DEFAULT_OPTIONS = SolverOptions()


class _FitKeywords(TypedDict, total=False):
    """The keywords of `fit` that do not affect its return type."""

    sigma: str | sp.Expr | ArrayLike | None
    loss: str | sp.Expr | None
    bounds: BoundsLike | None
    fixed: ValuesLike | None
    scale: float | None
    scale_errors: bool
    columns: ColumnsLike | None
    max_iter: int | None
    seed: int
    verbose: bool


@overload
def fit(
    model: str | sp.Eq | Sequence[sp.Eq], data: DataSource, start: StartLike | None = None, *,
    by: None = None, **keywords: Unpack[_FitKeywords],
) -> Fit: ...  # fmt: skip
@overload
def fit(
    model: str | sp.Eq | Sequence[sp.Eq], data: DataSource, start: StartLike | None = None, *,
    by: SymbolLike | ArrayLike, **keywords: Unpack[_FitKeywords],
) -> Groups: ...  # fmt: skip
def fit(
    model: str | sp.Eq | Sequence[sp.Eq],
    data: DataSource,
    start: StartLike | None = None,
    *,
    sigma: str | sp.Expr | ArrayLike | None = None,
    loss: str | sp.Expr | None = None,
    by: SymbolLike | ArrayLike | None = None,
    bounds: BoundsLike | None = None,
    fixed: ValuesLike | None = None,
    scale: float | None = None,
    scale_errors: bool = False,
    columns: ColumnsLike | None = None,
    max_iter: int | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> Fit | Groups:
    """Fit an equation to data by least squares. Names that are not columns are the parameters.

    `sigma` is the standard deviation of each row: a column, a formula of columns, an array or a number.
    `scale_errors=True` treats it as relative. `loss` is "huber", "soft_l1", "cauchy", "tukey" or a formula
    in r, the residual divided by `scale`. `by` names a column, and requests one fit for each of its values.
    `verbose=True` prints the derivation, the update rule, the iterates and the result.

    >>> import symdescent as sd
    >>> result = sd.fit("y = a*exp(-b*x)", {"x": [0, 1, 2, 3, 4], "y": [8.1, 3.9, 2.0, 1.1, 0.4]})
    >>> {name: f"{result.params[name]:.3f} ± {result.stderr[name]:.3f}" for name in "ab"}
    {'a': '8.076 ± 0.100', 'b': '0.706 ± 0.017'}
    """
    is_equation_list = isinstance(model, list | tuple) and all(isinstance(item, sp.Eq) for item in model)
    equation = sp.Tuple(*model) if is_equation_list else model
    if not (is_equation_list or isinstance(model, str | sp.Eq)):
        raise Error(f"model must be an equation, as text such as 'y = a*x + b' or a sympy.Eq; not {model!r}.")
    source = Data(data, columns)
    parsed = parse_model(equation, source.names, collect_key_names(start, fixed), sigma is not None)
    values = {name: source.get_array(name) for name in parsed.columns}
    if parsed.sigma:
        values[parsed.sigma] = _evaluate_and_validate_sigma(sigma, source, values)
    robust_loss = None if loss is None else convert_to_robust_loss(loss)
    if scale is not None:
        if robust_loss is None:
            raise Error(f"scale={scale!r} requires a robust loss, such as loss='huber'.")
        if not (isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf):
            raise Error(f"scale must be a positive number, not {scale!r}.")
    has_known_errors = sigma is not None and not scale_errors and robust_loss is None
    options = _DEFAULT_OPTIONS if max_iter is None else SolverOptions(max_iter)
    request = FitRequest(parsed, start, bounds, fixed, seed, options, has_known_errors, robust_loss, scale)
    result = request.solve(values) if by is None else fit_groups(request, values, by, source)
    if verbose:
        result._print_verbose_output()
    return result


def _evaluate_and_validate_sigma(
    sigma: str | sp.Expr | ArrayLike | None, source: Data, values: Columns
) -> np.ndarray:
    if isinstance(sigma, str) and sigma in source:
        deviations = source.get_array(sigma)
    elif isinstance(sigma, str | sp.Expr):
        formula = parser.parse_expression(sigma) if isinstance(sigma, str) else sigma
        deviations = evaluate_per_row(formula, source, {}).values
    else:
        deviations = convert_to_float_array("sigma", sigma)
    shape, lengths = deviations.shape, collect_first_axis_lengths(values)
    if shape not in ((), (1,)) and not (shape[0] in lengths and shape[1:] in ((), (1,))):
        raise Error(f"sigma has shape {shape}. Give one number, or one for each of the {max(lengths)} rows.")
    if not (deviations.min() > 0 and deviations.max() < math.inf):
        flat = np.ravel(deviations)
        row = int(np.argmin((flat > 0) & (flat < math.inf)))
        raise Error(
            f"sigma must be positive and finite, but is {flat[row]:g} in row {row} (counting from 0)."
        )
    return deviations.reshape(()) if shape == (1,) else deviations
