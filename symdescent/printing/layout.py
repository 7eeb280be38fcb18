"""What the Unicode and the LaTeX printer share: the order of terms and factors, and where brackets go."""

import enum
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar, NamedTuple

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.derivation.nodes import (
    Elementwise,
    ElementwiseOperand,
    InnerProduct,
    Kronecker,
    Nabla,
    Norm,
    Ones,
    PartialDerivative,
)
from symdescent.derivation.stated_cost import collect_term_symbol_names
from symdescent.printing.function_notation import FunctionNotationMixin

GREEK_LETTERS = dict(
    zip(
        "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon "  # noqa: SIM905
        "phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega".split(),
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ",
        strict=True,
    )
)
ACCENT_BY_SUFFIX = {"hat": "\u0302", "tilde": "\u0303"}  # combining characters
_LETTER_BY_NAME = GREEK_LETTERS | dict.fromkeys(("lam", "lamda", "lmbda"), "λ")  # lambda is a keyword
_LETTER_NAME_PATTERN = re.compile(
    rf"({'|'.join(_LETTER_BY_NAME)}|[^\W\d_])(?:_?(hat|tilde))?(?:([0-9]+)|_([A-Za-z0-9]+))?"
)
_BIG_OPERATOR_TYPES = (sp.Sum, sp.Product)
_FULL_LINE_REWARD = 4  # offsets the penalty of a break point, in proportion to the filled width


class _FactorKind(enum.IntEnum):
    """Factors print in this order. Operators that extend to their right come after the calls."""

    NUMBER, CONSTANT, SYMBOL, ENTRY, CALL, DERIVATIVE, SUM, PRODUCT, PIECEWISE, MATRIX = range(10)


_TRAILING_FACTOR_KINDS = {
    PartialDerivative: _FactorKind.DERIVATIVE,
    sp.Sum: _FactorKind.SUM,
    sp.Product: _FactorKind.PRODUCT,
    sp.Piecewise: _FactorKind.PIECEWISE,
}
_LOW_PRECEDENCE_FACTOR_TYPES = (sp.Add, sp.Mul, sp.HadamardProduct, Kronecker)
_LOW_PRECEDENCE_BASE_TYPES = (
    *_LOW_PRECEDENCE_FACTOR_TYPES, *_TRAILING_FACTOR_KINDS,
    sp.Pow, sp.HadamardPower, sp.Transpose, InnerProduct, Nabla,
)  # fmt: skip
_MIN_PLAIN_FLOAT, _MAX_PLAIN_FLOAT = 1e-3, 1e6  # outside this range, a float may print with an exponent


class PrintContext(NamedTuple):
    """What the printers know about the derivation to which a formula belongs."""

    implicit_ranges: Collection[sp.Tuple] = ()  # sums over these omit their limits
    user_names: frozenset[str] = frozenset()  # the symbols of the identity and the delta avoid these
    term_orders: Sequence[tuple[frozenset[str], ...]] = ()  # the user's names in each term of each typed sum


DEFAULT_CONTEXT = PrintContext()


class BreakPoint(NamedTuple):
    position: int  # in the text
    penalty: float
    width: float  # of the text before it


def split_letter_and_subscript(name: str) -> tuple[str, str] | None:
    """The letter and the subscript of a name such as `theta10`, `x_max` or `mhat`. Other names are words."""
    match = _LETTER_NAME_PATTERN.fullmatch(name)
    return match and (
        _LETTER_BY_NAME.get(match[1], match[1]) + ACCENT_BY_SUFFIX.get(match[2], ""),
        match[3] or match[4] or "",
    )


def move_lone_symbol_to_right_side(relation: sp.Rel) -> sp.Rel:
    """Restore |r| ≤ δ, which SymPy stores as δ ≥ |r|."""
    is_reversed = relation.rel_op not in ("==", "!=") and relation.lhs.is_Symbol and not relation.rhs.is_Atom
    return relation.reversed if is_reversed else relation


def _strip_wrapper_nodes(expr: sp.Expr) -> sp.Expr:
    while isinstance(expr, ElementwiseOperand | Elementwise | sp.UnevaluatedExpr):
        expr = expr.args[0]
    return expr


def _is_trace(expr: sp.Expr) -> bool:
    return isinstance(expr, InnerProduct) and expr.is_trace


