"""`compare`: several methods, learning rates or batch sizes on the same problem."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Unpack, cast
lazy from pathlib import Path

import sympy as sp
lazy import pandas
lazy from matplotlib.animation import FuncAnimation
lazy from matplotlib.axes import Axes

from symdescent.api import arguments
from symdescent.api.cost import Cost, CostLike
from symdescent.api.display import Displayable
from symdescent.api.minimization import minimize
from symdescent.api.result import Result
from symdescent.api.solver_arguments import FilePath, MethodLike, ParameterSelection, RunKeywords
from symdescent.api.storage.pickling import PicklesAsRecord
from symdescent.errors import Error
from symdescent.solvers.core.method import Method
from symdescent.solvers.first_order.methods import BuiltInRule
from symdescent.solvers.nonsmooth.fista import FISTA
from symdescent.solvers.registry import convert_to_method
lazy from symdescent.plotting import run_plots
lazy from symdescent.printing import document
lazy from symdescent.reporting.result_report import write_comparison_report

type LearningRate = float | str | sp.Expr
type MethodSelection = MethodLike | Iterable[MethodLike] | Mapping[str, MethodLike]


class Comparison(Displayable, Mapping[str, Result], PicklesAsRecord):
    """The result of each method, by label or by index. It prints as a table.

    >>> import symdescent as sd
    >>> comparison = sd.compare("x^2", "gd", {"x": 1}, lr=[0.25, 0.5], max_iter=1, tol=0)
    >>> comparison[0].fun, comparison["GD(lr=0.5)"].fun, comparison.best
    (0.25, 0.0, 'GD(lr=0.5)')
    """

    def __init__(self, results: Mapping[str, Result]) -> None:
        self.results = dict(results)

    def __getitem__(self, label: str | int) -> Result:
        return list(self.results.values())[label] if isinstance(label, int) else self.results[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __contains__(self, label: object) -> bool:
        return label in self.results

    def __len__(self) -> int:
        return len(self.results)

    @property
    def best(self) -> str:
        """The label of the run with the lowest cost."""
        return min(self, key=lambda label: self[label].fun)

    def to_frame(self) -> pandas.DataFrame:
        """A pandas table with a row for each method."""
        rows = [[str(result.status), result.success, result.nit, result.fun] for result in self.values()]
        index = pandas.Index(list(self), name="method")
        return pandas.DataFrame(rows, index, ["status", "success", "nit", "fun"])

    def plot(
        self,
        kind: str | None = None,
        parameters: ParameterSelection | None = None,
        ax: Axes | Sequence[Axes] | None = None,
        *,
        panels: bool = False,
    ) -> Axes:
        """All runs in one figure: their trajectories, and their costs by iteration. See `Result.plot`.

        `panels=True` draws each run in a panel of its own. The panels share their axes and contours.

        >>> import symdescent as sd
        >>> ax = sd.compare("x^2", "gd", [1], lr=[0.1, 1.5]).plot("cost")
        >>> [text.get_text() for text in ax.get_legend().texts]
        ['GD(lr=0.1)', 'GD(lr=1.5) (diverged)']
        """
        self._require_unmodified_data()
        draw_plot = run_plots.plot_comparison_panels if panels else run_plots.plot_comparison
        return draw_plot(self, kind, parameters, ax).axes

    def animate(
        self,
        kind: str | None = None,
        parameters: ParameterSelection | None = None,
        ax: Axes | Sequence[Axes] | None = None,
        frames: int = 60,
    ) -> FuncAnimation:
        """`plot` as a Matplotlib animation, which plays in a notebook and has `save("runs.gif")`.

        >>> import symdescent as sd
        >>> animation = sd.compare("x^2", ["gd", "adam"], [1], lr=0.1).animate("cost", frames=2)
        >>> animation.to_jshtml().count("data:image/png")
        2
        """
        self._require_unmodified_data()
        return run_plots.animate_results(
            list(self.values()), lambda: run_plots.plot_comparison(self, kind, parameters, ax), frames
        )

    def report(self, path: FilePath, parameters: ParameterSelection | None = None) -> Path:
        """Write the table, cost, plots, derivation and each run's update rule to `path`, as `Result.report`.

        >>> import symdescent as sd, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     sd.compare("x^2", "gd", [1], lr=[0.1, 0.4]).report(f"{directory}/runs.html").name
        'runs.html'
        """
        self._require_unmodified_data()
        return write_comparison_report(self, path, parameters)

    def _require_unmodified_data(self) -> None:
        for result in self.values():
            result._require_unmodified_data()

    def _build_document(self) -> document.Document:
        best_cost = self[self.best].fun
        rows = []
        for label, result in self.items():
            excess = 0 if result.fun == best_cost else result.fun - best_cost  # inf - inf would be NaN
            rows.append([label, result.status, str(result.nit), f"{result.fun:.6g}", f"{excess:.2g}"])
        failed_indices = document.find_failure_status_indices(result.status for result in self.values())
        return [
            document.Table(["method", "status", "steps", "cost", "above best"], rows, "llrrr", failed_indices)
        ]


def compare(
    cost: CostLike,
    methods: MethodSelection,
    start: arguments.StartLike | None = None,
    *,
    lr: LearningRate | Iterable[LearningRate] | None = None,
    batch_size: int | Iterable[int | None] | None = None,
    wrt: arguments.SymbolsLike | None = None,
    shapes: arguments.ShapesLike | None = None,
    **options: Unpack[RunKeywords],
) -> Comparison:
    """Run each method from the same start, with the same seed. It takes the keywords of `minimize`.

    `methods` is one method, a list of them, or a mapping from labels to them. Each runs at each `lr`,
    and with each `batch_size`.

    >>> import symdescent as sd
    >>> sd.compare("(3*t - 6)^2", "gd", {"t": 0}, lr=[0.01, 0.05, 0.2], max_iter=10, tol=0)
    method       status    steps      cost  above best
    GD(lr=0.01)  finished     10  0.680111        0.68
    GD(lr=0.05)  finished     10   3.6e-19           0
    GD(lr=0.2)   diverged     10        36          36
    """
    if "method" in options:
        raise Error("compare takes its methods as the second argument, as in compare(cost, ['gd', 'adam']).")
    cost = Cost(cost, wrt, shapes)
    runs = _build_labeled_method_variants(methods, lr)
    batch_sizes = list(dict.fromkeys(_wrap_or_convert_to_list(batch_size)))
    if not batch_sizes:
        raise Error("batch_size is empty. List at least one batch size, or omit it.")
    results = {}
    for (label, method), size in itertools.product(runs.items(), batch_sizes):
        suffix = f", batch_size={size}" if isinstance(batch_size, Iterable) else ""
        results[label + suffix] = minimize(cost, start, method=method, batch_size=size, **options)
    return Comparison(results)


def _build_labeled_method_variants(
    methods: MethodSelection, learning_rates: LearningRate | Iterable[LearningRate] | None
) -> dict[str, Method | str]:
    if isinstance(methods, Mapping):
        named_methods = list(methods.items())
    else:
        named_methods = [("", method) for method in _wrap_or_convert_to_list(methods)]
    runs: dict[str, Method | str] = {}
    for name, argument in named_methods:
        method = argument if isinstance(argument, str) and argument == "auto" else convert_to_method(argument)
        if learning_rates is None:
            variants = [(name or (argument if isinstance(argument, str) else repr(method)), method)]
        elif isinstance(method, BuiltInRule | FISTA):
            rates = _wrap_or_convert_to_list(learning_rates)
            rules: list[BuiltInRule | FISTA] = [method.copy_with_learning_rate(rate) for rate in rates]
            variants = [(f"{name}, lr={rule.lr}" if name else repr(rule), rule) for rule in rules]
        else:
            raise Error(
                f"lr is for the built-in first-order methods, and {argument!r} is not one. "
                "Omit lr, and give each first-order method its own rate, as in sd.GD(0.1)."
            )
        for label, variant in variants:
            runs[f"{label} #{len(runs) + 1}" if label in runs else str(label)] = variant
    if not runs:
        raise Error("There is nothing to compare. List at least one method, and one rate if lr is given.")
    return runs


def _wrap_or_convert_to_list[T](value: T | Iterable[T]) -> list[T]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [cast("T", value)]
