import pytest

import symdescent as sd


def test_rates_are_tabulated():
    comparison = sd.compare("x^2", "gd", [1], lr=[0.1, 0.4, "0.1/k", 2], max_iter=5, tol=0)
    assert list(comparison) == ["GD(lr=0.1)", "GD(lr=0.4)", "GD(lr='0.1/k')", "GD(lr=2.0)"]
    assert [comparison[0].fun, comparison[1].fun] == pytest.approx([0.8**10, 0.2**10])
    assert comparison.best == "GD(lr=0.4)"
    assert str(comparison).splitlines()[1].split()[:4] == ["GD(lr=0.1)", "finished", "5", "0.107374"]
    assert comparison.to_frame().loc["GD(lr=2.0)", "status"] == "diverged"


def test_each_result_is_that_of_minimize():
    options = {"wrt": "a", "data": {"y": [1, 2, 6]}, "max_iter": 20, "seed": 3}
    methods = ["sgd", sd.Adam(0.1), "newton", "auto", "sgd"]
    comparison = sd.compare("sum((y - a)^2)", methods, **options)
    assert [result.fun for result in comparison.values()] == [
        sd.minimize("sum((y - a)^2)", method=method, **options).fun for method in methods
    ]


def test_lr_preserves_other_options():
    assert list(sd.compare("x^2", sd.Momentum(beta=0.5), [1], lr=0.1)) == ["Momentum(lr=0.1, beta=0.5)"]


def test_labels_are_escaped():
    assert "&lt;b&gt;mine" in sd.compare("x^2", {"<b>mine": "gd"}, [1])._repr_html_()


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ([], {}, "nothing to compare"),
        ("newton", {"lr": [1]}, "first-order"),
        ("gd", {"method": "gd"}, "second"),
    ],
)
def test_invalid_arguments_raise(methods, options, message):
    with pytest.raises(sd.Error, match=message):
        sd.compare("x^2", methods, [1], **options)
