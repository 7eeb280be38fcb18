"""The data of each plot match a closed form, and drawing raises no warning."""

import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import symdescent as sd

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
PARABOLA, QUADRATIC = "(3*theta - 6)^2", "x^2 + 8*y^2"
X = np.linspace(0, 4, 9)
Y = 2 * X + 1 + np.array([0.3, -0.2, 0.1, -0.4, 0.2, 0.3, -0.1, -0.3, 0.2])


def draw_figure(ax):
    ax.figure.draw_without_rendering()
    return ax


def get_line_data(ax, label):
    (match,) = (artist for artist in ax.lines if artist.get_label() == label)
    return match.get_xydata().T


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def test_iterates_lie_on_the_cost_curve():
    ax = draw_figure(sd.minimize(PARABOLA, [0], method=sd.GD(0.09), max_iter=6, tol=0).plot())
    theta, cost = get_line_data(ax, "GD")
    np.testing.assert_allclose(theta, 2 - 2 * (1 - 18 * 0.09) ** np.arange(7))
    for x, y in (theta, cost), ax.lines[0].get_xydata().T:
        np.testing.assert_allclose(y, (3 * x - 6) ** 2)
    assert ax.get_xlabel() == r"$\theta$"


@pytest.mark.parametrize("order", [("x", "y"), ("y", "x")])
def test_contours_are_level_sets_in_the_order_chosen(order):
    result = sd.minimize(QUADRATIC, [4, 1], method=sd.GD(0.1), max_iter=5, tol=0)
    ax = draw_figure(result.plot(parameters=order))
    path = dict(zip(order, get_line_data(ax, "GD"), strict=True))
    np.testing.assert_allclose(path["y"], (-0.6) ** np.arange(6))
    contours = ax.collections[1]
    coordinates = dict(zip(order, contours.get_paths()[5].vertices.T, strict=True))
    np.testing.assert_allclose(
        coordinates["x"] ** 2 + 8 * coordinates["y"] ** 2, contours.levels[5], rtol=0.01
    )


def test_many_parameters_plot_the_history_or_a_slice():
    target = np.array([1.0, 2, 2])
    result = sd.minimize(
        "sum((w - t)^2)", {"w": np.zeros(3)}, data={"t": target}, method=sd.GD(0.25), max_iter=4, tol=0
    )
    cost, gradient = draw_figure(result.plot()).figure.axes
    np.testing.assert_allclose(get_line_data(cost, "GD")[1], 9 / 4.0 ** np.arange(5))
    np.testing.assert_allclose(get_line_data(gradient, "GD")[1], 6 / 2.0 ** np.arange(5))
    ax = draw_figure(result.plot(parameters="w[1]"))
    x, y = ax.lines[0].get_xydata().T
    np.testing.assert_allclose(y, (x - 2) ** 2 + 5 / 4**4)
    assert ax.get_xlabel().startswith("$w_{1}$") and "fixed" in ax.get_xlabel()


def test_newtons_tangents_meet_the_axis_at_the_next_iterate():
    ax = draw_figure(sd.root("x^2 - 2", [3]).plot())
    expected = [(3, 0), (3, 7), (11 / 6, 0), (11 / 6, 0), (11 / 6, 49 / 36)]
    np.testing.assert_allclose(ax.lines[2].get_xydata()[:5], expected)


def test_two_equations_plot_their_zero_contours():
    ax = draw_figure(sd.root(["x^2 + y^2 = 25", "x - y = 1"], {"x": 5, "y": 1}).plot())
    circle, straight = (artist.get_paths()[0].vertices for artist in ax.collections[-2:])
    np.testing.assert_allclose(np.hypot(*circle.T), 5, rtol=1e-3)
    np.testing.assert_allclose(straight @ [1, -1], 1)


@pytest.mark.parametrize("kind", ["contours", "history"])
@pytest.mark.parametrize("rate", [0.135, 1.0, 1e200])
def test_diverging_run_has_finite_axes_and_a_failure_title(rate, kind):
    ax = draw_figure(sd.minimize(QUADRATIC, [4, 1], method=sd.GD(rate)).plot(kind))
    assert "NOT CONVERGED" in ax.get_title()
    assert np.isfinite(ax.axis()).all()
    if kind == "contours":
        assert max(map(abs, ax.axis())) < 100


def test_subsampled_history_keeps_early_oscillations():
    result = sd.minimize(QUADRATIC, [4, 1], method=sd.GD(0.1249), max_iter=5000, tol=0)
    assert len(result.history.k) < 5000
    y = get_line_data(result.plot(), "GD")[1]
    np.testing.assert_allclose(y[:100], (1 - 16 * 0.1249) ** np.arange(100))
    assert y[-1] == result.x[1]


def test_fit_band_and_residuals_match_closed_form():
    ax, lower_ax = draw_figure(sd.fit("y = a*x + b", {"x": X, "y": Y}).plot()).figure.axes
    slope, intercept = np.polyfit(X, Y, 1)
    residuals = Y - slope * X - intercept
    x, y = get_line_data(ax, "fit")
    np.testing.assert_allclose(y, slope * x + intercept)
    np.testing.assert_allclose(lower_ax.lines[-1].get_ydata(), residuals)
    x, y = ax.collections[0].get_paths()[0].vertices.T
    error = np.sqrt(residuals @ residuals / 7 * (1 / 9 + (x - 2) ** 2 / ((X - 2) ** 2).sum()))
    np.testing.assert_allclose(abs(y - slope * x - intercept), stats.t.ppf(0.975, 7) * error)


