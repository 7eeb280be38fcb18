"""The advice that follows the message of a failed run."""

from symdescent.solvers.core.status import Status

_CHOSEN_METHOD_HINTS = {
    Status.MAX_ITER: "Increase max_iter, or use method='auto'.",
    Status.STALLED: "Try another start or another method.",
    Status.DIVERGED: "Reduce the step size, or use method='auto'.",
    Status.OSCILLATING: "Reduce the step size, or use method='auto'.",
    Status.SADDLE: "Try another start, or use method='auto', which escapes saddle points.",
    Status.LEFT_DOMAIN: "Add bounds, reduce the step size, or use method='auto'.",
}
_AUTOMATIC_METHOD_HINTS = {
    Status.MAX_ITER: "Increase max_iter, or start closer to the minimum.",
    Status.STALLED: "Try another start.",
    Status.DIVERGED: "Add bounds, or try another start.",
    Status.OSCILLATING: "Try another start.",
    Status.SADDLE: "Try another start.",
    Status.LEFT_DOMAIN: "Add bounds that keep the parameters inside the domain.",
}
_UNBOUNDED_BELOW_HINT = "Check the sign of the cost, or add bounds or a penalty."
_FINITE_INFIMUM_HINT = "Add a penalty or bounds to obtain finite parameters."


def select_status_hint(status: Status, is_method_automatic: bool, has_finite_infimum: bool) -> str:
    """A sentence of advice, or "" if the status is not a failure that the user can act on."""
    if status == Status.UNBOUNDED:
        return _FINITE_INFIMUM_HINT if has_finite_infimum else _UNBOUNDED_BELOW_HINT
    return (_AUTOMATIC_METHOD_HINTS if is_method_automatic else _CHOSEN_METHOD_HINTS).get(status, "")
