"""Builds the expression for a call such as `exp(x)` or `sum(r^2, axis=0)`."""

import functools
import sys
from collections.abc import Callable

import sympy as sp

from symdescent.errors import Error
from symdescent.frontend import notation
from symdescent.frontend.parser import builders, limits
from symdescent.frontend.parser.builders import ParsedValue, coerce_to_condition, coerce_to_numeric_expression
from symdescent.frontend.parser.suggestions import suggest_function_name
from symdescent.frontend.parser.tokenizer import sanitize_for_message
from symdescent.ir import text_functions


class _InvalidArgumentsError(TypeError):
    """The arguments do not fit the function, as when there are too many."""


def _parse_axis(value: ParsedValue | None) -> int | None:
    if value is None:
        return None
    if value not in (0, 1):
        raise Error("The axis is 0 (down the rows) or 1 (along each row).")
    return int(value)


def _build_sum_or_product_with_limits(
    node_type: type[sp.Basic], body: ParsedValue, *limits: ParsedValue
) -> sp.Expr:
    if not limits or not all(isinstance(limit, tuple) and len(limit) == 3 for limit in limits):
        raise _InvalidArgumentsError
    loops = [sp.Tuple(*map(coerce_to_numeric_expression, limit)) for limit in limits]
    if not all(isinstance(loop[0], sp.Symbol) for loop in loops):
        raise _InvalidArgumentsError
    return builders.make_limit_checked_node(node_type, coerce_to_numeric_expression(body), *loops)


def _build_sum_call(body: ParsedValue, *limits: ParsedValue, axis: ParsedValue | None = None) -> sp.Expr:
    if not limits:
        return notation.sum(coerce_to_numeric_expression(body), _parse_axis(axis))
    if axis is not None:
        raise _InvalidArgumentsError
    return _build_sum_or_product_with_limits(sp.Sum, body, *limits)


def _build_mean_call(body: ParsedValue, *, axis: ParsedValue | None = None) -> sp.Expr:
    return notation.mean(coerce_to_numeric_expression(body), _parse_axis(axis))


def _build_norm_call(
    body: ParsedValue, p: ParsedValue | None = None, *, axis: ParsedValue | None = None
) -> sp.Expr:
    order = sp.Integer(2) if p is None else coerce_to_numeric_expression(p)
    order_value = limits.evaluate_constant(order)
    is_name = order.is_Symbol and order.name.lower() not in ("inf", "oo")
    if not is_name and (order_value is None or not 0 < order_value < sys.float_info.max):
        raise Error("The order of a norm is a positive, finite number or a name, as in norm(w, 1).")
    return notation.norm(
        coerce_to_numeric_expression(body),
        order if is_name or order.is_Rational else limits.round_to_float64(order_value),
        _parse_axis(axis),
    )


def _build_where_call(condition: ParsedValue, if_true: ParsedValue, if_false: ParsedValue) -> sp.Expr:
    return _build_piecewise_call((if_true, condition), (if_false, sp.true))


def _build_piecewise_call(*branches: ParsedValue) -> sp.Expr:
    if not branches or not all(isinstance(branch, tuple) and len(branch) == 2 for branch in branches):
        raise _InvalidArgumentsError
    return builders.build_pruned_piecewise(
        [
            (coerce_to_numeric_expression(value), coerce_to_condition(condition))
            for value, condition in branches
        ]
    )


def _make_comparison_builder(node_type: type[sp.Basic]) -> Callable[..., sp.Basic]:
    return lambda left, right: builders.build_comparison(
        node_type, coerce_to_numeric_expression(left), coerce_to_numeric_expression(right)
    )


def _make_logical_builder(node_type: type[sp.Basic]) -> Callable[..., sp.Basic]:
    return lambda first, *others: builders.build_logical_operation(
        node_type, [coerce_to_condition(operand) for operand in (first, *others)]
    )


def _build_rational_call(numerator: ParsedValue, denominator: ParsedValue) -> sp.Expr:
    return builders.multiply_factors(
        [
            coerce_to_numeric_expression(numerator),
            builders.build_power(coerce_to_numeric_expression(denominator), sp.S.NegativeOne),
        ]
    )


_SUM_USAGE = "sum(r^2), sum(A, axis=0) or sum(w[j]^2, (j, 0, d-1))"
_PRODUCT_USAGE = "prod(w[j], (j, 0, d-1))"
# The calls that are not scalar functions: the builder and the usage text of each.
_SPECIAL_FORMS: dict[str, tuple[Callable[..., sp.Basic], str]] = {
    **dict.fromkeys(["sum", "Sum"], (_build_sum_call, _SUM_USAGE)),
    **dict.fromkeys(
        ["prod", "Product"],
        (functools.partial(_build_sum_or_product_with_limits, sp.Product), _PRODUCT_USAGE),
    ),
    "mean": (_build_mean_call, "mean(r^2) or mean(A, axis=0)"),
    "norm": (_build_norm_call, "norm(w), norm(w, 1) or norm(A, axis=0)"),
    "where": (_build_where_call, "where(x > 0, a, b)"),
    "Piecewise": (_build_piecewise_call, "Piecewise((a, x > 0), (b, True))"),
    "Rational": (_build_rational_call, "Rational(1, 3)"),
    "Not": (
        lambda condition: builders.build_logical_operation(sp.Not, [coerce_to_condition(condition)]),
        "Not(x > 0)",
    ),
    **{name: (_make_logical_builder(getattr(sp, name)), f"{name}(x > 0, y > 0)") for name in ("And", "Or")},
    **{
        name: (_make_comparison_builder(getattr(sp, name)), f"{name}(x, 0)")
        for name in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge")
    },
}


def is_known_function(name: str) -> bool:
    return name in _SPECIAL_FORMS or text_functions.find_text_function(name) is not None


def make_unknown_function_error(name: str) -> Error:
    suggestion = suggest_function_name(name, [*_SPECIAL_FORMS, *text_functions.list_text_function_names()])
    hint = f"Did you mean {suggestion}? " if suggestion else "Add your own with sd.register_function. "
    name = sanitize_for_message(name)
    return Error(f"Unknown function '{name}'. {hint}For a product, write {name}*(...).")


def build_call(name: str, arguments: list[ParsedValue], options: dict[str, ParsedValue]) -> sp.Basic:
    if name not in _SPECIAL_FORMS:
        return _build_scalar_function_call(
            name, [coerce_to_numeric_expression(argument) for argument in arguments], options
        )
    build, usage = _SPECIAL_FORMS[name]
    try:
        return limits.check_limits_and_fold_constant(build(*arguments, **options))
    except TypeError:
        raise Error(f"These arguments do not fit {name}. Write it as {usage}.") from None


def _build_scalar_function_call(
    name: str, arguments: list[sp.Expr], options: dict[str, ParsedValue]
) -> sp.Expr:
    function = text_functions.find_text_function(name)
    if function is None:
        raise make_unknown_function_error(name)
    if options:
        raise Error(f"{name} acts on each entry, and takes no {next(iter(options))}=.")
    # The function receives only placeholders, so it cannot simplify the arguments or compute with them.
    placeholders = [sp.Symbol(f"argument{index}") for index in range(len(arguments))]
    return builders.substitute_template_symbols(
        function(*placeholders), dict(zip(placeholders, arguments, strict=True))
    )
