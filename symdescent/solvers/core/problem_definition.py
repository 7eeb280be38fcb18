"""A problem as the user stated it, before an initial point is selected."""

import functools
from collections.abc import Collection, Hashable, Mapping

import numpy as np

from symdescent.autodiff import kernel_programs
from symdescent.backends.cpu.compiled_program import ProgramFactory
from symdescent.runtime.evaluator import Evaluator, get_data_address
from symdescent.runtime.kernel import Kernel

type ParameterValue = float | np.ndarray

_MAX_CHEAP_HESSIAN_FLOP_COUNT = 100_000  # far less time than compiling a gradient kernel takes
_MAX_FORMATTED_ENTRY_COUNT = 6


class ProblemDefinition:
    """A kernel, initial values and bounds, all over the flat vector of free parameters.

    `initial_values` is NaN where the user gave none. `lower` and `upper` are always arrays, infinite where
    there is no bound. All three are read-only. The evaluators are cached, so a problem is not thread-safe.
    """

    def __init__(
        self,
        kernel: Kernel,
        initial_values: np.ndarray | None = None,
        bounds: tuple[np.ndarray, np.ndarray] | None = None,
        seed: int = 0,
        fixed: Mapping[str, ParameterValue] | None = None,
    ) -> None:
        self.kernel = kernel
        self.size = kernel.size
        self.shapes = kernel.parameter_shapes
        self.initial_values = np.full(self.size, np.nan) if initial_values is None else initial_values
        self.is_bounded = bounds is not None
        self.lower, self.upper = bounds or _get_cached_infinite_bounds(self.size)
        self.seed = seed
        self.fixed = fixed or {}
        self._evaluators: dict[tuple[Hashable, ...], Evaluator] = {}

    @property
    def zero_filled_start(self) -> np.ndarray:
        """The initial values, with 0 or the nearest bound for each missing one. This evaluates nothing."""
        return np.where(
            np.isnan(self.initial_values), self.clip_to_bounds(np.zeros(self.size)), self.initial_values
        )

    @property
    def labels(self) -> list[str]:
        """A name for each entry of x, such as `w[2]`."""
        return self.kernel.layout.format_labels()

    @property
    def evaluators(self) -> Collection[Evaluator]:
        """The evaluators created so far."""
        return list(self._evaluators.values())

    @property
    def bound_addresses(self) -> tuple[int, int]:
        return get_data_address(self.lower), get_data_address(self.upper)

    def format_entry_label(self, index: int) -> str:
        return self.kernel.layout.format_label(index)

    def format_point(self, x: np.ndarray) -> str:
        """The first few entries of x, for a message."""
        entries = [
            f"{self.format_entry_label(j)} = {value:.6g}"
            for j, value in enumerate(x[:_MAX_FORMATTED_ENTRY_COUNT])
        ]
        if self.size > _MAX_FORMATTED_ENTRY_COUNT:
            entries.append("...")
        return ", ".join(entries)

    def get_evaluator(self, build_program: ProgramFactory, *arguments: Hashable) -> Evaluator:
        """`kernel.create_evaluator`, cached."""
        key = build_program, *arguments
        if key not in self._evaluators:
            self._evaluators[key] = self.kernel.create_evaluator(build_program, *arguments)
        return self._evaluators[key]

    def get_gradient_evaluator(self) -> Evaluator:
        """An evaluator whose output begins [J, ∇J]. Reusing a cheap Hessian kernel saves a compilation."""
        hessian = self._evaluators.get((kernel_programs.build_hessian_program,))
        if (
            hessian is not None
            and hessian.requirements.flop_count + hessian.output_size < _MAX_CHEAP_HESSIAN_FLOP_COUNT
        ):
            return hessian
        return self.get_evaluator(kernel_programs.build_gradient_program)

    def compute_value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        evaluation = self.get_gradient_evaluator().evaluate(x)
        return evaluation.value, evaluation.gradient

    def clip_to_bounds(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.lower, self.upper) if self.is_bounded else x

    def unpack_parameters(self, x: np.ndarray) -> dict[str, ParameterValue]:
        """The free and fixed parameters by name."""
        return {**self.kernel.unpack(x), **self.fixed}


@functools.lru_cache(maxsize=8)
def _get_cached_infinite_bounds(size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.full(size, -np.inf), np.full(size, np.inf)
