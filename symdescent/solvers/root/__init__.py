"""Newton-Raphson iteration for systems of equations."""
