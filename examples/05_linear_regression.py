"""One least-squares problem, four ways: the normal equation, and batch, mini-batch and stochastic descent."""

import matplotlib.pyplot as plt
import numpy as np

import symdescent as sd

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(200), rng.normal(size=200)])
y = X @ [2, 3] + rng.normal(size=200)
data = {"X": X, "y": y}

cost = sd.Cost("mean((X @ w - y)^2)", wrt="w")
print(cost.critical_points(), end="\n\n")
print(f"{'normal equation':16}", np.linalg.solve(X.T @ X, X.T @ y).round(4))

# Each run reads the data 10 times. Smaller batches take more steps, and noisier ones.
comparison = sd.compare(cost, sd.GD(0.05), {"w": 0}, data=data, batch_size=[200, 20, 1], epochs=10, tol=0)
panels = comparison.plot(panels=True).figure.axes
for panel, name, result in zip(
    panels, ("batch", "mini-batch", "stochastic"), comparison.values(), strict=True
):
    print(f"{name:16}", result.x.round(4), f"after {result.nit} steps")
    panel.set_title(f"{name}: {result.options.batch_size} of 200 rows a step")
plt.show()
