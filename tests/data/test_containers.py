"""Each in-memory container gives the values that it represents, or an error that names the cause."""

import collections
import datetime
import gc
import itertools

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import xarray as xr
from distributed import Client
from scipy import sparse

import symdescent as sd
from symdescent.data import Data, dask_blocks

pytestmark = pytest.mark.filterwarnings("error")

MATRIX = np.array([[1.0, 2.0], [3.0, 4.5], [5.0, 6.0]])
COLUMNS = {"p": MATRIX[:, 0], "q": MATRIX[:, 1]}
MASKED_ROW = np.ma.array([3, 4], mask=[False, True])
DICTIONARY_WITH_NULL = pa.chunked_array([pa.array([10, None, 20]).dictionary_encode()])
DATES = [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)]
Quantity = pint.get_application_registry().Quantity


def convert_value(value):
    return Data({"v": value}).get_array("v")


@pytest.mark.parametrize(
    "container",
    [
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS),
        pl.DataFrame(COLUMNS).to_struct(),
        pl.Series(MATRIX),
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
        pa.concat_tables(pa.table({"p": pa.array([p]).dictionary_encode(), "q": [q]}) for p, q in MATRIX),
        pa.table({name: pc.run_end_encode(column) for name, column in COLUMNS.items()}),
        xr.DataArray(MATRIX),
        xr.Variable(("row", "column"), MATRIX),
        xr.DataArray(MATRIX).chunk(2),
        [np.ma.array(row) for row in MATRIX],
        collections.deque([pa.array(MATRIX[0]), pl.Series(MATRIX[1]), list(MATRIX[2])]),
        dd.from_pandas(pd.DataFrame(COLUMNS).astype({"p": "Int64"}), 2),
        dask.delayed(MATRIX),
    ],
)
def test_container_converts_to_its_matrix(container):
    assert np.asarray(convert_value(container)).tolist() == MATRIX.tolist()


@pytest.mark.parametrize(
    ("container", "message"),
    [
        (DICTIONARY_WITH_NULL, "missing value .* row 1"),
        (pa.array([1, None]).dictionary_encode(null_encoding="encode"), "missing value .* row 1"),
        (pc.run_end_encode(pa.array([1, 1, None])), "missing value .* row 2"),
        (pa.table({"p": [1, 2, 3], "q": DICTIONARY_WITH_NULL}), "missing value .* row 1 .* column 'q'"),
        ([[1, 2, 3], DICTIONARY_WITH_NULL], "missing value .* row 1 .* column 1"),
        (pd.DataFrame({"p": [1, 2], "q": pd.Categorical([1, None])}), "missing value .* row 1 .* column 'q'"),
        ([np.ma.array([1, 2]), MASKED_ROW], "masked value in row 1 .* column 1"),
        ([[[1, 2]], (MASKED_ROW,)], r"masked value at index \[1, 0, 1\]"),
        (list(MASKED_ROW), "masked value in row 1"),
        (pl.DataFrame({"p": [1.0, 2.0], "q": DATES}), "datetime64 in row 0 .* column 'q'"),
        (pl.LazyFrame({"p": [1], "q": [datetime.timedelta(1)]}), "timedelta64 in row 0 .* column 'q'"),
        (pl.DataFrame({"p": [1, 2], "q": DATES}).to_struct(), "datetime64 in row 0 .* column 'q'"),
        (pl.DataFrame({"p": [1.0], "q": ["2"]}), "text '2' in row 0 .* column 'q'"),
        (pl.DataFrame({"p": [1, 2], "q": [True, None]}), "missing value .* row 1 .* column 'q'"),
        (pa.table({"p": [1], "q": pa.array([1], pa.timestamp("ns"))}), "datetime64 in row 0 .* column 'q'"),
        (xr.DataArray(np.array(DATES, "datetime64[ns]")), "datetime64 in row 0"),
        (Quantity([1.0, 2.0], "m"), "quantity with units.*m_as"),
        (Quantity(5.0, "percent"), "quantity with units"),
        ([1.0, Quantity(5.0, "percent")], "quantity with units in row 1"),
        (pd.Series([Quantity(5.0, "percent")], dtype=object), "quantity with units in row 0"),
        (xr.DataArray(Quantity([1.0, 2.0], "m")), "quantity with units"),
        (xr.Dataset({"p": ("row", [1.0])}), "type Dataset.* cannot be read"),
        (pl.LazyFrame({"p": ["a"]}).cast(pl.Float64), "type LazyFrame.* cannot be read"),
        (iter([1.0]), "type list_iterator.*NumPy array"),
        ({1.0, 2.0}, "type set.*NumPy array"),
    ],
)
def test_invalid_container_is_rejected(container, message):
    with pytest.raises(sd.Error, match=f"'v' .*{message}"):
        convert_value(container)


