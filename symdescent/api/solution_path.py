"""`path`: warm-started minimisation over a sequence of values, such as a regularisation path."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Unpack, overload

import numpy as np
lazy import pandas
lazy from matplotlib.axes import Axes

from symdescent.api import arguments
from symdescent.api.cost import Cost, CostLike
from symdescent.api.display import Displayable
from symdescent.api.minimization import solve_with_progress_and_callback
from symdescent.api.problem_builder import build_problem
from symdescent.api.result import Result
from symdescent.api.solver_arguments import Callback, MethodLike, ParameterSelection, SolverKeywords
from symdescent.api.storage.pickling import PicklesAsRecord
from symdescent.data import Data
from symdescent.errors import Error
from symdescent.runtime.assumptions import check_assumptions
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.status import Status
lazy from symdescent.plotting import path_plots
lazy from symdescent.printing import document

_MAX_TABLE_ROW_COUNT, _MAX_TABLE_PARAMETER_COUNT = 12, 8
_WARM_START_STATUSES = (Status.CONVERGED, Status.FINISHED, Status.STOPPED, Status.MAX_ITER)


class Path(Displayable, Sequence[Result], PicklesAsRecord):
    """The `Result` at each value, in order. `x`, `fun`, `status` and `params` have one entry per value.

    >>> import symdescent as sd
    >>> path = sd.path("(a - 1)^2 + lambda*a^2", over={"lambda": [3, 1]})
    >>> path.over["lambda"], path.fun, path[1].status
    (array([3., 1.]), array([0.75, 0.5 ]), 'converged')
    """

    def __init__(self, over: dict[str, np.ndarray], results: list[Result]) -> None:
        self.over = {name: values[: len(results)] for name, values in over.items()}
        self.results = results
        self.x = np.array([result.x for result in results])
        self.fun = np.array([result.fun for result in results])
        self.status = [result.status for result in results]
        self.success = all(result.success for result in results)
        points = [result.params for result in results]
        self.params = {name: np.array([point[name] for point in points]) for name in points[0]}

    def __len__(self) -> int:
        return len(self.results)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        return self.results[index]

    def plot(self, parameters: ParameterSelection | None = None, ax: Axes | None = None) -> Axes:
        """Draw all parameters, or those in `parameters`, against the values. Return Matplotlib's axes.

        >>> import symdescent as sd
        >>> sd.path("(a - 1)^2 + t*abs(a)", over={"t": [3, 1, 0]}).plot().get_xlabel()
        '$t$'
        """
        return path_plots.plot_solution_path(self, parameters, ax)

    def to_frame(self) -> pandas.DataFrame:
        """A pandas table with a row for each value: the status, the cost, and each entry of x."""
        frames = [
            pandas.DataFrame({name: list(values) for name, values in self.over.items()}),
            pandas.DataFrame({"status": list(map(str, self.status)), "fun": self.fun}),
            pandas.DataFrame(self.x, columns=self[0].problem.labels),
        ]
        return pandas.concat(frames, axis=1)

    def _build_document(self) -> document.Document:
        failure_count = sum(not result.success for result in self.results)
        outcome = f"{failure_count} did not converge" if failure_count else "all converged"
        headline = f"Path over {len(self)} values of {', '.join(self.over)}: {outcome}."
        return [
            document.StatusBanner(headline, [], document.classify_status_severity(self.status)),
            document.Details("", lambda: [self._build_sampled_results_table()]),
        ]

    def _build_sampled_results_table(self) -> document.Table:
        indices = np.unique(np.linspace(0, len(self) - 1, _MAX_TABLE_ROW_COUNT).round().astype(int))
        scalars = {name: values for name, values in self.over.items() if values.ndim == 1}
        all_labels = document.generate_parameter_entry_labels(self[0].problem.shapes)
        labels = list(itertools.islice(all_labels, _MAX_TABLE_PARAMETER_COUNT))
        header: list[document.Inline] = [*map(document.make_parameter_label_math, scalars)]
        header += ["status", document.make_literal_math("cost", "J"), "nonzeros", *labels]
        rows = [
            [
                *(f"{values[index]:.4g}" for values in scalars.values()),
                self.status[index],
                f"{self.fun[index]:.6g}",
                str(np.count_nonzero(self.x[index])),
                *(f"{value:.4g}" for value in self.x[index, : len(labels)]),
            ]
            for index in indices
        ]
        failed_indices = document.find_failure_status_indices(self.status[index] for index in indices)
        is_truncated = len(rows) < len(self) or len(labels) < self.x.shape[1]
        footnote = "This is a sample. See to_frame()." if is_truncated else ""
        return document.Table(header, rows, "r" * len(header), failed_indices, footnote)


def path(
    cost: CostLike,
    over: arguments.ValuesLike,
    start: arguments.StartLike | None = None,
    *,
    data: arguments.DataSource | None = None,
    method: MethodLike = "auto",
    bounds: arguments.BoundsLike | None = None,
    fixed: arguments.ValuesLike | None = None,
    seed: int = 0,
    verbose: bool = False,
    callback: Callback | None = None,
    wrt: arguments.SymbolsLike | None = None,
    shapes: arguments.ShapesLike | None = None,
    columns: arguments.ColumnsLike | None = None,
    **options: Unpack[SolverKeywords],
) -> Path:
    """Minimise at each value in `over`, in order, starting from the previous minimum. It compiles once.

    `over` maps a constant of the cost, or a parameter to fix, to its values. Several names vary together.
    The other arguments are those of `minimize`. Ctrl-C ends the path, and returns the results so far.

    >>> import symdescent as sd
    >>> sd.path("(a - 1)^2 + lambda*abs(a)", over={"lambda": [3, 1, 0]}).params["a"]
    array([0. , 0.5, 1. ])
    """
    cost, table = Cost(cost, wrt, shapes), Data(data, columns)
    path_values, fixed_table = _parse_path_values(over), Data(fixed)
    for name in path_values:
        if name not in cost.names:
            raise Error(
                f"over gives {name}, which is not in the cost. Its symbols are: {', '.join(cost.names)}."
            )
        if name in table or name in fixed_table:
            raise Error(f"{name} is given in over, and also in data or fixed. Give it in over alone.")
    check_assumptions(cost._symbol_table.assumptions, path_values)
    fixed_values: dict[str, float | np.ndarray] = {
        name: fixed_table.get_array(name) for name in fixed_table.names
    }
    results: list[Result] = []
    for row in zip(*path_values.values(), strict=True):
        values = {
            name: value if value.ndim else float(value) for name, value in zip(path_values, row, strict=True)
        }
        if results:
            problem = _build_warm_started_problem(results[-1], values)
        else:
            # Without wrt, only a fixed value keeps a name from being a free parameter.
            fixed_values |= {
                name: values.pop(name) for name in path_values if name in (cost.wrt or path_values)
            }
            problem = build_problem(cost, start, [table, values], None, bounds, fixed_values, seed)
        solver_result = solve_with_progress_and_callback(
            problem, method, SolverOptions(**options), verbose, callback
        )
        result = Result(**vars(solver_result), cost=cost)
        if results:
            result._snapshot = results[0]._snapshot
        else:  # the later problems share the data copies of the first
            result._take_data_snapshot()._rebind_problem_to_data_copies()
        results.append(result)
        if result.status == Status.INTERRUPTED:
            break
    return Path(path_values, results)


def _build_warm_started_problem(previous: Result, values: Mapping[str, float | np.ndarray]) -> Problem:
    """The previous problem with new `values`. After a failed run, it starts from the original start."""
    problem = previous.problem
    start = previous.x if previous.status in _WARM_START_STATUSES else problem.initial_values
    fixed = {name: values.get(name, value) for name, value in problem.fixed.items()}
    bounds = (problem.lower, problem.upper) if problem.is_bounded else None
    kernel = problem.kernel.create_kernel_for_form(problem.kernel.form, **values)
    return Problem(kernel, start, bounds, problem.seed, fixed)


def _parse_path_values(over: object) -> dict[str, np.ndarray]:
    table = Data(over if isinstance(over, Mapping) else None)
    arrays = {name: table.get_array(name).copy() for name in table.names}
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) != 1 or () in lengths:
        raise Error("over maps names to lists of one length, as in {'lambda': [1, 0.1]}.")
    return arrays
