import random

import mpmath
import numpy as np
import pytest
import sympy as sp
from models import MODELS, delta, lam
from precise import FUNCTIONS, compile_formula
from random_costs import generate_random_cost

import symdescent as sd
from symdescent.analysis.convexity import prove_convexity
from symdescent.solvers.optimality.global_optimality import is_proved_convex

CONDITIONS = {"ridge": [lam >= 0], "lasso": [lam >= 0], "huber": [delta > 0]}
TEMPLATES = """A+B A+B A-B A*B -A A^2 A^3 1/A abs(A)^1.5 sqrt(A) sqrt(A^2+B^2) exp(A) -log(A) log(A) abs(A)
max(A,B) min(A,B) softplus(A) cosh(A) sin(A) tanh(A) A*log(A) log(exp(A)+B) where(A>1,A,B) where(A<0,0,A^2)"""
R = "(y - a*x - b)"


def violates_midpoint_convexity(function, first, second):
    return function((first + second) / 2) > (function(first) + function(second)) / 2


@pytest.mark.parametrize("notation", ["index", "matrix"])
@pytest.mark.parametrize("name", MODELS)
def test_standard_model_convexity(name, notation):
    model = MODELS[name]
    convexity = model.build_cost(notation).convexity()
    if name in ("network", "factorisation"):
        assert convexity.verdict == "not convex"
        data, first, _ = convexity.witness
        assert violates_midpoint_convexity(
            model.bind_numpy_cost({**data, **first, "lambda": 0}), *convexity.witness.x
        )
    else:
        assert (convexity.verdict, convexity.conditions, convexity.witness) == (
            "convex",
            CONDITIONS.get(name, []),
            None,
        )


@pytest.mark.parametrize(
    ("text", "wrt", "conditions"),
    [
        ("norm(X @ w - y)^2 + l*norm(w, 1)^2", "w", "l >= 0"),
        ("norm(X @ w - y) + l*(a*norm(w, 3) + (1 - a)*norm(w)^2)", "w", "a <= 1, a >= 0, l >= 0"),
        ("log(sum(exp(X @ w + b)))", "w", ""),
        ("w @ A @ w / 2 - b @ w", "w", "A is positive semidefinite"),
        ("log(exp(x) + exp(y)) + x^2 + x*y + y^2", None, ""),
        ("x^2 + sin(x)", None, ""),
        ("x^4 - x^3 + x^2", None, ""),
        ("x*log(x) - log(y) + 2^z", None, ""),
        ("p*a^2 + q*a*b + r*b^2", "a, b", "4*p*r - q**2 >= 0, p >= 0, r >= 0"),
        (f"sum(where(abs{R} < 1.345, {R}^2/2, 1.345*(abs{R} - 1.345/2)))", "a, b", ""),
        (f"sum({R}^2/2 - max(abs{R} - h, 0)^2/2)", "a, b", "h[i] > 0"),
        (f"sum(where({R} > 0, t*{R}, (t - 1)*{R}))", "a, b", ""),
        (f"sum(u*{R}^2)/sum(u)", "a, b", "u[i] >= 0"),
        (f"sum(abs{R}^p)^(1/p)", "a, b", "p >= 1"),
        ("mean(max(0, 1 - y*(a*x + b))^2)", "a, b", ""),
        ("-sum(y*log(sigmoid(a*x)) + (1 - y)*log(1 - sigmoid(a*x)))", "a", ""),
        ("-sum(y*log(a*x) + (1 - y)*log(1 - a*x))", "a", "y[i] <= 1, y[i] >= 0"),
    ],
)
def test_proof_states_expected_conditions(text, wrt, conditions):
    convexity = sd.Cost(text, wrt).convexity()
    assert (convexity.verdict, ", ".join(sorted(map(str, convexity.conditions)))) == ("convex", conditions)


@pytest.mark.parametrize(
    "text",
    [
        "(1 - x)^2 + 100*(y - x^2)^2",
        "(x^2 - 1)^2",
        "x^2 + 2.001*x*y + y^2",
        "x^4 - 1e-6*x^2",
        "1/x^2",
        "max(x, y)^2",
        "where(x > 0, x^2, 1)",
        "x*abs(x)",
    ],
)
def test_counterexample_violates_convexity(text):
    cost = sd.Cost(text)
    convexity, function = cost.convexity(), compile_formula(text, cost.parameters)
    assert convexity.verdict == "not convex"
    assert violates_midpoint_convexity(lambda x: function(*x), *convexity.witness.x)


def test_contradictory_conditions_give_no_proof():
    cost = sd.Cost("p*a^2 - p*b^2", "a, b")
    witness = cost.convexity().witness
    assert violates_midpoint_convexity(cost.compile(witness.data).value, *witness.x)