def _is_hadamard_square_of_symbol(expr: sp.Expr) -> bool:
    """Textbooks write H ⊙ H."""
    return isinstance(expr, sp.HadamardPower) and expr.exp == 2 and expr.base.is_symbol


def _flatten_factors(term: sp.Expr) -> list[sp.Expr]:
    if isinstance(term, sp.Mul):  # a MatMul too
        return [factor for argument in term.args for factor in _flatten_factors(argument)]
    return [term]


def _has_negative_coefficient(term: sp.Expr) -> bool:
    return (
        sum(bool(factor.is_Number and factor.is_extended_negative) for factor in _flatten_factors(term)) % 2
        == 1
    )


def _is_exp_of_negative_term(term: sp.Expr) -> bool:
    return isinstance(term, sp.exp) and _has_negative_coefficient(term.args[0])


def _classify_factor(factor: sp.Expr) -> _FactorKind:
    base = factor.base if factor.is_Pow else factor
    if factor.is_Matrix:
        return _FactorKind.MATRIX
    for node_type, kind in _TRAILING_FACTOR_KINDS.items():
        if isinstance(base, node_type):
            return kind
    if factor.is_number:
        return _FactorKind.NUMBER if factor.is_Number else _FactorKind.CONSTANT
    if base.is_Symbol:
        return _FactorKind.SYMBOL
    return _FactorKind.ENTRY if isinstance(base, sp.Indexed | MatrixElement) else _FactorKind.CALL


def _make_factor_sort_key(factor: sp.Expr) -> tuple[_FactorKind, list[str], str, tuple[object, ...]]:
    """Entries sort by their subscripts, as in a matrix product, and ∂J/∂z precedes ∂z/∂w. "~" sorts last."""
    base = factor.base if factor.is_Pow else factor
    if isinstance(base, sp.Indexed | MatrixElement):
        subscripts = [str(index) for index in base.args[1:] if index != 0]
        name = "~" if isinstance(base.args[0], sp.MatMul) else str(base.args[0])
        return _FactorKind.ENTRY, subscripts, name, factor.sort_key()
    if base.is_Add:
        return _FactorKind.CALL, ["~"], "", factor.sort_key()
    is_outer_derivative = isinstance(base, PartialDerivative) and base.args[0].is_Symbol
    is_leading = is_outer_derivative or (base is factor and base.is_Symbol)
    return _classify_factor(factor), [], "" if is_leading else "~", factor.sort_key()


def _split_fraction(term: sp.Expr) -> tuple[list[sp.Expr], list[sp.Expr]]:
    """The factors of the numerator and of the denominator, in print order and without signs."""
    numerator, denominator = [], []
    factors = _flatten_factors(term)
    scalars = sorted((factor for factor in factors if not factor.is_Matrix), key=_make_factor_sort_key)
    for factor in scalars:
        if factor.is_Rational:
            if abs(factor.p) != 1:
                numerator.append(sp.Integer(abs(factor.p)))
            if factor.q != 1:
                denominator.append(sp.Integer(factor.q))
        elif factor.is_Pow and factor.exp.is_Number and factor.exp < 0:
            denominator.append(
                factor.base if factor.exp == -1 else sp.Pow(factor.base, -factor.exp, evaluate=False)
            )
        else:
            numerator.append(abs(factor) if factor.is_Number else factor)
    return numerator + [factor for factor in factors if factor.is_Matrix], denominator


