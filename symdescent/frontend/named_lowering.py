"""Lowers a cost with its named definitions kept as arrays, for a derivation. Kernels use the plain form."""

import dataclasses
import functools

import sympy as sp

from symdescent.errors import Error
from symdescent.frontend.definitions import CostStatement, expand_definitions, substitute_definitions
from symdescent.frontend.lowering import lower_outputs
from symdescent.frontend.matrix_abs import restore_elementwise_abs
from symdescent.frontend.shape_inference import Shape
from symdescent.frontend.symbol_table import SymbolTable
from symdescent.ir.index_form import IndexForm

_COST_KEY = ""  # differs from every defined name


@functools.lru_cache(maxsize=64)
def lower_with_definitions(table: SymbolTable, form: IndexForm) -> IndexForm:
    """`form`, which was lowered from `table`, with `definitions`. It is unchanged if no name can be kept."""
    if table.statement is None or not table.statement.definitions:
        return form
    try:
        return _lower_with_definitions(table, table.statement, form) or form
    except Error:  # the shape of a name fits its uses only once it is substituted
        return form


def _lower_with_definitions(
    table: SymbolTable, statement: CostStatement, form: IndexForm
) -> IndexForm | None:
    parameters = [array.name for array in form.parameters]
    shapes = {name: form.arrays[name].shape for name in table.unsubscripted_names if name in form.arrays}
    shapes |= table.user_shapes

    def lower_expressions(outputs: dict[str, sp.Expr], defined_shapes: dict[str, Shape]) -> IndexForm:
        outputs = {name: restore_elementwise_abs(expr) for name, expr in outputs.items()}
        return lower_outputs(SymbolTable(outputs, shapes | defined_shapes), parameters, {})

    values = expand_definitions(statement.definitions)
    values = {name: value for name, value in values.items() if _is_named_intermediate(value, table)}
    if not values:
        return None
    value_blocks = lower_expressions({_COST_KEY: table.expr, **values}, {}).outputs
    inlined_values: dict[str, sp.Expr] = {}
    outputs: dict[str, sp.Expr] = {}
    for name, value in (*statement.definitions.items(), (_COST_KEY, statement.body)):
        target = outputs if name in values or name == _COST_KEY else inlined_values
        target[name] = substitute_definitions(value, inlined_values)
    matrix_names = {symbol.name for symbol in sp.Tuple(*outputs.values()).atoms(sp.MatrixSymbol)}
    named_form = lower_expressions(
        outputs,
        {
            name: tuple(loop.length for loop in value_blocks[name][0].loops)
            for name in values
            if name not in matrix_names
        },
    )
    if any(len(blocks) > 1 for blocks in named_form.outputs.values()):
        return None
    definitions = {name: named_form.outputs[name][0] for name in values}
    for name, block in definitions.items():
        if tuple(loop.span for loop in block.loops) != named_form.arrays[name].axes:
            return None
    named_form.name_generator.used_names.add(form.cost_name)
    return dataclasses.replace(
        named_form,
        expr=named_form.outputs[_COST_KEY][0].expr,
        outputs={},
        definitions=definitions,
        cost_name=form.cost_name,
    )


def _is_named_intermediate(value: sp.Expr, table: SymbolTable) -> bool:
    """False for a constant, a size, a subscript, an alias, and a formula in the index of an enclosing sum."""
    names = SymbolTable(value, {}).original_symbols.keys()
    return (
        not value.is_symbol
        and names <= table.original_symbols.keys()
        and not names <= table.size_names | table.index_array_names | {"n"}
    )
