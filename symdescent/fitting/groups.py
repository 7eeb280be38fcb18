"""The result of `fit` or `mle` with `by=`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas
lazy from matplotlib.axes import Axes

from symdescent.api.display import Displayable
from symdescent.api.storage.pickling import PicklesAsRecord
from symdescent.errors import Error
from symdescent.fitting.model import Columns
from symdescent.fitting.requests import FitRequest, Request
from symdescent.fitting.results import (
    Estimate,
    ParameterValue,
    build_model_statement,
    format_likelihood_title,
)
from symdescent.ir.parameter_layout import ParameterLayout
from symdescent.solvers.core.status import Status
lazy from symdescent.api import verbose
lazy from symdescent.plotting import fit_plots
lazy from symdescent.printing import document, estimate_layout


@dataclass(eq=False, repr=False)
class Groups(PicklesAsRecord, Displayable):
    """Every array has one entry for each of `groups`. The parameters of a failed group are NaN.

    >>> import symdescent as sd
    >>> data = {"kind": ["p", "q", "p", "q"], "x": [1, 1, 2, 2], "y": [2, 3, 4, 6]}
    >>> result = sd.fit("y = a*x", data, by="kind")
    >>> result.groups.tolist(), result.params["a"].round(6).tolist(), result["q"].status
    (['p', 'q'], [2.0, 3.0], 'converged')
    """

    by: str
    groups: np.ndarray
    status: np.ndarray
    messages: np.ndarray
    x: np.ndarray  # groups × free parameters
    standard_errors: np.ndarray  # of x
    fun: np.ndarray
    nit: np.ndarray
    row_spans: np.ndarray  # (first row in `data`, row count) of each group
    data: Columns  # the columns that were used, sorted by group
    request: Request
    shapes: dict[str, tuple[int, ...]]
    fixed: dict[str, ParameterValue]
    _results: dict[int, Estimate] = field(default_factory=dict)  # by group index

    @property
    def success(self) -> bool:
        return bool((self.status == Status.CONVERGED).all())

    @property
    def rows(self) -> np.ndarray:
        return self.row_spans[:, 1]

    @property
    def message(self) -> str:
        failed_indices = np.flatnonzero(self.status != Status.CONVERGED)
        if not failed_indices.size:
            return f"All {len(self)} groups converged."
        first = failed_indices[0]
        return (
            f"{failed_indices.size} of {len(self)} groups failed. "
            f"The first is {self.by} = {self.groups[first]}: {self.messages[first]}"
        )

    @cached_property
    def params(self) -> dict[str, np.ndarray]:
        fixed = {name: np.full((len(self), *np.shape(value)), value) for name, value in self.fixed.items()}
        return ParameterLayout(self.shapes).split(self.x) | fixed

    @cached_property
    def stderr(self) -> dict[str, np.ndarray]:
        return ParameterLayout(self.shapes).split(self.standard_errors)

    def to_frame(self) -> pandas.DataFrame:
        """One row per group: each parameter and its standard error, the cost, row count and status."""
        columns = []
        for index, label in enumerate(ParameterLayout(self.shapes).format_labels()):
            columns += [(label, self.x[:, index]), (f"{label}_stderr", self.standard_errors[:, index])]
        is_least_squares = isinstance(self.request, FitRequest) and self.request.loss is None
        columns += [
            ("rss" if is_least_squares else "fun", self.fun),
            ("rows", self.rows),
            ("status", self.status),
        ]
        labels = pandas.Index(self.groups, name=self.by)
        return pandas.concat([pandas.Series(values, labels, name=name) for name, values in columns], axis=1)

    def plot(self, labels: Iterable[object] | None = None, ax: Axes | None = None) -> Axes:
        """Draw the data and the fit of each group, or of those with these labels. Return the main axes.

        >>> import symdescent as sd
        >>> data = {"kind": ["p", "q", "p", "q"], "x": [1, 1, 2, 2], "y": [2, 3, 4.2, 6.1]}
        >>> sd.fit("y = a*x", data, by="kind").plot().get_legend().get_title().get_text()
        'kind'
        """
        return fit_plots.plot_groups(self, labels, ax)

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[object]:
        return iter(self.groups)

    def __getitem__(self, label: ArrayLike) -> Estimate:
        """The full result for one group."""
        matches = np.flatnonzero(np.ndim(label) == 0 and self.groups == label)
        if not len(matches):
            raise Error(f"No group has {self.by} = {label!r}. The first are {self.groups[:5].tolist()}.")
        index = int(matches[0])
        if index not in self._results:
            is_solved = self.status[index] == Status.CONVERGED
            start = {name: self.params[name][index] for name in self.shapes} if is_solved else None
            self._results[index] = self.request.solve(self._get_group_data(index), start)
        return self._results[index]

    def _build_document(self) -> document.Document:
        if isinstance(self.request, FitRequest):
            statement = build_model_statement(self.request.model)
        else:
            cost = self.request.cost
            statement = document.Statement(
                format_likelihood_title(cost), document.make_expression_math(cost.expr)
            )
        summary = estimate_layout.GroupsSummary(
            statement=statement,
            by=self.by,
            message=self.message,
            labels=self.groups,
            statuses=self.status,
            shapes=self.shapes,
            x=self.x,
            standard_errors=self.standard_errors,
            row_counts=self.rows,
        )
        return estimate_layout.build_grouped_fit_document(summary)

    def _print_verbose_output(self) -> None:
        """There is no single run to show, so print only the table."""
        verbose.print_document(self._build_document(), end="\n")

    def _get_group_data(self, index: int) -> Columns:
        first_row, row_count = self.row_spans[index]
        row_axis = (self.rows.sum(),)
        return {
            name: array[first_row : first_row + row_count] if array.shape[:1] == row_axis else array
            for name, array in self.data.items()
        }

    def _solve_groups_individually(self, indices: np.ndarray) -> None:
        """Solve these groups one at a time. An error marks its group as failed."""
        for index in indices.tolist():
            self.x[index] = self.standard_errors[index] = self.fun[index] = np.nan
            try:
                self._results[index] = self.request.solve(self._get_group_data(index))
            except Error as error:
                self.status[index], self.messages[index] = Status.STALLED, str(error)
            else:
                self._store_group_result(index, self._results[index])

    def _store_group_result(self, index: int, result: Estimate) -> None:
        if result.status == Status.INTERRUPTED:
            raise KeyboardInterrupt
        if result.problem.shapes != self.shapes:
            self.status[index] = Status.STALLED
            self.messages[index] = (
                f"Its subscripts give the parameters the shapes {result.problem.shapes}, not {self.shapes}. "
                "Give the arrays a start."
            )
            return
        self.status[index], self.messages[index], self.nit[index] = result.status, result.message, result.nit
        if result.success:
            self.x[index], self.fun[index] = result.x, result.fun
            self.standard_errors[index] = result.covariance_factor.standard_errors
