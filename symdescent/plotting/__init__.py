"""Chooses what a plot shows, and gathers its numbers for `symdescent.plotting.drawing` to draw."""
