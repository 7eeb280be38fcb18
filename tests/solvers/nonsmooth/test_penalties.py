"""Sparsity penalties, against scikit-learn, closed forms and the KKT conditions."""

from pathlib import Path

import numpy as np
import pytest
import sympy as sp
from scipy import sparse
from sklearn.linear_model import ElasticNet, Lasso, MultiTaskLasso

import symdescent as sd
from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.analysis.penalties import split_loss_and_penalty

LASSO = sd.Cost("mean((X@w + b - y)^2)/2 + lam*norm(w, 1)", "w, b")
TIGHT_TOLERANCE = {"tol": 1e-14, "max_iter": 10**6}
DIABETES = Path(__file__).parents[4] / "shared" / "data" / "diabetes.csv"


def make_regression_data(n, d, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) + 0.5 * rng.normal(size=(n, 1))
    return X, X[:, :4] @ [2, -1, 1, -3] + rng.normal(size=n) + 3


def assert_weights_match(result, expected, tolerance=1e-8):
    actual = result.params["w"]
    assert result.success, result.message
    assert np.array_equal(actual == 0, expected == 0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(abs(expected).max(), 1e-300))


def assert_kkt_conditions(w, gradient, thresholds):
    assert np.all(abs(gradient)[w == 0] <= (thresholds * np.ones(len(w)))[w == 0] * (1 + 1e-9))
    np.testing.assert_allclose(
        (thresholds * np.sign(w))[w != 0], -gradient[w != 0], 1e-7, 1e-9 * abs(gradient).max()
    )


@pytest.mark.skipif(not DIABETES.exists(), reason="../shared/data is absent")
@pytest.mark.parametrize("lam", [1000, 100, 10, 1, 0.01])
def test_lasso_matches_sklearn_on_unscaled_diabetes_data(lam):
    table = np.loadtxt(DIABETES, delimiter=",", skiprows=1)
    X, y = table[:, :-1], table[:, -1]
    assert_weights_match(
        sd.minimize(LASSO, data={"X": X, "y": y, "lam": lam}), Lasso(lam, **TIGHT_TOLERANCE).fit(X, y).coef_
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("n", "d", "lam"), [(30, 60, 0.01), (50, 300, 0.2), (50, 300, 0.003), (600, 700, 0.02)]
)
def test_lasso_with_more_columns_than_rows(n, d, lam, order):
    X, y = make_regression_data(n, d)
    result = sd.minimize(LASSO, data={"X": np.asarray(X, order=order), "y": y, "lam": lam})
    assert_weights_match(result, Lasso(lam, **TIGHT_TOLERANCE).fit(X, y).coef_)
    assert result.nit < 15


@pytest.mark.parametrize("seed", range(20))
def test_ill_scaled_lasso_with_duplicate_and_zero_columns(seed):
    rng = np.random.default_rng(seed)
    X, y = make_regression_data(int(rng.integers(5, 80)), int(rng.integers(6, 120)), seed)
    X *= 10 ** rng.uniform(-2, 2, X.shape[1]) * 10 ** rng.uniform(-6, 6)
    X[:, 4], X[:, 5], y = X[:, 0], 0, y * 10 ** rng.uniform(-9, 9)
    lam = abs(X.T @ (y - y.mean())).max() / len(y) * 10 ** rng.uniform(-3, 0.1)
    result = sd.minimize(LASSO, data={"X": X, "y": y, "lam": lam})
    w, b = result.params.values()
    assert result.success
    assert_kkt_conditions(w, X.T @ (X @ w + b - y) / len(y), lam)


def test_solution_is_independent_of_thread_count(monkeypatch):
    X, y = make_regression_data(1600, 700)
    solutions = []
    for count in "12":
        monkeypatch.setenv("SYMDESCENT_THREADS", count)
        solutions.append(sd.minimize(LASSO, data={"X": X, "y": y, "lam": 0.003}).x)
    assert np.array_equal(*solutions)


