"""`mle`: maximum likelihood estimates and standard errors from a negative log-likelihood."""

from typing import TypedDict, Unpack, overload

from numpy.typing import ArrayLike

from symdescent.api.arguments import (
    BoundsLike,
    ColumnsLike,
    DataSource,
    ShapesLike,
    StartLike,
    SymbolLike,
    SymbolsLike,
    ValuesLike,
)
from symdescent.api.cost import Cost, CostLike
from symdescent.api.solver_arguments import MethodLike
from symdescent.data import Data
from symdescent.fitting.model import (
    collect_key_names,
    list_symbol_names,
    reject_undeclared_e_as_power_base,
    split_columns_and_parameters,
)
from symdescent.fitting.requests import LikelihoodRequest
from symdescent.fitting.results import Estimate
from symdescent.solvers.core.problem import SolverOptions
lazy from symdescent.fitting.grouping import fit_groups
lazy from symdescent.fitting.groups import Groups


class _MleKeywords(TypedDict, total=False):
    """The keywords of `mle` that do not affect its return type."""

    bounds: BoundsLike | None
    fixed: ValuesLike | None
    wrt: SymbolsLike | None
    shapes: ShapesLike | None
    columns: ColumnsLike | None
    method: MethodLike
    max_iter: int | None
    seed: int
    verbose: bool


@overload
def mle(
    cost: CostLike, data: DataSource, start: StartLike | None = None, *,
    by: None = None, **keywords: Unpack[_MleKeywords],
) -> Estimate: ...  # fmt: skip
@overload
def mle(
    cost: CostLike, data: DataSource, start: StartLike | None = None, *,
    by: SymbolLike | ArrayLike, **keywords: Unpack[_MleKeywords],
) -> Groups: ...  # fmt: skip
def mle(
    cost: CostLike,
    data: DataSource,
    start: StartLike | None = None,
    *,
    by: SymbolLike | ArrayLike | None = None,
    bounds: BoundsLike | None = None,
    fixed: ValuesLike | None = None,
    wrt: SymbolsLike | None = None,
    shapes: ShapesLike | None = None,
    columns: ColumnsLike | None = None,
    method: MethodLike = "auto",
    max_iter: int | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> Estimate | Groups:
    """Minimize a negative log-likelihood, summed over the rows. Its exact Hessian gives the standard errors.

    Names that are not columns are the parameters, except `n`, the number of rows.

    >>> import symdescent as sd
    >>> result = sd.mle("sum(rate - k*log(rate))", {"k": [2, 5, 3, 6]})
    >>> round(result.params["rate"], 6), round(result.stderr["rate"], 6)
    (4.0, 1.0)
    """
    source, parsed = Data(data, columns), Cost(cost, wrt, shapes)
    names = list_symbol_names(parsed.expr, source.names)
    parameters = parsed.wrt
    if parameters is None:
        declared_names = collect_key_names(start, fixed)
        candidates = [name for name in names if name != "n" or name in declared_names]
        _, parameters = split_columns_and_parameters(candidates, source.names, declared_names)
        if isinstance(cost, str):
            reject_undeclared_e_as_power_base(parsed.expr, parameters, declared_names)
        parsed = Cost(parsed, parameters)
    values = {name: source.get_array(name) for name in names if name in source and name not in parameters}
    request = LikelihoodRequest(parsed, start, bounds, fixed, seed, SolverOptions(max_iter), method)
    result = request.solve(values) if by is None else fit_groups(request, values, by, source)
    if verbose:
        result._print_verbose_output()
    return result
