"""Matplotlib drawing of the arrays that `symdescent.plotting` computes."""

from importlib.util import find_spec

from symdescent.errors import Error

if find_spec("matplotlib") is None:
    raise Error("Plots and reports need Matplotlib, which is not installed. Run: pip install matplotlib")
