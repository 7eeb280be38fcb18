"""SymPy expressions as lists of nodes, rebuilt without evaluation or `sympify`.

A node is `[operator, attributes, operand indices]`. Operands come before their users, and the root is last.
"""

from collections.abc import Callable, Sequence
from typing import Any

import sympy as sp
from mpmath.libmp import from_man_exp
from sympy.codegen import cfunctions, numpy_nodes
from sympy.core.symbol import Str
from sympy.functions.elementary.piecewise import ExprCondPair
from sympy.matrices.expressions import diagonal
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.frontend import notation
from symdescent.ir import special_functions as special
from symdescent.ir.construction import make_unevaluated_node

# An operator with no stored name, such as a registered function, is its class.
type Operator = str | type
type Node = list[Any]
type NodeParts[T] = tuple[Operator, list[Any], Sequence[T]]

# fmt: off
_CONSTANTS = {
    "pi": sp.pi, "e": sp.E, "euler_gamma": sp.EulerGamma, "catalan": sp.Catalan,
    "golden_ratio": sp.GoldenRatio, "tribonacci": sp.TribonacciConstant, "imaginary_unit": sp.I,
    "infinity": sp.oo, "negative_infinity": -sp.oo, "complex_infinity": sp.zoo, "nan": sp.nan,
    "true": sp.true, "false": sp.false,
}
# The constructors of these would rearrange their operands, so they are bypassed.
_STRUCTURES = {
    "add": sp.Add, "multiply": sp.Mul, "power": sp.Pow, "indexed_sum": sp.Sum, "indexed_product": sp.Product,
    "piecewise": sp.Piecewise, "branch": ExprCondPair, "and": sp.And, "or": sp.Or, "not": sp.Not,
    "if_then_else": sp.ITE, "equal": sp.Eq, "not_equal": sp.Ne, "less": sp.Lt, "less_equal": sp.Le,
    "greater": sp.Gt, "greater_equal": sp.Ge,
}
_OPERATORS = {
    "tuple": sp.Tuple, "lambda": sp.Lambda, "xor": sp.Xor, "index": sp.Idx, "indexed": sp.Indexed,
    "unevaluated": sp.UnevaluatedExpr,

    "matrix_symbol": sp.MatrixSymbol, "matrix": sp.ImmutableDenseMatrix, "matrix_element": MatrixElement,
    "matrix_add": sp.MatAdd, "matrix_multiply": sp.MatMul, "matrix_power": sp.MatPow,
    "matrix_transpose": sp.Transpose, "matrix_adjoint": sp.Adjoint, "matrix_inverse": sp.Inverse,
    "matrix_slice": sp.MatrixSlice, "matrix_map": ElementwiseApplyFunction, "trace": sp.Trace,
    "determinant": sp.Determinant, "dot_product": sp.DotProduct, "identity_matrix": sp.Identity,
    "zero_matrix": sp.ZeroMatrix, "ones_matrix": sp.OneMatrix, "hadamard_product": sp.HadamardProduct,
    "hadamard_power": sp.HadamardPower, "vector_to_diagonal": diagonal.DiagMatrix,
    "diagonal_part": diagonal.DiagonalMatrix, "diagonal_to_vector": diagonal.DiagonalOf,

    "sum": notation.SumOf, "mean": notation.MeanOf, "norm": notation.NormOf,
    "axis_reduction": notation.AxisAggregate, "elementwise": notation.Entrywise,
    "array_matmul": notation.MatrixProduct, "array_transpose": notation.Transposed,
    "array_element": notation.Element,

    "exp": sp.exp, "log": sp.log, "abs": sp.Abs, "sign": sp.sign, "heaviside": sp.Heaviside,
    "floor": sp.floor, "ceiling": sp.ceiling, "frac": sp.frac, "mod": sp.Mod, "max": sp.Max, "min": sp.Min,
    "kronecker_delta": sp.KroneckerDelta, "real_part": sp.re, "imaginary_part": sp.im,
    "conjugate": sp.conjugate, "sinc": sp.sinc, "atan2": sp.atan2,
    "sin": sp.sin, "cos": sp.cos, "tan": sp.tan, "cot": sp.cot, "sec": sp.sec, "csc": sp.csc,
    "asin": sp.asin, "acos": sp.acos, "atan": sp.atan, "acot": sp.acot, "asec": sp.asec, "acsc": sp.acsc,
    "sinh": sp.sinh, "cosh": sp.cosh, "tanh": sp.tanh, "coth": sp.coth, "sech": sp.sech, "csch": sp.csch,
    "asinh": sp.asinh, "acosh": sp.acosh, "atanh": sp.atanh, "acoth": sp.acoth, "asech": sp.asech,
    "acsch": sp.acsch, "erf": sp.erf, "erfc": sp.erfc, "gamma": sp.gamma, "loggamma": sp.loggamma,
    "digamma": sp.digamma, "trigamma": sp.trigamma, "polygamma": sp.polygamma, "factorial": sp.factorial,
    "beta": sp.beta, "binomial": sp.binomial,
    "c_log1p": cfunctions.log1p, "c_expm1": cfunctions.expm1, "c_hypot": cfunctions.hypot,
    "log2": cfunctions.log2, "log10": cfunctions.log10, "exp2": cfunctions.exp2,
    "numpy_logaddexp": numpy_nodes.logaddexp,

    "softplus": special.Softplus, "sigmoid": special.Sigmoid, "log1p": special.Log1p, "expm1": special.Expm1,
    "log1mexp": special.Log1mExp, "logcosh": special.LogCosh, "logaddexp": special.LogAddExp,
    "hypot": special.Hypot, "xlogx": special.XLogX, "xlogy": special.XLogY, "log_ndtr": special.LogNormalCdf,
    "inverse_mills": special.InverseMills, "inverse_mills_plus_argument": special.MillsGap,
}
# fmt: on
_NAMES = {operator: name for name, operator in (_STRUCTURES | _OPERATORS).items()} | {
    type(constant): name for name, constant in _CONSTANTS.items()
}


