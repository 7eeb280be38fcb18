"""Exported NumPy, JAX, PyTorch and C agree with the kernel."""

import json
from pathlib import Path

import numpy as np
import pytest
from exported import TARGETS, assert_export_matches_kernel
from models import MODELS, generate_values
from random_costs import generate_random_cost

import symdescent as sd
from symdescent.backends.export.array_libraries import ArrayTarget
from symdescent.backends.export.c_library import TEMPLATES
from symdescent.ir.primitives import PRIMITIVES

SHARED_CASES_PATH = Path(__file__).parents[4] / "shared" / "data" / "hard-expressions.json"
HARD_CASES = json.loads(SHARED_CASES_PATH.read_text()) if SHARED_CASES_PATH.exists() else []

rng = np.random.default_rng(0)
SHAPES = {"X": (6, 3), "x": 6, "y": 6, "A": (4, 4), "w": 3, "u": 6, "W": (3, 4), "U": (4, 4)}
VALUES = {
    **{name: rng.normal(size=shape) for name, shape in SHAPES.items()},
    **{f"t{k}": value for k, value in enumerate(rng.normal(size=40))},
    "g": np.array([0, 2, 2, 1, 0, 2]),
    "h": np.array([1, 0, 3, 3, 1, 0]),
    "dose": np.array([0, 1, 2, 0, 3, 0.5]),
    "a": 0.7,
    "b": 1.3,
}
# The parameters of each cost.
STRUCTURED_COSTS = {
    "sum((w[g] + b*x - y)^2)": "w b",
    "sum((y[i] - sum(W[g[i], k]*U[h[i], k], (k, 0, m-1)))^2, (i, 0, n-1))": "W U",
    "sum(log(sum(exp(X @ W), axis=1))) - sum((X @ W)[i, h[i]], (i, 0, n-1))": "W",
    "sum(100*(u[j+1] - u[j]^2)^2 + (1 - u[j])^2, (j, 0, d-2))": "u",
    "sum(x[j]*u[j]*sin(u[Mod(j+1, 6)]) + u[5-j]*u[floor(j/2)]^2 + j*u[Min(j, 2)]^2, (j, 0, 5))": "u",
    "sum(u[2*j]*u[2*j+1]^2, (j, 0, 2))": "u",
    "sum(log(sum(exp(b*x[j]), (j, i, n-1))) - b*x[i], (i, 0, n-1))": "b",
    "sum((y[i] - sum(u[j]*x[i-j], (j, 0, i)))^2, (i, 0, n-1))": "u",
    "sum((u[j] - x[j])^2*j, (j, 1, d))": "u",
    "sum(U[j, j]^3 + sum(U[j, k]*U[k, j]*A[k, j], (k, 0, d-1)), (j, 0, d-1))": "U",
    "sum(exp(-sum((W[i, c] - W[j, c])^2, (c, 0, k-1))), (j, 0, m-1), (i, 0, m-1))": "W",
    "sum((y - a*dose^b)^2)": "a b",
    "sum(where(x > 0, log(a*x), b^2*x) + max(0, 1 - a*y, b*x))": "a b",
    "sum(loggamma(a + dose) + erf(b*x) + gamma(b - dose) + log_ndtr(9*a*x) + beta(a, b + dose))": "a b",
    "norm(w) + norm(W, 1) + sum(x*u) + 0*a": "w W u",
    " + ".join(f"(t{k} - {k % 7}*t{(k * k + 1) % 40}^2)^2" for k in range(40)): " ".join(
        f"t{k}" for k in range(40)
    ),
}


def sample_cases(cases, default_indices, **options):
    """Each case on each target. JAX compiles slowly, so by default it runs only the first of the sample."""
    return [
        pytest.param(
            target,
            case,
            id=f"{target}-{case['id'] if isinstance(case, dict) else str(case)[:40]}",
            marks=() if index in default_indices[: 1 if target == "jax" else None] else pytest.mark.slow,
            **options,
        )
        for index, case in enumerate(cases)
        for target in TARGETS
    ]


@pytest.mark.parametrize(("target", "seed"), sample_cases(range(40), [0, 1]))
def test_random_cost(target, seed):
    cost, values, _, _ = generate_random_cost(seed)
    assert_export_matches_kernel(target, cost, values, {name: values[name] for name in cost.wrt})


@pytest.mark.parametrize(("target", "case"), sample_cases(HARD_CASES, [0]))
def test_hard_expression(target, case):
    try:
        cost = sd.Cost(case["expr"], wrt=list(case["point"]))
        cost.compile().gradient(list(case["point"].values()))
    except sd.Error:
        assert case.get("may_refuse")
        return
    quantities = ["value", *(name for name in ("gradient", "hessian") if case.get(name))]
    assert_export_matches_kernel(target, cost, None, case["point"], quantities)


@pytest.mark.parametrize(("target", "name"), sample_cases(MODELS, [6]))
def test_model(target, name):
    model, values = MODELS[name], generate_values()
    assert_export_matches_kernel(
        target, model.build_cost("matrix"), values, {key: values[key] for key in model.wrt}
    )


@pytest.mark.parametrize(("target", "text"), sample_cases(STRUCTURED_COSTS, [0, 4, 11]))
def test_structured_cost(target, text):
    start = {name: VALUES[name] for name in STRUCTURED_COSTS[text].split()}
    cost = sd.Cost(text)
    start = {name: value for name, value in start.items() if name in cost.names}
    assert_export_matches_kernel(target, cost, VALUES, start)


UNARY_NAMES = [
    primitive.text_names.split()[0]
    for primitive in PRIMITIVES.values()
    if primitive.text_names and primitive.arity[0] == 1 and not primitive.is_user_defined
]
BINARY_CALLS = [
    f"{name}(a*x, 1.7)"
    for name in ("mod", "max", "min", "atan2", "beta", "binomial", "logaddexp", "hypot", "xlogy")
]


@pytest.mark.parametrize(
    ("target", "call"),
    sample_cases([*(f"{name}(a*x)" for name in UNARY_NAMES), *BINARY_CALLS, "polygamma(2, a*x)"], []),
)
def test_function(target, call):
    cost = sd.Cost(call, wrt="a")
    for x in (-23.4, -1.6, -0.3, 0.4, 2.7, 31.2):
        assert_export_matches_kernel(target, cost, {"x": x}, {"a": 1.0}, ["value", "gradient", "hessian"])


def test_every_base_primitive_has_a_template():
    base_functions = {
        function
        for function, primitive in PRIMITIVES.items()
        if primitive.decomposition is None and not primitive.is_user_defined
    }
    assert base_functions <= TEMPLATES.keys() & ArrayTarget("numpy").templates.keys()
