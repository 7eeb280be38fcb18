"""Critical points in closed form. SymPy's solvers may not terminate, so they run in a subprocess."""
