import contextlib
import math

import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import symdescent as sd
from symdescent.frontend.notation import Element, MatrixProduct, Transposed
from symdescent.frontend.parser import limits, parse_equation, parse_expression, parse_shape, tokenizer
from symdescent.ir import text_functions

a, b, d, i, j, n, w, x, y, X = sp.symbols("a b d i j n w x y X")
W, G = sp.IndexedBase("w"), sp.IndexedBase("g")


def build_nested_text(pattern, depth, core="x"):
    for _ in range(depth):
        core = pattern.replace("#", core)
    return core


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a*x^2 + b", a * x**2 + b),
        ("-x**2", -(x**2)),
        ("a^b^x", a ** (b**x)),
        ("a^-b*x", a**-b * x),
        ("a/b/x - y - 1", a / (b * x) - y - 1),
        ("2^64 + 1/3", 2**64 + sp.Rational(1, 3)),
        ("1_000*x\n + 2*pi", 1000 * x + 2 * sp.pi),
        ("x² − 3·y⁻¹", x**2 - 3 / y),
        ("x % 4", sp.Mod(x, 4)),
        ("factorial(20) + sqrt(16) + exp(1)", math.factorial(20) + 4 + sp.E),
        ("mean((y - a*exp(-b*x))^2)", sd.mean((y - a * sp.exp(-b * x)) ** 2)),
        ("sum(X, axis=0)", sd.sum(X, axis=0)),
        ("norm(w, 1) + norm(X, p=3, axis=1)", sd.norm(w, 1) + sd.norm(X, 3, axis=1)),
        ("X.T @ w - y", MatrixProduct(Transposed(X), w) - y),
        ("a*X @ w/n", MatrixProduct(a * X, w) / n),
        ("(X @ w)[i]", Element(MatrixProduct(X, w), i)),
        ("w[g[i]] + w[i][j + 1]", W[G[i]] + W[i, j + 1]),
        ("sum(w[j]^2, (j, 0, d-1))", sp.Sum(W[j] ** 2, (j, 0, d - 1))),
        ("Product(w[i, j], (j, 0, i), (i, 0, n))", sp.Product(W[i, j], (j, 0, i), (i, 0, n))),
        ("where(x > 0, a, b)", sp.Piecewise((a, x > 0), (b, True))),
        (
            "Piecewise((a, x == 0), (b, Ne(x, y)), (y, True))",
            sp.Piecewise((a, sp.Eq(x, 0)), (b, sp.Ne(x, y)), (y, True)),
        ),
        ("where(2 > 1, a, b) + where(1 > 2 or 0, x, y)", a + y),
    ],
)
def test_text_parses_to_expected_expression(source, expected):
    assert parse_expression(source) == expected


@pytest.mark.parametrize(
    ("source", "reference"),
    [
        ("0 < x <= 1", lambda x: 0 < x <= 1),
        ("x < 0 or x > 0 and not x >= 2", lambda x: x < 0 or 0 < x < 2),
        ("(x > 0) & ~(x == 1) | (x < 0)", lambda x: x not in (0, 1)),
        ("And(x > -1, Not(Eq(x, 1)))", lambda x: x not in (-1, 1)),
        ("3*(x > 0) + 1", lambda x: 3 * (x > 0) + 1),
        ("where(x, 5, 7)", lambda x: 5 if x else 7),
    ],
)
def test_conditions(source, reference):
    points = [-1, 0, 1, 2]
    assert [parse_expression(source).subs(x, point) for point in points] == [
        int(reference(point)) for point in points
    ]


@pytest.mark.parametrize(
    "name",
    [
        "lambda",
        "gamma",
        "E",
        "I",
        "N",
        "S",
        "e",
        "oo",
        "None",
        "sum",
        "θ_1",
        "\u00b5",
        "\u03bc",
        "ℓ",
        "x₁",
        "é",
    ],
)
def test_a_name_is_a_symbol_as_typed(name):
    assert parse_expression(f"2*{name}") == 2 * sp.Symbol(name)


