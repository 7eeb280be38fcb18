"""The primitives and the helper functions of NumPy, JAX and PyTorch. `xp` stands for the library."""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.backends.export.programs import FUNCTION_NAMES
from symdescent.backends.export.scalar_printer import Target
from symdescent.ir import special_functions as special

_DIRECT_FUNCTION_NAMES = "exp log floor sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_TEMPLATES: dict[sp.FunctionClass, str] = {
    **{getattr(sp, name): f"xp.{name}({{0}})" for name in _DIRECT_FUNCTION_NAMES.split()},
    special.Expm1: "xp.expm1({0})",
    special.Log1p: "xp.log1p({0})",
    sp.Abs: "abs({0})",
    sp.sign: "xp.sign({0})",
    sp.Mod: "xp.remainder({0}, {1})",
    sp.atan2: "xp.atan2(remove_zero_sign({0}), {1})",
    sp.erf: "special.erf({0})",
    sp.erfc: "special.erfc({0})",
    sp.gamma: "special.gamma({0})",
    special.LogAbsGamma: "special.gammaln({0})",
    sp.polygamma: "polygamma(round(+{0}), {1})",
    sp.Max: "xp.maximum({0}, {1})",
    sp.Min: "xp.minimum({0}, {1})",
    sp.sech: "(1.0 / xp.cosh({0}))",
    special.Hypot: "xp.hypot({0}, {1})",
    special.Sigmoid: "sigmoid({0})",
    special.CrossEntropy: "cross_entropy({0}, {1})",
    special.SigmoidResidual: "sigmoid_residual({0}, {1})",
    special.ZeroSafeProduct: "zero_safe_product({0}, {1})",
    special.OpaqueSum: "({0} + {1})",
    special.OpaqueQuotient: "({0} / {1})",
    # The limits of these two depend on the dtype.
    special.FiniteMaxShift: "clamp_to_finite(xp.maximum({0}, {1}))",
    special.PowerOfTwoScale: "power_of_two_scale({0}, {1})",
    # As in a kernel, NaN compares unequal.
    sp.KroneckerDelta: "to_float({0} == {1}, {like})",
    special.IsZero: "to_float({0} == 0.0, {like})",
    special.Select: "xp.where({0} == 0.0, {2}, {1})",
}

