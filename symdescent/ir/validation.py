"""Rejects expressions that a kernel cannot evaluate to a real number."""

import functools
import sys

import sympy as sp

from symdescent.errors import Error
from symdescent.ir.index_form import Reduction
from symdescent.ir.primitives import (
    FUNCTION_ALIASES,
    MAX_POLYGAMMA_ORDER,
    UNLIMITED_ARITY,
    get_primitive,
    is_evaluable_constant,
)
from symdescent.ir.traversal import iterate_distinct_nodes
from symdescent.ir.undefined_functions import is_undefined_call

_STRUCTURAL_NODE_TYPES = (
    sp.Add, sp.Mul, sp.Pow, sp.Piecewise, sp.functions.elementary.piecewise.ExprCondPair, Reduction,
    sp.core.relational.Relational, sp.And, sp.Or, sp.Not, sp.Xor, sp.ITE, sp.logic.boolalg.BooleanAtom,
    sp.Symbol, sp.Number, sp.NumberSymbol,
)  # fmt: skip


def check_supported_expression(expr: sp.Basic, *, allow_undefined_functions: bool = False) -> None:
    """Raise an error that names the first unsupported node of an expression in index form."""

    @functools.cache
    def check_subtree(node: sp.Basic) -> None:
        if not (allow_undefined_functions and is_undefined_call(node)):
            _check_node_is_supported(node)
        arguments = node.indices if node.is_Indexed else node.args
        for argument in arguments:
            check_subtree(argument)
        if node.args and is_evaluable_constant(node):
            _check_constant_is_real_float64(node)
        elif not (node.is_Mul and any(factor.func is sp.exp for factor in arguments)):
            # SymPy turns exp(x + 1000.0) into 2e434*exp(x), which `stabilize_expression` reverts.
            for argument in arguments:
                if argument.is_Number:
                    _check_constant_is_real_float64(argument)

    check_subtree(expr)


def list_undefined_calls(expr: sp.Basic) -> list[sp.Expr]:
    """The calls of functions that have only a name, outermost first."""
    return list(filter(is_undefined_call, iterate_distinct_nodes(expr)))


def reject_undefined_functions(expr: sp.Basic) -> None:
    """Raise an error if `expr` calls a function that has no values to compute with."""
    for call in list_undefined_calls(expr):
        get_primitive(call)


def check_argument_count(name: str, arity: tuple[int, int], count: int) -> None:
    minimum, maximum = arity
    if minimum <= count <= maximum:
        return
    if minimum == maximum:
        expected = str(minimum)
    elif maximum == UNLIMITED_ARITY:
        expected = f"at least {minimum}"
    else:
        expected = f"{minimum} to {maximum}"
    raise Error(f"{name} takes {expected} {'argument' if maximum == 1 else 'arguments'}, not {count}.")


def _check_node_is_supported(node: sp.Basic) -> None:
    if node is sp.I:
        raise Error(
            "The cost contains the imaginary unit I, which a root or logarithm of a negative number gives. "
            "Costs are real: check the signs, or make I an ordinary symbol with sympy.Symbol('I')."
        )
    if node is sp.zoo or node is sp.nan:
        raise Error(f"The cost contains {node}, from an undefined constant such as 1/0 or log(0). Remove it.")
    if isinstance(node, sp.Derivative | sp.Integral | sp.Limit | sp.Subs):
        raise Error(f"The cost contains an unevaluated {node.func.__name__}. Evaluate it first with .doit().")
    if not (node.is_Indexed or isinstance(node, _STRUCTURAL_NODE_TYPES) or node.func in FUNCTION_ALIASES):
        check_argument_count(node.func.__name__, get_primitive(node).arity, len(node.args))
    if node.func is sp.polygamma and node.args[0] not in range(MAX_POLYGAMMA_ORDER + 1):
        raise Error(
            f"The order of polygamma must be an integer from 0 to {MAX_POLYGAMMA_ORDER}, not {node.args[0]}."
        )


def _check_constant_is_real_float64(constant: sp.Expr) -> None:
    value = constant.evalf(20)
    if not value.is_Number:
        raise Error(f"The constant {constant} is not a real number. Check the signs in it.")
    if value.is_finite and abs(value) > sys.float_info.max:
        raise Error(f"The constant {value.evalf(3)!s} is too large for float64. Rescale the cost.")
