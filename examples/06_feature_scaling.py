"""Why features are scaled: in raw units the Hessian is ill-conditioned, so gradient descent is slow."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import symdescent as sd

income, food = np.loadtxt(Path(__file__).parent / "data" / "engel.csv", delimiter=",", skiprows=1).T
cost = sd.Cost("mean((X @ w - y)^2)", wrt="w")
features = {"raw": income, "standardised": (income - income.mean()) / income.std()}

_, panels = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for panel, (name, feature) in zip(panels, features.items(), strict=True):
    data = {"X": np.column_stack([np.ones_like(feature), feature]), "y": food}
    min_curvature, max_curvature = np.linalg.eigvalsh(cost.compile(data).hessian([0, 0]))
    # The largest eigenvalue limits the learning rate, and the smallest then sets the convergence rate.
    result = sd.minimize(cost, {"w": 0}, data=data, method=sd.GD(0.5 / max_curvature), max_iter=100)
    minimum = sd.minimize(cost, data=data).fun
    print(f"{name}: the Hessian's condition number is {max_curvature / min_curvature:,.0f}")
    print(
        f"  {result.status} after {result.nit} steps, at a cost of {result.fun:.0f} (minimum: {minimum:.0f})"
    )
    result.plot(ax=panel)
    panel.set_title(f"{name} income")
plt.show()
