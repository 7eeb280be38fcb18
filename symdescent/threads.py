"""The thread pool for passes over the data, and the limit on BLAS threads. Kernels release the GIL.

Numba's threading layers are not used: none that is always installed is both fork-safe and thread-safe.
"""

import contextlib
import functools
import importlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple
lazy from concurrent.futures import Future, ThreadPoolExecutor

lazy from threadpoolctl import ThreadpoolController

from symdescent.errors import Error


def _count_available_cores() -> int:
    return os.process_cpu_count() or 1


def get_thread_count() -> int:
    """The core count, capped by SYMDESCENT_THREADS or else by NUMBA_NUM_THREADS, which joblib sets."""
    if limit := os.environ.get("SYMDESCENT_THREADS"):
        if not _is_positive_integer(limit):
            raise Error(f"SYMDESCENT_THREADS must be a positive integer, not {limit!r}.")
    elif not _is_positive_integer(limit := os.environ.get("NUMBA_NUM_THREADS", "")):
        return _count_available_cores()
    return min(int(limit), _count_available_cores())


def _is_positive_integer(text: str) -> bool:
    return text.strip().isdecimal() and int(text) > 0


def run_in_parallel(work: Callable[[int, int], None], count: int) -> None:
    """Call `work(item, worker)` for each item below `count`. Concurrent calls have distinct workers."""
    items = deque(range(count))  # unlike an iterator, it is thread-safe without the GIL

    def process_items_until_queue_empty(worker: int) -> None:
        while items:
            try:
                item = items.popleft()
            except IndexError:  # another worker took the last item
                return
            work(item, worker)

    workers = range(1, min(get_thread_count(), count))
    futures = [
        _submit_to_pool(
            limit_blas_to_one_thread.wrap_with_active_thread_limit(process_items_until_queue_empty), worker
        )
        for worker in workers
    ]
    try:
        process_items_until_queue_empty(0)
    finally:
        items.clear()  # after an interruption, nothing more is started
        # Every worker must stop using the caller's buffers before any error is raised.
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in errors:
        if error is not None:
            raise error


def start_in_background(work: Callable[[], object]) -> Callable[[], object]:
    """Start `work` on another thread, if there is one. The returned function waits for its result."""
    if get_thread_count() == 1:
        return work
    future = _submit_to_pool(work)
    return lambda: work() if future.cancel() else future.result()


def _submit_to_pool(function: Callable[..., object], *arguments: object) -> Future[object]:
    try:
        return _get_thread_pool().submit(function, *arguments)
    except RuntimeError:  # the pool shut down with the main thread; the caller cancels this and does the work
        return Future()


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    # The calling thread occupies one core, and does any work for which no worker is free.
    return ThreadPoolExecutor(max(_count_available_cores() - 1, 1), thread_name_prefix="symdescent")


class _BlasLibrary(NamedTuple):
    get_thread_count: Callable[[], int | None]
    set_thread_count: Callable[[int], object]
    is_thread_local: bool  # whether a thread count applies only to the thread that sets it


type _SavedThreadCounts = list[tuple[_BlasLibrary, int]]


@functools.cache
def _find_blas_libraries() -> list[_BlasLibrary]:
    importlib.import_module("scipy.linalg")  # the controller detects only loaded libraries
    # For OpenBLAS, `set_num_threads` makes its first caller the controlling thread and ignores all others.
    # Here one thread may restore what another has set, and the user's threads must stay in control.
    return [
        _BlasLibrary(
            library.get_num_threads,
            getattr(library, "_real_set_num_threads", library.set_num_threads),
            library.internal_api == "mkl"
            or (library.internal_api == "openblas" and library.threading_layer == "openmp"),
        )
        for library in ThreadpoolController().select(user_api="blas").lib_controllers
    ]


def _set_blas_thread_counts_to_one(libraries: Iterable[_BlasLibrary]) -> _SavedThreadCounts:
    saved_counts = [
        (library, count) for library in libraries if (count := library.get_thread_count() or 1) > 1
    ]
    for library, _ in saved_counts:
        library.set_thread_count(1)
    return saved_counts


def _restore_blas_thread_counts(saved_counts: _SavedThreadCounts) -> None:
    for library, count in saved_counts:
        if library.get_thread_count() == 1:  # any other count is a newer setting by the user
            library.set_thread_count(count)


class _BlasThreadLimiter:
    """Limits BLAS to one thread while any kernel runs on several threads.

    The first caller sets a process-wide limit and the last restores it. Each sets its own thread-local one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers: set[object] = set()
        self._saved_counts: _SavedThreadCounts = []

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        libraries, caller = _find_blas_libraries(), object()
        local_counts = _set_blas_thread_counts_to_one(
            library for library in libraries if library.is_thread_local
        )
        try:
            with self._lock:
                if not self._callers:
                    self._saved_counts = _set_blas_thread_counts_to_one(
                        library for library in libraries if not library.is_thread_local
                    )
                self._callers.add(caller)
            yield
        finally:
            with self._lock:
                self._callers.discard(caller)
                self._restore_thread_counts_if_no_callers()
            _restore_blas_thread_counts(local_counts)

    def wrap_with_active_thread_limit(self, work: Callable[[int], None]) -> Callable[[int], None]:
        """`work` for another thread, under the thread-local limits that are active now."""
        if self._callers and any(library.is_thread_local for library in _find_blas_libraries()):
            return self()(work)
        return work

    def reset_after_fork(self) -> None:
        """The threads that hold the lock or the limit do not exist in a child process."""
        self._lock, self._callers = threading.Lock(), set()
        self._restore_thread_counts_if_no_callers()

    def _restore_thread_counts_if_no_callers(self) -> None:
        if not self._callers:
            _restore_blas_thread_counts(self._saved_counts)
            self._saved_counts = []


limit_blas_to_one_thread = _BlasThreadLimiter()


def _reset_after_fork() -> None:
    _get_thread_pool.cache_clear()
    limit_blas_to_one_thread.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
