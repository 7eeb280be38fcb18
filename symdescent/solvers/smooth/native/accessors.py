"""Native access to a `DescentState`."""

from typing import Annotated

from symdescent.backends.cpu.native.numba_compiler import Floats, always_inlined
from symdescent.solvers.core.native.bounds import is_on_bound
from symdescent.solvers.core.native.record_type import RecordType
from symdescent.solvers.core.native.vectors import offset_pointer
from symdescent.solvers.smooth.native.state import DescentState

StateReference = Annotated[DescentState, RecordType(DescentState)]


@always_inlined
def get_hessian(state: StateReference) -> Floats:
    return offset_pointer(state.evaluation, 1 + state.size)


@always_inlined
def is_entry_blocked_by_bound(state: StateReference, j: int) -> bool:
    """Whether x[j] is on a bound, with no gradient that would move it off."""
    return (state.projected_gradient[j] == 0) & is_on_bound(state.x[j], state.lower[j], state.upper[j])
