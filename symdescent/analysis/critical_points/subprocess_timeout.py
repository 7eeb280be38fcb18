"""Calls a function in a subprocess, which exits when it exceeds a CPU time limit.

Unlike a signal handler, this works from any thread. Unlike a fork, it is safe in a multithreaded process.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable

_TIMEOUT_EXIT_CODE = 124
_WALL_TO_CPU_TIME_RATIO = 8  # a wall-clock limit, since one long integer operation holds the GIL
_POLL_INTERVAL_SECONDS = 0.05


def call_with_cpu_timeout[Result](
    seconds: float, function: Callable[..., Result], *arguments: object
) -> Result:
    """Return `function(*arguments)`, or raise TimeoutError after `seconds` of CPU time. Uses pickle."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((seconds, function, arguments)),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONHASHSEED": "0"},
            timeout=_WALL_TO_CPU_TIME_RATIO * max(seconds, 1),
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if child.returncode == _TIMEOUT_EXIT_CODE:
        raise TimeoutError
    if child.returncode:
        error_output = child.stderr.decode(errors="replace")
        raise RuntimeError(
            f"{function.__name__} failed in a subprocess with exit code {child.returncode}:\n{error_output}"
        )
    return pickle.loads(child.stdout)


def _exit_at_deadline(deadline: float) -> None:
    while time.process_time() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    os._exit(_TIMEOUT_EXIT_CODE)


if __name__ == "__main__":
    seconds, function, arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_at_deadline, args=[time.process_time() + seconds], daemon=True).start()
    pickle.dump(function(*arguments), sys.stdout.buffer)
