"""Log-sum-exp and softmax over a symbolic size, where one score dominates, compared with mpmath."""

import re

import mpmath as mp
import numpy as np
import precise
import pytest
import sympy as sp

import symdescent as sd

DATA = {"u": [0, 1, 0], "v": [0.5, 1, 0], "T": 3}
SCORES = [[1, 52, -3], [700, 800, 790], [-60, 0, -70], [60, 2, 2], [5, 5, 5], [-45, 7, 7], [0.5, -1, 2]]
P, P1 = "(exp(w)/sum(exp(w)))", "exp(w[1])/sum(exp(w))"


def log_sum_exp(scores):
    return mp.log(mp.fsum(map(mp.exp, scores)))


def softmax(scores):
    return np.array([mp.exp(score - log_sum_exp(scores)) for score in scores])


def cross_entropy(w):
    return log_sum_exp(w) - w[1]


VECTOR_CASES = {
    "log(sum(exp(w)))": log_sum_exp,
    "log(sum(exp(w))) - w[1]": cross_entropy,
    "log(sum(exp(w - w[1])))": cross_entropy,
    f"-log(sum(u*{P}))": cross_entropy,
    "log(sum(exp(w/T))) - u @ w/T": lambda w: cross_entropy(w / 3),
    "2*w[1] - 2*T*log(sum(exp(w/T)))": lambda w: -6 * cross_entropy(w / 3),
    "log(sum(exp(2*w + v))) - 2*w[1] - v[1]": lambda w: cross_entropy(2 * w + DATA["v"]),
    "log(sum(v*exp(w))) - w[1]": lambda w: mp.log(mp.exp(w[0]) / 2 + mp.exp(w[1])) - w[1],
    "log(1 + sum(exp(w))) - sum(u*w)": lambda w: cross_entropy([*w, 0]),
    "log(Sum(exp(w[j]), (j, 1, d - 1))) - w[0]": lambda w: log_sum_exp(w[1:]) - w[0],
    f"({P1})^2": lambda w: softmax(w)[1] ** 2,
    f"1 - {P1}": lambda w: 1 - softmax(w)[1],
    f"sum(({P} - u)^2)": lambda w: sum((softmax(w) - DATA["u"]) ** 2),
    f"1 - sum(u*{P})": lambda w: 1 - softmax(w)[1],
    f"-sum({P}*log({P}))": lambda w: -mp.fdot(softmax(w), map(mp.log, softmax(w))),
}


def check_derivatives(kernel, reference, point):
    value, gradient, hessian = precise.compute_derivatives(
        lambda *w: reference(np.array(w)), point, digits=400
    )
    # At a tie, entries that are 0 by symmetry are sums of ordinary terms.
    roundoff_tolerance = 1e-15 if len(set(point)) < len(point) and abs(value) > 1e-3 else 1e-300
    for actual, expected in [
        *zip(kernel.value_and_gradient(point), (value, gradient), strict=True),
        (kernel.hessian(point), hessian),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=roundoff_tolerance, err_msg=str(point))


def compile_kernel(text, data, **start):
    used_data = {name: data[name] for name in data if re.search(rf"\b{name}\b", text)}
    return sd.Cost(text, wrt=list(start)).compile(used_data, start=start)


@pytest.mark.parametrize("text", VECTOR_CASES)
def test_score_vector_matches_mpmath(text):
    kernel = compile_kernel(text, DATA, w=np.zeros(3))
    for point in SCORES:
        check_derivatives(kernel, VECTOR_CASES[text], point)


X, LABELS = np.array([[1, 0.25], [0.125, 1], [-1, -1.5], [2, 0.5]]), [0, 1, 2, 0]
REGRESSION_DATA = {"X": X, "y": LABELS, "Y": np.eye(3)[LABELS], "s": np.ones(4)}
SUM_I = "Sum(exp((X @ W)[i, l]), (l, 0, K - 1))"
SATURATED = [70, 1, -20, 2, 65, -25]