def test_disconnected_domain_is_not_convex():
    assert sd.Cost("(x^2 - 1)^1.5").convexity().verdict != "convex"


def test_roundoff_error_is_not_a_counterexample():
    cost = sd.Cost("(1e8 + sin(x)^2 + cos(x)^2)^2 - (1e8 + 1)^2")
    assert cost.convexity().verdict != "not convex"


def test_declared_sign_restricts_domain():
    x = sp.Symbol("x", positive=True)
    assert sd.Cost(x + 1 / x).convexity().verdict == "convex"
    assert sd.Cost("x + 1/x").convexity().verdict == "not convex"


def generate_random_formula(rng, depth):
    if depth == 0:
        return rng.choice(["x", "y", "(x - y)", "(2*x + 1)", "(1 - y)", "2", "0.5"])
    template = rng.choice(TEMPLATES.split())
    operands = {letter: f"({generate_random_formula(rng, rng.randrange(depth))})" for letter in "AB"}
    return "".join(operands.get(character, character) for character in template)


def check_random_formula(seed):
    """Return whether a random formula was proved convex. If so, assert midpoint convexity on its domain."""
    rng = random.Random(seed)
    text = generate_random_formula(rng, 3)
    try:
        form = sd.Cost(text).lower_to_index_form()
    except sd.Error:
        return False
    if prove_convexity(form) is None:
        return False
    names = FUNCTIONS | {
        "max": lambda a, b: (a + b + abs(a - b)) / 2,
        "min": lambda a, b: (a + b - abs(a - b)) / 2,
    }
    function = mpmath.workdps(50)(
        eval(f"lambda x, y: {text.replace('^', '**')}", names)
    )  # max, min propagate NaN

    def evaluate(point):
        try:
            result = function(*map(mpmath.mpf, point))
        except ZeroDivisionError, OverflowError, TypeError:  # TypeError: a comparison of complex numbers
            return np.inf
        return np.nan if isinstance(result, mpmath.mpc) else float(result)

    for _ in range(60):
        first, second = np.array([[rng.uniform(-3, 3) for _ in "xy"] for _ in range(2)])
        endpoint_sum = evaluate(first) + evaluate(second)
        if np.isfinite(endpoint_sum):
            assert evaluate((first + second) / 2) <= endpoint_sum / 2 + 1e-9 * (1 + abs(endpoint_sum)), text
    return True


def test_proofs_of_random_formulas_are_sound():
    assert sum(map(check_random_formula, range(300))) > 50


@pytest.mark.parametrize("seed", range(8))
def test_convexity_results_of_random_sums_hold(seed):
    cost, values, x, function = generate_random_cost(seed)
    convexity = cost.convexity()
    assert convexity.verdict != "unknown"
    if convexity.witness:
        assert violates_midpoint_convexity(cost.compile(convexity.witness.data).value, *convexity.witness.x)
    elif is_proved_convex(cost.compile({name: values[name] for name in values if name not in cost.wrt})):
        for step in np.random.default_rng(seed).normal(size=(20, x.size)):
            assert function(x) <= (function(x - step) + function(x + step)) / 2 + 1e-9


@pytest.mark.parametrize(
    ("text", "data", "expected"),
    [
        ("sum((y - a)^2) + l*a^2", {"y": [1, 2], "l": 0.1}, True),
        ("sum((y - a)^2) + l*a^2", {"y": [1, 2], "l": -0.1}, False),
        ("sum(u*(y - a)^2)", {"y": [1, 2], "u": [0, 3]}, True),
        ("sum(u*(y - a)^2)", {"y": [1, 2], "u": [-1, 3]}, False),
        ("a @ A @ a", {"A": [[2, 3], [-1, 2]]}, True),
        ("a @ A @ a", {"A": [[1, 3], [0, 1]]}, False),
    ],
)
def test_data_are_checked_against_conditions(text, data, expected):
    assert is_proved_convex(sd.Cost(text, "a").compile(data)) is expected


def test_is_global_requires_convexity_proof():
    convex, double_well = sd.minimize("(x - 1)^2 + exp(x)"), sd.minimize("(x^2 - 1)^2 + x/4", [1])
    assert convex.is_global and "global" in str(convex)
    assert double_well.success and not double_well.is_global and "global" not in str(double_well)
    assert not sd.minimize("exp(x)").is_global


def test_names_are_escaped_in_html():
    convexity = sd.Cost("`<b>`*x^2", "x").convexity()
    assert "<b>" not in convexity._repr_html_()
    assert str(convexity).startswith("convex, provided that `<b>` ≥ 0")


def test_isolated_domain_points_are_not_counterexamples():
    assert sd.Cost("x^x").convexity().verdict != "not convex"


def test_global_minimum_message_omits_data_for_data_free_cost():
    assert str(sd.minimize("(x - 1)^2")).endswith("since the cost is convex.")
