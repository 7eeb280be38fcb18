"""A minimum is global if the cost is proved convex, and its data satisfy the conditions of the proof."""

import dataclasses
import functools

import numpy as np
import sympy as sp

from symdescent.analysis.convexity import DataCondition, prove_convexity
from symdescent.analysis.high_precision import evaluate_in_high_precision
from symdescent.ir.construction import build_piecewise
from symdescent.ir.index_form import (
    IndexForm,
    build_sum,
    find_referenced_names,
    find_references,
    get_reference_name,
)
from symdescent.ir.primitives import apply_unevaluated
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.constants import EPSILON
from symdescent.solvers.core.data_snapshot import DataSnapshot
from symdescent.solvers.core.result import SolverResult

_MAX_EIGENVALUE_MATRIX_SIZE = 2000  # rows: the eigenvalues of a larger matrix take longer than a solve


def is_proved_convex(kernel: Kernel) -> bool:
    """False means only that no proof was found. The proof is cached for each cost, whatever its data."""
    proof = prove_convexity(kernel.form)
    return proof is not None and all(
        _is_data_condition_satisfied(condition, kernel) for condition in proof.conditions
    )


def is_global_minimum(result: SolverResult, snapshot: DataSnapshot | None) -> bool:
    """Whether the cost is proved convex on the data as they were during the solve."""
    kernel = result.problem.kernel
    proof = prove_convexity(kernel.form)
    if proof is None or not is_proved_convex(kernel):
        return False
    condition_names = set().union(*(find_referenced_names(condition.expr) for condition in proof.conditions))
    if snapshot is None or condition_names.isdisjoint(snapshot.fingerprints):
        return True
    return not snapshot.find_modified_arrays(result)


def _is_data_condition_satisfied(condition: DataCondition, kernel: Kernel) -> bool:
    if condition.relation == "semidefinite":
        sign, entry = condition.expr.as_coeff_Mul()
        matrix = kernel.values[get_reference_name(entry)]
        if not isinstance(matrix, np.ndarray) or len(matrix) > _MAX_EIGENVALUE_MATRIX_SIZE:
            return False
        eigenvalues = np.linalg.eigvalsh(float(sign) * (matrix + matrix.T.astype(float)))
        return bool(eigenvalues[0] >= -len(matrix) * EPSILON * abs(eigenvalues).max())
    violation_count = _build_violation_count_form(kernel.form, condition)
    if any(reference.is_Indexed for reference in find_references(violation_count.expr)):
        return kernel.create_kernel_for_form(violation_count).value(np.zeros(kernel.size)) == 0
    values = kernel.values | kernel.sizes
    names = sorted(find_referenced_names(violation_count.expr))
    return _is_zero_in_high_precision(violation_count, tuple((name, float(values[name])) for name in names))


@functools.lru_cache(maxsize=256)
def _build_violation_count_form(form: IndexForm, condition: DataCondition) -> IndexForm:
    """Build a cost that counts the indices at which the condition fails."""
    inequality = apply_unevaluated(sp.Gt if condition.relation == ">" else sp.Ge, condition.expr, 0)
    indicator = build_piecewise((0, inequality), (1, True))
    return dataclasses.replace(form, expr=build_sum(indicator, *condition.loops))


@functools.lru_cache(maxsize=1024)
def _is_zero_in_high_precision(form: IndexForm, scalar_values: tuple[tuple[str, float], ...]) -> bool:
    return evaluate_in_high_precision(form, dict(scalar_values)) == 0
