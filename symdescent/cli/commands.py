"""Each command as a call of the library."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import symdescent as sd
from symdescent.cli import option_values
from symdescent.cli.arguments import Arguments
from symdescent.data import Data
from symdescent.errors import Error
from symdescent.frontend.parser.tokenizer import tokenize_source
lazy from symdescent.api.analysis import Convexity, CriticalPoints
lazy from symdescent.api.problem_builder import build_problem
lazy from symdescent.api.result import Result, specialize_cost_to_problem_shapes
lazy from symdescent.fitting.groups import Groups
lazy from symdescent.printing.derivations import Derivation

# The library takes the values of these options exactly as argparse returns them.
_PASSTHROUGH_OPTIONS = (
    "batch_size", "epochs", "replace", "max_iter", "tol", "stop", "seed", "verbose",
    "sigma", "scale_errors", "loss", "scale", "by", "validation_data", "max_stall_epochs",
)  # fmt: skip
_OPTION_PARSERS: dict[str, Callable[[list[str]], object]] = {
    "wrt": option_values.parse_names,
    "shapes": option_values.parse_shapes,
    "start": option_values.parse_start,
    "bounds": option_values.parse_bounds,
    "fixed": functools.partial(option_values.parse_named_numbers_and_arrays, "fixed"),
}


class DeriveResult(NamedTuple):
    """A field is None if the command did not request it."""

    cost: sd.Cost
    derivation: Derivation | None
    taylor: Derivation | None
    convexity: Convexity | None
    critical_points: CriticalPoints | None

    @property
    def derivations(self) -> list[Derivation]:
        return [derivation for derivation in (self.derivation, self.taylor) if derivation is not None]


def validate_report_option(args: Arguments) -> None:
    if not args.report:
        return
    if not args.report.lower().endswith((".html", ".htm", ".tex")):
        raise Error(f"--report writes a .html page or a .tex document, and {args.report!r} is neither.")
    if not Path(args.report).parent.is_dir():
        raise Error(f"--report cannot write {args.report!r}, because its directory does not exist.")
    if args.by:
        raise Error("--report describes one fit, and --by makes several. Use --json for all their fields.")
    if not (_is_derivation_requested(args) or args.at):
        raise Error("--report writes the derivation. Add --of gradient, or use --latex for the rest.")


def validate_save_option(args: Arguments) -> None:
    if args.save is None:
        return
    target = Path(args.save).expanduser().resolve()
    if args.save == "-" or target.is_dir():
        raise Error(f"--save needs the name of a file, not {args.save!r}.")
    if not target.parent.is_dir():
        raise Error(f"--save cannot write {args.save!r}, because its directory does not exist.")
    if any(
        name and Path(name).resolve() == target
        for name in (args.file, args.report, *(args.data or ()), *(args.validation_data or ()))
    ):
        raise Error(f"--save would overwrite {args.save!r}, which this command also uses. Give another name.")


def run_solver_command(args: Arguments) -> Result | Groups:
    """Call `minimize`, `root`, `fit` or `mle`."""
    return getattr(sd, args.command)(args.formula, **_build_keyword_arguments(args))


def _build_cost(args: Arguments) -> sd.Cost:
    keywords = _build_keyword_arguments(args)
    cost = sd.Cost(args.formula, keywords.pop("wrt", None), keywords.pop("shapes", None))
    if keywords:  # the data determine which names are arrays
        cost = specialize_cost_to_problem_shapes(cost, build_problem(cost, **keywords))
    return cost


def generate_requested_code(args: Arguments) -> str:
    for name in ("of", "taylor", "at", "convexity", "critical_points", "latex", "json", "report"):
        if getattr(args, name) not in (None, False):
            raise Error(f"--code prints only source code. Run --{name.replace('_', '-')} separately.")
    return _build_cost(args).generate_code(args.code)


def run_derive_command(args: Arguments) -> DeriveResult:
    if (args.taylor is not None or args.of == "taylor") != bool(args.at):
        raise Error("--taylor and --at go together, as in --taylor 2 --at x=0.")
    cost = _build_cost(args)
    derivation = taylor = None
    if _is_derivation_requested(args):
        derivation = cost.derivation((args.of or "gradient").replace("-", " "))
    if args.at:
        center = option_values.parse_assignments("at", args.at, "x=0,y=pi/2")
        taylor = cost.derivation("taylor", at=center, order=args.taylor)
    convexity = cost.convexity() if args.convexity else None
    critical_points = cost.critical_points() if args.critical_points else None
    return DeriveResult(cost, derivation, taylor, convexity, critical_points)


def _is_derivation_requested(args: Arguments) -> bool:
    """Whether to derive anything besides the Taylor polynomial."""
    return args.of not in (None, "taylor") or not (args.at or args.convexity or args.critical_points)


def _build_keyword_arguments(args: Arguments) -> dict[str, Any]:
    """Only the options on the command line, so that the library's defaults apply to the others."""
    keywords = {
        name: value
        for name in _PASSTHROUGH_OPTIONS
        if (value := getattr(args, name)) is not None and value is not False
    }
    keywords |= {
        name: parse(lines) for name, parse in _OPTION_PARSERS.items() if (lines := getattr(args, name))
    }
    if args.method is not None or args.lr is not None:
        keywords["method"] = option_values.parse_method(args.method, args.lr)
    if args.resume_from is not None:
        keywords["resume_from"] = sd.load_result(args.resume_from)
    if args.no_safeguard:
        keywords["safeguard"] = False
    files = Data([args.file, args.data])
    used_names = _collect_formula_tokens_and_column_options(args)
    if args.file is not None or args.data or args.set:
        keywords["data"] = [files, _parse_and_check_set_option(args, used_names)]
    if args.columns:
        keywords["columns"] = option_values.parse_columns(args.columns, files.names, used_names)
    return keywords


def _collect_formula_tokens_and_column_options(args: Arguments) -> set[str]:
    formulas = args.formula if args.command == "root" else [args.formula]
    names = {token.text.strip("`") for formula in formulas for token in tokenize_source(formula)}
    return names | {args.by, args.sigma}


def _parse_and_check_set_option(
    args: Arguments, used_names: set[str]
) -> dict[str, option_values.NestedFloats]:
    """Reject an unused constant: if it is misspelt, the intended name would become a parameter."""
    constants = option_values.parse_named_numbers_and_arrays("set", args.set or ())
    option_text = " ".join(["n", args.sigma or "", *(args.columns or ()), *(args.shapes or ())])
    if unused_names := constants.keys() - used_names - set(re.findall(r"\w+", option_text)):
        raise Error(f"--set gives {min(unused_names)}, which is not in the formula. Check its spelling.")
    return constants
