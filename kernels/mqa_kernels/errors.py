"""The errors that the kernel library raises."""


class InvalidArgument(ValueError):
    """An argument was refused before any kernel ran, so nothing has changed."""
