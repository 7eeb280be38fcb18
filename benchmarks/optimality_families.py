"""Families of problems for `optimality_study.py`. Their minima come from closed forms, NumPy or SciPy."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import optimize, special, stats


class Case(NamedTuple):
    cost: str
    start: dict[str, float | np.ndarray]
    data: dict[str, float | np.ndarray]
    # The cost at each local minimum, or a function that refines a point independently and returns its cost.
    minima: Sequence[float] | Callable[[np.ndarray], Sequence[float]]
    is_solvable: bool  # whether descent from the start leads to a minimum, so that a failure is false
    scale: float = 1.0  # of the differences in cost that matter
    bounds: dict[str, tuple[float | None, float | None]] | None = None


FAMILIES: dict[str, Callable[[Generator], Case]] = {}


def register_family(generate: Callable[[Generator], Case]) -> Callable[[Generator], Case]:
    FAMILIES[generate.__name__.removeprefix("generate_")] = generate
    return generate


def draw_magnitude(rng: Generator, min_exponent: float, max_exponent: float) -> float:
    return 10 ** rng.uniform(min_exponent, max_exponent)


def compute_linear_rss(columns: Sequence[np.ndarray], y: np.ndarray) -> float:
    matrix = np.column_stack(columns)
    return float(((y - matrix @ np.linalg.lstsq(matrix, y)[0]) ** 2).sum())


@register_family
def generate_pole_beside_minimum(rng: Generator) -> Case:
    """A minimum lies to the right of the pole. From its left, the cost may fall into the pole."""
    c, k = rng.uniform(0.5, 3), draw_magnitude(rng, -2, 1)
    stationary = [root.real for root in np.roots([2, -4 * c, 2 * c * c, -k]) if abs(root.imag) < 1e-9]
    minima = [x * x + k / (x - c) for x in stationary if 1 + k / (x - c) ** 3 > 0]
    start = c + rng.choice([-1, 1]) * draw_magnitude(rng, -1, 2)
    return Case("x^2 + k/(x - c)", {"x": start}, {"c": c, "k": k}, minima, start > c)


@register_family
def generate_pole_in_two_parameters(rng: Generator) -> Case:
    start = dict(zip("xy", rng.normal(size=2), strict=True))
    data = dict(zip("abc", rng.normal(size=3), strict=True))
    return Case("1/(a*x + b*y - c)", start, data, [], False)


@register_family
def generate_negative_binomial(rng: Generator) -> Case:
    """The likelihood has a maximum exactly if the variance exceeds the mean."""
    z = rng.poisson(rng.uniform(2, 10) * rng.gamma(40, 1 / 40, 100))
    m, tail_counts = z.mean(), (z[:, None] > np.arange(z.max())).sum(axis=0)

    def compute_cost(log_r: float) -> float:
        r = np.exp(log_r)
        terms = tail_counts @ np.log1p(np.arange(z.max()) / r) - (len(z) * r + z.sum()) * np.log1p(m / r)
        return special.gammaln(z + 1).sum() - z.sum() * np.log(m) - terms

    has_minimum = len(z) * (z @ z - z.sum()) > z.sum() ** 2
    minima = [optimize.minimize_scalar(compute_cost, bounds=(-3, 16)).fun] if has_minimum else []
    cost = "-sum(loggamma(z + r) - loggamma(r) - loggamma(z + 1) + r*log(r/(r + m)) + z*log(m/(r + m)))"
    return Case(
        cost, {"m": 3.0, "r": 2.0}, {"z": z}, minima, has_minimum, 100, dict.fromkeys("mr", (0, None))
    )


@register_family
def generate_logistic_regression(rng: Generator) -> Case:
    """A linear program decides whether the data are separable."""
    X = rng.normal(size=(20, 3))
    y = (X @ [2, -2, 1] + rng.logistic(size=20) > 0).astype(float)
    signed = X * (2 * y - 1)[:, None]
    has_minimum = optimize.linprog(-signed.sum(axis=0), -signed, np.zeros(20), bounds=(-1, 1)).fun > -1e-9
    minimum = optimize.minimize(lambda w: np.logaddexp(0, -signed @ w).sum(), np.zeros(3), tol=1e-10).fun
    cost = "sum(log(1 + exp(X@w)) - y*(X@w))"
    return Case(cost, {"w": np.zeros(3)}, {"X": X, "y": y}, [minimum] * has_minimum, has_minimum)


@register_family
def generate_nonsmooth_valley(rng: Generator) -> Case:
    """For e = 0 the infimum is at infinite y."""
    e, k = rng.choice([0, draw_magnitude(rng, -5, 0)]), draw_magnitude(rng, -1, 1)
    start = dict(zip("xy", rng.uniform(0.5, 3, 2), strict=True))
    return Case("1 + (x*y - 1)^2 + k*abs(x - e)", start, {"e": e, "k": k}, [1.0] * bool(e), bool(e))


@register_family
def generate_start_at_saddle(rng: Generator) -> Case:
    basis = np.linalg.qr(rng.normal(size=(5, 5)))[0]
    eigenvalues = np.r_[-draw_magnitude(rng, -4, 0), 10 ** rng.uniform(-2, 2, 4)]
    depth = eigenvalues[0] ** 2 / 4
    data = {"A": basis * eigenvalues @ basis.T}
    return Case("w.T@A@w + sum(w^2)^2", {"w": np.zeros(5)}, data, [-depth], True, depth)


@register_family
def generate_quartic_minimum(rng: Generator) -> Case:
    a, b, c = rng.normal(size=3) * draw_magnitude(rng, -1, 3)
    start = dict(zip("xy", rng.normal(size=2), strict=True))
    return Case("c + (x - a)^4 + (x + y - b)^2", start, {"a": a, "b": b, "c": c}, [c], True, 1 + abs(c))


@register_family
def generate_tensor_of_rank_two_or_three(rng: Generator) -> Case:
    """A 2×2×2 tensor of rank 3, whose pencil has complex eigenvalues, has no best approximation of rank 2."""
    T = rng.normal(size=(2, 2, 2))
    has_minimum = bool(np.isreal(np.linalg.eigvals(np.linalg.solve(T[0], T[1]))).all())
    cost = (
        "sum(sum(sum((T[i,j,k] - sum(A[i,r]*B[j,r]*C[k,r], (r,0,q-1)))^2, (k,0,p-1)), (j,0,m-1)), (i,0,n-1))"
    )
    start = {name: rng.normal(size=(2, 2)) for name in "ABC"}
    return Case(cost, start, {"T": T}, [0.0] * has_minimum, has_minimum)


@register_family
def generate_tanh_unit(rng: Generator) -> Case:
    """One unit fits a saturating curve exactly. It fits a line only in the limit of an infinite weight."""
    t, has_minimum = np.linspace(-2, 2, 30), bool(rng.integers(2))
    y = rng.uniform(1, 3) * (np.tanh(rng.uniform(0.3, 2) * t) if has_minimum else t)
    start = dict(zip("vw", rng.uniform(0.3, 2, 2), strict=True))
    return Case("sum((y - v*tanh(w*t))^2)", start, {"t": t, "y": y}, [0.0] * has_minimum, has_minimum)


@register_family
def generate_normal_mixture(rng: Generator) -> Case:
    offset = rng.choice([0, draw_magnitude(rng, 0, 6)])
    y = offset + np.r_[rng.normal(0, 1, 60), rng.normal(rng.uniform(4, 8), 1, 90)]

    def refine_by_expectation_maximization(x: np.ndarray) -> list[float]:
        weights, means, deviations = np.array([x[0], 1 - x[0]]), x[1:3], x[3:]
        for _ in range(200):
            densities = weights * np.exp(-(((y[:, None] - means) / deviations) ** 2) / 2) / deviations
            shares = densities / densities.sum(axis=1, keepdims=True)
            weights, means = shares.mean(axis=0), y @ shares / shares.sum(axis=0)
            deviations = np.sqrt((shares * (y[:, None] - means) ** 2).sum(axis=0) / shares.sum(axis=0))
        return [-np.log(densities.sum(axis=1)).sum()]

    cost = "-sum(log(p*exp(-(y - m1)^2/(2*s1^2))/s1 + (1 - p)*exp(-(y - m2)^2/(2*s2^2))/s2))"
    start = {"p": 0.5, "m1": np.quantile(y, 0.2), "m2": np.quantile(y, 0.8), "s1": 1.5, "s2": 1.5}
    bounds = {"p": (0.0, 1.0), "s1": (0.0, None), "s2": (0.0, None)}
    return Case(cost, start, {"y": y}, refine_by_expectation_maximization, True, 100, bounds)


@register_family
def generate_rosenbrock_in_extreme_units(rng: Generator) -> Case:
    s, u, v = (draw_magnitude(rng, -30, 30) for _ in range(3))
    cost = "s*((1 - a/u)^2 + 100*(b/v - (a/u)^2)^2)"
    return Case(cost, {"a": -1.2 * u, "b": v}, {"s": s, "u": u, "v": v}, [0.0], True, s)


@register_family
def generate_line_with_large_offset(rng: Generator) -> Case:
    offset = draw_magnitude(rng, 3, 10)
    t = offset + np.sort(rng.uniform(0, 3600, 50))
    y = (t - offset) / 1000 + rng.normal(size=50)
    rss = compute_linear_rss([t - offset, np.ones(50)], y)
    return Case("sum((y - a*t - b)^2)", {"a": 0.0, "b": 0.0}, {"t": t, "y": y}, [rss], True, rss)


@register_family
def generate_tangent_with_slope(rng: Generator) -> Case:
    """Each branch of tan(x)² + k·x has one minimum. Each branch of tan(x) + k·x falls into a pole."""
    k, start, q = rng.uniform(0.1, 30), rng.uniform(-20, 20), int(rng.integers(2))
    center = np.pi * round(start / np.pi)
    slope = optimize.brentq(lambda u: 2 * u * (1 + u * u) + k, -10, 0)
    minima = [slope**2 + k * (center + np.arctan(slope))] * q
    return Case("q*tan(x)^2 + (1 - q)*tan(x) + k*x", {"x": start}, {"k": k, "q": q}, minima, bool(q))


@register_family
def generate_charge_between_charges(rng: Generator) -> Case:
    """The potential is convex between neighbouring charges."""
    positions, charges = np.sort(rng.uniform(0, 10, 6)), 10 ** rng.uniform(-2, 1, 6)
    minima = []
    for left, right in itertools.pairwise(positions):
        margin = (right - left) / 1e6
        x = optimize.brentq(lambda x: charges @ (x - positions) ** -3, left + margin, right - margin)
        minima.append(charges @ (x - positions) ** -2)
    index = rng.integers(5)
    start, data = {"x": rng.uniform(*positions[index : index + 2])}, {"p": positions, "q": charges}
    return Case("sum(q/(x - p)^2)", start, data, minima, True, minima[index])


@register_family
def generate_normal_likelihood_of_constant_data(rng: Generator) -> Case:
    """The likelihood of equal observations is unbounded as the deviation tends to 0."""
    has_minimum = bool(rng.integers(2))
    y = rng.uniform(-5, 5) + has_minimum * draw_magnitude(rng, -6, 1) * rng.normal(size=10)
    minima = [10 * np.log(y.std()) + 5] if has_minimum else []
    start, bounds = {"m": 0.0, "s": 1.0}, {"s": (0.0, None)}
    return Case("sum(log(s) + (y - m)^2/(2*s^2))", start, {"y": y}, minima, has_minimum, 10, bounds)


@register_family
def generate_student_degrees_of_freedom(rng: Generator) -> Case:
    """For uniform data, whose tails are lighter than a normal's, the degrees of freedom diverge."""
    has_minimum = bool(rng.integers(2))
    y = rng.standard_t(3, 300) if has_minimum else rng.uniform(-1.7, 1.7, 300)
    fitted = optimize.minimize_scalar(lambda v: -stats.t.logpdf(y, v).sum(), bounds=(0.5, 100))
    cost = "sum(loggamma(v/2) - loggamma((v + 1)/2) + log(v*pi)/2 + (v + 1)/2*log(1 + y^2/v))"
    start, bounds = {"v": rng.uniform(1, 10)}, {"v": (0.0, None)}
    return Case(cost, start, {"y": y}, [fitted.fun] * has_minimum, has_minimum, 100, bounds)


