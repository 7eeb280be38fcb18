"""Training in practice: a validation set, early stopping, resuming a run, and a rule that clips gradients."""

import matplotlib.pyplot as plt
import numpy as np

import symdescent as sd

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 30))
y = X[:, :3] @ [3, -2, 1] + 3 * rng.normal(size=400)
training, validation = {"X": X[:40], "y": y[:40]}, {"X": X[40:], "y": y[40:]}
cost = sd.Cost("mean((X @ w - y)^2)", wrt="w")

# 30 weights overfit 40 rows: the training cost keeps decreasing after the validation cost has turned.
stopped = sd.minimize(cost, data=training, method=sd.GD(0.1), validation_data=validation, max_stall_epochs=60)
print(stopped.message)
stopped.plot("cost")

settings = {"data": training, "method": sd.AdamW(0.02), "batch_size": 8}
first = sd.minimize(cost, epochs=3, **settings)
resumed = sd.minimize(cost, resume_from=first, epochs=4)
print("3 + 4 epochs equal 7:", np.array_equal(resumed.x, sd.minimize(cost, epochs=7, **settings).x))

# These rules read the gradient's norm, the cost J and the run's length K.
rules = {
    "clipped": sd.Rule("theta = theta - alpha*min(1, c/norm(g))*g", alpha=0.15, c=2),
    "Polyak": sd.Rule("theta = theta - (J - J_min)/norm(g)^2*g", J_min=sd.minimize(cost, data=training).fun),
    "Lion": sd.Lion("0.1*(1 - k/K)"),
}
comparison = sd.compare(
    cost, {**rules, "CG": "cg", "BFGS": "bfgs", "FISTA": "fista"}, data=training, max_iter=60
)
print(f"\n{comparison}")
comparison.plot()
plt.show()
