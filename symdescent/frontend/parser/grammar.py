"""A precedence-climbing parser.

From the lowest precedence: or, and, not, comparisons, + -, * / % @, unary sign, ^, [] and .T.
"""

import re
from collections.abc import Callable

import sympy as sp

from symdescent.errors import Error
from symdescent.frontend import notation
from symdescent.frontend.parser import builders, calls, limits
from symdescent.frontend.parser.builders import ParsedValue, coerce_to_condition, coerce_to_numeric_expression
from symdescent.frontend.parser.statements import insert_statement_separators
from symdescent.frontend.parser.tokenizer import (
    Token,
    make_syntax_error,
    sanitize_for_message,
    tokenize_source,
)
from symdescent.ir.construction import make_unevaluated_node

_COMPARISONS = {"<": sp.Lt, "<=": sp.Le, ">": sp.Gt, ">=": sp.Ge, "==": sp.Eq, "!=": sp.Ne}
_OR_PRECEDENCE = 1
_AND_PRECEDENCE = 2
_COMPARISON_PRECEDENCE = 3
_SUM_PRECEDENCE = 4
_PRODUCT_PRECEDENCE = 5
_POWER_PRECEDENCE = 6
_MAX_RECURSION_DEPTH = 3 * limits.MAX_DEPTH  # a level of nesting can take an operator, a sign and a bracket
_PRECEDENCE_BY_OPERATOR = {
    "or": _OR_PRECEDENCE,
    "and": _AND_PRECEDENCE,
    **dict.fromkeys(_COMPARISONS, _COMPARISON_PRECEDENCE),
    **dict.fromkeys("+-", _SUM_PRECEDENCE),
    **dict.fromkeys("*/%@", _PRODUCT_PRECEDENCE),
    "^": _POWER_PRECEDENCE,
}
_CLOSING_BRACKETS = {"(": ")", "[": "]"}
_HEAD_PATTERN = re.compile(r"n(\(n(,n)*\))?=")  # over token kinds, where n is a name
_PI_NAMES = ("pi", "π")
OperandChain = list[tuple[str, ParsedValue]]  # operands of one precedence, with their operators


def parse_expression(source: str) -> sp.Expr:
    """The expression that `source` states.

    >>> parse_expression("mean((a*exp(b*x) - y)^2) + lambda*abs(a)")
    lambda*Abs(a) + mean((a*exp(b*x) - y)**2)
    """
    parser = _Parser(source)
    return parser.expect_end(parser.parse_numeric_expression())


def parse_equation(source: str) -> tuple[sp.Expr | None, sp.Expr]:
    """The two sides of an equation. The left is None where there is no `=`.

    >>> parse_equation("log(y) = a + b*x")
    (log(y), a + b*x)
    """
    parser = _Parser(source)
    statement = parser.expect_end(parser.parse_equation_or_expression())
    return statement.args if isinstance(statement, sp.Eq) else (None, statement)


def parse_statements(source: str, *, is_cost: bool = False) -> sp.Tuple:
    """Any definitions, and then an equation or an expression. A cost may start with `J =` or `J(a, b) =`.

    >>> parse_statements("mu = a + b*x; log(y) = mu")
    (Eq(mu, a + b*x), Eq(log(y), mu))
    """
    parser = _Parser(source)
    parser.tokens = insert_statement_separators(source, parser.tokens, is_cost)
    statements: list[sp.Basic] = []
    while not statements or (parser.accept_token(";") and parser.next_token.kind != "end"):
        statements.append(parser.parse_cost_statement() if is_cost else parser.parse_equation_or_expression())
    return parser.expect_end(sp.Tuple(*statements))


def parse_shape(source: str) -> tuple[sp.Expr, ...]:
    """The length of each axis.

    >>> parse_shape("n, d+1"), parse_shape("")
    ((n, d + 1), ())
    """
    parser = _Parser(source)
    sizes = []
    while (start := parser.next_token).kind != "end":
        value = parser.parse_expression()
        for size in value if isinstance(value, tuple) else [value]:
            if not _is_symbolic_or_positive_integer(size):
                raise parser.make_error(start, "A size is a name or a positive integer, as in 'n,3'.")
            sizes.append(size)
        if not parser.accept_token(","):
            break
    return parser.expect_end(tuple(sizes))