_COMMON_DEFINITIONS = '''
inf = math.inf
nan = math.nan

def adjust_rank(name, array, unit_axes):
    """Add or remove axes of length 1. `unit_axes` has, for each axis, whether its length is 1."""
    if array.ndim == len(unit_axes):
        return array
    lengths = [length for length in array.shape if length != 1]
    free_count = unit_axes.count(False)
    if len(lengths) > free_count or len(lengths) < free_count > 1:
        raise ValueError(f"{name} must have rank {len(unit_axes)}, but has shape {tuple(array.shape)}.")
    return array.reshape([1 if is_unit or not lengths else lengths.pop(0) for is_unit in unit_axes])

def check_shape(name, array, shape):
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but the cost needs {shape}.")

def get_size(sizes, name, default=None):
    size = sizes.get(name, default)
    if size is None:
        raise ValueError(f"The size {name} cannot be inferred from the shapes. Pass it as a keyword.")
    if size != int(size) or size < 0:
        raise ValueError(f"The size {name} must be a nonnegative integer, not {size}.")
    return int(size)

def check_size_names(sizes, names):
    for name in sizes.keys() - names:
        raise ValueError(f"{name} is not an input or a size of the cost.")

def check_differentiated_inputs(keywords):
    for keyword in set(keywords).difference(PARAMETER_KEYWORDS):
        raise ValueError(f"{keyword} is data, so it has no derivative. Make it a parameter of the cost.")

def truncate_axis(array, axis, length, max_surplus):
    """A sum may cover a prefix of its data."""
    is_prefix = array.shape[axis] <= length + max_surplus
    return array[(slice(None),) * axis + (slice(max(length, 0)),)] if is_prefix else array

def check_subscripts(name, lower, upper, first, last):
    if lower <= upper and (lower < first or upper > last):
        raise ValueError(f"A subscript of {name} runs from {lower} to {upper}, outside {first} to {last}.")

def get_index_range(indices):
    return int(indices.min()), int(indices.max())

def min_index(*indices):
    return functools.reduce(lambda a, b: (a + b - abs(a - b)) // 2, indices)

def max_index(*indices):
    return functools.reduce(lambda a, b: (a + b + abs(a - b)) // 2, indices)

def split_direction(direction, names, shapes, like):
    """The arrays of a direction, which is a dict by name or a flat vector."""
    sizes = [math.prod(shape) for shape in shapes]
    if isinstance(direction, dict):
        if direction.keys() != set(names):
            raise ValueError(f"The direction must have the keys {names}, not {list(direction)}.")
        parts = [to_float(direction[name], like).reshape(-1) for name in names]
        for name, part, size in zip(names, parts, sizes):
            check_shape(f"The flattened direction of {name}", part, (size,))
        return parts
    flat = to_float(direction, like).reshape(-1)
    check_shape("The direction", flat, (sum(sizes),))
    return [flat[stop - size : stop] for size, stop in zip(sizes, itertools.accumulate(sizes))]

def build_dict(names, arrays, shapes):
    return {name: array.reshape(shape) for name, array, shape in zip(names, arrays, shapes)}

def concatenate_flat(arrays):
    return xp.concatenate([array.reshape(-1) for array in arrays])

def permute_axes(array, axes):
    return xp.transpose(array, axes)

def einsum(subscripts, *operands):
    return xp.einsum(subscripts, *operands)

def dot_flat(a, b):
    return a.reshape(-1) @ b.reshape(-1)

def multiply_scores(a, b):
    return a @ b

def reduce_max(array, axes):
    return xp.max(array, axes, initial=-inf)

def sum_where(condition, values, axes):
    return xp.where(condition, values, 0.0).sum(axes)

def max_index_where(condition, indices, default):
    return reduce_max(xp.where(condition, indices, default), (-1,))

def add_to_slices(array, slices, values):
    array[slices] += values
    return array

def sqrt(x):
    return abs(xp.sqrt(x))  # so that 1/sqrt(-0.0) is +inf

def remove_zero_sign(x):
    return xp.where(x == 0.0, 0.0, x)

def sech_squared(x):
    return (1.0 / xp.cosh(x)) ** 2

def sigmoid(z):
    return xp.exp(xp.clip(z, None, 0.0)) / (1.0 + xp.exp(-abs(z)))

def cross_entropy(z, y):
    """softplus(z) - y*z, without cancellation."""
    return zero_safe_product(z, to_float(z > 0.0, z) - y) + xp.log1p(xp.exp(-abs(z)))

def sigmoid_residual(z, y):
    """sigmoid(z) - y, without cancellation."""
    is_positive = to_float(z > 0.0, z)
    return (is_positive - y) + (1.0 - 2.0 * is_positive) * (small := xp.exp(-abs(z))) / (1.0 + small)

def clamp_to_finite(x):
    limit = float(xp.finfo(x.dtype).max) / 2
    return xp.clip(x, -limit, limit)

def power_of_two_scale(a, b):
    """A power of two near max(|a|, |b|), with a normal reciprocal."""
    tiny = float(xp.finfo(a.dtype).tiny) * 2**22
    magnitude = xp.clip(xp.maximum(abs(a), abs(b)), tiny, 1 / tiny)
    return magnitude / (2.0 * xp.frexp(magnitude)[0])

def polygamma(order, x):
    if order == 0:
        return special.digamma(x)
    return (-1) ** (order + 1) * math.factorial(order) * special.zeta(to_float(order + 1, x), x)

def select_branch(is_true, if_true, is_false, if_false):
    """A comparison with NaN is neither true nor false, and the result is then NaN."""
    return xp.where(is_true | is_false, xp.where(is_true, if_true, if_false), nan)

def multiply_pair(a, b):
    return xp.where(((a == 0.0) & xp.isinf(b)) | ((b == 0.0) & xp.isinf(a)), 0.0, a * b)

def zero_safe_product(*factors):
    """The product of the chain rule, in which 0 * inf is 0."""
    return functools.reduce(multiply_pair, factors)

def recompute_if_nan(result, recompute):
    return recompute() if xp.isnan(result).any() else result

def zero_safe_contraction(result, subscripts, a, b):
    """`result`, which is einsum(subscripts, a, b), corrected so that 0 * inf is 0."""

    def sum_with_infinite_terms():
        finite_a, finite_b = (xp.where(xp.isinf(x), 0.0, x) for x in (a, b))
        signs, finite_signs = ([xp.sign(x), xp.sign(y)] for x, y in ((a, b), (finite_a, finite_b)))
        signed_count = einsum(subscripts, *signs) - einsum(subscripts, *finite_signs)
        count = einsum(subscripts, *map(abs, signs)) - einsum(subscripts, *map(abs, finite_signs))
        infinite_sum = xp.where(abs(signed_count) == count, signed_count * inf, nan)
        return einsum(subscripts, finite_a, finite_b) + xp.where(count > 0.0, infinite_sum, 0.0)

    return recompute_if_nan(result, sum_with_infinite_terms)
'''

