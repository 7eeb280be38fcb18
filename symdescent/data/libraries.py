"""Identifies the library of a container by the module of its type, so that none has to be imported."""

import functools
from collections.abc import Callable
from typing import Any

type Container = Any  # an array, series, table or scalar of any library

_LIBRARIES = ("dask", "pandas", "polars", "pyarrow", "scipy", "xarray")


def _cache_by_type[T](function: Callable[[type], T]) -> Callable[[type], T]:
    """`lru_cache` with the signature preserved: mypy does not accept a type as `Hashable`."""
    return functools.lru_cache(maxsize=256)(function)


@_cache_by_type
def get_library_name(container_type: type) -> str | None:
    """The name of the supported library that defines `container_type` or one of its base classes."""
    packages = (base.__module__.partition(".")[0] for base in container_type.__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


@_cache_by_type
def has_units(container_type: type) -> bool:
    """Whether it is a quantity type: pint's has `magnitude`, and astropy's and unyt's have `to_value`."""
    return hasattr(container_type, "magnitude") or hasattr(container_type, "to_value")
