"""The directional derivative is most negative against the gradient: the direction of steepest descent."""

import math

import matplotlib.pyplot as plt
import sympy as sp

import symdescent as sd

a, b = sp.symbols("a b")
cost = sd.Cost(a**2 + 3 * b**2)
point = {a: 3, b: 1}

print("gradient:                ", list(cost.gradient()))
print("derivative along (3, 4): ", cost.directional([3, 4]))

print("\nAt a = 3, b = 1:\n  angle  derivative")
for degrees in range(0, 360, 45):
    angle = sp.rad(degrees)
    print(f"{degrees:7} {float(cost.directional([sp.cos(angle), sp.sin(angle)]).subs(point)):11.2f}")

descent = cost.steepest_descent()
da, db = descent.direction.subs(point)
angle = math.degrees(math.atan2(db, da)) % 360
print(
    f"The cost decreases fastest at {angle:.0f} degrees, at a rate of {float(descent.rate.subs(point)):.2f}."
)

# Each step leaves its contour at a right angle.
sd.minimize(cost, point, method=sd.GD(0.1), max_iter=15, tol=0).plot().set_aspect("equal")
plt.show()