_NUMPY_DEFINITIONS = '''
def get_prototype(*values):
    """A scalar with the common floating-point dtype of the arrays among `values`."""
    dtypes = [x.dtype for x in values if getattr(getattr(x, "dtype", None), "kind", "") == "f"]
    return np.zeros((), np.result_type(*dtypes or [float]))

def to_float(value, like):
    return np.asarray(value).astype(like.dtype, casting="same_kind", copy=False)

def to_indices(name, value, like):
    indices = np.asarray(value)
    if indices.dtype.kind not in "iub" and (indices % 1 != 0).any():
        raise ValueError(f"{name} is used as a subscript, so it must hold integers.")
    return indices.astype(np.int64, copy=False)

def zeros(shape, like):
    return np.zeros(shape, like.dtype)

def arange(start, stop, like):
    return np.arange(start, stop)

def einsum(subscripts, *operands):
    left, right = subscripts.partition("->")[0].split(",")
    is_matrix_product = bool(set(left) - set(right) and set(right) - set(left))
    return np.einsum(subscripts, *operands, optimize=is_matrix_product)

def multiply_scores(a, b):
    """a @ b, stored by columns: NumPy is slow to reduce or broadcast along a short contiguous axis."""
    return (b.T @ a.T).T

def sum_where(condition, values, axes):
    """A contraction needs no temporary array. It is correct unless it is NaN."""
    labels = range(condition.ndim)
    result_labels = [label for label in labels if label not in axes]
    total = np.einsum(condition, labels, np.broadcast_to(values, condition.shape), labels, result_labels)
    return recompute_if_nan(total, lambda: np.where(condition, values, 0.0).sum(axes))

def max_index_where(condition, indices, default):
    """The maximum of where(condition, indices, default) over the last axis. `indices` must increase."""
    ranks = np.arange(1, len(indices) + 1, dtype=np.min_scalar_type(len(indices)))
    candidates = np.insert(indices, 0, default if len(indices) else -inf)
    return candidates.take((condition * ranks).max(-1, initial=0))

def scatter_add(array, indices, values):
    np.add.at(array, indices, values)
    return array

def select_branch(is_true, if_true, is_false, if_false):
    """A comparison with NaN is neither true nor false, and the result is then NaN."""
    result, is_ordered = np.where(is_true, if_true, if_false), is_true | is_false
    return result if is_ordered.all() else np.where(is_ordered, result, nan)

def zero_safe_product(*factors):
    """The product of the chain rule, in which 0 * inf is 0."""
    product = np.multiply(*factors[:2])
    for factor in factors[2:]:
        is_reusable = product.ndim > 0 and product.shape == np.broadcast(product, factor).shape
        product = np.multiply(product, factor, out=product if is_reusable else None)
    return recompute_if_nan(product, lambda: functools.reduce(multiply_pair, factors))
'''

