"""Formats a derivation as text, as LaTeX and for a notebook."""

import functools
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import sympy as sp

from symdescent.derivation.nodes import KroneckerDeltaEntry
from symdescent.derivation.row_gradient import build_row_cost_derivatives
from symdescent.derivation.stated_cost import StatedCost, parse_written_order_of_summands
from symdescent.derivation.steps import DerivationBuilder
from symdescent.derivation.symbolic_derivatives import get_symbolic_derivatives
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm
from symdescent.printing.function_notation import list_function_notation_notes
from symdescent.printing.latex import format_latex, wrap_latex, wrap_latex_with_indent
from symdescent.printing.layout import PrintContext
from symdescent.printing.terminal import LINE_WIDTH, escape_for_stdout
from symdescent.printing.unicode import format_unicode, measure_display_width, wrap_formula

_RULE_COLUMN_WIDTH = 26  # in a terminal
_LATEX_LINE_WIDTH, _LATEX_BRANCH_WIDTH = 56, 48  # in glyphs, leaving room for the rule
_LATEX_RULE_WIDTH, _NOTEBOOK_NOTE_WIDTH = 70, 80
_DERIVATIVE_ORDERS = {"gradient": 1, "hessian": 2, "row gradient": 1}
_KRONECKER_DELTA_NOTE = "A Kronecker delta is 1 where its two subscripts are equal, and otherwise 0."
_ROW_GRADIENT_NOTE = "The whole cost is the mean of the rows' costs. One row of a matrix stands as a column."
_get_derivation_builder = functools.lru_cache(maxsize=64)(DerivationBuilder)


class _EquationChain(NamedTuple):
    """lhs = a = b, by one rule."""

    lhs: sp.Expr
    right_sides: list[sp.Expr]
    is_update: bool
    is_continuation: bool  # has the same lhs as the previous chain


def build_print_context(
    user_names: Iterable[str], ranges: list[sp.Tuple], stated: StatedCost | None
) -> PrintContext:
    indices = [index for index, _, _ in ranges]
    implicit_ranges = [limits for limits in ranges if not sp.Tuple(*limits[1:]).has(*indices)]
    names = frozenset(user_names)
    return PrintContext(
        implicit_ranges, names, parse_written_order_of_summands(stated.text, names) if stated else ()
    )


