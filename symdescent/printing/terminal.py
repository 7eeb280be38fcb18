"""Output to a terminal: encoding-safe printing, and a progress line."""

import sys
import time

LINE_WIDTH = 100
_STATUS_LINE_DELAY_SECONDS = 1.0  # a shorter run shows no progress


def escape_for_stdout(text: str) -> str:
    """Replace each character that stdout cannot encode with a backslash escape, so `print` cannot raise."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_paragraphs(*paragraphs: str, end: str = "\n\n") -> None:
    print(escape_for_stdout("\n\n".join(paragraphs)), end=end, flush=True)


class StatusLine:
    """Shows the progress of a long run on one line of stderr."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._line_length = 0

    def show_progress(self, step_count: int, max_step_count: int, cost: float) -> None:
        if (seconds := time.monotonic() - self._start_time) > _STATUS_LINE_DELAY_SECONDS:
            self._overwrite_line(
                f"step {step_count:,} of at most {max_step_count:,}, cost {cost:.8g}, {seconds:.0f} s"
            )

    def clear_line(self) -> None:
        if self._line_length:
            self._overwrite_line("")

    def _overwrite_line(self, line: str) -> None:
        print(f"\r{line:{self._line_length}}\r", end="", file=sys.stderr, flush=True)
        self._line_length = len(line)
