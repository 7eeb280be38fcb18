"""What `verbose=True` prints before and after a run."""

from symdescent.api.cost import Cost
from symdescent.api.result import specialize_cost_to_problem_shapes
from symdescent.printing import run_layout
from symdescent.printing.document import Document, Section
from symdescent.printing.terminal import print_paragraphs
from symdescent.printing.text_document import render_text
from symdescent.printing.update_rule_layout import build_update_rule
from symdescent.solvers.core.method import Method
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.result import SolverResult
from symdescent.solvers.first_order.rule import Rule
from symdescent.solvers.smooth.newton import Newton


def print_document(blocks: Document, end: str = "\n\n") -> None:
    print_paragraphs(render_text(blocks), end=end)


def print_derivation(cost: Cost, problem: Problem, method: Method, options: SolverOptions) -> None:
    """Derive the derivative on which `method` steps."""
    of = "hessian" if isinstance(method, Newton) else "gradient"
    if isinstance(method, Rule) and method.uses_minibatches(problem, options):
        of = "row gradient"
    print_paragraphs(specialize_cost_to_problem_shapes(cost, problem).derivation(of).text(update=False))


def print_update_rule(method: Method, problem: Problem, options: SolverOptions) -> None:
    rule = build_update_rule(method, problem, options)
    print_document([Section(f"Update rule ({method.name})", [rule])])


def print_iterates(result: SolverResult) -> None:
    print_document([Section("Iterates", [run_layout.build_iterate_table(result)])])


def print_summary(result: SolverResult) -> None:
    print_document(run_layout.build_summary_blocks(result), end="\n")
