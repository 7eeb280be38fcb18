"""Reference derivatives of a NumPy function, by complex steps and Richardson-extrapolated differences."""

import numpy as np

COMPLEX_STEP = 1e-30


def compute_gradient(function, x):
    return np.array([function(x + COMPLEX_STEP * 1j * axis).imag / COMPLEX_STEP for axis in np.eye(len(x))])


def compute_hessian(function, x, step=2e-4):
    def compute_difference(axis, h):
        return (compute_gradient(function, x + h * axis) - compute_gradient(function, x - h * axis)) / (2 * h)

    return np.array(
        [
            (4 * compute_difference(axis, step) - compute_difference(axis, 2 * step)) / 3
            for axis in np.eye(len(x))
        ]
    )


def compute_analytic_abs(z):
    """|z| for real z, extended analytically so that a complex step differentiates it."""
    return z * np.sign(np.real(z))


def split_vector(x, shapes):
    """The flat vector `x` as a dictionary of arrays with the named `shapes`."""
    parts = np.split(x, np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def assert_matches(kernel, function, x):
    """The kernel's value, gradient, Hessian and Hessian-vector product are those of `function`."""
    value, gradient, hessian = (
        np.real(function(x)),
        compute_gradient(function, x),
        compute_hessian(function, x),
    )
    direction = np.cos(np.arange(len(x)))
    actual_value, actual_gradient = kernel.value_and_gradient(x)
    np.testing.assert_allclose(actual_value, value, rtol=1e-12, atol=1e-13)
    np.testing.assert_allclose(actual_gradient, gradient, rtol=1e-10, atol=1e-12 * (1 + abs(gradient).max()))
    tolerance = 1e-8 * (1 + abs(hessian).max())
    np.testing.assert_allclose(kernel.hessian(x), hessian, rtol=1e-7, atol=tolerance)
    np.testing.assert_allclose(
        kernel.hvp(x, direction), hessian @ direction, rtol=1e-7, atol=len(x) * tolerance
    )