@pytest.mark.parametrize("container", ["sparse", "mapped", "dask"])
def test_lasso_on_sparse_mapped_and_dask_data(container, tmp_path):
    X, y = make_regression_data(120, 90)
    X = (X * (abs(X) > 1)).astype(np.float32)
    if container == "mapped":
        np.save(tmp_path / "X.npy", X)
        matrix = np.load(tmp_path / "X.npy", mmap_mode="r")
    else:
        matrix = (
            sparse.csc_array(X)
            if container == "sparse"
            else pytest.importorskip("dask.array").from_array(X, 50)
        )
    expected = Lasso(0.05, **TIGHT_TOLERANCE).fit(X.astype(float), y).coef_
    assert_weights_match(sd.minimize(LASSO, data={"X": matrix, "y": y, "lam": 0.05}), expected)


@pytest.mark.parametrize(
    "penalty",
    [
        "sum(abs(w))", "sum(sqrt(w^2))", "sum(max(w, -w))", "sum(w*sign(w))", "sum(abs(2*w))/2",
        "sum(where(w < 0, -w, w))", "sum(abs(w[j]), (j, 0, d - 1))",
        "d*mean(abs(w))", "sum(relu(w) - min(w, 0))",
        "abs(w[0]) + sum(abs(w[j]), (j, 1, d - 1))", "norm(w, 1)^2", "norm(w)", "sum(abs(w) + w^2)",
    ],
)  # fmt: skip
def test_equivalent_penalty_notations_are_recognized(penalty):
    cost = sd.Cost(f"norm(X@w - y)^2 + lam*({penalty})", "w", {"X": "n,d", "w": "d", "y": "n"})
    form = cost.compile({"X": np.ones((3, 2)), "y": np.ones(3), "lam": 1}).form
    assert has_nonsmooth_terms(form)
    assert split_loss_and_penalty(form)


@pytest.mark.parametrize(
    "cost",
    [
        "max(0, 1 - a)^2",
        "abs(a)^3",
        "sqrt(1 + a^2)",
        "where(abs(a) < 1.5, a^2/2, 1.5*(abs(a) - 0.75))",
        "floor(a)",
    ],
)
def test_cost_without_derivative_jump_is_smooth(cost):
    assert not has_nonsmooth_terms(sd.Cost(cost).compile().form)


def test_scalar_index_and_matrix_notation_agree():
    X, y = make_regression_data(40, 80)
    expected, data = Lasso(20 / 80, **TIGHT_TOLERANCE).fit(X, y), {"X": X, "y": y, "lam": 20}
    n, d, i, j = sp.symbols("n d i j", integer=True)
    A, t, w, (b, lam) = sp.IndexedBase("X"), sp.IndexedBase("y"), sp.IndexedBase("w"), sp.symbols("b lam")
    squares = sp.Sum((t[i] - w[0] - sp.Sum(A[i, j] * w[j], (j, 1, d))) ** 2, (i, 1, n))
    result = sd.minimize(squares + lam * sp.Sum(abs(w[j]), (j, 1, d)), data=data, wrt=w, method=sd.Proximal())
    assert_weights_match(result, np.r_[expected.intercept_, expected.coef_])
    matrices = sp.MatrixSymbol("X", n, d), sp.MatrixSymbol("y", n, 1), sp.MatrixSymbol("w", d, 1)
    assert_weights_match(
        sd.minimize(sd.lasso(*matrices, lam, intercept=b), data=data, wrt="w, b"), expected.coef_
    )
    scalars = sd.minimize("(p - 0.3)^2 + (q + 2)^2 + abs(p) + max(q, -q)", [1, 1], method="proximal")
    assert scalars.params == {"p": 0.0, "q": -1.5}


@pytest.mark.parametrize("d", [8, 100])
def test_elastic_net_with_weights_and_bounds(d):
    X, y = make_regression_data(60, d)
    cost = sd.Cost("mean((X@w + b - y)^2)/2 + sum(c*abs(w) + 0.05*w^2)", "w, b")
    result = sd.minimize(cost, data={"X": X, "y": y, "c": np.full(d, 0.1)}, bounds={"w": (0, None)})
    assert_weights_match(
        result, ElasticNet(alpha=0.2, l1_ratio=0.5, positive=True, **TIGHT_TOLERANCE).fit(X, y).coef_
    )
    c = np.linspace(0, 1, d)
    w, b = sd.minimize(cost, data={"X": X, "y": y, "c": c}, bounds={"w": (-1, 1)}).params.values()
    gradient, is_interior = X.T @ (X @ w + b - y) / 60 + 0.1 * w, abs(w) < 1
    assert abs(w).max() == 1 and np.all((gradient * w + c)[~is_interior] < 0)
    assert_kkt_conditions(w[is_interior], gradient[is_interior], c[is_interior])


