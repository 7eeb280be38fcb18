"""Loop rerolling of long explicit sums, products, maxima and branches, whose source would compile slowly.

Terms that differ only in their numbers, subscripts and integer exponents become one loop over tables.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.ir.builder import ProgramBuilder
from symdescent.ir.construction import Branch, build_piecewise
from symdescent.ir.index_form import (
    ArrayDeclaration,
    ExpressionBlock,
    IndexForm,
    IndexMaxShift,
    IndexSum,
    Loop,
    NameGenerator,
    Reduction,
    Span,
    find_free_indices,
    get_reference_name,
    make_entry,
    make_scalar,
)
from symdescent.ir.primitives import apply_unevaluated
from symdescent.ir.special_functions import FiniteMaxShift, OpaqueQuotient, PowerOfTwoScale
from symdescent.ir.traversal import Visitor, rewrite, substitute_subexpressions
lazy from symdescent.transforms.term_patterns import SlotValue, extract_term_pattern

# Compile time grows faster than linearly with each of these counts. Up to them, unrolled code runs faster.
MAX_SCALAR_PARAMETER_COUNT = 12  # more scalar parameters are packed into one vector
MAX_UNROLLED_ARGUMENT_COUNT = 8  # of a maximum or a norm
_MAX_UNROLLED_BRANCH_COUNT = 12
_MAX_UNROLLED_FACTOR_COUNT = 16
_MAX_PATTERN_COUNT = 16  # with more distinct patterns, exponents move to tables too
# Below either count, straight-line code compiles as fast as a loop.
_MIN_REROLLED_TERM_COUNT = 3
_MIN_REROLLED_NODE_COUNT = 60


class RerolledTerms(NamedTuple):
    block: ExpressionBlock
    term_indices: list[int]  # the term that each iteration of the block computes


def pack_scalar_parameters(form: IndexForm) -> tuple[IndexForm, dict[sp.Expr, sp.Expr]]:
    """A form that declares many scalar parameters as one vector, and the entry that replaces each scalar."""
    if len(form.parameters) <= MAX_SCALAR_PARAMETER_COUNT or any(array.axes for array in form.parameters):
        return form, {}
    name_generator = form.name_generator.copy()
    vector = ArrayDeclaration(
        name_generator.generate_name("theta"), (_make_zero_based_span(len(form.parameters)),)
    )
    entries = {
        make_scalar(name): make_entry(vector.name, offset) for name, offset in form.layout.offsets.items()
    }
    return dataclasses.replace(form, parameters=(vector,), name_generator=name_generator), entries


def reroll_expression(builder: ProgramBuilder, expr: sp.Expr) -> sp.Expr:
    """`expr` with loops in place of repeated terms. Their tables are added to `builder`."""

    def reroll_node(node: sp.Basic, visit: Visitor) -> sp.Basic | None:
        def reroll_operands(operands: Sequence[sp.Expr]) -> list[ExpressionBlock]:
            return [
                ExpressionBlock(visit(term), loops) for (term, loops), _ in reroll_terms(builder, operands)
            ]

        if not node.args or node.is_Indexed:
            return node
        if node.is_Add and len(node.args) >= _MIN_REROLLED_TERM_COUNT:
            return sp.Add(*map(_sum_block_over_its_loop, reroll_operands(node.args)))
        if node.func in (sp.Max, sp.Min, FiniteMaxShift, PowerOfTwoScale):
            is_long = len(node.args) > MAX_UNROLLED_ARGUMENT_COUNT
            if is_long and len(blocks := reroll_operands(node.args)) < len(node.args):
                return _build_extremum_of_blocks(node.func, blocks, builder.name_generator)
        elif node.is_Mul and not find_free_indices(node):
            factors = _flatten_factors(node)
            if len(factors) > _MAX_UNROLLED_FACTOR_COUNT and len(blocks := reroll_operands(factors)) < len(
                factors
            ):
                return _build_balanced_product(
                    [
                        factor
                        for block in blocks
                        for factor in _multiply_loop_terms_as_binary_tree(builder, block)
                    ]
                )
        elif isinstance(node, sp.Piecewise):
            branches = _flatten_piecewise_branches(node)
            if len(branches) > _MAX_UNROLLED_BRANCH_COUNT and not _has_equality_test_on_parameter(
                builder.form, branches
            ):
                return _reroll_piecewise(builder, branches, visit)
        return None

    return rewrite(expr, reroll_node)


def reroll_terms(builder: ProgramBuilder, terms: Sequence[sp.Expr]) -> list[RerolledTerms]:
    """Partition `terms` into blocks: a loop for each frequent pattern, and single terms otherwise."""
    patterns = [extract_term_pattern(term, has_exponent_slots=False) for term in terms]
    if len({pattern.structure_key for pattern in patterns}) > _MAX_PATTERN_COUNT:
        # An exponent from a table is slower to evaluate, but a long polynomial then compiles as a few loops.
        patterns = [extract_term_pattern(term, has_exponent_slots=True) for term in terms]
    indices_by_key: dict[str, list[int]] = defaultdict(list)
    for index, pattern in enumerate(patterns):
        indices_by_key[pattern.structure_key].append(index)
    groups = []
    for indices in indices_by_key.values():
        pattern, count = patterns[indices[0]], len(indices)
        if count < _MIN_REROLLED_TERM_COUNT or count * pattern.node_count < _MIN_REROLLED_NODE_COUNT:
            groups += [RerolledTerms(ExpressionBlock(terms[index]), [index]) for index in indices]
            continue
        loop = builder.name_generator.make_loop(
            _make_zero_based_span(count), avoid=terms[indices[0]].atoms(sp.Symbol)
        )
        columns = zip(*(patterns[index].slot_values for index in indices), strict=True)
        lookups = [build_table_lookup(builder, column, loop) for column in columns]
        groups.append(RerolledTerms(ExpressionBlock(pattern.instantiate(iter(lookups)), (loop,)), indices))
    return groups


def build_table_lookup(builder: ProgramBuilder, values: Sequence[SlotValue], loop: Loop) -> sp.Expr:
    """An expression for `values[t]` on iteration t of `loop`. Python integers remain valid subscripts."""
    if len(set(values)) == 1:
        return sp.sympify(values[0], strict=True)
    if not isinstance(values[0], int):
        return make_entry(builder.add_constant_table(tuple(map(float, values))), loop.index)
    if len(strides := {right - left for left, right in itertools.pairwise(values)}) == 1:
        return values[0] + strides.pop() * loop.index
    return make_entry(builder.add_constant_table(tuple(values)), loop.index)


def build_reduction_with_fresh_index(
    reduction_type: type[Reduction], block: ExpressionBlock, name_generator: NameGenerator
) -> sp.Expr:
    """Reduce `block` by a new index, so that the result can be used inside the loop of `block`."""
    if not block.loops:
        return block.expr
    (loop,) = block.loops
    index = sp.Symbol(name_generator.generate_name("k"), integer=True)
    return reduction_type(substitute_subexpressions(block.expr, {loop.index: index}), index, *loop.span)


def build_differentiable_max(blocks: Sequence[ExpressionBlock], name_generator: NameGenerator) -> sp.Expr:
    """The maximum over `blocks`, as the mean of the terms that attain it. Ties share the derivative."""
    # An opaque term becomes one intermediate, which the maximum and the sums share.
    terms = [ExpressionBlock(OpaqueQuotient(term, 1), loops) for term, loops in blocks]
    maxima = [build_reduction_with_fresh_index(IndexMaxShift, block, name_generator) for block in terms]
    maximum = apply_unevaluated(sp.Max, *maxima) if len(maxima) > 1 else maxima[0]
    shift = FiniteMaxShift(maximum)

    def sum_over_ties(compute_summand: Callable[[sp.Expr], sp.Expr | int]) -> sp.Expr:
        sums = []
        for term, loops in terms:
            masked = build_piecewise(
                (compute_summand(term), apply_unevaluated(sp.Ge, term, maximum)), (0, True)
            )
            sums.append(_sum_block_over_its_loop(ExpressionBlock(masked, loops)))
        return sp.Add(*sums)

    return OpaqueQuotient(shift + sum_over_ties(lambda term: term - shift) / sum_over_ties(lambda term: 1), 1)


def _make_zero_based_span(length: int) -> Span:
    return sp.S.Zero, sp.Integer(length - 1)


def _sum_block_over_its_loop(block: ExpressionBlock) -> sp.Expr:
    return IndexSum(block.expr, *block.loops[0]) if block.loops else block.expr


def _build_extremum_of_blocks(
    function: type[sp.Expr], blocks: list[ExpressionBlock], name_generator: NameGenerator
) -> sp.Expr:
    if function is sp.Max:
        return build_differentiable_max(blocks, name_generator)
    if function is sp.Min:
        return -build_differentiable_max(
            [ExpressionBlock(-term, loops) for term, loops in blocks], name_generator
        )
    if function is PowerOfTwoScale:
        blocks = [ExpressionBlock(apply_unevaluated(sp.Abs, term), loops) for term, loops in blocks]
    return function(
        *(build_reduction_with_fresh_index(IndexMaxShift, block, name_generator) for block in blocks)
    )


def _flatten_factors(expr: sp.Expr) -> list[sp.Expr]:
    """The factors of a product, including those that `insert_numerical_guards` has grouped."""
    if expr.func is OpaqueQuotient and expr.args[1] == 1 and expr.args[0].is_Mul:
        return _flatten_factors(expr.args[0])
    return (
        [factor for argument in expr.args for factor in _flatten_factors(argument)] if expr.is_Mul else [expr]
    )


def _multiply_loop_terms_as_binary_tree(builder: ProgramBuilder, block: ExpressionBlock) -> Iterator[sp.Expr]:
    """Yield factors of the product over `block`, by a tree reduction, whose derivative needs no division."""
    term, loops = block
    while loops:
        (loop,) = loops
        name = get_reference_name(
            builder.materialize_intermediate(builder.flatten_to_polynomial(term, loops), loops, label="p")
        )
        half_length, is_odd = divmod(int(loop.length), 2)
        if is_odd:
            yield make_entry(name, loop.last)
        loops = (
            (builder.name_generator.make_loop(_make_zero_based_span(half_length)),) if half_length > 1 else ()
        )
        index = loops[0].index if loops else 0
        term = make_entry(name, index) * make_entry(name, index + half_length)
    yield term


def _build_balanced_product(factors: Sequence[sp.Expr]) -> sp.Expr:
    if len(factors) == 1:
        return factors[0]
    return OpaqueQuotient(_build_balanced_product(factors[::2]) * _build_balanced_product(factors[1::2]), 1)


def _flatten_piecewise_branches(piecewise: sp.Piecewise) -> tuple[Branch, ...]:
    """The branches of a chain where(c, a, where(...)), in one tuple."""
    value, condition = piecewise.args[-1]
    is_chain = condition is sp.true and isinstance(value, sp.Piecewise)
    return (*piecewise.args[:-1], *_flatten_piecewise_branches(value)) if is_chain else piecewise.args


def _has_equality_test_on_parameter(form: IndexForm, branches: Sequence[Branch]) -> bool:
    """Differentiation rejects such a condition, and rerolling must not hide it."""
    equalities = sp.Tuple(*(condition for _, condition in branches)).atoms(sp.Eq, sp.Ne)
    return form.depends_on_parameters(sp.Tuple(*equalities))


def _reroll_piecewise(builder: ProgramBuilder, branches: Sequence[Branch], visit: Visitor) -> sp.Expr:
    """Compute the index of the active branch once. Otherwise every derivative repeats the conditions."""
    active_index = build_piecewise(
        *((index, visit(condition)) for index, (_, condition) in enumerate(branches))
    )
    terms = []
    for (value, loops), indices in reroll_terms(builder, [value for value, _ in branches]):
        index = build_table_lookup(builder, indices, loops[0]) if loops else indices[0]
        is_active = apply_unevaluated(sp.Lt, apply_unevaluated(sp.Abs, active_index - index), sp.S.Half)
        terms.append(
            _sum_block_over_its_loop(
                ExpressionBlock(build_piecewise((visit(value), is_active), (0, True)), loops)
            )
        )
    return OpaqueQuotient(sp.Add(*terms), 1)
