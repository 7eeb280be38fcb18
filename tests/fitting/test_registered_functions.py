"""The text of a model or a loss calls the latest definition of a registered function."""

import numpy as np
import pytest
import sympy as sp

import symdescent as sd
from symdescent.fitting.robust import _parse_loss


def register_multiple(name, factor):
    return sd.register_function(type(name, (sp.Function,), {}), lambda x: factor, lambda x: factor * x)


def test_model_text_calls_redefined_function():
    x = np.arange(1.0, 5.0)
    for factor in (2, 3):
        register_multiple("scaled_for_model", factor)
        fit = sd.fit("y = a*scaled_for_model(x)", {"x": x, "y": 6 * x}, start={"a": 1})
        assert fit.params["a"] == pytest.approx(6 / factor)


def test_loss_text_calls_redefined_function():
    for factor in (2, 3):
        function = register_multiple("scaled_for_loss", factor)
        assert _parse_loss("scaled_for_loss(r)^2").formula.has(function)
