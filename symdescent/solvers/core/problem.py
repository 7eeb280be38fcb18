"""The inputs of a run: the problem, and the user's options."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from symdescent.errors import Error
from symdescent.solvers.core.initial_point import complete_initial_point
from symdescent.solvers.core.problem_definition import ProblemDefinition

_DEFAULT_ABSOLUTE_TOLERANCE = 1e-6  # of a `stop` rule
_MAX_EXACT_INTEGER = 2**53  # of float64


@dataclass(frozen=True)
class SolverOptions:
    """The keywords of `minimize` that control a run. None leaves the choice to the method.

    `tol=0` requests exactly `max_iter` steps or `epochs` epochs. With `stop`, `tol` is absolute and
    `Progress` applies it. Otherwise `tol` is the relative tolerance on x of the optimality check.
    """

    max_iter: int | None = None
    tol: float | None = None
    stop: str | None = None
    batch_size: int | None = None
    epochs: int | None = None
    replace: bool = False

    def __post_init__(self) -> None:
        for name, minimum in (("max_iter", 0), ("batch_size", 1), ("epochs", 0)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate_integer(name, value, minimum))
        if self.stop not in (None, "gradient", "cost", "step"):
            raise Error(f"stop must be 'gradient', 'cost' or 'step', not {self.stop!r}.")
        if self.tol is None:
            object.__setattr__(self, "tol", _DEFAULT_ABSOLUTE_TOLERANCE if self.stop else None)
        elif not (isinstance(self.tol, numbers.Real) and 0 <= float(self.tol) < math.inf):
            raise Error(f"tol must be a number, 0 or more, not {self.tol!r}.")

    @property
    def is_stochastic(self) -> bool:
        return self.batch_size is not None or self.epochs is not None or self.replace

    @property
    def uses_default_stopping(self) -> bool:
        """Whether the method decides when it has converged."""
        return self.stop is None and self.tol != 0


def validate_integer(name: str, value: object, minimum: int) -> int:
    if not (
        isinstance(value, numbers.Real) and minimum <= float(value) < _MAX_EXACT_INTEGER and value % 1 == 0
    ):
        raise Error(f"{name} must be an integer, {minimum} or more, not {value!r}.")
    return int(float(value))


class Problem(ProblemDefinition):
    """A problem with a complete initial point, `start`, which is selected on first use."""

    @cached_property
    def start(self) -> np.ndarray:
        return complete_initial_point(self) if np.isnan(self.initial_values).any() else self.initial_values

    def copy_with_start(self, x: np.ndarray) -> Problem:
        """The same problem from x. It shares this one's evaluators."""
        problem = self._copy()
        problem.initial_values = problem.start = x
        return problem

    def copy_without_start(self) -> Problem:
        """The same problem with no initial values. It shares this one's evaluators."""
        problem = self._copy()
        problem.initial_values = np.full(self.size, np.nan)
        problem.__dict__.pop("start", None)
        return problem

    def copy_with_bounds(self, lower: np.ndarray, upper: np.ndarray) -> Problem:
        """The same problem with other bounds. It shares this one's evaluators."""
        problem = self.copy_with_start(self.start)
        problem.lower, problem.upper = lower, upper
        problem.is_bounded = True
        return problem

    def copy_with_data(self, values: Mapping[str, object]) -> Problem:
        """The same problem on other arrays of the same shapes."""
        problem = self._copy()
        problem.kernel = self.kernel.create_kernel_for_form(self.kernel.form, **values)
        problem._evaluators = {}
        return problem

    def _copy(self) -> Problem:
        """A shallow copy, several times faster than `copy.copy`."""
        problem = Problem.__new__(Problem)
        problem.__dict__.update(self.__dict__)
        return problem
