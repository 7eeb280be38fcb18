"""A cost bound to its data."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping

import numpy as np
lazy from numpy.typing import ArrayLike

from symdescent.autodiff import kernel_programs
from symdescent.backends.cpu.compiled_program import ProgramFactory, get_compiled_program
from symdescent.compiler import frame
from symdescent.compiler.inputs import (
    StorageFormats,
    detect_storage_format,
    get_array_frame_slot_values,
    get_data_address,
)
from symdescent.data.large import is_dask_collection, is_sparse
from symdescent.data.libraries import Container
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm
from symdescent.runtime.allocation import check_allocation
from symdescent.runtime.evaluation import Evaluation
from symdescent.runtime.evaluator import Evaluator
from symdescent.runtime.size_binding import infer_sizes_and_check_subscripts
lazy from symdescent.autodiff.row_gradients import build_row_gradients_program
lazy from symdescent.runtime.dask_execution import DaskStageRunner, align_and_persist_row_chunks

MAX_DENSE_HESSIAN_SIZE = 16_384  # the parameter count at which the matrix takes 2 GiB
_FLOAT64 = np.dtype(np.float64)
_MAX_EXACT_INTEGER = 2**53  # in float64
_MAX_SIZE = 2**40  # longer than any axis in memory, and far from an overflow of int64


class Kernel:
    """The value and the derivatives of a cost, as functions of the flat vector x. `Cost.compile` returns one.

    Each function is compiled on first use, and is thread-safe.

    >>> import symdescent as sd
    >>> kernel = sd.Cost("(a - 1)^2 + a*b^2").compile()
    >>> kernel.value_and_gradient([2, 3])
    (19.0, array([11., 12.]))
    """

    def __init__(
        self,
        form: IndexForm,
        values: Mapping[str, Container],
        shapes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`values` has all the data and any of the sizes. `shapes` has any of the parameters."""
        self.form = form
        self.values = {array.name: values[array.name] for array in form.data}
        self.max_indices: dict[str, int] = {}  # of each index array
        index_bounds = []
        for name in sorted(form.index_array_names):
            self.values[name] = indices = _convert_to_index_array(name, self.values[name])
            self.max_indices[name] = int(indices.max())
            index_bounds.append((name, (int(indices.min()), self.max_indices[name])))
        # Before axes of length 1 are added or removed. Loading a stored result binds these shapes again.
        self.input_shapes = (
            *((name, value.shape) for name, value in self.values.items()),
            *(shapes or {}).items(),
        )
        explicit_sizes = tuple(
            (name, _convert_to_nonnegative_integer_size(name, values[name]))
            for name in form.sizes
            if name in values
        )
        self._sizes, self.shapes, self.layout = infer_sizes_and_check_subscripts(
            form, self.input_shapes, explicit_sizes, tuple(index_bounds)
        )
        self.parameter_shapes: dict[str, tuple[int, ...]] = dict(self.layout.shapes)
        self.size: int = self.layout.size
        self._input_slots = list(self._sizes)
        self._formats: StorageFormats = ()
        self._is_column_major = False
        extents = [bound for _, bounds in index_bounds for bound in bounds]
        for name, value in self.values.items():
            if value.shape != self.shapes[name]:
                self.values[name] = value = _densify_and_reshape(value, self.shapes[name])
            self._input_slots += get_array_frame_slot_values(value)
            if type(value) is np.ndarray and value.ndim == 2 and value.strides[0] < value.strides[1]:
                self._is_column_major = True
            if data_format := detect_storage_format(value):
                self._formats += ((name, data_format),)
                if is_sparse(value):
                    extents.append(value.nnz)
        self._input_slots += extents
        self._sizes_and_extents = (*self._sizes, *extents)
        self.is_distributed = any(map(is_dask_collection, self.values.values()))
        if self.is_distributed:
            self.values |= align_and_persist_row_chunks(form, self.values)
        self._idle_evaluators: dict[ProgramFactory, list[Evaluator]] = {}

    def __reduce__(self) -> tuple[Callable[..., Kernel], tuple[object, ...]]:
        return _rebuild_kernel, (self.form, self.values, self.sizes, self.parameter_shapes)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.form.sizes, self._sizes, strict=True))

    @property
    def source(self) -> str:
        """The generated source of `value_and_gradient`."""
        return get_compiled_program(
            kernel_programs.build_gradient_program, self.form, formats=self._formats
        ).source

    def value(self, x: ArrayLike) -> float:
        return float(self._run_program(kernel_programs.build_value_program, x)[0])

    def gradient(self, x: ArrayLike) -> np.ndarray:
        return self.value_and_gradient(x)[1]

    def value_and_gradient(self, x: ArrayLike) -> tuple[float, np.ndarray]:
        output = self._run_program(kernel_programs.build_gradient_program, x)
        return output.item(0), output[1:]

    def hessian(self, x: ArrayLike) -> np.ndarray:
        if self.size > MAX_DENSE_HESSIAN_SIZE:
            raise Error(
                f"A dense Hessian of {self.size} parameters exceeds the limit of {MAX_DENSE_HESSIAN_SIZE}. "
                "Use hvp(x, v), which never forms it."
            )
        return Evaluation(self._run_program(kernel_programs.build_hessian_program, x), self.size).hessian

    def hvp(self, x: ArrayLike, v: ArrayLike) -> np.ndarray:
        """The Hessian at x times the vector v."""
        return self._run_program(
            kernel_programs.build_hvp_program, x, self._convert_to_parameter_vector("v", v)
        )

    def compute_row_gradients(self, x: ArrayLike) -> np.ndarray:
        """The gradient of each data row's cost, as one row of a matrix. Their mean is `gradient(x)`.

        >>> import symdescent as sd
        >>> sd.Cost("mean((a - y)^2)", wrt="a").compile({"y": [1, 4]}).compute_row_gradients([2]).tolist()
        [[2.0], [-4.0]]
        """
        return self._run_program(build_row_gradients_program, x).reshape(1 + self.size, -1)[1:].T

    def unpack(self, x: ArrayLike) -> dict[str, float | np.ndarray]:
        """The parameters in the flat vector `x`, by name: floats, and arrays in their own shapes."""
        return self.layout.unpack(self._convert_to_parameter_vector("x", x))

    def create_evaluator(self, build_program: ProgramFactory, *arguments: Hashable) -> Evaluator:
        """A new evaluator of `build_program(form, *arguments)`. See `autodiff.kernel_programs`."""
        compiled = get_compiled_program(build_program, self.form, *arguments, formats=self._formats)
        requirements = compiled.get_requirements(self._sizes_and_extents, self._is_column_major)
        check_allocation(
            requirements.value_count,
            "The output and the temporaries of the kernel",
            "Reduce the number of parameters, or the lengths of sums that are nested in one another.",
        )
        stage_runner = (
            DaskStageRunner(compiled, requirements, self.values, self.size) if self.is_distributed else None
        )
        return Evaluator(compiled, requirements, self._input_slots, self.values, stage_runner)

    def create_kernel_for_form(self, form: IndexForm, **values: Container | float) -> Kernel:
        """A kernel for a `form` derived from this one, on the same data updated by `values`."""
        if not (form.data or form.sizes):
            return get_data_free_kernel(form)
        kernel = _rebuild_kernel(form, {**self.values, **values}, self.sizes, self.parameter_shapes)
        kernel.input_shapes = self.input_shapes
        return kernel

    def _run_program(
        self, build_program: ProgramFactory, x: ArrayLike, direction: np.ndarray | None = None
    ) -> np.ndarray:
        vector = self._convert_to_parameter_vector("x", x)
        idle_evaluators = self._idle_evaluators.setdefault(build_program, [])
        try:
            evaluator = idle_evaluators.pop()
        except IndexError:
            evaluator = self.create_evaluator(build_program)
        if direction is not None:
            evaluator.frame[frame.DIRECTION] = get_data_address(direction)
        output = evaluator(vector)
        idle_evaluators.append(evaluator)
        return output

    def _convert_to_parameter_vector(self, argument_name: str, value: ArrayLike) -> np.ndarray:
        try:
            array = np.asarray(value)
            if array.dtype is not _FLOAT64:
                array = array.astype(_FLOAT64, casting="same_kind", copy=False)
            vector = array.ravel()  # contiguous, by copying if necessary
        except TypeError, ValueError:
            vector = None
        if vector is None or vector.size != self.size:
            names = ", ".join(
                f"{name} {shape or ''}".strip() for name, shape in self.parameter_shapes.items()
            )
            actual = type(value).__name__ if vector is None else vector.size
            raise Error(
                f"{argument_name} must be a flat vector of {self.size} real numbers, "
                f"for {names}; not {actual}."
            )
        return vector