class LayoutMixin(FunctionNotationMixin):
    """A mixin for SymPy's printers. The subclass formats brackets, fractions and subscripts."""

    minus_sign: ClassVar[str]
    hadamard_sign: ClassVar[str]
    has_stacked_fractions: ClassVar[bool] = False  # then a numerator needs no parentheses
    context = DEFAULT_CONTEXT
    _print: Callable[[sp.Basic], str]

    @property
    def has_user_identity_name(self) -> bool:
        return "I" in self.context.user_names

    @property
    def has_user_delta_name(self) -> bool:
        return not self.context.user_names.isdisjoint(("delta", "δ"))

    def _sort_terms_as_typed(self, terms: list[sp.Expr]) -> list[sp.Expr] | None:
        """Return `terms` in the order of the typed sum whose terms have the same names, if there is one."""
        orders = [order for order in self.context.term_orders if len(order) == len(terms)]
        if not orders:
            return None
        names = {term: collect_term_symbol_names(term) & self.context.user_names for term in terms}
        for order in orders:
            if Counter(order) == Counter(names.values()):
                return sorted(terms, key=lambda term: order.index(names[term]))
        return None

    def add_parentheses(self, text: str) -> str:
        raise NotImplementedError

    def format_fraction(self, numerator: list[str], denominator: list[str], is_followed: bool) -> str:
        raise NotImplementedError

    def join_factors(self, factors: list[str]) -> str:
        raise NotImplementedError

    def format_elementwise_power(self, base: sp.Expr, power: sp.Expr) -> str:
        raise NotImplementedError

    def format_subscripted_name(self, name: str, indices: Sequence[sp.Expr]) -> str:
        raise NotImplementedError

    def format_subscripts(self, indices: Sequence[sp.Expr]) -> str:
        return self.format_subscripted_name("x", indices).removeprefix("x")

    def format_as_power_base(self, expr: sp.Expr) -> str:
        """As the base of a power or a transpose."""
        node = _strip_wrapper_nodes(expr)
        is_plain_number = (node.is_Integer and node >= 0) or (
            node.is_Float and _MIN_PLAIN_FLOAT < node < _MAX_PLAIN_FLOAT
        )
        needs_parentheses = (
            isinstance(node, _LOW_PRECEDENCE_BASE_TYPES)
            or (node.is_Number and not is_plain_number)
            or (isinstance(node, Ones) and node.shape[1] != 1)
        ) and not _is_trace(node)
        return self.add_parentheses(self._print(expr)) if needs_parentheses else self._print(expr)

    def format_as_factor(self, expr: sp.Expr, is_last: bool = False) -> str:
        """As one of several factors."""
        node = _strip_wrapper_nodes(expr)
        needs_parentheses = (
            isinstance(node, _LOW_PRECEDENCE_FACTOR_TYPES)
            or (
                isinstance(node, (*_BIG_OPERATOR_TYPES, Nabla, InnerProduct))
                and not is_last
                and not _is_trace(node)
            )
            or (expr.is_Matrix and node.is_Pow and not node.is_Matrix and node.exp.is_negative)
            or _is_hadamard_square_of_symbol(node)
        )
        return self.add_parentheses(self._print(expr)) if needs_parentheses else self._print(expr)

    def format_conjuncts(self, conjunction: sp.And, less_equal_sign: str) -> list[str]:
        """The conditions, with v ≥ a and v ≤ b as a ≤ v ≤ b."""
        lower_bounds = {node.lhs: node for node in conjunction.args if isinstance(node, sp.GreaterThan)}
        texts = {
            node: self.add_parentheses(self._print(node)) if isinstance(node, sp.Or) else self._print(node)
            for node in conjunction.args
        }
        for node in conjunction.args:
            if isinstance(node, sp.LessThan) and (lower := lower_bounds.pop(node.lhs, None)) is not None:
                texts[lower] = f" {less_equal_sign} ".join(map(self._print, (lower.rhs, *node.args)))
                del texts[node]
        return list(texts.values())

    def _print_Add(self, expr: sp.Add, order: str | None = None) -> str:
        terms = list(expr.as_ordered_terms())
        if len(terms) == 2 and terms[1].is_Number and _is_exp_of_negative_term(terms[0]):
            terms.reverse()  # 1 + exp(−u), which SymPy 1.14 and 1.15 order differently
        if not expr.is_Matrix and expr.has(*_BIG_OPERATOR_TYPES, Norm):  # the data term precedes the penalty
            terms.sort(
                key=lambda term: (
                    not term.has(*_BIG_OPERATOR_TYPES, Norm, sp.Trace),
                    any(factor.is_Symbol for factor in _flatten_factors(term)),
                )
            )
        terms = self._sort_terms_as_typed(terms) or terms
        terms.insert(
            0, terms.pop(next((k for k, term in enumerate(terms) if not _has_negative_coefficient(term)), 0))
        )
        text = ""
        for term in terms:
            if _has_negative_coefficient(term):
                text += f" {self.minus_sign} " if text else self.minus_sign
                text += self._format_unsigned_product(term)
            else:
                text += (" + " if text else "") + self._print(term)
        return text

    def _print_Mul(self, expr: sp.Expr) -> str:
        return (self.minus_sign if _has_negative_coefficient(expr) else "") + self._format_unsigned_product(
            expr
        )

    _print_MatAdd, _print_MatMul = _print_Add, _print_Mul

    def _format_unsigned_product(self, term: sp.Expr) -> str:
        numerator, denominator = _split_fraction(term)
        if not denominator:
            return self.join_factors(self._format_factors(numerator)) or "1"
        # A simple coefficient precedes the other factors. Matrices never go over a denominator.
        is_coefficient = all(
            _classify_factor(factor) <= _FactorKind.SYMBOL for factor in denominator
        ) and any(
            _classify_factor(factor) > _FactorKind.CALL or factor.has(Norm, InnerProduct, sp.Trace)
            for factor in numerator
        )
        last_kind = _FactorKind.SYMBOL if is_coefficient else _FactorKind.CALL
        if any(factor.has(sp.Sum) for factor in denominator) and not term.has(PartialDerivative):
            last_kind = _FactorKind.PRODUCT  # a quotient of sums is one fraction
        count = sum(_classify_factor(factor) <= last_kind for factor in numerator)
        top = self._format_numerator_or_denominator(numerator[:count]) or ["1"]
        fraction = self.format_fraction(
            top, self._format_numerator_or_denominator(denominator), count < len(numerator)
        )
        return self.join_factors([fraction, *self._format_factors(numerator[count:], True)])

    def _format_numerator_or_denominator(self, factors: list[sp.Expr]) -> list[str]:
        if len(factors) == 1 and self.has_stacked_fractions:
            return [self._print(factors[0])]
        return self._format_factors(factors, True)

    def _format_factors(self, factors: list[sp.Expr], is_followed: bool = False) -> list[str]:
        if len(factors) == 1 and not is_followed and not _strip_wrapper_nodes(factors[0]).is_Add:
            return [self._print(factors[0])]
        return [
            self.format_as_factor(factor, index == len(factors) - 1) for index, factor in enumerate(factors)
        ]

    def _print_HadamardProduct(self, expr: sp.HadamardProduct) -> str:
        return f" {self.hadamard_sign} ".join(
            self.format_as_factor(factor, isinstance(factor, Nabla)) for factor in expr.args
        )

    def _print_HadamardPower(self, expr: sp.HadamardPower) -> str:
        if _is_hadamard_square_of_symbol(expr):
            return f" {self.hadamard_sign} ".join([self._print(expr.base)] * 2)
        return self.format_elementwise_power(expr.base, expr.exp)

    def _print_BlockMatrix(self, expr: sp.BlockMatrix) -> str:
        """A 1×1 block prints without brackets."""
        blocks = [
            block[0] if isinstance(block, sp.MatrixBase) and len(block) == 1 else block
            for block in expr.blocks
        ]
        return self._print(
            sp.ImmutableMatrix(*expr.blockshape, lambda i, j: blocks[i * expr.blockshape[1] + j])
        )

    def _print_Indexed(self, expr: sp.Indexed) -> str:
        return self.format_subscripted_name(expr.base.name, expr.indices)

    def _print_MatrixElement(self, expr: MatrixElement) -> str:
        indices = expr.args[1:2] if expr.parent.shape[1] == 1 else expr.args[1:]
        if isinstance(expr.parent, sp.MatrixSymbol):
            return self.format_subscripted_name(expr.parent.name, indices)
        return self.add_parentheses(self._print(expr.parent)) + self.format_subscripts(indices)


def break_into_lines(text: str, width: int, break_points: Sequence[BreakPoint]) -> list[str]:
    """Greedy line breaking by lowest penalty. The last of `break_points` is the end of `text`."""
    *candidates, end = break_points
    lines = []
    start = BreakPoint(0, 0, 0)
    while end.width - start.width > width and (
        later := [point for point in candidates if point.position > start.position]
    ):
        fitting = [point for point in later if point.width - start.width <= width] or later[:1]
        best = min(
            fitting, key=lambda point: point.penalty - _FULL_LINE_REWARD * (point.width - start.width) / width
        )
        lines.append(text[start.position : best.position].strip())
        start = best
    return [*lines, text[start.position :].strip()]
