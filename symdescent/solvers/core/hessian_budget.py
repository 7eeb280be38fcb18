"""When a dense Hessian is worth its memory and time."""

from symdescent.autodiff import kernel_programs
from symdescent.solvers.core.problem_definition import ProblemDefinition

MAX_CHEAP_HESSIAN_SIZE = 128  # parameters up to which the Hessian is always used
MAX_DENSE_HESSIAN_SIZE = 1000  # parameters above which Hessian-vector products replace it
_MAX_HESSIAN_FLOP_COUNT = 2e10  # a few seconds, estimated as one gradient for each parameter


def is_hessian_affordable(problem: ProblemDefinition) -> bool:
    if problem.size <= MAX_CHEAP_HESSIAN_SIZE:
        return True
    if problem.size > MAX_DENSE_HESSIAN_SIZE:
        return False
    gradient = problem.get_evaluator(kernel_programs.build_gradient_program)
    return problem.size * gradient.requirements.flop_count <= _MAX_HESSIAN_FLOP_COUNT
