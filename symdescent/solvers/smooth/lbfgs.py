"""L-BFGS."""

import sympy as sp

from symdescent.autodiff import kernel_programs
from symdescent.solvers.core import rule_symbols as symbols
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions, validate_integer
from symdescent.solvers.core.rule_symbols import build_assignment, make_matrix_symbol, make_vector_symbol
from symdescent.solvers.smooth.line_search_run import DirectionStrategy
from symdescent.solvers.smooth.resumable_search import ResumableSearchRun

# The default memory keeps the two-loop recursion to a quarter of the cost of a gradient and its overhead.
_GRADIENT_OVERHEAD_FLOP_COUNT, _MAX_GRADIENT_FLOP_COUNT = 400_000, 8_000_000
_PAIR_FLOPS_PER_PARAMETER = 8
_MIN_DEFAULT_PAIR_COUNT, _MAX_DEFAULT_PAIR_COUNT = 10, 50
_LARGE_SIZE, _MIN_LARGE_PAIR_COUNT = 1000, 6  # fewer pairs where they no longer fit in the cache
_MAX_PAIR_COUNT, _MAX_STORED_STEP_VALUE_COUNT = 1000, 2**27  # limits on `memory`; the second is 2 GiB

# A run shrinks its decrement by about 35 factors of e. It has stalled after 4 times the mean steps for one.
_MAX_STALL_COUNT, _MAX_STALL_FRACTION = 10, 1 / 8


class LBFGS(Method):
    """Limited-memory BFGS (Liu and Nocedal, 1989), with a Wolfe line search and a diagonal initial matrix.

    It stores the last `memory` steps: by default 6 to 50, depending on the cost of a gradient.

    >>> import symdescent as sd
    >>> sd.minimize("(1 - a)^2 + 100*(b - a^2)^2", [-1.2, 1], method=sd.LBFGS()).x.round(8)
    array([1., 1.])
    """

    name = "L-BFGS"
    symbol_legend = (
        "g is the gradient, α comes from a line search, and B estimates the inverse of the Hessian."
    )

    def __init__(self, memory: int | None = None) -> None:
        self.memory = None if memory is None else validate_integer("memory", memory, 1)

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        return ResumableSearchRun(problem, options, build_lbfgs_strategy(problem, self.memory))

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        s, y, B, rho = (
            make_vector_symbol("s"),
            make_vector_symbol("y"),
            make_matrix_symbol("B"),
            sp.Symbol("rho"),
        )
        projector = sp.MatAdd(sp.Identity(symbols.parameter_count), -rho * s * y.T)
        return [
            build_assignment(s, -symbols.step_length * B * symbols.gradient),
            build_assignment(symbols.theta, sp.MatAdd(symbols.theta, s)),
            build_assignment(y, sp.MatAdd(make_vector_symbol("g_new"), -symbols.gradient)),
            build_assignment(rho, sp.Inverse(sp.MatMul(y.T, s))),
            build_assignment(B, sp.MatAdd(sp.MatMul(projector, B, sp.Transpose(projector)), rho * s * s.T)),
        ]


def build_lbfgs_strategy(problem: Problem, memory: int | None = None) -> DirectionStrategy:
    size, gradient = problem.size, problem.get_evaluator(kernel_programs.build_gradient_program)
    flop_count = gradient.requirements.flop_count
    pair_count = min(
        memory or _choose_curvature_pair_count(size, flop_count),
        max(_MIN_DEFAULT_PAIR_COUNT, _MAX_STORED_STEP_VALUE_COUNT // size),
        _MAX_PAIR_COUNT,
    )
    return DirectionStrategy(
        "symdescent.solvers.smooth.native.lbfgs:compute_lbfgs_direction",
        initial_evaluator=gradient,
        gradient_evaluator=gradient,
        curvature_evaluator=gradient,
        step_flop_count=2 * flop_count + _PAIR_FLOPS_PER_PARAMETER * pair_count * size,
        max_pair_count=pair_count,
        max_stall_count=_MAX_STALL_COUNT,
        max_stall_fraction=_MAX_STALL_FRACTION,
    )


def _choose_curvature_pair_count(size: int, gradient_flop_count: int) -> int:
    budget = min(gradient_flop_count + _GRADIENT_OVERHEAD_FLOP_COUNT, _MAX_GRADIENT_FLOP_COUNT) // 4
    affordable_count = min(_MAX_DEFAULT_PAIR_COUNT, 2 * size, budget // (_PAIR_FLOPS_PER_PARAMETER * size))
    return max(_MIN_LARGE_PAIR_COUNT if size > _LARGE_SIZE else _MIN_DEFAULT_PAIR_COUNT, affordable_count)
