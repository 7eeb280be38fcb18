"""Taylor polynomials in the user's symbols, and the derivation of Newton's step from them."""
