"""Looks up values by name in mappings, tables and files."""

import difflib
import functools
import os
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Integral

import numpy as np
lazy from scipy import sparse

from symdescent.data import containers, large
from symdescent.data.libraries import Container, get_library_name
from symdescent.data.values import (
    NO_HEADER_HINT,
    DeferredValue,
    convert_to_float_array,
    convert_to_labels,
    defer_error,
)
from symdescent.errors import Error
lazy from symdescent.data import files

type DataSource = Mapping[Container, Container] | Data | str | os.PathLike[str] | Container | None
type ColumnKey = Hashable  # a name, a SymPy symbol or an index
type ColumnSelections = Mapping[Container, ColumnKey | Iterable[ColumnKey]]
# A table's columns in order. Names can repeat, and an unnamed column has the key None.
type Table = list[tuple[Hashable, Container]]
type LoadedSource = dict[Hashable, Container] | Table

_MAX_LISTED_NAME_COUNT = 20


class Data:
    """The values that a cost can read, by name. A value is converted and validated on first access.

    >>> data = Data([{"u": [1, 2], "v": [3, 4]}, {"lambda": 0.1}], columns={"X": ["u", "v"]})
    >>> data.names
    ('u', 'v', 'lambda', 'X')
    >>> data.get_array("X").tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """

    __slots__ = ("_arrays", "_sources", "_values")

    def __init__(self, data: DataSource = None, columns: ColumnSelections | None = None) -> None:
        self._values: dict[str, Container] = {}
        self._arrays: dict[str, np.ndarray] = dict(data._arrays) if type(data) is Data else {}
        self._sources: list[LoadedSource] = []
        if data is not None:
            self._register_mapping_table_or_file(data, columns is not None)
        if columns is not None:
            self._register_column_aliases_and_matrices(columns)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._values)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get_array(self, name: str) -> np.ndarray:
        """Finite float64, at any strides. It may be the caller's own array, so never write to it."""
        array = self._arrays.get(name)
        if array is None:
            array = self._arrays[name] = convert_to_float_array(name, self._get_value(name))
        return array

    def get_labels(self, name: str) -> np.ndarray:
        """A vector of any dtype, to group rows by."""
        return convert_to_labels(name, self._get_value(name))

    def find_similar_name(self, name: str) -> str | None:
        """An available name that differs from `name` only in case, whitespace or Unicode normalization."""
        normalized_name = _fold_case_and_whitespace(name)
        matches = (other for other in self._values if _fold_case_and_whitespace(other) == normalized_name)
        return next((match for match in matches if match != name), None)

    def make_missing_name_error(self, name: str) -> Error:
        """The error for a name that is not in the data."""
        if not self._values:
            return Error(f"{name!r} has no value, and there are no data. Pass data={{{name!r}: ...}}.")
        for value in self._values.values():
            if isinstance(value, DeferredValue) and value.header_hint:
                return Error(f"{name!r} has no value. {value.header_hint}")
        if "0" in self._values:  # the first name of a table without a header
            return Error(f"{name!r} has no value. The data have no column names. {NO_HEADER_HINT}")
        if (similar_name := self.find_similar_name(name)) is not None:
            is_case_mismatch = similar_name.lower() == name.lower()
            difference = "letter case" if is_case_mismatch else "spaces or look-alike letters"
            quoted_name = _quote_name_for_formula(similar_name)
            hint = f"It differs from {similar_name!r} only in {difference}: write {quoted_name}."
        else:
            matches = difflib.get_close_matches(name, self._values)
            matches = matches or [other for other in self._values if other.startswith(name + " ")][:3]
            suggestions = " or ".join(map(_quote_name_for_formula, matches))
            hint = f"Did you mean {suggestions}?" if matches else "Add it to the data."
        name_list = ", ".join(repr(other[:60]) for other in self.names[:_MAX_LISTED_NAME_COUNT])
        if (omitted_count := len(self._values) - _MAX_LISTED_NAME_COUNT) > 0:
            name_list += f" and {omitted_count} more"
        return Error(f"{name!r} has no value. {hint} The data have {name_list}.")

    def _get_value(self, name: str) -> Container:
        if name not in self._values:
            raise self.make_missing_name_error(name)
        return self._values[name]

    def _register_mapping_table_or_file(self, source: DataSource, allow_matrix: bool) -> None:
        entries: Iterable[tuple[Hashable, Container]]
        if type(source) is dict:
            self._sources.append(source)
            entries = source.items()
        elif isinstance(source, Data):
            self._sources += source._sources
            entries = source._values.items()
        elif source is None or isinstance(source, list | tuple):
            for item in source or ():
                self._register_mapping_table_or_file(item, allow_matrix)
            return
        else:
            entries = _list_lazy_columns(source, allow_matrix)
            self._sources.append(dict(entries) if isinstance(source, Mapping) else entries)
            entries = entries + [
                (value.alias, value)
                for _, value in entries
                if isinstance(value, DeferredValue) and value.alias
            ]
        for key, value in entries:
            if key is not None:
                name = key if type(key) is str else _convert_key_to_name(key)
                self._values[name] = _defer_duplicate_name_error(name) if name in self._values else value

    def _register_column_aliases_and_matrices(self, columns: ColumnSelections) -> None:
        if not isinstance(columns, Mapping):
            raise Error(
                "columns maps a name to columns of the data, as in {'X': ['age', 'bmi'], 'y': 'score'}."
            )
        selections = {
            _convert_key_to_name(key): self._select_columns(_convert_key_to_name(key), selection)
            for key, selection in columns.items()
        }
        self._values.update(selections)
        self._arrays = {name: array for name, array in self._arrays.items() if name not in selections}

    def _select_columns(self, name: str, selection: ColumnKey | Iterable[ColumnKey]) -> DeferredValue:
        if (
            isinstance(selection, str)
            or not isinstance(selection, Iterable)
            or hasattr(selection, "free_symbols")
        ):
            return _ColumnAlias(*self._find_column_by_name_or_index(name, selection))
        if isinstance(selection, set | frozenset) or not (keys := list(selection)):
            raise Error(
                f"columns[{name!r}] must be a column name or index, or a list of one or more, in order."
            )
        return _ColumnMatrix([self._find_column_by_name_or_index(name, key) for key in keys])

    def _find_column_by_name_or_index(self, name: str, key: object) -> tuple[str, Container]:
        """The name and value of column `key` in `columns[name]`. A name takes precedence over an index."""
        column_name = _convert_key_to_name(key)
        if not isinstance(key, Integral) or isinstance(key, bool):
            return column_name, self._get_value(column_name)
        index, tables = int(key), [source for source in self._sources if isinstance(source, list)]
        for value in (table[index][1] for table in tables if -len(table) <= index < len(table)):
            if isinstance(value, DeferredValue) and value.index_error:
                raise Error(value.index_error)
        if column_name in self._values:
            return column_name, self._values[column_name]
        # Beside a table, mappings hold constants.
        tables = tables or [list(dict(source).items()) for source in self._sources if source]
        if len(tables) != 1:
            raise Error(
                f"columns[{name!r}] has the index {key}, which needs exactly one table, but the data have "
                f"{len(tables)}. Select the column by name."
            )
        table = tables[0]
        if not -len(table) <= index < len(table):
            raise Error(
                f"columns[{name!r}] has the index {index}, but the table has {len(table)} columns. "
                "Indices count from 0."
            )
        column_key, value = table[index]
        return f"column {index}" if column_key is None else _convert_key_to_name(column_key), value


