"""Costs, and the results of `minimize`, `root`, `path` and `compare`, as records."""

from collections.abc import Callable
from typing import Any

import numpy as np

from symdescent.api.comparison import Comparison
from symdescent.api.cost import Cost
from symdescent.api.result import Result
from symdescent.api.root_finding import Root, build_root_problem
from symdescent.api.solution_path import Path
from symdescent.api.storage.expressions import decode_expression, encode_expression
from symdescent.api.storage.methods import decode_method, encode_method
from symdescent.api.storage.records import Codec, Record, decode_record, encode_record
from symdescent.ir.index_form import ExpressionBlock
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.method import Method
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.progress import History
from symdescent.solvers.core.status import Status
from symdescent.solvers.root.newton_raphson import NewtonRaphson

type Shapes = dict[str, tuple[int, ...]]
type Arrays = dict[str, Any]


def encode_cost(cost: Cost) -> Record:
    return {
        "expression": encode_expression(cost._source),
        "wrt": None if cost.wrt is None else list(cost.wrt),
        "shapes": {name: list(map(encode_expression, shape)) for name, shape in cost._shapes},
    }


def decode_cost(record: Record) -> Cost:
    shapes = {name: list(map(decode_expression, shape)) for name, shape in record["shapes"].items()}
    return Cost(decode_expression(record["expression"]), record["wrt"], shapes)


def encode_solver_options(options: SolverOptions) -> Record:
    return {
        "max_iter": options.max_iter,
        "tol": None if options.tol is None else float(options.tol),
        "stop": options.stop,
        "batch_size": options.batch_size,
        "epochs": options.epochs,
        "replace": bool(options.replace),
    }


def decode_solver_options(record: Record) -> SolverOptions:
    return SolverOptions(
        max_iter=record["max_iter"],
        tol=record["tol"],
        stop=record["stop"],
        batch_size=record["batch_size"],
        epochs=record["epochs"],
        replace=record["replace"],
    )


def encode_shapes(shapes: Shapes) -> Record:
    return {name: list(map(int, shape)) for name, shape in shapes.items()}


def decode_shapes(record: Record) -> Shapes:
    return {name: tuple(shape) for name, shape in record.items()}


def encode_result(result: Result) -> Record:
    result._require_unmodified_data()
    problem, history = result.problem, result.history
    return {
        "cost": encode_cost(result.cost),
        "problem": {
            "parameter_shapes": encode_shapes(problem.shapes),
            "input_shapes": encode_shapes(dict(problem.kernel.input_shapes)),
            "data": dict(problem.kernel.values),
            "sizes": _select_sizes_named_in_cost(result.cost, problem.kernel.sizes),
            "fixed": dict(problem.fixed),
            "given_start": problem.initial_values,
            "start": problem.start,
            "bounds": [problem.lower, problem.upper] if problem.is_bounded else None,
            "seed": problem.seed,
        },
        "options": encode_solver_options(result.options),
        "method": encode_method(result.method),
        "method_reason": result.reason,
        "x": result.x,
        "fun": float(result.fun),
        "status": str(result.status),
        "success": bool(result.success),
        "message": result.message,
        "nit": int(result.nit),
        "history": {
            "iteration": history.k,
            "fun": history.fun,
            "gradient_norm": history.gradient_norm,
            "x": history.x,
            "validation_fun": history.validation_fun,
        },
        "method_state": result.method_state and dict(result.method_state),
    }


def decode_result(record: Record) -> Result:
    return Result(**decode_result_fields(record))


def decode_result_fields(record: Record) -> dict[str, Any]:
    """The arguments of `Result`, to which a subclass adds its own."""
    cost = decode_cost(record["cost"])
    free_cost = Cost(cost, list(record["problem"]["parameter_shapes"]))
    problem = _decode_problem(record["problem"], cost, free_cost.compile)
    return _decode_common_result_fields(record, cost, problem, decode_method(record["method"]))


def encode_root_result(result: Root) -> Record:
    equations = list(map(encode_expression, result.equations))
    return encode_result(result) | {"equations": equations, "residuals": result.residuals}


