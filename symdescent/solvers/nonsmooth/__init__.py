"""Nonsmooth costs: proximal Newton steps for penalties, and an augmented Lagrangian method for the rest."""
