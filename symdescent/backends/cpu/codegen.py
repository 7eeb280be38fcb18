"""Generates the source of a kernel: one Python function for Numba, over `native.kernel_namespace`."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.backends.cpu.expression_printer import format_expression
from symdescent.backends.cpu.loop_nests import LoopBody, LoopNest, LoopPath
from symdescent.backends.cpu.prefetching import RowPrefetch, plan_prefetches
from symdescent.backends.cpu.source_writer import SourceWriter
from symdescent.backends.cpu.storage import ArrayLocation, StageLayout, StoragePlan
from symdescent.compiler.contractions import Contraction, compute_subscript_stride
from symdescent.compiler.inputs import StorageFormats
from symdescent.compiler.schedule import Schedule
from symdescent.ir.index_form import find_free_indices, get_reference_name, get_subscripts
from symdescent.ir.program import Accumulate
from symdescent.ir.subscript_bounds import compute_loop_bounds
lazy from symdescent.backends.cpu.contraction_calls import build_contraction_call


class _ReductionSource(NamedTuple):
    identity: str
    update_template: str
    lane_reduction: str


_REDUCTIONS = {
    "sum": _ReductionSource("0.0", "{target} += {value}", "reduce_add"),
    "max": _ReductionSource("-inf", "{target} = select_larger({target}, {value})", "reduce_max"),
}


def generate_kernel_source(schedule: Schedule, storage: StoragePlan, formats: StorageFormats) -> str:
    writer = SourceWriter(schedule, storage, formats)
    for index, layout in enumerate(storage.layouts):
        stage_writer = _StageWriter(writer, layout, storage.layouts[:index])
        if len(storage.layouts) == 1:
            stage_writer.write_stage()
        elif layout.written_names or index == 0:
            writer.write_line("")
            with writer.open_block(f"if stage == EVERY_STAGE or stage == {index}:"):
                stage_writer.write_stage()
    return writer.assemble_kernel_source()


class _StageWriter:
    def __init__(self, writer: SourceWriter, layout: StageLayout, previous: Sequence[StageLayout]) -> None:
        self.writer, self.layout = writer, layout
        self.is_first = not previous
        self.identifiers = writer.identifiers
        self.write_line, self.format_integer = writer.write_line, writer.format_integer
        self.locations = {
            name: location
            for name in layout.uses
            if (location := writer.storage.locations.get(name)) and location.region in ("work", "out")
        }
        for name in layout.written_names:
            if layout.stage.row_span and name in writer.schedule.reductions:
                self.locations[name] = self.locations[name]._replace(region="sums")
        # Scalars are local variables, except for reductions over rows.
        self.scalar_variables = [
            name
            for name, location in self.locations.items()
            if not location.strides and location.region != "sums"
        ]
        self.initialized_names = {
            name for name in self.scalar_variables if any(name in other.written_names for other in previous)
        }
        # The statements that need a local accumulator, by their outermost reduction loop.
        self.reductions_by_nest: dict[LoopNest, list[Accumulate]] = defaultdict(list)
        for statement, path in layout.paths.items():
            if reduction_nests := path[_compute_target_loop_depth(statement, path) :]:
                self.reductions_by_nest[reduction_nests[0]].append(statement)
        self.prefetches = plan_prefetches(layout, writer.inputs)
        self.accumulator_names: dict[Accumulate, str] = {}
        self.cached_variables: ChainMap[sp.Expr | str, str] = ChainMap()
        self.vector_index: sp.Symbol | None = None  # the index of the enclosing SIMD loop

    def write_stage(self) -> None:
        writer = self.writer
        if self.is_first:
            self._write_array_initialization(writer.storage.locations, writer.storage.layouts)
        for name, location in self.locations.items():
            if location.strides or name in self.initialized_names:
                self.write_line(f"{self.identifiers(name)} = {writer.format_view_or_scalar_access(location)}")
        if self.layout.stage.row_span is None:
            self._write_loop_body(self.layout.root)
        else:
            self._write_tile_loop(*self.layout.stage.row_span)
        for name in self.scalar_variables:
            if name in self.layout.written_names:
                self.write_line(
                    f"{writer.format_view_or_scalar_access(self.locations[name])} = {self.identifiers(name)}"
                )

    def _write_tile_loop(self, first: sp.Expr, last: sp.Expr) -> None:
        first_row, last_row = self.format_integer(first), self.format_integer(last)
        shift = "" if first == 0 else f" + {first_row}"
        self.write_line(f"first = {first_row} if stage == EVERY_STAGE else frame[FIRST_ROW]{shift}")
        self.write_line(f"last_row = {last_row} if stage == EVERY_STAGE else frame[STOP_ROW]{shift} - 1")
        with self.writer.open_block("for start in range(first, last_row + 1, max(tile, 1)):"):
            self.write_line("stop = min(start + tile, last_row + 1)")
            for name, location in self.layout.tiles.items():
                self.write_line(
                    f"{self.identifiers(name)} = {self.writer.format_view_or_scalar_access(location)}"
                )
            self._write_array_initialization(self.layout.tiles, [self.layout])
            self._write_loop_body(self.layout.root)

    def _write_array_initialization(
        self, locations: Mapping[str, ArrayLocation], layouts: Sequence[StageLayout]
    ) -> None:
        schedule = self.writer.schedule
        paths = {statement: path for layout in layouts for statement, path in layout.paths.items()}
        for name, location in locations.items():
            if location.region in ("x", "direction"):
                continue
            operation = "sum"
            if statements := schedule.writers.get(name):
                is_local_variable = not location.strides and name not in schedule.reductions
                if is_local_variable or self._writes_each_target_entry_once(
                    statements[0], paths[statements[0]]
                ):
                    continue
                operation = statements[0].operation
            address, size = self.writer.format_start_address(location), self.format_integer(location.size)
            self.write_line(f"fill({address}, {size}, {_REDUCTIONS[operation].identity})")

    def _writes_each_target_entry_once(self, statement: Accumulate, path: LoopPath) -> bool:
        """Whether only this statement writes its array, and writes each entry exactly once."""
        schedule, name = self.writer.schedule, statement.target_name
        if len(schedule.writers[name]) > 1 or name in schedule.reductions:
            return False
        axes = schedule.program.arrays[name].axes
        loops = [loop for loop in statement.loops if loop not in statement.reduction_loops]
        spans = {loop.index: compute_loop_bounds(loop, statement.loops) for loop in loops}
        is_ragged = any(spans[loop.index] != loop.span for loop in loops)
        return (
            tuple(map(spans.get, get_subscripts(statement.target))) == axes
            and len(loops) == len(axes)
            and (
                isinstance(statement, Contraction)
                or _compute_target_loop_depth(statement, path) == len(loops)
            )
            and not (is_ragged and name in schedule.program.outputs)
        )

    def _write_loop_body(self, body: LoopBody) -> None:
        for prefetch in self.prefetches.get(body, ()):
            self._write_row_prefetch(prefetch)
        for item in body.items:
            if isinstance(item, LoopNest):
                self._write_loop(item)
            elif isinstance(item, Contraction):
                self._write_contraction_call(item)
            else:
                self._write_statement(item)

    def _write_row_prefetch(self, prefetch: RowPrefetch) -> None:
        first, last = map(self._format_entry_address, (prefetch.first, prefetch.last))
        if prefetch.first == prefetch.last:
            self.write_line(f"prefetch({first})")
            return
        stride = self.format_integer(self.writer.inputs[get_reference_name(prefetch.first)].strides[-1])
        self.write_line(
            f"prefetch_row_part({first}, {last}, {stride}, {prefetch.part_index}, {prefetch.part_count})"
        )

    def _write_loop(self, nest: LoopNest) -> None:
        loop, is_vector, is_row = nest.level
        for statement in self.reductions_by_nest[nest]:
            accumulator = self.identifiers.create_identifier(f"{statement.target_name}_{statement.operation}")
            self.accumulator_names[statement] = accumulator
            identity = _REDUCTIONS[statement.operation].identity
            if self._find_simd_loop_index(statement) is not None:
                identity = f"broadcast({identity})"
            self.write_line(f"{accumulator} = {identity}")
        index, outer_vector_index = self.identifiers(loop.index.name), self.vector_index
        start, stop = ("start", "stop") if is_row else map(self.format_integer, (loop.first, loop.last + 1))
        if loop.first.is_Indexed:
            self._write_sparse_row_prefetch(nest)
        if is_vector:
            lane_start = self.writer.get_lane_start_identifier(f"{index}_0")
            header = f"for {lane_start} in range({start}, {stop}, LANES):"
        else:
            header = f"for {index} in range({start}, {stop}):"
        with self.writer.open_block(header):
            if is_vector:
                self.write_line(f"{index} = lanes({lane_start}, {stop})")
                self.vector_index = loop.index
            self.cached_variables = self.cached_variables.new_child()
            self._write_loop_body(nest)
            self.cached_variables = self.cached_variables.parents
            self.vector_index = outer_vector_index
        for statement in self.reductions_by_nest[nest]:
            self._write_store_or_accumulation(statement, self.accumulator_names[statement])

    def _write_sparse_row_prefetch(self, nest: LoopNest) -> None:
        """The hardware prefetcher stalls along a sparse row while its indirect loads are pending."""
        index, first, last = nest.level.loop
        names = dict.fromkeys(
            get_reference_name(read)
            for statement, path in self.layout.paths.items()
            if nest in path
            for read in statement.read_references
            if get_subscripts(read) == (index,)
        )
        for name in names:
            if name in self.writer.inputs:
                start, stop = (
                    f"address({self.identifiers(name)}, {self.format_integer(bound)})"
                    for bound in (first, last + 1)
                )
                self.write_line(f"prefetch_range({start}, {stop})")

    def _find_simd_loop_index(self, statement: Accumulate) -> sp.Symbol | None:
        return next((nest.index for nest in self.layout.paths[statement] if nest.level.is_vector), None)

    def _write_statement(self, statement: Accumulate) -> None:
        may_be_infinite = self.writer.may_be_infinite if statement.is_derivative else None
        value = format_expression(
            statement.body,
            self._format_reference_and_cache_load,
            may_be_infinite,
            self._assign_to_cached_temporary,
        )
        reduction = _REDUCTIONS[statement.operation]
        if self.vector_index is not None and self.vector_index not in find_free_indices(statement.target):
            value = f"mask_lanes({self.identifiers(self.vector_index.name)}, {value}, {reduction.identity})"
        if accumulator := self.accumulator_names.get(statement):
            self.write_line(reduction.update_template.format(target=accumulator, value=value))
        else:
            self._write_store_or_accumulation(statement, value)

    def _write_store_or_accumulation(self, statement: Accumulate, value: str) -> None:
        """Store or accumulate `value`, the total contribution of `statement` to one entry of its target."""
        name, reduction = statement.target_name, _REDUCTIONS[statement.operation]
        vector_index = self._find_simd_loop_index(statement)
        if vector_index is not None and vector_index not in find_free_indices(statement.target):
            value = f"{reduction.lane_reduction}({value})"
        if name in self.layout.registers or name in self.scalar_variables:
            target, is_assignment = self.identifiers(name), name not in self.initialized_names
            self.initialized_names.add(name)
        elif statement.target.is_Indexed:
            target = self._format_array_entry(statement.target)
            is_assignment = self._writes_each_target_entry_once(statement, self.layout.paths[statement])
        else:
            target, is_assignment = self.writer.format_view_or_scalar_access(self.locations[name]), False
        template = "{target} = {value}" if is_assignment else reduction.update_template
        self.write_line(template.format(target=target, value=value))

    def _format_reference_and_cache_load(self, leaf: sp.Expr) -> str:
        form, name = self.writer.form, get_reference_name(leaf)
        if not leaf.is_Indexed:
            is_integer = leaf.is_integer or name in form.sizes
            return f"convert_to_float({self.identifiers(name)})" if is_integer else self.identifiers(name)
        if name in self.layout.registers:
            return self.identifiers(name)
        if leaf not in self.cached_variables:
            suffix = "".join(map(self.format_integer, leaf.indices))
            self.cached_variables[leaf] = self.identifiers.create_identifier(f"{name}_{suffix}")
            value = self._format_array_entry(leaf)
            if name in form.index_array_names:
                value = f"convert_to_float({value})"
            self.write_line(f"{self.cached_variables[leaf]} = {value}")
        return self.cached_variables[leaf]

    def _assign_to_cached_temporary(self, source: str) -> str:
        if source not in self.cached_variables:
            self.cached_variables[source] = self.identifiers.create_identifier("temp")
            self.write_line(f"{self.cached_variables[source]} = {source}")
        return self.cached_variables[source]

    def _format_array_entry(self, reference: sp.Expr) -> str:
        subscripts = ", ".join(map(self._format_subscript, reference.indices))
        return f"{self.identifiers(get_reference_name(reference))}[{subscripts}]"

    def _format_entry_address(self, reference: sp.Expr) -> str:
        subscripts = ", ".join(map(self.format_integer, reference.indices))
        return f"address({self.identifiers(get_reference_name(reference))}, ({subscripts},))"

    def _format_subscript(self, subscript: sp.Expr) -> str:
        """A lane range supports only `lanes * stride + offset`, in that order."""
        index = self.vector_index
        if index is None or subscript == index or index not in find_free_indices(subscript):
            return self.format_integer(subscript)
        stride = compute_subscript_stride(subscript, index)
        offset = sp.expand(subscript - stride * index)
        source = self.format_integer(index)
        if stride != 1:
            source += f"*({self.format_integer(stride)})"
        return source if offset == 0 else f"{source} + ({self.format_integer(offset)})"

    def _write_contraction_call(self, product: Contraction) -> None:
        writer, is_assignment = self.writer, self._writes_each_target_entry_once(product, ())
        target, left, right = map(self.format_integer, (product.target, product.left, product.right))
        index = self.format_integer(product.reduction_loops[0].index)
        self.write_line(f"# {target} {'=' if is_assignment else '+='} {left} * {right}, summed over {index}")
        locations = writer.storage.locations | self.layout.tiles | writer.inputs
        call = build_contraction_call(product, self.layout, locations, accumulate=not is_assignment)
        with writer.open_block(f"{call.function_name}("):
            for group in call.argument_groups:
                self.write_line(", ".join(map(self._format_call_argument, group)) + ",")
        self.write_line(")")

    def _format_call_argument(self, argument: sp.Expr) -> str:
        return self._format_entry_address(argument) if argument.is_Indexed else self.format_integer(argument)


def _compute_target_loop_depth(statement: Accumulate, path: LoopPath) -> int:
    """The number of outer loops that determine which entry of its target a statement writes."""
    indices = find_free_indices(statement.target)
    return max((depth for depth, nest in enumerate(path, 1) if nest.index in indices), default=0)
