"""Taylor's formula step by step, a hypothesis h that is never specified, and exact values at a point."""

import matplotlib.pyplot as plt
import sympy as sp

import symdescent as sd

print(sd.Cost("f(x) = log(x)").derivation(of="taylor", at={"x": 1}, order=3), end="\n\n")

# The gradient of a squared error, for any hypothesis h.
theta, x, y = sp.symbols("theta x y")
J, h = sp.Function("J"), sp.Function("h")
print(sd.Cost(sp.Eq(J(theta), sd.mean((h(theta, x) - y) ** 2))).derivation(), end="\n\n")

# Integers and fractions give exact results.
ridge = sd.Cost("r = X @ w - y; J(w) = mean(r^2) + lambda*norm(w)^2")
data = {"X": [[1, 2], [3, -1], [0, 1], [2, 2]], "y": [1, 0, 2, 5], "lambda": sp.Rational(1, 10)}
value, gradient, hessian = ridge.evaluate_at({"w": [1, 1]}, data)
print(f"J = {value}, gradient = {list(gradient)}, Hessian = {hessian.tolist()}")
print("The derivative by the penalty:", ridge.gradient("lambda"))

# SGD follows one row's gradient. Their mean is the gradient.
row_gradients = ridge.compile(data).compute_row_gradients([1, 1])
arrow = {"angles": "xy", "scale_units": "xy", "scale": 1}
origins = [0] * len(row_gradients)
plt.quiver(origins, origins, *row_gradients.T, color="gray", label="each row", **arrow)
plt.quiver(0, 0, *row_gradients.mean(axis=0), color="C3", label="their mean", **arrow)
plt.axis((-6, 14, -6, 10))
plt.gca().set(xlabel="∂J/∂w₀", ylabel="∂J/∂w₁", title="Row gradients at w = (1, 1)")
plt.legend()
plt.show()
