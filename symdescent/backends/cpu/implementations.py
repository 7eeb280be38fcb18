"""The CPU implementations of primitives. A primitive that is not listed is computed by its decomposition."""

import sympy as sp

from symdescent.ir import special_functions as special
from symdescent.ir.decompositions import MIN_VANISHING_ORDER

# Source over `native.kernel_namespace`, with {0}, {1}, ... for the arguments.
IMPLEMENTATIONS: dict[sp.FunctionClass, str] = {
    # The base primitives, which every back end implements.
    sp.exp: "exp({0})",
    special.Expm1: "expm1({0})",
    sp.log: "log({0})",
    special.Log1p: "log1p({0})",
    sp.Abs: "abs({0})",
    sp.floor: "floor({0})",
    sp.Mod: "modulo({0}, {1})",
    sp.sin: "sin({0})",
    sp.cos: "cos({0})",
    sp.atan2: "atan2({0} + 0.0, {1})",  # the sum turns -0.0 into 0.0
    sp.erf: "erf({0})",
    sp.erfc: "erfc({0})",
    sp.gamma: "gamma_function({0})",
    special.LogAbsGamma: "log_abs_gamma({0})",
    sp.polygamma: "polygamma({0}, {1})",
    # Native functions that are faster or more accurate than the decomposition.
    sp.sign: "sign({0})",
    sp.Heaviside: "heaviside({0}, {1})",
    sp.Max: "maximum({0}, {1})",
    sp.Min: "minimum({0}, {1})",
    sp.tan: "tan({0})",
    sp.asin: "asin({0})",
    sp.acos: "acos({0})",
    sp.sinh: "sinh({0})",
    sp.cosh: "cosh({0})",
    sp.tanh: "tanh({0})",
    sp.sech: "sech({0})",
    sp.asinh: "asinh({0})",
    sp.acosh: "acosh({0})",
    sp.atanh: "atanh({0})",
    sp.loggamma: "log_gamma({0})",
    sp.binomial: "binomial({0}, {1})",
    special.Softplus: "softplus({0})",
    special.Sigmoid: "sigmoid({0})",
    special.Log1mExp: "log1mexp({0})",
    special.LogCosh: "logcosh({0})",
    special.LogAddExp: "logaddexp({0}, {1})",
    special.Hypot: "hypot({0}, {1})",
    special.XLogY: "xlogy({0}, {1})",
    special.LogNormalCdf: "log_ndtr({0})",
    special.InverseMills: "inverse_mills({0})",
    special.MillsGap: "mills_gap({0})",
    special.CrossEntropy: "cross_entropy({0}, {1})",
    special.SigmoidResidual: "sigmoid_residual({0}, {1})",
    special.DirectionCosine: "direction_cosine({0}, {1})",
    special.ZeroSafeProduct: "zero_safe_product({0}, {1})",
    special.GammaSign: "gamma_sign({0})",
    special.PowerSign: "power_sign({0}, {1})",
    special.FiniteMaxShift: "finite_maximum({0}, {1})",
    special.ApproximateLogAbs: "approximate_log_abs({0})",
    special.PowerOfTwoScale: "power_of_two_scale({0}, {1})",
    # One comparison each, where `Piecewise` needs two to propagate NaN.
    sp.KroneckerDelta: "where({0} == {1}, 1.0, 0.0)",
    special.IsZero: "where({0} == 0.0, 1.0, 0.0)",
    special.Select: "where({0} == 0.0, {2}, {1})",
    special.NanDerivativeMarker: f"where({{1}} < {MIN_VANISHING_ORDER}, nan, 0.0)",
    special.LogNearOne: "(log({1}) + where(abs({0}) < 0.5, (({0}) - (({1}) - 1.0)) / ({1}), 0.0))",
}
