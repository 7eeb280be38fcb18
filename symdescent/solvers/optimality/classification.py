"""The kinds of point that the optimality check distinguishes, with the status and message of each."""

import enum
from typing import NamedTuple

import numpy as np

from symdescent.solvers.core.bounds import is_bound_active
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.status import OptimalityResult, Status

SIGNIFICANT_ROUNDOFF_COUNT = 4  # round-off is only estimated, so a change must exceed this multiple of it


class PointKind(enum.Enum):
    """The value is the status and a message template."""

    MINIMUM = (
        Status.CONVERGED,
        "The gradient is zero within tolerance (norm {norm:.2g}), "
        "and no tested direction decreases the cost.",
    )
    NONSMOOTH_MINIMUM = (
        Status.CONVERGED,
        "The cost is nonsmooth at x, and the convex hull of nearby gradients contains zero.",
    )
    NONSTATIONARY = Status.STALLED, "The gradient is not zero (norm {norm:.2g}), so x is not a minimum."
    DOMAIN_BOUNDARY = (
        Status.STALLED,
        "x is on the boundary of the cost's domain. Specify that boundary in bounds.",
    )
    PLATEAU = Status.STALLED, "The cost is constant in {name} near x, within round-off error."
    SADDLE = (
        Status.SADDLE,
        "The gradient is zero within tolerance (norm {norm:.2g}), but x is a saddle point or a maximum.",
    )
    UNBOUNDED = (
        Status.UNBOUNDED,
        "The cost decreases monotonically along a ray from x, so it has no minimum in that direction.",
    )
    POLE = (
        Status.UNBOUNDED,
        "The cost decreases without limit towards a singularity at x, so it has no minimum there.",
    )
    CANCELLATION = (
        Status.STALLED,
        "Undecided: beyond x, the rounding error of the cost exceeds its decrease. "
        "Rewrite the differences of nearly equal terms.",
    )
    VALLEY = Status.STALLED, "The cost is lower along a narrow valley in which {name} grows."
    UNKNOWN_CURVATURE = (
        Status.STALLED,
        "Undecided: the gradient is zero within tolerance (norm {norm:.2g}), but the Hessian is too "
        "ill-conditioned to exclude negative curvature. Rescale the parameters.",
    )
    ASYMPTOTE = (
        Status.UNBOUNDED,
        "The cost approaches a limit as {name} diverges, so it has no minimum in that direction.",
    )


class PointClassification(NamedTuple):
    kind: PointKind
    better_point: np.ndarray | None = None
    parameter_index: int = 0  # the entry of x that the message names

    def build_optimality_result(
        self, problem: Problem, x: np.ndarray, gradient: np.ndarray
    ) -> OptimalityResult:
        """The message gives the Euclidean norm of the gradient over the entries with no active bound."""
        status, template = self.kind.value
        is_active = is_bound_active(x, gradient, problem.lower, problem.upper)
        with np.errstate(all="ignore"):
            norm = np.hypot.reduce(abs(gradient[~is_active]), initial=0.0)
        reason = template.format(norm=norm, name=problem.format_entry_label(self.parameter_index))
        return OptimalityResult(status, reason, self.better_point)
