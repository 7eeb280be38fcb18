"""Counts false successes and false failures on seeded problems whose minima are known independently.

    python benchmarks/optimality_study.py [--seeds 100] [--peers] [FAMILY ...]

Every solver gets the same start, the same bounds and the exact gradient, with its default settings.
"""

import argparse
import collections
import warnings
from collections.abc import Callable

import numpy as np
import scipy.optimize
from optimality_families import FAMILIES, Case
lazy import iminuit

import symdescent as sd
from symdescent.api.problem_builder import build_problem
from symdescent.solvers.core.problem import Problem

type Outcome = tuple[bool, np.ndarray, float]  # success, x and the cost

# Of the cost, relative to `Case.scale`. The peers' default stopping rules aim at fewer digits.
TOLERANCE, PEER_TOLERANCE = 1e-7, 1e-3


def solve_with_symdescent(case: Case) -> Outcome:
    result = sd.minimize(case.cost, case.start, data=case.data, wrt=list(case.start), bounds=case.bounds)
    return result.success, result.x, result.fun


def build_case_problem(case: Case) -> Problem:
    return build_problem(sd.Cost(case.cost, list(case.start)), case.start, case.data, bounds=case.bounds)


def solve_with_scipy(case: Case) -> Outcome:
    problem = build_case_problem(case)
    bounds = scipy.optimize.Bounds(problem.lower, problem.upper) if case.bounds else None
    result = scipy.optimize.minimize(
        problem.kernel.value_and_gradient, problem.start, jac=True, bounds=bounds
    )
    return result.success, result.x, result.fun


def solve_with_iminuit(case: Case) -> Outcome:
    problem = build_case_problem(case)
    kernel = problem.kernel
    start = problem.start if problem.size > 1 else [problem.start[0]]
    minuit = iminuit.Minuit(lambda x: kernel.value_and_gradient(x)[0], start, grad=kernel.gradient)
    minuit.limits = list(zip(problem.lower, problem.upper, strict=True))
    minuit.print_level = -1  # its errors would interrupt the table
    minuit.migrad()
    return minuit.valid, np.array(minuit.values), minuit.fval


def classify_outcome(case: Case, outcome: Outcome, tolerance: float) -> str:
    success, x, fun = outcome
    if not success:
        return "false failure" if case.is_solvable else "correct"
    minima = case.minima(x) if callable(case.minima) else case.minima
    is_minimum = any(abs(fun - minimum) <= tolerance * case.scale for minimum in minima)
    return "correct" if is_minimum else "false success"


def count_outcomes(
    family: str, solve: Callable[[Case], Outcome], tolerance: float, seed_count: int
) -> collections.Counter[str]:
    cases = (FAMILIES[family](np.random.default_rng(seed)) for seed in range(seed_count))
    return collections.Counter(classify_outcome(case, solve(case), tolerance) for case in cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seeds", type=int, default=100, help="problems in each family")
    parser.add_argument("--peers", action="store_true", help="also run SciPy and iminuit")
    arguments = parser.parse_args()
    solvers = {"symdescent": (solve_with_symdescent, TOLERANCE)}
    if arguments.peers:
        solvers |= {
            "SciPy": (solve_with_scipy, PEER_TOLERANCE),
            "iminuit": (solve_with_iminuit, PEER_TOLERANCE),
        }
    warnings.simplefilter("ignore")
    totals = {name: collections.Counter[str]() for name in solvers}

    def print_row(label: str, counts: list[collections.Counter[str]]) -> None:
        cells = (f"{count['false success']} / {count['false failure']}" for count in counts)
        print(f"| {label} | {counts[0].total()} | {' | '.join(cells)} |", flush=True)

    print("False successes / false failures\n")
    print(f"| Family | Problems | {' | '.join(solvers)} |\n{'|---' * (2 + len(solvers))}|")
    for family in arguments.families:
        counts = [count_outcomes(family, *solver, arguments.seeds) for solver in solvers.values()]
        for total, count in zip(totals.values(), counts, strict=True):
            total.update(count)
        print_row(family, counts)
    print_row("all", list(totals.values()))


if __name__ == "__main__":
    main()
