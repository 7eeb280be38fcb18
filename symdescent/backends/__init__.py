"""Code generation for each target."""
