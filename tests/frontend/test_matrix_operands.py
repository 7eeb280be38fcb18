"""An elementwise function of an array can be an operand of a matrix product, as the array itself can."""

import numpy as np
import pytest
import sympy as sp

import symdescent as sd

X = np.array([[1.0, -2], [3, -1], [0, 1]])
Y = np.array([[1.0, 0], [2, -1], [0.5, 3]])
COLUMN = X[:, :1]
VECTOR = np.array([0.5, -1.5])
MATRIX = np.array([[0.5, -1.5], [2, -0.25]])
DATA = {"X": X, "Y": Y, "C": COLUMN, "c": np.array([2.0, 7]), "s": 4.0}
CASES = {
    "sum(abs(X) @ abs(w))": (VECTOR, lambda w: np.sum(abs(X) @ abs(w))),
    "sum((X @ (2*w^2))^2)": (VECTOR, lambda w: np.sum((X @ (2 * w**2)) ** 2)),
    "sum(X @ where(w > 0, w, exp(w)))": (VECTOR, lambda w: np.sum(X @ np.where(w > 0, w, np.exp(w)))),
    "norm(X @ tanh(w/s))": (VECTOR, lambda w: np.linalg.norm(X @ np.tanh(w / 4))),
    "exp(w) @ c": (VECTOR, lambda w: np.exp(w) @ DATA["c"]),
    "abs(c) @ exp(w).T": (VECTOR, lambda w: DATA["c"] @ np.exp(w)),
    "sum(abs(C) @ exp(w))": (VECTOR[:1], lambda w: np.sum(abs(COLUMN) @ np.exp(w))),
    "sum((X @ abs(W) - Y)^2)": (MATRIX, lambda W: np.sum((X @ abs(W) - Y) ** 2)),
    "sum((X @ exp(W).T - Y)^2)": (MATRIX, lambda W: np.sum((X @ np.exp(W).T - Y) ** 2)),
    "sum((X @ (W/s) - Y)^2)": (MATRIX, lambda W: np.sum((X @ (W / 4) - Y) ** 2)),
    "sum(exp(w*X) @ c)": (np.array(0.5), lambda w: np.sum(np.exp(w * X) @ DATA["c"])),
    "sum(X @ (c + w))": (np.array(0.5), lambda w: np.sum(X @ (DATA["c"] + w))),
}


@pytest.mark.parametrize("formula", CASES)
def test_parameter_shape_is_inferred_through_elementwise_functions(formula):
    point, compute_expected = CASES[formula]
    name = "W" if "W" in formula else "w"
    cost = sd.Cost(formula, wrt=name)
    kernel = cost.compile({key: DATA[key] for key in cost.names if key != name})
    assert kernel.shapes[name] == point.shape
    assert kernel.value(point.ravel()) == pytest.approx(compute_expected(point), rel=1e-13)


def test_operand_with_two_parameters_needs_shapes():
    with pytest.raises(sd.Error, match="Give each array parameter its shape"):
        sd.Cost("sum(X @ (u*v))", wrt="u, v").compile({"X": X})
    kernel = sd.Cost("sum(X @ (u*v))", wrt="u, v", shapes={"v": "d"}).compile({"X": X})
    assert kernel.value([3, *VECTOR]) == np.sum(X @ (3 * VECTOR))


def test_conjugate_and_adjoint_of_real_matrices():
    n, d = sp.symbols("n d")
    A, w = sp.MatrixSymbol("X", n, d), sp.MatrixSymbol("w", d, 1)
    cost = sd.Cost(sd.sum(A.conjugate() * w) + sd.sum(w.adjoint()), wrt="w")
    assert cost.compile({"X": X}).value(VECTOR) == np.sum(X @ VECTOR) + VECTOR.sum()
