"""One result of each type, through the public interface alone.

`python cases.py DIRECTORY` writes them as pickles under version 0.1.0, and with `sd.save_result` under later
versions. The files in `data/` stand for users' files: add new ones, and never write them again.
"""

import datetime
import json
import math
import pickle
import sys
from pathlib import Path

import numpy as np
import sympy as sp
from scipy import sparse

import symdescent as sd

x = np.linspace(0, 3, 12)
y = 3 * np.exp(-0.7 * x) + 0.03 * np.sin(17 * x)
CURVE = {"x": x, "y": y}
TWO_CURVES = {"x": np.tile(x, 2), "y": np.concatenate([y, 2 * y])}
MATRIX = np.column_stack([np.ones(12), x, np.cos(5 * x)])
DECAY, BOWL = "y = a*exp(-b*x)", "(a - 1)^2 + 5*(b - a)^2"
LASSO = "norm(X @ w - y)^2 + lambda*norm(w, 1)"
FIRST_ORDER = [
    "gd",
    "momentum",
    "nesterov",
    "adagrad",
    "rmsprop",
    "adadelta",
    "adam",
    "adamax",
    "nadam",
    "amsgrad",
]
a, b, k, theta, g, z, alpha = sp.symbols("a b k theta g z alpha")


class stored_bump(sp.Function):
    def fdiff(self, argindex=1):
        return -2 * self.args[0] * self


def evaluate_bump(value):
    return math.exp(-value * value)


def register_functions():
    sd.register_function(stored_bump, numeric=evaluate_bump)
    return sd.register_function(sp.Function("stored_sinh"), sp.cosh, math.sinh)


def build_matrix_cost():
    n, d = sp.symbols("n d", integer=True, positive=True)
    X, w, target = sp.MatrixSymbol("X", n, d), sp.MatrixSymbol("w", d, 1), sp.MatrixSymbol("y", n, 1)
    loss = sd.sum(sd.entrywise(lambda r: sp.log(sp.cosh(r)), X * w - target))
    return sd.Cost(loss + sp.Rational(1, 3) * (w.T * w)[0, 0] + 0.1 * sd.norm(w) ** 2, wrt=w)


def solve_indexed():
    i, d = sp.symbols("i d", integer=True)
    w, c = sp.IndexedBase("w"), sp.Symbol("c", positive=True)
    cost = (
        sp.Sum((w[i] - sp.pi * i) ** 2, (i, 0, d - 1))
        + sp.Piecewise((c**2, c > 2), (4 * c - 4, True))
        + 1 / c
    )
    return sd.minimize(cost, {c: 1}, data={"d": 3}, wrt=[w, c])


def solve_registered():
    stored_sinh = register_functions()
    return sd.minimize(stored_sinh(a) ** 2 - stored_bump(a - 1), {a: 0.5})


def compare_rules():
    rules = {
        "text": sd.Rule(
            ["z = beta*z + g", "theta = theta - alpha*z"], {"z": 0}, "Ball", alpha="0.1/k", beta=0.5
        ),
        "sympy": sd.Rule(sp.Eq(theta, theta - alpha * sp.tanh(g)), alpha=0.05 / sp.sqrt(k)),
    }
    return sd.compare(BOWL, rules, [0, 1], max_iter=5, tol=0)


def fit_dated_groups():
    labels = np.repeat([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)], 12)
    model = sp.Eq(sp.Symbol("y"), a * sp.exp(-b * sp.Symbol("x")))
    return sd.fit(model, TWO_CURVES, {a: 1, b: 1}, by=labels, bounds={b: (0, sp.Integer(5))}, loss="huber")


