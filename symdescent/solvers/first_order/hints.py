"""Learning-rate hints for a first-order run that failed."""

import math
from typing import Protocol

import numpy as np
lazy from scipy.sparse.linalg import LinearOperator, eigsh

from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.solvers.core.method import SolverRun
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.core.status import Status
from symdescent.solvers.first_order.sampling import BatchSampler

_MAX_DENSE_HESSIAN_SIZE = 200  # parameters; a larger Hessian's top eigenvalue comes from Lanczos iteration
_EIGENVALUE_TOLERANCE = 1e-7  # the hint prints 6 digits
_STABILITY_MARGIN = 0.99  # a rate this close to the limit already oscillates
_DISTANT_POINT_RADIUS = 100  # relative to x: where the Hessian is compared, to recognise a quadratic
_CONSTANT_HESSIAN_TOLERANCE = 1e-10  # relative round-off of a Hessian-vector product


class LearningRateRule(Protocol):
    @property
    def initial_learning_rate(self) -> float: ...

    def compute_max_stable_rate(self, curvature: float) -> float | None: ...


def format_failure_hint(
    run: SolverRun, rule: LearningRateRule, sampler: BatchSampler | None, status: Status
) -> str:
    """Return the hint for `status`, or an empty string to use the default hint."""
    if status == Status.MAX_ITER and sampler:
        return (
            "Mini-batch noise keeps the iterates away from the minimum. Use more epochs and a decaying "
            "learning rate, or omit method, batch_size and epochs for the exact minimum."
        )
    if status in (Status.MAX_ITER, Status.STALLED) and has_nonsmooth_terms(run.problem.kernel.form):
        hint = "Omit method, batch_size and epochs." if sampler else "Use method='auto'."
        return f"Subgradient steps do not converge exactly to a nonsmooth minimum. {hint}"
    if status not in (Status.DIVERGED, Status.OSCILLATING, Status.LEFT_DOMAIN):
        return ""
    hint = (
        _format_minibatch_rate_hint(run.problem, rule, sampler)
        if sampler
        else _format_max_stable_rate_hint(run, rule)
    )
    if hint and status == Status.LEFT_DOMAIN:
        return f"Add bounds, or reduce the step size. {hint}"
    if not hint and status == Status.OSCILLATING:
        return "Reduce lr, use a decaying schedule such as lr='0.1/sqrt(k)', or use method='auto'."
    return hint


def _format_minibatch_rate_hint(problem: Problem, rule: LearningRateRule, sampler: BatchSampler) -> str:
    plan = sampler.plan
    max_rate = rule.compute_max_stable_rate(1 / sampler.estimate_stable_rate(problem.start))
    target = f" to about {max_rate / 2:.2g}" if max_rate else ""
    hint = f"Reduce lr{target}, or use sd.SGD(), which estimates it from the data."
    if plan.batch.is_mean:
        return hint
    return (
        "The cost is a sum, so each step multiplies the batch gradient by "
        f"n/b = {plan.row_count}/{plan.batch_size}: divide a learning rate chosen for the mean "
        f"by n = {plan.row_count}. {hint}"
    )


def _format_max_stable_rate_hint(run: SolverRun, rule: LearningRateRule) -> str:
    if not rule.compute_max_stable_rate(1.0):
        return ""
    eigenvalue, is_quadratic = _estimate_max_eigenvalue_and_is_quadratic(run.problem, run.progress.best_x)
    max_rate = rule.compute_max_stable_rate(eigenvalue) if 0 < eigenvalue < math.inf else None
    if not (max_rate and rule.initial_learning_rate > _STABILITY_MARGIN * max_rate):
        return ""
    scope = "On this quadratic" if is_quadratic else "Near the best iterate"
    return f"{scope} the largest stable rate is {max_rate:.6g}: keep lr below it."


def _estimate_max_eigenvalue_and_is_quadratic(problem: Problem, x: np.ndarray) -> tuple[float, bool]:
    """Return the Hessian's largest eigenvalue at x, and whether the Hessian is the same far from x."""
    kernel, size = problem.kernel, problem.size
    is_dense = size <= _MAX_DENSE_HESSIAN_SIZE
    direction = np.random.default_rng(0).normal(size=size)

    def compute_hvp_at_distance(distance: float) -> np.ndarray:
        point = x + distance * direction * (1 + np.abs(x))
        return kernel.hessian(point) @ direction if is_dense else kernel.hvp(point, direction)

    with np.errstate(all="ignore"):
        product, *distant_products = map(
            compute_hvp_at_distance, (0, _DISTANT_POINT_RADIUS, -_DISTANT_POINT_RADIUS)
        )
    if not (np.isfinite(product).all() and product.any()):
        return math.nan, False
    if is_dense:
        eigenvalue = np.linalg.eigvalsh(kernel.hessian(x))[-1]
    else:
        hessian = LinearOperator((size, size), lambda vector: kernel.hvp(x, vector), dtype=float)
        (eigenvalue,) = eigsh(
            hessian, 1, which="LA", v0=direction, tol=_EIGENVALUE_TOLERANCE, return_eigenvectors=False
        )
    is_constant = np.allclose(distant_products, product, rtol=_CONSTANT_HESSIAN_TOLERANCE, atol=0)
    return float(eigenvalue), is_constant
