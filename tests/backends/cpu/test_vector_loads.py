"""Full vectors are loaded without a mask, and the tail of a loop never touches memory past its array."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import symdescent as sd


@pytest.fixture
def guarded_page():
    """A page of float64 values, followed by a page that cannot be read."""
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE))
    guard_address = ctypes.c_void_p(memory.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard_address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    page = memory[: len(memory) // 2]
    page[:] = np.random.default_rng(0).normal(size=len(page))
    return page


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("length", [2, 7, 8, 9, 15, 16, 17, 23])
def test_array_that_ends_at_a_page_boundary(guarded_page, length):
    y, w = guarded_page[-length:], np.linspace(-1, 1, length)
    assert sd.Cost("sum((y - a)^2)", "a").compile({"y": y}).value([2]) == pytest.approx(((y - 2) ** 2).sum())
    for order in "CF":
        X = guarded_page[-17 * length :].reshape((17, length), order=order)
        gradient = sd.Cost("sum((X @ w)^2)", "w").compile({"X": X}).gradient(w)
        np.testing.assert_allclose(gradient, 2 * X.T @ X @ w, atol=1e-11)
