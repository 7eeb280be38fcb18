"""The commands, their options and their help. Values stay text here, and nothing heavy is imported."""

import argparse
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from symdescent import __version__
from symdescent.errors import Error

Arguments = argparse.Namespace

_REPEATABLE: dict[str, Any] = {"action": "append"}
_FLAG: dict[str, Any] = {"action": "store_true"}
# Each option once: its metavar, its help text, and further keywords for argparse.
_OPTIONS: dict[str, tuple[str | None, str, dict[str, Any]]] = {
    "wrt": ("a,b", "the parameters. Without data, they are all the symbols", _REPEATABLE),
    "shapes": ("X=n,d,w=d", "the shapes of arrays, where the data and @ do not say", _REPEATABLE),
    "data": (
        "FILE",
        "a table (CSV, TSV, Excel, Parquet) or arrays (NPY, NPZ); - is standard input",
        _REPEATABLE,
    ),
    "set": ("lambda=0.1", "numbers, or arrays such as x=[1,2,3]", _REPEATABLE),
    "columns": ("X=u,v,y=w", "arrays built from columns. * stands for all the unused columns", _REPEATABLE),
    "start": ("a=1,b=2", "the initial point, by name or in order. One number fills an array", _REPEATABLE),
    "bounds": ("a=0:,b=-1:1", "the lower and the upper bound. Either may be omitted", _REPEATABLE),
    "fixed": ("b=2", "parameters with constant values", _REPEATABLE),
    "method": (
        "NAME",
        "auto (the default), newton, lbfgs, bfgs, cg, lm, direct, proximal, fista, gd, sgd, momentum, "
        "nesterov, adagrad, rmsprop, adadelta, adam, adamw, adamax, nadam, amsgrad or lion. "
        'Options go in brackets: "adam(beta1=0.8)"',
        {},
    ),
    "lr": ("RATE", 'the learning rate: a number, or a schedule such as "0.1/sqrt(k)"', {}),
    "batch-size": ("N", "rows in each step of a first-order method", {"type": int}),
    "epochs": ("N", "passes over the rows", {"type": int}),
    "replace": (None, "sample the rows with replacement", _FLAG),
    "resume-from": ("FILE", "continue the run that --save wrote", {}),
    "validation-data": ("FILE", "another table, on which the cost is also recorded", _REPEATABLE),
    "max-stall-epochs": ("N", "stop after N epochs without a lower validation cost", {"type": int}),
    "no-safeguard": (None, "take the plain Newton step", _FLAG),
    "max-iter": ("N", "the maximum number of steps", {"type": int}),
    "tol": ("NUMBER", "the tolerance. 0 runs exactly --max-iter steps", {"type": float}),
    "stop": ("RULE", "gradient, cost or step: stop when that, or its change, is below --tol", {}),
    "seed": ("N", "the random seed (default: 0)", {"type": int}),
    "sigma": ("ERRORS", "each row's known error: a column, a formula of columns or a number", {}),
    "scale-errors": (None, "treat --sigma as relative", _FLAG),
    "loss": ("LOSS", "huber, soft_l1, cauchy, tukey, or a formula in the residual r", {}),
    "scale": ("NUMBER", "the scale of the inlier residuals, for --loss", {"type": float}),
    "by": ("COLUMN", "one fit for each value in this column", {}),
    "of": (
        "WHAT",
        "gradient (the default), hessian, row-gradient, newton or taylor",
        {"choices": ["gradient", "hessian", "row-gradient", "newton", "taylor"]},
    ),
    "taylor": ("ORDER", "derive the Taylor polynomial about --at", {"type": int}),
    "at": ("x=0,y=pi", "the centre of the Taylor polynomial: numbers or symbols", _REPEATABLE),
    "convexity": (None, "whether the cost is convex, and why", _FLAG),
    "critical-points": (None, "where the gradient is 0, in closed form", _FLAG),
    "code": (
        "LANGUAGE",
        "print only source code for the cost and its derivatives: numpy, jax, torch or c",
        {"choices": ["numpy", "jax", "torch", "c"]},
    ),
    "verbose": (None, "also print the derivation, the update rule and the iterates", _FLAG),
    "latex": (None, "print LaTeX, for a document that uses amsmath", _FLAG),
    "json": (None, "print the result's fields as JSON, with null for NaN and infinity", _FLAG),
    "report": ("FILE", "also write a .html page or a .tex document", {}),
    "save": ("FILE", "also write the whole result, for sd.load_result", {}),
}
_DATA_OPTIONS, _PARAMETER_OPTIONS = "data set columns", "start bounds fixed"
_COMMANDS: dict[str, tuple[str, dict[str, str]]] = {
    "derive": (
        "differentiate a cost, step by step",
        {
            "the cost": f"wrt shapes {_DATA_OPTIONS}",
            "what to derive": "of taylor at convexity critical-points",
            "output": "latex json report code",
        },
    ),
    "minimize": (
        "find the minimum of a cost",
        {
            "the cost": f"wrt shapes {_DATA_OPTIONS}",
            "the parameters": _PARAMETER_OPTIONS,
            "the method": "method lr batch-size epochs replace max-iter tol stop seed",
            "training": "resume-from validation-data max-stall-epochs",
            "output": "verbose latex json report save",
        },
    ),
    "root": (
        "solve equations by Newton's method",
        {
            "the equations": f"wrt shapes {_DATA_OPTIONS}",
            "the unknowns": _PARAMETER_OPTIONS,
            "the method": "no-safeguard max-iter tol stop seed",
            "output": "verbose latex json report save",
        },
    ),
    "fit": (
        "fit a model to a file, with error bars",
        {
            "the data": "data set columns by sigma scale-errors loss scale",
            "the parameters": f"{_PARAMETER_OPTIONS} max-iter seed",
            "output": "verbose latex json report save",
        },
    ),
    "mle": (
        "minimise a negative log-likelihood, with error bars",
        {
            "the cost": "wrt shapes data set columns by",
            "the parameters": f"{_PARAMETER_OPTIONS} method max-iter seed",
            "output": "verbose latex json report save",
        },
    ),
}
EXAMPLES = {
    "derive": [
        '"(1 - a)^2 + 100*(b - a^2)^2" --of hessian',
        '"norm(X @ w - y)^2 + lambda*norm(w)^2" --wrt w --latex',
        '"log(x)" --taylor 3 --at x=1',
        '"norm(X @ w - y)^2" --wrt w --code jax',
    ],
    "minimize": [
        '"(1 - a)^2 + 100*(b - a^2)^2" --start a=-1.2,b=1',
        '"(3*t - 6)^2" --start t=0 --method gd --lr 0.05 --max-iter 10 --tol 0 --verbose',
        '"norm(X @ w + b - y)^2 + lambda*norm(w)^2" --wrt w,b --set lambda=100 \\\n'
        '      --data stackloss.csv --columns "y=stackloss,X=*"',
        '"norm(X @ w + b - y)^2 + lambda*norm(w, 1)" --wrt w,b --set lambda=200 \\\n'
        '      --data stackloss.csv --columns "y=stackloss,X=*"',
    ],
    "root": ['"x^2 = 2" --start x=1 --verbose', '"x^2 + y^2 = 25" "x - y = 1" --start x=5,y=1'],
    "fit": [
        '"foodexp = a*income^b" engel.csv',
        '"foodexp = a*income^b" engel.csv --loss huber --json',
    ],
    "mle": ['"sum(log(b*income) + foodexp/(b*income))" engel.csv'],
}
_HELP_NOTES = """\
In a formula, ^ is a power, @ a matrix product, and sum, mean and norm run over the rows.
Backticks quote a name, as in '`Time (s)`'.
The exit code is 0 if the run did what was asked, 1 if it did not converge, and 2 for bad input."""
_OPTION_PATTERN = re.compile(r"-h|--|--[A-Za-z][\w-]*(=.*)?", re.DOTALL)


