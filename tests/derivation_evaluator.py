"""Evaluates a derivation independently: intermediates by their definitions, and ∂ by central differences."""

import functools
import itertools
import math
import operator
import random

import numpy as np
import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.derivation.nodes import (
    IndexNotationMatrix,
    InnerProduct,
    KroneckerDeltaEntry,
    Nabla,
    Norm,
    PartialDerivative,
)

DIFFERENCE_STEP = 2e-4
FUNCTIONS = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "Abs": abs,
    "sign": np.sign,
    "Max": max,
    "Min": min,
    "Mod": operator.mod,
    "And": lambda *conditions: all(conditions),
    "Softplus": lambda z: math.log(1 + math.exp(z)),
    "Sigmoid": lambda z: 1 / (1 + math.exp(-z)),
    "UnitStep": lambda z: (np.sign(z) + 1) / 2,
    "KroneckerDeltaEntry": lambda row, column: float(row == column),
}
RELATIONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class DerivationEvaluator:
    """`values` has the data, the parameters and the sizes. `perturbations` are (entry, increment) pairs.

    An entry is a pair (name, subscripts). `bindings` map the name of an index to its value, and the name of
    a generic parameter entry to an entry.
    """

    def __init__(self, cost, values, steps=(), ranges=(), perturbations=()):
        self.cost = cost
        self.values = values
        self.perturbations = perturbations
        self.arrays = cost.lower_to_index_form().arrays
        self.limits_by_index = {index: limits for index, *limits in ranges}
        self.definitions = {
            _get_name(step.lhs): step for step in steps if step.is_definition and not step.lhs.is_Function
        }
        for step in steps:  # the last formula of the cost is in terms of the intermediates
            if step.lhs == steps[0].lhs:
                self.definitions[step.lhs.name] = step
        self.evaluate_entry = functools.cache(self._evaluate_entry_uncached)
        self.perturb_entry = functools.cache(
            lambda *perturbation: DerivationEvaluator(
                cost, values, steps, ranges, (*perturbations, perturbation)
            )
        )

    def evaluate_scalar(self, expr, bindings):
        if expr.is_Symbol and expr.name in bindings:
            return bindings[expr.name]
        if isinstance(expr, MatrixElement) and not expr.parent.is_symbol:
            subscripts = tuple(self.evaluate_scalars(expr.args[1:], bindings))
            return self.evaluate_matrix(expr.parent, bindings)[subscripts]
        if expr.is_Symbol or isinstance(expr, sp.Indexed | MatrixElement):
            return self.evaluate_entry(*self.resolve_entry(expr, bindings))
        if expr.is_Boolean and expr.is_Atom:
            return bool(expr)
        if expr.is_Atom:
            return int(expr) if expr.is_Integer else float(expr)
        if isinstance(expr, PartialDerivative):
            entries = [self.resolve_entry(variable, bindings) for variable in expr.args[1:]]
            return self.estimate_derivative(expr.args[0], entries, bindings)
        if isinstance(expr, sp.Sum | sp.Product):
            iterations = self.list_iterations(expr.limits[::-1], bindings)
            terms = [self.evaluate_scalar(expr.function, iteration) for iteration in iterations]
            return math.fsum(terms) if isinstance(expr, sp.Sum) else math.prod(terms)
        if isinstance(expr, sp.Piecewise):
            branch = next(branch for branch in expr.args if self.evaluate_scalar(branch.cond, bindings))
            return self.evaluate_scalar(branch.expr, bindings)
        if isinstance(expr, InnerProduct | Norm | sp.Trace):
            return self.evaluate_matrix(expr, bindings).item()
        name = expr.func.__name__
        function = (
            RELATIONS[expr.rel_op] if expr.is_Relational else FUNCTIONS.get(name) or getattr(math, name)
        )
        return function(*self.evaluate_scalars(expr.args, bindings))

    def evaluate_scalars(self, exprs, bindings):
        return [self.evaluate_scalar(expr, bindings) for expr in exprs]

    def evaluate_matrix(self, expr, bindings):
        """Matrix notation is evaluated as the manual describes: by substitution and `doit()`."""
        if isinstance(expr, IndexNotationMatrix):
            iterations = self.list_iterations([*expr.args[1], *expr.args[2]], bindings)
            entries = [self.evaluate_scalar(expr.args[0], iteration) for iteration in iterations]
            return np.reshape(entries, self.evaluate_scalars(expr.shape, bindings))
        if isinstance(expr, sp.MatrixBase):
            return np.reshape(self.evaluate_scalars(expr, bindings), expr.shape)
        if not (expr.is_Matrix or isinstance(expr, InnerProduct | Norm | sp.Trace)):
            return np.array([[self.evaluate_scalar(expr, bindings)]])
        replacements = {}
        traversal = sp.preorder_traversal(expr)
        for node in traversal:
            if isinstance(node, Nabla | sp.MatrixSymbol):
                shape = self.evaluate_scalars(node.shape, bindings)
                replacements[node] = sp.ImmutableMatrix(
                    np.reshape(self._evaluate_symbol(node, bindings), shape)
                )
                traversal.skip()
            elif node.is_Symbol or isinstance(node, PartialDerivative | KroneckerDeltaEntry):
                replacements[node] = sp.sympify(self.evaluate_scalar(node, bindings))
                traversal.skip()
        value = expr.xreplace(replacements).doit()
        return np.array(value.as_explicit() if value.is_Matrix else [[value]], dtype=float)

    def list_entries(self, *names):
        entries = []
        for name in names:
            if name in self.arrays:
                axes = self.arrays[name].axes
            else:
                axes = [self.limits_by_index[index] for index in self.definitions[name].lhs.args[1:]]
            spans = (self.evaluate_scalars(axis, {}) for axis in axes)
            ranges = (range(first, last + 1) for first, last in spans)
            entries += [(name, subscripts) for subscripts in itertools.product(*ranges)]
        return entries

    def resolve_entry(self, reference, bindings):
        if reference.is_Symbol:
            return bindings.get(reference.name, (reference.name, ()))
        name = _get_name(reference)
        rank = len(self.arrays[name].axes) if name in self.arrays else None
        return name, tuple(map(int, self.evaluate_scalars(reference.args[1:][:rank], bindings)))

    def list_iterations(self, loops, bindings):
        """Return `bindings` extended by each iteration of the nested (index, first, last) `loops`."""
        if not loops:
            return [bindings]
        (index, *span), *inner_loops = loops
        first, last = map(int, self.evaluate_scalars(span, bindings))
        return [
            iteration
            for value in range(first, last + 1)
            for iteration in self.list_iterations(inner_loops, {**bindings, index.name: value})
        ]

    def estimate_derivative(self, expr, entries, bindings):
        """Apply one central difference for each of `entries`."""
        if not entries:
            return self.evaluate_scalar(expr, bindings)
        entry, *remaining_entries = entries
        name = entry[0]

        def evaluate_perturbed(increment):
            if name in bindings and not isinstance(bindings[name], tuple):  # a function's generic argument
                return self.estimate_derivative(
                    expr, remaining_entries, {**bindings, name: bindings[name] + increment}
                )
            return self.perturb_entry(entry, increment).estimate_derivative(expr, remaining_entries, bindings)

        return (evaluate_perturbed(DIFFERENCE_STEP) - evaluate_perturbed(-DIFFERENCE_STEP)) / (
            2 * DIFFERENCE_STEP
        )

    def _evaluate_symbol(self, symbol, bindings):
        """Return the flattened entries of a MatrixSymbol or a Nabla."""
        if isinstance(symbol, sp.MatrixSymbol):
            return [self.evaluate_entry(*entry) for entry in self.list_entries(symbol.name)]
        cost, order, _, _, *variables = symbol.args
        axes = [self.list_entries(variable.name) for variable in variables]
        axes = axes or [self.list_entries(*self.cost.parameters)] * order
        return [self.estimate_derivative(cost, entries, bindings) for entries in itertools.product(*axes)]

    def _evaluate_entry_uncached(self, name, subscripts):
        perturbation = sum(
            increment for entry, increment in self.perturbations if entry == (name, subscripts)
        )
        if name in self.definitions:
            step = self.definitions[name]
            bindings = {index.name: value for index, value in zip(step.lhs.args[1:], subscripts, strict=True)}
            return perturbation + self.evaluate_scalar(step.rhs, bindings)
        axes = self.arrays[name].axes if subscripts else ()
        offsets = tuple(
            subscript - int(first) for subscript, (first, _) in zip(subscripts, axes, strict=True)
        )
        assert min(offsets, default=0) >= 0, f"{name}{list(subscripts)} is out of bounds"
        return perturbation + np.asarray(self.values[name])[offsets].item()


