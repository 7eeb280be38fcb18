"""The state that the stages of a generated kernel share: its lines, identifiers and inputs."""

import contextlib
import functools
from collections.abc import Iterator

import sympy as sp

from symdescent.backends.cpu.identifiers import IdentifierTable, IntegerPrinter
from symdescent.backends.cpu.storage import ArrayLocation, StoragePlan
from symdescent.compiler.inputs import (
    KernelInput,
    StorageFormats,
    assign_extent_slots,
    assign_size_and_data_slots,
    build_kernel_input_layouts,
)
from symdescent.compiler.schedule import Schedule
from symdescent.ir.index_form import find_referenced_names, get_reference_name
from symdescent.ir.primitives import may_be_infinite

_SIGNATURE = "def kernel(frame: Ints, x: Floats, out: Floats) -> None:"
_INDENT = "    "
_POINTER_REGIONS = frozenset({"x", "out"})  # arguments of the kernel; the others are addresses in the frame
_REGION_SLOT_NAMES = {"work": "WORK", "sums": "SUMS", "scratch": "SCRATCH", "direction": "DIRECTION"}


class SourceWriter:
    def __init__(self, schedule: Schedule, storage: StoragePlan, formats: StorageFormats) -> None:
        self.schedule, self.storage, self.program = schedule, storage, schedule.program
        self.form = self.program.form
        self.identifiers = IdentifierTable()
        for name in (*self.form.sizes, *self.form.arrays):  # the user's names have priority
            self.identifiers(name)
        self.get_lane_start_identifier = functools.cache(self.identifiers.create_identifier)
        self.inputs = build_kernel_input_layouts(self.program, formats)
        self.format_integer = IntegerPrinter(self._format_integer_leaf).doprint
        self._extent_slots = assign_extent_slots(self.form, formats)
        self._possibly_infinite_names: set[str] = set()
        for statement in self.program.statements:
            if self.may_be_infinite(statement.body):
                self._possibly_infinite_names.add(statement.target_name)
        self._lines: list[str] = []
        self._depth = 1
        self._used_regions: set[str] = set()

    def write_line(self, line: str) -> None:
        self._lines.append(_INDENT * self._depth + line if line else "")

    @contextlib.contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        self.write_line(header)
        self._depth += 1
        line_count = len(self._lines)
        yield
        if len(self._lines) == line_count:
            self.write_line("pass")
        self._depth -= 1

    def assemble_kernel_source(self) -> str:
        """Return the kernel: its signature, the inputs that the written lines use, and those lines."""
        body, self._lines = self._lines, []
        self._write_input_bindings()
        return "\n".join([_SIGNATURE, *self._lines, *body, ""])

    def may_be_infinite(self, expr: sp.Expr) -> bool:
        names = find_referenced_names(expr).difference(self.form.sizes)
        return bool(names) and (not names.isdisjoint(self._possibly_infinite_names) or may_be_infinite(expr))

    def format_start_address(self, location: ArrayLocation, shift: sp.Expr = sp.S.Zero) -> str:
        """The address of the first entry of an array, plus `shift` elements."""
        self._used_regions.add(location.region)
        if (offset := location.offset + shift) == 0:
            return location.region
        base = f"address({location.region})" if location.region in _POINTER_REGIONS else location.region
        return f"{base} + 8*({self.format_integer(offset)})"

    def format_view_or_scalar_access(self, location: ArrayLocation) -> str:
        """A view of an array, or the memory access of a scalar."""
        if location.strides:
            origin = self.format_start_address(location, location.origin_offset)
            arguments = ", ".join([origin, *map(self.format_integer, location.strides)])
            return f"{'padded_view' if location.is_padded else 'view'}({arguments})"
        self._used_regions.add(location.region)
        pointer = location.region if location.region in _POINTER_REGIONS else f"floats({location.region})"
        return f"{pointer}[{self.format_integer(location.offset)}]"

    def _write_input_bindings(self) -> None:
        used_names = {name for layout in self.storage.layouts for name in layout.uses}
        if len(self.storage.layouts) > 1:
            self.write_line("stage, tile = frame[STAGE], frame[TILE]")
        slots = assign_size_and_data_slots(self.form)
        for name in self.form.sizes:
            self.write_line(f"{self.identifiers(name)} = frame[{slots[name]}]")
        for name, kernel_input in self.inputs.items():
            if name in used_names:
                self.write_line(f"{self.identifiers(name)} = {self._format_input_access(kernel_input)}")
        names = [*(array.name for array in self.form.parameters), *self.program.direction_names]
        accesses = {
            name: self.format_view_or_scalar_access(self.storage.locations[name])
            for name in names
            if name in used_names
        }
        for region in sorted(self._used_regions - _POINTER_REGIONS):
            self.write_line(f"{region} = frame[{_REGION_SLOT_NAMES[region]}]")
        for name, access in accesses.items():
            self.write_line(f"{self.identifiers(name)} = {access}")

    def _format_input_access(self, kernel_input: KernelInput) -> str:
        origin = f"frame[{kernel_input.slot}]"
        if not kernel_input.strides:
            return f"floats({origin})[0]"
        if (byte_offset := kernel_input.origin_byte_offset) != 0:
            origin += f" - ({self.format_integer(byte_offset)})"
        arguments = ", ".join([origin, *map(self.format_integer, kernel_input.strides)])
        return f"{kernel_input.view_function_name}({arguments})"

    def _format_integer_leaf(self, leaf: sp.Expr) -> str:
        if leaf.is_Indexed:
            subscripts = ", ".join(map(self.format_integer, leaf.indices))
            return f"{self.identifiers(get_reference_name(leaf))}[{subscripts}]"
        if leaf in self._extent_slots:
            return f"frame[{self._extent_slots[leaf]}]"
        return leaf.name if leaf.is_Dummy else self.identifiers(leaf.name)