def parse_arguments(argv: Sequence[str]) -> Arguments:
    """The result has an attribute for every option of every command. An absent option is None or False."""
    # argparse would parse -x^2 or -1,2 as an option, unless a space precedes it.
    escaped_arguments = [
        f" {argument}" if argument[:1] == "-" and not _OPTION_PATTERN.fullmatch(argument) else argument
        for argument in argv
    ]
    namespace, unknown_arguments = _build_parser().parse_known_args(escaped_arguments or ["--help"])
    if unknown_arguments:
        hint = (
            ""
            if unknown_arguments[0].startswith("--")
            else " Put a formula in quotes, and join values with commas."
        )
        raise Error(
            f"{namespace.command} does not take {unknown_arguments[0].strip()!r}.{hint} "
            "Its --help lists the options."
        )
    return Arguments(**{name.replace("-", "_"): None for name in (*_OPTIONS, "file")} | vars(namespace))


def rewrite_keywords_as_options(message: str) -> str:
    """A message of the library, with each keyword that it names spelled as an option.

    >>> rewrite_keywords_as_options("Raise max_iter, or use method='auto'.")
    'Raise --max-iter, or use --method auto.'
    """
    first_line, *quoted_lines = message.split("\n")
    for pattern, replacement in _MESSAGE_SUBSTITUTIONS:
        first_line = re.sub(pattern, replacement, first_line)
    return "\n".join([first_line, *quoted_lines])


