"""Lowering of several named outputs over one set of names and sizes."""

import numpy as np
import pytest
import sympy as sp

import symdescent as sd
from symdescent.api import binding
from symdescent.autodiff.kernel_programs import build_expression_values_program
from symdescent.frontend.parser import parse_expression

rng = np.random.default_rng(0)
A, B, X, W = rng.normal(size=(4, 3)), rng.normal(size=4), rng.normal(size=3), rng.normal(size=(3, 2))


def bind_outputs(texts, data, start):
    outputs = tuple((name, parse_expression(text)) for name, text in texts.items())
    inputs = binding.bind_inputs(binding.get_outputs_symbol_table(outputs, ()), None, data, start)
    return binding.build_kernel(binding.lower_and_stabilize_outputs(inputs.request), inputs)


def test_scalar_vector_and_matrix_outputs_match_numpy():
    texts = {
        "scalar": "sum(x) - 1",
        "vector": "(A @ x - b)/n",
        "matrix": "A @ W",
        "saturated": "log(1 + exp(900*x))",
    }
    expected = {
        "scalar": X.sum() - 1,
        "vector": (A @ X - B) / 4,
        "matrix": A @ W,
        "saturated": np.logaddexp(0, 900 * X),
    }
    kernel = bind_outputs(texts, {"A": A, "b": B}, {"x": X, "W": W})
    assert list(kernel.form.outputs) == list(texts)
    for name, blocks in kernel.form.outputs.items():
        entries = kernel.create_evaluator(build_expression_values_program, blocks)(
            np.concatenate([X, W.ravel()])
        )
        np.testing.assert_allclose(entries, np.ravel(expected[name]), rtol=1e-12)


def test_size_from_one_output_applies_to_another():
    outputs = (("first", parse_expression("x^2")), ("second", parse_expression("A @ x")))
    inputs = binding.bind_inputs(binding.get_outputs_symbol_table(outputs, ()), ("x",), {"A": A})
    form = binding.lower_outputs(inputs.request)
    assert binding.build_kernel(form, inputs).parameter_shapes == {"x": (3,)}
    assert [loop.length for loop in form.outputs["first"][0].loops] == list(form.arrays["x"].shape)


def test_subscripts_of_every_output_are_bounds_checked():
    with pytest.raises(sd.Error, match="subscript of x"):
        bind_outputs({"first": "A @ x", "second": "x[3]"}, {"A": A}, {"x": X})


def test_root_keeps_the_order_of_an_explicit_matrix():
    x, y, z = sp.symbols("x y z")
    result = sd.root([sp.Matrix([y - 2, x - 1]), z - 3], [0, 0, 0], max_iter=0)
    assert result.residuals.tolist() == [-2, -1, -3]


def test_root_ignores_an_identity_and_rejects_a_contradiction():
    assert sd.root(["x = 2", "x = x"], {"x": 0}).x.tolist() == [2]
    with pytest.raises(sd.Error, match="Equation 2, 1 = 0"):
        sd.root(["x = 2", "x + 1 = x"], {"x": 0})


def test_root_reparses_text_after_a_function_is_registered_again():
    def solve_with_factor(factor):
        class scaled_for_root(sp.Function):
            pass

        sd.register_function(scaled_for_root, lambda x: factor, lambda x: factor * x)
        return sd.root("scaled_for_root(x) = 8", {"x": 0}).x.tolist()

    assert solve_with_factor(2) == [4]
    assert solve_with_factor(4) == [2]
