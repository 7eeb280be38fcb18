"""Stored files of every result type load with the numbers that they were written with."""

import copy
import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from api.storage import cases

import symdescent as sd

DATA = Path(__file__).parent / "data"
SUFFIXES = {"version-0.1.0": ".pickle", "format-1": ".symdescent"}


@pytest.fixture(autouse=True, scope="module")
def register_functions():
    cases.register_functions()


def read_expected(directory):
    return json.loads((DATA / directory / "expected.json").read_text(encoding="utf-8"))


def assert_numbers(result, expected):
    actual = cases.summarize(result)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-7, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("name", cases.CASES)
@pytest.mark.parametrize("directory", SUFFIXES)
def test_stored_file_loads_and_saves_again(directory, name, tmp_path):
    result = sd.load_result(
        DATA / directory / f"{name}{SUFFIXES[directory]}", allow_pickle=directory != "format-1"
    )
    converted = sd.load_result(sd.save_result(result, tmp_path / "result"))
    assert_numbers(converted, read_expected(directory)[name])
    assert str(converted) == str(result)


@pytest.mark.parametrize("name", read_expected("release-de853bc"))
def test_release_sample_is_migrated(name):
    result = sd.load_result(DATA / "release-de853bc" / f"{name}.pickle", allow_pickle=True)
    assert isinstance(result, sd.Cost) == (name == "cost")
    for field, expected in read_expected("release-de853bc")[name].items():
        actual = np.asarray(getattr(result, field)).tolist()
        assert actual == expected if field == "status" else np.allclose(actual, expected, 1e-12, 0)
    if isinstance(result, sd.Result):
        assert result.problem.kernel.value(result.x) == pytest.approx(result.fun)


@pytest.mark.parametrize("name", cases.CASES)
def test_fresh_result_survives_saving_pickling_and_copying(name, tmp_path):
    result = cases.CASES[name]()
    expected = cases.summarize(result)
    saved = sd.load_result(sd.save_result(result, tmp_path / "result"))
    for restored in saved, pickle.loads(pickle.dumps(result)), copy.deepcopy(result):
        assert type(restored) is type(result)
        assert (repr(restored), str(restored)) == (repr(result), str(result))
        assert_numbers(restored, expected)
    if isinstance(result, sd.Result):
        assert (saved.cost.expr, repr(saved.method)) == (result.cost.expr, repr(result.method))
        assert (saved.options, saved.is_global) == (result.options, result.is_global)


@pytest.mark.parametrize("name", cases.CASES)
def test_pickle_names_no_internal_module(name):
    pickled = pickle.dumps(sd.load_result(DATA / "format-1" / f"{name}.symdescent"))
    strings = {argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)}
    assert "_restore_document" in strings
    assert [string for string in strings if string.startswith("symdescent.")] == []


def test_stored_pickle_of_the_current_format_loads():
    pickled = (DATA / "format-1" / "robust_fit.pickle").read_bytes()
    expected = read_expected("format-1")["robust_fit"]
    assert_numbers(pickle.loads(pickled), expected)
    assert_numbers(sd.load_result(DATA / "format-1" / "robust_fit.pickle", allow_pickle=True), expected)
