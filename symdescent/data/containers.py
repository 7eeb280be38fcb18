"""Converts containers to NumPy arrays, where `np.asarray` alone would lose masks, nulls or types."""

import itertools
from collections import deque
from collections.abc import Collection, Hashable, Iterable

import numpy as np

from symdescent.data.libraries import Container, get_library_name, has_units
from symdescent.errors import Error
lazy from symdescent.data import dask_blocks

type Index = tuple[int, ...]

SEQUENCE_TYPES = (list, tuple, deque)
_SCALAR_TYPES = (float, int, str, np.generic)
_COMMON_ITEM_TYPES = frozenset([float, int, np.float64])  # a subset test is faster than `issubclass`


class InvalidEntryError(Exception):
    """An entry that cannot be converted. The caller knows the array's name and formats the message."""

    def __init__(self, index: Index, entry: object) -> None:
        self.index, self.entry = index, entry


def get_column_names(container: Container) -> list[Hashable] | None:
    """The column names of a data frame or an Arrow table, or None for any other container."""
    if hasattr(type(container), "collect_schema"):  # on a polars LazyFrame, `columns` warns
        return list(container.collect_schema())
    names = getattr(
        container, "column_names" if hasattr(type(container), "column_names") else "columns", None
    )
    return None if names is None else list(names)


def unwrap_xarray_or_polars_container(container: Container) -> Container:
    """The array inside an xarray object, or the frame that a polars query or struct series represents."""
    library = get_library_name(type(container))
    if library == "xarray" and hasattr(type(container), "data"):
        return container.data
    if library == "polars" and hasattr(type(container), "collect"):
        return container.collect()
    if library == "polars" and hasattr(getattr(container, "dtype", None), "fields"):
        return container.struct.unnest()
    return container


def convert_to_array(container: Container) -> np.ndarray:
    """An array of any dtype. Raises `InvalidEntryError` for a masked entry, a null or a quantity."""
    if type(container) is np.ndarray:
        return container
    if isinstance(container, SEQUENCE_TYPES):
        return _convert_sequence(container)
    container = unwrap_xarray_or_polars_container(container)
    if has_units(type(container)):
        raise InvalidEntryError((), container)
    if isinstance(container, np.ndarray) and hasattr(container, "recordmask") and np.ma.is_masked(container):
        raise InvalidEntryError(find_first_true_index(np.ma.getmaskarray(container)), np.ma.masked)
    library = get_library_name(type(container))
    if library == "dask":
        return convert_to_array(dask_blocks.compute_collection(container))
    if library == "pyarrow" and hasattr(container, "is_null"):
        return _convert_arrow_array(container)
    if library in ("polars", "pyarrow") and get_column_names(container):
        return _stack_columns(container.get_columns() if library == "polars" else container.columns)
    if library == "pandas" and hasattr(container, "columns") and _has_extension_dtype(container):
        return _stack_columns(column for _, column in container.items())
    return np.asarray(container)


def find_first_true_index(flags: np.ndarray) -> Index:
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


def make_conversion_error(subject: str, container: Container, error: Exception) -> Error:
    cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return Error(
        f"{subject} (type {type(container).__name__}) cannot be read: {cause}. "
        "Convert it to NumPy arrays or to a pandas frame."
    )


def _convert_sequence(sequence: Collection[Container]) -> np.ndarray:
    if _has_only_scalars_and_ndarrays(sequence):
        return np.asarray(sequence)
    rows = []
    for row_index, item in enumerate(sequence):
        try:
            rows.append(convert_to_array(item)[()])
        except InvalidEntryError as error:
            raise InvalidEntryError((row_index, *error.index), error.entry) from None
    return np.asarray(rows)


def _has_only_scalars_and_ndarrays(sequence: Collection[Container], depth: int = 1) -> bool:
    """Whether nested sequences contain only scalars and base-class arrays, which NumPy stacks losslessly."""
    items: Iterable[Container] = sequence
    for _ in range(depth - 1):
        items = itertools.chain.from_iterable(items)
    item_types = set(map(type, items))
    if item_types <= _COMMON_ITEM_TYPES or all(
        item_type is np.ndarray or issubclass(item_type, _SCALAR_TYPES) for item_type in item_types
    ):
        return True
    is_nested = all(issubclass(item_type, SEQUENCE_TYPES) for item_type in item_types)
    return is_nested and _has_only_scalars_and_ndarrays(sequence, depth + 1)


def _convert_arrow_array(array: Container) -> np.ndarray:
    """Chunks are converted one by one: `ChunkedArray.to_numpy` ignores extension types."""
    is_null = np.asarray(array.is_null())  # unlike `null_count`, this decodes every encoding
    if is_null.any():
        raise InvalidEntryError(find_first_true_index(is_null), None)
    chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in getattr(array, "chunks", [array])]
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks or [[]])


def _has_extension_dtype(frame: Container) -> bool:
    """`np.asarray` on such a pandas frame can cast a missing category to an integer."""
    return not all(isinstance(dtype, np.dtype) for dtype in frame.dtypes)


def _stack_columns(columns: Iterable[Container]) -> np.ndarray:
    """A column-major matrix. Each column keeps its type, so that a date is not cast to a number."""
    arrays = []
    for column_index, column in enumerate(columns):
        try:
            array = convert_to_array(column)
        except InvalidEntryError as error:
            raise InvalidEntryError((error.index[0], column_index), error.entry) from None
        is_numeric_vector = array.dtype.kind in "biuf" and array.ndim == 1
        arrays.append(array if is_numeric_vector else np.fromiter(array, object, len(array)))
    return np.array(arrays).T
