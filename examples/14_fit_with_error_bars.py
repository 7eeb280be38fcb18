"""Engel's law, with error bars: spending on food grows more slowly than income, so b is below 1."""

from pathlib import Path

import matplotlib.pyplot as plt

import symdescent as sd

engel = Path(__file__).parent / "data" / "engel.csv"

# No start is needed. The scatter grows in proportion to income, by a factor that the fit estimates.
result = sd.fit("foodexp = a*income^b", engel, sigma="income", scale_errors=True)
print(result)

low, high = result.confint(0.95, profile=True)["b"]
print(f"\nThe 95% profile interval of b is {low:.3f} to {high:.3f}.")
(value,), (low,), (high,) = result.predict({"income": [2000]}, band=0.95)
print(f"At an income of 2000, the mean spending on food is {value:.0f} ({low:.0f} to {high:.0f}).")

result.plot()
plt.show()
