"""A job that cannot fit in memory is rejected before its memory is allocated."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import symdescent as sd
from symdescent.runtime import allocation

PAIRWISE_HINGE = "sum(sum(max(0, 1 - a*(x[i] - y[j])), (j, 0, n-1)), (i, 0, n-1)) + a^2"
LONG_COLUMN = np.linspace(0, 1, 30_000)


def limit_memory(monkeypatch, byte_count):
    monkeypatch.setattr(allocation, "get_allocatable_byte_count", lambda: byte_count)


@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda: sd.fit("y = a[g]", {"g": [0, 1_700_000_000], "y": [1, 2]}), "g reaches 1,700,000,000"),
        (lambda: sd.minimize("sum((W - 1)^2)", wrt="W", shapes={"W": (10**5, 10**5)}), "Solving for W"),
        (
            lambda: sd.minimize(PAIRWISE_HINGE, wrt="a", data={"x": LONG_COLUMN, "y": LONG_COLUMN}),
            "900,000,001 nonsmooth terms",
        ),
        (
            lambda: sd.Cost("norm(w)^4", "w", {"w": 16_000}).compile().hessian(np.ones(16_000)),
            "output and the temporaries",
        ),
    ],
    ids=["identifiers", "shape", "pairwise hinge", "hessian"],
)
def test_oversized_job_is_rejected_before_allocation(solve, message, monkeypatch):
    limit_memory(monkeypatch, 2**30)
    tracemalloc.start()
    try:
        with pytest.raises(sd.Error, match=message):
            solve()
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_solver_workspace_is_checked(monkeypatch):
    limit_memory(monkeypatch, 2**26)
    with pytest.raises(sd.Error, match="workspace"):
        sd.minimize("sum((w - 1)^4)", {"w": np.zeros(200_000)}, method=sd.LBFGS(memory=100))


def test_large_job_that_fits_is_accepted():
    result = sd.minimize("sum((a[g] - y)^2)", wrt="a", data={"g": [0, 10**6], "y": [1, 2]}, max_iter=0)
    assert result.x.size == 10**6 + 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_address_space_limit_is_respected():
    script = (
        "import resource; from symdescent.runtime.allocation import get_allocatable_byte_count\n"
        "resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29)); print(get_allocatable_byte_count())"
    )
    assert 0 < int(subprocess.check_output([sys.executable, "-c", script])) < 2**29
