"""Coverage-guided fuzzing of the text notation: any outcome but a cost or `sd.Error` is a fault.

    pip install atheris
    python tests/fuzz_text.py -max_total_time=600 -timeout=10 -rss_limit_mb=1500 -max_len=400 CORPUS_DIRECTORY

`python tests/fuzz_text.py --show FILE` prints the text that a saved input encodes.
"""

import contextlib
import sys
from pathlib import Path

import atheris
import sympy as sp

import symdescent as sd
from symdescent.ir import text_functions

with atheris.instrument_imports(include=["symdescent.frontend.parser"]):
    from symdescent.frontend import parser

LEAVES = [
    "x",
    "y",
    "a",
    "0",
    "1",
    "2",
    "3",
    "10",
    "200",
    "-1",
    "(1/2)",
    "(1/3)",
    "(-7/3)",
    "0.5",
    "0.0",
    "1000.0",
    "1e300",
    "1e-300",
    "999999999",
    "10^999",
    "pi",
    "True",
]
FORMS = [
    *(
        f"(#{operator}#)"
        for operator in ["+", "-", "*", "/", "^", "%", "@", "<", "==", " and ", " or "] + [*"+*/^"] * 4
    ),
    *["(-#)", "(not #)", "(#).T", "w[#]", "(#)[#]", "sum(#)", "mean(#)", "norm(#,#)", "where(#,#,#)"],
    *["sum(#,(x,#,#))", "prod(#,(x,#,#))", "Piecewise((#,#),(#,#))", *["exp(#)", "log(#)", "sqrt(#)"] * 4],
    *(
        f"{name}({','.join('#' * text_functions.find_text_function(name).arity[0])})"
        for name in text_functions.list_text_function_names()
        if not name.startswith("arc")
    ),
]


def generate_expression(choices, depth=0):
    choice = next(choices, 0)
    if choice < 256 - len(FORMS) or depth > 30:
        return LEAVES[choice % len(LEAVES)]
    first, *rest = FORMS[255 - choice].split("#")
    return first + "".join(generate_expression(choices, depth + 1) + piece for piece in rest)


def decode_source(content):
    """The bytes as text or, after an odd first byte, as choices in the grammar, which always parse."""
    if content[:1] and content[0] % 2:
        return generate_expression(iter(content[1:]))
    return content[1:].decode(errors="replace")


def check_input(content):
    source = decode_source(content)
    with contextlib.suppress(sd.Error):
        assert isinstance(parser.parse_equation(source)[1], sp.Expr)
    with contextlib.suppress(sd.Error):
        assert sd.Cost(source).compile().source
    with contextlib.suppress(sd.Error):
        assert all(isinstance(size, sp.Expr) for size in parser.parse_shape(source))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--show"]:
        print(decode_source(Path(sys.argv[2]).read_bytes()))
    else:
        atheris.Setup(sys.argv, check_input)
        atheris.Fuzz()
