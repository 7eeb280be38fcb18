"""`Rule`, a first-order method that is defined by its update equations."""

import functools
import math
import numbers
from collections.abc import Iterable, Mapping

import sympy as sp

from symdescent.errors import Error
from symdescent.ir.index_form import make_scalar
from symdescent.ir.traversal import substitute_subexpressions
from symdescent.solvers.core.method import Method, SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.first_order import display_equations
from symdescent.solvers.first_order.equations import (
    COST_NAME,
    EPOCH_NAME,
    RUN_LENGTH_NAME,
    STEP_COUNT_NAME,
    Assignment,
    check_schedule_names_unshadowed,
    find_predefined_inputs,
    parse_schedule,
    parse_update_equations,
)
from symdescent.solvers.first_order.runs import UpdateRuleRun
from symdescent.solvers.first_order.sampling import BatchPlan
from symdescent.solvers.first_order.update_codegen import get_compiled_update

type Hyperparameter = float | str | sp.Expr  # a number, or an expression in k, epoch and K

# A schedule is validated before the run's length is known, so it takes a typical one.
_FIRST_STEP_VALUES = {STEP_COUNT_NAME: 1.0, EPOCH_NAME: 1.0, RUN_LENGTH_NAME: 1001.0}
_BATCH_LEGEND = (
    "Each batch is b of the n rows, drawn at random, and g is the mean of its row gradients. "
    "The loss is the part of the cost that reads a row, and the penalty is the rest."
)
_INPUT_DESCRIPTIONS = {
    COST_NAME: "J is the cost at θ, estimated from the same rows as g.",
    EPOCH_NAME: "epoch counts the passes over the rows, from 1.",
    RUN_LENGTH_NAME: "K is the number of steps at which the run ends.",
}


class Rule(Method):
    """A user-defined first-order method. It is compiled, and runs as fast as the built-in ones.

    The equations, as text or `sympy.Eq`, are applied in order, elementwise. `theta` is the parameter, `g` the
    gradient and `J` the cost. `k` counts steps and `epoch` epochs, from 1, and `K` is the run's length in
    steps. `sum`, `mean` and `norm` reduce over all entries. `state` holds the initial value of each variable
    that persists between steps. Other keywords are options: numbers, or expressions in k, epoch and K.

    >>> import symdescent as sd
    >>> steps = ["z = beta*z + g", "theta = theta - alpha*z"]
    >>> heavy_ball = sd.Rule(steps, state={"z": 0}, alpha=0.25, beta=0.5)
    >>> sd.minimize("x^2", {"x": 1}, method=heavy_ball, max_iter=3, tol=0).history.x.ravel()
    array([ 1.  ,  0.5 ,  0.  , -0.25])
    """

    supports_batches = True
    _default_batch_size: int | None = None  # None means all rows

    def __init__(
        self,
        equations: str | sp.Eq | Iterable[str | sp.Eq],
        /,
        state: Mapping[str, float] | Mapping[sp.Symbol, float] | None = None,
        name: str = "Rule",
        **options: Hyperparameter,
    ) -> None:
        self.name = str(name)
        if isinstance(equations, str) or not isinstance(equations, Iterable):
            equations = [equations]
        self._source_equations = tuple(equations)
        if not isinstance(state, Mapping | None):
            raise Error(f"state must map names to initial values, as in state={{'z': 0}}, not {state!r}.")
        self._state = {
            str(key): _validate_finite_number(f"The initial value of {key}", value)
            for key, value in (state or {}).items()
        }
        self._options = {key: parse_number_or_schedule(key, value) for key, value in options.items()}
        for equation in self._source_equations:
            if not isinstance(equation, str | sp.Eq):
                raise Error(
                    f"A rule's equations must be text or sympy.Eq, not {equation!r}. "
                    "If SymPy evaluated an equation to true or false, pass evaluate=False to sympy.Eq."
                )
        self._assignments = parse_update_equations(
            self._source_equations, tuple(self._state), tuple(self._options)
        )
        for key, option in self._options.items():
            if not isinstance(option, float):
                check_schedule_names_unshadowed(key, option, [*self._state, *self._options])

    def __repr__(self) -> str:
        options = "".join(f", {name}={format_option(value)}" for name, value in self._options.items())
        state = f", state={self._state}" if self._state else ""
        return f"{self.name}({list(self._source_equations)}{state}{options})"

    def _get_hyperparameters_for_display(self) -> Mapping[str, Hyperparameter]:
        return self._options

    @property
    def equations(self) -> list[sp.Eq]:
        """The equations of one step, exactly as they are compiled."""
        return [display_equations.build_assignment_equation(name, value) for name, value in self._assignments]

    @property
    def input_legend(self) -> str:
        """A sentence for each of J, epoch and K that the equations or the schedules read."""
        schedules = [Assignment(*item) for item in self._options.items() if isinstance(item[1], sp.Expr)]
        inputs = find_predefined_inputs((*schedules, *self._assignments), (*self._state, *self._options))
        return " ".join(text for name, text in _INPUT_DESCRIPTIONS.items() if name in inputs)

    @property
    def initial_learning_rate(self) -> float:
        """The option `alpha` at the first step."""
        return evaluate_at_first_step(self._options["alpha"])

    def compute_max_stable_rate(self, curvature: float) -> float | None:
        """The largest stable rate on a quadratic whose largest eigenvalue is `curvature`, if known."""
        return None

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        equations, values = self._assignments, {}
        for name, value in self._options.items():
            if isinstance(value, float):
                values[name] = value
            else:
                schedule, constants = _replace_schedule_floats_with_symbols(name, value)
                equations = (Assignment(name, schedule), *equations)
                values |= constants
        update = get_compiled_update(equations, tuple(self._state), tuple(values))
        run = UpdateRuleRun(self, problem, options, update, self._plan_minibatches(problem, options))
        run.set_options_and_initial_state(values | self._state)
        return run

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        option_equations = [
            display_equations.build_assignment_equation(name, value) for name, value in self._options.items()
        ]
        return display_equations.build_step_equations(
            self.equations, option_equations, self._plan_minibatches(problem, options), problem.is_bounded
        )

    def uses_minibatches(self, problem: Problem, options: SolverOptions) -> bool:
        return self._plan_minibatches(problem, options) is not None

    def list_legend_sentences(self, problem: Problem, options: SolverOptions) -> list[str]:
        """Define the symbols that no equation of the update rule assigns first."""
        sentences = [self.input_legend]
        if self.uses_minibatches(problem, options):
            sentences.append(_BATCH_LEGEND)
        if self._state:
            values = (f"{name} = {value:g}" for name, value in self._state.items())
            sentences.append(f"At the start, {', '.join(values)}.")
        return sentences

    def _plan_minibatches(self, problem: Problem, options: SolverOptions) -> BatchPlan | None:
        """Return None if each step uses all rows."""
        batch_size = options.batch_size or self._default_batch_size
        if batch_size is None and not options.replace:
            return None
        plan = BatchPlan(problem, options, batch_size)
        return plan if plan.is_random else None


