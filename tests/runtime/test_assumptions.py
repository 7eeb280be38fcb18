"""A value must satisfy the assumptions of its SymPy symbol."""

import dask.array as da
import numpy as np
import pytest
import sympy as sp
from scipy import sparse

import symdescent as sd

a, x, y = sp.symbols("a x y")
p = sp.Symbol("p", positive=True)
FACTS = "positive negative nonnegative nonpositive zero nonzero integer noninteger even odd prime composite"


@pytest.mark.parametrize("fact", [*FACTS.split(), "real", "imaginary", "extended_positive"])
@pytest.mark.parametrize("is_true", [True, False])
def test_value_is_accepted_exactly_where_sympy_agrees(fact, is_true):
    cost = sd.Cost(sd.sum((sp.Symbol("v", **{fact: is_true}) - a) ** 2), wrt=a)
    for number in map(sp.Rational, ["-3", "-2", "-1/2", "0", "1", "2", "5/2", "4", "7", "9"]):
        data = {"v": [float(number)] * 2}
        if getattr(number, f"is_{fact}") == is_true:
            assert cost.compile(data).size == 1
        else:
            with pytest.raises(sd.Error, match="v is declared"):
                cost.compile(data)


@pytest.mark.parametrize(
    "solve",
    [
        lambda value: sd.minimize((a - sp.Abs(p)) ** 2, data={"p": value}, wrt=a),
        lambda value: sd.minimize((a - sp.Abs(p)) ** 2, fixed={p: value}),
        lambda value: sd.fit(sp.Eq(y, a / p), {"p": [2, value], "y": [1, 1]}, {"a": 1}),
        lambda value: sd.fit(sp.Eq(y, a * x / p), {"x": [1, 2], "y": [1, 2]}, fixed={"p": value}),
        lambda value: sd.mle(sd.sum((a - p) ** 2), {"p": [2, value]}),
        lambda value: sd.root(a - sp.sqrt(p**2), {"a": 0}, data={"p": value}),
        lambda value: sd.path((a - sp.Abs(p)) ** 2, {p: [1, value]})[1],
    ],
    ids=["data", "fixed", "fit", "fit fixed", "mle", "root", "path"],
)
def test_every_entry_point_checks_assumptions(solve):
    assert solve(2.0).params["a"] == pytest.approx(2)
    with pytest.raises(sd.Error, match=r"p is declared positive=True, but its value is -2\.0"):
        solve(-2.0)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array, lambda array: da.from_array(array, (2, 2))])
def test_matrix_is_checked_in_every_container(convert):
    X, (i, j, n) = sp.IndexedBase("X", nonnegative=True), sp.symbols("i j n")
    cost = sd.Cost(sp.Sum(a * sp.Abs(X[i, j]), (j, 0, 1), (i, 0, n - 1)), wrt=a)
    values = np.array([[1.0, 0], [0, 2], [0, 0], [3, 4]])
    assert cost.compile({"X": convert(values)}).value([1]) == 10
    with pytest.raises(sd.Error, match=r"X is declared nonnegative=True, but its value is -4\.0 in row 3"):
        cost.compile({"X": convert(np.where(values == 4, -4, values))}).value([1])


def test_implicit_zeros_of_a_sparse_matrix_are_checked():
    with pytest.raises(sd.Error, match="stores no entry"):
        sd.Cost(sd.sum(a * p), wrt=a).compile({"p": sparse.eye_array(2)})


def test_violation_in_a_later_block_names_its_row():
    values = np.ones(600_000)
    values[555_555] = 0
    with pytest.raises(sd.Error, match="row 555555 "):
        sd.Cost(sd.sum(a * p), wrt=a).compile({"p": values})


def test_symbols_that_share_a_name_are_all_checked():
    cost = sd.Cost(sd.sum(a * sp.Symbol("p") + p + sp.Symbol("p", integer=True) ** 2), wrt=a)
    for value, fact in (-1, "positive"), (0.5, "integer"):
        with pytest.raises(sd.Error, match=fact):
            cost.compile({"p": [value, 1]})


def test_size_read_from_the_data_is_checked():
    n, i = sp.Symbol("n", even=True), sp.Symbol("i")
    cost = sd.Cost(sp.Sum(a * sp.IndexedBase("v")[i], (i, 0, n - 1)) * (-1) ** n, wrt=a)
    with pytest.raises(sd.Error, match="n is declared even"):
        cost.compile({"v": [1, 2, 3]})


def test_free_integer_parameter_is_rejected():
    k = sp.Symbol("k", integer=True)
    with pytest.raises(sd.Error, match="k is declared integer"):
        sd.minimize((k - 0.5) ** 2 + sp.sin(sp.pi * k))
