"""The exception for invalid input."""


class Error(ValueError):
    """Invalid input. The message names the argument, the cause and the fix.

    >>> import symdescent as sd
    >>> issubclass(sd.Error, ValueError)
    True
    """
