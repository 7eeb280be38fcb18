"""How often `sd.mle` with no start reaches the optimum that a start at the true parameters reaches.

    python benchmarks/start_search_study.py [--seeds 40] [FAMILY ...]

Each seed draws the true parameters, the units and the offset. The reference is `sd.minimize` from the true
parameters, which never searches. A seed on which the reference finds no minimum is not counted.
"""

import argparse
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

import symdescent as sd

type Bounds = Mapping[str, tuple[float | None, float | None]]
type Generator = np.random.Generator

_COST_TOLERANCE = 1e-4


class Sample(NamedTuple):
    cost: str
    data: dict[str, np.ndarray]
    true_parameters: dict[str, float]
    bounds: Bounds | None = None


FAMILIES: dict[str, Callable[[Generator], Sample]] = {}


def register_family(draw: Callable[[Generator], Sample]) -> Callable[[Generator], Sample]:
    FAMILIES[draw.__name__.removeprefix("draw_")] = draw
    return draw


def draw_unit(rng: Generator) -> float:
    return 10 ** rng.uniform(-4, 4)


def draw_offset_and_unit(rng: Generator) -> tuple[float, float]:
    unit = draw_unit(rng)
    return unit * rng.choice([-1, 1]) * 10 ** rng.uniform(0, 4), unit


def format_gaussian(mean: str, width: str) -> str:
    return f"exp(-(x - {mean})^2/(2*{width}^2))"


def format_poisson_cost(mean: str) -> str:
    return f"sum({mean} - k*log({mean}))"


@register_family
def draw_two_normal_mixture(rng: Generator) -> Sample:
    offset, unit = draw_offset_and_unit(rng)
    p, means, widths = (
        rng.uniform(0.2, 0.8),
        offset + unit * np.array([0, rng.uniform(4, 9)]),
        unit * rng.uniform(0.5, 1.5, 2),
    )
    component = (rng.random(300) > p).astype(int)
    cost = f"-sum(log(p*{format_gaussian('m1', 's1')}/s1 + (1 - p)*{format_gaussian('m2', 's2')}/s2))"
    truth = {"p": p, "m1": means[0], "m2": means[1], "s1": widths[0], "s2": widths[1]}
    return Sample(cost, {"x": rng.normal(means[component], widths[component])}, truth)


@register_family
def draw_three_normal_mixture(rng: Generator) -> Sample:
    offset, unit = draw_offset_and_unit(rng)
    weights, means = rng.dirichlet([8, 8, 8]), offset + unit * np.cumsum(rng.uniform(4, 9, 3))
    widths, component = unit * rng.uniform(0.5, 1.2, 3), rng.choice(3, 400, p=weights)
    terms = (
        f"{weight}*{format_gaussian(f'm{j}', f's{j}')}/s{j}"
        for j, weight in enumerate(["p", "q", "(1 - p - q)"])
    )
    truth = {"p": weights[0], "q": weights[1]} | {f"m{j}": means[j] for j in range(3)}
    truth |= {f"s{j}": widths[j] for j in range(3)}
    return Sample(
        f"-sum(log({' + '.join(terms)}))", {"x": rng.normal(means[component], widths[component])}, truth
    )


@register_family
def draw_poisson_peak(rng: Generator) -> Sample:
    offset, unit = draw_offset_and_unit(rng)
    x, m, s = offset + unit * np.arange(150), offset + unit * rng.uniform(15, 135), unit * rng.uniform(1.5, 8)
    b = 10 ** rng.uniform(0, 3)
    height = rng.uniform(5, 30) * b**0.5
    counts = rng.poisson(b + height * np.exp(-((x - m) ** 2) / (2 * s**2)))
    cost = format_poisson_cost(f"b + A*{format_gaussian('m', 's')}")
    return Sample(cost, {"x": x, "k": counts}, {"b": b, "A": height, "m": m, "s": s})


