"""The argument types that the solving functions and their results add to `symdescent.api.arguments`."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import numpy as np

from symdescent.api.arguments import BoundsLike, ColumnsLike, DataSource, SymbolsLike, ValuesLike
from symdescent.solvers.core.method import Method

type MethodLike = str | Method | type[Method]
type Callback = Callable[[CallbackState], object]
type FilePath = str | os.PathLike[str]
type ParameterSelection = SymbolsLike


class CallbackState(NamedTuple):
    """The argument of a user's callback."""

    x: np.ndarray
    fun: float
    nit: int
    params: dict[str, Any]  # a float or an array, as the cost decides


class _SharedKeywords(TypedDict, total=False):
    epochs: int | None
    replace: bool
    max_iter: int | None
    tol: float | None
    stop: str | None


class SolverKeywords(_SharedKeywords, total=False):
    """The keywords of `minimize` that limit a run."""

    batch_size: int | None


class RunKeywords(_SharedKeywords, total=False):
    """The keywords of `minimize` that `compare` passes to each run."""

    data: DataSource | None
    bounds: BoundsLike | None
    fixed: ValuesLike | None
    seed: int
    verbose: bool
    callback: Callback | None
    columns: ColumnsLike | None
    validation_data: DataSource | None
    max_stall_epochs: int | None
