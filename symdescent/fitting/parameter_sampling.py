"""Random values for a model's parameters, scaled to the data according to their position in the formula.

A target magnitude propagates down the expression tree. The argument of a function should vary by about 1
over the rows. The terms of a sum should have similar magnitudes, or cancel on some row as in x - m. A
parameter takes the value that meets its target, so the samples follow any change of units.

The probabilities and ranges define a heuristic proposal distribution. They affect how soon the search finds
a minimum, and not its accuracy.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import sympy as sp

from symdescent.fitting.frequency_scan import FrequencyScan
from symdescent.fitting.search_formula import (
    PERIODIC_FUNCTIONS,
    SearchFormula,
    Values,
    evaluate_approximately,
    get_free_symbol_names,
)

ROWS_PER_SAMPLE = 32
_THRESHOLD_GAP = (0.01, 3)  # from the extreme row, relative to the range of the column
_SUBHARMONIC_RATIOS = (1, 1, 1, 1, 1 / 2, 1 / 3)  # sin(w*t)^2 and sin(3*w*t) have no power at w
_ARGUMENT_VARIATION = (0.2, 5)  # a typical function is linear below this range, and saturates above it

# What a target measures: the value on one row, the difference from another row, or the range over all rows.
type _TargetKind = Literal["value", "difference", "range"]


class _Target(NamedTuple):
    """What a subexpression should evaluate to. `magnitude` and `row` have one entry per sample."""

    magnitude: np.ndarray
    row: np.ndarray
    kind: _TargetKind = "value"


def sample_parameters(
    formula: SearchFormula,
    known_values: Mapping[str, Values],
    scans: Mapping[sp.Expr, FrequencyScan],
    row_count: int,
    count: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """`count` values of each scalar parameter that is not in `known_values`, for data of `row_count` rows.

    A known value is a scalar, or an array of shape (count, ROWS_PER_SAMPLE).
    """
    sampler = _ParameterSampler(known_values, scans, row_count, count, rng)
    with np.errstate(all="ignore"):
        sampler.assign_parameters_with_restricted_domain(formula)
        row = sampler.sample_row_indices()
        for expr, reference in formula.balances:
            magnitude = sampler.select_row_value_per_sample(sampler.evaluate_approximately(reference), row)
            sampler.assign_parameters(expr, _Target(magnitude, row))
    return {name: np.ravel(values) for name, values in sampler.values.items() if name not in known_values}


class _ParameterSampler:
    def __init__(
        self,
        known_values: Mapping[str, Values],
        scans: Mapping[sp.Expr, FrequencyScan],
        row_count: int,
        sample_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.values = dict(known_values)
        self.column_names = {name for name, value in known_values.items() if np.ndim(value)}
        self.scans = scans
        self.row_count, self.sample_count, self.rng = row_count, sample_count, rng

    def assign_parameters_with_restricted_domain(self, formula: SearchFormula) -> None:
        for names in formula.fraction_groups:
            fractions = self.rng.dirichlet(np.ones(len(names) + 1), self.sample_count)
            for index, name in enumerate(names):
                self.values.setdefault(name, fractions[:, [index]])
        for parameter, column, is_lower in formula.thresholds:
            if column in self.column_names:
                values = np.asarray(self.values[column])
                gap = np.ptp(values) * self.sample_log_uniform(*_THRESHOLD_GAP)[:, None]
                self.values.setdefault(parameter, values.min() - gap if is_lower else values.max() + gap)

    def assign_parameters(self, expr: sp.Expr, target: _Target) -> None:
        if self.are_all_symbols_assigned(expr):
            return
        if expr.is_Symbol:
            is_usable = np.isfinite(target.magnitude) & (target.magnitude != 0)
            fallback = self.sample_signed_log_uniform(0.1, 10)
            self.values[expr.name] = np.where(is_usable, target.magnitude, fallback)[:, None]
        elif expr.is_Add:
            self._assign_parameters_in_sum(expr.args, target)
        elif expr.is_Mul:
            self._assign_parameters_in_product(expr.args, target)
        elif expr.is_Pow:
            self._assign_parameters_in_power(expr.base, expr.exp, target)
        elif isinstance(expr, sp.Piecewise):
            for condition in sorted(expr.atoms(sp.core.relational.Relational), key=str):
                self._assign_function_argument_parameters(condition.lhs - condition.rhs)
            for branch in expr.args:
                self.assign_parameters(branch.expr, target)
        elif isinstance(expr, sp.Max | sp.Min):
            self._assign_parameters_in_sum((expr.args[0], *(-argument for argument in expr.args[1:])), target)
        elif isinstance(expr, sp.Abs):
            self.assign_parameters(expr.args[0], target)
        elif isinstance(expr, sp.log):
            self._assign_parameters_at_random_row(expr.args[0], self.sample_log_uniform(0.1, 10))
        elif isinstance(expr, PERIODIC_FUNCTIONS):
            self._assign_parameters_at_random_row(
                expr.args[0], self._sample_angle_range(expr.args[0]), "range"
            )
        elif expr.is_Function:
            for argument in expr.args:
                self._assign_function_argument_parameters(argument)

    def _sample_angle_range(self, argument: sp.Expr) -> np.ndarray:
        """From the frequency scan in half of the samples, and otherwise up to the mean Nyquist frequency."""
        max_angle = math.pi * self.row_count
        angle = self.choose_with_probability(
            0.5, self.rng.uniform(0, max_angle, self.sample_count), self.sample_log_uniform(1, max_angle)
        )
        if (scan := self.scans.get(argument)) is None:
            return angle
        frequency = self.rng.choice(scan.angular_frequencies, self.sample_count)
        frequency *= self.rng.choice(_SUBHARMONIC_RATIOS, self.sample_count)
        duration = np.ptp(self.evaluate_approximately(scan.variable), axis=1)
        return self.choose_with_probability(0.5, frequency * duration, angle)

    def _assign_parameters_at_random_row(
        self, expr: sp.Expr, magnitude: np.ndarray, kind: _TargetKind = "value"
    ) -> None:
        self.assign_parameters(expr, _Target(magnitude, self.sample_row_indices(), kind))

    def _assign_function_argument_parameters(self, argument: sp.Expr) -> None:
        self._assign_parameters_at_random_row(
            argument, self.sample_signed_log_uniform(*_ARGUMENT_VARIATION), "difference"
        )

    def _assign_parameters_in_sum(self, terms: tuple[sp.Expr, ...], target: _Target) -> None:
        def compute_sort_key(term: sp.Expr) -> tuple[bool, bool]:
            return not self.can_assign_without_target_magnitude(term), not self.has_data_column(term)

        for term in sorted(terms, key=compute_sort_key):
            if self.are_all_symbols_assigned(term):
                continue
            assigned_terms = list(filter(self.are_all_symbols_assigned, terms))
            if not assigned_terms:
                self.assign_parameters(term, target)
            elif target.kind == "range" and self.has_data_column(term):
                is_only_varying_term = not any(map(self.has_data_column, assigned_terms))
                factor = 1.0 if is_only_varying_term else self.sample_log_uniform(0.5, 2)
                self.assign_parameters(term, target._replace(magnitude=target.magnitude * factor))
            elif target.kind == "difference" and self.has_data_column(term):
                magnitude = target.magnitude * self.sample_log_uniform(0.5, 2)
                self.assign_parameters(term, target._replace(magnitude=magnitude))
            elif target.kind == "range":  # a phase
                phase = self.rng.uniform(-math.pi, math.pi, self.sample_count)
                self.assign_parameters(term, _Target(phase, target.row))
            else:
                self._scale_term_to_assigned_terms(term, assigned_terms, target)

    def _scale_term_to_assigned_terms(
        self, term: sp.Expr, assigned_terms: list[sp.Expr], target: _Target
    ) -> None:
        """Make `term` comparable to the sum of `assigned_terms`, or cancel that sum on or near one row."""
        partial_sum = sum(map(self.evaluate_approximately, assigned_terms))
        row = self.sample_row_indices()
        row_value = self.select_row_value_per_sample(partial_sum, row)
        magnitude = (
            row_value * self.sample_log_uniform(0.03, 30) * self.choose_with_probability(0.7, 1.0, -1.0)
        )
        if not self.has_data_column(term) and any(map(self.has_data_column, assigned_terms)):
            offset = self.sample_range_or_row_difference(
                partial_sum, row, "range"
            ) * self.sample_signed_log_uniform(0.03, 2)
            magnitude = self.choose_with_probability(
                0.6, self.choose_with_probability(0.7, 0.0, offset) - row_value, magnitude
            )
        self.assign_parameters(
            term, _Target(self.choose_with_probability(0.95, magnitude, target.magnitude), row)
        )

    def _assign_parameters_in_product(self, factors: tuple[sp.Expr, ...], target: _Target) -> None:
        counts = [factor for factor in factors if factor.is_Symbol and factor.name in self.column_names]
        for factor in factors:
            if counts and isinstance(factor, sp.log):  # in k*log(f), f is the mean of k or a probability
                row = self.sample_row_indices()
                mean = self.select_row_value_per_sample(self.evaluate_approximately(counts[0]), row)
                magnitude = self.choose_with_probability(0.6, mean, self.rng.random(self.sample_count))
                self.assign_parameters(factor.args[0], _Target(magnitude, row))
        for factor in filter(self.can_assign_without_target_magnitude, factors):
            self._assign_parameters_at_random_row(factor, self.sample_log_uniform(0.3, 3))
        free_factors = [factor for factor in factors if not self.are_all_symbols_assigned(factor)]
        if not free_factors:
            return
        *leading_factors, last_factor = sorted(free_factors, key=self.has_data_column)
        for factor in leading_factors:
            self.assign_parameters(
                factor, _Target(self.sample_scale_from_column_magnitudes(target.row), target.row)
            )
        other_factors = [factor for factor in factors if factor is not last_factor]
        cofactor = math.prod(map(self.evaluate_approximately, other_factors))
        if target.kind != "value" and any(map(self.has_data_column, other_factors)):
            magnitude = target.magnitude / self.sample_range_or_row_difference(
                cofactor, target.row, target.kind
            )
            # Formulas are usually written so that most parameters are positive.
            magnitude = self.choose_with_probability(0.5, abs(magnitude), magnitude)
            self.assign_parameters(last_factor, _Target(magnitude, target.row))
        else:
            magnitude = target.magnitude / self.select_row_value_per_sample(cofactor, target.row)
            self.assign_parameters(last_factor, target._replace(magnitude=magnitude))

    def _assign_parameters_in_power(self, base: sp.Expr, exponent: sp.Expr, target: _Target) -> None:
        if base.is_number or (self.has_data_column(exponent) and not self.has_data_column(base)):
            self._assign_function_argument_parameters(exponent)
            log_base = self.sample_signed_log_uniform(*_ARGUMENT_VARIATION)
            log_base /= self.sample_range_or_row_difference(
                self.evaluate_approximately(exponent), target.row, "difference"
            )
            self.assign_parameters(base, _Target(np.exp(log_base), target.row))
            return
        self.assign_parameters(exponent, _Target(self.sample_signed_log_uniform(0.3, 4), target.row))
        exponent_values = self.select_row_value_per_sample(self.evaluate_approximately(exponent), target.row)
        magnitude = abs(target.magnitude) ** (1 / exponent_values)
        if exponent.is_odd:
            magnitude *= np.sign(target.magnitude)
        self.assign_parameters(base, target._replace(magnitude=magnitude))

    def are_all_symbols_assigned(self, expr: sp.Basic) -> bool:
        return get_free_symbol_names(expr) <= self.values.keys()

    def has_data_column(self, expr: sp.Basic) -> bool:
        return not self.column_names.isdisjoint(get_free_symbol_names(expr))

    def can_assign_without_target_magnitude(self, expr: sp.Expr) -> bool:
        """Whether the scale of the parameters in `expr` is independent of its target."""
        if expr.is_Symbol or self.are_all_symbols_assigned(expr):
            return self.are_all_symbols_assigned(expr)
        if expr.is_Mul:
            return all(map(self.can_assign_without_target_magnitude, expr.args))
        if expr.is_Pow:
            return self.can_assign_without_target_magnitude(expr.base) or self.has_data_column(expr.exp)
        if expr.is_Add or isinstance(expr, sp.Abs | sp.Max | sp.Min):
            return any(map(self.can_assign_without_target_magnitude, expr.args))
        return not isinstance(expr, sp.Piecewise)

    def evaluate_approximately(self, expr: sp.Expr) -> Values:
        return evaluate_approximately(expr, self.values)

    def select_row_value_per_sample(self, values: Values, row: np.ndarray) -> np.ndarray:
        table = np.broadcast_to(values, (self.sample_count, ROWS_PER_SAMPLE))
        return table[np.arange(self.sample_count), row]

    def sample_range_or_row_difference(
        self, values: Values, row: np.ndarray, kind: _TargetKind
    ) -> np.ndarray:
        """The range of `values` over all rows, or their difference between `row` and a random neighbor."""
        table = np.broadcast_to(values, (self.sample_count, ROWS_PER_SAMPLE))
        magnitude = abs(self.select_row_value_per_sample(table, self.sample_row_indices()))
        if kind == "range":
            value_range = np.ptp(table, axis=1)
            return np.where(value_range > 0, value_range, magnitude)
        distances = np.sort(abs(table - self.select_row_value_per_sample(table, row)[:, None]), axis=1)
        rank = self.choose_with_probability(
            0.5, self.sample_row_indices(), self.sample_log_uniform(1, ROWS_PER_SAMPLE).astype(int)
        )
        distance = self.select_row_value_per_sample(distances, rank)
        return self.choose_with_probability(0.65, np.where(distance > 0, distance, magnitude), magnitude)

    def sample_scale_from_column_magnitudes(self, row: np.ndarray) -> np.ndarray:
        """For a factor with no target, such as K in K/P: about 1, a column's magnitude, or its reciprocal."""
        magnitudes = [
            abs(self.select_row_value_per_sample(self.values[name], row))
            for name in sorted(self.column_names)
        ]
        units = np.array([np.ones(self.sample_count), *magnitudes, *(1 / unit for unit in magnitudes)])
        choices = self.rng.integers(len(units), size=self.sample_count)
        return units[choices, np.arange(self.sample_count)] * self.sample_log_uniform(0.3, 3)

    def sample_row_indices(self) -> np.ndarray:
        return self.rng.integers(ROWS_PER_SAMPLE, size=self.sample_count)

    def sample_log_uniform(self, low: float, high: float) -> np.ndarray:
        return low * (high / low) ** self.rng.random(self.sample_count)

    def sample_signed_log_uniform(self, low: float, high: float) -> np.ndarray:
        return self.sample_log_uniform(low, high) * self.choose_with_probability(0.5, 1.0, -1.0)

    def choose_with_probability(self, probability: float, first: Values, second: Values) -> np.ndarray:
        """For each sample, `first` with the given probability, and otherwise `second`."""
        return np.where(self.rng.random(self.sample_count) < probability, first, second)