@register_family
def draw_signal_on_uniform_background(rng: Generator) -> Sample:
    f, m, s = rng.uniform(0.1, 0.4), rng.uniform(110, 150), rng.uniform(0.5, 3)
    x = np.where(rng.random(800) < f, rng.normal(m, s, 800), rng.uniform(100, 160, 800))
    cost = f"-sum(log(f*{format_gaussian('m', 's')}/(s*sqrt(2*pi)) + (1 - f)/60))"
    return Sample(cost, {"x": x}, {"f": f, "m": m, "s": s}, {"f": (0, 1), "m": (100, 160), "s": (0.1, 20)})


@register_family
def draw_three_parameter_weibull(rng: Generator) -> Sample:
    (m, s), c = draw_offset_and_unit(rng), rng.uniform(1.5, 3.5)
    cost = "-sum(log(c/s) + (c - 1)*log((x - m)/s) - ((x - m)/s)^c)"
    return Sample(cost, {"x": m + s * rng.weibull(c, 100)}, {"c": c, "m": m, "s": s})


@register_family
def draw_shifted_lognormal(rng: Generator) -> Sample:
    (t, unit), s = draw_offset_and_unit(rng), rng.uniform(0.4, 1)
    cost = "sum(log(x - t) + log(s) + (log(x - t) - m)^2/(2*s^2))"
    return Sample(cost, {"x": t + unit * rng.lognormal(0, s, 150)}, {"t": t, "m": np.log(unit), "s": s})


@register_family
def draw_cauchy(rng: Generator) -> Sample:
    m, s = draw_offset_and_unit(rng)
    return Sample(
        "sum(log(s) + log(1 + ((x - m)/s)^2))", {"x": m + s * rng.standard_cauchy(60)}, {"m": m, "s": s}
    )


@register_family
def draw_gumbel(rng: Generator) -> Sample:
    m, s = draw_offset_and_unit(rng)
    return Sample("sum(log(s) + (x - m)/s + exp(-(x - m)/s))", {"x": rng.gumbel(m, s, 100)}, {"m": m, "s": s})


@register_family
def draw_exponential_mixture(rng: Generator) -> Sample:
    p, a = rng.uniform(0.3, 0.7), draw_unit(rng)
    b = a * rng.uniform(6, 50)
    x = rng.exponential(np.where(rng.random(400) < p, 1 / a, 1 / b))
    return Sample("-sum(log(p*a*exp(-a*x) + (1 - p)*b*exp(-b*x)))", {"x": x}, {"p": p, "a": a, "b": b})


@register_family
def draw_periodic_poisson_rate(rng: Generator) -> Sample:
    unit = draw_unit(rng)
    t, period, phase = unit * rng.uniform(0, 400, 100), unit * rng.uniform(3, 60), rng.uniform(-3, 3)
    counts = rng.poisson(np.exp(2 + 0.7 * np.sin(2 * np.pi * t / period + phase)))
    cost = "sum(exp(a + b*sin(2*pi*t/P + c)) - k*(a + b*sin(2*pi*t/P + c)))"
    return Sample(cost, {"t": t, "k": counts}, {"a": 2, "b": 0.7, "P": period, "c": phase})


# The families below were not used to design the search.


@register_family
def draw_student_t_mixture(rng: Generator) -> Sample:
    offset, unit = draw_offset_and_unit(rng)
    p, second = rng.uniform(0.25, 0.75), offset + unit * rng.uniform(6, 15)
    x = np.where(rng.random(300) < p, offset, second) + unit * rng.standard_t(3, 300)
    cost = "n*log(s) - sum(log(p/(3 + ((x - a)/s)^2)^2 + (1 - p)/(3 + ((x - b)/s)^2)^2))"
    return Sample(cost, {"x": x}, {"p": p, "a": offset, "b": second, "s": unit})


