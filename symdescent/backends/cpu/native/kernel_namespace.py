"""The names that generated source may use."""

# ruff: noqa: F401, F403, F405
from math import inf, nan

from symdescent.backends.cpu.native.elementary_functions import *
from symdescent.backends.cpu.native.memory import *
from symdescent.backends.cpu.native.numba_compiler import Floats, Ints
from symdescent.backends.cpu.native.simd import *
from symdescent.backends.cpu.native.special_functions import *
from symdescent.compiler.frame import *

multiply_matrix_vector = declare_external(
    "symdescent.backends.cpu.native.matrix_products:multiply_matrix_vector"
)
multiply_matrices = declare_external("symdescent.backends.cpu.native.matrix_products:multiply_matrices")
multiply_to_symmetric = declare_external(
    "symdescent.backends.cpu.native.matrix_products:multiply_to_symmetric"
)
multiply_indexed_rows = declare_external(
    "symdescent.backends.cpu.native.batch_products:multiply_indexed_rows"
)
multiply_indexed_columns = declare_external(
    "symdescent.backends.cpu.native.batch_products:multiply_indexed_columns"
)
