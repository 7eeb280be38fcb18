"""Registers a user-defined function as a primitive."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Literal

import sympy as sp

from symdescent.api import binding
from symdescent.backends.cpu import user_functions
from symdescent.backends.cpu.user_functions import NumericFunction
from symdescent.errors import Error
from symdescent.frontend.parser import calls
from symdescent.ir import primitives
from symdescent.ir.traversal import substitute_subexpressions
from symdescent.transforms.stability import stabilize_expression

type DerivativeRule = Callable[..., sp.Expr | Sequence[sp.Expr]]

# SymPy's derivatives by an order or a shape, as of lowergamma(a, x) by a, are often in these terms.
_UNCOMPUTABLE_TYPES = (sp.Derivative, sp.Integral, sp.Sum, sp.meijerg, sp.hyper)


def register_function(
    function: sp.FunctionClass,
    derivative: DerivativeRule | None = None,
    numeric: NumericFunction | None = None,
    *,
    curvature: Literal["convex", "concave"] | None = None,
    slope: Literal["rising", "falling"] | None = None,
) -> sp.FunctionClass:
    """Let costs use a `sympy.Function`, in SymPy and, by its name, in text. Returns the function.

    `derivative` maps SymPy arguments to the derivative, or to a list of partial derivatives; it defaults to
    the class's `fdiff`. `numeric` maps floats to a float; it defaults to the class's `_imp_`. Numba compiles
    it where it can, and where it raises the value is NaN. `curvature` and `slope` inform `convexity()`.

    >>> import math, sympy as sp, symdescent as sd
    >>> bump = sp.Function("bump")
    >>> _ = sd.register_function(bump, lambda x: -2 * x * bump(x), lambda x: math.exp(-x * x))
    >>> sd.Cost("bump(a - 1)").compile().hessian([1.0])
    array([[-2.]])
    """
    if not isinstance(function, sp.FunctionClass):
        raise Error(f"Expected a SymPy function such as sympy.Function('f'), not {function!r}.")
    name, previous = function.__name__, primitives.PRIMITIVES.get(function)
    # A class that is defined again, as in a notebook, is a new version: older costs keep the older one.
    versions = [
        primitive.function
        for primitive in primitives.PRIMITIVES.values()
        if primitive.is_user_defined and primitive.text_names == name
    ]
    if not versions and (
        previous or function in primitives.FUNCTION_ALIASES or calls.is_known_function(name)
    ):
        raise Error(f"{name} is built in. Give your function another name.")
    numeric = numeric or getattr(function, "_imp_", None)
    if not callable(numeric):
        raise Error(f"{name} has no numeric form. Pass numeric=, a Python function from floats to a float.")
    if curvature not in (None, "convex", "concave"):
        raise Error(f"The curvature of {name} must be 'convex', 'concave' or None, not {curvature!r}.")
    if slope not in (None, "rising", "falling"):
        raise Error(f"The slope of {name} must be 'rising', 'falling' or None, not {slope!r}.")
    arity = _infer_function_arity(function, numeric)
    placeholders = sp.symbols(f"x:{arity}", real=True)
    partials = _derive_partials(function, derivative, placeholders)
    if previous and (previous.arity[0] != arity or previous.derivative(*placeholders) != partials):
        raise Error(f"{name} is already registered with another derivative. Give the new one another name.")
    _check_numeric_function_call(name, numeric, arity)

    def substitute_into_partials(*arguments: sp.Expr) -> tuple[sp.Expr, ...]:
        replacements = dict(zip(placeholders, arguments, strict=True))
        return substitute_subexpressions(sp.Tuple(*partials), replacements).args

    version = versions.index(function) if previous else len(versions)
    user_functions.compile_and_register_user_function(function, f"{name}/{arity}/{version}", numeric, arity)
    primitives.PRIMITIVES[function] = primitives.Primitive(
        function,
        substitute_into_partials,
        text_names=name,
        arity=(arity, arity),
        curvature=curvature,
        monotonicity=slope,
        is_user_defined=True,
    )
    binding.clear_text_caches()  # text that is already parsed may now call the new function
    return function


def _infer_function_arity(function: sp.FunctionClass, numeric: NumericFunction) -> int:
    if function.nargs.is_FiniteSet:
        return int(min(function.nargs))
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        required_count = sum(
            parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
            for parameter in inspect.signature(numeric).parameters.values()
        )
        return getattr(numeric, "nin", required_count) or 1
    return getattr(numeric, "nin", 1)


def _derive_partials(
    function: sp.FunctionClass, derivative: DerivativeRule | None, placeholders: Sequence[sp.Symbol]
) -> tuple[sp.Expr, ...]:
    """The stabilized partial derivatives, with NaN for those that no kernel can compute."""
    name, call = function.__name__, function(*placeholders)
    try:
        result = derivative(*placeholders) if derivative else list(map(call.diff, placeholders))
        results = result if isinstance(result, list | tuple) else [result]
        partials = [sp.sympify(partial, strict=True) for partial in results]
    except (TypeError, sp.SympifyError) as error:
        raise Error(
            f"The derivative of {name} must map SymPy symbols to SymPy expressions: {error}"
        ) from None
    if len(partials) != len(placeholders):
        raise Error(
            f"{name} takes {len(placeholders)} arguments, but has {len(partials)} partial derivatives. "
            "Return one for each argument."
        )
    if all(partial.has(*_UNCOMPUTABLE_TYPES) for partial in partials):
        raise Error(f"{name} has no derivative. Pass derivative=, or define fdiff in its class.")
    if free_symbols := sp.Tuple(*partials).free_symbols - set(placeholders):
        raise Error(
            f"The derivative of {name} contains the free symbol {min(map(str, free_symbols))}. "
            f"Make it an argument of {name}."
        )
    return tuple(
        sp.nan if partial.has(*_UNCOMPUTABLE_TYPES) else stabilize_expression(partial)[0]
        for partial in partials
    )


def _check_numeric_function_call(name: str, numeric: NumericFunction, arity: int) -> None:
    """A kernel turns exceptions into NaN, so programming errors are reported here."""
    try:
        numeric(*[1.0] * arity)
    except ArithmeticError, ValueError:
        pass  # 1 may be outside the domain
    except Exception as error:
        raise Error(
            f"The numeric form of {name} fails when called with {arity} float(s): {error!r}"
        ) from error
