"""Every printed equation holds, and every printed derivative equals the compiled one."""

import numpy as np
import pytest
from derivation_evaluator import (
    DerivationEvaluator,
    assert_steps_hold,
    evaluate_flat_gradient,
    evaluate_flat_hessian,
)
from models import MODELS, generate_values
from random_costs import generate_random_cost

import symdescent as sd

VALUES = generate_values(rows=4, columns=3) | {"n": 4, "d": 3, "k": 2}
RNG = np.random.default_rng(1)
EXTENDED_VALUES = VALUES | {
    "a": 0.8,
    "b": 0.4,
    "c": RNG.normal(size=2),
    "g": np.array([0, 2, 1, 2]),
    "t": RNG.normal(size=4),
    "x": RNG.uniform(0.5, 1.5, 4),
    "A": RNG.normal(size=(3, 3)),
}
NETWORK_SHAPES = {"X": "n,d", "W": "d,k", "c": "k", "v": "k", "y": "n"}
COST_ARGUMENTS = {
    "rosenbrock": ("(1 - a)^2 + 100*(b - a^2)^2", "a, b", None),
    "quotient": ("sin(a^2)*exp(a)/(1 + b^2) + a^b + sqrt(1 + a^2)", "a, b", None),
    "curve": ("mean((y - a*exp(-b*x))^2)", "a, b", None),
    "intercept": ("mean(log(1 + exp(X@w + b)) - y*(X@w + b)) + lambda*norm(w)^2", "w, b", None),
    "cross-entropy": ("-mean(y*log(sigmoid(X@w)) + (1 - y)*log(1 - sigmoid(X@w)))", "w", None),
    "hinge": ("mean(max(0, 1 - (2*y - 1)*(X@w))) + lambda*norm(w)", "w", None),
    "quadratic": ("w@A@w/2 + norm(w, 1)^2", "w", None),
    "log-sum-exp": ("log(sum(exp(X@w)))", "w", None),
    "variance": ("mean((X@w - mean(X@w))^2)", "w", None),
    "biases": ("mean((tanh(X@W + c)@v + b - y)^2)", "W, c, v, b", NETWORK_SHAPES),
    "softmax": (
        "-sum(Y[i, l]*log(exp(U[i, l])/sum(exp(U[i, m]), (m, 0, k-1))), (l, 0, k-1), (i, 0, n-1))",
        "U",
        None,
    ),
    "chained": ("sum(100*(x[j+1] - x[j]^2)^2 + (1 - x[j])^2, (j, 0, n-2))", "x", None),
    "curvature": ("sum((x[j+2] - 2*x[j+1] + x[j])^4, (j, 0, n-3))", "x", None),
    "periodic": ("sum(sin(x[Mod(j + 1, n)] - x[j]), (j, 0, n-1))", "x", None),
    "one-based with intercept": ("sum((t[0] + sum(t[j]*X[i, j], (j, 1, d)) - y[i])^2, (i, 1, n))", "t", None),
    "one-based": ("sum(exp(sum(w[j]*X[i, j], (j, 1, d))), (i, 1, n))", "w", None),
    "triangular": ("sum(sum(x[j], (j, 0, i))^3, (i, 0, n-1))", "x", None),
    "pairs": ("sum(sum(exp((x[i] - x[j])^2), (j, i+1, n-1)), (i, 0, n-1))", "x", None),
    "index array": ("log(sum((y[i] - w[g[i]])^2, (i, 0, n-1)))", "w", {"w": "d"}),
    "diagonal": ("sum(A[j, j]^3, (j, 0, d-1)) + sum(A*A.T)", "A", {"A": "d,d"}),
    "entries": ("w[0]*w[1]*w[2] + (w[2] - w[0]^2)^2", "w", None),
    "norm": ("norm(X@w - y) + abs(w@w - 3)", "w", None),
    "product": ("Product(a + x[j]^2, (j, 0, n-1))", "x, a", None),
    "products": ("sum(sin(Product(1 + X[i, j]*w[j], (j, 0, d-1))), (i, 0, n-1))", "w", None),
}


def assert_matches_kernel(cost, values, x, *equivalent_costs):
    data = {name: values[name] for name in cost.names if name not in cost.parameters}
    kernel = cost.compile(data, {name: values[name] for name in cost.parameters})
    for variant in (cost, *equivalent_costs):
        np.testing.assert_allclose(
            evaluate_flat_gradient(variant, values), kernel.gradient(x), rtol=1e-9, atol=1e-11
        )
        np.testing.assert_allclose(
            evaluate_flat_hessian(variant, values), kernel.hessian(x), rtol=1e-9, atol=1e-11
        )


def assert_matches_finite_differences(cost, values):
    """Differentiate the first step, which is the cost as stated."""
    steps = [step for step in cost.derivation().steps[:2] if step.rule in ("the cost", "with indices")]
    evaluator = DerivationEvaluator(cost, values, steps)
    entries, cost_symbol = evaluator.list_entries(*cost.parameters), steps[0].lhs
    gradient = [evaluator.estimate_derivative(cost_symbol, [entry], {}) for entry in entries]
    np.testing.assert_allclose(evaluate_flat_gradient(cost, values), gradient, rtol=1e-4, atol=1e-4)
    hessian = evaluate_flat_hessian(cost, values)
    np.testing.assert_allclose(hessian, hessian.T, atol=1e-10)
    for row in {0, len(entries) // 2, len(entries) - 1}:
        expected = [
            evaluator.estimate_derivative(cost_symbol, [entries[row], entry], {}) for entry in entries
        ]
        np.testing.assert_allclose(hessian[row], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_standard_model_derivations_hold(name):
    matrix_cost, index_cost = MODELS[name].build_cost("matrix"), MODELS[name].build_cost("index")
    for cost in (matrix_cost, index_cost):
        assert_steps_hold(cost, VALUES, cost.derivation("hessian"), sample_count=2)
    assert_matches_kernel(matrix_cost, VALUES, MODELS[name].flatten_parameters(VALUES), index_cost)


@pytest.mark.parametrize("name", COST_ARGUMENTS)
def test_derivations_of_other_structures_hold(name):
    cost = sd.Cost(*COST_ARGUMENTS[name])
    assert_steps_hold(cost, EXTENDED_VALUES, cost.derivation("hessian"), sample_count=6)
    assert_matches_finite_differences(cost, EXTENDED_VALUES)


@pytest.mark.parametrize("seed", range(16))
def test_random_cost_derivations_hold(seed):
    cost, values, x, _ = generate_random_cost(seed)
    assert_steps_hold(cost, values, cost.derivation("hessian"), sample_count=2)
    if seed < 3:
        assert_matches_kernel(cost, values, x)
    else:
        assert_matches_finite_differences(cost, values)


def test_incorrect_step_fails_the_assertion():
    cost = MODELS["ridge"].build_cost("matrix")
    derivation = cost.derivation()
    derivation.steps[-2] = derivation.steps[-2]._replace(rhs=2 * derivation.steps[-2].rhs)
    with pytest.raises(AssertionError, match="substitute"):
        assert_steps_hold(cost, VALUES, derivation)