@register_family
def generate_minimum_at_cancellation(rng: Generator) -> Case:
    """(1 - cos(u))/u² has its maximum, 1/2, where its numerator loses every digit."""
    k, c = draw_magnitude(rng, -3, 3), rng.choice([0, rng.normal()])
    start = {"x": c + rng.uniform(-2, 2) / k}
    return Case("(cos(k*(x - c)) - 1)/(k*(x - c))^2", start, {"k": k, "c": c}, [-0.5], True)


@register_family
def generate_saturation_curve(rng: Generator) -> Case:
    """A Michaelis-Menten curve with K ≥ 0 is concave, so it fits convex data best as K diverges."""
    t, has_minimum = np.linspace(0.5, 10, 20), bool(rng.integers(2))
    y = (5 * t / (rng.uniform(1, 5) + t) if has_minimum else t + 0.05 * t**2) + rng.normal(0, 0.03, 20)
    fitted = optimize.minimize_scalar(lambda K: compute_linear_rss([t / (K + t)], y), bounds=(0, 50))
    start, minima = {"V": 1.0, "K": 1.0}, [fitted.fun] * has_minimum
    return Case("sum((y - V*t/(K + t))^2)", start, {"t": t, "y": y}, minima, has_minimum, 1, {"K": (0, None)})


