"""A loss is only a formula. The pinball loss fits a quantile, where squares would fit the mean."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp

import symdescent as sd

income, food = np.loadtxt(Path(__file__).parent / "data" / "engel.csv", delimiter=",", skiprows=1).T

a, b, x, y, tau = sp.symbols("a b x y tau")
residual = y - a - b * x
pinball = sd.Cost(sd.mean(sp.Max(tau * residual, (tau - 1) * residual)), wrt=[a, b])
print(pinball, pinball.convexity(), sep="\n", end="\n\n")

plt.scatter(income, food, s=8, color="grey")
for quantile in (0.9, 0.5, 0.1):
    result = sd.minimize(pinball, data={x: income, y: food, tau: quantile})
    intercept, slope = result.x
    below = np.mean(food < intercept + slope * income)
    print(
        f"τ = {quantile}: food = {intercept:.2f} + {slope:.4f} income, with {below:.0%} of households below"
    )
    plt.axline(
        (0, intercept), slope=slope, label=rf"$\tau = {quantile}$", color=plt.cm.viridis(0.9 - quantile)
    )
plt.gca().set(xlabel="income", ylabel="spending on food")
plt.legend()
plt.show()
