"""From the arguments of a public call to a `Problem`."""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np
import sympy as sp
lazy from numpy.typing import ArrayLike

from symdescent.api.arguments import (
    BoundsLike,
    ColumnsLike,
    DataSource,
    StartLike,
    ValuesLike,
    get_symbol_name,
)
from symdescent.api.cost import Cost
from symdescent.data import Data
from symdescent.data.values import convert_to_float_array
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm
from symdescent.runtime.allocation import MIN_CHECKED_VALUE_COUNT, check_allocation
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.problem import Problem, validate_integer

_SMALLEST_NORMAL = float(np.finfo(float).tiny)
_MIN_VECTOR_COUNT = 12  # every method stores the start, the bounds, iterates, gradients and a history


def build_problem(
    cost: Cost,
    start: StartLike | None = None,
    data: DataSource = None,
    columns: ColumnsLike | None = None,
    bounds: BoundsLike | None = None,
    fixed: ValuesLike | None = None,
    seed: int = 0,
) -> Problem:
    start = normalize_start_and_check_fixed(start, fixed)
    kernel = cost.compile(data, start, columns=columns, fixed=fixed)
    return build_problem_from_kernel(kernel, start, bounds, fixed, seed)


def normalize_start_and_check_fixed(start: StartLike | None, fixed: ValuesLike | None) -> StartLike | None:
    """Check the type of `fixed`, and convert a `start` with keys, such as a pandas Series, to a mapping."""
    if fixed is not None and not isinstance(fixed, Mapping):
        raise Error("fixed maps a parameter to its value, as in {'b': 2.0}.")
    if hasattr(start, "keys") and not isinstance(start, Mapping):
        return dict(start)  # type: ignore[arg-type]
    return start


def build_problem_from_kernel(
    kernel: Kernel, start: StartLike | None, bounds: BoundsLike | None, fixed: ValuesLike | None, seed: int
) -> Problem:
    """The problem of minimising `kernel`. `start` is a result of `normalize_start_and_check_fixed`."""
    if _MIN_VECTOR_COUNT * kernel.size >= MIN_CHECKED_VALUE_COUNT:
        _check_parameter_memory(kernel)
    fixed_values: dict[str, np.ndarray | float] = {}
    for name in Data(fixed).names if fixed else ():
        value = kernel.values.get(name, Data(fixed).get_array(name))
        fixed_values[name] = value.copy() if value.ndim else float(value)
    initial_values = flatten_start(kernel, start)
    box = build_bound_vectors(kernel, bounds, fixed_values)
    if box and (violations := np.flatnonzero((initial_values < box[0]) | (initial_values > box[1]))).size:
        index = violations[0]
        label = kernel.layout.format_label(int(index))
        raise Error(
            f"The start {label} = {initial_values[index]:g} is outside its bounds, "
            f"{box[0][index]:g} to {box[1][index]:g}. Start inside them, or leave the start out."
        )
    seed = seed if type(seed) is int and seed >= 0 else validate_integer("seed", seed, 0)
    problem = Problem(kernel, initial_values, box, seed, fixed_values)
    if start is not None and not isinstance(start, Mapping):
        problem.start = initial_values  # a flat start has no missing entries to fill
    return problem


def _check_parameter_memory(kernel: Kernel) -> None:
    name, shape = max(kernel.parameter_shapes.items(), key=lambda item: math.prod(item[1]))
    hint = "Reduce its sizes."
    for index_array_name in sorted(kernel.form.index_array_names):
        if (max_index := kernel.max_indices[index_array_name]) + 1 in shape:
            hint = (
                f"The subscript {index_array_name} reaches {max_index:,}. If it holds identifiers, "
                f"renumber them from 0 with np.unique({index_array_name}, return_inverse=True)[1]."
            )
    check_allocation(_MIN_VECTOR_COUNT * kernel.size, f"Solving for {name}, of shape {shape},", hint)


def flatten_start(kernel: Kernel, start: StartLike | None) -> np.ndarray:
    """A new flat vector, with NaN for the parameters that `start` omits."""
    if start is None:
        return np.full(kernel.size, np.nan)
    if not isinstance(start, Mapping):
        values = convert_to_float_array("start", start)
        if values.ndim and values.size != kernel.size:
            raise Error(
                f"start has {values.size} numbers, but the free parameters "
                f"({', '.join(kernel.parameter_shapes)}) have {kernel.size}."
            )
        return values.flatten() if values.ndim else np.full(kernel.size, values)
    flat, starts = np.full(kernel.size, np.nan), Data(start)
    for name, entries in kernel.layout.slices.items():
        if name in starts:
            flat[entries] = starts.get_array(name).ravel()
    return flat


