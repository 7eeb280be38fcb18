"""Decides which line breaks end a statement. Any other line break is white space."""

import itertools
from collections.abc import Iterator, Sequence

from symdescent.frontend.parser import calls
from symdescent.frontend.parser.tokenizer import Token, make_syntax_error, tokenize_source

_OPERAND_END_KINDS = ("name", "quoted", "number", ")", "]")
_OPERAND_START_KINDS = ("name", "quoted", "number", "(")


def insert_statement_separators(source: str, tokens: list[Token], is_cost: bool) -> list[Token]:
    """`tokens` with a ";" before each line that cannot continue the equation above it."""
    if "\n" not in source:
        return tokens
    separator_indices = set()
    statement_start, has_equals_sign = 0, False
    signed_line_indices: list[int] = []
    for index, starts_line in _iterate_unbracketed_tokens(source, tokens):
        token, previous = tokens[index], tokens[index - 1]
        may_start_statement = starts_line and has_equals_sign and previous.kind in _OPERAND_END_KINDS
        is_call = token.kind == "(" and calls.is_known_function(previous.text)
        if may_start_statement and token.kind in _OPERAND_START_KINDS and not is_call:
            separator_indices.add(index)
            statement_start, has_equals_sign, signed_line_indices = index, False, []
        elif may_start_statement and token.kind in ("+", "-"):
            signed_line_indices.append(index)
        elif token.kind == ";" and tokens[index + 1].kind != "end":
            statement_start, has_equals_sign, signed_line_indices = index + 1, False, []
        elif token.kind == "=":
            has_equals_sign = True
    if is_cost and signed_line_indices:
        separator_indices.update(
            _find_sign_token_starting_cost(source, tokens, statement_start, signed_line_indices)
        )
    separated_tokens = []
    for index, token in enumerate(tokens):
        if index in separator_indices:
            separated_tokens.append(Token(";", ";", token.offset))
        separated_tokens.append(token)
    return separated_tokens


def format_on_one_line(source: str, *, is_cost: bool = False) -> str:
    """`source` with single spaces, and a semicolon for each line break that ends a statement."""
    tokens = (
        insert_statement_separators(source, list(tokenize_source(source)), is_cost) if "\n" in source else []
    )
    offsets = [token.offset for token in tokens if token.kind == ";" and source[token.offset] != ";"]
    statements = (source[start:end] for start, end in itertools.pairwise([0, *offsets, len(source)]))
    return "; ".join(" ".join(statement.split()) for statement in statements)


def _iterate_unbracketed_tokens(source: str, tokens: Sequence[Token]) -> Iterator[tuple[int, bool]]:
    """The index of each token but the first that is outside all brackets, and whether it starts a line."""
    depth = 0
    for index, (previous, token) in enumerate(itertools.pairwise(tokens), 1):
        depth += (previous.kind in ("(", "[")) - (previous.kind in (")", "]"))
        if depth == 0:
            yield index, "\n" in source[previous.offset + len(previous.text) : token.offset]


def _find_sign_token_starting_cost(
    source: str, tokens: Sequence[Token], statement_start: int, signed_line_indices: Sequence[int]
) -> list[int]:
    """A line such as -sum(log(p)) cannot continue the definition of p, so it starts the cost."""
    names = [token.text.strip("`") for token in tokens]
    if names[statement_start] not in names[statement_start + 1 :]:
        return []
    first_use = names.index(names[statement_start], statement_start + 1)
    candidates = [index for index in signed_line_indices if index < first_use]
    if len(candidates) > 1:
        raise make_syntax_error(
            source,
            tokens[candidates[0]].offset,
            "This line could continue the definition or start the cost. End the definition with ';'.",
        )
    return candidates
