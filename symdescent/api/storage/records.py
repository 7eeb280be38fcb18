"""Converts any cost or result to and from a versioned record, which files and pickles share.

The result classes depend on this module, so it refers to their codecs by name, as a plugin table does.
"""

import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from symdescent.errors import Error

type Record = dict[str, Any]  # each codec defines the fields of its own records

FORMAT_NAME, FORMAT_VERSION = "symdescent", 1
_CODEC_TABLE_PATHS = ("symdescent.api.storage.results:CODECS", "symdescent.fitting.records:CODECS")


class Codec(NamedTuple):
    name: str
    value_type: type
    encode: Callable[[Any], Record]
    decode: Callable[[Record], Any]


def encode_versioned_record(value: object) -> Record:
    return {"format": FORMAT_NAME, "version": FORMAT_VERSION, "content": encode_record(value)}


def decode_versioned_record(document: Record) -> object:
    check_format_name_and_version(document)
    return decode_record(document["content"])


def check_format_name_and_version(document: Record) -> None:
    if document["format"] != FORMAT_NAME:
        raise ValueError(f"its format is {document['format']!r}")
    if document["version"] > FORMAT_VERSION:
        raise Error(
            f"The result is stored in format version {document['version']}, which is newer than version "
            f"{FORMAT_VERSION} of symdescent {pkgutil.resolve_name('symdescent:__version__')}. "
            "Upgrade symdescent to load it."
        )


def encode_record(value: object) -> Record:
    for value_type in type(value).__mro__:
        for codec in _iterate_codecs():
            if codec.value_type is value_type:
                return {"type": codec.name} | codec.encode(value)
    raise Error(f"Expected a result or a Cost to store, not a value of type {type(value).__name__}.")


def decode_record(record: Record) -> Any:
    for codec in _iterate_codecs():
        if codec.name == record["type"]:
            return codec.decode(record)
    raise ValueError(f"the record type {record['type']!r} is unknown")


def _iterate_codecs() -> Iterator[Codec]:
    """A table is imported only if the earlier tables have no match."""
    for path in _CODEC_TABLE_PATHS:
        yield from pkgutil.resolve_name(path)
