"""The result of `minimize`, and the base class of the other single-run results."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Self
lazy from collections.abc import Sequence
lazy from pathlib import Path

import numpy as np
import sympy as sp
lazy from matplotlib.animation import FuncAnimation
lazy from matplotlib.axes import Axes

from symdescent.api.cost import Cost
from symdescent.api.display import Displayable
from symdescent.api.storage.pickling import PicklesAsRecord
from symdescent.errors import Error
from symdescent.solvers.core.data_snapshot import DataSnapshot
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.result import SolverResult
lazy from symdescent.api.solver_arguments import FilePath, ParameterSelection
lazy from symdescent.plotting import run_plots
lazy from symdescent.printing import document, run_layout
lazy from symdescent.printing.latex import format_latex
lazy from symdescent.reporting.result_report import write_report
lazy from symdescent.solvers.optimality.global_optimality import is_global_minimum
lazy from symdescent.solvers.optimality.rounding import estimate_solution_error

_MAX_PRINTED_INTEGER = 1e9  # a larger constant is shorter in scientific notation


@dataclass(eq=False, repr=False)
class Result(SolverResult, Displayable, PicklesAsRecord):
    """SciPy's `x`, `fun`, `success`, `message` and `nit`, with `status`, `params` and `history`.

    It also keeps the `cost`, the `problem`, the `options`, the `method`, and the `reason` for that method.

    >>> import symdescent as sd
    >>> result = sd.minimize("(a - 3)^2 + 1")
    >>> result.status, result.params, result.fun
    ('converged', {'a': 3.0}, 1.0)
    """

    cost: Cost
    _snapshot: DataSnapshot | None = field(default=None, init=False)
    _report_title: ClassVar[str] = "Minimisation"

    @cached_property
    def is_global(self) -> bool:
        """Whether the run succeeded on a cost that is proved convex, with data that meet the conditions.

        >>> import symdescent as sd
        >>> sd.minimize("x^4 + x").is_global, sd.minimize("(x^2 - 1)^2", [2]).is_global
        (True, False)
        """
        self._rebind_problem_to_data_copies()
        return self.success and is_global_minimum(self, self._snapshot)

    @cached_property
    def error_estimate(self) -> dict[str, float | np.ndarray]:
        """The estimated numerical error of each free parameter, from rounding and from where the run ended.

        It is infinite for a parameter that the cost does not determine, and NaN after a failure, for a
        nonsmooth cost, for Dask arrays, and above 1,000 parameters. It is not a standard error.

        >>> import symdescent as sd
        >>> sd.minimize("exp(x) - 2*x").error_estimate["x"] < 1e-14
        True
        """
        self._require_unmodified_data()
        size = self.problem.size
        errors = estimate_solution_error(self.problem, self.x) if self.success else np.full(size, np.nan)
        return self.problem.kernel.unpack(errors)

    def plot(
        self,
        kind: str | None = None,
        parameters: ParameterSelection | None = None,
        ax: Axes | Sequence[Axes] | None = None,
    ) -> Axes:
        """Draw the run with Matplotlib, and return the main axes. The default `kind` depends on the problem.

        kind        "curve", "contours", "tangents", "history", "cost", "gradient", "fit" or "residuals"
        parameters  the one or two parameters on the axes, such as ["a", "w[3]"]
        ax          the axes to draw on. "history" and "fit" draw their second panel if given a pair

        >>> import symdescent as sd
        >>> sd.minimize("(a - 1)^2 + 5*b^2", [0, 1], method=sd.GD(0.15)).plot().get_xlabel()
        '$a$'
        """
        self._require_unmodified_data()
        return run_plots.plot_result(self, kind, parameters, ax).axes

    def animate(
        self,
        kind: str | None = None,
        parameters: ParameterSelection | None = None,
        ax: Axes | Sequence[Axes] | None = None,
        frames: int = 60,
    ) -> FuncAnimation:
        """`plot` as a Matplotlib animation over the iterates, with at most `frames` frames.

        >>> import symdescent as sd
        >>> result = sd.minimize("x^2", [1], method=sd.GD(0.4), max_iter=2)
        >>> result.animate().to_jshtml().count("data:image/png")
        3
        """
        self._require_unmodified_data()
        return run_plots.animate_results(
            [self], lambda: run_plots.plot_result(self, kind, parameters, ax), frames
        )

    def report(self, path: FilePath, parameters: ParameterSelection | None = None) -> Path:
        """Write the status, cost, plots, derivation, update rule and iterates to `path`, and return it.

        An .html page needs no other file and no network. A .tex document keeps its plots in NAME-plots.pdf.

        >>> import symdescent as sd, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     sd.minimize("(x - 3)^2").report(f"{directory}/run.html").name
        'run.html'
        """
        self._require_unmodified_data()
        return write_report(self, path, parameters)

    def _build_document(self) -> document.Document:
        blocks = run_layout.build_summary_blocks(self)
        if self.is_global:
            scope = " on these data" if self.problem.kernel.values else ""
            blocks.append(f"The minimum is global, since the cost is convex{scope}.")
        return blocks + run_layout.build_update_rule_and_iterate_blocks(self)

    def _build_problem_sections(self) -> list[document.Section]:
        """For a report: the problem statement, then the derivatives."""
        cost = specialize_cost_to_problem_shapes(self.cost, self.problem)
        expr = cost._get_display_expression()
        models = [
            block.formula
            for block in self._build_document()
            if isinstance(block, document.Statement) and block.formula
        ]
        definition = document.Math(
            lambda: f"J = {cost}", lambda browser: f"J = {format_latex(expr, browser=browser)}"
        )
        constants = [
            _build_name_equals_value_math(name, float(value))
            for name, value in self.problem.kernel.values.items()
            if not value.ndim
        ]
        formulas = document.Formulas([*models, definition, *constants])
        return [
            document.Section("Model and cost" if models else "Cost", [formulas]),
            document.Section("Derivation", [cost.derivation()]),
        ]

    def _repr_html_(self) -> str:
        self._rebind_problem_to_data_copies()
        return super()._repr_html_()

    def _take_data_snapshot(self) -> Self:
        """Call this before the user can write to the arrays that the problem reads."""
        if values := self.problem.kernel.values:
            self._snapshot = DataSnapshot(values)
        return self

    def _rebind_problem_to_data_copies(self) -> None:
        """Deferred until the data are read again, since building a kernel would slow a small solve."""
        if self._snapshot and self._snapshot.copies:
            self.problem = self.problem.copy_with_data(self._snapshot.copies)
            self._snapshot.copies = {}

    def _require_unmodified_data(self) -> None:
        self._rebind_problem_to_data_copies()
        if self._snapshot and (names := self._snapshot.find_modified_arrays(self)):
            raise Error(
                f"The array {' or '.join(map(repr, names))} was modified after the solve, and the result "
                "needs its original values. Large arrays are not copied: solve again, on a copy."
            )


def specialize_cost_to_problem_shapes(cost: Cost, problem: Problem) -> Cost:
    """`cost` with the free parameters and the array shapes that `problem` inferred from the data."""
    arrays = problem.kernel.form.arrays
    shapes = {name: arrays[name].shape for name in cost._symbol_table.unsubscripted_names if name in arrays}
    return Cost(cost, list(problem.shapes), {**shapes, **dict(cost._shapes)})


def _build_name_equals_value_math(name: str, value: float) -> document.Math:
    number = (
        sp.Integer(value) if value.is_integer() and abs(value) < _MAX_PRINTED_INTEGER else sp.Float(value)
    )
    return document.make_expression_math(sp.Eq(sp.Symbol(name), number, evaluate=False))