_JAX_DEFINITIONS = '''
def is_traced(value):
    return isinstance(value, jax.core.Tracer)

def use_exact_derivatives(function):
    """Let JAX differentiate by `gradient` and `hvp`: the branches of a stable form have other derivatives."""

    @functools.wraps(function)
    def call_with_custom_jvp(**inputs):
        traced = {key: x for key, x in inputs.items() if is_traced(x)}
        constants = {key: x for key, x in inputs.items() if key not in traced}

        def compute_jvp(primals, tangents):
            point, zero_type = constants | primals[0], jax.custom_derivatives.SymbolicZero
            nonzero = {key: x for key, x in tangents[0].items() if not isinstance(x, zero_type)}
            check_differentiated_inputs(nonzero)
            parts = [nonzero.get(key, jnp.zeros(jnp.shape(point[key]))) for key in PARAMETER_KEYWORDS]
            result, results = call_with_custom_jvp(**point), []
            if function.__name__ != "gradient":
                flat_gradient = concatenate_flat(map(gradient(**point).get, PARAMETER_NAMES))
                results.append(flat_gradient @ concatenate_flat(parts).astype(flat_gradient.dtype))
            if function.__name__ != "value":
                results.append(hvp(dict(zip(PARAMETER_NAMES, parts)), **point))
            return result, tuple(results) if len(results) > 1 else results[0]

        custom = jax.custom_jvp(lambda arrays: function(**constants, **arrays))
        custom.defjvp(compute_jvp, symbolic_zeros=True)
        return custom(traced) if traced else function(**inputs)

    return call_with_custom_jvp

def get_prototype(*values):
    """A scalar with the device and the common floating-point dtype of the arrays among `values`."""
    arrays = [x for x in values if hasattr(x, "dtype") and not getattr(x, "weak_type", False)]
    dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    devices = [x.device for x in values if isinstance(x, jax.Array) and not is_traced(x) and x.committed]
    device = devices[0] if devices and isinstance(devices[0], jax.Device) else None
    return jnp.zeros((), jnp.result_type(*dtypes or [float]), device=device)

def to_float(value, like):
    return jnp.asarray(value, like.dtype)

def to_indices(name, value, like):
    with jax.ensure_compile_time_eval():
        values = jnp.asarray(value)
        indices = values.astype(int)
        if is_traced(values):  # a fraction becomes a subscript that fails the bounds check
            return jnp.where(indices == values, indices, -(2**30))
        if (indices != values).any():
            raise ValueError(f"{name} is used as a subscript, so it must hold integers.")
        return indices

def get_index_range(indices):
    if is_traced(indices):
        return indices.min(), indices.max()
    with jax.ensure_compile_time_eval():
        return int(indices.min()), int(indices.max())

def guard_subscripts(array, name, lower, upper, first, last):
    """Traced subscripts cannot raise an error. If they are out of bounds, `array` becomes NaN."""
    if is_traced(lower) or is_traced(upper):
        return jnp.where((lower <= upper) & ((lower < first) | (upper > last)), nan, array)
    check_subscripts(name, lower, upper, first, last)
    return array

def zeros(shape, like):
    return jnp.broadcast_to(like, shape)

def arange(start, stop, like):
    return jnp.arange(start, stop)

def add_to_slices(array, slices, values):
    return array.at[slices].add(values)

def scatter_add(array, indices, values):
    return array.at[indices].add(values)

def recompute_if_nan(result, recompute):
    has_nan = jnp.isnan(result).any()
    if is_traced(has_nan):
        return jax.lax.cond(has_nan, recompute, lambda: result)
    return recompute() if has_nan else result
'''

_TORCH_DEFINITIONS = '''
def use_exact_derivatives(function):
    """Let autograd differentiate by `gradient`: the branches of a stable form have other derivatives."""

    @functools.wraps(function)
    def call_with_custom_backward(**inputs):
        keys = [key for key, x in inputs.items() if torch.is_tensor(x) and x.requires_grad]
        if not keys or not torch.is_grad_enabled():
            return function(**inputs)
        check_differentiated_inputs(keys)
        names = [PARAMETER_NAMES[PARAMETER_KEYWORDS.index(key)] for key in keys]

        class Value(torch.autograd.Function):
            @staticmethod
            def forward(context, *parameters):
                result, context.gradient = value_and_gradient(**inputs)
                return result.clone()

            @staticmethod
            def backward(context, adjoint):
                if torch.is_grad_enabled():
                    raise ValueError("Autograd has only first derivatives of value. Call hessian or hvp.")
                parts = (adjoint * context.gradient[name] for name in names)
                return tuple(part.to(inputs[key]) for part, key in zip(parts, keys))

        return Value.apply(*map(inputs.get, keys))

    return call_with_custom_backward

def get_prototype(*values):
    """A scalar with the device and the common floating-point dtype of the tensors among `values`."""
    tensors = [x for x in values if torch.is_tensor(x)]
    dtypes = [x.dtype for x in tensors if x.is_floating_point()] or [torch.float64]
    device = next((x.device for x in tensors if x.device.type != "cpu"), "cpu")
    return torch.zeros((), dtype=functools.reduce(torch.promote_types, dtypes), device=device)

def to_float(value, like):
    if isinstance(value, int | float):
        return like.new_ones(()) * float(value)
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)

def to_indices(name, value, like):
    indices = torch.as_tensor(value, device=like.device)
    if indices.is_floating_point() and (indices % 1 != 0).any():
        raise ValueError(f"{name} is used as a subscript, so it must hold integers.")
    return indices.long()

def zeros(shape, like):
    return like.new_zeros(shape)

def arange(start, stop, like):
    return torch.arange(start, max(start, stop), device=like.device)

def permute_axes(array, axes):
    return array.permute(axes)

def reduce_max(array, axes):
    return array.amax(axes) if array.numel() else array.sum(axes) - inf

def scatter_add(array, indices, values):
    indices = [torch.as_tensor(index, device=array.device) for index in indices]
    return array.index_put_(indices, values, accumulate=True)

def sign_or_nan(x):
    return torch.where(x.isnan(), x, x.sign())

def gamma_function(x):
    magnitude = torch.lgamma(x).exp()
    signed = torch.where((x < 0.0) & (x.floor() % 2 == 1), -magnitude, magnitude)
    return torch.where((x < 0.0) & (x == x.floor()), nan, signed)
'''