def decode_root_result(record: Record) -> Root:
    cost, equations = decode_cost(record["cost"]), tuple(map(decode_expression, record["equations"]))
    unknowns, shapes = list(record["problem"]["parameter_shapes"]), dict(cost._shapes)
    blocks: tuple[ExpressionBlock, ...] = ()

    def build_kernel(data: Arrays, start: Arrays) -> Kernel:
        nonlocal blocks
        _, problem, blocks = build_root_problem(equations, start, data, wrt=unknowns, shapes=shapes)
        return problem.kernel

    problem = _decode_problem(record["problem"], cost, build_kernel)
    method = NewtonRaphson(blocks, record["method"]["options"]["safeguard"])
    fields = _decode_common_result_fields(record, cost, problem, method)
    return Root(**fields, equations=equations, residuals=record["residuals"])


def _decode_common_result_fields(
    record: Record, cost: Cost, problem: Problem, method: Method
) -> dict[str, Any]:
    history = record["history"]
    return {
        "x": _convert_to_float64_vector(record["x"], problem.size),
        "fun": float(record["fun"]),
        "status": Status(record["status"]),
        "success": record["success"],
        "message": record["message"],
        "nit": record["nit"],
        "history": History(
            history["iteration"],
            history["fun"],
            history["gradient_norm"],
            history["x"],
            problem.shapes,
            history.get("validation_fun"),
        ),
        "method_state": record.get("method_state"),
        "problem": problem,
        "options": decode_solver_options(record["options"]),
        "method": method,
        "reason": record["method_reason"],
        "cost": cost,
    }


def _decode_problem(record: Record, cost: Cost, build_kernel: Callable[[Arrays, Arrays], Kernel]) -> Problem:
    kernel = _rebuild_kernel(record, cost, build_kernel)
    bounds = None
    if record["bounds"] is not None:
        lower, upper = (_convert_to_float64_vector(bound, kernel.size) for bound in record["bounds"])
        bounds = lower, upper
    initial_values = _convert_to_float64_vector(record["given_start"], kernel.size)
    problem = Problem(kernel, initial_values, bounds, record["seed"], record["fixed"])
    problem.start = _convert_to_float64_vector(record["start"], kernel.size)
    return problem


def _rebuild_kernel(record: Record, cost: Cost, build_kernel: Callable[[Arrays, Arrays], Kernel]) -> Kernel:
    """Repeat the original call with its shapes, since axes of length 1 decide what broadcasts."""
    shapes, input_shapes = decode_shapes(record["parameter_shapes"]), decode_shapes(record["input_shapes"])
    data = {
        name: value if value.shape == input_shapes[name] else value.reshape(input_shapes[name])
        for name, value in record["data"].items()
    }
    start = {name: np.zeros(shape) for name, shape in input_shapes.items() if name in shapes}
    kernel = build_kernel(_select_sizes_named_in_cost(cost, record["sizes"]) | data, start)
    if kernel.parameter_shapes != shapes:
        raise ValueError(f"the cost gives the parameter shapes {kernel.parameter_shapes}, not {shapes}")
    return kernel


def _select_sizes_named_in_cost(cost: Cost, sizes: dict[str, int]) -> dict[str, int]:
    """Lowering names the other sizes, and infers them again."""
    return {name: size for name, size in sizes.items() if name in cost._symbol_table.size_names}


def _convert_to_float64_vector(values: np.ndarray, size: int) -> np.ndarray:
    """Native code reads these by address, so their type and length are enforced."""
    return np.ascontiguousarray(values, np.float64).reshape(size)


def _encode_solution_path(path: Path) -> Record:
    return {"over": dict(path.over), "results": list(map(encode_record, path))}


def _decode_solution_path(record: Record) -> Path:
    return Path(record["over"], list(map(decode_record, record["results"])))


def _encode_comparison(comparison: Comparison) -> Record:
    return {"results": {label: encode_record(result) for label, result in comparison.items()}}


def _decode_comparison(record: Record) -> Comparison:
    return Comparison({label: decode_record(result) for label, result in record["results"].items()})


CODECS = (
    Codec("cost", Cost, encode_cost, decode_cost),
    Codec("minimize", Result, encode_result, decode_result),
    Codec("root", Root, encode_root_result, decode_root_result),
    Codec("path", Path, _encode_solution_path, _decode_solution_path),
    Codec("comparison", Comparison, _encode_comparison, _decode_comparison),
)
