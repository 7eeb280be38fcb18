"""The derivation of a Taylor polynomial."""

from collections.abc import Mapping

import sympy as sp

from symdescent.analysis.taylor.polynomials import build_taylor_polynomial
from symdescent.analysis.taylor.steps import derive_taylor_polynomial
from symdescent.derivation.stated_cost import StatedCost
from symdescent.ir.index_form import IndexForm
from symdescent.printing.derivations import Derivation, build_print_context
from symdescent.printing.function_notation import list_function_notation_notes


class TaylorDerivation(Derivation):
    """Its `result` is the polynomial."""

    def __init__(
        self, form: IndexForm, center_by_name: Mapping[str, sp.Basic], order: int, stated: StatedCost
    ) -> None:
        self.result = build_taylor_polynomial(form, center_by_name, order)
        self.steps, self.notes = derive_taylor_polynomial(form, center_by_name, order, stated)
        self.notes += list_function_notation_notes(step.rhs for step in self.steps)
        self.updates = []
        self.ranges = []
        self._context = build_print_context(form.arrays, self.ranges, stated)