class _ColumnAlias(DeferredValue):
    """A renamed column. Errors report its original name."""

    def __init__(self, column_name: str, value: Container) -> None:
        self.column_name, self.value = column_name, value

    def load_floats(self, name: str) -> np.ndarray:
        return convert_to_float_array(self.column_name, self.value)

    def load_labels(self, name: str) -> np.ndarray:
        return convert_to_labels(self.column_name, self.value)


class _ColumnMatrix(DeferredValue):
    """Columns concatenated into a matrix."""

    def __init__(self, columns: list[tuple[str, Container]]) -> None:
        self.columns = columns

    def load_floats(self, name: str) -> np.ndarray:
        arrays: list[Container] = [convert_to_float_array(*column) for column in self.columns]
        for (column_name, _), array in zip(self.columns, arrays, strict=True):
            if array.ndim not in (1, 2):
                raise Error(f"{column_name!r} has shape {array.shape}, so it cannot be a column of {name!r}.")
            if array.shape[0] != arrays[0].shape[0]:
                raise Error(
                    f"The columns of {name!r} must have one length, but {self.columns[0][0]!r} has "
                    f"{arrays[0].shape[0]} rows and {column_name!r} has {array.shape[0]}."
                )
        blocks = [array[:, None] if array.ndim == 1 else array for array in arrays]
        if any(map(large.is_sparse, blocks)):
            return convert_to_float_array(name, sparse.hstack([sparse.csr_array(block) for block in blocks]))
        return np.concatenate(blocks, axis=1)  # unlike column_stack, this keeps Dask arrays lazy

    def load_labels(self, name: str) -> np.ndarray:
        return convert_to_labels(name, self.load_floats(name))