class ArrayLibrary(NamedTuple):
    title: str
    alias: str  # of the module that has the array functions
    imports: Mapping[str, str]  # by the name that each one binds
    definitions: str  # these replace the common definitions of the same names
    templates: Mapping[sp.FunctionClass, str] = frozendict()
    decorators: Mapping[str, str] = frozendict()  # by the name of a public function
    has_traced_values: bool = False


ARRAY_LIBRARIES = {
    "numpy": ArrayLibrary(
        "NumPy",
        "np",
        {"np": "import numpy as np", "special": "from scipy import special"},
        _NUMPY_DEFINITIONS,
        # Both branches of a `Piecewise` are evaluated.
        decorators=dict.fromkeys(FUNCTION_NAMES, 'np.errstate(all="ignore")'),
    ),
    "jax": ArrayLibrary(
        "JAX",
        "jnp",
        {"jax": "import jax", "jnp": "import jax.numpy as jnp", "special": "from jax.scipy import special"},
        _JAX_DEFINITIONS,
        decorators=dict.fromkeys(["value", "gradient", "value_and_gradient"], "use_exact_derivatives"),
        has_traced_values=True,
    ),
    "torch": ArrayLibrary(
        "PyTorch",
        "torch",
        {"torch": "import torch", "special": "from torch import special"},
        _TORCH_DEFINITIONS,
        {sp.sign: "sign_or_nan({0})", sp.gamma: "gamma_function({0})"},
        dict.fromkeys(FUNCTION_NAMES, "torch.no_grad()") | {"value": "use_exact_derivatives"},
    ),
}


@functools.cache
def split_definitions(library_name: str) -> Mapping[str, str]:
    """The source of each helper function and constant of a library, by name."""
    library = ARRAY_LIBRARIES[library_name]
    source = _COMMON_DEFINITIONS.replace("xp.", f"{library.alias}.") + library.definitions
    lines, definitions = source.splitlines(), {}
    for node in ast.parse(source).body:
        text = "\n".join(lines[node.lineno - 1 : node.end_lineno])
        definitions[node.name if isinstance(node, ast.FunctionDef) else text.split()[0]] = text
    return frozendict(definitions)


class ArrayTarget(Target):
    def __init__(self, library_name: str) -> None:
        self.library = library = ARRAY_LIBRARIES[library_name]
        templates = {
            function: text.replace("xp.", f"{library.alias}.") for function, text in _TEMPLATES.items()
        }
        super().__init__({**templates, **library.templates}, split_definitions(library_name))

    def format_constant(self, literal: str, like: str) -> str:
        return f"to_float({literal}, {like})"

    def format_power(self, base: str, exponent: str) -> str:
        return f"(({base}) ** ({exponent}))"

    def format_helper(
        self, name: str, parameters: Sequence[str], bindings: Mapping[str, str], result: str
    ) -> str:
        lines = [f"{variable} = {source}" for variable, source in bindings.items()]
        header = f"def {name}({', '.join(parameters)}):"
        return ast.unparse(ast.parse("\n    ".join([header, *lines, f"return {result}"])))
