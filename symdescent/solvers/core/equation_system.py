"""A square system of equations F(x) = 0, as the root solver and the root check evaluate it."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from symdescent.autodiff import kernel_programs
from symdescent.ir.index_form import ExpressionBlock
from symdescent.solvers.core.problem import Problem


class SystemEvaluation(NamedTuple):
    x: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray
    residual_norm: float


class EquationSystem:
    def __init__(self, problem: Problem, blocks: tuple[ExpressionBlock, ...]) -> None:
        self.problem = problem
        self.blocks = blocks
        self.evaluator = problem.get_evaluator(kernel_programs.build_jacobian_program, blocks)
        self.equation_count = self.evaluator.output_size // (1 + problem.size)

    @cached_property
    def assumed_magnitude_near_zero(self) -> float:
        """The magnitude assumed for an entry of x that is near 0."""
        return min(1.0, float(abs(self.problem.start).max()) or 1.0)

    def evaluate(self, x: np.ndarray) -> SystemEvaluation:
        """Evaluate at the projection of x onto the bounds."""
        x = self.problem.clip_to_bounds(x)
        residuals, jacobian = self.evaluator.evaluate_residuals(x)
        return SystemEvaluation(x, residuals, jacobian, math.hypot(*residuals.tolist()))
