"""Nonlinear conjugate gradients."""

import sympy as sp

from symdescent.solvers.core import rule_symbols as symbols
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.rule_symbols import build_assignment, make_vector_symbol
from symdescent.solvers.smooth.lbfgs import build_lbfgs_strategy
from symdescent.solvers.smooth.resumable_search import ResumableSearchRun


class CG(Method):
    """Nonlinear conjugate gradients (Polak and Ribière, 1969), restarted where β would be negative.

    Its line search is exact on a quadratic, which it therefore minimises in d steps for d parameters.

    >>> import symdescent as sd
    >>> sd.minimize("(a - 1)^2 + 9*(a + b)^2", [3, 3], method=sd.CG(), max_iter=2).x.round(10)
    array([ 1., -1.])
    """

    name = "CG"
    symbol_legend = (
        "g is the gradient, p is the search direction, which starts as −g, and α comes from a line search."
    )

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        strategy = build_lbfgs_strategy(problem, memory=1)._replace(
            native_function="symdescent.solvers.smooth.native.nonlinear_cg:compute_cg_direction",
            max_pair_count=0,
            work_size=1 + problem.size,
        )
        return ResumableSearchRun(problem, options, strategy)

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        g, new_g, p, y = symbols.gradient, *map(make_vector_symbol, ("g_new", "p", "y"))
        beta = sp.Symbol("beta")
        return [
            build_assignment(symbols.theta, sp.MatAdd(symbols.theta, symbols.step_length * p)),
            build_assignment(y, sp.MatAdd(new_g, -g)),
            build_assignment(beta, sp.MatMul(sp.Inverse(sp.MatMul(g.T, g)), new_g.T, y)),
            build_assignment(p, sp.MatAdd(sp.Max(0, beta) * p, -new_g)),
        ]
