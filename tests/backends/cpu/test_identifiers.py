"""A user's names never shadow those of generated source."""

import ast
import inspect
import re

import numpy as np
import pytest

import symdescent as sd
from symdescent.backends.cpu import (
    codegen,
    contraction_calls,
    expression_printer,
    implementations,
    source_writer,
)
from symdescent.backends.cpu.identifiers import IdentifierTable
from symdescent.backends.cpu.native import kernel_namespace


@pytest.mark.parametrize(
    "module", [contraction_calls, codegen, expression_printer, implementations, source_writer]
)
def test_every_generated_name_is_reserved(module):
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    texts = "\n".join(value for value in constants if isinstance(value, str))
    names = set(re.findall(r"(?m)\w+(?=\()|^\w+$", texts)) & set(vars(kernel_namespace))
    assert names
    assert [name for name in names if IdentifierTable()(name) == name] == []


def test_user_names_may_equal_minibatch_function_names():
    X = np.random.default_rng(0).normal(size=(20, 33))
    plain, clashing = (
        sd.minimize(
            f"mean(({a} @ {w} + {b} - {y})^2)", data={a: X, y: X[:, 0]}, wrt=[w, b], batch_size=4, epochs=1
        )
        for a, w, b, y in ["Xwby", ("multiply_indexed_rows", "multiply_indexed_columns", "prefetch", "batch")]
    )
    assert clashing.x == pytest.approx(plain.x)
