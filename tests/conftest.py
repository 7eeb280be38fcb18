import functools
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def fill_uninitialized(allocate):
    """Wrap an allocator so that symdescent's buffers hold NaN, or the largest integer, until written."""

    @functools.wraps(allocate)
    def allocate_filled(*arguments, **keywords):
        array = allocate(*arguments, **keywords)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("symdescent."):
            if array.dtype.kind in "fc":
                array[...] = np.nan
            elif array.dtype.kind in "iu":
                array[...] = np.iinfo(array.dtype).max
        return array

    return allocate_filled


# Native code allocates nothing, so every uninitialized buffer comes from one of these.
np.empty, np.empty_like = fill_uninitialized(np.empty), fill_uninitialized(np.empty_like)


@pytest.fixture(scope="session")
def shared_data():
    """The directory of reference data beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the reference data in ../shared/data are absent")
    return directory
