"""GD zigzags on an ill-conditioned cost. Momentum averages steps; Adagrad and Adam rescale them."""

import matplotlib.pyplot as plt

import symdescent as sd

methods = [sd.GD(0.045), sd.Momentum(0.02, beta=0.7), sd.Adagrad(1.5), sd.Adam(0.3)]
comparison = sd.compare("a^2 + 20*b^2", methods, {"a": -5, "b": 2}, max_iter=60, tol=0)
print(comparison)

animation = comparison.animate()  # it plays only while something refers to it
plt.show()