def _list_lazy_columns(source: Container, allow_matrix: bool = False) -> Table:
    """The columns of one source, each loaded on first use. `allow_matrix` accepts a 2-D array."""
    if type(source) is dict:
        return list(source.items())
    if isinstance(source, str | os.PathLike):
        return [column for table in files.read_file(source) for column in _list_lazy_columns(table)]
    if get_library_name(type(source)) == "xarray" and hasattr(type(source), "coords"):
        return _list_lazy_xarray_variables(source)
    keys: Iterable[Hashable] | None
    if isinstance(source, Mapping):
        keys = source.keys()
    elif isinstance(source, np.ndarray):
        keys = source.dtype.names
        if keys is None and allow_matrix and source.ndim == 2:
            return [(None, column) for column in source.T]
    else:
        try:
            keys = containers.get_column_names(source)
        except Exception as error:  # each library has its own exception types
            raise containers.make_conversion_error("data", source, error) from None
    if keys is None:
        raise _make_unnamed_data_error(source)
    if get_library_name(type(source)) == "pandas" and not source.columns.is_unique:
        return list(source.items())  # a repeated name would select several columns
    # A query runs once for all columns, because its row order can differ between runs.
    get_table = functools.cache(functools.partial(containers.unwrap_xarray_or_polars_container, source))
    return [(key, DeferredValue(functools.partial(_load_column, source, get_table, key))) for key in keys]


def _load_column(source: Container, get_table: Callable[[], Container], key: Hashable) -> Container:
    try:
        return get_table()[key]
    except Error, MemoryError:
        raise
    except Exception as error:
        raise containers.make_conversion_error(
            f"{_convert_key_to_name(key)!r} in data", source, error
        ) from None


def _list_lazy_xarray_variables(source: Container) -> Table:
    """The variables and coordinates of a Dataset, or of a named DataArray."""
    is_dataset = hasattr(type(source), "data_vars")
    if not is_dataset and source.name is None:
        raise _make_unnamed_data_error(source)
    variables = dict(source.variables) if is_dataset else {**source.coords, source.name: source}
    first_key_by_dimensions: dict[frozenset[Hashable], Hashable] = {}

    def load_variable(key: Hashable) -> Container:
        dimensions = variables[key].dims
        first_key = first_key_by_dimensions.setdefault(frozenset(dimensions), key)
        if variables[first_key].dims != dimensions:
            raise Error(
                f"{key!r} has dimensions {dimensions}, but {first_key!r} has {variables[first_key].dims}, "
                "and axes are matched by position. Call transpose() on the dataset with one dimension order."
            )
        return variables[key]

    return [(key, DeferredValue(functools.partial(load_variable, key))) for key in variables]


def _make_unnamed_data_error(source: object) -> Error:
    return Error(
        f"The data must have names, and this {type(source).__name__} has none. Pass a mapping "
        "such as {'x': x, 'y': y}, a data frame, a file path, or a list of these."
    )


def _convert_key_to_name(key: object) -> str:
    return str(getattr(key, "name", key))


def _defer_duplicate_name_error(name: str) -> DeferredValue:
    return defer_error(f"The data define {name!r} more than once. Rename or remove all but one.")


def _fold_case_and_whitespace(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def _quote_name_for_formula(name: str) -> str:
    """`name` as it must be written in a formula."""
    if not name.isprintable():
        return repr(name)
    return name if name.isidentifier() else f"`{name}`"
