"""Handles Ctrl-C during a chunk of native steps."""

import signal
import threading
from types import FrameType

from symdescent.compiler.frame import FAILED
from symdescent.solvers.core.problem import Problem


class DeferredInterrupt:
    """Defers KeyboardInterrupt to the end of the block, since ctypes discards one raised in a callback.

    The handler marks the problem's evaluators as failed, which makes native code return. Small problems
    never call back into Python, so they install no handler.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._is_pending = False
        evaluators = problem.evaluators
        self._is_enabled = (
            (not evaluators or any(evaluator.uses_python_callback for evaluator in evaluators))
            and threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )

    def __enter__(self) -> None:
        if self._is_enabled:
            signal.signal(signal.SIGINT, self._handle_sigint)

    def __exit__(self, *exception_info: object) -> None:
        if self._is_enabled:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if self._is_pending:
                self._set_failed_flags(False)
                raise KeyboardInterrupt

    def _handle_sigint(self, signal_number: int, stack_frame: FrameType | None) -> None:
        if self._is_pending:  # a second Ctrl-C is not deferred
            raise KeyboardInterrupt
        self._is_pending = True
        self._set_failed_flags(True)

    def _set_failed_flags(self, has_failed: bool) -> None:
        for evaluator in self._problem.evaluators:
            evaluator.frame[FAILED] = has_failed
