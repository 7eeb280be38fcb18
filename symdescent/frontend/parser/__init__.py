"""The text notation: `tokenizer` feeds `grammar`, which builds SymPy through `calls` and `builders`.

Text is never run as code. The only outcomes are an expression and an `Error` that shows the location.
"""

from symdescent.frontend.parser.grammar import parse_equation, parse_expression, parse_shape, parse_statements
from symdescent.frontend.parser.statements import format_on_one_line

__all__ = ["format_on_one_line", "parse_expression", "parse_equation", "parse_shape", "parse_statements"]
