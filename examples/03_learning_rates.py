"""Gradient descent on (3θ − 6)², with a rate too small, one that is right and one too large."""

import matplotlib.pyplot as plt

import symdescent as sd

cost = sd.Cost("(3*theta - 6)^2")
sd.minimize(cost, {"theta": 0}, method=sd.GD(0.04), max_iter=5, tol=0, verbose=True)

# The curvature is 18, so a step multiplies the distance to θ = 2 by 1 − 18α. That shrinks it for α < 1/9.
comparison = sd.compare(cost, "gd", {"theta": 0}, lr=[0.005, 0.04, 0.12], max_iter=10, tol=0)
print(f"\n{comparison}\n\n{comparison['GD(lr=0.12)'].message}")

panels = comparison.plot(panels=True).figure.axes
for panel, label, result in zip(
    panels, ("too small", "right", "too large"), comparison.values(), strict=True
):
    panel.set_title(f"α = {result.method.lr}: {label}")
comparison.plot("cost")
plt.show()
