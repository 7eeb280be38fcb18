"""Least squares: Levenberg-Marquardt, and the direct solve that is its first step on a linear problem.

`solve` and `multistart` are the interface for other packages. `workspace` and `state` are private.
"""
