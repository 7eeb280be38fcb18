"""A cost and its derivatives as standalone source, and as functions that run that source."""

import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from symdescent.api import binding
from symdescent.backends.export.array_libraries import ARRAY_LIBRARIES
from symdescent.backends.export.c_source import generate_c_file
from symdescent.backends.export.programs import FUNCTION_NAMES
from symdescent.backends.export.python_source import create_input_identifiers, generate_python_module
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm

type Library = Literal["numpy", "jax", "torch"]
type Array = Any  # of the chosen library, which need not be installed
type _Shapes = tuple[tuple[str, tuple[int, ...]], ...]


def generate_code(request: binding.LoweringRequest, language: str, cost_text: str, prefix: str) -> str:
    if language not in (*ARRAY_LIBRARIES, "c"):
        raise Error(f'language must be "c", "numpy", "jax" or "torch", not {language!r}.')
    form = binding.lower_and_stabilize_cost(request)
    if language == "c":
        return generate_c_file(form, cost_text, prefix)
    return generate_python_module(form, language, cost_text)


class ExportedCost:
    """The value and the derivatives of a cost in NumPy, JAX or PyTorch. `Cost.lambdify` returns one.

    Each function takes the parameters, the data and any sizes as keywords, and ignores other keywords.

    >>> import symdescent as sd
    >>> functions = sd.Cost("norm(X @ w - y)^2", wrt="w").lambdify()
    >>> functions.gradient(w=[1, 1], X=[[1, 2], [3, -1]], y=[1, 0])
    {'w': array([16.,  4.])}
    """

    def __init__(self, request: binding.LoweringRequest, library: Library, cost_text: str) -> None:
        if library not in tuple(ARRAY_LIBRARIES):
            hint = ' For C, use generate_code("c").' if library == "c" else ""
            raise Error(f'library must be "numpy", "jax" or "torch", not {library!r}.{hint}')
        self._request, self.library, self._cost_text = request, library, cost_text
        names = [*request.symbol_table.names, *request.symbol_table.size_names]
        identifiers = create_input_identifiers(names)
        self._name_by_keyword = {identifiers(name): name for name in names} | {name: name for name in names}

    def __repr__(self) -> str:
        return f"ExportedCost({self._cost_text!r}, library={self.library!r})"

    @functools.cached_property
    def source(self) -> str:
        """A module that defines the five functions, and imports nothing from symdescent."""
        return generate_python_module(
            binding.lower_and_stabilize_cost(self._request), self.library, self._cost_text
        )

    def value(self, /, **inputs: Array) -> Array:
        return self._call_function("value", inputs)

    def gradient(self, /, **inputs: Array) -> dict[str, Array]:
        """The gradient by each parameter, in the shape of that parameter."""
        return self._call_function("gradient", inputs)

    def value_and_gradient(self, /, **inputs: Array) -> tuple[Array, dict[str, Array]]:
        return self._call_function("value_and_gradient", inputs)

    def hessian(self, /, **inputs: Array) -> Array:
        """The matrix over the flat vector: the parameters in order, each in row-major order."""
        return self._call_function("hessian", inputs)

    def hvp(self, direction: Array | dict[str, Array], /, **inputs: Array) -> Array | dict[str, Array]:
        """The Hessian times `direction`, in the same form: a dict by parameter name, or a flat vector."""
        return self._call_function("hvp", inputs, direction)

    def _call_function(self, function_name: str, inputs: Mapping[str, Array], *arguments: Array) -> Array:
        names = self._name_by_keyword
        values = {names[keyword]: value for keyword, value in inputs.items() if keyword in names}
        try:
            shapes = tuple((name, tuple(np.shape(value))) for name, value in values.items())
            function, keywords = _load_function(
                _lower_for_shapes(self._request, shapes), self.library, function_name
            )
            return function(
                *arguments, **{keywords[name]: values[name] for name in values if name in keywords}
            )
        except Error:
            raise
        except (TypeError, ValueError) as error:
            raise Error(f"Invalid inputs for {function_name}: {error}") from error


@functools.lru_cache(maxsize=256)
def _lower_for_shapes(request: binding.LoweringRequest, shapes: _Shapes) -> IndexForm:
    """As in a kernel, the inputs decide which plain symbols are arrays."""
    table, parameters = request.symbol_table, request.parameters
    if missing_names := [name for name in table.names if name not in dict(shapes) and name != "n"]:
        raise Error(f"No value is given for {', '.join(missing_names)}. Pass each as a keyword argument.")
    return binding.lower_and_stabilize_cost(
        binding.make_lowering_request(table, parameters, {}, dict(shapes))
    )


@functools.lru_cache(maxsize=256)
def _load_function(
    form: IndexForm, library: Library, function_name: str
) -> tuple[Callable[..., Array], dict[str, str]]:
    """One function of the module, and the keyword of each input. A value needs no derivation of a Hessian."""
    if importlib.util.find_spec(library) is None:
        raise Error(f"{ARRAY_LIBRARIES[library].title} is not installed. Run: pip install {library}")

    def call_other_function(name: str, /, *arguments: Array, **inputs: Array) -> Array:
        return _load_function(form, library, name)[0](*arguments, **inputs)

    namespace: dict[str, Callable[..., Array]] = {
        name: functools.partial(call_other_function, name) for name in FUNCTION_NAMES
    }
    exec(
        compile(generate_python_module(form, library, "", [function_name]), f"<{library} cost>", "exec"),
        namespace,
    )
    names = [*form.arrays, *form.sizes]
    return namespace[function_name], dict(
        zip(names, map(create_input_identifiers(names), names), strict=True)
    )
