"""Derive ridge regression, and solve it on real data.

python examples/ridge.py [FILE.csv [RESPONSE]] [--lambda 0.1]
"""

import argparse
import sys
from pathlib import Path

import sympy as sp

import symdescent as sd
from symdescent.data import Data

parser = argparse.ArgumentParser(description="Ridge regression of one column of a table on all the others.")
parser.add_argument("file", nargs="?", help="default: the stack loss data")
parser.add_argument("response", nargs="?", help="default: the last column")
parser.add_argument("--lambda", dest="penalty", type=float, default=0.1, help="default: 0.1")
args = parser.parse_args()
if args.file is None:
    args.file, args.response = Path(__file__).parent / "data" / "stackloss.csv", "stackloss"
sys.stdout.reconfigure(encoding="utf-8")  # for the mathematics, on any console

n, d = sp.symbols("n d", integer=True, positive=True)
X, y, theta = sp.MatrixSymbol("X", n, d), sp.MatrixSymbol("y", n, 1), sp.MatrixSymbol("theta", d, 1)
b, lam = sp.symbols("b lambda")
ridge = sd.Cost(sd.ridge(X, y, theta, lam, mean=True, intercept=b), wrt=[theta, b])

try:
    table = Data(args.file)
    response = args.response or table.names[-1]
    features = [name for name in table.names if name != response]
    data, columns = [table, {"lambda": args.penalty}], {"X": features, "y": response}
    descent = sd.minimize(ridge, data=data, columns=columns, method="lbfgs", verbose=True)
    result = sd.minimize(ridge, data=data, columns=columns)
except sd.Error as error:
    parser.error(str(error))

gap = abs(descent.x - result.x).max() / abs(result.x).max()
print(f"\nLeft to choose its method, minimize solves this directly. The two answers differ by {gap:.0e}.")
print(f"\nThe gradient by θ, in LaTeX\n  {sp.latex(ridge.gradient(theta))}")
print(f"\nRidge regression of {response}, with λ = {args.penalty:g}")
width = max(map(len, ["intercept", *features]))
for name, value in [("intercept", result.params["b"]), *zip(features, result.params["theta"], strict=True)]:
    print(f"  {name:{width}}  {value:19.12g}")
