"""Compiles the equations of a rule to one native function, which applies one step to `x`.

    update(k, size, scalars, state, x, g)

`scalars` holds the options and every other value that all entries share. `state` has one row of `size` values
for each elementwise state. A small step is bound by its longest dependency chain, so every subexpression that
is independent of g and theta is hoisted out of the loop. A sum or a norm adds an earlier loop.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import sympy as sp
from sympy.printing.printer import Printer

from symdescent.backends.cpu import loader
from symdescent.backends.cpu.expression_printer import format_expression
from symdescent.frontend.notation import Aggregate, MeanOf, NormOf
from symdescent.ir.index_form import find_referenced_names, make_scalar
from symdescent.ir.traversal import map_arguments, rewrite_bottom_up, substitute_subexpressions
from symdescent.solvers.first_order.equations import (
    COST_NAME,
    EPOCH_NAME,
    GRADIENT_NAME,
    PARAMETER_NAME,
    RUN_LENGTH_NAME,
    STEP_COUNT_NAME,
    Assignment,
    find_predefined_inputs,
)

_SIGNATURE = "k: float, size: int, scalars: Floats, state: Floats, x: Floats, g: Floats"

# Options that the run supplies. A backquote keeps a name distinct from any that a rule can use.
ENTRY_COUNT_NAME, STEPS_PER_EPOCH_NAME = "`entry count", "`steps per epoch"


class CompiledUpdate:
    """Every value in the generated source has a numbered name, so no user-supplied name reaches it."""

    def __init__(
        self, equations: tuple[Assignment, ...], state_names: tuple[str, ...], option_names: tuple[str, ...]
    ) -> None:
        elementwise_names = _find_per_entry_variable_names(equations, state_names)
        self.elementwise_state_names = [name for name in state_names if name in elementwise_names]
        self._scalar_state_names = [name for name in state_names if name not in elementwise_names]
        inputs = find_predefined_inputs(equations, (*state_names, *option_names))
        self.reads_cost, self.reads_run_length = COST_NAME in inputs, RUN_LENGTH_NAME in inputs
        if self.reads_run_length:
            option_names += (RUN_LENGTH_NAME,)
        if EPOCH_NAME in inputs:
            option_names += (STEPS_PER_EPOCH_NAME,)
            epoch = sp.ceiling((make_scalar(STEP_COUNT_NAME) - 0.5) / make_scalar(STEPS_PER_EPOCH_NAME))
            equations = (Assignment(EPOCH_NAME, epoch), *equations)
        if any(value.has(Aggregate) for _, value in equations):
            option_names += (ENTRY_COUNT_NAME,)
        self._option_names = option_names
        self.is_stateful = bool(state_names) or any(
            STEP_COUNT_NAME in find_referenced_names(value) for _, value in equations
        )
        self._prologue_lines: list[str | _ReductionLoop] = []  # run once for each step
        self._loop_lines: list[str] = []  # run once for each entry
        self._loop_local_names: set[str] = set()
        self._recurrence_values: list[sp.Expr] = []  # the initial value and the ratio of each running product
        self._emit_equations(equations)
        self.load_function = functools.cache(
            lambda is_vectorized: loader.load_generated_function(
                self.generate_source(is_vectorized), "update"
            )
        )
        self._evaluate_recurrence_values: Callable[..., list[float]] = sp.lambdify(
            list(map(make_scalar, option_names)),
            self._recurrence_values,
            "math",
            dummify=True,
            docstring_limit=0,
        )

    def compute_initial_scalars(
        self, values: Mapping[str, float | np.ndarray], step_offset: int
    ) -> list[float]:
        """Return `scalars` after `step_offset` steps. `values` holds the options and the state."""
        options = [float(values[name]) for name in self._option_names]
        with np.errstate(all="ignore"):
            recurrence_values = self._evaluate_recurrence_values(*map(np.float64, options))
        if step_offset:
            for index, (product, ratio) in enumerate(itertools.batched(recurrence_values, 2, strict=True)):
                recurrence_values[2 * index] = _advance_running_product(product, ratio, step_offset)
        return [*options, *(float(values[name]) for name in self._scalar_state_names), *recurrence_values]

    def get_scalar_state(self, scalars: np.ndarray) -> dict[str, np.ndarray]:
        """The states that all entries share, by name."""
        state = scalars[len(self._option_names) :]
        return {name: state[index : index + 1] for index, name in enumerate(self._scalar_state_names)}

    def generate_source(self, is_vectorized: bool) -> str:
        """The vectorised loop also updates the padding of each array."""
        view = "padded_view" if is_vectorized else "view"
        lines = [
            f"def update({_SIGNATURE}) -> None:",
            f"parameters, gradient, state_rows = {view}(x, 1), {view}(g, 1), {view}(state, size, 1)",
        ]
        for line in self._prologue_lines:
            lines += [line] if isinstance(line, str) else line.format_lines(is_vectorized)
        lines += _format_loop("size", self._loop_lines, is_vectorized)
        return "\n    ".join(lines) + "\n"

    def _emit_equations(self, equations: tuple[Assignment, ...]) -> None:
        scalar_names = (*self._option_names, *self._scalar_state_names)
        scalar_locations = {name: f"scalars[{index}]" for index, name in enumerate(scalar_names)}
        state_locations = {
            name: f"state_rows[{row}, i]" for row, name in enumerate(self.elementwise_state_names)
        }
        loop_locations = {PARAMETER_NAME: "parameters[i]", GRADIENT_NAME: "gradient[i]", **state_locations}
        current_values = {
            make_scalar(name): self._emit_assignment(location, is_elementwise=name in loop_locations)
            for name, location in (scalar_locations | loop_locations).items()
        }
        if self.reads_cost:  # the cost lies just before its gradient
            current_values[make_scalar(COST_NAME)] = self._emit_assignment("g[-1]", is_elementwise=False)
        entry_count = current_values.get(make_scalar(ENTRY_COUNT_NAME))
        for name, value in equations:
            expr = substitute_subexpressions(self._replace_powers_with_recurrences(value), current_values)
            expr = rewrite_bottom_up(expr, lambda node: self._emit_if_aggregate(node, entry_count))
            current_values[make_scalar(name)] = self._emit_expression(self._hoist_loop_invariants(expr))
        self._loop_lines.append(f"parameters[i] = {current_values[make_scalar(PARAMETER_NAME)]}")
        for name, location in state_locations.items():
            self._loop_lines.append(
                _format_subnormal_flushing_store(location, current_values[make_scalar(name)])
            )
        for name in self._scalar_state_names:
            self._prologue_lines.append(
                _format_subnormal_flushing_store(scalar_locations[name], current_values[make_scalar(name)])
            )

    def _create_local_variable(self) -> sp.Symbol:
        """For the next line."""
        return _LocalVariable(f"value {len(self._prologue_lines) + len(self._loop_lines)}", real=True)

    def _emit_assignment(self, source: str, is_elementwise: bool) -> sp.Symbol:
        symbol = self._create_local_variable()
        if is_elementwise:
            self._loop_lines.append(f"{symbol} = {source}")
            self._loop_local_names.add(symbol.name)
        else:
            self._prologue_lines.append(f"{symbol} = {source}")
        return symbol

    def _is_elementwise(self, expr: sp.Basic) -> bool:
        return not find_referenced_names(expr).isdisjoint(self._loop_local_names)

    def _emit_expression(self, expr: sp.Expr) -> sp.Symbol:
        return self._emit_assignment(format_expression(expr, str), self._is_elementwise(expr))

    def _emit_if_aggregate(self, node: sp.Expr, entry_count: sp.Symbol) -> sp.Expr:
        if not isinstance(node, Aggregate):
            return node
        operand = node.args[0]
        if not isinstance(node, NormOf):
            total = self._emit_reduction("add", operand, entry_count)
            return total / entry_count if isinstance(node, MeanOf) else total
        # Dividing by the largest entry prevents overflow and underflow of the powers.
        order, magnitude = node.args[2], self._emit_expression(sp.Abs(operand, evaluate=False))
        largest = self._emit_reduction("max", magnitude, entry_count)
        inverse = self._emit_assignment(f"1.0 / max({largest}, {sys.float_info.min!r})", is_elementwise=False)
        scaled = self._emit_expression(magnitude * inverse)
        root = self._emit_expression(self._emit_reduction("add", scaled**order, entry_count) ** (1 / order))
        return self._emit_assignment(f"{root} / {inverse}", is_elementwise=False)

    def _emit_reduction(self, operation: str, operand: sp.Expr, entry_count: sp.Symbol) -> sp.Symbol:
        """Its loop repeats the elementwise lines so far, which store nothing. LLVM drops the unused ones."""
        term = self._emit_expression(self._hoist_loop_invariants(operand))
        result = self._create_local_variable()
        loop = _ReductionLoop(operation, result, term, entry_count, tuple(self._loop_lines))
        self._prologue_lines.append(loop)
        return result

    def _hoist_loop_invariants(self, expr: sp.Expr) -> sp.Expr:
        """Emit the loop-invariant factors and terms of `expr` in the prologue, and return the remainder."""
        if not expr.args or expr.is_number or not self._is_elementwise(expr):
            return expr
        if expr.is_Mul or expr.is_Add:
            invariant = expr.func(*(operand for operand in expr.args if not self._is_elementwise(operand)))
            operands = [
                self._hoist_loop_invariants(operand) for operand in expr.args if self._is_elementwise(operand)
            ]
            return expr.func(self._emit_expression(invariant) if invariant.args else invariant, *operands)
        return map_arguments(expr, self._hoist_loop_invariants)

    def _replace_powers_with_recurrences(self, expr: sp.Expr) -> sp.Expr:
        """Strength reduction: replace each power such as beta**k by a running product."""
        step_count, products = make_scalar(STEP_COUNT_NAME), {}
        for power in sorted(expr.atoms(sp.Pow), key=str):
            offset, linear_term = power.exp.expand().as_independent(step_count, as_Add=True)
            coefficient = linear_term / step_count
            constants = sp.Tuple(power.base, offset, coefficient)
            depends_only_on_options = find_referenced_names(constants) <= set(self._option_names)
            is_polynomial = not constants.has(sp.Function, sp.Pow)
            if coefficient != 0 and depends_only_on_options and is_polynomial and not power.base.is_negative:
                index = len(self._option_names) + len(self._scalar_state_names) + len(self._recurrence_values)
                self._recurrence_values += [power.base ** (offset + coefficient), power.base**coefficient]
                product = products[power] = self._emit_assignment(f"scalars[{index}]", is_elementwise=False)
                next_product = self._emit_assignment(
                    f"{product} * scalars[{index + 1}]", is_elementwise=False
                )
                self._prologue_lines.append(
                    _format_subnormal_flushing_store(f"scalars[{index}]", next_product)
                )
        return substitute_subexpressions(expr, products)


class _LocalVariable(sp.Symbol):
    """A generated variable. The space in its name distinguishes it from an unquoted name in the rule."""

    def _sympystr(self, printer: Printer) -> str:
        return self.name.replace(" ", "_")


class _ReductionLoop(NamedTuple):
    operation: str  # "add", or "max" of nonnegative terms
    result: sp.Symbol
    term: sp.Symbol
    entry_count: sp.Symbol  # excludes the padding
    body_lines: tuple[str, ...]

    def format_lines(self, is_vectorized: bool) -> list[str]:
        total = f"partial_{self.result}"
        term = f"mask_lanes(i, {self.term}, 0.0)" if is_vectorized else self.term
        combined = f"{total} + {term}" if self.operation == "add" else f"select_larger({total}, {term})"
        body_lines = [*self.body_lines, f"{total} = {combined}"]
        return [
            f"{total} = {'broadcast(0.0)' if is_vectorized else '0.0'}",
            *_format_loop(f"int({self.entry_count})", body_lines, is_vectorized),
            f"{self.result} = {f'reduce_{self.operation}({total})' if is_vectorized else total}",
        ]


def _format_loop(count: str, body_lines: Iterable[str], is_vectorized: bool) -> list[str]:
    if is_vectorized:
        header = [f"for start in range(0, {count}, LANES):", f"    i = lanes(start, {count})"]
    else:
        header = [f"for i in range({count}):"]
    return [*header, *(f"    {line}" for line in body_lines)]


def _advance_running_product(product: float, ratio: float, step_count: int) -> float:
    """Repeat the multiplications of `step_count` steps, so that the result has the same round-off error."""
    with np.errstate(all="ignore"):
        if abs(product * np.float64(ratio) ** step_count) < sys.float_info.min:
            return 0.0
    return math.prod(itertools.repeat(float(ratio), step_count), start=float(product))


@functools.lru_cache(maxsize=256)
def get_compiled_update(
    equations: tuple[Assignment, ...], state_names: tuple[str, ...], option_names: tuple[str, ...]
) -> CompiledUpdate:
    return CompiledUpdate(equations, state_names, option_names)


def _find_per_entry_variable_names(
    equations: tuple[Assignment, ...], state_names: tuple[str, ...]
) -> set[str]:
    """Return the names that depend on theta or g, directly or through earlier steps, outside aggregates."""
    names = {PARAMETER_NAME, GRADIENT_NAME}
    for _ in range(len(state_names) + 1):
        for name, value in equations:
            scalars = {node: sp.Dummy() for node in value.atoms(Aggregate)}
            if find_referenced_names(substitute_subexpressions(value, scalars)) & names:
                names.add(name)
    return names


def _format_subnormal_flushing_store(location: str, value: sp.Expr) -> str:
    """Flush subnormals to zero: a decaying average would otherwise stay subnormal, which is slow."""
    return f"{location} = where(abs({value}) < {sys.float_info.min!r}, 0.0, {value})"
