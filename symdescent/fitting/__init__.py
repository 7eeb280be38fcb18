"""`fit` and `mle`: estimates from data, with their uncertainty."""
