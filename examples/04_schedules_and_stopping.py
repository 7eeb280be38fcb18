"""Learning-rate schedules in the step count k, and why a stopping rule does not prove a minimum."""

import matplotlib.pyplot as plt

import symdescent as sd

cost, start = sd.Cost("(3*theta - 6)^2"), {"theta": 0}

# A constant rate of 0.12 diverges. A decaying rate converges, unless its steps vanish too soon.
rates = [0.12, "0.12/sqrt(k)", "0.12*0.9^k", "0.12*0.1^k"]
comparison = sd.compare(cost, "gd", start, lr=rates, max_iter=20, tol=0)
print(comparison)

print("\nStop when this is below 0.001   steps   θ")
for rule, meaning in {"gradient": "‖∇J‖", "cost": "|ΔJ|", "step": "‖Δθ‖"}.items():
    result = sd.minimize(cost, start, method=sd.GD(0.01), stop=rule, tol=1e-3)
    print(f"{meaning:31} {result.nit:5}   {result.params['theta']:.5f}")

print("\nAt α = 1/9, θ jumps between 0 and 4. The cost is 36 at both, so the rule on |ΔJ| fires at once:")
print(sd.minimize(cost, start, method=sd.GD(1 / 9), stop="cost", tol=1e-3))

comparison.plot("cost")
plt.show()
