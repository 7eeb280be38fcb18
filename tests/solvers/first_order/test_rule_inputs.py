"""Rules that use reductions, the cost, the epoch and the run's length."""

import pickle

import numpy as np
import pytest
import sympy as sp

import symdescent as sd

RSS = sd.Cost("sum((X @ w - y)^2)", wrt="w")


def make_data(d):
    rng = np.random.default_rng(d)
    return {"X": rng.normal(size=(30, d)), "y": rng.normal(size=30)}


def compute_iterates(method, data, step_count):
    return sd.minimize(RSS, {"w": 1}, data=data, method=method, max_iter=step_count, tol=0).history.x


@pytest.mark.parametrize("d", [2, 11])
def test_gradient_clipping_matches_torch(d):
    torch, data = pytest.importorskip("torch"), make_data(d)
    w = torch.ones(d, dtype=torch.float64, requires_grad=True)
    optimizer, expected = torch.optim.SGD([w], lr=0.004), [np.ones(d)]
    for _ in range(60):
        optimizer.zero_grad()
        ((torch.tensor(data["X"]) @ w - torch.tensor(data["y"])) ** 2).sum().backward()
        torch.nn.utils.clip_grad_norm_([w], 20)
        optimizer.step()
        expected.append(w.detach().numpy().copy())
    rule = sd.Rule("theta = theta - alpha*min(1, c/(norm(g) + 1e-6))*g", alpha=0.004, c=20)
    np.testing.assert_allclose(compute_iterates(rule, data, 60), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("d", [2, 11])
def test_lion_matches_optax(d):
    jax, optax, data = pytest.importorskip("jax"), pytest.importorskip("optax"), make_data(d)
    optimizer, expected = optax.lion(0.01, weight_decay=0.1), [np.ones(d)]
    with jax.enable_x64():
        state = optimizer.init(expected[0])
        for _ in range(40):
            w = expected[-1]
            step, state = optimizer.update(2 * data["X"].T @ (data["X"] @ w - data["y"]), state, w)
            expected.append(w + np.asarray(step))
    actual = compute_iterates(sd.Lion(0.01, weight_decay=0.1), data, 40)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("d", [2, 11])
def test_reductions_cost_and_run_length_match_numpy(d):
    """The padding of 11 entries would change each of these reductions."""
    rule = sd.Rule(
        [
            "s = s + sum(g^2)",
            "z = z/2 + g/norm(g - mean(g + 1), 1)",
            "theta = theta - (1 - k/K)*J/sqrt(s)*z/(z @ z + sum(1))",
            "theta = theta/max(1, norm(theta + 1, 3)/2)",
        ],
        state={"s": 0, "z": 1},
    )
    data, s, z, expected = make_data(d), 0, np.ones(d), [np.ones(d)]
    for k in range(1, 11):
        w = expected[-1]
        residuals = data["X"] @ w - data["y"]
        g = 2 * data["X"].T @ residuals
        s += g @ g
        z = z / 2 + g / abs(g - np.mean(g + 1)).sum()
        w = w - (1 - k / 10) * (residuals @ residuals) / np.sqrt(s) * z / (z @ z + d)
        expected.append(w / max(1, np.linalg.norm(w + 1, 3) / 2))
    np.testing.assert_allclose(compute_iterates(pickle.loads(pickle.dumps(rule)), data, 10), expected, 1e-11)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_norm_neither_overflows_nor_underflows(scale):
    theta, g = sp.symbols("theta g")
    rule = sd.Rule(sp.Eq(theta, theta - g / sd.norm(g)))
    start, data = {"a": 3, "b": 4}, {"c": scale}
    result = sd.minimize("c*(a^2 + b^2)", start, data=data, method=rule, max_iter=2, tol=0)
    np.testing.assert_allclose(result.x, [1.8, 2.4])


def test_stochastic_polyak_step_projects_onto_each_row():
    """With the batch's own cost it is Kaczmarz's method, which solves orthogonal rows in one epoch."""
    data = {"X": np.diag([1.0, 2, 3, 4]), "y": [4, 4, 9, -4]}
    rule = sd.Rule("theta = theta - 2*J*g/sum(g^2)")
    result = sd.minimize(RSS, data=data, method=rule, batch_size=1, epochs=1)
    np.testing.assert_allclose(result.x, [4, 2, 3, -1])


def test_schedule_reads_epoch_and_run_length():
    data, method = {"y": np.ones(5)}, sd.SGD("epoch/K")
    result = sd.minimize("mean(a*y)", {"a": 0}, data=data, method=method, batch_size=2, epochs=3)
    np.testing.assert_allclose(-np.diff(result.history.x[:, 0]), np.repeat([1, 2, 3], 3) / 9)


def test_own_variables_shadow_predefined_names():
    rule = sd.Rule(["J = 2*g", "epoch = epoch + 2", "theta = theta - J*epoch/K"], {"epoch": 0}, K=16)
    assert sd.minimize("x^2", [1], method=rule, max_iter=2, tol=0).history.x.ravel().tolist() == [1, 0.5, 0]


def test_compare_runs_each_batch_size():
    options = {"data": make_data(2), "epochs": 2}
    comparison = sd.compare(RSS, "gd", lr=[0.001, 0.002], batch_size=[1, None], **options)
    assert list(comparison)[:2] == ["GD(lr=0.001), batch_size=1", "GD(lr=0.001), batch_size=None"]
    assert [result.nit for result in comparison.values()] == [60, 2, 60, 2]
    assert comparison[2].fun == sd.minimize(RSS, method=sd.GD(0.002), batch_size=1, **options).fun
    assert list(sd.compare(RSS, "adam", batch_size=1, **options)) == ["adam"]
    with pytest.raises(sd.Error, match="batch_size is empty"):
        sd.compare(RSS, "gd", batch_size=[], **options)
