"""A running rounding-error bound for any `Program` (Higham, Accuracy and Stability, 2002, section 3.3).

Each value carries a bound on its absolute error: the operands' bounds times the magnitudes of the partial
derivatives, plus the rounding of the operation. The parameters, the data and the constants are exact.
"""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp
lazy import scipy.special

from symdescent.backends.cpu.compiled_program import ProgramFactory
from symdescent.backends.cpu.user_functions import vectorize_user_function
from symdescent.ir import special_functions as special
from symdescent.ir.primitives import Primitive, compute_primitive_partials
from symdescent.ir.program import Operation
from symdescent.runtime.interpreter import (
    Index,
    Interpreter,
    ProgramTooLargeError,
    evaluate_expression,
    get_cached_program,
)
from symdescent.runtime.kernel import Kernel

_EPSILON = sys.float_info.epsilon
_ZERO = np.zeros(())
_BASE_FUNCTIONS: dict[sp.FunctionClass, Callable[..., np.ndarray]] = {
    sp.exp: np.exp, special.Expm1: np.expm1, sp.log: np.log, special.Log1p: np.log1p, sp.Abs: np.abs,
    sp.floor: np.floor, sp.Mod: np.mod, sp.sin: np.sin, sp.cos: np.cos, sp.atan2: np.atan2,
}  # fmt: skip
_SCIPY_FUNCTION_NAMES = {
    sp.erf: "erf", sp.erfc: "erfc", sp.gamma: "gamma", special.LogAbsGamma: "gammaln",
    sp.polygamma: "polygamma",
}  # fmt: skip


class BoundedArray(NamedTuple):
    value: np.ndarray
    error: np.ndarray  # bounds |value - exact value|, to first order; broadcasts with `value`


def evaluate_with_error_bounds(
    kernel: Kernel,
    build_program: ProgramFactory,
    x: np.ndarray,
    *arguments: Hashable,
    max_iteration_count: float = math.inf,
) -> BoundedArray | None:
    """The flat output of `build_program(kernel.form, *arguments)` at x. None if it is too large."""
    program = get_cached_program(build_program, kernel.form, *arguments)
    try:
        outputs = Interpreter(BoundedArithmetic(), program, kernel, max_iteration_count).run(x)
    except ProgramTooLargeError:
        return None
    value, error = (
        np.concatenate([np.ravel(part) for part in parts]) for parts in zip(*outputs, strict=True)
    )
    return BoundedArray(value, np.where(np.isnan(error), math.inf, error))


