"""The poles that a line search must not cross, in the form that native code reads."""

import functools
import math
from typing import NamedTuple

import numpy as np
import sympy as sp

from symdescent.analysis.singular_sets import build_region_index, find_singular_factors
from symdescent.autodiff import kernel_programs
from symdescent.ir.index_form import (
    ExpressionBlock,
    IndexForm,
    find_references,
    get_reference_name,
    make_scalar,
)
from symdescent.ir.parameter_layout import ParameterLayout
from symdescent.runtime.evaluator import Evaluator, get_data_address
from symdescent.solvers.core.problem import Problem

_MAX_REGION_INDEX_COUNT = 2**24  # two vectors of this length take 256 MiB


class Poles(NamedTuple):
    """A pole at a constant value of one entry, as in 50/x, is a row of a table, which needs no kernel."""

    rows: np.ndarray  # see `native.state.POLE_ROW_SIZE`
    address: int
    region_blocks: tuple[ExpressionBlock, ...]  # the region indices of all the other poles


@functools.lru_cache(maxsize=256)
def find_poles(form: IndexForm, layout: ParameterLayout) -> Poles:
    rows, region_blocks = set(), []
    for (factor, loops), is_crossable in find_singular_factors(form):
        if not is_crossable:
            continue
        intercept, term = factor.as_coeff_Add()
        coefficient, variable = term.as_coeff_Mul()
        if variable in find_references(variable):
            entries = layout.slices[get_reference_name(variable)]
            rows.add((entries.start, entries.stop, float(-intercept / coefficient)))
        else:
            region_blocks.append(ExpressionBlock(build_region_index(factor), loops))
    table = np.array(sorted(rows), float)
    return Poles(table, get_data_address(table) if rows else 0, tuple(region_blocks))


def get_region_evaluator(problem: Problem, blocks: tuple[ExpressionBlock, ...]) -> Evaluator | None:
    """None if the region indices do not fit in memory."""
    kernel = problem.kernel
    if kernel.is_distributed or _count_entries(blocks, tuple(kernel.sizes.items())) > _MAX_REGION_INDEX_COUNT:
        return None
    return problem.get_evaluator(kernel_programs.build_expression_values_program, blocks)


@functools.lru_cache(maxsize=256)
def _count_entries(blocks: tuple[ExpressionBlock, ...], sizes: tuple[tuple[str, int], ...]) -> float:
    """Infinite if a loop limit is read from the data."""
    values = {make_scalar(name): sp.Integer(size) for name, size in sizes}
    count = sp.Add(*(math.prod(loop.length for loop in loops) for _, loops in blocks)).xreplace(values)
    return float(count) if count.is_Number else math.inf
