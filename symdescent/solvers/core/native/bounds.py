"""The tests of `core.bounds`, for one entry at a time."""

from symdescent.backends.cpu.native.numba_compiler import always_inlined
from symdescent.solvers.core import bounds

is_on_bound = always_inlined(bounds.is_on_bound)
is_bound_active = always_inlined(bounds.is_bound_active)
