"""Numerical stability: rewrites expressions as equivalent ones that float64 evaluates accurately.

`stabilize_expression` introduces named functions, such as softplus, and a derivation prints its rewrites.
`insert_numerical_guards` follows it for kernels only: its shifts, scales and series are not printed.
"""

from symdescent.transforms.stability.guards import insert_numerical_guards
from symdescent.transforms.stability.rewrites import Rewrite, stabilize_expression

__all__ = ["Rewrite", "insert_numerical_guards", "stabilize_expression"]