def parse_number_or_schedule(name: str, value: object) -> float | sp.Expr:
    if isinstance(value, str | sp.Expr):
        schedule = parse_schedule(name, value)
        if not math.isfinite(evaluate_at_first_step(schedule)):
            raise Error(f"{name} = {schedule} is not finite at the first step, k = 1.")
        return float(schedule) if schedule.is_number else schedule
    return _validate_finite_number(name, value, ", or an expression in the step count such as '0.1/sqrt(k)'")


def evaluate_at_first_step(option: float | sp.Expr) -> float:
    return option if isinstance(option, float) else _evaluate_schedule_at_first_step(option)


def format_option(option: Hyperparameter | None) -> str:
    """Format an option as Python source."""
    return repr(sp.sstr(option, full_prec=False) if isinstance(option, sp.Expr) else option)


def _validate_finite_number(name: str, value: object, alternative: str = "") -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise Error(f"{name} must be a finite number{alternative}, not {value!r}.")
    return float(value)


@functools.lru_cache(maxsize=256)
def _evaluate_schedule_at_first_step(schedule: sp.Expr) -> float:
    values = {make_scalar(name): value for name, value in _FIRST_STEP_VALUES.items()}
    value = substitute_subexpressions(schedule, values).doit().evalf()
    return float(value) if value.is_Number else math.nan


@functools.lru_cache(maxsize=256)
def _replace_schedule_floats_with_symbols(name: str, schedule: sp.Expr) -> tuple[sp.Expr, dict[str, float]]:
    """Turn floats other than exponents into options, so "0.2/k" reuses the code compiled for "0.1/k"."""
    floats = schedule.atoms(sp.Float) - {power.exp for power in schedule.atoms(sp.Pow)}
    ordered_floats = dict.fromkeys(node for node in sp.preorder_traversal(schedule) if node in floats)
    symbols = {number: make_scalar(f"{name} {index}") for index, number in enumerate(ordered_floats)}
    values = {symbol.name: float(number) for number, symbol in symbols.items()}
    return substitute_subexpressions(schedule, symbols), values
