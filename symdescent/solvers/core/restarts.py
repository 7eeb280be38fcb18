"""The restart loop of multistart methods."""

from collections.abc import Callable, Iterable


def select_best_restart[Result](
    best: Result,
    attempts: Iterable[Result],
    is_improvement: Callable[[Result, Result], bool],
    is_final: Callable[[Result], bool],
) -> Result:
    """Replace `best` by each attempt with `is_improvement(attempt, best)`, until `is_final(best)`.

    Pass a generator as `attempts`, so that no attempt is computed after the final result.
    """
    if is_final(best):
        return best
    for attempt in attempts:
        if is_improvement(attempt, best):
            best = attempt
            if is_final(best):
                break
    return best