@functools.lru_cache(maxsize=256)
def get_data_free_kernel(form: IndexForm) -> Kernel:
    """A form with no data and no sizes has nothing to bind, so all callers share one kernel."""
    return Kernel(form, {})


def _rebuild_kernel(
    form: IndexForm,
    values: dict[str, Container | float],
    sizes: dict[str, int],
    shapes: dict[str, tuple[int, ...]],
) -> Kernel:
    arrays = {
        name: value if getattr(value, "ndim", 0) else np.asarray(value)
        for name, value in (sizes | values).items()
    }
    return Kernel(
        form, arrays, {array.name: shapes[array.name] for array in form.parameters if array.name in shapes}
    )


def _densify_and_reshape(value: Container, shape: tuple[int, ...]) -> np.ndarray:
    """Add or remove axes of length 1. A sparse matrix with such an axis is no larger than a vector."""
    return (value.toarray() if is_sparse(value) else value).reshape(shape)


def _convert_to_index_array(name: str, values: Container) -> Container:
    if is_sparse(values):
        check_allocation(math.prod(values.shape), f"A dense copy of the subscript {name}", "Use fewer rows.")
        values = values.toarray()
    if values.dtype == np.int64:
        return values
    if is_dask_collection(values):
        convert_block = functools.partial(_convert_to_index_array, name)
        return values.map_blocks(convert_block, meta=np.empty((0,) * values.ndim, np.int64))
    is_invalid = (values != np.floor(values)) | (abs(values) > _MAX_EXACT_INTEGER)
    if is_invalid.any():
        flat_index = int(is_invalid.argmax())
        row = flat_index // math.prod(values.shape[1:])
        raise Error(f"{name} is used as a subscript, but its row {row} holds {values.flat[flat_index]}.")
    return values.astype(np.int64)


def _convert_to_nonnegative_integer_size(name: str, value: np.ndarray) -> int:
    if value.size != 1 or not float(value.item()).is_integer() or not 0 <= value.item() < _MAX_SIZE:
        actual = f"{value.item():g}" if value.size == 1 else f"an array of shape {value.shape}"
        raise Error(f"{name} is a size or a limit, so it must be one integer from 0 to 2^40, not {actual}.")
    return int(value.item())
