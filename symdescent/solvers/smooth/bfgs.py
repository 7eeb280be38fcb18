"""BFGS with a dense inverse Hessian."""

import sympy as sp

from symdescent.errors import Error
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.smooth.lbfgs import LBFGS, build_lbfgs_strategy
from symdescent.solvers.smooth.resumable_search import ResumableSearchRun

_MAX_PARAMETER_COUNT = 10_000  # the matrix then takes 800 MB
_UPDATE_FLOPS_PER_ENTRY = 8


class BFGS(Method):
    """The quasi-Newton method of Broyden, Fletcher, Goldfarb and Shanno (1970), with a Wolfe line search.

    It stores the whole estimate of the inverse Hessian: d² numbers for d parameters.

    >>> import symdescent as sd
    >>> sd.minimize("(1 - a)^2 + 100*(b - a^2)^2", [-1.2, 1], method=sd.BFGS()).x.round(8)
    array([1., 1.])
    """

    name = "BFGS"
    symbol_legend = LBFGS.symbol_legend

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        size = problem.size
        if size > _MAX_PARAMETER_COUNT:
            raise Error(
                f"BFGS stores a dense matrix, so it takes at most {_MAX_PARAMETER_COUNT:,} parameters, "
                f"not {size:,}. Use method='lbfgs'."
            )
        strategy = build_lbfgs_strategy(problem, memory=1)
        strategy = strategy._replace(
            native_function="symdescent.solvers.smooth.native.bfgs:compute_bfgs_direction",
            step_flop_count=strategy.step_flop_count + _UPDATE_FLOPS_PER_ENTRY * size**2,
            max_pair_count=0,
            work_size=size + size**2,
        )
        return ResumableSearchRun(problem, options, strategy)

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        return LBFGS().build_update_rule(problem, options)
