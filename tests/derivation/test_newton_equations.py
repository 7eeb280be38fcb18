"""Every equation of Newton's derivation holds, against NumPy and central differences."""

import numpy as np
import pytest
import sympy as sp
from derivation_evaluator import DerivationEvaluator

import symdescent as sd
from symdescent.derivation.nodes import Nabla

RNG = np.random.default_rng(11)
X, y = RNG.normal(size=(5, 2)), RNG.normal(size=5)
DESIGN_MATRIX = np.c_[np.ones(5), X]
SQUARES = "sum((theta[0] + sum(theta[j]*X[i, j], (j, 1, d)) - y[i])^2, (i, 1, n))"


def evaluate_expression(expr, values):
    replacements = {symbol: values[symbol.name] for symbol in expr.atoms(sp.Symbol, sp.MatrixSymbol)}
    value = expr.xreplace(replacements).doit()
    if isinstance(value, sp.BlockMatrix):
        return np.block([[evaluate_expression(block, {}) for block in row] for row in value.blocks.tolist()])
    return np.array(value.as_explicit() if value.is_Matrix else [[value]], dtype=float)


@pytest.mark.parametrize(
    ("formula", "wrt", "scale", "penalty_diagonal"),
    [
        (f"{SQUARES}/(2*n)", "theta", 0.1, [0, 0, 0]),
        (f"({SQUARES} + lam*sum(theta[j]^2, (j, 1, d)))/(2*n)", "theta", 0.1, [0, 0.05, 0.05]),
        (f"{SQUARES} + lam*sum(theta[j]^2, (j, 0, d))", "theta", 1, [0.5, 0.5, 0.5]),
        ("lam*norm(w)^2 + mean((y - b - X@w)^2)", "b, w", 0.2, [0, 0.5, 0.5]),
    ],
)
def test_regression_equations_match_numpy(formula, wrt, scale, penalty_diagonal):
    derivation = sd.Cost(formula, wrt).derivation("newton")
    theta, penalty = np.array([0.3, -1.0, 2.0]), np.diag(penalty_diagonal)
    residual = DESIGN_MATRIX @ theta - y
    gradient = 2 * scale * DESIGN_MATRIX.T @ residual + 2 * penalty @ theta
    hessian = 2 * scale * DESIGN_MATRIX.T @ DESIGN_MATRIX + 2 * penalty
    step = -np.linalg.solve(hessian, gradient)
    expected = {
        "J": scale * residual @ residual + theta @ penalty @ theta,
        "g": gradient,
        "H": hessian,
        "s": step,
    }
    arrays = {"X": X, "y": y, "theta": theta, "w": theta[1:]}
    values = {name: sp.ImmutableMatrix(array) for name, array in arrays.items()}
    values |= {name: sp.S(value) for name, value in {"n": 5, "d": 2, "lam": 0.5, "b": theta[0]}.items()}
    checked_names = set()
    for equation in derivation.steps[1:]:
        if isinstance(equation.lhs, Nabla) or isinstance(equation.rhs, Nabla) or equation.lhs.name in "ql":
            continue
        name, value = equation.lhs.name, evaluate_expression(equation.rhs, values)
        values[name] = sp.ImmutableMatrix(value)
        if name in expected:
            np.testing.assert_allclose(value.squeeze(), expected[name], err_msg=str(equation))
            checked_names.add(name)
    assert checked_names == expected.keys()
    assert [update.is_definition for update in derivation.updates] == [False, True]
    for update in derivation.updates:
        np.testing.assert_allclose(evaluate_expression(update.rhs, values).ravel(), theta + step)


@pytest.mark.parametrize(
    ("formula", "wrt"), [("sum(exp(X@w) - y*(X@w))", "w"), ("a^4 + a*b + exp(b)", "a, b"), ("a^4 - 3*a", "a")]
)
def test_newton_step_matches_central_differences(formula, wrt):
    cost = sd.Cost(formula, wrt)
    values = {"X": X, "y": y, "w": np.array([0.2, -0.3]), "a": 0.8, "b": 0.4, "n": 5, "d": 2}
    derivation = cost.derivation("newton")
    evaluator = DerivationEvaluator(cost, values, derivation.steps[:1])
    sides = {
        name: [evaluator.evaluate_matrix(step.rhs, {}) for step in derivation.steps if str(step.lhs) == name]
        for name in "gH"
    }
    for finite_difference, formula_value in sides.values():
        np.testing.assert_allclose(formula_value, finite_difference, rtol=1e-5)
    expected = -np.linalg.solve(sides["H"][0], sides["g"][0])
    np.testing.assert_allclose(evaluator.evaluate_matrix(derivation.steps[-1].rhs, {}), expected, rtol=1e-5)
