"""Conversion of a program's statements back to formulas.

A statement adds to `g[j + 1]` on each iteration of its loops, whereas a formula gives `g[k]`. The conversion
eliminates a Kronecker delta. Where that cannot be proved valid, the sum and the delta remain.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import sympy as sp

from symdescent.derivation.nodes import KroneckerDeltaEntry, PartialDerivative
from symdescent.derivation.simplification import (
    add_and_merge_similar_terms,
    build_sum_with_hoisted_factors,
    multiply_with_sigmoid_and_sign_rules,
)
from symdescent.derivation.subscript_solving import build_kronecker_delta, solve_subscript_for_index
from symdescent.ir import special_functions
from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.construction import build_piecewise, rebuild_node
from symdescent.ir.index_form import (
    IndexProduct,
    Loop,
    Loops,
    Reduction,
    Span,
    find_free_indices,
    get_reference_name,
    get_subscripts,
)
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.program import Accumulate
from symdescent.ir.traversal import substitute_subexpressions

IndexTuple = tuple[sp.Expr, ...]
# These exist for floating-point accuracy only, so a derivation shows their definitions.
_EXPANDED_FUNCTIONS = (
    special_functions.Log1p,
    special_functions.Expm1,
    special_functions.Log1mExp,
    special_functions.LogCosh,
    special_functions.LogAddExp,
    special_functions.Hypot,
    special_functions.XLogX,
    special_functions.XLogY,
    special_functions.MillsGap,
)


class Inliner:
    """Replaces the intermediates of a program by their definitions, except those in `retained_names`."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self.builder = builder
        self._statements_by_target: dict[str, list[Accumulate]] = defaultdict(list)
        self._indexed_statement_count = 0
        self._inline_cache: dict[tuple[sp.Basic, Loops, frozenset[str]], sp.Expr] = {}
        self._has_sech = builder.form.expr.has(sp.sech)

    def inline_intermediates(self, expr: sp.Basic, scope: Loops, retained_names: frozenset[str]) -> sp.Expr:
        key = (expr, scope, retained_names)
        if key not in self._inline_cache:
            self._inline_cache[key] = self._inline_uncached(*key)
        return self._inline_cache[key]

    def build_intermediate_definition(
        self, reference: sp.Expr, scope: Loops, retained_names: frozenset[str]
    ) -> sp.Expr:
        """Return the formula of `reference`, even if its name is in `retained_names`."""
        for statement in self.builder.statements[self._indexed_statement_count :]:
            self._statements_by_target[statement.target_name].append(statement)
        self._indexed_statement_count = len(self.builder.statements)
        return add_and_merge_similar_terms(
            self.build_statement_contribution(statement, get_subscripts(reference), scope, retained_names)
            for statement in self._statements_by_target[get_reference_name(reference)]
        )

    def build_statement_contribution(
        self,
        statement: Accumulate,
        subscripts: IndexTuple,
        scope: Loops,
        retained_names: frozenset[str],
        axes: Sequence[Span] | None = None,
    ) -> sp.Expr:
        """Return what `statement` adds to its target at `subscripts`. `axes` default to the declared ones."""
        # Priming the statement's indices keeps them distinct from those of `scope`.
        primed = {loop.index: sp.Symbol(f"{loop.index.name}'", integer=True) for loop in statement.loops}
        span_by_index = {
            primed[index]: substitute_subexpressions(sp.Tuple(*span), primed)
            for index, *span in statement.loops
        }
        index_values: dict[sp.Symbol, sp.Expr] = {}
        unsolved_equations = []
        axes = self.builder.arrays[statement.target_name].axes if axes is None else axes
        for subscript, value, axis in zip(get_subscripts(statement.target), subscripts, axes, strict=True):
            subscript = substitute_subexpressions(substitute_subexpressions(subscript, primed), index_values)
            solution = solve_subscript_for_index(
                subscript, value, axis, span_by_index, scope, assume_in_bounds=statement.operation != "sum"
            )
            if solution is None:
                unsolved_equations.append((value, subscript))
            elif not solution:
                return sp.S.Zero
            else:
                index_values |= solution
                span_by_index = {
                    index: substitute_subexpressions(span, solution)
                    for index, span in span_by_index.items()
                    if index not in solution
                }
        loops: Loops = ()
        for index, span in span_by_index.items():
            used_indices = [loop.index for loop in (*scope, *loops)]
            span = tuple(substitute_subexpressions(span, index_values))
            loops += (
                self.builder.name_generator.make_loop(span, used_indices, index.name.removesuffix("'")),
            )
            index_values[index] = loops[-1].index
        body = substitute_subexpressions(
            statement.body, {index: index_values[primed_index] for index, primed_index in primed.items()}
        )
        body_scope = (*scope, *loops)
        deltas = [
            build_kronecker_delta(value, substitute_subexpressions(subscript, index_values), body_scope)
            for value, subscript in unsolved_equations
        ]
        if 0 in deltas:
            return sp.S.Zero
        body = multiply_with_sigmoid_and_sign_rules(
            [self.inline_intermediates(body, body_scope, retained_names), *deltas]
        )
        if statement.operation == "sum":
            return build_sum_with_hoisted_factors(body, loops)
        for loop in reversed(loops):
            body = IndexProduct(body, *loop)
        return body

    def _inline_uncached(self, expr: sp.Basic, scope: Loops, retained_names: frozenset[str]) -> sp.Basic:
        if expr.is_Indexed or expr.is_Symbol:
            name = get_reference_name(expr)
            is_intermediate = name in self.builder.arrays and name not in self.builder.form.arrays
            if is_intermediate and name not in retained_names:
                return self.build_intermediate_definition(expr, scope, retained_names)
            return expr
        if expr.is_Atom or isinstance(expr, PartialDerivative):
            return expr
        if isinstance(expr, Reduction):
            body = self.inline_intermediates(expr.body, (*scope, expr.loop), retained_names)
            if isinstance(expr, IndexProduct):
                return IndexProduct(body, *expr.loop)
            return build_sum_with_hoisted_factors(body, [expr.loop])
        operands = [self.inline_intermediates(operand, scope, retained_names) for operand in expr.args]
        if expr.is_Add:
            return add_and_merge_similar_terms(operands)
        if expr.is_Mul:
            return multiply_with_sigmoid_and_sign_rules(operands)
        if isinstance(expr, KroneckerDeltaEntry):
            return build_kronecker_delta(operands[0], operands[1], scope)
        if isinstance(expr, _EXPANDED_FUNCTIONS):
            placeholders = sp.symbols(f"operand:{len(operands)}", cls=sp.Dummy)
            replacements = dict(zip(placeholders, operands, strict=True))
            return substitute_subexpressions(expr.definition(*placeholders), replacements)
        if expr.is_Pow and operands[0].func is sp.sech and operands[1].is_even and not self._has_sech:
            return (1 - apply_unevaluated(sp.tanh, *operands[0].args) ** 2) ** (operands[1] / 2)
        return rebuild_node(expr, operands)


