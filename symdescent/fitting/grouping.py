"""`by=`: partitions the rows by label, and solves one problem per group."""

import copy
from typing import NamedTuple

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from symdescent.analysis.least_squares import match_one_residual_per_data_row
from symdescent.api.arguments import SymbolLike, get_symbol_name
from symdescent.data import Data
from symdescent.data.values import convert_to_labels
from symdescent.errors import Error
from symdescent.fitting.group_solver import solve_small_groups
from symdescent.fitting.groups import Groups
from symdescent.fitting.model import Columns
from symdescent.fitting.requests import FitRequest, Request
from symdescent.solvers.core.status import Status
from symdescent.solvers.least_squares.levenberg_marquardt import STRICT_MINIMUM

_STATUS_DTYPE = f"U{max(map(len, Status))}"


class _Partition(NamedTuple):
    labels: np.ndarray  # in order of first appearance
    row_order: np.ndarray | None  # a permutation that makes each group contiguous, unless it is already
    row_spans: np.ndarray  # (first row, row count) of each group, after the permutation


def fit_groups(request: Request, values: Columns, by: SymbolLike | ArrayLike, source: Data) -> Groups:
    """Solve small least-squares groups together in native code, and the remaining groups individually."""
    if isinstance(by, str | sp.Basic):
        label_name = get_symbol_name(by)
        labels = source.get_labels(label_name)
    else:
        label_name, labels = "group", convert_to_labels("by", by)
    if not any(array.shape[:1] == labels.shape for array in values.values()):
        raise Error(f"by has {len(labels)} labels. Give the name of one column, or one label per row.")
    partition = _group_rows_by_label(labels)
    data = {}
    for name, value in values.items():
        array = np.asarray(value)
        is_permuted = partition.row_order is not None and array.shape[:1] == labels.shape
        data[name] = array[partition.row_order] if is_permuted else array.copy()
    # A group is refitted on demand, and by then the caller may have modified these arguments.
    for name in ("start", "bounds", "fixed"):
        argument = getattr(request, name)
        setattr(request, name, copy.deepcopy(dict(argument) if hasattr(argument, "keys") else argument))
    problem, group_count = request.build_problem(data), len(partition.labels)
    result = Groups(
        by=label_name,
        groups=partition.labels,
        status=np.full(group_count, "", _STATUS_DTYPE),  # empty until solved
        messages=np.full(group_count, STRICT_MINIMUM.reason, object),
        x=np.full((group_count, problem.size), np.nan),
        standard_errors=np.full((group_count, problem.size), np.nan),
        fun=np.full(group_count, np.nan),
        nit=np.zeros(group_count, int),
        row_spans=partition.row_spans,
        data=data,
        request=request,
        shapes=problem.shapes,
        fixed=dict(problem.fixed),
    )
    if (
        isinstance(request, FitRequest)
        and request.loss is None
        and match_one_residual_per_data_row(problem.kernel.form)
    ):
        solve_small_groups(result, request, problem)
    result._solve_groups_individually(np.flatnonzero(result.status == ""))
    return result


def _group_rows_by_label(labels: np.ndarray) -> _Partition:
    """Works on runs of equal labels, so sorted data need no sort."""
    run_starts = np.flatnonzero(np.concatenate([[True], labels[1:] != labels[:-1]]))
    run_lengths, run_labels = np.diff(run_starts, append=len(labels)), labels[run_starts]
    run_count = len(run_starts)
    if run_labels.dtype == object:  # such labels may not be sortable
        label_codes: dict[object, int] = {}
        codes = np.fromiter((label_codes.setdefault(label, len(label_codes)) for label in run_labels), int)
    else:
        codes = np.unique(run_labels, return_inverse=True)[1]
    first_runs = np.full(codes.max() + 1, run_count)
    np.minimum.at(first_runs, codes, np.arange(run_count))
    if len(first_runs) == run_count:
        return _Partition(run_labels, None, np.column_stack([run_starts, run_lengths]))
    # NumPy uses a radix sort for narrow integers.
    group_indices = np.argsort(np.argsort(first_runs)).astype(np.min_scalar_type(len(first_runs)))
    row_groups = np.repeat(group_indices[codes], run_lengths)
    row_counts = np.bincount(row_groups)
    row_spans = np.column_stack([row_counts.cumsum() - row_counts, row_counts])
    return _Partition(run_labels[np.sort(first_runs)], np.argsort(row_groups, kind="stable"), row_spans)
