"""The special functions in SymPy's code printers for C, JAX and PyTorch, in numerically stable forms."""

import functools
import math
import re
from collections.abc import Sequence

import sympy as sp
from sympy.printing.printer import Printer

_LOG_2, _SQRT_HALF = math.log(2), math.sqrt(0.5)
# z + φ(z)/Φ(z) by Laplace's continued fraction, which reaches float64 precision below -20.
_TAIL_GAP = functools.reduce(lambda tail, k: f"{k}.0 / ({tail} - {{0}})", range(10, 0, -1), "0.0")
_ARRAY_MILLS = f"{math.sqrt(2 / math.pi)} / special.erfcx(-{_SQRT_HALF} * {{0}})"
_C_TAIL = f"erfc(-{_SQRT_HALF} * {{0}})"
_C_MILLS = f"{math.sqrt(2 / math.pi)} * exp(-0.5 * {{0}} * {{0}}) / {_C_TAIL}"

# By text name. {0} and {1} are the arguments, `xp` is the array module, and `special` its special functions.
_ARRAY_TEMPLATES = {
    "softplus": "xp.logaddexp({0}, xp.zeros_like({0}))",
    "sigmoid": "special.expit({0})",
    "log1p": "xp.log1p({0})",
    "expm1": "xp.expm1({0})",
    "log1mexp": f"xp.where({{0}} < -{_LOG_2}, xp.log1p(-xp.exp({{0}})), xp.log(-xp.expm1({{0}})))",
    "logcosh": f"xp.where(abs({{0}}) > 20, abs({{0}}) - {_LOG_2}, xp.log1p(2 * xp.sinh({{0}} / 2) ** 2))",
    "logaddexp": "xp.logaddexp({0}, {1})",
    "hypot": "xp.hypot({0}, {1})",
    "xlogx": "special.xlogy({0}, {0})",
    "xlogy": "special.xlogy({0}, {1})",
    "log_ndtr": "special.log_ndtr({0})",
    "inverse_mills": _ARRAY_MILLS,
    "mills_gap": f"xp.where({{0}} > -20, {{0}} + {_ARRAY_MILLS}, {_TAIL_GAP})",
    "step": "(xp.sign({0}) + 1) / 2",
}
_C_TEMPLATES = {
    "softplus": "fmax({0}, 0.0) + log1p(exp(-fabs({0})))",
    "sigmoid": "exp(fmin({0}, 0.0)) / (1.0 + exp(-fabs({0})))",
    "log1p": "log1p({0})",
    "expm1": "expm1({0})",
    "log1mexp": f"{{0}} < -{_LOG_2} ? log1p(-exp({{0}})) : log(-expm1({{0}}))",
    "logcosh": f"fabs({{0}}) > 20 ? fabs({{0}}) - {_LOG_2} : log1p(2 * pow(sinh(0.5 * {{0}}), 2))",
    "logaddexp": f"fmax({{0}}, {{1}}) + ({{0}} == {{1}} ? {_LOG_2} : log1p(exp(-fabs({{0}} - {{1}}))))",
    "hypot": "hypot({0}, {1})",
    "xlogx": "{0} == 0 ? 0.0 : {0} * log({0})",
    "xlogy": "{0} == 0 ? 0.0 : {0} * log({1})",
    "log_ndtr": f"{{0}} > 0 ? log1p(-0.5 * erfc({_SQRT_HALF} * {{0}})) : "
    f"{{0}} > -20 ? log(0.5 * {_C_TAIL}) : "
    f"-0.5 * {{0}} * {{0}} - log({_TAIL_GAP} - {{0}}) - {math.log(2 * math.pi) / 2}",
    "inverse_mills": f"{{0}} > -20 ? {_C_MILLS} : {_TAIL_GAP} - {{0}}",
    "mills_gap": f"{{0}} > -20 ? {{0}} + {_C_MILLS} : {_TAIL_GAP}",
    "step": "{0} > 0 ? 1.0 : {0} < 0 ? 0.0 : {0} == 0 ? 0.5 : NAN",
}


def _fill_template(template: str, arguments: Sequence[str]) -> str:
    """A binary template applies to any number of arguments, since those functions are associative."""
    operands = [f"({argument})" for argument in arguments]
    if "{1}" not in template:
        return f"({template.format(*operands)})"
    return functools.reduce(lambda left, right: f"({template.format(left, right)})", operands)


def format_c_call(name: str, arguments: Sequence[sp.Expr], printer: Printer) -> str:
    return _fill_template(_C_TEMPLATES[name], list(map(printer._print, arguments)))


def format_array_call(
    name: str, arguments: Sequence[sp.Expr], printer: Printer, array_module: str, special_module: str
) -> str:
    modules = {"xp": array_module, "special": special_module}
    template = re.sub(
        r"\b(xp|special)(\.\w+)",
        lambda match: printer._module_format(modules[match[1]] + match[2]),
        _ARRAY_TEMPLATES[name],
    )
    sources = list(map(printer._print, arguments))
    if array_module == "torch":  # its functions reject Python numbers
        convert, dtype = printer._module_format("torch.tensor"), printer._module_format(printer.dtype)
        sources = [
            f"{convert}({float(argument)!r}, dtype={dtype})" if argument.is_number else source
            for argument, source in zip(arguments, sources, strict=True)
        ]
    return _fill_template(template, sources)
