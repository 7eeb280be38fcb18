"""Built-in and user-defined first-order methods, on all rows."""

import pickle

import numpy as np
import pytest
import sympy as sp

import symdescent as sd
from symdescent.backends.cpu import loader

ROSENBROCK = "(1 - a)^2 + 100*(b - a^2)^2"
RSS = sd.Cost("sum((X @ w - y)^2)", wrt="w")
# Each method, with the optimiser of torch.optim and the keywords that create_method it equivalent.
TORCH_EQUIVALENTS = {
    "Momentum": ("SGD", {"momentum": 0.9}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "Adagrad": ("Adagrad", {}),
    "RMSProp": ("RMSprop", {}),
    "Adadelta": ("Adadelta", {}),
    "Adam": ("Adam", {}),
    "AdamW": ("AdamW", {}),
    "AdaMax": ("Adamax", {}),
    "Nadam": ("NAdam", {}),
    "AMSGrad": ("Adam", {"amsgrad": True}),
}


def make_data(d):
    rng = np.random.default_rng(d)
    return {"X": rng.normal(size=(30, d)), "y": rng.normal(size=30)}


def compute_iterates(cost, start, method, steps, **options):
    return sd.minimize(cost, start, method=method, max_iter=steps, tol=0, **options).history.x


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    torch.set_default_dtype(torch.float64)  # NAdam keeps its product in the default type
    yield torch
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("d", [2, 11])
@pytest.mark.parametrize("rate", [None, 0.004])
@pytest.mark.parametrize("name", [*TORCH_EQUIVALENTS, "GD", "SGD"])
def test_iterates_match_torch(torch, name, rate, d):
    torch_name, keywords = TORCH_EQUIVALENTS.get(name, ("SGD", {}))
    rate = rate or (None if name in TORCH_EQUIVALENTS else 0.001)
    rates, data = {} if rate is None else {"lr": rate}, make_data(d)
    w, X, y = torch.ones(d, requires_grad=True), torch.tensor(data["X"]), torch.tensor(data["y"])
    optimizer, expected = getattr(torch.optim, torch_name)([w], **keywords, **rates), [np.ones(d)]
    for _ in range(100):
        optimizer.zero_grad()
        ((X @ w - y) ** 2).sum().backward()
        optimizer.step()
        expected.append(w.detach().numpy().copy())
    actual = compute_iterates(RSS, {"w": 1}, getattr(sd, name)(**rates), 100, data=data, batch_size=30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", [*TORCH_EQUIVALENTS, "GD"])
def test_printed_equations_reproduce_compiled_iterates(name):
    method = getattr(sd, name)("0.001/sqrt(k)")
    result = sd.minimize(ROSENBROCK, [-1.2, 1], method=method, max_iter=8, tol=0)
    printed = result.method.build_update_rule(result.problem, result.options)
    assert r"\nabla J" in sp.latex(printed[0])
    steps = [equation for equation in printed[1:] if equation in method.equations]
    settings = [equation for equation in printed[1:] if equation not in steps]
    values = {"theta": np.array([-1.2, 1]), "p": 1, **dict.fromkeys("mvzsu", 0)}
    for k in range(1, 9):
        values |= {"k": k, "g": result.problem.kernel.gradient(values["theta"])}
        for equation in (*settings, *steps):
            symbols = list(equation.rhs.free_symbols)
            evaluate = (
                np.vectorize(sp.lambdify(symbols, equation.rhs, "math")) if symbols else equation.rhs.evalf
            )
            values[equation.lhs.name] = np.asarray(
                evaluate(*(values[symbol.name] for symbol in symbols)), float
            )
        np.testing.assert_allclose(result.history.x[k], values["theta"], rtol=1e-13)


def test_iterates_match_closed_forms():
    k = np.arange(1, 41)
    assert compute_iterates("x^2", [1], sd.GD(0.1), 40)[1:, 0] == pytest.approx(0.8**k, rel=1e-13)
    heavy_ball = [np.linalg.matrix_power([[0.8, -0.09], [2, 0.9]], power)[0, 0] for power in k]
    assert compute_iterates("x^2", [1], sd.Momentum(0.1), 40)[1:, 0] == pytest.approx(heavy_ball, abs=1e-13)
    # On a constant gradient, bias correction makes every step lr long, and Adagrad's are lr/sqrt(k).
    for method in (sd.Adam, sd.AMSGrad, sd.AdaMax):
        assert compute_iterates("3*x", [0], method(0.1, eps=0), 40)[1:, 0] == pytest.approx(
            -0.1 * k, rel=1e-12
        )
    assert compute_iterates("3*x", [0], sd.Adagrad(0.1, eps=0), 40)[1:, 0] == pytest.approx(
        -0.1 * np.cumsum(k**-0.5)
    )


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        ("0.1/k", lambda k: 0.1 / k),
        (0.1 / sp.sqrt(sp.Symbol("k", positive=True)), lambda k: 0.1 / np.sqrt(k)),
        ("0.5*0.9^(k - 1)", lambda k: 0.5 * 0.9 ** (k - 1)),
        ("0.5^floor(k/10)", lambda k: 0.5 ** (k // 10)),
        ("where(k <= 3, 0, 0.2)", lambda k: np.where(k <= 3, 0, 0.2)),
        ("1/8", lambda k: k * 0 + 0.125),
    ],
)
def test_schedule_step_count_starts_at_one(schedule, rate):
    result = sd.minimize("3*x", [0], method=sd.GD(schedule), max_iter=30)
    assert -np.diff(result.history.x[:, 0]) / 3 == pytest.approx(rate(np.arange(1, 31)), rel=1e-12)


def test_new_option_values_reuse_compiled_update(monkeypatch):
    compute_iterates("x^2", [1], sd.Adam("0.1/k"), 3)
    monkeypatch.setattr(loader, "load_generated_function", None)
    assert compute_iterates("x^2", [1], sd.Adam("0.3/k", beta1=0.5), 3)[1, 0] == pytest.approx(0.7)


def test_text_and_sympy_rules_match_built_in_method():
    z, g, theta, alpha, beta = sp.symbols("z g theta alpha beta")
    expected = compute_iterates(ROSENBROCK, [-1.2, 1], sd.Momentum(0.0005, 0.8), 50)
    for equations in (
        ["z = beta*z + g", "theta = theta - alpha*z"],
        [sp.Eq(z, beta * z + g), sp.Eq(theta, theta - alpha * z)],
    ):
        rule = pickle.loads(pickle.dumps(sd.Rule(equations, state={z: 0}, alpha=0.0005, beta=0.8)))
        np.testing.assert_array_equal(compute_iterates(ROSENBROCK, [-1.2, 1], rule, 50), expected)


@pytest.mark.parametrize("d", [2, 11])
def test_rule_supports_branches_reassignment_and_arbitrary_names(d):
    equations = [
        "g = clip(g, -range, range)",
        "x = where(k == 1, theta, x)",
        "`my count` = `my count` + 2",
        "size = theta - x",
        "x = theta",
        "theta = theta - g/`my count`",
        "theta = theta + where(g*size < 0, size/2, 0)",
    ]
    rule, data = sd.Rule(equations, state={"x": 0, "my count": 10}, range=3), make_data(d)
    theta = previous_theta = np.ones(d)
    for k, actual in enumerate(compute_iterates(RSS, {"w": 1}, rule, 20, data=data)[1:], 1):
        g, last_step = (
            np.clip(2 * data["X"].T @ (data["X"] @ theta - data["y"]), -3, 3),
            theta - previous_theta,
        )
        previous_theta, theta = (
            theta,
            theta - g / (10 + 2 * k) + np.where(g * last_step < 0, last_step / 2, 0),
        )
        np.testing.assert_allclose(actual, theta, atol=1e-12)


@pytest.mark.parametrize(
    ("create_method", "pattern"),
    [
        (lambda: sd.Rule("theta = theta - alpha*g"), "alpha has no value"),
        (lambda: sd.Rule(["z = z + g", "theta = theta - z"]), "z has no value.*state"),
        (lambda: sd.Rule("z = g"), "changes theta"),
        (lambda: sd.Rule("theta - g"), "one name on its left"),
        (lambda: sd.Rule("theta = theta - g/norm(g, axis=0)"), "elementwise"),
        (lambda: sd.Rule("theta = theta - g[0]"), "elementwise"),
        (lambda: sd.Rule("theta = theta - g/norm(h)"), "h has no value"),
        (lambda: sd.Rule("theta = theta - a*g", a="1/K", K=3), "predefined K"),
        (lambda: sd.GD("1/J"), "contains J"),
        (lambda: sd.GD("1/norm(k)"), "contains norm"),
        (lambda: sd.FISTA("1/k"), "positive number"),
        (lambda: sd.Rule(["a = a/2", "theta = theta - a*g"], a=1), "cannot change a"),
        (lambda: sd.Rule("theta = theta - g", k=2), "Rename"),
        (lambda: sd.Rule("theta = theta - z", state=["z"]), "state must map"),
        (lambda: sd.Rule([True]), "text or sympy.Eq"),
        (lambda: sd.GD(-1), "lr must be positive"),
        (lambda: sd.GD(0), "lr must be positive"),
        (lambda: sd.GD(np.nan), "finite number"),
        (lambda: sd.GD(lambda k: 1 / k), "expression in the step count"),
        (lambda: sd.GD("0.1/t"), "contains t"),
        (lambda: sd.GD("1/log(k)"), "k = 1"),
        (lambda: sd.Adam(beta2=1), "beta2"),
    ],
)
def test_invalid_method_is_rejected(create_method, pattern):
    with pytest.raises(sd.Error, match=pattern):
        create_method()


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_line_search_is_scale_invariant(scale):
    result = sd.minimize(f"c*({ROSENBROCK})", {"a": -1.2, "b": 1}, data={"c": scale}, method="gd")
    assert result.success
    assert result.x == pytest.approx([1, 1], abs=1e-6)
    assert np.all(np.diff(result.history.fun) <= 0)
    step, gradient = result.history.x[1] - [-1.2, 1], np.array([-215.6, -88])
    assert step / np.linalg.norm(step) == pytest.approx(-gradient / np.linalg.norm(gradient))


def test_line_search_stays_in_domain_and_converges_below_cost_roundoff():
    assert sd.minimize("x - log(x)", [50], method="gd").x == pytest.approx([1])
    data = make_data(11)
    result = sd.minimize(RSS, data=data, method="gd")
    assert result.success
    assert result.x == pytest.approx(np.linalg.lstsq(data["X"], data["y"])[0], abs=1e-6)


@pytest.mark.parametrize("method", ["gd", sd.GD(0.001), sd.Momentum(0.001), sd.Adam(0.01)])
def test_steps_are_projected_onto_bounds(method):
    result = sd.minimize(ROSENBROCK, [0, 0], method=method, bounds={"a": (None, 0.5)})
    assert result.success
    assert result.history.x[:, 0].max() == result.x[0] == 0.5
    assert result.x[1] == pytest.approx(0.25)


def test_momentum_releases_active_bound():
    result = sd.minimize("x^2", [1], method=sd.Momentum(0.1, 0.95), bounds={"x": (-0.01, None)})
    assert np.sum(result.history.x == -0.01) > 5
    assert result.success


@pytest.mark.parametrize(("stop", "steps"), [("gradient", 11), ("step", 10), ("cost", 6)])
def test_textbook_stopping_rules(stop, steps):
    result = sd.minimize("x^2", [1], method=sd.GD(0.25), stop=stop, tol=1e-3)  # x halves at each step
    assert (result.status, result.nit) == ("stopped", steps)


def test_callbacks_do_not_change_iterates():
    callback_states = []
    for method in ("gd", "nadam"):
        expected = compute_iterates(ROSENBROCK, [-1.2, 1], method, 40)
        np.testing.assert_array_equal(
            compute_iterates(ROSENBROCK, [-1.2, 1], method, 40, callback=callback_states.append), expected
        )
    assert len(callback_states) == 80
