"""The interface of the least-squares solver, against NumPy."""

import numpy as np
import pytest

import symdescent as sd
from symdescent.api.problem_builder import build_problem
from symdescent.solvers.core.problem import SolverOptions
from symdescent.solvers.least_squares.multistart import MultistartSolver, solve_row_groups
from symdescent.solvers.least_squares.solve import linearize_residuals, solve_least_squares

x = np.tile(np.linspace(0, 5, 20), 3)
y = 3 * np.exp(-0.7 * x) + 0.5 + np.random.default_rng(0).normal(0, 0.05, 60)


def build_decay_problem(rows=slice(None)):
    cost = sd.Cost("sum((y - (a*exp(-b*x) + c))^2)", "a, b, c")
    return build_problem(cost, {"a": 1, "b": 1, "c": 0}, {"x": x[rows], "y": y[rows]})


def compute_residuals_and_jacobian(a, b, c):
    decay = np.exp(-b * x)
    return y - a * decay - c, -np.column_stack([decay, -a * x * decay, np.ones(60)])


@pytest.mark.parametrize("options", [SolverOptions(), SolverOptions(200)], ids=["fast_path", "run_loop"])
def test_solution_is_stationary_and_inverts_the_gauss_newton_matrix(options):
    solution = solve_least_squares(build_decay_problem(), options)
    residuals, jacobian = compute_residuals_and_jacobian(*solution.result.x)
    assert solution.result.success and solution.is_strict_minimum
    np.testing.assert_allclose(jacobian.T @ residuals, 0, atol=1e-9)
    inverse = solution.inverse_factor @ solution.inverse_factor.T
    np.testing.assert_allclose(inverse, np.linalg.inv(jacobian.T @ jacobian), rtol=1e-8)


def test_linearization_matches_the_jacobian():
    linearization = linearize_residuals(build_decay_problem(), np.array([2.0, 0.3, 1.0]))
    residuals, jacobian = compute_residuals_and_jacobian(2.0, 0.3, 1.0)
    assert linearization.cost == pytest.approx(residuals @ residuals)
    assert linearization.linear_mask.tolist() == [True, False, True]
    np.testing.assert_allclose(linearization.gradient, 2 * jacobian.T @ residuals)
    np.testing.assert_allclose(linearization.factor.T @ linearization.factor, jacobian.T @ jacobian)
    assert linearize_residuals(build_decay_problem(), np.array([1.0, -1e3, 0.0])) is None


def test_multistart_refines_only_the_best_start():
    problem, starts = build_decay_problem(), np.array([[0, -2.0, 0], [0, 1.0, 0], [0, 30.0, 0]])
    points, costs = MultistartSolver(problem).refine_best_starts(starts, 1, 100)
    assert np.isfinite(costs).tolist() == [False, True, False] and starts[1].tolist() == [0, 1, 0]
    np.testing.assert_allclose(points[1], solve_least_squares(problem, SolverOptions()).result.x, rtol=1e-3)


def test_groups_match_individual_solves():
    problem, spans = build_decay_problem(), np.array([[0, 20], [20, 40]])
    solutions = solve_row_groups(problem, spans, problem.start[None], 0, None)
    assert solutions.is_strict_minimum.all()
    for index, (first_row, row_count) in enumerate(spans):
        expected = solve_least_squares(
            build_decay_problem(slice(first_row, first_row + row_count)), SolverOptions()
        )
        np.testing.assert_allclose(solutions.x[index], expected.result.x)
        np.testing.assert_allclose(solutions.inverse_factors[index], expected.inverse_factor, atol=1e-9)
