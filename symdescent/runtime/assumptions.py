"""Checks values against their symbols' assumptions, with which SymPy has already simplified the cost."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np
import sympy as sp

from symdescent.data.large import is_dask_collection, is_sparse
from symdescent.data.libraries import Container
from symdescent.errors import Error
from symdescent.frontend.symbol_table import Fact

_BLOCK_SIZE = 2**18  # values tested at a time, which bounds the temporaries


def _compute_prime_mask(values: np.ndarray) -> np.ndarray:
    integers = np.unique(values[(values > 1) & (values % 1 == 0)])
    return np.isin(values, [integer for integer in integers if sp.isprime(int(integer))])


# A fact precedes those that it implies. Rationality is absent, since a float may stand for any real number.
_PREDICATES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "prime": _compute_prime_mask,
    "composite": lambda values: (values > 1) & (values % 1 == 0) & ~_compute_prime_mask(values),
    "zero": lambda values: values == 0,
    "even": lambda values: values % 2 == 0,
    "odd": lambda values: values % 2 == 1,
    "integer": lambda values: values == np.floor(values),
    "positive": lambda values: values > 0,
    "negative": lambda values: values < 0,
    "nonnegative": lambda values: values >= 0,
    "nonpositive": lambda values: values <= 0,
    "noninteger": lambda values: values != np.floor(values),
    "nonzero": lambda values: values != 0,
    "real": lambda values: np.ones(values.shape, bool),
}


def check_assumptions(
    assumptions: Mapping[str, frozenset[Fact]], values: Mapping[str, Container]
) -> dict[str, Container]:
    """Raise `Error` for a value that contradicts a fact about its name.

    A Dask array is checked when its blocks are computed: the result maps its name to the array that does so.
    """
    lazy_values = {}
    for name, declared_facts in assumptions.items():
        if name not in values or not (facts := _select_nonredundant_testable_facts(declared_facts)):
            continue
        value = values[name]
        if is_dask_collection(value):
            check = functools.partial(_check_dask_block, name, facts, np.cumsum([0, *value.chunks[0]]))
            lazy_values[name] = value.map_blocks(check, meta=np.empty((0,) * value.ndim))
        elif is_sparse(value):
            _check_sparse(name, facts, value)
        elif np.ndim(value) == 0:
            _check_scalar(name, facts, float(value))
        else:
            _check_dense(name, facts, value, 0)
    return lazy_values


@functools.lru_cache(maxsize=256)
def _select_nonredundant_testable_facts(declared_facts: frozenset[Fact]) -> tuple[Fact, ...]:
    """The testable facts, without those that follow from earlier ones for a real number."""
    facts = {(key.removeprefix("extended_"), is_true) for key, is_true in declared_facts}
    if ("real", False) in facts:
        return (("real", False),)
    selected: list[Fact] = []
    implied: set[Fact] = {("real", True)}
    for fact in ((key, is_true) for is_true in (True, False) for key in _PREDICATES):
        if fact in facts and fact not in implied:
            selected.append(fact)
            implied.update(sp.Dummy(real=True, **dict([fact])).assumptions0.items())
    return tuple(selected)


def _check_entries(
    name: str, facts: tuple[Fact, ...], entries: np.ndarray, format_entry_location: Callable[[int], str]
) -> None:
    for key, is_true in facts:
        if (is_violated := _PREDICATES[key](entries) != is_true).any():
            index = int(is_violated.argmax())
            raise Error(
                f"The symbol {name} is declared {key}={is_true}, but its value is "
                f"{float(entries.flat[index])!r}{format_entry_location(index)}. "
                "SymPy simplifies the cost with that "
                "assumption, so correct the value or declare the symbol without it."
            )


@functools.lru_cache(maxsize=1024)
def _check_scalar(name: str, facts: tuple[Fact, ...], value: float) -> None:
    _check_entries(name, facts, np.array([value]), lambda _: "")


def _check_dense(name: str, facts: tuple[Fact, ...], array: np.ndarray, first_row: int) -> None:
    row_size = math.prod(array.shape[1:])
    row_count = max(_BLOCK_SIZE // row_size, 1)
    for start in range(0, len(array), row_count):
        format_entry_location = functools.partial(_format_row_location_suffix, first_row + start, row_size)
        _check_entries(name, facts, array[start : start + row_count], format_entry_location)


def _check_dask_block(
    name: str,
    facts: tuple[Fact, ...],
    first_rows: np.ndarray,
    block: np.ndarray,
    block_id: tuple[int, ...] = (),
) -> np.ndarray:
    _check_dense(name, facts, block, int(first_rows[block_id[0]]))
    return block


def _check_sparse(name: str, facts: tuple[Fact, ...], matrix: Container) -> None:
    def format_entry_location(index: int) -> str:
        return _format_row_location_suffix(int(np.searchsorted(matrix.indptr, index, side="right")) - 1, 1, 0)

    _check_entries(name, facts, matrix.data[: matrix.nnz], format_entry_location)
    if matrix.nnz < math.prod(matrix.shape):
        _check_entries(name, facts, np.zeros(1), lambda _: " wherever the sparse matrix stores no entry")


def _format_row_location_suffix(first_row: int, row_size: int, index: int) -> str:
    return f" in row {first_row + index // row_size} (counting from 0)"
