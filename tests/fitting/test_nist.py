"""NIST's certified values. A few models run by default, and all of them under `-m slow`."""

import json

import numpy as np
import pytest

import symdescent as sd


def build_cases(quick, slow):
    return [*quick.split(), *(pytest.param(name, marks=pytest.mark.slow) for name in slow.split())]


NONLINEAR = build_cases(
    "BoxBOD Bennett5 MGH10 MGH17 ENSO Thurber Nelson",
    "Chwirut1 Chwirut2 DanWood Eckerle4 Gauss1 Gauss2 Gauss3 Hahn1 Kirby2 Lanczos1 Lanczos2 Lanczos3 MGH09 "
    "Misra1a Misra1b Misra1c Misra1d Rat42 Rat43 Roszman1",
)
LINEAR = build_cases(
    "Filip Wampler5 Wampler1 Longley", "NoInt1 NoInt2 Norris Pontius Wampler2 Wampler3 Wampler4"
)


@pytest.fixture(scope="module")
def nist(shared_data):
    files = [shared_data / f"nist-{kind}.json" for kind in ("linear", "nonlinear")]
    return {case["name"]: case for file in files for case in json.loads(file.read_text())}


def assert_matches_certified_values(result, case):
    names = case["parameters"]
    assert result.status == "converged"
    np.testing.assert_allclose([result.params[name] for name in names], case["certified_values"], rtol=1e-9)
    if case["name"] != "Lanczos1":  # rounding its data to float64 leaves 3 digits
        errors = [result.stderr[name] for name in names]
        np.testing.assert_allclose(
            errors, case["certified_sd"], rtol=1e-8, atol=1e-14 * (not case["certified_rss"])
        )


@pytest.mark.parametrize("start", ["start1", "start2"])
@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_fit_from_certified_start(nist, name, start):
    case = nist[name]
    assert_matches_certified_values(
        sd.fit(case["model"], case["data"], dict(zip(case["parameters"], case[start], strict=True))), case
    )


@pytest.mark.parametrize("factor", ["1e-9", "1e9"])
@pytest.mark.parametrize(
    "name",
    [
        "BoxBOD",
        *(pytest.param(getattr(case, "values", [case])[0], marks=pytest.mark.slow) for case in NONLINEAR[1:]),
    ],
)
def test_nonlinear_fit_is_scale_invariant(nist, name, factor):
    case = nist[name]
    model = " = ".join(f"{factor}*({side})" for side in case["model"].split("="))
    for start in ("start1", "start2"):
        assert_matches_certified_values(
            sd.fit(model, case["data"], dict(zip(case["parameters"], case[start], strict=True))), case
        )
    assert sd.fit(model, case["data"]).rss / float(factor) ** 2 == pytest.approx(
        case["certified_rss"], rel=1e-8, abs=1e-26
    )


@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_fit_without_start(nist, name):
    case = nist[name]
    for seed in range(3):
        result = sd.fit(case["model"], case["data"], seed=seed)
        assert result.success and result.rss == pytest.approx(case["certified_rss"], rel=1e-8, abs=1e-26)


@pytest.mark.parametrize("name", LINEAR)
def test_linear_fit(nist, name):
    assert_matches_certified_values(sd.fit(nist[name]["model"], nist[name]["data"]), nist[name])