def test_chunked_arrow_extension_array_is_decoded():
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 5], pa.int8()))
    assert convert_value(pa.chunked_array([flags, flags])).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "labels",
    [
        *(np.array(["a", na], np.dtypes.StringDType(na_object=na)) for na in (np.nan, None, pd.NA)),
        pa.chunked_array([pa.array(["a", None, "b"]).dictionary_encode()]),
        pl.Series(["a", None], dtype=pl.Categorical),
        xr.DataArray([1.0, np.nan]),
        ["a", np.ma.masked],
        da.ma.masked_equal(da.arange(2), 1),
    ],
)
def test_missing_label_is_rejected(labels):
    with pytest.raises(sd.Error, match="(missing|masked) value .*row 1"):
        Data({"g": labels}).get_labels("g")


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "bsr"])
@pytest.mark.parametrize(("entry", "expected"), [(True, 1), (np.int8(100), 200), (np.float32(0.5), 1)])
def test_duplicate_sparse_entries_are_summed(sparse_format, entry, expected):
    entries = np.full((2, 1, 1) if sparse_format == "bsr" else 2, entry)
    structure = [([0, 0], [0, 0])] if sparse_format == "coo" else [[0, 0], [0, 2, 2]]
    matrix = getattr(sparse, f"{sparse_format}_array")((entries, *structure), shape=(2, 2))
    csr = convert_value(matrix)
    assert csr.dtype == np.float64 and csr.nnz == 1
    assert csr.toarray().tolist() == [[expected, 0], [0, 0]]
    assert matrix.nnz == 2 and matrix.dtype == entries.dtype


def test_canonical_csr_is_not_copied():
    matrix = sparse.csr_array(MATRIX)
    assert np.shares_memory(convert_value(matrix).data, matrix.data)


def test_corrupt_csc_is_rejected_before_conversion():
    with pytest.raises(sd.Error, match="corrupt"):
        convert_value(sparse.csc_array(([1.0, 2.0], [0, 10**8], [0, 1, 2]), shape=(2, 2)))


def test_sparse_and_dense_columns_form_a_sparse_matrix():
    matrix = Data({"S": sparse.coo_array(MATRIX), "c": [7, 8, 9]}, {"X": ["c", "S"]}).get_array("X")
    assert matrix.toarray().tolist() == np.column_stack([[7, 8, 9], MATRIX]).tolist()


def test_xarray_variables_and_coordinates_are_columns():
    dataset = xr.Dataset({"y": ("x", [3.0, 5, 9, 11])}, {"x": [1, 2, 4, 5]})
    for source in dataset, dataset.y, {"x": dataset.x, "y": dataset.y}:
        assert sd.fit("y = a + b*x", source).x == pytest.approx([1, 2])


def test_transposed_xarray_variables_are_rejected():
    data = Data(xr.Dataset({"A": (("u", "v"), MATRIX[:2]), "B": (("v", "u"), MATRIX[:2].T)}))
    data.get_array("A")
    with pytest.raises(sd.Error, match="'B' has dimensions .* transpose"):
        data.get_array("B")


def test_polars_query_runs_once():
    query = pl.LazyFrame({"x": np.arange(100.0), "y": np.arange(100.0)}).sort(pl.col("x").shuffle())
    data = Data(query)
    assert data.get_array("x").tolist() == data.get_array("y").tolist() != list(range(100))


@pytest.mark.parametrize(
    "source",
    [Quantity([1.0], "m"), xr.DataArray([1.0]), dask.delayed(COLUMNS), pl.LazyFrame(COLUMNS).select("r")],
)
def test_unsupported_source_is_rejected(source):
    with pytest.raises(sd.Error, match="Pass a mapping|Convert it"):
        Data(source)


@pytest.mark.parametrize(
    "source",
    [
        COLUMNS,
        MATRIX,
        [{"lambda": 1}, pl.DataFrame(COLUMNS)],
        Data([pa.table(COLUMNS), {"lambda": 1}]),
        pd.DataFrame(MATRIX, columns=["p", "p"]),
    ],
)
def test_integer_selects_column_by_index(source):
    data = Data(source, {"x": 0, "y": np.int64(-1), "X": range(2)})
    assert (data.get_array("x").tolist(), data.get_array("y").tolist()) == tuple(MATRIX.T.tolist())
    assert data.get_array("X").tolist() == MATRIX.tolist()


def test_column_name_takes_precedence_over_index():
    assert Data(pd.DataFrame(MATRIX, columns=[1, 0]), {"x": 0}).get_array("x").tolist() == [2, 4.5, 6]


@pytest.mark.parametrize(
    ("source", "message"),
    [(COLUMNS, "index 2, but the table has 2 columns"), ([pa.table(COLUMNS)] * 2, "exactly one table")],
)
def test_invalid_column_index_is_rejected(source, message):
    with pytest.raises(sd.Error, match=message):
        Data(source, {"x": 2})


