"""From text or SymPy notation to the index form."""