@register_family
def generate_inflection_point(rng: Generator) -> Case:
    """The gradient and the curvature in x vanish at a, but the cost decreases beyond it."""
    a, k = rng.normal(), draw_magnitude(rng, -3, 3)
    start = {"x": a + rng.uniform(0, 2), "y": rng.normal()}
    return Case("1 + k*(x - a)^3 + (y - x)^2", start, {"a": a, "k": k}, [], False)


@register_family
def generate_low_rank_factorization(rng: Generator) -> Case:
    """Every local minimum is global, and is a manifold. The singular values give its cost."""
    M = rng.normal(size=(5, 4)) * draw_magnitude(rng, -2, 4)
    minimum = (np.linalg.svd(M, compute_uv=False)[2:] ** 2).sum()
    start = {"U": rng.normal(size=(5, 2)), "V": rng.normal(size=(2, 4))}
    return Case("sum((M - U@V)^2)", start, {"M": M}, [minimum], True, minimum)


@register_family
def generate_rank_one_tensor_fit(rng: Generator) -> Case:
    """A best approximation of rank 1 always exists. Alternating least squares refines a point."""
    T = rng.normal(size=(3, 3, 3)) * draw_magnitude(rng, -1, 6)

    def refine_by_alternation(x: np.ndarray) -> list[float]:
        a, b, c = x.reshape(3, 3)
        for _ in range(100):
            a = T @ c @ b / (b @ b * (c @ c))
            b = a @ (T @ c) / (a @ a * (c @ c))
            c = a @ (b @ T) / (a @ a * (b @ b))
        return [((T - np.einsum("i,j,k", a, b, c)) ** 2).sum()]

    cost = "sum(sum(sum((T[i,j,k] - a[i]*b[j]*c[k])^2, (k,0,p-1)), (j,0,m-1)), (i,0,n-1))"
    start = {name: rng.normal(size=3) for name in "abc"}
    return Case(cost, start, {"T": T}, refine_by_alternation, True, (T**2).sum())


