"""Formats the result of a command as text, LaTeX or JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import sympy as sp

from symdescent.cli.arguments import Arguments, rewrite_keywords_as_options
from symdescent.cli.commands import DeriveResult
from symdescent.printing import document
lazy from symdescent.api.result import Result
lazy from symdescent.api.root_finding import Root
lazy from symdescent.cli.latex_output import format_result_latex
lazy from symdescent.fitting.groups import Groups
lazy from symdescent.fitting.results import Estimate, Fit
lazy from symdescent.printing.derivations import Derivation
lazy from symdescent.reporting import html_document, latex_document

type Fields = dict[str, object]

_RESULT_FIELDS = ("success", "status", "message", "params", "x", "fun", "nit")
_ESTIMATE_FIELDS = ("stderr", "cov", "corr", "aic", "dof", "rows", "columns", "unidentified", "on_bound")
_FIT_FIELDS = ("rss", "r2")
_HISTORY_FIELDS = ("k", "fun", "gradient_norm", "x")
_GROUP_FIELDS = (
    "by", "groups", "success", "status", "message", "messages", "params", "stderr", "x", "fun", "nit", "rows",
)  # fmt: skip
_HINT_REPLACEMENTS = {
    "more in .params": "more with --json",
    "see to_frame()": "see --json",
    "see params": "see --json",
}


def format_solver_output(result: Result | Groups, args: Arguments) -> str:
    if args.json:
        fields = (
            _collect_result_fields(result)
            if isinstance(result, Result)
            else _collect_attributes_as_dict(result, _GROUP_FIELDS)
        )
        if args.latex:
            fields["latex"] = format_result_latex(result)
        return format_json(fields)
    if args.latex:
        return format_result_latex(result)
    if isinstance(result, Result):
        result = dataclasses.replace(result, message=rewrite_keywords_as_options(result.message))
    text = str(result)
    for python_hint, option_hint in _HINT_REPLACEMENTS.items():
        text = text.replace(python_hint, option_hint)
    return text


def format_derive_output(result: DeriveResult, args: Arguments) -> str:
    if args.json:
        return format_json(_collect_derive_fields(result, args) | {"latex": _format_derive_latex(result)})
    if args.latex:
        return _format_derive_latex(result)
    parts = (*result.derivations, result.convexity, result.critical_points)
    return "\n\n".join(str(part) for part in parts if part is not None)


def write_derivation_report(derivations: list[Derivation], path: str) -> None:
    render_page = latex_document.render_page if path.lower().endswith(".tex") else html_document.render_page
    Path(path).write_text(render_page("Derivation", [*derivations]), "utf-8")


def format_json(fields: Mapping[str, object]) -> str:
    """One field per line. JSON has no NaN or infinity, so they are null.

    >>> print(format_json({"x": np.array([1, np.nan]), "fun": -np.inf}))
    {
      "x": [1.0, null],
      "fun": null
    }
    """
    lines = (
        f'  "{name}": {json.dumps(_convert_to_json_value(value), allow_nan=False)}'
        for name, value in fields.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}"


def _convert_to_json_value(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | sp.MatrixBase):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json_value, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def _format_derive_latex(result: DeriveResult) -> str:
    blocks: list[document.Block] = [*result.derivations]
    for analysis in (result.convexity, result.critical_points):
        if analysis is not None:
            blocks += analysis._build_document()
    return latex_document.render_fragment(blocks)


def _collect_attributes_as_dict(source: object, names: tuple[str, ...]) -> Fields:
    return {name: getattr(source, name) for name in names}


def _collect_result_fields(result: Result) -> Fields:
    fields = _collect_attributes_as_dict(result, _RESULT_FIELDS) | {
        "method": result.method.name,
        "reason": result.reason,
    }
    if isinstance(result, Root):
        fields["residuals"] = result.residuals
    if isinstance(result, Estimate):
        fields |= _collect_attributes_as_dict(result, _ESTIMATE_FIELDS) | {"confint": result.confint()}
    if isinstance(result, Fit):
        fields |= _collect_attributes_as_dict(result, _FIT_FIELDS)
    fields["history"] = _collect_attributes_as_dict(result.history, _HISTORY_FIELDS)
    return fields


def _collect_step_fields(derivation: Derivation) -> list[Fields]:
    return [_collect_attributes_as_dict(step, ("rule", "lhs", "rhs")) for step in derivation.steps]


def _collect_derive_fields(result: DeriveResult, args: Arguments) -> Fields:
    fields: Fields = {"cost": result.cost.expr}
    if (derivation := result.derivation) is not None:
        fields["parameters"] = result.cost.parameters
        fields["of"] = args.of or "gradient"
        fields["result"] = derivation.result
        fields["steps"] = _collect_step_fields(derivation)
    if result.taylor is not None:
        fields["taylor"] = result.taylor.result
        fields["taylor_steps"] = _collect_step_fields(result.taylor)
    if (convexity := result.convexity) is not None:
        fields["convexity"] = vars(convexity) | {"witness": convexity.witness and convexity.witness._asdict()}
    if result.critical_points is not None:
        fields["critical_points"] = [vars(point) for point in result.critical_points]
        fields["notes"] = result.critical_points.notes
    return fields