def _is_symbolic_or_positive_integer(size: ParsedValue) -> bool:
    if not isinstance(size, sp.Expr) or size.has(sp.Float):
        return False
    return limits.evaluate_constant(size) is None or (size.is_Integer and size > 0)


def _build_sum_chain(chain: OperandChain) -> sp.Expr:
    return builders.add_terms(
        [
            builders.negate_expression(coerce_to_numeric_expression(term))
            if operator == "-"
            else coerce_to_numeric_expression(term)
            for operator, term in chain
        ]
    )


def _build_product_chain(chain: OperandChain) -> sp.Expr:
    factors: list[sp.Expr] = []
    for operator, operand in chain:
        factor = coerce_to_numeric_expression(operand)
        if operator == "@":
            factors = [
                builders.make_limit_checked_node(
                    notation.MatrixProduct, builders.multiply_factors(factors), factor
                )
            ]
        elif operator == "%":
            factors = [builders.build_function_call(sp.Mod, [builders.multiply_factors(factors), factor])]
        elif operator == "/" and factor.is_Number and factor and factors[-1].is_Number:
            factors[-1] = limits.check_limits_and_fold_constant(factors[-1] / factor)  # rounded once
        else:
            factors.append(builders.build_power(factor, sp.S.NegativeOne) if operator == "/" else factor)
    return builders.multiply_factors(factors)


def _build_comparison_chain(chain: OperandChain) -> sp.Basic:
    pairs = zip(chain, chain[1:], strict=False)
    conditions = [
        builders.build_comparison(
            _COMPARISONS[operator], coerce_to_numeric_expression(left), coerce_to_numeric_expression(right)
        )
        for (_, left), (operator, right) in pairs
    ]
    return conditions[0] if len(conditions) == 1 else builders.build_logical_operation(sp.And, conditions)


def _build_subscripted_expression(operand: ParsedValue, indices: list[ParsedValue]) -> sp.Expr:
    if not indices:
        raise Error("These brackets hold no index. Write one, as in w[j].")
    operand, indices = (
        coerce_to_numeric_expression(operand),
        [coerce_to_numeric_expression(index) for index in indices],
    )
    if isinstance(operand, sp.Indexed) and operand.rank < limits.MAX_DEPTH:  # X[i][j]
        operand, indices = operand.base.label, [*operand.indices, *indices]
    if isinstance(operand, sp.Symbol):
        return limits.check_limits_and_fold_constant(sp.IndexedBase(operand)[tuple(indices)])
    return builders.make_limit_checked_node(notation.Element, operand, *indices)


_CHAIN_BUILDER_BY_PRECEDENCE: dict[int, Callable[[OperandChain], ParsedValue]] = {
    _OR_PRECEDENCE: lambda chain: builders.build_logical_operation(
        sp.Or, [coerce_to_condition(condition) for _, condition in chain]
    ),
    _AND_PRECEDENCE: lambda chain: builders.build_logical_operation(
        sp.And, [coerce_to_condition(condition) for _, condition in chain]
    ),
    _COMPARISON_PRECEDENCE: _build_comparison_chain,
    _SUM_PRECEDENCE: _build_sum_chain,
    _PRODUCT_PRECEDENCE: _build_product_chain,
    _POWER_PRECEDENCE: lambda chain: builders.build_power(
        *(coerce_to_numeric_expression(operand) for _, operand in chain)
    ),
}


