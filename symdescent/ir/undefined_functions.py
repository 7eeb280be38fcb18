"""Functions that have only a name, such as `sympy.Function("f")`. They have derivatives, but no values."""

import sympy as sp
from sympy.core.function import AppliedUndef

from symdescent.ir.primitives import PRIMITIVES

SUBSCRIPT_DIGITS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


def is_undefined_call(expr: sp.Basic) -> bool:
    return isinstance(expr, AppliedUndef) and expr.func not in PRIMITIVES


def compute_undefined_partials(call: AppliedUndef) -> tuple[sp.Expr, ...]:
    """Each partial derivative is another undefined function, which records its origin."""
    function = getattr(call.func, "original_function", call.func)
    argument_indices = getattr(call.func, "argument_indices", ())
    partials = []
    for index in range(len(call.args)):
        indices = tuple(sorted((*argument_indices, index)))
        operators = "".join(f"∂{position + 1}" for position in indices).translate(SUBSCRIPT_DIGITS)
        partial = sp.Function(f"{operators}{function}", original_function=function, argument_indices=indices)
        partials.append(partial(*call.args))
    return tuple(partials)


def is_undefined_partial(expr: sp.Basic) -> bool:
    return hasattr(expr.func, "original_function")


def convert_to_sympy_derivative(partial: sp.FunctionClass, arguments: list[sp.Expr]) -> sp.Expr:
    """`Derivative(f(x), x)` by an argument that is a symbol of its own, and `Subs` of one by any other."""
    placeholders: dict[sp.Dummy, sp.Expr] = {}
    variables = list(arguments)
    for index in dict.fromkeys(partial.argument_indices):
        argument, other_arguments = arguments[index], sp.Tuple(*arguments[:index], *arguments[index + 1 :])
        if not isinstance(argument, sp.Symbol) or other_arguments.has(argument):
            variables[index] = sp.Dummy("xi")
            placeholders[variables[index]] = argument
    derivative = sp.Derivative(
        partial.original_function(*variables), *(variables[index] for index in partial.argument_indices)
    )
    return (
        sp.Subs(derivative, tuple(placeholders), tuple(placeholders.values())) if placeholders else derivative
    )