class BoundedArithmetic:
    """float64 with a running error bound. With `tracks_errors` false, primitives propagate none."""

    def __init__(self, tracks_errors: bool = True) -> None:
        self._tracks_errors = tracks_errors

    def convert_from_floats(self, values: np.ndarray) -> BoundedArray:
        return BoundedArray(values, _ZERO)

    def convert_constant(self, constant: sp.Expr) -> BoundedArray:
        return _convert_constant(constant)

    def round_to_floats(self, array: BoundedArray) -> np.ndarray:
        return array.value

    def gather(self, array: BoundedArray, index: Index) -> BoundedArray:
        return BoundedArray(array.value[index], _ZERO if array.error is _ZERO else array.error[index])

    def add(self, terms: Sequence[BoundedArray]) -> BoundedArray:
        """Two terms round once. More are added in an unknown order."""
        value = functools.reduce(np.add, (term.value for term in terms))
        magnitude = abs(value) if len(terms) == 2 else sum(abs(term.value) for term in terms)
        return BoundedArray(value, np.asarray(_EPSILON * magnitude + sum(term.error for term in terms)))

    def multiply(self, factors: Sequence[BoundedArray], is_zero_safe: bool) -> BoundedArray:
        value, error = factors[0]
        for factor in factors[1:]:
            product = value * factor.value
            if is_zero_safe and np.isnan(product).any():
                product = np.where(
                    np.isnan(product) & (value == value) & ~np.isnan(factor.value), 0.0, product
                )
            error = (
                _multiply_error_zero_safe(abs(factor.value) + factor.error, error)
                + _multiply_error_zero_safe(abs(value), factor.error)
                + _EPSILON * abs(product)
            )
            value = product
        return BoundedArray(value, error)

    def power(self, base: BoundedArray, exponent: BoundedArray) -> BoundedArray:
        """The derivative is taken at the worse end of the base's interval, so a square of 0 has an error."""
        value, p = np.power(base.value, exponent.value), exponent.value
        error = _EPSILON * abs(value)
        if base.error is not _ZERO:
            worst_base = np.maximum(abs(base.value) + np.where(p >= 1, base.error, -base.error), 0.0)
            propagated = _multiply_error_zero_safe(abs(p) * worst_base**p, base.error / worst_base)
            root_error = np.where((p > 0) & (p < 1), base.error**p, math.inf)  # a root is Hölder continuous
            error = error + np.where(base.error == 0, 0.0, np.fmin(propagated, root_error))
        if exponent.error is not _ZERO:
            error = error + _multiply_error_zero_safe(
                abs(value), _multiply_error_zero_safe(abs(np.log(abs(base.value))), exponent.error)
            )
        return BoundedArray(value, error)

    def select(self, condition: np.ndarray, if_true: BoundedArray, if_false: BoundedArray) -> BoundedArray:
        value = np.where(condition, if_true.value, if_false.value)
        if if_true.error is _ZERO and if_false.error is _ZERO:
            return BoundedArray(value, _ZERO)
        return BoundedArray(value, np.where(condition, if_true.error, if_false.error))

    def apply_base_primitive(self, primitive: Primitive, arguments: Sequence[BoundedArray]) -> BoundedArray:
        value = _get_float_function(primitive)(*(argument.value for argument in arguments))
        if primitive.function is sp.Abs:
            return BoundedArray(value, arguments[0].error)
        if primitive.function is sp.floor or not self._tracks_errors:
            return BoundedArray(value, _ZERO)
        error = _EPSILON * abs(value)
        symbols, partials = _get_partials(primitive, len(arguments))
        exact = {
            symbol: BoundedArray(array.value, _ZERO) for symbol, array in zip(symbols, arguments, strict=True)
        }
        for argument, partial in zip(arguments, partials, strict=True):
            if argument.error is not _ZERO:
                derivative = evaluate_expression(BoundedArithmetic(False), partial, exact.__getitem__).value
                error = error + _multiply_error_zero_safe(abs(derivative), argument.error)
        return BoundedArray(value, error)

    def accumulate(
        self,
        target: BoundedArray,
        index: Index,
        body: BoundedArray,
        shape: tuple[int, ...],
        operation: Operation,
    ) -> BoundedArray:
        value = target.value
        error = np.zeros(value.shape) if target.error is _ZERO else target.error
        if operation == "max":
            _scatter(np.maximum, value, index, body.value, shape)
            _scatter(np.maximum, error, index, body.error, shape)
        elif operation == "sum":
            _scatter(np.add, value, index, body.value, shape)
            is_copy = math.prod(shape) == value.size and target.error is _ZERO
            _scatter(
                np.add,
                error,
                index,
                body.error if is_copy else body.error + _EPSILON * abs(body.value),
                shape,
            )
        else:
            relative_error = np.where(error > 0, error / abs(value), 0.0)
            _scatter(np.multiply, value, index, body.value, shape)
            increments = _EPSILON + np.where(body.value != 0, body.error / abs(body.value), 0.0)
            _scatter(np.add, relative_error, index, increments, shape)
            error = np.asarray(relative_error * abs(value))
        return BoundedArray(value, error)


def _multiply_error_zero_safe(factor: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The product, which is 0 where either operand is 0."""
    return _ZERO if error is _ZERO else np.fmax(factor * error, 0.0)


def _scatter(
    reduction: np.ufunc, target: np.ndarray, index: Index, values: np.ndarray, shape: tuple[int, ...]
) -> None:
    """Reduce over the axes along which `index` is constant, and then into the entries of `target`."""
    if not shape and not index:
        reduction(target, values, out=target)
        return
    index_shape = np.broadcast_shapes((1,) * len(shape), *map(np.shape, index))
    axes = tuple(axis for axis, length in enumerate(index_shape) if length != shape[axis])
    identity = -math.inf if reduction.identity is None else reduction.identity
    reduced = reduction.reduce(np.broadcast_to(values, shape), axes, keepdims=True, initial=identity)
    if index:
        reduction.at(target, tuple(np.broadcast_to(subscripts, index_shape) for subscripts in index), reduced)
    else:
        reduction(target, reduced.reshape(()), out=target)


@functools.lru_cache(maxsize=4096, typed=True)
def _convert_constant(constant: sp.Expr) -> BoundedArray:
    value = constant if constant.is_Number else constant.evalf(30)
    return BoundedArray(np.asarray(float(value) if value.is_Number else math.nan), _ZERO)


@functools.lru_cache(maxsize=256)
def _get_partials(primitive: Primitive, count: int) -> tuple[tuple[sp.Symbol, ...], tuple[sp.Expr, ...]]:
    symbols = sp.symbols(f"argument:{count}", real=True)
    return symbols, compute_primitive_partials(primitive.function(*symbols, evaluate=False))


def _get_float_function(primitive: Primitive) -> Callable[..., np.ndarray]:
    if primitive.function in _SCIPY_FUNCTION_NAMES:
        return getattr(scipy.special, _SCIPY_FUNCTION_NAMES[primitive.function])
    return _BASE_FUNCTIONS.get(primitive.function) or vectorize_user_function(primitive.function)
