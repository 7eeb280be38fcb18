"""A gradient of 0 is not enough: descent can end at a saddle or a local minimum. Noise escapes saddles."""

import matplotlib.pyplot as plt
import numpy as np

import symdescent as sd

wells = sd.Cost("(a^2 - 1)^2 + b^2")
print(wells.critical_points(), end="\n\n")

# The tilts average to 0, so this is the same cost. But each row's gradient moves a off the saddle.
tilted = sd.Cost("mean((a^2 - 1)^2 + b^2 + tilt*a)", wrt=["a", "b"])
data, start = {"tilt": np.tile([0.25, -0.25], 10)}, {"a": 0, "b": 1}
methods = {"GD": sd.GD(0.05), "SGD": sd.SGD(0.05)}
comparison = sd.compare(tilted, methods, start, data=data, max_iter=200)
for name, result in comparison.items():
    print(f"{name} ends at a = {result.params['a']:.2f}, where the cost is {result.fun:.3f}.")
print(comparison["GD"].message)
comparison.plot()

print("\nWith two local minima, the start decides which is found:")
uneven = sd.Cost("(x^2 - 1)^2 + x/2")
_, ax = plt.subplots(layout="constrained")
for initial_x in (-1.7, 1.7):
    result = sd.minimize(uneven, {"x": initial_x}, method=sd.GD(0.02))
    print(
        f"from {initial_x:4}: {result.status}, x = {result.params['x']:.3f}, with a cost of {result.fun:.3f}"
    )
    result.plot(ax=ax)
grid, kernel = np.linspace(-1.8, 1.8, 200), uneven.compile()
ax.plot(grid, [kernel.value([x]) for x in grid], color="black", zorder=1)
ax.set(xlim=(-1.8, 1.8), ylim=(-1, 5), title="Two starts, two minima")
plt.show()
