"""Converts one value to finite float64 or to labels, and reports the first invalid entry."""

import contextlib
import functools
import math
import reprlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NoReturn

import numpy as np

from symdescent import threads
from symdescent.data import containers, large
from symdescent.data.containers import Index, InvalidEntryError, find_first_true_index
from symdescent.data.libraries import Container, has_units
from symdescent.errors import Error
lazy from symdescent.data import dask_blocks

_FLOAT64 = np.dtype(np.float64)
_MAX_PYTHON_CHECK_SIZE = 16  # up to this size, a Python loop is faster than np.isfinite
_MIN_SUM_CHECK_SIZE = 2**12  # below this size, np.isfinite is faster than a sum
_MIN_PARALLEL_CHECK_SIZE = 2**20
_TEXT_TYPES = (str, bytes)
_COMPLEX_TYPES = (complex, np.complexfloating)
# `float` accepts some of these.
_NON_REAL_TYPES = (*_TEXT_TYPES, *_COMPLEX_TYPES, np.datetime64, np.timedelta64, np.void)
_ROW_TYPES = (*containers.SEQUENCE_TYPES, np.ndarray)
MISSING_VALUE_HINT = "Fill it in or remove the row: no row is dropped for you."
NO_HEADER_HINT = "Add a row of names, or select columns by index, as in columns={'x': 0, 'y': 1}."
_pending_checks: ContextVar[list[Callable[[], object]] | None] = ContextVar("pending_checks", default=None)


class DeferredValue:
    """A value that is loaded and validated only if the cost uses it."""

    header_hint: str | None = None  # for a column of a file without a header: how to name it
    alias: str | None = None  # for a column whose header cell has two readings: its second name
    index_error: str | None = None  # for a column that cannot safely be selected by index: the reason

    def __init__(self, load_value: Callable[[], Container]) -> None:
        self.load_value = load_value

    def load_floats(self, name: str) -> np.ndarray:
        return convert_to_float_array(name, self.load_value())

    def load_labels(self, name: str) -> np.ndarray:
        return convert_to_labels(name, self.load_value())


def defer_error(message: str) -> DeferredValue:
    """A value that raises `Error(message)` when it is used."""
    return DeferredValue(functools.partial(_raise_error, message))


def _raise_error(message: str) -> NoReturn:
    raise Error(message)


def convert_to_float_array(name: str, value: Container) -> np.ndarray:
    """`value` as a finite float64 array. An aligned native float64 array is not copied."""
    if type(value) is np.ndarray and value.dtype is _FLOAT64 and value.flags.aligned:
        array = value
    elif type(value) is float:
        array = np.array(value)
    elif isinstance(value, DeferredValue):
        return value.load_floats(name)
    else:
        try:
            if type(value) not in containers.SEQUENCE_TYPES:
                value = containers.unwrap_xarray_or_polars_container(value)
                if large.is_sparse(value):
                    return large.convert_to_csr(name, value, convert_to_float_array)
                if large.is_dask_collection(value):
                    return dask_blocks.convert_to_row_blocks(name, value, convert_to_float_array)
            array = _cast_to_float_array(value)
        except Error, MemoryError:
            raise
        except Exception as error:  # each library has its own exception types
            raise _translate_conversion_error(name, value, error) from None
    if not array.size:
        raise Error(f"{name!r} is empty: its shape is {array.shape}. Give it at least one value.")
    if array.size >= _MIN_SUM_CHECK_SIZE and (pending_checks := _pending_checks.get()) is not None:
        pending_checks.append(
            threads.start_in_background(functools.partial(_check_finite, name, value, array))
        )
    else:
        _check_finite(name, value, array)
    return array


def convert_to_labels(name: str, value: Container) -> np.ndarray:
    """`value` as a vector of any dtype, with no missing entry."""
    if isinstance(value, DeferredValue):
        return value.load_labels(name)
    try:
        # NumPy would convert [1, "1"] to two equal strings.
        is_mixed = isinstance(value, containers.SEQUENCE_TYPES) and len(set(map(type, value))) > 1
        labels = containers.convert_to_array(np.fromiter(value, object) if is_mixed else value)
    except Error, MemoryError:
        raise
    except Exception as error:
        raise _translate_conversion_error(name, value, error) from None
    if not labels.size or labels.shape[1:] not in ((), (1,)) or not labels.ndim:
        raise Error(f"{name!r} has shape {labels.shape}. To group by it, give it one label for each row.")
    labels = labels.reshape(-1)
    if labels.dtype.kind == "T":  # comparisons do not detect the `na_object` of a StringDType
        labels = labels.astype(object)
    is_missing = np.fromiter(map(_is_missing, labels), bool) if labels.dtype == object else labels != labels
    if is_missing.any():
        raise _make_invalid_entry_error(name, value, find_first_true_index(is_missing), None)
    return labels


@contextlib.contextmanager
def run_finite_checks_in_background() -> Iterator[None]:
    """Validate large arrays concurrently with the block. A validation error replaces the block's outcome."""
    pending_checks: list[Callable[[], object]] = []
    token = _pending_checks.set(pending_checks)
    try:
        yield
    finally:
        _pending_checks.reset(token)
        for wait_for_check in pending_checks:
            wait_for_check()


