"""Converts Dask collections to arrays of validated row blocks, in a row order that all columns share."""

import functools
import sys
import uuid
import weakref

import dask
import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.delayed import Delayed
lazy from dask.dataframe.dask_expr import new_collection
lazy from dask.dataframe.dask_expr._expr import DelayedsExpr, _DelayedExpr
lazy from dask.dataframe.dask_expr._merge import HashJoinP2P
lazy from dask.dataframe.dask_expr._shuffle import ShuffleBase
lazy from dask.dataframe.dask_expr.io._delayed import FromDelayed

from symdescent.data.large import Converter, is_sparse
from symdescent.data.libraries import Container
from symdescent.errors import Error

type Expression = Container  # a node of a Dask frame's query plan

# By expression name and client ID: the reproducible replacement, or None if the expression needs none.
_replacements: dict[tuple[str, str | None], Expression | None] = {}


def get_client_id() -> str | None:
    """The ID of the active `distributed.Client`, if there is one."""
    try:
        return sys.modules["distributed"].get_client().id if "distributed" in sys.modules else None
    except ValueError:
        return None


def compute_collection(collection: Container) -> Container:
    """The collection in memory, with its rows in the same order as in `convert_to_row_blocks`."""
    return (
        _persist_nondeterministic_frame_steps(collection)
        if _is_dask_frame_or_series(collection)
        else collection
    ).compute()


def convert_to_row_blocks(name: str, collection: Container, convert: Converter) -> Container:
    """A float64 Dask array that is chunked by rows only. Each block is validated when it is computed."""
    if _is_dask_frame_or_series(collection):
        array = _wrap_partitions_as_array(_persist_nondeterministic_frame_steps(collection))
    elif isinstance(collection, da.Array):
        array = collection
    else:
        return convert(name, collection.compute())
    if np.isnan(array.size):
        array = array.copy().compute_chunk_sizes()
    if not array.ndim or not array.size:
        return convert(name, collection.compute())
    # Validation comes first, because rechunking trusts the declared shapes and one block's dtype.
    convert_block = functools.partial(_validate_and_convert_block, name, convert, array.chunks)
    array = array.map_blocks(convert_block, meta=np.empty((0,) * array.ndim))
    if empty_indices := [index for index, row_count in enumerate(array.chunks[0]) if not row_count]:
        array.blocks[empty_indices].compute()  # no later pass reads these blocks
    return array.rechunk((tuple(filter(None, array.chunks[0])), *array.shape[1:]))


def _validate_and_convert_block(
    name: str,
    convert: Converter,
    chunks: tuple[tuple[int, ...], ...],
    block: Container,
    block_id: tuple[int, ...] = (),
) -> np.ndarray:
    declared_shape = tuple(sizes[index] for sizes, index in zip(chunks, block_id, strict=True))
    try:
        if (shape := np.shape(block)) != declared_shape:
            raise Error(
                f"{name!r} has shape {shape}, but its Dask chunks declare {declared_shape}. "
                "Correct the chunks, or call compute_chunk_sizes() on the array."
            )
        if 0 in shape:
            return np.empty(shape)
        return np.asarray(convert(name, block.toarray() if is_sparse(block) else block), dtype=np.float64)
    except Error as error:
        location = f"row {sum(chunks[0][: block_id[0]])}"
        if any(block_id[1:2]):
            location += f", column {sum(chunks[1][: block_id[1]])}"
        raise Error(f"In the block that starts at {location}: {error}") from None


def _is_dask_frame_or_series(collection: Container) -> bool:
    """Whether it is a Dask data frame, series or index."""
    return hasattr(type(collection), "map_partitions") and hasattr(type(collection), "to_dask_array")


def _wrap_partitions_as_array(frame: Container) -> da.Array:
    """An array of unknown chunk sizes whose blocks are the pandas partitions of `frame`."""
    frame = frame.optimize(fuse=False)  # fusion would repeat the tasks that columns share
    name, column_indices = f"partitions-{frame.expr._name}", (0,) * (frame.ndim - 1)
    aliases = {(name, index, *column_indices): key for index, key in enumerate(frame.__dask_keys__())}
    chunks = ((np.nan,) * len(aliases), *((len(frame.columns),) for _ in column_indices))
    return da.Array({**frame.__dask_graph__(), **aliases}, name, chunks, meta=np.empty((0,) * frame.ndim))


def _persist_nondeterministic_frame_steps(frame: Container) -> Container:

    return new_collection(_persist_nondeterministic_steps(frame.expr))


def _persist_nondeterministic_steps(expression: Expression) -> Expression:
    """Replace each step whose output can differ between evaluations with its persisted output.

    Columns are computed separately and repeatedly, so such a step would misalign their rows. The replacement
    is cached for the lifetime of `expression`, so that all series derived from one frame share it.
    """

    if isinstance(expression, DelayedsExpr | _DelayedExpr):  # an opaque graph with no partitions
        return expression
    key = expression._name, get_client_id()
    if key not in _replacements:
        replacement = expression
        for dependency in expression.dependencies():
            if (new_dependency := _persist_nondeterministic_steps(dependency)) is not dependency:
                replacement = replacement.substitute(dependency, new_dependency)
        if _has_shuffle(replacement) or _has_nondeterministic_function(replacement):
            replacement = _persist_expression(replacement)
        _replacements.setdefault(key, None if replacement is expression else replacement)
        weakref.finalize(expression, _replacements.pop, key, None)
    return expression if _replacements[key] is None else _replacements[key]


def _persist_expression(expression: Expression) -> Expression:
    """The name is unique, so that a scheduler cannot reuse columns from an earlier evaluation."""

    persisted = new_collection(expression).persist().expr
    return persisted.substitute_parameters({"name_prefix": f"persisted-{uuid.uuid4().hex}"})


def _has_shuffle(expression: Expression) -> bool:
    """The order of the rows in a shuffled partition depends on task scheduling."""

    return any(isinstance(step, ShuffleBase | HashJoinP2P) for step in expression.lower_completely().walk())


def _has_nondeterministic_function(expression: Expression) -> bool:
    """Whether the step runs user code that returns a different first partition on a second evaluation."""

    if not isinstance(expression, FromDelayed) and not any(map(callable, expression.operands)):
        return False
    if not hasattr(expression._meta, "equals"):  # a scalar or an intermediate result
        return False
    (partition,) = new_collection(expression).partitions[0].to_delayed()
    first, second = dask.compute(partition, _clone_tasks_with_new_keys(partition))
    return not first.equals(second)


def _clone_tasks_with_new_keys(delayed: Delayed) -> Delayed:
    """The same computation under new keys, so that a scheduler runs it again.

    `dask.graph_manipulation.clone` leaves the dependencies of a frame's tasks unchanged.
    """
    tasks, prefix = convert_legacy_graph(dict(delayed.dask)), f"clone-{uuid.uuid4().hex}"
    new_keys = {key: (prefix, index) for index, key in enumerate(tasks)}
    clones = {new_keys[key]: task.substitute(new_keys, key=new_keys[key]) for key, task in tasks.items()}
    return Delayed(new_keys.get(delayed.key, delayed.key), {**delayed.dask, **clones})
