"""End-to-end solves on sparse, mapped and Dask data."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

import symdescent as sd

LOGISTIC = "sum(log(1 + exp(X @ w)) - y*(X @ w)) + lambda*norm(w)^2"
LASSO = "norm(X @ w - y)^2 + lambda*norm(w, 1)"
RIDGE = "norm(X @ w - y)^2 + lambda*norm(w)^2"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(900, 12)) * (rng.random((900, 12)) < 0.3)).astype("f4").astype("f8")
    return {"X": X, "y": (rng.random(900) < expit(X[:, :4].sum(axis=1))).astype(float), "lambda": 20.0}


def convert_storage(storage, X, directory):
    if storage == "sparse":
        return sparse.coo_array(X)
    if storage == "dask":
        return pytest.importorskip("dask.array").from_array(X, chunks=250)
    np.save(directory / "X.npy", X.astype("f4"))
    return np.load(directory / "X.npy", mmap_mode="r")


@pytest.mark.parametrize("storage", ["sparse", "mapped", "dask"])
@pytest.mark.parametrize("cost", [LOGISTIC, LASSO, RIDGE], ids=["logistic", "lasso", "ridge"])
def test_solution_matches_dense_storage(data, cost, storage, tmp_path):
    dense = sd.minimize(cost, wrt="w", data=data)
    result = sd.minimize(cost, wrt="w", data=data | {"X": convert_storage(storage, data["X"], tmp_path)})
    assert dense.success and result.success
    np.testing.assert_allclose(result.x, dense.x, rtol=1e-8, atol=1e-9)
    np.testing.assert_array_equal(result.x == 0, dense.x == 0)


def test_fit_and_mle_on_a_dask_frame():
    dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    rng, t = np.random.default_rng(0), np.linspace(0, 4, 500)
    table = pd.DataFrame({"t": t, "y": rng.poisson(40 * np.exp(-0.7 * t))})
    for solve, model in (sd.fit, "y = a*exp(-b*t)"), (sd.mle, "sum(exp(a + b*t) - y*(a + b*t))"):
        dense, from_dask = solve(model, table), solve(model, dd.from_pandas(table, 3))
        assert from_dask.success
        assert from_dask.params == pytest.approx(dense.params, rel=1e-8)
        assert from_dask.stderr == pytest.approx(dense.stderr, rel=1e-7)


def test_batches_on_dask_data_raise_error(data):
    with pytest.raises(sd.Error, match="Dask"):
        sd.minimize(
            LOGISTIC, wrt="w", data=data | {"X": convert_storage("dask", data["X"], None)}, method="sgd"
        )


def test_solve_survives_worker_failure(data):
    distributed = pytest.importorskip("distributed")
    expected, lost_key_counts = sd.minimize(LOGISTIC, wrt="w", data=data), []
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:

        def kill_busiest_worker(*state):
            if not lost_key_counts:
                keys_by_worker = client.has_what()
                busiest = max(
                    cluster.workers.values(), key=lambda nanny: len(keys_by_worker[nanny.worker_address])
                )
                lost_key_counts.append(len(keys_by_worker[busiest.worker_address]))
                busiest.process.process._process.kill()

        from_dask = data | {"X": convert_storage("dask", data["X"], None)}
        result = sd.minimize(LOGISTIC, wrt="w", data=from_dask, callback=kill_busiest_worker)
    assert lost_key_counts[0] > 0 and result.nit > 1 and result.success
    np.testing.assert_allclose(result.x, expected.x, rtol=1e-8)


MEMORY_LIMITED_SCRIPT = """
import os, resource, sys
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["SYMDESCENT_THREADS"] = "2"
memory_limit = int(sys.argv[3])
resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
import numpy as np, symdescent as sd
X = np.load(sys.argv[1], mmap_mode="r")
result = sd.minimize(sys.argv[2], wrt="w", data={"X": X[:, 1:], "y": X[:, 0], "lambda": 0.0})
print(result.success, *result.x)
"""


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux counts mapped files apart from a process's data"
)
def test_mapped_file_four_times_larger_than_memory_limit(data, tmp_path):
    memory_limit, block = 400 * 2**20, np.column_stack([data["y"], data["X"]]).astype("f4")
    copy_count = 4 * memory_limit // block.nbytes + 1
    file = np.lib.format.open_memmap(
        tmp_path / "big.npy", "w+", "f4", (copy_count * len(block), block.shape[1])
    )
    file.reshape(copy_count, *block.shape)[:] = block
    del file
    expected = sd.minimize(
        LOGISTIC, wrt="w", data=data | {"lambda": 0.0}
    )  # repeating the rows does not move the minimum
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, tmp_path / "big.npy", LOGISTIC, str(memory_limit)]
    process = subprocess.run(command, capture_output=True, text=True)
    (tmp_path / "big.npy").unlink()
    assert process.stdout.startswith("True"), process.stderr
    np.testing.assert_allclose(np.array(process.stdout.split()[1:], float), expected.x, rtol=1e-8)


def test_expensive_cost_is_solved_to_eight_digits():
    rng = np.random.default_rng(0)
    X, y = sparse.random_array((2000, 30), density=0.1, rng=rng).toarray(), rng.random(2000) < 0.5
    w = sd.minimize(LOGISTIC, wrt="w", data={"X": X, "y": y, "lambda": 0.5}).x
    p = expit(X @ w)
    error = np.linalg.solve(X.T * (p * (1 - p)) @ X + np.eye(30), X.T @ (p - y) + w)
    assert abs(error).max() < 1e-8 * abs(w).max()
