"""`mle` against statsmodels and closed forms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import symdescent as sd

LOGISTIC = "sum(log(1 + exp(X @ w + b)) - y*(X @ w + b))"
NORMAL = "n*log(s) + sum((y - m)^2)/(2*s^2)"
SAMPLE = np.random.default_rng(0).normal(50, 3, 40)


def assert_matches_statsmodels(result, expected):
    assert result.success
    np.testing.assert_allclose(result.x, expected.params, rtol=1e-7)
    np.testing.assert_allclose(np.hstack(list(result.stderr.values())), expected.bse, rtol=1e-7)
    np.testing.assert_allclose(
        np.hstack([interval[0] for interval in result.confint().values()]), expected.conf_int()[0], 1e-6
    )


def test_poisson_regression(shared_data):
    table = pd.read_csv(shared_data / "randhie.csv")
    features = table.drop(columns="mdvis")
    result = sd.mle("sum(exp(b + X @ w) - y*(b + X @ w))", table, columns={"X": list(features), "y": "mdvis"})
    assert_matches_statsmodels(
        result, sm.Poisson(table["mdvis"], sm.add_constant(features)).fit(disp=0, tol=1e-12)
    )


def test_logistic_regression_and_separation(shared_data):
    table = pd.read_csv(shared_data / "breast_cancer.csv")
    features = table.drop(columns="malignant")
    result = sd.mle(LOGISTIC, {"X": features.iloc[:, :3], "y": table["malignant"]})
    expected = sm.Logit(table["malignant"], sm.add_constant(features.iloc[:, :3])).fit(disp=0, tol=1e-12)
    assert_matches_statsmodels(result, expected)
    assert result.aic == pytest.approx(expected.aic)
    separated = sd.mle(LOGISTIC, {"X": features, "y": table["malignant"]})
    assert separated.status == "unbounded" and "no minimum" in separated.message
    assert np.isnan(separated.cov).all()


def test_normal_sample_and_its_profile():
    result = sd.mle(NORMAL, {"y": SAMPLE})
    mean, deviation = SAMPLE.mean(), SAMPLE.std()
    assert result.params == pytest.approx({"m": mean, "s": deviation})
    assert result.stderr == pytest.approx({"m": deviation / 40**0.5, "s": deviation / 80**0.5})
    half_width = deviation * np.sqrt(np.expm1(stats.chi2.ppf(0.95, 1) / 40))
    assert result.confint(profile=True)["m"] == pytest.approx((mean - half_width, mean + half_width))


def test_grouped_estimates_match_closed_form():
    result = sd.mle(NORMAL, {"y": SAMPLE, "half": np.arange(40) % 2}, by="half")
    np.testing.assert_allclose(result.params["s"], [SAMPLE[::2].std(), SAMPLE[1::2].std()])


@pytest.mark.parametrize(
    "cost",
    [
        "mean(m - y*log(m))",
        "sum(m - y*log(m))/n",
        "sum((m - y*log(m))/40)",
        "log(s) + mean((y - m)^2)/(2*s^2)",
        "-(sum(y*log(m)) - n*m)/n",
    ],
)
def test_mean_over_rows_is_rejected(cost):
    with pytest.raises(sd.Error, match="is a mean over the rows"):
        sd.mle(cost, {"y": SAMPLE})


def test_mean_times_n_is_accepted():
    result = sd.mle("n*mean((y - m)^2)/2", {"y": SAMPLE})
    assert result.stderr["m"] == pytest.approx(40**-0.5)
