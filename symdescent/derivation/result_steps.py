"""The final steps of a derivation: the result, and the gradient descent update."""

import contextlib
from collections.abc import Sequence

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.derivation.definition_steps import add_matrix_definition_steps
from symdescent.derivation.matrix_algebra import multiply_scalars_and_matrices
from symdescent.derivation.matrix_notation import NoMatrixFormError
from symdescent.derivation.nodes import (
    IndexNotationMatrix,
    InnerProduct,
    KroneckerDeltaEntry,
    Nabla,
    OrderedMatrixSum,
    PartialDerivative,
)
from symdescent.derivation.step_recorder import DerivationStep, StepRecorder

_MAX_INLINED_NODE_COUNT = 60  # a larger formula is more readable with named intermediates
_MAX_MATRIX_ROW_NODE_COUNT = 30  # a row of an explicit matrix cannot be wrapped


def add_result_steps(recorder: StepRecorder, blocks: Sequence[tuple[str, ...]]) -> None:
    """Add each block, with the intermediates inlined if it is short and in matrix notation otherwise.

    A block is the name of one parameter for a gradient, and of two for a Hessian.
    """
    derivatives = recorder.symbolic_derivatives
    order = len(blocks[0])
    if derivatives.has_only_scalar_parameters and len(derivatives.parameter_names) > 1:
        matrix = sp.ImmutableMatrix(
            derivatives.build_gradient() if order == 1 else derivatives.build_hessian()
        )
        if _has_short_rows_without_sums(matrix):
            recorder.append_step_unless_redundant(
                DerivationStep(
                    "the result", _make_gradient_or_hessian_symbol(recorder, matrix, order), matrix
                )
            )
            return
    is_backpropagated = recorder.is_backpropagated and order == 1
    is_long = (
        is_backpropagated
        and sum(_count_printed_nodes(derivatives.build_derivative_block(*names)) for names in blocks)
        > _MAX_INLINED_NODE_COUNT
    )
    for names in blocks:
        block = derivatives.build_derivative_block(*names)
        if isinstance(block, IndexNotationMatrix) or not block.is_Matrix:
            is_added = _add_entry_result_step_if_short(
                recorder, names, block.args[0] if block.is_Matrix else block
            )
        elif isinstance(block, sp.MatrixBase):
            if is_added := _has_short_rows_without_sums(block):
                lhs = _make_gradient_or_hessian_symbol(recorder, block, order, *names)
                recorder.append_step_unless_redundant(DerivationStep("the result", lhs, block))
        else:
            if is_long or _count_printed_nodes(block) > _MAX_INLINED_NODE_COUNT:
                with contextlib.suppress(NoMatrixFormError):
                    block = recorder.matrix_converter.convert_block(
                        *derivatives.build_derivative_index_formula(*names)
                    )
                    add_matrix_definition_steps(recorder)
            rule = "the result" if is_backpropagated else "in matrix form"
            recorder.append_step_unless_redundant(
                DerivationStep(rule, _make_gradient_or_hessian_symbol(recorder, block, order, *names), block)
            )
            is_added = True
        if not is_added and (is_backpropagated or len(blocks) > 1):  # otherwise the last step is the result
            variables, _ = recorder.make_generic_array_entries(*names)
            lhs = PartialDerivative(recorder.index_derivatives.cost_symbol, *variables)
            recorder.add_index_form_step(
                "the result", lhs, derivatives.build_derivative_index_formula(*names).entry
            )


def build_gradient_descent_updates(recorder: StepRecorder) -> list[DerivationStep]:
    derivatives = recorder.symbolic_derivatives
    convert = recorder.user_symbols.convert_index_formula
    step_size = convert(recorder.index_derivatives.get_auxiliary_symbol("alpha", "eta", "gamma"))
    updates = []
    for name in derivatives.parameter_names:
        gradient = derivatives.build_derivative_block(name)
        if gradient.is_Matrix and not isinstance(gradient, IndexNotationMatrix | sp.ZeroMatrix):
            if (
                len(derivatives.parameter_names) > 1
                or _count_printed_nodes(gradient) > _MAX_INLINED_NODE_COUNT
                or gradient.is_Add
            ):
                gradient = _make_gradient_or_hessian_symbol(recorder, gradient, 1, name)
            parameter = recorder.user_symbols.get_symbol(name)
            updated_value = OrderedMatrixSum(parameter, multiply_scalars_and_matrices(-step_size, gradient))
        else:
            (entry,), _ = recorder.make_generic_array_entries(name)
            parameter = convert(entry)
            partial = convert(PartialDerivative(recorder.index_derivatives.cost_symbol, entry))
            updated_value = parameter - step_size * partial
        updates.append(DerivationStep("gradient descent", parameter, updated_value))
    return updates


def _add_entry_result_step_if_short(recorder: StepRecorder, names: tuple[str, ...], entry: sp.Expr) -> bool:
    variables, _ = recorder.make_generic_array_entries(*names)
    partial = PartialDerivative(recorder.index_derivatives.cost_symbol, *variables)
    is_short = _count_printed_nodes(entry) <= _MAX_INLINED_NODE_COUNT and (
        len(names) == 1 or recorder.symbolic_derivatives.has_only_scalar_parameters or not entry.has(sp.Sum)
    )
    # Inlining would undo the simplification of the previous step.
    has_summed_delta = any(node.has(KroneckerDeltaEntry) for node in entry.atoms(sp.Sum))
    has_expanded_softmax = entry.has(sp.Sum) and recorder.index_derivatives.softmax_definitions
    is_short = is_short and not (has_summed_delta or has_expanded_softmax)
    if is_short:
        rule = "in matrix form" if entry.has(InnerProduct) else "the result"
        recorder.append_step_unless_redundant(
            DerivationStep(rule, recorder.user_symbols.convert_index_formula(partial), entry)
        )
    return is_short


def _make_gradient_or_hessian_symbol(
    recorder: StepRecorder, block: sp.MatrixExpr, order: int, *names: str
) -> Nabla:
    """Make the symbol ∇J or ∇²J, subscripted by `names` if the cost has several parameters."""
    symbols = recorder.user_symbols
    has_subscripts = len(recorder.symbolic_derivatives.parameter_names) > 1
    variables = [symbols.get_symbol(name) for name in names] if has_subscripts else []
    cost_symbol = symbols.convert_index_formula(recorder.index_derivatives.cost_symbol)
    return Nabla(cost_symbol, order, *block.shape, *variables)


def _has_short_rows_without_sums(matrix: sp.Matrix) -> bool:
    return not matrix.has(sp.Sum) and all(
        sum(map(_count_printed_nodes, row)) <= _MAX_MATRIX_ROW_NODE_COUNT for row in matrix.tolist()
    )


def _count_printed_nodes(expr: sp.Basic) -> int:
    """Count the printed symbols, numbers and operations, stopping once above `_MAX_INLINED_NODE_COUNT`."""
    traversal = sp.preorder_traversal(expr)
    count = 0
    for node in traversal:
        count += 1
        if count > _MAX_INLINED_NODE_COUNT:
            break
        if node.is_symbol or (isinstance(node, sp.Tuple | MatrixElement) and not expr.is_Matrix):
            traversal.skip()
    return count