CASES = {
    "text_cost": lambda: sd.Cost("sum((X @ W - Y)^2)", wrt="W", shapes={"W": "d,2"}),
    "matrix_cost": build_matrix_cost,
    "matrix": lambda: sd.minimize(build_matrix_cost(), data={"X": MATRIX, "y": y}),
    "indexed": solve_indexed,
    "registered": solve_registered,
    "bounded": lambda: sd.minimize(BOWL + " + c*a", bounds={"b": (None, 0.5)}, fixed={"c": 0.1}),
    "sparse": lambda: sd.minimize(LASSO, wrt="w", data={"X": sparse.csr_array(MATRIX), "y": y, "lambda": 1}),
    "sgd": lambda: sd.minimize("mean((y - a*x)^2)", wrt="a", data=CURVE, batch_size=4, epochs=3, seed=7),
    "first_order": lambda: sd.compare(BOWL, [*FIRST_ORDER, sd.Adam("0.1/k", 0.8)], [0, 1], max_iter=4, tol=0),
    "second_order": lambda: sd.compare(BOWL, [sd.Newton(False), sd.LBFGS(3), "lm", "direct"], [0, 1]),
    "rules": compare_rules,
    "path": lambda: sd.path(LASSO, {"lambda": [3, 1]}, wrt="w", data={"X": MATRIX, "y": y}),
    "root": lambda: sd.root(
        ["A @ v = c*t", "t^2 = 2"], {"v": [0, 0], "t": 1}, data={"A": [[2, 1], [1, 3]], "c": [1, 2]}
    ),
    "fit": lambda: sd.fit(DECAY + " + c", CURVE, {"a": 1, "b": 1}, sigma=0.02 + x / 100, fixed={"c": 0}),
    "robust_fit": lambda: sd.fit(DECAY, CURVE, {"a": 1, "b": 1}, loss="huber"),
    "subscript_fit": lambda: sd.fit("y = a[g] + b*(x - mean(x))", CURVE | {"g": np.arange(12) % 2}),
    "mle": lambda: sd.mle("sum(log(s) + y/s)", CURVE, {"s": 1}),
    "fit_groups": lambda: sd.fit(DECAY, TWO_CURVES, {"a": 1, "b": 1}, by=np.repeat(["p", "q"], 12)),
    "robust_groups": fit_dated_groups,
    "mle_groups": lambda: sd.mle(
        "sum(log(s) + y/s)", TWO_CURVES, [1], by=np.repeat([4, 2], 12), method=sd.Newton
    ),
}


def summarize(value):
    """The numbers of a result: those that it stores, and those that its problem computes again."""
    if isinstance(value, sd.Cost):
        data = {"X": MATRIX, "y": y, "Y": MATRIX[:, 1:]}
        kernel = value.compile(data)
        return {"cost": kernel.value(np.arange(kernel.size) / 10)}
    if isinstance(value, sd.Result):
        numbers = {"x": value.x, "fun": value.fun, "nit": value.nit, "success": value.success}
        numbers |= {"history": value.history.fun, "cost": value.problem.kernel.value(value.x + 0.25)}
        numbers |= {f"params.{name}": parameter for name, parameter in value.params.items()}
        numbers |= {
            name: getattr(value, name) for name in ("cov", "aic", "r2", "residuals") if hasattr(value, name)
        }
        if hasattr(value, "predict"):
            numbers["band"] = value.predict({"x": [0.5, 4], "g": [1, 0]}, band=0.9)
        return {name: np.asarray(number, float).tolist() for name, number in numbers.items()}
    if hasattr(value, "groups"):
        numbers = {"x": value.x.tolist(), "stderr": [error.tolist() for error in value.stderr.values()]}
        return numbers | {"last_group": value[value.groups[-1]].cov.tolist()}
    members = (value[index] for index in range(len(value)))
    return {
        f"{index}.{name}": number
        for index, member in enumerate(members)
        for name, number in summarize(member).items()
    }


if __name__ == "__main__":
    directory, expected = Path(sys.argv[1]), {}
    directory.mkdir(parents=True, exist_ok=True)
    for name, build in CASES.items():
        result = build()
        if hasattr(sd, "save_result"):
            sd.save_result(result, directory / f"{name}.symdescent")
        else:
            (directory / f"{name}.pickle").write_bytes(pickle.dumps(result))
        expected[name] = summarize(result)
    lines = (f"{json.dumps(name)}: {json.dumps(numbers)}" for name, numbers in expected.items())
    (directory / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
