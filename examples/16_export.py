"""Derive once, and take the result elsewhere: as NumPy functions, as their source, and as C."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import symdescent as sd

income, food = np.loadtxt(Path(__file__).parent / "data" / "engel.csv", delimiter=",", skiprows=1).T
X = np.column_stack([np.ones_like(income), income])

cost = sd.Cost("mean(log(cosh((X @ w - y)/s)))", wrt="w")  # as written, cosh overflows at 710
functions = cost.lambdify("numpy")  # or "jax" or "torch", on the device of the arrays

source = functions.source
print(source[source.index("def value_and_gradient") :].partition("\n\n\n")[0], end="\n\n")

w, data = np.linalg.lstsq(X, food)[0], {"X": X, "y": food, "s": 100}
gradient_norms = []
for _ in range(6):  # Newton's method
    gradient = functions.gradient(w=w, **data)["w"]
    gradient_norms.append(np.linalg.norm(gradient))
    w = w - np.linalg.solve(functions.hessian(w=w, **data), gradient)
print(f"food = {w[0]:.2f} + {w[1]:.4f} income")
print(f"With s = 0.1 the cost is finite: {functions.value(w=w, X=X, y=food, s=0.1):.1f}", end="\n\n")

print(
    *(line.removesuffix(" {") for line in cost.generate_code("c").splitlines() if line.startswith("int ")),
    sep="\n",
)

plt.semilogy(gradient_norms, marker="o")
plt.gca().set(xlabel="Newton step", ylabel="norm of the gradient")
plt.show()
