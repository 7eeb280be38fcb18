"""The algorithms and records that the solvers share."""

import json
import pickle

import numpy as np
import pytest
import scipy.sparse.linalg

from symdescent.solvers.core.bounds import is_bound_active, is_on_bound
from symdescent.solvers.core.conjugate_gradient import ConjugateGradient, solve_conjugate_gradient
from symdescent.solvers.core.line_search import backtrack, search_armijo_step
from symdescent.solvers.core.native import progress_state
from symdescent.solvers.core.newton_step import run_newton_loop, solve_newton_system
from symdescent.solvers.core.restarts import select_best_restart
from symdescent.solvers.core.status import Status


def test_status_behaves_as_its_string():
    status = Status.LEFT_DOMAIN
    assert (repr([status]), f"{status}", json.dumps(status)) == (
        "['left_domain']",
        "left_domain",
        '"left_domain"',
    )
    assert {"left_domain": 1}[status] == 1
    assert pickle.loads(pickle.dumps(status)) is status


def test_native_status_codes_follow_enum_order():
    assert [getattr(progress_state, status.name) for status in Status] == list(range(len(Status)))


def test_bound_is_active_where_projection_cancels_gradient_step():
    rng = np.random.default_rng(0)
    lower = rng.integers(-1, 1, 200).astype(float)
    upper = lower + rng.integers(0, 3, 200)
    x, gradient = np.clip(rng.integers(-2, 3, 200), lower, upper), rng.normal(size=200)
    assert np.array_equal(
        is_bound_active(x, gradient, lower, upper), np.clip(x - gradient, lower, upper) == x
    )
    assert np.array_equal(is_bound_active(x, 0 * gradient, lower, upper), lower == upper)
    assert np.array_equal(is_on_bound(x, lower, upper), np.minimum(x - lower, upper - x) == 0)


def test_backtracking_tries_geometric_lengths_up_to_limit():
    lengths = []
    assert backtrack(lengths.append, 3, factor=0.25) is None
    assert lengths == [1, 0.25, 0.0625]


@pytest.mark.parametrize(("step", "expected"), [(1.9, 1), (1.99, 0.5), (100, 1 / 64), (-1, None)])
def test_armijo_search_on_parabola(step, expected):
    """From x = 1 on x², the condition holds where 0 < length·step ≤ 1.98."""
    result = search_armijo_step(lambda length: ((1 - length * step) ** 2, length), 1.0, 2 * abs(step), 20)
    assert result == expected


def test_conjugate_gradient_iterates_match_scipy():
    rng = np.random.default_rng(0)
    A, right_side = rng.normal(size=(30, 8)), rng.normal(size=8)
    matrix, expected_iterates = A.T @ A, []
    scipy.sparse.linalg.cg(
        matrix, right_side, maxiter=6, callback=lambda x: expected_iterates.append(x.copy())
    )
    solver, total_decrease = ConjugateGradient(matrix.__matmul__, right_side), 0.0
    assert len(expected_iterates) == 6
    for expected in expected_iterates:
        assert solver.compute_direction_curvature() > 0
        total_decrease += solver.take_step()
        assert solver.solution == pytest.approx(expected)
        assert total_decrease == pytest.approx(expected @ right_side)
    result = solve_conjugate_gradient(matrix.__matmul__, 1e-200 * right_side, 50, residual_ratio=0)
    assert 1e200 * result.solution == pytest.approx(np.linalg.solve(matrix, right_side))
    assert result.negative_curvature_direction is None


def test_conjugate_gradient_returns_negative_curvature_direction():
    matrix = np.diag([3.0, 1.0, -0.5])
    direction = solve_conjugate_gradient(matrix.__matmul__, np.ones(3), 10).negative_curvature_direction
    assert direction @ matrix @ direction < 0


def test_newton_system_is_solved_unless_singular():
    assert solve_newton_system(np.array([[0.0, 2], [-4, 0]]), np.ones(2)).tolist() == [-0.25, 0.5]
    assert solve_newton_system(np.ones((2, 2)), np.ones(2)) is None
    assert solve_newton_system(np.zeros((1, 1)), np.ones(1)) is None


@pytest.mark.parametrize(
    ("first", "target", "expected", "unused"), [(5, 2, 2, [0]), (1, 2, 1, [7, 4, 2, 0]), (5, -1, 0, [])]
)
def test_restarts_keep_best_and_stop_at_final_result(first, target, expected, unused):
    attempts = iter([7, 4, 2, 0])
    assert select_best_restart(first, attempts, int.__lt__, lambda best: best <= target) == expected
    assert list(attempts) == unused


@pytest.mark.parametrize(
    ("max_step_count", "tolerance", "lower_limit", "expected"),
    [(0, 0, 0, 2), (3, 0, 0, 577 / 408), (50, 0.01, 0, 17 / 12), (50, 0, 1.45, 3 / 2)],
    ids=["no_steps", "step_limit", "converged", "step_rejected"],
)
def test_newton_iteration_returns_last_accepted_iterate(max_step_count, tolerance, lower_limit, expected):
    """From 2, the iterates on x² − 2 are 3/2, 17/12 and 577/408."""
    result = run_newton_loop(
        2.0,
        lambda x: (x * x - 2) / (2 * x),
        lambda x, step: x - step if x - step > lower_limit else None,
        lambda x: abs(x * x - 2) > tolerance,
        max_step_count,
    )
    assert result == pytest.approx(expected, rel=1e-14)
