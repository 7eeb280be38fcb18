"""The scalar functions that a text cost can call: the named primitives, and shorthands for them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import sympy as sp
from sympy.codegen import cfunctions

from symdescent.ir.primitives import FUNCTION_ALIASES, PRIMITIVES, apply_unevaluated, build_digamma
from symdescent.ir.special_functions import Softplus
from symdescent.ir.validation import check_argument_count


class TextFunction(NamedTuple):
    """A call with the wrong number of arguments raises `sd.Error`."""

    name: str
    build: Callable[..., sp.Expr]
    arity: tuple[int, int] = (1, 1)

    def __call__(self, *arguments: sp.Expr) -> sp.Expr:
        check_argument_count(self.name, self.arity, len(arguments))
        return self.build(*arguments)


def _build_log(x: sp.Expr, base: sp.Expr | None = None) -> sp.Expr:
    logarithm = apply_unevaluated(sp.log, x)
    return logarithm if base is None else logarithm / apply_unevaluated(sp.log, base)


def _build_clip(x: sp.Expr, lower: sp.Expr, upper: sp.Expr) -> sp.Expr:
    return apply_unevaluated(sp.Min, apply_unevaluated(sp.Max, x, lower), upper)


def _collect_primitive_text_functions(*, is_user_defined: bool) -> dict[str, TextFunction]:
    return {
        name: TextFunction(name, functools.partial(apply_unevaluated, primitive.function), primitive.arity)
        for primitive in PRIMITIVES.values()
        if primitive.is_user_defined == is_user_defined
        for name in primitive.text_names.split()
    }


_SHORTHANDS = [
    TextFunction("log", _build_log, (1, 2)),
    TextFunction("ln", _build_log),
    TextFunction("log2", FUNCTION_ALIASES[cfunctions.log2]),
    TextFunction("log10", FUNCTION_ALIASES[cfunctions.log10]),
    TextFunction("sqrt", sp.sqrt),
    TextFunction("square", lambda x: x**2),
    TextFunction("pow", sp.Pow, (2, 2)),
    TextFunction("relu", lambda x: apply_unevaluated(sp.Max, 0, x)),
    TextFunction("clip", _build_clip, (3, 3)),
    TextFunction("logit", lambda p: _build_log(p) - _build_log(1 - p)),
    TextFunction("log_sigmoid", lambda z: -apply_unevaluated(Softplus, -z)),
    TextFunction("ndtr", lambda z: apply_unevaluated(sp.erfc, -z / sp.sqrt(2)) / 2),
    TextFunction("digamma", build_digamma),
    TextFunction("trigamma", FUNCTION_ALIASES[sp.trigamma]),
]
_BUILTIN_FUNCTIONS = {function.name: function for function in _SHORTHANDS}
_BUILTIN_FUNCTIONS |= _collect_primitive_text_functions(is_user_defined=False)


def find_text_function(name: str) -> TextFunction | None:
    return _BUILTIN_FUNCTIONS.get(name) or _collect_primitive_text_functions(is_user_defined=True).get(name)


def list_text_function_names() -> list[str]:
    return sorted(_BUILTIN_FUNCTIONS | _collect_primitive_text_functions(is_user_defined=True))
