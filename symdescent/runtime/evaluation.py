"""Named views of the flat output of a kernel. `autodiff.kernel_programs` defines the output formats."""

from typing import NamedTuple

import numpy as np


class Evaluation:
    """The output of the value, gradient, Hessian or Gauss-Newton program. Arrays are views of `output`."""

    __slots__ = ("gradient", "output", "value")

    def __init__(self, output: np.ndarray, parameter_count: int) -> None:
        self.output = output
        self.value = float(output[0])
        self.gradient = output[1 : 1 + parameter_count]

    @property
    def has_hessian(self) -> bool:
        return self.output.size > 1 + self.gradient.size

    @property
    def hessian(self) -> np.ndarray:
        """Raises `ValueError` unless `has_hessian`."""
        size = self.gradient.size
        return self.output[1 + size :].reshape(size, size)


class ResidualEvaluation(NamedTuple):
    """The output of the Jacobian program, as views."""

    residuals: np.ndarray
    jacobian: np.ndarray  # (residual count, parameter count), in column-major order

    @classmethod
    def from_output(cls, output: np.ndarray, parameter_count: int) -> ResidualEvaluation:
        rows = output.reshape(1 + parameter_count, -1)
        return cls(rows[0], rows[1:].T)