@register_family
def draw_poisson_mixture(rng: Generator) -> Sample:
    p, a = rng.uniform(0.25, 0.75), 10 ** rng.uniform(0, 2)
    b = a + rng.uniform(5, 10) * a**0.5
    cost = "-sum(log(p*exp(k*log(a) - a - loggamma(k + 1)) + (1 - p)*exp(k*log(b) - b - loggamma(k + 1))))"
    return Sample(cost, {"k": rng.poisson(np.where(rng.random(300) < p, a, b))}, {"p": p, "a": a, "b": b})


@register_family
def draw_regression_mixture(rng: Generator) -> Sample:
    x_unit, y_unit = draw_unit(rng), draw_unit(rng)
    x, slope = x_unit * rng.uniform(0, 10, 200), y_unit / x_unit
    truth = {
        "p": rng.uniform(0.3, 0.7),
        "a": y_unit,
        "b": 2 * slope,
        "c": 12 * y_unit,
        "d": -slope,
        "s": y_unit,
    }
    mean = np.where(rng.random(200) < truth["p"], truth["a"] + truth["b"] * x, truth["c"] + truth["d"] * x)
    cost = "-sum(log((p*exp(-(y - a - b*x)^2/(2*s^2)) + (1 - p)*exp(-(y - c - d*x)^2/(2*s^2)))/s))"
    return Sample(cost, {"x": x, "y": rng.normal(mean, y_unit)}, truth)


@register_family
def draw_von_mises_mixture(rng: Generator) -> Sample:
    p, a = rng.uniform(0.3, 0.7), rng.uniform(-3, 3)
    b = a + rng.uniform(1.5, 3)
    x = rng.vonmises(np.where(rng.random(200) < p, a, b), 8)
    return Sample(
        "-sum(log(p*exp(8*cos(x - a)) + (1 - p)*exp(8*cos(x - b))))", {"x": x}, {"p": p, "a": a, "b": b}
    )


@register_family
def draw_lorentzian_on_slope(rng: Generator) -> Sample:
    unit = draw_unit(rng)
    x, m, g = unit * np.arange(300, 500), unit * rng.uniform(320, 480), unit * rng.uniform(1.5, 6)
    truth = {"a": 100, "b": -0.15 / unit, "A": rng.uniform(30, 100), "m": m, "g": g}
    counts = rng.poisson(truth["a"] + truth["b"] * x + truth["A"] / (1 + ((x - m) / g) ** 2))
    return Sample(format_poisson_cost("a + b*x + A/(1 + ((x - m)/g)^2)"), {"x": x, "k": counts}, truth)


@register_family
def draw_two_poisson_peaks(rng: Generator) -> Sample:
    offset, unit = draw_offset_and_unit(rng)
    x, means = offset + unit * np.arange(200), offset + unit * rng.uniform([15, 110], [90, 185])
    widths, heights = unit * rng.uniform(2, 6, 2), rng.uniform(20, 100, 2)
    counts = rng.poisson(10 + np.exp(-((x[:, None] - means) ** 2) / (2 * widths**2)) @ heights)
    cost = format_poisson_cost(f"b + A*{format_gaussian('m', 's')} + B*{format_gaussian('u', 'v')}")
    truth = dict(zip("bABmusv", [10, *heights, *means, *widths], strict=True))
    return Sample(cost, {"x": x, "k": counts}, truth)


@register_family
def draw_two_decays_on_background(rng: Generator) -> Sample:
    unit = draw_unit(rng)
    t, u, v = unit * np.arange(200), unit * rng.uniform(3, 8), unit * rng.uniform(30, 60)
    counts = rng.poisson(5 + 2000 * np.exp(-t / u) + 300 * np.exp(-t / v))
    truth = {"b": 5, "A": 2000, "B": 300, "u": u, "v": v}
    return Sample(format_poisson_cost("b + A*exp(-t/u) + B*exp(-t/v)"), {"t": t, "k": counts}, truth)