def make_dask_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"k": rng.integers(0, 50, 400), "x": rng.normal(size=400), "g": np.arange(400) % 2})
    return dd.from_pandas(frame.assign(y=(2 + frame.g) * frame.x, k2=frame.k), npartitions=6)


REORDERINGS = {
    "set_index": lambda frame: frame.set_index("k"),
    "sort_values": lambda frame: frame.sort_values("k"),
    "shuffle": lambda frame: frame.shuffle("k"),
    "merge": lambda frame: frame.merge(dd.from_dict({"k": range(50), "z": range(50)}, 6), on="k"),
    "sample": lambda frame: frame.sample(frac=0.5),
    "shuffle and sample": lambda frame: frame.shuffle("k").sample(frac=0.5).assign(z=1),
    "optimized shuffle": lambda frame: frame.shuffle("k").assign(z=1).optimize(),
    "empty partitions": lambda frame: frame.set_index("k")[lambda rows: rows.k2 < 20],
    "random function": lambda frame: frame.map_partitions(lambda partition: partition.sample(frac=0.5)),
    "random delayed": lambda frame: dd.from_delayed(
        [partition.sample(frac=1) for partition in frame.to_delayed()]
    ),
}


@pytest.mark.parametrize("reorder", REORDERINGS.values(), ids=REORDERINGS)
def test_dask_frame_rows_stay_aligned_across_evaluations(reorder):
    frame = reorder(make_dask_frame())
    data = Data(frame, {"X": ["x", "y"]})
    x, group = np.asarray(data.get_array("x")), data.get_labels("g")
    expected = np.column_stack([x, (2 + group) * x])
    assert len(x) > 100
    assert np.array_equal(data.get_array("X").compute(), expected)
    assert np.array_equal(convert_value(frame[["x", "y"]]).compute(), expected)
    assert np.array_equal(convert_value(frame.y).compute(), expected[:, 1])


@pytest.mark.filterwarnings("default")
def test_dask_frame_rows_stay_aligned_on_a_cluster():
    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None):
        frames = make_dask_frame(), make_dask_frame().shuffle("k")
        for frame, reordering in itertools.product(frames, ["random function", "random delayed"]):
            data = Data(REORDERINGS[reordering](frame))
            x, y = data.get_array("x").compute(), data.get_array("y").compute()
            assert np.array_equal(y, (2 + data.get_labels("g")) * x)


def test_shuffled_dask_frame_is_fitted():
    frame = make_dask_frame().set_index("k")
    assert sd.Cost("sum((y - (a + g)*x)^2)", wrt="a").compile(frame).value([2]) == 0
    groups = sd.fit("y = a*x", frame, by="g")
    assert [groups[label].params["a"] for label in (0, 1)] == pytest.approx([2, 3])
    rows = frame.compute()
    expected = (rows.x * rows.y / (1 + rows.k2) ** 2).sum() / (rows.x**2 / (1 + rows.k2) ** 2).sum()
    assert sd.fit("y = a*x", frame, sigma="1 + k2").params["a"] == pytest.approx(expected)


def test_persisted_shuffle_is_released_with_its_frame():
    frame = make_dask_frame().shuffle("g")
    key = frame.expr._name, None
    convert_value(frame.x)
    assert dask_blocks._replacements[key] is not None
    del frame
    gc.collect()
    assert key not in dask_blocks._replacements


def test_repeated_shuffle_has_distinct_task_keys():
    frame = make_dask_frame()
    first_name = convert_value(frame.shuffle("k2").x).name
    gc.collect()
    assert convert_value(frame.shuffle("k2").x).name != first_name


def test_reproducible_dask_frame_is_not_persisted():
    loaded_indices = []

    def load_partition(index):
        loaded_indices.append(index)
        return pd.DataFrame({"x": [float(index)]})

    column = Data(dd.from_map(load_partition, range(3))).get_array("x")
    loaded_indices.clear()
    assert column.compute().tolist() == sorted(loaded_indices) == [0, 1, 2]


@pytest.mark.parametrize("chunks", [(2, 4), (2, 2), ((0, 6), 4)])
@pytest.mark.parametrize(
    "transform", [lambda block: block[:, :1], lambda block: block[1:], np.ravel, lambda _: np.ones((6, 4))]
)
def test_dask_block_with_undeclared_shape_is_rejected(chunks, transform):
    array = da.ones((6, 4), chunks=chunks).map_blocks(transform, meta=np.empty((0, 0)))
    with pytest.raises(sd.Error, match="'v' has shape .* chunks declare"):
        convert_value(array).compute()


def test_dask_block_with_undeclared_dtype_keeps_its_values():
    blocks = [dask.delayed(MATRIX[:, :1].astype(np.int8)), dask.delayed(MATRIX[:, 1:])]
    array = da.hstack([da.from_delayed(block, (3, 1), np.int8) for block in blocks])
    assert convert_value(array).compute().tolist() == MATRIX.tolist()
