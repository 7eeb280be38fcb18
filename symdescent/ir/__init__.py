"""The intermediate representation: index form, programs and primitives."""
