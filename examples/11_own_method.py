"""A method is a few equations. Write your own, and it is compiled like the built-in ones."""

import matplotlib.pyplot as plt

import symdescent as sd

# Rprop looks only at the gradient's sign. Each step grows while the sign holds, and halves when it flips.
rprop = sd.Rule(
    ["s = where(g*p < 0, s/2, growth*s)", "theta = theta - s*sign(g)", "p = g"],
    state={"s": 0.1, "p": 0},
    name="Rprop",
    growth=1.2,
)

cost, start = "a^2 + 20*b^2", {"a": -5, "b": 2}
sd.minimize(cost, start, method=rprop, max_iter=8, tol=0, verbose=True)

comparison = sd.compare(cost, {"Rprop": rprop, "GD": sd.GD(0.045)}, start, max_iter=60, tol=0)
print(f"\n{comparison}")
comparison.plot()
plt.show()
