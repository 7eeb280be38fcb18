"""With no start and in any units, a fit is as good as one that starts from the true parameters."""

import numpy as np
import pytest
import sympy as sp

import symdescent as sd
from symdescent.frontend.parser import parse_expression

PEAKS = " + ".join(f"a{k}*exp(-(x - m{k})^2/(2*s{k}^2))" for k in (1, 2, 3))
QUICK_CASES = [
    (
        "low + (top - low)/(1 + (x/half)^n)",
        np.repeat([0, *np.geomspace(1e-9, 1e-4, 7)], 3),
        "low=5 top=98 half=6e-8 n=1.3",
    ),
    ("A*exp(-g*x)*cos(w*x + p) + c", np.linspace(0, 20, 300), "A=3 g=0.15 w=9.3 p=2 c=1"),
    (
        f"b + c*x + {PEAKS}",
        np.linspace(400, 800, 200),
        "b=3 c=0.01 a1=10 m1=450 s1=4 a2=5 m2=560 s2=12 a3=7 m3=590 s3=8",
    ),
    ("K/(1 + exp(-r*(x - t)))", np.linspace(1790, 2020, 24), "K=400 r=0.025 t=1960"),
]
SLOW_CASES = [
    ("K/(1 + exp(a - b*x))", np.linspace(1990, 2020, 31), "K=400 a=601.5 b=0.3"),
    ("K/(1 + A*exp(-r*x))", np.linspace(1900, 2020, 31), "K=400 A=6e42 r=0.05"),
    ("K/(1 + (K/P - 1)*exp(-r*x))", np.linspace(0, 230, 24), "K=400 P=4 r=0.025"),
    ("A*exp(-x/t)*sin(2*pi*f*x + p)", np.linspace(0, 1, 2000), "A=3 t=0.3 f=83 p=-1"),
    ("a*sin(u*x + p) + b*sin(v*x + q)", np.linspace(0, 10, 400), "a=3 u=7 p=1 b=1 v=31 q=-1"),
    ("A*exp(-E/(8.314*x))", np.linspace(300, 400, 12), "A=1e13 E=9e4"),
    ("a*(x - t)^p", np.linspace(11, 50, 61), "a=2 t=10 p=0.4"),
    ("a + b*x + c*max(x - k, 0)", np.linspace(0, 50, 61), "a=2 b=1.5 c=-3 k=31.3"),
    ("D*k/(k - q)*(exp(-q*x) - exp(-k*x))", np.linspace(0, 24, 25), "D=9 k=1.5 q=0.1"),
    ("A/sqrt((w^2 - x^2)^2 + (g*x)^2)", np.linspace(1, 100, 200), "A=900 w=61 g=2"),
]


@pytest.mark.parametrize(
    ("formula", "x", "true_params"),
    [*QUICK_CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
)
def test_search_finds_the_global_minimum(formula, x, true_params):
    true_params = {name: float(value) for name, value in (pair.split("=") for pair in true_params.split())}
    expr = parse_expression(formula)
    symbols = list(expr.free_symbols)
    curve = sp.lambdify(symbols, expr)(*(true_params.get(symbol.name, x) for symbol in symbols))
    for seed in range(4):
        rng = np.random.default_rng(seed)
        y = curve + 0.01 * np.ptp(curve) * rng.normal(size=len(x))
        x_unit, y_unit = 10 ** rng.uniform(-8, 8, 2)
        expected = sd.fit(f"y = {formula}", {"x": x, "y": y}, true_params)
        result = sd.fit(f"y = {formula}", {"x": x_unit * x, "y": y_unit * y}, seed=seed)
        assert result.success and result.rss / y_unit**2 <= expected.rss * (1 + 1e-8)


def test_start_and_bounds_select_the_minimum_and_seed_is_reproducible():
    x = np.linspace(0, 10, 101)
    data = {"x": x, "y": np.exp(-((x - 2) ** 2) * 4) + 3 * np.exp(-((x - 7) ** 2) * 4)}
    model = "y = a*exp(-(x - m)^2/s^2)"
    assert sd.fit(model, data).params == pytest.approx({"a": 3, "m": 7, "s": 0.5})
    assert sd.fit(model, data, bounds={"m": (0, 4), "s": (0, 1)}).params["m"] == pytest.approx(2)
    assert sd.fit(model, data, {"m": 2.1, "s": 0.4}).params["m"] == pytest.approx(2)
    assert sd.fit(model, data, seed=5).x.tolist() == sd.fit(model, data, seed=5).x.tolist()
