"""`plot_taylor`: a function of one or two variables with its Taylor polynomials."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import sympy as sp
lazy from matplotlib.axes import Axes

from symdescent.api.arguments import SpanLike, SymbolMapping
from symdescent.api.cost import Cost, CostLike
from symdescent.api.expansion_point import parse_expansion_point
from symdescent.api.expansions import taylor
from symdescent.errors import Error
lazy from symdescent.plotting import cost_surface
lazy from symdescent.plotting.drawing import canvas, curves, surfaces

type ArrayFunction = Callable[..., np.ndarray]

_POINT_COUNTS = {1: 601, 2: 121}  # on each axis, by the number of variables
_HEIGHT_MARGIN = 0.15  # of a surface's range, to show where a polynomial leaves it
_SEARCH_RADII = (1e-9, 1e9, 800)  # the smallest, the largest and their count
_ERROR_FRACTION = 0.7  # of the function's variation: beyond it, the polynomial visibly fails
_RELATIVE_ROUNDOFF = 1e-9
_INTERVAL_MARGIN = 1.5
_DEFAULT_RADIUS = 3.0  # where the polynomial never fails


def plot_taylor(
    f: CostLike,
    at: float | str | sp.Expr | SymbolMapping[float | str | sp.Expr],
    orders: int | Iterable[int] = (1, 2, 3),
    *,
    span: SpanLike | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Axes:
    """Draw f with its Taylor polynomials about `at`, a number or a mapping, and return the axes.

    `span` is the interval to show, or maps variables to intervals. By default it ends just past where the
    highest order becomes inaccurate. A function of two variables is a surface, with a panel for each order.

    >>> import symdescent as sd
    >>> ax = sd.plot_taylor("sin(x)", {"x": 0}, [1, 3, 5])
    >>> [text.get_text() for text in ax.get_legend().texts][1:]
    ['order 1', 'order 3', 'order 5']
    """
    cost = Cost(f)
    names = cost.names
    if len(names) != 1 and not (len(names) == 2 and hasattr(at, "keys")):
        raise Error(
            "plot_taylor draws a function of one variable, or of two that `at` maps to numbers, "
            f"and this has: {', '.join(names) or 'none'}. Replace the other symbols with numbers."
        )
    point = parse_expansion_point(at if hasattr(at, "keys") else {names[0]: at})
    orders = list(orders) if isinstance(orders, Iterable) else [orders]
    polynomials = {order: _lambdify_polynomial(taylor(cost, point, order), names) for order in orders}
    if not polynomials or not all(getattr(point.get(name), "is_number", False) for name in names):
        raise Error(
            "plot_taylor needs a number to expand about for each variable, and at least one order; "
            f"not {at!r} and {orders}."
        )
    center = np.array([float(point[name]) for name in names])
    kernel = Cost(cost, names).compile()
    function = np.vectorize(lambda *x: kernel.value(x))
    limits = cost_surface.parse_span(span, names)
    with np.errstate(all="ignore"):
        if np.isnan(limits).any():
            radii = _choose_radii(function, polynomials[max(orders)], center)
            limits = np.where(np.isnan(limits), np.column_stack([center - radii, center + radii]), limits)
        grid = [np.linspace(low, high, _POINT_COUNTS[len(names)]) for low, high in limits]
        y = function(*np.meshgrid(*grid))
        values = {order: polynomial(*np.meshgrid(*grid)) for order, polynomial in polynomials.items()}
    labels = [*(canvas.format_math_label(sp.Symbol(name)) for name in names), "$f$"]
    formula = canvas.format_math_label(cost.expr)
    center_label = ", ".join(canvas.format_math_label(sp.Eq(sp.Symbol(name), point[name])) for name in names)
    if len(names) == 1:
        axes = canvas.get_or_create_axes(ax)[0]
        curves.draw_taylor_polynomials(axes, grid[0], y, values, (center[0], kernel.value(center)), formula)
        canvas.label_and_style_axes(axes, labels[0], labels[1])
        canvas.set_styled_axes_title(axes, f"Taylor polynomials about {center_label}")
        canvas.add_legend(axes)
        return axes
    panels = surfaces.get_or_create_surface_axes(ax, len(values))[: len(values)]
    for index, panel in enumerate(panels):
        panel_values = dict(list(values.items())[index :: len(panels)])
        surfaces.draw_surface(panel, grid[0], grid[1], y, labels)
        bottom, top = panel.get_zlim()
        panel.set_zlim(canvas.pad_interval(bottom, top, _HEIGHT_MARGIN))
        surfaces.draw_taylor_surface(panel, grid[0], grid[1], panel_values, [*center, kernel.value(center)])
        canvas.set_styled_axes_title(panel, f"{formula} about {center_label}")
        canvas.add_legend(panel, "upper left")
    return panels[0]


def _lambdify_polynomial(polynomial: sp.Expr, names: Sequence[str]) -> ArrayFunction:
    symbols = {symbol.name: symbol for symbol in polynomial.free_symbols}
    variables = [symbols.get(name, sp.Dummy()) for name in names]
    function = sp.lambdify(variables, polynomial.evalf(17), "numpy", dummify=True)
    return lambda *x: function(*x) + 0 * x[0]


def _choose_radii(function: ArrayFunction, polynomial: ArrayFunction, center: np.ndarray) -> np.ndarray:
    """The half-width of each axis. The polynomial may fail sooner along a diagonal than along the axes."""
    radii = np.array(
        [
            _find_accurate_radius(function, polynomial, center, direction)
            or max(_DEFAULT_RADIUS, abs(value) / 2)
            for value, direction in zip(center, np.eye(len(center)), strict=True)
        ]
    )
    if len(center) == 1:
        return radii
    fractions = (_find_accurate_radius(function, polynomial, center, radii * (1, sign)) for sign in (1, -1))
    # Without a margin, since meshes that diverge from the surface hide it.
    return radii * min(1, *(fraction or 1 for fraction in fractions)) / _INTERVAL_MARGIN


def _find_accurate_radius(
    function: ArrayFunction, polynomial: ArrayFunction, center: np.ndarray, direction: np.ndarray
) -> float | None:
    """How far the polynomial's error stays small compared with the function's variation, with a margin."""
    radii = np.geomspace(*_SEARCH_RADII)
    x = center[:, None, None] + np.multiply.outer(direction, np.outer(radii, [-1, 1]))
    y, center_value = function(*x), function(*center)
    variations = np.fmax.accumulate(np.fmax.reduce(abs(y - center_value), axis=1))
    errors = np.fmax.reduce(abs(polynomial(*x) - y), axis=1)
    tolerances = _ERROR_FRACTION * variations + _RELATIVE_ROUNDOFF * abs(center_value)
    is_inaccurate = (errors > tolerances) | ~np.isfinite(y).all(axis=1)
    if is_inaccurate.any() and not is_inaccurate[0]:
        return float(_INTERVAL_MARGIN * radii[is_inaccurate.argmax()])
    return None
