"""The cost of a mini-batch: each sum over the n rows becomes n/b times the sum over b sampled rows.

The estimate and its gradient are unbiased exactly if the cost is linear in those sums.
"""

import dataclasses
import functools
from typing import NamedTuple

import sympy as sp

from symdescent.autodiff.kernel_programs import build_gradient_program
from symdescent.errors import Error
from symdescent.ir.data_rows import find_row_spans
from symdescent.ir.index_form import (
    ArrayDeclaration,
    ExpressionBlock,
    IndexForm,
    IndexSum,
    Loop,
    Loops,
    Reduction,
    find_free_indices,
    find_limit_indices,
    get_reference_name,
    make_entry,
    make_scalar,
)
from symdescent.ir.parameter_layout import Size
from symdescent.ir.program import Program, select_outputs
from symdescent.ir.subscript_bounds import compute_loop_bounds, iterate_array_accesses
from symdescent.ir.traversal import map_arguments, substitute_subexpressions

PREFETCH_ROW_DISTANCE = 8  # rows are prefetched one tile plus this many rows before their use


class MinibatchCost(NamedTuple):
    form: IndexForm
    batch_rows_name: str  # the zero-based indices of the sampled rows, followed by the lookahead rows
    row_count: sp.Expr  # n, in terms of the sizes
    is_mean: bool  # the cost divides its sums by n, which cancels the n of n/b
    precomputed_sums: dict[
        str, ExpressionBlock
    ]  # new data: parameter-free sums over all rows, such as Σ weights


@functools.lru_cache(maxsize=256)
def build_minibatch_cost(form: IndexForm, is_single_row: bool) -> MinibatchCost:
    """`form` on a batch. A batch with `is_single_row` has no loop."""
    return _MinibatchRewriter(form, is_single_row).build_minibatch_estimator()


def compute_prefetch_padding_row_count(batch_size: Size) -> Size:
    """How many row indices a kernel may read past its batch: a batch, the prefetch distance and a vector."""
    return batch_size + 2 * PREFETCH_ROW_DISTANCE


def build_gradient_only_program(form: IndexForm) -> Program:
    """The program [∇J (d)]. A stochastic step does not use the value of its batch."""
    return select_outputs(build_gradient_program(form), "gradient")


