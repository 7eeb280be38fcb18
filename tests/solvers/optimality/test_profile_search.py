"""The optimality check on curved valleys, isolated weak directions and poles."""

import numpy as np
import pytest
from scipy import sparse

import symdescent as sd
from symdescent.api.problem_builder import build_problem
from symdescent.solvers.general_check import check_optimality

METHODS = ["auto", "newton", "lbfgs"]
NETWORK = sd.Cost("sum((y - c - tanh(X@W)@v)^2)", wrt="W, v, c")
TENSOR = sd.Cost(
    "sum(sum(sum((T[i,j,k] - sum(A[i,r]*B[j,r]*C[k,r], (r,0,q-1)))^2, (k,0,p-1)), (j,0,m-1)), (i,0,n-1))",
    wrt="A, B, C",
)
X = np.c_[np.linspace(0, 6, 40), np.ones(40)]


def train_network(y, rng, method):
    start = {"W": rng.normal(size=(2, 3)), "v": rng.normal(size=3), "c": rng.normal()}
    return sd.minimize(NETWORK, start, data={"X": X, "y": y}, method=method)


@pytest.mark.parametrize("method", METHODS)
def test_network_with_diverging_cancelling_units_does_not_converge(method):
    statuses = set()
    for seed in range(20):
        rng = np.random.default_rng(seed)
        result = train_network(np.sin(X[:, 0]) + 0.2 * rng.normal(size=40), rng, method)
        statuses.add(result.status)
        assert not (result.success and abs(result.params["v"]).max() > 1e3)
        assert result.success or abs(result.history.x).max() > 10
    assert "unbounded" in statuses


@pytest.mark.parametrize("method", METHODS)
def test_overparameterized_network_converges(method):
    for seed in range(8):
        result = train_network(2 * np.tanh(X @ [1, -2]), np.random.default_rng(seed), method)
        assert (result.status, result.fun) == ("converged", pytest.approx(0, abs=1e-15))


@pytest.mark.parametrize("method", METHODS)
def test_rank_three_tensor_has_no_best_rank_two_approximation(method):
    """A 2×2×2 tensor has rank 3 if the pencil of its slices has complex eigenvalues, and else rank 2."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        start, T = {name: rng.normal(size=(2, 2)) for name in "ABC"}, rng.normal(size=(2, 2, 2))
        has_minimum = np.isreal(np.linalg.eigvals(np.linalg.solve(T[0], T[1]))).all()
        assert sd.minimize(TENSOR, start, data={"T": T}, method=method).success == has_minimum


@pytest.mark.parametrize("other_count", [3, 100, 3000])
def test_valley_is_profiled_among_many_other_parameters(other_count):
    cost = sd.Cost("5 + (a*b - 1)^2 + s*exp(-b) + sum(k*log(cosh(w - 1)))", wrt="a, b, w")
    start, k = {"a": 1, "b": 2, "w": np.zeros(other_count)}, np.linspace(0.5, 5, other_count)
    for amplitude, status in ((1, "unbounded"), (0, "converged")):
        assert sd.minimize(cost, start, data={"k": k, "s": amplitude}, method="newton").status == status


def test_distant_minimum_in_valley_is_not_an_asymptote():
    cost = sd.Cost("1 + (a*b - 1)^2 + (a - e)^2", wrt="a, b")
    result = sd.minimize(cost, [1, 2], data={"e": 1e-4})
    assert (result.status, result.x[1]) == ("converged", pytest.approx(1e4, rel=1e-3))
    assert sd.minimize(cost, [1, 2], data={"e": 0}).status == "unbounded"


def test_max_iter_message_names_diverging_parameter():
    result = sd.minimize("(b - a^2)^2 + 1/(1 + max(a, 0)^2)", [1, 2], wrt="a, b", method="newton")
    assert result.status == "max_iter" and "b is still growing" in result.message


@pytest.mark.parametrize(
    ("weak_term", "status"), [("S^2", "converged"), ("1e-4*(S^2 - 1)^2", "saddle"), ("S^3/1000", "saddle")]
)
def test_single_weak_direction_is_detected_in_high_dimension(weak_term, status):
    """The first term is constant along u, and ill-conditioned across it."""
    d = 100_000
    u = np.random.default_rng(0).uniform(1, 2, d)
    A = sparse.diags_array([np.full(d, 1.1), -np.ones(d - 1)], offsets=[0, 1])
    cost = sd.Cost(f"1 + sum((A@(w - u*(u.T@w)))^2) + {weak_term.replace('S', '(u.T@w)')}", wrt="w")
    problem = build_problem(cost, {"w": np.zeros(d)}, {"A": A, "u": u / np.linalg.norm(u)})
    assert check_optimality(problem, np.zeros(d), step_count=300).status == status


@pytest.mark.parametrize("method", [*METHODS, sd.Newton(hessian_free=True)], ids=str)
def test_line_search_does_not_cross_pole(method):
    for start in [[30, 30], *10 ** np.random.default_rng(0).uniform(-1, 3, (20, 2))]:
        assert sd.minimize("x*y + 50/x + 20/y", start, method=method).x == pytest.approx([5, 2])
    c = np.linspace(1, 9, 50)
    shifted = sd.minimize(
        "sum(w + c/(2*w - 2))", {"w": np.linspace(300, 2, 50)}, data={"c": c}, method=method
    )
    assert shifted.x == pytest.approx(1 + np.sqrt(c / 2))


@pytest.mark.parametrize("method", ["newton", "lbfgs"])
def test_line_search_crosses_removable_singularity(method):
    t = np.linspace(0.5, 4, 30)
    for power in (1, 1e-3, 1e-8):
        data = {"t": t, "y": 4 - 4 / np.sqrt(t)}
        result = sd.minimize("sum((y - a*(t^p - 1)/p)^2)", [1, power], wrt="a, p", data=data, method=method)
        assert result.x == pytest.approx([2, -0.5])