def _get_name(reference):
    return reference.name if reference.is_Symbol else reference.args[0].name


def assert_steps_hold(cost, values, derivation, sample_count=3):
    """Assert that both sides of every equation agree, at `sample_count` random values of its indices."""
    evaluator = DerivationEvaluator(cost, values, derivation.steps, derivation.ranges)
    limits_by_index = evaluator.limits_by_index
    rng = random.Random(0)
    defined_names = {
        *cost.names,
        *cost.lower_to_index_form().sizes,
        *evaluator.definitions,
        *(index.name for index in limits_by_index),
    }
    equations = [step for step in derivation.steps if step not in evaluator.definitions.values()]
    assert equations
    for step in equations:
        symbols = set() if step.lhs.is_Matrix else step.lhs.atoms(sp.Symbol)
        for _ in derivation.ranges:  # add the indices on which their limits depend, transitively
            for index in symbols & limits_by_index.keys():
                symbols |= sp.Tuple(*limits_by_index[index]).atoms(sp.Symbol)
        iterations = evaluator.list_iterations([loop for loop in derivation.ranges if loop[0] in symbols], {})
        generic_names = sorted({symbol.name for symbol in symbols} - defined_names)
        for bindings in rng.sample(iterations, min(sample_count, len(iterations))):
            if len(generic_names) == 1:  # the argument of a function
                bindings = {**bindings, generic_names[0]: 0.6}
                sides = [
                    _evaluate_univariate(evaluator, side, generic_names[0], bindings)
                    for side in (step.lhs, step.rhs)
                ]
            else:
                entries = evaluator.list_entries(*cost.parameters)
                bindings = {**bindings, **{name: rng.choice(entries) for name in generic_names}}
                sides = [evaluator.evaluate_matrix(side, bindings) for side in (step.lhs, step.rhs)]
            np.testing.assert_allclose(*sides, rtol=1e-4, atol=1e-4, err_msg=str(step))


def _evaluate_univariate(evaluator, expr, argument_name, bindings):
    if isinstance(expr, PartialDerivative):
        return evaluator.estimate_derivative(expr.args[0], [(argument_name, ())], bindings)
    return evaluator.evaluate_scalar(expr, bindings)


def evaluate_flat_gradient(cost, values, gradient=None, bindings=None):
    evaluator = DerivationEvaluator(cost, values)
    gradient = cost.gradient() if gradient is None else gradient
    blocks = gradient.values() if isinstance(gradient, dict) else [gradient]
    return np.concatenate([evaluator.evaluate_matrix(block, bindings or {}).ravel() for block in blocks])


def evaluate_flat_hessian(cost, values):
    evaluator = DerivationEvaluator(cost, values)
    names = cost.parameters
    return np.block(
        [[evaluator.evaluate_matrix(cost.hessian(row, column), {}) for column in names] for row in names]
    )