class Derivation:
    """From a cost to a derivative: `steps`, each with a `rule`, an `lhs` and an `rhs`, and the `result`.

    `ranges` holds (index, first, last) for the indices, and `updates` the step of gradient descent.

    >>> import symdescent as sd
    >>> derivation = sd.Cost("(x - 3)^2").derivation()
    >>> derivation.steps[3].rule, derivation.result
    ('chain rule, power rule', Matrix([[2*x - 6]]))
    """

    def __init__(self, form: IndexForm, of: str = "gradient", stated: StatedCost | None = None) -> None:
        if of not in _DERIVATIVE_ORDERS:
            raise Error(
                f"A derivation is of {', '.join(map(repr, _DERIVATIVE_ORDERS))}, 'newton' or 'taylor', "
                f"not {of!r}."
            )
        is_row_gradient = of == "row gradient"
        derivatives = build_row_cost_derivatives(form) if is_row_gradient else get_symbolic_derivatives(form)
        builder = _get_derivation_builder(
            derivatives, _DERIVATIVE_ORDERS[of], None if is_row_gradient else stated
        )
        self.steps = list(builder.steps)
        self.updates = list(builder.updates)
        self.ranges = list(builder.ranges)
        self.result = derivatives.build_hessian() if of == "hessian" else derivatives.build_gradient()
        self.notes = [_ROW_GRADIENT_NOTE] if is_row_gradient else []
        if any(step.rhs.has(KroneckerDeltaEntry) for step in self.steps):
            self.notes.append(_KRONECKER_DELTA_NOTE)
        self.notes += builder.notes + list_function_notation_notes(step.rhs for step in self.steps)
        self._context = build_print_context(form.arrays, self.ranges, stated)

    def text(self, width: int = LINE_WIDTH, update: bool = True) -> str:
        """Text for a terminal. `update=False` omits the gradient descent step."""
        margin = min(_RULE_COLUMN_WIDTH, width // 3)
        lines = []
        for rule, chains in self._group_steps_by_rule(update):
            formulas = [
                line
                for chain in chains
                for line in self._format_equation_chain_as_unicode(chain, width - margin)
            ]
            for left, right in itertools.zip_longest(textwrap.wrap(rule, margin - 2), formulas, fillvalue=""):
                lines.append(f"{left:{margin}}{right}".rstrip())
        legend = "; ".join(
            f"{', '.join(indices)} from {first} to {last}"
            for (first, last), indices in self._group_indices_by_range(format_unicode)
        )
        notes = wrap_formula(f"Indices: {legend}.", width) if legend else []
        notes += [line for note in self.notes for line in textwrap.wrap(note, width)]
        return escape_for_stdout("\n".join([*lines, "", *notes] if notes else lines))

    __str__ = __repr__ = text

    def latex(self) -> str:
        """For the body of a document that uses amsmath."""
        rows = [
            f"& {formula} &" + (rule and rf" \tag*{{\footnotesize {rule}}}")
            for formula, rule in self._generate_latex_rows(False)
        ]
        equations = "{\\allowdisplaybreaks\n\\begin{flalign*}\n" + " \\\\\n".join(rows) + "\n\\end{flalign*}}"
        legend = "; ".join(f"${line}$" for line in self._format_index_legend(False))
        legend_lines = [rf"\noindent Indices: {legend}."] if legend else []
        return "\n".join([equations, *legend_lines, *self.notes])

    def format_latex_rows_for_browser(self) -> list[tuple[str, str]]:
        """Each line in LaTeX, with the rule that goes beside it."""
        return [*self._generate_latex_rows(True), *((line, "") for line in self._format_index_legend(True))]

    def _repr_latex_(self) -> str:
        rows = [
            f"& {formula}" + (rule and rf" && \text{{{rule}}}")
            for formula, rule in self.format_latex_rows_for_browser()
        ]
        rows += [
            rf"& \text{{{line}}}" for note in self.notes for line in textwrap.wrap(note, _NOTEBOOK_NOTE_WIDTH)
        ]
        return "$$\\begin{aligned}\n" + " \\\\\n".join(rows) + "\n\\end{aligned}$$"

    def _group_steps_by_rule(self, update: bool) -> Iterator[tuple[str, list[_EquationChain]]]:
        previous_lhs = None
        for is_update, steps in ((False, self.steps), (True, self.updates if update else [])):
            for rule, group in itertools.groupby(steps, lambda step: step.rule):
                chains = []
                for lhs, chain in itertools.groupby(group, lambda step: step.lhs):
                    chain_steps = list(chain)
                    is_assignment = is_update and not chain_steps[0].is_definition
                    is_continuation = lhs == previous_lhs and not is_update
                    chains.append(
                        _EquationChain(
                            lhs, [step.rhs for step in chain_steps], is_assignment, is_continuation
                        )
                    )
                    previous_lhs = lhs
                yield rule, chains

    def _group_indices_by_range(
        self, format_expr: Callable[[sp.Expr], str]
    ) -> list[tuple[tuple[str, str], list[str]]]:
        indices_by_range = defaultdict(list)
        for index, first, last in self.ranges:
            indices_by_range[format_expr(first), format_expr(last)].append(format_expr(index))
        return list(indices_by_range.items())

    def _format_index_legend(self, browser: bool) -> list[str]:
        indices_by_range = self._group_indices_by_range(functools.partial(format_latex, browser=browser))
        return [
            rf"{', '.join(indices)} = {first}, \dots, {last}" for (first, last), indices in indices_by_range
        ]

    def _format_equation_chain_as_unicode(self, chain: _EquationChain, width: int) -> list[str]:
        left = format_unicode(chain.lhs)
        indent = " " * min(measure_display_width(left), width // 3)
        lines = [indent] if chain.is_continuation else wrap_formula(left, width)
        for index, side in enumerate(chain.right_sides):
            first, *continuation_lines = wrap_formula(
                format_unicode(side, self._context), width - len(indent) - 5
            )
            if (index and continuation_lines) or measure_display_width(lines[-1] + first) + 3 > width:
                lines.append(indent)
            lines[-1] += f" {'←' if chain.is_update else '='} {first}"
            lines += [f"{indent}     {line}" for line in continuation_lines]
        return lines

    def _generate_latex_rows(self, browser: bool) -> Iterator[tuple[str, str]]:
        """Lines of LaTeX. The first line of each rule is paired with the rule's name."""
        for rule, chains in self._group_steps_by_rule(True):
            lines = [
                line for chain in chains for line in self._format_equation_chain_as_latex(chain, browser)
            ]
            yield from itertools.zip_longest(lines, textwrap.wrap(rule, _LATEX_RULE_WIDTH), fillvalue="")

    def _format_equation_chain_as_latex(self, chain: _EquationChain, browser: bool) -> list[str]:
        format_expr = functools.partial(format_latex, context=self._context, browser=browser)
        left = rf"\phantom{{{format_expr(chain.lhs)}}}" if chain.is_continuation else format_expr(chain.lhs)
        operator = r" \leftarrow " if chain.is_update else " = "
        last = chain.right_sides[-1]
        formula = operator.join([left, *map(format_expr, chain.right_sides)])
        is_too_long = len(wrap_latex(formula, _LATEX_LINE_WIDTH)) > 1
        if not (isinstance(last, sp.Piecewise) and is_too_long):
            return wrap_latex_with_indent(formula, _LATEX_LINE_WIDTH)
        rows = []  # each branch wraps behind one brace
        for value, condition in last.args:
            label = (
                r"\text{otherwise}" if condition == sp.true else rf"\text{{for }} {format_expr(condition)}"
            )
            rows += wrap_latex_with_indent(rf"{format_expr(value)} \quad {{{label}}}", _LATEX_BRANCH_WIDTH)
        return [rf"{left}{operator}\begin{{cases}} {r' \\ '.join(rows)} \end{{cases}}"]
