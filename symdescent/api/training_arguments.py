"""From the `resume_from`, `validation_data` and `max_stall_epochs` of `minimize` to a `Training`."""

import dataclasses

import numpy as np

from symdescent.api.arguments import BoundsLike, ColumnsLike, DataSource, StartLike, ValuesLike
from symdescent.api.cost import Cost
from symdescent.api.problem_builder import (
    build_problem_from_kernel,
    flatten_start,
    normalize_start_and_check_fixed,
)
from symdescent.api.result import Result
from symdescent.api.solver_arguments import MethodLike
from symdescent.data import Data
from symdescent.errors import Error
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.method import Method
from symdescent.solvers.core.problem import Problem, SolverOptions, validate_integer
from symdescent.solvers.core.status import Status
from symdescent.solvers.registry import convert_to_method
from symdescent.solvers.training import Training

_NEW_RUN_HINT = "To begin a new run from its parameters, pass start=result.x and omit resume_from."


def build_training(
    cost: Cost,
    problem: Problem,
    columns: ColumnsLike | None,
    previous: Result | None,
    validation_data: DataSource,
    max_stall_epochs: int | None,
) -> Training:
    if max_stall_epochs is not None:
        max_stall_epochs = validate_integer("max_stall_epochs", max_stall_epochs, 1)
    if validation_data is None:
        return Training(previous, None, max_stall_epochs)
    if problem.kernel.values.keys() <= problem.fixed.keys():
        raise Error("validation_data replaces the data of the cost, but this cost has none. Omit it.")
    kernel = _compile_on_other_data(cost, problem, "validation_data", validation_data, columns, problem.fixed)
    return Training(previous, kernel.value, max_stall_epochs)


def build_resumed_problem(
    previous: Result,
    cost: Cost,
    start: StartLike | None,
    data: DataSource,
    columns: ColumnsLike | None,
    bounds: BoundsLike | None,
    fixed: ValuesLike | None,
    seed: int,
) -> Problem:
    """The problem of `previous`, with its original start, and with the arguments that are given replaced."""
    if type(previous) is not Result:
        raise Error(
            f"resume_from must be a result of sd.minimize, not {type(previous).__name__}. "
            "sd.load_result reads a saved one."
        )
    if previous.status in (Status.DIVERGED, Status.LEFT_DOMAIN, Status.UNBOUNDED):
        raise Error(f"resume_from has the status {previous.status!r}, so it cannot continue. {_NEW_RUN_HINT}")
    if data is None:
        previous._require_unmodified_data()
    original, start = previous.problem, normalize_start_and_check_fixed(start, fixed)
    kernel = original.kernel
    if data is not None or fixed is not None or cost._source != previous.cost._source:
        fixed = original.fixed if fixed is None else fixed
        kernel = _compile_on_other_data(cost, original, "data", data, columns, fixed)
    if start is not None and not _is_original_start(start, original):
        raise Error("A resumed run continues from the last iterate of resume_from. Omit start.")
    problem = build_problem_from_kernel(kernel, None, bounds, fixed or original.fixed, seed or original.seed)
    if bounds is None and original.is_bounded:
        problem.lower, problem.upper, problem.is_bounded = original.lower, original.upper, True
    problem.initial_values, problem.start = original.initial_values, original.start
    return problem


def inherit_method_and_sampling(
    previous: Result, method: MethodLike, options: SolverOptions
) -> tuple[Method, SolverOptions]:
    """The method may have other hyperparameters. A name alone keeps the earlier ones."""
    resolved = previous.method if method == "auto" else convert_to_method(method)
    if type(resolved) is not type(previous.method):
        raise Error(
            f"resume_from holds the state of {previous.method.name}, which {resolved.name} cannot use. "
            + _NEW_RUN_HINT
        )
    options = dataclasses.replace(
        options,
        batch_size=options.batch_size or previous.options.batch_size,
        replace=options.replace or previous.options.replace,
    )
    return resolved if isinstance(method, Method) else previous.method, options


def _is_original_start(start: StartLike, problem: Problem) -> bool:
    try:
        return np.array_equal(flatten_start(problem.kernel, start), problem.initial_values, equal_nan=True)
    except ValueError:
        return False


def _compile_on_other_data(
    cost: Cost,
    problem: Problem,
    argument_name: str,
    source: DataSource,
    columns: ColumnsLike | None,
    fixed: ValuesLike,
) -> Kernel:
    """`cost` with the parameters of `problem`. Scalar data that `source` omits keep their values."""
    kernel, data = problem.kernel, Data(source, columns)
    omitted = {
        name: value
        for name, value in kernel.values.items()
        if name in cost.names and name not in data and name not in Data(fixed)
    }
    if array_names := [name for name, value in omitted.items() if value.ndim]:
        raise Error(
            f"{argument_name} has no {array_names[0]!r}. It must hold every array of the cost. "
            "Only scalars keep their values from the training data."
        )
    shapes = {name: dict(kernel.input_shapes).get(name) or shape for name, shape in problem.shapes.items()}
    start = {name: np.zeros(shape) for name, shape in shapes.items()}
    wrt = list(dict.fromkeys([*shapes, *Data(fixed).names]))
    try:
        other = Cost(cost, wrt).compile([data, omitted], start, fixed=fixed or None)
    except Error as error:
        raise Error(f"In {argument_name}: {error}") from None
    if other.parameter_shapes != problem.shapes:
        raise Error(
            f"With this {argument_name} the parameters have the shapes {other.parameter_shapes}, "
            f"not {problem.shapes}. Check its columns."
        )
    return other
