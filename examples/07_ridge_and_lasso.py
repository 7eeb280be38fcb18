"""Both penalties shrink the weights. Only the lasso's nonsmooth L1 norm sets them to exactly 0."""

import matplotlib.pyplot as plt
import numpy as np

import symdescent as sd

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 6))
data = {"X": X, "y": X @ [3, -2, 1, 0, 0, 0] + rng.normal(size=60)}  # three features are only noise

penalties = {"ridge": "norm(w)^2", "lasso": "norm(w, 1)"}
_, panels = plt.subplots(1, 2, figsize=(11, 4), layout="constrained", sharey=True)
for panel, (name, penalty) in zip(panels, penalties.items(), strict=True):
    cost = sd.Cost(f"mean((X @ w - y)^2) + lambda*{penalty}", wrt="w")
    result = sd.minimize(cost, data=[data, {"lambda": 0.5}])
    print(f"{name}: {cost}\n  gradient: {cost.gradient()}")
    print(f"  at λ = 0.5, {np.sum(result.x == 0)} weights are 0: {result.x.round(3)}")
    sd.path(cost, over={"lambda": np.geomspace(30, 0.01, 50)}, data=data).plot(ax=panel)
    panel.set_title(name)
plt.show()