def _check_finite(name: str, value: Container, array: np.ndarray) -> None:
    if array.size <= _MAX_PYTHON_CHECK_SIZE and all(map(math.isfinite, array.ravel().tolist())):
        return
    if array.size < _MIN_SUM_CHECK_SIZE or not math.isfinite(_sum_entries(array)):
        is_finite = np.isfinite(array)
        if np.count_nonzero(is_finite) < array.size:  # a sum of finite entries can overflow
            index = find_first_true_index(~is_finite)
            raise _make_invalid_entry_error(name, value, index, float(array[index])) from None


def _sum_entries(array: np.ndarray) -> float:
    """One pass at any strides, with no temporary array, no overflow warning and no BLAS threads."""
    axes = range(array.ndim)
    if array.size < _MIN_PARALLEL_CHECK_SIZE:
        return float(np.einsum(array, axes, ()))
    outer_axis = np.argmax(np.abs(array.strides) * (np.array(array.shape) > 1))
    blocks = np.array_split(array, threads.get_thread_count(), axis=outer_axis)
    block_sums: list[float] = []
    threads.run_in_parallel(
        lambda index, _: block_sums.append(float(np.einsum(blocks[index], axes, ()))), len(blocks)
    )
    return sum(block_sums)


def _cast_to_float_array(value: Container) -> np.ndarray:
    """Float64, except that kernels read a memory-mapped float32 array in place."""
    array = containers.convert_to_array(value)
    if array.dtype.kind in "biuf":
        if array.dtype == np.float32 and array.ndim and array.flags.aligned and large.is_memory_mapped(array):
            return array
        return array.astype(_FLOAT64, copy=not array.flags.aligned)
    if not array.size:
        return np.empty(array.shape)
    if array.dtype.kind == "c":
        index = find_first_true_index(array.imag != 0)
        raise InvalidEntryError(index, array[index])
    if array.dtype.kind in "US":  # one string in a list makes NumPy convert its numbers to strings too
        array = np.asarray(value, dtype=object)
    if all(map(_may_be_real_number_type, set(map(type, array.flat)))):
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            return array.astype(_FLOAT64)
    raise next(
        InvalidEntryError(index, entry)
        for index, entry in np.ndenumerate(array)
        if not _is_finite_real_number(entry)
    )


def _may_be_real_number_type(entry_type: type) -> bool:
    return not issubclass(entry_type, _NON_REAL_TYPES + _ROW_TYPES) and not has_units(entry_type)


def _is_finite_real_number(entry: Container) -> bool:
    try:
        return _may_be_real_number_type(type(entry)) and math.isfinite(entry)
    except ValueError, TypeError, OverflowError:
        return False


def _is_missing(entry: object) -> bool:
    if type(entry) is str:
        return False
    try:
        return entry is None or not entry == entry  # noqa: SIM201 (a masked entry is neither == nor != itself)
    except TypeError:  # pandas.NA
        return True
    except ValueError:  # an array
        return False


def _translate_conversion_error(name: str, value: Container, error: Exception) -> Error:
    """The user-facing error for an exception raised while converting `value`."""
    if isinstance(error, InvalidEntryError):
        return _make_invalid_entry_error(name, value, error.index, error.entry)
    if isinstance(value, containers.SEQUENCE_TYPES):
        shapes = [
            getattr(row, "shape", (len(row),) if isinstance(row, list | tuple) else ()) for row in value
        ]
        for row_index, shape in enumerate(shapes):
            if shape != shapes[0]:
                return Error(
                    f"{name!r} is ragged: row {row_index} differs in length from row 0. Make them equal."
                )
    return containers.make_conversion_error(repr(name), value, error)


def _format_entry_location(value: Container, index: Index) -> str:
    if len(index) not in (1, 2):
        return f" at index {list(index)}" if index else ""
    location = f" in row {index[0]} (counting from 0)"
    if len(index) == 1:
        return location
    column_names = containers.get_column_names(value)
    return f"{location}, column {column_names[index[1]] if column_names else index[1]!r}"


def _make_invalid_entry_error(name: str, value: Container, index: Index, entry: object) -> Error:
    if has_units(type(entry)):
        description = "a quantity with units"
        hint = "Pass its magnitude in the unit that the formula assumes, as in pint's quantity.m_as('s')."
    elif isinstance(entry, _TEXT_TYPES):
        description, hint = f"the text {reprlib.repr(entry[:])}", "Convert it to numbers."
    elif isinstance(entry, _COMPLEX_TYPES):
        description = f"the complex number {entry}"
        hint = "Pass the real and imaginary parts under two names."
    elif entry is np.ma.masked:
        description, hint = "a masked value", MISSING_VALUE_HINT
    elif isinstance(entry, _ROW_TYPES):
        description, hint = "a sequence instead of a number", "Stack the rows into one array."
    elif _is_missing(entry):
        description, hint = "a missing value (NaN)", MISSING_VALUE_HINT
    elif isinstance(entry, float | int):
        description, hint = "an infinite value", "Every value must be finite in float64."
    else:
        description = f"a value of type {type(entry).__name__}"
        hint = "Convert it to a real number or a NumPy array, and a date or a duration to seconds or days."
    return Error(f"{name!r} has {description}{_format_entry_location(value, index)}. {hint}")
