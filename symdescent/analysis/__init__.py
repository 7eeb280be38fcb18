"""Structure read from the index form: least squares, penalties, convexity, critical points, series."""
