"""The compiled Newton-Raphson iteration."""
