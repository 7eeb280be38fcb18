"""Identifiers and integer expressions in generated source. User text is never copied unsanitised."""

import itertools
import keyword
import re
from collections.abc import Callable

import sympy as sp
from sympy.printing.str import StrPrinter

from symdescent.backends.cpu import expression_printer
from symdescent.compiler import frame
from symdescent.errors import Error

_KERNEL_NAMES = """
    kernel frame x out work sums scratch direction stage tile start stop first last_row min max range inf nan
    Floats Ints view padded_view view_int64 view_int32 view_float32 floats ints lanes fill address
    mask_lanes convert_to_float broadcast reduce_add reduce_max select_larger multiply_add
    multiply_matrix_vector multiply_matrices multiply_to_symmetric multiply_indexed_rows
    multiply_indexed_columns prefetch prefetch_range prefetch_row_part
"""
_MAX_STEM_LENGTH = 40  # keeps the source readable


class IdentifierTable:
    """Maps each name to a similar, unique ASCII identifier."""

    def __init__(self) -> None:
        self._used_identifiers = {
            *_KERNEL_NAMES.split(),
            *vars(frame),
            *expression_printer.RESERVED_NAMES,
            *keyword.kwlist,
        }
        self._identifier_by_name: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self._identifier_by_name:
            self._identifier_by_name[name] = self.create_identifier(name)
        return self._identifier_by_name[name]

    def create_identifier(self, name: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:_MAX_STEM_LENGTH]
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        candidates = itertools.chain(
            [stem, f"{stem}_"], (f"{stem}_{number}" for number in itertools.count(2))
        )
        identifier = next(candidate for candidate in candidates if candidate not in self._used_identifiers)
        self._used_identifiers.add(identifier)
        return identifier


class IntegerPrinter(StrPrinter):
    """Prints subscripts, limits and offsets. `format_reference` prints their symbols and array entries."""

    def __init__(self, format_reference: Callable[[sp.Expr], str]) -> None:
        super().__init__({"order": "none"})
        self._print_Symbol = self._print_Dummy = self._print_Indexed = format_reference

    def doprint(self, expr: sp.Expr) -> str:
        return str(expr.p) if expr.is_Integer else super().doprint(expr)

    def _print_Add(self, expr: sp.Add, order: str | None = None) -> str:
        number, rest = expr.as_coeff_Add()
        terms = sorted(sp.Add.make_args(rest), key=lambda term: term.could_extract_minus_sign())
        if number != 0:
            terms.append(number)
        return " + ".join(map(self._print, terms)).replace("+ -", "- ")

    def _print_Mul(self, expr: sp.Mul) -> str:
        if sp.denom(expr) != 1:
            raise Error(f"The subscript or limit {expr} may not be an integer. Wrap it in floor().")
        return super()._print_Mul(expr)

    def _print_Rational(self, expr: sp.Rational) -> str:
        raise Error(f"A subscript or limit contains the fraction {expr}. Wrap it in floor().")

    def _print_floor(self, expr: sp.floor) -> str:
        numerator, denominator = map(self._print, expr.args[0].as_numer_denom())
        return f"(({numerator}) // ({denominator}))"

    def _print_ceiling(self, expr: sp.ceiling) -> str:
        return f"(-{self._print_floor(sp.floor(-expr.args[0], evaluate=False))})"

    def _print_Mod(self, expr: sp.Mod) -> str:
        return f"(({self._print(expr.args[0])}) % ({self._print(expr.args[1])}))"

    def _print_LatticeOp(self, expr: sp.Expr) -> str:
        return f"{type(expr).__name__.lower()}({', '.join(map(self._print, expr.args))})"
