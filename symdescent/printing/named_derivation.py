"""The derivation of a cost with named definitions."""

import sympy as sp

from symdescent.derivation.matrix_algebra import multiply_scalars_and_matrices
from symdescent.derivation.nodes import IndexNotationMatrix, Nabla, OrderedMatrixSum
from symdescent.derivation.stated_cost import StatedCost
from symdescent.derivation.step_recorder import DerivationStep
from symdescent.derivation.symbolic_derivatives import get_symbolic_derivatives
from symdescent.ir.index_form import IndexForm
from symdescent.printing.derivations import Derivation


class NamedDerivation(Derivation):
    """Its steps use the names of `named_form`. Its `result` is that of `form`, which has them substituted."""

    def __init__(self, form: IndexForm, named_form: IndexForm, of: str, stated: StatedCost) -> None:
        super().__init__(named_form, of, stated)
        derivatives = get_symbolic_derivatives(form)
        self.result = derivatives.build_hessian() if of == "hessian" else derivatives.build_gradient()
        # A name can hide a simplification, as in log(p) for p = sigmoid(z).
        if not derivatives.index_derivatives.rewrites or isinstance(self.result, dict | IndexNotationMatrix):
            return
        if (result := sp.sympify(self.result, strict=True)) != self.steps[-1].rhs:
            lhs = Nabla(self.steps[0].lhs, 2 if of == "hessian" else 1, *result.shape)
            self.steps.append(DerivationStep("simplified", lhs, result))
            self.updates = [_replace_gradient_by_symbol(update, lhs, named_form) for update in self.updates]


def _replace_gradient_by_symbol(update: DerivationStep, gradient: Nabla, form: IndexForm) -> DerivationStep:
    """The update of a single array would repeat its gradient before the simplification."""
    if not update.lhs.is_Matrix:
        return update
    derivatives = get_symbolic_derivatives(form)
    step_size = derivatives.index_derivatives.get_auxiliary_symbol("alpha", "eta", "gamma")
    step = multiply_scalars_and_matrices(-derivatives.user_symbols.convert_index_formula(step_size), gradient)
    return update._replace(rhs=OrderedMatrixSum(update.lhs, step))
