"""`by=`: each group's result equals its individual fit."""

import pickle

import numpy as np
import pytest

import symdescent as sd

DECAY, START = "y = a*exp(-b*x) + c", {"a": 1, "b": 1, "c": 0}


def make_grouped_data(group_count, seed=0):
    rng = np.random.default_rng(seed)
    label = rng.permutation(np.repeat(np.arange(group_count), rng.integers(12, 40, group_count)))
    x = rng.uniform(0, 5, len(label))
    curve = rng.uniform(2, 4, group_count)[label] * np.exp(-rng.uniform(0.5, 1.5, group_count)[label] * x)
    return {"g": label, "x": x, "y": curve + 0.02 * rng.normal(size=len(x)), "dy": rng.uniform(1, 2, len(x))}


@pytest.mark.parametrize(
    "options",
    [{"start": START}, {}, {"start": START, "sigma": "dy"}, {"start": START, "bounds": {"c": (0, 1)}}],
)
def test_groups_match_individual_fits(options):
    data = make_grouped_data(60)
    result = sd.fit(DECAY, data, by="g", **options)
    assert result.success is True and result.groups.tolist() == list(dict.fromkeys(data["g"]))
    for index, label in enumerate(result.groups):
        group_data = {name: column[data["g"] == label] for name, column in data.items()}
        expected = sd.fit(DECAY, group_data, **(options | {"start": START}))
        for name in "abc":
            assert result.params[name][index] == pytest.approx(expected.params[name], rel=1e-8, abs=1e-11)
            assert result.stderr[name][index] == pytest.approx(expected.stderr[name], rel=1e-7, nan_ok=True)
    assert result[label].r2 == pytest.approx(expected.r2)


def test_failed_groups_do_not_affect_the_rest():
    x = np.linspace(0, 5, 10)
    parts = {"good": (x, np.exp(-x) + 0.01 * np.sin(9 * x)), "line": (x, 2 * x), "short": (x[:2], x[:2])}
    data = {
        "kind": [name for name, (times, _) in parts.items() for _ in times],
        "x": np.concatenate([times for times, _ in parts.values()]),
        "y": np.concatenate([y for _, y in parts.values()]),
    }
    result = pickle.loads(pickle.dumps(sd.fit(DECAY, data, START, by="kind")))
    frame = result.to_frame()
    assert result.success is False and (frame["status"] == "converged").tolist() == [True, False, False]
    assert frame.loc["good", "b"] == pytest.approx(1, abs=0.05)
    assert frame.loc["line":, "a":"c_stderr"].isna().all(axis=None)
    assert "2 of 3 groups failed" in str(result) and not result["line"].success
    with pytest.raises(sd.Error, match="No group has kind = 'other'"):
        result["other"]


def test_result_is_independent_of_thread_count(monkeypatch):
    data = make_grouped_data(3000)
    threaded = sd.fit(DECAY, data, START, by="g")
    monkeypatch.setenv("SYMDESCENT_THREADS", "1")
    np.testing.assert_array_equal(sd.fit(DECAY, data, START, by="g").x, threaded.x)


def test_michaelis_menten_needs_no_start(shared_data):
    """The figures for the treated group are those of Bates and Watts (1988)."""
    result = sd.fit("rate = V*conc/(K + conc)", shared_data / "puromycin.csv", by="treated")
    assert result.success and result[1].params == pytest.approx({"K": 0.0641, "V": 212.7}, rel=1e-3)


def test_start_search_handles_groups_in_different_units():
    rng = np.random.default_rng(0)
    label, x = np.repeat(np.arange(100), 60), np.tile(np.linspace(0, 10, 60), 100)
    centre, width, unit = rng.uniform(1, 9, 100), rng.uniform(0.3, 1, 100), 10 ** rng.uniform(-3, 3, 100)
    y = np.exp(-(((x - centre[label]) / width[label]) ** 2)) + 0.005 * rng.normal(size=len(x))
    result = sd.fit("y = a*exp(-(x - m)^2/s^2)", {"x": x * unit[label], "y": y}, by=label)
    np.testing.assert_allclose(
        [result.params["m"], result.params["s"]], [centre * unit, width * unit], rtol=0.03
    )
