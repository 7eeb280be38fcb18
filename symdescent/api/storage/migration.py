"""Pickles of version 0.1.0, converted to records of format version 1.

Each class of symdescent or SymPy is unpickled as an inert `Stub`, so no constructor runs and no module of
that version needs to exist. The class and attribute names in the strings below are those of that version.
"""

import pickle
from collections.abc import Callable
from typing import IO, Any, ClassVar, Self

from symdescent.api.storage import expressions, records
from symdescent.api.storage.archive import find_registered_function, require_registered_function
from symdescent.api.storage.arguments import encode_start_bounds_and_fixed
from symdescent.api.storage.records import Record
from symdescent.errors import Error

# fmt: off
_OPERATORS = {
    "SumOf": "sum", "MeanOf": "mean", "NormOf": "norm", "AlongAxis": "axis_reduction",
    "Entrywise": "elementwise", "MatrixProduct": "array_matmul", "Transposed": "array_transpose",
    "Element": "array_element", "Piecewise": "piecewise", "_NestedPair": "branch", "Pow": "power",
    "Softplus": "softplus", "Sigmoid": "sigmoid", "Log1p": "log1p", "Expm1": "expm1", "Log1mExp": "log1mexp",
    "LogCosh": "logcosh", "LogAddExp": "logaddexp", "Hypot": "hypot", "XLogX": "xlogx", "XLogY": "xlogy",
    "LogNormalCdf": "log_ndtr", "InverseMills": "inverse_mills", "MillsGap": "inverse_mills_plus_argument",
}
_METHODS = {
    "GD": "gd", "SGD": "sgd", "Momentum": "momentum", "Nesterov": "nesterov", "Adagrad": "adagrad",
    "RMSProp": "rmsprop", "Adadelta": "adadelta", "Adam": "adam", "AdaMax": "adamax", "Nadam": "nadam",
    "AMSGrad": "amsgrad", "LM": "lm", "Direct": "direct", "Newton": "newton", "LBFGS": "lbfgs",
    "Staged": "lbfgs_newton", "Proximal": "proximal", "NewtonRaphson": "newton_raphson",
}
# fmt: on
_RATIONALS = {"Zero": (0, 1), "One": (1, 1), "NegativeOne": (-1, 1), "Half": (1, 2)}
_OPTIONS = "max_iter", "tol", "stop", "batch_size", "epochs", "replace"


class Stub:
    """What a pickle holds of one object: the arguments of its constructor, and its attributes."""

    package: ClassVar[str]
    class_name: ClassVar[str]
    resolve_class: ClassVar[Callable[[], type]]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    state: Any

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Self:
        stub = super().__new__(cls)
        stub.arguments, stub.keywords, stub.state = arguments, keywords, {}
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _create_stub_class(package: str, name: str, resolve_class: Callable[[], type]) -> type[Stub]:
    attributes = {"package": package, "class_name": name, "resolve_class": staticmethod(resolve_class)}
    return type(name, (Stub,), attributes)


def _create_user_function_stub_class(name: str, *_: Any) -> type[Stub]:
    return _create_stub_class("", name, lambda: require_registered_function(name))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, find_class = module.partition(".")[0], super().find_class
        if module == "symdescent":  # a current pickle, which holds a record
            return find_class(module, name)
        if (package, name) == ("sympy", "_rebuild_undef"):
            return _create_user_function_stub_class
        if package in ("symdescent", "sympy"):
            return _create_stub_class(package, name, lambda: find_class(module, name))
        if package not in ("builtins", "numpy") and find_registered_function(name):
            return _create_user_function_stub_class(name)
        try:
            return find_class(module, name)
        except ImportError, AttributeError:
            raise Error(
                f"The pickle refers to {module}.{name}, which cannot be imported. Install or define it, "
                "or if it is a function in the cost, pass it to sd.register_function."
            ) from None


def load_and_migrate_pickle(file: IO[bytes]) -> Any:
    """A result or a cost, or a list, tuple or dict that holds some."""
    return _replace_stubs_with_objects(_Unpickler(file).load())


