"""FISTA, against its published recurrence, closed forms and scikit-learn."""

import pickle

import numpy as np
import pytest

import symdescent as sd

LASSO = sd.Cost("sum((X @ w - y)^2) + lam*sum(abs(w))", wrt="w")


def make_data(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, 8))
    return {"X": X, "y": X[:, :3] @ [1, -2, 3] + rng.normal(size=40), "lam": 20}


def test_iterates_match_published_recurrence():
    data, rate = make_data(0), 0.005
    expected, y, t = [np.zeros(8)], np.zeros(8), 1
    for _ in range(25):
        v = y - rate * 2 * data["X"].T @ (data["X"] @ y - data["y"])
        expected.append(np.sign(v) * np.maximum(abs(v) - rate * data["lam"], 0))
        previous_t, t = t, (1 + np.sqrt(1 + 4 * t**2)) / 2
        y = expected[-1] + (previous_t - 1) / t * (expected[-1] - expected[-2])
    result = sd.minimize(LASSO, data=data, method=sd.FISTA(rate), max_iter=25, tol=0)
    np.testing.assert_allclose(result.history.x, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_lasso_matches_scikit_learn(seed, restart):
    data, linear_model = make_data(seed), pytest.importorskip("sklearn.linear_model")
    expected = linear_model.Lasso(20 / 80, fit_intercept=False, tol=1e-14).fit(data["X"], data["y"]).coef_
    result = sd.minimize(LASSO, data=data, method=sd.FISTA(restart=restart))
    assert result.success and np.array_equal(result.x == 0, expected == 0)
    np.testing.assert_allclose(result.x, expected, atol=1e-7)
    assert pickle.loads(pickle.dumps(result.method)).restart == restart


@pytest.mark.parametrize(("weight", "expected"), [(5, [1.5, 2]), (11, [0, 0])])
def test_group_penalty_shrinks_whole_vector(weight, expected):
    data = {"y": [3, 4], "c": weight}
    result = sd.minimize("sum((w - y)^2) + c*norm(w)", {"w": [1, -1]}, data=data, method="fista")
    assert result.success
    np.testing.assert_allclose(result.x, expected, rtol=1e-7)


def test_excessive_rate_diverges():
    comparison = sd.compare(LASSO, "fista", data=make_data(0), lr=[0.005, 0.1])
    assert [result.status for result in comparison.values()] == ["converged", "diverged"]


def test_other_nonsmooth_term_is_rejected():
    with pytest.raises(sd.Error, match="method='proximal'"):
        sd.minimize("sum(abs(y - a))", wrt="a", data={"y": [1, 2, 6]}, method="fista")
