"""Levenberg-Marquardt and the direct solve of a linear least-squares problem, as methods for the driver."""

import dataclasses
import functools

import numpy as np
import sympy as sp

from symdescent.analysis.least_squares import find_sum_of_squares
from symdescent.autodiff import kernel_programs
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm, get_reference_name
from symdescent.runtime.kernel import Kernel
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.core.status import OptimalityResult, Status
from symdescent.solvers.least_squares import state
from symdescent.solvers.least_squares.residuals import (
    count_residuals,
    get_sum_of_squares,
    has_only_numpy_data,
    is_row_separable,
    subsample_problem_rows,
)
from symdescent.solvers.least_squares.workspace import JacobianMode, LMWorkspace
from symdescent.solvers.optimality.identifiability import MAX_CERTIFIED_CONDITION_NUMBER, NO_MINIMUM_HINT
from symdescent.solvers.run_loop import run_method
lazy from symdescent.solvers.smooth.newton import Newton

MAX_PARAMETER_COUNT = 2048  # the six workspace matrices of this order take 200 MB
DEFAULT_MAX_STEP_COUNT = 5000
STRICT_MINIMUM = OptimalityResult(
    Status.CONVERGED,
    "The gradient is zero within tolerance, and the Hessian is positive definite.",
    is_certified=True,
)

_STATUS_HINTS: dict[str, str] = {
    Status.UNBOUNDED: NO_MINIMUM_HINT,
    Status.MAX_ITER: "Increase max_iter, or start closer to the minimum.",
    Status.STALLED: "Try another start, or add bounds.",
    Status.SADDLE: "Try another start.",
}
_SYMBOL_LEGEND = "θ is the parameter vector, r the residual vector, and A the Jacobian ∂r/∂θ."
_MAX_REFINEMENT_COUNT = 8  # steps of iterative refinement after a direct solve
_MAX_GRAM_CONDITION_NUMBER = 3e3  # up to here, (JᵀJ)⁻¹ computed from JᵀJ has 9 correct digits
_MAX_JACOBIAN_SIZE = 2**22  # entries; 32 MB
_MAX_FALLBACK_COST_RATIO = 0.999  # a Newton fallback that achieves less is not repeated
_RELATIVE_NORM_TOLERANCE = 1e-12  # the round-off error of ‖r‖
_RESIDUAL_ROUNDOFF = 1e-14  # relative to the terms that cancel in the residuals

# The warm start on large data.
_SAMPLE_ROW_COUNT = 8192
_MIN_SAMPLE_ROWS_PER_PARAMETER = 64
_MAX_SAMPLE_STEP_COUNT = 200
_MAX_HESSIAN_DEVIATION = 0.3  # below this, Gauss-Newton converges fast enough without the exact Hessian
_SAMPLING_ERROR_MARGIN = 10  # a sample's minimum is expected to undercut the true one by d/n, relatively


class LM(Method):
    """Levenberg-Marquardt, for a cost that is a sum of squares in any notation.

    Each step minimizes the linearized residuals within a trust region, by a QR factorization (Moré, 1978).

    >>> import symdescent as sd
    >>> result = sd.minimize("(1 - a)^2 + 100*(b - a^2)^2", [-1.2, 1], method=sd.LM())
    >>> result.status, result.x.round(12).tolist()
    ('converged', [1.0, 1.0])
    """

    name = "Levenberg-Marquardt"
    solves_profiles = True
    symbol_legend = (
        f"{_SYMBOL_LEGEND} D is a diagonal scaling, and the damping μ ≥ 0 keeps the step in a trust region."
    )

    def start_run(self, problem: Problem, options: SolverOptions) -> LeastSquaresRun:
        if not is_sum_of_squares(problem.kernel):
            raise Error(
                f"{self.name} needs a sum of squares with no negative weight, and this cost is not written "
                "as one. Use method='auto' or 'newton'."
            )
        if problem.size > MAX_PARAMETER_COUNT:
            raise Error(
                f"{self.name} factors a dense matrix, and {problem.size} parameters exceed its limit of "
                f"{MAX_PARAMETER_COUNT}. Use method='auto' or 'lbfgs'."
            )
        return LeastSquaresRun(problem, options)

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        theta, r, A, D = _make_update_rule_symbols()
        step = sp.Inverse(sp.MatAdd(A.T * A, sp.Symbol("mu") * D)) * A.T * r
        return [sp.Eq(theta, sp.MatAdd(theta, -step), evaluate=False)]


