"""Rejects an allocation that cannot fit in memory, before it is made."""

import contextlib
from pathlib import Path

lazy import psutil

from symdescent.errors import Error

MIN_CHECKED_VALUE_COUNT = 2**23  # 64 MiB; a smaller allocation is cheaper than a query of the system
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_allocation(value_count: int, purpose: str, hint: str) -> None:
    """Raise `Error` if `value_count` more float64 values exceed the memory that this process can use.

    `value_count` must be a lower bound on what the caller writes, so that no job that fits is rejected.
    """
    if value_count >= MIN_CHECKED_VALUE_COUNT and 8 * value_count > (
        byte_count := get_allocatable_byte_count()
    ):
        raise Error(
            f"{purpose} would need at least {value_count / 2**27:,.2f} GiB of memory, "
            f"but this process can allocate only {byte_count / 2**30:,.2f} GiB. {hint}"
        )


def get_allocatable_byte_count() -> int:
    """The tightest of RAM plus swap, the container's limit and the address space limit, less current use."""
    process = psutil.Process()
    usage = process.memory_info()
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_bytes()))
    private_byte_count = usage.rss - getattr(usage, "shared", 0)  # pages of mapped files can be evicted
    byte_count = min(limits) + psutil.swap_memory().free - private_byte_count
    if hasattr(psutil, "RLIMIT_AS") and (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        byte_count = min(byte_count, address_limit - usage.vms)
    return max(byte_count, 0)