@pytest.mark.parametrize("name", ["Time (s)", "pi", "and", "a=b", "1", "__import__('os')"])
def test_backticks_quote_any_name(name):
    assert parse_equation(f"y = `{name}`") == (y, sp.Symbol(name))


@settings(derandomize=True, deadline=None)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_decimal_keeps_its_float64(value):
    assert float(parse_expression(repr(value))) == value


def test_arithmetic_on_constants():
    assert float(parse_expression("0.1 + 0.2")) == 0.1 + 0.2
    assert float(parse_expression("0.3/0.7")) == 0.3 / 0.7
    assert float(parse_expression("(1 + 1/10^6)^(10^6)")) == pytest.approx(
        math.exp(1e6 * math.log1p(1e-6)), rel=1e-15
    )
    assert float(parse_expression("10^(123/1000)")) == pytest.approx(10**0.123, rel=1e-15)
    assert float(parse_expression("loggamma(10^9)")) == pytest.approx(math.lgamma(1e9), rel=1e-15)
    assert float(parse_expression(build_nested_text("sqrt(1 + #)", 45, "2"))) == pytest.approx(
        (1 + 5**0.5) / 2, rel=1e-15
    )


def test_parser_preserves_numerically_significant_structure():
    assert (x - 1700000000.5) in parse_expression("y - (x - 1700000000.5)/10").atoms(sp.Add)
    assert parse_expression("a*exp(x - 1000.0)").atoms(sp.Float) == {sp.Float(-1000.0)}
    assert parse_expression("abs(a^b)*y").atoms(sp.Abs) == {sp.Abs(a**b, evaluate=False)}
    assert parse_expression("a*exp(log(x))").has(sp.log)
    assert parse_expression("sum(a*where(w[i] > 0, 1, 2), (i, 0, n))").function.is_Mul


@pytest.mark.parametrize("name", text_functions.list_text_function_names())
def test_every_function_can_be_called(name):
    function = text_functions.find_text_function(name)
    arguments = [sp.S.One, x] if name == "polygamma" else [x, y, a][: function.arity[0]]
    assert parse_expression(f"{name}({str(arguments)[1:-1]})").doit() == function(*arguments).doit()


