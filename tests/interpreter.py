"""A reference interpreter of `Program`, by SymPy substitution. It is independent of every back end."""

import itertools
import math
import operator

import numpy as np
import sympy as sp

from symdescent.ir.index_form import find_references, get_reference_name, get_subscripts

OPERATIONS = {"sum": (operator.add, 0), "product": (operator.mul, 1), "max": (max, -math.inf)}


def interpret_program(program, values):
    """Each named output as a flat vector. `values` has the zero-based inputs and the sizes, by name."""
    memory = {
        (name, subscripts): value
        for name, array in {**values, **program.constant_tables}.items()
        for subscripts, value in np.ndenumerate(array)
    }

    def locate_entry(reference, indices):
        return get_reference_name(reference), tuple(
            int(evaluate(s, indices)) for s in get_subscripts(reference)
        )

    def evaluate(expr, indices):
        entries = {
            entry: sp.S(memory.get(locate_entry(entry, indices), 0)) for entry in find_references(expr)
        }
        return float(expr.xreplace(entries | indices))

    def list_values(span, indices):
        first, last = (int(evaluate(limit, indices)) for limit in span)
        return range(first, last + 1)

    def execute_loops(statement, loops, indices):
        if loops:
            for value in list_values(loops[0].span, indices):
                execute_loops(statement, loops[1:], indices | {loops[0].index: sp.Integer(value)})
        else:
            combine, identity = OPERATIONS[statement.operation]
            key = locate_entry(statement.target, indices)
            memory[key] = combine(memory.get(key, identity), evaluate(statement.body, indices))

    def read_array(name):
        axes = [list_values(span, {}) for span in program.arrays[name].axes]
        return [memory.get((name, subscripts), 0) for subscripts in itertools.product(*axes)]

    for statement in program.statements:
        execute_loops(statement, statement.loops, {})
    return {
        label: np.concatenate(list(map(read_array, names))) for label, names in program.named_outputs.items()
    }
