"""The numerical penalty Σ a|x| + (Σ b|x|)² + Σ over groups of √(Σ c x²), with the bounds."""

import numpy as np

from symdescent.analysis.penalties import PenalizedCost
from symdescent.solvers.core.bounds import is_bound_active
from symdescent.solvers.core.problem import Problem
from symdescent.solvers.nonsmooth.native import penalty_table as rows

_MOMENT_TOLERANCE = 1e-12  # relative round-off in the moments of the group number


class Penalty:
    """`table` has the rows of `penalty_table` and a column for each parameter."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table
        self.l1_weights = table[rows.L1_WEIGHT]
        self.squared_l1_weights = table[rows.SQUARED_L1_WEIGHT]
        self.group_weights = table[rows.GROUP_WEIGHT]
        self.group_ids = table[rows.GROUP_ID].astype(np.intp)
        self.lower, self.upper = table[rows.LOWER], table[rows.UPPER]
        self.has_squared_l1 = self.squared_l1_weights.any()
        self.has_groups = self.group_ids.any()

    @classmethod
    def from_problem(cls, problem: Problem, decomposition: PenalizedCost) -> Penalty | None:
        """Return None if the data give a negative weight, or overlapping groups."""
        table, ones = np.zeros((rows.ROW_COUNT, problem.size)), np.ones(problem.size)
        for row, form in (
            (rows.L1_WEIGHT, decomposition.l1),
            (rows.SQUARED_L1_WEIGHT, decomposition.squared_l1),
        ):
            if form:
                table[row] = problem.kernel.create_kernel_for_form(form).gradient(ones)
        if decomposition.group_l2:
            # A parameter is in a single group if and only if its weighted group number has zero variance.
            weights, first_moments, second_moments = (
                problem.kernel.create_kernel_for_form(
                    decomposition.group_l2, **{decomposition.group_exponent_name: float(order)}
                ).gradient(ones)
                for order in range(3)
            )
            group_ids = np.rint(_divide_or_zero(first_moments, weights))
            expected_moments = [weights * group_ids, weights * group_ids**2]
            if not np.allclose([first_moments, second_moments], expected_moments, _MOMENT_TOLERANCE, 0):
                return None
            table[rows.GROUP_WEIGHT], table[rows.GROUP_ID] = weights, group_ids
        if not 0 <= table.min() <= table.max() < np.inf:
            return None
        table[rows.LOWER], table[rows.UPPER] = problem.lower, problem.upper
        return cls(table)

    @property
    def l1_mask(self) -> np.ndarray:
        """The parameters whose absolute value appears in the penalty."""
        return (self.l1_weights > 0) | (self.squared_l1_weights > 0)

    def restrict_to_parameters(self, indices: np.ndarray) -> Penalty:
        """Restrict the penalty to `indices`, which must include the support."""
        return Penalty(self.table.take(indices, axis=1))

    def compute_value(self, x: np.ndarray) -> float:
        magnitudes = abs(x)
        value = (self.l1_weights * magnitudes).sum()
        if self.has_squared_l1:
            value += (self.squared_l1_weights * magnitudes).sum() ** 2
        if self.has_groups:
            value += self._compute_weighted_group_norms(x).sum()
        return float(value)

    def compute_value_change(self, x: np.ndarray, next_x: np.ndarray) -> float:
        """The value at `next_x` minus the value at x, without cancellation."""
        magnitude_changes = abs(next_x) - abs(x)
        change = (self.l1_weights * magnitude_changes).sum()
        if self.has_squared_l1:
            norm_sum = (self.squared_l1_weights * (abs(next_x) + abs(x))).sum()
            change += (self.squared_l1_weights * magnitude_changes).sum() * norm_sum
        if self.has_groups:
            norm_sums = self._compute_weighted_group_norms(x) + self._compute_weighted_group_norms(next_x)
            square_changes = self._sum_by_group(self.group_weights * (next_x - x) * (next_x + x))
            change += _divide_or_zero(square_changes, norm_sums).sum()
        return float(change)

    def has_closed_form_proximal_operator(self) -> bool:
        """Whether there is no squared L1 term, and each group has one weight and no bounds."""
        is_grouped = self.group_ids > 0
        weight_by_group = np.zeros(self.group_ids.max() + 1)
        weight_by_group[self.group_ids] = self.group_weights
        is_uniform = np.allclose(weight_by_group[self.group_ids], self.group_weights, _MOMENT_TOLERANCE, 0)
        is_bounded = np.isfinite([self.lower[is_grouped], self.upper[is_grouped]]).any()
        return is_uniform and not (is_bounded or self.has_squared_l1)

    def apply_proximal_operator(self, x: np.ndarray, rate: float) -> np.ndarray:
        """Soft-threshold each entry, then each group, and clip. It requires the closed form."""
        thresholds = rate * self.l1_weights
        x = x - x.clip(-thresholds, thresholds)
        if self.has_groups:
            shrinkage = _divide_or_zero(rate * self.group_weights, self.compute_group_norm_per_entry(x))
            x = np.where(shrinkage < 1, (1 - shrinkage) * x, 0.0)
        return x.clip(self.lower, self.upper)

    def compute_l1_thresholds(self, x: np.ndarray) -> np.ndarray:
        """The derivative of the penalty with respect to each |x_j|, excluding the group terms."""
        if not self.has_squared_l1:
            return self.l1_weights
        return self.l1_weights + 2 * (self.squared_l1_weights * abs(x)).sum() * self.squared_l1_weights

    def compute_group_norm_per_entry(self, x: np.ndarray) -> np.ndarray:
        """The norm of each parameter's group."""
        return self._compute_weighted_group_norms(x)[self.group_ids]

    def compute_min_norm_subgradient(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Of the whole cost, including the normal cone of the bounds. `gradient` is that of the loss."""
        if self.has_groups:
            norms = self.compute_group_norm_per_entry(x)
            gradient = gradient + _divide_or_zero(self.group_weights * x, norms)
        thresholds = self.compute_l1_thresholds(x)
        left_derivatives = gradient + np.where(x > 0, thresholds, -thresholds)
        right_derivatives = gradient + np.where(x < 0, -thresholds, thresholds)
        left_derivatives[x <= self.lower] = -np.inf
        right_derivatives[x >= self.upper] = np.inf
        subgradient = np.maximum(left_derivatives, np.minimum(right_derivatives, 0))
        if self.has_groups:
            shrinkage = 1 - 1 / np.maximum(self._compute_dual_group_norms(subgradient), 1)
            subgradient *= np.where((norms == 0) & (self.group_ids > 0), shrinkage, 1)
        return subgradient

    def compute_kkt_violation_ratios(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The loss's gradient relative to the threshold of each zero or zero group; inf on the support."""
        magnitudes = abs(gradient) * ~is_bound_active(x, gradient, self.lower, self.upper)
        thresholds = self.compute_l1_thresholds(x)
        ratios = np.divide(
            magnitudes, thresholds, out=np.full(len(x), np.inf), where=(thresholds > 0) & (x == 0)
        )
        if not self.has_groups:
            return ratios
        group_ratios = self._compute_dual_group_norms(np.maximum(magnitudes - thresholds, 0))
        group_ratios[self.compute_group_norm_per_entry(x) > 0] = np.inf
        return np.where(self.group_ids > 0, group_ratios, ratios)

    def add_penalty_hessian(self, hessian: np.ndarray, x: np.ndarray, free_indices: np.ndarray) -> None:
        """Add the penalty's Hessian on `free_indices`, where it is smooth."""
        if self.has_squared_l1:
            norm_gradient = (self.squared_l1_weights * np.sign(x))[free_indices]
            hessian += np.outer(2 * norm_gradient, norm_gradient)
        if self.has_groups:
            norms, group_ids = (
                self.compute_group_norm_per_entry(x)[free_indices],
                self.group_ids[free_indices],
            )
            norm_gradient = _divide_or_zero((self.group_weights * x)[free_indices], norms)
            is_same_group = group_ids[:, None] == group_ids
            hessian -= np.outer(_divide_or_zero(norm_gradient, norms), norm_gradient) * is_same_group
            hessian.flat[:: len(free_indices) + 1] += _divide_or_zero(self.group_weights[free_indices], norms)

    def _sum_by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.group_ids, values)

    def _compute_weighted_group_norms(self, x: np.ndarray) -> np.ndarray:
        return np.sqrt(self._sum_by_group(self.group_weights * x * x))

    def _compute_dual_group_norms(self, gradient: np.ndarray) -> np.ndarray:
        return np.sqrt(self._sum_by_group(_divide_or_zero(gradient**2, self.group_weights)))[self.group_ids]


def _divide_or_zero(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return np.divide(numerators, denominators, out=np.zeros(len(numerators)), where=denominators != 0)