_ARITHMETIC = st.recursive(
    st.sampled_from(["x", "y", "2", "3", "0.5"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from(["+", "-", "*", "/", "*-", "**2*", "**-1-"]), inner).map("".join)
        | inner.map("({})".format)
        | inner.map("-cos({})".format)
    ),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(_ARITHMETIC)
def test_precedence_matches_python(source):
    try:
        expected = eval(source, {"x": 1.37, "y": -0.61, "cos": math.cos})
    except ZeroDivisionError:
        return
    assert float(parse_expression(source).subs({x: 1.37, y: -0.61})) == pytest.approx(expected, abs=1e-12)


def test_equations():
    assert parse_equation("log(y) = sum(x, axis=0)") == (sp.log(y), sd.sum(x, axis=0))
    assert parse_equation("x^2 == 2") == (x**2, 2)
    assert parse_equation("x^2 - 2") == (None, x**2 - 2)
    with pytest.raises(sd.Error, match="'=' does not belong"):
        parse_equation("y = a = b")


def test_shapes():
    assert parse_shape("") == parse_shape("()") == ()
    assert parse_shape("n,d") == parse_shape("(n, d)") == (n, d)
    assert parse_shape("d+1, 3,") == (d + 1, 3)
    for source in ["0", "-1", "2.5", "1/2", "n > 1"]:
        with pytest.raises(sd.Error, match="positive integer"):
            parse_shape(source)


@pytest.mark.parametrize(
    ("source", "location", "message"),
    [
        ("y - 2x", "x", r"write 2\*x"),
        ("(a)(b)", "(b)", "operator is missing"),
        ("sin x", "x", r"sin\(x\)"),
        ("blood pressure", "pressure", "`blood pressure`"),
        ("1 + Exp(x)", "Exp", "Unknown function 'Exp'. Did you mean exp"),
        ("a(b + 1)", "a(", r"a\*\("),
        ("exp((a + b)", "((", "never closed"),
        ("a + b)", ")", "closes no bracket"),
        ("w[j) + 1", ")", r"Expected '\]'"),
        ("a * / b", "/", "Expected a name"),
        ("|x|", "|x", r"abs\(x\)"),
        ("np.exp(x)", ".", "bare name"),
        ("0,5*x", ",", "decimals with a point"),
        ("y*(0,5)", "*", "decimals with a point"),
        ("y = x", "=", "does not belong"),
        ("n! + 1", "!", "factorial"),
        ("1 + `Time (s)", "`", "two backticks"),
        ("a if x else b", "if", "where"),
        ("1 + exp(a, b)", "exp", "takes 1 argument"),
        ("1 + sum(w[j], j)", "sum", r"\(j, 0, d-1\)"),
        ("1 + where(x > 0, a)", "where", r"where\(x > 0, a, b\)"),
        ("1 + mean(X, axis=2)", "mean", "axis is 0"),
        ("1 + norm(w, inf)", "norm", "finite"),
        ("x/(1 - 1)", "/", "division by zero"),
        ("x + log(0)", "log", "not a finite real"),
        ("x + sqrt(-1)", "sqrt", "not a finite real"),
        ("x + 1e999", "1e", "range of float64"),
        ("x + 1e-999", "1e", "range of float64"),
    ],
)
def test_error_shows_location(source, location, message):
    with pytest.raises(sd.Error, match=message) as caught:
        parse_expression(source)
    _, line, caret = str(caught.value).split("\n")
    assert line[caret.index("^") :].startswith(location)


def test_an_error_is_short_and_printable():
    with pytest.raises(sd.Error) as caught:
        parse_expression("x + " * 1000 + "\x1b[2J" + " + x" * 1000)
    assert len(str(caught.value)) < 400
    assert "\x1b" not in str(caught.value)


def test_text_is_never_run(tmp_path):
    target = tmp_path / "made"
    for source in [
        f"open({str(target)!r}, 'w')",
        "__import__(os)",
        "x.__class__",
        "lambda: 1",
        "[x for x in y]",
    ]:
        with pytest.raises(sd.Error):
            parse_expression(source)
    assert not target.exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((source, "1,000 digits") for source in ["9^9^9", "(10*x)^(10^9)", "factorial(10^9)", "9" * 5000]),
        *(
            (source, "1,000 digits")
            for source in ["exp(exp(exp(100)))", "exp(10^9*log(10*x))", "10^999*" * 999 + "x"]
        ),
        *((piece * 5000 + "x", "100 deep") for piece in ["(", "-", "x^", "x@", "sin(", "not ", "w["]),
        *(("x" + piece * 5000, "100 deep") for piece in [".T", "[0]"]),
        ("x" * (tokenizer.MAX_SOURCE_LENGTH + 1), "limit is 1,000,000"),
        *((build_nested_text(pattern, 24), "500,000 parts") for pattern in ["logit(#)", "(0 < # < 1)"]),
        ("polygamma(10^9, 2)", "order of polygamma"),
        ("", "empty"),
        (None, "Expected text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_text_beyond_limit_raises_error(source, message):
    with pytest.raises(sd.Error, match=message):
        parse_expression(source)


def test_long_and_deep_text_within_the_limits():
    assert len(parse_expression(" + ".join(f"(w{k}*x - {k}.5)^2" for k in range(2000))).args) == 2000
    assert len(parse_expression(f"max({', '.join(f'w{k}' for k in range(2000))})").args) == 2000
    assert parse_expression(build_nested_text("1 + x*(#)", 45, "1")).subs(x, 2) == 2**46 - 1
    assert parse_expression(build_nested_text("sin(#)", limits.MAX_DEPTH)).count(sp.sin) == limits.MAX_DEPTH


# Found by tests/fuzz_text.py. Each once failed or hung inside SymPy.
@pytest.mark.parametrize(
    "source",
    [
        "mod(2, 0)",
        "polygamma(x + csc(sin(pi)), x)",
        "inverse_mills(10^999)",
        "norm(2, cosh(1000.0))",
    ],
)
def test_fuzzed_text_raises_in_parser(source):
    with pytest.raises(sd.Error):
        parse_expression(source)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("sqrt(1e300 < -1) + x", "x"),
        ("2 and -2/(7/3 == w[-2/(7/3 == w[-((-(x@x == x))@x == x)]) + x + x]) + x + x", "wx"),
        (build_nested_text("(#)^x", 25, "(-1)^(x^10^999)") + "/x", "x"),
        (build_nested_text("sqrt(#*sqrt(sqrt(sqrt(sqrt(10))))*sqrt(sqrt(3)))", 25), "x"),
        ("(-1 < pi)^y + x", "x"),
        ("sqrt(2 and prod(Max(y, log10(log10(x) and x)), (x, x, x))/x)", "xy"),
        ("sum(Piecewise((10, digamma(9)*y), (0, x)) or x, (x, x, x))", "xy"),
        ("sum(Piecewise((1/2, xlogx(softplus(x) + x)), (x, x)) < x, (x, x, x))", "x"),
        ("sqrt(-x*(1 + prod(sin(j), (j, 1, 10^9))))", "jx"),
    ],
    ids=lambda value: value[:20],
)
def test_fuzzed_text_parses(source, names):
    assert parse_expression(source).atoms(sp.Symbol) == set(map(sp.Symbol, names))
    with contextlib.suppress(sd.Error):
        parse_shape(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x + log_ndtr(mean(10^999))", "outside the range of float64"),
        ("(mean(10)*x)^999999999", "1,000 digits"),
        ("x*2^mean(999999999)", "1,000 digits"),
        ("norm(10*(A @ x), 999999998)", "1,000 digits"),
        ("exp(x + 10^999*1.0)", "too large for float64"),
        ("x + 3/norm(0.0, x)", "division by zero"),
        (build_nested_text("where(#, x, 1)", 25), "500,000 parts"),
        (build_nested_text("KroneckerDelta(#, x)", 25), "500,000 parts"),
    ],
    ids=lambda value: value[:20],
)
def test_fuzzed_text_raises_in_lowering(source, cause):
    with pytest.raises(sd.Error, match=cause):
        sd.Cost(source, "x").lower_to_index_form()