def _replace_stubs_with_objects(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_replace_stubs_with_objects, value))
    if type(value) is dict:
        return {
            _replace_stubs_with_objects(key): _replace_stubs_with_objects(item) for key, item in value.items()
        }
    if not isinstance(value, Stub):
        return value
    if value.package != "symdescent" or value.class_name in _OPERATORS:
        return expressions.decode_expression(_convert_expression_to_record(value))
    return records.decode_versioned_record(
        {"format": "symdescent", "version": 1, "content": _convert_stub_to_record(value)}
    )


def _convert_stub_to_record(stub: Stub) -> Record:
    state = stub.state
    match stub.class_name:
        case "Cost":
            return {"type": "cost"} | _convert_cost_to_record(stub)
        case "Result":
            return {"type": "minimize"} | _convert_result_to_record(state)
        case "Root":
            equations = list(map(_convert_expression_to_record, state["equations"]))
            fields = {"type": "root", "equations": equations, "residuals": state["residuals"]}
            return fields | _convert_result_to_record(state)
        case "Estimate":
            return {"type": "mle"} | _convert_estimate_to_record(state)
        case "Fit":
            return {"type": "fit"} | _convert_fit_to_record(state)
        case "Groups":
            return {"type": "groups"} | _convert_groups_to_record(state)
        case "Path":
            results = list(map(_convert_stub_to_record, state["results"]))
            return {"type": "path", "over": state["over"], "results": results}
        case "Comparison":
            labelled = {label: _convert_stub_to_record(result) for label, result in state["results"].items()}
            return {"type": "comparison", "results": labelled}
    raise Error(
        f"The pickle holds an object of the class {stub.class_name}. "
        "Only results and costs are migrated: create it again."
    )


def _convert_expression_to_record(value: Any) -> Any:
    return expressions.flatten_tree(value, _decompose_stub_node) if isinstance(value, Stub) else value


def _decompose_stub_node(stub: Stub | int) -> expressions.NodeParts[Any]:
    if isinstance(stub, int):
        return "rational", [hex(stub), "0x1"], ()
    arguments = stub.arguments
    if stub.package == "symdescent":
        return _OPERATORS[stub.class_name], [], arguments
    match stub.class_name if stub.package == "sympy" else None:
        case "Symbol":
            return "symbol", [arguments[0], stub.keywords], ()
        case "Dummy":
            return "dummy", [arguments[0], stub.keywords, arguments[1]], ()
        case "Str":
            return "string", [arguments[0]], ()
        case "Integer" | "Rational" | "Zero" | "One" | "NegativeOne" | "Half":
            numerator, denominator, *_ = _RATIONALS.get(stub.class_name, (*arguments, 1))
            return "rational", [hex(numerator), hex(denominator)], ()
        case "Float":
            is_negative, digits, exponent, _ = arguments[0]
            mantissa = int(digits, 16)
            attributes = [hex(-mantissa if is_negative else mantissa), exponent, stub.keywords["precision"]]
            return "float", attributes, ()
        case "IndexedBase":
            return "indexed_base", [{}], arguments
    return expressions.get_operator_name_or_class(type(stub).resolve_class()), [], arguments


def _convert_cost_to_record(stub: Stub) -> Record:
    expression, wrt, shapes = stub.arguments
    return {
        "expression": _convert_expression_to_record(expression),
        "wrt": None if wrt is None else list(wrt),
        "shapes": {name: list(map(_convert_expression_to_record, shape)) for name, shape in shapes.items()},
    }


def _convert_solver_options_to_record(stub: Stub) -> Record:
    return {name: stub.state[name] for name in _OPTIONS}


def _convert_method_to_record(method: Any) -> Record:
    state = method.state if isinstance(method, Stub) else vars(method)  # else a user's subclass of Rule
    if isinstance(method, Stub) and method.class_name in _METHODS:
        public = {name: state[name] for name in ("safeguard", "hessian_free", "memory") if name in state}
        return {
            "type": _METHODS[method.class_name],
            "options": _convert_method_options_to_record(state.get("_keywords", public)),
        }
    return {
        "type": "rule",
        "name": state["name"],
        "equations": list(map(_convert_expression_to_record, state["_stated"])),
        "state": state["_state"],
        "options": _convert_method_options_to_record(state["_options"]),
    }


