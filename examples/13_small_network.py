"""Backpropagation is the chain rule. Derive it for a network with one hidden layer, and learn a curve."""

import matplotlib.pyplot as plt
import numpy as np

import symdescent as sd

rng = np.random.default_rng(0)
x = np.linspace(-3, 3, 120)
X = np.column_stack([x, np.ones_like(x)])  # the column of ones gives each unit its bias
y = np.sin(2 * x) + 0.1 * rng.normal(size=x.size)

network = sd.Cost("mean((tanh(X @ W) @ v - y)^2)", wrt=["W", "v"])
print(network.derivation(), end="\n\n")

# Random initial weights break the symmetry between the hidden units.
start = {"W": rng.normal(size=(2, 8)), "v": 0.1 * rng.normal(size=8)}
result = sd.minimize(network, start, data={"X": X, "y": y}, method=sd.Adam(0.02), max_iter=2000, tol=0)
print(
    f"The cost fell from {result.history.fun[0]:.3f} to {result.fun:.3f}. The noise has a variance of 0.01."
)

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.scatter(x, y, s=8, color="grey")
left.plot(x, np.tanh(X @ result.params["W"]) @ result.params["v"])
left.set(xlabel="$x$", ylabel="$y$")
result.plot(ax=right)
plt.show()
