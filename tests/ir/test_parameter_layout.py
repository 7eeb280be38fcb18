import pickle

import numpy as np
import pytest
import sympy as sp
from hypothesis import given
from hypothesis import strategies as st

import symdescent as sd
from symdescent.ir.parameter_layout import ParameterLayout

SHAPES = st.dictionaries(
    st.sampled_from("abcde"), st.lists(st.integers(1, 3), max_size=3).map(tuple), min_size=1
)


def make_values(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape) for name, shape in shapes.items()}


@given(SHAPES)
def test_pack_concatenates_and_unpack_inverts_it(shapes):
    layout, values = ParameterLayout(shapes), make_values(shapes)
    x = layout.pack(values)
    np.testing.assert_array_equal(x, np.concatenate([value.ravel() for value in values.values()]))
    for name, value in layout.unpack(x).items():
        np.testing.assert_array_equal(value, values[name])
        assert isinstance(value, np.ndarray if shapes[name] else float)
        assert not np.shares_memory(value, x)


@given(SHAPES)
def test_flat_indices_and_entries_correspond(shapes):
    layout, values = ParameterLayout(shapes), make_values(shapes)
    x, entries = layout.pack(values), layout.list_entries()
    assert len(entries) == layout.size
    for flat_index, (name, subscripts) in enumerate(entries):
        assert x[flat_index] == values[name][subscripts]
        assert layout.locate_entry(flat_index) == (name, subscripts)
        assert layout.compute_flat_index(name, subscripts) == flat_index


def test_labels_have_zero_based_subscripts():
    layout = ParameterLayout({"W": (1, 2), "b": (), "v": (1,)})
    assert layout.format_labels() == ["W[0, 0]", "W[0, 1]", "b", "v[0]"]
    assert layout.format_label(3) == "v[0]"


@pytest.mark.parametrize("flat_index", [-1, 3])
def test_index_out_of_range_is_rejected(flat_index):
    with pytest.raises(IndexError):
        ParameterLayout({"w": (3,)}).locate_entry(flat_index)


def test_pack_broadcasts_and_fills_missing_parameters():
    layout = ParameterLayout({"w": (2,), "b": ()})
    assert layout.pack({"w": 1}, default=-np.inf).tolist() == [1, 1, -np.inf]


def test_split_returns_views_of_the_last_axis():
    history = np.arange(10.0).reshape(2, 5)
    views = ParameterLayout({"b": (), "W": (2, 2)}).split(history)
    assert views["b"].tolist() == [0, 5]
    assert views["W"].tolist() == [[[1, 2], [3, 4]], [[6, 7], [8, 9]]]
    assert np.shares_memory(views["W"], history)


def test_sizes_may_be_symbolic():
    d, k, j, c = sp.symbols("d k j c")
    layout = ParameterLayout({"v": (k,), "W": (d, k), "b": ()})
    assert layout.size == k + d * k + 1
    assert layout.compute_flat_index("W", (j, c)) == k + j * k + c


def test_equality_depends_on_the_order_of_parameters():
    layout = ParameterLayout({"a": (), "w": (2,)})
    assert {layout} == {pickle.loads(pickle.dumps(layout))}
    assert layout != ParameterLayout({"w": (2,), "a": ()})


def test_kernel_layout_has_the_bound_sizes():
    kernel = sd.Cost("norm(X@w + b - y)^2", wrt="b, w").compile({"X": np.ones((4, 3)), "y": np.ones(4)})
    assert kernel.layout.slices == {"b": slice(0, 1), "w": slice(1, 4)}