def _convert_method_options_to_record(options: dict[str, Any]) -> Record:
    return {name: _convert_expression_to_record(value) for name, value in options.items()}


def _convert_result_to_record(state: dict[str, Any]) -> Record:
    problem = state["problem"].state
    _, data, sizes, parameter_shapes = problem["kernel"].arguments
    iteration, fun, gradient_norm, x, _ = state["history"].arguments
    return {
        "cost": _convert_cost_to_record(state["cost"]),
        "problem": {
            "parameter_shapes": parameter_shapes,
            "input_shapes": {name: value.shape for name, value in data.items()} | parameter_shapes,
            "data": data,
            "sizes": sizes,
            "fixed": problem["fixed"],
            "given_start": problem["given"],
            "start": problem.get("start", x[0]),
            "bounds": [problem["lower"], problem["upper"]] if problem["is_bounded"] else None,
            "seed": problem["seed"],
        },
        "options": _convert_solver_options_to_record(state["options"]),
        "method": _convert_method_to_record(state["method"]),
        "method_reason": state["reason"],
        "history": {"iteration": iteration, "fun": fun, "gradient_norm": gradient_norm, "x": x},
    } | {name: state[name] for name in ("x", "fun", "status", "success", "message", "nit")}


def _convert_estimate_to_record(state: dict[str, Any]) -> Record:
    factor, rank, unidentified, on_bound, null_space = state["spread"].arguments
    return _convert_result_to_record(state) | {
        "data": state["data"],
        "row_count": state["rows"],
        "covariance": {
            "factor": factor,
            "rank": rank,
            "unidentified": unidentified,
            "on_bound": on_bound,
            "null_space": null_space,
        },
    }


def _convert_fit_to_record(state: dict[str, Any]) -> Record:
    return _convert_estimate_to_record(state) | {
        "model": _convert_model_to_record(state["model"]),
        "rss": state["rss"],
        "absolute_sigma": state["has_known_errors"],
        "loss": _convert_expression_to_record(state["loss"]),
        "scale": state["scale"],
    }


def _convert_model_to_record(stub: Stub) -> Record:
    state = stub.state
    return {
        "left": _convert_expression_to_record(state["left"]),
        "right": _convert_expression_to_record(state["right"]),
        "columns": state["columns"],
        "parameters": state["parameters"],
        "sigma": state["sigma"],
        "text": state["typed"],
    }


def _convert_groups_to_record(state: dict[str, Any]) -> Record:
    return {
        "by": state["by"],
        "labels": state["groups"],
        "status": state["status"],
        "messages": state["messages"],
        "x": state["x"],
        "stderr": state["errors"],
        "fun": state["fun"],
        "nit": state["nit"],
        "row_spans": state["spans"],
        "data": state["data"],
        "request": _convert_request_to_record(state["request"].state),
        "parameter_shapes": state["shapes"],
        "fixed": state["fixed"],
        "results": [[index, _convert_stub_to_record(result)] for index, result in state["_results"].items()],
    }


def _convert_request_to_record(state: dict[str, Any]) -> Record:
    record = encode_start_bounds_and_fixed(
        *(_replace_stubs_with_objects(state[name]) for name in ("start", "bounds", "fixed"))
    )
    record |= {"seed": state["seed"], "options": _convert_solver_options_to_record(state["options"])}
    if "model" not in state:
        method = state["method"]
        if isinstance(method, type) and issubclass(method, Stub):  # a class, as in method=sd.Newton
            method = method()
        method = method if isinstance(method, str) else _convert_method_to_record(method)
        return record | {"type": "mle", "cost": _convert_cost_to_record(state["cost"]), "method": method}
    loss = state["loss"] and {
        "formula": _convert_expression_to_record(state["loss"].state["formula"]),
        "is_built_in": state["loss"].state["is_built_in"],
    }
    return record | {
        "type": "fit",
        "model": _convert_model_to_record(state["model"]),
        "absolute_sigma": state["has_known_errors"],
        "loss": loss,
        "scale": state["scale"],
    }
