"""The result of a run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from symdescent.solvers.core.method import Method
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.progress import History
from symdescent.solvers.core.resumable_run import MethodState
from symdescent.solvers.core.status import Status


@dataclass(eq=False, repr=False)
class SolverResult:
    """The numerical result. `symdescent.api.result.Result` adds the cost and the displays."""

    x: np.ndarray
    fun: float
    status: Status
    success: bool
    message: str
    nit: int
    history: History
    problem: Problem
    options: SolverOptions
    method: Method
    reason: str  # why "auto" chose the method; empty if the user did
    method_state: MethodState | None = field(default=None, kw_only=True)  # for `resume_from`

    @property
    def params(self) -> dict[str, Any]:
        """The free and fixed parameters by name: floats and arrays."""
        return self.problem.unpack_parameters(self.x)
