"""Methods as records: a stored name, and the arguments of the public constructor."""

from collections.abc import Mapping
from typing import Any

from symdescent.api.storage.expressions import decode_expression, encode_expression
from symdescent.api.storage.records import Record
from symdescent.errors import Error
from symdescent.solvers.core.method import Method
from symdescent.solvers.first_order import methods as first_order
from symdescent.solvers.first_order.rule import Rule
from symdescent.solvers.least_squares.levenberg_marquardt import LM, DirectLeastSquares
from symdescent.solvers.nonsmooth.fista import FISTA
from symdescent.solvers.nonsmooth.proximal import Proximal
from symdescent.solvers.root.newton_raphson import NewtonRaphson
from symdescent.solvers.smooth.bfgs import BFGS
from symdescent.solvers.smooth.hybrid import LBFGSNewtonHybrid
from symdescent.solvers.smooth.lbfgs import LBFGS
from symdescent.solvers.smooth.newton import Newton
from symdescent.solvers.smooth.nonlinear_cg import CG

_CLASSES: dict[str, type[Method]] = {
    "gd": first_order.GD,
    "sgd": first_order.SGD,
    "momentum": first_order.Momentum,
    "nesterov": first_order.Nesterov,
    "adagrad": first_order.Adagrad,
    "rmsprop": first_order.RMSProp,
    "adadelta": first_order.Adadelta,
    "adam": first_order.Adam,
    "adamw": first_order.AdamW,
    "lion": first_order.Lion,
    "adamax": first_order.AdaMax,
    "nadam": first_order.Nadam,
    "amsgrad": first_order.AMSGrad,
    "lm": LM,
    "direct": DirectLeastSquares,
    "newton": Newton,
    "lbfgs": LBFGS,
    "bfgs": BFGS,
    "cg": CG,
    "fista": FISTA,
    "lbfgs_newton": LBFGSNewtonHybrid,
    "proximal": Proximal,
    "newton_raphson": NewtonRaphson,
}
_NAMES = {method_class: name for name, method_class in _CLASSES.items()}


def encode_method(method: Method) -> Record:
    """A user's subclass is stored as the rule of its equations, or else as the method that it extends."""
    if isinstance(method, Rule) and type(method) not in _NAMES:
        return {
            "type": "rule",
            "name": method.name,
            "equations": list(map(encode_expression, method._source_equations)),
            "state": dict(method._state),
            "options": {name: encode_expression(value) for name, value in method._options.items()},
        }
    stored_name = next((_NAMES[base] for base in type(method).__mro__ if base in _NAMES), None)
    if stored_name is None:
        raise Error(f"The method {method.name} cannot be stored. Use a built-in method or an sd.Rule.")
    options = {name: encode_expression(value) for name, value in _get_constructor_options(method).items()}
    return {"type": stored_name, "options": options}


def decode_method(record: Record) -> Method:
    options = {name: decode_expression(value) for name, value in record["options"].items()}
    if record["type"] == "rule":
        equations = list(map(decode_expression, record["equations"]))
        return Rule(equations, record["state"], record["name"], **options)
    return _CLASSES[record["type"]](**options)


def _get_constructor_options(method: Method) -> Mapping[str, Any]:
    match method:
        case first_order.BuiltInRule():
            return method._keywords
        case Newton():
            return {"safeguard": method.safeguard, "hessian_free": method.hessian_free}
        case NewtonRaphson():
            return {"safeguard": method.safeguard}
        case FISTA():
            return {"lr": method.lr, "restart": method.restart}
        case LBFGS():
            return {"memory": method.memory}
    return {}
