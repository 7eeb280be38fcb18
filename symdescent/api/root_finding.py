"""`root`: solves a system of equations F(x) = 0."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import sympy as sp

from symdescent.api import binding
from symdescent.api.arguments import (
    BoundsLike,
    ColumnsLike,
    DataSource,
    NamedShapes,
    ShapesLike,
    StartLike,
    SymbolsLike,
    ValuesLike,
    parse_shapes,
    parse_symbol_names,
)
from symdescent.api.cost import Cost, CostLike
from symdescent.api.minimization import solve_with_progress_and_callback
from symdescent.api.problem_builder import build_problem_from_kernel, normalize_start_and_check_fixed
from symdescent.api.result import Result
from symdescent.api.solver_arguments import Callback
from symdescent.errors import Error
from symdescent.frontend import notation, parser
from symdescent.frontend.definitions import convert_to_expression_or_tuple, inline_definitions_into_equations
from symdescent.frontend.symbol_table import SymbolTable
from symdescent.ir.index_form import ExpressionBlock, IndexForm, build_sum, find_references
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.root.newton_raphson import NewtonRaphson
lazy from symdescent.api import verbose as verbose_output
lazy from symdescent.api.expansions import jacobian
lazy from symdescent.printing import document, run_layout

_SEQUENCE_TYPES = list | tuple | sp.MatrixBase | sp.Tuple


@dataclasses.dataclass(eq=False, repr=False)
class Root(Result):
    """A `Result` whose cost is ‖F‖. `equations` holds F, and `residuals` its value at x."""

    equations: tuple[sp.Expr, ...]
    residuals: np.ndarray

    _report_title: ClassVar[str] = "Root finding"

    def _build_document(self) -> document.Document:
        return [
            *run_layout.build_summary_blocks(self),
            *run_layout.build_update_rule_and_iterate_blocks(self),
        ]

    def _build_problem_sections(self) -> list[document.Section]:
        return _build_equation_and_jacobian_sections(self.equations, self.problem)


class RootProblem(NamedTuple):
    cost: Cost  # ‖F‖ in the user's notation
    problem: Problem
    blocks: tuple[ExpressionBlock, ...]  # the entries of F in index form


class _LoweredSystem(NamedTuple):
    norm_cost: Cost
    norm_form: IndexForm
    blocks: tuple[ExpressionBlock, ...]


def root(
    equations: CostLike | Sequence[CostLike] | sp.MatrixBase,
    start: StartLike | None = None,
    *,
    data: DataSource = None,
    bounds: BoundsLike | None = None,
    fixed: ValuesLike | None = None,
    safeguard: bool = True,
    max_iter: int | None = None,
    tol: float | None = None,
    stop: str | None = None,
    seed: int = 0,
    verbose: bool = False,
    callback: Callback | None = None,
    wrt: SymbolsLike | None = None,
    shapes: ShapesLike | None = None,
    columns: ColumnsLike | None = None,
) -> Root:
    """Solve F(x) = 0 by Newton's method, on the derived Jacobian.

    `equations` is an expression, an equation or a list of them, with as many entries in all as there are
    unknowns. `safeguard=False` takes the undamped step. The other keywords are those of `minimize`, and
    `stop="gradient"` tests ‖F‖.

    >>> import symdescent as sd
    >>> sd.root(["x^2 + y^2 = 25", "x - y = 1"], {"x": 5, "y": 1}).x.round(12)
    array([4., 3.])
    """
    equation_list = equations if isinstance(equations, _SEQUENCE_TYPES) else [equations]
    if not (system := _convert_to_residuals(tuple(map(_convert_to_text_or_sympy, equation_list)))):
        raise Error("There are no equations. Give one or a list, as in ['x + y = 3', 'x*y = 2'].")
    cost, problem, blocks = build_root_problem(system, start, data, columns, bounds, fixed, seed, wrt, shapes)
    method = NewtonRaphson(blocks, safeguard)
    if verbose:
        verbose_output.print_document(_build_equation_and_jacobian_sections(system, problem))
    outcome = solve_with_progress_and_callback(
        problem, method, SolverOptions(max_iter, tol, stop), verbose, callback
    )
    residuals = method.compute_residuals(problem, outcome.x)
    return Root(**vars(outcome), cost=cost, equations=system, residuals=residuals)._take_data_snapshot()


def build_root_problem(
    system: tuple[sp.Expr, ...],
    start: StartLike | None,
    data: DataSource,
    columns: ColumnsLike | None = None,
    bounds: BoundsLike | None = None,
    fixed: ValuesLike | None = None,
    seed: int = 0,
    wrt: SymbolsLike | None = None,
    shapes: ShapesLike | None = None,
) -> RootProblem:
    named_shapes = parse_shapes(shapes)
    table = _get_system_symbol_table(system, named_shapes)
    unknowns = None if wrt is None else parse_symbol_names(wrt)
    table.reject_unknown_or_size_parameters(unknowns or ())
    start = normalize_start_and_check_fixed(start, fixed)
    inputs = binding.bind_inputs(table, unknowns, data, start, columns, fixed)
    norm_cost, norm_form, blocks = _lower_system_to_residual_norm(inputs.request, unknowns, named_shapes)
    problem = build_problem_from_kernel(binding.build_kernel(norm_form, inputs), start, bounds, fixed, seed)
    return RootProblem(norm_cost, problem, blocks)


@functools.lru_cache(maxsize=256)
def _get_system_symbol_table(system: tuple[sp.Expr, ...], shapes: NamedShapes) -> SymbolTable:
    outputs = tuple((f"Equation {number}", residual) for number, residual in enumerate(system, 1))
    return binding.get_outputs_symbol_table(outputs, shapes)


@functools.lru_cache(maxsize=256)
def _lower_system_to_residual_norm(
    request: binding.LoweringRequest, wrt: tuple[str, ...] | None, shapes: NamedShapes
) -> _LoweredSystem:
    form = binding.lower_and_stabilize_outputs(request)
    stated_squares = []
    for name, residual in request.symbol_table.outputs.items():
        blocks = form.outputs[name]
        if any(expr != 0 and not find_references(expr) for expr, _ in blocks):
            raise Error(f"{name}, {residual} = 0, is the same for all values of the unknowns. Remove it.")
        is_array = isinstance(residual, sp.MatrixExpr) or len(blocks) > 1 or blocks[0].loops
        stated_squares.append((notation.norm(residual) if is_array else residual) ** 2)
    blocks = tuple(block for output in form.outputs.values() for block in output if block.expr != 0)
    if not blocks:
        raise Error("Every equation is 0 = 0, the same for all values of the unknowns.")
    norm = _build_sqrt_of_sum([build_sum(expr**2, *loops) for expr, loops in blocks])
    norm_cost = Cost(_build_sqrt_of_sum(stated_squares), wrt, dict(shapes))
    return _LoweredSystem(norm_cost, dataclasses.replace(form, expr=norm), blocks)


def _build_sqrt_of_sum(terms: Sequence[sp.Expr]) -> sp.Expr:
    return sp.Pow(sp.Add(*terms), sp.S.Half, evaluate=False)


def _convert_to_text_or_sympy(equation: CostLike) -> str | sp.Basic:
    if isinstance(equation, Cost):
        return equation.expr
    return equation if isinstance(equation, str) else convert_to_expression_or_tuple(equation)


@binding.cache_parsed_text(max_size=1024)
def _convert_to_residuals(sources: tuple[str | sp.Basic, ...]) -> tuple[sp.Expr, ...]:
    statements = [
        parser.parse_statements(source) if isinstance(source, str) else source for source in sources
    ]
    return tuple(map(_convert_to_residual, inline_definitions_into_equations(statements)))


def _convert_to_residual(equation: sp.Basic) -> sp.Expr:
    """F, from F or from left = right."""
    if isinstance(equation, sp.Eq):
        return equation.lhs - equation.rhs
    if not isinstance(equation, sp.Expr):
        raise Error(f"Expected an expression or an equation, not {equation}.")
    return equation


def _build_equation_and_jacobian_sections(
    system: tuple[sp.Expr, ...], problem: Problem
) -> list[document.Section]:
    has_arrays = any(problem.kernel.shapes.values())
    matrix = None if has_arrays else jacobian(list(system), list(problem.shapes))
    return run_layout.build_equation_sections(system, matrix)
