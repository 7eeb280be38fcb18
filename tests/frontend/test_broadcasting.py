"""Axes of length 1 broadcast as in NumPy, except that a column beside vectors is a vector."""

import dask.array as da
import numpy as np
import pytest
import sympy as sp
from scipy import sparse

import symdescent as sd


def generate_arrays(row_count, column_count):
    n, d, rng = row_count, column_count, np.random.default_rng(0)
    shapes = {"X": (n, d), "c": (n, 1), "s": (n, 1), "r": (1, d), "u": (1, 1), "b": (d,), "v": (n,)}
    shapes |= {"w": (d, 1), "T": (n, 1, d), "U": (1, 2, d)}
    arrays = {name: rng.uniform(1, 2, shape) for name, shape in shapes.items()}
    return arrays | {"g": rng.integers(0, d, (n, 1))}


def evaluate_cost(formula, data, **options):
    return sd.Cost(f"sum(({formula} - a)^2)", wrt="a", **options).compile(data).value([0.25])


@pytest.mark.parametrize(
    "formula",
    [
        "X - c",
        "X*c/s",
        "X - c - b",
        "X - exp(c*b)",
        "(X - r)/c",
        "X*u - c",
        "X - X @ w",
        "c - s.T",
        "c*r",
        "(2*c) @ s.T",
        "X - b[g]",
        "where(c > 1.5, X, b)",
        "(X - c) @ b",
        "sum(c, axis=1) - v",
        "T - U",
    ],
)
@pytest.mark.parametrize("shape", [(3, 3), (5, 3)])
def test_unit_axes_broadcast_as_in_numpy(formula, shape):
    arrays = generate_arrays(*shape)
    expected = eval(formula, {"exp": np.exp, "where": np.where, "sum": np.sum}, arrays)
    assert evaluate_cost(formula, arrays) == pytest.approx(((expected - 0.25) ** 2).sum())


@pytest.mark.parametrize(
    "formula",
    [
        "c - v",
        "c*s - X @ b",
        "X @ w - v",
        "(c - v) @ X",
        "u*v - c",
        "abs(c) @ v + v",
        "(c - s) @ (c - s) + v",
    ],
)
def test_column_beside_vectors_is_a_vector(formula):
    arrays = generate_arrays(3, 3)
    vectors = {name: array.ravel() if array.shape[1:] == (1,) else array for name, array in arrays.items()}
    assert evaluate_cost(formula, arrays) == pytest.approx(((eval(formula, {}, vectors) - 0.25) ** 2).sum())


def test_column_can_meet_a_matrix_and_a_vector_in_one_cost():
    arrays = generate_arrays(3, 3)
    X, c, v = arrays["X"], arrays["c"], arrays["v"]
    kernel = sd.Cost("sum((X - a*c)^2)/n + sum(c*v) + c[1]", wrt="a").compile(arrays | {"n": 3})
    assert kernel.value([2]) == pytest.approx(((X - 2 * c) ** 2).sum() / 3 + v @ c[:, 0] + c[1, 0])


def test_row_of_means_does_not_change_the_row_count():
    arrays = generate_arrays(5, 3)
    kernel = sd.Cost("sum((X - a*r)^2)/n", wrt="a").compile(arrays)
    assert kernel.value([1]) == pytest.approx(((arrays["X"] - arrays["r"]) ** 2).sum() / 5)


def test_column_broadcasts_beside_a_matrix_symbol():
    arrays = generate_arrays(3, 3)
    X, (a, b, c) = sp.MatrixSymbol("X", 3, 3), sp.symbols("a b c")
    cost = sd.sum(sd.entrywise(lambda x, column, row: (x - column) ** 2 * row * a, X, c, b))
    expected = ((arrays["X"] - arrays["c"]) ** 2 * arrays["b"]).sum()
    assert sd.Cost(cost, wrt=a).compile(arrays).value([1]) == pytest.approx(expected)


@pytest.mark.parametrize("convert", [sparse.csr_array, lambda array: da.from_array(array, chunks=(2, -1))])
def test_sparse_and_dask_columns_broadcast(convert):
    arrays = generate_arrays(3, 3)
    expected = ((arrays["X"] - arrays["c"] - 0.25) ** 2).sum()
    assert evaluate_cost("X - c", {name: convert(arrays[name]) for name in "Xc"}) == pytest.approx(expected)


def test_column_of_wrong_length_is_rejected():
    with pytest.raises(sd.Error, match="shape"):
        evaluate_cost("X - w", generate_arrays(5, 3))


@pytest.mark.parametrize("data", [{"X": [[1, 2, 3]], "y": [1, 2, 3]}, {"X": np.eye(3), "y": [1]}])
@pytest.mark.parametrize("operand", ["X", "(X - m)"])
def test_table_of_one_row_does_not_broadcast(data, operand):
    with pytest.raises(sd.Error, match="shape"):
        sd.Cost(f"sum(({operand} @ w - y)^2)", wrt="w").compile(data | {"m": [1, 0, 1]})


@pytest.mark.parametrize(
    ("options", "expected_shapes"),
    [
        ({"wrt": "W, b", "shapes": {"W": "d,k", "b": "k"}}, [(3, 1), (1,)]),
        ({"wrt": "W, b"}, [(3,), ()]),
        ({"start": {"W": np.zeros((3, 1)), "b": np.zeros(1)}}, [(3,), ()]),
    ],
)
def test_regression_on_one_output_column(options, expected_shapes):
    X = np.random.default_rng(0).normal(size=(50, 3))
    result = sd.minimize("sum((X @ W + b - Y)^2)", data={"X": X, "Y": X @ [[1], [2], [3]] + 4}, **options)
    assert result.x == pytest.approx([1, 2, 3, 4])
    assert [np.shape(value) for value in result.params.values()] == expected_shapes


def test_given_size_overrides_the_length_of_a_column():
    cost = sd.Cost("sum((X @ W - c)^2)", wrt="W", shapes={"W": "d,k"})
    assert cost.compile(generate_arrays(5, 3) | {"k": 2}).parameter_shapes == {"W": (3, 2)}


def test_parameters_started_as_a_column_and_a_row_broadcast():
    X = np.outer([1.0, 2, 3], [1.0, 5, 2])
    result = sd.minimize("sum((X - p*q)^2)", {"p": np.ones((3, 1)), "q": np.ones((1, 3))}, data={"X": X})
    assert result.params["p"] * result.params["q"] == pytest.approx(X)


@pytest.mark.parametrize("operand", ["X", "abs(X)", "(X - m)", "(X*s)"])
@pytest.mark.parametrize("shapes", [None, {"w": "d"}])
def test_single_feature_on_the_left_of_a_product_is_a_matrix(operand, shapes):
    data = {"X": [[1], [2], [4]], "y": [3, 6, 12], "m": 0, "s": np.ones((3, 1))}
    kernel = sd.Cost(f"sum(({operand} @ w - y)^2)", "w", shapes).compile(data)
    assert kernel.parameter_shapes == {"w": (1,)}
    assert kernel.value([2]) == 21


def test_fit_on_centred_features_predicts_one_row():
    X = np.random.default_rng(0).normal(size=(20, 3))
    means = X.mean(axis=0, keepdims=True)
    result = sd.fit("y = (X - m) @ w + b", {"X": X, "m": means, "y": X @ [[1], [2], [3]]})
    assert result.predict({"X": X[:1], "m": means}) == pytest.approx(X[:1] @ [1, 2, 3])
