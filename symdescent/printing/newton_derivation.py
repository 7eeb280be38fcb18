"""The derivation of Newton's step."""

from symdescent.analysis.taylor.newton_step import derive_newton_step
from symdescent.derivation.stated_cost import StatedCost
from symdescent.derivation.symbolic_derivatives import get_symbolic_derivatives
from symdescent.ir.index_form import IndexForm
from symdescent.printing.derivations import Derivation, build_print_context

_VECTOR_NOTE = "The vectors hold every parameter in order, and arrays row by row."
_MINIMUM_NOTE = "The quadratic model has a unique minimum only where the Hessian is positive definite."


class NewtonDerivation(Derivation):
    """Its `result` is the step."""

    def __init__(self, form: IndexForm, stated: StatedCost | None = None) -> None:
        derivatives = get_symbolic_derivatives(form)
        self.steps, self.updates, self.result = derive_newton_step(derivatives, stated)
        self.ranges = []
        self._context = build_print_context(form.arrays, self.ranges, stated)
        self.notes = [_MINIMUM_NOTE]
        if any(len(array.axes) > 1 for array in form.parameters):
            self.notes.insert(0, _VECTOR_NOTE)
