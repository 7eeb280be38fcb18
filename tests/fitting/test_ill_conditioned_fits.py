"""Ill-conditioned, discontinuous and rank-deficient models, and their predictions."""

import io

import numpy as np
import pytest

import symdescent as sd

rng = np.random.default_rng(5)
x, years = np.linspace(0, 5, 30), np.arange(1990.0, 2020)
y = 3 * np.exp(-0.7 * x) + 0.5 + rng.normal(0, 0.05, 30)
DATA, COUNTS = {"x": x, "y": y}, rng.poisson(np.exp(1 + 0.3 * x))
CUBIC, DECAY = "a + b*x + c*x^2 + d*x^3", "y = a*exp(-b*x) + c"


@pytest.mark.parametrize(
    "estimate",
    [
        lambda t: sd.fit(f"y = {CUBIC}", {"x": t, "y": y + (x == x[7])}, loss="huber"),
        lambda t: sd.mle(f"sum(exp({CUBIC}) - k*({CUBIC}))", {"x": t, "k": COUNTS}),
    ],
    ids=["robust", "mle"],
)
def test_leading_coefficient_and_its_error_are_shift_invariant(estimate):
    raw, centred = estimate(years), estimate(years - 2005)
    assert raw.success and raw.dof == 26
    assert raw.params["d"] == pytest.approx(centred.params["d"], rel=1e-6)
    assert raw.stderr["d"] == pytest.approx(centred.stderr["d"], rel=1e-6)


def test_product_of_parameters_in_a_likelihood_is_unidentified():
    assert sd.mle("sum(exp(a + b*c*x) - k*(a + b*c*x))", {"x": x, "k": COUNTS}).unidentified == ["b", "c"]


def test_exponent_tending_to_zero_is_unbounded():
    assert sd.fit("y = a*x^p", DATA).status == "unbounded"


def test_threshold_of_a_step_converges_but_is_unidentified():
    result = sd.fit("y = where(x < k, a, b)", DATA)
    best = min(y[:k].var() * k + y[k:].var() * (30 - k) for k in range(1, 30))
    assert result.success and result.unidentified == ["k"] and result.rss == pytest.approx(best)


def test_constant_data_are_fitted_exactly():
    result = sd.fit(DECAY, {"x": x, "y": np.full(30, 2.0)})
    assert result.success and "b" in result.unidentified and result.rss < 1e-25


def test_predict_uses_the_mean_of_the_fitted_rows():
    new_data = {"x": [1, 2]}
    centred, uncentred = sd.fit("y = a*(x - mean(x)) + b", DATA), sd.fit("y = a*x + b", DATA)
    np.testing.assert_allclose(centred.predict(new_data, band=0.9), uncentred.predict(new_data, band=0.9))


def test_band_is_nan_where_the_prediction_is_not_estimable():
    upper = sd.fit("y = a*x + b", {"x": [1, 1, 1], "y": [1, 3, 2]}).predict({"x": [1, 2]}, band=0.9).upper
    assert upper[0] == pytest.approx(2 + 2.919986 / 3**0.5) and np.isnan(upper[1])


def test_prediction_preserves_grid_shape():
    result, grid = sd.fit("y = a*x + b", DATA), x.reshape(5, 6)
    np.testing.assert_allclose(result.predict({"x": grid}), np.polyval(result.x, grid))


def test_messages_name_the_cause():
    with pytest.raises(sd.Error, match=r"Every parameter \(a, b\) is fixed"):
        sd.fit("y = a*x + b", DATA, fixed={"a": 1, "b": 2})
    with pytest.raises(sd.Error, match="Residual 29 "):
        sd.fit("y = a + b*log(5 - x)", DATA)


def test_verbose_output_keeps_the_model_text_on_an_ascii_console(monkeypatch):
    monkeypatch.setattr("sys.stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    print(sd.fit(f"y = {CUBIC}", DATA, verbose=True), sd.minimize("(theta - 1)^2", verbose=True))
    printed = console.buffer.getvalue().decode()
    assert printed.count(f"Fit of y = {CUBIC}") == printed.count("Iterates") == 2


def test_tukeys_loss_ignores_a_cluster_of_outliers_at_one_end():
    result = sd.fit(
        "y = a*x + b", {"x": x, "y": 2 * x + 1 + 50 * (x > 4) + 0.01 * np.sin(9 * x)}, loss="tukey"
    )
    assert result.success and result.x == pytest.approx([2, 1], abs=0.01)


def test_robust_scale_converges_on_few_rows():
    samples = np.random.default_rng(1).normal(size=(30, 5))
    assert all(sd.fit("y = a*x + b", {"x": x[:5], "y": sample}, loss="tukey").success for sample in samples)
