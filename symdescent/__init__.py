"""Write the cost as mathematics. Get its derivation, a compiled kernel and its minimum."""

# Each name is imported on first use, so `import symdescent` loads no other module.
lazy from symdescent.api.comparison import Comparison, compare
lazy from symdescent.api.cost import Cost
lazy from symdescent.api.expansions import jacobian, taylor
lazy from symdescent.api.methods import (
    GD,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdaMax,
    AdamW,
    AMSGrad,
    Lion,
    Momentum,
    Nadam,
    Nesterov,
    RMSProp,
    Rule,
)
lazy from symdescent.api.minimization import minimize
lazy from symdescent.api.registration import register_function
lazy from symdescent.api.result import Result
lazy from symdescent.api.root_finding import root
lazy from symdescent.api.solution_path import Path, path
lazy from symdescent.api.storage.files import load_result, save_result
lazy from symdescent.api.storage.records import decode_versioned_record as _decode_document
lazy from symdescent.errors import Error
lazy from symdescent.fitting.curve_fit import fit
lazy from symdescent.fitting.likelihood import mle
lazy from symdescent.frontend.notation import entrywise, mean, norm, sum
lazy from symdescent.frontend.standard_costs import lasso, logistic, ridge, rss
lazy from symdescent.plotting.taylor_plots import plot_taylor
lazy from symdescent.solvers.least_squares.levenberg_marquardt import LM
lazy from symdescent.solvers.nonsmooth.fista import FISTA
lazy from symdescent.solvers.nonsmooth.proximal import Proximal
lazy from symdescent.solvers.smooth.bfgs import BFGS
lazy from symdescent.solvers.smooth.lbfgs import LBFGS
lazy from symdescent.solvers.smooth.newton import Newton
lazy from symdescent.solvers.smooth.nonlinear_cg import CG

__version__ = "0.1.0"
__all__ = [
    "AMSGrad", "AdaMax", "Adadelta", "Adagrad", "Adam", "AdamW", "BFGS", "CG", "Comparison", "Cost", "Error",
    "FISTA", "GD", "LBFGS", "LM", "Lion", "Momentum", "Nadam", "Nesterov", "Newton", "Path", "Proximal",
    "RMSProp", "Result", "Rule", "SGD", "compare", "entrywise", "fit", "jacobian", "lasso", "load_result",
    "logistic", "mean", "minimize", "mle", "norm", "path", "plot_taylor", "register_function", "ridge",
    "root", "rss", "save_result", "sum", "taylor",
]  # fmt: skip


def _restore_document(document: dict[str, object]) -> object:
    """Users' pickles refer to this function by name, so it must never be moved or renamed."""
    return _decode_document(document)


def __dir__() -> list[str]:
    return __all__