@pytest.mark.parametrize(
    "source",
    [
        "10^(("
        + build_nested_text("ndtr(#)", 5, "x + " + build_nested_text("ndtr(#)", 11, "200"))
        + " == x) == x)",
        "2*(" + build_nested_text("ndtr(#)", 14, "log(x)") + "^x)^x",
        "x^sum(mod(y > 0, sqrt(k < k)), (k, 0, 2))",
        build_nested_text("csch(#)", 20, "log(x)^2 + x") + " < x",
        build_nested_text("sqrt(# + x)", 30),
        "exp(sqrt(" + build_nested_text("(#)^x", 30) + "))",
        build_nested_text("1/(1 + #)", 40),
        "where(y > 0, " + build_nested_text("where(# < 1, x, y)", 30) + ", x)",
        "2*x*sqrt((((x < 1) < x) < x)^x)",
        "mod(1/3, sqrt(sqrt(x)))",
    ],
    ids=lambda value: value[:20],
)
def test_fuzzed_text_compiles(source):
    assert sd.Cost(source).compile().source.startswith("def kernel")


def test_power_of_piecewise_with_nested_condition():
    choice = "Piecewise((2*x, Piecewise((x, x > 1)) > 2), (x, True))"
    value, gradient = sd.Cost(f"1/{choice} + {choice}^x").compile().value_and_gradient([3.0])
    assert (value, *gradient) == pytest.approx((1 / 6 + 216, 216 * (math.log(6) + 1) - 1 / 18))
