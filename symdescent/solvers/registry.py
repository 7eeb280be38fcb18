"""The names that `method=` accepts."""

import contextlib
import functools
import pkgutil

from symdescent.errors import Error
from symdescent.solvers.core.method import Method

METHOD_PATHS = {
    "gd": "symdescent.solvers.first_order.methods:GD",
    "sgd": "symdescent.solvers.first_order.methods:SGD",
    "momentum": "symdescent.solvers.first_order.methods:Momentum",
    "nesterov": "symdescent.solvers.first_order.methods:Nesterov",
    "adagrad": "symdescent.solvers.first_order.methods:Adagrad",
    "rmsprop": "symdescent.solvers.first_order.methods:RMSProp",
    "adadelta": "symdescent.solvers.first_order.methods:Adadelta",
    "adam": "symdescent.solvers.first_order.methods:Adam",
    "adamw": "symdescent.solvers.first_order.methods:AdamW",
    "lion": "symdescent.solvers.first_order.methods:Lion",
    "adamax": "symdescent.solvers.first_order.methods:AdaMax",
    "nadam": "symdescent.solvers.first_order.methods:Nadam",
    "amsgrad": "symdescent.solvers.first_order.methods:AMSGrad",
    "lm": "symdescent.solvers.least_squares.levenberg_marquardt:LM",
    "direct": "symdescent.solvers.least_squares.levenberg_marquardt:DirectLeastSquares",
    "newton": "symdescent.solvers.smooth.newton:Newton",
    "lbfgs": "symdescent.solvers.smooth.lbfgs:LBFGS",
    "bfgs": "symdescent.solvers.smooth.bfgs:BFGS",
    "cg": "symdescent.solvers.smooth.nonlinear_cg:CG",
    "fista": "symdescent.solvers.nonsmooth.fista:FISTA",
    "proximal": "symdescent.solvers.nonsmooth.proximal:Proximal",
}


def convert_to_method(method: object) -> Method:
    """A `Method` from a name, a class or an instance."""
    if isinstance(method, str) and (name := method.lower().replace("-", "")) in METHOD_PATHS:
        method = _import_method_class(name)
    if isinstance(method, type) and issubclass(method, Method):
        with contextlib.suppress(TypeError):  # a class that needs arguments is rejected below
            method = method()
    if not isinstance(method, Method):
        raise Error(
            "method must be 'auto', an object such as sd.Newton(), "
            f"or one of {', '.join(sorted(METHOD_PATHS))}; not {method!r}."
        )
    return method


@functools.cache
def _import_method_class(name: str) -> type[Method]:
    return pkgutil.resolve_name(METHOD_PATHS[name])