class DirectLeastSquares(LM):
    """One Gauss-Newton step with iterative refinement, which solves a linear least-squares problem."""

    name = "Gauss-Newton"
    symbol_legend = f"{_SYMBOL_LEGEND} A is constant, so this step solves the normal equation directly."

    def start_run(self, problem: Problem, options: SolverOptions) -> LeastSquaresRun:
        squares = find_sum_of_squares(problem.kernel.form)
        if squares is None or not squares.is_linear:
            raise Error(
                "A direct solve needs a sum of squares of residuals that are linear in the parameters. "
                "Use method='auto'."
            )
        return super().start_run(problem, options)

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        theta, r, A, _ = _make_update_rule_symbols()
        return [sp.Eq(theta, sp.MatAdd(theta, -sp.Inverse(A.T * A) * A.T * r), evaluate=False)]


def _make_update_rule_symbols() -> list[sp.MatrixSymbol]:
    """The parameters, the residuals, their Jacobian, and the diagonal of AᵀA."""
    m, d = sp.symbols("m d", integer=True, positive=True)
    shapes = {"theta": (d, 1), "r": (m, 1), "A": (m, d), "D": (d, d)}
    return [sp.MatrixSymbol(name, *shape) for name, shape in shapes.items()]


class LeastSquaresRun(SolverRun):
    max_iter = DEFAULT_MAX_STEP_COUNT
    is_verified = False  # whether the latest optimality check found the iteration converged

    def __init__(self, problem: Problem, options: SolverOptions) -> None:
        is_linear = get_sum_of_squares(problem.kernel).is_linear
        if is_linear:  # any start works, and validating one would take a pass over the data
            problem = problem.copy_with_start(problem.clip_to_bounds(problem.zero_filled_start))
        super().__init__(problem, options)
        self.workspace = self._create_workspace(None)
        self.workspace.restart_at(problem.start)
        evaluator = self.workspace.evaluator
        self.step_flop_count = 4 * (evaluator.requirements.flop_count + problem.size * evaluator.output_size)
        self._needs_warm_start = self.workspace.jacobian_mode == "gram" and not is_linear
        self._needs_direct_solve = is_linear and not problem.is_bounded
        self._can_fall_back = True

    def advance_chunk(self) -> None:
        progress = self.progress
        if self._needs_warm_start and progress.chunk_end > 0 and self._evaluate_point_and_test_if_running():
            self._needs_warm_start = False
            self._warm_start_from_row_sample()
        if (
            self._needs_direct_solve
            and self._evaluate_point_and_test_if_running()
            and progress.should_continue
        ):
            self._needs_direct_solve = False
            self._solve_linear_least_squares()
        status = self.workspace.take_steps(progress.chunk_end - max(progress.nit, 0))
        if status != state.RUNNING and self._try_switch_to_qr():  # JᵀJ may overflow where J does not
            self.workspace.take_steps(0)
        elif status == state.NOT_FINITE:
            raise self._make_nonfinite_start_error()
        elif status != state.RUNNING and progress.status == Status.RUNNING:
            if self.options.tol != 0 and not self.options.stop:
                progress.status = Status.CONVERGED if status == state.CONVERGED else Status.STALLED
            elif progress.should_continue:  # the options ask for more steps, so record a zero step
                x = progress.last_x
                gradient = self.problem.compute_value_and_gradient(x)[1]
                progress.record_iterate(progress.nit + 1, x, progress.fun, gradient)

    def check_optimality(self, x: np.ndarray) -> OptimalityResult | None:
        self.is_verified = self.workspace.state.status == state.CONVERGED
        if not self.is_verified:
            return None
        is_certified = self.workspace.state.condition_number < MAX_CERTIFIED_CONDITION_NUMBER
        return STRICT_MINIMUM._replace(is_certified=is_certified)

    def try_resume(self, rejection: OptimalityResult) -> bool:
        """Where JᵀJ is singular or far from the Hessian, take a whole run of Newton's method as one step."""
        progress, x = self.progress, rejection.better_point
        if self._can_fall_back and rejection.status != Status.UNBOUNDED:
            problem = self.problem.copy_with_start(progress.last_x if x is None else x)
            result = run_method(problem, Newton(), SolverOptions(tol=self.options.tol))
            if result.status == Status.INTERRUPTED:
                raise KeyboardInterrupt
            x = result.x
            self._can_fall_back = result.fun < _MAX_FALLBACK_COST_RATIO * progress.fun
        if x is None or np.array_equal(x, progress.last_x):
            return False
        return self._move_unless_cost_increases(x)

    def get_status_hint(self, status: str) -> str:
        return _STATUS_HINTS.get(status, "")

    def _evaluate_point_and_test_if_running(self) -> bool:
        """Evaluate and record the current point if necessary, and return whether the iteration continues."""
        return self.workspace.take_steps(0) == state.RUNNING

    def _move_unless_cost_increases(self, x: np.ndarray) -> bool:
        """Make `x` the next iterate, unless the cost is higher there."""
        workspace, origin = self.workspace, self.workspace.x.copy()
        roundoff = _RESIDUAL_ROUNDOFF * workspace.get_linearization().cancelling_term_norm
        max_cost = (np.sqrt(workspace.state.cost) * (1 + _RELATIVE_NORM_TOLERANCE) + roundoff) ** 2
        workspace.restart_at(x)
        workspace.state.radius = 0.0
        if self._evaluate_point_and_test_if_running() and workspace.state.cost <= max_cost:
            workspace.state.step_count += 1
            workspace.take_steps(0)  # records the iterate
            return True
        workspace.restart_and_evaluate_at(origin)
        return False

    def _create_workspace(self, jacobian_mode: JacobianMode | None) -> LMWorkspace:
        kernel = self.problem.kernel
        workspace = LMWorkspace(self.problem, jacobian_mode)
        workspace.attach_progress(self.progress)
        if get_sum_of_squares(kernel).constant is not sp.S.Zero:
            workspace.state.constant = _evaluate_constant_term(kernel)
        return workspace

    def _solve_linear_least_squares(self) -> None:
        """Record the solve and its iterative refinement as one step."""
        self.workspace.attach_progress(None)
        status = self.workspace.take_steps(_MAX_REFINEMENT_COUNT)
        while self._try_switch_to_qr():
            status = self.workspace.take_steps(_MAX_REFINEMENT_COUNT)
        workspace, record = self.workspace, self.workspace.state
        if status == state.INCONCLUSIVE:
            self._move_to_minimum_norm_solution()
            workspace.take_steps(_MAX_REFINEMENT_COUNT)
        workspace.attach_progress(self.progress)
        record.step_count = int((workspace.x != self.problem.start).any())
        if record.step_count:
            gradient = workspace.get_linearization().gradient
            self.progress.record_iterate(1, workspace.x, record.cost + record.constant, gradient)

    def _try_switch_to_qr(self) -> bool:
        jacobian_mode = self._select_qr_fallback_mode()
        if jacobian_mode is None:
            return False
        previous = self.workspace
        self.workspace = self._create_workspace(jacobian_mode)
        self.workspace.restart_at(previous.x)
        self.workspace.state.step_count = previous.state.step_count
        self.workspace.state.progress = previous.state.progress
        return True

    def _select_qr_fallback_mode(self) -> JacobianMode | None:
        """A mode that uses QR, if the Jacobian is too ill-conditioned for JᵀJ and the data allow one."""
        kernel, record = self.problem.kernel, self.workspace.state
        if self.workspace.jacobian_mode != "gram" or not has_only_numpy_data(kernel):
            return None
        is_inconclusive = record.status != state.CONVERGED
        if is_row_separable(kernel):
            is_ill_conditioned = record.condition_number > _MAX_GRAM_CONDITION_NUMBER
            return "streamed" if is_inconclusive or is_ill_conditioned else None
        return "stored" if is_inconclusive and _can_store_jacobian(kernel) else None

    def _warm_start_from_row_sample(self) -> None:
        """On large data, take the first step to the minimum for a sample of the rows."""
        sample = subsample_problem_rows(self.problem, _SAMPLE_ROW_COUNT)
        is_too_small = _MIN_SAMPLE_ROWS_PER_PARAMETER * sample.size > _SAMPLE_ROW_COUNT
        if sample is self.problem or is_too_small or self.progress.status != Status.RUNNING:
            return
        trial = LMWorkspace(sample)
        initial_cost = trial.restart_and_evaluate_at(self.workspace.x)
        if trial.take_steps(_MAX_SAMPLE_STEP_COUNT) != state.CONVERGED:
            return
        self.workspace.state.is_gauss_newton_accurate = trial.state.hessian_deviation < _MAX_HESSIAN_DEVIATION
        # Keep a start that is already within the sampling error of the minimum.
        if initial_cost > trial.state.cost * (1 + _SAMPLING_ERROR_MARGIN * sample.size / _SAMPLE_ROW_COUNT):
            self._move_unless_cost_increases(trial.x)

    def _move_to_minimum_norm_solution(self) -> None:
        """Move to the solution of a rank-deficient linear problem that is nearest to the start."""
        x = self.workspace.x
        spectrum = self.workspace.get_linearization().compute_scaled_svd(np.zeros(len(x), bool))
        null_vectors = spectrum.singular_vectors[:, spectrum.singular_values <= self.workspace.rank_tolerance]
        null_space = np.linalg.qr(null_vectors / spectrum.column_norms[:, None])[0]
        if null_space.size:
            self._move_unless_cost_increases(x - null_space @ (null_space.T @ (x - self.problem.start)))

    def _make_nonfinite_start_error(self) -> Error:
        kernel, x = self.problem.kernel, self.workspace.x
        row = _find_nonfinite_residual_index(kernel, x) if has_only_numpy_data(kernel) else None
        subject = "A residual, its derivative or the square of either"
        if row is not None:
            subject = f"Residual {row} (counting from 0), or its derivative,"
        hint = "Check the data against the domain of functions such as log, and rescale huge values."
        if not get_sum_of_squares(kernel).is_linear:
            hint = f"Start where it is finite, or omit the start. {hint}"
        return Error(f"{subject} is not finite at the start, {self.problem.format_point(x)}. {hint}")