@register_family
def draw_psychometric_curve(rng: Generator) -> Sample:
    m, s = draw_offset_and_unit(rng)
    x = m + s * (np.linspace(-7, 7, 15) + rng.uniform(-2, 2))
    counts = rng.binomial(80, 0.25 + 0.65 / (1 + np.exp(-(x - m) / s)))
    probability = "(g + h/(1 + exp(-(x - m)/s)))"
    cost = f"-sum(k*log({probability}) + (80 - k)*log(1 - {probability}))"
    return Sample(cost, {"x": x, "k": counts}, {"g": 0.25, "h": 0.65, "m": m, "s": s})


@register_family
def draw_shifted_gamma(rng: Generator) -> Sample:
    (t, s), a = draw_offset_and_unit(rng), rng.uniform(2, 5)
    cost = "sum(loggamma(a) + a*log(s) - (a - 1)*log(x - t) + (x - t)/s)"
    return Sample(cost, {"x": t + rng.gamma(a, s, 150)}, {"a": a, "s": s, "t": t})


@register_family
def draw_generalized_extreme_value(rng: Generator) -> Sample:
    (m, s), c = draw_offset_and_unit(rng), rng.choice([-1, 1]) * rng.uniform(0.1, 0.3)
    x = m + s * (rng.exponential(size=120) ** -c - 1) / c
    cost = "sum(log(s) + (1 + 1/c)*log(1 + c*(x - m)/s) + (1 + c*(x - m)/s)^(-1/c))"
    return Sample(cost, {"x": x}, {"m": m, "s": s, "c": c})


@register_family
def draw_damped_wave_with_unknown_noise(rng: Generator) -> Sample:
    t_unit, y_unit = draw_unit(rng), draw_unit(rng)
    t, w, u = t_unit * np.arange(200), rng.uniform(0.2, 2.5) / t_unit, t_unit * rng.uniform(40, 150)
    y = y_unit * (np.exp(-t / u) * np.cos(w * t + 1) + rng.normal(0, 0.1, 200))
    cost = "n*log(s) + sum((y - A*exp(-t/u)*cos(w*t + p))^2)/(2*s^2)"
    return Sample(cost, {"t": t, "y": y}, {"A": y_unit, "u": u, "w": w, "p": 1, "s": 0.1 * y_unit})


@register_family
def draw_pulsed_events(rng: Generator) -> Sample:
    unit = draw_unit(rng)
    t, w, p = unit * rng.uniform(0, 100, 800), rng.uniform(1, 10) / unit, rng.uniform(-3, 3)
    t = t[rng.uniform(0, 1.7, 800) < 1 + 0.7 * np.cos(w * t + p)]
    bounds = {"a": (0, 0.99), "w": (0.5 / unit, 20 / unit)}
    return Sample("-sum(log(1 + a*cos(w*t + p)))", {"t": t}, {"a": 0.7, "w": w, "p": p}, bounds)


def count_successes(family: str, seed_count: int) -> tuple[int, int]:
    """The seeds on which the search reaches the reference, and those on which the reference is a minimum."""
    success_count = reference_count = 0
    for seed in range(seed_count):
        cost, data, true_parameters, bounds = FAMILIES[family](np.random.default_rng(seed))
        reference = sd.minimize(cost, true_parameters, data=data, bounds=bounds)
        if reference.success:
            result = sd.mle(cost, data, bounds=bounds, seed=seed)
            reference_count += 1
            success_count += result.success and result.fun <= reference.fun + _COST_TOLERANCE
    return success_count, reference_count


def print_study() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", choices=FAMILIES)
    parser.add_argument("--seeds", type=int, default=40)
    arguments = parser.parse_args()
    for family in arguments.families or FAMILIES:
        success_count, reference_count = count_successes(family, arguments.seeds)
        print(f"{family:36} {success_count} of {reference_count}", flush=True)


if __name__ == "__main__":
    print_study()
