"""Seeded random costs with nested sums, built side by side in SymPy and in plain Python."""

import random

import numpy as np
import sympy as sp
from reference import split_vector

import symdescent as sd

n, d = sp.symbols("n d", integer=True, positive=True)
SIZES = {n: 5, d: 3}
ARRAYS = {"X": (n, d), "y": (n,), "w": (d,), "W": (d, d), "u": (n,), "a": ()}
PARAMETERS = ("w", "W", "u", "a")
UNARY_FUNCTIONS = [
    (sp.sin, np.sin),
    (sp.tanh, np.tanh),
    (lambda t: t**2, lambda t: t**2),
    (lambda t: sp.exp(t / 4), lambda t: np.exp(t / 4)),
    (lambda t: sp.sqrt(1 + t**2), lambda t: np.sqrt(1 + t**2)),
    (lambda t: sp.log(1 + sp.exp(t)), lambda t: np.log(1 + np.exp(t))),
    (lambda t: 1 / (2 + t**2), lambda t: 1 / (2 + t**2)),
]


def generate_random_cost(seed):
    """A cost, values for its data and parameters, the flat parameters, and a NumPy function of those."""
    rng = random.Random(seed)
    while True:
        expr, evaluate = _generate_sum(rng, 4, {})
        names = {symbol.name for symbol in expr.free_symbols if not symbol.is_Indexed}
        if wrt := [name for name in PARAMETERS if name in names]:
            break
    value_rng = np.random.default_rng(seed)
    values = {
        name: value_rng.uniform(-1, 1, [SIZES[size] for size in shape]) for name, shape in ARRAYS.items()
    }
    values |= {size.name: length for size, length in SIZES.items()}

    def compute_cost(x):
        return evaluate(values | split_vector(x, {name: values[name].shape for name in wrt}))

    return (
        sd.Cost(expr, wrt=wrt),
        values,
        np.concatenate([values[name].ravel() for name in wrt]),
        compute_cost,
    )


def _generate_expression(rng, depth, scope):
    choice = rng.random()
    if depth == 0 or choice < 0.1:
        return _generate_reference(rng, scope)
    if choice < 0.35 and len(scope) < 3:
        return _generate_sum(rng, depth, scope)
    left, evaluate_left = _generate_expression(rng, depth - 1, scope)
    if choice < 0.6:
        symbolic, numeric = rng.choice(UNARY_FUNCTIONS)
        return symbolic(left), lambda values: numeric(evaluate_left(values))
    right, evaluate_right = _generate_expression(rng, depth - 1, scope)
    if choice < 0.8:
        return left * right, lambda values: evaluate_left(values) * evaluate_right(values)
    return left - right, lambda values: evaluate_left(values) - evaluate_right(values)


def _generate_sum(rng, depth, scope):
    size = rng.choice([n, d]) if scope else rng.choice([n, n, d])
    index = sp.Symbol("ijk"[len(scope)], integer=True)
    outer_indices = [name for name in scope if scope[name] == size]
    last = (
        rng.choice(outer_indices) if outer_indices and rng.random() < 0.4 else size - 1
    )  # sometimes a triangular sum
    inner_scope = scope | {index: size}
    left, evaluate_left = _generate_expression(rng, depth - 1, inner_scope)
    right, evaluate_right = _generate_reference(rng, inner_scope, index)

    def evaluate(values):
        stop = values[last.name] + 1 if last.is_Symbol else SIZES[size]
        return sum(
            evaluate_left(point) * evaluate_right(point)
            for point in (values | {index.name: t} for t in range(stop))
        )

    return sp.Sum(left * right, (index, 0, last)), evaluate


def _generate_reference(rng, scope, required_index=None):
    options = []
    for name, shape in ARRAYS.items():
        if all(size in scope.values() for size in shape):
            for _ in range(4):
                indices = [rng.choice([index for index in scope if scope[index] == size]) for size in shape]
                if required_index is None or required_index in indices:
                    options.append((name, indices))
    name, indices = rng.choice(options) if options else ("a", [])
    symbol = sp.IndexedBase(name, shape=ARRAYS[name])[tuple(indices)] if indices else sp.Symbol(name)
    return symbol, lambda values: values[name][tuple(values[index.name] for index in indices)]
