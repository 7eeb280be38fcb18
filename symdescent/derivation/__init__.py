"""Readable derivatives: the statements that a kernel compiles, converted back to formulas.

index_derivatives     differentiates the program, and gives each derivative as an index formula
intermediate_names    selects the intermediates that keep a name; `inlining` substitutes the others
matrix_notation       converts an index formula to matrix notation, with the SymPy classes of `nodes`
user_symbols          converts an index formula to the user's symbols
symbolic_derivatives  gives the gradient and the Hessian; `directional_derivatives` and `row_gradient` use it
stated_cost           gives the cost in the notation in which it was stated
steps                 orders the equations of a derivation, which the `*_steps` modules record
"""