class _Parser:
    """Consumes the tokens of one source text."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.tokens = list(tokenize_source(source))
        self.position = 0
        self.depth = 0

    @property
    def next_token(self) -> Token:
        return self.tokens[self.position]

    def consume_token(self) -> Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def accept_token(self, kind: str) -> bool:
        is_match = self.next_token.kind == kind
        self.position += is_match
        return is_match

    def make_error(self, token: Token, message: str) -> Error:
        return make_syntax_error(self.source, token.offset, message)

    def build_with_error_location[Built](
        self, token: Token, build: Callable[..., Built], *arguments: object
    ) -> Built:
        """`build(*arguments)`, with any error located at `token`."""
        try:
            return build(*arguments)
        except Error as error:
            raise self.make_error(token, str(error)) from None
        except RecursionError:
            raise self.make_error(token, limits.TOO_DEEP_MESSAGE) from None

    def parse_numeric_expression(self) -> sp.Expr:
        return self.build_with_error_location(
            self.next_token, coerce_to_numeric_expression, self.parse_expression()
        )

    def parse_equation_or_expression(self) -> sp.Basic:
        start, first = self.next_token, self.parse_expression()
        if isinstance(first, sp.Eq) and self.next_token.kind != "=":
            return first
        left = self.build_with_error_location(start, coerce_to_numeric_expression, first)
        if self.accept_token("="):
            return make_unevaluated_node(sp.Eq, (left, self.parse_numeric_expression()))
        return left

    def parse_cost_statement(self) -> sp.Basic:
        """An expression, after any `name =` or `name(parameters) =`."""
        head = []
        for token in self.tokens[self.position :]:
            if token.kind not in ("name", "quoted", "(", ",", ")"):
                break
            head.append(token)
        pattern = "".join("n" if part.kind in ("name", "quoted") else part.kind for part in head) + token.kind
        if not _HEAD_PATTERN.fullmatch(pattern) or (head[1:] and calls.is_known_function(head[0].text)):
            return self.parse_numeric_expression()
        self.position += len(head) + 1
        if head[0].kind == "name" and head[0].text in _PI_NAMES:
            raise self.make_error(head[0], f"{head[0].text} is the constant 3.14159. Define another name.")
        name, *parameters = (sp.Symbol(part.text.strip("`")) for part in head[::2])
        left = sp.Function(name.name)(*parameters) if parameters else name
        return make_unevaluated_node(sp.Eq, (left, self.parse_numeric_expression()))

    def expect_end[Parsed](self, result: Parsed) -> Parsed:
        if self.next_token.kind != "end":
            raise self.make_unexpected_token_error()
        return result

    def parse_expression(self, min_precedence: int = _OR_PRECEDENCE) -> ParsedValue:
        """Parse while the operators have at least `min_precedence`."""
        if self.depth > _MAX_RECURSION_DEPTH:
            raise self.make_error(self.next_token, limits.TOO_DEEP_MESSAGE)
        self.depth += 1
        value = self.parse_operand()
        while (precedence := _PRECEDENCE_BY_OPERATOR.get(self.next_token.kind, 0)) >= min_precedence:
            first = self.next_token
            chain = [("", value)]
            while _PRECEDENCE_BY_OPERATOR.get(self.next_token.kind) == precedence:
                chain.append(
                    (self.consume_token().kind, self.parse_expression(min(precedence + 1, _POWER_PRECEDENCE)))
                )
            value = self.build_with_error_location(first, _CHAIN_BUILDER_BY_PRECEDENCE[precedence], chain)
        self.depth -= 1
        return value

    def parse_operand(self) -> ParsedValue:
        token = self.next_token
        if self.accept_token("not"):
            return self.build_with_error_location(
                token, calls.build_call, "Not", [self.parse_expression(_COMPARISON_PRECEDENCE)], {}
            )
        if self.accept_token("-") or self.accept_token("+"):
            return self.build_with_error_location(
                token, _build_sum_chain, [(token.kind, self.parse_expression(_POWER_PRECEDENCE))]
            )
        if self.accept_token("number"):
            value = self.build_with_error_location(token, builders.parse_number, token.text)
        elif self.accept_token("quoted"):
            value = sp.Symbol(token.text[1:-1])
        elif self.accept_token("name"):
            if self.next_token.kind != "(":
                value = sp.pi if token.text in _PI_NAMES else sp.Symbol(token.text)
            elif calls.is_known_function(token.text):
                options: dict[str, ParsedValue] = {}
                value = self.build_with_error_location(
                    token, calls.build_call, token.text, self.parse_bracketed_items(options), options
                )
            else:
                raise self.make_error(token, str(calls.make_unknown_function_error(token.text)))
        elif token.kind == "(":
            items = self.parse_bracketed_items()
            value = items[0] if len(items) == 1 else tuple(items)
        else:
            raise self.make_missing_operand_error()
        return self.parse_postfix_operators(value)

    def parse_postfix_operators(self, value: ParsedValue) -> ParsedValue:
        while True:
            token = self.next_token
            if token.kind == "[":
                value = self.build_with_error_location(
                    token, _build_subscripted_expression, value, self.parse_bracketed_items()
                )
            elif not self.accept_token("."):
                return value
            elif self.next_token.text == "T":
                self.consume_token()
                value = self.build_with_error_location(
                    token,
                    builders.make_limit_checked_node,
                    notation.Transposed,
                    self.build_with_error_location(token, coerce_to_numeric_expression, value),
                )
            else:
                raise self.make_error(
                    token,
                    "Only T may follow a dot, as in X.T. Call a function by its bare name, as in exp(x), "
                    "and put a name with a dot in it between backticks.",
                )

    def parse_bracketed_items(self, options: dict[str, ParsedValue] | None = None) -> list[ParsedValue]:
        """The items up to the closing bracket. Named ones go into `options`, where they are allowed."""
        opening = self.consume_token()
        closing, items = _CLOSING_BRACKETS[opening.kind], []
        self.depth += 1
        while self.next_token.kind not in (closing, "end"):
            name = self.next_token
            if (
                options is not None
                and name.text in ("axis", "p")
                and self.tokens[self.position + 1].kind == "="
            ):
                if name.text in options:
                    raise self.make_error(name, f"{name.text} is given twice. Remove one.")
                self.position += 2
                options[name.text] = self.parse_expression()
            else:
                items.append(self.parse_expression())
            if not self.accept_token(","):
                break
        self.depth -= 1
        if self.accept_token(closing):
            return items
        if self.next_token.kind == "end":
            raise self.make_error(opening, f"This '{opening.kind}' is never closed. Add a '{closing}'.")
        if self.next_token.kind in _CLOSING_BRACKETS.values():
            raise self.make_error(
                self.next_token, f"Expected '{closing}' here, to close the last '{opening.kind}'."
            )
        raise self.make_unexpected_token_error()

    def make_missing_operand_error(self) -> Error:
        token = self.next_token
        if token.kind == "end":
            problem = "stops where a name or a number should come" if self.position else "is empty"
            return self.make_error(token, f"The text {problem}.")
        hint = {
            "or": " Write abs(x) for |x| and norm(x) for ||x||.",
            "[": " Group with round brackets, and pass arrays as data.",
            "/": " Write floor(a/b) for a//b.",
        }.get(token.kind, "")
        return self.make_error(token, f"Expected a name or a number, not '{token.text}'.{hint}")

    def make_unexpected_token_error(self) -> Error:
        """The error for a token that cannot follow a complete expression."""
        token, previous = self.next_token, self.tokens[self.position - 1]
        left, right = sanitize_for_message(previous.text), sanitize_for_message(token.text)
        if token.kind in _CLOSING_BRACKETS.values():
            message = f"This '{right}' closes no bracket. Remove it, or add the opening one."
        elif token.kind == "=":
            message = "An '=' does not belong here. State the expression alone, or compare with '=='."
        elif token.kind == ",":
            message = "A comma does not belong here. Write decimals with a point, as in 0.5."
        elif token.kind == "not":
            message = f"'{right}' cannot join two sides. Write a model as y = a*x."
        elif token.text in ("if", "for"):
            message = f"There is no '{right}'. Write where(x > 0, a, b) or sum(w[j], (j, 0, d-1))."
        elif previous.kind == "name" and calls.is_known_function(previous.text):
            message = f"A function needs brackets: write {left}({right}), or {left}*{right} for a product."
        else:
            message = (
                f"An operator is missing between '{left}' and '{right}'. For a product, write {left}*{right}."
            )
            if previous.kind == token.kind == "name":
                message += f" For one name, write `{left} {right}`."
        return self.make_error(token, message)
