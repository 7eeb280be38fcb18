"""Detects a point that lies, within tolerance, on a singularity at which the cost tends to −∞."""

import numpy as np

from symdescent.analysis.singular_sets import find_singular_factors
from symdescent.autodiff.kernel_programs import build_expression_values_program
from symdescent.solvers.optimality.local_model import LocalModel
from symdescent.solvers.optimality.rounding import evaluate_if_affordable

# Distances from the singularity, in units of the tolerance on x. Their costs differ equally for a logarithm,
# and increasingly towards a pole. For a root, whose limit is finite, the differences shrink.
_DISTANCE_FACTORS = 4.0, 64.0, 1024.0
_MIN_DIFFERENCE_RATIO = 0.9


def is_on_falling_singularity(model: LocalModel, gradient: np.ndarray) -> bool:
    """`gradient` is the one at x, including any infinite entries."""
    problem, x = model.problem, model.x
    blocks = tuple(dict.fromkeys(factor.block for factor in find_singular_factors(problem.kernel.form)))
    changes = np.nan_to_num(gradient * model.x_tolerance * model.free_mask)
    if not (blocks and changes.any()):
        return False
    step = -changes / abs(changes).max() * model.x_tolerance
    here, behind = (
        evaluate_if_affordable(problem, build_expression_values_program, point, blocks)
        for point in (x, x - step)
    )
    if here is None or behind is None:
        return False
    distances = here.value / (behind.value - here.value)  # to each zero, in multiples of `step`
    distance = distances[distances > -1].min(initial=np.inf)
    if not distance < 1:
        return False
    if model.clip_and_evaluate(x + distance / 2 * step)[1] > model.fun:
        return False
    near, middle, far = (
        model.clip_and_evaluate(x + (distance - factor) * step)[1] for factor in _DISTANCE_FACTORS
    )
    is_increasing = model.fun < near < middle < far
    return bool(is_increasing and middle - near > _MIN_DIFFERENCE_RATIO * (far - middle))
