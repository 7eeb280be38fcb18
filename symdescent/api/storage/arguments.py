"""The `start`, `bounds` and `fixed` of a call, in whatever containers the user chose, as records."""

from collections.abc import Callable
from typing import Any

import numpy as np

from symdescent.api.arguments import get_symbol_name
from symdescent.api.storage.records import Record


def encode_start_bounds_and_fixed(start: Any, bounds: Any, fixed: Any) -> Record:
    """Each value of the record is also a valid argument, and shares no memory with the original."""
    return {
        "start": _encode_symbol_mapping(start, _copy_as_float64)
        if hasattr(start, "keys")
        else _copy_as_float64(start),
        "bounds": _encode_symbol_mapping(bounds, lambda pair: list(map(_copy_as_float64, pair))),
        "fixed": _encode_symbol_mapping(fixed, _copy_as_float64),
    }


def _encode_symbol_mapping(mapping: Any, encode_value: Callable[[Any], Any]) -> Record | None:
    if mapping is None:
        return None
    return {get_symbol_name(key): encode_value(value) for key, value in dict(mapping).items()}


def _copy_as_float64(value: Any) -> np.ndarray | float | None:
    if value is None:
        return None
    array = np.array(value, np.float64)
    return array if array.ndim else float(array)
