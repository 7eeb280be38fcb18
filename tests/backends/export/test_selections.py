"""The selections of a log-sum-exp, which are fused into their reductions."""

import numpy as np
import pytest
from exported import TARGETS, assert_export_matches_kernel
from scipy.special import logsumexp, softmax

import symdescent as sd

SOFTMAX = sd.Cost("sum(log(sum(exp(X @ W), axis=1))) - sum(Y*(X @ W))", "W")
LOG_SUM_EXP = sd.Cost("log(sum(exp(w + offset)))", "w")


@pytest.mark.parametrize(
    "target", [pytest.param(t, marks=[pytest.mark.slow] * (t == "jax")) for t in TARGETS]
)
def test_tied_scores_match_the_kernel(target):
    data = {"X": np.array([[1.0, 0], [0, 1], [0, 0], [1, 1]]), "Y": np.eye(3)[[0, 2, 1, 0]]}
    assert_export_matches_kernel(target, SOFTMAX, data, {"W": np.array([[2.0, 2, 1], [0, 3, 3]])})


def test_softmax_needs_no_array_of_selected_values():
    source = SOFTMAX.lambdify().source
    assert "np.where" not in source[source.index("def value(") : source.index("def hessian(")]


def test_tiny_softmax_loss_is_accurate():
    value, gradient = SOFTMAX.lambdify().value_and_gradient(X=[[1]], W=[[0, 80, 0]], Y=[[0, 1, 0]])
    np.testing.assert_allclose(value, 2 * np.exp(-80), rtol=1e-14)
    np.testing.assert_allclose(gradient["W"], np.exp(-80) * np.array([[1, -2, 1]]), rtol=1e-14)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 2e-6)])
@pytest.mark.parametrize("length", [2, 255, 256, 70_000])
def test_last_score_is_the_maximum_and_first_is_minus_infinity(length, dtype, tolerance):
    w, offset = np.linspace(-1, 1, length, dtype=dtype), np.zeros(length, dtype)
    offset[0] = -np.inf
    value, gradient = LOG_SUM_EXP.lambdify().value_and_gradient(w=w, offset=offset)
    scores = w.astype(float) + offset
    assert value.dtype == gradient["w"].dtype == dtype
    np.testing.assert_allclose(value, logsumexp(scores), rtol=tolerance)
    np.testing.assert_allclose(gradient["w"][:-1], softmax(scores)[:-1], rtol=tolerance)
    # The entry of the maximum is 1 minus the others, so its error is absolute.
    assert gradient["w"][-1] == pytest.approx(softmax(scores)[-1], abs=4 * float(np.finfo(dtype).eps))


def test_nan_score_propagates():
    assert np.isnan(LOG_SUM_EXP.lambdify().value(w=[1, 2], offset=[np.nan, 0]))