def get_operator_name_or_class(node_class: type) -> Operator:
    return _NAMES.get(node_class, node_class)


def flatten_tree[T](root: T, split_node: Callable[[T], NodeParts[T]]) -> dict[str, list[Node]]:
    """The record of any tree whose nodes `split_node` takes apart. A shared subtree is listed once."""
    nodes: list[Node] = []
    visited: dict[int, tuple[int, T]] = {}  # holding each node keeps its id unique

    def append_node(node: T) -> int:
        if id(node) not in visited:
            operator, attributes, operands = split_node(node)
            nodes.append([operator, attributes, list(map(append_node, operands))])
            visited[id(node)] = len(nodes) - 1, node
        return visited[id(node)][0]

    append_node(root)
    return {"nodes": nodes}


def encode_expression(value: Any) -> Any:
    """The record of a SymPy expression. Text, numbers and None stand for themselves."""
    return flatten_tree(value, _decompose_sympy_node) if isinstance(value, sp.Basic) else value


def decode_expression(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    expressions: list[sp.Basic] = []
    for operator, attributes, indices in record["nodes"]:
        expressions.append(_build_sympy_node(operator, attributes, [expressions[index] for index in indices]))
    return expressions[-1]


def _decompose_sympy_node(node: Any) -> NodeParts[Any]:
    match node:
        case sp.Dummy():
            return "dummy", [node.name, dict(node._assumptions_orig), node.dummy_index], ()
        case sp.Symbol():
            return "symbol", [node.name, dict(node._assumptions_orig)], ()
        case Str():
            return "string", [node.name], ()
        case sp.Rational():
            return "rational", [hex(node.p), hex(node.q)], ()
        case sp.Float():
            is_negative, mantissa, exponent, _ = node._mpf_
            return "float", [hex(-mantissa if is_negative else mantissa), int(exponent), node._prec], ()
        case sp.IndexedBase():
            return "indexed_base", [dict(node._assumptions.generator)], node.args
        case sp.Piecewise():
            return "piecewise", [], node.args
        case ExprCondPair():
            return "branch", [], node.args
    return get_operator_name_or_class(getattr(node, "plain_class", node.func)), [], node.args


def _build_sympy_node(operator: Operator, attributes: list[Any], operands: list[sp.Basic]) -> sp.Basic:
    match operator, attributes:
        case "symbol", [str(name), assumptions]:
            return sp.Symbol(name, **assumptions)
        case "dummy", [str(name), assumptions, int(index)]:
            return sp.Dummy(name, index, **assumptions)
        case "string", [str(name)]:
            return Str(name)
        case "rational", [numerator, denominator]:
            return sp.Rational(int(numerator, 16), int(denominator, 16))
        case "float", [mantissa, int(exponent), int(precision)]:
            return sp.Float._new(from_man_exp(int(mantissa, 16), exponent), precision, zero=False)
        case "indexed_base", [dict(assumptions)] if all(type(fact) is bool for fact in assumptions.values()):
            return sp.IndexedBase(*operands, **assumptions)
        case str(name), [] if name in _CONSTANTS:
            return _CONSTANTS[name]
        case str(name), [] if name in _STRUCTURES:
            return make_unevaluated_node(_STRUCTURES[name], operands)
    node_class = _OPERATORS[operator] if isinstance(operator, str) else operator
    # SymPy's logaddexp has no `evaluate` keyword, and never evaluates.
    if issubclass(node_class, sp.core.function.Application) and node_class is not numpy_nodes.logaddexp:
        return node_class(*operands, evaluate=False)
    return node_class(*operands)
