"""Sparse, mapped and Dask data give the kernel that dense data do."""

import numpy as np
import pytest
import sympy as sp
from models import MODELS, generate_values
from scipy import sparse

import symdescent as sd


def assert_same_kernel(name, values, **replacements):
    model = MODELS[name]
    start = {parameter: values[parameter] for parameter in model.wrt}
    dense, kernel = (
        model.build_cost("index").compile(data, start) for data in (values, values | replacements)
    )
    x = model.flatten_parameters(values)
    for method, arguments in ("gradient", [x]), ("hessian", [x]), ("hvp", [x, np.cos(x)]):
        expected = getattr(dense, method)(*arguments)
        np.testing.assert_allclose(getattr(kernel, method)(*arguments), expected, rtol=1e-10, atol=1e-10)
    assert kernel.value_and_gradient(x)[0] == pytest.approx(model.bind_numpy_cost(values)(x), rel=1e-12)
    return kernel


def make_sparse_sample(row_count=300):
    values = generate_values(row_count, columns=7, classes=2)
    values["X"] = (
        (values["X"] * (np.random.default_rng(0).random((row_count, 7)) < 0.3)).astype("f4").astype("f8")
    )
    return values


@pytest.mark.parametrize("name", ["logistic", "network", "factorisation"])
def test_sparse_kernel_matches_dense(name):
    values = make_sparse_sample(30)
    assert_same_kernel(name, values, X=sparse.csr_array(values["X"]))


@pytest.mark.parametrize(
    "sparse_type", [sparse.csc_array, sparse.coo_matrix, sparse.lil_array, sparse.dok_array]
)
def test_every_sparse_format_matches_dense(sparse_type):
    values = make_sparse_sample()
    assert_same_kernel("logistic", values, X=sparse_type(values["X"]))


def test_duplicate_sparse_entries_are_summed_without_mutating_input():
    X = sparse.csr_array((np.array([1.0, 2.0]), np.array([0, 0]), np.array([0, 2, 2])), shape=(2, 2))
    kernel = sd.Cost("sum(X[i, j]^2*w[j], (j, 0, d-1), (i, 0, n-1))", wrt="w").compile({"X": X})
    assert kernel.value([1, 1]) == 9
    assert X.nnz == 2


def test_sparse_matrix_is_not_densified():
    size = 300_000  # dense, it would take 720 GB
    X, y = sparse.eye_array(size) * 2, np.ones(size)
    kernel = MODELS["logistic"].build_cost("index").compile({"X": X, "y": y})
    np.testing.assert_allclose(kernel.gradient(np.zeros(size)), -1)


@pytest.mark.parametrize(
    ("data", "indices", "message"),
    [([1.0, np.nan], [0, 1], "row 1.*column 1"), ([1.0, 2.0], [0, 5], "corrupt")],
)
def test_invalid_sparse_matrix_is_rejected(data, indices, message):
    X = sparse.csr_array((data, indices, [0, 1, 2]), shape=(2, 2))
    with pytest.raises(sd.Error, match=message):
        MODELS["rss"].build_cost("index").compile({"X": X, "y": [1, 2]})


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_memory_mapped_array_is_not_copied(dtype, tmp_path):
    values = make_sparse_sample()
    for name in "Xy":
        np.save(tmp_path / name, values[name].astype(dtype))
    mapped = {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "Xy"}
    kernel = assert_same_kernel("logistic", values, **mapped)
    assert np.shares_memory(kernel.values["X"], mapped["X"])


@pytest.mark.parametrize("name", ["logistic", "softmax"])
def test_dask_kernel_matches_dense_for_any_chunks(name):
    da = pytest.importorskip("dask.array")
    values = make_sparse_sample()
    assert_same_kernel(
        name, values, X=da.from_array(values["X"], chunks=(70, 4)), y=da.from_array(values["y"], 110)
    )


def test_dask_frame_supports_lookups_and_nested_sums():
    dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"u": rng.normal(size=90), "v": rng.normal(size=90), "g": rng.integers(0, 3, 90), "note": "a"}
    )
    cost = sd.Cost("log(sum(exp(a[g[i]] + (X@w)[i]), (i, 0, n-1)))", wrt="a, w")
    dense, lazy = (
        cost.compile(item, columns={"X": ["u", "v"]}) for item in (table, dd.from_pandas(table, 4))
    )
    x = rng.normal(size=5)
    np.testing.assert_allclose(lazy.gradient(x), dense.gradient(x), rtol=1e-12)


def test_registered_function_is_sent_to_workers():
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    cube = sp.Function("remote_cube")
    sd.register_function(cube, lambda x: 3 * x**2, lambda x: x**3)
    kernel = sd.Cost("sum(remote_cube(y - a))", wrt="a").compile({"y": da.arange(4.0, chunks=2)})
    with dask.config.set(scheduler="processes", num_workers=1):
        assert kernel.value([1]) == 8


def test_unsupported_dask_access_is_rejected():
    da = pytest.importorskip("dask.array")
    y = da.from_array(np.arange(10.0), 3)
    with pytest.raises(sd.Error, match="y is a Dask array"):
        sd.Cost("sum((y[i+1] - a*y[i])^2, (i, 0, n-2))", wrt="a").compile({"y": y}).value([1])
    with pytest.raises(sd.Error, match="each row of the Dask array y"):
        sd.Cost("sum((y[i] - u[i])^2, (i, 0, n-1))", wrt="u").compile({"y": y}).gradient(np.zeros(10))
    with pytest.raises(sd.Error, match="starts at row 3.*'y'.*row 1"):
        sd.Cost("sum((y - a)^2)", wrt="a").compile({"y": da.where(y == 4, np.nan, y)}).value([1])