def build_bound_vectors(
    kernel: Kernel, bounds: BoundsLike | None, fixed: Mapping[str, np.ndarray | float]
) -> tuple[np.ndarray, np.ndarray] | None:
    """The user's bounds, intersected with those of the symbols' sign assumptions. None if there are none."""
    if bounds is not None and not isinstance(bounds, Mapping):
        raise Error("bounds maps a parameter to its lower and upper bound, as in {'a': (0, None)}.")
    sign_bounds = _collect_assumption_bounds(kernel.form)
    if not bounds and not sign_bounds:
        return None
    slices = kernel.layout.slices
    lower = np.full(kernel.size, -np.inf)
    upper = np.full(kernel.size, np.inf)
    for key, pair in (bounds or {}).items():
        name = get_symbol_name(key)
        if name in fixed:
            low, high = _parse_bound_pair(name, pair, np.shape(fixed[name]))
            if np.any((np.ravel(fixed[name]) < low) | (np.ravel(fixed[name]) > high)):
                raise Error(f"{name} is fixed outside its bounds. Change the value or the bounds.")
        elif name in slices:
            lower[slices[name]], upper[slices[name]] = _parse_bound_pair(name, pair, kernel.shapes[name])
        else:
            raise Error(f"bounds gives {name}, which is not one of the parameters: {', '.join(slices)}.")
    for name, minimum, maximum in sign_bounds:
        lower[slices[name]] = np.maximum(lower[slices[name]], minimum)
        upper[slices[name]] = np.minimum(upper[slices[name]], maximum)
    if (infeasible := np.flatnonzero((lower > upper) | (lower == np.inf) | (upper == -np.inf))).size:
        index = infeasible[0]
        raise Error(
            f"No value of {kernel.layout.format_label(int(index))} lies between its bounds, "
            f"{lower[index]:g} and {upper[index]:g}. "
            "Give the lower one first, and check the symbol's sign assumption."
        )
    return (lower, upper) if np.isfinite(lower).any() or np.isfinite(upper).any() else None


def _parse_bound_pair(
    name: str, pair: Iterable[ArrayLike | None], shape: tuple[int, ...]
) -> list[np.ndarray]:
    try:
        limits = [
            np.asarray(default if limit is None else limit, dtype=float)
            for limit, default in zip(pair, (-np.inf, np.inf), strict=True)
        ]
        if not isinstance(pair, str) and not any(np.isnan(limit).any() for limit in limits):
            return [
                np.broadcast_to(limit.squeeze() if len(shape) < 2 else limit, shape).ravel()
                for limit in limits
            ]
    except TypeError, ValueError:
        pass
    array_option = f", an array of shape {shape}" if shape else ""
    raise Error(f"The bounds of {name} must be a pair (lower, upper), each a number{array_option} or None.")


@functools.lru_cache(maxsize=256)
def _collect_assumption_bounds(form: IndexForm) -> tuple[tuple[str, float, float], ...]:
    """The name, minimum and maximum of each parameter with a sign assumption. Rejects integer parameters."""
    symbols = {name: form.original_symbols.get(name) for name in form.layout.shapes}
    for name, symbol in symbols.items():
        if getattr(symbol, "_assumptions", {}).get("integer"):
            raise Error(
                f"The parameter {name} is declared integer=True, but parameters are solved for over the real "
                "numbers. Declare the symbol without that assumption, or give it a value in fixed."
            )
    return tuple(
        (name, *sign) for name, symbol in symbols.items() if (sign := _get_sign_assumption_bounds(symbol))
    )


def _get_sign_assumption_bounds(symbol: sp.Basic | None) -> tuple[float, float] | None:
    get_assumption = getattr(symbol, "_assumptions", {}).get  # asking `is_positive` would start a deduction
    if get_assumption("nonnegative"):
        return _SMALLEST_NORMAL if get_assumption("positive") else 0.0, math.inf
    if get_assumption("nonpositive"):
        return -math.inf, -_SMALLEST_NORMAL if get_assumption("negative") else 0.0
    return None
