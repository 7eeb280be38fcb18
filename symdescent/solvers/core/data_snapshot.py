"""Protects what a result computes on demand from later writes to the caller's arrays."""

from collections.abc import Mapping

import numpy as np
lazy from scipy import sparse

from symdescent.data.large import is_sparse
from symdescent.solvers.core.result import SolverResult

type InMemoryArray = np.ndarray | sparse.csr_array | sparse.csc_array

MAX_COPIED_SIZE = 2**15  # entries of an array; copying more would measurably slow a solve
_SAMPLE_SIZE = 2**13  # entries of a large matrix that are compared
_CHECKSUM_WIDTH = 1021  # partial sums of a large vector; with a single sum, a permutation would go undetected
_COST_TOLERANCE = 1e-10  # relative round-off error between two evaluations of one cost


class DataSnapshot:
    """Copies of the small arrays, and fingerprints of the large ones, which are not copied."""

    __slots__ = ("copies", "fingerprints")

    def __init__(self, values: Mapping[str, InMemoryArray]) -> None:
        self.copies: dict[str, InMemoryArray] = {}
        self.fingerprints: dict[str, tuple[InMemoryArray, bytes]] = {}
        for name, value in values.items():
            if isinstance(value, np.ndarray) or is_sparse(value):  # Dask arrays are immutable
                if value.size <= MAX_COPIED_SIZE:
                    self.copies[name] = value.copy()
                else:
                    self.fingerprints[name] = value, _compute_fingerprint(value)

    def find_modified_arrays(self, result: SolverResult) -> list[str]:
        """The large arrays that have changed, or if only the cost shows a change, those that may have."""
        modified = [
            name
            for name, (value, fingerprint) in self.fingerprints.items()
            if _compute_fingerprint(value) != fingerprint
        ]
        sampled = [name for name, (value, _) in self.fingerprints.items() if _is_fingerprint_sampled(value)]
        return sampled if sampled and not modified and _has_solution_cost_changed(result) else modified


def _has_solution_cost_changed(result: SolverResult) -> bool:
    """The cost at the solution depends on every row, and the solve has already computed it."""
    evaluate_cost = result.problem.kernel.value
    cost = evaluate_cost(result.x)
    excess = abs(cost - result.fun) - _COST_TOLERANCE * max(abs(result.fun), abs(result.history.fun[0]))
    if excess <= 0 or not np.isfinite(result.fun):
        return False
    # A cost near 0 is all round-off error, which a small perturbation of x bounds.
    perturbation = _COST_TOLERANCE * np.random.default_rng(0).standard_normal(result.x.size)
    return not excess <= abs(evaluate_cost(result.x * (1 + perturbation)) - cost)


def _is_fingerprint_sampled(value: InMemoryArray) -> bool:
    return is_sparse(value) or value.size != len(value)


def _compute_fingerprint(value: InMemoryArray) -> bytes:
    """A checksum of a whole vector. A matrix is sampled, since a pass over it would slow the solve."""
    if not isinstance(value, np.ndarray):
        return _sample_rows_as_bytes(value.data) + _sample_rows_as_bytes(value.indices)
    if _is_fingerprint_sampled(value):
        return _sample_rows_as_bytes(value)
    vector = value.reshape(-1)
    split = len(vector) - len(vector) % _CHECKSUM_WIDTH
    sums = np.einsum("ij->j", vector[:split].reshape(-1, _CHECKSUM_WIDTH))
    return sums.tobytes() + vector[split:].tobytes()


def _sample_rows_as_bytes(array: np.ndarray) -> bytes:
    """Evenly spaced whole rows, so that a change to any column is detected."""
    return array[:: -(-array.size // _SAMPLE_SIZE)].tobytes()
