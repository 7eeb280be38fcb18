"""Near a point, a function is its Taylor polynomial. Descent trusts the first order, Newton the second."""

import matplotlib.pyplot as plt
import sympy as sp

import symdescent as sd

for order in (1, 2, 3):
    print(f"log(x) about 1, order {order}:", sd.taylor("log(x)", {"x": 1}, order))

# Halve the distance, and the error of order k falls by about 2^(k+1).
x = sp.Symbol("x")
print("\ndistance    order 1    order 2    order 3")
for step in (0.2, 0.1, 0.05):
    errors = [(sp.log(x) - sd.taylor(sp.log(x), {x: 1}, order)).subs(x, 1 + step) for order in (1, 2, 3)]
    print(f"{step:8}", *(f"{abs(float(error)):10.1e}" for error in errors))

print("\nIn two variables:", sd.taylor("exp(u)*cos(v)", {"u": 0, "v": 0}, order=2))

sd.plot_taylor("sin(x)", {"x": 0}, [1, 3, 5])
plt.show()