def _can_store_jacobian(kernel: Kernel) -> bool:
    return count_residuals(kernel) * kernel.size <= _MAX_JACOBIAN_SIZE


def _find_nonfinite_residual_index(kernel: Kernel, x: np.ndarray) -> int | None:
    residuals = get_sum_of_squares(kernel).residuals
    if _can_store_jacobian(kernel):  # 0·log(0) is not finite in the derivative alone
        evaluator = kernel.create_evaluator(kernel_programs.build_jacobian_program, residuals)
        is_finite = np.isfinite(evaluator(x)).reshape(1 + len(x), -1).all(axis=0)
    else:
        is_finite = np.isfinite(
            kernel.create_evaluator(kernel_programs.build_expression_values_program, residuals)(x)
        )
    return None if is_finite.all() else int(is_finite.argmin())


def is_sum_of_squares(kernel: Kernel) -> bool:
    """Whether the cost is written as a sum of squares, with no negative weight on these data."""
    squares = find_sum_of_squares(kernel.form)
    if squares is None or not squares.weights:
        return squares is not None
    bases = [factor.as_base_exp()[0] for block in squares.weights for factor in sp.Mul.make_args(block.expr)]
    if all(_is_trivially_nonnegative(base, kernel) for base in bases):
        return True
    if not has_only_numpy_data(kernel):
        return False
    evaluator = kernel.create_evaluator(kernel_programs.build_expression_values_program, squares.weights)
    return bool((evaluator(np.zeros(kernel.size)) >= 0).all())


def _is_trivially_nonnegative(factor: sp.Expr, kernel: Kernel) -> bool:
    if (factor.is_Symbol and not factor.is_integer) or factor.is_Indexed:
        name = get_reference_name(factor)
        return name in kernel.form.sizes or bool(kernel.values[name].min() >= 0)
    return bool(factor.is_Number and factor > 0)


def _evaluate_constant_term(kernel: Kernel) -> float:
    constant = get_sum_of_squares(kernel).constant
    if constant.is_number:
        return float(constant)
    return kernel.create_kernel_for_form(_build_constant_term_form(kernel.form, constant)).value(
        np.zeros(kernel.size)
    )


@functools.lru_cache(maxsize=256)
def _build_constant_term_form(form: IndexForm, constant: sp.Expr) -> IndexForm:
    return dataclasses.replace(form, expr=constant)
