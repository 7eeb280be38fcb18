"""Smooths the nonsmooth terms of a cost, for the method of multipliers (augmented Lagrangian).

A norm ‖u‖ becomes μ·(huber(‖u/μ + y‖) − ‖y‖²/2), a shifted Moreau envelope. It never exceeds ‖u‖, and equals
‖u‖ where the multiplier y is a subgradient. So if the cost is nondecreasing in each norm, a minimum of the
smoothed cost at which both costs agree is a minimum of the original cost, for any smoothing width μ.

A maximum of many terms f becomes μ·log(Σ y·exp(f/μ)/Σ y), which has the same properties. This is the
exponential method of multipliers (Bertsekas, Constrained Optimization and Lagrange Multiplier Methods, 1982).
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.long_extrema import reroll_long_extrema_and_norms
from symdescent.analysis.nonsmooth_terms import (
    NonsmoothIndexMax,
    NonsmoothNorm,
    PairwiseMax,
    SquaredComponent,
    build_norm_from_squares,
    mark_as_smooth,
    mark_nonsmooth_terms,
    remove_nonsmooth_markers,
)
from symdescent.analysis.weighted_terms import iterate_weighted_terms
from symdescent.ir.index_form import (
    ArrayDeclaration,
    ExpressionBlock,
    IndexForm,
    IndexMaxShift,
    IndexSum,
    Loop,
    Loops,
    Reduction,
    build_sum,
    find_free_indices,
    make_entry,
    make_scalar,
)
from symdescent.ir.primitives import PRIMITIVES, apply_unevaluated
from symdescent.ir.program import select_loops_binding_indices
from symdescent.ir.special_functions import HuberOfSqrt, OpaqueQuotient, SmoothedAbs, SmoothedMax
from symdescent.ir.subscript_bounds import compute_loop_bounds, iterate_array_accesses
from symdescent.ir.traversal import map_arguments, substitute_subexpressions
from symdescent.transforms.loop_rerolling import (
    MAX_SCALAR_PARAMETER_COUNT,
    build_differentiable_max,
    build_reduction_with_fresh_index,
)

_MIN_SOFTMAX_WEIGHT = sp.Float(1e-20)  # the update is multiplicative, so a weight of 0 would stay 0


class SmoothedCost(NamedTuple):
    form: IndexForm
    nonsmooth_term_count: int
    # Concatenated, these data arrays hold each term's smoothing width μ, followed by the multipliers.
    state_arrays: tuple[ArrayDeclaration, ...]
    # The updated multipliers; then, for each term, its magnitudes ‖u‖ and its smoothing errors; then one
    # scalar, which is 0 if the cost is provably nondecreasing in each term.
    output_blocks: tuple[ExpressionBlock, ...]
    constant_tables: Mapping[str, tuple[float, ...]]  # additional read-only data


@functools.lru_cache(maxsize=256)
def build_smoothed_cost(form: IndexForm) -> SmoothedCost:
    form, constant_tables = reroll_long_extrema_and_norms(form)
    smoother = _Smoother(form)
    expr = smoother.smooth_expression(mark_nonsmooth_terms(form), (), may_be_negative=True)
    multipliers = sorted(  # scalars first
        zip(smoother.multipliers, smoother.multiplier_updates, strict=True),
        key=lambda pair: bool(pair[0].axes),
    )
    state_arrays = [*map(ArrayDeclaration, smoother.width_names), *(array for array, _ in multipliers)]
    blocks = [
        *(update for _, update in multipliers),
        *smoother.diagnostic_blocks,
        ExpressionBlock(_sum_negative_nonsmooth_weights(form)),
    ]
    scalars = [make_scalar(array.name) for array in state_arrays if not array.axes]
    if len(scalars) > MAX_SCALAR_PARAMETER_COUNT:  # pack them in a vector, so that the terms can be rerolled
        span = (sp.S.Zero, sp.Integer(len(scalars) - 1))
        vector = ArrayDeclaration(smoother.name_generator.generate_name("state"), (span,))
        entries = {scalar: make_entry(vector.name, index) for index, scalar in enumerate(scalars)}
        expr, *bodies = substitute_subexpressions(sp.Tuple(expr, *(block.expr for block in blocks)), entries)
        blocks = [ExpressionBlock(body, block.loops) for body, block in zip(bodies, blocks, strict=True)]
        state_arrays[: len(scalars)] = [vector]
    smoothed_form = dataclasses.replace(
        form, expr=expr, data=(*form.data, *state_arrays), name_generator=smoother.name_generator
    )
    return SmoothedCost(
        form=mark_as_smooth(smoothed_form),
        nonsmooth_term_count=len(smoother.width_names),
        state_arrays=tuple(state_arrays),
        output_blocks=tuple(blocks),
        constant_tables=constant_tables,
    )


def _sum_negative_nonsmooth_weights(form: IndexForm) -> sp.Expr:
    """Return the total negative weight of the nonsmooth terms, or 1 if one of them enters nonlinearly."""
    terms = [
        term
        for term in iterate_weighted_terms(form, mark_nonsmooth_terms(form))
        if term.body.has(NonsmoothNorm)
    ]
    if not all(
        isinstance(term.body, NonsmoothNorm) and not term.body.sum_of_squares.has(NonsmoothNorm)
        for term in terms
    ):
        return sp.S.One
    return sp.Add(*(build_sum(apply_unevaluated(sp.Max, 0, -term.weight), *term.loops) for term in terms))


class _Smoother:
    def __init__(self, form: IndexForm) -> None:
        self.name_generator = form.name_generator.copy()
        self.width_names: list[str] = []
        self.multipliers: list[ArrayDeclaration] = []
        self.multiplier_updates: list[ExpressionBlock] = []
        self.diagnostic_blocks: list[ExpressionBlock] = []
        self._smoothing_cache: dict[tuple[sp.Basic, Loops, bool], sp.Expr] = {}

    def smooth_expression(self, node: sp.Basic, scope: Loops, may_be_negative: bool) -> sp.Basic:
        """`may_be_negative` is False under a root or a logarithm, where smoothing gives an upper bound."""
        key = (node, select_loops_binding_indices(find_free_indices(node), scope), may_be_negative)
        if key not in self._smoothing_cache:
            self._smoothing_cache[key] = self._smooth_uncached(*key)
        return self._smoothing_cache[key]

    def _smooth_uncached(self, node: sp.Basic, scope: Loops, may_be_negative: bool) -> sp.Basic:
        if not node.has(NonsmoothNorm):
            return node
        if isinstance(node, NonsmoothIndexMax):
            return self._smooth_index_max(node, scope, may_be_negative)
        if isinstance(node, NonsmoothNorm):
            return self._smooth_norm(node, scope, may_be_negative)
        if isinstance(node, Reduction):
            return node.func(
                self.smooth_expression(node.body, (*scope, node.loop), may_be_negative), *node.loop
            )
        may_be_negative &= _is_defined_on_all_reals(node)
        return map_arguments(node, lambda operand: self.smooth_expression(operand, scope, may_be_negative))

    def _declare_smoothing_width(self) -> sp.Expr:
        self.width_names.append(self.name_generator.generate_name("mu"))
        return make_scalar(self.width_names[-1])

    def _declare_multiplier(self, loops: Loops) -> sp.Expr:
        name = self.name_generator.generate_name("y")
        axes = tuple(loop.span for loop in _make_rectangular_loops(loops))
        self.multipliers.append(ArrayDeclaration(name, axes))
        return make_entry(name, *(loop.index for loop in loops))

    def _add_magnitude_and_error_outputs(
        self, magnitude: sp.Expr, smoothing_error: sp.Expr, scope: Loops
    ) -> None:
        loops = _make_rectangular_loops(scope)
        self.diagnostic_blocks += [ExpressionBlock(magnitude, loops), ExpressionBlock(smoothing_error, loops)]

    def _smooth_index_max(self, maximum: NonsmoothIndexMax, scope: Loops, may_be_negative: bool) -> sp.Expr:
        loops = (*scope, maximum.loop)
        term = OpaqueQuotient(self.smooth_expression(maximum.body, loops, may_be_negative), 1)
        if not _is_in_bounds_on_rectangular_loops(term, loops):
            return build_differentiable_max([ExpressionBlock(term, (maximum.loop,))], self.name_generator)

        def build_loop_reduction(node_type: type[Reduction], body: sp.Expr) -> sp.Expr:
            return build_reduction_with_fresh_index(
                node_type, ExpressionBlock(body, (maximum.loop,)), self.name_generator
            )

        width = self._declare_smoothing_width()
        shift = build_loop_reduction(IndexMaxShift, term)
        exponential = sp.exp((term - shift) / width, evaluate=False)
        weight_sum = sp.S.One
        if may_be_negative:
            weight = self._declare_multiplier(loops) + _MIN_SOFTMAX_WEIGHT
            exponential *= weight
            weight_sum = build_loop_reduction(IndexSum, weight)
            softmax = exponential / OpaqueQuotient(build_loop_reduction(IndexSum, exponential), 1)
            self.multiplier_updates.append(ExpressionBlock(softmax, _make_rectangular_loops(loops)))
        # The sum is already shifted, so `OpaqueQuotient` hides it from the overflow guards.
        exponential_sum = OpaqueQuotient(build_loop_reduction(IndexSum, exponential), 1)
        smoothing_error = -width * apply_unevaluated(sp.log, exponential_sum / weight_sum)
        self._add_magnitude_and_error_outputs(
            build_loop_reduction(IndexSum, shift - term) / maximum.loop.length, smoothing_error, scope
        )
        return shift - smoothing_error

    def _smooth_norm(self, norm: NonsmoothNorm, scope: Loops, may_be_negative: bool) -> sp.Expr:
        norm = norm.func(*(self.smooth_expression(operand, scope, may_be_negative) for operand in norm.args))
        squares = norm.sum_of_squares
        if not _is_in_bounds_on_rectangular_loops(squares, scope):
            return remove_nonsmooth_markers(norm)
        width = self._declare_smoothing_width()
        multipliers: dict[tuple[SquaredComponent, Loops], sp.Expr] = {}

        def get_or_declare_multiplier(square: SquaredComponent, loops: Loops) -> sp.Expr:
            if not may_be_negative:
                return sp.S.Zero
            if (square, loops) not in multipliers:
                multipliers[square, loops] = self._declare_multiplier(loops)
            return multipliers[square, loops]

        def scale_and_add_multiplier(square: SquaredComponent, loops: Loops) -> sp.Expr:
            return square.args[0] / width + get_or_declare_multiplier(square, loops)

        shifted_squares = _map_squared_components(squares, scope, scale_and_add_multiplier)
        shifted_norm = build_norm_from_squares(shifted_squares)
        upper_bound_flag = int(not may_be_negative)
        # These are primitives: a Piecewise would repeat u, and nested norms would grow exponentially.
        if isinstance(squares, SquaredComponent):
            smoothed = SmoothedAbs(
                squares.args[0], width, get_or_declare_multiplier(squares, scope), upper_bound_flag
            )
        else:
            multiplier_squares = _map_squared_components(squares, scope, get_or_declare_multiplier)
            offset = remove_nonsmooth_markers(multiplier_squares) if may_be_negative else -1
            smoothed = width * (HuberOfSqrt(remove_nonsmooth_markers(shifted_squares)) - offset * sp.S.Half)
        for square, loops in multipliers:  # the update projects u/μ + y onto the unit ball
            update = scale_and_add_multiplier(square, loops) / apply_unevaluated(sp.Max, 1, shifted_norm)
            self.multiplier_updates.append(ExpressionBlock(update, _make_rectangular_loops(loops)))
        magnitude = build_norm_from_squares(squares)
        self._add_magnitude_and_error_outputs(magnitude, magnitude - smoothed, scope)
        if isinstance(norm, PairwiseMax):
            return SmoothedMax(*norm.args, width, get_or_declare_multiplier(squares, scope), upper_bound_flag)
        return smoothed


def _map_squared_components(
    node: sp.Basic, loops: Loops, build_base: Callable[[SquaredComponent, Loops], sp.Expr]
) -> sp.Expr:
    """Replace the base of each square by `build_base(square, enclosing_loops)`."""
    if isinstance(node, SquaredComponent):
        return SquaredComponent(build_base(node, loops))
    if isinstance(node, Reduction):
        return node.func(_map_squared_components(node.body, (*loops, node.loop), build_base), *node.loop)
    if not node.has(SquaredComponent):
        return node
    return map_arguments(node, lambda operand: _map_squared_components(operand, loops, build_base))


def _is_defined_on_all_reals(call: sp.Basic) -> bool:
    if call.is_Pow:
        return bool(call.exp.is_Integer and call.exp > 0)
    return call.func is sp.exp or call.func not in PRIMITIVES or PRIMITIVES[call.func].is_finite


def _make_rectangular_loops(loops: Loops) -> Loops:
    """Return loops with constant limits that cover `loops`, which may be triangular."""
    return tuple(Loop(loop.index, *compute_loop_bounds(loop, loops)) for loop in loops)


def _is_in_bounds_on_rectangular_loops(expr: sp.Expr, scope: Loops) -> bool:
    """Whether every subscript is also in bounds on the iterations that `_make_rectangular_loops` adds."""
    return all(
        loops == _make_rectangular_loops(loops)
        or all(len(find_free_indices(subscript)) <= 1 for subscript in reference.indices)
        for reference, loops in iterate_array_accesses(expr, scope)
    )