def test_fit_without_a_single_predictor_uses_another_x_axis():
    data = {"x": X, "z": X**2, "y": Y}
    assert draw_figure(sd.fit("y = a*x + b*z", data).plot("residuals")).get_xlabel() == "fitted value"
    np.testing.assert_allclose(get_line_data(draw_figure(sd.fit("y = a", data).plot()), "fit")[1], Y.mean())


def test_groups_share_a_plot():
    result = sd.fit("y = a*x + b", {"x": [*X, *X], "y": [*Y, *-Y], "kind": [*"p" * 9, *"q" * 9]}, by="kind")
    assert get_legend_labels(draw_figure(result.plot())) == ["p", "q"]
    np.testing.assert_allclose(get_line_data(result.plot(["q"]), "q")[1], -Y)


def test_runs_on_user_axes_have_distinct_styles():
    _, (ax, lower_ax) = plt.subplots(2)
    result = sd.minimize(QUADRATIC, [4, 1], method=sd.GD(0.1))
    assert result.plot("history", ax=ax) is ax and not lower_ax.has_data()
    assert result.plot("history", ax=(ax, lower_ax)) is ax and lower_ax.has_data()
    assert len({(artist.get_color(), artist.get_marker()) for artist in ax.lines}) == 2
    assert len(plt.get_fignums()) == 1


def test_diverging_run_does_not_set_the_axis_limits():
    comparison = sd.compare(PARABOLA, "gd", [0], lr=[0.01, 0.05, 0.5], max_iter=20, tol=0)
    curve, costs = draw_figure(comparison.plot()).figure.axes
    assert get_legend_labels(costs) == ["GD(lr=0.01)", "GD(lr=0.05)", "GD(lr=0.5) (diverged)"]
    np.testing.assert_allclose(get_line_data(costs, "GD(lr=0.01)")[1], 36 * 0.82 ** (2 * np.arange(21)))
    assert costs.get_ylim()[1] < 1e9 and curve.get_ylim()[1] < 100


def test_an_animation_moves_and_ends_on_the_last_iterate(tmp_path):
    ax = plt.subplots(figsize=(3, 2))[1]
    comparison = sd.compare(QUADRATIC, "gd", [4, 1], lr=[0.02, 0.1], max_iter=30, tol=0)
    comparison.animate(ax=ax, frames=4).save(tmp_path / "runs.gif", writer="pillow")
    with Image.open(tmp_path / "runs.gif") as gif:
        assert gif.n_frames == 4  # Pillow merges frames that are alike
    np.testing.assert_allclose(get_line_data(ax, "GD(lr=0.02)")[0], 4 * 0.96 ** np.arange(31))


def test_taylor_polynomials():
    ax = draw_figure(sd.plot_taylor("log(x)", 1, [0, 2]))
    x, y = get_line_data(ax, "order 2")
    np.testing.assert_allclose(y, (x - 1) - (x - 1) ** 2 / 2, atol=1e-14)
    assert not get_line_data(ax, "order 0")[1].any()
    np.testing.assert_allclose(ax.lines[0].get_ydata()[x > 0], np.log(x[x > 0]), atol=1e-14)
    assert -1 < x[0] < 0.5
    assert sd.plot_taylor("log(x)", {"x": 1}, 1, span=(0.5, 9)).get_xlim() == (0.5, 9)


def test_a_lasso_path_is_soft_thresholding():
    rates = np.geomspace(10, 0.01, 8)
    ax = draw_figure(sd.path("(a - 1)^2 + (b + 3)^2 + t*(abs(a) + abs(b))", over={"t": rates}).plot())
    t, b = get_line_data(ax, "$b$")
    np.testing.assert_allclose(b, -np.maximum(3 - t / 2, 0), atol=1e-8)
    assert ax.get_xscale() == "log"


def test_user_labels_are_not_parsed_as_mathtext():
    name = r"$\nonsense{ in US$"
    ax = draw_figure(sd.fit(f"y = a*`{name}` + b", {name: X, "y": Y}).plot("residuals"))
    assert ax.get_xlabel() == name.replace("$", r"\$")
    comparison = sd.compare(QUADRATIC, {"_$^$": sd.GD(0.1)}, [4, 1])
    assert get_legend_labels(draw_figure(comparison.plot("cost")))[0].strip() == r"_\$^\$"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "pie"}, "'contours'"),
        ({"kind": "curve"}, r"parameters=\['x'\]"),
        ({"kind": "fit"}, "sd.fit"),
        ({"kind": "tangents"}, "sd.root"),
        ({"kind": "cost", "parameters": "x"}, "does not apply"),
        ({"parameters": ["x", "z"]}, "names z"),
        ({"ax": "left"}, "ax must"),
    ],
)
def test_invalid_arguments_raise_before_a_figure_opens(arguments, message):
    with pytest.raises(sd.Error, match=message):
        sd.minimize(QUADRATIC, [4, 1], method=sd.GD(0.1)).plot(**arguments)
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("a*x", 0), "one variable"), (("log(x)", "c"), "a number"), (("log(x)", 1, []), "one order")],
)
def test_invalid_taylor_plot_arguments_raise(arguments, message):
    with pytest.raises(sd.Error, match=message):
        sd.plot_taylor(*arguments)


def test_missing_matplotlib_fails_only_plots_with_an_install_hint(tmp_path):
    script = f"""
import sys
sys.modules["matplotlib"] = None
from symdescent import *
comparison = compare({QUADRATIC!r}, GD(0.1), [4, 1])
result = comparison[0]
assert "<math" in result._repr_html_()
report, series = lambda: result.report("a.html"), lambda: plot_taylor("x", 0)
for call in result.plot, comparison.plot, comparison.animate, report, series:
    try:
        call()
    except Error as error:
        print(error)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", cwd=tmp_path)
    assert run.stdout.count("pip install matplotlib") == 5, run.stderr