@register_family
def generate_network_on_separable_data(rng: Generator) -> Case:
    """Scaling the output weights lowers the loss of any network that separates the data."""
    X = rng.normal(size=(12, 2))
    start = {"W": rng.normal(size=(2, 2)), "v": rng.normal(size=2)}
    data = {"X": X, "y": np.sign(X @ rng.normal(size=2))}
    return Case("sum(log(1 + exp(-y*(tanh(X@W)@v))))", start, data, [], False)


@register_family
def generate_median_with_large_offset(rng: Generator) -> Case:
    """The logarithm makes the cost nonconvex, and leaves its minimum at the median."""
    y = draw_magnitude(rng, 0, 9) + rng.normal(size=21)
    minimum = np.log1p(abs(y - np.median(y)).sum())
    return Case("log(1 + sum(abs(y - m)))", {"m": 0.0}, {"y": y}, [minimum], True, 10)


@register_family
def generate_decay_in_extreme_units(rng: Generator) -> Case:
    time_unit, unit = draw_magnitude(rng, -20, 20), draw_magnitude(rng, -60, 60)
    t = np.linspace(0, 3, 20)
    y = 2 * np.exp(-t) + rng.normal(0, 0.05, 20)
    fitted = optimize.minimize_scalar(lambda k: compute_linear_rss([np.exp(-k * t)], y), (0.5, 2))
    start, data = {"a": unit, "k": 2 / time_unit}, {"t": t * time_unit, "y": y * unit}
    return Case("sum((y - a*exp(-k*t))^2)", start, data, [fitted.fun * unit**2], True, unit**2)
