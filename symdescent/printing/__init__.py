"""Unicode and LaTeX for expressions and derivations."""
