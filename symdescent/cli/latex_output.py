"""The output of `--latex`: a fragment for the body of a document that needs only amsmath."""

import math
from collections.abc import Mapping

import numpy as np
import sympy as sp

from symdescent.api.result import Result, specialize_cost_to_problem_shapes
from symdescent.api.root_finding import Root
from symdescent.fitting.groups import Groups
from symdescent.fitting.results import Estimate, Fit
from symdescent.printing.latex import format_latex, format_latex_name

type NamedValues = Mapping[str, float | np.ndarray]

_VALUE_DIGIT_COUNT, _ERROR_DIGIT_COUNT = 7, 3


def format_result_latex(result: Result | Groups) -> str:
    """The model or the derivation, the status, and the parameters with any standard errors."""
    if isinstance(result, Groups):
        return "\n\n".join(_format_group_status_and_parameters(result, index) for index in range(len(result)))
    lines = []
    if isinstance(result, Fit):
        lines.append(rf"\[ {format_latex(result.model.left)} = {format_latex(result.model.right)} \]")
    elif not isinstance(result, Root):
        lines.append(specialize_cost_to_problem_shapes(result.cost, result.problem).derivation().latex())
    lines.append(rf"\noindent Status: ${format_latex_name(result.status)}$.")
    lines.append(_format_parameters(result.params, result.stderr if isinstance(result, Estimate) else {}))
    return "\n".join(lines)


def _format_group_status_and_parameters(result: Groups, index: int) -> str:
    label = format_latex_name(f"{result.by} = {result.groups[index]}: {result.status[index]}")
    values = {name: array[index] for name, array in result.params.items()}
    errors = {name: array[index] for name, array in result.stderr.items()}
    return f"\\noindent ${label}$\n{_format_parameters(values, errors)}"


def _format_parameters(values: NamedValues, errors: NamedValues) -> str:
    rows = []
    for name, value in values.items():
        row = f"{format_latex_name(name)} &= {_format_number_or_matrix(value, _VALUE_DIGIT_COUNT)}"
        if np.isfinite(errors.get(name, math.nan)).any():
            row += rf" \pm {_format_number_or_matrix(errors[name], _ERROR_DIGIT_COUNT)}"
        rows.append(row)
    return "\\begin{align*}\n" + " \\\\\n".join(rows) + "\n\\end{align*}"


def _format_number_or_matrix(value: float | np.ndarray, digit_count: int) -> str:
    array = np.asarray(value)
    if array.ndim == 0:
        return (
            sp.latex(sp.Float(float(array), digit_count), mul_symbol="times")
            if np.isfinite(array)
            else r"\text{--}"
        )
    rows = [
        " & ".join(_format_number_or_matrix(entry, digit_count) for entry in np.ravel(row)) for row in array
    ]
    alignments = "r" * np.size(array[0])  # bmatrix allows only ten columns
    return rf"\left[\begin{{array}}{{{alignments}}} " + r" \\ ".join(rows) + r" \end{array}\right]"