@pytest.mark.parametrize("d", [10, 200])
def test_squared_l1_satisfies_kkt_conditions(d):
    X, y = make_regression_data(50, d)
    result = sd.minimize("norm(X@w - y)^2 + 5*norm(w, 1)^2", data={"X": X, "y": y}, wrt="w")
    assert result.success and 0 < np.count_nonzero(result.x) < d
    assert_kkt_conditions(result.x, 2 * X.T @ (X @ result.x - y), 10 * abs(result.x).sum())


def test_row_group_lasso_matches_multitask_lasso():
    X, y = make_regression_data(40, 30)
    Y = np.column_stack([y, -y + X[:, 5], X[:, 0]])
    cost = "norm(X@w - Y)^2/80 + 0.4*sum(norm(w, axis=1))"
    expected = MultiTaskLasso(0.4, fit_intercept=False, **TIGHT_TOLERANCE).fit(X, Y).coef_.T
    assert_weights_match(sd.minimize(cost, data={"X": X, "Y": Y}, wrt="w"), expected)


@pytest.mark.parametrize("bounds", [(None, None), (-0.5, 1)])
def test_sparse_group_lasso_with_membership_matrix(bounds):
    X, y = make_regression_data(60, 120)
    G = np.arange(120) % 30 == np.arange(30)[:, None]
    cost = "mean((X@w - y)^2)/2 + 0.3*sum(sqrt(G@(w^2))) + 0.1*norm(w, 1)"
    result = sd.minimize(cost, data={"X": X, "y": y, "G": G}, wrt="w", bounds={"w": bounds})
    assert result.success and "group" in result.reason and result.nit < 10
    w, norms = result.x, np.sqrt(G @ result.x**2) @ G
    gradient = X.T @ (X @ w - y) / 60 + 0.3 * w / np.where(norms > 0, norms, 1)
    is_free = (norms > 0) & ~np.isin(w, [-0.5, 1])
    assert_kkt_conditions(w[is_free], gradient[is_free], 0.1)
    assert 0 < np.count_nonzero(norms) < 120
    assert np.all(G @ (np.maximum(abs(gradient) - 0.1, 0) * (norms == 0)) ** 2 <= 0.3**2)


def test_overlapping_groups_give_exact_zeros():
    """At the minimum, the group (a, b) is 0, and the rest is the lasso on c."""
    result = sd.minimize("(a - 0.1)^2 + (b - 0.1)^2 + (c - 3)^2 + hypot(a, b) + hypot(b, c)")
    assert result.success and result.x.tolist() == [0, 0, pytest.approx(2.5, rel=1e-10)]


@pytest.mark.parametrize("d", [12, 150])
def test_logistic_lasso_satisfies_kkt_conditions(d):
    X, y = make_regression_data(100, d)
    cost = sd.Cost("sum(log(1 + exp(X@w + b)) - y*(X@w + b)) + 3*norm(w, 1)", "w, b")
    result = sd.minimize(cost, data={"X": X, "y": y > 3})
    w, b = result.params.values()
    residuals = 1 / (1 + np.exp(-X @ w - b)) - (y > 3)
    assert result.success and abs(residuals.sum()) < 1e-9 and 0 < np.count_nonzero(w) < d
    assert_kkt_conditions(w, X.T @ residuals, 3)


def test_penalty_on_nonconvex_loss_gives_exact_zero():
    x = np.linspace(0, 4, 30)
    data = {"x": x, "y": 2 * np.exp(-x)}
    result = sd.minimize("sum((y - a*exp(-k*x) - c*x)^2) + abs(c)", {"a": 1, "k": 5, "c": 1}, data=data)
    assert result.success and result.x.tolist() == [pytest.approx(2), pytest.approx(1), 0]


def test_support_larger_than_working_set_limit():
    rng = np.random.default_rng(0)
    X = sparse.random_array((3000, 4000), density=0.004, rng=rng, format="csr")
    y = X @ rng.normal(size=4000)
    result = sd.minimize(LASSO, data={"X": X, "y": y, "lam": 2e-4})
    assert np.count_nonzero(result.x) > 1500
    assert_weights_match(result, Lasso(2e-4, **TIGHT_TOLERANCE).fit(X, y).coef_, 1e-7)