_MESSAGE_SUBSTITUTIONS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"Pass data=\{'(.*?)': \.\.\.\}", r"Give --data FILE or --set \1=VALUE"),
    (r"columns=\{'x': 0, 'y': 1\}", "--columns x=0,y=1"),
    (r"Add it to the data", "Give it with --set or --columns"),
    (r"\b(with|in) wrt\b", r"\1 --wrt"),
    (r"\b(?:the keys of|in) start\b", lambda match: "in --start" if match[0][0] == "i" else "--start"),
    (r"\b(method|stop|loss|tol|seed)=(?:'(\w+)'|([\d.e-]*\d))", r"--\1 \2\3"),
    (
        r"(?<![\w'(])(max_iter|batch_size|scale_errors|resume_from|validation_data|max_stall_epochs)\b(?![')])",
        lambda match: "--" + match[0].replace("_", "-"),
    ),
    (
        rf"^({'|'.join(_OPTIONS)}) (?=gives|has|must|goes|is one)",
        r"--\1 ",
    ),
    (r"\bsd\.minimize\b", "symdescent minimize"),
    (r"\bsd\.(\w+)\(\)", lambda match: f"--method {match[1].lower()}"),
    (r"\blr='(.*?)'", r'--lr "\1"'),
    (r"\bkeep lr\b", "keep --lr"),
]


def _strip_space_before_leading_dash(argument: str) -> str:
    return argument[1:] if argument.startswith(" -") else argument


def _build_parser() -> argparse.ArgumentParser:
    parser_settings: dict[str, Any] = {
        "formatter_class": functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=26),
        "allow_abbrev": False,
    }
    parser = argparse.ArgumentParser(
        "symdescent",
        description="Write the cost as mathematics. Get its derivation and its minimum.",
        epilog=_format_epilog({name: lines[:1] for name, lines in EXAMPLES.items()})
        + "\n`symdescent COMMAND --help` lists the options.",
        **parser_settings,
    )
    parser.add_argument("--version", action="version", version=f"symdescent {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, (summary, groups) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_format_epilog({name: EXAMPLES[name]}),
            **parser_settings,
        )
        command.usage = f"%(prog)s {_add_positional_arguments(command, name)} [options]"
        for title, options in groups.items():
            group = command.add_argument_group(title)
            for option in options.split():
                metavar, help_text, settings = _OPTIONS[option]
                value_settings: dict[str, Any] = (
                    {"metavar": metavar, "type": _strip_space_before_leading_dash} if metavar else {}
                )
                group.add_argument(f"--{option}", help=help_text, **value_settings | settings)
    return parser


def _add_positional_arguments(command: argparse.ArgumentParser, name: str) -> str:
    """Add the positional arguments of `name`, and return their usage text."""
    add_argument = functools.partial(command.add_argument, type=_strip_space_before_leading_dash)
    if name == "root":
        add_argument(
            "formula", metavar="EXPR", nargs="+", help='"left = right", or an expression that is to be 0'
        )
        return "EXPR [EXPR ...]"
    if name in ("derive", "minimize"):
        add_argument("formula", metavar="EXPR", help="the cost, in quotes")
        return "EXPR"
    operand, example = ("MODEL", '"y = a*exp(-b*x)"') if name == "fit" else ("EXPR", '"sum(m - k*log(m))"')
    add_argument(
        "formula", metavar=operand, help=f"such as {example}. Names that are not columns are parameters"
    )
    add_argument("file", metavar="FILE", help=_OPTIONS["data"][1])
    return f"{operand} FILE"


def _format_epilog(examples: dict[str, list[str]]) -> str:
    lines = [
        f"  symdescent {name} {line}" for name, command_lines in examples.items() for line in command_lines
    ]
    return "\n".join(["examples:", *lines, "", _HELP_NOTES])
