"""Reads a file according to its extension. Each library is imported only for the files that need it."""

import os
import re
import sys
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.dataset as pa_dataset
lazy import pyarrow.parquet as pq
lazy from bs4.dammit import UnicodeDammit

from symdescent.data.values import DeferredValue, defer_error
from symdescent.errors import Error
lazy from symdescent.data.delimited import parse_delimited_text
lazy from symdescent.data.tables import Columns
lazy from symdescent.data.workbooks import read_workbook

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_CODEC_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_FORMAT_PROBE_LENGTH = 1000  # characters, enough for any file signature
_UNSUPPORTED_FORMATS = {
    "a binary format or an archive": r"[^\n]*\0|.HDF|%PDF-|MATLAB \d|[^\0]*\0+[\x01-\x08]",
    "JSON": r'\s*(\[\s*)?\{\s*"|\s*\[\s*\[',
    "XML or HTML": r"\s*<(\?xml|!(?i:doctype)|html|table)",
    "a Matrix Market file": "%%MatrixMarket",
}


def read_file(location: str | os.PathLike[str]) -> list[object]:
    """The data sources in a file: mappings, tables or structured arrays. `-` is standard input."""
    workbook_name, separator, sheet_name = os.fspath(location).rpartition("#")
    has_sheet = separator and workbook_name.lower().endswith(_WORKBOOK_SUFFIXES)
    path = Path(os.path.expanduser(workbook_name if has_sheet else location))
    source, suffix = "standard input" if location == "-" else repr(str(path)), path.suffix.lower()
    try:
        if location == "-":
            return [*_decode_and_parse_text_table(_read_standard_input(), source)]
        if path.is_dir() or suffix in _PARQUET_SUFFIXES:
            return [_read_parquet(path, source)]
        if suffix in _WORKBOOK_SUFFIXES:
            return [*read_workbook(path, sheet_name if has_sheet else None, source)]
        if suffix in (".npy", ".npz"):
            return [_read_numpy_file(path, source)]
        return [*_decode_and_parse_text_table(_decompress_content(path.read_bytes(), suffix), source)]
    except Error:
        raise
    except FileNotFoundError:
        raise Error(f"There is no file {source}. Check the name and the working directory.") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error).partition(". ")[0].rstrip(".")
        raise Error(
            f"{source} cannot be read: {cause}. "
            "Check that it is complete and that its extension matches its format."
        ) from None


def _read_standard_input() -> bytes:
    # A replacement for sys.stdin, such as io.StringIO, may have no binary buffer.
    return sys.stdin.buffer.read() if hasattr(sys.stdin, "buffer") else sys.stdin.read().encode()


def _decompress_content(content: bytes, suffix: str) -> bytes:
    if suffix not in _CODEC_BY_SUFFIX:
        return content

    with pa.input_stream(pa.py_buffer(content), compression=_CODEC_BY_SUFFIX[suffix]) as stream:
        return stream.read()


def _decode_and_parse_text_table(content: bytes, source: str) -> Columns:

    # By the byte-order mark, or else the first encoding that decodes. Empty input would log a warning.
    decoder = UnicodeDammit(content or b"\n", user_encodings=["utf-8", "windows-1252", "latin-1"])
    text = decoder.unicode_markup or "\n"
    for description, signature in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, text[:_FORMAT_PROBE_LENGTH]):
            raise Error(
                f"{source} is not text with delimited columns: it looks like {description}. Extract it, "
                "give it the extension of its format (such as .xlsx or .csv.gz), "
                "or load it in Python and pass the table."
            )
    return parse_delimited_text(text, source)


def _read_parquet(path: Path, source: str) -> pa.Table:

    if path.is_dir():
        return _read_parquet_directory(path, source)
    with path.open("rb") as file:
        return pq.ParquetFile(file).read()


def _read_parquet_directory(directory: Path, source: str) -> pa.Table:
    """Concatenate the parts in numeric order (2 before 10), with `key=value` directories as columns."""

    if (directory / "_delta_log").exists():
        raise Error(
            f"{source} is a Delta table, whose files include deleted rows. Load it and pass the table."
        )
    try:
        dataset = pa_dataset.dataset(directory, format="parquet", partitioning="hive")
        parts = sorted(
            dataset.get_fragments(),
            key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(20), part.path),
        )
        # By default the first part's types apply to all, which could round float64 to float32.
        schemas = [dataset.schema, *(part.physical_schema for part in parts)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        return pa.concat_tables(part.to_table(schema=schema) for part in parts)
    except pa.ArrowException:
        raise Error(
            f"{source} cannot be read: a directory must contain only Parquet files, with compatible columns. "
            "Otherwise give the path of one file."
        ) from None


def _read_numpy_file(path: Path, source: str) -> np.ndarray | dict[str, np.ndarray | DeferredValue]:
    """A single array without fields takes the file's name: X.npy gives X."""
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded if loaded.dtype.names else {path.stem: loaded}
        return {name: _read_npz_member(loaded, name, source) for name in loaded}


def _read_npz_member(archive: Mapping[str, np.ndarray], name: str, source: str) -> np.ndarray | DeferredValue:
    try:
        return archive[name]
    except ValueError as error:  # such as pickled objects, which could run code
        return defer_error(f"{name!r} in {source} cannot be read: {error}. Save it as an array of numbers.")
