"""Draws the README's picture: python examples/picture.py docs/images/descent.png"""

import sys

import matplotlib.pyplot as plt

import symdescent as sd

methods = {
    "gradient descent": sd.GD(0.115),
    "momentum": sd.Momentum(0.02, beta=0.85),
    "Adam": sd.Adam(0.25),
    "Newton": sd.Newton(),
}
comparison = sd.compare("(x - 2)^2/2 + 4*(y - sin(x))^2", methods, {"x": -2.2, "y": 1.0})

figure, ax = plt.subplots(figsize=(7, 4), layout="compressed")
comparison.plot("contours", ax=ax).set_ylim(-2, 1.9)
ax.legend(loc="lower right", fontsize=9)
figure.savefig(sys.argv[1] if sys.argv[1:] else "descent.png", dpi=130, bbox_inches="tight")
