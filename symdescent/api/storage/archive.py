"""A record as a ZIP file: `result.json`, and an NPY file for each large array.

In the JSON, an object with one key that starts with `$` stands for a value of a type that JSON lacks.
"""

import datetime
import decimal
import json
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np
lazy from scipy import sparse

from symdescent.api.storage.records import Record
from symdescent.data.large import is_dask_collection, is_sparse
from symdescent.errors import Error
from symdescent.ir import primitives

_MANIFEST = "result.json"
_MAX_INLINE_SIZE = 256  # entries of an array that is written into the JSON
# Group labels, each with its conversion to JSON and back. A datetime is also a date, so it comes first.
_LABEL_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "$datetime": (datetime.datetime, lambda label: label.isoformat(), datetime.datetime.fromisoformat),
    "$date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "$time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "$timedelta": (
        datetime.timedelta,
        lambda label: [label.days, label.seconds, label.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "$decimal": (decimal.Decimal, str, decimal.Decimal),
    "$bytes": (bytes, bytes.hex, bytes.fromhex),
}


def write_archive(record: Record, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        manifest = json.dumps(_ArchiveEncoder(archive).encode_value(record))
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest, zipfile.ZIP_DEFLATED)


def read_archive(file: IO[bytes], check_header: Callable[[Record], None]) -> Record:
    """`check_header` sees the top-level JSON object before any value is decoded."""
    with zipfile.ZipFile(file) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        check_header(manifest)
        return _ArchiveDecoder(archive).decode_value(manifest)


def find_registered_function(name: str) -> type | None:
    """The function that was last registered under `name`."""
    primitive_table = reversed(primitives.PRIMITIVES.values())
    return next(
        (
            primitive.function
            for primitive in primitive_table
            if primitive.is_user_defined and primitive.text_names == name
        ),
        None,
    )


def require_registered_function(name: str) -> type:
    if (function := find_registered_function(name)) is None:
        raise Error(f"The result uses the function {name}. Pass it to sd.register_function before loading.")
    return function


class _ArchiveEncoder:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members: dict[int, tuple[str, Any]] = {}  # by id; holding each array keeps its id unique

    def encode_value(self, value: Any) -> Any:
        match value:
            case None | str() | int() | float():
                return value
            case list():
                return list(map(self.encode_value, value))
            case tuple():
                return {"$tuple": self.encode_value(list(value))}
            case dict():
                items = {key: self.encode_value(item) for key, item in value.items()}
                return {"$dict": items} if _get_type_tag(items) else items
            case np.generic():
                return {"$scalar": self._encode_array(np.asarray(value))}
            case type():
                if not (primitive := primitives.PRIMITIVES.get(value)) or not primitive.is_user_defined:
                    raise Error(f"A cost with {value.__name__} cannot be saved: it is no known function.")
                return {"$function": primitive.text_names}
        if isinstance(value, np.ndarray) or is_dask_collection(value):
            return self._encode_array(value)
        if is_sparse(value):
            parts = value.data, value.indices, value.indptr
            return {"$csr": [*map(self._encode_array, parts), list(value.shape)]}
        for tag, (label_type, encode_label, _) in _LABEL_TYPES.items():
            if isinstance(value, label_type):
                return {tag: encode_label(value)}
        raise Error(
            f"The value {value!r} of type {type(value).__name__} cannot be saved. "
            "Convert group labels to text, numbers or dates."
        )

    def _encode_array(self, array: Any) -> Record:
        is_small = not is_dask_collection(array) and array.size <= _MAX_INLINE_SIZE
        if array.dtype.kind in "OT" or (is_small and array.dtype in (np.float64, np.int64, np.bool_)):
            dtype = array.dtype.kind if array.dtype.kind in "OT" else array.dtype.name
            return {"$array": [dtype, list(array.shape), self.encode_value(array.ravel().tolist())]}
        if id(array) not in self._members:
            name = f"arrays/{len(self._members)}.npy"
            self._members[id(array)] = name, array
            with self._archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                _write_npy(member, array)
        return {"$npy": self._members[id(array)][0]}


def _write_npy(file: IO[bytes], array: Any) -> None:
    """A Dask array, whose blocks are whole rows, is computed one block at a time."""
    if not is_dask_collection(array):
        np.lib.format.write_array(file, array, allow_pickle=False)
        return
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": tuple(map(int, array.shape))}
    np.lib.format.write_array_header_1_0(file, header)
    for index in range(array.numblocks[0]):
        file.write(np.asarray(array.blocks[index].compute(), array.dtype).tobytes())


class _ArchiveDecoder:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._arrays: dict[str, np.ndarray] = {}

    def decode_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.decode_value, value))
        if not isinstance(value, dict):
            return value
        tag = _get_type_tag(value)
        if tag in (None, "$dict"):
            return {key: self.decode_value(item) for key, item in (value[tag] if tag else value).items()}
        match tag, self.decode_value(value[tag]):
            case "$tuple", items:
                return tuple(items)
            case "$scalar", array:
                return array[()]
            case "$function", name:
                return require_registered_function(name)
            case "$array", [dtype, shape, entries]:
                array = np.fromiter(entries, object) if dtype == "O" else np.array(entries, dtype)
                return array.reshape(shape)
            case "$npy", name:
                return self._read_cached_npy_member(name)
            case "$csr", [data, indices, row_offsets, shape]:
                return sparse.csr_array((data, indices, row_offsets), tuple(shape))
        return _LABEL_TYPES[str(tag)][2](value[tag])

    def _read_cached_npy_member(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            with self._archive.open(name) as member:
                self._arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # the checksum is tested only at the end of the member
                    raise ValueError(f"{name} is longer than its header states")
        return self._arrays[name]


def _get_type_tag(mapping: Record) -> str | None:
    return key if len(mapping) == 1 and (key := next(iter(mapping))).startswith("$") else None
