"""`fit`: names, options, uncertainty and statuses."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import sympy as sp
from scipy import optimize, stats

import symdescent as sd

DECAY, LINE = "y = a*exp(-b*x) + c", "y = a + b*x"
START = {"a": 1, "b": 1, "c": 0}
TIGHT_TOLERANCES = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def evaluate_decay(x, a, b, c):
    return a * np.exp(-b * x) + c


def compute_decay_jacobian(x, a, b, c):
    return np.column_stack([np.exp(-b * x), -a * x * np.exp(-b * x), np.ones(len(x))])


def make_noisy_data(row_count=30, seed=0):
    x = np.linspace(0, 5, row_count)
    return {
        "x": x,
        "y": evaluate_decay(x, 3, 0.7, 0.5) + 0.05 * np.random.default_rng(seed).normal(size=row_count),
    }


def fit_with_scipy(data, **options):
    return optimize.curve_fit(
        evaluate_decay,
        data["x"],
        data["y"],
        [3, 1, 0.7],
        jac=compute_decay_jacobian,
        **TIGHT_TOLERANCES,
        **options,
    )


@pytest.mark.parametrize("scale_errors", [False, True])
def test_known_errors_match_curve_fit(scale_errors):
    data = make_noisy_data() | {"dy": np.linspace(0.02, 0.2, 30)}
    values, cov = fit_with_scipy(data, sigma=data["dy"], absolute_sigma=not scale_errors)
    for sigma in ("dy", data["dy"], list(data["dy"])):
        result = sd.fit(DECAY, data, START, sigma=sigma, scale_errors=scale_errors)
        np.testing.assert_allclose(result.x, values, rtol=1e-7)
        np.testing.assert_allclose(result.cov, cov, rtol=1e-6)


def test_statistics_match_statsmodels():
    data = make_noisy_data() | {"dy": np.linspace(0.02, 0.2, 30)}
    design, new_x = sm.add_constant(data["x"]), np.array([0.5, 9.0])
    for result, expected in [
        (sd.fit(LINE, data), sm.OLS(data["y"], design).fit()),
        (
            sd.fit(LINE, data, sigma="dy", scale_errors=True),
            sm.WLS(data["y"], design, data["dy"] ** -2).fit(),
        ),
    ]:
        assert (result.rss, result.r2, result.aic) == pytest.approx(
            (expected.ssr, expected.rsquared, expected.aic)
        )
        assert result.corr[0, 1] == pytest.approx(expected.cov_params()[0, 1] / expected.bse.prod())
        np.testing.assert_allclose(result.residuals, expected.resid)
        for profile in (False, True):
            np.testing.assert_allclose(list(result.confint(0.9, profile).values()), expected.conf_int(0.1))
        band = result.predict({"x": new_x}, band=0.9)
        np.testing.assert_allclose(
            np.transpose(band[1:]), expected.get_prediction(sm.add_constant(new_x)).conf_int(alpha=0.1)
        )


def test_profile_interval_endpoints_match_the_f_test():
    data = make_noisy_data(8)
    result = sd.fit(DECAY, data)
    for rate in result.confint(profile=True)["b"]:
        rss = np.linalg.lstsq(np.column_stack([np.exp(-rate * data["x"]), np.ones(8)]), data["y"])[1][0]
        assert rss == pytest.approx(result.rss * (1 + stats.f.ppf(0.95, 1, 5) / 5))


def test_active_bound_is_reported_and_equivalent_to_fixing():
    bounded = sd.fit(DECAY, make_noisy_data(), bounds={"c": (0.7, None)})
    values = fit_with_scipy(make_noisy_data(), bounds=([-np.inf, -np.inf, 0.7], np.inf))[0]
    fixed = sd.fit(DECAY, make_noisy_data(), fixed={"c": 0.7})
    assert bounded.success and bounded.on_bound == ["c"] and np.isnan(bounded.stderr["c"])
    np.testing.assert_allclose(bounded.x, values, rtol=1e-7)
    assert bounded.params == pytest.approx(fixed.params) and bounded.stderr["b"] == pytest.approx(
        fixed.stderr["b"]
    )
    assert "on its bound" in str(bounded) and "fixed" in str(fixed)


def test_redundant_parameters_are_reported_and_do_not_affect_the_rest():
    minimal, redundant = sd.fit(DECAY, make_noisy_data()), sd.fit("y = a*k*exp(-b*x) + c", make_noisy_data())
    assert (
        redundant.success
        and redundant.unidentified == ["a", "k"]
        and "Not identifiable from the data: a, k." in str(redundant)
    )
    assert np.isnan([redundant.stderr["a"], redundant.stderr["k"], *redundant.confint()["k"]]).all()
    assert redundant.stderr["b"] == pytest.approx(minimal.stderr["b"]) and redundant.dof == minimal.dof


@pytest.mark.parametrize("start", [START, None])
@pytest.mark.parametrize("shape", [lambda x: 1 + 2 * x, lambda x: 1.0 * (x == 0)], ids=["line", "spike"])
def test_infimum_at_infinity_is_not_a_success(shape, start):
    x = np.linspace(0, 5, 20)
    result = sd.fit(DECAY, {"x": x, "y": shape(x)}, start)
    assert not result.success and np.isnan(result.cov).all() and "NO MINIMUM" in str(result)


def test_fit_escapes_a_saddle_point():
    x = np.linspace(-3, 3, 31)
    result = sd.fit("y = exp(-(x - m)^2)", {"x": x, "y": np.exp(-((abs(x) - 2) ** 2))}, {"m": 0})
    assert result.success and abs(result.params["m"]) == pytest.approx(2, abs=0.05)


def test_huber_matches_statsmodels_in_any_units():
    data = make_noisy_data()
    data["y"] = 1 + 2 * data["x"] + np.random.default_rng(1).standard_t(1.5, 30)
    design = sm.add_constant(data["x"])
    expected = sm.RLM(data["y"], design).fit(conv="coefs", tol=1e-13, maxiter=500)
    u = expected.resid / expected.scale
    inverse_hessian = np.linalg.inv(design.T * (abs(u) <= 1.345) @ design)
    cov = (
        inverse_hessian
        @ (design.T * u.clip(-1.345, 1.345) ** 2 @ design)
        @ inverse_hessian
        * expected.scale**2
        * 30
        / 28
    )
    for unit in (1, 1e-9, 1e9):
        result = sd.fit(LINE, {"x": data["x"], "y": unit * data["y"]}, loss="huber")
        np.testing.assert_allclose(
            [*result.x, result.scale], unit * np.array([*expected.params, expected.scale]), 1e-7
        )
        np.testing.assert_allclose(result.cov, unit**2 * cov, rtol=1e-6)


def test_custom_loss_with_fixed_scale_matches_scipy():
    data = make_noisy_data()
    data["y"][[3, 20]] += 5
    result = sd.fit(LINE, data, loss="log(1 + r^2)", scale=0.5)
    expected = optimize.least_squares(
        lambda p: data["y"] - p[0] - p[1] * data["x"], [2, 0], loss="cauchy", f_scale=0.5, **TIGHT_TOLERANCES
    )
    np.testing.assert_allclose(result.x, expected.x, rtol=1e-6)


def test_many_rows_match_curve_fit():
    data = make_noisy_data(200_000)
    values, cov = fit_with_scipy(data)
    for start in (START, None):
        result = sd.fit(DECAY, data, start)
        np.testing.assert_allclose(result.x, values, rtol=1e-9)
        np.testing.assert_allclose(result.cov, cov, rtol=1e-7)


def test_large_ill_conditioned_fit_is_accurate():
    rng = np.random.default_rng(0)
    x = 1e7 + rng.normal(size=100_001)
    y = 3 * (x - 1e7) + rng.normal(size=len(x))
    result, expected = sd.fit(LINE, {"x": x, "y": y}), stats.linregress(x - 1e7, y)
    assert (result.params["b"], result.stderr["b"]) == pytest.approx(
        (expected.slope, expected.stderr), rel=1e-11
    )


def test_dask_data_give_the_same_fit():
    arrays = pytest.importorskip("dask.array")
    data = make_noisy_data(20_000)
    result = sd.fit(DECAY, {name: arrays.from_array(column, 7000) for name, column in data.items()})
    expected = sd.fit(DECAY, data)
    np.testing.assert_allclose([*result.x, result.r2], [*expected.x, expected.r2], rtol=1e-9)
    np.testing.assert_allclose(result.cov, expected.cov, rtol=1e-7)


def test_result_pickles_and_is_unaffected_by_later_data_changes():
    data = make_noisy_data()
    result, r2 = sd.fit(DECAY, data, START), sd.fit(DECAY, data, START).r2
    data["y"] *= 2
    restored = pickle.loads(pickle.dumps(result))
    assert restored.r2 == result.r2 == r2 and str(restored) == str(result) and restored.columns == ("x", "y")
    np.testing.assert_allclose(restored.predict({"x": [1, 2]}), evaluate_decay(np.array([1, 2]), *result.x))


def test_sympy_assumptions_become_bounds():
    (x, y, a), b = sp.symbols("x y a"), sp.Symbol("b", nonnegative=True)
    for _ in range(2):
        result = sd.fit(sp.Eq(y, a + b * x), make_noisy_data(), {"a": 1, "b": 1})
        assert result.on_bound == ["b"] and result.params["a"] == pytest.approx(make_noisy_data()["y"].mean())


def test_name_differing_from_a_column_in_case_must_be_unambiguous():
    data = {"v": [1.0, 2.0, 3.1], "s": [1, 2, 3], "k": [0, 0, 0]}
    assert sd.fit("v = V*s", data).columns == ("s", "v")
    assert list(sd.fit("v = K*s", data, {"K": 1}).params) == ["K"]
    with pytest.raises(sd.Error, match="differs from 'k' only in letter case"):
        sd.fit("v = K*s", data)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("a*x + b", {}, "no left side"),
        ("z = a*x", {}, "'z' has no value"),
        ("y = a*t + b", {}, "reads no column"),
        ("y = 2*x", {}, "nothing to estimate"),
        ("y = a*e^(b*x)", {}, "Write exp"),
        (LINE, {"sigma": 0}, "must be positive"),
        (LINE, {"sigma": [1, 2]}, "one for each of the 30 rows"),
        (LINE, {"loss": "hubert"}, "loss must be one of"),
        (LINE, {"scale": 1.0}, "requires a robust loss"),
        (LINE, {"scale": -1.0, "loss": "huber"}, "scale must be a positive number, not -1.0"),
        (LINE, {"start": {"q": 1}}, "q is given a start"),
        (LINE, {"data": {"x": [1], "y": [2]}}, r"Cannot estimate 2 parameters \(a, b\) from 1 row\."),
        (LINE, {"data": {"x": [1, 2, 3], "y": [2, np.nan, 1]}}, "missing value"),
        (DECAY, {"start": START | {"b": -1e3}}, "not finite at the start"),
    ],
)
def test_invalid_input_is_rejected(model, options, message):
    with pytest.raises(sd.Error, match=message):
        sd.fit(model, **({"data": make_noisy_data()} | options))


@pytest.mark.parametrize("start", [START, None])
@pytest.mark.parametrize(("row", "value"), [(0, 1e6), (29, 1e3), (11, -1e12)])
def test_robust_fit_tolerates_an_extreme_outlier(start, row, value):
    data = make_noisy_data()
    data["y"][row] = value
    result = sd.fit(DECAY, data, start, loss="huber")
    assert result.success and result.x == pytest.approx([3, 0.7, 0.5], abs=0.5) and result.scale < 0.1


def test_underflow_and_domain_errors_are_reported():
    with pytest.raises(sd.Error, match="squares underflow"):
        sd.fit(DECAY, {"x": make_noisy_data()["x"], "y": 1e-170 * make_noisy_data()["y"]})
    with pytest.raises(sd.Error, match=r"Residual 2 \(counting from 0\), or its derivative, is not finite"):
        sd.fit("log(y) = a*x", {"x": [1, 2, 3], "y": [1, 2, -1]})


def test_restarted_fit_keeps_its_fixed_values():
    x = np.linspace(0, 10, 101)
    data = {"x": x, "y": 3 * np.exp(-4 * (x - 7) ** 2) + 0.5}
    # The Jacobian underflows to 0 at this start, so only the search can find the peak.
    result = sd.fit("y = a*exp(-k*(x - m)^2) + c", data, {"a": 1, "k": 4, "m": 500}, fixed={"c": 0.5})
    assert "other starts were searched" in result.message
    assert result.params == pytest.approx({"a": 3, "k": 4, "m": 7, "c": 0.5})
    np.testing.assert_allclose(result.predict(data), data["y"])


@pytest.mark.parametrize("row_count", [1, 2, 4, 5])
def test_predict_accepts_fewer_rows_than_a_constant_vector_has_entries(row_count):
    rng = np.random.default_rng(0)
    features, center, target = rng.normal(size=(20, 4)), rng.normal(size=4), rng.normal(size=20)
    result = sd.fit("y = (X - m) @ w", {"X": features, "m": center, "y": target})
    expected = sm.OLS(target, features - center).fit().get_prediction(features[:row_count] - center)
    new_data = {"X": features[:row_count], "m": center}
    np.testing.assert_allclose(result.predict(new_data), expected.predicted_mean)
    np.testing.assert_allclose(np.transpose(result.predict(new_data, band=0.95)[1:]), expected.conf_int())
