"""A line-search run whose directions come from past gradients, as in L-BFGS, BFGS and conjugate gradients."""

import numpy as np

from symdescent.solvers.core.bounds import is_bound_active
from symdescent.solvers.core.resumable_run import MethodState, ResumableRun
from symdescent.solvers.core.status import Status
from symdescent.solvers.smooth.line_search_run import WolfeSearchRun
from symdescent.solvers.smooth.native.state import POINT_EVALUATED

_ARRAY_FIELDS = (
    "evaluation", "projected_gradient", "hessian_diagonal", "last_step", "gradient_change", "curvature_pairs",
    "work",
)  # fmt: skip
_SCALAR_FIELDS = (
    "stored_pair_count", "failed_search_count", "stall_count", "step_length", "decrement",
    "last_progress_decrement", "cost_decrease", "cost_roundoff",
)  # fmt: skip


class ResumableSearchRun(WolfeSearchRun, ResumableRun):
    def export_state(self) -> MethodState | None:
        if self.progress.status == Status.CONVERGED:
            return None
        arrays = {name: self._get_workspace_array(name) for name in _ARRAY_FIELDS}
        return arrays | {name: np.array([getattr(self._state, name)], float) for name in _SCALAR_FIELDS}

    def import_state(self, state: MethodState, step_offset: int) -> None:
        """The state is discarded if the problem has changed, since it describes the earlier curvature."""
        problem, x = self.problem, self.problem.start
        evaluation = self._strategy.gradient_evaluator(x)
        is_active = is_bound_active(x, evaluation[1:], problem.lower, problem.upper)
        gradient = np.where(is_active, 0.0, evaluation[1:])
        if not (
            all(
                np.shape(state.get(name, 0)) == self._get_workspace_array(name).shape
                for name in _ARRAY_FIELDS
            )
            and np.array_equal(state["evaluation"], evaluation)
            and np.array_equal(state["projected_gradient"], gradient)
        ):
            return
        for name in _ARRAY_FIELDS:
            self._get_workspace_array(name)[:] = state[name]
        for name in _SCALAR_FIELDS:
            setattr(self._state, name, type(getattr(self._state, name))(state[name].item()))
        self._state.point_state = POINT_EVALUATED
        self.progress.record_iterate(0, x, evaluation[0], gradient)
