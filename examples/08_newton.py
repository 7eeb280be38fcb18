"""Newton's method follows a tangent to a root. On the gradient, it finds a minimum, or any critical point."""

import matplotlib.pyplot as plt

import symdescent as sd

# The number of correct digits doubles at each step.
root = sd.root("x^2 = 2", {"x": 4}, safeguard=False, verbose=True)

print("\nOn (x² − 1)² from 0.2, the plain step climbs to the maximum at 0:")
print(sd.minimize("(x^2 - 1)^2", {"x": 0.2}, method=sd.Newton(safeguard=False)))

print("\nThe safeguarded step always decreases the cost:")
minimum = sd.minimize("(x^2 - 1)^2", {"x": 0.2}, method="newton")
print(minimum)

root.plot()
minimum.plot()
plt.show()
