"""The symbols of the printed update rules."""

import re

import sympy as sp
from sympy.core.symbol import Str
from sympy.printing.printer import Printer

parameter_count = sp.Symbol("d", integer=True, positive=True)


class Phrase(sp.Expr):
    """`Phrase(Str(text), Str(latex), *symbols)`: notation that SymPy lacks, in which #0 is `symbols[0]`."""

    is_commutative = True
    is_number = False

    def _fill_template(self, printer: Printer, template: Str) -> str:
        return re.sub(r"#(\d)", lambda match: printer._print(self.args[2 + int(match[1])]), template.name)

    def _sympystr(self, printer: Printer) -> str:
        return self._fill_template(printer, self.args[0])

    def _latex(self, printer: Printer) -> str:
        return self._fill_template(printer, self.args[1])


def make_phrase(text: str, latex: str, symbol_names: str = "") -> Phrase:
    return Phrase(Str(text), Str(latex), *map(sp.Symbol, symbol_names.split()))


def make_text_phrase(text: str, symbol_names: str = "") -> Phrase:
    """A phrase of plain words, between which the symbols are typeset as mathematics."""
    parts = re.split(r"(#\d)", text)
    latex = "".join(f"{{{part}}}" if part.startswith("#") else rf"\text{{{part}}}" for part in parts if part)
    return make_phrase(text, latex, symbol_names)


def make_vector_symbol(name: str) -> sp.MatrixSymbol:
    return sp.MatrixSymbol(name, parameter_count, 1)


def make_matrix_symbol(name: str) -> sp.MatrixSymbol:
    return sp.MatrixSymbol(name, parameter_count, parameter_count)


def build_assignment(target: sp.Basic, value: sp.Basic) -> sp.Eq:
    return sp.Eq(target, value, evaluate=False)


theta, gradient, hessian = make_vector_symbol("theta"), make_vector_symbol("g"), make_matrix_symbol("H")
step_length, damping = sp.symbols("alpha mu")
