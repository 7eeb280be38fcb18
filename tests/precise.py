"""Values and derivatives of a formula in text by mpmath and central differences, with no SymPy involved."""

import itertools

import mpmath as mp
import numpy as np


def restrict_to_reals(function):
    def evaluate_real(*arguments):
        if any(argument.imag for argument in arguments):
            return mp.nan
        value = mp.mpmathify(function(*arguments))
        return mp.nan if value.imag else value.real

    return evaluate_real


_NAMES = """
    exp log log1p expm1 log10 sqrt hypot floor ceil frac sign sin cos tan cot sec csc asin acos atan acot
    asec acsc atan2 sinh cosh tanh coth sech csch asinh acosh atanh acoth asech acsch erf erfc gamma
    loggamma digamma polygamma factorial beta binomial
"""
FUNCTIONS = {name: restrict_to_reals(getattr(mp, name)) for name in _NAMES.split()} | {
    "pi": mp.pi,
    "sigmoid": lambda z: 1 / (1 + mp.exp(-z)),
    "softplus": lambda z: mp.log1p(mp.exp(z)),
    "logaddexp": lambda *terms: mp.log(sum(map(mp.exp, terms))),
    "where": lambda condition, a, b: a if condition else b,
    "mod": lambda a, b: a % b,
}


def compile_formula(text, names):
    code = compile(text.replace("^", "**"), "<test>", "eval")
    return lambda *point: eval(code, FUNCTIONS, dict(zip(names, point, strict=True)))


def compute_derivatives(function, point, digits=800):
    """The value, gradient and Hessian. A step is 10**(-digits/20) of its coordinate."""
    with mp.workdps(digits):
        x = np.array([mp.mpf(float(entry)) for entry in point])
        steps = np.diag([(abs(entry) or 1) * mp.mpf(10) ** -(digits // 20) for entry in x])
        step_lengths = steps.diagonal()
        gradient = [(function(*(x + h)) - function(*(x - h))) / (2 * sum(h)) for h in steps]
        hessian = np.zeros((len(x), len(x)))
        for i, j in itertools.combinations_with_replacement(range(len(x)), 2):
            corners = (a * b * function(*(x + a * steps[i] + b * steps[j])) for a in (1, -1) for b in (1, -1))
            hessian[i, j] = hessian[j, i] = sum(corners) / (4 * step_lengths[i] * step_lengths[j])
        return float(function(*x)), np.array(gradient, dtype=float), hessian
