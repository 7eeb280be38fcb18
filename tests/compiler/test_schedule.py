"""The compiler's passes, interpreted without a back end."""

import numpy as np
import pytest
from interpreter import interpret_program
from scipy import sparse

import symdescent as sd
from symdescent.autodiff import kernel_programs
from symdescent.compiler.contractions import Contraction
from symdescent.compiler.inputs import SPARSE_PARTS
from symdescent.compiler.schedule import build_schedule

X = np.array([[0.5, 0.0], [0.0, -1.5], [2.0, 0.25]])
DATA = {"X": X, "y": np.array([1.0, -2.0, 0.5]), "g": np.array([1, 0, 1])}
CSR_PARTS = {f"X.{part}": getattr(sparse.csr_array(X), part) for part in SPARSE_PARTS}


def compile_cost(text):
    return sd.Cost(text, "w").compile(DATA)


@pytest.mark.parametrize("formats", [(), (("X", "float32"),), (("X", "sparse int32"),)])
@pytest.mark.parametrize(
    "text",
    [
        "sum((sin(X@w) - y)^2)",
        "sum(cos((X@w)[i] + w[g[i]]), (i, 0, n-1))",
        "sum(cos(X[i, j] - w[j]), (j, 0, d-1), (i, 0, n-1))",
    ],
)
def test_scheduling_preserves_the_outputs_and_its_input(text, formats):
    kernel = compile_cost(text)
    program = kernel_programs.build_hessian_program(kernel.form)
    values = {**DATA, **CSR_PARTS, **kernel.sizes, "w": [0.3, -0.7]}
    listing, array_names = str(program), set(program.arrays)
    scheduled = build_schedule(program, formats).program
    assert (str(program), set(program.arrays)) == (listing, array_names)
    actual, expected = interpret_program(scheduled, values), interpret_program(program, values)
    for label in "value", "gradient", "hessian":
        np.testing.assert_allclose(actual[label], expected[label], rtol=1e-12)


def test_linear_model_has_one_pass_over_the_rows_and_a_symmetric_contraction():
    schedule = build_schedule(kernel_programs.build_hessian_program(compile_cost("sum(exp(X@w))").form), ())
    (stage,) = [stage for stage in schedule.stages if stage.row_span]
    contractions = [statement for statement in stage.statements if isinstance(statement, Contraction)]
    assert [contraction.is_symmetric for contraction in contractions if contraction.column_loops] == [True]


def test_later_stage_recomputes_a_row_local_array():
    program = kernel_programs.build_value_program(compile_cost("mean((tanh(X@w) - mean(tanh(X@w)))^2)").form)
    schedule = build_schedule(program, ())
    first, second = (set(stage.statements) for stage in schedule.stages if stage.row_span)
    recomputed_names = {statement.target_name for statement in first & second}
    assert len(recomputed_names) == 2  # X@w and its tanh
    assert recomputed_names <= schedule.tiled_names
