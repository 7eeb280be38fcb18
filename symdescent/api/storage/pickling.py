"""The base class of objects that pickle as a record."""

from collections.abc import Callable
lazy import pkgutil

lazy from symdescent.api.storage.records import Record, encode_versioned_record

_RESTORE_FUNCTION_PATH = "symdescent:_restore_document"  # the only name that a pickle refers to


class PicklesAsRecord:
    """Pickles and copies as the stated problem and its numbers."""

    def __reduce__(self) -> tuple[Callable[[Record], object], tuple[Record]]:
        return pkgutil.resolve_name(_RESTORE_FUNCTION_PATH), (encode_versioned_record(self),)
