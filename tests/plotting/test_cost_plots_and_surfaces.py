"""Plots of a cost, surfaces, panels with shared axes, and the window of a run."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import symdescent as sd

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
PARABOLA, QUADRATIC = "(3*theta - 6)^2", "x^2 + 8*y^2"


def get_lines(ax, gid):
    ax.figure.draw_without_rendering()
    return [line for line in ax.lines if line.get_gid() == gid]


def count_visible_points(ax, points):
    lower, upper = np.reshape(ax.axis(), (2, 2)).T
    return ((lower < points) & (points < upper)).all(axis=1).sum()


def test_cost_curve_surrounds_its_minimum():
    ax = sd.Cost(PARABOLA).plot()
    x, y = ax.lines[0].get_xydata().T
    np.testing.assert_allclose(y, (3 * x - 6) ** 2)
    assert x[0] < 1 < 3 < x[-1] and count_visible_points(ax, np.array([[2, 0]])) == 1
    assert sd.Cost(PARABOLA).plot(span=(5, 7)).get_xlim() == (5, 7)


def test_cost_contours_show_both_minima_and_the_saddle():
    ax = sd.Cost("(a^2 - 1)^2 + b^2").plot()
    points = np.unique(get_lines(ax, "stationary")[0].get_xydata().round(5), axis=0)
    assert points.tolist() == [[-1, 0], [0, 0], [1, 0]] and count_visible_points(ax, points) == 3


@pytest.mark.parametrize(("at", "offset"), [(None, 0), ({"w": [0, 0, 0]}, 5)])
def test_cost_with_more_parameters_is_sliced(at, offset):
    ax = sd.Cost("sum((w - t)^2)", shapes={"w": 3}, wrt="w").plot(None, "w[1]", at=at, data={"t": [1, 2, 2]})
    x, y = ax.lines[0].get_xydata().T
    np.testing.assert_allclose(y, (x - 2) ** 2 + offset, atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "history"}, "kind must"),
        ({"kind": "curve"}, "one parameter"),
        ({"span": {"z": (0, 1)}}, "span names z"),
        ({"span": (1, 0)}, "span is the interval"),
    ],
)
def test_invalid_cost_plot_arguments_raise(arguments, message):
    with pytest.raises(sd.Error, match=message):
        sd.Cost(QUADRATIC).plot(**arguments)


def test_path_lies_on_the_surface_and_is_animated(tmp_path):
    result = sd.minimize(QUADRATIC, [4, 1], method=sd.GD(0.1), max_iter=5, tol=0)
    x, y, z = get_lines(result.plot("surface"), "run")[0].get_data_3d()
    np.testing.assert_allclose([x, y], [4 * 0.8 ** np.arange(6), (-0.6) ** np.arange(6)])
    np.testing.assert_allclose(z, x**2 + 8 * y**2)
    ax = plt.subplots(figsize=(2, 2), subplot_kw={"projection": "3d"})[1]
    result.animate("surface", ax=ax, frames=2).save(tmp_path / "run.gif", writer="pillow")
    np.testing.assert_allclose(ax.lines[-1].get_data_3d(), [x[-1:], y[-1:], z[-1:]])
    with pytest.raises(sd.Error, match="3-D axes"):
        result.plot("surface", ax=plt.subplots()[1])


@pytest.mark.parametrize("limits", [{"max_iter": 30}, {"max_iter": 30, "tol": 0}, {}])
def test_window_includes_the_saddle_point(limits):
    result = sd.minimize("x^2 - y^2", [2, 0.01], method=sd.GD(0.1), **limits)
    ax = result.plot()
    np.testing.assert_allclose(get_lines(ax, "stationary")[0].get_xydata(), [[0, 0]], atol=1e-9)
    assert count_visible_points(ax, np.vstack([[0, 0], result.history.x[:31]])) == 32
    assert max(map(abs, ax.axis())) < 20


def test_window_includes_the_minimum_that_a_slow_run_approaches():
    ax = sd.minimize(PARABOLA, [0], method=sd.GD(0.002), max_iter=5).plot()
    assert count_visible_points(ax, np.array([[0, 36], [2, 0]])) == 2


def test_asymptote_is_not_marked_as_stationary():
    assert not get_lines(sd.minimize("exp(x)", [0], method=sd.GD(50), max_iter=3).plot(), "stationary")


@pytest.mark.parametrize("kind", [None, "cost"])
def test_panels_share_their_axes(kind):
    comparison = sd.compare(QUADRATIC, "gd", [4, 1], lr=[0.01, 0.12], max_iter=9, tol=0)
    left, right = comparison.plot(kind, panels=True).figure.axes
    assert left.axis() == right.axis() and left.get_yscale() == right.get_yscale()
    for ax, (label, result) in zip((left, right), comparison.items(), strict=True):
        (line,) = (line for line in get_lines(ax, "run") if line.get_alpha() is None)
        expected = np.column_stack([result.history.k, result.history.fun]) if kind else result.history.x
        np.testing.assert_allclose(line.get_xydata(), expected)
        assert ax.get_title() == label and count_visible_points(ax, expected) == 10


def test_taylor_surfaces_match_their_polynomials():
    panels = sd.plot_taylor("exp(x)*cos(y)", {"x": 0, "y": 0}, [1, 2], span={"y": (-1, 1)}).figure.axes
    assert panels[0].get_w_lims() == panels[1].get_w_lims() and panels[0].get_ylim() == (-1, 1)
    for order, ax in enumerate(panels, 1):
        vertices = np.vstack(list(ax.collections[1]._segments3d))
        x, y, z = vertices[np.isfinite(vertices).all(axis=1)].T
        np.testing.assert_allclose(z, 1 + x + (order - 1) * (x**2 - y**2) / 2, atol=1e-12)
    with pytest.raises(sd.Error, match="for each variable"):
        sd.plot_taylor("exp(x)*cos(y)", {"x": 0})
