"""Error bars have the size that the fit gives the errors."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import symdescent as sd


@pytest.mark.parametrize(("scale_errors", "half_length"), [(False, 50), (True, np.sqrt(0.7 / 2))])
def test_relative_errors_are_drawn_at_their_fitted_size(scale_errors, half_length):
    data = {"x": [0, 1, 2, 3], "y": [1, 3, 4, 7]}  # the best line leaves a sum of squares of 0.7
    ax = sd.fit("y = a*x + b", data, sigma=50, scale_errors=scale_errors).plot(ax=Figure().subplots())
    (bars,) = ax.containers[0].lines[2]
    np.testing.assert_allclose([np.ptp(bar[:, 1]) / 2 for bar in bars.get_segments()], half_length)