def compute_regression_loss(w):
    return sum(log_sum_exp(row) - row[label] for row, label in zip(X @ w.reshape(2, 3), LABELS, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "sum(log(sum(exp(X @ W), axis=1))) - sum(Y*(X @ W))",
        "4*mean(log(sum(exp(X @ W), axis=1))) - 4*mean(sum((X @ W)*Y, axis=1))",
        "sum(s*log(sum(exp(X @ W), axis=1))) - sum(s*sum(Y*(X @ W), axis=1))",
        f"-Sum(Y[i, k]*log(exp((X @ W)[i, k])/{SUM_I}), (k, 0, K - 1), (i, 0, n - 1))",
        f"Sum(log({SUM_I}), (i, 0, n - 1)) - Sum((X @ W)[j, y[j]], (j, 0, n - 1))",
    ],
)
def test_softmax_regression(text):
    kernel = compile_kernel(text, REGRESSION_DATA, W=np.zeros((2, 3)))
    for point in (SATURATED, [0.5, 1, 2, -1, 0.25, 0], [0] * 6):
        check_derivatives(kernel, compute_regression_loss, point)


def test_hessian_vector_product():
    kernel = compile_kernel("log(sum(exp(w))) - sum(u*w)", DATA, w=np.zeros(3))
    hessian = precise.compute_derivatives(lambda *w: cross_entropy(w), SCORES[0])[2]
    np.testing.assert_allclose(kernel.hvp(SCORES[0], [1, -2, 3]), hessian @ [1, -2, 3], rtol=1e-9)


def test_log_of_softmax_complement():
    kernel = compile_kernel(f"log(1 - {P1})", DATA, w=np.zeros(3))
    for point in SCORES:
        value, gradient, _ = precise.compute_derivatives(
            lambda *w: mp.log(1 - softmax(w)[1]), point, digits=400
        )
        np.testing.assert_allclose(np.hstack(kernel.value_and_gradient(point)), [value, *gradient], rtol=1e-9)


def test_loss_written_with_trace():
    n, d, k = sp.symbols("n d k", integer=True, positive=True)
    A, W, Y = sp.MatrixSymbol("X", n, d), sp.MatrixSymbol("W", d, k), sp.MatrixSymbol("Y", n, k)
    cost = sd.sum(sp.log(sd.sum((A * W).applyfunc(sp.exp), axis=1))) - sp.Trace(Y.T * A * W)
    check_derivatives(
        sd.Cost(cost, wrt=W).compile({"X": X, "Y": REGRESSION_DATA["Y"]}), compute_regression_loss, SATURATED
    )


def test_unrolled_sum_of_eight_scores():
    kernel = sd.Cost(f"log({' + '.join(f'exp({name})' for name in 'abcdefgh')})").compile()
    check_derivatives(kernel, log_sum_exp, [1, 60, 2, 3, 4, 5, 6, 7])


def test_log_sum_exp_over_matrix():
    kernel = compile_kernel("log(sum(exp(W))) - W[0, 1]", {}, W=np.zeros((2, 2)))
    for point in ([1, 60, 2, 3], [1, 2, 60, 3], [4, 4, 4, 4]):
        check_derivatives(kernel, cross_entropy, point)


def test_non_finite_scores():
    kernel = compile_kernel("log(sum(exp(w + log(v))))", DATA, w=np.zeros(3))
    np.testing.assert_allclose(kernel.gradient([0, 0, 9]), [1 / 3, 2 / 3, 0], rtol=1e-14)
    kernel = compile_kernel("log(sum(exp(log(w)^3))) - log(w[1])^3", {}, w=np.zeros(3))
    assert kernel.value([0, 2, 0]) == 0
    assert np.isnan(kernel.value([-1, 2, 1]))
    assert np.isnan(kernel.value([1, -2, 1]))
