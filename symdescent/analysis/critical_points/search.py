"""Solves ∇J = 0 for the individual entries of the parameters, within a CPU time limit."""

import functools
import itertools

import sympy as sp

from symdescent.analysis.critical_points.classification import CriticalPointSearchResult, find_critical_points
from symdescent.analysis.critical_points.subprocess_timeout import call_with_cpu_timeout
from symdescent.analysis.sympy_conversion import get_declared_signs, unroll_reductions_within_spans
from symdescent.derivation.user_symbols import UserSymbolMapper
from symdescent.ir.index_form import IndexForm, find_references, get_reference_name, make_entry, make_scalar
from symdescent.ir.primitives import PRIMITIVES
from symdescent.ir.traversal import substitute_subexpressions


@functools.lru_cache(maxsize=256)
def solve_stationarity_equations(form: IndexForm, timeout: float) -> CriticalPointSearchResult | None:
    """Return None if no closed form is found. Raise TimeoutError after `timeout` seconds of CPU time.

    The parameters must have integer shapes.
    """
    calls = form.expr.atoms(sp.Function)
    if any(call.func in PRIMITIVES and PRIMITIVES[call.func].is_user_defined for call in calls):
        return None  # registered functions do not exist in the subprocess
    scalar_by_entry = _map_parameter_entries_to_symbols(form)
    expr = unroll_reductions_within_spans(
        form.expr, [span for array in form.parameters for span in array.axes], {}
    )
    if any(
        form.depends_on_parameters(reference) and reference not in scalar_by_entry
        for reference in find_references(expr)
    ):
        return None
    signs = dict.fromkeys(form.sizes, 1) | get_declared_signs(form)
    for entry, scalar in scalar_by_entry.items():
        if get_reference_name(entry) in signs:
            signs[scalar.name] = signs[get_reference_name(entry)]
    names = tuple(scalar.name for scalar in scalar_by_entry.values())
    expr = substitute_subexpressions(expr, scalar_by_entry)
    return call_with_cpu_timeout(timeout, find_critical_points, expr, names, signs)


def split_coordinates_by_parameter(form: IndexForm, coordinates: tuple[sp.Expr, ...]) -> dict[str, sp.Expr]:
    """Convert flat `coordinates` to a scalar or a matrix for each parameter, in the user's symbols."""
    replacements = {scalar: entry for entry, scalar in _map_parameter_entries_to_symbols(form).items()}
    name_generator = form.name_generator.copy()
    vector = sp.Tuple(*coordinates)
    for period_count in sp.ordered(vector.free_symbols & vector.atoms(sp.Dummy)):
        replacements[period_count] = sp.Symbol(name_generator.generate_name("k", "m"), integer=True)
    symbols = UserSymbolMapper(form, form.arrays, {})
    values = [
        value
        if value.is_number
        else symbols.convert_index_formula(substitute_subexpressions(value, replacements))
        for value in coordinates
    ]
    point = {}
    for array in form.parameters:
        entries = values[form.layout.slices[array.name]]
        if array.axes:
            point[array.name] = sp.Matrix(entries).reshape(array.shape[0], len(entries) // array.shape[0])
        else:
            point[array.name] = entries[0]
    return point


def _map_parameter_entries_to_symbols(form: IndexForm) -> dict[sp.Expr, sp.Symbol]:
    """Return a scalar symbol for each entry of each parameter, in the order of the flat vector."""
    entries = (
        make_entry(array.name, *subscripts)
        for array in form.parameters
        for subscripts in itertools.product(*(range(first, last + 1) for first, last in array.axes))
    )
    return {entry: make_scalar(str(entry)) for entry in entries}
