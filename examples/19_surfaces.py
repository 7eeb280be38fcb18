"""A cost as a picture: its contours, a run on its surface, and Taylor polynomials in two variables."""

import matplotlib.pyplot as plt

import symdescent as sd

sd.Cost("(a^2 - 1)^2 + b^2").plot()  # crosses mark the two minima and the saddle point

# Each step multiplies x by 0.8 and y by 1.2, so the run approaches the saddle point and then leaves it.
saddle = sd.Cost("x^2 - y^2")
result = sd.minimize(saddle, {"x": 2, "y": 0.01}, method=sd.GD(0.1), max_iter=30, tol=0)
print(f"After 30 steps, y = {result.params['y']:.4f}.")
result.plot("surface")

sd.plot_taylor("exp(x)*cos(y)", {"x": 0, "y": 0}, [1, 2])

comparison = sd.compare("(1 - a)^2 + 100*(b - a^2)^2", ["bfgs", "cg", "newton"], [-1.2, 1])
comparison.plot(panels=True)
report = comparison.report("comparison.html")
print(f"{comparison}\nThe report is {report}.")
plt.show()
