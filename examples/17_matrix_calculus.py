"""The standard derivations: a quotient, a trace, a convolution, the normal equation and soft-thresholding."""

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp

import symdescent as sd

d, k = sp.symbols("d k", integer=True, positive=True)
A, W = sp.MatrixSymbol("A", d, d), sp.MatrixSymbol("W", d, k)

rayleigh_quotient = sd.Cost("(x.T @ A @ x) / (x.T @ x)", wrt="x")
trace = sd.Cost(sp.Trace(W.T * A * W), wrt=W)
relative_entropy = sd.Cost("sum(p*log(p/q))", wrt="q", shapes={"p": "n", "q": "n"})
deconvolution = sd.Cost("sum((sum(h[j]*x[i + j], (j, 0, m-1)) - y[i])^2, (i, 0, n-1))", wrt="x")
for cost in rayleigh_quotient, trace, relative_entropy, deconvolution:
    print(cost.derivation(), end="\n\n")

regression = "sum((theta[0] + sum(theta[j]*x[i, j], (j, 1, d)) - y[i])^2, (i, 1, n)) / (2*n)"
print(sd.Cost(regression, wrt="theta").derivation(of="newton"), end="\n\n")

# With X = I, the lasso's solution is y after soft-thresholding by λ.
y = np.linspace(-3, 3, 13)
data = {"X": np.eye(len(y)), "y": y, "lambda": 1}
lasso = sd.minimize("norm(X @ w - y)^2 / 2 + lambda*norm(w, 1)", {"w": 0}, data=data, verbose=True)
print(f"{np.count_nonzero(lasso.x == 0)} weights are 0")

plt.plot(y, y, ":", label="least squares")
plt.plot(y, lasso.x, "o-", label="lasso, λ = 1")
plt.gca().set(xlabel="y", ylabel="w", title="Soft-thresholding")
plt.legend()
plt.show()
