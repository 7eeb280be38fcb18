"""The interface of a run whose method has a state that a later run can continue from."""

from collections.abc import Mapping

import numpy as np

# Results store this, so the names never change. "x" and "step_count" locate the iterate that it belongs to.
type MethodState = Mapping[str, np.ndarray]


class ResumableRun:
    """A mixin for `SolverRun`. A resumed run counts its iterations from 0, like any other."""

    def export_state(self) -> MethodState | None:
        """The state of a run that has ended. The arrays may be views of its workspace."""
        raise NotImplementedError

    def import_state(self, state: MethodState, step_offset: int) -> None:
        """Before the first chunk, continue from the `state` that a run had after `step_offset` steps."""
        raise NotImplementedError