class _MinibatchRewriter:
    def __init__(self, form: IndexForm, is_single_row: bool) -> None:
        row_spans = find_row_spans(form, iterate_array_accesses(form.expr))
        if not row_spans:
            raise _make_unsupported_cost_error("has no rows of data", "Sum over columns of data")
        first_row, last_row = row_spans[0]
        self.form, self.name_generator = form, form.name_generator.copy()
        self.row_count = last_row - first_row + 1
        self.data_names = {array.name for array in form.data}
        self.batch_rows_name = self.name_generator.generate_name("batch")
        self.batch_size = (
            sp.S.One if is_single_row else make_scalar(self.name_generator.generate_name("batch_size"))
        )
        self.has_sampled = False
        self.precomputed_sums: dict[str, ExpressionBlock] = {}

    def build_minibatch_estimator(self) -> MinibatchCost:
        form = self.form
        expr = self._precompute_constant_row_reductions(self._replace_row_sums_by_estimates(form.expr), ())
        if not self.has_sampled:
            raise _make_unsupported_cost_error("is not linear in any such sum", "Rewrite it")
        index_count = self.batch_size + compute_prefetch_padding_row_count(self.batch_size)
        batch_rows = ArrayDeclaration(self.batch_rows_name, ((sp.S.Zero, index_count - 1),))
        sum_arrays = [
            ArrayDeclaration(name, tuple(loop.span for loop in block.loops))
            for name, block in self.precomputed_sums.items()
        ]
        batch_form = dataclasses.replace(
            form,
            expr=expr,
            data=(*form.data, batch_rows, *sum_arrays),
            sizes=(*form.sizes, *(symbol.name for symbol in self.batch_size.free_symbols)),
            name_generator=self.name_generator,
            index_array_names=form.index_array_names | {self.batch_rows_name},
            batch_rows_name=self.batch_rows_name,
        )
        data_terms = filter(self._has_parameter_dependent_row_sum, sp.Add.make_args(form.expr))
        is_mean = all(sp.denom(sp.denom(term) / self.row_count) == 1 for term in data_terms)
        return MinibatchCost(batch_form, self.batch_rows_name, self.row_count, is_mean, self.precomputed_sums)

    def _is_row_reduction(self, node: sp.Basic) -> bool:
        """Whether `node` is a reduction whose index selects the rows of a data array."""
        if not isinstance(node, Reduction) or node.loop.length != self.row_count:
            return False
        return any(
            get_reference_name(entry) in self.data_names
            and node.loop.index in find_free_indices(entry.indices[0])
            for entry, _ in iterate_array_accesses(node.body)
        )

    def _has_parameter_dependent_row_sum(self, node: sp.Basic) -> bool:
        return any(
            self._is_row_reduction(reduction) and self.form.depends_on_parameters(reduction)
            for reduction in node.atoms(Reduction)
        )

    def _replace_row_sums_by_estimates(self, node: sp.Expr) -> sp.Expr:
        if not node.has(Reduction):
            return node
        if isinstance(node, IndexSum):
            if self._is_row_reduction(node):
                self.has_sampled = True
                return self._restrict_sum_to_batch(node)
            return IndexSum(self._replace_row_sums_by_estimates(node.body), *node.loop)
        if node.is_Add:
            return sp.Add(*map(self._replace_row_sums_by_estimates, node.args))
        if node.is_Mul:
            varying = list(filter(self._has_parameter_dependent_row_sum, node.args))
            if len(varying) > 1:
                raise _make_unsupported_cost_error("multiplies or divides two such sums", "Rewrite it")
            for factor in varying or node.args:  # at most one factor: a product of estimates is biased
                if (estimate := self._replace_row_sums_by_estimates(factor)) != factor:
                    return sp.Mul(*(estimate if other == factor else other for other in node.args))
        elif self._has_parameter_dependent_row_sum(node):
            cause = f"takes {_describe_nonlinear_operation(node)}, which no batch estimates without bias"
            raise _make_unsupported_cost_error(cause, "Minimise the sum itself")
        return node

    def _restrict_sum_to_batch(self, row_sum: IndexSum) -> sp.Expr:
        index, first_row, _ = row_sum.loop

        def build_summand_at_batch_row(batch_index: sp.Expr | int) -> sp.Expr:
            row = first_row + make_entry(self.batch_rows_name, batch_index)
            return substitute_subexpressions(row_sum.body, {index: row})

        is_ragged = index in find_limit_indices(*(reduction.loop for reduction in row_sum.atoms(Reduction)))
        if self.batch_size == 1 and not is_ragged:
            return self.row_count * build_summand_at_batch_row(0)
        loop = self.name_generator.make_loop((sp.S.Zero, self.batch_size - 1), preferred_name="t")
        return self.row_count / self.batch_size * IndexSum(build_summand_at_batch_row(loop.index), *loop)

    def _precompute_constant_row_reductions(self, node: sp.Basic, scope: Loops) -> sp.Basic:
        """Replace parameter-free reductions over all rows by new data, so that no step recomputes them."""
        if not node.has(Reduction):
            return node
        if not isinstance(node, Reduction):
            return map_arguments(
                node, lambda argument: self._precompute_constant_row_reductions(argument, scope)
            )
        is_constant = not self.form.depends_on_parameters(node) and not node.has(
            make_scalar(self.batch_rows_name)
        )
        if is_constant and self._is_row_reduction(node):
            loops = tuple(
                Loop(loop.index, *compute_loop_bounds(loop, scope))
                for loop in scope
                if loop.index in find_free_indices(node)
            )
            name = self.name_generator.generate_name("constant")
            self.precomputed_sums[name] = ExpressionBlock(node, loops)
            return make_entry(name, *(loop.index for loop in loops))
        return node.func(self._precompute_constant_row_reductions(node.body, (*scope, node.loop)), *node.loop)


def _make_unsupported_cost_error(cause: str, hint: str) -> Error:
    return Error(
        f"Steps on single rows or batches need a cost that is a sum over rows plus a penalty, but this one "
        f"{cause}. {hint}, or leave out batch_size and choose a method other than SGD, such as GD."
    )


def _describe_nonlinear_operation(node: sp.Expr) -> str:
    if isinstance(node, Reduction):
        return "a product or a maximum over the rows"
    if node.is_Pow:
        return f"{'the square root' if node.exp == sp.S.Half else 'a power'} of such a sum"
    return f"{node.func.__name__} of such a sum"
