"""The differentiation passes, interpreted without a back end."""

import numpy as np
import pytest
import reference
import sympy as sp
from interpreter import interpret_program

import symdescent as sd
from symdescent.autodiff import kernel_programs, passes
from symdescent.ir.index_form import ExpressionBlock

rng = np.random.default_rng(0)
X, y, w, v = rng.normal(size=(3, 2)), rng.normal(size=3), rng.normal(size=2), rng.normal(size=2)
RESIDUALS, JACOBIAN = np.sin(X @ w) - y, np.cos(X @ w)[:, None] * X


def compute_cost(w):
    return np.log(np.sum((np.sin(X @ w) - y) ** 2))


def apply_pass(differentiate, program, kernel):
    """The outputs of the new program. The input must stay unchanged."""
    text, used_names = str(program), set(program.name_generator.used_names)
    result = differentiate(program)
    assert (str(program), program.name_generator.used_names) == (text, used_names)
    directions = dict.fromkeys(result.direction_names, v)
    return interpret_program(result, {"X": X, "y": y, "w": w, **kernel.sizes, **directions})


@pytest.mark.parametrize(
    ("differentiate", "labels"),
    [
        (passes.add_gradient, ["value", "gradient"]),
        (passes.add_gradient_and_hessian, ["value", "gradient", "hessian"]),
        (passes.add_hessian_vector_product, ["value", "hvp"]),
    ],
)
def test_cost_derivatives(differentiate, labels):
    kernel = sd.Cost("log(sum((sin(X@w) - y)^2))", "w").compile({"X": X, "y": y})
    outputs = apply_pass(differentiate, kernel_programs.build_value_program(kernel.form), kernel)
    gradient, hessian = (
        reference.compute_gradient(compute_cost, w),
        reference.compute_hessian(compute_cost, w),
    )
    expected = {
        "value": compute_cost(w),
        "gradient": gradient,
        "hessian": hessian.ravel(),
        "hvp": hessian @ v,
    }
    assert list(outputs) == labels
    for label in labels:
        np.testing.assert_allclose(outputs[label], expected[label], rtol=1e-8)


@pytest.mark.parametrize(
    ("differentiate", "expected"),
    [
        (passes.add_transposed_jacobian, {"jacobian": JACOBIAN.T}),
        (
            passes.add_gauss_newton_model,
            {
                "value": RESIDUALS @ RESIDUALS,
                "gradient": 2 * RESIDUALS @ JACOBIAN,
                "hessian": 2 * JACOBIAN.T @ JACOBIAN,
            },
        ),
    ],
)
def test_residual_derivatives(differentiate, expected):
    kernel = sd.Cost("sum(sin(X@w) - y)", "w").compile({"X": X, "y": y})
    (row_sum,) = sp.Add.make_args(kernel.form.expr)
    program = kernel_programs.build_expression_values_program(
        kernel.form, (ExpressionBlock(row_sum.body, (row_sum.loop,)),)
    )
    outputs = apply_pass(differentiate, program, kernel)
    assert list(outputs) == ["entries", *expected]
    for label, value in {"entries": RESIDUALS, **expected}.items():
        np.testing.assert_allclose(outputs[label], np.ravel(value), rtol=1e-12)