def get_loop_subscripts(loops: Loops) -> IndexTuple:
    """Return the index of each loop, or its only value if the loop has one iteration."""
    return tuple(loop.first if loop.length == 1 else loop.index for loop in loops)


def build_entry_with_boundary_cases(
    build_entry: Callable[[IndexTuple, Loops], sp.Expr], loops: Loops
) -> sp.Expr:
    """Build an array's generic entry, peeling a loop's first or last iteration if that removes deltas."""
    indices = {loop.index for loop in loops}

    def build_entry_for_case(case_loops: Loops) -> sp.Expr:
        return build_entry(get_loop_subscripts(case_loops), case_loops)

    def count_removable_deltas(case_loops: Loops) -> int:
        """A delta between two of the entry's indices marks a band of the matrix, and cannot be removed."""
        deltas = build_entry_for_case(case_loops).atoms(KroneckerDeltaEntry)
        index_pairs = (map(find_free_indices, delta.args) for delta in deltas)
        return sum(not (left and right and left | right <= indices) for left, right in index_pairs)

    cases = [loops]
    for axis, loop in enumerate(loops):
        for case in cases[:]:
            if count_removable_deltas(case) and loop.length != 1:
                splits = [
                    [(*case[:axis], segment, *case[axis + 1 :]) for segment in segments]
                    for segments in _list_loop_peeling_options(loop)
                ]
                best_split = min(splits, key=lambda split: max(map(count_removable_deltas, split)))
                case_index = cases.index(case)
                cases[case_index : case_index + 1] = best_split
    if len(cases) == 1:
        return build_entry_for_case(loops)
    branches = []
    for case in cases:
        equalities = (
            sp.Eq(segment.index, segment.first, evaluate=False)
            for segment, loop in zip(case, loops, strict=True)
            if segment.length == 1 != loop.length
        )
        branches.append((build_entry_for_case(case), sp.And(*equalities)))
    return build_piecewise(*branches[:-1], (branches[-1][0], True))


def _list_loop_peeling_options(loop: Loop) -> list[list[Loop]]:
    index, first, last = loop
    head, tail = Loop(index, first, first), Loop(index, last, last)
    splits = [[loop], [head, Loop(index, first + 1, last)], [tail, Loop(index, first, last - 1)]]
    return splits if loop.length == 2 else [*splits, [head, tail, Loop(index, first + 1, last - 1)]]
